//! Whether Docker could give a container this host's GPUs. It looks for programs, and never calls the engine.

use std::env;

use shardfleet_cuda::{devices::Nvml, libraries};

use super::checks::Diagnosis;
use crate::flags::DeviceArg;

/// Docker offers `--gpus` if it finds either.
const HOOKS: [&str; 2] = ["nvidia-container-runtime-hook", "nvidia-cdi-hook"];

/// `None` without Docker, or if no GPU is wanted.
pub fn check(device: DeviceArg) -> Option<Diagnosis> {
    (device != DeviceArg::Cpu && is_on_path("docker")).then(|| {
        let wants_gpus = device == DeviceArg::Cuda || libraries::driver_is_installed();
        checks(HOOKS.into_iter().any(is_on_path), Nvml::open().is_some(), wants_gpus)
    })
}

fn is_on_path(program: &str) -> bool {
    env::split_paths(&env::var_os("PATH").unwrap_or_default()).any(|folder| folder.join(program).is_file())
}

/// Never a failure, since a start outside Docker needs none of it.
fn checks(has_toolkit: bool, has_nvml: bool, wants_gpus: bool) -> Diagnosis {
    match (has_toolkit, has_nvml) {
        (true, true) => Diagnosis::Ok("the NVIDIA Container Toolkit is installed".into()),
        (true, false) => Diagnosis::problem(
            false,
            "the NVIDIA Container Toolkit will not be able to load libnvidia-ml.so.1".into(),
            "install NVIDIA's driver on this host and reboot, until `nvidia-smi` works; or leave out --gpus",
        ),
        (false, _) if wants_gpus => Diagnosis::problem(
            false,
            "no NVIDIA Container Toolkit, so `docker run --gpus all` will fail".into(),
            "install nvidia-container-toolkit, run `nvidia-ctk runtime configure --runtime=docker`, and restart Docker",
        ),
        (false, _) => Diagnosis::Ok("no NVIDIA Container Toolkit, so containers will run on the CPU".into()),
    }
}

//! Whether Docker could give a container this host's GPUs. It looks for programs, and never calls the engine.

use std::env;

use shardfleet_cuda::{devices::Nvml, libraries};

use super::judge::Verdict;
use crate::options::Device;

/// Docker offers `--gpus` if it finds either.
const HOOKS: [&str; 2] = ["nvidia-container-runtime-hook", "nvidia-cdi-hook"];

/// `None` without Docker, or if no GPU is wanted.
pub fn check(device: Device) -> Option<Verdict> {
    (device != Device::Cpu && is_on_path("docker")).then(|| {
        let wants_gpus = device == Device::Cuda || libraries::driver_is_installed();
        judge(HOOKS.into_iter().any(is_on_path), Nvml::open().is_some(), wants_gpus)
    })
}

fn is_on_path(program: &str) -> bool {
    env::split_paths(&env::var_os("PATH").unwrap_or_default()).any(|folder| folder.join(program).is_file())
}

/// Never a failure, since a start outside Docker needs none of it.
fn judge(has_toolkit: bool, has_nvml: bool, wants_gpus: bool) -> Verdict {
    match (has_toolkit, has_nvml) {
        (true, true) => Verdict::Ok("the NVIDIA Container Toolkit is installed".into()),
        (true, false) => Verdict::problem(
            false,
            "the NVIDIA Container Toolkit will not be able to load libnvidia-ml.so.1".into(),
            "install NVIDIA's driver on this host and reboot, until `nvidia-smi` works; or leave out --gpus",
        ),
        (false, _) if wants_gpus => Verdict::problem(
            false,
            "no NVIDIA Container Toolkit, so `docker run --gpus all` will fail".into(),
            "install nvidia-container-toolkit, run `nvidia-ctk runtime configure --runtime=docker`, and restart Docker",
        ),
        (false, _) => Verdict::Ok("no NVIDIA Container Toolkit, so containers will run on the CPU".into()),
    }
}

//! The checks of NVIDIA's driver, the GPUs and the libraries.

use shardfleet_checkpoint::Size;
use shardfleet_cuda::{
    devices::{self, Gpu, Nvml},
    libraries::{self, Kind},
};

use super::checks::Diagnosis;
use crate::{
    flags::{DeviceArg, GpuSelection},
    machine::find,
};

#[derive(Default)]
pub struct GpuChecks {
    pub lines: Vec<(&'static str, Diagnosis)>,
    /// Whether `serve` would choose GPUs.
    pub chosen: bool,
}

/// A problem is a failure where it would stop `serve`, and a warning where `serve` would use the CPU instead.
pub fn check(device: DeviceArg, selection: &GpuSelection, shards: usize) -> GpuChecks {
    let required = device == DeviceArg::Cuda;
    let only = |diagnosis| GpuChecks { lines: vec![("driver", diagnosis)], chosen: required };
    let cuda = match device {
        DeviceArg::Cpu => return GpuChecks::default(),
        DeviceArg::Auto if !libraries::driver_is_installed() => {
            return only(Diagnosis::Ok("no libcuda.so.1, so models will run on the CPU".into()));
        }
        _ => match libraries::driver() {
            Ok(cuda) => cuda,
            Err(error) => return only(problem(required, error)),
        },
    };
    let nvml = Nvml::open();
    let driver = match nvml.as_ref().and_then(Nvml::driver_release) {
        Some(release) => format!("release {release}, for CUDA {cuda}"),
        None => format!("for CUDA {cuda}; without NVML, its release and the GPUs' free memory are unknown"),
    };
    let mut lines = vec![("driver", Diagnosis::Ok(driver))];

    let named =
        find::named(selection).map_err(|error| lines.push(("gpu", problem(required, error)))).unwrap_or_default();
    let usable: Vec<_> = named.iter().filter(|gpu| gpu.check_supported().is_ok()).collect();
    for gpu in &named {
        let diagnosis = match gpu.check_supported() {
            Ok(()) => judge_gpu(gpu, nvml.as_ref().and_then(|nvml| nvml.free_bytes(gpu))),
            Err(error) => problem(required && (usable.is_empty() || !selection.gpus.is_empty()), error),
        };
        lines.push(("gpu", diagnosis));
    }
    let has_libraries = [Kind::Nvrtc, Kind::Cublas].into_iter().all(|kind| libraries::open(kind).is_ok());
    let chosen = required || (has_libraries && !usable.is_empty());
    lines.push(("NVRTC", library(Kind::Nvrtc, required)));
    lines.push(("cuBLAS", library(Kind::Cublas, required)));
    if shards > 1 || usable.len() > 1 {
        lines.push(("NCCL", library(Kind::Nccl, chosen && shards > 1)));
    }
    if chosen && (1..shards).contains(&usable.len()) && !selection.share_gpus {
        let found = format!("{shards} shards need a GPU each, and {} can be used", usable.len());
        lines.push((
            "placement",
            Diagnosis::problem(true, found, "lower --num-shard, or give --share-gpus to try it out"),
        ));
    }
    let group: Vec<_> = usable.into_iter().take(if shards > 1 { shards } else { usize::MAX }).collect();
    if group.len() > 1 {
        lines.push(("peer access", peer_access(&group)));
    }
    GpuChecks { lines, chosen }
}

/// The back end's errors end with a sentence that gives the fix.
fn problem(stops_a_start: bool, error: impl ToString) -> Diagnosis {
    let message = error.to_string();
    let (found, fix) = message.split_once(". ").unwrap_or((&message, "check that `nvidia-smi` works here"));
    Diagnosis::problem(stops_a_start, found.to_owned(), fix)
}

fn judge_gpu(gpu: &Gpu, free_bytes: Option<u64>) -> Diagnosis {
    let mut found = format!("{gpu}: compute capability {}, {}", gpu.capability, Size(gpu.memory_bytes));
    found.extend(free_bytes.map(|free| format!(" with {} free", Size(free))));
    if !gpu.has_bf16() {
        found += ", float16 only";
    }
    if free_bytes.is_some_and(|free| free < gpu.memory_bytes / 5 * 4) {
        let fix =
            "stop what uses it (`nvidia-smi` names it), choose another with --gpus, or lower --cuda-memory-fraction";
        return Diagnosis::problem(false, found, fix);
    }
    Diagnosis::Ok(found)
}

fn library(kind: Kind, required: bool) -> Diagnosis {
    match libraries::open(kind) {
        Ok(library) => Diagnosis::Ok(format!("{} in {}", library.version, library.path.display())),
        Err(error) => problem(required, error),
    }
}

fn peer_access(group: &[&Gpu]) -> Diagnosis {
    let reaches = |from: &Gpu, to: &Gpu| !to.is_slice() && devices::has_peer_access(from, to).unwrap_or(false);
    let mut pairs = group.iter().flat_map(|&from| group.iter().map(move |&to| (from, to)));
    match pairs.find(|(from, to)| from.uuid != to.uuid && !reaches(from, to)) {
        None => Diagnosis::Ok(format!("each of the {} GPUs reaches the others directly", group.len())),
        Some((from, to)) => Diagnosis::problem(
            false,
            format!("{from} cannot reach {to} directly, so collectives will go through host memory"),
            "choose GPUs that `nvidia-smi topo -p2p r` shows as linked, or use fewer shards",
        ),
    }
}

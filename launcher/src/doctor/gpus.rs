//! The checks of NVIDIA's driver, the GPUs and the libraries.

use shardfleet_checkpoint::Size;
use shardfleet_cuda::{
    devices::{self, Gpu, Nvml},
    libraries::{self, Kind},
};

use super::judge::Verdict;
use crate::{
    machine::{GpuChoice, find},
    options::Device,
};

#[derive(Default)]
pub struct GpuChecks {
    pub lines: Vec<(&'static str, Verdict)>,
    /// Whether `serve` would choose GPUs.
    pub chosen: bool,
}

/// A problem is a failure where it would stop `serve`, and a warning where `serve` would use the CPU instead.
pub fn check(device: Device, choice: &GpuChoice, shards: usize) -> GpuChecks {
    let required = device == Device::Cuda;
    let only = |verdict| GpuChecks { lines: vec![("driver", verdict)], chosen: required };
    let cuda = match device {
        Device::Cpu => return GpuChecks::default(),
        Device::Auto if !libraries::driver_is_installed() => {
            return only(Verdict::Ok("no libcuda.so.1, so models will run on the CPU".into()));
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
    let mut lines = vec![("driver", Verdict::Ok(driver))];

    let named = find::named(choice).map_err(|error| lines.push(("gpu", problem(required, error)))).unwrap_or_default();
    let usable: Vec<_> = named.iter().filter(|gpu| gpu.check_supported().is_ok()).collect();
    for gpu in &named {
        let verdict = match gpu.check_supported() {
            Ok(()) => judge_gpu(gpu, nvml.as_ref().and_then(|nvml| nvml.free_bytes(gpu))),
            Err(error) => problem(required && (usable.is_empty() || !choice.gpus.is_empty()), error),
        };
        lines.push(("gpu", verdict));
    }
    let has_libraries = [Kind::Nvrtc, Kind::Cublas].into_iter().all(|kind| libraries::open(kind).is_ok());
    let chosen = required || (has_libraries && !usable.is_empty());
    lines.push(("NVRTC", library(Kind::Nvrtc, required)));
    lines.push(("cuBLAS", library(Kind::Cublas, required)));
    if shards > 1 || usable.len() > 1 {
        lines.push(("NCCL", library(Kind::Nccl, chosen && shards > 1)));
    }
    if chosen && (1..shards).contains(&usable.len()) && !choice.share_gpus {
        let found = format!("{shards} shards need a GPU each, and {} can be used", usable.len());
        lines.push((
            "placement",
            Verdict::problem(true, found, "lower --num-shard, or give --share-gpus to try it out"),
        ));
    }
    let group: Vec<_> = usable.into_iter().take(if shards > 1 { shards } else { usize::MAX }).collect();
    if group.len() > 1 {
        lines.push(("peer access", peer_access(&group)));
    }
    GpuChecks { lines, chosen }
}

/// The back end's errors end with a sentence that gives the fix.
fn problem(stops_a_start: bool, error: impl ToString) -> Verdict {
    let message = error.to_string();
    let (found, fix) = message.split_once(". ").unwrap_or((&message, "check that `nvidia-smi` works here"));
    Verdict::problem(stops_a_start, found.to_owned(), fix)
}

fn judge_gpu(gpu: &Gpu, free_bytes: Option<u64>) -> Verdict {
    let mut found = format!("{gpu}: compute capability {}, {}", gpu.capability, Size(gpu.memory_bytes));
    found.extend(free_bytes.map(|free| format!(" with {} free", Size(free))));
    if !gpu.has_bf16() {
        found += ", float16 only";
    }
    if free_bytes.is_some_and(|free| free < gpu.memory_bytes / 5 * 4) {
        let fix =
            "stop what uses it (`nvidia-smi` names it), choose another with --gpus, or lower --cuda-memory-fraction";
        return Verdict::problem(false, found, fix);
    }
    Verdict::Ok(found)
}

fn library(kind: Kind, required: bool) -> Verdict {
    match libraries::open(kind) {
        Ok(library) => Verdict::Ok(format!("{} in {}", library.version, library.path.display())),
        Err(error) => problem(required, error),
    }
}

fn peer_access(group: &[&Gpu]) -> Verdict {
    let reaches = |from: &Gpu, to: &Gpu| !to.is_slice() && devices::has_peer_access(from, to).unwrap_or(false);
    let mut pairs = group.iter().flat_map(|&from| group.iter().map(move |&to| (from, to)));
    match pairs.find(|(from, to)| from.uuid != to.uuid && !reaches(from, to)) {
        None => Verdict::Ok(format!("each of the {} GPUs reaches the others directly", group.len())),
        Some((from, to)) => Verdict::problem(
            false,
            format!("{from} cannot reach {to} directly, so collectives will go through host memory"),
            "choose GPUs that `nvidia-smi topo -p2p r` shows as linked, or use fewer shards",
        ),
    }
}

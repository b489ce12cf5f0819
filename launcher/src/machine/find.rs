//! From `--gpus` and `CUDA_VISIBLE_DEVICES` to the GPUs that a replica may use.

use std::{env, process::Command};

use anyhow::{Context, Result, bail, ensure};
use shardfleet_cuda::devices::{self, Capability, Gpu, Selected};

use crate::flags::GpuSelection;

pub const VISIBLE: &str = "CUDA_VISIBLE_DEVICES";

/// Every GPU that the user means, supported or not, each once.
pub fn named(selection: &GpuSelection) -> Result<Vec<Gpu>> {
    let mut gpus: Vec<Gpu> = Vec::new();
    for selected in devices::select(&selection.gpus, env::var(VISIBLE).ok().as_deref(), &devices::list()?)? {
        let gpu = match selected {
            Selected::Visible(gpu) => gpu,
            Selected::HiddenSlice(id) => describe_slice(&id)?,
        };
        if gpus.iter().all(|earlier| earlier.uuid != gpu.uuid) {
            gpus.push(gpu);
        } else if !selection.share_gpus {
            bail!("{gpu} is listed twice, but each shard needs its own GPU. To try sharding on one, give --share-gpus");
        }
    }
    Ok(gpus)
}

/// At least one GPU. An old card is refused if it was asked for by name or there is no other, and else passed over.
pub fn usable(selection: &GpuSelection) -> Result<Vec<Gpu>> {
    let all = named(selection)?;
    let usable: Vec<_> = all.iter().filter(|gpu| gpu.check_supported().is_ok()).cloned().collect();
    for gpu in all.iter().filter(|gpu| !usable.contains(gpu)) {
        if usable.is_empty() || !selection.gpus.is_empty() {
            gpu.check_supported()?;
        }
        tracing::warn!("passing over {gpu}, whose compute capability of {} is too old", gpu.capability);
    }
    ensure!(!usable.is_empty(), "the driver lists no GPU. Check that `nvidia-smi -L` does");
    Ok(usable)
}

/// Asks a process that is shown only this slice.
fn describe_slice(id: &str) -> Result<Gpu> {
    let output = Command::new("/proc/self/exe").arg("first-gpu").env(VISIBLE, id).output()?;
    let line = String::from_utf8_lossy(&output.stdout);
    parse(line.trim_end()).with_context(|| format!("{id} names no MIG slice here. `nvidia-smi -L` lists them"))
}

/// `shardfleet first-gpu`, the other end of [`describe_slice`].
pub fn print_first_gpu() -> Result<()> {
    let Gpu { uuid, name, memory_bytes, capability: Capability { major, minor }, .. } = devices::describe(0)?;
    println!("{uuid} {memory_bytes} {major} {minor} {name}");
    Ok(())
}

fn parse(line: &str) -> Option<Gpu> {
    let [uuid, memory, major, minor, name] = line.splitn(5, ' ').collect::<Vec<_>>()[..] else { return None };
    let capability = Capability { major: major.parse().ok()?, minor: minor.parse().ok()? };
    Some(Gpu { ordinal: 0, uuid: uuid.into(), name: name.into(), memory_bytes: memory.parse().ok()?, capability })
}

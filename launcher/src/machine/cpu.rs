//! Which kernels a shard on the CPU runs, and on which processors.

use anyhow::{Context, Result, bail};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use shardfleet_shard::Isa;

/// Chooses slower kernels than the processor allows, to test or compare them.
const KERNELS_VARIABLE: &str = "SHARDFLEET_CPU_KERNELS";

pub fn kernels() -> Result<Isa> {
    let available = Isa::available();
    let Some(wanted) = std::env::var(KERNELS_VARIABLE).ok().filter(|name| !name.is_empty()) else {
        return Ok(available[0]);
    };
    match available.iter().find(|isa| isa.name() == wanted) {
        Some(isa) => Ok(*isa),
        None => {
            let names: Vec<_> = available.into_iter().map(Isa::name).collect();
            bail!("{KERNELS_VARIABLE} is {wanted:?}, and this processor can run: {}", names.join(", "))
        }
    }
}

/// A replica's own part of the allowed processors. Empty, for no restriction, if it is alone or its threads do not fit.
pub fn cores_of_replica(index: usize, replicas: usize, threads: usize) -> Vec<usize> {
    let allowed = sched_getaffinity(None).unwrap_or_default();
    let mut cpus: Vec<_> = (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu)).collect();
    let each = cpus.len() / replicas;
    if replicas == 1 || threads > each {
        return Vec::new();
    }
    // The threads of one core, and the cores of one socket, stay together.
    let topology = |cpu: usize, name: &str| {
        let text = std::fs::read_to_string(format!("/sys/devices/system/cpu/cpu{cpu}/topology/{name}"));
        text.ok().and_then(|text| text.trim().parse::<i64>().ok())
    };
    cpus.sort_by_cached_key(|&cpu| (topology(cpu, "physical_package_id"), topology(cpu, "core_id")));
    cpus[index * each..][..each].to_vec()
}

/// Keeps this thread, and those that it starts later, on `cores`.
pub fn set_affinity(cores: &[usize]) -> Result<()> {
    if cores.is_empty() {
        return Ok(());
    }
    let mut set = CpuSet::new();
    cores.iter().filter(|&&core| core < CpuSet::MAX_CPU).for_each(|&core| set.set(core));
    sched_setaffinity(None, &set).with_context(|| format!("cannot run on the processors {cores:?}"))
}

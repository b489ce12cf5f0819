//! The memory and cores that this process may really use, which in a container are less than the machine has.

mod cgroup;

use std::{collections::HashSet, path::Path};

use cgroup::Cgroups;
use rustix::thread::{CpuSet, sched_getaffinity};

/// What this process and its children may use.
#[derive(Clone, Debug, PartialEq)]
pub struct Host {
    /// The least of `machine_available_bytes` and what each enclosing cgroup has left. Page cache counts as free.
    pub memory_bytes: u64,
    /// The tightest cgroup limit, if one is below the machine's memory.
    pub memory_limit: Option<u64>,
    /// The kernel's `MemAvailable`.
    pub machine_available_bytes: u64,
    /// The physical cores that the affinity mask and `cpu_quota` allow; at least one.
    pub cores: usize,
    /// The tightest cgroup quota, in cores.
    pub cpu_quota: Option<f64>,
}

impl Host {
    pub fn probe() -> Self {
        let (root, logical) = (Path::new("/"), std::thread::available_parallelism().map_or(1, usize::from));
        let allowed = sched_getaffinity(None).unwrap_or_default();
        let physical = physical_cores(root, (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu)));
        Self::read(root, physical.map_or(logical, |physical| physical.min(logical)))
    }

    fn read(root: &Path, allowed_cores: usize) -> Self {
        let meminfo = read(&root.join("proc/meminfo"));
        let kibibytes = |key| field(&meminfo, key).map(|count| count.saturating_mul(1024));
        let total = kibibytes("MemTotal:").unwrap_or_else(total_without_proc);
        let machine_available_bytes = kibibytes("MemAvailable:").or(kibibytes("MemFree:")).unwrap_or(total);

        let cgroups = Cgroups::find(root);
        // Version 1 spells "no limit" as a huge number.
        let limits: Vec<_> = cgroups.memory_limits().filter(|limit| limit.bytes < total).collect();
        let cpu_quota = cgroups.cpu_quotas().min_by(f64::total_cmp);
        Self {
            memory_bytes: limits.iter().map(|limit| limit.left).fold(machine_available_bytes, u64::min),
            memory_limit: limits.iter().map(|limit| limit.bytes).min(),
            machine_available_bytes,
            // Rounded down: when one thread of a step is throttled, all the others wait for it.
            cores: cpu_quota.map_or(allowed_cores, |quota| allowed_cores.min(quota as usize)).max(1),
            cpu_quota,
        }
    }
}

/// How many cores these logical processors are on, if the system says. A core's threads share its multipliers.
fn physical_cores(root: &Path, cpus: impl Iterator<Item = usize>) -> Option<usize> {
    let siblings = |cpu| read(&root.join(format!("sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")));
    let cores: HashSet<_> = cpus.map(siblings).collect();
    (!cores.is_empty() && !cores.contains("")).then_some(cores.len())
}

/// How many processes of our cgroup the kernel has killed for lack of memory.
pub fn oom_kill_count() -> Option<u64> {
    Cgroups::find(Path::new("/")).oom_kills()
}

/// The free bytes in `/dev/shm`.
pub fn shared_memory_free() -> Option<u64> {
    free_space(Path::new("/dev/shm"))
}

/// The bytes that can be written to the file system that holds `path`.
pub fn free_space(path: &Path) -> Option<u64> {
    let stats = rustix::fs::statvfs(path).ok()?;
    // A tmpfs without a size limit reports no blocks at all.
    Some(if stats.f_blocks == 0 { u64::MAX } else { stats.f_bavail.saturating_mul(stats.f_frsize) })
}

fn total_without_proc() -> u64 {
    let info = rustix::system::sysinfo();
    info.totalram.saturating_mul(info.mem_unit.into())
}

/// A kernel file. One that is absent says nothing, like one that is empty.
fn read(path: &Path) -> String {
    std::fs::read(path).map(|bytes| String::from_utf8_lossy(&bytes).into_owned()).unwrap_or_default()
}

/// The number after `key` in a file of `key number` lines.
fn field(text: &str, key: &str) -> Option<u64> {
    text.lines()
        .map(str::split_whitespace)
        .find_map(|mut words| (words.next()? == key).then(|| words.next()?.parse().ok())?)
}

#[cfg(test)]
mod tests;

//! Keeps kernel threads on physical cores of their own.
//!
//! Two threads on one core share its multipliers, and every loop then waits for the slower pair. Pages go to the node of
//! the thread that first writes them, so a shard whose cores are on one node has its memory there too.

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

/// For each of `threads`, the logical processors that it should keep to; or none, to leave it to the system.
pub fn cores_for(threads: usize) -> Vec<Vec<usize>> {
    let Ok(allowed) = sched_getaffinity(None) else { return Vec::new() };
    let siblings =
        |cpu| std::fs::read_to_string(format!("/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")).ok();
    choose((0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu)), siblings, threads)
}

/// Threads are tied down only when there is one for each core. With fewer, other shards may be using the same set, and
/// only the system knows which cores are free. Without siblings it has no bad choice to make.
fn choose<C: PartialEq>(
    allowed: impl Iterator<Item = usize>,
    core_of: impl Fn(usize) -> Option<C>,
    threads: usize,
) -> Vec<Vec<usize>> {
    let mut cores: Vec<(C, Vec<usize>)> = Vec::new();
    for cpu in allowed {
        let Some(core) = core_of(cpu) else { return Vec::new() };
        match cores.iter_mut().find(|known| known.0 == core) {
            Some((_, cpus)) => cpus.push(cpu),
            None => cores.push((core, vec![cpu])),
        }
    }
    let worthwhile = cores.len() == threads && cores.iter().any(|(_, cpus)| cpus.len() > 1);
    cores.into_iter().map(|(_, cpus)| cpus).filter(|_| worthwhile).collect()
}

/// Moves the calling thread.
pub fn keep_to(cpus: &[usize]) {
    let mut set = CpuSet::new();
    cpus.iter().for_each(|&cpu| set.set(cpu));
    // A sandbox may refuse, and the thread then runs wherever it did.
    let _ = sched_setaffinity(None, &set);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_thread_gets_a_whole_core_only_if_the_set_has_exactly_that_many() {
        let core_of = |cpu: usize| Some(cpu % 8);
        assert_eq!(choose([2, 3, 4, 10, 11].into_iter(), core_of, 3), [vec![2, 10], vec![3, 11], vec![4]]);
        for threads in [4, 16] {
            assert!(choose(0..16, core_of, threads).is_empty());
        }
        assert!(choose(0..8, core_of, 8).is_empty());
        assert!(choose(0..16, |cpu| core_of(cpu).filter(|_| cpu != 9), 8).is_empty());
    }

    #[test]
    fn a_thread_keeps_to_what_it_is_given() {
        let moved = std::thread::spawn(|| {
            let cpu = rustix::thread::sched_getcpu();
            keep_to(&[cpu]);
            let allowed = sched_getaffinity(None).unwrap();
            allowed.count() == 1 && allowed.is_set(cpu)
        });
        assert!(moved.join().unwrap());
    }
}

use std::fs;

use super::*;

const GIB: u64 = 1 << 30;
const V2_MOUNT: &str = "30 20 0:26 / /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate\n";

/// A machine of 64 GiB with 48 available, and these further files.
fn tree(files: &[(&str, &str)]) -> tempfile::TempDir {
    let root = tempfile::tempdir().unwrap();
    let meminfo = ("proc/meminfo", "MemTotal: 67108864 kB\nMemFree: 1024 kB\nMemAvailable:   50331648 kB\n");
    for (path, text) in [&[meminfo], files].concat() {
        let path = root.path().join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }
    root
}

fn summary(root: &tempfile::TempDir) -> (u64, Option<u64>, usize) {
    let host = Host::read(root.path(), 16);
    (host.memory_bytes, host.memory_limit, host.cores)
}

#[test]
fn without_limits_the_machine_decides() {
    assert_eq!(summary(&tree(&[])), (48 * GIB, None, 16));
    let root = tree(&[
        ("proc/self/cgroup", "0::/a\n"),
        ("proc/self/mountinfo", V2_MOUNT),
        ("sys/fs/cgroup/a/memory.max", "max\n"),
        ("sys/fs/cgroup/a/cpu.max", "max 100000\n"),
    ]);
    assert_eq!(summary(&root), (48 * GIB, None, 16));
    assert_eq!(Cgroups::find(root.path()).oom_kills(), None);
}

#[test]
fn version_2_counts_a_fuller_ancestor_and_treats_page_cache_as_free() {
    let root = tree(&[
        ("proc/self/cgroup", "0::/pod/app\n"),
        ("proc/self/mountinfo", V2_MOUNT),
        ("sys/fs/cgroup/pod/app/memory.max", &(4 * GIB).to_string()),
        ("sys/fs/cgroup/pod/app/memory.current", "0\n"),
        ("sys/fs/cgroup/pod/app/memory.events", "oom 5\noom_kill 3\noom_group_kill 0\n"),
        ("sys/fs/cgroup/pod/app/cpu.max", "800000 100000\n"),
        ("sys/fs/cgroup/pod/memory.max", &(8 * GIB).to_string()),
        ("sys/fs/cgroup/pod/memory.current", &(7 * GIB).to_string()),
        ("sys/fs/cgroup/pod/memory.stat", &format!("file {}\nactive_file {GIB}\ninactive_file {GIB}\n", 3 * GIB)),
        ("sys/fs/cgroup/pod/memory.events", "oom_kill 9\n"),
        ("sys/fs/cgroup/pod/cpu.max", "250000 100000\n"),
    ]);
    assert_eq!(summary(&root), (3 * GIB, Some(4 * GIB), 2));
    assert_eq!(Cgroups::find(root.path()).oom_kills(), Some(3));
}

#[test]
fn a_namespaced_container_is_limited_at_the_top_of_its_mount() {
    let root = tree(&[
        ("proc/self/cgroup", "0::/\n"),
        ("proc/self/mountinfo", V2_MOUNT),
        ("sys/fs/cgroup/memory.max", "max\n"),
        ("sys/fs/cgroup/memory.high", &GIB.to_string()),
        ("sys/fs/cgroup/memory.current", &(2 * GIB).to_string()),
        ("sys/fs/cgroup/cpu.max", "50000 100000\n"),
    ]);
    assert_eq!(summary(&root), (0, Some(GIB), 1));
}

#[test]
fn version_1_is_found_under_a_container_s_mount_beside_an_empty_version_2() {
    let mounts = "1 0 0:1 /docker/x /sys/fs/cgroup/memory rw - cgroup cgroup rw,memory\n\
                  2 0 0:2 /docker/x /sys/fs/cgroup/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct\n\
                  3 0 0:3 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw\n";
    let root = tree(&[
        ("proc/self/cgroup", "5:cpuset:/other\n4:memory:/docker/x/job\n2:cpu,cpuacct:/docker/x\n0::/\n"),
        ("proc/self/mountinfo", mounts),
        ("sys/fs/cgroup/memory/job/memory.limit_in_bytes", "9223372036854771712\n"),
        ("sys/fs/cgroup/memory/job/memory.oom_control", "oom_kill_disable 0\nunder_oom 0\noom_kill 2\n"),
        ("sys/fs/cgroup/memory/memory.limit_in_bytes", &(6 * GIB).to_string()),
        ("sys/fs/cgroup/memory/memory.usage_in_bytes", &(3 * GIB).to_string()),
        ("sys/fs/cgroup/memory/memory.stat", &format!("inactive_file 1\ntotal_inactive_file {}\n", 2 * GIB)),
        ("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", "300000\n"),
        ("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us", "100000\n"),
    ]);
    assert_eq!(summary(&root), (5 * GIB, Some(6 * GIB), 3));
    assert_eq!(Cgroups::find(root.path()).oom_kills(), Some(2));
}

#[test]
fn version_1_reports_the_limit_of_a_hidden_ancestor() {
    let root = tree(&[
        ("proc/self/cgroup", "4:memory:/\n1:cpu:/\n"),
        ("proc/self/mountinfo", "1 0 0:1 / /m rw - cgroup none rw,memory\n2 0 0:2 / /c rw - cgroup none rw,cpu\n"),
        ("m/memory.limit_in_bytes", "9223372036854771712\n"),
        ("m/memory.stat", &format!("hierarchical_memory_limit {GIB}\n")),
        ("c/cpu.cfs_quota_us", "-1\n"),
        ("c/cpu.cfs_period_us", "100000\n"),
    ]);
    assert_eq!(summary(&root), (GIB, Some(GIB), 16));
}

#[test]
fn the_threads_of_one_core_count_once() {
    let root = tempfile::tempdir().unwrap();
    for cpu in 0..4 {
        let folder = root.path().join(format!("sys/devices/system/cpu/cpu{cpu}/topology"));
        std::fs::create_dir_all(&folder).unwrap();
        std::fs::write(folder.join("thread_siblings_list"), ["0,2\n", "1,3\n"][cpu % 2]).unwrap();
    }
    assert_eq!(physical_cores(root.path(), 0..4), Some(2));
    assert_eq!(physical_cores(root.path(), [0, 2].into_iter()), Some(1));
    assert_eq!(physical_cores(root.path(), 0..5), None);
}

//! Control groups, versions 1 and 2. A limit may be set on any ancestor, so every visible one is read.

use std::path::{Component, Path, PathBuf};

use super::{field, read};

pub(super) struct MemoryLimit {
    pub bytes: u64,
    /// The limit, less the use that the kernel cannot reclaim.
    pub left: u64,
}

/// The folders of our cgroups and their ancestors, each hierarchy innermost first. The versions name their files
/// differently, so each folder can be asked in both ways.
pub(super) struct Cgroups {
    dirs: Vec<PathBuf>,
}

impl Cgroups {
    pub fn find(root: &Path) -> Self {
        let memberships = read(&root.join("proc/self/cgroup"));
        let mounts = read(&root.join("proc/self/mountinfo"));
        let mut dirs = Vec::new();
        for mount in mounts.lines().filter_map(Mount::parse) {
            let Some(ours) = memberships.lines().find_map(|line| mount.member(line)) else { continue };
            // A container that sees the host's path for its cgroup has that cgroup as the top of the mount.
            let below = Path::new(ours).strip_prefix(&mount.top).ok();
            let below = below.filter(|path| path.components().all(|part| matches!(part, Component::Normal(_))));
            let top = root.join(mount.point.trim_start_matches('/'));
            dirs.extend(below.unwrap_or(Path::new("")).ancestors().map(|path| top.join(path)));
        }
        Self { dirs }
    }

    pub fn memory_limits(&self) -> impl Iterator<Item = MemoryLimit> {
        self.dirs.iter().filter_map(|dir| {
            let stat = read(&dir.join("memory.stat"));
            // Above memory.high a process is not killed, but slowed to a crawl.
            let set = ["memory.max", "memory.high", "memory.limit_in_bytes"].map(|file| number(dir, file));
            let bytes = set.into_iter().chain([field(&stat, "hierarchical_memory_limit")]).flatten().min()?;
            let (used, reclaimable) = match number(dir, "memory.current") {
                Some(used) => (used, &["active_file", "inactive_file", "slab_reclaimable"][..]),
                None => (
                    number(dir, "memory.usage_in_bytes").unwrap_or(0),
                    &["total_active_file", "total_inactive_file"][..],
                ),
            };
            let reclaimable = reclaimable.iter().filter_map(|key| field(&stat, key)).sum();
            Some(MemoryLimit { bytes, left: bytes.saturating_sub(used.saturating_sub(reclaimable)) })
        })
    }

    /// Each quota that is set, in cores.
    pub fn cpu_quotas(&self) -> impl Iterator<Item = f64> {
        self.dirs.iter().filter_map(|dir| {
            let (quota, period): (u64, u64) = match read(&dir.join("cpu.max")).trim().split_once(' ') {
                Some((quota, period)) => (quota.parse().ok()?, period.parse().ok()?),
                None => (number(dir, "cpu.cfs_quota_us")?, number(dir, "cpu.cfs_period_us")?),
            };
            Some(quota as f64 / period as f64)
        })
    }

    pub fn oom_kills(&self) -> Option<u64> {
        let files = self.dirs.iter().flat_map(|dir| [dir.join("memory.events"), dir.join("memory.oom_control")]);
        files.into_iter().find_map(|file| field(&read(&file), "oom_kill"))
    }
}

/// `None` also for "max" and -1, which mean no limit.
fn number(dir: &Path, file: &str) -> Option<u64> {
    read(&dir.join(file)).trim().parse().ok()
}

struct Mount<'a> {
    /// The cgroup that the mount point shows.
    top: String,
    point: String,
    /// For version 1, the one of our two controllers that it carries.
    controller: Option<&'a str>,
}

impl<'a> Mount<'a> {
    /// Reads `ID PARENT DEVICE TOP POINT OPTIONS... - TYPE SOURCE SUPER_OPTIONS`.
    fn parse(line: &'a str) -> Option<Self> {
        let (place, kind) = line.split_once(" - ")?;
        let (mut place, mut kind) = (place.split(' ').skip(3), kind.split(' '));
        let controller = match kind.next()? {
            "cgroup2" => None,
            "cgroup" => Some(kind.nth(1)?.split(',').find(|option| ["memory", "cpu"].contains(option))?),
            _ => return None,
        };
        let mut path = || Some(place.next()?.replace("\\040", " ").replace("\\134", "\\"));
        Some(Self { top: path()?, point: path()?, controller })
    }

    /// The path in `ID:CONTROLLERS:PATH`, if that line is about this hierarchy.
    fn member<'l>(&self, line: &'l str) -> Option<&'l str> {
        let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
        controllers.split(',').any(|name| name == self.controller.unwrap_or_default()).then_some(path)
    }
}

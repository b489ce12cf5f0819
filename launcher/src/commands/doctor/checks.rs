//! Decides what the facts mean. A failure would stop a start; a warning would slow or limit it.

use std::{
    io::{self, ErrorKind},
    net::SocketAddr,
};

use shardfleet_checkpoint::{Size, host::Host};
use shardfleet_planner::ROUTER_BYTES;

use super::probe::{Cache, Features, Hub, ModelLocation};

/// Below this, in memory or on disk, only the smallest models fit.
const ROOM_BYTES: u64 = 1 << 30;

/// The outcome of a check. A problem cannot be stated without its fix.
#[derive(Debug)]
pub enum Diagnosis {
    Ok(String),
    Warn { found: String, fix: String },
    Fail { found: String, fix: String },
}

impl Diagnosis {
    pub fn problem(stops_a_start: bool, found: String, fix: impl Into<String>) -> Self {
        let fix = fix.into();
        if stops_a_start { Self::Fail { found, fix } } else { Self::Warn { found, fix } }
    }

    pub fn line(&self, check: &str) -> String {
        match self {
            Self::Ok(found) => format!("ok    {check:<14} {found}"),
            Self::Warn { found, fix } => format!("warn  {check:<14} {found}. Fix: {fix}"),
            Self::Fail { found, fix } => format!("FAIL  {check:<14} {found}. Fix: {fix}"),
        }
    }
}

pub fn processor(features: Features) -> Diagnosis {
    let wanted = [("AVX2", features.avx2), ("FMA", features.fma), ("F16C", features.f16c)];
    let missing: Vec<_> = wanted.iter().filter(|(_, present)| !present).map(|&(name, _)| name).collect();
    match features {
        Features { avx512: true, .. } => Diagnosis::Ok("AVX-512".into()),
        _ if missing.is_empty() => Diagnosis::Ok("AVX2, FMA and F16C".into()),
        Features { x86: true, .. } => Diagnosis::Warn {
            found: format!("no {}, so the slow portable kernels will run", missing.join(", ")),
            fix: "in a virtual machine, pass the host's processor through (QEMU: -cpu host); else use a newer one"
                .into(),
        },
        _ => Diagnosis::Warn {
            found: "not x86-64, so the slow portable kernels will run".into(),
            fix: "for speed, use an x86-64 processor with AVX2".into(),
        },
    }
}

pub fn cores(host: &Host, shards: usize) -> Diagnosis {
    let quota = host.cpu_quota.map(|quota| format!(", under a cgroup quota of {quota:.2}")).unwrap_or_default();
    let found = format!("{} usable{quota}", host.cores);
    if host.cpu_quota.is_some_and(|quota| quota < 1.0) {
        let fix = "raise the limit to a whole core or more (Docker: --cpus; Kubernetes: resources.limits.cpu)";
        Diagnosis::problem(false, format!("{found}, so every step will be throttled"), fix)
    } else if shards > host.cores {
        let fix = format!("give --num-shard {} or less, or allow more cores", host.cores);
        Diagnosis::problem(false, format!("{found}, so {shards} shards will take turns"), fix)
    } else {
        Diagnosis::Ok(found)
    }
}

pub fn memory(host: &Host) -> Diagnosis {
    let limit =
        host.memory_limit.map_or("no cgroup limit".into(), |limit| format!("a cgroup limit of {}", Size(limit)));
    let found = format!("{} free to use, with {limit}", Size(host.memory_bytes));
    if host.memory_bytes >= ROOM_BYTES {
        return Diagnosis::Ok(found);
    }
    let fix = if host.memory_bytes < host.machine_available_bytes {
        "raise the limit (Docker: --memory; Kubernetes: resources.limits.memory; systemd: MemoryMax)"
    } else {
        "stop other programs or add memory"
    };
    let hopeless = host.memory_bytes <= ROUTER_BYTES;
    let found = format!("{found}, which holds {}", if hopeless { "no model" } else { "only the smallest models" });
    Diagnosis::problem(hopeless, found, format!("{fix}; `shardfleet plan` shows what a model needs"))
}

pub fn shared_memory(free_bytes: Option<u64>, shards: usize, rank_bytes: u64) -> Diagnosis {
    // One shard needs none, but it is worth knowing that two would not start.
    let counted = shards.max(2);
    let needed = Size(counted as u64 * rank_bytes);
    let found = free_bytes.map_or("there is no /dev/shm".into(), |free| format!("{} free in /dev/shm", Size(free)));
    let found = format!("{found}, and {counted} shards need {needed}");
    if free_bytes.unwrap_or(0) >= needed.0 {
        return Diagnosis::Ok(found);
    }
    Diagnosis::problem(shards > 1, found, crate::machine::shared_memory::FIX)
}

pub fn cache(cache: &Cache, model: &ModelLocation) -> Diagnosis {
    let dir = cache.dir.display();
    match (&cache.writable, cache.free_bytes) {
        (Err(error), _) => Diagnosis::problem(
            matches!(model, ModelLocation::NotNamed | ModelLocation::ToDownload),
            format!("nothing can be downloaded to {dir}: {error}"),
            "set HF_HUB_CACHE or HF_HOME to a writable folder, or change this one's permissions",
        ),
        (_, Some(free)) if free < ROOM_BYTES => Diagnosis::problem(
            free == 0 && matches!(model, ModelLocation::NotNamed | ModelLocation::ToDownload),
            format!("{dir} has only {} free", Size(free)),
            "delete models that are not needed, or set HF_HUB_CACHE to a larger volume",
        ),
        (_, Some(free)) => Diagnosis::Ok(format!("{dir} is writable, with {} free", Size(free))),
        (_, None) => Diagnosis::Ok(format!("{dir} is writable")),
    }
}

pub fn hub(hub: &Hub, model: &ModelLocation) -> Diagnosis {
    match (hub, model) {
        (_, ModelLocation::Invalid(reason)) => {
            Diagnosis::problem(true, reason.clone(), "correct --model-id or --revision")
        }
        (Hub::Unneeded, _) => Diagnosis::Ok("not needed, since the model is a folder".into()),
        (Hub::Offline, ModelLocation::ToDownload) => Diagnosis::problem(
            true,
            "HF_HUB_OFFLINE is set, and the model is not in the cache".into(),
            "start once without HF_HUB_OFFLINE, or give --model-id a folder",
        ),
        (Hub::Offline, _) => Diagnosis::Ok("not asked, since HF_HUB_OFFLINE is set".into()),
        (Hub::Answers { endpoint }, ModelLocation::NotNamed) => Diagnosis::Ok(format!("{endpoint} answers")),
        (Hub::Answers { endpoint }, _) => Diagnosis::Ok(format!("{endpoint} has the model")),
        (Hub::Fails { reason }, ModelLocation::Cached) => Diagnosis::problem(
            false,
            reason.clone(),
            "the cached copy will be used; set HF_HUB_OFFLINE=1 to stop asking",
        ),
        (Hub::Fails { reason }, _) => Diagnosis::problem(
            true,
            reason.clone(),
            "correct that, or work without the hub: give --model-id a folder, or set HF_HUB_OFFLINE=1 for a cached model",
        ),
    }
}

pub fn folder(read: anyhow::Result<()>) -> Diagnosis {
    match read {
        Ok(()) => Diagnosis::Ok("its config, tokenizer and weight files can be read".into()),
        Err(error) => Diagnosis::problem(true, error.to_string(), "correct that, or give the model's hub id"),
    }
}

pub fn port(address: SocketAddr, bound: io::Result<()>) -> Diagnosis {
    let Err(error) = bound else { return Diagnosis::Ok(format!("{address} is free")) };
    let fix = match error.kind() {
        ErrorKind::AddrInUse => "stop what uses it (`ss -ltnp` names it), or choose another --port",
        ErrorKind::PermissionDenied => "choose a --port of 1024 or more, or grant CAP_NET_BIND_SERVICE",
        _ => "give --hostname one of this machine's addresses, such as 127.0.0.1",
    };
    Diagnosis::problem(true, format!("cannot listen on {address}: {error}"), fix)
}

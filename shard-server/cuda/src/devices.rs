//! The GPUs that this process can see, and which of them a user means.
//!
//! The driver applies `CUDA_VISIBLE_DEVICES`, so an index here counts visible GPUs only.
#![allow(unsafe_code)]

mod nvml;

use std::ffi::CStr;
use std::fmt;

use cudarc::driver::sys::{self, CUdevice, CUdevice_attribute as Attribute, CUuuid};
pub use nvml::Nvml;
use shardfleet_backend::{Error, Result};

use crate::libraries::{self, check};

/// The first with `ldmatrix` and `mma.m16n8k8`.
pub const OLDEST: Capability = Capability { major: 7, minor: 5 };

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Capability {
    pub major: u32,
    pub minor: u32,
}

impl fmt::Display for Capability {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.major, self.minor)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Gpu {
    /// Its index among the visible GPUs.
    pub ordinal: usize,
    /// `GPU-...`, or `MIG-...` for a slice, as `nvidia-smi -L` prints it.
    pub uuid: String,
    pub name: String,
    pub memory_bytes: u64,
    pub capability: Capability,
}

impl Gpu {
    pub fn has_bf16(&self) -> bool {
        self.capability.major >= 8
    }

    pub fn is_slice(&self) -> bool {
        is_slice(&self.uuid)
    }

    /// Refuses a card that the kernels cannot run on.
    pub fn check_supported(&self) -> Result<()> {
        if self.capability >= OLDEST {
            return Ok(());
        }
        Err(Error::Device(format!(
            "{self} has compute capability {}, and {OLDEST} or later is needed (a T4, an RTX 20 or newer). Choose \
             another with --gpus, or use --device cpu",
            self.capability
        )))
    }
}

impl fmt::Display for Gpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({})", self.name, self.uuid)
    }
}

/// Every visible GPU, supported or not.
pub fn list() -> Result<Vec<Gpu>> {
    libraries::driver()?;
    let mut count = 0;
    // SAFETY: the driver has started, and the pointer is to a live integer.
    check(unsafe { sys::cuDeviceGetCount(&mut count) }, "count the GPUs")?;
    (0..count as usize).map(describe).collect()
}

/// The supported GPU that an index, a UUID or a MIG id names.
pub fn find(selector: &str) -> Result<Gpu> {
    let gpu = pick(selector, &list()?)?.clone();
    gpu.check_supported()?;
    Ok(gpu)
}

/// Asks the driver about one GPU, without making a context on it.
pub fn describe(ordinal: usize) -> Result<Gpu> {
    let device = handle(ordinal)?;
    let doing = format!("describe GPU {ordinal}");
    let mut name = [0u8; 256];
    let (mut memory, mut major, mut minor) = (0, 0, 0);
    let (mut own, mut card) = (CUuuid { bytes: [0; 16] }, CUuuid { bytes: [0; 16] });
    // SAFETY: the driver has started, each pointer is to a live value of its type, and the name keeps its last zero.
    let results = unsafe {
        [
            sys::cuDeviceGetName(name.as_mut_ptr().cast(), name.len() as i32 - 1, device),
            sys::cuDeviceTotalMem_v2(&mut memory, device),
            sys::cuDeviceGetAttribute(&mut major, Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device),
            sys::cuDeviceGetAttribute(&mut minor, Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device),
            sys::cuDeviceGetUuid_v2(&mut own, device),
            sys::cuDeviceGetUuid(&mut card, device),
        ]
    };
    results.into_iter().try_for_each(|result| check(result, &doing))?;
    let name = CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned();
    // For a slice, the older call gives the UUID of the whole card.
    let kind = if own.bytes != card.bytes || name.contains(" MIG ") { "MIG" } else { "GPU" };
    Ok(Gpu {
        ordinal,
        uuid: format_uuid(kind, own.bytes.map(|byte| byte.to_ne_bytes()[0])),
        name,
        memory_bytes: memory as u64,
        capability: Capability { major: major as u32, minor: minor as u32 },
    })
}

/// Whether `from` can read the memory of `to` directly, over NVLink or PCIe.
pub fn has_peer_access(from: &Gpu, to: &Gpu) -> Result<bool> {
    let (from, to, mut can) = (handle(from.ordinal)?, handle(to.ordinal)?, 0);
    // SAFETY: the driver has started, and the pointer is to a live integer.
    check(unsafe { sys::cuDeviceCanAccessPeer(&mut can, from, to) }, "ask about peer access")?;
    Ok(can != 0)
}

fn handle(ordinal: usize) -> Result<CUdevice> {
    libraries::driver()?;
    let mut device = 0;
    // SAFETY: the driver has started, and the pointer is to a live integer.
    check(unsafe { sys::cuDeviceGet(&mut device, ordinal as i32) }, &format!("find GPU {ordinal}"))?;
    Ok(device)
}

fn format_uuid(kind: &str, bytes: [u8; 16]) -> String {
    let hex = format!("{:032x}", u128::from_be_bytes(bytes));
    format!("{kind}-{}-{}-{}-{}-{}", &hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..])
}

pub fn is_slice(selector: &str) -> bool {
    selector.starts_with("MIG-")
}

/// As in `CUDA_VISIBLE_DEVICES`, the start of a UUID is enough where only one has it.
fn pick<'a>(selector: &str, visible: &'a [Gpu]) -> Result<&'a Gpu> {
    let matches: Vec<_> = match selector.parse::<usize>() {
        Ok(index) => visible.get(index).into_iter().collect(),
        Err(_) if selector.starts_with("GPU-") || is_slice(selector) => {
            let start = selector.to_ascii_lowercase();
            visible.iter().filter(|gpu| gpu.uuid.to_ascii_lowercase().starts_with(&start)).collect()
        }
        Err(_) => {
            return Err(Error::Device(format!(
                "{selector:?} is not a GPU's index, its UUID (GPU-...) or a MIG id (MIG-...). `nvidia-smi -L` lists them"
            )));
        }
    };
    let problem = match matches[..] {
        [gpu] => return Ok(gpu),
        [] => "no visible GPU",
        _ => "more than one GPU",
    };
    let choices: Vec<_> = visible.iter().map(|gpu| format!("{}: {gpu}", gpu.ordinal)).collect();
    Err(Error::Device(format!("{selector} names {problem}. The visible ones are {}", choices.join(", "))))
}

/// One entry of a user's list.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Selected {
    Visible(Gpu),
    /// A process sees at most one MIG slice of a card, so this one shows only to a process that is given it alone.
    HiddenSlice(String),
}

/// The GPUs that `--gpus` names, in its order, or else all that `CUDA_VISIBLE_DEVICES` allows, in that order.
pub fn select(gpus: &[String], variable: Option<&str>, visible: &[Gpu]) -> Result<Vec<Selected>> {
    let allowed: Vec<_> = variable.iter().flat_map(|list| list.split(',')).map(str::trim).collect();
    let allowed: Vec<_> = allowed.into_iter().filter(|entry| !entry.is_empty()).collect();
    let resolve = |selector: &str| match pick(selector, visible) {
        Ok(gpu) => Ok(Selected::Visible(gpu.clone())),
        Err(_) if is_slice(selector) && (variable.is_none() || allowed.contains(&selector)) => {
            Ok(Selected::HiddenSlice(selector.into()))
        }
        Err(error) => Err(error),
    };
    let slices = !allowed.is_empty() && allowed.iter().all(|entry| is_slice(entry));
    if variable.is_some() && visible.is_empty() {
        return Err(Error::Device("CUDA_VISIBLE_DEVICES hides every GPU. Correct it or unset it".into()));
    }
    // The driver drops an entry that it does not know, and all after it, without a word.
    if let Some(entry) = allowed.get(visible.len()).filter(|entry| !slices && !entry.starts_with('-')) {
        return Err(Error::Device(format!(
            "CUDA_VISIBLE_DEVICES has the entry {entry:?}, which names no GPU. `nvidia-smi -L` lists them"
        )));
    }
    let all: Vec<_> = if slices {
        allowed.iter().map(|entry| resolve(entry)).collect::<Result<_>>()?
    } else {
        visible.iter().cloned().map(Selected::Visible).collect()
    };
    if gpus.is_empty() {
        return Ok(all);
    }
    let indexed = |selector: &str| all.get(selector.parse::<usize>().ok()?).cloned();
    gpus.iter().map(|selector| indexed(selector).map_or_else(|| resolve(selector), Ok)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What the driver lists, given the first byte of each UUID.
    fn visible(kind: &str, ids: &[u8]) -> Vec<Gpu> {
        let gpu = |(ordinal, &id)| Gpu {
            ordinal,
            uuid: format_uuid(kind, [id; 16]),
            name: "Card".into(),
            memory_bytes: 1 << 30,
            capability: OLDEST,
        };
        ids.iter().enumerate().map(gpu).collect()
    }

    fn chosen(gpus: &[&str], variable: Option<&str>, visible: &[Gpu]) -> String {
        let gpus: Vec<_> = gpus.iter().map(|gpu| gpu.to_string()).collect();
        let name = |selected| match selected {
            Selected::Visible(gpu) => gpu.uuid[..6].to_string(),
            Selected::HiddenSlice(id) => format!("hidden {id}"),
        };
        match select(&gpus, variable, visible) {
            Ok(all) => all.into_iter().map(name).collect::<Vec<_>>().join(" "),
            Err(error) => error.to_string(),
        }
    }

    #[test]
    fn ranks_follow_the_order_of_the_list() {
        let three = visible("GPU", &[0xa0, 0xa1, 0xb2]);
        assert_eq!(chosen(&[], None, &three), "GPU-a0 GPU-a1 GPU-b2");
        assert_eq!(chosen(&["2", "0"], None, &three), "GPU-b2 GPU-a0");
        assert_eq!(chosen(&["GPU-B", &three[1].uuid], None, &three), "GPU-b2 GPU-a1");
    }

    #[test]
    fn indices_count_what_the_variable_shows() {
        let shown = visible("GPU", &[0xb2, 0xa0]);
        assert_eq!(chosen(&[], Some("2,0"), &shown), "GPU-b2 GPU-a0");
        assert_eq!(chosen(&[], Some("GPU-b2,0,-1,1"), &shown), "GPU-b2 GPU-a0");
        assert_eq!(chosen(&["1"], Some("2,0"), &shown), "GPU-a0");
        assert!(chosen(&["2"], Some("2,0"), &shown).contains("2 names no visible GPU"));
    }

    #[test]
    fn slices_that_the_driver_hides_are_kept() {
        let shown = visible("MIG", &[0xc0]);
        assert_eq!(chosen(&[], Some("MIG-c0c0,MIG-d1d1"), &shown), "MIG-c0 hidden MIG-d1d1");
        assert_eq!(chosen(&["1"], Some("MIG-c0c0,MIG-d1d1"), &shown), "hidden MIG-d1d1");
        assert_eq!(chosen(&["MIG-d1d1"], None, &shown), "hidden MIG-d1d1");
        assert!(chosen(&["MIG-d1d1"], Some("MIG-c0c0"), &shown).contains("no visible GPU"));
    }

    #[test]
    fn mistakes_are_named() {
        let two = visible("GPU", &[0xa0, 0xa1]);
        assert!(chosen(&["GPU-a"], None, &two).contains("more than one"));
        assert!(chosen(&["cuda:0"], None, &two).contains("\"cuda:0\" is not a GPU's index"));
        assert!(chosen(&[], Some("0,1,7"), &two).contains("\"7\", which names no GPU"));
        assert!(chosen(&[], Some(""), &[]).contains("hides every GPU"));
    }

    #[test]
    fn an_old_card_is_refused() {
        let mut gpu = visible("GPU", &[1]).remove(0);
        assert!(gpu.check_supported().is_ok());
        gpu.capability.minor = 0;
        assert!(gpu.check_supported().unwrap_err().to_string().contains("7.0, and 7.5 or later"));
    }
}

//! Compiles the kernels for a GPU, and keeps the result on disk.
//!
//! A cached file is named by everything that went into it, appears by a rename, and ends in a checksum. So shards that
//! start together need no lock: at worst each compiles.

use std::{
    env, fs,
    hash::{DefaultHasher, Hash, Hasher},
    io::{self, Write},
    path::{Path, PathBuf},
    time::Instant,
};

use shardfleet_backend::{Precision, Result};

use crate::{
    devices::Capability,
    ffi::nvrtc,
    libraries::{self, Kind},
    packing::{Format, PackedCodes},
};

macro_rules! sources {
    ($($name:literal),*) => { [$(($name, include_str!(concat!("../kernels/", $name)))),*] };
}

const SOURCES: &[(&str, &str)] = &sources![
    "activations.cu",
    "adapters.cuh",
    "all.cu",
    "attention.cu",
    "block.cuh",
    "delta_net.cu",
    "eight.cuh",
    "experts.cu",
    "fp8.cuh",
    "full_attention.cuh",
    "images.cu",
    "layers.cu",
    "packed.cuh",
    "params.cuh",
    "pictures.cuh",
    "primitives.cuh",
    "probe.cu",
    "products.cu",
    "quantized.cu",
    "sample.cu",
    "sums.cu",
    "tables.cu",
    "thin.cuh",
    "tiled.cuh"
];

/// Kernels that are compiled together. A shard compiles only those that its model needs.
#[derive(Clone, Copy)]
pub enum Unit {
    Common,
    /// For heads of this size.
    Attention(usize),
    Weights(Format),
    /// For experts with these codes, or with none, in 16 bits.
    Experts(Option<PackedCodes>),
    DeltaNet,
    Images,
}

/// Differs between builds whose kernels do.
pub fn source_digest() -> String {
    format!("{:016x}", checksum(SOURCES))
}

pub fn cubin(Capability { major, minor }: Capability, precision: Precision, unit: Unit) -> Result<Vec<u8>> {
    let library = libraries::open(Kind::Nvrtc)?;
    let mut options = vec![
        format!("--gpu-architecture=sm_{major}{minor}"),
        format!("-DHALF_IS_BF16={}", u8::from(precision == Precision::Bf16)),
        "--std=c++17".to_owned(),
        "-default-device".to_owned(),
    ];
    let first = match unit {
        Unit::Common => "all.cu",
        Unit::Attention(head_dim) => {
            options.push(format!("-DONLY_HEAD={head_dim}"));
            "attention.cu"
        }
        Unit::DeltaNet => "delta_net.cu",
        Unit::Images => "images.cu",
        Unit::Experts(codes) => {
            options.extend([
                "-DONLY_SOME".into(),
                format!("-DWITH_{}", codes.map_or("dense", PackedCodes::name).to_uppercase()),
            ]);
            "experts.cu"
        }
        Unit::Weights(Format { codes, group_size, thin_order }) => {
            options.extend(["-DONLY_SOME".into(), format!("-DWITH_{}", codes.name().to_uppercase())]);
            if thin_order {
                options.extend([format!("-DTHIN_BITS={}", 4 * codes.planes()), format!("-DTHIN_GROUP={group_size}")]);
            }
            "quantized.cu"
        }
    };
    let mut sources = SOURCES.to_vec();
    sources.sort_by_key(|source| source.0 != first);
    let key = checksum((&sources, &options, library.version.to_string()));
    let path = cache_folder().map(|folder| folder.join(format!("sm_{major}{minor}-{key:016x}.cubin")));
    cached(path.as_deref(), || {
        let started = Instant::now();
        let cubin = nvrtc::compile(library, &sources, &options)?;
        let seconds = started.elapsed().as_secs_f32();
        tracing::info!("compiled the kernels for sm_{major}{minor} with NVRTC {} in {seconds:.1} s", library.version);
        Ok(cubin)
    })
}

fn cache_folder() -> Option<PathBuf> {
    let set = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let caches = || set("XDG_CACHE_HOME").or_else(|| Some(set("HOME")?.join(".cache")));
    set("SHARDFLEET_KERNEL_CACHE").or_else(|| Some(caches()?.join("shardfleet/kernels")))
}

fn cached(path: Option<&Path>, make: impl FnOnce() -> Result<Vec<u8>>) -> Result<Vec<u8>> {
    let Some(path) = path else { return make() };
    if let Some(cubin) = read(path) {
        return Ok(cubin);
    }
    let cubin = make()?;
    if let Err(error) = write(path, &cubin) {
        let path = path.display();
        tracing::warn!(
            "cannot write {path} ({error}), so each start compiles the kernels: set SHARDFLEET_KERNEL_CACHE"
        );
    }
    Ok(cubin)
}

fn read(path: &Path) -> Option<Vec<u8>> {
    let file = fs::read(path).ok()?;
    let (cubin, sum) = file.split_last_chunk()?;
    (checksum(cubin) == u64::from_le_bytes(*sum)).then(|| cubin.to_vec())
}

fn write(path: &Path, cubin: &[u8]) -> io::Result<()> {
    let folder = path.parent().unwrap_or(path);
    fs::create_dir_all(folder)?;
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    file.write_all(cubin)?;
    file.write_all(&checksum(cubin).to_le_bytes())?;
    file.persist(path)?;
    Ok(())
}

fn checksum(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_cache_gives_back_only_a_whole_file() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("new/kernels.cubin");
        let get = |fresh: u8| cached(Some(&path), || Ok(vec![fresh; 100])).unwrap();
        assert_eq!((get(1), get(2)), (vec![1; 100], vec![1; 100]));

        fs::write(&path, &fs::read(&path).unwrap()[..60]).unwrap();
        assert_eq!((get(3), get(4)), (vec![3; 100], vec![3; 100]));
        assert_eq!(cached(Some(&path.join("under a file")), || Ok(vec![5])).unwrap(), [5]);
    }

    #[test]
    fn every_kernel_file_is_built_in() {
        let files = fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/kernels")).unwrap();
        for name in files.map(|file| file.unwrap().file_name()) {
            assert!(SOURCES.iter().any(|source| name == source.0), "{name:?}");
        }
    }
}

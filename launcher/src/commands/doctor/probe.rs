//! Gathers facts about this machine without judging them, and leaves nothing behind.

use std::{
    io,
    net::SocketAddr,
    path::{Path, PathBuf},
};

use shardfleet_checkpoint::{CLIP_TOKENIZER, HubOptions, ModelConfig, Slice, Source, T5_TOKENIZER, Weights, host};

/// The processor's features that the kernels can use.
#[derive(Clone, Copy, Default)]
pub struct Features {
    pub x86: bool,
    pub avx512: bool,
    pub avx2: bool,
    pub fma: bool,
    pub f16c: bool,
}

/// Where the model would come from.
#[derive(Clone, Debug, PartialEq)]
pub enum ModelLocation {
    NotNamed,
    Folder,
    Cached,
    ToDownload,
    /// Neither a folder nor a hub id, with the reason.
    Invalid(String),
}

pub struct Cache {
    pub dir: PathBuf,
    pub writable: io::Result<()>,
    pub free_bytes: Option<u64>,
}

pub enum Hub {
    Unneeded,
    Offline,
    Answers { endpoint: String },
    Fails { reason: String },
}

#[cfg(target_arch = "x86_64")]
pub fn features() -> Features {
    Features {
        x86: true,
        avx512: shardfleet_shard::Isa::available()[0].name().starts_with("avx512"),
        avx2: is_x86_feature_detected!("avx2"),
        fma: is_x86_feature_detected!("fma"),
        f16c: is_x86_feature_detected!("f16c"),
    }
}

#[cfg(not(target_arch = "x86_64"))]
pub fn features() -> Features {
    Features::default()
}

pub fn model(hub: &HubOptions, source: Option<&Source>) -> ModelLocation {
    let Some(source) = source else { return ModelLocation::NotNamed };
    match source.is_folder() {
        Ok(true) => ModelLocation::Folder,
        Ok(false) if hub.has_cached(source) => ModelLocation::Cached,
        Ok(false) => ModelLocation::ToDownload,
        Err(error) => ModelLocation::Invalid(error.to_string()),
    }
}

pub fn cache(dir: &Path) -> Cache {
    // A cache that does not exist yet would be made in its nearest ancestor that does.
    let existing = dir.ancestors().find(|path| path.symlink_metadata().is_ok()).unwrap_or(Path::new("."));
    // Downloads lock files, which some network volumes cannot do.
    let writable = tempfile::tempfile_in(existing).and_then(|file| Ok(file.try_lock()?));
    Cache { dir: dir.to_owned(), writable, free_bytes: host::free_space(existing) }
}

pub async fn hub(hub: &HubOptions, source: Option<&Source>, model: &ModelLocation) -> Hub {
    match model {
        ModelLocation::Folder | ModelLocation::Invalid(_) => Hub::Unneeded,
        _ if hub.is_offline() => Hub::Offline,
        _ => match hub.probe(source).await {
            Ok(()) => Hub::Answers { endpoint: hub.endpoint() },
            Err(reason) => Hub::Fails { reason },
        },
    }
}

pub fn port(address: SocketAddr) -> io::Result<()> {
    std::net::TcpListener::bind(address).map(drop)
}

/// Reads a model's folder as a start would, short of the weights' values.
pub fn folder(dir: &Path, shards: usize) -> anyhow::Result<()> {
    let config = ModelConfig::load(dir)?;
    Slice::of(&config, 0, shards)?;
    Weights::open(dir)?;
    for folder in if config.image().is_some() { &[CLIP_TOKENIZER, T5_TOKENIZER][..] } else { &[""] } {
        shardfleet_tokenizer::Tokenizer::load(&dir.join(folder))?;
    }
    Ok(())
}

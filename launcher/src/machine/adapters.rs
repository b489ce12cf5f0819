//! Finds LoRA adapters, and checks each against its model as a shard will.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use shardfleet_checkpoint::{AdapterSlots, Files, HubOptions, ModelConfig, Task, fetch};
use shardfleet_router::{Adapter, AdapterOpener};
use shardfleet_shard::{AdapterReader, RankAdapter};

use crate::flags::lora::{AdapterList, LoraArgs, NamedSource};

async fn open(
    NamedSource { name, source }: NamedSource,
    base: &ModelConfig,
    rank: usize,
    hub: &HubOptions,
) -> Result<Adapter> {
    ensure!(!Path::new(&source.model_id).is_file(), "that is a file: give the folder that holds adapter_config.json");
    let found = fetch(&source, Files::Adapter, hub).await?;
    // Other processes have other working directories.
    let whole_path = std::path::absolute(&found.dir)?.display().to_string();
    let mut config = base.clone();
    config.adapter_slots = Some(AdapterSlots { count: 1, rank });
    let read = move || AdapterReader::new(&config, 0, 1)?.read(&found.dir);
    let RankAdapter { digest, rank, .. } = tokio::task::spawn_blocking(read).await??;
    let model_id = if found.commit.is_some() { source.model_id } else { whole_path };
    Ok(Adapter { name, model_id, revision: found.commit, digest, rank: rank as u32 })
}

/// Those of `list`, none of which may have more than this `rank`.
pub async fn open_all(list: &AdapterList, base: &ModelConfig, rank: usize, hub: &HubOptions) -> Result<Vec<Adapter>> {
    let mut adapters = Vec::new();
    for named in list.sources()? {
        let context = format!("cannot serve the adapter {:?}", named.name);
        adapters.push(open(named, base, rank, hub).await.context(context)?);
    }
    Ok(adapters)
}

/// Those that the flags name. It raises the rank of the slots in `config` to take them.
pub async fn open_named(args: &LoraArgs, config: &mut ModelConfig, hub: &HubOptions) -> Result<Vec<Adapter>> {
    let adapters = open_all(&args.adapters, config, args.rank_limit(), hub).await?;
    if let Some(slots) = &mut config.adapter_slots {
        slots.rank = adapters.iter().map(|adapter| adapter.rank as usize).fold(slots.rank, usize::max);
    }
    Ok(adapters)
}

/// For the adapters that a router is asked to load. None for a model that cannot have any.
pub fn opener(base: &ModelConfig, hub: &HubOptions) -> Option<AdapterOpener> {
    let Task::Generate(_) = base.task else { return None };
    let (base, hub) = (base.clone(), hub.clone());
    Some(Box::new(move |name, path, rank| {
        let (base, hub) = (base.clone(), hub.clone());
        Box::pin(async move {
            open(NamedSource::new(&name, &path), &base, rank, &hub).await.map_err(|error| format!("{error:#}"))
        })
    }))
}

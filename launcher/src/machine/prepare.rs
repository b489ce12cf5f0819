//! From a model's name and the flags to its files and a plan that fits this machine.

use anyhow::Result;
use shardfleet_checkpoint::{Checkpoint, Files, HubOptions, ModelConfig, Source, fetch};
use shardfleet_planner::Plan;

use super::Machine;
use crate::flags::ReplicaArgs;

pub struct PreparedModel {
    pub checkpoint: Checkpoint,
    pub config: ModelConfig,
    pub machine: Machine,
    pub plan: Plan,
}

/// False too where the config cannot be had.
pub async fn is_encoder(source: &Source, hub: HubOptions) -> bool {
    let checkpoint = fetch(source, Files::Config, &hub).await;
    checkpoint.and_then(|it| ModelConfig::load_for_planning(&it.dir)).is_ok_and(|config| config.encoder.is_some())
}

/// Plans before it fetches the weights, so that a model that cannot run costs no download.
pub async fn prepare(source: &Source, hub: HubOptions, args: &ReplicaArgs, machine: Machine) -> Result<PreparedModel> {
    let metadata = fetch(source, Files::Metadata, &hub).await?;
    let config = args.quantize.apply(ModelConfig::load(&metadata.dir)?)?;
    args.check()?;
    args.plan_options().check(&config)?;
    let machine = machine.for_model(&config, args)?;
    let planned = |checkpoint: &Checkpoint| -> Result<Plan> {
        machine.plan(&config, config.weight_dtype(&checkpoint.dir, args.dtype)?, args)
    };
    machine.check_group(planned(&metadata)?.num_shard)?;
    let checkpoint = fetch(&Source { revision: metadata.commit, ..source.clone() }, Files::All, &hub).await?;
    // The tensors' own precision, unknown until now, outranks the config's.
    Ok(PreparedModel { plan: planned(&checkpoint)?, checkpoint, config, machine })
}

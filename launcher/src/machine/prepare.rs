//! From a model's name and the flags to its files and a plan that fits this machine.

use anyhow::Result;
use shardfleet_checkpoint::{Checkpoint, Files, HubOptions, ModelConfig, Source, fetch};
use shardfleet_planner::Plan;

use super::{Machine, PlanInput, task::TaskKind};
use crate::flags::ReplicaArgs;

pub struct PreparedModel {
    pub checkpoint: Checkpoint,
    pub config: ModelConfig,
    pub task: TaskKind,
    pub machine: Machine,
    pub plan: Plan,
}

/// A model's task, from its config alone. `None` if that cannot be had.
pub async fn fetch_task(source: &Source, hub: HubOptions) -> Option<TaskKind> {
    let checkpoint = fetch(source, Files::Config, &hub).await.ok()?;
    Some(TaskKind::of(&ModelConfig::load_for_planning(&checkpoint.dir).ok()?))
}

/// Plans before it fetches the weights, so that a model that cannot run costs no download.
pub async fn prepare(source: &Source, hub: HubOptions, args: &ReplicaArgs, machine: Machine) -> Result<PreparedModel> {
    let metadata = fetch(source, Files::Metadata, &hub).await?;
    let config = args.quantize.apply(ModelConfig::load(&metadata.dir)?)?;
    let task = TaskKind::of(&config);
    args.check()?;
    args.plan_options().check(&config)?;
    let machine = machine.for_model(&config, args)?;
    let planned = |checkpoint: &Checkpoint| -> Result<Plan> {
        let dtype = config.weight_dtype(&checkpoint.dir, args.dtype)?;
        machine.plan(PlanInput { config: &config, task, dtype }, args)
    };
    machine.check_group(planned(&metadata)?.num_shard)?;
    let checkpoint = fetch(&Source { revision: metadata.commit, ..source.clone() }, Files::All, &hub).await?;
    // The tensors' own precision, unknown until now, outranks the config's.
    Ok(PreparedModel { plan: planned(&checkpoint)?, checkpoint, config, task, machine })
}

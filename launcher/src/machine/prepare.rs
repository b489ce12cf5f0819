//! From a model's name and the flags to its files and a plan that fits this machine.

use anyhow::Result;
use shardfleet_checkpoint::{Checkpoint, Files, ModelConfig, Source, open};
use shardfleet_planner::Plan;
use shardfleet_router::Adapter;

use super::{Machine, PlanInput, adapters, draft, task::TaskKind};
use crate::flags::{ModelArgs, ReplicaArgs};

pub struct PreparedModel {
    pub checkpoint: Checkpoint,
    pub config: ModelConfig,
    pub adapters: Vec<Adapter>,
    pub task: TaskKind,
    pub machine: Machine,
    pub plan: Plan,
}

/// A model's task, from its config alone. `None` if that cannot be had.
pub async fn fetch_task(model: &ModelArgs) -> Option<TaskKind> {
    Some(TaskKind::of(&model.open(Files::Config).await.ok()?.config_for_planning().ok()?))
}

/// Plans before it fetches the weights, so that a model that cannot run costs no download.
pub async fn prepare(model: &ModelArgs, args: &ReplicaArgs, machine: Machine) -> Result<PreparedModel> {
    let metadata = model.open(Files::Metadata).await?;
    let mut config = args.apply(metadata.config()?)?;
    let adapters = adapters::open_named(&args.lora, &mut config, &model.hub()).await?;
    draft::open_named(&args.draft, &mut config, Files::Metadata, &model.hub()).await?;
    draft::check_vocabulary(&metadata, &config)?;
    let task = TaskKind::of(&config);
    model.task.check(config.task.name())?;
    args.check()?;
    args.plan_options().check(&config)?;
    let machine = machine.for_model(&config, args)?;
    let planned = |checkpoint: &Checkpoint, config: &ModelConfig| -> Result<Plan> {
        let dtype = config.weight_dtype(&checkpoint.dir, args.dtype)?;
        machine.plan(PlanInput { config, task, dtype }, args)
    };
    machine.check_group(planned(&metadata, &config)?.num_shard)?;
    let source = Source { revision: metadata.commit, ..model.source()? };
    let checkpoint = open(&source, &metadata.overrides, Files::All, &model.hub()).await?;
    draft::open_named(&args.draft, &mut config, Files::All, &model.hub()).await?;
    // The tensors' own precision, unknown until now, outranks the config's.
    Ok(PreparedModel { plan: planned(&checkpoint, &config)?, checkpoint, config, adapters, task, machine })
}

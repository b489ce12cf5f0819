//! From a model's name and the flags to its files and a plan that fits this machine.

use anyhow::{Result, bail};
use shardfleet_checkpoint::{Checkpoint, Embedding, Files, Head, HubOptions, ModelConfig, Source, fetch};
use shardfleet_planner::Plan;
use shardfleet_router::Task;
use shardfleet_shard::Isa;

use crate::{machine::Machine, options::ReplicaArgs};

/// Chooses slower kernels than the processor allows, to test or compare them.
const KERNELS_VARIABLE: &str = "SHARDFLEET_CPU_KERNELS";

pub struct Model {
    pub checkpoint: Checkpoint,
    pub config: ModelConfig,
    pub machine: Machine,
    pub plan: Plan,
}

pub fn kernels() -> Result<Isa> {
    let available = Isa::available();
    let Some(wanted) = std::env::var(KERNELS_VARIABLE).ok().filter(|name| !name.is_empty()) else {
        return Ok(available[0]);
    };
    match available.iter().find(|isa| isa.name() == wanted) {
        Some(isa) => Ok(*isa),
        None => {
            let names: Vec<_> = available.into_iter().map(Isa::name).collect();
            bail!("{KERNELS_VARIABLE} is {wanted:?}, and this processor can run: {}", names.join(", "))
        }
    }
}

/// False too where the config cannot be had.
pub async fn is_encoder(source: &Source, hub: HubOptions) -> bool {
    let checkpoint = fetch(source, Files::Config, &hub).await;
    checkpoint.and_then(|it| ModelConfig::load_for_planning(&it.dir)).is_ok_and(|config| config.encoder.is_some())
}

/// What the router must know of a model's purpose.
pub fn task(config: &ModelConfig) -> Task {
    match config.encoder.as_ref().map(|encoder| encoder.head.clone()) {
        None => Task::Generate,
        Some(Head::Embedding(Embedding { normalize, prompts, default_prompt, .. })) => {
            Task::Embed { dimensions: config.hidden_size, normalize, prompts, default_prompt }
        }
        Some(Head::Labels { names, independent }) => Task::Label { names, independent },
    }
}

/// Plans before it fetches the weights, so that a model that cannot run costs no download.
pub async fn prepare(source: &Source, hub: HubOptions, args: &ReplicaArgs, machine: Machine) -> Result<Model> {
    let metadata = fetch(source, Files::Metadata, &hub).await?;
    let config = args.quantize.apply(ModelConfig::load(&metadata.dir)?)?;
    args.check()?;
    args.wishes().check(&config)?;
    let machine = machine.for_model(&config, args)?;
    let planned = |checkpoint: &Checkpoint| -> Result<Plan> {
        machine.plan(&config, config.weight_dtype(&checkpoint.dir, args.dtype)?, args)
    };
    machine.check_group(planned(&metadata)?.num_shard)?;
    let checkpoint = fetch(&Source { revision: metadata.commit, ..source.clone() }, Files::All, &hub).await?;
    // The tensors' own precision, unknown until now, outranks the config's.
    Ok(Model { plan: planned(&checkpoint)?, checkpoint, config, machine })
}

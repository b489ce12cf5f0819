//! From a model's name and the flags to its files and a plan that fits this machine.

use anyhow::{Result, bail};
use shardfleet_checkpoint::{
    Checkpoint, Files, HubOptions, ModelConfig, Source, fetch,
    host::Host,
    plan::{Hardware, Plan, plan},
};
use shardfleet_shard::Isa;

use crate::options::{Device, ReplicaArgs};

/// Chooses slower kernels than the processor allows, to test or compare them.
const KERNELS_VARIABLE: &str = "SHARDFLEET_CPU_KERNELS";

pub struct Model {
    pub checkpoint: Checkpoint,
    pub config: ModelConfig,
    pub plan: Plan,
}

pub fn this_machine(device: Device) -> Result<Hardware> {
    if device == Device::Cuda {
        bail!("--device cuda: this release has no CUDA back end; use --device cpu");
    }
    let host = Host::probe();
    Ok(Hardware::Cpu { memory_bytes: host.memory_bytes, cores: host.cores })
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

/// Plans before it fetches the weights, so that a model that cannot run costs no download.
pub async fn prepare(source: &Source, hub: HubOptions, args: &ReplicaArgs, hardware: &Hardware) -> Result<Model> {
    let metadata = fetch(source, Files::Metadata, &hub).await?;
    let config = ModelConfig::load(&metadata.dir)?;
    args.check()?;
    args.wishes().check(&config)?;
    let planned = |checkpoint: &Checkpoint| -> Result<Plan> {
        Ok(plan(&config, config.weight_dtype(&checkpoint.dir, args.dtype)?, hardware, &args.wishes())?)
    };
    planned(&metadata)?;
    let checkpoint = fetch(&Source { revision: metadata.commit, ..source.clone() }, Files::All, &hub).await?;
    // The tensors' own precision, unknown until now, outranks the config's.
    Ok(Model { plan: planned(&checkpoint)?, checkpoint, config })
}

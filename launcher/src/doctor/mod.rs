//! `shardfleet doctor`: checks what a start depends on, and says how to fix each problem.

mod docker;
mod gpus;
mod judge;
mod probe;

use std::io::Write;

use judge::Verdict;
use shardfleet_checkpoint::{HubOptions, Source, host};
use shardfleet_planner::SHARED_MEMORY_BYTES;

use crate::{
    machine::{self, GpuChoice, shared_memory},
    options::{AddressArgs, Device},
};

/// The flags of `serve` that the checks depend on.
#[derive(clap::Args)]
pub struct DoctorArgs {
    /// How many shards it would start
    #[arg(long, env = "NUM_SHARD", alias = "tensor-parallel-size", default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..))]
    num_shard: u16,
    /// The same as --model-id
    #[arg(value_name = "MODEL")]
    positional_model: Option<String>,
    /// A model to look for, in the cache and on the hub
    #[arg(long, env = "MODEL_ID", alias = "model")]
    model_id: Option<String>,
    /// The model's branch, tag or commit
    #[arg(long, env = "REVISION")]
    revision: Option<String>,
    /// Where it would run; with cuda, whatever keeps it off the GPUs is a failure
    #[arg(long, env = "SHARDFLEET_DEVICE", default_value = "auto")]
    device: Device,
    #[command(flatten)]
    choice: GpuChoice,
    #[command(flatten)]
    address: AddressArgs,
}

/// Prints a line for each check. Any failure is an error; warnings are not.
pub async fn run(args: DoctorArgs) -> anyhow::Result<()> {
    let address = args.address.socket_address()?;
    let revision = args.revision.filter(|revision| !revision.is_empty());
    let source = args.positional_model.or(args.model_id).map(|model_id| Source { model_id, revision });
    let (hub, machine, shards) = (HubOptions::from_env(), host::Host::probe(), usize::from(args.num_shard));
    let model = probe::model(&hub, source.as_ref());
    let device = machine::wanted_device(args.device, &args.choice)?;
    let gpus = gpus::check(device, &args.choice, shards);
    let rank_bytes = if gpus.chosen { shared_memory::rank_bytes() } else { SHARED_MEMORY_BYTES };

    let mut checks = vec![
        ("processor", judge::processor(probe::features())),
        ("cores", judge::cores(&machine, shards)),
        ("memory", judge::memory(&machine)),
        ("shared memory", judge::shared_memory(host::shared_memory_free(), shards, rank_bytes)),
        ("cache", judge::cache(&probe::cache(hub.cache()), &model)),
        ("hub", judge::hub(&probe::hub(&hub, source.as_ref(), &model).await, &model)),
        ("port", judge::port(address, probe::port(address))),
    ];
    if let Some(source) = source.filter(|_| model == probe::Model::Folder) {
        checks.push(("model", judge::folder(probe::folder(source.model_id.as_ref(), shards))));
    }
    checks.extend(gpus.lines);
    checks.extend(docker::check(device).map(|verdict| ("docker", verdict)));
    for (name, verdict) in &checks {
        writeln!(std::io::stdout(), "{}", verdict.line(name))?;
    }
    let failed = checks.iter().filter(|(_, verdict)| matches!(verdict, Verdict::Fail { .. }));
    let failed: Vec<_> = failed.map(|&(name, _)| name).collect();
    anyhow::ensure!(failed.is_empty(), "these checks failed: {}", failed.join(", "));
    Ok(())
}

#[cfg(test)]
mod tests;

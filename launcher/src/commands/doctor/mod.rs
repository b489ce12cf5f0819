//! `shardfleet doctor`: checks what a start depends on, and says how to fix each problem.

mod checks;
mod docker;
mod gpus;
mod probe;

use std::io::Write;

use checks::Diagnosis;
use shardfleet_checkpoint::{HubOptions, Source, host};
use shardfleet_planner::SHARED_MEMORY_BYTES;

use crate::{
    flags::{AddressArgs, DeviceArg, GpuSelection},
    machine::{self, shared_memory},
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
    device: DeviceArg,
    #[command(flatten)]
    selection: GpuSelection,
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
    let device = machine::wanted_device(args.device, &args.selection)?;
    let gpus = gpus::check(device, &args.selection, shards);
    let rank_bytes = if gpus.chosen { shared_memory::rank_bytes() } else { SHARED_MEMORY_BYTES };

    let mut lines = vec![
        ("processor", checks::processor(probe::features())),
        ("cores", checks::cores(&machine, shards)),
        ("memory", checks::memory(&machine)),
        ("shared memory", checks::shared_memory(host::shared_memory_free(), shards, rank_bytes)),
        ("cache", checks::cache(&probe::cache(hub.cache()), &model)),
        ("hub", checks::hub(&probe::hub(&hub, source.as_ref(), &model).await, &model)),
        ("port", checks::port(address, probe::port(address))),
    ];
    if let Some(source) = source.filter(|_| model == probe::ModelLocation::Folder) {
        lines.push(("model", checks::folder(probe::folder(source.model_id.as_ref(), shards))));
    }
    lines.extend(gpus.lines);
    lines.extend(docker::check(device).map(|diagnosis| ("docker", diagnosis)));
    for (name, diagnosis) in &lines {
        writeln!(std::io::stdout(), "{}", diagnosis.line(name))?;
    }
    let failed = lines.iter().filter(|(_, diagnosis)| matches!(diagnosis, Diagnosis::Fail { .. }));
    let failed: Vec<_> = failed.map(|&(name, _)| name).collect();
    anyhow::ensure!(failed.is_empty(), "these checks failed: {}", failed.join(", "));
    Ok(())
}

#[cfg(test)]
mod tests;

//! `shardfleet doctor`: checks what a start depends on, and says how to fix each problem.

mod judge;
mod probe;

use judge::Verdict;
use shardfleet_checkpoint::{HubOptions, Source, host};

use crate::options::AddressArgs;

/// The flags of `serve` that the checks depend on.
#[derive(clap::Args)]
pub struct DoctorArgs {
    /// How many shards it would start
    #[arg(long, env = "NUM_SHARD", alias = "tensor-parallel-size", default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..))]
    num_shard: u16,
    /// A model to look for, in the cache and on the hub
    #[arg(long, env = "MODEL_ID", alias = "model")]
    model_id: Option<String>,
    /// The model's branch, tag or commit
    #[arg(long, env = "REVISION")]
    revision: Option<String>,
    #[command(flatten)]
    address: AddressArgs,
}

/// Prints a line for each check. Any failure is an error; warnings are not.
pub async fn run(args: DoctorArgs) -> anyhow::Result<()> {
    let address = args.address.socket_address()?;
    let revision = args.revision.filter(|revision| !revision.is_empty());
    let source = args.model_id.map(|model_id| Source { model_id, revision });
    let (hub, machine, shards) = (HubOptions::from_env(), host::Host::probe(), usize::from(args.num_shard));
    let model = probe::model(&hub, source.as_ref());

    let checks = [
        ("processor", judge::processor(probe::features())),
        ("cores", judge::cores(&machine, shards)),
        ("memory", judge::memory(&machine)),
        ("shared memory", judge::shared_memory(host::shared_memory_free(), shards)),
        ("cache", judge::cache(&probe::cache(hub.cache()), &model)),
        ("hub", judge::hub(&probe::hub(&hub, source.as_ref(), &model).await, &model)),
        ("port", judge::port(address, probe::port(address))),
    ];
    for (name, verdict) in &checks {
        println!("{}", verdict.line(name));
    }
    let failed = checks.iter().filter(|(_, verdict)| matches!(verdict, Verdict::Fail { .. }));
    let failed: Vec<_> = failed.map(|&(name, _)| name).collect();
    anyhow::ensure!(failed.is_empty(), "these checks failed: {}", failed.join(", "));
    Ok(())
}

#[cfg(test)]
mod tests;

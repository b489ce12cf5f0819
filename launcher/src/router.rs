//! `shardfleet router`: a router alone, over shards that something else supervises.

use std::time::SystemTime;

use anyhow::Result;
use clap::Args;
use shardfleet_checkpoint::{Files, ModelConfig, fetch};
use shardfleet_proto::transport::Address;

use crate::{
    front::{Front, FrontArgs},
    options::ModelArgs,
    signals::Signals,
};

#[derive(Args)]
pub struct RouterArgs {
    /// The --listen address of every shard of the replica, in any order
    #[arg(long, env = "SHARDFLEET_SHARDS", required = true, value_delimiter = ',', value_name = "ADDRESS,...")]
    shards: Vec<Address>,
    /// Shards obey the router with the highest epoch [default: the time of start, in microseconds]
    #[arg(long, env = "SHARDFLEET_EPOCH", value_name = "N")]
    epoch: Option<u64>,
    #[command(flatten)]
    model: ModelArgs,
    #[command(flatten)]
    front: FrontArgs,
}

pub async fn run(args: RouterArgs) -> Result<()> {
    let epoch = args.epoch.unwrap_or(SystemTime::UNIX_EPOCH.elapsed()?.as_micros() as u64);
    let (source, mut signals) = (args.model.source()?, Signals::listen()?);
    let front = Front::bind(&args.front).await?;
    let added = async {
        let checkpoint = fetch(&source, Files::Metadata, &args.model.hub()).await?;
        front.add_model(&args.model, (&checkpoint, &ModelConfig::load(&checkpoint.dir)?), args.shards, epoch).await
    };
    let Some(served) = signals.unless_stopped(added).await? else { return Ok(()) };
    tracing::info!(epoch, "waiting for the shards");
    front.run(served, signals, std::future::pending()).await
}

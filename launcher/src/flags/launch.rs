//! All the flags of one model that `serve` runs.

use clap::Args;

use super::{
    compat::CompatArgs,
    model::{ModelArgs, NameArgs},
    parse::positive,
    replica::ReplicaArgs,
};

const MAX_REPLICAS: usize = 256;

#[derive(Args)]
pub struct LaunchArgs {
    #[command(flatten)]
    pub model: ModelArgs,
    #[command(flatten)]
    pub name: NameArgs,
    /// Copies of the model, each of --num-shard shards on its own GPUs or cores
    #[arg(long, env = "SHARDFLEET_REPLICAS", visible_alias = "data-parallel-size", default_value = "1", value_parser = replicas, value_name = "N")]
    pub replicas: usize,
    /// The most queued and running requests of this model alone; more get 429
    #[arg(long, env = "SHARDFLEET_REQUEST_LIMITS", value_parser = positive, value_name = "N")]
    pub request_limits: Option<usize>,
    #[command(flatten)]
    pub replica: ReplicaArgs,
    #[command(flatten)]
    pub compat: CompatArgs,
}

fn replicas(text: &str) -> Result<usize, String> {
    let count = positive(text).ok().filter(|count| *count <= MAX_REPLICAS);
    count.ok_or_else(|| format!("give a whole number from 1 to {MAX_REPLICAS}"))
}

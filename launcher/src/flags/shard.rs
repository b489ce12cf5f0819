//! The flags of `shardfleet shard`.

use clap::Args;
use shardfleet_proto::transport::Address;

use super::{
    fleet::FleetArgs,
    model::{ModelArgs, NameArgs},
    replica::ReplicaArgs,
    service::{GraceArgs, TokenArgs},
};

#[derive(Args)]
pub struct ShardArgs {
    /// This shard's place in its group, from 0
    #[arg(long, env = "SHARDFLEET_RANK", default_value = "0", value_name = "N")]
    pub rank: usize,
    /// Where routers and peers reach it: HOST:PORT or unix:PATH
    #[arg(long, env = "SHARDFLEET_LISTEN", value_name = "ADDRESS")]
    pub listen: Address,
    /// The --listen address of rank 0; every other rank needs it
    #[arg(long, env = "SHARDFLEET_MASTER_ADDR", value_name = "ADDRESS")]
    pub master_addr: Option<Address>,
    /// With --redis-url, what all ranks of this group call it [default: rank 0's address, as --master-addr spells it]
    #[arg(long, env = "SHARDFLEET_REPLICA_NAME", value_name = "NAME")]
    pub replica_name: Option<String>,
    /// The processors that the launcher has set aside for its replica
    #[arg(long, hide = true, value_delimiter = ',')]
    pub cores: Vec<usize>,
    /// Report to a launcher on standard output, and exit when it does
    #[arg(long, hide = true)]
    pub supervised: bool,
    /// The launcher chose --max-batch-total-tokens, so a GPU with less room may take less
    #[arg(long, hide = true)]
    pub pool_is_derived: bool,
    #[command(flatten)]
    pub grace: GraceArgs,
    #[command(flatten)]
    pub token: TokenArgs,
    #[command(flatten)]
    pub model: ModelArgs,
    #[command(flatten)]
    pub name: NameArgs,
    #[command(flatten)]
    pub replica: ReplicaArgs,
    #[command(flatten)]
    pub fleet: FleetArgs,
}

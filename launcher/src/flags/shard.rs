//! What one shard is to run. `shardfleet shard` builds that from its flags, and a supervisor hands it over as JSON.
//!
//! So a setting is declared once: a new field of [`ReplicaArgs`] is a flag, a key of a launch, and reaches every shard.

use std::{io::Read, time::Duration};

use anyhow::{Result, ensure};
use clap::Args;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use shardfleet_checkpoint::{Checkpoint, Manifest};
use shardfleet_planner::Plan;
use shardfleet_proto::transport::Address;

use super::{
    as_text,
    credentials::CredentialArgs,
    fleet::FleetArgs,
    model::{ModelArgs, NameArgs},
    replica::ReplicaArgs,
    service::GraceArgs,
};

/// Of the JSON. Raise it when a field goes or changes its meaning.
const SPEC_VERSION: u64 = 1;

// What may be secret stays out of the spec. A supervised shard needs none of it, since its sockets are private.
#[derive(Args)]
pub struct ShardArgs {
    #[command(flatten)]
    pub spec: ShardSpec,
    /// Read the spec from standard input, report to a launcher on standard output, and exit when it does
    #[arg(long, hide = true)]
    pub supervised: bool,
    #[command(flatten, next_help_heading = None::<&str>)]
    pub credentials: CredentialArgs,
    /// With --redis-url, what all ranks of this group call it [default: rank 0's address, as --master-addr spells it]
    #[arg(long, env = "SHARDFLEET_REPLICA_NAME", value_name = "NAME")]
    pub replica_name: Option<String>,
    #[command(flatten)]
    pub fleet: FleetArgs,
}

#[derive(Args, Clone, Serialize, Deserialize)]
pub struct ShardSpec {
    /// This shard's place in its group, from 0
    #[arg(long, env = "SHARDFLEET_RANK", default_value = "0", value_name = "N")]
    pub rank: usize,
    /// Where routers and peers reach it: HOST:PORT or unix:PATH
    #[arg(long, env = "SHARDFLEET_LISTEN", value_name = "ADDRESS")]
    #[serde(with = "as_text")]
    pub listen: Address,
    /// The --listen address of rank 0; every other rank needs it
    #[arg(long, env = "SHARDFLEET_MASTER_ADDR", value_name = "ADDRESS")]
    #[serde(with = "as_text::optional")]
    pub master_addr: Option<Address>,
    /// The processors that the launcher has set aside for its replica
    #[arg(long, hide = true, value_delimiter = ',')]
    pub cores: Vec<usize>,
    /// The launcher chose --max-batch-total-tokens, so a GPU with less room may take less
    #[arg(long, hide = true)]
    pub pool_is_derived: bool,
    /// The files that a launcher's router has loaded. Its shards load no others.
    #[arg(skip)]
    pub manifest: Option<Manifest>,
    #[command(flatten)]
    pub grace: GraceArgs,
    #[command(flatten)]
    pub model: ModelArgs,
    #[command(flatten)]
    pub name: NameArgs,
    #[command(flatten)]
    pub replica: ReplicaArgs,
}

impl ShardSpec {
    /// For a child of `serve`, which runs `plan` on `checkpoint`. `addresses` has one for each rank.
    pub fn supervised(
        rank: usize,
        addresses: &[Address],
        (checkpoint, manifest): (&Checkpoint, &Manifest),
        (model, replica): (&ModelArgs, &ReplicaArgs),
        plan: &Plan,
    ) -> Result<Self> {
        Ok(Self {
            rank,
            listen: addresses[rank].clone(),
            master_addr: Some(addresses[0].clone()),
            cores: Vec::new(),
            manifest: Some(manifest.clone()),
            pool_is_derived: replica.plan_options().max_batch_total_tokens.is_none(),
            // A service manager may signal every process at once. The launcher alone decides when a drain is over.
            grace: GraceArgs { graceful_termination_timeout: Duration::from_secs(1_000_000) },
            model: model.pinned_to(checkpoint)?,
            name: NameArgs::default(),
            replica: replica.pinned_to(plan),
        })
    }

    pub fn to_json(&self) -> Result<String> {
        Ok(json!({"version": SPEC_VERSION, "spec": serde_json::to_value(self)?}).to_string())
    }

    pub fn from_json(reader: impl Read) -> Result<Self> {
        let json: Value = serde_json::from_reader(reader)?;
        let version = &json["version"];
        ensure!(*version == SPEC_VERSION, "its version is {version}, and this release reads {SPEC_VERSION}");
        Ok(Self::deserialize(&json["spec"])?)
    }
}

#[cfg(test)]
mod tests {
    use clap::{Command, FromArgMatches};

    use super::*;

    fn spec(flags: &str) -> ShardSpec {
        let command = ShardArgs::augment_args(Command::new("shard")).no_binary_name(true).mut_args(|arg| arg.env(None));
        ShardArgs::from_arg_matches(&command.try_get_matches_from(flags.split_whitespace()).unwrap()).unwrap().spec
    }

    #[test]
    fn the_flags_survive_the_json_and_secrets_stay_out() {
        let json = spec(
            "org/name --rank 1 --listen unix:/run/1.sock --master-addr host:7 --dtype float16 --quantize eetq --speculate 3 \
             --cuda-memory-fraction 0.10000000000000002 --no-overlap --max-input-length 9 --rendezvous-timeout 1.5 \
             --cluster-token hunter2 --redis-url redis://:hunter2@host:1",
        ).to_json().unwrap();
        assert!(!json.contains("hunter2"), "{json}");

        let read = ShardSpec::from_json(json.as_bytes()).unwrap();
        assert_eq!(read.to_json().unwrap(), json);
        let ShardSpec { rank, listen, master_addr, model, replica, .. } = read;
        assert_eq!((rank, listen, master_addr), (1, Address::Unix("/run/1.sock".into()), "host:7".parse().ok()));
        assert_eq!(model.source().unwrap().model_id, "org/name");
        assert_eq!((replica.dtype, replica.quantize.to_string()), ("float16".parse().ok(), "eetq".into()));
        assert_eq!((replica.draft.tokens(), replica.rendezvous_timeout.as_millis()), (3, 1500));
        assert_eq!((replica.gpu.fraction(), replica.plan_options().max_input_tokens), (0.10000000000000002, Some(9)));
        assert_eq!(replica.gpu.given(), ["--cuda-memory-fraction", "--no-overlap"]);
    }

    #[test]
    fn another_version_is_refused() {
        let json = spec("--listen host:7").to_json().unwrap().replace(r#""version":1"#, r#""version":2"#);
        let error = ShardSpec::from_json(json.as_bytes()).err().expect("a refusal");
        assert_eq!(error.to_string(), "its version is 2, and this release reads 1");
    }
}

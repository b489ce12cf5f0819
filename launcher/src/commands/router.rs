//! `shardfleet router`: a router alone, over shards that something else supervises.

use std::time::SystemTime;

use anyhow::{Result, anyhow, ensure};
use clap::Args;
use shardfleet_checkpoint::Files;
use shardfleet_proto::transport::Address;
use shardfleet_router::ModelSpec;

use crate::{
    flags::{
        FrontendArgs, ModelArgs, NameArgs,
        lora::{AdapterList, MAX_RANK},
    },
    hosting::{Frontend, ModelFiles},
    machine::adapters,
    signals::Signals,
};

#[derive(Args)]
pub struct RouterArgs {
    /// The --listen address of every shard of one replica, in any order; with --redis-url, shards register instead
    #[arg(long, env = "SHARDFLEET_SHARDS", value_delimiter = ',', value_name = "ADDRESS,...")]
    shards: Vec<Address>,
    /// The --shards obey the router with the highest epoch [default: the time of start, in microseconds]
    #[arg(long, env = "SHARDFLEET_EPOCH", requires = "shards", value_name = "N")]
    epoch: Option<u64>,
    #[command(flatten)]
    model: ModelArgs,
    #[command(flatten)]
    name: NameArgs,
    #[command(flatten)]
    adapters: AdapterList,
    #[command(flatten)]
    frontend: FrontendArgs,
}

pub async fn run(args: RouterArgs) -> Result<()> {
    let epoch = args.epoch.unwrap_or(SystemTime::UNIX_EPOCH.elapsed()?.as_micros() as u64);
    ensure!(!args.shards.is_empty() || args.frontend.fleet.is_on(), "give --shards, or --redis-url to find them there");
    let source = (!args.shards.is_empty()).then(|| args.model.source()).transpose()?;
    if source.is_none() && (args.model.source().is_ok() || !args.name.served_model_name.is_empty()) {
        tracing::info!("a model id and --served-model-name are not needed: the router serves whatever shards register");
    }
    if source.is_none() && !args.adapters.sources()?.is_empty() {
        tracing::info!("adapters are not needed here: the router serves those that the shards name");
    }
    let own = args.model.overrides()?;
    if source.is_none() && own != own.of_requests() {
        tracing::info!(
            "--tokenizer and overrides of config.json or of the vision tower are not needed: the router follows each model's shards"
        );
    }
    let signals = Signals::listen(args.frontend.grace.graceful_termination_timeout)?;
    let frontend = Frontend::bind(&args.frontend, &args.model).await?;
    let (router, models) = (frontend.router.clone(), frontend.models.clone());
    let pin = async {
        let Some(source) = source else { return Ok(()) };
        let mut files = ModelFiles::hash_without_weights(args.model.open(Files::Metadata).await?).await?;
        args.model.task.check(files.config.task.name())?;
        let (hub, is_text) = (args.model.hub(), files.config.task.name() == "generate");
        ensure!(is_text || args.adapters.sources()?.is_empty(), "only a model that generates text takes LoRA adapters");
        files.adapters = adapters::open_all(&args.adapters, &files.config, MAX_RANK, &hub).await?;
        let key = files.key(args.name.or(source.model_id.clone()), args.name.aliases(), &source)?;
        let spec = models.describe(key, &files, &hub).await?;
        let model = router.add_model(ModelSpec {
            aliases: args.name.aliases(),
            picture_rules: args.model.pictures.rules(),
            ..spec
        });
        model.add_replica(models.replica(args.shards.clone(), epoch), Vec::new());
        tracing::info!(epoch, "waiting for the shards");
        model.ready().await.map(drop).map_err(|reason| anyhow!(reason))
    };
    let failed = async {
        match pin.await {
            Ok(()) => std::future::pending().await,
            Err(error) => error,
        }
    };
    frontend.run(signals, failed).await
}

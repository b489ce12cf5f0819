//! `shardfleet tokenizer`: the tokenizer service alone.

use std::time::Duration;

use anyhow::Result;
use clap::Args;
use shardfleet_checkpoint::{Files, Manifest};
use shardfleet_proto::transport::{Address, Listener};

use crate::{
    flags::{CredentialArgs, ModelArgs, TelemetryArgs},
    hosting::load_tokenizer,
    signals::Signals,
    telemetry::Telemetry,
};

#[derive(Args)]
pub struct TokenizerArgs {
    /// HOST:PORT or unix:PATH
    #[arg(long, env = "SHARDFLEET_LISTEN", default_value = "127.0.0.1:3001", value_name = "ADDRESS")]
    listen: Address,
    /// The name under which routers serve the model, or the first of several [default: the model id as typed]
    #[arg(long, env = "SHARDFLEET_SERVED_MODEL_NAME", value_name = "NAME")]
    served_model_name: Vec<String>,
    #[command(flatten)]
    credentials: CredentialArgs,
    #[command(flatten)]
    model: ModelArgs,
    #[command(flatten)]
    telemetry: TelemetryArgs,
}

pub async fn run(args: TokenizerArgs) -> Result<()> {
    let (source, mut signals) = (args.model.source()?, Signals::listen(Duration::ZERO)?);
    let listener = Listener::bind_with(&args.listen, args.credentials.load()?).await?;
    let telemetry = Telemetry::start(&args.telemetry, "shardfleet-tokenizer", None)?;
    let serving = async {
        let checkpoint = args.model.open(Files::Metadata).await?;
        if !checkpoint.overrides.template_variables.is_empty() {
            tracing::warn!(
                "--default-chat-template-kwargs has no effect here: routers add the variables to each request"
            );
        }
        let manifest = Manifest::read_without_weights(&checkpoint, Manifest::usual_cache())?;
        let tokenizer = load_tokenizer(&checkpoint, &manifest).await?;
        tracing::info!(address = %listener.address(), "listening");
        let name = args.served_model_name.into_iter().next().unwrap_or(source.model_id);
        Ok(shardfleet_tokenizer::serve(listener, name, tokenizer).await?)
    };
    let outcome = signals.unless_stopped(serving).await.map(drop);
    telemetry.flush().await;
    outcome
}

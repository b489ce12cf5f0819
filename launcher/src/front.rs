//! The life of the public port, which `serve` and `router` share: bind, announce, drain.

use std::{
    net::{Ipv4Addr, SocketAddr},
    time::Duration,
};

use anyhow::{Context, Result, anyhow};
use clap::Args;
use shardfleet_checkpoint::{Checkpoint, ModelConfig};
use shardfleet_proto::transport::Address;
use shardfleet_router::{GenerationDefaults, ModelHandle, ModelSpec, ReplicaSpec, Router, RouterOptions};
use shardfleet_tokenizer::Encoder;
use tokio::{net::TcpListener, task::JoinHandle};

use crate::{
    guards::GuardArgs,
    limits::LimitArgs,
    options::{AddressArgs, GraceArgs, ModelArgs, TokenArgs, positive, timeout},
    signals::{Signals, Stop},
};

#[derive(Args)]
#[command(next_help_heading = "Router")]
pub struct FrontArgs {
    /// The name that clients use [default: the model id as typed]
    #[arg(long, env = "SHARDFLEET_SERVED_MODEL_NAME", value_name = "NAME")]
    served_model_name: Option<String>,
    /// The most queued and running requests; more get 429
    #[arg(long, env = "MAX_CONCURRENT_REQUESTS", default_value = "128", value_parser = positive, value_name = "N")]
    max_concurrent_requests: usize,
    /// The largest request body
    #[arg(long, env = "PAYLOAD_LIMIT", default_value = "2000000", value_parser = positive, value_name = "BYTES")]
    payload_limit: usize,
    /// A `shardfleet tokenizer` that renders and encodes prompts [default: in process]
    #[arg(long, env = "SHARDFLEET_TOKENIZER_URL", value_name = "ADDRESS")]
    tokenizer_url: Option<Address>,
    /// How long a step may take beyond ten times its expected time
    #[arg(long, env = "SHARDFLEET_STEP_TIMEOUT", default_value = "10", value_parser = timeout, value_name = "SECONDS")]
    pub step_timeout: Duration,
    /// How long open requests wait for shards that are restarting
    #[arg(long, env = "SHARDFLEET_RESTART_TIMEOUT", default_value = "300", value_parser = timeout, value_name = "SECONDS")]
    restart_timeout: Duration,
    #[command(flatten)]
    grace: GraceArgs,
    #[command(flatten)]
    token: TokenArgs,
    #[command(flatten)]
    address: AddressArgs,
    #[command(flatten)]
    guards: GuardArgs,
    #[command(flatten)]
    limits: LimitArgs,
}

/// A router that is listening. Until it has a model, it answers probes and nothing else.
pub struct Front<'a> {
    args: &'a FrontArgs,
    router: Router,
    address: SocketAddr,
    server: JoinHandle<std::io::Result<()>>,
}

/// The model behind a front.
pub struct Served {
    pub handle: ModelHandle,
    name: String,
    chats: bool,
}

impl<'a> Front<'a> {
    /// Comes before any download, so that a port in use fails at once.
    pub async fn bind(args: &'a FrontArgs) -> Result<Self> {
        args.token.token()?;
        let guards = args.guards.guards()?;
        let wanted = args.address.socket_address()?;
        let listener = TcpListener::bind(wanted).await;
        let listener = listener.map_err(|e| anyhow!("cannot listen on {wanted} ({e}): change --port or --hostname"))?;
        let address = listener.local_addr()?;
        tracing::info!(%address, "listening");
        if !address.ip().is_loopback() && !args.guards.has_keys() {
            tracing::warn!("anyone who can reach {address} can use the model: set --api-key");
        }
        let router = Router::new(RouterOptions {
            max_concurrent_requests: args.max_concurrent_requests,
            payload_limit: args.payload_limit,
            limits: args.limits.limits(),
        });
        Ok(Self { args, server: tokio::spawn(router.clone().serve_guarded(listener, guards)), router, address })
    }

    pub async fn add_model(
        &self,
        model: &ModelArgs,
        (checkpoint, config): (&Checkpoint, &ModelConfig),
        shards: Vec<Address>,
        epoch: u64,
    ) -> Result<Served> {
        let name = self.args.served_model_name.clone().unwrap_or(model.source()?.model_id);
        let tokenizer = model.tokenizer(&checkpoint.dir).await?;
        let chats = tokenizer.has_chat_template();
        if !chats {
            tracing::warn!("the model has no chat template, so it serves completions and refuses chat");
        }
        let cluster_token = self.args.token.token()?;
        let encoder = match &self.args.tokenizer_url {
            Some(address) => Encoder::remote(address, cluster_token.as_ref(), &name)?,
            None => Encoder::local(tokenizer.clone()),
        };
        let FrontArgs { step_timeout, restart_timeout, .. } = *self.args;
        let handle = self.router.add_model(ModelSpec {
            name: name.clone(),
            revision: checkpoint.commit.clone(),
            end_tokens: config.end_tokens.iter().copied().chain(tokenizer.end_token()).collect(),
            defaults: GenerationDefaults::load(&checkpoint.dir).map_err(|error| anyhow!(error))?,
            tokenizer,
            encoder,
            replica: ReplicaSpec { shards, cluster_token, epoch, step_timeout, restart_timeout },
        });
        Ok(Served { handle, name, chats })
    }

    /// Serves until a signal has been honoured, or until `failed` says that the shards are gone for good.
    pub async fn run(
        self,
        served: Served,
        mut signals: Signals,
        failed: impl Future<Output = anyhow::Error>,
    ) -> Result<()> {
        let announced = async {
            served.handle.ready().await.map_err(|reason| anyhow!(reason))?;
            self.announce(&served);
            std::future::pending::<Result<()>>().await
        };
        let stopped = async {
            if signals.next().await == Stop::Drain {
                let timeout = self.args.grace.graceful_termination_timeout;
                tracing::info!("draining for up to {} s; a second signal stops at once", timeout.as_secs_f32());
                tokio::select! {
                    finished = self.router.drain(timeout) => if !finished {
                        tracing::warn!("ended requests that outlasted --graceful-termination-timeout");
                    },
                    _ = signals.next() => {}
                }
            }
            self.router.drain(Duration::ZERO).await;
        };
        let outcome = tokio::select! {
            biased;
            () = stopped => Ok(()),
            error = failed => Err(error),
            refused = announced => refused,
        };
        if let Err(error) = &outcome {
            // The full report holds log lines and paths, which are not for clients.
            served.handle.fail(error.to_string().lines().next().unwrap_or_default().to_owned());
        }
        self.router.shutdown();
        outcome.and(self.server.await?.context("the server failed"))
    }

    fn announce(&self, served: &Served) {
        let mut address = self.address;
        if address.ip().is_unspecified() {
            address.set_ip(Ipv4Addr::LOCALHOST.into());
        }
        let url = format!("{}://{address}", self.args.guards.scheme());
        tracing::info!(url, model = served.name, "ready");
        let (route, body) = match served.chats {
            true => (
                "chat/completions",
                r#"{"messages":[{"role":"user","content":"Why is the sky blue?"}],"max_tokens":64}"#,
            ),
            false => ("completions", r#"{"prompt":"The sky is blue because","max_tokens":64}"#),
        };
        let key = if self.args.guards.has_keys() { r#" -H "Authorization: Bearer $API_KEY""# } else { "" };
        tracing::info!("try: curl {url}/v1/{route}{key} -H 'Content-Type: application/json' -d '{body}'");
    }
}

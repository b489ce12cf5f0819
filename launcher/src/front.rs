//! The life of the public port, which `serve` and `router` share: bind, join the fleet, announce, drain.

use std::{
    net::{Ipv4Addr, SocketAddr},
    time::Duration,
};

use anyhow::{Context, Result, anyhow};
use clap::{Args, builder::BoolishValueParser};
use shardfleet_checkpoint::{Checkpoint, Files, ModelConfig, Source, fetch};
use shardfleet_proto::transport::{Address, ClusterToken, Listener};
use shardfleet_router::{
    ClusterOptions, GenerationDefaults, ModelKey, ModelSpec, ReplicaSpec, Resolver, Router, RouterOptions, Routing,
};
use shardfleet_tokenizer::AsyncTokenizer;
use tokio::{net::TcpListener, task::JoinHandle};

use crate::{
    fleet::FleetArgs,
    guards::GuardArgs,
    limits::{KeyArgs, LimitArgs},
    options::{AddressArgs, GraceArgs, ModelArgs, TokenArgs, positive, timeout},
    signals::{Signals, Stop},
    telemetry::{Telemetry, TelemetryArgs},
};

#[derive(Args)]
#[command(next_help_heading = "Router")]
pub struct FrontArgs {
    /// The most queued and running requests; more get 429 [default: what the replicas can run at once, at least 128]
    #[arg(long, env = "MAX_CONCURRENT_REQUESTS", value_parser = positive, value_name = "N")]
    max_concurrent_requests: Option<usize>,
    /// How long a request may wait to start; after that it gets 503, before any byte of a stream
    #[arg(long, env = "SHARDFLEET_MAX_QUEUE_TIME", value_parser = timeout, value_name = "SECONDS")]
    max_queue_time: Option<Duration>,
    /// How a replica is chosen: affinity, by cached prefix and load, or round-robin
    #[arg(long, env = "SHARDFLEET_ROUTING", default_value = "affinity", value_parser = routing, value_name = "POLICY")]
    routing: Routing,
    /// The largest request body
    #[arg(long, env = "PAYLOAD_LIMIT", default_value = "2000000", value_parser = positive, value_name = "BYTES")]
    payload_limit: usize,
    /// A `shardfleet tokenizer` that renders and encodes prompts [default: in process]
    #[arg(long, env = "SHARDFLEET_TOKENIZER_URL", value_name = "ADDRESS")]
    tokenizer_url: Option<Address>,
    /// How long a step may take beyond ten times its expected time
    #[arg(long, env = "SHARDFLEET_STEP_TIMEOUT", default_value = "10", value_parser = timeout, value_name = "SECONDS")]
    step_timeout: Duration,
    /// How long open requests wait for shards that are restarting
    #[arg(long, env = "SHARDFLEET_RESTART_TIMEOUT", default_value = "300", value_parser = timeout, value_name = "SECONDS")]
    restart_timeout: Duration,
    /// Log no line for each request
    #[arg(long, env = "SHARDFLEET_DISABLE_LOG_REQUESTS", value_parser = BoolishValueParser::new())]
    disable_log_requests: bool,
    #[command(flatten)]
    pub grace: GraceArgs,
    #[command(flatten)]
    token: TokenArgs,
    #[command(flatten)]
    pub fleet: FleetArgs,
    /// Where other routers' calls arrive; off loopback it needs --cluster-token
    #[arg(long, env = "SHARDFLEET_PEER_LISTEN", default_value = "127.0.0.1:0", value_name = "ADDRESS")]
    peer_listen: Address,
    #[command(flatten)]
    address: AddressArgs,
    #[command(flatten)]
    guards: GuardArgs,
    #[command(flatten)]
    keys: KeyArgs,
    #[command(flatten)]
    limits: LimitArgs,
    #[command(flatten)]
    telemetry: TelemetryArgs,
}

impl FrontArgs {
    pub fn has_admin_key(&self) -> bool {
        self.guards.admin_key.is_some()
    }
}

fn routing(text: &str) -> Result<Routing, &'static str> {
    match text {
        "affinity" => Ok(Routing::Affinity),
        "round-robin" => Ok(Routing::RoundRobin),
        _ => Err("give affinity or round-robin"),
    }
}

/// The router's flags that every model and replica is made with.
#[derive(Clone)]
pub struct ModelMaker {
    tokenizer_url: Option<Address>,
    cluster_token: Option<ClusterToken>,
    pub step_timeout: Duration,
    restart_timeout: Duration,
}

impl ModelMaker {
    /// For a launched model, which a tokenizer service cannot know.
    pub fn in_process(&self) -> Self {
        Self { tokenizer_url: None, ..self.clone() }
    }

    pub async fn describe(
        &self,
        key: ModelKey,
        args: &ModelArgs,
        (checkpoint, config): (&Checkpoint, &ModelConfig),
    ) -> Result<ModelSpec> {
        let tokenizer = args.tokenizer(&checkpoint.dir).await?;
        if !tokenizer.has_chat_template() && config.encoder.is_none() {
            tracing::warn!("the model has no chat template, so it serves completions and refuses chat");
        }
        let encoder = match &self.tokenizer_url {
            Some(address) => AsyncTokenizer::remote(address, self.cluster_token.as_ref(), &key.name)?,
            None => AsyncTokenizer::local(tokenizer.clone()),
        };
        Ok(ModelSpec {
            key,
            title: None,
            task: crate::model::task(config),
            end_tokens: config.end_tokens.iter().copied().chain(tokenizer.end_token()).collect(),
            defaults: GenerationDefaults::load(&checkpoint.dir).map_err(|error| anyhow!(error))?,
            tokenizer,
            encoder,
            request_limit: None,
        })
    }

    pub fn replica(&self, shards: Vec<Address>, epoch: u64) -> ReplicaSpec {
        let Self { step_timeout, restart_timeout, .. } = *self;
        ReplicaSpec { shards, cluster_token: self.cluster_token.clone(), epoch, step_timeout, restart_timeout }
    }

    /// Fetches the small files of the models that shards register.
    fn resolver(self, args: ModelArgs) -> Resolver {
        Box::new(move |key| {
            let (maker, args) = (self.clone(), args.clone());
            let describe = async move {
                let source = Source { model_id: key.model_id.clone(), revision: key.revision.clone() };
                let checkpoint = fetch(&source, Files::Metadata, &args.hub()).await?;
                maker.describe(key, &args, (&checkpoint, &ModelConfig::load(&checkpoint.dir)?)).await
            };
            Box::pin(async { describe.await.map_err(|error| format!("{error:#}")) })
        })
    }
}

/// A router that is listening. Until it has a model, it answers probes and nothing else.
pub struct Front<'a> {
    args: &'a FrontArgs,
    pub router: Router,
    pub models: ModelMaker,
    address: SocketAddr,
    server: JoinHandle<std::io::Result<()>>,
    membership: Option<JoinHandle<()>>,
    telemetry: Telemetry,
}

impl<'a> Front<'a> {
    /// Comes before any download, so that a port in use fails at once. `model` says how to fetch the fleet's models.
    pub async fn bind(args: &'a FrontArgs, model: &ModelArgs) -> Result<Self> {
        let FrontArgs { step_timeout, restart_timeout, .. } = *args;
        let (tokenizer_url, cluster_token) = (args.tokenizer_url.clone(), args.token.token()?);
        let models = ModelMaker { tokenizer_url, cluster_token, step_timeout, restart_timeout };
        let guards = args.guards.guards()?;
        let wanted = args.address.socket_address()?;
        let listener = TcpListener::bind(wanted).await;
        let listener = listener.map_err(|e| anyhow!("cannot listen on {wanted} ({e}): change --port or --hostname"))?;
        let address = listener.local_addr()?;
        let router = Router::new(RouterOptions {
            max_concurrent_requests: args.max_concurrent_requests,
            payload_limit: args.payload_limit,
            limits: args.limits.limits(),
            key_limits: args.keys.limits(),
            share_prefix_cache: args.keys.share_prefix_cache,
            max_queue_time: args.max_queue_time,
            restart_timeout,
            routing: args.routing,
            log_requests: !args.disable_log_requests,
        });
        let telemetry = Telemetry::start(&args.telemetry, "shardfleet-router", Some(&router))?;
        let mut membership = None;
        if let Some(store) = args.fleet.store().await? {
            let cluster_token = models.cluster_token.clone();
            let listener = Listener::bind(&args.peer_listen, cluster_token.clone()).await?;
            let advertise = args.fleet.advertised(listener.address())?;
            let resolve = models.clone().resolver(model.clone());
            let options = ClusterOptions { store, listener, advertise, cluster_token, step_timeout, resolve };
            membership = Some(tokio::spawn(router.clone().join(options)));
        }
        tracing::info!(%address, "listening");
        if !address.ip().is_loopback() && !args.guards.has_keys() {
            tracing::warn!("anyone who can reach {address} can use the model: set --api-key");
        }
        let server = tokio::spawn(router.clone().serve_guarded(listener, guards));
        Ok(Self { args, router, models, address, server, membership, telemetry })
    }

    /// Serves until a signal has been honoured, or until `failed` says that there is no reason to go on.
    pub async fn run(self, mut signals: Signals, failed: impl Future<Output = anyhow::Error>) -> Result<()> {
        let announced = async {
            self.announce(&self.router.first_ready().await);
            std::future::pending().await
        };
        let stopped = async {
            if signals.next().await == Stop::Drain {
                let timeout = self.args.grace.graceful_termination_timeout;
                tracing::info!("draining for up to {} s; a second signal stops at once", timeout.as_secs_f32());
                tokio::select! {
                    _ = self.router.drain(timeout) => {}
                    _ = signals.next() => {}
                }
            }
            self.router.drain(Duration::ZERO).await;
        };
        let outcome = tokio::select! {
            biased;
            () = stopped => Ok(()),
            error = failed => Err(error),
            never = announced => never,
        };
        self.router.shutdown();
        if let Some(membership) = self.membership {
            membership.await?;
        }
        let served = self.server.await?.context("the server failed");
        self.telemetry.flush().await;
        outcome.and(served)
    }

    fn announce(&self, model: &str) {
        let mut address = self.address;
        if address.ip().is_unspecified() {
            address.set_ip(Ipv4Addr::LOCALHOST.into());
        }
        let url = format!("{}://{address}", self.args.guards.scheme());
        tracing::info!(url, model, "ready");
        let (route, body) = match self.router.task(model) {
            Some("embed") => ("v1/embeddings", r#"{"input":"Why is the sky blue?"}"#),
            Some("classify") => ("predict", r#"{"inputs":"What a fine day!"}"#),
            Some("rerank") => {
                ("v1/rerank", r#"{"query":"Why is the sky blue?","documents":["Air scatters light.","Cats purr."]}"#)
            }
            _ if self.router.can_chat(model) => (
                "v1/chat/completions",
                r#"{"messages":[{"role":"user","content":"Why is the sky blue?"}],"max_tokens":64}"#,
            ),
            _ => ("v1/completions", r#"{"prompt":"The sky is blue because","max_tokens":64}"#),
        };
        let key = if self.args.guards.has_keys() { r#" -H "Authorization: Bearer $API_KEY""# } else { "" };
        tracing::info!("try: curl {url}/{route}{key} -H 'Content-Type: application/json' -d '{body}'");
        tracing::info!("the console is at {url}/ui");
    }
}

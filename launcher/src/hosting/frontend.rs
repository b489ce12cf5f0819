//! The life of the public port, which `serve` and `router` share: bind, join the fleet, announce, drain.

use std::{
    net::{Ipv4Addr, SocketAddr},
    time::Duration,
};

use anyhow::{Context, Result, anyhow};
use shardfleet_proto::transport::Listener;
use shardfleet_router::{ClusterOptions, Router};
use tokio::{
    net::{TcpListener, TcpSocket},
    task::JoinHandle,
};

use super::factory::ModelFactory;
use crate::{
    flags::{FrontendArgs, ModelArgs},
    signals::{Signals, Stop},
    telemetry::Telemetry,
};

/// Connections that wait to be accepted. Beyond it the kernel drops new ones, whose clients try again a second later.
const BACKLOG: u32 = 4096;

fn listen(address: SocketAddr) -> std::io::Result<TcpListener> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    socket.listen(BACKLOG)
}

/// A router that is listening. Until it has a model, it answers probes and nothing else.
pub struct Frontend<'a> {
    args: &'a FrontendArgs,
    pub router: Router,
    pub models: ModelFactory,
    address: SocketAddr,
    server: JoinHandle<std::io::Result<()>>,
    membership: Option<JoinHandle<()>>,
    telemetry: Telemetry,
}

impl<'a> Frontend<'a> {
    /// Comes before any download, so that a port in use fails at once. `model` says how to fetch the fleet's models.
    pub async fn bind(args: &'a FrontendArgs, model: &ModelArgs) -> Result<Self> {
        let step_timeout = args.step_timeout;
        let models = ModelFactory::new(args)?;
        // A router reads them only when a shard registers, which is too late to hear of a mistake.
        model.overrides()?;
        let guards = args.guards.guards()?;
        let wanted = args.address.socket_address()?;
        let listener =
            listen(wanted).map_err(|e| anyhow!("cannot listen on {wanted} ({e}): change --port or --hostname"))?;
        let address = listener.local_addr()?;
        let router = Router::new(args.router_options());
        let telemetry = Telemetry::start(&args.telemetry, "shardfleet-router", Some(&router))?;
        let mut membership = None;
        if let Some(store) = args.fleet.store().await? {
            let credentials = models.credentials.clone();
            let listener = Listener::bind_with(&args.peer_listen, credentials.clone()).await?;
            let advertise = args.fleet.advertised(listener.address())?;
            let resolve = models.clone().resolver(model.clone());
            let options = ClusterOptions { store, listener, advertise, credentials, step_timeout, resolve };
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
            Some("image") => ("v1/images/generations -o image.json", r#"{"prompt":"A blue sky"}"#),
            Some("classify") => ("predict", r#"{"inputs":"What a fine day!"}"#),
            Some("token_classify") => ("", r#"{"inputs":"The Rhine flows through Basel."}"#),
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

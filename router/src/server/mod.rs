//! [`Router`], which makes the layers, joins them and serves them. No layer knows of it.

mod batch;
mod connections;
mod exchange;
mod listener;
mod socket;

use std::{io, sync::Arc, time::Duration};

use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;

pub use self::batch::{BatchAnswer, BatchRunner};
use self::connections::Connections;
use crate::{
    admission::{Admission, KeyLimits, Quotas},
    api::{self, AppState, PayloadLimit},
    catalog::{Catalog, Launch, Lifecycle, ModelHandle, ModelSpec},
    cluster::{Cluster, ClusterOptions, FleetResponses},
    guard::{Guards, Recording},
    memory::MemoryBudget,
    replica::Routing,
    responses::{ResponseStore, ResponseStoreLimits},
    sync::until,
    tasks::{PictureStore, RequestLimits, Tasks, Workers},
    telemetry::{self, Sink},
};

/// Limits on the router as a whole.
#[derive(Clone, Copy, Debug)]
pub struct RouterOptions {
    /// Queued and running requests, over all models. If absent, what the replicas can run at once.
    pub max_concurrent_requests: Option<usize>,
    /// The largest request body or gRPC message, in bytes.
    pub payload_limit: usize,
    /// The memory for all bodies, parsed values, prompts and unwritten replies together.
    pub max_bytes_in_flight: usize,
    /// The memory for pictures at a tower's size, in use or cached.
    pub max_picture_bytes: usize,
    pub limits: RequestLimits,
    pub key_limits: KeyLimits,
    pub response_store: ResponseStoreLimits,
    /// Whether different keys may reuse one another's cached prefixes.
    pub share_prefix_cache: bool,
    /// How long a request may wait to start. With it, a reply's first byte waits for the start too.
    pub max_queue_time: Option<Duration>,
    /// How long a request waits for a replica to come back.
    pub restart_timeout: Duration,
    pub routing: Routing,
    /// Whether each request gets a log line.
    pub log_requests: bool,
}

/// Serves models over HTTP and gRPC. Clones share everything.
#[derive(Clone)]
pub struct Router {
    catalog: Arc<Catalog>,
    app: AppState,
    connections: Arc<Connections>,
    log_requests: bool,
    shutdown: CancellationToken,
}

impl Router {
    pub fn new(options: RouterOptions) -> Self {
        let catalog = Arc::new(Catalog::new(options.routing, options.restart_timeout));
        let tasks = Tasks {
            catalog: catalog.clone(),
            admission: Arc::new(Admission::new(options.max_concurrent_requests, catalog.clone())),
            quotas: Arc::new(Quotas::new(options.key_limits)),
            limits: options.limits,
            share_prefix_cache: options.share_prefix_cache,
            max_queue_time: options.max_queue_time,
            workers: Workers::new(options.limits.validation_workers),
            pictures: PictureStore::new(options.max_picture_bytes, options.payload_limit),
        };
        let memory = Arc::new(MemoryBudget::new(options.max_bytes_in_flight));
        let connections = Arc::new(Connections::new(memory.clone(), tasks.admission.clone()));
        let cluster = Arc::<Cluster>::default();
        let responses = FleetResponses::new(Arc::new(ResponseStore::new(options.response_store)), cluster.clone());
        let app = AppState {
            tasks: Arc::new(tasks),
            cluster,
            lifecycle: Arc::default(),
            payload_limit: PayloadLimit(options.payload_limit),
            memory,
            responses: Arc::new(responses),
        };
        Self { catalog, app, connections, log_requests: options.log_requests, shutdown: CancellationToken::new() }
    }

    /// Serves without guards until [`Self::shutdown`].
    pub async fn serve(self, listener: TcpListener) -> io::Result<()> {
        self.serve_guarded(listener, Guards::default()).await
    }

    /// Serves until [`Self::shutdown`]. Call it once.
    pub async fn serve_guarded(self, listener: TcpListener, guards: Guards) -> io::Result<()> {
        let (routes, health) = api::routes(self.app.clone());
        let routes = self.guarded(routes, &guards);
        tokio::select! {
            biased;
            never = api::keep_health_true(&self.catalog, health) => match never {},
            never = self.app.responses.local.keep_fresh() => match never {},
            never = self.app.responses.keep_mending() => match never {},
            () = listener::serve(listener, routes, &guards, &self.connections, &self.shutdown) => Ok(()),
        }
    }

    /// Answers requests without listening.
    pub fn batch_runner(&self) -> BatchRunner {
        let (routes, _) = api::routes(self.app.clone());
        BatchRunner { routes: self.guarded(routes, &Guards::default()), app: Arc::new(self.app.clone()) }
    }

    fn guarded(&self, routes: axum::Router, guards: &Guards) -> axum::Router {
        let recording = Recording { metrics: self.catalog.metrics.clone(), is_logged: self.log_requests };
        guards.around(routes, api::refuser_of, recording)
    }

    /// Takes part in a fleet until [`Self::shutdown`], and then gives its leases up.
    pub async fn join(self, options: ClusterOptions) {
        self.app.tasks.quotas.share(options.store.clone());
        self.app.cluster.join(self.catalog, self.app.responses.local.clone(), options).await;
    }

    /// Serves a model, beside any others of the same name. Its requests get 503 until a replica has passed its probe.
    pub fn add_model(&self, spec: ModelSpec) -> ModelHandle {
        ModelHandle { catalog: self.catalog.clone(), model: self.catalog.insert(spec, false) }
    }

    /// Lets the admin key launch and stop models. Only the first call counts.
    pub fn set_lifecycle(&self, lifecycle: Arc<dyn Lifecycle>) {
        _ = self.app.lifecycle.set(lifecycle);
    }

    /// Says how far a model has come that does not serve yet, or with `None` that the launch is over.
    pub fn set_launch(&self, name: &str, launch: Option<Launch>) {
        self.catalog.set_launch(name, launch);
    }

    /// Waits until some model can serve, and gives its name.
    pub async fn first_ready(&self) -> String {
        let mut changes = self.catalog.changes.subscribe();
        loop {
            if let Some(model) = self.catalog.models().iter().find(|model| model.health().is_ok()) {
                return model.key.name.clone();
            }
            // The sender lives in the catalog, so waiting cannot fail.
            _ = changes.changed().await;
        }
    }

    /// What the model of that name is for: "generate", "embed", "classify", "rerank", "token_classify" or "image".
    pub fn task(&self, name: &str) -> Option<&'static str> {
        self.catalog.model(Some(name)).ok().map(|model| model.task.purpose().name())
    }

    pub fn can_chat(&self, name: &str) -> bool {
        self.catalog.model(Some(name)).is_ok_and(|model| model.tokenizer.has_chat_template())
    }

    /// Writes the metrics under their own names, and those of OpenTelemetry's GenAI conventions.
    pub fn export_metrics(&self, sink: &mut dyn Sink) {
        telemetry::export(&self.app.snapshot(), sink);
    }

    /// Fails readiness, refuses new work and waits for open requests. If some are left at `timeout`, ends them with
    /// an error and returns false.
    pub async fn drain(&self, timeout: Duration) -> bool {
        self.catalog.begin_drain();
        let open = || self.app.tasks.admission.open();
        let drained = until(timeout, || open() == 0 && self.catalog.models().iter().all(|model| model.is_idle())).await;
        self.app.responses.hand_over().await;
        if !drained {
            tracing::warn!(open = open(), "ending the requests that outlasted --graceful-termination-timeout");
            self.catalog.close();
        }
        drained
    }

    /// Ends all requests, lets go of the shards and makes [`Self::serve`] return.
    pub fn shutdown(&self) {
        self.catalog.begin_drain();
        self.catalog.close();
        self.shutdown.cancel();
    }
}

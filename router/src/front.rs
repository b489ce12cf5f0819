//! What all APIs share: the served models and the bound on open requests.

use std::{
    collections::BTreeMap,
    sync::{
        Arc, Mutex, OnceLock,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant, SystemTime, UNIX_EPOCH},
};

use tokio::sync::{Semaphore, watch};
use tokio_util::sync::CancellationToken;

use crate::{
    admission::Admission,
    cluster::Roster,
    error::Error,
    guard::Caller,
    lifecycle::{Launch, Lifecycle, ModelHandle},
    lock,
    model::{Model, ModelSpec},
    quota::{KeyLimits, Quotas},
    replica::Routing,
    request::RequestLimits,
    task::Purpose,
    telemetry::{Call, Tallies},
};

/// The derived bound on open requests is never below this.
const LEAST_CONCURRENT_REQUESTS: usize = 128;
const DRAIN_CHECK: Duration = Duration::from_millis(10);

/// Limits on the router as a whole.
#[derive(Clone, Copy, Debug)]
pub struct RouterOptions {
    /// Queued and running requests, over all models. If absent, what the replicas can run at once.
    pub max_concurrent_requests: Option<usize>,
    /// The largest request body or gRPC message, in bytes.
    pub payload_limit: usize,
    pub limits: RequestLimits,
    pub key_limits: KeyLimits,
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
pub struct Router(pub(crate) Arc<Shared>);

pub(crate) struct Shared {
    options: RouterOptions,
    /// Differs for each start of each router.
    pub id: String,
    /// In the order added, since the first is the default.
    models: Mutex<Vec<Arc<Model>>>,
    replicas_added: AtomicU64,
    /// Models that a supervisor has not got serving, by name.
    pub launches: Mutex<BTreeMap<String, Launch>>,
    pub lifecycle: OnceLock<Arc<dyn Lifecycle>>,
    /// Present with Redis.
    pub roster: Mutex<Option<Roster>>,
    pub quotas: Quotas,
    pub tallies: Tallies,
    admission: Mutex<Admission>,
    /// One permit for each of `validation_workers`.
    workers: Arc<Semaphore>,
    /// Told whenever a model or a replica changes state.
    pub changes: watch::Sender<()>,
    /// Requests are over, and the shards are being let go.
    pub closing: CancellationToken,
    shutdown: CancellationToken,
}

/// Places among the open requests, held until dropped.
pub(crate) struct Slot {
    router: Router,
    model: Arc<Model>,
    owner: u64,
    pub places: usize,
}

impl Drop for Slot {
    fn drop(&mut self) {
        lock(&self.router.0.admission).give_back(self.owner, self.places);
        self.model.open.fetch_sub(self.places, Relaxed);
    }
}

impl Router {
    pub fn new(options: RouterOptions) -> Self {
        Self(Arc::new(Shared {
            options,
            id: format!("{:012x}", rand::random::<u64>() >> 16),
            models: Mutex::default(),
            replicas_added: AtomicU64::new(0),
            launches: Mutex::default(),
            lifecycle: OnceLock::new(),
            roster: Mutex::default(),
            quotas: Quotas::new(options.key_limits),
            tallies: Tallies::default(),
            admission: Mutex::default(),
            workers: Arc::new(Semaphore::new(options.limits.validation_workers.clamp(1, Semaphore::MAX_PERMITS))),
            changes: watch::Sender::default(),
            closing: CancellationToken::new(),
            shutdown: CancellationToken::new(),
        }))
    }

    /// Serves a model, beside any others of the same name. Its requests get 503 until a replica has passed its probe.
    pub fn add_model(&self, spec: ModelSpec) -> ModelHandle {
        ModelHandle { router: self.clone(), model: self.insert(spec, false) }
    }

    pub(crate) fn insert(&self, spec: ModelSpec, discovered: bool) -> Arc<Model> {
        let tally = self.0.tallies.of_model(&spec.key.name);
        let model = Model::new(spec, discovered, &self.0.options, self.0.changes.clone(), tally);
        lock(&self.0.models).push(model.clone());
        self.0.changes.send_replace(());
        model
    }

    pub(crate) fn remove(&self, model: &Arc<Model>) {
        lock(&self.0.models).retain(|other| !Arc::ptr_eq(other, model));
        model.close(format!("the model {:?} was removed", model.key.name));
    }

    /// Lets the admin key launch and stop models. Only the first call counts.
    pub fn set_lifecycle(&self, lifecycle: Arc<dyn Lifecycle>) {
        _ = self.0.lifecycle.set(lifecycle);
    }

    /// Says how far a model has come that does not serve yet, or with `None` that the launch is over.
    pub fn set_launch(&self, name: &str, launch: Option<Launch>) {
        let mut launches = lock(&self.0.launches);
        match launch {
            Some(launch) => launches.insert(name.to_owned(), launch),
            None => launches.remove(name),
        };
    }

    /// Waits until some model can serve, and gives its name.
    pub async fn first_ready(&self) -> String {
        let mut changes = self.0.changes.subscribe();
        loop {
            if let Some(model) = self.models().iter().find(|model| model.health().is_ok()) {
                return model.key.name.clone();
            }
            // The sender lives in `self`, so waiting cannot fail.
            _ = changes.changed().await;
        }
    }

    /// What the model of that name is for: "generate", "embed", "classify" or "rerank".
    pub fn task(&self, name: &str) -> Option<&'static str> {
        self.model(Some(name)).ok().map(|model| model.task.purpose().name())
    }

    pub fn can_chat(&self, name: &str) -> bool {
        self.model(Some(name)).is_ok_and(|model| model.tokenizer.has_chat_template())
    }

    /// Fails readiness, refuses new work and waits for open requests. If some are left at `timeout`, ends them with
    /// an error and returns false.
    pub async fn drain(&self, timeout: Duration) -> bool {
        self.refuse_new_work();
        let open = || lock(&self.0.admission).open;
        let drained = until(timeout, || open() == 0 && self.models().iter().all(|model| model.is_idle())).await;
        if !drained {
            tracing::warn!(open = open(), "ending the requests that outlasted --graceful-termination-timeout");
            self.close();
        }
        drained
    }

    /// Ends all requests, lets go of the shards and makes [`Self::serve`] return.
    pub fn shutdown(&self) {
        self.refuse_new_work();
        self.close();
        self.0.shutdown.cancel();
    }

    fn refuse_new_work(&self) {
        lock(&self.0.admission).draining = true;
        self.models().iter().for_each(|model| model.begin_drain(Error::shutting_down().to_string()));
        self.0.changes.send_replace(());
    }

    fn close(&self) {
        self.models().iter().for_each(|model| model.close(Error::shutting_down().to_string()));
        self.0.closing.cancel();
    }

    pub(crate) fn is_draining(&self) -> bool {
        lock(&self.0.admission).draining
    }

    pub(crate) fn options(&self) -> RouterOptions {
        self.0.options
    }

    pub(crate) fn next_replica_id(&self) -> String {
        format!("{}-{}", self.0.id, self.0.replicas_added.fetch_add(1, Relaxed))
    }

    pub(crate) async fn shutdown_requested(&self) {
        self.0.shutdown.cancelled().await;
    }

    /// Whether a request sent now would be computed now by some model, load aside; and if not, why.
    pub(crate) fn health(&self) -> Result<(), Error> {
        if self.is_draining() {
            return Err(Error::shutting_down());
        }
        self.models()
            .iter()
            .map(|model| model.health())
            .reduce(|first, next| next.or(first))
            .unwrap_or_else(|| Err(no_models()))
    }

    pub(crate) fn models(&self) -> Vec<Arc<Model>> {
        lock(&self.0.models).clone()
    }

    /// The model of that name. No name, an empty one and the placeholders of TGI's clients all mean the first that
    /// generates, or else the first. Of several revisions it is the least busy that can serve, and the newest
    /// of equals.
    pub(crate) fn model(&self, name: Option<&str>) -> Result<Arc<Model>, Error> {
        let (models, mut name) = (self.models(), name.unwrap_or_default());
        if models.iter().all(|model| model.key.name != name) {
            if let Some(launch) = lock(&self.0.launches).get(name) {
                return Err(Error::Unavailable(launch.excuse()));
            }
            if matches!(name, "" | "tgi" | "dummy") {
                let generating = models.iter().find(|model| model.task.purpose() == Purpose::Generate);
                name = &generating.or(models.first()).ok_or_else(no_models)?.key.name;
            } else if lock(&self.0.roster).as_ref().is_some_and(|roster| roster.may_have(name)) {
                return Err(Error::Unavailable(format!(
                    "this router has not found the model {name:?} yet: see /v1/fleet"
                )));
            }
        }
        let rank = |model: &&Arc<Model>| model.best().map_or((u8::MAX, 0), |best| (best.state.distance(), best.open));
        models
            .iter()
            .rev()
            .filter(|model| model.key.name == name)
            .min_by_key(rank)
            .inspect(|model| Call::current().names(&model.tally))
            .cloned()
            .ok_or_else(|| Error::UnknownModel { asked: name.to_owned(), served: self.names() })
    }

    /// Each served name once, the default first.
    pub(crate) fn names(&self) -> Vec<String> {
        let mut names = Vec::new();
        for model in self.models() {
            if !names.contains(&model.key.name) {
                names.push(model.key.name.clone());
            }
        }
        names
    }

    pub(crate) fn max_concurrent_requests(&self) -> usize {
        let seats = || self.models().iter().map(|model| model.seats()).sum::<usize>().max(LEAST_CONCURRENT_REQUESTS);
        self.0.options.max_concurrent_requests.unwrap_or_else(seats)
    }

    /// Takes up to `wanted` places, and at least one. A request with more choices than places runs them in turn.
    pub(crate) fn take_slot(&self, model: &Arc<Model>, wanted: usize) -> Result<Slot, Error> {
        let (limit, Caller { owner, has_rivals, .. }) = (self.max_concurrent_requests(), Caller::current());
        let mut admission = lock(&self.0.admission);
        if admission.draining {
            return Err(Error::shutting_down());
        }
        let room = model.request_limit.map_or(wanted, |limit| limit.saturating_sub(model.open.load(Relaxed)));
        if let (0, Some(limit)) = (room, model.request_limit) {
            let cause = format!("the model has its limit of {limit} open requests: retry shortly");
            return Err(Error::Overloaded(cause + ", or raise --request-limits"));
        }
        let places = admission.take(owner, has_rivals, wanted.min(room), limit);
        if places == 0 {
            let who = if admission.open < limit { "this key has its share of the" } else { "the server has its" };
            let cause = format!("{who} limit of {limit} open requests: retry shortly");
            return Err(Error::Overloaded(cause + ", or raise --max-concurrent-requests"));
        }
        model.open.fetch_add(places, Relaxed);
        Ok(Slot { router: self.clone(), model: model.clone(), owner, places })
    }

    /// Runs slow work on text away from the async threads. The caller holds a slot, which bounds the queue.
    pub(crate) async fn work<T: Send + 'static>(&self, work: impl FnOnce() -> T + Send + 'static) -> Result<T, Error> {
        let permit = self.0.workers.clone().acquire_owned().await.expect("the semaphore is never closed");
        // The work holds the permit, since it goes on even if its client leaves.
        let task = tokio::task::spawn_blocking(move || (work(), permit).0);
        task.await.map_err(|error| Error::Failed(error.to_string()))
    }
}

/// Whether `condition` came to hold within `timeout`.
pub(crate) async fn until(timeout: Duration, condition: impl Fn() -> bool) -> bool {
    let began = Instant::now();
    while !condition() {
        if began.elapsed() >= timeout {
            return false;
        }
        tokio::time::sleep(DRAIN_CHECK).await;
    }
    true
}

fn no_models() -> Error {
    Error::Unavailable("no model is being served yet".into())
}

pub(crate) fn unix_seconds() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |since| since.as_secs())
}

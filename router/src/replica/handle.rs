//! One replica, whichever router drives it.

use std::sync::{
    Arc, Mutex,
    atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
};

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use shardfleet_proto::shard::{Grammar, Group, ReplicaReport};
use tonic::Status;

use crate::{
    engine::{Engine, EventStream, State},
    sequence::{Event, Submission},
    sync::lock,
    telemetry::ReplicaMetrics,
};

/// Names a model across the fleet, and says where any router finds its tokenizer.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct ModelKey {
    /// What clients call it.
    pub name: String,
    /// A hub id or a folder.
    pub model_id: String,
    /// The hub commit of its weights, or a digest of the folder's content.
    pub revision: Option<String>,
    /// What else a router needs to load it as its shards did. Only the resolver reads it.
    #[serde(default, skip_serializing_if = "Map::is_empty")]
    pub settings: Arc<Map<String, Value>>,
}

impl ModelKey {
    /// The model of a replica that another router drives. One that is too old to pass on the settings is taken to
    /// mean those of the `known` key, if all else agrees.
    pub(crate) fn reported(report: &ReplicaReport, known: Option<&Self>) -> Self {
        let (name, model_id, revision) = (report.model.clone(), report.model_id.clone(), report.revision.clone());
        let known = known.filter(|key| (&key.name, &key.model_id, &key.revision) == (&name, &model_id, &revision));
        let given = report.settings.as_deref().and_then(|json| serde_json::from_str(json).ok());
        let settings = given.or_else(|| known.map(|key| key.settings.clone())).unwrap_or_default();
        Self { name, model_id, revision, settings }
    }
}

/// Another router, as far as the replicas that it drives need it. The cluster layer implements it.
#[tonic::async_trait]
pub(crate) trait RemoteRouter: Send + Sync {
    fn id(&self) -> &str;
    /// What it said last of that replica, while it can be reached.
    fn report(&self, replica: &str) -> Option<Arc<ReplicaReport>>;
    fn forward(&self, replica: &str, submission: Submission) -> EventStream;
    async fn prepare(&self, replica: &str, grammar: Grammar) -> Result<(), Status>;
}

/// What runs a replica's steps.
#[derive(Clone)]
pub(crate) enum Driver {
    /// Between owners.
    Nobody,
    Engine(Arc<Engine>),
    Remote(Arc<dyn RemoteRouter>),
}

pub(crate) struct Replica {
    /// Unique in the fleet.
    pub id: String,
    pub key: ModelKey,
    /// Whether it is this router's for good. Any other was found through Redis, and may change hands.
    pub pinned: bool,
    pub devices: Mutex<Vec<String>>,
    pub draining: AtomicBool,
    pub metrics: Arc<ReplicaMetrics>,
    driver: Mutex<Driver>,
    /// Remembered across owners.
    last_group: Mutex<Option<Arc<Group>>>,
    /// Sequences that this router has given it, its own and forwarded ones.
    open: AtomicUsize,
    /// Sequences that wait for it to come back.
    waiting: AtomicUsize,
}

/// What choosing a replica needs to know of it.
pub(crate) struct ReplicaStatus {
    pub state: State,
    /// The group attached last.
    pub group: Option<Arc<Group>>,
    pub draining: bool,
    /// Sequences queued or running, from all routers.
    pub open: usize,
    pub blocks_used: usize,
}

impl Replica {
    pub fn new(id: String, key: ModelKey, pinned: bool, driver: Driver, metrics: Arc<ReplicaMetrics>) -> Arc<Self> {
        Arc::new(Self {
            id,
            key,
            pinned,
            devices: Mutex::default(),
            draining: AtomicBool::new(false),
            metrics,
            driver: Mutex::new(driver),
            last_group: Mutex::default(),
            open: AtomicUsize::new(0),
            waiting: AtomicUsize::new(0),
        })
    }

    pub fn driver(&self) -> Driver {
        lock(&self.driver).clone()
    }

    pub fn set_driver(&self, driver: Driver) {
        // Remembers the group of the driver that is going.
        self.status();
        *lock(&self.driver) = driver;
    }

    /// Present if this router drives it.
    pub fn engine(&self) -> Option<Arc<Engine>> {
        if let Driver::Engine(engine) = self.driver() { Some(engine) } else { None }
    }

    pub fn holds_adapter(&self, digest: &str) -> bool {
        match self.driver() {
            Driver::Nobody => false,
            Driver::Engine(engine) => engine.holds_adapter(digest),
            Driver::Remote(peer) => {
                peer.report(&self.id).is_some_and(|it| it.adapters.iter().any(|held| held == digest))
            }
        }
    }

    pub fn is_idle(&self) -> bool {
        self.open.load(Relaxed) == 0
    }

    /// This router's sequences that wait for it to come back.
    pub fn waiting(&self) -> usize {
        self.waiting.load(Relaxed)
    }

    pub fn status(&self) -> ReplicaStatus {
        let (open, draining) = (self.open.load(Relaxed), self.draining.load(Relaxed));
        let mut status = ReplicaStatus { state: State::Starting, group: None, draining, open, blocks_used: 0 };
        match self.driver() {
            Driver::Nobody => {}
            Driver::Engine(engine) => {
                (status.state, status.group) = engine.state_and_group();
                status.blocks_used = engine.stats().load.blocks_used;
                // A leased engine that has ended is about to be replaced.
                if !self.pinned && matches!(status.state, State::Failed(_)) {
                    status.state = State::Starting;
                }
            }
            Driver::Remote(peer) => {
                if let Some(report) = peer.report(&self.id) {
                    status.state = State::reported(&report.state, report.cause.clone());
                    status.group = report.group.clone().map(Arc::new);
                    status.draining |= report.draining;
                    status.open = open.max((report.queued + report.running) as usize);
                    status.blocks_used = report.kv_blocks_used as usize;
                }
            }
        }
        let mut last_group = lock(&self.last_group);
        *last_group = status.group.take().or(last_group.take());
        status.group.clone_from(&last_group);
        if status.state == State::Starting && status.group.is_some() {
            status.state = State::Restarting("they are passing to another router".into());
        }
        status
    }

    pub fn report(&self) -> ReplicaReport {
        let mut report = match self.driver() {
            Driver::Nobody => ReplicaReport::default(),
            Driver::Remote(peer) => peer.report(&self.id).map(Arc::unwrap_or_clone).unwrap_or_default(),
            Driver::Engine(engine) => engine.report(),
        };
        if report.devices.is_empty() {
            report.devices.clone_from(&lock(&self.devices));
        }
        let (ReplicaStatus { state, group, draining, .. }, key) = (self.status(), self.key.clone());
        ReplicaReport {
            id: self.id.clone(),
            model: key.name,
            model_id: key.model_id,
            revision: key.revision,
            settings: serde_json::to_string(&key.settings).ok(),
            state: state.name().into(),
            cause: (!state.is_ready()).then(|| state.to_string()),
            group: group.map(Arc::unwrap_or_clone),
            draining,
            queued: report.queued + self.waiting() as u64,
            ..report
        }
    }

    /// A replica that cannot take the sequence answers with a loss.
    pub fn submit(self: &Arc<Self>, submission: Submission) -> ActiveSequence {
        self.open.fetch_add(1, Relaxed);
        let stream = match self.driver() {
            Driver::Nobody => EventStream::detached().1,
            Driver::Engine(engine) => engine.submit(submission),
            Driver::Remote(peer) => peer.forward(&self.id, submission),
        };
        ActiveSequence { replica: self.clone(), stream }
    }

    pub async fn prepare(&self, grammar: Grammar) -> Result<(), Status> {
        match self.driver() {
            Driver::Nobody => Err(Status::unavailable("no router drives the replica")),
            Driver::Engine(engine) => engine.prepare(grammar).await,
            Driver::Remote(peer) => peer.prepare(&self.id, grammar).await,
        }
    }

    pub fn wait_for_return(self: &Arc<Self>) -> Waiter {
        self.waiting.fetch_add(1, Relaxed);
        Waiter(self.clone())
    }
}

/// A sequence's time on one replica. Dropping it cancels the sequence there.
pub(crate) struct ActiveSequence {
    pub replica: Arc<Replica>,
    stream: EventStream,
}

impl ActiveSequence {
    pub async fn next(&mut self) -> Event {
        self.stream.next().await
    }

    pub fn try_next(&mut self) -> Option<Event> {
        self.stream.try_next()
    }
}

impl Drop for ActiveSequence {
    fn drop(&mut self) {
        self.replica.open.fetch_sub(1, Relaxed);
    }
}

/// Shows as one queued sequence until it is dropped.
pub(crate) struct Waiter(Arc<Replica>);

impl Drop for Waiter {
    fn drop(&mut self) {
        self.0.waiting.fetch_sub(1, Relaxed);
    }
}

//! A replica as requests see it, whichever router drives it.
//!
//! `choice` is the pure policy that picks one. `flight` follows a sequence from replica to replica.

mod choice;
mod flight;

use std::sync::{
    Arc, Mutex,
    atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
};

pub use choice::Routing;
pub(crate) use choice::{Candidate, Chooser};
pub(crate) use flight::Flight;
use shardfleet_proto::shard::{Grammar, Group, ReplicaReport};
use tonic::Status;

use crate::{
    cluster::Peer,
    engine::{Engine, Event, State, Submission, Ticket},
    lock,
    model::ModelKey,
    telemetry::ReplicaTally,
};

#[derive(Clone)]
pub(crate) enum Driver {
    /// Between owners.
    Nobody,
    Engine(Arc<Engine>),
    Peer(Arc<Peer>),
}

pub(crate) struct Replica {
    /// Unique in the fleet.
    pub id: String,
    pub key: ModelKey,
    /// Whether it is this router's for good. Any other was found through Redis, and may change hands.
    pub pinned: bool,
    pub devices: Mutex<Vec<String>>,
    pub draining: AtomicBool,
    pub tally: Arc<ReplicaTally>,
    driver: Mutex<Driver>,
    /// Remembered across owners.
    last_group: Mutex<Option<Arc<Group>>>,
    /// Sequences that this router has given it, its own and forwarded ones.
    open: AtomicUsize,
    /// Sequences that wait for it to come back.
    waiting: AtomicUsize,
}

/// What choosing a replica needs to know of it.
pub(crate) struct Glance {
    pub state: State,
    /// The group attached last.
    pub group: Option<Arc<Group>>,
    pub draining: bool,
    /// Sequences queued or running, from all routers.
    pub open: usize,
    pub blocks_used: usize,
}

impl Replica {
    pub fn new(id: String, key: ModelKey, pinned: bool, driver: Driver, tally: Arc<ReplicaTally>) -> Arc<Self> {
        Arc::new(Self {
            id,
            key,
            pinned,
            devices: Mutex::default(),
            draining: AtomicBool::new(false),
            tally,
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
        self.glance();
        *lock(&self.driver) = driver;
    }

    /// Present if this router drives it.
    pub fn engine(&self) -> Option<Arc<Engine>> {
        if let Driver::Engine(engine) = self.driver() { Some(engine) } else { None }
    }

    pub fn is_idle(&self) -> bool {
        self.open.load(Relaxed) == 0
    }

    /// This router's sequences that wait for it to come back.
    pub fn waiting(&self) -> usize {
        self.waiting.load(Relaxed)
    }

    pub fn glance(&self) -> Glance {
        let (open, draining) = (self.open.load(Relaxed), self.draining.load(Relaxed));
        let mut glance = Glance { state: State::Starting, group: None, draining, open, blocks_used: 0 };
        match self.driver() {
            Driver::Nobody => {}
            Driver::Engine(engine) => {
                (glance.state, glance.group) = engine.state_and_group();
                glance.blocks_used = engine.stats().load.blocks_used;
                // A leased engine that has ended is about to be replaced.
                if !self.pinned && matches!(glance.state, State::Failed(_)) {
                    glance.state = State::Starting;
                }
            }
            Driver::Peer(peer) => {
                if let Some(report) = peer.report(&self.id) {
                    glance.state = State::reported(&report.state, report.cause.clone());
                    glance.group = report.group.clone().map(Arc::new);
                    glance.draining |= report.draining;
                    glance.open = open.max((report.queued + report.running) as usize);
                    glance.blocks_used = report.kv_blocks_used as usize;
                }
            }
        }
        let mut last_group = lock(&self.last_group);
        *last_group = glance.group.take().or(last_group.take());
        glance.group.clone_from(&last_group);
        if glance.state == State::Starting && glance.group.is_some() {
            glance.state = State::Restarting("they are passing to another router".into());
        }
        glance
    }

    pub fn report(&self) -> ReplicaReport {
        let mut report = match self.driver() {
            Driver::Nobody => ReplicaReport::default(),
            Driver::Peer(peer) => peer.report(&self.id).map(Arc::unwrap_or_clone).unwrap_or_default(),
            Driver::Engine(engine) => engine.report(),
        };
        if report.devices.is_empty() {
            report.devices.clone_from(&lock(&self.devices));
        }
        let (Glance { state, group, draining, .. }, key) = (self.glance(), self.key.clone());
        ReplicaReport {
            id: self.id.clone(),
            model: key.name,
            model_id: key.model_id,
            revision: key.revision,
            state: state.name().into(),
            cause: (!state.is_ready()).then(|| state.to_string()),
            group: group.map(Arc::unwrap_or_clone),
            draining,
            queued: report.queued + self.waiting() as u64,
            ..report
        }
    }

    /// A replica that cannot take the sequence answers with a loss.
    pub fn submit(self: &Arc<Self>, submission: Submission) -> Stay {
        self.open.fetch_add(1, Relaxed);
        let ticket = match self.driver() {
            Driver::Nobody => Ticket::detached().1,
            Driver::Engine(engine) => engine.submit(submission),
            Driver::Peer(peer) => peer.forward(&self.id, submission),
        };
        Stay { replica: self.clone(), ticket }
    }

    pub async fn prepare(&self, grammar: Grammar) -> Result<(), Status> {
        match self.driver() {
            Driver::Nobody => Err(Status::unavailable("no router drives the replica")),
            Driver::Engine(engine) => engine.prepare(grammar).await,
            Driver::Peer(peer) => peer.prepare(&self.id, grammar).await,
        }
    }

    pub fn wait_for_return(self: &Arc<Self>) -> Waiter {
        self.waiting.fetch_add(1, Relaxed);
        Waiter(self.clone())
    }
}

/// A sequence's time on one replica. Dropping it cancels the sequence there.
pub(crate) struct Stay {
    pub replica: Arc<Replica>,
    ticket: Ticket,
}

impl Stay {
    pub async fn next(&mut self) -> Event {
        self.ticket.next().await
    }

    pub fn try_next(&mut self) -> Option<Event> {
        self.ticket.try_next()
    }
}

impl Drop for Stay {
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

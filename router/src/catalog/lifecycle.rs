//! What the router and a supervisor of shards ask of each other.

use std::{sync::Arc, time::Duration};

use serde_json::{Map, Value};
use shardfleet_proto::shard::Group;

use super::{Catalog, model::Model};
use crate::{
    engine::{Engine, ReplicaSpec, State},
    replica::{Driver, Replica},
    sync::{lock, until},
    telemetry::ReplicaMetrics,
};

/// Starts and stops models for whoever holds the admin key.
#[tonic::async_trait]
pub trait Lifecycle: Send + Sync {
    /// Gives the served name: with `wait` once the model is ready, and otherwise once `request` is accepted.
    async fn launch(&self, request: Map<String, Value>, wait: bool) -> Result<String, LifecycleError>;
    /// Drains a model, or gives up its launch, and frees what it held.
    async fn stop(&self, name: &str) -> Result<(), LifecycleError>;
}

#[derive(Clone, Debug, thiserror::Error)]
pub enum LifecycleError {
    /// The request is wrong.
    #[error("{0}")]
    Invalid(String),
    #[error("{0}")]
    Failed(String),
    #[error("the launch was cancelled")]
    Cancelled,
}

/// How far a model that is not serving has come.
#[derive(Clone, Debug, PartialEq)]
pub enum Launch {
    /// With the bytes of its weights. `total` is 0 until it is known that any must be downloaded.
    Downloading {
        done: u64,
        total: u64,
    },
    Loading,
    /// With the cause.
    Failed(String),
}

impl Launch {
    pub(crate) fn stage(&self) -> &'static str {
        match self {
            Self::Downloading { .. } => "downloading",
            Self::Loading => "loading",
            Self::Failed(_) => "failed",
        }
    }

    pub(crate) fn excuse(&self) -> String {
        match self {
            Self::Failed(cause) => cause.clone(),
            _ => format!("the model is starting: it is {}", self.stage()),
        }
    }
}

/// What a supervisor may ask of, and tell, a model that it added.
#[derive(Clone)]
pub struct ModelHandle {
    pub(crate) catalog: Arc<Catalog>,
    pub(crate) model: Arc<Model>,
}

impl ModelHandle {
    /// Drives a group of shards that no other router will. `devices` names the device of each rank.
    pub fn add_replica(&self, spec: ReplicaSpec, devices: Vec<String>) -> ReplicaHandle {
        let (id, key) = (self.catalog.next_replica_id(), self.model.key.clone());
        let metrics = ReplicaMetrics::new(self.model.metrics.clone());
        let model = (key.name.as_str(), self.model.prompts.clone());
        let engine = Arc::new(Engine::spawn(model, &id, spec, false, self.catalog.changes.clone(), metrics.clone()));
        let replica = Replica::new(id, key, true, Driver::Engine(engine.clone()), metrics);
        *lock(&replica.devices) = devices;
        self.model.replicas.pin(replica);
        ReplicaHandle(engine)
    }

    /// Waits until the model can encode and one of its own replicas has passed its probe. An error is one that
    /// retrying cannot cure.
    pub async fn ready(&self) -> Result<Group, String> {
        let mut changes = self.catalog.changes.subscribe();
        loop {
            let mut own: Vec<_> = self.engines().map(|engine| engine.state_and_group()).collect();
            own.sort_by_key(|(state, _)| state.distance());
            match own.first() {
                Some((State::Ready, Some(group))) if self.is_ready() => return Ok(Group::clone(group)),
                Some((state @ (State::Refused(_) | State::Failed(_)), _)) => return Err(state.to_string()),
                // The sender lives in the catalog, so waiting cannot fail.
                _ => _ = changes.changed().await,
            }
        }
    }

    pub fn is_ready(&self) -> bool {
        self.model.health().is_ok()
    }

    /// Tokens generated, or inputs encoded, for clients. That excludes probes.
    pub fn tokens_served(&self) -> u64 {
        self.engines().map(|engine| engine.stats().tokens_served).sum()
    }

    /// Gives the model up for good. Open requests end with `report`, and new ones are refused with it.
    pub fn fail(&self, report: String) {
        self.model.replicas.close(report);
    }

    /// Refuses new requests, and waits up to `timeout` for the open ones.
    pub async fn drain(&self, timeout: Duration) {
        self.model.begin_drain(format!("the model {:?} is being stopped", self.model.key.name));
        until(timeout, || self.model.is_idle()).await;
    }

    /// Stops serving it. Its open requests end with an error.
    pub fn remove(&self) {
        self.catalog.remove(&self.model);
    }

    fn engines(&self) -> impl Iterator<Item = Arc<Engine>> {
        self.model.replicas.all().into_iter().filter(|replica| replica.pinned).filter_map(|replica| replica.engine())
    }
}

/// What a supervisor may ask of, and tell, one replica.
#[derive(Clone)]
pub struct ReplicaHandle(Arc<Engine>);

impl ReplicaHandle {
    /// Tokens generated, or inputs encoded, for clients. That excludes probes.
    pub fn tokens_served(&self) -> u64 {
        self.0.stats().tokens_served
    }

    pub fn is_ready(&self) -> bool {
        self.0.state().is_ready()
    }

    /// Tells `/v1/fleet` why the shards are restarting.
    pub fn note_failure(&self, cause: String) {
        self.0.note_failure(cause);
    }

    /// Gives the replica up for good. Its requests move to the others.
    pub fn fail(&self, cause: String) {
        self.0.note_failure(cause.clone());
        self.0.stop(cause);
    }
}

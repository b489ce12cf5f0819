//! The served models by name, and the launches that will become models.

mod adapters;
mod defaults;
mod lifecycle;
mod model;
mod pictures;
mod snapshot;
mod task;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, AtomicU64, Ordering},
    },
    time::Duration,
};

use adapters::AdapterChanges;
pub use defaults::GenerationDefaults;
pub use lifecycle::{Launch, Lifecycle, LifecycleError, ModelHandle, ReplicaHandle};
pub(crate) use model::Model;
pub use model::{AdapterOpener, ModelSpec};
pub use pictures::{PictureRules, Pictures};
use shardfleet_proto::shard::Prefixes;
pub(crate) use task::Purpose;
pub use task::{PairPrompt, Pipeline, Task};
use tokio::sync::{broadcast, watch};
use tokio_util::sync::CancellationToken;

use crate::{
    error::Error,
    replica::{Replica, ReplicaSet, Routing},
    sequence::Adapter,
    sync::lock,
    telemetry::{MetricsRegistry, RequestRecord},
};

/// Placements that wait for another router to read them. One that is further behind misses the oldest.
const UNREAD_PLACEMENTS: usize = 512;

pub(crate) struct Catalog {
    /// Differs for each start of each router.
    pub router_id: String,
    /// How long a request waits for a replica to come back.
    pub restart_timeout: Duration,
    pub metrics: Arc<MetricsRegistry>,
    /// Told whenever a model or a replica changes state.
    pub changes: watch::Sender<()>,
    /// Told of each prompt that this router gives to a replica.
    pub placements: broadcast::Sender<Prefixes>,
    /// Requests are over, and the shards are being let go.
    pub closing: CancellationToken,
    routing: Routing,
    /// In the order added, since the first is the default.
    models: Mutex<Vec<Arc<Model>>>,
    /// Models that a supervisor has not got serving, by name.
    launches: Mutex<BTreeMap<String, Launch>>,
    adapter_changes: Mutex<AdapterChanges>,
    fleet_names: Mutex<FleetNames>,
    replicas_added: AtomicU64,
    draining: AtomicBool,
}

/// The served names that other routers and shards have.
#[derive(Default)]
pub(crate) enum FleetNames {
    /// There is no Redis.
    #[default]
    Alone,
    /// Redis has not yet been complete.
    Unknown,
    Known(BTreeSet<String>),
}

impl FleetNames {
    /// Whether the fleet may have a model that this router has not loaded, so that "unknown" would be wrong.
    fn may_have(&self, name: &str) -> bool {
        match self {
            Self::Alone => false,
            Self::Unknown => true,
            Self::Known(names) => names.contains(name),
        }
    }
}

impl Catalog {
    pub fn new(routing: Routing, restart_timeout: Duration) -> Self {
        Self {
            router_id: format!("{:012x}", rand::random::<u64>() >> 16),
            restart_timeout,
            metrics: Arc::default(),
            changes: watch::Sender::default(),
            placements: broadcast::Sender::new(UNREAD_PLACEMENTS),
            closing: CancellationToken::new(),
            routing,
            models: Mutex::default(),
            launches: Mutex::default(),
            adapter_changes: Mutex::default(),
            fleet_names: Mutex::default(),
            replicas_added: AtomicU64::new(0),
            draining: AtomicBool::new(false),
        }
    }

    /// A model that was `discovered` through Redis may get replicas at any time.
    pub fn insert(&self, spec: ModelSpec, discovered: bool) -> Arc<Model> {
        let replicas = ReplicaSet::new(
            discovered,
            self.routing,
            self.restart_timeout,
            self.changes.clone(),
            self.placements.clone(),
        );
        let metrics = self.metrics.of_model(&spec.key.name);
        let model = Model::new(spec, replicas, metrics);
        let mut models = lock(&self.models);
        // Beside its other revisions, so that an update does not change which model is the default.
        let place = models.iter().rposition(|other| other.key.name == model.key.name).map_or(models.len(), |at| at + 1);
        models.insert(place, model.clone());
        drop(models);
        self.changes.send_replace(());
        model
    }

    pub fn remove(&self, model: &Arc<Model>) {
        lock(&self.models).retain(|other| !Arc::ptr_eq(other, model));
        model.replicas.close(format!("the model {:?} was removed", model.key.name));
    }

    pub fn set_launch(&self, name: &str, launch: Option<Launch>) {
        let mut launches = lock(&self.launches);
        match launch {
            Some(launch) => launches.insert(name.to_owned(), launch),
            None => launches.remove(name),
        };
    }

    pub fn launches(&self) -> BTreeMap<String, Launch> {
        lock(&self.launches).clone()
    }

    pub fn set_fleet_names(&self, names: FleetNames) {
        *lock(&self.fleet_names) = names;
    }

    /// Fails readiness, and has every model refuse new requests.
    pub fn begin_drain(&self) {
        self.draining.store(true, Ordering::SeqCst);
        self.models().iter().for_each(|model| model.begin_drain(Error::shutting_down().to_string()));
        self.changes.send_replace(());
    }

    pub fn is_draining(&self) -> bool {
        self.draining.load(Ordering::SeqCst)
    }

    /// Ends the open requests too.
    pub fn close(&self) {
        self.models().iter().for_each(|model| model.replicas.close(Error::shutting_down().to_string()));
        self.closing.cancel();
    }

    fn next_replica_id(&self) -> String {
        format!("{}-{}", self.router_id, self.replicas_added.fetch_add(1, Ordering::Relaxed))
    }

    /// Those of every model.
    pub fn replicas(&self) -> impl Iterator<Item = Arc<Replica>> + use<> {
        self.models().into_iter().flat_map(|model| model.replicas.all())
    }

    /// Whether a request sent now would be computed now by some model, load aside; and if not, why.
    pub fn health(&self) -> Result<(), Error> {
        if self.is_draining() {
            return Err(Error::shutting_down());
        }
        self.models()
            .iter()
            .map(|model| model.health())
            .reduce(|first, next| next.or(first))
            .unwrap_or_else(|| Err(no_models()))
    }

    pub fn models(&self) -> Vec<Arc<Model>> {
        lock(&self.models).clone()
    }

    /// The model of that name. No name, an empty one and the placeholders of TGI's clients all mean the first that
    /// generates, or else the first. Of several revisions it is the least busy that can serve, and the newest
    /// of equals. An adapter's name means its base model.
    pub fn model(&self, name: Option<&str>) -> Result<Arc<Model>, Error> {
        self.resolve(name).map(|(model, _)| model)
    }

    /// As [`Self::model`], with the adapter if the name is one's. A model's name outranks an adapter's.
    pub fn resolve(&self, name: Option<&str>) -> Result<(Arc<Model>, Option<Arc<Adapter>>), Error> {
        let (models, mut name) = (self.models(), name.unwrap_or_default());
        let rank = |model: &Model| model.best().map_or((u8::MAX, 0), |best| (best.state.distance(), best.open));
        if models.iter().all(|model| model.key.name != name) {
            if let Some(launch) = lock(&self.launches).get(name) {
                return Err(Error::Unavailable(launch.excuse()));
            }
            if let Some(model) = models.iter().find(|model| model.names().any(|alias| alias == name)) {
                name = &model.key.name;
            } else if matches!(name, "" | "tgi" | "dummy") {
                let generating = models.iter().find(|model| model.task.purpose() == Purpose::Generate);
                name = &generating.or(models.first()).ok_or_else(no_models)?.key.name;
            } else if let Some((model, adapter)) = self.adapted(name).into_iter().rev().min_by_key(|it| rank(&it.0)) {
                return Ok((model, Some(adapter)));
            } else if lock(&self.fleet_names).may_have(name) {
                return Err(Error::Unavailable(format!(
                    "this router has not found the model {name:?} yet: see /v1/fleet"
                )));
            }
        }
        models
            .iter()
            .rev()
            .filter(|model| model.key.name == name)
            .min_by_key(|model| rank(model))
            .map(|model| (model.clone(), None))
            .ok_or_else(|| Error::UnknownModel { asked: name.to_owned(), served: self.served_names() })
    }

    /// As [`Self::model`], for a request that then counts under that model's name.
    pub fn find(&self, name: Option<&str>, record: &RequestRecord) -> Result<Arc<Model>, Error> {
        self.model(name).inspect(|model| record.set_model(&model.metrics))
    }

    /// The model of that name, if it can serve `purpose`. With no name it is the first that can.
    pub fn find_for(&self, name: Option<&str>, purpose: Purpose, record: &RequestRecord) -> Result<Arc<Model>, Error> {
        self.find_with_adapter(name, purpose, record).map(|(model, _)| model)
    }

    /// The same, with the adapter if the name is one's. Only a model that generates text has any.
    pub fn find_with_adapter(
        &self,
        name: Option<&str>,
        purpose: Purpose,
        record: &RequestRecord,
    ) -> Result<(Arc<Model>, Option<Arc<Adapter>>), Error> {
        let (model, adapter) = self.resolve(name)?;
        record.set_model(&model.metrics);
        let is_named = adapter.is_some() || model.names().any(|own| name == Some(own));
        if model.task.purpose() == purpose || (is_named && model.task.serves(purpose)) {
            return Ok((model, adapter));
        }
        let able = self.models().into_iter().filter(|other| other.task.serves(purpose));
        let hint = match able.min_by_key(|other| other.task.purpose() != purpose) {
            Some(other) if !is_named => return Ok((self.find(Some(&other.key.name), record)?, None)),
            Some(other) => format!("{:?} can", other.key.name),
            // What that one can do is not known yet.
            None if !is_named
                && lock(&self.launches).values().any(|launch| matches!(launch, Launch::Downloading { .. })) =>
            {
                let verb = purpose.verb();
                return Err(Error::Unavailable(format!("no model can {verb} yet, but one is still downloading")));
            }
            None => "No model that is served here can".to_owned(),
        };
        let (name, verb, ability) = (&model.key.name, purpose.verb(), model.task.purpose().ability());
        Err(Error::invalid("model", format!("is {name:?}, which cannot {verb}: it {ability}. {hint}")))
    }

    /// The models' names, and then the adapters'.
    pub fn served_names(&self) -> Vec<String> {
        let mut names = self.names();
        let adapters: Vec<_> = self.adapter_names().into_iter().filter(|name| !names.contains(name)).collect();
        names.extend(adapters);
        names
    }

    /// Each name of a model once, the default first.
    pub fn names(&self) -> Vec<String> {
        let mut names = Vec::new();
        for model in self.models() {
            for name in model.names().map(String::from) {
                if !names.contains(&name) {
                    names.push(name);
                }
            }
        }
        names
    }
}

fn no_models() -> Error {
    Error::Unavailable("no model is being served yet".into())
}

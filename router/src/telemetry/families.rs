//! The metrics under their own names.
//!
//! A router reports only its own part: its clients' requests, and the work of the replicas that it drives. So a sum over
//! routers counts everything once.

use std::sync::{Arc, atomic::Ordering::Relaxed};

use shardfleet_proto::shard::DeviceMemory;

use super::{
    Buckets,
    tally::{ModelTally, Outcome, PHASES, Requests, Work},
};
use crate::{Router, lock, replica::Replica};

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Gauge,
    Counter,
    Histogram,
}

pub type Labels<'a> = &'a [(&'static str, &'a str)];

/// Takes metrics a family at a time. Each sample belongs to the family that was named last.
pub trait Sink {
    fn family(&mut self, name: &'static str, kind: Kind, help: &'static str);
    fn number(&mut self, labels: Labels, value: f64);
    fn histogram(&mut self, labels: Labels, buckets: Buckets);
}

/// What is so now, on a replica or over a model's.
#[derive(Clone, Copy, Default)]
pub(super) struct Gauges {
    pub queued: usize,
    pub running: usize,
    pub blocks_used: usize,
    pub blocks: usize,
    pub block_size: usize,
}

impl Gauges {
    pub fn kv_usage(&self) -> f64 {
        self.blocks_used as f64 / self.blocks.max(1) as f64
    }
}

pub(super) struct ReplicaView {
    model: String,
    id: String,
    is_ready: bool,
    is_driven_here: bool,
    /// Such as "cuda".
    device: String,
    now: Gauges,
    memory: Vec<DeviceMemory>,
    work: Work,
}

pub(super) struct ModelView {
    pub name: String,
    is_ready: bool,
    open: usize,
    pub now: Gauges,
    pub requests: Requests,
    pub work: Work,
}

/// A copy of everything, so that no lock is held while it is written out.
pub(super) struct Snapshot {
    pub models: Vec<ModelView>,
    /// Requests that named no served model.
    pub nameless: ModelView,
    replicas: Vec<ReplicaView>,
    is_healthy: bool,
    redis_answers: Option<bool>,
}

impl ReplicaView {
    fn of(replica: &Replica) -> Self {
        let (glance, engine) = (replica.glance(), replica.engine());
        let load = engine.as_ref().map(|engine| engine.stats().load).unwrap_or_default();
        let group = glance.group.filter(|_| engine.is_some());
        let (blocks, block_size) = group.as_ref().map_or((0, 0), |it| (it.num_blocks as usize, it.block_size as usize));
        let (queued, running, blocks_used) = (load.queued + replica.waiting(), load.running, load.blocks_used);
        Self {
            model: replica.key.name.clone(),
            id: replica.id.clone(),
            is_ready: glance.state.is_ready(),
            is_driven_here: engine.is_some(),
            device: group.map(|group| group.device.clone()).unwrap_or_default(),
            now: Gauges { queued, running, blocks_used, blocks, block_size },
            memory: engine.map(|engine| engine.memory()).unwrap_or_default(),
            work: lock(&replica.tally.work).clone(),
        }
    }

    fn labels(&self) -> [(&'static str, &str); 2] {
        [("model", &self.model), ("replica", &self.id)]
    }
}

impl ModelView {
    fn of(tally: &Arc<ModelTally>) -> Self {
        let (requests, work) = (lock(&tally.requests).clone(), lock(&tally.work).clone());
        Self { name: tally.name.clone(), is_ready: false, open: 0, now: Gauges::default(), requests, work }
    }
}

impl Snapshot {
    pub fn of(router: &Router) -> Self {
        let (mut models, mut replicas) = (Vec::<ModelView>::new(), Vec::new());
        for model in router.models() {
            let at = models.iter().position(|view| view.name == model.key.name).unwrap_or_else(|| {
                models.push(ModelView::of(&model.tally));
                models.len() - 1
            });
            let view = &mut models[at];
            view.is_ready |= model.health().is_ok();
            view.open += model.open.load(Relaxed);
            for replica in model.replicas().iter().map(|replica| ReplicaView::of(replica)) {
                view.now.queued += replica.now.queued;
                view.now.running += replica.now.running;
                view.now.blocks_used += replica.now.blocks_used;
                view.now.blocks += replica.now.blocks;
                view.now.block_size = view.now.block_size.max(replica.now.block_size);
                replicas.push(replica);
            }
        }
        let redis_answers = lock(&router.0.roster).as_ref().map(|roster| roster.redis_answers);
        let (nameless, is_healthy) = (ModelView::of(&router.0.tallies.nameless), router.health().is_ok());
        Self { models, nameless, replicas, is_healthy, redis_answers }
    }

    pub fn write(&self, sink: &mut dyn Sink) {
        self.write_models(sink);
        self.write_replicas(sink);
        self.write_memory(sink);
        sink.family("shardfleet_ready", Kind::Gauge, "Whether /health passes");
        sink.number(&[], f64::from(self.is_healthy));
        if let Some(answers) = self.redis_answers {
            sink.family("shardfleet_redis_up", Kind::Gauge, "Whether Redis answers this router");
            sink.number(&[], f64::from(answers));
        }
        sink.family("shardfleet_build_info", Kind::Gauge, "The router's version");
        sink.number(&[("version", env!("CARGO_PKG_VERSION"))], 1.0);
    }

    fn write_models(&self, sink: &mut dyn Sink) {
        sink.family("shardfleet_requests_total", Kind::Counter, "Requests that have ended");
        for model in self.models.iter().chain([&self.nameless]) {
            for (outcome, count) in Outcome::NAMES.into_iter().zip(model.requests.outcomes) {
                sink.number(&[("model", &model.name), ("outcome", outcome)], count as f64);
            }
        }
        for (name, help, read) in OF_MODELS {
            sink.family(name, read.kind(), help);
            self.models.iter().for_each(|model| read.write(model, &[("model", &model.name)], sink));
        }
    }

    fn write_replicas(&self, sink: &mut dyn Sink) {
        let driven = || self.replicas.iter().filter(|replica| replica.is_driven_here);
        // While a replica is away, a sequence waits for it on the router that its client called.
        sink.family("shardfleet_queue_depth", Kind::Gauge, "Sequences that wait for it");
        for replica in self.replicas.iter().filter(|replica| replica.is_driven_here || replica.now.queued > 0) {
            sink.number(&replica.labels(), replica.now.queued as f64);
        }
        for (name, help, read) in OF_ALL_REPLICAS {
            sink.family(name, read.kind(), help);
            self.replicas.iter().for_each(|replica| read.write(replica, &replica.labels(), sink));
        }
        for (name, help, read) in OF_DRIVEN_REPLICAS {
            sink.family(name, read.kind(), help);
            driven().for_each(|replica| read.write(replica, &replica.labels(), sink));
        }
        sink.family("shardfleet_step_seconds", Kind::Histogram, "Rank 0's time for a step");
        for replica in driven() {
            for (phase, times) in PHASES.into_iter().zip(&replica.work.step) {
                let [model, id] = replica.labels();
                sink.histogram(&[model, id, ("phase", phase)], times.buckets());
            }
        }
    }

    fn write_memory(&self, sink: &mut dyn Sink) {
        let mut write = |name, help, read: fn(&DeviceMemory) -> u64| {
            sink.family(name, Kind::Gauge, help);
            for replica in &self.replicas {
                for memory in &replica.memory {
                    let [model, id] = replica.labels();
                    let labels = [model, id, ("rank", &memory.rank.to_string()), ("device", &replica.device)];
                    sink.number(&labels, read(memory) as f64);
                }
            }
        };
        write("shardfleet_device_memory_used_bytes", "Of a shard's GPU, or its resident memory", |it| it.used_bytes);
        write("shardfleet_device_memory_total_bytes", "Of a shard's GPU, or its host or cgroup", |it| it.total_bytes);
    }
}

/// How a family's sample is read from a `T`.
pub(super) enum Read<T> {
    Gauge(fn(&T) -> f64),
    Counter(fn(&T) -> f64),
    Histogram(fn(&T) -> Buckets<'_>),
}

impl<T> Read<T> {
    pub fn kind(&self) -> Kind {
        match self {
            Self::Gauge(_) => Kind::Gauge,
            Self::Counter(_) => Kind::Counter,
            Self::Histogram(_) => Kind::Histogram,
        }
    }

    pub fn write(&self, from: &T, labels: Labels, sink: &mut dyn Sink) {
        match self {
            Self::Gauge(read) | Self::Counter(read) => sink.number(labels, read(from)),
            Self::Histogram(read) => sink.histogram(labels, read(from)),
        }
    }
}

use Read::{Counter, Gauge, Histogram};

type Table<T> = &'static [(&'static str, &'static str, Read<T>)];

#[rustfmt::skip]
const OF_MODELS: Table<ModelView> = &[
    ("shardfleet_model_ready", "Whether a request would be computed now", Gauge(|m| m.is_ready.into())),
    ("shardfleet_requests_open", "Places taken among --max-concurrent-requests", Gauge(|m| m.open as f64)),
    ("shardfleet_model_failovers_total", "Sequences that lost a replica", Counter(|m| m.work.failovers as f64)),
    ("shardfleet_request_duration_seconds", "From arrival to end", Histogram(|m| m.requests.duration.buckets())),
    ("shardfleet_request_first_token_seconds", "From arrival to the first token",
        Histogram(|m| m.requests.first_token.buckets())),
    ("shardfleet_request_prompt_tokens", "A request's input", Histogram(|m| m.requests.prompt_tokens.buckets())),
    ("shardfleet_request_generated_tokens", "A request's output", Histogram(|m| m.requests.generated_tokens.buckets())),
];

#[rustfmt::skip]
const OF_ALL_REPLICAS: Table<ReplicaView> = &[
    ("shardfleet_replica_ready", "Whether its shards serve", Gauge(|r| r.is_ready.into())),
    ("shardfleet_failovers_total", "Sequences that lost it", Counter(|r| r.work.failovers as f64)),
];

#[rustfmt::skip]
const OF_DRIVEN_REPLICAS: Table<ReplicaView> = &[
    ("shardfleet_running_sequences", "Sequences on its shards", Gauge(|r| r.now.running as f64)),
    ("shardfleet_kv_blocks_used", "KV blocks that running sequences hold", Gauge(|r| r.now.blocks_used as f64)),
    ("shardfleet_kv_blocks", "KV blocks in its pool", Gauge(|r| r.now.blocks as f64)),
    ("shardfleet_prompt_tokens_total", "Prompt tokens, cached ones too", Counter(|r| r.work.prompt_tokens as f64)),
    ("shardfleet_cached_tokens_total", "Prompt tokens from the prefix cache", Counter(|r| r.work.cached_tokens as f64)),
    ("shardfleet_generated_tokens_total", "Tokens generated", Counter(|r| r.work.generated_tokens as f64)),
    ("shardfleet_draft_tokens_total", "Tokens guessed by speculation", Counter(|r| r.work.drafted as f64)),
    ("shardfleet_draft_tokens_accepted_total", "Guesses that were right", Counter(|r| r.work.accepted as f64)),
    ("shardfleet_preemptions_total", "Sequences that gave up their KV", Counter(|r| r.work.preemptions as f64)),
    ("shardfleet_restarts_total", "Times that its lost shards came back", Counter(|r| r.work.restarts as f64)),
    ("shardfleet_shard_busy_seconds_total", "How long rank 0 has computed", Counter(|r| r.work.busy.as_secs_f64())),
    ("shardfleet_shard_idle_seconds_total", "How long rank 0 has waited while there was work",
        Counter(|r| r.work.idle.as_secs_f64())),
    ("shardfleet_batch_size", "Sequences in a step", Histogram(|r| r.work.batch.buckets())),
    ("shardfleet_queue_seconds", "A sequence's wait for its first step", Histogram(|r| r.work.queue.buckets())),
    ("shardfleet_first_token_seconds", "From joining its queue to the first token",
        Histogram(|r| r.work.first_token.buckets())),
    ("shardfleet_inter_token_seconds", "Between a sequence's tokens", Histogram(|r| r.work.token_gap.buckets())),
];

impl Router {
    /// Writes the metrics under their own names, and those of OpenTelemetry's GenAI conventions.
    pub fn export_metrics(&self, sink: &mut dyn Sink) {
        let snapshot = Snapshot::of(self);
        snapshot.write(sink);
        super::aliases::write_gen_ai(&snapshot, sink);
    }
}

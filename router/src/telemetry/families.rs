//! The metrics under their own names.
//!
//! A router reports only its own part: its clients' requests, and the work of the replicas that it drives. So a sum over
//! routers counts everything once.

use shardfleet_proto::shard::DeviceMemory;

use super::{
    histogram::Buckets,
    lost_lines::lost_log_lines,
    metrics::{Outcome, PHASES},
    sink::{Kind, Labels, Sink},
    snapshot::{ModelView, ReplicaView, Snapshot},
};

impl Snapshot {
    pub(super) fn write(&self, sink: &mut dyn Sink) {
        self.write_models(sink);
        self.write_replicas(sink);
        self.write_memory(sink);
        sink.family("shardfleet_ready", Kind::Gauge, "Whether /health passes");
        sink.number(&[], f64::from(self.is_healthy));
        sink.family("shardfleet_bytes_in_flight", Kind::Gauge, "Bytes reserved out of --max-bytes-in-flight");
        sink.number(&[], self.bytes_in_flight as f64);
        if let Some(answers) = self.redis_answers {
            sink.family("shardfleet_redis_up", Kind::Gauge, "Whether Redis answers this router");
            sink.number(&[], f64::from(answers));
        }
        sink.family("shardfleet_log_lines_dropped_total", Kind::Counter, "Log lines that standard error did not take");
        sink.number(&[], lost_log_lines() as f64);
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
    ("shardfleet_inexact_failovers_total", "Sequences that continued on it after beginning with other arithmetic",
        Counter(|r| r.work.inexact_failovers as f64)),
];

#[rustfmt::skip]
const OF_DRIVEN_REPLICAS: Table<ReplicaView> = &[
    ("shardfleet_running_sequences", "Sequences on its shards", Gauge(|r| r.now.running as f64)),
    ("shardfleet_kv_blocks_used", "KV blocks that running sequences hold", Gauge(|r| r.now.blocks_used as f64)),
    ("shardfleet_kv_blocks", "KV blocks in its pool", Gauge(|r| r.now.blocks as f64)),
    ("shardfleet_prompt_tokens_total", "Prompt tokens, cached ones too", Counter(|r| r.work.prompt_tokens as f64)),
    ("shardfleet_cached_tokens_total", "Prompt tokens from the prefix cache", Counter(|r| r.work.cached_tokens as f64)),
    ("shardfleet_generated_tokens_total", "Tokens generated", Counter(|r| r.work.generated_tokens as f64)),
    ("shardfleet_generated_images_total", "Images made", Counter(|r| r.work.generated_images as f64)),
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

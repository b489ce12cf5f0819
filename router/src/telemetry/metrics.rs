//! The figures behind the metrics, and who holds them.

use std::{
    sync::{Arc, Mutex, Weak},
    time::Duration,
};

use shardfleet_proto::shard::Traffic;

use super::histogram::{Count, Histogram, Seconds};
use crate::{error::Error, sync::lock};

/// How a request ended.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Outcome {
    Ok,
    /// Its client left, or its gRPC deadline passed.
    Cancelled,
    Invalid,
    Unauthorized,
    RateLimited,
    Overloaded,
    Unavailable,
    Failed,
}

impl Outcome {
    /// By discriminant.
    pub const NAMES: [&str; 8] =
        ["ok", "cancelled", "invalid", "unauthorized", "rate_limited", "overloaded", "unavailable", "failed"];

    pub fn name(self) -> &'static str {
        Self::NAMES[self as usize]
    }
}

impl From<&Error> for Outcome {
    fn from(error: &Error) -> Self {
        match error {
            Error::Overloaded(_) => Self::Overloaded,
            Error::RateLimited(_) => Self::RateLimited,
            Error::Unavailable(_) => Self::Unavailable,
            Error::Failed(_) => Self::Failed,
            _ => Self::Invalid,
        }
    }
}

/// The kinds of step: one with prompt tokens in it, and one without.
pub(super) const PHASES: [&str; 2] = ["prefill", "decode"];
pub(super) const FINISHES: [&str; 2] = ["stop", "length"];

/// Requests as their clients see them, on the router that they called.
#[derive(Clone, Default)]
pub(super) struct Requests {
    pub outcomes: [u64; Outcome::NAMES.len()],
    /// Of choices.
    pub finishes: [u64; FINISHES.len()],
    pub duration: Histogram<Seconds>,
    pub validation: Histogram<Seconds>,
    pub queue: Histogram<Seconds>,
    pub first_token: Histogram<Seconds>,
    pub prefill: Histogram<Seconds>,
    pub decode: Histogram<Seconds>,
    pub inference: Histogram<Seconds>,
    pub per_token: Histogram<Seconds>,
    pub prompt_tokens: Histogram<Count>,
    pub generated_tokens: Histogram<Count>,
    pub max_tokens: Histogram<Count>,
}

/// Sequences and steps, on the router that drives the replica.
#[derive(Clone, Default)]
pub(super) struct Work {
    pub step: [Histogram<Seconds>; PHASES.len()],
    pub batch: Histogram<Count>,
    pub queue: Histogram<Seconds>,
    pub first_token: Histogram<Seconds>,
    pub token_gap: Histogram<Seconds>,
    pub prompt_tokens: u64,
    pub cached_tokens: u64,
    pub generated_tokens: u64,
    pub generated_images: u64,
    pub drafted: u64,
    pub accepted: u64,
    pub preemptions: u64,
    pub restarts: u64,
    /// Counted by the router that moved the sequence.
    pub failovers: u64,
    /// Sequences that came to it from a replica with other arithmetic.
    pub inexact_failovers: u64,
    pub busy: Duration,
    /// How long there has been work.
    pub wanted: Duration,
    pub idle: Duration,
}

/// Everything under one served name, which revisions share.
#[derive(Default)]
pub(crate) struct ModelMetrics {
    pub(super) name: String,
    pub(super) requests: Mutex<Requests>,
    /// Over all its replicas, former ones too, so that no counter falls when one leaves.
    pub(super) work: Mutex<Work>,
}

pub(crate) struct ReplicaMetrics {
    model: Arc<ModelMetrics>,
    pub(super) work: Mutex<Work>,
}

impl ReplicaMetrics {
    pub fn new(model: Arc<ModelMetrics>) -> Arc<Self> {
        Arc::new(Self { model, work: Mutex::default() })
    }

    pub(super) fn record(&self, change: impl Fn(&mut Work)) {
        change(&mut lock(&self.work));
        change(&mut lock(&self.model.work));
    }

    pub fn took_over_inexactly(&self) {
        self.record(|work| work.inexact_failovers += 1);
    }

    #[cfg(test)]
    pub fn inexact_failovers(&self) -> u64 {
        lock(&self.work).inexact_failovers
    }

    pub fn restarted(&self) {
        self.record(|work| work.restarts += 1);
    }

    pub fn traffic(&self) -> Traffic {
        let work = lock(&self.work);
        let (first, gaps) = (work.first_token.buckets(), work.token_gap.buckets());
        Traffic {
            prompt_tokens: work.prompt_tokens,
            cached_tokens: work.cached_tokens,
            generated_tokens: work.generated_tokens,
            first_tokens: first.count(),
            first_token_seconds: first.sum,
            later_tokens: gaps.count(),
            later_token_seconds: gaps.sum,
        }
    }
}

/// A router's metrics.
#[derive(Default)]
pub(crate) struct MetricsRegistry {
    models: Mutex<Vec<Weak<ModelMetrics>>>,
    /// Requests that named no served model. The name that they gave is never a label.
    pub nameless: Arc<ModelMetrics>,
}

impl MetricsRegistry {
    /// The metrics of a served name, which lasts while a model, a replica or a request holds it.
    pub fn of_model(&self, name: &str) -> Arc<ModelMetrics> {
        let mut models = lock(&self.models);
        models.retain(|metrics| metrics.strong_count() > 0);
        let known = models.iter().filter_map(Weak::upgrade).find(|metrics| metrics.name == name);
        known.unwrap_or_else(|| {
            let metrics = Arc::new(ModelMetrics { name: name.to_owned(), ..ModelMetrics::default() });
            models.push(Arc::downgrade(&metrics));
            metrics
        })
    }
}

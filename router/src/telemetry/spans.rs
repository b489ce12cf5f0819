//! The phases of one sequence, as spans of its request: queue, prefill and decode, and again after each failover.
//! An image has encode and denoise in place of prefill.

use std::sync::Arc;

use opentelemetry::{Context, ContextGuard, KeyValue};

use super::{metrics::ReplicaMetrics, request::RequestRecord};

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Unplaced,
    Queue,
    Prefill,
    Denoise,
    Decode,
    Failover,
}

pub(crate) struct SequenceSpans {
    record: RequestRecord,
    phase: Phase,
    span: Option<Context>,
    /// The id and the metrics of the replica that it was given to last.
    replica: Option<(String, Arc<ReplicaMetrics>)>,
    tokens: usize,
}

impl SequenceSpans {
    pub fn new(record: RequestRecord) -> Self {
        Self { record, phase: Phase::Unplaced, span: None, replica: None, tokens: 0 }
    }

    /// While the result is held, a record to another router joins the trace.
    pub fn submitted(&mut self, replica: &str, metrics: &Arc<ReplicaMetrics>) -> ContextGuard {
        self.replica = Some((replica.to_owned(), metrics.clone()));
        self.record.placed(replica);
        self.enter(Phase::Queue, "queue");
        self.record.trace().attach()
    }

    pub fn started(&mut self, is_image: bool) {
        self.record.started();
        self.enter(Phase::Prefill, if is_image { "encode" } else { "prefill" });
    }

    /// An image has finished a stage.
    pub fn stages_left(&mut self, left: usize) {
        match left {
            1 => self.enter(Phase::Decode, "decode"),
            2.. if self.phase != Phase::Denoise => self.enter(Phase::Denoise, "denoise"),
            _ => {}
        }
    }

    pub fn token(&mut self) {
        if self.phase != Phase::Decode {
            self.record.first_token();
            self.enter(Phase::Decode, "decode");
        }
        self.tokens += 1;
    }

    pub fn lost(&mut self) {
        self.replica.iter().for_each(|(_, metrics)| metrics.record(|work| work.failovers += 1));
        self.record.failed_over();
        self.enter(Phase::Failover, "failover");
    }

    fn enter(&mut self, phase: Phase, name: &'static str) {
        (self.phase, self.span) = (phase, None);
        self.span = self.record.child(name, || {
            let replica = self.replica.iter().map(|(id, _)| KeyValue::new("shardfleet.replica", id.clone()));
            replica.chain([KeyValue::new("shardfleet.tokens_before", self.tokens as i64)]).collect()
        });
    }
}

impl Drop for SequenceSpans {
    fn drop(&mut self) {
        self.span = None;
        self.record.generated(self.tokens);
    }
}

//! The phases of one sequence, as spans of its request: queue, prefill and decode, and again after each failover.

use std::sync::Arc;

use opentelemetry::{Context, ContextGuard, KeyValue};

use super::Call;
use crate::replica::Replica;

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Unplaced,
    Queue,
    Prefill,
    Decode,
    Failover,
}

pub(crate) struct Legs {
    call: Call,
    phase: Phase,
    span: Option<Context>,
    replica: Option<Arc<Replica>>,
    tokens: usize,
}

impl Legs {
    /// For a sequence of the current request.
    pub fn new() -> Self {
        Self { call: Call::current(), phase: Phase::Unplaced, span: None, replica: None, tokens: 0 }
    }

    /// While the result is held, a call to another router joins the trace.
    pub fn submitted(&mut self, replica: &Arc<Replica>) -> ContextGuard {
        self.replica = Some(replica.clone());
        self.call.placed(&replica.id);
        self.enter(Phase::Queue, "queue");
        self.call.trace().attach()
    }

    pub fn started(&mut self) {
        self.call.started();
        self.enter(Phase::Prefill, "prefill");
    }

    pub fn token(&mut self) {
        if self.phase != Phase::Decode {
            self.call.first_token();
            self.enter(Phase::Decode, "decode");
        }
        self.tokens += 1;
    }

    pub fn lost(&mut self) {
        self.replica.iter().for_each(|replica| replica.tally.record(|work| work.failovers += 1));
        self.call.failed_over();
        self.enter(Phase::Failover, "failover");
    }

    fn enter(&mut self, phase: Phase, name: &'static str) {
        (self.phase, self.span) = (phase, None);
        self.span = self.call.child(name, || {
            let replica = self.replica.iter().map(|replica| KeyValue::new("shardfleet.replica", replica.id.clone()));
            replica.chain([KeyValue::new("shardfleet.tokens_before", self.tokens as i64)]).collect()
        });
    }
}

impl Drop for Legs {
    fn drop(&mut self) {
        self.span = None;
        self.call.generated(self.tokens);
    }
}

//! The open sequences of a replica: the scheduler, and beside it each one's payload and client.
//!
//! A sequence is in both or in neither. One that has an adapter first waits for that to have a slot.

use std::{
    collections::{HashMap, HashSet, VecDeque},
    sync::Arc,
    time::Instant,
};

use shardfleet_proto::shard::{self, Group, StepResult};
use shardfleet_scheduler::{Load, RequestId, Sampled, Scheduler, Step};
use tracing::{debug, warn};

use super::{
    Events,
    adapters::{Lease, SlotTable, StageError, Stager},
    wire,
};
use crate::{
    sequence::{Event, Payload, Scheduling, SequenceSpec, Submission, Tile, Update},
    telemetry::{ReplicaMetrics, SequenceClock, StepFacts, StepRecorder},
};

struct Sequence {
    payload: Payload,
    tiles: Vec<Tile>,
    placeholders: Vec<shard::Placeholder>,
    adapter: Option<Lease>,
    started: bool,
    events: Events,
    clock: SequenceClock,
}

pub(super) struct Sequences {
    group: Arc<Group>,
    scheduler: Scheduler,
    open: HashMap<RequestId, Sequence>,
    recorder: StepRecorder,
    adapters: SlotTable<Arrival>,
    /// For each step in flight, the slots that it opens sequences in. They must hold even if those are cancelled.
    opening: VecDeque<Vec<Lease>>,
}

impl Sequence {
    fn leave_queue(&mut self, recorder: &StepRecorder) {
        if !std::mem::replace(&mut self.started, true) {
            recorder.left_queue(&self.clock);
            _ = self.events.send(Event::Started);
        }
    }
}

/// A sequence that the scheduler has not been given.
struct Arrival {
    submission: Submission,
    events: Events,
    clock: SequenceClock,
}

impl Sequences {
    pub fn new(group: Arc<Group>, metrics: Arc<ReplicaMetrics>) -> Self {
        let recorder = StepRecorder::new(metrics);
        let (scheduler, adapters) =
            (Scheduler::new(wire::limits(&group)), SlotTable::new(group.adapter_slots as usize));
        Self { scheduler, group, open: HashMap::new(), recorder, adapters, opening: VecDeque::new() }
    }

    pub fn load(&self) -> Load {
        let load = self.scheduler.load();
        Load { queued: load.queued + self.adapters.waiting(), ..load }
    }

    pub fn adapter_digests(&self) -> impl Iterator<Item = &str> {
        self.adapters.digests()
    }

    /// A request that this group cannot continue exactly is dropped, which its client sees as a loss.
    pub fn submit(&mut self, submission: Submission, events: Events) {
        let scheduling @ Scheduling { request, adapter, .. } = &submission.spec.scheduling;
        let (prompt_tokens, max_tokens) = (request.prompt.len(), request.max_tokens);
        debug!(request = submission.id.0, prompt_tokens, max_tokens, "queued a request");
        if scheduling.can_run_on(&self.group) {
            let (adapter, arrival) =
                (adapter.clone(), Arrival { submission, events, clock: SequenceClock::new(prompt_tokens) });
            match adapter {
                Some(adapter) => self.adapters.push(adapter, arrival),
                None => self.schedule(arrival, None),
            }
        }
    }

    fn schedule(&mut self, Arrival { submission, events, clock }: Arrival, adapter: Option<Lease>) {
        let Submission { id, spec: SequenceSpec { scheduling, payload, tiles }, resume } = submission;
        let placeholders = wire::encode_placeholders(&scheduling.request.placeholders, &tiles);
        if self.scheduler.submit(id, scheduling.request, resume).is_ok() {
            self.open.insert(id, Sequence { payload, tiles, placeholders, adapter, started: false, events, clock });
        }
    }

    /// Schedules those whose adapters have slots, and has `stager` fill slots for the others.
    pub fn swap_adapters(&mut self, stager: &mut Stager) {
        for (arrival, lease) in self.adapters.admit(|slot, adapter| stager.start(slot, adapter)) {
            self.schedule(arrival, Some(lease));
        }
    }

    pub fn staged(&mut self, slot: usize, outcome: Result<(), StageError>) {
        for Arrival { events, .. } in self.adapters.staged(slot, outcome.is_ok()) {
            let is_lasting = matches!(outcome, Err(StageError::Unreadable));
            _ = events.send(if is_lasting { Event::LacksAdapter } else { Event::Lost { implicated: false } });
        }
    }

    pub fn cancel(&mut self, id: RequestId) {
        self.adapters.retain(|arrival| arrival.submission.id != id);
        if self.open.remove(&id).is_some() {
            debug!(request = id.0, "cancelled a request");
            self.scheduler.cancel(id);
        }
    }

    /// The next step, and the message that asks the shards for it.
    pub fn plan(&mut self) -> Option<(Step, shard::Step)> {
        let (mut step, mut leases) = (self.scheduler.plan()?, Vec::new());
        let mut message = wire::encode_step(&mut step, |id| {
            let sequence = self.open.get_mut(&id).expect("the request is open");
            sequence.leave_queue(&self.recorder);
            leases.extend(sequence.adapter.clone());
            let (adapter, placeholders) = (sequence.adapter.as_deref().cloned(), sequence.placeholders.clone());
            shard::Open { payload: Some(sequence.payload.to_wire()), adapter, placeholders, ..shard::Open::default() }
        });
        for encoding in &step.encodings {
            let sequence = self.open.get_mut(&encoding.request).expect("the request is open");
            sequence.leave_queue(&self.recorder);
            message.encodings.push(wire::encode_stages(encoding, &sequence.tiles));
        }
        self.opening.push_back(leases);
        Some((step, message))
    }

    /// Hands a step's result to the clients and returns how many tokens, rows or images they got, or says why it is not believable.
    pub fn commit(&mut self, step: Step, result: StepResult, facts: &StepFacts) -> Result<u64, String> {
        self.opening.pop_front();
        self.scheduler.record_time(&step, f64::from(result.busy_micros) / 1e6);
        let is_pooled = |id| self.open.get(&id).is_some_and(|it| !it.payload.has_token_output());
        let mut results = wire::align_results(&step, result, &self.group, is_pooled)?;
        for (work, result) in step.work.iter().zip(&results) {
            if !result.error.is_empty() {
                self.end(work.request, Event::Stuck(result.error.clone()));
            } else if result.deferred {
                self.scheduler.preempt(work);
            } else if result.host_micros > 0 {
                self.scheduler.record_host_time(work.request, f64::from(result.host_micros) / 1e6);
            }
        }
        let sampled = results.iter().map(|result| {
            let (last, accepted) = result.tokens.split_last()?;
            Some(Sampled { accepted: accepted.len(), token: last.id, offer: &result.offer })
        });
        let (mut served, mut rows, now) = (0, 0, Instant::now());
        for progress in self.scheduler.commit(step, &sampled.collect::<Vec<_>>()) {
            let (result, sequence) =
                (&mut results[progress.work], self.open.get_mut(&progress.request).expect("it is open"));
            self.recorder.advanced(&mut sequence.clock, &progress, now);
            let update = Update {
                prompt_scores: result.prompt_scores.drain(progress.scores).map(Into::into).collect(),
                token: progress.token.map(|_| result.tokens.remove(0).into()),
                row: std::mem::take(&mut result.row),
                stages: progress.stages,
                pixels: std::mem::take(&mut result.pixels),
                finish: progress.finish,
                cached_tokens: progress.cached_tokens,
            };
            served += u64::from(update.token.is_some());
            rows += u64::from(!update.row.is_empty() || !update.pixels.is_empty());
            // A client that has left has also sent a cancellation.
            _ = sequence.events.send(Event::Advanced(update));
            if let Some(finish) = progress.finish {
                debug!(request = progress.request.0, ?finish, "finished a request");
                self.open.remove(&progress.request);
            }
        }
        self.recorder.end_step(facts, served, self.scheduler.load().preemptions, now);
        Ok(served + rows)
    }

    /// The group is lost. Every request goes back to its client; those in `implicated` had work in flight.
    pub fn hand_back(&mut self, implicated: &HashSet<RequestId>) {
        self.adapters = SlotTable::new(0);
        self.opening.clear();
        for id in self.scheduler.crash() {
            warn!(request = id.0, "failing a request that crashed the shards twice while running alone");
            self.end(id, Event::Poisonous);
        }
        for id in self.open.keys().copied().collect::<Vec<_>>() {
            self.end(id, Event::Lost { implicated: implicated.contains(&id) });
        }
    }

    /// Adopts the group that came back. No request is open.
    pub fn move_to(&mut self, group: Arc<Group>) {
        self.scheduler.resize(wire::limits(&group));
        self.adapters = SlotTable::new(group.adapter_slots as usize);
        self.group = group;
    }

    fn end(&mut self, id: RequestId, event: Event) {
        if let Some(sequence) = self.open.remove(&id) {
            self.scheduler.cancel(id);
            _ = sequence.events.send(event);
        }
    }
}

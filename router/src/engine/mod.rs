//! The engine of a replica: one task that owns the scheduler and the step streams. This file is its handle.
//!
//! It holds requests only while it has shards. When it loses them it hands every request back, and the request's
//! flight finds it a replica, which may be this one again.
//!
//! The task never waits for a client. Its channels are unbounded in type but not in fact: a request sends one
//! submission and one cancellation, and receives at most one update for each of its tokens.

mod adapters;
mod attach;
mod link;
mod mailbox;
mod memory;
mod prepare;
mod pump;
mod sequences;
mod state;
mod wire;

use std::{
    sync::{Arc, Mutex, MutexGuard},
    time::Duration,
};

use shardfleet_proto::{
    shard::{DeviceMemory, Group, ReplicaReport, shard_client::ShardClient},
    transport::{Address, Connection, Credentials},
};
use shardfleet_scheduler::{Load, RequestId};
pub(crate) use state::State;
use tokio::sync::{mpsc, watch};
use tracing::Instrument;

use crate::{
    clock::unix_seconds,
    sequence::{Event, PromptIdentity, Submission},
    sync::lock,
    telemetry::ReplicaMetrics,
};

/// How to reach a group of shards, and how long to wait for it.
#[derive(Clone, Debug)]
pub struct ReplicaSpec {
    /// Every rank, in any order.
    pub shards: Vec<Address>,
    pub credentials: Credentials,
    /// Shards obey the router with the highest epoch.
    pub epoch: u64,
    /// The least deadline of a step. Ten times the step's expected time is added.
    pub step_timeout: Duration,
    /// How long a group may be away before it counts as down.
    pub restart_timeout: Duration,
}

#[derive(Clone)]
struct Status {
    pub state: State,
    /// The group attached last.
    pub group: Option<Arc<Group>>,
    /// Its addresses, by rank.
    pub shards: Vec<Address>,
    /// What its shards have opened, by rank.
    pub devices: Vec<String>,
    /// A client of its rank 0.
    leader: Option<ShardClient<Connection>>,
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Stats {
    pub load: Load,
    pub steps: u64,
    /// How often shards were attached again after being lost.
    pub restarts: u64,
    pub tokens_served: u64,
    pub tokens_drafted: u64,
    pub drafts_accepted: u64,
    /// How long rank 0 has computed, and how long there has been work for it.
    pub busy: Duration,
    pub wanted: Duration,
}

type Events = mailbox::Sender;

enum Command {
    Submit(Box<Submission>, Events),
    Cancel(RequestId),
    Stop,
}

/// What the task publishes, and its handle reads.
struct Shared {
    status: watch::Sender<Status>,
    stats: Mutex<Stats>,
    /// What went wrong last, and when.
    last_failure: Mutex<Option<(String, u64)>>,
    changes: watch::Sender<()>,
    memory: Mutex<Vec<DeviceMemory>>,
    /// The digests of the adapters in its slots.
    adapters: Mutex<Vec<String>>,
    metrics: Arc<ReplicaMetrics>,
}

impl Shared {
    fn state(&self) -> State {
        self.status.borrow().state.clone()
    }

    /// Nothing follows `Failed`.
    fn set_state(&self, state: State) {
        self.status.send_modify(|status| {
            if !matches!(status.state, State::Failed(_)) {
                status.state = state;
            }
        });
        self.changes.send_replace(());
    }

    /// A supervisor that has just spoken of the same failure knows more.
    fn note_loss(&self, cause: String) {
        let (mut last, now) = (lock(&self.last_failure), unix_seconds());
        if last.as_ref().is_none_or(|(_, time)| time + 1 < now) {
            *last = Some((cause, now));
        }
    }

    fn stats(&self) -> MutexGuard<'_, Stats> {
        lock(&self.stats)
    }
}

pub(crate) struct Engine {
    commands: mpsc::UnboundedSender<Command>,
    shared: Arc<Shared>,
    epoch: u64,
}

impl Engine {
    /// Starts the task, which keeps trying to attach and tells `changes` of each change of state.
    /// It refuses shards that `prompts` would not suit.
    /// A `leased` one ends for good when it is fenced or finds another model, since its lease no longer holds.
    pub fn spawn(
        (model, prompts): (&str, PromptIdentity),
        replica: &str,
        spec: ReplicaSpec,
        leased: bool,
        changes: watch::Sender<()>,
        metrics: Arc<ReplicaMetrics>,
    ) -> Self {
        let status =
            Status { state: State::Starting, group: None, shards: Vec::new(), devices: Vec::new(), leader: None };
        let (status, epoch) = (watch::Sender::new(status), spec.epoch);
        let (stats, last_failure, memory, adapters) = Default::default();
        let shared = Arc::new(Shared { status, stats, last_failure, changes, memory, adapters, metrics });
        let (commands, inbox) = mpsc::unbounded_channel();
        let task = pump::Pump::new(spec, prompts, leased, inbox, shared.clone());
        tokio::spawn(task.run().instrument(tracing::info_span!("engine", model, replica)));
        Self { commands, shared, epoch }
    }

    pub fn state(&self) -> State {
        self.shared.state()
    }

    /// With the group attached last.
    pub fn state_and_group(&self) -> (State, Option<Arc<Group>>) {
        let status = self.shared.status.borrow();
        (status.state.clone(), status.group.clone())
    }

    pub fn stats(&self) -> Stats {
        *self.shared.stats()
    }

    pub fn memory(&self) -> Vec<DeviceMemory> {
        lock(&self.shared.memory).clone()
    }

    pub fn holds_adapter(&self, digest: &str) -> bool {
        lock(&self.shared.adapters).iter().any(|held| held == digest)
    }

    /// The part of a replica's report that only its engine knows.
    pub fn report(&self) -> ReplicaReport {
        let Stats { load, steps, restarts, tokens_drafted, drafts_accepted, busy, wanted, .. } = self.stats();
        let (last_failure, last_failure_time) = lock(&self.shared.last_failure).clone().unzip();
        // Borrowed once: a second borrow would wait behind a change of state that waits for the first.
        let (shards, devices) = {
            let status = self.shared.status.borrow();
            (status.shards.iter().map(Address::to_string).collect(), status.devices.clone())
        };
        ReplicaReport {
            shards,
            memory: self.memory(),
            adapters: lock(&self.shared.adapters).clone(),
            traffic: Some(self.shared.metrics.traffic()),
            devices,
            epoch: self.epoch,
            restarts,
            queued: load.queued as u64,
            running: load.running as u64,
            preemptions: load.preemptions,
            steps,
            tokens_drafted,
            drafts_accepted,
            busy_seconds: busy.as_secs_f64(),
            idle_seconds: wanted.saturating_sub(busy).as_secs_f64(),
            kv_blocks_used: load.blocks_used as u64,
            last_failure,
            last_failure_time,
            ..ReplicaReport::default()
        }
    }

    pub fn note_failure(&self, cause: String) {
        *lock(&self.shared.last_failure) = Some((cause, unix_seconds()));
    }

    pub fn submit(&self, submission: Submission) -> EventStream {
        let (id, (events, mut stream)) = (submission.id, EventStream::detached());
        // If the task has ended, the sender is dropped here and the stream reports a loss.
        _ = self.commands.send(Command::Submit(Box::new(submission), events));
        stream.cancel = Some((id, self.commands.clone()));
        stream
    }

    /// Ends the task, which loses every request.
    pub fn stop(&self, reason: String) {
        self.shared.set_state(State::Failed(reason));
        _ = self.commands.send(Command::Stop);
    }
}

/// The events of a submitted sequence. Dropping it cancels the sequence.
pub(crate) struct EventStream {
    events: mailbox::Receiver,
    cancel: Option<(RequestId, mpsc::UnboundedSender<Command>)>,
}

impl EventStream {
    /// A stream that no engine knows, and its sender. A sender that is dropped early counts as a loss.
    pub fn detached() -> (Events, Self) {
        let (sender, events) = mailbox::channel();
        (sender, Self { events, cancel: None })
    }

    /// Safe to cancel.
    pub async fn next(&mut self) -> Event {
        self.events.recv().await.unwrap_or(Event::Lost { implicated: false })
    }

    /// An event that is already waiting.
    pub fn try_next(&mut self) -> Option<Event> {
        self.events.try_recv()
    }
}

impl Drop for EventStream {
    fn drop(&mut self) {
        if let Some((id, commands)) = &self.cancel {
            _ = commands.send(Command::Cancel(*id));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reports_and_changes_of_state_do_not_deadlock() {
        let status =
            Status { state: State::Starting, group: None, shards: Vec::new(), devices: Vec::new(), leader: None };
        let (status, metrics) = (watch::Sender::new(status), ReplicaMetrics::new(Arc::default()));
        let (stats, last_failure, changes, memory, adapters) = Default::default();
        let shared = Arc::new(Shared { status, stats, last_failure, changes, memory, adapters, metrics });
        let engine = Arc::new(Engine { commands: mpsc::unbounded_channel().0, shared, epoch: 0 });

        let (done, finished) = std::sync::mpsc::channel();
        let actions: [fn(&Engine); 2] =
            [|engine| drop(engine.report()), |engine| engine.shared.set_state(State::Ready)];
        for action in actions {
            let (engine, done) = (engine.clone(), done.clone());
            std::thread::spawn(move || {
                (0..20_000).for_each(|_| action(&engine));
                _ = done.send(());
            });
        }
        for _ in actions {
            finished.recv_timeout(Duration::from_secs(60)).expect("neither thread is stuck");
        }
    }
}

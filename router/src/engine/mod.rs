//! The engine of a replica: one task that owns the scheduler and the step streams. This file is its handle.
//!
//! It holds requests only while it has shards. When it loses them it hands every request back, and the request's
//! flight finds it a replica, which may be this one again.
//!
//! The task never waits for a client. Its channels are unbounded in type but not in fact: a request sends one
//! submission and one cancellation, and receives at most one update for each of its tokens.

mod attach;
mod jobs;
mod link;
mod memory;
mod prepare;
mod task;
mod wire;

use std::{
    sync::{
        Arc, Mutex, MutexGuard,
        atomic::{AtomicU64, Ordering},
    },
    time::Duration,
};

use shardfleet_proto::{
    shard::{DeviceMemory, Group, ReplicaReport, SamplingRules, ScoredToken, shard_client::ShardClient},
    transport::{Address, ClusterToken, Connection},
};
use shardfleet_scheduler::{Finish, Load, Request, RequestId, Resume};
use tokio::sync::{mpsc, watch};
use tracing::Instrument;

use crate::{front::unix_seconds, lock, telemetry::ReplicaTally};

/// How to reach a group of shards, and how long to wait for it.
#[derive(Clone, Debug)]
pub struct ReplicaSpec {
    /// Every rank, in any order.
    pub shards: Vec<Address>,
    pub cluster_token: Option<ClusterToken>,
    /// Shards obey the router with the highest epoch.
    pub epoch: u64,
    /// The least deadline of a step. Ten times the step's expected time is added.
    pub step_timeout: Duration,
    /// How long a group may be away before it counts as down.
    pub restart_timeout: Duration,
}

/// What a replica is doing. All but `Ready` fail `/health`; the text is what a refused client reads.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub(crate) enum State {
    #[error("the model is starting")]
    Starting,
    #[error("the model is ready")]
    Ready,
    /// Requests wait, new ones too.
    #[error("the model's shards are restarting: {0}")]
    Restarting(String),
    #[error("the model's shards did not come back within --restart-timeout: {0}")]
    Down(String),
    #[error("this router is fenced: another with a higher or equal --epoch has taken the shards: {0}")]
    Fenced(String),
    /// Only an operator can cure it.
    #[error("the model's shards cannot be used: {0}")]
    Refused(String),
    /// For good.
    #[error("{0}")]
    Failed(String),
    /// One of the last four, in the words of the router that drives it.
    #[error("{0}")]
    Reported(String),
}

impl State {
    pub fn is_ready(&self) -> bool {
        *self == Self::Ready
    }

    pub fn name(&self) -> &'static str {
        match self {
            Self::Starting => "starting",
            Self::Ready => "ready",
            Self::Restarting(_) => "restarting",
            Self::Down(_) | Self::Reported(_) => "down",
            Self::Fenced(_) => "fenced",
            Self::Refused(_) => "refused",
            Self::Failed(_) => "failed",
        }
    }

    /// How far it is from serving; 0 is ready.
    pub fn distance(&self) -> u8 {
        match self {
            Self::Ready => 0,
            Self::Restarting(_) => 1,
            Self::Starting => 2,
            Self::Down(_) | Self::Fenced(_) | Self::Reported(_) => 3,
            Self::Refused(_) | Self::Failed(_) => 4,
        }
    }

    /// The state that another router has reported by its name and text.
    pub fn reported(name: &str, text: Option<String>) -> Self {
        let text = text.unwrap_or_default();
        match name {
            "ready" => Self::Ready,
            "starting" => Self::Starting,
            "restarting" => Self::Restarting(text.split_once(": ").map_or("", |(_, cause)| cause).to_owned()),
            _ => Self::Reported(text),
        }
    }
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

/// Ids rise over the whole process, so a request keeps its place in the order when it changes replica.
pub(crate) fn next_request_id() -> RequestId {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    RequestId(NEXT.fetch_add(1, Ordering::Relaxed))
}

/// A sequence, as a replica is given it.
pub(crate) struct Submission {
    pub id: RequestId,
    /// Of the group that it was validated against.
    pub fingerprint: String,
    pub tokens: Request,
    /// For an encoder, where the second text of a pair starts.
    pub second_segment: Option<u32>,
    pub resume: Resume,
    pub rules: Arc<SamplingRules>,
    /// In place of the one in `rules`, which choices share.
    pub seed: u64,
}

/// What a step gave a request.
pub(crate) struct Update {
    pub prompt_scores: Vec<ScoredToken>,
    pub token: Option<ScoredToken>,
    /// What an encoder made of it.
    pub row: Vec<f32>,
    pub finish: Option<Finish>,
    pub cached_tokens: usize,
}

/// What becomes of a submission.
pub(crate) enum Event {
    /// It has left the queue.
    Started,
    Advanced(Update),
    /// It must go on elsewhere. It is implicated if it had work in flight when the shards failed.
    Lost {
        implicated: bool,
    },
    /// Its grammar cannot go on, for this reason.
    Stuck(String),
    /// It keeps crashing the shards.
    Poisonous,
}

impl Event {
    pub fn is_last(&self) -> bool {
        !matches!(self, Self::Started | Self::Advanced(Update { finish: None, .. }))
    }
}

type Events = mpsc::UnboundedSender<Event>;

enum Command {
    Submit(Box<Submission>, Events),
    Cancel(RequestId),
    Stop,
}

/// What the task publishes.
struct Board {
    status: watch::Sender<Status>,
    stats: Mutex<Stats>,
    /// What went wrong last, and when.
    last_failure: Mutex<Option<(String, u64)>>,
    changes: watch::Sender<()>,
    memory: Mutex<Vec<DeviceMemory>>,
    tally: Arc<ReplicaTally>,
}

impl Board {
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
    board: Arc<Board>,
    epoch: u64,
}

impl Engine {
    /// Starts the task, which keeps trying to attach and tells `changes` of each change of state.
    /// A `leased` one ends for good when it is fenced or finds another model, since its lease no longer holds.
    pub fn spawn(
        model: &str,
        replica: &str,
        spec: ReplicaSpec,
        leased: bool,
        changes: watch::Sender<()>,
        tally: Arc<ReplicaTally>,
    ) -> Self {
        let status =
            Status { state: State::Starting, group: None, shards: Vec::new(), devices: Vec::new(), leader: None };
        let (status, epoch) = (watch::Sender::new(status), spec.epoch);
        let (stats, last_failure, memory) = Default::default();
        let board = Arc::new(Board { status, stats, last_failure, changes, memory, tally });
        let (commands, inbox) = mpsc::unbounded_channel();
        let task = task::Task::new(spec, leased, inbox, board.clone());
        tokio::spawn(task.run().instrument(tracing::info_span!("engine", model, replica)));
        Self { commands, board, epoch }
    }

    pub fn state(&self) -> State {
        self.board.state()
    }

    /// With the group attached last.
    pub fn state_and_group(&self) -> (State, Option<Arc<Group>>) {
        let status = self.board.status.borrow();
        (status.state.clone(), status.group.clone())
    }

    pub fn stats(&self) -> Stats {
        *self.board.stats()
    }

    pub fn memory(&self) -> Vec<DeviceMemory> {
        lock(&self.board.memory).clone()
    }

    /// The part of a replica's report that only its engine knows.
    pub fn report(&self) -> ReplicaReport {
        let Stats { load, steps, restarts, tokens_drafted, drafts_accepted, busy, wanted, .. } = self.stats();
        let (last_failure, last_failure_time) = lock(&self.board.last_failure).clone().unzip();
        // Borrowed once: a second borrow would wait behind a change of state that waits for the first.
        let (shards, devices) = {
            let status = self.board.status.borrow();
            (status.shards.iter().map(Address::to_string).collect(), status.devices.clone())
        };
        ReplicaReport {
            shards,
            memory: self.memory(),
            traffic: Some(self.board.tally.traffic()),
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
        *lock(&self.board.last_failure) = Some((cause, unix_seconds()));
    }

    pub fn submit(&self, submission: Submission) -> Ticket {
        let (id, (events, mut ticket)) = (submission.id, Ticket::detached());
        // If the task has ended, the sender is dropped here and the ticket reports a loss.
        _ = self.commands.send(Command::Submit(Box::new(submission), events));
        ticket.cancel = Some((id, self.commands.clone()));
        ticket
    }

    /// Ends the task, which loses every request.
    pub fn stop(&self, reason: String) {
        self.board.set_state(State::Failed(reason));
        _ = self.commands.send(Command::Stop);
    }
}

/// A submitted request. Dropping it cancels the request.
pub(crate) struct Ticket {
    events: mpsc::UnboundedReceiver<Event>,
    cancel: Option<(RequestId, mpsc::UnboundedSender<Command>)>,
}

impl Ticket {
    /// A ticket that no engine knows, and its sender. A sender that is dropped early counts as a loss.
    pub fn detached() -> (Events, Self) {
        let (sender, events) = mpsc::unbounded_channel();
        (sender, Self { events, cancel: None })
    }

    /// Safe to cancel.
    pub async fn next(&mut self) -> Event {
        self.events.recv().await.unwrap_or(Event::Lost { implicated: false })
    }

    /// An event that is already waiting.
    pub fn try_next(&mut self) -> Option<Event> {
        self.events.try_recv().ok()
    }
}

impl Drop for Ticket {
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
        let (status, tally) = (watch::Sender::new(status), ReplicaTally::new(Arc::default()));
        let (stats, last_failure, changes, memory) = Default::default();
        let board = Arc::new(Board { status, stats, last_failure, changes, memory, tally });
        let engine = Arc::new(Engine { commands: mpsc::unbounded_channel().0, board, epoch: 0 });

        let (done, finished) = std::sync::mpsc::channel();
        let actions: [fn(&Engine); 2] = [|engine| drop(engine.report()), |engine| engine.board.set_state(State::Ready)];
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

//! The engine of a replica: one task that owns the scheduler and the step streams. This file is its handle.
//!
//! The task never waits for a client. Its channels are unbounded in type but not in fact: a request sends one
//! submission and one cancellation, and receives at most one update for each of its tokens.

mod attach;
mod jobs;
mod link;
mod prepare;
mod task;
mod wire;

use std::{
    sync::{
        Arc, Mutex, MutexGuard, PoisonError,
        atomic::{AtomicU64, Ordering},
    },
    time::{Duration, Instant},
};

use shardfleet_proto::{
    shard::{Group, ScoredToken, shard_client::ShardClient},
    transport::{Address, ClusterToken, Connection},
};
use shardfleet_scheduler::{Finish, Load, RequestId};
use tokio::sync::{Notify, mpsc, watch};
use tracing::Instrument;

use crate::{error::Error, request::ValidRequest};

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
    /// How long open requests wait for a group that is away.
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
            Self::Down(_) => "down",
            Self::Fenced(_) => "fenced",
            Self::Refused(_) => "refused",
            Self::Failed(_) => "failed",
        }
    }

    fn refusal(&self) -> Option<Error> {
        (!matches!(self, Self::Ready | Self::Restarting(_))).then(|| Error::Unavailable(self.to_string()))
    }
}

#[derive(Clone)]
pub(crate) struct Status {
    pub state: State,
    /// The group attached last.
    pub group: Option<Arc<Group>>,
    /// Its addresses, by rank.
    pub shards: Vec<Address>,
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
}

/// What a step gave a request.
pub(crate) struct Update {
    pub prompt_scores: Vec<ScoredToken>,
    pub token: Option<ScoredToken>,
    pub finish: Option<Finish>,
    pub cached_tokens: usize,
    /// When the request left the queue.
    pub started: Instant,
}

type Updates = mpsc::UnboundedSender<Result<Update, Error>>;

enum Command {
    Submit(RequestId, Box<ValidRequest>, Updates),
    Cancel(RequestId),
    Stop,
}

/// What the task publishes.
struct Board {
    status: watch::Sender<Status>,
    stats: Mutex<Stats>,
    health_changed: Arc<Notify>,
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
        self.health_changed.notify_one();
    }

    fn stats(&self) -> MutexGuard<'_, Stats> {
        self.stats.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

pub(crate) struct Engine {
    commands: mpsc::UnboundedSender<Command>,
    board: Arc<Board>,
    next_request: AtomicU64,
}

impl Engine {
    /// Starts the task, which keeps trying to attach. It notifies `health_changed` of each change of state.
    pub fn spawn(model: String, spec: ReplicaSpec, health_changed: Arc<Notify>) -> Self {
        let status =
            watch::Sender::new(Status { state: State::Starting, group: None, shards: Vec::new(), leader: None });
        let board = Arc::new(Board { status, stats: Mutex::default(), health_changed });
        let (commands, inbox) = mpsc::unbounded_channel();
        let task = task::Task::new(spec, inbox, board.clone());
        tokio::spawn(task.run().instrument(tracing::info_span!("engine", model)));
        Self { commands, board, next_request: AtomicU64::new(0) }
    }

    pub fn state(&self) -> State {
        self.board.state()
    }

    pub fn status(&self) -> Status {
        self.board.status.borrow().clone()
    }

    pub fn stats(&self) -> Stats {
        *self.board.stats()
    }

    pub async fn ready(&self) -> Result<Arc<Group>, String> {
        let mut status = self.board.status.subscribe();
        let settled = |now: &Status| matches!(now.state, State::Ready | State::Refused(_) | State::Failed(_));
        let status = status.wait_for(settled).await.expect("the board outlives this call");
        status.group.clone().filter(|_| status.state.is_ready()).ok_or_else(|| status.state.to_string())
    }

    /// The group to validate a new request against, unless new requests are being refused.
    pub fn accepting(&self) -> Result<Arc<Group>, Error> {
        self.state().refusal().map_or_else(|| self.group(), Err)
    }

    /// The group attached last.
    pub fn group(&self) -> Result<Arc<Group>, Error> {
        let status = self.board.status.borrow();
        status.group.clone().ok_or_else(|| Error::Unavailable(status.state.to_string()))
    }

    pub fn submit(&self, request: ValidRequest) -> Ticket {
        let id = RequestId(self.next_request.fetch_add(1, Ordering::Relaxed));
        let (sender, updates) = mpsc::unbounded_channel();
        // If the task has ended, the sender is dropped here and the ticket reports why.
        _ = self.commands.send(Command::Submit(id, Box::new(request), sender));
        Ticket { id, updates, commands: self.commands.clone(), board: self.board.clone() }
    }

    /// Ends the task and every request, with `reason`.
    pub fn stop(&self, reason: String) {
        self.board.set_state(State::Failed(reason));
        _ = self.commands.send(Command::Stop);
    }
}

/// A submitted request. Dropping it cancels the request.
pub(crate) struct Ticket {
    id: RequestId,
    updates: mpsc::UnboundedReceiver<Result<Update, Error>>,
    commands: mpsc::UnboundedSender<Command>,
    board: Arc<Board>,
}

impl Ticket {
    /// Safe to cancel. Nothing follows a finish or an error.
    pub async fn next(&mut self) -> Result<Update, Error> {
        self.updates.recv().await.unwrap_or_else(|| Err(Error::Unavailable(self.board.state().to_string())))
    }

    /// An update that is already waiting.
    pub fn try_next(&mut self) -> Option<Result<Update, Error>> {
        self.updates.try_recv().ok()
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        _ = self.commands.send(Command::Cancel(self.id));
    }
}

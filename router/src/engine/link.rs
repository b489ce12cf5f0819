//! The open step streams to all ranks of a group, seen as one: a step goes to every rank, and is complete when every
//! rank has answered it before its deadline.

use std::{
    collections::VecDeque,
    future::poll_fn,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use futures_util::StreamExt;
use shardfleet_proto::{
    shard::{
        Group, RouterMessage, ShardMessage, Step, StepCost, StepResult, adapters_client::AdaptersClient,
        router_message, shard_client::ShardClient, shard_message,
    },
    transport::{Address, Connection, root_cause},
};
use tokio::{
    sync::mpsc,
    time::{Instant, Sleep, sleep},
};
use tonic::{Code, Status, Streaming};

use super::wire;

/// A step may take this many times its expected time, on top of `step_timeout`.
const SLOWDOWN_ALLOWED: f64 = 10.0;
/// The router waits this much longer than a shard, whose own report of a missed deadline says more.
const MARGIN: Duration = Duration::from_secs(2);

/// Why a group could not be attached, or was lost.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub(super) enum Loss {
    /// It is starting, dead or frozen.
    #[error("{0}")]
    Broken(String),
    /// The shards belong to different groups.
    #[error("{0}")]
    Mixed(String),
    #[error("{0}")]
    Fenced(String),
    /// The set-up is wrong.
    #[error("{0}")]
    Refused(String),
}

impl Loss {
    pub fn from_status(who: impl std::fmt::Display, status: &Status) -> Self {
        let cause = std::error::Error::source(status).map_or_else(|| status.message().to_owned(), root_cause);
        match status.code() {
            Code::Aborted => Self::Fenced(format!("{who}: {cause}")),
            Code::Unauthenticated | Code::FailedPrecondition => Self::Refused(format!("{who}: {cause}")),
            Code::Unimplemented => Self::Refused(format!("{who} is not a shard: check --shards")),
            _ => Self::Broken(format!("{who}: {cause}")),
        }
    }
}

/// The stream to one shard.
pub(super) struct Rank {
    pub address: Address,
    pub client: ShardClient<Connection>,
    pub adapters: AdaptersClient<Connection>,
    pub outbox: mpsc::UnboundedSender<RouterMessage>,
    pub inbox: Streaming<ShardMessage>,
    pub cost: StepCost,
    pub device: String,
    pub reads_payload: bool,
}

impl Rank {
    pub fn send(&self, step: Step) {
        // A stream that has broken shows it when it is read.
        _ = self.outbox.send(RouterMessage { kind: Some(router_message::Kind::Step(step)) });
    }
}

pub(super) struct Link {
    group: Arc<Group>,
    ranks: Vec<Rank>,
    step_timeout: Duration,
    /// Results of earlier steps are owed to an earlier router.
    first_step: u64,
    /// The oldest step that is not complete.
    head: u64,
    /// For each rank, its answer to the head step.
    answers: Vec<Option<StepResult>>,
    /// For each step in flight, from the head on, how long it may take.
    allowed: VecDeque<Duration>,
    /// Polled only while a step is in flight.
    deadline: Pin<Box<Sleep>>,
}

impl Link {
    /// `ranks` is in rank order, and each expects `first_step` next.
    pub fn new(group: Group, ranks: Vec<Rank>, first_step: u64, step_timeout: Duration) -> Self {
        Self {
            group: Arc::new(group),
            answers: vec![None; ranks.len()],
            ranks,
            step_timeout,
            first_step,
            head: first_step,
            allowed: VecDeque::new(),
            deadline: Box::pin(sleep(Duration::MAX)),
        }
    }

    pub fn group(&self) -> &Arc<Group> {
        &self.group
    }

    pub fn addresses(&self) -> Vec<Address> {
        self.ranks.iter().map(|rank| rank.address.clone()).collect()
    }

    /// Empty for shards of a release that does not tell.
    pub fn devices(&self) -> Vec<String> {
        self.ranks.iter().map(|rank| rank.device.clone()).filter(|device| !device.is_empty()).collect()
    }

    /// A client of the rank that samples.
    pub fn leader(&self) -> ShardClient<Connection> {
        self.ranks[0].client.clone()
    }

    pub fn adapter_clients(&self) -> Vec<AdaptersClient<Connection>> {
        self.ranks.iter().map(|rank| rank.adapters.clone()).collect()
    }

    /// Gives `step` its id and deadline, and sends it to every rank. Its encodings cost as much as `encoding_tokens`.
    pub fn send(&mut self, mut step: Step, encoding_tokens: usize) {
        if !self.ranks.iter().all(|rank| rank.reads_payload) {
            wire::flatten_payloads(&mut step);
        }
        let expected =
            self.ranks.iter().map(|rank| expected_seconds(&rank.cost, &step, encoding_tokens)).fold(0.0, f64::max);
        let seconds = self.step_timeout.as_secs_f64() + SLOWDOWN_ALLOWED * expected;
        step.deadline_ms = ((seconds * 1e3) as u32).max(1);
        step.id = self.head + self.allowed.len() as u64;
        step.reset = step.id == self.first_step;
        self.allowed.push_back(Duration::from_millis(step.deadline_ms.into()) + MARGIN);
        if self.allowed.len() == 1 {
            self.start_clock();
        }
        let (last, others) = self.ranks.split_last().expect("a group has a rank");
        others.iter().for_each(|rank| rank.send(step.clone()));
        last.send(step);
    }

    /// Gives the head step longer, because steps of an earlier router run before it.
    pub fn extend_deadline(&mut self, by: Duration) {
        self.allowed[0] += by;
        self.start_clock();
    }

    /// Rank 0's result for the head step, once it is complete. With no step in flight it can only fail. Safe to cancel.
    pub async fn next_result(&mut self) -> Result<StepResult, Loss> {
        poll_fn(|context| self.poll_result(context)).await
    }

    fn poll_result(&mut self, context: &mut Context) -> Poll<Result<StepResult, Loss>> {
        for rank in 0..self.ranks.len() {
            // A rank is read no further than the head, so that a result is used before a later failure is seen.
            while self.answers[rank].is_none() {
                let Poll::Ready(message) = self.ranks[rank].inbox.poll_next_unpin(context) else { break };
                self.receive(rank, message)?;
            }
        }
        let late: Vec<_> = (0..self.ranks.len()).filter(|&rank| self.answers[rank].is_none()).collect();
        if late.is_empty() {
            self.head += 1;
            self.allowed.pop_front();
            self.start_clock();
            self.answers[1..].fill(None);
            return Poll::Ready(Ok(self.answers[0].take().expect("rank 0 has answered")));
        }
        match self.allowed.front() {
            Some(allowed) if self.deadline.as_mut().poll(context).is_ready() => {
                Poll::Ready(Err(Loss::Broken(format!(
                    "ranks {late:?} did not answer step {} within {allowed:.1?}: if they are only slow, raise --step-timeout",
                    self.head
                ))))
            }
            _ => Poll::Pending,
        }
    }

    fn receive(&mut self, rank: usize, message: Option<Result<ShardMessage, Status>>) -> Result<(), Loss> {
        let who = format_args!("rank {rank} at {}", self.ranks[rank].address);
        let result = match message {
            Some(Ok(ShardMessage { kind: Some(shard_message::Kind::Result(result)) })) => result,
            Some(Ok(_)) => return Err(Loss::Broken(format!("{who} sent something other than a result"))),
            Some(Err(status)) => return Err(Loss::from_status(who, &status)),
            None => return Err(Loss::Broken(format!("{who} closed its stream"))),
        };
        if result.id < self.first_step {
            return Ok(());
        }
        if result.id != self.head || self.allowed.is_empty() {
            return Err(Loss::Broken(format!("{who} answered step {} out of turn", result.id)));
        }
        self.answers[rank] = Some(result);
        Ok(())
    }

    /// A step's time runs from when it reaches the head: until then it waits behind another.
    fn start_clock(&mut self) {
        match self.allowed.front() {
            Some(&allowed) => self.deadline.as_mut().reset(Instant::now() + allowed),
            None => self.deadline.set(sleep(Duration::MAX)),
        }
    }
}

fn expected_seconds(cost: &StepCost, step: &Step, encoding_tokens: usize) -> f64 {
    let work = step.work.iter().map(|work| {
        let (start, count) = (f64::from(work.start), f64::from(work.count));
        count * (cost.token_seconds + cost.attention_seconds * (start + (count + 1.0) / 2.0))
    });
    cost.base_seconds + cost.token_seconds * encoding_tokens as f64 + work.sum::<f64>()
}

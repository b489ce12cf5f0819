//! The one step stream that a shard obeys, and the queue from it to the device.
//!
//! Invariant: steps reach the device in order of id with none missing, whichever routers sent them. That keeps the
//! ranks of a group in step with one another.

use std::{
    collections::{HashMap, VecDeque},
    sync::{
        Arc, Mutex, MutexGuard,
        mpsc::{Receiver, SyncSender, sync_channel},
    },
    time::Duration,
};

use shardfleet_grammar::Grammars;
use shardfleet_proto::shard::{
    Attach, Attached, PROTOCOL_VERSION, ShardMessage, Step, StepResult, shard_message::Kind,
};
use tokio::{
    sync::{mpsc, watch},
    time::Instant,
};
use tonic::Status;

use super::{group::Group, wire};
use crate::{
    Cause, Failure, RankAdapter,
    runners::{self, RunnerType, SequenceResult, StepCost},
};

/// A router has two steps in flight. This leaves room for those of routers that it replaced.
const QUEUED_STEPS: usize = 16;
/// Room for `attached`, each queued or running step's result, and a last error.
pub const QUEUED_REPLIES: usize = QUEUED_STEPS + 3;
/// Ranks can differ by as many steps as a router has in flight.
const RECENT_STEPS: usize = 2;
/// A rank that is only waiting for a peer gives up first, and can say for whom.
const WATCHDOG_MARGIN: Duration = Duration::from_secs(1);

pub type Replies = mpsc::Sender<Result<ShardMessage, Status>>;

/// A step, and the stream that sent it.
pub struct Job {
    id: u64,
    pub step: runners::Step,
    replies: Replies,
}

impl Job {
    /// A router that has left, or does not read, is owed nothing.
    pub fn answer(self, results: Vec<SequenceResult>, busy: Duration) {
        let busy_micros = busy.as_micros().try_into().unwrap_or(u32::MAX);
        let result =
            StepResult { id: self.id, sequences: results.into_iter().map(wire::result).collect(), busy_micros };
        let _ = self.replies.try_send(Ok(ShardMessage { kind: Some(Kind::Result(result)) }));
    }
}

#[derive(Default)]
struct State {
    /// Absent until the shard has warmed up.
    identity: Option<Attached>,
    epoch: u64,
    stream: Option<Replies>,
    next_step: u64,
    recent_steps: VecDeque<Step>,
    /// By slot, the adapters that no step has yet taken to the device.
    staged: HashMap<usize, RankAdapter>,
}

#[derive(Default)]
struct Activity {
    attached: bool,
    open_sequences: usize,
    /// When the running step began, and how long it may take.
    running: Option<(Instant, Duration)>,
}

pub struct Session {
    /// Present on rank 0, which samples.
    pub grammars: Option<Grammars>,
    runner: RunnerType,
    state: Mutex<State>,
    activity: watch::Sender<Activity>,
    jobs: SyncSender<Job>,
}

impl Session {
    pub fn new(runner: RunnerType, grammars: Option<Grammars>) -> (Arc<Self>, Receiver<Job>) {
        let (jobs, queue) = sync_channel(QUEUED_STEPS);
        (Arc::new(Self { grammars, runner, state: Mutex::default(), activity: watch::Sender::default(), jobs }), queue)
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("nothing panics while it holds the state")
    }

    /// Lets routers attach.
    pub fn open(&self, rank: usize, device: String, group: Group, cost: StepCost) {
        let identity = Attached {
            rank: rank as u32,
            reads_payload: true,
            device,
            group: Some(group.0),
            cost: Some(wire::cost(cost)),
            ..Attached::default()
        };
        self.state().identity = Some(identity);
    }

    /// Makes `replies` the shard's stream, unless one of a later epoch is open.
    pub fn attach(&self, attach: &Attach, replies: &Replies) -> Result<(), Status> {
        check_protocol("router", attach.protocol_version)?;
        let mut state = self.state();
        let identity = state.identity.clone().ok_or_else(|| Status::unavailable("the shard is still starting"))?;
        let fenced =
            |by: u64, old: u64| Status::aborted(format!("a router of epoch {by} has replaced the one of epoch {old}"));
        let size = identity.group.as_ref().map_or(0, |group| group.size);
        if attach.group_size != size {
            let given = attach.group_size;
            return Err(Status::failed_precondition(format!(
                "the group has {size} ranks, but --shards lists {given}: give each"
            )));
        }
        // Once the later router has gone, an earlier one may come back: its first step discards all that was here.
        if state.stream.is_some() && attach.epoch < state.epoch {
            return Err(fenced(state.epoch, attach.epoch));
        }
        if let Some(replaced) = state.stream.replace(replies.clone()) {
            let _ = replaced.try_send(Err(fenced(attach.epoch, state.epoch)));
        }
        state.epoch = attach.epoch;
        let recent_steps = state.recent_steps.iter().cloned().collect();
        let attached = Attached { next_step: state.next_step, recent_steps, ..identity };
        let _ = replies.try_send(Ok(ShardMessage { kind: Some(Kind::Attached(attached)) }));
        self.activity.send_modify(|activity| activity.attached = true);
        tracing::debug!(epoch = attach.epoch, "a router attached");
        Ok(())
    }

    pub fn detach(&self, replies: &Replies) {
        if self.state().stream.take_if(|stream| stream.same_channel(replies)).is_some() {
            self.activity.send_modify(|activity| activity.attached = false);
        }
    }

    /// Keeps `adapter` for the next step that names it in `slot`.
    pub fn stage(&self, epoch: u64, slot: usize, adapter: RankAdapter) -> Result<(), Status> {
        let mut state = self.state();
        let slots = state.identity.as_ref().and_then(|it| it.group.as_ref()).map_or(0, |group| group.adapter_slots);
        if epoch != state.epoch || slot >= slots as usize {
            return Err(Status::aborted("the router has no such slot on this shard"));
        }
        state.staged.insert(slot, adapter);
        Ok(())
    }

    pub fn enqueue(&self, step: Step, replies: &Replies) -> Result<(), Status> {
        let mut state = self.state();
        if !state.stream.as_ref().is_some_and(|stream| stream.same_channel(replies)) {
            return Err(Status::aborted("another router has replaced this one"));
        }
        if step.id != state.next_step {
            return Err(Status::invalid_argument(format!("step {} came when {} was due", step.id, state.next_step)));
        }
        let group = state.identity.as_ref().and_then(|identity| identity.group.as_ref());
        let copy = group.is_some_and(|group| group.size > 1).then(|| step.clone());
        let mut job = Job { id: step.id, step: wire::step(step, self.runner)?, replies: replies.clone() };
        for adapter in job.step.work.iter_mut().filter_map(|work| work.adapter.as_mut()) {
            let staged = state.staged.remove(&adapter.slot).filter(|staged| staged.digest == adapter.digest);
            adapter.matrices = staged.map(|staged| staged.matrices);
        }
        self.jobs.try_send(job).map_err(|_| Status::unavailable("the device is not taking steps"))?;
        state.next_step += 1;
        if let Some(step) = copy {
            if state.recent_steps.len() == RECENT_STEPS {
                state.recent_steps.pop_front();
            }
            state.recent_steps.push_back(step);
        }
        Ok(())
    }

    pub fn begin_step(&self, deadline: Option<Duration>) {
        self.activity.send_modify(|activity| activity.running = deadline.map(|allowed| (Instant::now(), allowed)));
    }

    pub fn end_step(&self, open_sequences: usize) {
        self.activity.send_modify(|activity| (activity.running, activity.open_sequences) = (None, open_sequences));
    }

    /// Completes when no router has a sequence here.
    pub async fn unused(&self) {
        // The sender lives in `self`, so waiting cannot fail.
        let _ = self.activity.subscribe().wait_for(|activity| !activity.attached || activity.open_sequences == 0).await;
    }

    /// Completes when a step has run past its deadline.
    pub async fn overdue(&self) -> Failure {
        let mut activity = self.activity.subscribe();
        loop {
            // Looking once a second, and not at each step, keeps this thread off the kernels' cores.
            let running = activity.wait_for(|activity| activity.running.is_some()).await.ok().and_then(|a| a.running);
            if let Some((_, allowed)) = running.filter(|(began, allowed)| began.elapsed() > *allowed + WATCHDOG_MARGIN)
            {
                let message = format!("a step ran past its deadline of {:.1} s", allowed.as_secs_f32());
                return Failure { cause: Cause::Overdue, message };
            }
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
    }
}

pub fn check_protocol(peer: &str, version: u32) -> Result<(), Status> {
    if version == PROTOCOL_VERSION {
        return Ok(());
    }
    Err(Status::failed_precondition(format!(
        "the {peer} speaks protocol version {version} and this shard {PROTOCOL_VERSION}: run one release on both"
    )))
}

#[cfg(test)]
mod tests {
    use tonic::Code;

    use super::*;

    type Inbox = mpsc::Receiver<Result<ShardMessage, Status>>;

    fn attach(session: &Session, epoch: u64) -> Result<(Replies, Inbox, Attached), Code> {
        let (replies, mut inbox) = mpsc::channel(QUEUED_REPLIES);
        session
            .attach(&Attach { protocol_version: PROTOCOL_VERSION, epoch, group_size: 2 }, &replies)
            .map_err(|status| status.code())?;
        let Some(Kind::Attached(attached)) = inbox.try_recv().unwrap().unwrap().kind else { panic!("not attached") };
        Ok((replies, inbox, attached))
    }

    #[test]
    fn a_later_epoch_takes_over_where_the_last_left_off() {
        let (session, jobs) = Session::new(RunnerType::Generate, None);
        assert_eq!(attach(&session, 5).err(), Some(Code::Unavailable));
        session.open(
            0,
            "cpu".into(),
            Group(shardfleet_proto::shard::Group { size: 2, ..Default::default() }),
            StepCost::default(),
        );
        let step = |id| Step { id, ..Step::default() };
        let (old, mut old_inbox, _) = attach(&session, 5).unwrap();
        (0..3).for_each(|id| session.enqueue(step(id), &old).unwrap());

        assert_eq!(attach(&session, 4).err(), Some(Code::Aborted));
        let (new, _new_inbox, attached) = attach(&session, 6).unwrap();
        assert_eq!((attached.next_step, attached.recent_steps), (3, vec![step(1), step(2)]));
        assert_eq!(old_inbox.try_recv().unwrap().unwrap_err().code(), Code::Aborted);
        assert_eq!(session.enqueue(step(3), &old).unwrap_err().code(), Code::Aborted);
        session.detach(&old);
        assert_eq!(session.enqueue(step(4), &new).unwrap_err().code(), Code::InvalidArgument);
        session.enqueue(step(3), &new).unwrap();
        assert_eq!(jobs.try_iter().map(|job| job.id).collect::<Vec<_>>(), [0, 1, 2, 3]);

        session.detach(&new);
        assert_eq!(attach(&session, 5).unwrap().2.next_step, 4);
    }

    #[tokio::test(start_paused = true)]
    async fn only_a_step_that_outlasts_its_own_deadline_is_overdue() {
        let (session, _jobs) = Session::new(RunnerType::Generate, None);
        let wait = |seconds| tokio::time::timeout(Duration::from_secs(seconds), session.overdue());
        session.begin_step(Some(Duration::from_secs(100)));
        assert!(wait(99).await.is_err());
        session.end_step(1);
        assert!(wait(1000).await.is_err());
        session.begin_step(Some(Duration::from_secs(5)));
        assert_eq!(wait(9).await.unwrap().cause, Cause::Overdue);
    }
}

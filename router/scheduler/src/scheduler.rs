//! The scheduler's state, and every verb but `plan`.

use std::collections::{BTreeMap, BTreeSet};

use crate::{
    Limits, Progress, Request, RequestId, Resume, Sampled, SeqId, Step, Work, cache::Cache, host_time::Turns,
    incarnation::Incarnation, pace::Pace, pool::Digester, queue::Queue, sequence::Sequence, stages::Staged,
};

/// A request that had work in this many crashes is a suspect, and is retried alone.
const CRASHES_TO_SUSPECT: u32 = 2;
/// A suspect fails after this many more, unless it advances in between.
const CRASHES_ALONE: u32 = 2;

/// A request is longer than [`Limits::longest_request`], or has a part that cannot be cut and does not fit a step.
#[derive(Debug, PartialEq, Eq)]
pub struct TooLong;

/// How busy a scheduler is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Load {
    pub queued: usize,
    pub running: usize,
    /// Blocks that sequences hold. Cached blocks that none holds do not count.
    pub blocks_used: usize,
    /// Likewise the blocks of the window pool, and the slots of the state pool.
    pub window_blocks_used: usize,
    pub states_used: usize,
    /// Preemptions so far.
    pub preemptions: u64,
}

/// Schedules one replica. The caller bounds how many requests it submits.
pub struct Scheduler {
    pub(crate) limits: Limits,
    pub(crate) cache: Cache,
    digester: Digester,
    pub(crate) waiting: Queue,
    pub(crate) running: BTreeMap<RequestId, Incarnation>,
    pub(crate) staged: Staged,
    /// While there are any, only the oldest of them runs.
    pub(crate) suspects: BTreeSet<RequestId>,
    /// Ended sequences that the shards still have open.
    pub(crate) to_release: Vec<SeqId>,
    pub(crate) last_sequence: SeqId,
    pub(crate) steps_planned: u64,
    pub(crate) steps_committed: u64,
    pub(crate) preemptions: u64,
    pub(crate) pace: Pace,
    pub(crate) turns: Turns,
    /// Whether the last step to be planned has drafts or the last to land brought offers. Either way the next step
    /// depends on exactly where the streams stand, so it waits for those in flight.
    pub(crate) drafting: bool,
}

impl Scheduler {
    pub fn new(limits: Limits) -> Self {
        Self {
            limits,
            cache: Cache::new(limits),
            digester: Digester::default(),
            waiting: Queue::default(),
            running: BTreeMap::new(),
            staged: Staged::default(),
            suspects: BTreeSet::new(),
            to_release: Vec::new(),
            last_sequence: SeqId(0),
            steps_planned: 0,
            steps_committed: 0,
            preemptions: 0,
            pace: Pace::default(),
            turns: Turns::default(),
            drafting: false,
        }
    }

    /// Queues a request under an id that no open request has. A new one has the default `resume`.
    pub fn submit(&mut self, id: RequestId, request: Request, resume: Resume) -> Result<(), TooLong> {
        assert!(!request.prompt.is_empty(), "a prompt needs a token");
        if let Some(stages) = request.stages {
            let fits = stages.tokens <= self.limits.max_prefill_tokens;
            return fits.then(|| self.staged.insert(id, request.prompt, request.owner, stages, &resume)).ok_or(TooLong);
        }
        let mut sequence = Sequence::new(request, resume);
        if !sequence.fits(&self.limits) {
            return Err(TooLong);
        }
        sequence.digest(&self.digester, self.limits.block_size);
        self.suspects.extend((sequence.crashes >= CRASHES_TO_SUSPECT).then_some(id));
        self.waiting.insert(id, sequence);
        Ok(())
    }

    /// Forgets a request, if it has not ended already. Steps in flight report nothing more for it.
    pub fn cancel(&mut self, id: RequestId) {
        self.to_release.extend(self.staged.remove(id));
        self.waiting.remove(id);
        self.suspects.remove(&id);
        self.close(id);
    }

    /// Learns how long a step took on the shards. Until it has, only the budget limits a step's prompt tokens.
    pub fn record_time(&mut self, step: &Step, seconds: f64) {
        if step.requests().next().is_some() {
            self.pace.record(step.prompt_tokens + step.encoding_tokens, seconds);
        }
    }

    /// Learns how much a request alone added to a step outside the forward pass, as a grammar's masks do.
    pub fn record_host_time(&mut self, id: RequestId, seconds: f64) {
        if let Some(live) = self.running.get_mut(&id) {
            live.sequence.host_time.record(seconds);
        }
    }

    /// The shards could not do `work`, of the step that is about to be committed. Its request queues again.
    pub fn preempt(&mut self, work: &Work) {
        if self.running.get(&work.request).is_some_and(|live| live.id == work.sequence) {
            self.requeue(work.request);
            self.preemptions += 1;
        }
    }

    /// Records the oldest step in flight. `sampled` has an entry for each work item.
    pub fn commit(&mut self, step: Step, sampled: &[Option<Sampled>]) -> Vec<Progress> {
        assert_eq!(step.serial, self.steps_committed, "steps are committed in order");
        assert_eq!(step.work.len(), sampled.len());
        self.steps_committed += 1;
        self.drafting = false;
        if let [work @ Work { stage: Some(_), .. }] = &step.work[..] {
            let progress = self.staged.commit(work);
            progress.iter().filter(|it| it.finish.is_some()).for_each(|it| self.cancel(it.request));
            return Vec::from_iter(progress);
        }
        for encoding in &step.encodings {
            if let Some(live) = self.running.get_mut(&encoding.request).filter(|live| live.id == encoding.sequence) {
                live.steps_in_flight -= 1;
            }
        }
        let mut progress = Vec::with_capacity(sampled.len());
        for (index, (work, sampled)) in step.work.iter().zip(sampled).enumerate() {
            assert_eq!(work.sample, sampled.is_some());
            let Some(live) = self.running.get_mut(&work.request).filter(|live| live.id == work.sequence) else {
                continue;
            };
            live.steps_in_flight -= 1;
            let (accepted, offer) = sampled.map_or((0, &[][..]), |it| (it.accepted, it.offer));
            offer.clone_into(&mut live.offer);
            let (mut scores, mut finish) = (live.sequence.report_scores(&work.scores), None);
            let advanced = work.sample || !scores.is_empty();
            let tokens = work.draft[..accepted].iter().copied().map(Some).chain([sampled.map(|it| it.token)]);
            for (place, token) in tokens.enumerate() {
                if place > 0 {
                    live.accept();
                }
                live.sequence.tokens.extend(token);
                finish = live.sequence.finish(work.start + work.count, token);
                if advanced || finish.is_some() {
                    let (scores, cached_tokens) =
                        (std::mem::take(&mut scores), live.sequence.cached_tokens.unwrap_or(0));
                    progress.push(Progress {
                        request: work.request,
                        work: index,
                        scores,
                        token,
                        stages: 0,
                        finish,
                        cached_tokens,
                    });
                }
                if finish.is_some() {
                    break;
                }
            }
            live.sequence.digest(&self.digester, self.limits.block_size);
            live.publish(&mut self.cache);
            self.drafting |= finish.is_none() && !offer.is_empty();

            if finish.is_some() {
                self.cancel(work.request);
            } else if advanced && self.suspects.contains(&work.request) {
                self.credit_suspect(work.request, work.sample);
            }
        }
        progress
    }

    /// The shards were lost, with their KV and the steps in flight, so every request is forgotten. The caller submits
    /// them again, here or elsewhere, except those returned, which keep crashing the shards.
    #[must_use]
    pub fn crash(&mut self) -> Vec<RequestId> {
        let running =
            self.running.iter().map(|(&id, it)| (id, it.sequence.crashes + u32::from(it.steps_in_flight > 0)));
        let crashes = running.chain(self.staged.in_flight().map(|(id, crashes)| (id, crashes + 1)));
        let guilty =
            crashes.filter(|&(_, count)| count >= CRASHES_TO_SUSPECT + CRASHES_ALONE).map(|(id, _)| id).collect();
        self.staged = Staged::default();
        self.running.clear();
        self.waiting = Queue::default();
        self.suspects.clear();
        self.cache = Cache::new(self.limits);
        self.to_release.clear();
        self.steps_committed = self.steps_planned;
        guilty
    }

    /// Adopts the limits of the shards that came back after a [`Self::crash`].
    pub fn resize(&mut self, limits: Limits) {
        assert!(self.running.is_empty() && self.waiting.len() == 0, "limits change only while no request is open");
        if limits != self.limits {
            self.limits = limits;
            self.cache = Cache::new(limits);
        }
    }

    pub fn load(&self) -> Load {
        Load {
            queued: self.waiting.len() + self.staged.len() - self.staged.running(),
            running: self.running.len() + self.staged.running(),
            blocks_used: self.cache.kv.held(),
            window_blocks_used: self.cache.window.held(),
            states_used: self.cache.states.held(),
            preemptions: self.preemptions,
        }
    }

    /// A suspect advanced alone. Scores restart its count; a token clears it, so that others need not wait for the
    /// rest of its reply.
    fn credit_suspect(&mut self, id: RequestId, sampled: bool) {
        let live = self.running.get_mut(&id).expect("it has just advanced");
        live.sequence.crashes = if sampled { 0 } else { CRASHES_TO_SUSPECT };
        if sampled {
            self.suspects.remove(&id);
            if !self.suspects.is_empty() {
                self.requeue(id);
            }
        }
    }

    /// Takes a running request off the shards. Its full blocks stay cached, so coming back is often cheap.
    pub(crate) fn requeue(&mut self, id: RequestId) {
        let sequence = self.close(id).expect("only a running request is requeued");
        self.waiting.insert(id, sequence);
    }

    fn close(&mut self, id: RequestId) -> Option<Sequence> {
        let live = self.running.remove(&id)?;
        self.to_release.extend(live.is_open().then_some(live.id));
        Some(live.release(&mut self.cache))
    }
}

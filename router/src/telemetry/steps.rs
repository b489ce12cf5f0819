//! What an engine tells of its sequences and steps.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use shardfleet_scheduler::{Progress, Step};

use super::metrics::ReplicaMetrics;

/// One sequence's times on this replica.
pub(crate) struct SequenceClock {
    arrived: Instant,
    prompt_tokens: usize,
    last_token: Option<Instant>,
}

impl SequenceClock {
    pub fn new(prompt_tokens: usize) -> Self {
        Self { arrived: Instant::now(), prompt_tokens, last_token: None }
    }
}

/// A step that is complete.
pub(crate) struct StepFacts {
    sequences: usize,
    is_decode: bool,
    pub busy: Duration,
    /// How long there has been work since the step before.
    pub wanted: Duration,
    pub drafted: u64,
    pub accepted: u64,
}

impl StepFacts {
    pub fn new(step: &Step, busy: Duration, wanted: Duration, accepted: usize) -> Self {
        let is_decode = step.encodings.is_empty() && step.work.iter().all(|work| work.count == 1 && work.sample);
        let drafted = step.work.iter().map(|work| work.draft.len() as u64).sum();
        Self { sequences: step.work.len(), is_decode, busy, wanted, drafted, accepted: accepted as u64 }
    }
}

pub(crate) struct StepRecorder {
    metrics: Arc<ReplicaMetrics>,
    /// This step's tokens, as runs of those whose sequences had their last token at the same time. There is usually one.
    gaps: Vec<(Instant, u64)>,
    preemptions: u64,
}

impl StepRecorder {
    pub fn new(metrics: Arc<ReplicaMetrics>) -> Self {
        Self { metrics, gaps: Vec::new(), preemptions: 0 }
    }

    pub fn left_queue(&self, clock: &SequenceClock) {
        let waited = clock.arrived.elapsed();
        self.metrics.record(|work| work.queue.add(waited));
    }

    /// Called for each token, with the one `now` of its step.
    pub fn advanced(&mut self, clock: &mut SequenceClock, progress: &Progress, now: Instant) {
        if progress.token.is_none() && progress.finish.is_none() {
            return;
        }
        match (clock.last_token.replace(now), self.gaps.last_mut()) {
            (Some(since), Some((run, tokens))) if since == *run => *tokens += 1,
            (Some(since), _) => self.gaps.push((since, 1)),
            (None, _) => self.metrics.record(|work| {
                work.first_token.add(now - clock.arrived);
                work.prompt_tokens += clock.prompt_tokens as u64;
                work.cached_tokens += progress.cached_tokens as u64;
                work.generated_images += u64::from(progress.stages > 0);
            }),
        }
    }

    /// `preemptions` is the scheduler's count so far.
    pub fn end_step(&mut self, step: &StepFacts, tokens: u64, preemptions: u64, now: Instant) {
        let preempted = preemptions - std::mem::replace(&mut self.preemptions, preemptions);
        self.metrics.record(|work| {
            if step.sequences > 0 {
                work.step[usize::from(step.is_decode)].add(step.busy);
                work.batch.add(step.sequences);
            }
            self.gaps.iter().for_each(|&(since, tokens)| work.token_gap.add_many(now - since, tokens));
            work.generated_tokens += tokens;
            work.preemptions += preempted;
            work.drafted += step.drafted;
            work.accepted += step.accepted;
            work.busy += step.busy;
            work.wanted += step.wanted;
            // Steps overlap, so the difference can dip, and a counter must not.
            work.idle = work.idle.max(work.wanted.saturating_sub(work.busy));
        });
        self.gaps.clear();
    }
}

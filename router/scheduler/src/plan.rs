//! The policy: what goes into the next step.
//!
//! Running streams come first, one token each. Prompts then share the prefill budget, oldest first, and drafts take
//! what they leave. Encoding a picture comes out of the same budget.
//!
//! The work done here grows with the running sequences and never with the queue, of which only the
//! front is looked at.

use std::collections::HashMap;

use crate::{
    RequestId, Scheduler, Step, Work, cache::Hit, chunk::Plan, incarnation::Incarnation, queue::Turn,
    sequence::Sequence,
};

/// One step runs while the next waits on the shards, so the device never waits for the router.
pub const STEPS_IN_FLIGHT: usize = 2;

/// How far down the queue a short prompt is looked for.
const LOOKAHEAD: usize = 16;

impl Scheduler {
    /// The next step, or `None` until a request or a result arrives.
    pub fn plan(&mut self) -> Option<Step> {
        let in_flight = (self.steps_planned - self.steps_committed) as usize;
        let mut plan = Plan { work: Vec::new(), encodings: Vec::new(), room: self.limits.max_prefill_tokens };
        let (mut prompt_tokens, mut spent) = (0, 0);
        let has_side_pools = self.cache.has_window() || self.cache.has_states();
        if has_side_pools {
            self.running.values_mut().for_each(|live| live.settle(&mut self.cache));
        }
        if self.staged.len() > 0 {
            // A stage is long, so a second in flight would gain nothing, and would run for a client that has left.
            if in_flight > 0 {
                return None;
            }
            plan.work.extend(self.staged.plan(self.limits.max_sequences, &mut self.last_sequence));
        } else if let Some(&suspect) = self.suspects.first() {
            if in_flight > 0 {
                return None;
            }
            spent = self.run_alone(suspect, &mut plan);
            prompt_tokens = self.limits.max_prefill_tokens - plan.room;
        } else {
            // When blocks run short, the step in flight lands first: it may free some, and its tokens are kept.
            if in_flight >= STEPS_IN_FLIGHT || (in_flight > 0 && (self.drafting || self.streams_lack_blocks())) {
                return None;
            }
            self.preempt_until_streams_fit();
            if has_side_pools {
                self.running.values_mut().for_each(|live| live.reserve_window(&mut self.cache));
            }
            // Tokens that are computed again came out of an earlier step's budget, so they fit in this one's.
            let lag: usize = if has_side_pools { self.running.values().map(Incarnation::lag).sum() } else { 0 };
            self.continue_streams(&mut plan.work);
            plan.room -= lag;
            let (streams, budget) = (plan.work.len(), plan.room);
            let paced = if streams > 0 { budget.min(self.pace.most_prompt_tokens()) } else { budget };
            spent = self.spend_prefill_budget(paced, &mut plan);
            prompt_tokens = budget - plan.room;
            if self.drafting {
                self.grant_drafts(plan.room, &mut plan.work[..streams]);
            }
        }
        let Plan { work, encodings, .. } = plan;
        if work.is_empty() && encodings.is_empty() && self.to_release.is_empty() {
            return None;
        }
        let serial = self.steps_planned;
        self.steps_planned += 1;
        let (release, encoding_tokens) = (std::mem::take(&mut self.to_release), spent - prompt_tokens);
        Some(Step { release, encodings, work, serial, prompt_tokens, encoding_tokens })
    }

    fn run_alone(&mut self, suspect: RequestId, plan: &mut Plan) -> usize {
        // A suspect that comes from another replica finds others running.
        for other in self.running.keys().copied().filter(|&id| id != suspect).collect::<Vec<_>>() {
            self.requeue(other);
        }
        if self.running.is_empty() {
            let admitted = self.admit(suspect, self.cached_prefix(suspect));
            assert!(admitted, "any request fits in an empty pool");
        }
        self.prefill(suspect, self.limits.max_prefill_tokens, plan)
    }

    fn streams_lack_blocks(&self) -> bool {
        let lacking = |of: fn(&Incarnation, usize) -> usize| {
            self.running.values().map(|live| of(live, self.limits.block_size)).sum::<usize>()
        };
        lacking(Incarnation::shortfall) > self.cache.kv.available()
            || self.cache.has_window() && lacking(Incarnation::window_shortfall) > self.cache.window.available()
    }

    /// The last in turn of the owner that runs the most. Any request fits in the pool alone, so one always advances.
    fn preempt_until_streams_fit(&mut self) {
        while self.streams_lack_blocks() {
            let mut shares: HashMap<u64, usize> = HashMap::new();
            self.running.values().for_each(|live| *shares.entry(live.sequence.owner).or_default() += 1);
            let order = |id, sequence: &Sequence| (shares[&sequence.owner], Turn::new(id, sequence.priority));
            let last = self.running.iter().max_by_key(|&(&id, live)| order(id, &live.sequence));
            self.requeue(*last.expect("a stream lacks blocks").0);
            self.preemptions += 1;
        }
    }

    fn continue_streams(&mut self, work: &mut Vec<Work>) {
        let streams = self.running.values_mut().filter(|live| live.is_streaming());
        self.turns.decide(streams.map(|live| &mut live.sequence.host_time));
        for (&id, live) in &mut self.running {
            if live.is_streaming() && live.sequence.host_time.has_turn() {
                work.push(live.advance(id, 1 + live.lag(), &mut self.cache));
            }
        }
    }

    fn grant_drafts(&mut self, mut budget: usize, streams: &mut [Work]) {
        for work in streams.iter_mut() {
            let live = self.running.get_mut(&work.request).expect("it is streaming");
            live.draft(work, budget, &mut self.cache);
            budget -= work.draft.len();
        }
        self.drafting = streams.iter().any(|work| !work.draft.is_empty());
    }

    /// Prompts are finished one after another, which gives the least mean wait. One that needs several steps lends
    /// up to half the budget to much shorter ones, and so takes at most twice as long. Returns what it spent.
    fn spend_prefill_budget(&mut self, whole_budget: usize, plan: &mut Plan) -> usize {
        let mut spent = 0;
        while let budget @ 1.. = whole_budget.saturating_sub(spent) {
            if self.head_needs_more_than(budget) {
                // It is first in the next step. Meanwhile shorter ones fill what is left of this one.
                return spent + self.let_shorter_pass(budget, budget, plan);
            }
            let Some(next) = self.next_prompt() else { break };
            if let Some(left) = self.work_left(next).filter(|&left| left > budget) {
                spent += self.let_shorter_pass(left / 2, budget / 2, plan);
            }
            // It was cut short by a lack of room that the others would meet too.
            let own @ 1.. = self.prefill(next, whole_budget - spent, plan) else { break };
            spent += own;
        }
        spent
    }

    fn head_needs_more_than(&self, budget: usize) -> bool {
        let is_too_long = |head| self.waiting[head].least_chunk() > budget;
        self.waiting.ids().next().is_some_and(is_too_long) && self.prompts_under_way().next().is_none()
    }

    /// The oldest prompt under way, or else the head of the queue if it fits. While the head does not fit, nothing
    /// behind it starts, so it cannot starve.
    fn next_prompt(&mut self) -> Option<RequestId> {
        if let Some((id, _)) = self.prompts_under_way().next() {
            return Some(id);
        }
        let head = self.waiting.ids().next().filter(|_| self.has_seat())?;
        self.admit(head, self.cached_prefix(head)).then_some(head)
    }

    /// Spends up to `budget` on prompts with at most `longest` tokens to compute, and returns what it spent. None
    /// passes with a placeholder ahead of it, since that could displace the embeddings of the one that it passes.
    fn let_shorter_pass(&mut self, longest: usize, budget: usize, plan: &mut Plan) -> usize {
        let is_short = |live: &Incarnation| {
            live.backlog() <= longest && live.sequence.placeholders_from(live.scheduled()).is_empty()
        };
        let under_way = self.prompts_under_way().filter(|(_, live)| is_short(live)).map(|(id, _)| id);
        let candidates: Vec<_> = under_way.chain(self.waiting.ids().take(LOOKAHEAD)).collect();
        let mut spent = 0;
        for id in candidates {
            if spent < budget && (self.running.contains_key(&id) || self.admit_if_short(id, longest, budget - spent)) {
                spent += self.prefill(id, budget - spent, plan);
            }
        }
        spent
    }

    fn admit_if_short(&mut self, id: RequestId, longest: usize, budget: usize) -> bool {
        if !self.has_seat() || self.waiting[id].least_chunk() > budget {
            return false;
        }
        let (sequence, cached) = (&self.waiting[id], self.cached_prefix(id));
        // If a prompt under way is about to compute this one's next block, waiting computes it once.
        let would_duplicate = sequence
            .reusable(self.limits.block_size)
            .get(cached.shared)
            .is_some_and(|next| self.prompts_under_way().any(|(_, live)| live.will_publish(cached.shared, next)));
        let start = cached.kv.len() * self.limits.block_size;
        let is_short = sequence.tokens.len() - start <= longest && sequence.placeholders_from(start).is_empty();
        is_short && !would_duplicate && self.admit(id, cached)
    }

    /// Starts a waiting request if the pool holds its known tokens and still has a block for each sequence that may
    /// grow. Without that margin, it would often be preempted by the next step.
    fn admit(&mut self, id: RequestId, cached: Hit) -> bool {
        let block_size = self.limits.block_size;
        let blocks = self.waiting[id].tokens.len().div_ceil(block_size);
        let growing =
            self.running.values().filter(|live| live.sequence.may_outgrow(live.table.blocks().len(), block_size));
        let margin = growing.count() + usize::from(self.waiting[id].may_outgrow(blocks, block_size));
        if self.cache.kv.cost(&cached.kv, blocks) + margin > self.cache.kv.available()
            || !self.side_pools_admit(id, &cached)
        {
            return false;
        }
        let sequence = self.waiting.start(id);
        self.last_sequence.0 += 1;
        let mut live = Incarnation::new(self.last_sequence, sequence, cached, &mut self.cache);
        live.reserve_window(&mut self.cache);
        self.running.insert(id, live);
        true
    }

    /// The same for a window and a state. It also waits a step for a snapshot that would spare it work.
    fn side_pools_admit(&self, id: RequestId, cached: &Hit) -> bool {
        let (cache, sequence, block_size) = (&self.cache, &self.waiting[id], self.limits.block_size);
        let has_window = || {
            let blocks = sequence.tokens.len().div_ceil(block_size) - cached.kv.len() + cached.window.len();
            let margin = self.running.values().filter(|live| live.window_may_grow(cache)).count();
            let uncut = (sequence.least_chunk_at(cached.kv.len() * block_size) - 1).div_ceil(block_size);
            cache.window.cost(&cached.window, blocks.min(self.limits.blocks_in_a_window() + uncut)) + margin
                <= cache.window.available()
        };
        let has_state = || {
            let origin = cached.state.as_slice();
            cache.states.cost(origin, origin.len() + 1) <= cache.states.available()
                && !self.running.values().any(|live| live.will_snapshot(cached.kv.len(), sequence.reusable(block_size)))
        };
        (!cache.has_window() || has_window()) && (!cache.has_states() || has_state())
    }

    fn prompts_under_way(&self) -> impl Iterator<Item = (RequestId, &Incarnation)> {
        self.running.iter().filter(|(_, live)| live.backlog() > 0).map(|(&id, live)| (id, live))
    }

    fn cached_prefix(&self, id: RequestId) -> Hit {
        self.cache.lookup(self.waiting[id].reusable(self.limits.block_size))
    }

    fn has_seat(&self) -> bool {
        self.running.len() < self.limits.max_sequences
    }
}

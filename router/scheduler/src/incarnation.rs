//! What a request has only while the shards have it open: its blocks, its state, and the counters of its planned work.

use crate::{
    Limits, RequestId, SeqId, Token,
    cache::{Cache, Hit},
    pool::{BlockTable, Digest, Pool},
    sequence::Sequence,
    state::{Landmarks, State},
    step::{Open, Work},
    window::WindowTable,
};

pub(crate) struct Incarnation {
    pub id: SeqId,
    pub sequence: Sequence,
    pub table: BlockTable,
    window: Option<WindowTable>,
    state: Option<State>,
    /// In blocks, where other requests are likely to go on from: the end of what it shares with earlier ones, and
    /// about the end of its prompt.
    resume_points: [usize; 2],
    /// Its length when it was admitted. Computing these tokens counts against the prefill budget.
    admitted_length: usize,
    /// Its length on the shards once every planned step has run, with the tokens still in flight.
    length: usize,
    /// Tokens whose KV is in the blocks once every planned step has run.
    scheduled: usize,
    /// How much of `table` the shards have been told of.
    blocks_sent: usize,
    /// How much of `table` has been offered to the cache.
    blocks_published: usize,
    pub steps_in_flight: usize,
    /// The guesses that came with its last result.
    pub offer: Vec<Token>,
}

impl Incarnation {
    /// Starts `sequence` after what the cache has of it, with blocks of the KV pool for all its known tokens.
    pub fn new(id: SeqId, mut sequence: Sequence, hit: Hit, cache: &mut Cache) -> Self {
        let (cached_blocks, block_size) = (hit.kv.len(), cache.limits.block_size);
        let mut table = cache.kv.adopt(hit.kv);
        cache.kv.grow(&mut table, sequence.tokens.len().div_ceil(block_size));
        // A chat template may end a prompt with a few tokens that the next turn's prompt does not have there.
        let next_turn = sequence.prompt_length.saturating_sub(block_size.div_ceil(2)) / block_size;
        let scheduled = cached_blocks * block_size;
        sequence.cached_tokens.get_or_insert(scheduled);
        let length = sequence.tokens.len();
        Self {
            id,
            sequence,
            window: cache.has_window().then(|| WindowTable::new(&mut cache.window, hit.window, cached_blocks)),
            state: cache.has_states().then(|| State::new(&mut cache.states, hit.state)),
            resume_points: [hit.shared, next_turn],
            table,
            admitted_length: length,
            length,
            scheduled,
            blocks_sent: 0,
            blocks_published: cached_blocks,
            steps_in_flight: 0,
            offer: Vec::new(),
        }
    }

    pub fn scheduled(&self) -> usize {
        self.scheduled
    }

    /// Whether a step has opened it. Until then its steps have only encoded its first placeholder.
    pub fn is_open(&self) -> bool {
        self.blocks_sent > 0
    }

    /// Tokens that it was admitted with and that no step has yet.
    pub fn backlog(&self) -> usize {
        self.admitted_length.saturating_sub(self.scheduled)
    }

    /// Whether its next work is the one token that it sampled last.
    pub fn is_streaming(&self) -> bool {
        self.backlog() == 0 && self.length < self.sequence.limit
    }

    /// Blocks that it lacks for its next token.
    pub fn shortfall(&self, block_size: usize) -> usize {
        if self.is_streaming() { self.length.div_ceil(block_size).saturating_sub(self.table.blocks().len()) } else { 0 }
    }

    /// Tokens of an accepted draft that its state has not taken in, and that its next work computes again.
    pub fn lag(&self) -> usize {
        if self.is_streaming() { self.length - 1 - self.scheduled } else { 0 }
    }

    /// The blocks of the window pool that it lacks for its least next work.
    pub fn window_shortfall(&self, block_size: usize) -> usize {
        let least_chunk = || self.backlog().min(self.sequence.least_chunk_at(self.scheduled));
        let tokens = if self.is_streaming() { self.length } else { self.scheduled + least_chunk() };
        self.window.as_ref().map_or(0, |window| tokens.div_ceil(block_size).saturating_sub(window.end()))
    }

    /// Whether it is yet to hold a whole window, after which it lets go of a block for each that it takes.
    pub fn window_may_grow(&self, cache: &Cache) -> bool {
        self.window.as_ref().is_some_and(|window| {
            window.held() + 1 < cache.limits.blocks_in_a_window()
                && self.sequence.may_outgrow(window.end(), cache.limits.block_size)
        })
    }

    /// Takes its [`Self::window_shortfall`], before another's long chunk can.
    pub fn reserve_window(&mut self, cache: &mut Cache) {
        let lacking = self.window_shortfall(cache.limits.block_size);
        if let Some(window) = &mut self.window {
            window.grow(&mut cache.window, window.end() + lacking);
        }
    }

    /// How many more tokens the window pool has room for.
    pub fn window_room(&self, pool: &Pool, limits: &Limits) -> usize {
        let room = |window: &WindowTable| (window.end() + pool.available()) * limits.block_size - self.scheduled;
        self.window.as_ref().map_or(usize::MAX, room)
    }

    /// Whether the cache is about to get a snapshot of its state that is longer than `blocks`, and one of these prefixes.
    pub fn will_snapshot(&self, blocks: usize, digests: &[Digest]) -> bool {
        let is_shared =
            |end: usize| digests.get(end - 1).is_some_and(|it| self.sequence.digests.get(end - 1) == Some(it));
        self.state.iter().flat_map(State::pending).any(|end| end > blocks && is_shared(end))
    }

    /// Between steps: gives back what only the steps so far have needed.
    pub fn settle(&mut self, cache: &mut Cache) {
        if let Some(window) = &mut self.window {
            window.trim(&mut cache.window, &cache.limits, self.scheduled, self.resume_points);
        }
        if let Some(state) = &mut self.state {
            state.settle(&mut cache.states, &self.sequence.digests);
        }
    }

    pub fn release(self, cache: &mut Cache) -> Sequence {
        cache.kv.release(self.table);
        self.window.into_iter().for_each(|window| window.release(&mut cache.window));
        self.state.into_iter().for_each(|state| state.release(&mut cache.states, &self.sequence.digests));
        self.sequence
    }

    /// Whether it has yet to offer the cache its block at `index`, and that block has this digest.
    pub fn will_publish(&self, index: usize, digest: &Digest) -> bool {
        index >= self.blocks_published && self.sequence.digests.get(index) == Some(digest)
    }

    /// Plans its next `count` tokens.
    pub fn advance(&mut self, request: RequestId, count: usize, cache: &mut Cache) -> Work {
        let Sequence { tokens, prompt_length, limit, unscored, digests, .. } = &self.sequence;
        let (start, end) = (self.scheduled, self.scheduled + count);
        let block_size = cache.limits.block_size;
        cache.kv.grow(&mut self.table, self.length.div_ceil(block_size));
        let landmarks =
            Landmarks { block_size, resume_points: self.resume_points, prompt_length: *prompt_length, digests };
        let scores = start + 1..(end + 1).min(*prompt_length);
        let reports = !unscored.is_empty() && !scores.is_empty() && scores.end > unscored.start;
        let mut work = Work {
            request,
            sequence: self.id,
            open: (!self.is_open()).then(|| Open { tokens: tokens.clone(), prompt_length: *prompt_length }),
            new_blocks: self.table.blocks()[self.blocks_sent..].to_vec(),
            new_window_blocks: Vec::new(),
            state: self.state.as_mut().map(|state| state.advance(&mut cache.states, start..end, &landmarks)),
            start,
            count,
            sample: end == self.length && self.length < *limit,
            scores: if reports { scores } else { 0..0 },
            draft: Vec::new(),
            stage: None,
            embedded: Vec::new(),
        };
        self.scheduled = end;
        self.length += usize::from(work.sample);
        self.blocks_sent = self.table.blocks().len();
        self.steps_in_flight += 1;
        self.cover_window(&mut work, cache);
        self.publish(cache);
        work
    }

    /// Adds up to `budget` tokens of its offer to `work`, as far as its limit and the pool allow.
    pub fn draft(&mut self, work: &mut Work, budget: usize, cache: &mut Cache) {
        let block_size = cache.limits.block_size;
        let room = ((self.table.blocks().len() + cache.kv.available()) * block_size - self.scheduled)
            .min(self.window_room(&cache.window, &cache.limits));
        work.draft = std::mem::take(&mut self.offer);
        work.draft.truncate(budget.min(room).min(self.sequence.limit - self.length));
        cache.kv.grow(&mut self.table, (self.scheduled + work.draft.len()).div_ceil(block_size));
        work.new_blocks.extend(&self.table.blocks()[self.blocks_sent..]);
        self.blocks_sent = self.table.blocks().len();
        self.cover_window(work, cache);
    }

    fn cover_window(&mut self, work: &mut Work, cache: &mut Cache) {
        if let Some(window) = &mut self.window {
            window.grow(&mut cache.window, (self.scheduled + work.draft.len()).div_ceil(cache.limits.block_size));
            work.new_window_blocks.extend(window.unsent());
        }
    }

    /// Counts a token of its draft that was right, and so has its KV. A state was saved from before the draft.
    pub fn accept(&mut self) {
        self.length += 1;
        self.scheduled += usize::from(self.state.is_none());
    }

    /// Offers the cache each full block whose tokens are confirmed and whose KV is planned.
    pub fn publish(&mut self, cache: &mut Cache) {
        let ready = (self.scheduled / cache.limits.block_size).min(self.sequence.digests.len());
        for index in self.blocks_published..ready {
            cache.kv.publish(self.table.blocks()[index], self.sequence.digests[index]);
        }
        self.blocks_published = ready;
        if let Some(window) = &mut self.window {
            window.publish(&mut cache.window, &self.sequence.digests[..ready]);
        }
    }
}

//! One request, described by counters. This is what outlives a preemption.

use std::ops::Range;

use crate::{
    Finish, Limits, Placeholder, Request, Resume, Token,
    host_time::HostTime,
    pool::{Digest, Digester},
};

pub(crate) struct Sequence {
    /// The prompt and the confirmed output.
    pub tokens: Vec<Token>,
    /// One for each full block of `tokens`, unless it is whole.
    pub digests: Vec<Digest>,
    pub prompt_length: usize,
    pub placeholders: Vec<Placeholder>,
    /// The length at which it ends.
    pub limit: usize,
    pub end_tokens: Vec<Token>,
    pub priority: i16,
    pub owner: u64,
    cache_salt: String,
    whole: bool,
    /// The prompt positions whose scores are still to be reported.
    pub unscored: Range<usize>,
    /// Set when it first runs.
    pub cached_tokens: Option<usize>,
    /// Crashes that it had work in, since it last advanced alone.
    pub crashes: u32,
    pub host_time: HostTime,
}

impl Sequence {
    pub fn new(request: Request, resume: Resume) -> Self {
        let prompt_length = request.prompt.len();
        Self {
            tokens: [request.prompt, resume.output].concat(),
            digests: Vec::new(),
            prompt_length,
            placeholders: request.placeholders,
            limit: prompt_length.saturating_add(request.max_tokens),
            end_tokens: request.end_tokens,
            priority: request.priority,
            owner: request.owner,
            cache_salt: request.cache_salt,
            whole: request.whole,
            unscored: if request.score_prompt { 1 + resume.scored..prompt_length } else { 0..0 },
            cached_tokens: None,
            crashes: resume.crashes,
            host_time: HostTime::default(),
        }
    }

    /// The fewest tokens that its first step can have.
    pub fn least_chunk(&self) -> usize {
        if self.whole { self.tokens.len() } else { 1 }
    }

    /// Those that have a token at `position` or after.
    pub fn placeholders_from(&self, position: usize) -> &[Placeholder] {
        &self.placeholders[self.placeholders.partition_point(|it| it.end() <= position)..]
    }

    /// The fewest tokens that a whole placeholder leaves to a chunk which starts at `position`.
    pub fn least_chunk_at(&self, position: usize) -> usize {
        let inside = self.placeholders_from(position).first().filter(|it| it.whole && it.start <= position);
        inside.map_or(1, |placeholder| placeholder.end() - position)
    }

    pub fn fits(&self, limits: &Limits) -> bool {
        let blocks = |tokens: usize| tokens.div_ceil(limits.block_size);
        let fits_in_a_step = |tokens: usize| {
            let window = blocks(self.limit).min(limits.blocks_in_a_window() + blocks(tokens));
            tokens <= limits.max_prefill_tokens && (limits.window_tokens == 0 || window <= limits.window_blocks)
        };
        self.limit <= limits.longest_request()
            && self.least_chunk() <= limits.max_prefill_tokens
            && self
                .placeholders
                .iter()
                .all(|it| it.len <= limits.embedding_rows && (!it.whole || fits_in_a_step(it.len)))
    }

    /// Brings `digests` up to date with `tokens`.
    pub fn digest(&mut self, digester: &Digester, block_size: usize) {
        if !self.whole {
            digester.extend(&mut self.digests, &self.cache_salt, (&self.tokens, &self.placeholders), block_size);
        }
    }

    /// The digests of the blocks that it may take from the cache. A hit has no logits, so the token before the next
    /// one to be scored or sampled must be computed.
    pub fn reusable(&self, block_size: usize) -> &[Digest] {
        let next = if self.unscored.is_empty() { self.tokens.len() } else { self.unscored.start };
        &self.digests[..self.digests.len().min((next - 1) / block_size)]
    }

    /// Whether a table of `blocks` could prove too short. The last token of all is never computed.
    pub fn may_outgrow(&self, blocks: usize, block_size: usize) -> bool {
        self.limit - 1 > blocks * block_size
    }

    /// Marks the scores of `positions` as reported, and says which of them had not been, counted from the first.
    pub fn report_scores(&mut self, positions: &Range<usize>) -> Range<usize> {
        if positions.is_empty() {
            return 0..0;
        }
        let known = self.unscored.start - positions.start;
        self.unscored.start = positions.end;
        known..positions.len()
    }

    /// Whether it has ended, now that its first `computed` tokens are done and `sampled` has been appended.
    pub fn finish(&self, computed: usize, sampled: Option<Token>) -> Option<Finish> {
        match sampled {
            Some(token) if self.end_tokens.contains(&token) => Some(Finish::EndToken),
            Some(_) => (self.tokens.len() == self.limit).then_some(Finish::Length),
            None => (computed == self.limit).then_some(Finish::Length),
        }
    }
}

//! The plain records that enter the scheduler: a replica's limits, and requests.

use crate::Token;

/// What a replica has set memory aside for. None may be zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    pub block_size: usize,
    pub num_blocks: usize,
    /// The most sequences open on the shards.
    pub max_sequences: usize,
    /// The most prompt or recomputed tokens in a step.
    pub max_prefill_tokens: usize,
    /// The most prompt and output tokens in a request.
    pub max_total_tokens: usize,
}

impl Limits {
    /// The longest request that can run: the pool may hold less than `max_total_tokens`.
    pub fn longest_request(&self) -> usize {
        self.max_total_tokens.min(self.num_blocks * self.block_size)
    }
}

/// Work for the scheduler. Sampling rules never affect a plan, so they stay with the caller.
#[derive(Clone, Debug, Default)]
pub struct Request {
    /// Not empty.
    pub prompt: Vec<Token>,
    /// With 0, the prompt is computed and nothing is sampled.
    pub max_tokens: usize,
    pub end_tokens: Vec<Token>,
    pub score_prompt: bool,
    /// Lower starts sooner and is preempted later.
    pub priority: i16,
    /// Only requests with the same salt share cached blocks.
    pub cache_salt: String,
    /// Owners take turns to start, whatever their priorities, and the one that runs the most is preempted first.
    pub owner: u64,
    /// Whether every token attends to all the others, as in an encoder. Then the prompt is computed in one step and
    /// its blocks are never cached. `max_tokens` must be 0.
    pub whole: bool,
}

/// How far a request came on other replicas. It had not ended.
#[derive(Clone, Debug, Default)]
pub struct Resume {
    pub output: Vec<Token>,
    /// Prompt scores that were reported.
    pub scored: usize,
    /// Crashes that it had work in since it last advanced.
    pub crashes: u32,
}

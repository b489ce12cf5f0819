//! The plain records that enter the scheduler: a replica's limits, and requests.

use crate::Token;

/// What a replica has set memory aside for. Only the last four may be zero.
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
    /// If sequences also need blocks of a window pool: how many tokens, its own included, a token reads there.
    pub window_tokens: usize,
    pub window_blocks: usize,
    /// If each sequence holds a recurrent state, the slots for those and for their snapshots: at least 2.
    pub state_slots: usize,
    /// Room for the embeddings of placeholders, in tokens.
    pub embedding_rows: usize,
}

impl Limits {
    /// The longest request that can run: the pool may hold less than `max_total_tokens`.
    pub fn longest_request(&self) -> usize {
        let holds_a_window = self.window_tokens == 0 || self.window_blocks >= self.blocks_in_a_window();
        let blocks = if holds_a_window { self.num_blocks } else { self.num_blocks.min(self.window_blocks) };
        self.max_total_tokens.min(blocks * self.block_size)
    }

    /// The most that one token reads.
    pub(crate) fn blocks_in_a_window(&self) -> usize {
        self.window_tokens.div_ceil(self.block_size) + 1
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
    /// Present if it runs in stages. Then only `prompt` and `owner` are read, and all of a scheduler's requests have them.
    pub stages: Option<Stages>,
    /// In order, within the prompt.
    pub placeholders: Vec<Placeholder>,
}

/// Consecutive tokens of a prompt whose embeddings the shards must first encode, as those of a picture.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Placeholder {
    pub start: usize,
    pub len: usize,
    /// Those with the same one have the same embeddings.
    pub key: [u8; 32],
    /// Encoding takes so many, each of which costs as much as so many prompt tokens. Both are at least 1.
    pub stages: usize,
    pub stage_tokens: usize,
    /// Whether its tokens attend to one another both ways, so that no chunk may end inside it.
    pub whole: bool,
}

impl Placeholder {
    pub fn end(&self) -> usize {
        self.start + self.len
    }
}

/// The work of a request that keeps no KV and takes a fixed number of steps, such as an image.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stages {
    /// At least 1.
    pub count: usize,
    /// What each computes.
    pub tokens: usize,
}

/// How far a request came on other replicas. It had not ended.
#[derive(Clone, Debug, Default)]
pub struct Resume {
    pub output: Vec<Token>,
    /// Prompt scores that were reported.
    pub scored: usize,
    /// Stages that were reported. It starts again from its first.
    pub stages: usize,
    /// Crashes that it had work in since it last advanced.
    pub crashes: u32,
}

//! The plain records that leave the scheduler: a step to run, and what its result meant for each request.

use std::ops::Range;

use crate::{BlockId, RequestId, SeqId, Token};

/// One forward pass. It must be sent to the shards: later steps read the blocks that it writes.
#[derive(Debug)]
#[must_use]
pub struct Step {
    /// Sequences to close, before any is opened.
    pub release: Vec<SeqId>,
    /// What to compute, each sequence at most once.
    pub work: Vec<Work>,
    pub(crate) serial: u64,
    pub(crate) prompt_tokens: usize,
}

/// Consecutive tokens of one sequence to compute.
#[derive(Debug)]
pub struct Work {
    pub request: RequestId,
    pub sequence: SeqId,
    /// Present the first time that the sequence appears.
    pub open: Option<Open>,
    /// To be appended to the sequence's block table.
    pub new_blocks: Vec<BlockId>,
    /// Likewise for its table of the window pool, if there is one.
    pub new_window_blocks: Vec<BlockId>,
    pub state: Option<StateUse>,
    pub start: usize,
    pub count: usize,
    /// Whether to sample the token at `start + count`.
    pub sample: bool,
    /// The prompt positions that this work scores; empty if it scores none.
    pub scores: Range<usize>,
    /// Guesses at the sampled token and those after it, to be computed and checked too.
    pub draft: Vec<Token>,
    /// Which of its stages this is, if the request has them.
    pub stage: Option<usize>,
}

/// The slots that a work item reads its recurrent state from, and writes it to.
#[derive(Debug)]
pub struct StateUse {
    /// Absent at position 0.
    pub source: Option<BlockId>,
    /// Gets the state after the work's `count` tokens, without its draft.
    pub slot: BlockId,
    /// At most two.
    pub snapshots: Vec<Snapshot>,
}

/// A copy of the state once it has taken in so many of the work's tokens.
#[derive(Clone, Copy, Debug)]
pub struct Snapshot {
    pub after: usize,
    pub slot: BlockId,
}

/// What a work item sampled.
#[derive(Clone, Copy, Debug)]
pub struct Sampled<'a> {
    /// How many tokens of its draft were right.
    pub accepted: usize,
    /// The token after those.
    pub token: Token,
    /// The shards' guesses at what follows.
    pub offer: &'a [Token],
}

/// What the shards must know of a new sequence.
#[derive(Debug)]
pub struct Open {
    /// The prompt, then the output of earlier incarnations.
    pub tokens: Vec<Token>,
    pub prompt_length: usize,
}

/// What a committed step gave a request that is still wanted. There is one for each token, or new stage.
#[derive(Debug, PartialEq, Eq)]
pub struct Progress {
    pub request: RequestId,
    /// The index of its work in the step.
    pub work: usize,
    /// Which of that work's scores are new, counted from its first. An earlier incarnation reported the others.
    pub scores: Range<usize>,
    pub token: Option<Token>,
    /// How many of its stages are done, if it has them.
    pub stages: usize,
    /// Present once, after which the scheduler has forgotten the request.
    pub finish: Option<Finish>,
    /// Prompt tokens that came from the prefix cache when the request first ran.
    pub cached_tokens: usize,
}

/// Why a request ended by itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Finish {
    Length,
    EndToken,
}

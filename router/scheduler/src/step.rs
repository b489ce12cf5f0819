//! The plain records that leave the scheduler: a step to run, and what its result meant for each request.

use std::ops::Range;

use crate::{BlockId, RequestId, SeqId, Token};

/// One forward pass. It must be sent to the shards: later steps read the blocks that it writes.
#[derive(Debug)]
#[must_use]
pub struct Step {
    /// Sequences to close, before any is opened.
    pub release: Vec<SeqId>,
    /// They come before the work, in order.
    pub encodings: Vec<Encoding>,
    /// What to compute, each sequence at most once.
    pub work: Vec<Work>,
    pub(crate) serial: u64,
    pub(crate) prompt_tokens: usize,
    pub(crate) encoding_tokens: usize,
}

impl Step {
    /// Those that it does anything for. One may come more than once.
    pub fn requests(&self) -> impl Iterator<Item = RequestId> {
        self.encodings.iter().map(|it| it.request).chain(self.work.iter().map(|it| it.request))
    }

    /// What its encodings cost, in prompt tokens.
    pub fn encoding_tokens(&self) -> usize {
        self.encoding_tokens
    }
}

/// Consecutive stages of encoding a placeholder. A first stage displaces any placeholder that has not had its last.
#[derive(Debug)]
pub struct Encoding {
    pub request: RequestId,
    pub(crate) sequence: SeqId,
    /// Its index among the request's.
    pub placeholder: usize,
    pub stages: Range<usize>,
    /// Where its embeddings go.
    pub first_row: usize,
}

/// Consecutive tokens of one placeholder, and where their embeddings lie.
#[derive(Debug)]
pub struct Embedded {
    pub start: usize,
    pub count: usize,
    pub first_row: usize,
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
    pub embedded: Vec<Embedded>,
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

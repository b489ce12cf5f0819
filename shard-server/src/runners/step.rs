//! A step and its results, as a runner sees them. The step protocol documents each field.

use std::time::Duration;

use shardfleet_backend::{LowRank, SamplingRules, ScoredToken, StateSave, StateUse};
use shardfleet_grammar::Grammar;

use crate::{
    SidePools,
    models::{Tile, flux::Grid},
};

/// One forward pass. A step without work only resets or releases.
#[derive(Default)]
pub struct Step {
    /// Closes every open sequence first.
    pub reset: bool,
    pub release: Vec<u64>,
    pub encodings: Vec<Encoding>,
    pub work: Vec<Work>,
    pub deadline: Option<Duration>,
}

/// Consecutive stages of one tile in the tower.
pub struct Encoding {
    pub tile: Option<Tile>,
    pub stages: usize,
    pub first_row: usize,
}

/// The tokens that stand for a tile.
#[derive(Clone, Copy)]
pub struct Placeholder {
    pub start: usize,
    pub grid: Grid,
}

/// Consecutive tokens of one placeholder, and where their embeddings lie.
#[derive(Clone, Copy)]
pub struct Embedded {
    pub start: usize,
    pub count: usize,
    pub first_row: usize,
}

/// Consecutive tokens of one sequence to compute.
#[derive(Default)]
pub struct Work {
    pub sequence: u64,
    /// Present the first time that the sequence appears.
    pub open: Option<NewSequence>,
    /// Read only with `open`, as is the next.
    pub adapter: Option<AdapterUse>,
    pub placeholders: Vec<Placeholder>,
    pub embedded: Vec<Embedded>,
    pub new_blocks: Vec<u32>,
    /// A model that has no window pool ignores these, as one that is not recurrent does the next.
    pub new_window_blocks: Vec<u32>,
    /// The sequence's own slot is saved after `count` tokens.
    pub state: StateUse,
    pub start: usize,
    pub count: usize,
    pub sample: bool,
    pub score: bool,
    pub draft: Vec<u32>,
    /// Of an image.
    pub stage: usize,
}

impl Work {
    /// For work that no scheduler has planned: a state slot, and as many window blocks as it has blocks.
    pub fn with_side_pools(self, pools: SidePools) -> Self {
        let (slot, blocks) = (self.sequence as u32, self.new_blocks.iter());
        let saves = [Some(StateSave { after: self.count, slot }), None, None];
        Self {
            new_window_blocks: blocks.filter_map(|block| block.checked_rem(pools.window_blocks as u32)).collect(),
            state: StateUse { source: (self.start > 0).then_some(slot), saves },
            ..self
        }
    }
}

/// The LoRA adapter of a new sequence. The default is the first slot before anything has been written to it.
#[derive(Default)]
pub struct AdapterUse {
    pub slot: usize,
    pub digest: String,
    /// Present for the first sequence since the adapter was staged.
    pub matrices: Option<Vec<LowRank>>,
}

pub struct NewSequence {
    /// The prompt, then any output of an earlier incarnation.
    pub tokens: Vec<u32>,
    pub prompt_length: usize,
    pub payload: Payload,
}

/// The part of a sequence that depends on its task.
pub enum Payload {
    Generate { rules: SamplingRules, grammar: Option<Constraint> },
    Encode { second_segment: Option<usize>, token_output: Option<TokenOutput> },
    Image(ImageInput),
}

/// What an encoder gives for single tokens, in place of one row for the text.
pub enum TokenOutput {
    Each,
    Guesses { mask_token: u32, top_k: usize, targets: Vec<u32> },
}

#[derive(Clone)]
pub struct ImageInput {
    pub clip_tokens: Vec<u32>,
    pub text_length: usize,
    pub grid: Grid,
    pub steps: usize,
    pub guidance: f32,
    pub seed: u64,
    pub noise_index: usize,
}

impl ImageInput {
    /// One step of an image of this size, to warm up or to profile with.
    pub fn plain(text_length: usize, grid: Grid) -> Self {
        Self { clip_tokens: vec![0], text_length, grid, steps: 1, guidance: 1.0, seed: 0, noise_index: 0 }
    }

    /// Each of its stages as a step of its own.
    pub fn stages(self, deadline: Option<Duration>) -> impl Iterator<Item = Step> {
        (0..self.steps + 2).map(move |stage| {
            let open = (stage == 0).then(|| NewSequence {
                tokens: vec![0],
                prompt_length: 1,
                payload: Payload::Image(self.clone()),
            });
            Step { reset: stage == 0, work: vec![Work { open, stage, ..Work::default() }], deadline, ..Step::default() }
        })
    }
}

/// A sequence's grammar, and the request whose choices share its allowance of work.
pub struct Constraint {
    pub grammar: Grammar,
    /// Older routers do not say.
    pub request: Option<u64>,
    pub choices: usize,
}

/// What a step gave one sequence.
pub struct SequenceResult {
    pub sequence: u64,
    pub output: Output,
}

pub enum Output {
    Tokens {
        sampled: Vec<ScoredToken>,
        prompt_scores: Vec<ScoredToken>,
        /// Guesses at the tokens after these.
        draft: Vec<u32>,
        halt: Option<Halt>,
        /// How long its masks took.
        host_time: Duration,
    },
    /// From an encoder. Or why it cannot give what was asked.
    Row(Result<Vec<f32>, String>),
    /// From the last stage of an image its pixels, and from the others none. Or why it cannot go on.
    Stage(Result<Vec<u8>, String>),
}

/// Why a sequence's new tokens are void.
#[derive(Clone, PartialEq, Eq)]
pub enum Halt {
    /// It cannot go on.
    Failed(String),
    /// The step had no time for it. It goes on once it is opened again.
    Deferred,
}

/// A step's expected time in seconds: so much for any step, for each token, and for each pair of a token and a
/// position that it attends to.
#[derive(Clone, Copy, Default)]
pub struct StepCost {
    pub base: f64,
    pub token: f64,
    pub attention: f64,
}

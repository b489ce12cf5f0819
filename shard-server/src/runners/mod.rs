//! What a step means for each task. A runner turns steps into a back end's batches, and its outputs into results.
//!
//! The task is chosen here, once. Whatever drives a [`Runner`] does not know which it has.

mod encode;
mod generate;
mod image;
mod state;
mod step;

use shardfleet_backend::{Backend, PagedAttention, SamplingRules};
use shardfleet_checkpoint::Task;
use shardfleet_grammar::Grammars;
pub use state::RunnerState;
pub use step::{
    AdapterUse, Constraint, Embedded, Encoding, Halt, ImageInput, NewSequence, Output, Payload, Placeholder,
    SequenceResult, Step, StepCost, TokenOutput, Work,
};

pub use crate::models::{Tile, flux::Grid};
use crate::{Assignment, Failure, speculation::Speculation};

/// A model on a device. Where the device queues work, a step may begin before the one before it is collected.
pub trait Runner<B: PagedAttention> {
    fn state(&mut self) -> &mut RunnerState<B>;
    /// Queues what of `step` does not depend on the result of the step before it.
    fn begin(&mut self, step: &Step) -> Result<(), Failure>;
    /// Queues the rest of the step last begun. The step before it must have been collected.
    fn finish(&mut self) -> Result<(), Failure>;
    /// Waits for `step`, the oldest not yet collected. Only rank 0 has results.
    fn collect(&mut self, step: &Step) -> Result<Vec<SequenceResult>, Failure>;

    /// Makes this the rank that offers drafts. It is asked only of a runner that [samples](RunnerType::samples).
    fn speculate(&mut self, _: Speculation) {}

    /// Whether the next step may begin before the one last begun is collected.
    fn may_overlap(&self) -> bool {
        true
    }

    /// Has a draft head, if there is one, guess once for every sequence of `step`, which has just run.
    fn rehearse_head(&mut self, _: &Step) -> Result<(), Failure> {
        Ok(())
    }

    /// From now on a draft head runs when rank 0 asks. Every rank must be told.
    fn follow_guesses(&mut self) {}

    /// Runs `step` with no other in flight.
    fn run(&mut self, step: &Step) -> Result<Vec<SequenceResult>, Failure> {
        self.begin(step)?;
        self.finish()?;
        self.collect(step)
    }
}

/// Loads a rank's part of its model. `grammars` are for the rank that enforces them.
pub fn load<B: Backend + 'static>(
    backend: B,
    assignment: &Assignment,
    grammars: Option<Grammars>,
) -> Result<Box<dyn Runner<B>>, Failure> {
    Ok(match &assignment.config.task {
        Task::Generate(spec) => Box::new(generate::GenerateRunner::load(backend, assignment, spec, grammars)?),
        Task::Encode(spec) => Box::new(encode::EncodeRunner::load(backend, assignment, spec)?),
        Task::Image(_) => Box::new(image::ImageRunner::load(backend, assignment)?),
    })
}

/// What can be said of a runner before it is loaded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RunnerType {
    Generate,
    Encode,
    Image,
}

impl RunnerType {
    pub fn of(assignment: &Assignment) -> Self {
        match assignment.config.task {
            Task::Generate(_) => Self::Generate,
            Task::Encode(_) => Self::Encode,
            Task::Image(_) => Self::Image,
        }
    }

    /// Whether its work may sample and score tokens, and so have grammars and drafts.
    pub fn samples(self) -> bool {
        match self {
            Self::Generate => true,
            Self::Encode | Self::Image => false,
        }
    }

    /// A prompt that asks for nothing special, to warm up or to profile with.
    pub fn plain_sequence(self, tokens: Vec<u32>) -> NewSequence {
        let payload = match self {
            Self::Generate => Payload::Generate { rules: SamplingRules::default(), grammar: None },
            Self::Encode => Payload::Encode { second_segment: None, token_output: None },
            Self::Image => Payload::Image(ImageInput::plain(tokens.len(), Grid { columns: 1, rows: 1 })),
        };
        NewSequence { prompt_length: tokens.len(), tokens, payload }
    }
}

//! A finished step's result on its way to the host. A rank that has none still learns here that the step has run.

use std::{sync::Arc, time::Duration};

use shardfleet_backend::{self as backend, Limits, Result};

use crate::{
    ffi::{
        driver::Context,
        memory::{Pinned, Ptr},
    },
    params::{ScoredToken, padded},
};

/// Where a result lies, and how many it counts.
#[derive(Clone, Copy, Default)]
pub enum StepOutput {
    #[default]
    Nothing,
    Choices(Ptr<ScoredToken>, usize),
    Rows(Ptr<f32>, usize),
}

pub struct Download {
    pinned: Pinned,
    output: StepOutput,
    width: usize,
    choices: Vec<backend::ScoredToken>,
    /// `[rows, width]`.
    pub rows: Vec<f32>,
}

impl Download {
    pub fn new(context: &Arc<Context>, limits: &Limits) -> Result<Self> {
        let (width, floats) = (limits.emitted_width, limits.sequences * padded(limits.emitted_width));
        let choices = if width == 0 { limits.step_tokens } else { 0 };
        Ok(Self {
            pinned: Pinned::new(context, choices * size_of::<ScoredToken>() + floats * size_of::<f32>())?,
            output: StepOutput::Nothing,
            width,
            choices: Vec::with_capacity(choices),
            rows: Vec::with_capacity(floats),
        })
    }

    pub fn start(&mut self, output: StepOutput) -> Result<()> {
        self.output = output;
        match output {
            StepOutput::Nothing => self.pinned.fetch(Ptr::<u8>::NULL, 0),
            StepOutput::Choices(start, count) => self.pinned.fetch(start, count),
            StepOutput::Rows(start, count) => self.pinned.fetch(start, count * padded(self.width)),
        }
    }

    pub fn has_arrived(&self) -> Result<bool> {
        self.pinned.is_ready()
    }

    pub fn wait(&mut self, patience: Duration, watch: impl FnMut() -> Result<()>) -> Result<&[backend::ScoredToken]> {
        let bytes = &*self.pinned.contents(patience, watch)?;
        self.choices.clear();
        self.rows.clear();
        match self.output {
            StepOutput::Nothing => {}
            StepOutput::Choices(_, count) => {
                self.choices
                    .extend(bytemuck::cast_slice(&bytes[..count * size_of::<ScoredToken>()]).iter().map(host_choice));
            }
            StepOutput::Rows(_, count) => {
                let rows = bytemuck::cast_slice::<u8, f32>(bytes).chunks(padded(self.width)).take(count);
                rows.for_each(|row| self.rows.extend_from_slice(&row[..self.width]));
            }
        }
        Ok(&self.choices)
    }
}

fn host_choice(choice: &ScoredToken) -> backend::ScoredToken {
    let (token, logprob, alternative_count) = (choice.token, choice.logprob, choice.alternative_count as usize);
    let mut own = backend::ScoredToken { token, logprob, alternative_count, ..backend::ScoredToken::default() };
    for (index, alternative) in own.alternatives[..alternative_count].iter_mut().enumerate() {
        *alternative = (choice.alternative_tokens[index], choice.alternative_logprobs[index]);
    }
    own
}

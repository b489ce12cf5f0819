//! Encoding: each work item is a whole text, and gives one row.

mod guesses;

use std::collections::VecDeque;

use shardfleet_backend::{Backend, PagedAttention, SamplingRules, Span};
use shardfleet_checkpoint::EncoderSpec;

use super::{
    Runner,
    state::{RunnerState, broken, require},
    step::{Output, Payload, SequenceResult, Step, TokenOutput, Work},
};
use crate::{Assignment, Failure, loader::CheckpointBuilder, models::Encoder};

/// A step's rows for single tokens must fit in one message.
const MAX_TOKEN_ROW_BYTES: usize = 200 << 20;

type Row = Result<Vec<f32>, String>;

pub struct EncodeRunner<B: PagedAttention> {
    /// It drops first, since freeing a device's memory may wait for its back end's graphs and collectives.
    state: RunnerState<B>,
    model: Encoder<B>,
    /// Whether this is the rank whose results the router reads.
    is_leader: bool,
    /// Whether it emits a logit for no and one for yes.
    has_answers: bool,
    /// On that rank, for each work item of the steps that are not yet collected: its row, if that is not the emitted one.
    pending: VecDeque<Option<Row>>,
}

impl<B: Backend> EncodeRunner<B> {
    pub fn load(mut backend: B, assignment: &Assignment, spec: &EncoderSpec) -> Result<Self, Failure> {
        let (config, slice) = (&assignment.config, assignment.slice()?);
        let model = CheckpointBuilder::run(&mut backend, assignment, 0, |it| Encoder::build(it, config, spec, &slice))?;
        let state = RunnerState::new(backend, assignment, &model.stack.kv_groups)?;
        Ok(Self {
            state,
            model,
            is_leader: assignment.rank == 0,
            has_answers: spec.answers.is_some(),
            pending: VecDeque::new(),
        })
    }

    fn add(&mut self, work: &Work) -> Result<(), Failure> {
        let mut second_segment = None;
        if let Some(new) = &work.open {
            let Payload::Encode { second_segment: given, .. } = new.payload else {
                return Err(broken("a sequence is of the model's task"));
            };
            self.state.open(work.sequence, new, SamplingRules::default())?;
            second_segment = given;
        }
        let (sequence, count) = (self.state.extend(work)?, work.count);
        let is_plain = !work.sample && !work.score && work.draft.is_empty();
        let is_whole = work.start == 0 && count == sequence.length;
        require(is_whole && is_plain, "an encoder computes a whole sequence, and neither samples nor scores")?;
        let span = Span { second_segment, ..Span::new(sequence.slot, 0, count, count) };
        self.state.batch.spans.push(span);
        Ok(())
    }

    /// Waits for the step that has just begun if any of its work asks about single tokens, since the next overwrites them.
    fn read_tokens(&mut self, step: &Step) -> Result<(), Failure> {
        let RunnerState { backend, batch, limits, .. } = &mut self.state;
        let (mut all, mut first) = (Vec::new(), 0);
        for work in &step.work {
            let asked = work.open.as_ref().and_then(|new| match &new.payload {
                Payload::Encode { token_output, .. } => Some((token_output.as_ref()?, &new.tokens)),
                _ => None,
            });
            self.pending.push_back(match asked {
                None => None,
                Some((TokenOutput::Each, _)) if limits.step_tokens * limits.emitted_width * size_of::<f32>() > MAX_TOKEN_ROW_BYTES => {
                    let most = MAX_TOKEN_ROW_BYTES / size_of::<f32>() / limits.emitted_width;
                    Some(Err(format!(
                        "a row for each token needs --max-batch-prefill-tokens and --max-batch-size to add up to at most {most}"
                    )))
                }
                Some((TokenOutput::Each, _)) => {
                    if all.is_empty() {
                        all = self.model.token_rows(backend, batch.rows())?;
                    }
                    let width = all.len() / batch.rows();
                    Some(Ok(all[first * width..][..work.count * width].to_vec()))
                }
                Some((TokenOutput::Guesses { .. }, _)) if !self.model.fills_masks() => {
                    Some(Err("this checkpoint was saved without the weights that fill masks".into()))
                }
                Some((TokenOutput::Guesses { mask_token, top_k, targets }, tokens)) => {
                    let masks: Vec<_> = (first..).zip(tokens).filter(|it| it.1 == mask_token).map(|it| it.0).collect();
                    let mut row = vec![0.0];
                    self.model.mask_logits(backend, &masks, |logits| {
                        let best = guesses::likeliest(logits, *top_k, targets);
                        row[0] = best.len() as f32;
                        row.extend(best.into_iter().flat_map(|(token, probability)| [token as f32, probability]));
                    })?;
                    Some(Ok(row))
                }
            });
            first += work.count;
        }
        Ok(())
    }
}

impl<B: Backend> Runner<B> for EncodeRunner<B> {
    fn state(&mut self) -> &mut RunnerState<B> {
        &mut self.state
    }

    fn begin(&mut self, step: &Step) -> Result<(), Failure> {
        self.state.start_batch(step);
        step.work.iter().try_for_each(|work| self.add(work))?;
        self.state.check_batch()?;
        if !step.work.is_empty() {
            self.model.begin(&mut self.state.backend, &mut self.state.kv, &self.state.batch)?;
        }
        if self.is_leader { self.read_tokens(step) } else { Ok(()) }
    }

    fn finish(&mut self) -> Result<(), Failure> {
        if !self.state.batch.spans.is_empty() {
            self.state.backend.finish()?;
        }
        Ok(())
    }

    fn collect(&mut self, step: &Step) -> Result<Vec<SequenceResult>, Failure> {
        if step.work.is_empty() {
            return Ok(Vec::new());
        }
        self.state.backend.collect()?;
        let rows = if self.is_leader { self.state.backend.emitted() } else { &[] };
        let result = |(work, row): (&Work, &[f32])| {
            let emitted = || Ok(if self.has_answers { vec![row[1] - row[0]] } else { row.to_vec() });
            let output = Output::Row(self.pending.pop_front().flatten().unwrap_or_else(emitted));
            SequenceResult { sequence: work.sequence, output }
        };
        Ok(step.work.iter().zip(rows.chunks(self.state.limits.emitted_width)).map(result).collect())
    }
}

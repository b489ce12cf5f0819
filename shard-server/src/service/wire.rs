//! Between the step protocol's messages and the runners' types.

use std::time::Duration;

use shardfleet_backend::{Logprobs, SamplingRules, ScoredToken, StateSave, StateUse};
use shardfleet_grammar::{Error, Grammar};
use shardfleet_proto::shard::{self as proto, LogprobKind, grammar::Kind, payload::Task};
use tonic::Status;

use crate::runners::{
    AdapterUse, Constraint, Embedded, Encoding, Grid, Halt, ImageInput, NewSequence, Output, Payload, Placeholder,
    RunnerType, SequenceResult, Step, StepCost, Tile, TokenOutput, Work,
};

/// Refuses a step with a sequence that `runner` cannot run.
pub fn step(step: proto::Step, runner: RunnerType) -> Result<Step, Status> {
    let work = step.work.into_iter().map(|mut work| {
        let adapter = work.open.as_mut().and_then(|open| open.adapter.take());
        let placeholders = work.open.iter().flat_map(|open| &open.placeholders).map(placeholder).collect();
        Ok(Work {
            placeholders,
            embedded: work.embedded.iter().map(embedded).collect(),
            sequence: work.sequence,
            adapter: adapter.map(|it| AdapterUse { slot: it.slot as usize, digest: it.digest, matrices: None }),
            open: work.open.map(|open| new_sequence(open, runner)).transpose()?,
            new_blocks: work.new_blocks,
            new_window_blocks: work.new_window_blocks,
            state: work.state.map(|state| state_use(state, work.count)).transpose()?.unwrap_or_default(),
            start: work.start as usize,
            count: work.count as usize,
            sample: work.sample,
            score: work.score,
            draft: work.draft,
            stage: work.stage as usize,
        })
    });
    Ok(Step {
        reset: step.reset,
        release: step.release,
        encodings: step.encodings.into_iter().map(encoding).collect(),
        work: work.collect::<Result<_, Status>>()?,
        deadline: (step.deadline_ms > 0).then(|| Duration::from_millis(step.deadline_ms.into())),
    })
}

fn placeholder(&proto::Placeholder { start, columns, rows }: &proto::Placeholder) -> Placeholder {
    Placeholder { start: start as usize, grid: Grid { columns: columns as usize, rows: rows as usize } }
}

fn embedded(&proto::Embedded { start, count, first_row }: &proto::Embedded) -> Embedded {
    Embedded { start: start as usize, count: count as usize, first_row: first_row as usize }
}

fn encoding(proto::Encoding { tile, stages, first_row }: proto::Encoding) -> Encoding {
    let tile = tile.map(|it| Tile { columns: it.columns as usize, rows: it.rows as usize, pixels: it.pixels });
    Encoding { tile, stages: stages as usize, first_row: first_row as usize }
}

fn token_output(proto::TokenOutput { mask_token, top_k, targets }: proto::TokenOutput) -> TokenOutput {
    mask_token.map_or(TokenOutput::Each, |mask_token| TokenOutput::Guesses {
        mask_token,
        top_k: top_k as usize,
        targets,
    })
}

fn state_use(state: proto::StateUse, count: u32) -> Result<StateUse, Status> {
    let save = |after: u32, slot| StateSave { after: after as usize, slot };
    let mut snapshots = state.snapshots.iter().map(|snapshot| save(snapshot.after, snapshot.slot));
    let saves = [Some(save(count, state.slot)), snapshots.next(), snapshots.next()];
    match snapshots.next() {
        Some(_) => Err(Status::invalid_argument("work takes at most two snapshots")),
        None => Ok(StateUse { source: state.source, saves }),
    }
}

fn new_sequence(mut open: proto::Open, runner: RunnerType) -> Result<NewSequence, Status> {
    let token_output = open.payload.as_mut().and_then(|payload| payload.token_output.take()).map(token_output);
    let encode = |at: Option<u32>| Payload::Encode { second_segment: at.map(|at| at as usize), token_output };
    let payload = match (runner, open.payload.map(|payload| payload.task)) {
        (RunnerType::Generate, Some(Some(Task::Generate(rules)))) => generate(Some(rules))?,
        (RunnerType::Encode, Some(Some(Task::Encode(input)))) => encode(input.second_segment),
        (RunnerType::Image, Some(Some(Task::Image(input)))) => Payload::Image(image(input)),
        // Older routers send only the flat fields.
        (RunnerType::Generate, None) => generate(open.rules)?,
        (RunnerType::Encode, None) => encode(open.second_segment),
        _ => return Err(Status::invalid_argument("a sequence's payload is not of this model's task")),
    };
    Ok(NewSequence { tokens: open.tokens, prompt_length: open.prompt_length as usize, payload })
}

fn image(input: proto::ImageInput) -> ImageInput {
    ImageInput {
        clip_tokens: input.clip_tokens,
        text_length: input.text_length as usize,
        grid: Grid { columns: input.columns as usize, rows: input.rows as usize },
        steps: input.steps as usize,
        guidance: input.guidance,
        seed: input.seed,
        noise_index: input.noise_index as usize,
    }
}

fn generate(rules: Option<proto::SamplingRules>) -> Result<Payload, Status> {
    let Some(rules) = rules else { return Ok(Payload::Generate { rules: SamplingRules::default(), grammar: None }) };
    let logprobs = match rules.logprobs() {
        LogprobKind::None => Logprobs::None,
        LogprobKind::Raw => Logprobs::Raw,
        LogprobKind::Processed => Logprobs::Processed,
    };
    let (request, choices) = ((rules.request != 0).then_some(rules.request), rules.choices as usize);
    Ok(Payload::Generate {
        grammar: rules.grammar.map(grammar).transpose()?.map(|grammar| Constraint { grammar, request, choices }),
        rules: SamplingRules {
            logit_bias: rules.logit_bias.into_iter().collect(),
            repetition_penalty: rules.repetition_penalty,
            frequency_penalty: rules.frequency_penalty,
            frequency_by_share: rules.frequency_by_share,
            presence_penalty: rules.presence_penalty,
            min_tokens: rules.min_tokens as usize,
            end_tokens: rules.end_tokens,
            temperature: rules.temperature,
            top_k: rules.top_k as usize,
            top_p: rules.top_p,
            min_p: rules.min_p,
            typical_p: rules.typical_p,
            seed: rules.seed,
            logprobs,
            alternatives: rules.alternatives as usize,
        },
    })
}

pub fn grammar(grammar: proto::Grammar) -> Result<Grammar, Status> {
    match grammar.kind {
        Some(Kind::JsonSchema(source)) => Ok(Grammar::JsonSchema(source)),
        Some(Kind::Regex(source)) => Ok(Grammar::Regex(source)),
        Some(Kind::Lark(source)) => Ok(Grammar::Lark(source)),
        None => Err(grammar_status(Error::Invalid("it is empty".into()))),
    }
}

pub fn grammar_status(error: Error) -> Status {
    match error {
        _ if error.is_passing() => Status::resource_exhausted(error.to_string()),
        _ => Status::invalid_argument(error.to_string()),
    }
}

pub fn result(SequenceResult { sequence, output }: SequenceResult) -> proto::SequenceResult {
    match output {
        Output::Tokens { sampled, prompt_scores, draft, halt, host_time } => proto::SequenceResult {
            sequence,
            tokens: sampled.iter().map(scored_token).collect(),
            prompt_scores: prompt_scores.iter().map(scored_token).collect(),
            deferred: halt == Some(Halt::Deferred),
            error: if let Some(Halt::Failed(error)) = halt { error } else { String::new() },
            offer: draft,
            row: Vec::new(),
            pixels: Vec::new(),
            host_micros: host_time.as_micros().try_into().unwrap_or(u32::MAX),
        },
        Output::Row(Ok(row)) => proto::SequenceResult { sequence, row, ..proto::SequenceResult::default() },
        Output::Stage(Ok(pixels)) => proto::SequenceResult { sequence, pixels, ..Default::default() },
        Output::Row(Err(error)) | Output::Stage(Err(error)) => {
            proto::SequenceResult { sequence, error, ..Default::default() }
        }
    }
}

fn scored_token(choice: &ScoredToken) -> proto::ScoredToken {
    let alternatives = choice.alternatives().iter().map(|&(id, logprob)| proto::Alternative { id, logprob });
    proto::ScoredToken { id: choice.token, logprob: choice.logprob, alternatives: alternatives.collect() }
}

pub fn cost(StepCost { base, token, attention }: StepCost) -> proto::StepCost {
    proto::StepCost { base_seconds: base, token_seconds: token, attention_seconds: attention }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The flat fields differ from the payload's, to show which were read.
    fn payload(task: Option<Option<Task>>, runner: RunnerType) -> Result<Payload, tonic::Code> {
        let rules = Some(proto::SamplingRules { seed: 1, ..Default::default() });
        let payload = task.map(|task| proto::Payload { task, token_output: None });
        let open = proto::Open { rules, second_segment: Some(1), payload, ..Default::default() };
        new_sequence(open, runner).map(|new| new.payload).map_err(|status| status.code())
    }

    fn generating() -> Option<Task> {
        Some(Task::Generate(proto::SamplingRules { seed: 2, ..Default::default() }))
    }

    fn encoding() -> Option<Task> {
        Some(Task::Encode(proto::EncodeInput { second_segment: Some(2) }))
    }

    #[test]
    fn the_flat_fields_are_read_only_without_a_payload() {
        for (task, seed) in [(None, 1), (Some(generating()), 2)] {
            assert!(
                matches!(payload(task, RunnerType::Generate), Ok(Payload::Generate { rules, .. }) if rules.seed == seed)
            );
        }
        for (task, at) in [(None, 1), (Some(encoding()), 2)] {
            assert!(
                matches!(payload(task, RunnerType::Encode), Ok(Payload::Encode { second_segment, .. }) if second_segment == Some(at))
            );
        }
    }

    #[test]
    fn a_payload_of_another_task_or_of_an_unknown_one_is_refused() {
        for (task, runner) in
            [(encoding(), RunnerType::Generate), (generating(), RunnerType::Encode), (None, RunnerType::Generate)]
        {
            assert_eq!(payload(Some(task), runner).err(), Some(tonic::Code::InvalidArgument));
        }
    }
}

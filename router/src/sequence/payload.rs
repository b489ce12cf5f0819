//! The part of a sequence that depends on its task. It is sealed here in its wire form, and only a shard opens it.

use std::sync::Arc;

use prost::Message;
use shardfleet_proto::shard::{
    self, EncodeInput, Group, ImageInput, SamplingRules, TokenOutput, grammar, payload::Task,
};

use super::sampling::{Grammar, LogprobKind, SamplingParams};

#[derive(Clone)]
pub(crate) struct Payload(Kind);

#[derive(Clone)]
enum Kind {
    /// The choices of a request share their rules, which a grammar can make large, and differ in their seed.
    Generate { rules: Arc<SamplingRules>, seed: u64 },
    /// One that no other sequence shares.
    Plain(Arc<shard::Payload>),
}

/// The least work that shows that a group can serve.
pub(crate) struct Probe {
    pub payload: Payload,
    /// Whether it samples a token.
    pub sample: bool,
    pub stages: u32,
}

impl Payload {
    pub fn generate(params: SamplingParams) -> Self {
        Self(Kind::Generate { seed: params.seed, rules: Arc::new(params.into()) })
    }

    /// `second_segment` is where the second text of a pair starts.
    pub fn encode(second_segment: Option<u32>, token_output: Option<TokenOutput>) -> Self {
        shard::Payload { task: Some(Task::Encode(EncodeInput { second_segment })), token_output }.into()
    }

    /// Whether its row has a length that only its task knows.
    pub fn has_token_output(&self) -> bool {
        matches!(&self.0, Kind::Plain(payload) if payload.token_output.is_some())
    }

    /// With its number of stages: one encodes the prompt, one is each denoising step, and one decodes.
    pub fn image(input: ImageInput) -> (Self, u32) {
        let stages = input.steps + 2;
        (Task::Image(input).into(), stages)
    }

    pub fn probe(group: &Group) -> Probe {
        if group.makes_images {
            let tiny = ImageInput {
                clip_tokens: vec![0],
                text_length: 1,
                columns: 1,
                rows: 1,
                steps: 1,
                ..Default::default()
            };
            let (payload, stages) = Self::image(tiny);
            return Probe { payload, sample: false, stages };
        }
        let sample = group.row_width == 0;
        Probe {
            payload: if sample { Self::generate(SamplingParams::GREEDY) } else { Self::encode(None, None) },
            sample,
            stages: 1,
        }
    }

    /// The same for another choice of the request.
    pub fn with_seed(&self, seed: u64) -> Self {
        match &self.0 {
            Kind::Generate { rules, .. } => Self(Kind::Generate { rules: rules.clone(), seed }),
            Kind::Plain(_) => self.clone(),
        }
    }

    /// The bytes that it adds to a step's message.
    pub fn wire_len(&self) -> usize {
        match &self.0 {
            Kind::Generate { rules, .. } => rules.encoded_len(),
            Kind::Plain(payload) => payload.encoded_len(),
        }
    }

    pub fn to_wire(&self) -> shard::Payload {
        match &self.0 {
            Kind::Generate { rules, seed } => {
                let task = Task::Generate(SamplingRules { seed: *seed, ..SamplingRules::clone(rules) });
                shard::Payload { task: Some(task), token_output: None }
            }
            Kind::Plain(payload) => shard::Payload::clone(payload),
        }
    }

    /// The fields `rules` and `second_segment`, for routers and shards that know no `payload`.
    pub fn flatten(payload: shard::Payload) -> (Option<SamplingRules>, Option<u32>) {
        match payload.task {
            Some(Task::Generate(rules)) => (Some(rules), None),
            Some(Task::Encode(input)) => (Some(SamplingRules::default()), input.second_segment),
            Some(Task::Image(_)) | None => (None, None),
        }
    }
}

impl From<Task> for Payload {
    fn from(task: Task) -> Self {
        shard::Payload { task: Some(task), token_output: None }.into()
    }
}

impl From<shard::Payload> for Payload {
    fn from(payload: shard::Payload) -> Self {
        Self(Kind::Plain(Arc::new(payload)))
    }
}

impl From<SamplingParams> for SamplingRules {
    fn from(params: SamplingParams) -> Self {
        let logprobs = match params.logprobs {
            LogprobKind::None => shard::LogprobKind::None,
            LogprobKind::Raw => shard::LogprobKind::Raw,
            LogprobKind::Processed => shard::LogprobKind::Processed,
        };
        let (choices, request) = if params.grammar.is_some() { (params.choices, rand::random()) } else { (0, 0) };
        Self {
            logit_bias: params.logit_bias,
            repetition_penalty: params.repetition_penalty,
            frequency_penalty: params.frequency_penalty,
            frequency_by_share: params.frequency_by_share,
            presence_penalty: params.presence_penalty,
            min_tokens: params.min_tokens,
            end_tokens: params.end_tokens,
            temperature: params.temperature,
            top_k: params.top_k,
            top_p: params.top_p,
            min_p: params.min_p,
            typical_p: params.typical_p,
            seed: params.seed,
            logprobs: logprobs.into(),
            alternatives: params.alternatives,
            grammar: params.grammar.map(Into::into),
            choices,
            request,
        }
    }
}

impl From<Grammar> for shard::Grammar {
    fn from(grammar: Grammar) -> Self {
        let kind = match grammar {
            Grammar::JsonSchema(schema) => grammar::Kind::JsonSchema(schema),
            Grammar::Regex(pattern) => grammar::Kind::Regex(pattern),
            Grammar::Lark(source) => grammar::Kind::Lark(source),
        };
        Self { kind: Some(kind) }
    }
}

//! The request fields that chat and completions share, vLLM's extras among them.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::Number;

use crate::{
    api::body::{Body, Unsupported},
    error::Error,
    request::{Draft, Names, Sampling, Scoring, Stopping, TextRules},
};

const UNSUPPORTED: &[Unsupported] = &[
    ("n", &["1"]),
    ("best_of", &["1"]),
    ("response_format", &[r#"{"type":"text"}"#]),
    ("structured_outputs", &["{}"]),
    ("grammar", &[]),
    ("guided_json", &[]),
    ("guided_regex", &[]),
    ("guided_choice", &[]),
    ("guided_grammar", &[]),
    ("use_beam_search", &["false"]),
    ("prompt_logprobs", &[]),
    ("allowed_token_ids", &[]),
    ("bad_words", &["[]"]),
    ("truncate_prompt_tokens", &[]),
    ("priority", &["0"]),
    ("cache_salt", &[]),
    ("stream_options.continuous_usage_stats", &["false"]),
];

#[derive(Deserialize)]
pub(super) struct Fields {
    pub model: Option<String>,
    stream: Option<bool>,
    stream_options: Option<StreamOptions>,
    return_token_ids: Option<bool>,
    max_tokens: Option<i64>,
    max_completion_tokens: Option<i64>,
    min_tokens: Option<i64>,
    ignore_eos: Option<bool>,
    stop: Option<Stop>,
    stop_token_ids: Option<Vec<u32>>,
    include_stop_str_in_output: Option<bool>,
    skip_special_tokens: Option<bool>,
    temperature: Option<f64>,
    top_k: Option<i64>,
    top_p: Option<f64>,
    min_p: Option<f64>,
    typical_p: Option<f64>,
    repetition_penalty: Option<f64>,
    frequency_penalty: Option<f64>,
    presence_penalty: Option<f64>,
    logit_bias: Option<BTreeMap<String, f64>>,
    seed: Option<Number>,
}

#[derive(Deserialize)]
struct StreamOptions {
    include_usage: Option<bool>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a string or a list of strings")]
enum Stop {
    One(String),
    Many(Vec<String>),
}

/// How the client wants its reply.
#[derive(Clone, Copy)]
pub(super) struct Delivery {
    pub stream: bool,
    pub include_usage: bool,
    pub token_ids: bool,
}

impl Fields {
    pub fn parse(body: &Body) -> Result<Self, Error> {
        body.refuse(UNSUPPORTED)?;
        body.parse()
    }

    pub fn delivery(&self) -> Delivery {
        Delivery {
            stream: self.stream == Some(true),
            include_usage: self.stream_options.as_ref().is_some_and(|options| options.include_usage == Some(true)),
            token_ids: self.return_token_ids == Some(true),
        }
    }

    /// `prompt` and `alternatives` are the route's names for those fields.
    pub fn draft(self, prompt: &'static str, alternatives: &'static str, scoring: Scoring) -> Result<Draft, Error> {
        let max_tokens = if self.max_completion_tokens.is_some() { "max_completion_tokens" } else { "max_tokens" };
        let stop = match self.stop {
            Some(Stop::One(stop)) => vec![stop],
            Some(Stop::Many(stops)) => stops,
            None => Vec::new(),
        };
        let sampling = Sampling {
            temperature: self.temperature,
            top_k: self.top_k,
            top_p: self.top_p,
            min_p: self.min_p,
            typical_p: self.typical_p,
            repetition_penalty: self.repetition_penalty,
            frequency_penalty: self.frequency_penalty,
            frequency_by_share: false,
            presence_penalty: self.presence_penalty,
            logit_bias: self.logit_bias.into_iter().flatten().map(bias).collect::<Result<_, _>>()?,
            seed: self.seed.map(seed).transpose()?,
        };
        let stopping = Stopping {
            max_tokens: self.max_completion_tokens.or(self.max_tokens),
            default_max_tokens: None,
            min_tokens: self.min_tokens,
            ignore_eos: self.ignore_eos == Some(true),
            stop_token_ids: self.stop_token_ids.unwrap_or_default(),
            text: TextRules {
                stop,
                keep_stop: self.include_stop_str_in_output == Some(true),
                keep_special_tokens: self.skip_special_tokens == Some(false),
            },
        };
        Ok(Draft { names: Names { prompt, max_tokens, alternatives }, truncate: None, sampling, stopping, scoring })
    }
}

fn bias((key, bias): (String, f64)) -> Result<(u32, f64), Error> {
    let id = key.parse().map_err(|_| Error::invalid("logit_bias", "has a key that is not a token id"))?;
    Ok((id, bias))
}

/// OpenAI's seeds are signed and TGI's are not; either is 64 bits.
fn seed(given: Number) -> Result<u64, Error> {
    let seed = given.as_u64().or(given.as_i64().map(i64::cast_unsigned));
    seed.ok_or_else(|| Error::invalid("seed", format!("must be an integer of 64 bits, but is {given}")))
}

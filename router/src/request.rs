//! The one request type. Each API fills in a [`Draft`]; only [`Draft::validate`] makes what an engine accepts.
//!
//! Numbers arrive in wide types, so that a value out of range is reported here by name instead of being rounded,
//! wrapped or handed to a shard.

use std::{collections::BTreeMap, fmt::Display, ops::RangeInclusive, sync::Arc};

use shardfleet_proto::shard::{Group, LogprobKind, SamplingRules};
use shardfleet_tokenizer::Input;

use crate::error::Error;

pub(crate) const MAX_STOP_STRINGS: usize = 64;
const MAX_STOP_BYTES: usize = 1024;
const MAX_STOP_TOKENS: usize = 256;
/// A temperature or `top_p` below this is greedy. Dividing logits by less could overflow them.
const NEARLY_ZERO: f32 = 1e-5;
const MAX_TEMPERATURE: f64 = 1000.0;
const REPETITION_PENALTIES: RangeInclusive<f64> = 0.001..=1000.0;

pub(crate) enum Prompt {
    Encode(Input),
    Tokens(Vec<u32>),
}

/// What one API calls the fields whose names differ, for error messages.
#[derive(Clone, Copy)]
pub(crate) struct Names {
    pub prompt: &'static str,
    pub max_tokens: &'static str,
    pub alternatives: &'static str,
}

/// A request, apart from its prompt, as the client gave it.
pub(crate) struct Draft {
    pub names: Names,
    /// Keeps only this many of the prompt's last tokens.
    pub truncate: Option<i64>,
    pub sampling: Sampling,
    pub stopping: Stopping,
    pub scoring: Scoring,
}

/// An absent value is neutral.
#[derive(Default)]
pub(crate) struct Sampling {
    pub temperature: Option<f64>,
    pub top_k: Option<i64>,
    pub top_p: Option<f64>,
    pub min_p: Option<f64>,
    pub typical_p: Option<f64>,
    pub repetition_penalty: Option<f64>,
    pub frequency_penalty: Option<f64>,
    pub frequency_by_share: bool,
    pub presence_penalty: Option<f64>,
    pub logit_bias: BTreeMap<u32, f64>,
    pub seed: Option<u64>,
}

#[derive(Default)]
pub(crate) struct Stopping {
    pub max_tokens: Option<i64>,
    /// The limit when none is given, if the context has that much room.
    pub default_max_tokens: Option<usize>,
    pub min_tokens: Option<i64>,
    pub ignore_eos: bool,
    pub stop_token_ids: Vec<u32>,
    pub text: TextRules,
}

/// How generated ids become text.
#[derive(Default)]
pub(crate) struct TextRules {
    pub stop: Vec<String>,
    pub keep_stop: bool,
    pub keep_special_tokens: bool,
}

#[derive(Default)]
pub(crate) struct Scoring {
    pub output: LogprobKind,
    pub prompt: bool,
    pub alternatives: Option<i64>,
}

/// A request in tokens that is safe to give to a shard of `group`.
pub(crate) struct ValidRequest {
    pub group: Arc<Group>,
    pub tokens: shardfleet_scheduler::Request,
    pub rules: SamplingRules,
}

impl Draft {
    pub fn validate(
        self,
        mut prompt: Vec<u32>,
        group: Arc<Group>,
        model_end_tokens: &[u32],
    ) -> Result<(ValidRequest, TextRules), Error> {
        let Self { names, truncate, sampling, stopping, scoring } = self;
        if let Some(keep) = truncate {
            let keep = within("truncate", keep, 1..=group.max_input_tokens.into())? as usize;
            prompt.drain(..prompt.len().saturating_sub(keep));
        }
        check_prompt(names.prompt, &prompt, &group)?;
        let max_tokens = stopping.max_tokens(names.max_tokens, prompt.len(), &group)?;
        let end_tokens = stopping.end_tokens(model_end_tokens, &group)?;
        stopping.text.check()?;
        let min_tokens = within("min_tokens", stopping.min_tokens.unwrap_or(0), 0..=max_tokens as i64)? as u32;
        let alternatives = scoring.alternatives.unwrap_or(0);
        let rules = SamplingRules {
            min_tokens,
            end_tokens: if min_tokens > 0 { end_tokens.clone() } else { Vec::new() },
            logprobs: scoring.output.into(),
            alternatives: within(names.alternatives, alternatives, 0..=group.max_alternatives.into())? as u32,
            ..sampling.rules(&group)?
        };
        let tokens = shardfleet_scheduler::Request { prompt, max_tokens, end_tokens, score_prompt: scoring.prompt };
        Ok((ValidRequest { group, tokens, rules }, stopping.text))
    }
}

impl Sampling {
    fn rules(self, group: &Group) -> Result<SamplingRules, Error> {
        let temperature = number("temperature", self.temperature.unwrap_or(1.0), 0.0..=MAX_TEMPERATURE)?;
        let top_p = number("top_p", self.top_p.unwrap_or(1.0), 0.0..=1.0)?;
        let greedy = temperature < NEARLY_ZERO || top_p < NEARLY_ZERO;
        let top_k = match self.top_k.unwrap_or(0) {
            // vLLM's clients turn the filter off with -1.
            ..-1 => return Err(Error::invalid("top_k", "must be positive, or 0 or -1 to keep every token")),
            k => u32::try_from(k).ok().filter(|&k| k < group.vocab_size).unwrap_or(0),
        };
        check_vocabulary("logit_bias", self.logit_bias.keys(), group)?;
        let biases =
            self.logit_bias.into_iter().map(|(id, bias)| Ok((id, number("logit_bias", bias, -100.0..=100.0)?)));
        Ok(SamplingRules {
            logit_bias: biases.collect::<Result<_, Error>>()?,
            repetition_penalty: number(
                "repetition_penalty",
                self.repetition_penalty.unwrap_or(1.0),
                REPETITION_PENALTIES,
            )?,
            frequency_penalty: number("frequency_penalty", self.frequency_penalty.unwrap_or(0.0), -2.0..=2.0)?,
            frequency_by_share: self.frequency_by_share,
            presence_penalty: number("presence_penalty", self.presence_penalty.unwrap_or(0.0), -2.0..=2.0)?,
            temperature: if greedy { 0.0 } else { temperature },
            top_k,
            top_p: if greedy { 1.0 } else { top_p },
            min_p: number("min_p", self.min_p.unwrap_or(0.0), 0.0..=1.0)?,
            typical_p: number("typical_p", self.typical_p.unwrap_or(1.0), 0.0..=1.0)?.max(NEARLY_ZERO),
            // Within 53 bits, so that a JavaScript client can send the reported seed back.
            seed: self.seed.unwrap_or_else(|| rand::random::<u64>() >> 11),
            ..SamplingRules::default()
        })
    }
}

impl Stopping {
    fn max_tokens(&self, field: &str, prompt_tokens: usize, group: &Group) -> Result<usize, Error> {
        let total = group.max_total_tokens as usize;
        let room = total - prompt_tokens;
        let Some(given) = self.max_tokens else { return Ok(self.default_max_tokens.unwrap_or(room).min(room)) };
        match usize::try_from(given) {
            Ok(given) if given <= room => Ok(given),
            Ok(given) => Err(Error::invalid(
                field,
                format!(
                    "is {given} and the prompt has {prompt_tokens} tokens, {} in all, but at most {total} are allowed: \
                     ask for at most {room}, or shorten the prompt",
                    given + prompt_tokens
                ),
            )),
            Err(_) => Err(Error::invalid(field, format!("must be from 0 to {room}, but is {given}"))),
        }
    }

    fn end_tokens(&self, of_model: &[u32], group: &Group) -> Result<Vec<u32>, Error> {
        at_most("stop_token_ids", self.stop_token_ids.len(), MAX_STOP_TOKENS, "entries")?;
        check_vocabulary("stop_token_ids", &self.stop_token_ids, group)?;
        let of_model = of_model.iter().filter(|&&id| !self.ignore_eos && id < group.vocab_size);
        Ok(of_model.chain(&self.stop_token_ids).copied().collect())
    }
}

impl TextRules {
    fn check(&self) -> Result<(), Error> {
        at_most("stop", self.stop.len(), MAX_STOP_STRINGS, "strings")?;
        self.stop.iter().try_for_each(|stop| match stop.len() {
            0 => Err(Error::invalid("stop", "has an empty string, which would end every reply at once")),
            length => at_most("stop", length, MAX_STOP_BYTES, "bytes in one string"),
        })
    }
}

fn check_prompt(field: &str, prompt: &[u32], group: &Group) -> Result<(), Error> {
    if prompt.is_empty() {
        return Err(Error::invalid(field, "has no tokens, but at least 1 is needed"));
    }
    at_most(field, prompt.len(), group.max_input_tokens as usize, "tokens")?;
    check_vocabulary(field, prompt, group)
}

fn check_vocabulary<'a>(field: &str, ids: impl IntoIterator<Item = &'a u32>, group: &Group) -> Result<(), Error> {
    let size = group.vocab_size;
    match ids.into_iter().find(|&&id| id >= size) {
        Some(id) => Err(Error::invalid(field, format!("has the token id {id}, but this model's ids are below {size}"))),
        None => Ok(()),
    }
}

fn at_most(field: &str, given: usize, allowed: usize, unit: &str) -> Result<(), Error> {
    if given > allowed {
        return Err(Error::invalid(field, format!("has {given} {unit}, but at most {allowed} are allowed")));
    }
    Ok(())
}

/// No range contains NaN, so it is refused too.
fn within<T: PartialOrd + Display>(field: &str, value: T, range: RangeInclusive<T>) -> Result<T, Error> {
    if range.contains(&value) {
        return Ok(value);
    }
    Err(Error::invalid(field, format!("must be from {} to {}, but is {value}", range.start(), range.end())))
}

/// Denormal values become 0: they mean nothing here, and some processors are slow on them.
fn number(field: &str, value: f64, range: RangeInclusive<f64>) -> Result<f32, Error> {
    let value = within(field, value, range)? as f32;
    Ok(if value.is_normal() { value } else { 0.0 })
}

#[cfg(test)]
mod tests {
    use proptest::{
        prelude::*,
        sample::select,
        test_runner::{Config, RngSeed},
    };

    use super::*;

    fn awkward() -> impl Strategy<Value = Option<f64>> {
        let values = &[f64::NAN, f64::INFINITY, -1e300, 1e300, 5e-324, 1e-40, 1e-20, -0.0, 0.0, 0.5, 1.0][..];
        prop::option::weighted(0.3, select(values))
    }

    proptest! {
        #![proptest_config(Config { cases: 2000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

        #[test]
        fn only_tame_numbers_reach_a_shard(values in prop::array::uniform8(awkward()), top_k: i64) {
            let [temperature, top_p, min_p, typical_p, repetition_penalty, frequency_penalty, presence_penalty, bias] = values;
            let sampling = Sampling {
                temperature, top_p, min_p, typical_p, repetition_penalty, frequency_penalty, presence_penalty,
                top_k: Some(top_k.max(-2)),
                logit_bias: bias.map(|bias| (3, bias)).into_iter().collect(),
                ..Sampling::default()
            };
            if let Ok(rules) = sampling.rules(&Group { vocab_size: 100, ..Group::default() }) {
                let may_be_zero = [rules.temperature, rules.min_p, rules.frequency_penalty, rules.presence_penalty];
                prop_assert!(may_be_zero.iter().chain(rules.logit_bias.values()).all(|x| *x == 0.0 || x.is_normal()));
                prop_assert!([rules.top_p, rules.typical_p, rules.repetition_penalty].iter().all(|&x| x >= NEARLY_ZERO));
                prop_assert!(rules.temperature == 0.0 || (1e4 / rules.repetition_penalty / rules.temperature).is_finite());
                prop_assert!(rules.top_k < 100);
            }
        }
    }
}

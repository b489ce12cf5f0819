//! How tokens are chosen: as a client asks for it, and validated.
//!
//! Numbers arrive in wide types, so that a value out of range is reported by name instead of being rounded, wrapped or
//! handed to a shard.

use std::{collections::BTreeMap, ops::RangeInclusive};

use crate::{
    error::Error,
    validate::{check_vocabulary, within},
};

/// A temperature or `top_p` below this is greedy. Dividing logits by less could overflow them.
const NEARLY_ZERO: f32 = 1e-5;
const MAX_TEMPERATURE: f64 = 1000.0;
const REPETITION_PENALTIES: RangeInclusive<f64> = 0.001..=1000.0;

/// An absent value is the model's default if `model_defaults` is set and it has one, and otherwise neutral.
#[derive(Default)]
pub(crate) struct SamplingOptions {
    pub model_defaults: bool,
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

/// Validated. `SamplingRules` in `shard.proto` says what each field does, and in which order.
pub(crate) struct SamplingParams {
    pub logit_bias: BTreeMap<u32, f32>,
    pub repetition_penalty: f32,
    pub frequency_penalty: f32,
    pub frequency_by_share: bool,
    pub presence_penalty: f32,
    pub min_tokens: u32,
    pub end_tokens: Vec<u32>,
    pub grammar: Option<Grammar>,
    /// The request's sequences, over all its prompts.
    pub choices: u32,
    pub temperature: f32,
    pub top_k: u32,
    pub top_p: f32,
    pub min_p: f32,
    pub typical_p: f32,
    pub seed: u64,
    pub logprobs: LogprobKind,
    pub alternatives: u32,
}

impl SamplingParams {
    /// With every rule turned off.
    pub const GREEDY: Self = Self {
        logit_bias: BTreeMap::new(),
        repetition_penalty: 1.0,
        frequency_penalty: 0.0,
        frequency_by_share: false,
        presence_penalty: 0.0,
        min_tokens: 0,
        end_tokens: Vec::new(),
        grammar: None,
        choices: 1,
        temperature: 0.0,
        top_k: 0,
        top_p: 1.0,
        min_p: 0.0,
        typical_p: 1.0,
        seed: 0,
        logprobs: LogprobKind::None,
        alternatives: 0,
    };
}

/// The texts that a sequence may generate.
#[derive(Clone)]
pub(crate) enum Grammar {
    JsonSchema(String),
    Regex(String),
    Lark(String),
}

/// Which distribution a log-probability is taken from.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum LogprobKind {
    #[default]
    None,
    /// The model's own, as OpenAI reports.
    Raw,
    /// The one sampled from, after every rule, as TGI reports.
    Processed,
}

impl SamplingOptions {
    pub fn validate(&self, vocab_size: u32) -> Result<SamplingParams, Error> {
        let temperature = number("temperature", self.temperature.unwrap_or(1.0), 0.0..=MAX_TEMPERATURE)?;
        let top_p = number("top_p", self.top_p.unwrap_or(1.0), 0.0..=1.0)?;
        let greedy = temperature < NEARLY_ZERO || top_p < NEARLY_ZERO;
        let top_k = match self.top_k.unwrap_or(0) {
            // vLLM's clients turn the filter off with -1.
            ..-1 => return Err(Error::invalid("top_k", "must be positive, or 0 or -1 to keep every token")),
            k => u32::try_from(k).ok().filter(|&k| k < vocab_size).unwrap_or(0),
        };
        check_vocabulary("logit_bias", self.logit_bias.keys(), vocab_size)?;
        let biases = self.logit_bias.iter().map(|(&id, &bias)| Ok((id, number("logit_bias", bias, -100.0..=100.0)?)));
        Ok(SamplingParams {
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
            seed: self.seed.unwrap_or_default(),
            ..SamplingParams::GREEDY
        })
    }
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
            let sampling = SamplingOptions {
                temperature, top_p, min_p, typical_p, repetition_penalty, frequency_penalty, presence_penalty,
                top_k: Some(top_k.max(-2)),
                logit_bias: bias.map(|bias| (3, bias)).into_iter().collect(),
                ..SamplingOptions::default()
            };
            if let Ok(rules) = sampling.validate(100) {
                let may_be_zero = [rules.temperature, rules.min_p, rules.frequency_penalty, rules.presence_penalty];
                prop_assert!(may_be_zero.iter().chain(rules.logit_bias.values()).all(|x| *x == 0.0 || x.is_normal()));
                prop_assert!([rules.top_p, rules.typical_p, rules.repetition_penalty].iter().all(|&x| x >= NEARLY_ZERO));
                prop_assert!(rules.temperature == 0.0 || (1e4 / rules.repetition_penalty / rules.temperature).is_finite());
                prop_assert!(rules.top_k < 100);
            }
        }
    }
}

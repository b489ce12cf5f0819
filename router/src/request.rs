//! The one request to generate. Each API fills in a [`Draft`], and [`Draft::validate`] makes what an engine accepts.
//!
//! Numbers arrive in wide types, so that a value out of range is reported here by name instead of being rounded,
//! wrapped or handed to a shard.

use std::{collections::BTreeMap, fmt::Display, ops::RangeInclusive, sync::Arc};

use prost::Message;
use shardfleet_proto::shard::{Grammar, Group, LogprobKind, SamplingRules};
use shardfleet_scheduler::Request;

use crate::{chat::Conversation, constraint::Constraint, error::Error};

const MAX_STOP_BYTES: usize = 1024;
const MAX_STOP_TOKENS: usize = 256;
const MAX_CHOICES: i64 = 128;
/// Prompts times choices.
const MAX_SEQUENCES: usize = 1024;
/// Of the grammar and the biases, times the sequences. Each sequence takes a copy to the shards, in one step's message.
const MAX_RULE_BYTES: usize = 16 << 20;
const MAX_SALT_BYTES: usize = 1024;
/// A priority beyond this counts as this, which bounds how many requests can pass another.
const MAX_PRIORITY: i64 = 1000;
/// A temperature or `top_p` below this is greedy. Dividing logits by less could overflow them.
const NEARLY_ZERO: f32 = 1e-5;
const MAX_TEMPERATURE: f64 = 1000.0;
const REPETITION_PENALTIES: RangeInclusive<f64> = 0.001..=1000.0;

/// The limits on one request that an operator may change.
#[derive(Clone, Copy, Debug)]
pub struct RequestLimits {
    pub max_best_of: usize,
    pub max_stop_sequences: usize,
    /// Alternatives beside a scored token. The shards have a limit too.
    pub max_top_n_tokens: usize,
    /// Prompts in a list.
    pub max_client_batch_size: usize,
    /// Inputs in one request to an encoder.
    pub max_encoder_inputs: usize,
    /// Whether an encoder's inputs are cut to its limit where a request does not say.
    pub auto_truncate: bool,
    /// Threads for the routes that tokenize and detokenize.
    pub validation_workers: usize,
    /// Whether structured output and forced tool calls are served.
    pub grammars: bool,
}

impl Default for RequestLimits {
    fn default() -> Self {
        Self {
            max_best_of: 16,
            max_stop_sequences: 64,
            max_top_n_tokens: 20,
            max_client_batch_size: 256,
            max_encoder_inputs: 2048,
            auto_truncate: false,
            validation_workers: 2,
            grammars: true,
        }
    }
}

pub(crate) enum Prompt {
    Text { text: String, add_special_tokens: bool },
    Chat(Box<Conversation>),
    Tokens(Vec<u32>),
}

/// What one API calls the fields whose names differ, for error messages.
#[derive(Clone, Copy)]
pub(crate) struct Names {
    pub prompt: &'static str,
    pub max_tokens: &'static str,
    pub alternatives: &'static str,
    pub truncate: &'static str,
}

/// A request, apart from its prompts, as the client gave it.
pub(crate) struct Draft {
    pub names: Names,
    /// Keeps only this many of a prompt's last tokens, or with -1 as many as leave room for the reply.
    pub truncate: Option<i64>,
    pub choices: Choices,
    pub sampling: Sampling,
    pub constraint: Option<Constraint>,
    pub stopping: Stopping,
    pub scoring: Scoring,
    pub priority: i64,
    pub cache_salt: String,
}

/// How many replies each prompt gets.
#[derive(Clone, Copy, Default)]
pub(crate) struct Choices {
    pub n: Option<i64>,
    /// Generates this many, and returns the `n` with the highest mean log-probability, best first.
    pub best_of: Option<i64>,
    pub streamed: bool,
}

/// Validated [`Choices`].
#[derive(Clone, Copy)]
pub(crate) struct Fan {
    pub generated: usize,
    pub returned: usize,
    pub ranked: bool,
}

/// An absent value is the model's default if `model_defaults` is set and it has one, and otherwise neutral.
#[derive(Default)]
pub(crate) struct Sampling {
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
    pub tokens: Request,
    /// For an encoder, where the second text of a pair starts.
    pub second_segment: Option<u32>,
    /// Shared by the choices of a request, which differ only in `seed`.
    pub rules: Arc<SamplingRules>,
    pub seed: u64,
    /// The field to blame if the grammar fails on the way.
    pub grammar_field: &'static str,
}

/// What a request is checked against.
pub(crate) struct Bounds<'a> {
    pub group: Arc<Group>,
    pub limits: RequestLimits,
    pub end_tokens: &'a [u32],
    /// Stands for the caller's key.
    pub owner: u64,
    /// Only requests with the same one share cached prefixes.
    pub cache_owner: u64,
}

impl Draft {
    pub fn fan(&self, prompts: usize, limits: &RequestLimits) -> Result<Fan, Error> {
        let Choices { n, best_of, streamed } = self.choices;
        at_most(self.names.prompt, prompts, limits.max_client_batch_size, "prompts")?;
        let most = MAX_CHOICES.min(limits.max_best_of.try_into().unwrap_or(MAX_CHOICES));
        let best_of = best_of.map(|given| within("best_of", given, 1..=most)).transpose()?.filter(|&given| given > 1);
        let returned = within("n", n.unwrap_or(1), 1..=MAX_CHOICES)?;
        let generated = within("best_of", best_of.unwrap_or(returned), returned..=MAX_CHOICES)? as usize;
        if streamed && best_of.is_some() {
            return Err(Error::invalid("best_of", "cannot be above 1 in a stream: the best is known only at the end"));
        }
        at_most(self.names.prompt, prompts * generated, MAX_SEQUENCES, "choices over all its prompts")?;
        Ok(Fan { generated, returned: returned as usize, ranked: best_of.is_some() })
    }

    /// One request for each choice of each prompt, in that order. `grammar` comes with the field that it was given in.
    pub fn validate(
        &self,
        prompts: Vec<Vec<u32>>,
        fan: Fan,
        grammar: Option<(&'static str, Grammar)>,
        Bounds { group, limits, end_tokens, owner, cache_owner }: Bounds,
    ) -> Result<Vec<ValidRequest>, Error> {
        let Self { names, stopping, scoring, .. } = self;
        let (grammar_field, grammar) = grammar.unzip();
        // Only an end token can follow a finished grammar.
        let of_model = if stopping.ignore_eos && grammar.is_none() { &[] } else { end_tokens };
        let end_tokens = stopping.end_tokens(of_model, &group)?;
        stopping.text.check(limits.max_stop_sequences)?;
        at_most("cache_salt", self.cache_salt.len(), MAX_SALT_BYTES, "bytes")?;
        let prompts = prompts.into_iter().map(|prompt| self.tokens(prompt, &end_tokens, &group, (owner, cache_owner)));
        let prompts = prompts.collect::<Result<Vec<_>, _>>()?;
        let room = prompts.iter().map(|tokens| tokens.max_tokens).min().unwrap_or(0);
        let min_tokens = within("min_tokens", stopping.min_tokens.unwrap_or(0), 0..=room as i64)? as u32;
        if min_tokens > 0
            && let Some(field) = grammar_field
        {
            return Err(Error::invalid("min_tokens", format!("cannot be used with `{field}`, which may end sooner")));
        }
        let most_alternatives = (group.max_alternatives as usize).min(limits.max_top_n_tokens) as i64;
        let unscored = scoring.output == LogprobKind::None;
        let rules = Arc::new(SamplingRules {
            min_tokens,
            end_tokens: if min_tokens > 0 || grammar.is_some() { end_tokens } else { Vec::new() },
            logprobs: if fan.ranked && unscored { LogprobKind::Raw } else { scoring.output }.into(),
            alternatives: within(names.alternatives, scoring.alternatives.unwrap_or(0), 0..=most_alternatives)? as u32,
            grammar,
            ..self.sampling.rules(&group)?
        });
        let bytes = rules.encoded_len() * prompts.len() * fan.generated;
        at_most(grammar_field.unwrap_or("logit_bias"), bytes, MAX_RULE_BYTES, "bytes over all choices")?;
        let choices = prompts.into_iter().flat_map(|tokens| std::iter::repeat_n(tokens, fan.generated).zip(0..));
        let request = |(tokens, choice)| ValidRequest {
            group: group.clone(),
            tokens,
            second_segment: None,
            rules: rules.clone(),
            seed: choice_seed(rules.seed, choice),
            grammar_field: grammar_field.unwrap_or_default(),
        };
        Ok(choices.map(request).collect())
    }

    fn tokens(
        &self,
        mut prompt: Vec<u32>,
        end_tokens: &[u32],
        group: &Group,
        (owner, cache_owner): (u64, u64),
    ) -> Result<Request, Error> {
        let longest = i64::from(group.max_input_tokens);
        let keep = match self.truncate {
            None => i64::MAX,
            Some(-1) => i64::from(group.max_total_tokens)
                .saturating_sub(self.stopping.max_tokens.unwrap_or(1))
                .clamp(1, longest),
            Some(keep) => within(self.names.truncate, keep, 1..=longest)?,
        };
        prompt.drain(..prompt.len().saturating_sub(keep as usize));
        check_prompt(self.names.prompt, &prompt, group)?;
        Ok(Request {
            max_tokens: self.stopping.max_tokens(self.names.max_tokens, prompt.len(), group)?,
            prompt,
            end_tokens: end_tokens.to_vec(),
            score_prompt: self.scoring.prompt,
            priority: self.priority.clamp(-MAX_PRIORITY, MAX_PRIORITY) as i16,
            cache_salt: format!("{cache_owner:016x}{}", self.cache_salt),
            owner,
            whole: false,
        })
    }
}

/// The first choice keeps the seed. The others land far from it, so that seeds 1 and 2 share no choice.
fn choice_seed(seed: u64, choice: u64) -> u64 {
    seed ^ (choice.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 11)
}

impl Sampling {
    pub fn rules(&self, group: &Group) -> Result<SamplingRules, Error> {
        let temperature = number("temperature", self.temperature.unwrap_or(1.0), 0.0..=MAX_TEMPERATURE)?;
        let top_p = number("top_p", self.top_p.unwrap_or(1.0), 0.0..=1.0)?;
        let greedy = temperature < NEARLY_ZERO || top_p < NEARLY_ZERO;
        let top_k = match self.top_k.unwrap_or(0) {
            // vLLM's clients turn the filter off with -1.
            ..-1 => return Err(Error::invalid("top_k", "must be positive, or 0 or -1 to keep every token")),
            k => u32::try_from(k).ok().filter(|&k| k < group.vocab_size).unwrap_or(0),
        };
        check_vocabulary("logit_bias", self.logit_bias.keys(), group)?;
        let biases = self.logit_bias.iter().map(|(&id, &bias)| Ok((id, number("logit_bias", bias, -100.0..=100.0)?)));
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
        let of_model = of_model.iter().filter(|&&id| id < group.vocab_size);
        Ok(of_model.chain(&self.stop_token_ids).copied().collect())
    }
}

impl TextRules {
    fn check(&self, most_strings: usize) -> Result<(), Error> {
        at_most("stop", self.stop.len(), most_strings, "strings")?;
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

pub(crate) fn check_vocabulary<'a>(
    field: &str,
    ids: impl IntoIterator<Item = &'a u32>,
    group: &Group,
) -> Result<(), Error> {
    vocabulary_problem(ids, group).map_or(Ok(()), |problem| Err(Error::invalid(field, problem)))
}

pub(crate) fn vocabulary_problem<'a>(ids: impl IntoIterator<Item = &'a u32>, group: &Group) -> Option<String> {
    let size = group.vocab_size;
    let id = ids.into_iter().find(|&&id| id >= size)?;
    Some(format!("has the token id {id}, but this model's ids are below {size}"))
}

pub(crate) fn at_most(field: &str, given: usize, allowed: usize, unit: &str) -> Result<(), Error> {
    if given > allowed {
        return Err(Error::invalid(field, format!("has {given} {unit}, but at most {allowed} are allowed")));
    }
    Ok(())
}

/// No range contains NaN, so it is refused too.
pub(crate) fn within<T: PartialOrd + Display>(field: &str, value: T, range: RangeInclusive<T>) -> Result<T, Error> {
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

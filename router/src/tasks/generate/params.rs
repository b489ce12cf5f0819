//! A request to generate. Each API fills in [`GenerateParams`], and [`GenerateParams::validate`] makes sequences of it.
//!
//! Numbers arrive in wide types, so that a value out of range is reported here by name instead of being rounded,
//! wrapped or handed to a shard.

use std::ops::Range;

use shardfleet_scheduler::Request;

use super::cost::{Cost, Echo, ScoreLimit};
use crate::{
    error::Error,
    memory::Reservation,
    sequence::{Grammar, Group, LogprobKind, Payload, SamplingOptions, SamplingParams, SequenceSpec},
    structured_output::Constraint,
    tasks::{RequestLimits, prompt::check_length},
    validate::{at_most, check_vocabulary, within},
};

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
/// What one API calls the fields whose names differ, for error messages.
#[derive(Clone, Copy)]
pub(crate) struct FieldNames {
    pub prompt: &'static str,
    pub max_tokens: &'static str,
    pub alternatives: &'static str,
    pub truncate: &'static str,
}

/// A request, apart from its prompts, as the client gave it.
pub(crate) struct GenerateParams {
    pub names: FieldNames,
    /// Keeps only this many of a prompt's last tokens, or with -1 as many as leave room for the reply.
    pub truncate: Option<i64>,
    pub choices: Choices,
    pub sampling: SamplingOptions,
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
pub(super) struct ChoiceCounts {
    pub generated: usize,
    pub returned: usize,
    pub ranked: bool,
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
    /// Whether a chunk has its `pieces`, in place of its `message`.
    pub in_pieces: bool,
}

#[derive(Default)]
pub(crate) struct Scoring {
    pub output: LogprobKind,
    pub prompt: bool,
    pub alternatives: Option<i64>,
    /// A scored prompt is listed, whatever this says.
    pub echo: Echo,
}

pub(super) struct Validated {
    /// One for each choice of each prompt, in that order, with its seed.
    pub sequences: Vec<(SequenceSpec, u64)>,
    pub temperature: f32,
    pub top_p: f32,
    /// The memory that it holds from now on, which has been reserved.
    pub held_bytes: usize,
    /// Present if the output is scored.
    pub score_limit: Option<ScoreLimit>,
}

/// What a request is checked against.
pub(super) struct Bounds<'a> {
    pub group: &'a Group,
    pub limits: RequestLimits,
    pub end_tokens: &'a [u32],
    /// Stands for the caller's key.
    pub owner: u64,
    /// Only requests with the same one share cached prefixes.
    pub cache_owner: u64,
    pub memory: &'a Reservation,
}

/// Prompts as tokens.
#[derive(Default)]
pub(super) struct Prompts {
    pub ids: Vec<Vec<u32>>,
    /// Of those that were given as text.
    pub bytes: usize,
    /// Of the tools, which are kept for reading calls.
    pub tool_bytes: usize,
    /// The positions of each tile of a conversation's pictures.
    pub tiles: Vec<Range<usize>>,
}

impl GenerateParams {
    pub(super) fn choice_counts(&self, prompts: usize, limits: &RequestLimits) -> Result<ChoiceCounts, Error> {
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
        Ok(ChoiceCounts { generated, returned: returned as usize, ranked: best_of.is_some() })
    }

    /// `grammar` comes with the field that it was given in.
    pub(super) fn validate(
        &self,
        Prompts { ids, bytes: prompt_bytes, tool_bytes, tiles }: Prompts,
        counts: ChoiceCounts,
        grammar: Option<(&'static str, Grammar)>,
        Bounds { group, limits, end_tokens, owner, cache_owner, memory }: Bounds,
    ) -> Result<Validated, Error> {
        let Self { names, stopping, scoring, .. } = self;
        let (grammar_field, grammar) = grammar.unzip();
        // Only an end token can follow a finished grammar.
        let of_model = if stopping.ignore_eos && grammar.is_none() { &[] } else { end_tokens };
        let end_tokens = stopping.end_tokens(of_model, group)?;
        stopping.text.check(limits.max_stop_sequences)?;
        at_most("cache_salt", self.cache_salt.len(), MAX_SALT_BYTES, "bytes")?;
        let prompts =
            ids.into_iter().map(|prompt| self.tokens((prompt, &tiles), &end_tokens, group, (owner, cache_owner)));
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
        let sampling = SamplingParams {
            min_tokens,
            end_tokens: if min_tokens > 0 || grammar.is_some() { end_tokens } else { Vec::new() },
            logprobs: if counts.ranked && unscored { LogprobKind::Raw } else { scoring.output },
            alternatives: within(names.alternatives, scoring.alternatives.unwrap_or(0), 0..=most_alternatives)? as u32,
            grammar,
            choices: (prompts.len() * counts.generated) as u32,
            ..self.sampling.validate(group.vocab_size)?
        };
        let SamplingParams { temperature, top_p, seed, alternatives, .. } = sampling;
        let payload = Payload::generate(sampling);
        let bytes = payload.wire_len() * prompts.len() * counts.generated;
        at_most(grammar_field.unwrap_or("logit_bias"), bytes, MAX_RULE_BYTES, "bytes over all choices")?;
        let (alternatives, keeps_scores) = (alternatives as usize, !unscored && !self.choices.streamed);
        let cost = Cost {
            prompts: prompts.len(),
            choices: counts.generated,
            prompt_tokens: prompts.iter().map(|request| request.prompt.len()).sum(),
            prompt_bytes,
            echo: if scoring.prompt { Echo::Listed } else { scoring.echo },
            // Without a limit of its own, a reply is usually far shorter than the context allows.
            scored_output: if keeps_scores && stopping.max_tokens.is_some() { room } else { 0 },
            alternatives,
            bytes_per_choice: payload.wire_len() + stopping.bytes(),
        };
        let score_limit = ScoreLimit::new(names.alternatives, alternatives, memory);
        let held_bytes = cost.held_bytes() + tool_bytes;
        cost.check(score_limit)?;
        memory.try_resize(memory.bytes().max(held_bytes))?;
        let choices = prompts.into_iter().flat_map(|tokens| std::iter::repeat_n(tokens, counts.generated).zip(0..));
        let sequence = |(request, choice)| {
            let seed = choice_seed(seed, choice);
            (SequenceSpec::new(group, request, payload.with_seed(seed)), seed)
        };
        let (sequences, score_limit) = (choices.map(sequence).collect(), keeps_scores.then_some(score_limit));
        Ok(Validated { sequences, temperature, top_p, held_bytes, score_limit })
    }

    fn tokens(
        &self,
        (mut prompt, tiles): (Vec<u32>, &[Range<usize>]),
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
        let cut = prompt.len().saturating_sub(keep as usize);
        // A tile stays or goes whole.
        prompt.drain(..tiles.iter().find(|tile| tile.start < cut && cut < tile.end).map_or(cut, |tile| tile.end));
        prompt.shrink_to_fit();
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
            stages: None,
            placeholders: Vec::new(),
        })
    }
}

/// The first choice keeps the seed. The others land far from it, so that seeds 1 and 2 share no choice.
fn choice_seed(seed: u64, choice: u64) -> u64 {
    seed ^ (choice.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 11)
}

impl Stopping {
    pub(super) fn limit_to(&mut self, most: u32) {
        self.max_tokens = self.max_tokens.map(|given| given.min(most.into()));
        self.default_max_tokens = Some(self.default_max_tokens.unwrap_or(usize::MAX).min(most as usize));
    }

    fn bytes(&self) -> usize {
        size_of_val(&self.stop_token_ids[..]) + self.text.stop.iter().map(String::len).sum::<usize>()
    }

    fn max_tokens(&self, field: &str, prompt_tokens: usize, group: &Group) -> Result<usize, Error> {
        let total = group.max_total_tokens as usize;
        let room = total - prompt_tokens;
        let Some(given) = self.max_tokens else { return Ok(self.default_max_tokens.unwrap_or(room).min(room)) };
        match usize::try_from(given) {
            Ok(given) if given <= room => Ok(given),
            Ok(given) => Err(Error::ContextLength {
                field: field.into(),
                context: total,
                tokens: given + prompt_tokens,
                allowed: total,
                problem: format!(
                    "is {given} and the prompt has {prompt_tokens} tokens, {} in all, but at most {total} are allowed: \
                     ask for at most {room}, or shorten the prompt",
                    given + prompt_tokens
                ),
            }),
            Err(_) => Err(Error::invalid(field, format!("must be from 0 to {room}, but is {given}"))),
        }
    }

    fn end_tokens(&self, of_model: &[u32], group: &Group) -> Result<Vec<u32>, Error> {
        at_most("stop_token_ids", self.stop_token_ids.len(), MAX_STOP_TOKENS, "entries")?;
        check_vocabulary("stop_token_ids", &self.stop_token_ids, group.vocab_size)?;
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
    check_length(field, prompt.len(), group)?;
    check_vocabulary(field, prompt, group.vocab_size)
}

//! The values that an operator gave, and the ways in which they can contradict one another.

use crate::PlanError;
use shardfleet_checkpoint::{ModelConfig, Slice};

/// Keeps every count of tokens within the 32 bits of the step protocol.
pub(crate) const MAX_BUDGET: usize = 1 << 30;
const MAX_THREADS: usize = 4096;

const INPUT: &str = "--max-input-tokens";
const TOTAL: &str = "--max-total-tokens";
const PREFILL: &str = "--max-batch-prefill-tokens";
const POOL: &str = "--max-batch-total-tokens";
const THREADS: &str = "--threads";

/// The flags that were given. What is `None` gets derived.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PlanOptions {
    pub max_input_tokens: Option<usize>,
    pub max_total_tokens: Option<usize>,
    pub max_batch_prefill_tokens: Option<usize>,
    pub max_batch_total_tokens: Option<usize>,
    pub max_batch_size: Option<usize>,
    pub num_shard: Option<usize>,
    /// Of each shard.
    pub threads: Option<usize>,
}

impl PlanOptions {
    pub(crate) fn flags(&self) -> [(&'static str, Option<usize>); 7] {
        [
            ("--num-shard", self.num_shard),
            (THREADS, self.threads),
            (INPUT, self.max_input_tokens),
            (TOTAL, self.max_total_tokens),
            (PREFILL, self.max_batch_prefill_tokens),
            (POOL, self.max_batch_total_tokens),
            ("--max-batch-size", self.max_batch_size),
        ]
    }

    /// Finds what is wrong whatever the hardware.
    pub fn check(&self, config: &ModelConfig) -> Result<(), PlanError> {
        self.contradiction(config).map_or(Ok(()), |reason| Err(PlanError::Contradiction(reason)))
    }

    fn contradiction(&self, config: &ModelConfig) -> Option<String> {
        for (flag, value) in self.flags() {
            // A request is at least one token in and one out, and an encoder's has a token at each end.
            let bounds_an_input = config.encoder.is_some() && [INPUT, PREFILL].contains(&flag);
            let least = if [TOTAL, POOL].contains(&flag) || bounds_an_input { 2 } else { 1 };
            let most = if flag == THREADS { MAX_THREADS } else { MAX_BUDGET };
            if let Some(value) = value.filter(|value| !(least..=most).contains(value)) {
                return Some(format!(
                    "{flag} must be from {least} to {most}, not {value}; leave it out to have it derived"
                ));
            }
        }
        if let Err(error) = Slice::of(config, 0, self.num_shard.unwrap_or(1)) {
            return Some(error.to_string());
        }

        let (input, total) = ((INPUT, self.max_input_tokens), (TOTAL, self.max_total_tokens));
        let (prefill, pool) = ((PREFILL, self.max_batch_prefill_tokens), (POOL, self.max_batch_total_tokens));
        let context = ("the model's context (max_position_embeddings)", Some(config.max_position_embeddings));
        let room_for_output = "a reply needs room for a token";
        let (no_later, one_step) = ("the model knows no later positions", "an encoder reads an input in one step");
        let for_encoders = [
            (input, 0, total, "they are one limit for an encoder"),
            (total, 0, context, no_later),
            (input, 0, context, no_later),
            (input, 0, prefill, one_step),
            ((TOTAL, total.1.filter(|_| input.1.is_none())), 0, prefill, one_step),
            (input, 0, pool, "the pool must hold one whole input"),
            (total, 0, pool, "the pool must hold one whole input"),
            (prefill, 0, pool, "the pool must hold the tokens of a step"),
        ];
        let for_decoders = [
            (input, 1, total, room_for_output),
            (total, 0, context, no_later),
            (input, 1, context, room_for_output),
            (total, 0, pool, "the KV pool must hold one whole request"),
            (input, 1, pool, "the KV pool must hold a prompt and a token of its reply"),
            (prefill, 0, pool, "the KV pool must hold the prompt tokens of a step"),
        ];
        let rules = if config.encoder.is_some() { &for_encoders[..] } else { &for_decoders };
        rules.iter().find_map(|&((flag, value), gap, (bound_name, bound), why)| {
            let (value, bound) = value.zip(bound).filter(|(value, bound)| value + gap > *bound)?;
            let relation = if gap == 0 { "must not exceed" } else { "must be below" };
            let raise = if bound_name == context.0 {
                String::new()
            } else {
                format!(", or {bound_name} {} or more", value + gap)
            };
            Some(format!(
                "{flag} {value} {relation} {bound_name} {bound}, since {why}: give {flag} {} or less{raise}",
                bound - gap
            ))
        })
    }
}

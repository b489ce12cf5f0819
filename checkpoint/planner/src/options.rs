//! The values that an operator gave, and the ways in which they can contradict one another.

use crate::{ImageSize, PlanError, TextEncoderDevice};
use shardfleet_checkpoint::{ModelConfig, Slice};

/// Keeps every count of tokens within the 32 bits of the step protocol.
pub(crate) const MAX_BUDGET: usize = 1 << 30;
const MAX_THREADS: usize = 4096;

pub(crate) const INPUT: &str = "--max-input-tokens";
pub(crate) const TOTAL: &str = "--max-total-tokens";
pub(crate) const PREFILL: &str = "--max-batch-prefill-tokens";
pub(crate) const POOL: &str = "--max-batch-total-tokens";
const THREADS: &str = "--threads";
pub(crate) const CONTEXT: &str = "the model's context (max_position_embeddings)";
/// Stands for `--max-total-tokens`, where `--max-input-tokens` is not given.
pub(crate) const TOTAL_ALONE: &str = "--max-total-tokens alone";

/// What a task asks of the flags.
pub(crate) struct FlagRules {
    /// Those that must be at least 2.
    pub at_least_two: &'static [&'static str],
    /// Each is a flag, the gap by which it must stay below a bound, that bound, and why.
    pub bounds: &'static [(&'static str, usize, &'static str, &'static str)],
}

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
    /// This and the next are for a pipeline.
    pub max_image_size: Option<ImageSize>,
    pub text_encoder_device: Option<TextEncoderDevice>,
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

    pub(crate) fn check_against(&self, config: &ModelConfig, rules: &FlagRules) -> Result<(), PlanError> {
        self.contradiction(config, rules).map_or(Ok(()), |reason| Err(PlanError::Contradiction(reason)))
    }

    fn contradiction(&self, config: &ModelConfig, rules: &FlagRules) -> Option<String> {
        for (flag, value) in self.flags() {
            let least = if rules.at_least_two.contains(&flag) { 2 } else { 1 };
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

        let given = |name| match name {
            CONTEXT => (CONTEXT, Some(config.max_position_embeddings)),
            TOTAL_ALONE => (TOTAL, self.max_total_tokens.filter(|_| self.max_input_tokens.is_none())),
            _ => self.flags().into_iter().find(|(flag, _)| *flag == name).expect("rules name flags"),
        };
        rules.bounds.iter().find_map(|&(flag, gap, bound, why)| {
            let ((flag, value), (bound_name, bound)) = (given(flag), given(bound));
            let (value, bound) = value.zip(bound).filter(|(value, bound)| value + gap > *bound)?;
            let relation = if gap == 0 { "must not exceed" } else { "must be below" };
            let raise = if bound_name == CONTEXT {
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

//! An encoder's budgets. It keeps nothing between steps, so they follow from the size of a step and not from memory.

use crate::{BLOCK_SIZE, Budgets, Plan, PlanOptions, advice::solved, options::MAX_BUDGET, solve::Problem};
use shardfleet_checkpoint::EncoderConfig;

/// A router has this many steps on the shards, each with blocks of its own.
const STEPS_IN_FLIGHT: usize = 2;

impl Problem<'_> {
    pub fn encoder_budgets(&self, encoder: &EncoderConfig) -> Budgets {
        let (options, (usual_step, usual_batch)) = (&self.options, self.usual_step());
        let given_pool = options.max_batch_total_tokens;
        let room = options.max_batch_prefill_tokens.or(given_pool).unwrap_or(usize::MAX);
        let input = options.max_input_tokens.or(options.max_total_tokens).unwrap_or(encoder.usual_tokens.min(room));
        let step = options.max_batch_prefill_tokens.unwrap_or(usual_step.max(input).min(room));
        let batch_size = options.max_batch_size.unwrap_or(usual_batch.min(STEPS_IN_FLIGHT * step));
        // Each text may leave most of its last block empty.
        let enough = (STEPS_IN_FLIGHT * step + (BLOCK_SIZE - 1) * batch_size).min(MAX_BUDGET);
        Budgets {
            max_input_tokens: input,
            max_total_tokens: input,
            max_batch_prefill_tokens: step,
            max_batch_total_tokens: given_pool.unwrap_or(enough).next_multiple_of(BLOCK_SIZE),
            max_batch_size: batch_size,
        }
    }

    pub fn encoder_notes(&self, encoder: &EncoderConfig, plan: &Plan) -> Vec<String> {
        let mut notes = self.notes_on_placement(plan);
        notes.push(format!("the model {}", encoder.head));
        let (input, context) = (plan.budgets.max_input_tokens, self.config.max_position_embeddings);
        if self.options.max_input_tokens.or(self.options.max_total_tokens).is_none() && input < context {
            let why =
                if input < encoder.usual_tokens { "what a step holds" } else { "the length that its files state" };
            notes.push(format!("--max-input-tokens {input}: {why}; the model has positions for {context}"));
        }
        notes
    }

    /// The same with the largest step that fits, among the halvings of its own that still hold the longest input.
    pub fn with_smaller_steps(&self) -> Option<Self> {
        let budgets = self.encoder_budgets(self.config.encoder.as_ref()?);
        let steps = std::iter::successors(Some(budgets.max_batch_prefill_tokens), |step| Some(step / 2));
        let with = |step: usize| PlanOptions {
            max_batch_prefill_tokens: Some(step),
            max_batch_size: Some(budgets.max_batch_size.min(step.div_ceil(BLOCK_SIZE))),
            max_batch_total_tokens: self.options.max_batch_total_tokens.map(|pool| pool.min(STEPS_IN_FLIGHT * step)),
            ..self.options
        };
        let smaller = steps.take_while(|&step| step >= budgets.max_input_tokens);
        smaller.map(|step| Self { options: with(step), ..*self }).find(|problem| solved(problem).is_some())
    }
}

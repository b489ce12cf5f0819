//! An encoder's budgets. It keeps nothing between steps, so they follow from the size of a step and not from memory.

use shardfleet_checkpoint::EncoderSpec;

use crate::{
    BLOCK_SIZE, Budgets, Plan,
    options::{CONTEXT, FlagRules, INPUT, MAX_BUDGET, POOL, PREFILL, PlanOptions, TOTAL, TOTAL_ALONE},
    solve::{Budgeting, Problem},
};

/// A router has this many steps on the shards, each with blocks of its own.
const STEPS_IN_FLIGHT: usize = 2;

impl Budgeting for EncoderSpec {
    fn flag_rules(&self) -> FlagRules {
        const NO_LATER: &str = "the model knows no later positions";
        const ONE_STEP: &str = "an encoder reads an input in one step";
        FlagRules {
            // An input has a token at each end.
            at_least_two: &[INPUT, TOTAL, PREFILL, POOL],
            bounds: &[
                (INPUT, 0, TOTAL, "they are one limit for an encoder"),
                (TOTAL, 0, CONTEXT, NO_LATER),
                (INPUT, 0, CONTEXT, NO_LATER),
                (INPUT, 0, PREFILL, ONE_STEP),
                (TOTAL_ALONE, 0, PREFILL, ONE_STEP),
                (INPUT, 0, POOL, "the pool must hold one whole input"),
                (TOTAL, 0, POOL, "the pool must hold one whole input"),
                (PREFILL, 0, POOL, "the pool must hold the tokens of a step"),
            ],
        }
    }

    fn meanings(&self) -> [Option<&'static str>; 5] {
        [
            Some("the longest text, or pair of texts"),
            None,
            Some("tokens in one step"),
            Some("scratch keys and values, of one layer"),
            Some("texts running at once"),
        ]
    }

    fn least_pool(&self, problem: &Problem<'_>) -> usize {
        self.budgets(problem, 0).max_batch_total_tokens
    }

    /// The pool follows from the step, whatever room there is for it.
    fn budgets(&self, problem: &Problem<'_>, _: usize) -> Budgets {
        let options = &problem.options;
        let (usual_step, usual_batch) = if problem.hardware.is_cpu() { (1024, 128) } else { (16_384, 1024) };
        let given_pool = options.max_batch_total_tokens;
        let room = options.max_batch_prefill_tokens.or(given_pool).unwrap_or(usize::MAX);
        let input = options.max_input_tokens.or(options.max_total_tokens).unwrap_or(self.usual_tokens.min(room));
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

    fn plan(&self, problem: &Problem<'_>, num_shard: usize) -> Plan {
        let plan = problem.plan_with(num_shard, problem.least_pool());
        let mut notes = problem.notes_on_placement(&plan);
        notes.push(format!("the model {}", self.head));
        let (input, context) = (plan.budgets.max_input_tokens, problem.config.max_position_embeddings);
        if problem.options.max_input_tokens.or(problem.options.max_total_tokens).is_none() && input < context {
            let why = if input < self.usual_tokens { "what a step holds" } else { "the length that its files state" };
            notes.push(format!("--max-input-tokens {input}: {why}; the model has positions for {context}"));
        }
        Plan { notes, ..plan }
    }

    /// It has the largest step that fits, among the halvings of its own that still hold the longest input.
    fn smaller_budgets<'a>(&self, problem: &Problem<'a>) -> Option<Problem<'a>> {
        let budgets = self.budgets(problem, 0);
        let steps = std::iter::successors(Some(budgets.max_batch_prefill_tokens), |step| Some(step / 2));
        let with = |step: usize| PlanOptions {
            max_batch_prefill_tokens: Some(step),
            max_batch_size: Some(budgets.max_batch_size.min(step.div_ceil(BLOCK_SIZE))),
            max_batch_total_tokens: problem.options.max_batch_total_tokens.map(|pool| pool.min(STEPS_IN_FLIGHT * step)),
            ..problem.options
        };
        let smaller = steps.take_while(|&step| step >= budgets.max_input_tokens);
        smaller.map(|step| Problem { options: with(step), ..*problem }).find(Problem::is_solvable)
    }
}

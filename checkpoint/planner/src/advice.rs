//! What to say when nothing fits: the sizes, and changes that have each been planned and found to fit.

use std::fmt;

use crate::{
    BLOCK_SIZE, Budgets, Hardware, Plan, PlanOptions, ROUTER_BYTES, ShardPlan,
    solve::{Problem, USEFUL_TOKENS, largest_pool},
};
use shardfleet_checkpoint::{DType, ModelConfig, Quantization, Quantize, Size};

/// A prefill budget and batch size that need hardly any workspace.
const SMALL_STEP: (usize, usize) = (64, 8);

/// A replica that does not fit.
#[derive(Clone, Debug)]
pub struct Shortfall {
    /// The smallest plan that honours the flags.
    pub least: Plan,
    pub suggestions: Vec<Suggestion>,
}

/// Inputs that do fit.
#[derive(Clone, Debug)]
pub struct Suggestion {
    /// How they differ from what was asked.
    pub change: String,
    pub dtype: DType,
    pub quantize: Option<Quantize>,
    pub hardware: Hardware,
    pub options: PlanOptions,
    /// What they give.
    pub budgets: Budgets,
}

impl Shortfall {
    pub(crate) fn of(asked: &Problem<'_>) -> Self {
        let least = asked.plan_with(*asked.shard_counts().end(), asked.least_pool());
        let rounded = |mode| asked.config.quantized(mode).filter(|config| fewer_bits(config, asked.config));
        let (int8, int4) = (rounded(Quantize::Int8), rounded(Quantize::Int4));
        let candidates = [
            smaller_budgets(asked),
            narrower_dtype(asked),
            int8.as_ref().and_then(|config| trimmed(Problem { config, ..*asked })),
            int4.as_ref().and_then(|config| trimmed(Problem { config, ..*asked })),
            whole_gpus(asked),
            more_gpus(asked),
            more_memory(asked, &least),
        ];
        let suggestions = candidates.into_iter().flatten().filter_map(|changed| {
            let Problem { dtype, hardware, options, .. } = changed;
            Some(Suggestion {
                change: describe(asked, &changed),
                dtype,
                quantize: changed.config.quantize(),
                hardware,
                options,
                budgets: solved(&changed)?.budgets,
            })
        });
        Self { suggestions: suggestions.collect(), least }
    }
}

pub(crate) fn solved(problem: &Problem<'_>) -> Option<Plan> {
    problem.check().ok()?;
    problem.solve()
}

/// The largest budgets that fit. The step is cut only if the pool would otherwise be of no use.
fn smaller_budgets<'a>(asked: &Problem<'a>) -> Option<Problem<'a>> {
    if asked.config.encoder.is_some() {
        return asked.with_smaller_steps();
    }
    let mut best = None;
    for step in [None, Some(asked.usual_step()), Some(SMALL_STEP)] {
        let fits = |pool| solved(&shrink(asked, pool, step)).is_some();
        if !fits(BLOCK_SIZE) {
            continue;
        }
        // Free memory drifts, and the advice should still hold when it is tried.
        let pool = (largest_pool(BLOCK_SIZE, fits) / BLOCK_SIZE * 9).div_ceil(10) * BLOCK_SIZE;
        best = Some(shrink(asked, pool, step));
        if pool >= USEFUL_TOKENS {
            break;
        }
    }
    best
}

/// `asked`, cut down to need no more than `pool` tokens of KV, and to a `step` of prefill budget and batch size.
fn shrink<'a>(asked: &Problem<'a>, pool: usize, step: Option<(usize, usize)>) -> Problem<'a> {
    let mut options = asked.options;
    if let Some((prefill, batch_size)) = step {
        let usual = asked.usual_step();
        let cap = |given: Option<usize>, usual, most| if given.unwrap_or(usual) > most { Some(most) } else { given };
        options.max_batch_prefill_tokens = cap(options.max_batch_prefill_tokens, usual.0, prefill);
        options.max_batch_size = cap(options.max_batch_size, usual.1, batch_size);
    }
    if pool < USEFUL_TOKENS {
        // A pool this small is never derived.
        options.max_batch_total_tokens.get_or_insert(pool);
    }
    let pool = options.max_batch_total_tokens.map_or(pool, |given| given.min(pool));
    for given in
        [&mut options.max_batch_total_tokens, &mut options.max_total_tokens, &mut options.max_batch_prefill_tokens]
    {
        *given = given.map(|tokens| tokens.min(pool));
    }
    options.max_input_tokens = options.max_input_tokens.map(|tokens| tokens.min(pool - 1));
    Problem { options, ..*asked }
}

fn narrower_dtype<'a>(asked: &Problem<'a>) -> Option<Problem<'a>> {
    (asked.dtype == DType::F32).then_some(Problem { dtype: DType::Bf16, ..*asked }).and_then(trimmed)
}

fn fewer_bits(config: &ModelConfig, than: &ModelConfig) -> bool {
    let bits = |config: &ModelConfig| config.quantization.map_or(16, Quantization::bits);
    bits(config) < bits(than)
}

/// `problem`, with smaller budgets if it needs them.
fn trimmed(problem: Problem<'_>) -> Option<Problem<'_>> {
    if solved(&problem).is_some() { Some(problem) } else { smaller_budgets(&problem) }
}

fn whole_gpus<'a>(asked: &Problem<'a>) -> Option<Problem<'a>> {
    let Hardware::Gpus { count, memory_bytes, fraction } = asked.hardware else { return None };
    (fraction < 1.0).then_some(Problem { hardware: Hardware::Gpus { count, memory_bytes, fraction: 1.0 }, ..*asked })
}

/// CPU shards share one memory, so only GPUs gain by splitting further.
fn more_gpus<'a>(asked: &Problem<'a>) -> Option<Problem<'a>> {
    let Hardware::Gpus { count, memory_bytes, fraction } = asked.hardware else { return None };
    let with = |shards: usize| Problem {
        hardware: Hardware::Gpus { count: count.max(shards), memory_bytes, fraction },
        options: PlanOptions { num_shard: Some(shards), ..asked.options },
        ..*asked
    };
    (1..=asked.most_shards()).map(with).find(|problem| solved(problem).is_some())
}

/// Enough memory for one request of the full length.
fn more_memory<'a>(asked: &Problem<'a>, least: &Plan) -> Option<Problem<'a>> {
    let context = asked.config.max_position_embeddings.next_multiple_of(BLOCK_SIZE);
    let is_open = asked.options.max_total_tokens.or(asked.options.max_batch_total_tokens).is_none();
    let pool = asked.least_pool().max(if is_open { context } else { 0 });
    let needed = asked.hardware.needed_bytes(&asked.plan_with(least.num_shard, pool).shards);
    let hardware = match asked.hardware {
        Hardware::Cpu { cores, .. } => Hardware::Cpu { memory_bytes: needed.checked_next_multiple_of(1 << 20)?, cores },
        Hardware::Gpus { count, fraction, .. } => {
            let memory_bytes = ((needed as f64 / fraction).ceil() as u64).checked_next_multiple_of(1 << 30)?;
            Hardware::Gpus { count, memory_bytes, fraction }
        }
    };
    Some(Problem { hardware, ..*asked })
}

fn describe(asked: &Problem<'_>, changed: &Problem<'_>) -> String {
    let mut words = Vec::new();
    match (asked.hardware, changed.hardware) {
        (before, after) if before == after => {}
        (_, Hardware::Cpu { memory_bytes, .. }) => {
            words.push(format!("{}MiB of free memory, under any container limit too", memory_bytes >> 20));
        }
        (Hardware::Gpus { count: before, .. }, Hardware::Gpus { count, .. }) if count != before => {
            words.push(format!("--gpu-count {count}"));
        }
        (Hardware::Gpus { fraction: before, .. }, Hardware::Gpus { fraction, .. }) if fraction != before => {
            words.push(format!("--cuda-memory-fraction {fraction}"));
        }
        (_, Hardware::Gpus { memory_bytes, .. }) => words.push(format!("--gpu-memory {}GiB", memory_bytes >> 30)),
    }
    if changed.dtype != asked.dtype {
        words.push(format!("--dtype {}", changed.dtype));
    }
    if let Some(mode) = changed.config.quantize().filter(|&mode| Some(mode) != asked.config.quantize()) {
        words.push(format!("--quantize {}", mode.name()));
    }
    for ((flag, after), (_, before)) in changed.options.flags().into_iter().zip(asked.options.flags()) {
        words.extend(after.filter(|_| after != before).map(|value| format!("{flag} {value}")));
    }
    words.join(" ")
}

impl fmt::Display for Shortfall {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Plan { hardware, shards, dtype, weights: form, budgets, num_shard, .. } = &self.least;
        let load = |bytes: fn(&ShardPlan) -> u64| Size(hardware.load(shards, bytes));
        let (weights, usable) = (load(|shard| shard.weights_bytes), Size(hardware.usable_bytes()));
        if weights.0 > usable.0 && *form != dtype.to_string() {
            write!(f, "the {form} weights do not fit")?;
        } else if weights.0 > usable.0 {
            write!(f, "the {}-bit weights ({dtype}) do not fit", 8 * dtype.bytes())?;
        } else {
            write!(f, "the model and its budgets do not fit")?;
        }
        let who = match (hardware, num_shard) {
            (Hardware::Cpu { .. }, _) => "the server".to_owned(),
            (_, 1) => "one GPU".to_owned(),
            _ => format!("the fullest of {num_shard} GPUs"),
        };
        writeln!(f, ": {who} needs {}, and {usable} can be used", Size(hardware.needed_bytes(shards)))?;
        writeln!(f, "  weights   {weights:>11}")?;
        writeln!(f, "  workspace {:>11}", load(|shard| shard.workspace_bytes))?;
        let (kv, per_token) = (load(|shard| shard.kv_bytes), load(|shard| shard.kv_bytes_per_token));
        write!(f, "  KV        {kv:>11} for {} tokens of {per_token}", budgets.max_batch_total_tokens)?;
        if hardware.is_cpu() {
            write!(f, "\n  router    {:>11}", Size(ROUTER_BYTES))?;
        }
        if !self.suggestions.is_empty() {
            write!(f, "\nit would fit with any of:")?;
        }
        for Suggestion { change, budgets, .. } in &self.suggestions {
            write!(f, "\n  {change}  (requests of up to {} tokens)", budgets.max_total_tokens)?;
        }
        Ok(())
    }
}

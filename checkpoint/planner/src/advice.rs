//! What to say when nothing fits: the sizes, and changes that have each been planned and found to fit.

use std::fmt;

use crate::{BLOCK_SIZE, Budgets, Hardware, ImagePlan, Plan, PlanOptions, ROUTER_BYTES, ShardPlan, solve::Problem};
use shardfleet_checkpoint::{DType, ModelConfig, Quantization, Quantize, Size, Task};

/// A replica that does not fit.
#[derive(Clone, Debug)]
pub struct Shortfall {
    /// The smallest plan that honours the flags.
    pub least: Plan,
    pub suggestions: Vec<Suggestion>,
    /// What else kept it from fitting.
    note: Option<String>,
}

/// Inputs that do fit.
#[derive(Clone, Debug)]
pub struct Suggestion {
    /// How they differ from what was asked.
    pub change: String,
    pub dtype: DType,
    pub quantize: Option<Quantize>,
    pub fp8_kv_cache: bool,
    pub hardware: Hardware,
    pub options: PlanOptions,
    /// What they give.
    pub budgets: Budgets,
    pub image: Option<ImagePlan>,
}

impl Shortfall {
    pub(crate) fn of(asked: &Problem<'_>) -> Self {
        let least = asked.plan_with(*asked.shard_counts().end(), asked.least_pool());
        let rounded = |mode| asked.config.quantized(mode).filter(|config| fewer_bits(config, asked.config));
        let (int8, int4) = (rounded(Quantize::Int8), rounded(Quantize::Int4));
        // On the CPU it is no smaller than int8, and less accurate.
        let fp8 = rounded(Quantize::Fp8).filter(|_| !asked.hardware.is_cpu());
        let has_wide_cache = matches!(asked.config.task, Task::Generate(_)) && !asked.config.fp8_kv_cache;
        let mut fp8_cache = asked.config.clone();
        fp8_cache.fp8_kv_cache = true;
        let candidates = [
            fewer_states(asked).or_else(|| asked.task.smaller_budgets(asked)),
            narrower_dtype(asked),
            has_wide_cache.then_some(Problem { config: &fp8_cache, ..*asked }),
            fp8.as_ref().and_then(|config| trimmed(Problem { config, ..*asked })),
            int8.as_ref().and_then(|config| trimmed(Problem { config, ..*asked })),
            int4.as_ref().and_then(|config| trimmed(Problem { config, ..*asked })),
            whole_gpus(asked),
            more_gpus(asked),
            more_memory(asked, &least),
        ];
        let suggestions = candidates.into_iter().flatten().filter_map(|changed| {
            let Problem { dtype, hardware, options, .. } = changed;
            let Plan { budgets, image, .. } = changed.check().ok().and_then(|()| changed.solve())?;
            Some(Suggestion {
                change: describe(asked, &changed),
                dtype,
                quantize: changed.config.quantize(),
                fp8_kv_cache: changed.config.fp8_kv_cache,
                hardware,
                options,
                budgets,
                image,
            })
        });
        Self { suggestions: suggestions.collect(), least, note: asked.note_on_sum_parts() }
    }
}

/// Half the batch size, or a quarter and so on, where each request's state is what does not fit.
fn fewer_states<'a>(asked: &Problem<'a>) -> Option<Problem<'a>> {
    let given = asked.options.max_batch_size.filter(|_| asked.config.is_recurrent())?;
    let with = |halvings| Problem {
        options: PlanOptions { max_batch_size: Some(given >> halvings), ..asked.options },
        ..*asked
    };
    (1..=given.ilog2()).map(with).find(Problem::is_solvable)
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
    if problem.is_solvable() { Some(problem) } else { problem.task.smaller_budgets(&problem) }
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
    // Counting a large group takes time, so those that cannot even hold the weights are skipped.
    let weights = asked.plan_with(1, asked.least_pool()).shards[0].weights_bytes;
    let fewest = (weights / asked.hardware.usable_bytes().max(1)).max(1) as usize;
    (fewest..=asked.most_shards()).map(with).find(Problem::is_solvable)
}

/// Enough memory for one request of the full length.
fn more_memory<'a>(asked: &Problem<'a>, least: &Plan) -> Option<Problem<'a>> {
    let context = asked.config.max_position_embeddings.next_multiple_of(BLOCK_SIZE);
    let given = asked.options.max_total_tokens.or(asked.options.max_batch_total_tokens);
    let is_open = given.is_none() && asked.config.image().is_none();
    let pool = asked.least_pool().max(if is_open { context } else { 0 });
    let needed = asked.hardware.needed_bytes(&asked.plan_with(least.num_shard, pool).shards);
    let hardware = match asked.hardware {
        Hardware::Cpu { cores, compact_weights, .. } => {
            Hardware::Cpu { memory_bytes: needed.checked_next_multiple_of(1 << 20)?, cores, compact_weights }
        }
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
    if changed.config.fp8_kv_cache != asked.config.fp8_kv_cache {
        words.push("--kv-cache-dtype fp8".into());
    }
    for ((flag, after), (_, before)) in changed.options.flags().into_iter().zip(asked.options.flags()) {
        words.extend(after.filter(|_| after != before).map(|value| format!("{flag} {value}")));
    }
    let (after, before) = (changed.options, asked.options);
    let size = after.max_image_size.filter(|&size| Some(size) != before.max_image_size);
    let device = after.text_encoder_device.filter(|&device| Some(device) != before.text_encoder_device);
    words.extend(size.map(|size| format!("--max-image-size {size}")));
    words.extend(device.map(|device| format!("--text-encoder-device {device}")));
    words.join(" ")
}

impl fmt::Display for Shortfall {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Plan { hardware, shards, dtype, weights: form, budgets, num_shard, .. } = &self.least;
        let load = |bytes: fn(&ShardPlan) -> u64| Size(hardware.load(shards, bytes));
        let (weights, usable) = (load(|shard| shard.weights_bytes), Size(hardware.usable_bytes()));
        if weights.0 > usable.0 && *form != dtype.to_string() {
            write!(f, "the weights ({form}) do not fit")?;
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
        write!(f, "  workspace {:>11}", load(|shard| shard.workspace_bytes))?;
        if let (kv, per_token @ Size(1..)) = (load(|shard| shard.kv_bytes), load(|shard| shard.kv_bytes_per_token)) {
            write!(f, "\n  KV        {kv:>11} for {} tokens of {per_token}", budgets.max_batch_total_tokens)?;
        }
        if let windows @ Size(1..) = load(|shard| shard.window_bytes) {
            write!(f, "\n  windows   {windows:>11}")?;
        }
        if let states @ Size(1..) = load(|shard| shard.state_bytes) {
            write!(f, "\n  states    {states:>11} for --max-batch-size {}", budgets.max_batch_size)?;
        }
        if hardware.is_cpu() {
            write!(f, "\n  router    {:>11}", Size(ROUTER_BYTES))?;
        }
        if let Some(note) = &self.note {
            write!(f, "\n{note}")?;
        }
        if !self.suggestions.is_empty() {
            write!(f, "\nit would fit with any of:")?;
        }
        for Suggestion { change, budgets, image, .. } in &self.suggestions {
            match image {
                Some(ImagePlan { max_size, text_encoder_device: device }) => {
                    write!(f, "\n  {change}  (images of up to {max_size}, with the text encoders on {device})")?;
                }
                None => write!(f, "\n  {change}  (requests of up to {} tokens)", budgets.max_total_tokens)?,
            }
        }
        Ok(())
    }
}

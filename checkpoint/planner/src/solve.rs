//! Derives the budgets. Each follows from the size of the KV pool, and memory grows with it, so one search finds all.

use crate::{
    BLOCK_SIZE, Budgets, Hardware, Plan, PlanError, PlanOptions, ShardPlan, memory::Shard, options::MAX_BUDGET,
};
use shardfleet_checkpoint::{DType, ModelConfig, RopeScaling, Size, Slice};

/// A CPU cannot work through a larger pool at a useful speed, and other programs want the memory.
const CPU_POOL_TOKENS: usize = 65_536;
/// A derived context shorter than this would start a server that is of no use.
pub(crate) const USEFUL_TOKENS: usize = 256;

#[derive(Clone, Copy)]
pub(crate) struct Problem<'a> {
    pub config: &'a ModelConfig,
    pub dtype: DType,
    pub hardware: Hardware,
    pub options: PlanOptions,
}

impl Problem<'_> {
    pub fn check(&self) -> Result<(), PlanError> {
        self.options.check(self.config)?;
        let Hardware::Gpus { count, fraction, .. } = self.hardware else { return Ok(()) };
        Err(PlanError::Contradiction(match self.options.num_shard {
            _ if count == 0 => "--gpu-count must be at least 1".to_owned(),
            _ if !(fraction > 0.0 && fraction <= 1.0) => {
                format!("the fraction of GPU memory to use must be above 0 and at most 1, not {fraction}")
            }
            Some(shards) if shards > count => {
                format!("--num-shard {shards} needs a GPU for each shard, but --gpu-count is {count}")
            }
            _ => return Ok(()),
        }))
    }

    /// The most shards that the model splits into.
    pub fn most_shards(&self) -> usize {
        self.config.num_heads.min(self.config.intermediate_size).min(self.config.vocab_size)
    }

    /// The shard counts to try, in order.
    pub fn shard_counts(&self) -> std::ops::RangeInclusive<usize> {
        match (self.options.num_shard, self.hardware) {
            (Some(count), _) => count..=count,
            (None, Hardware::Cpu { .. }) => 1..=1,
            (None, Hardware::Gpus { count, .. }) => 1..=count.min(self.most_shards()),
        }
    }

    /// The plan for a problem that has passed [`Self::check`], if there is one.
    pub fn solve(&self) -> Option<Plan> {
        let num_shard = self.shard_counts().find(|&count| self.fits(count, self.least_pool()))?;
        if let Some(encoder) = &self.config.encoder {
            let plan = self.plan_with(num_shard, self.least_pool());
            return Some(Plan { notes: self.encoder_notes(encoder, &plan), ..plan });
        }
        let (pool, pool_reason) = self.choose_pool(num_shard);
        let mut plan = self.plan_with(num_shard, pool);
        plan.notes = self.notes(&plan, pool_reason);
        Some(plan)
    }

    /// The smallest pool that honours the options.
    pub fn least_pool(&self) -> usize {
        if let Some(encoder) = &self.config.encoder {
            return self.encoder_budgets(encoder).max_batch_total_tokens;
        }
        let PlanOptions { max_input_tokens: input, max_total_tokens: total, .. } = self.options;
        let needed = [total, input.map(|input| input + 1), self.options.max_batch_prefill_tokens];
        let needed = needed.into_iter().flatten().fold(1, usize::max);
        let wanted = match self.options.max_batch_total_tokens {
            Some(given) => given / BLOCK_SIZE * BLOCK_SIZE,
            None => total.unwrap_or(USEFUL_TOKENS.min(self.config.max_position_embeddings)),
        };
        wanted.max(needed).next_multiple_of(BLOCK_SIZE)
    }

    /// The prefill budget and the batch size where the pool does not limit them.
    pub fn usual_step(&self) -> (usize, usize) {
        match (self.hardware.is_cpu(), self.config.encoder.is_some()) {
            (true, false) => (512, 128),
            (true, true) => (1024, 128),
            (false, false) => (8192, 256),
            (false, true) => (16_384, 1024),
        }
    }

    fn budgets(&self, pool: usize) -> Budgets {
        if let Some(encoder) = &self.config.encoder {
            return self.encoder_budgets(encoder);
        }
        let (options, (prefill, batch_size)) = (&self.options, self.usual_step());
        let max_total_tokens = options.max_total_tokens.unwrap_or(self.config.max_position_embeddings.min(pool));
        Budgets {
            max_input_tokens: options.max_input_tokens.unwrap_or(max_total_tokens - 1),
            max_total_tokens,
            max_batch_prefill_tokens: options.max_batch_prefill_tokens.unwrap_or(prefill.min(pool)),
            max_batch_total_tokens: pool,
            // Each running sequence writes to a block of its own.
            max_batch_size: options.max_batch_size.unwrap_or(batch_size.min(pool / BLOCK_SIZE)),
        }
    }

    /// A plan without notes, whether or not it fits.
    pub fn plan_with(&self, num_shard: usize, pool: usize) -> Plan {
        let Self { config, dtype, hardware, options } = *self;
        let threads = options.threads.unwrap_or(match hardware {
            Hardware::Cpu { cores, .. } => (cores / num_shard).max(1),
            Hardware::Gpus { .. } => 1,
        });
        let budgets = self.budgets(pool);
        let shard = |rank| {
            let slice = Slice::of(config, rank, num_shard).expect("the shard count was checked");
            Shard { config, dtype, hardware: &hardware, threads, rank, group_size: num_shard, slice }.plan(&budgets)
        };
        Plan {
            task: config.task(),
            hardware,
            num_shard,
            threads,
            dtype,
            quantize: config.quantize(),
            weights: config.quantization.map_or(dtype.to_string(), |it| it.to_string()),
            budgets,
            shards: (0..num_shard).map(shard).collect(),
            notes: Vec::new(),
        }
    }

    fn fits(&self, num_shard: usize, pool: usize) -> bool {
        self.hardware.needed_bytes(&self.plan_with(num_shard, pool).shards) <= self.hardware.usable_bytes()
    }

    /// The pool, and why it is that size.
    fn choose_pool(&self, num_shard: usize) -> (usize, &'static str) {
        let least = self.least_pool();
        if self.options.max_batch_total_tokens.is_some() {
            return (least, "rounded to whole KV blocks");
        }
        let most = largest_pool(least, |pool| self.fits(num_shard, pool));
        let all = (most, "all the memory that is left");
        if !self.hardware.is_cpu() {
            return all;
        }
        let one_request = self.budgets(most).max_total_tokens.next_multiple_of(BLOCK_SIZE).max(least);
        let shards = self.plan_with(num_shard, one_request).shards;
        let load = |bytes: fn(&ShardPlan) -> u64| self.hardware.load(&shards, bytes);
        let free = self.hardware.usable_bytes() - self.hardware.needed_bytes(&shards) + load(|it| it.kv_bytes);
        let half = (free / 2 / load(|it| it.kv_bytes_per_token)) as usize / BLOCK_SIZE * BLOCK_SIZE;
        let chosen = match half.min(CPU_POOL_TOKENS) {
            pool if pool < one_request => (one_request, "what one full request or step needs"),
            CPU_POOL_TOKENS => (CPU_POOL_TOKENS, "the most that is taken on a CPU without being asked"),
            _ => (half, "half of the free memory"),
        };
        if chosen.0 < most { chosen } else { all }
    }

    pub fn notes_on_placement(&self, plan: &Plan) -> Vec<String> {
        let mut notes = Vec::new();
        if let Some(reason) = &self.config.unservable {
            notes.push(format!(
                "this model cannot be served yet: {reason}. The sizes are those of its unquantised matrices"
            ));
        }
        match self.hardware {
            Hardware::Gpus { count, .. } if self.options.num_shard.is_none() => {
                notes.push(format!("--num-shard {}: the fewest of the {count} GPUs that fit", plan.num_shard));
            }
            Hardware::Cpu { cores, .. } if plan.num_shard * plan.threads > cores => notes.push(format!(
                "--num-shard {} with --threads {} is more threads than the {cores} cores, which is slower",
                plan.num_shard, plan.threads
            )),
            _ => {}
        }
        notes
    }

    fn notes(&self, plan: &Plan, pool_reason: &str) -> Vec<String> {
        let (options, budgets, context) = (&self.options, &plan.budgets, self.config.max_position_embeddings);
        let mut notes = self.notes_on_placement(plan);
        if let RopeScaling::Long { original_context: short, .. } = self.config.rope.scaling
            && budgets.max_total_tokens > short
        {
            notes.push(format!(
                "longrope uses its long factors for every request; --max-total-tokens {short} or less picks the short ones"
            ));
        }
        let pool = budgets.max_batch_total_tokens;
        if options.max_batch_total_tokens != Some(pool) {
            let bytes = Size(plan.shards.iter().map(|shard| shard.kv_bytes).fold(0, u64::saturating_add));
            notes.push(format!("--max-batch-total-tokens {pool} ({bytes} of KV): {pool_reason}"));
        }
        if options.max_total_tokens.is_none() && budgets.max_total_tokens < context {
            notes.push(format!(
                "--max-total-tokens {pool}: reduced from the model's context of {context} to what the KV pool holds"
            ));
        }
        let (prefill, batch_size) = self.usual_step();
        for (flag, given, usual, value) in [
            ("--max-batch-prefill-tokens", options.max_batch_prefill_tokens, prefill, budgets.max_batch_prefill_tokens),
            ("--max-batch-size", options.max_batch_size, batch_size, budgets.max_batch_size),
        ] {
            if given.is_none() && value < usual {
                notes.push(format!("{flag} {value}: reduced from {usual} to what the KV pool holds"));
            }
        }
        notes
    }
}

/// The largest whole number of blocks that `fits`, in tokens, given that `least` does.
pub(crate) fn largest_pool(least: usize, fits: impl Fn(usize) -> bool) -> usize {
    let (mut fitting, mut too_many) = (least / BLOCK_SIZE, MAX_BUDGET / BLOCK_SIZE + 1);
    while too_many - fitting > 1 {
        let middle = fitting.midpoint(too_many);
        if fits(middle * BLOCK_SIZE) { fitting = middle } else { too_many = middle }
    }
    fitting * BLOCK_SIZE
}

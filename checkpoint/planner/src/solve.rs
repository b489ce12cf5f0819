//! The search that every task shares: the shard counts on which its least budgets fit.

use shardfleet_checkpoint::{DType, ModelConfig, Size, Slice};
use shardfleet_cuda::NCCL_BYTES;
use shardfleet_shard::SidePools;

use crate::{
    Budgets, Hardware, Plan, PlanError, ShardPlan, TextEncoderDevice,
    memory::Counted,
    options::{FlagRules, PlanOptions},
};

/// What planning needs to know of a task.
pub(crate) trait Budgeting {
    fn flag_rules(&self) -> FlagRules;
    /// For [`Plan::budget_meanings`].
    fn meanings(&self) -> [Option<&'static str>; 5];
    /// The smallest pool that honours the options.
    fn least_pool(&self, problem: &Problem<'_>) -> usize;
    fn budgets(&self, problem: &Problem<'_>, pool: usize) -> Budgets;
    /// For [`Plan::parameters`] and [`Plan::active_parameters`].
    fn parameters(&self, problem: &Problem<'_>, _: &Budgets) -> [u64; 2] {
        problem.counted.ranks(problem.config, problem.dtype, 1).first().parameters()
    }
    /// Of so many shards, with so many threads each.
    fn shards(&self, problem: &Problem<'_>, [num_shard, threads]: [usize; 2], budgets: &Budgets) -> Vec<ShardPlan> {
        let ranks = problem.counted.ranks(problem.config, problem.dtype, num_shard);
        problem
            .hardware
            .with_footprint(threads, |device| ranks.plan(device, budgets, SidePools::of(problem.config, budgets)))
    }
    /// Of the shard counts that the least pool fits, in rising order, the one to take and why.
    fn choose_shards(&self, _: &Problem<'_>, fitting: &[usize]) -> (usize, String) {
        (fitting[0], "that fit".into())
    }
    /// The plan, with its notes, on a count of shards that the least pool fits.
    fn plan(&self, problem: &Problem<'_>, num_shard: usize) -> Plan;
    /// A problem that does not fit, with the largest budgets that do.
    fn smaller_budgets<'a>(&self, asked: &Problem<'a>) -> Option<Problem<'a>>;
}

#[derive(Clone, Copy)]
pub(crate) struct Problem<'a> {
    pub config: &'a ModelConfig,
    pub task: &'a dyn Budgeting,
    pub counted: &'a Counted,
    pub dtype: DType,
    pub hardware: Hardware,
    pub options: PlanOptions,
}

impl Problem<'_> {
    pub fn check(&self) -> Result<(), PlanError> {
        self.options.check_against(self.config, &self.task.flag_rules())?;
        let Hardware::Gpus { count, fraction, .. } = self.hardware else {
            let reason = "--text-encoder-device is cuda, but the model runs on the CPU: drop the flag";
            let needs_gpu = self.config.image().and(self.options.text_encoder_device) == Some(TextEncoderDevice::Cuda);
            return if needs_gpu { Err(PlanError::Contradiction(reason.into())) } else { Ok(()) };
        };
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
        Slice::most_ranks(self.config)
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
        let fitting: Vec<_> = self.fitting_shard_counts().collect();
        let (num_shard, reason) = (!fitting.is_empty()).then(|| self.task.choose_shards(self, &fitting))?;
        let mut plan = self.task.plan(self, num_shard);
        if let (Hardware::Gpus { count, .. }, None) = (self.hardware, self.options.num_shard) {
            let count = count.min(self.config.sum_parts.unwrap_or(count));
            let choice =
                (count > 1).then(|| format!("--num-shard {num_shard}: the fewest of the {count} GPUs {reason}"));
            plan.notes.splice(..0, choice.into_iter().chain(self.note_on_sum_parts()));
        }
        Some(plan)
    }

    pub fn note_on_sum_parts(&self) -> Option<String> {
        let (Hardware::Gpus { count, .. }, Some(parts)) = (self.hardware, self.config.sum_parts) else { return None };
        (parts < count)
            .then(|| format!("--sum-parts {parts} allows at most {parts} of the {count} GPUs: raise it to use more"))
    }

    /// Whether it passes [`Self::check`] and has a plan.
    pub fn is_solvable(&self) -> bool {
        self.check().is_ok() && self.fitting_shard_counts().next().is_some()
    }

    fn fitting_shard_counts(&self) -> impl Iterator<Item = usize> {
        self.shard_counts().filter(|&count| self.fits(count, self.least_pool()))
    }

    pub fn least_pool(&self) -> usize {
        self.task.least_pool(self)
    }

    /// Of each shard.
    fn threads(&self, num_shard: usize) -> usize {
        self.options.threads.unwrap_or(match self.hardware {
            Hardware::Cpu { cores, .. } => (cores / num_shard).max(1),
            Hardware::Gpus { .. } => 1,
        })
    }

    /// A plan without notes, whether or not it fits.
    pub fn plan_with(&self, num_shard: usize, pool: usize) -> Plan {
        let Self { config, task, dtype, hardware, .. } = *self;
        let (threads, budgets) = (self.threads(num_shard), task.budgets(self, pool));
        let [parameters, active_parameters] = task.parameters(self, &budgets);
        Plan {
            parameters,
            active_parameters,
            task: config.task.name(),
            hardware,
            num_shard,
            threads,
            dtype,
            quantize: config.quantize(),
            weights: config.quantization.map_or(dtype.to_string(), |it| it.to_string()),
            budgets,
            full_length_requests: None,
            budget_meanings: task.meanings(),
            shards: task.shards(self, [num_shard, threads], &budgets),
            image: None,
            notes: Vec::new(),
        }
    }

    pub fn fits(&self, num_shard: usize, pool: usize) -> bool {
        let shards = self.task.shards(self, [num_shard, self.threads(num_shard)], &self.task.budgets(self, pool));
        self.hardware.needed_bytes(&shards) <= self.hardware.usable_bytes()
    }

    pub fn notes_on_placement(&self, plan: &Plan) -> Vec<String> {
        match self.hardware {
            Hardware::Cpu { cores, .. } if plan.num_shard * plan.threads > cores => vec![format!(
                "--num-shard {} with --threads {} is more threads than the {cores} cores, which is slower",
                plan.num_shard, plan.threads
            )],
            Hardware::Gpus { .. } if plan.num_shard > 1 => {
                vec![format!("each shard's workspace includes {} for NCCL", Size(NCCL_BYTES as u64))]
            }
            _ => Vec::new(),
        }
    }
}

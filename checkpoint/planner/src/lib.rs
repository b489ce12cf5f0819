//! Placement and budgets from a model's shape and a description of hardware. Pure arithmetic: nothing is probed or read.
//!
//! A value that is given is honoured or refused. Only the others are derived, and the notes say how.

mod advice;
mod image;
mod memory;
mod options;
mod solve;
mod table;
mod tasks;

use std::ops::Range;

pub use advice::{Shortfall, Suggestion};
pub use image::{ImagePlan, ImageSize, TextEncoderDevice};
use memory::Counted;
pub use options::PlanOptions;
use serde::Serialize;
pub use shardfleet_backend::{BLOCK_SIZE, MAX_ALTERNATIVES};
use shardfleet_checkpoint::{DType, ModelConfig, Quantize};
pub use shardfleet_shard::Budgets;
use solve::Problem;

/// The router's share of a machine's memory.
pub const ROUTER_BYTES: u64 = 100 << 20;
/// What each rank of a CPU group of several maps for its collectives.
pub const SHARED_MEMORY_BYTES: u64 = shardfleet_cpu::SHARED_MEMORY_BYTES as u64;

/// What one replica may use.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(tag = "kind", rename_all = "lowercase")]
pub enum Hardware {
    /// The memory is for all shards and the router together.
    Cpu {
        memory_bytes: u64,
        cores: usize,
        /// Whether its kernels hold bfloat16 weights in 12 bits.
        compact_weights: bool,
    },
    /// The memory is that of each GPU, and `fraction` the share of it to use.
    Gpus { count: usize, memory_bytes: u64, fraction: f64 },
}

/// What one rank holds, and its memory with the pool full.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct ShardPlan {
    pub rank: usize,
    pub slice: ShardSlice,
    pub weights_bytes: u64,
    pub workspace_bytes: u64,
    pub kv_bytes: u64,
    pub kv_bytes_per_token: u64,
    /// The window pool, and the states of recurrent layers. Neither is part of the KV pool above.
    pub window_bytes: u64,
    pub state_bytes: u64,
}

/// A rank's part of the first attention, of the last MLP or of each of its experts, and of the vocabulary.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct ShardSlice {
    pub heads: Range<usize>,
    pub kv_heads: Range<usize>,
    pub mlp: Range<usize>,
    pub vocab: Range<usize>,
}

/// A replica that fits. It displays as a table.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Plan {
    /// "generate", "embed", "classify", "rerank" or "image".
    pub task: &'static str,
    /// All of the text model's, and those that one token goes through, which are fewer where there are experts.
    pub parameters: u64,
    pub active_parameters: u64,
    pub hardware: Hardware,
    pub num_shard: usize,
    /// Of each shard.
    pub threads: usize,
    /// Of the weights that are not integers.
    pub dtype: DType,
    /// What weights are rounded to while they load.
    pub quantize: Option<Quantize>,
    /// The form of the layers' matrices, such as `bfloat16`, `int8` or `GPTQ int4`.
    pub weights: String,
    pub budgets: Budgets,
    /// How many requests of `max_total_tokens` the KV pool holds at once. An encoder keeps none there.
    pub full_length_requests: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub image: Option<ImagePlan>,
    /// What each of the budgets bounds in this task, if anything, for the table.
    #[serde(skip)]
    pub budget_meanings: [Option<&'static str>; 5],
    pub shards: Vec<ShardPlan>,
    /// What was derived or adjusted, and why.
    pub notes: Vec<String>,
}

/// Why there is no plan.
#[derive(Debug, thiserror::Error)]
pub enum PlanError {
    /// The flags are wrong on any amount of memory.
    #[error("{0}")]
    Contradiction(String),
    #[error("{0}")]
    DoesNotFit(Box<Shortfall>),
}

/// Works out what `options` leaves open, or says what would fit instead.
pub fn plan(config: &ModelConfig, dtype: DType, hardware: &Hardware, options: &PlanOptions) -> Result<Plan, PlanError> {
    let (task, counted) = (tasks::budgeting(config), &Counted::default());
    let problem = Problem { config, task, counted, dtype, hardware: *hardware, options: *options };
    problem.check()?;
    problem.solve().ok_or_else(|| PlanError::DoesNotFit(Box::new(Shortfall::of(&problem))))
}

impl PlanOptions {
    /// Finds what is wrong whatever the hardware.
    pub fn check(&self, config: &ModelConfig) -> Result<(), PlanError> {
        self.check_against(config, &tasks::budgeting(config).flag_rules())
    }
}

impl Hardware {
    pub fn is_cpu(&self) -> bool {
        matches!(self, Self::Cpu { .. })
    }

    /// The memory that [`Self::load`] must stay within.
    fn usable_bytes(&self) -> u64 {
        match *self {
            Self::Cpu { memory_bytes, .. } => memory_bytes,
            Self::Gpus { memory_bytes, fraction, .. } => (memory_bytes as f64 * fraction) as u64,
        }
    }

    /// CPU shards share one memory, so their sizes add up. Of GPUs, the fullest decides.
    fn load(&self, shards: &[ShardPlan], bytes: impl Fn(&ShardPlan) -> u64) -> u64 {
        shards.iter().map(bytes).fold(0, if self.is_cpu() { u64::saturating_add } else { u64::max })
    }

    fn needed_bytes(&self, shards: &[ShardPlan]) -> u64 {
        self.load(shards, ShardPlan::total_bytes).saturating_add(if self.is_cpu() { ROUTER_BYTES } else { 0 })
    }
}

impl Plan {
    pub fn has_text_encoders_on_host(&self) -> bool {
        !self.hardware.is_cpu() && self.image.is_some_and(|it| it.text_encoder_device == TextEncoderDevice::Cpu)
    }

    /// What the replica takes of the CPU's memory, or of its fullest GPU's.
    pub fn needed_bytes(&self) -> u64 {
        self.hardware.needed_bytes(&self.shards)
    }
}

impl ShardPlan {
    pub fn total_bytes(&self) -> u64 {
        self.weights_bytes.saturating_add(self.workspace_bytes).saturating_add(self.cache_bytes())
    }

    /// All that it keeps of sequences.
    pub fn cache_bytes(&self) -> u64 {
        self.kv_bytes.saturating_add(self.window_bytes).saturating_add(self.state_bytes)
    }
}

//! Placement and budgets from a model's shape and a description of hardware. Pure arithmetic: nothing is probed or read.
//!
//! A value that is given is honoured or refused. Only the others are derived, and the notes say how.

mod advice;
mod encoder;
mod memory;
mod options;
mod solve;
mod table;
mod weights;

use serde::Serialize;

pub use advice::{Shortfall, Suggestion};
pub use memory::{ROUTER_BYTES, SHARED_MEMORY_BYTES};
pub use options::PlanOptions;
use shardfleet_checkpoint::{DType, ModelConfig, Quantize, Slice};
use solve::Problem;

/// Tokens in a KV block.
pub const BLOCK_SIZE: usize = 16;
/// The most alternatives beside a scored token.
pub const MAX_ALTERNATIVES: usize = 20;

/// What one replica may use.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(tag = "kind", rename_all = "lowercase")]
pub enum Hardware {
    /// The memory is for all shards and the router together.
    Cpu { memory_bytes: u64, cores: usize },
    /// The memory is that of each GPU, and `fraction` the share of it to use.
    Gpus { count: usize, memory_bytes: u64, fraction: f64 },
}

/// The limits that a group sets memory aside for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Budgets {
    pub max_input_tokens: usize,
    pub max_total_tokens: usize,
    pub max_batch_prefill_tokens: usize,
    /// The KV pool, a multiple of [`BLOCK_SIZE`].
    pub max_batch_total_tokens: usize,
    pub max_batch_size: usize,
}

/// What one rank holds, and its memory with the pool full.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct ShardPlan {
    pub rank: usize,
    pub slice: Slice,
    pub weights_bytes: u64,
    pub workspace_bytes: u64,
    pub kv_bytes: u64,
    pub kv_bytes_per_token: u64,
}

/// A replica that fits. It displays as a table.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Plan {
    /// "generate", "embed", "classify" or "rerank".
    pub task: &'static str,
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
    let problem = Problem { config, dtype, hardware: *hardware, options: *options };
    problem.check()?;
    problem.solve().ok_or_else(|| PlanError::DoesNotFit(Box::new(Shortfall::of(&problem))))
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
    /// What the replica takes of the CPU's memory, or of its fullest GPU's.
    pub fn needed_bytes(&self) -> u64 {
        self.hardware.needed_bytes(&self.shards)
    }
}

impl ShardPlan {
    pub fn total_bytes(&self) -> u64 {
        self.weights_bytes.saturating_add(self.workspace_bytes).saturating_add(self.kv_bytes)
    }
}

//! All that the launcher does differently for each task. A new task is a variant here, and the compiler asks for the rest.

use shardfleet_checkpoint::{DType, ModelConfig, Task};

/// What a model computes. It is chosen once, when the config has been read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TaskKind {
    Generate,
    Encode,
    Image,
}

/// How much of a GPU a replica takes when `--cuda-memory-fraction` is not given.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GpuUse {
    /// All that is left, for its KV pool. So two such replicas cannot share a GPU.
    Fill,
    /// Only what its plan needs.
    AsNeeded,
}

impl TaskKind {
    pub fn of(config: &ModelConfig) -> Self {
        match config.task {
            Task::Generate(_) => Self::Generate,
            Task::Encode(_) => Self::Encode,
            Task::Image(_) => Self::Image,
        }
    }

    pub fn gpu_use(self) -> GpuUse {
        match self {
            Self::Generate => GpuUse::Fill,
            Self::Encode | Self::Image => GpuUse::AsNeeded,
        }
    }

    /// How many of `gpus` each of several replicas may choose from, if it would otherwise take those of the next.
    pub fn even_share(self, gpus: usize, replicas: usize, num_shard: Option<usize>) -> Option<usize> {
        (self == Self::Image && num_shard.is_none() && gpus >= replicas).then_some(gpus / replicas)
    }

    /// What a float32 checkpoint becomes on a GPU that has both 16-bit types.
    pub fn half_precision(self, config: &ModelConfig) -> DType {
        match self {
            // Where norms come before each branch, sums can outgrow float16.
            _ if matches!(&config.task, Task::Encode(encoder) if encoder.causal) => DType::Bf16,
            Self::Generate | Self::Image => DType::Bf16,
            // An encoder normalises after every branch, so it needs float16's digits and not bfloat16's range.
            Self::Encode => DType::F16,
        }
    }

    /// The plan's note on `--speculate`, if this task has no use for it.
    pub fn speculation_note(self) -> Option<&'static str> {
        match self {
            Self::Generate => None,
            Self::Encode => Some("--speculate has no effect on an encoder"),
            Self::Image => Some("--speculate has no effect on images"),
        }
    }
}

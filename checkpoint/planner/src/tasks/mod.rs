//! How each task's budgets are derived and checked.

mod encode;
mod generate;
mod image;

use shardfleet_checkpoint::{ModelConfig, Task};

use crate::solve::Budgeting;

/// The one place where the planner asks what a model is for.
pub(crate) fn budgeting(config: &ModelConfig) -> &dyn Budgeting {
    match &config.task {
        Task::Generate(decoder) => decoder,
        Task::Encode(encoder) => &**encoder,
        Task::Image(pipeline) => &**pipeline,
    }
}

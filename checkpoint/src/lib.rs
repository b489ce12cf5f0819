//! A model as files: fetching them, reading the configuration and weights, and the arithmetic of fitting them in
//! memory. A checkpoint is data, so nothing in it runs and none of its sizes or paths is trusted.
//!
//! This crate knows nothing of devices or serving.

mod config;
mod dtype;
mod error;
pub mod host;
mod hub;
mod json;
pub mod plan;
mod rope;
mod size;
mod slice;
mod weights;

pub use config::ModelConfig;
pub use dtype::DType;
pub use error::Error;
pub use hub::{Checkpoint, Files, HubOptions, Source, fetch};
pub use rope::{Rope, RopeScaling};
pub use size::Size;
pub use slice::Slice;
pub use weights::{Tensor, Weights};

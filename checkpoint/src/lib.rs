//! A model as files: fetching them, and reading the configuration and weights. A checkpoint is data, so
//! nothing in it runs and none of its sizes or paths is trusted.
//!
//! This crate knows nothing of devices or serving.

mod config;
mod dtype;
mod error;
pub mod host;
mod hub;
mod json;
mod size;
mod slice;
mod weights;

pub use config::{
    Block, Embedding, EncoderConfig, Family, Head, Method, Mlp, ModelConfig, Packing, Pooling, Quantization, Quantize,
    Rope, RopeScaling, ZeroPoints,
};
pub use dtype::DType;
pub use error::Error;
pub use hub::{Checkpoint, Files, HubOptions, Source, fetch};
pub use size::Size;
pub use slice::Slice;
pub use weights::{Integers, Tensor, Weights};

fn short_digest(digest: ring::digest::Digest) -> String {
    digest.as_ref()[..8].iter().map(|byte| format!("{byte:02x}")).collect()
}

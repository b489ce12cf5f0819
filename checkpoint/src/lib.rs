//! A model as files: fetching them, and reading the configuration and weights. A checkpoint is data, so
//! nothing in it runs and none of its sizes or paths is trusted.
//!
//! This crate knows nothing of devices or serving.

mod adapter;
mod config;
mod dtype;
mod error;
mod families;
pub mod host;
mod hub;
mod identity;
mod json;
mod load;
mod open;
mod overrides;
mod pipeline;
mod size;
mod slice;
mod source;
mod weights;
mod wrapper;

pub use adapter::{Adapter, AdapterModule, AdapterWeights, StoredMatrix};
pub use config::{
    Activation, AdapterSlots, AttentionSpec, ClipSpec, Connector, DecoderSpec, DeltaNetProjections, DeltaNetSpec,
    DenseMlpSpec, DraftHeadSpec, DraftSpec, Embedding, EncoderNames, EncoderSpec, ExpertLayout, ExpertNames,
    ExpertsSpec, Filter, Fp4Format, Fp8Format, Head, HeadNames, ImageSpec, LayerInputSpec, LayerInputsSpec, LayerSpec,
    Markup, MaskHead, Method, MixerSpec, MlpSpec, ModelConfig, ModelNames, NormKind, NormSpec, Packing, PairPrompt,
    ParallelMlpSpec, Pooling, Preprocessing, Projections, Quantization, Quantize, ResidualSpec, Rope, RopeScaling,
    RoutingSpec, SharedExpertSpec, Shift, Sizing, T5Spec, Task, TextEncoderShape, TowerNames, TowerSpec, Transform,
    TransformerSpec, VaeSpec, Vision, VisionSpec, ZeroPoints,
};
pub use dtype::DType;
pub use error::Error;
pub use hub::{Checkpoint, DownloadTally, DownloadedBytes, Files, HubOptions, fetch};
pub use identity::Manifest;
pub use open::open;
pub use overrides::Overrides;
pub use pipeline::{CLIP_TOKENIZER, Component, T5_TOKENIZER};
pub use size::Size;
pub use slice::Slice;
pub use source::Source;
pub use weights::{ByteTensor, Integers, Tensor, Weights};

/// Sixteen hex digits that stand for `text`, the same in every build.
pub fn digest_of(text: &str) -> String {
    short_digest(ring::digest::digest(&ring::digest::SHA256, text.as_bytes()))
}

fn short_digest(digest: ring::digest::Digest) -> String {
    digest.as_ref()[..8].iter().map(|byte| format!("{byte:02x}")).collect()
}

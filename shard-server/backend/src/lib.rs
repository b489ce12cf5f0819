//! What a device must do to run a model.
//!
//! A model is written once against the traits of a [`Backend`]: coarse, fused operations on buffers that exist before
//! the first step. No operation takes or returns anything that varies from step to step. Tokens, positions and block
//! tables live on the device, so a back end may record a list of operations once and replay it.

mod adapters;
mod batch;
mod collective;
mod delta_net;
mod footprint;
pub mod fp4;
pub mod fp8;
mod images;
mod pictures;
mod quantize;
mod quantize_fp8;
mod quantized;
mod routing;
mod sampling;
mod sum_tree;
mod tensors;
mod traits;
mod weights;

use std::{f32::consts::LOG2_E, ops::Range};

pub use adapters::{AdapterLayout, Adapters, LowRank, LowRankShape, MAX_MODULES, RANK_STEP, STRIP};
pub use batch::{Batch, Embedded, Pick, Slot, Span, StateSave, StateUse};
pub use collective::Collective;
pub use delta_net::{DeltaHead, DeltaNetShape, HostDeltaNet, TAPS};
pub use footprint::{Footprint, HeadShape, MatrixShape, Storage};
pub use images::{Factors, FeatureMap, FullAttention, ImageOperations, MOMENT_PARTS, Placement, Window};
pub use pictures::PictureOperations;
pub use quantize::Rounded;
pub use quantize_fp8::RoundedFp8;
pub use quantized::{Codes, GROUP_SIZES, Grid, Layout, PADDING, Quantized, ROTATED_GROUP};
pub use routing::{Choice, ExpertsShape, Routing};
pub use sampling::{
    Logprobs, MAX_ALTERNATIVES, Masks, SamplingRules, ScoredToken, gumbel, random_bits, random_key, random_key_from,
};
pub use sum_tree::{MAX_SUM_DEPTH, MAX_SUM_PARTS, SumTree, Term};
pub use tensors::Tensors;
pub use traits::{
    Backend, LoadWeights, MixExperts, Operations, PagedAttention, Pooler, Recurrence, Sampling, Stepping,
};
pub use weights::{HostLinear, HostMatrix, HostWeight, Precision};

/// Tokens in a KV block.
pub const BLOCK_SIZE: usize = 16;

/// Attention may read keys from the multiple of this before its window. It gives them no weight, but they must be numbers.
pub const WINDOW_ALIGNMENT: usize = 64;

pub type Result<T> = std::result::Result<T, Error>;

/// Why a device cannot go on. Each of these ends the shard.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("out of memory: cannot set aside {} MiB ({cause})", bytes.div_ceil(1 << 20))]
    OutOfMemory { bytes: usize, cause: String },
    #[error("waited {seconds:.0} s in a collective for ranks {ranks:?}")]
    PeersAbsent { ranks: Vec<usize>, seconds: f32 },
    #[error("{0}")]
    Device(String),
}

/// The worst step, for which a back end sets memory aside.
#[derive(Clone, Debug)]
pub struct Limits {
    /// Sequences open at once.
    pub sequences: usize,
    /// Tokens in a sequence.
    pub sequence_tokens: usize,
    /// Tokens computed in a step.
    pub step_tokens: usize,
    /// The widest input of any matrix.
    pub widest_input: usize,
    /// The width of the row that a step emits for each sequence, or 0 for a model that emits none.
    pub emitted_width: usize,
    /// Whether the model makes images. A step then has one sequence, so no batch can change its bits.
    pub images: bool,
    /// Whether the model takes pictures. A sequence may then have several spans in a step.
    pub pictures: bool,
    /// The part of the vocabulary that each rank holds, in rank order.
    pub vocab: Vec<Range<usize>>,
    /// The width of the sums that ranks exchange.
    pub hidden_size: usize,
    /// The order of those sums, where it must not depend on the number of ranks.
    pub sum_tree: Option<SumTree>,
}

impl Limits {
    /// Whether steps end in sampling.
    pub fn samples(&self) -> bool {
        self.emitted_width == 0 && !self.images
    }

    /// The most in a step.
    pub fn spans(&self) -> usize {
        if self.pictures { self.step_tokens } else { self.sequences }
    }

    pub fn ranks(&self) -> usize {
        self.vocab.len()
    }

    pub fn vocab_size(&self) -> usize {
        self.vocab.last().map_or(0, |part| part.end)
    }

    /// The most of the vocabulary that any rank holds.
    pub fn widest_vocab(&self) -> usize {
        self.vocab.iter().map(Range::len).max().unwrap_or(0)
    }
}

/// The attention heads of one rank, and the size of their KV pool.
#[derive(Clone, Debug)]
pub struct AttentionShape {
    pub layers: usize,
    pub blocks: usize,
    pub head_dim: usize,
    /// For each KV head, the query heads that read it. The counts differ where a rank holds part of a group.
    pub groups: Vec<Range<usize>>,
    pub rotation: RotaryEmbedding,
    /// Multiplies the scores before the softmax. `None` is `1 / sqrt(head_dim)`.
    pub scale: Option<f32>,
    /// For each layer, how many keys a query sees, its own included. `None` is no limit.
    pub windows: Vec<Option<usize>>,
    /// Whether a query sees only the keys up to its own, or as many after it as before, to the end of its span.
    pub causal: bool,
    /// For a pool of FP8, each layer's scales. Without them, keys and values have 16 bits.
    pub fp8_scales: Option<Vec<KvScales>>,
    pub options: AttentionOptions,
}

/// What only some models' attention has.
#[derive(Clone, Debug, Default)]
pub struct AttentionOptions {
    pub table: BlockTable,
    /// Whether each value gets an RMS norm with no weight, and with the epsilon of the keys' norm.
    pub value_norm: bool,
    /// `[layer, query head]`, or empty: a logit that joins the softmax unscaled, and has no value.
    pub sinks: Vec<f32>,
    /// `[query head, 2 * BIAS_REACH + 1]`, or empty: what is added to a score, by its key's position less its query's.
    pub relative_bias: Vec<f32>,
    /// With M-RoPE, how many pairs turn by a token's row and how many by its column. They take turns with the rest.
    pub mrope_section: [usize; 2],
}

/// Keys that are further from their query have the bias of this distance.
pub const BIAS_REACH: usize = 128;

impl AttentionOptions {
    /// Which of [`Batch::rotary`] a pair turns by.
    pub fn axis(&self, pair: usize) -> usize {
        let axis = pair % 3;
        if axis > 0 && pair / 3 < self.mrope_section[axis - 1] { axis } else { 0 }
    }
}

/// Which of a sequence's two block tables a KV pool goes by.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum BlockTable {
    /// Its blocks last as long as the sequence.
    #[default]
    Full,
    /// The blocks behind the window are taken back, and may hold anyone's keys and values.
    Window,
}

/// What keys and values are divided by before they are rounded to FP8.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct KvScales {
    pub key: f32,
    pub value: f32,
}

impl Default for KvScales {
    fn default() -> Self {
        Self { key: 1.0, value: 1.0 }
    }
}

/// RoPE. With `n` frequencies it turns the first `2 * n` columns of each query and key, which may be none.
#[derive(Clone, Debug)]
pub struct RotaryEmbedding {
    /// The angle for each position step, for each pair.
    pub inverse_frequencies: Vec<f32>,
    /// Whether pair `i` is columns `(2 * i, 2 * i + 1)`, instead of `(i, i + n)`.
    pub interleaved: bool,
    /// Multiplies every sine and cosine.
    pub scale: f32,
}

impl AttentionShape {
    pub fn query_heads(&self) -> usize {
        self.groups.last().map_or(0, |group| group.end)
    }

    pub fn kv_heads(&self) -> usize {
        self.groups.len()
    }

    pub fn heads(&self) -> HeadShape {
        let (head_dim, fp8) = (self.head_dim, self.fp8_scales.is_some());
        HeadShape { query_heads: self.query_heads(), kv_heads: self.kv_heads(), head_dim, fp8 }
    }

    /// Ones, for a pool of 16 bits.
    pub fn kv_scales(&self, layer: usize) -> KvScales {
        self.fp8_scales.as_ref().map_or_else(KvScales::default, |scales| scales[layer])
    }

    /// What multiplies the scores before a softmax in base two.
    pub fn base_two_scale(&self) -> f32 {
        self.scale.map_or_else(|| LOG2_E / (self.head_dim as f32).sqrt(), |scale| LOG2_E * scale)
    }
}

/// What a buffer is for, from which a back end chooses its precision.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum BufferKind {
    /// Values that are added up or compared: the residual stream, what is added to it, and logits.
    Sums,
    /// The inputs of matrix products and of attention, which may be as narrow as the weights.
    Operands,
}

impl BufferKind {
    /// Of an element, on a device whose operands have 16 bits.
    pub fn element_bytes(self) -> usize {
        if self == Self::Sums { 4 } else { 2 }
    }
}

/// How a matrix will be used, so that a back end can choose its kernels before the first step.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Usage {
    /// For products of up to so many rows, into buffers of this kind.
    Product { rows: usize, output: BufferKind },
    /// For products of up to so many rows, all of one request. No batch can change their bits, in any order of sums.
    Unbatched { rows: usize },
    /// For [`MixExperts::experts`]. This many of its kind are loaded in a row, from this one on.
    Expert { remaining: usize },
    /// For looking rows up, or for products whose speed does not matter.
    Table,
}

/// What is applied to each output of a matrix product, after the bias.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activation {
    Identity,
    /// By the error function.
    Gelu,
    /// By the approximation with `tanh`.
    GeluTanh,
    /// `x * sigmoid(1.702 * x)`.
    QuickGelu,
    Relu,
    Silu,
    Tanh,
}

/// How a gate `g` and an up projection `u` become one value. Each gives zero for zeros.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Gate {
    /// `silu(g) * u`.
    Silu,
    Gelu,
    GeluTanh,
    /// The same times `factor`, for a product that would outgrow float16.
    ScaledGeluTanh {
        factor: f32,
    },
    /// `g * sigmoid(alpha * g) * (u + 1)`, with `g` at most `limit` and `u` within `±limit`.
    Clamped {
        alpha: f32,
        limit: f32,
    },
}

/// An RMS norm or a layer norm, over vectors of type `V`.
pub struct Norm<V> {
    pub weight: V,
    pub bias: Option<V>,
    /// Whether the mean is taken away first, as in a layer norm.
    pub centred: bool,
    /// Whether the result also replaces the sum that it was made from, as in a post-norm block.
    pub in_place: bool,
    pub epsilon: f32,
}

/// How the rows of a span become one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pooling {
    First,
    Last,
    Mean,
    Max,
}

/// A list of operations that depends only on the shape of the batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Graph {
    /// From tokens to final hidden states.
    Layers,
    /// From hidden states to the logits of the picks that start at this index.
    Logits(usize),
    /// From final hidden states to a draft head's keys and values.
    HeadKeys,
    /// From those states to the head's own.
    Head,
}

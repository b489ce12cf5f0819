//! What a device must do to run a model.
//!
//! A model is written once against [`Backend`]: coarse, fused operations on buffers that exist before the first
//! step. No operation takes or returns anything that varies from step to step. Tokens, positions and block tables
//! live on the device, so a back end may record a list of operations once and replay it.

mod batch;
mod collective;
mod quantize;
mod quantized;
mod sampling;
mod weights;

use std::ops::Range;

pub use batch::{Batch, Pick, Slot, Span};
pub use collective::Collective;
pub use quantize::Rounded;
pub use quantized::{GROUP_SIZES, Grid, Layout, PADDING, Quantized, ROTATED_GROUP};
pub use sampling::{
    Choice, Logprobs, MAX_ALTERNATIVES, Masks, SamplingRules, gumbel, random_bits, random_key, random_key_from,
};
pub use weights::{HostLinear, HostMatrix, HostWeight, Precision};

/// Tokens in a KV block.
pub const BLOCK_SIZE: usize = 16;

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
    /// The width of the row that a step emits for each sequence, or 0 for a model that samples.
    pub emitted_width: usize,
    /// The part of the vocabulary that each rank holds, in rank order.
    pub vocab: Vec<Range<usize>>,
}

/// The attention heads of one rank, and the size of their KV pool.
#[derive(Clone, Debug)]
pub struct AttentionShape {
    pub layers: usize,
    pub blocks: usize,
    pub head_dim: usize,
    /// For each KV head, the query heads that read it. The counts differ where a rank holds part of a group.
    pub groups: Vec<Range<usize>>,
    pub rotation: Rotation,
    /// For each layer, how many keys a query sees, its own included. `None` is no limit.
    pub windows: Vec<Option<usize>>,
    /// Whether a query sees only the keys up to its own, or those to the end of its span.
    pub causal: bool,
}

/// RoPE. With `n` frequencies it turns the first `2 * n` columns of each query and key, which may be none.
#[derive(Clone, Debug)]
pub struct Rotation {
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
}

/// What a buffer is for, from which a back end chooses its precision.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Holds {
    /// Values that are added up or compared: the residual stream, what is added to it, and logits.
    Sums,
    /// The inputs of matrix products and of attention, which may be as narrow as the weights.
    Operands,
}

/// What is applied to each output of a matrix product, after the bias.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activation {
    Identity,
    /// By the error function.
    Gelu,
    /// By the approximation with `tanh`.
    GeluTanh,
    Relu,
    Tanh,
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
}

/// A device, and one rank's share of a replica on it.
///
/// A step is `begin`, the model's graphs, `sample` for each run of picks, `finish` and `collect`. Only `collect`
/// must wait for the device; the rest may just queue work. Where they do, a step's first graphs are queued before the
/// step before it is collected, and its `sample` after, so that masks can follow from the newest tokens.
pub trait Backend: Sized {
    /// A weight `[outputs, inputs]`, in whatever packing and precision suits the device.
    type Matrix;
    /// A weight `[width]`.
    type Vector;
    /// Activations `[rows, width]`. An operation's output has as many rows as its input.
    type Buffer;
    /// The paged keys and values of every layer.
    type KvPool;
    /// Whether it multiplies by [rotated](Layout::rotated) weights. They cannot serve as a table.
    const TAKES_ROTATED: bool = false;

    /// Loads matrices that share an input as one, their outputs side by side. They are all dense, or all quantised
    /// with equal layouts; and all but the last have a multiple of 16 outputs.
    fn matrix(&mut self, parts: &[HostLinear<'_>], activation: Activation) -> Result<Self::Matrix>;
    /// Loads a matrix whose product is `silu(gate x) * (up x)`. The two are alike in shape and layout.
    fn gated_matrix(&mut self, gate: &HostLinear<'_>, up: &HostLinear<'_>) -> Result<Self::Matrix>;
    /// Loads the one row of `values`.
    fn vector(&mut self, values: &HostMatrix<'_>) -> Result<Self::Vector>;
    fn buffer(&mut self, rows: usize, width: usize, holds: Holds) -> Result<Self::Buffer>;
    fn kv_pool(&mut self, shape: AttentionShape) -> Result<Self::KvPool>;
    /// The most picks whose logits exist at once.
    fn max_picks(&self) -> usize;

    /// Puts a new sequence in `slot`, with no blocks.
    fn open(&mut self, slot: Slot, tokens: &[u32], prompt_length: usize, rules: SamplingRules);
    /// Writes guesses at the tokens from position `first` on. Whatever is sampled at their positions replaces them.
    fn guess(&mut self, slot: Slot, first: usize, tokens: &[u32]);
    /// Appends to the block table of the sequence in `slot`.
    fn add_blocks(&mut self, slot: Slot, blocks: &[u32]);
    /// Makes `batch` the one that operations work on.
    fn begin(&mut self, batch: &Batch) -> Result<()>;
    /// Runs `operations`, or replays a recording of them made for a batch of this shape.
    fn run(&mut self, graph: Graph, operations: impl FnOnce(&mut Self) -> Result<()>) -> Result<()>;

    /// Looks up each token of the batch in this rank's part of the vocabulary; any other token gives zeros.
    /// The table may be quantised, with its inputs in order.
    fn embed(&mut self, table: &Self::Matrix, out: &mut Self::Buffer) -> Result<()>;
    /// Adds to each row the row of `positions` for its position, and that of `segments` for its segment. Both are dense.
    fn add_positions(
        &mut self,
        positions: &Self::Matrix,
        segments: Option<&Self::Matrix>,
        out: &mut Self::Buffer,
    ) -> Result<()>;
    /// Adds `delta` to `residual`, and writes the norm of the sum.
    fn add_norm(
        &mut self,
        residual: &mut Self::Buffer,
        delta: Option<&Self::Buffer>,
        norm: &Norm<Self::Vector>,
        out: &mut Self::Buffer,
    ) -> Result<()>;
    fn linear(&mut self, input: &Self::Buffer, weight: &Self::Matrix, out: &mut Self::Buffer) -> Result<()>;
    /// Rotates the queries and keys of `qkv`, `[rows, query heads + 2 * KV heads, head_dim]`, and stores keys and values.
    /// `norms` are RMS norms `[head_dim]` of each query and of each key, before the rotation.
    fn rotate_and_store(
        &mut self,
        qkv: &mut Self::Buffer,
        norms: Option<&[Norm<Self::Vector>; 2]>,
        pool: &mut Self::KvPool,
        layer: usize,
    ) -> Result<()>;
    /// Drops from the batch, and from these buffers, every row but each span's `outputs`.
    fn keep_outputs(&mut self, buffers: [&mut Self::Buffer; 2]) -> Result<()>;
    /// Attention of the queries in `qkv` over the pool.
    fn attend(&mut self, qkv: &Self::Buffer, pool: &Self::KvPool, layer: usize, out: &mut Self::Buffer) -> Result<()>;
    /// Sums `buffer` over the ranks.
    fn all_reduce(&mut self, buffer: &mut Self::Buffer) -> Result<()>;
    /// Copies the row of each of these picks.
    fn gather(&mut self, input: &Self::Buffer, picks: Range<usize>, out: &mut Self::Buffer) -> Result<()>;
    /// Makes one row for each span from `input`, which holds sums. `out` may hold either kind.
    fn pool(&mut self, input: &Self::Buffer, pooling: Pooling, out: &mut Self::Buffer) -> Result<()>;

    /// Makes `rows`, which holds sums and has a row for each span, the result of a step that has no picks.
    fn emit(&mut self, rows: &Self::Buffer) -> Result<()>;
    /// Samples or scores these picks on rank 0, from every rank's `logits`, and appends the sampled tokens to their
    /// sequences on every rank. It stands outside the graphs so that token masks can be made while they run.
    fn sample(&mut self, logits: &Self::Buffer, picks: Range<usize>, masks: &Masks) -> Result<()>;
    /// Ends the step's operations, and starts its choices on their way to the host.
    fn finish(&mut self) -> Result<()>;
    /// Whether every finished step has run. Until then another may begin; a back end that always says yes never overlaps.
    fn is_idle(&mut self) -> Result<bool>;
    /// Waits for the oldest step not yet collected. Rank 0 gets a choice for each pick, and other ranks none.
    fn collect(&mut self) -> Result<&[Choice]>;
    /// What the step last collected emitted, `[spans, width]`.
    fn emitted(&self) -> &[f32];
}

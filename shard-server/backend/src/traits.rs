//! A device's jobs, a trait for each. A graph asks for those that it uses, and a new kind of layer brings its own.

use std::ops::Range;

use crate::{
    Activation, Adapters, AttentionShape, Batch, BlockTable, BufferKind, Gate, Graph, HostDeltaNet, HostLinear,
    HostMatrix, ImageOperations, Masks, Norm, PictureOperations, Pooling, Result, Routing, SamplingRules, ScoredToken,
    Slot, Tensors, Usage,
};

/// A device that can do every job, and one rank's share of a replica on it.
pub trait Backend:
    LoadWeights
    + Operations
    + PagedAttention
    + MixExperts
    + Recurrence
    + ImageOperations
    + PictureOperations
    + Adapters
    + Sampling
    + Pooler
    + Stepping
{
}

impl<B> Backend for B where
    B: LoadWeights
        + Operations
        + PagedAttention
        + MixExperts
        + Recurrence
        + ImageOperations
        + PictureOperations
        + Adapters
        + Sampling
        + Pooler
        + Stepping
{
}

/// Takes weights from the host.
pub trait LoadWeights: Tensors {
    /// Whether it multiplies by [rotated](crate::Layout::rotated) weights. They cannot serve as a table.
    const TAKES_ROTATED: bool = false;

    /// Loads matrices that share an input as one, their outputs side by side. They are all dense, or all quantised
    /// with equal layouts; and all but the last have a multiple of 16 outputs.
    fn matrix(&mut self, parts: &[HostLinear<'_>], activation: Activation, usage: Usage) -> Result<Self::Matrix>;
    /// Loads a matrix whose product is `gate` of its two parts' products. The two are alike in shape and layout.
    /// It gives operands.
    fn gated_matrix(&mut self, gate_and_up: [&HostLinear<'_>; 2], gate: Gate, usage: Usage) -> Result<Self::Matrix>;
    /// Loads the one row of `values`.
    fn vector(&mut self, values: &HostMatrix<'_>) -> Result<Self::Vector>;
}

/// The operations on the rows of a batch that every graph uses.
pub trait Operations: Tensors {
    fn buffer(&mut self, rows: usize, width: usize, kind: BufferKind) -> Result<Self::Buffer>;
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
    /// Multiplies `buffer`, which holds sums, by `factor`.
    fn scale(&mut self, buffer: &mut Self::Buffer, factor: f32) -> Result<()>;
    /// Turns each `x` of `buffer`, which holds sums, into `cap * tanh(x / cap)`.
    fn soft_cap(&mut self, buffer: &mut Self::Buffer, cap: f32) -> Result<()>;
    /// Multiplies `buffer` by `factors`, or by their `sigmoid`. They are sums, as wide as it or one for each row.
    fn modulate(&mut self, buffer: &mut Self::Buffer, factors: &Self::Buffer, sigmoid: bool) -> Result<()>;
    /// Copies `sums` to a buffer of operands that is as wide.
    fn to_operands(&mut self, sums: &Self::Buffer, out: &mut Self::Buffer) -> Result<()>;
    /// Sums `buffer` over the ranks.
    fn all_reduce(&mut self, buffer: &mut Self::Buffer) -> Result<()>;
    /// Writes to `first` the sum over [`crate::Limits::sum_tree`], of which this rank's subtrees are `first` and `rest`.
    fn all_reduce_subtrees(&mut self, first: &mut Self::Buffer, rest: &[Self::Buffer]) -> Result<()>;
    /// Adds `other` to `sums`.
    fn add(&mut self, sums: &mut Self::Buffer, other: &Self::Buffer) -> Result<()>;
    /// Fills `out` with the columns of `input` from `first` on. Both hold operands.
    fn copy_columns(&mut self, input: &Self::Buffer, first: usize, out: &mut Self::Buffer) -> Result<()>;
    /// Drops from the batch, and from these buffers, every row but each span's `outputs`.
    fn keep_outputs(&mut self, buffers: &mut [Option<&mut Self::Buffer>]) -> Result<()>;
}

/// Attention over keys and values that lie in blocks.
pub trait PagedAttention: Tensors {
    /// The paged keys and values of layers whose heads are alike. A model may have several.
    type KvPool;

    fn kv_pool(&mut self, shape: AttentionShape) -> Result<Self::KvPool>;
    /// Appends to a block table of the sequence in `slot`.
    fn add_blocks(&mut self, slot: Slot, table: BlockTable, blocks: &[u32]);
    /// Rotates the queries and keys of `qkv`, `[rows, query heads + 2 * KV heads, head_dim]`, and stores keys and values.
    /// `norms` are RMS norms `[head_dim]` of each query and of each key, before the rotation.
    fn rotate_and_store(
        &mut self,
        qkv: &mut Self::Buffer,
        norms: Option<&[Norm<Self::Vector>; 2]>,
        pool: &mut Self::KvPool,
        layer: usize,
    ) -> Result<()>;
    /// The same for the queries alone, in a layer that reads another's keys and values. It stores nothing.
    fn rotate_queries(
        &mut self,
        qkv: &mut Self::Buffer,
        norm: Option<&Norm<Self::Vector>>,
        pool: &Self::KvPool,
    ) -> Result<()>;
    /// Attention of the queries in `qkv` over the pool.
    fn attend(&mut self, qkv: &Self::Buffer, pool: &Self::KvPool, layer: usize, out: &mut Self::Buffer) -> Result<()>;
}

/// Mixtures of experts. Rows are grouped by expert on the device, and only the experts that have rows are read.
pub trait MixExperts: Tensors {
    /// From each expert's gated matrix and its down projection, which were loaded for [`Usage::Expert`] and are stored alike.
    fn experts(
        &mut self,
        routing: Routing,
        inputs: Vec<Self::Matrix>,
        outputs: Vec<Self::Matrix>,
    ) -> Result<Self::Experts>;
    /// Writes the weighted sum of the outputs of the experts that each row's `logits` choose, in the order of choice.
    fn mix_experts(
        &mut self,
        input: &Self::Buffer,
        logits: &Self::Buffer,
        experts: &Self::Experts,
        out: &mut Self::Buffer,
    ) -> Result<()>;
}

/// Layers that carry a state from token to token, in the slots that [`Batch::states`] names.
pub trait Recurrence: Tensors {
    fn delta_net(&mut self, net: HostDeltaNet) -> Result<Self::DeltaNet>;
    /// The first of `inputs` has every query, key, value and output gate in turn. The second holds the heads' strengths
    /// and time steps, as sums. `convolved` is room for queries, keys and values, as sums.
    fn recur(
        &mut self,
        inputs: [&Self::Buffer; 2],
        net: &mut Self::DeltaNet,
        convolved: &mut Self::Buffer,
        out: &mut Self::Buffer,
    ) -> Result<()>;
}

/// From logits to tokens, for a model that generates.
pub trait Sampling: Tensors {
    /// The most picks whose logits exist at once.
    fn max_picks(&self) -> usize;
    /// Writes guesses at the tokens from position `first` on. Whatever is sampled at their positions replaces them.
    fn guess(&mut self, slot: Slot, first: usize, tokens: &[u32]);
    /// As [`Operations::embed`], for the token after each of the batch's. A row that has none gets any finite values.
    fn embed_next(&mut self, table: &Self::Matrix, out: &mut Self::Buffer) -> Result<()>;
    /// Gives every rank the `words` of rank 0: at most one for each sequence, and [`Self::max_picks`] in all. No step
    /// may be waiting to be collected.
    fn share(&mut self, words: &mut [u32]) -> Result<()>;
    /// Copies the row of each of these picks.
    fn gather(&mut self, input: &Self::Buffer, picks: Range<usize>, out: &mut Self::Buffer) -> Result<()>;
    /// Samples or scores these picks on rank 0, from every rank's `logits`, and appends the sampled tokens to their
    /// sequences on every rank. It stands outside the graphs so that token masks can be made while they run.
    fn sample(&mut self, logits: &Self::Buffer, picks: Range<usize>, masks: &Masks) -> Result<()>;
}

/// From hidden states to one row for each span, for a model that does not generate.
pub trait Pooler: Tensors {
    /// Makes one row for each span from `input`, which holds sums. `out` may hold either kind.
    fn pool(&mut self, input: &Self::Buffer, pooling: Pooling, out: &mut Self::Buffer) -> Result<()>;
    /// Makes `rows`, which holds sums and has a row for each span, the result of a step that has no picks.
    fn emit(&mut self, rows: &Self::Buffer) -> Result<()>;
    /// What the step last collected emitted, `[spans, width]`.
    fn emitted(&self) -> &[f32];
}

/// The life of a step: `begin`, the model's graphs, `sample` for each run of picks, `finish` and `collect`.
///
/// Only `collect` must wait for the device; the rest may just queue work. Where they do, a step's first graphs are
/// queued before the step before it is collected, and its `sample` after, so that masks can follow from the newest
/// tokens.
pub trait Stepping: Sized {
    /// Puts a new sequence in `slot`, with no blocks.
    fn open(&mut self, slot: Slot, tokens: &[u32], prompt_length: usize, rules: SamplingRules);
    /// Makes `batch` the one that operations work on.
    fn begin(&mut self, batch: &Batch) -> Result<()>;
    /// Runs `operations`, or replays a recording of them made for a batch of this shape.
    fn run(&mut self, graph: Graph, operations: impl FnOnce(&mut Self) -> Result<()>) -> Result<()>;
    /// Ends the step's operations, and starts its choices on their way to the host.
    fn finish(&mut self) -> Result<()>;
    /// Whether every finished step has run. Until then another may begin; a back end that always says yes never overlaps.
    fn is_idle(&mut self) -> Result<bool>;
    /// Waits for the oldest step not yet collected. Rank 0 gets a choice for each pick, and other ranks none.
    fn collect(&mut self) -> Result<&[ScoredToken]>;
}

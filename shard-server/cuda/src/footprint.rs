//! What the CUDA back end allocates on its GPU, from the functions that size its allocations.

use shardfleet_backend::{BLOCK_SIZE, BufferKind, ExpertsShape, Footprint, HeadShape, Limits, MatrixShape, Storage};

use crate::{
    attention::KvPool,
    buffer::Buffer,
    experts::Mixer,
    params::{Half, padded},
    peers::Peers,
    products::{SLAB_BYTES, gate_scratch_bytes, rounded_lens},
    sampler::Sampler,
    step::Step,
};

/// The driver's context, libraries and graphs, and the small tables.
const RESERVE_BYTES: usize = 1 << 30;
/// What a plan allows each rank of a group for NCCL, whose users report from 0.5 to 1.6 GB.
pub const NCCL_BYTES: usize = 1536 << 20;

/// Enough patches that each product fills a GPU, and outlasts its launch.
pub const BAND_VALUES: usize = 32 << 20;

pub fn nccl_bytes(limits: &Limits) -> usize {
    if limits.ranks() > 1 { NCCL_BYTES } else { 0 }
}

/// The sizes of a [`crate::Cuda`].
pub struct CudaFootprint;

/// A decoding step reads the output layer once up to this many sequences, and prompts are scored in runs as long.
pub fn max_picks(limits: &Limits) -> usize {
    limits.sequences.clamp(32, 256)
}

/// The floats in which each rank of a group gathers every rank's logits.
pub fn gathered_logits(limits: &Limits) -> usize {
    let gathers = limits.samples() && limits.ranks() > 1;
    if gathers { limits.ranks() * max_picks(limits) * padded(limits.widest_vocab()) } else { 0 }
}

/// `keep_outputs` moves the residual stream through the scratch.
pub fn row_scratch_bytes(limits: &Limits) -> usize {
    if limits.images { 0 } else { Buffer::size(limits.step_tokens, limits.widest_input, BufferKind::Sums) }
}

/// It moves queries, keys and values through it too.
pub fn qkv_scratch_bytes(limits: &Limits, heads: HeadShape) -> usize {
    Buffer::size(limits.step_tokens, heads.qkv_width(), BufferKind::Operands)
}

impl Footprint for CudaFootprint {
    fn max_picks(&self, limits: &Limits) -> usize {
        max_picks(limits)
    }

    fn buffer_bytes(&self, rows: usize, width: usize, kind: BufferKind) -> usize {
        Buffer::size(rows, width, kind)
    }

    fn kv_bytes_per_token(&self, heads: HeadShape) -> usize {
        KvPool::block_bytes(heads) / BLOCK_SIZE
    }

    fn overhead_bytes(&self, rank: usize, limits: &Limits, matrices: &[MatrixShape], heads: &[HeadShape]) -> usize {
        // Each of these is one allocation, as large as its largest use.
        let (mut scratch, mut slab, mut reordered, mut rounded) = (row_scratch_bytes(limits), 0, 0, 0);
        for &heads in heads {
            scratch = scratch.max(qkv_scratch_bytes(limits, heads));
        }
        for matrix in matrices {
            if matrix.gated {
                scratch = scratch.max(gate_scratch_bytes(limits.step_tokens, matrix.outputs));
            }
            if let Storage::Quantized { act_order, fp8, .. } = matrix.storage {
                if fp8 {
                    let [codes, scales] = rounded_lens(limits.step_tokens, matrix.inputs.len());
                    rounded = rounded.max(codes + scales * size_of::<f32>());
                }
                slab = slab.max(SLAB_BYTES.min(matrix.outputs * matrix.inputs.len() * size_of::<Half>()));
                if act_order {
                    // How far a slice's groups are padded is in the weights. The whole row stands for it.
                    reordered =
                        reordered.max(Buffer::size(limits.step_tokens, matrix.all_inputs, BufferKind::Operands));
                }
            }
        }
        let samples = rank == 0 && limits.samples();
        let sampler = if samples { Sampler::table_lens(limits, max_picks(limits)).iter().sum() } else { 0 };
        let words = Step::table_lens(limits).iter().sum::<usize>()
            + sampler
            + gathered_logits(limits)
            + Peers::received_len(limits);
        scratch + slab + reordered + rounded + words * size_of::<u32>() + RESERVE_BYTES + nccl_bytes(limits)
    }

    fn mixing_bytes(&self, limits: &Limits, shapes: &[ExpertsShape], act_order: bool) -> usize {
        shapes.iter().map(|&shape| Mixer::bytes(shape, limits.step_tokens, act_order)).max().unwrap_or(0)
    }

    fn full_attention_bytes(&self, _: usize, _: usize) -> usize {
        0
    }

    fn band_values(&self) -> usize {
        BAND_VALUES
    }

    fn is_host(&self) -> bool {
        false
    }
}

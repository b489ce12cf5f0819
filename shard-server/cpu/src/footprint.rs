//! What the CPU back end allocates, from the functions that size its allocations.

use shardfleet_backend::{BufferKind, ExpertsShape, Footprint, HeadShape, Limits, MatrixShape};

use crate::{
    buffer::Buffer,
    kernels::{
        attention::Attention, compact, experts::Mixer, full_attention::FullAttention, kv_pool::KvPool, scratch::Scratch,
    },
    sampler::Sampler,
    shared_memory::BYTES_PER_RANK,
};

/// With this many rows the output layer is bound by arithmetic, so more would only cost memory.
pub const MAX_PICKS: usize = 32;
/// Few enough patches to stay in the last cache until their product reads them.
pub const BAND_VALUES: usize = 1 << 20;
/// Code, stacks, gRPC buffers, block tables, and whatever else is small.
const PROCESS_BYTES: usize = 10 << 20;

/// The sizes of a [`crate::Cpu`] with this many threads.
pub struct CpuFootprint {
    pub threads: usize,
    /// As [`crate::Isa::has_compact_weights`].
    pub compact_weights: bool,
}

impl CpuFootprint {
    /// One thread, on any processor.
    pub const PLAIN: Self = Self { threads: 1, compact_weights: false };
}

/// Rank 0 has a sampler for each thread that can have a pick.
pub fn sampler_count(rank: usize, limits: &Limits, threads: usize) -> usize {
    if rank == 0 && limits.samples() { threads.min(MAX_PICKS) } else { 0 }
}

/// The floats in which rank 0 of a group gathers every rank's logits.
pub fn gathered_logits(rank: usize, limits: &Limits) -> usize {
    let gathers = rank == 0 && limits.samples() && limits.ranks() > 1;
    if gathers { limits.ranks() * Buffer::len(MAX_PICKS, limits.widest_vocab()) } else { 0 }
}

impl Footprint for CpuFootprint {
    fn max_picks(&self, _: &Limits) -> usize {
        MAX_PICKS
    }

    fn bytes_saved(&self, weights: usize) -> usize {
        if self.compact_weights { (weights - compact::len(weights)) * size_of::<i16>() } else { 0 }
    }

    fn buffer_bytes(&self, rows: usize, width: usize, _: BufferKind) -> usize {
        Buffer::len(rows, width) * size_of::<f32>()
    }

    fn kv_bytes_per_token(&self, heads: HeadShape) -> usize {
        KvPool::bytes_per_token(heads)
    }

    fn overhead_bytes(&self, rank: usize, limits: &Limits, _: &[MatrixShape], heads: &[HeadShape]) -> usize {
        let (sequences, positions) = (limits.sequences, limits.sequence_tokens);
        // At most a whole head turns.
        let rotations: usize = heads.iter().map(|heads| KvPool::rotations_len(positions, heads.head_dim)).sum();
        let emitted = sequences * limits.emitted_width;
        let floats =
            rotations + Attention::shared_len(self.threads, positions) + gathered_logits(rank, limits) + emitted;
        let tokens = sequences * positions * size_of::<u32>();
        let samplers = sampler_count(rank, limits, self.threads) * Sampler::bytes(limits.vocab_size());
        let inputs = Scratch::bytes(limits.step_tokens, limits.widest_input);
        let collective = if limits.ranks() > 1 { BYTES_PER_RANK } else { 0 };
        floats * size_of::<f32>() + tokens + samplers + inputs + collective + PROCESS_BYTES
    }

    fn mixing_bytes(&self, limits: &Limits, shapes: &[ExpertsShape], _: bool) -> usize {
        let inputs =
            |&it: &ExpertsShape| Scratch::bytes(Mixer::pairs(it, limits.step_tokens), it.hidden.max(it.columns));
        let mixers: usize = shapes.iter().map(|&shape| Mixer::bytes(shape, limits.step_tokens)).sum();
        mixers + shapes.iter().map(inputs).max().unwrap_or(0)
    }

    fn full_attention_bytes(&self, rows: usize, head_dim: usize) -> usize {
        FullAttention::bytes(self.threads, rows, head_dim)
    }

    fn band_values(&self) -> usize {
        BAND_VALUES
    }

    fn is_host(&self) -> bool {
        true
    }
}

//! The bytes of one rank's weights, dense or packed.

use std::ops::Range;

use crate::memory::{Shard, wide};
use shardfleet_checkpoint::{Head, Mlp, Quantization};

/// The group sizes that kernels have.
const KERNEL_GROUPS: [usize; 3] = [128, 64, 32];
/// A packed group's scale and zero point.
const GRID_BYTES: usize = 4;
const GPU_SLAB_BYTES: u128 = 128 << 20;

impl Shard<'_> {
    /// Its slice of every matrix, and its norms and biases in f32.
    pub(crate) fn weights(&self) -> u128 {
        let Self { config, slice, .. } = self;
        let (block, hidden, form) = (config.block, config.hidden_size, config.quantization);
        let attended = slice.heads.start * config.head_dim..slice.heads.end * config.head_dim;
        let whole_row = |form| self.row(form, 0..hidden, hidden);
        let matrices = (self.qkv_outputs() + self.mlp_outputs()) * whole_row(form)
            + wide(hidden) * self.row(form, attended, config.num_heads * config.head_dim)
            + wide(hidden) * self.row(form, slice.mlp.clone(), config.intermediate_size);

        let times = |present: bool, count: u128| if present { count } else { 0 };
        let norm = wide(hidden) * if block.layer_norm { 2 } else { 1 };
        let summed_bias = times(self.rank == 0, wide(hidden));
        let vectors = 2 * norm
            + times(block.output_norms, 2 * norm)
            + times(block.qk_norm, 2 * wide(config.head_dim))
            + times(block.qkv_bias, self.qkv_outputs())
            + times(block.output_bias, summed_bias)
            + times(block.mlp_bias, self.mlp_outputs() + summed_bias);

        let tables =
            wide(slice.vocab.len()) * if config.tie_word_embeddings || config.encoder.is_some() { 1 } else { 2 };
        let tables =
            tables * whole_row(form.and_then(Quantization::of_vocabulary).filter(|_| config.encoder.is_none()));
        let positions = times(config.has_position_table(), wide(config.max_position_embeddings)) * whole_row(None);
        let encoder_rows = config.encoder.as_ref().map_or(0, |encoder| match &encoder.head {
            Head::Embedding(_) => encoder.segments,
            Head::Labels { names, .. } => encoder.segments + hidden + names.len(),
        });
        let others = positions + wide(encoder_rows) * whole_row(None);
        wide(config.num_layers) * (matrices + 4 * vectors) + tables + others + 4 * norm
    }

    /// A GPU multiplies many rows by a packed matrix through a 16-bit copy of a slab of it. Act-order also takes a
    /// copy of the `rows` inputs, in the matrix's order.
    pub(crate) fn gpu_unpacking(&self, rows: u128) -> u128 {
        let Self { config, slice, .. } = self;
        let vocabulary = config.quantize().map_or(0, |_| wide(slice.vocab.len()));
        let outputs = self.qkv_outputs().max(self.mlp_outputs()).max(vocabulary);
        let slab = config.quantization.map_or(0, |_| (2 * outputs * wide(config.hidden_size)).min(GPU_SLAB_BYTES));
        let is_reordered = config.packing().is_some_and(|packing| packing.act_order);
        slab + if is_reordered { 2 * rows * wide(config.hidden_size.max(config.intermediate_size)) } else { 0 }
    }

    fn qkv_outputs(&self) -> u128 {
        wide(self.slice.heads.len() + 2 * self.slice.kv_heads.len()) * wide(self.config.head_dim)
    }

    fn mlp_outputs(&self) -> u128 {
        wide(self.slice.mlp.len()) * if self.config.block.mlp == Mlp::GatedSilu { 2 } else { 1 }
    }

    /// The bytes of one output's weights for some of a matrix's `width` inputs.
    fn row(&self, form: Option<Quantization>, inputs: Range<usize>, width: usize) -> u128 {
        let Some(form) = form else { return wide(inputs.len() * self.dtype.bytes()) };
        let group = form.group_size().unwrap_or(width);
        let is_scattered = inputs.len() < width && self.config.packing().is_some_and(|packing| packing.act_order);
        let packed_groups = |size: usize| {
            if is_scattered {
                // The slice has a random part of every group, and pads each by half a packed group on average.
                let groups = width.div_ceil(group);
                return (inputs.len() / size + groups.div_ceil(2)).max(groups * (inputs.len() / groups).div_ceil(size));
            }
            let head = (inputs.start.next_multiple_of(group) - inputs.start).min(inputs.len());
            let rest = inputs.len() - head;
            head.div_ceil(size) + rest / group * group.div_ceil(size) + (rest % group).div_ceil(size)
        };
        let bytes = KERNEL_GROUPS.map(|size| packed_groups(size) * (size * form.bits() / 8 + GRID_BYTES));
        wide(bytes.into_iter().fold(usize::MAX, usize::min))
    }
}

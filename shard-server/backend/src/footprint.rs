//! What a back end would allocate, asked without a device or a weight, so that a model can be planned anywhere.

use std::ops::Range;

use crate::{BufferKind, ExpertsShape, Limits, Precision, fp4, quantized::tightest_group_size};

/// A back end's sizes in bytes. It answers from the functions that size its allocations.
pub trait Footprint {
    /// As [`crate::Sampling::max_picks`].
    fn max_picks(&self, limits: &Limits) -> usize;
    /// How much less than two bytes each it takes for this many weights of bfloat16 matrices.
    fn bytes_saved(&self, _bf16_weights: usize) -> usize {
        0
    }
    /// Of an [`crate::Operations::buffer`].
    fn buffer_bytes(&self, rows: usize, width: usize, kind: BufferKind) -> usize;
    /// Of one layer of a [`crate::PagedAttention::kv_pool`].
    fn kv_bytes_per_token(&self, heads: HeadShape) -> usize;
    /// All that it takes for itself, to multiply by `matrices` and to attend in pools of `heads`.
    fn overhead_bytes(&self, rank: usize, limits: &Limits, matrices: &[MatrixShape], heads: &[HeadShape]) -> usize;
    /// What it takes to mix experts of these shapes, some of which may have their inputs reordered.
    fn mixing_bytes(&self, limits: &Limits, shapes: &[ExpertsShape], act_order: bool) -> usize;
    /// What [`crate::ImageOperations::prepare_attention`] takes. Several calls take the most that any does.
    fn full_attention_bytes(&self, rows: usize, head_dim: usize) -> usize;
    /// As [`crate::ImageOperations::BAND_VALUES`].
    fn band_values(&self) -> usize;
    /// Whether its memory is the host's.
    fn is_host(&self) -> bool;
}

/// The attention heads that one rank has of a layer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct HeadShape {
    pub query_heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    /// Whether keys and values are kept as FP8, instead of in 16 bits.
    pub fp8: bool,
}

/// One rank's part of a matrix.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MatrixShape {
    /// Those of a gate are included.
    pub outputs: usize,
    /// Its part of the whole matrix's `all_inputs`.
    pub inputs: Range<usize>,
    pub all_inputs: usize,
    pub gated: bool,
    pub storage: Storage,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Storage {
    Dense(Precision),
    Fp4,
    /// The source has a scale for each `group_size` inputs, which with `act_order` are scattered over the row.
    Quantized {
        bits: usize,
        group_size: usize,
        act_order: bool,
        fp8: bool,
    },
}

impl HeadShape {
    /// Of one element of a key or a value in the pool.
    pub fn element_bytes(self) -> usize {
        if self.fp8 { 1 } else { 2 }
    }

    /// The values in a row of queries, keys and values.
    pub fn qkv_width(self) -> usize {
        (self.query_heads + 2 * self.kv_heads) * self.head_dim
    }

    /// The values in a row of attention's output.
    pub fn output_width(self) -> usize {
        self.query_heads * self.head_dim
    }
}

impl MatrixShape {
    /// Of its weights, on any back end, less the padding of its edges and before [`Footprint::bytes_saved`].
    pub fn bytes(&self) -> usize {
        let (inputs, count) = (&self.inputs, self.inputs.len());
        let (bits, group, act_order) = match self.storage {
            Storage::Dense(precision) => return self.outputs * count * precision.bytes(),
            Storage::Fp4 => return self.outputs * fp4::row_bytes(count),
            Storage::Quantized { bits, group_size, act_order, .. } => (bits, group_size, act_order),
        };
        let packed_groups = |size: usize| {
            if act_order && count < self.all_inputs {
                // The slice has a random part of every group, and pads each by half a packed group on average.
                let groups = self.all_inputs.div_ceil(group);
                return (count / size + groups.div_ceil(2)).max(groups * (count / groups).div_ceil(size));
            }
            let head = (inputs.start.next_multiple_of(group) - inputs.start).min(count);
            let rest = count - head;
            head.div_ceil(size) + rest / group * group.div_ceil(size) + (rest % group).div_ceil(size)
        };
        self.outputs * tightest_group_size(bits, packed_groups).1
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Layout;

    #[test]
    fn a_slice_of_quantised_inputs_is_counted_as_it_is_laid_out() {
        for (bits, group_size) in [(4, 16), (4, 128), (8, 64), (8, 1000)] {
            for inputs in [0..1000, 0..333, 64..256, 333..666, 990..1000] {
                let groups: Vec<u32> = inputs.clone().map(|input| (input / group_size) as u32).collect();
                let (layout, storage) =
                    (Layout::new(bits, &groups), Storage::Quantized { bits, group_size, act_order: false, fp8: false });
                let shape = MatrixShape { outputs: 3, inputs, all_inputs: 1000, gated: false, storage };
                assert_eq!(shape.bytes(), 3 * (layout.columns() * bits / 8 + 4 * layout.groups()), "{shape:?}");
            }
        }
    }
}

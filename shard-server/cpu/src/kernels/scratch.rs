//! The room that products work in, and the rounding of their inputs to 16 bits.
//!
//! Each chunk of each input row is rounded to `i16` with a scale of its own, which is finer than `f16` and confines an
//! outlier to its chunk.

use shardfleet_backend::Result;

use super::{
    matrix::{CHUNK, INPUT_LENGTH, Matrix, Panels},
    nibbles::InputRun,
    norm::sum_of_squares,
    packed::RUN,
    pool::{Disjoint, Pool},
    rotated::InputGroup,
    row_blocks::{RowBlock, RowBlocks},
    simd::{Isa, Simd, vectorised},
};
use crate::{
    buffer::Buffer,
    memory::{Arena, Region},
};

/// Only what the loaded matrices need.
#[derive(Default)]
pub struct Scratch {
    pub(super) fixed: Option<FixedInput>,
    pub(super) runs: Option<Region<InputRun>>,
    pub(super) groups: Option<Region<InputGroup>>,
    pub(super) blocks: Vec<RowBlock>,
}

impl Scratch {
    /// For `rows` of the `widest` input, in the largest form that a product rounds it to.
    pub fn bytes(rows: usize, widest: usize) -> usize {
        rows * widest * size_of::<i16>()
    }

    /// Makes room for `rows` of the input of `matrix`. Knowing the `widest` input of any saves growing again.
    pub fn reserve(&mut self, arena: &mut Arena, matrix: &Matrix, rows: usize, widest: usize) -> Result<()> {
        self.blocks.clear();
        self.blocks.reserve(rows);
        let columns = matrix.panels.packed().map_or(matrix.inputs, |packed| packed.layout.columns());
        // Padding makes some layouts wider than any input, each by a different amount.
        let room = if columns > widest.next_multiple_of(CHUNK) { columns * 5 / 4 } else { widest.max(columns) };
        match &matrix.panels {
            Panels::Float(_) | Panels::Fp4(_) => {}
            Panels::Packed(packed) if packed.layout.is_fp8() => {}
            Panels::Packed(packed) if packed.layout.bits == 4 => {
                if self.runs.as_ref().is_none_or(|runs| runs.len() < rows * columns / RUN) {
                    self.runs = Some(arena.resident_zeros(rows * room.div_ceil(RUN))?);
                }
            }
            Panels::Packed(packed) if packed.layout.rotated => {
                if self.groups.as_ref().is_none_or(|groups| groups.len() < rows * packed.layout.groups()) {
                    self.groups = Some(arena.resident_zeros(rows * room.div_ceil(packed.layout.group_size))?);
                }
            }
            _ => {
                if self.fixed.as_ref().is_none_or(|fixed| fixed.scales.len() < rows * columns.div_ceil(CHUNK)) {
                    self.fixed = Some(FixedInput::new(arena, rows, room)?);
                }
            }
        }
        Ok(())
    }
}

/// The input of a product, in fixed point.
pub(super) struct FixedInput {
    /// `[chunk, row, CHUNK]`, so that a tile's rows lie a constant apart.
    values: Region<i16>,
    /// `[chunk, row]`.
    scales: Region<f32>,
    rows: usize,
}

impl FixedInput {
    fn new(arena: &mut Arena, rows: usize, width: usize) -> Result<Self> {
        let chunks = rows * width.div_ceil(CHUNK);
        Ok(Self { values: arena.resident_zeros(chunks * CHUNK)?, scales: arena.resident_zeros(chunks)?, rows })
    }

    /// Where a tile's inputs start at `column`, and their scales.
    #[inline(always)]
    pub fn tile<const ROWS: usize>(&self, first_row: usize, column: usize) -> (*const i16, &[f32]) {
        let index = column / CHUNK * self.rows + first_row;
        (self.values[index * CHUNK..][..ROWS * CHUNK][column % CHUNK..].as_ptr(), &self.scales[index..][..ROWS])
    }

    pub fn fill(&mut self, isa: Isa, pool: &mut Pool, input: &Buffer, blocks: RowBlocks<'_>) -> &Self {
        self.rows = input.rows();
        let (values, scales) = (Disjoint::new(&mut self.values), Disjoint::new(&mut self.scales));
        pool.run_rows(input.rows(), |rows| {
            let mut room = [0.0; CHUNK];
            for row in rows {
                let packed = blocks.packed(row);
                let columns = packed.map_or(input.stride(), |packed| packed.layout.columns());
                vectorised!(isa, |simd| {
                    for (chunk, first) in (0..columns).step_by(CHUNK).enumerate() {
                        let floats = match packed {
                            Some(packed) => packed.gather(input.row(row), first, &mut room),
                            None => &input.row(row)[first..columns.min(first + CHUNK)],
                        };
                        let index = chunk * input.rows() + row;
                        // SAFETY: each row belongs to one task, and `index` to one chunk of one row.
                        let (values, scale) = unsafe { (values.part(index * CHUNK, CHUNK), scales.part(index, 1)) };
                        scale[0] = round_chunk(simd, floats, values);
                    }
                });
            }
        });
        self
    }
}

/// Rounds `floats` to integers, and returns the scale that restores them.
#[inline(always)]
pub fn round_chunk<S: Simd>(simd: S, floats: &[f32], integers: &mut [i16]) -> f32 {
    // Below this the squares underflow, and the length could come out too short.
    const SHORTEST: f32 = 1e-15;
    let length = sum_of_squares(simd, floats).sqrt() + SHORTEST;
    let factor = simd.splat(INPUT_LENGTH / length);
    for (floats, integers) in floats.chunks_exact(S::LANES).zip(integers.chunks_exact_mut(S::LANES)) {
        simd.store_i16(simd.mul(simd.load(floats), factor), integers);
    }
    length / INPUT_LENGTH
}

//! Products with rotated 8-bit weights, whose inputs have 8 bits too.
//!
//! Each group of inputs is rotated as the weights were, which keeps every dot product and spreads an outlier over its
//! group. It is then rounded so that neighbours add up to 128 at most, and two products with any codes fit an `i16`. A
//! group's sum is an exact integer, and groups add in order.

use shardfleet_backend::ROTATED_GROUP as GROUP;

use super::{
    packed::Packed,
    pool::{Disjoint, Pool},
    row_blocks::RowBlocks,
    simd::{Simd, vectorised},
    tile::{Prefetch, Tile, add_scaled},
};
use crate::{buffer::Buffer, memory::Element};

/// The most vectors that a group fills.
const VECTORS: usize = GROUP / 8;

/// One group of one row of the input.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct InputGroup {
    pub values: [i8; GROUP],
    pub scale: f32,
    /// Minus the sum of `values`, by which a zero point is multiplied, and then a zero.
    pub negated_sum: [i16; 2],
}

impl Default for InputGroup {
    fn default() -> Self {
        Self { values: [0; GROUP], scale: 0.0, negated_sum: [0; 2] }
    }
}

impl Element for InputGroup {}

impl InputGroup {
    #[inline(always)]
    fn round<S: Simd>(&mut self, simd: S, floats: &[f32]) {
        const LEAST: f32 = 1e-30;
        let (count, rotated) = (GROUP / S::LANES, rotate(simd, &floats[..GROUP]));
        let mut largest = simd.splat(LEAST);
        for &x in &rotated[..count] {
            largest = simd.max(simd.max(simd.abs(x), simd.abs(simd.add(x, simd.swap_lanes(x, 1)))), largest);
        }
        let largest = simd.largest(largest);
        let (factor, mut sum) = (simd.splat(127.0 / largest), simd.splat(0.0));
        for index in 0..count {
            let whole = simd.round(simd.mul(rotated[index], factor));
            simd.store_i8(whole, &mut self.values[index * S::LANES..]);
            sum = simd.sub(sum, whole);
        }
        (self.scale, self.negated_sum) = (largest * (1.0 / 127.0), [simd.sum(sum) as i16, 0]);
    }
}

/// The Walsh-Hadamard transform of a group, unscaled.
#[inline(always)]
fn rotate<S: Simd>(simd: S, floats: &[f32]) -> [S::Floats; VECTORS] {
    const SIGNS: [[f32; 16]; 4] = {
        let (mut signs, mut index) = ([[1.0; 16]; 4], 0);
        while index < 64 {
            signs[index / 16][index % 16] = if (index % 16) >> (index / 16) & 1 == 0 { 1.0 } else { -1.0 };
            index += 1;
        }
        signs
    };
    let (count, mut vectors) = (GROUP / S::LANES, [simd.splat(0.0); VECTORS]);
    for index in 0..count {
        let mut x = simd.load(&floats[index * S::LANES..]);
        for level in 0..S::LANES.ilog2() as usize {
            x = simd.mul_add(x, simd.load(&SIGNS[level]), simd.swap_lanes(x, 1 << level));
        }
        vectors[index] = x;
    }
    for level in 0..count.ilog2() {
        for low in 0..count {
            let high = low | 1 << level;
            if low != high {
                let (a, b) = (vectors[low], vectors[high]);
                (vectors[low], vectors[high]) = (simd.add(a, b), simd.sub(a, b));
            }
        }
    }
    vectors
}

/// A rounded input: `[group, row]`, so that a tile's rows lie together.
#[derive(Clone, Copy)]
pub struct Groups<'a> {
    groups: &'a [InputGroup],
    rows: usize,
}

impl<'a> Groups<'a> {
    #[inline(always)]
    pub fn tile<const ROWS: usize>(self, first_row: usize, group: usize) -> &'a [InputGroup] {
        &self.groups[group * self.rows + first_row..][..ROWS]
    }
}

pub fn round_input<'a>(
    pool: &mut Pool,
    blocks: RowBlocks<'_>,
    input: &Buffer,
    room: &'a mut [InputGroup],
) -> Groups<'a> {
    let (isa, groups) = (blocks.matrices[0].isa, Disjoint::new(room));
    pool.run_rows(input.rows(), |rows| {
        vectorised!(isa, |simd| {
            let mut room = [0.0; GROUP];
            for row in rows {
                let weights = blocks.packed(row).expect("the matrices of a product are stored alike");
                for group in 0..weights.layout.groups() {
                    let floats = weights.gather(input.row(row), group * GROUP, &mut room);
                    // SAFETY: each row belongs to one task, and the index to one group of one row.
                    unsafe { &mut groups.part(group * input.rows() + row, 1)[0] }.round(simd, floats);
                }
            }
        });
    });
    Groups { groups: room, rows: input.rows() }
}

/// Multiplies some rows by one panel.
#[inline(always)]
pub fn tile<S: Simd, const ROWS: usize>(
    simd: S,
    (input, first_row): (Groups<'_>, usize),
    (weights, panel): (&Packed, usize),
    mut ahead: Prefetch,
) -> Tile<S, ROWS> {
    let vector = 4 * S::LANES;
    assert!(weights.width == 2 * S::LANES && weights.layout.rotated && weights.layout.group_size == GROUP);
    let mut totals = [[simd.splat(0.0); 2]; ROWS];
    for (group, bytes) in weights.panel(panel).chunks_exact(weights.group_len()).enumerate() {
        let (inputs, (grids, lines)) = (input.tile::<ROWS>(first_row, group), bytes.split_at(2 * vector));
        ahead.next_line(simd);
        // SAFETY: the split checks that there are two vectors.
        let grids =
            unsafe { [simd.read_pairs(grids.as_ptr().cast()), simd.read_pairs(grids[vector..].as_ptr().cast())] };
        let (mut sums, mut row_scales) = ([[simd.zero_ints(); 2]; ROWS], [0.0; ROWS]);
        for row in 0..ROWS {
            // SAFETY: the field is a pair.
            let sum = unsafe { simd.splat_pair(inputs[row].negated_sum.as_ptr()) };
            for half in 0..2 {
                sums[row][half] = simd.multiply_pairs(sum, simd.mask(grids[half], 0xff));
            }
        }
        for (quad, line) in lines.chunks_exact(2 * vector).enumerate() {
            ahead.next_line(simd);
            // SAFETY: a line holds two vectors, and a group has a line for each four of its inputs.
            unsafe {
                let codes = [simd.read_pairs(line.as_ptr().cast()), simd.read_pairs(line[vector..].as_ptr().cast())];
                for row in 0..ROWS {
                    let input = simd.splat_pair(inputs[row].values.as_ptr().add(4 * quad).cast());
                    sums[row] =
                        [simd.dot_bytes(sums[row][0], codes[0], input), simd.dot_bytes(sums[row][1], codes[1], input)];
                }
            }
        }
        for row in 0..ROWS {
            row_scales[row] = inputs[row].scale;
        }
        let scales = [simd.reinterpret(simd.mask(grids[0], !0xff)), simd.reinterpret(simd.mask(grids[1], !0xff))];
        add_scaled(simd, &mut totals, &sums, &row_scales, scales);
    }
    totals
}

//! Products with 4-bit weights.
//!
//! Inputs are rounded to `i8` in runs of 32, each with its own scale, which confines an outlier to its run. A run's sum
//! is an exact integer, and runs add in order. A run's weights are unpacked into registers once and then meet every
//! row of a block, so one kernel serves any number of rows.

use std::{mem::MaybeUninit, ops::Range};

use super::{
    matrix::Matrix,
    output::Output,
    packed::{Packed, RUN},
    pool::{Disjoint, Pool},
    row_blocks::RowBlocks,
    simd::{Simd, vectorised},
};
use crate::{buffer::Buffer, memory::Element};

/// A lane multiplies four bytes at a time.
const QUADS: usize = RUN / 4;
/// Enough rows to hide the unpacking, and few enough that their totals stay in the first cache.
pub const BLOCK_ROWS: usize = 64;
/// How far ahead to ask for weights.
const STREAM_AHEAD_BYTES: usize = 4096;
const CACHE_LINE: usize = 64;

/// One run of one row of the input.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct InputRun {
    values: [i8; RUN],
    scale: f32,
    /// Minus the sum of `values`, by which a zero point is multiplied.
    negated_sum: f32,
}

impl Element for InputRun {}

impl InputRun {
    #[inline(always)]
    fn round<S: Simd>(&mut self, simd: S, floats: &[f32]) {
        const LEAST: f32 = 1e-30;
        let (floats, mut largest) = (&floats[..RUN], simd.splat(LEAST));
        for vector in floats.chunks_exact(S::LANES) {
            largest = simd.max(simd.abs(simd.load(vector)), largest);
        }
        let largest = simd.largest(largest);
        let (factor, mut sum) = (simd.splat(127.0 / largest), simd.splat(0.0));
        for (vector, values) in floats.chunks_exact(S::LANES).zip(self.values.chunks_exact_mut(S::LANES)) {
            let whole = simd.round(simd.mul(simd.load(vector), factor));
            simd.store_i8(whole, values);
            sum = simd.sub(sum, whole);
        }
        (self.scale, self.negated_sum) = (largest * (1.0 / 127.0), simd.sum(sum));
    }
}

/// A rounded input: `[block, run, row]`, the order in which a panel reads it, with room for `most` runs a row.
#[derive(Clone, Copy)]
pub struct Runs<'a> {
    runs: &'a [InputRun],
    most: usize,
}

#[inline(always)]
fn weights_of(matrix: &Matrix) -> &Packed {
    matrix.panels.packed().expect("the matrices of a product are stored alike")
}

#[inline(always)]
fn run_count(weights: &Packed) -> usize {
    weights.layout.columns() / RUN
}

pub fn round_input<'a>(pool: &mut Pool, blocks: RowBlocks<'_>, input: &Buffer, room: &'a mut [InputRun]) -> Runs<'a> {
    // Slices of act-order matrices are each padded differently.
    let most =
        blocks.blocks.iter().map(|block| run_count(weights_of(&blocks.matrices[block.matrix]))).max().unwrap_or(0);
    let runs = Disjoint::new(room);
    pool.run_rows(input.rows(), |rows| {
        vectorised!(blocks.matrices[0].isa, |simd| {
            let mut room = [0.0; RUN];
            for row in rows {
                let (block, values) = (blocks.of_row(row), input.row(row));
                let weights = weights_of(&blocks.matrices[block.matrix]);
                for run in 0..run_count(weights) {
                    let index = block.rows.start * most + run * block.rows.len() + row - block.rows.start;
                    // SAFETY: each row belongs to one task, and `index` to one run of one row.
                    unsafe { &mut runs.part(index, 1)[0] }.round(simd, weights.gather(values, run * RUN, &mut room));
                }
            }
        });
    });
    Runs { runs: room, most }
}

/// Multiplies a block of rows by one panel.
#[inline(always)]
pub fn multiply<S: Simd>(
    simd: S,
    (input, rows): (Runs<'_>, Range<usize>),
    (matrix, panel): (&Matrix, usize),
    out: &Output<'_>,
) {
    let weights = weights_of(matrix);
    let inputs = &input.runs[rows.start * input.most..][..rows.len() * run_count(weights)];
    let (layout, vector) = (&weights.layout, 4 * S::LANES);
    assert!(weights.width == 2 * S::LANES && layout.bits == 4 && inputs.len() == layout.columns() / RUN * rows.len());
    let mut totals = [MaybeUninit::uninit(); BLOCK_ROWS];
    let totals = &mut totals[..rows.len()];
    totals.fill(MaybeUninit::new([simd.splat(0.0); 2]));
    // SAFETY: the line above wrote each one.
    let totals = unsafe { totals.assume_init_mut() };
    out.prefetch(simd, rows.clone(), panel);

    // A burst of requests for memory would stall the arithmetic, so each row makes up to two of a run's.
    let run_bytes = QUADS * vector;
    let spread_bytes = run_bytes.min(2 * CACHE_LINE * rows.len());
    let step = spread_bytes.div_ceil(rows.len());
    let (mut bytes, mut inputs) = (weights.panel(panel).as_ptr(), inputs.as_ptr());
    for _ in 0..layout.groups() {
        let grids = bytes;
        stream(simd, bytes, 0..2 * vector);
        bytes = bytes.wrapping_add(2 * vector);
        for _ in 0..layout.group_size / RUN {
            stream(simd, bytes, spread_bytes..run_bytes);
            // SAFETY: the loops follow the layouts of the panel and of `inputs`, which the assertion checked.
            unsafe {
                let runs = std::slice::from_raw_parts(inputs, totals.len());
                let low = Weights::unpack(simd, grids, bytes);
                if S::REGISTERS >= 4 * QUADS {
                    let high = Weights::unpack(simd, grids.add(vector), bytes.add(vector));
                    for (row, (total, run)) in totals.iter_mut().zip(runs).enumerate() {
                        stream(simd, bytes.wrapping_add(row * step), 0..2 * CACHE_LINE);
                        *total = [low.add_product(simd, run, total[0]), high.add_product(simd, run, total[1])];
                    }
                } else {
                    for (row, (total, run)) in totals.iter_mut().zip(runs).enumerate() {
                        stream(simd, bytes.wrapping_add(row * step), 0..2 * CACHE_LINE);
                        total[0] = low.add_product(simd, run, total[0]);
                    }
                    let high = Weights::unpack(simd, grids.add(vector), bytes.add(vector));
                    for (total, run) in totals.iter_mut().zip(runs) {
                        total[1] = high.add_product(simd, run, total[1]);
                    }
                }
                (bytes, inputs) = (bytes.add(run_bytes), inputs.add(totals.len()));
            }
        }
    }
    out.store(simd, totals, rows.start, panel);
}

/// Asks for the memory at these offsets, counted from a fixed distance after `bytes`.
#[inline(always)]
fn stream<S: Simd>(simd: S, bytes: *const u8, offsets: Range<usize>) {
    for line in offsets.start / CACHE_LINE..offsets.end / CACHE_LINE {
        simd.prefetch_far(bytes.wrapping_add(STREAM_AHEAD_BYTES + line * CACHE_LINE));
    }
}

/// One run of one vector of outputs, in registers.
struct Weights<S: Simd> {
    codes: [S::Ints; QUADS],
    scale: S::Floats,
    zero: S::Floats,
}

impl<S: Simd> Weights<S> {
    /// # Safety
    /// One vector of `grids` must be readable, and every other one of seven at `lines`.
    #[inline(always)]
    unsafe fn unpack(simd: S, grids: *const u8, lines: *const u8) -> Self {
        let mut codes = [simd.zero_ints(); QUADS];
        for line in 0..QUADS / 2 {
            // SAFETY: the caller vouches for the pointer.
            let bytes = unsafe { simd.read_pairs(lines.add(line * 8 * S::LANES).cast()) };
            codes[line] = simd.mask(bytes, 0x0f0f_0f0f);
            codes[line + QUADS / 2] = simd.mask(simd.shift_nibble(bytes), 0x0f0f_0f0f);
        }
        // SAFETY: the caller vouches for the pointer.
        let grids = unsafe { simd.read_pairs(grids.cast()) };
        Self { codes, scale: simd.reinterpret(simd.mask(grids, !0xff)), zero: simd.to_floats(simd.mask(grids, 0xff)) }
    }

    #[inline(always)]
    fn add_product(&self, simd: S, run: &InputRun, total: S::Floats) -> S::Floats {
        let mut inputs = [simd.zero_ints(); QUADS];
        for quad in 0..QUADS {
            // SAFETY: the slice has the four bytes.
            inputs[quad] = unsafe { simd.splat_pair(run.values[4 * quad..][..4].as_ptr().cast()) };
        }
        let sum = simd.to_floats(simd.dot_nibbles(&self.codes, &inputs));
        // Both terms are whole and below 2^24, so this is still exact.
        let sum = simd.mul_add(self.zero, simd.splat(run.negated_sum), sum);
        simd.mul_add(sum, simd.mul(self.scale, simd.splat(run.scale)), total)
    }
}

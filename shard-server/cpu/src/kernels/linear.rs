//! Matrix products.
//!
//! For fixed-point weights each chunk of each input row is first rounded to `i16` with a scale of its own, which is
//! finer than `f16` and confines an outlier to its chunk. A chunk's sum is an exact integer, and chunks add in order.

use std::ops::Range;

use shardfleet_backend::Result;

use super::{
    matrix::{CHUNK, INPUT_LENGTH, Matrix, Panels},
    norm::sum_of_squares,
    pool::{Disjoint, Pool},
    simd::{Isa, Simd, vectorised},
    tile::{Tile, accumulate, share, with_rows},
};
use crate::{
    buffer::{Buffer, padded},
    memory::{Arena, Region},
};

/// The inputs that a task reuses for panel after panel, sized to stay in any L2 cache.
const BLOCK_BYTES: usize = 192 << 10;
/// Fewer rows than this would not hide the reading of a panel behind its arithmetic.
const MIN_BLOCK_ROWS: usize = 48;
/// How far ahead to ask for weights that are used only once.
const STREAM_AHEAD_BYTES: usize = 2048;

/// The input of a product, in fixed point.
pub struct FixedInput {
    /// `[chunk, row, CHUNK]`, so that a tile's rows lie a constant apart.
    values: Region<i16>,
    /// `[chunk, row]`.
    scales: Region<f32>,
}

impl FixedInput {
    pub fn new(arena: &mut Arena, rows: usize, width: usize) -> Result<Self> {
        let chunks = rows * width.div_ceil(CHUNK);
        Ok(Self { values: arena.resident_zeros(chunks * CHUNK)?, scales: arena.resident_zeros(chunks)? })
    }

    fn fill(&mut self, isa: Isa, pool: &mut Pool, input: &Buffer) {
        let (values, scales) = (Disjoint::new(&mut self.values), Disjoint::new(&mut self.scales));
        pool.run_rows(input.rows(), |rows| {
            for row in rows {
                vectorised!(isa, |simd| {
                    for (chunk, floats) in input.row(row).chunks(CHUNK).enumerate() {
                        let index = chunk * input.rows() + row;
                        // SAFETY: each row belongs to one task, and `index` to one chunk of one row.
                        let (values, scale) = unsafe { (values.part(index * CHUNK, CHUNK), scales.part(index, 1)) };
                        scale[0] = round_chunk(simd, floats, values);
                    }
                });
            }
        });
    }
}

/// Rounds `floats` to integers, and returns the scale that restores them.
#[inline(always)]
fn round_chunk<S: Simd>(simd: S, floats: &[f32], integers: &mut [i16]) -> f32 {
    // Below this the squares underflow, and the length could come out too short.
    const SHORTEST: f32 = 1e-15;
    let length = sum_of_squares(simd, floats).sqrt() + SHORTEST;
    let factor = simd.splat(INPUT_LENGTH / length);
    for (floats, integers) in floats.chunks_exact(S::LANES).zip(integers.chunks_exact_mut(S::LANES)) {
        simd.store_i16(simd.mul(simd.load(floats), factor), integers);
    }
    length / INPUT_LENGTH
}

/// `out = input * transpose(matrix)`.
pub fn linear(pool: &mut Pool, fixed: &mut FixedInput, input: &Buffer, matrix: &Matrix, out: &mut Buffer) {
    assert!(input.width() == matrix.inputs && out.width() >= matrix.outputs);
    let rows = input.rows();
    out.set_rows(rows);
    if let Panels::Fixed { .. } = matrix.panels {
        fixed.fill(matrix.isa, pool, input);
    }
    let tile_rows = matrix.isa.tile_rows();
    let block_rows = (BLOCK_BYTES / (2 * input.stride())).max(MIN_BLOCK_ROWS);
    let (tiles, blocks) = (rows.div_ceil(tile_rows), rows.div_ceil(block_rows));
    let product =
        Product { input, fixed, matrix, tiles, out_stride: out.stride(), out: Disjoint::new(out.values_mut()) };
    pool.run(blocks * matrix.panel_count, |task, _| {
        let (block, panel) = (task / matrix.panel_count, task % matrix.panel_count);
        vectorised!(matrix.isa, |simd| product.block(simd, share(tiles, blocks, block), panel));
    });
}

struct Product<'a> {
    input: &'a Buffer,
    fixed: &'a FixedInput,
    matrix: &'a Matrix,
    /// How many tiles the rows are shared among.
    tiles: usize,
    out: Disjoint<'a, f32>,
    out_stride: usize,
}

/// Weights to ask for while a tile works: `step` bytes for each line of its panel.
#[derive(Clone, Copy)]
struct Prefetch {
    offset: usize,
    step: usize,
}

impl Product<'_> {
    /// Multiplies some tiles of rows by one panel.
    #[inline(always)]
    fn block<S: Simd>(&self, simd: S, tiles: Range<usize>, panel: usize) {
        let line_bytes = 8 * S::LANES;
        let panel_bytes = padded(self.matrix.inputs) / 2 * line_bytes;
        for (index, tile) in tiles.clone().enumerate() {
            // One tile streams its own panel. Several fetch a share of the next each, so memory is never idle.
            let prefetch = match tiles.len() {
                1 => Prefetch { offset: STREAM_AHEAD_BYTES, step: line_bytes },
                n => Prefetch { offset: panel_bytes + panel_bytes * index / n, step: line_bytes.div_ceil(n) },
            };
            let rows = share(self.input.rows(), self.tiles, tile);
            with_rows!(simd: S, rows.len(), |ROWS| {
                self.prefetch_outputs(simd, rows.clone(), panel);
                let sums = match &self.matrix.panels {
                    Panels::Fixed { weights, scales } => {
                        self.fixed_tile::<S, ROWS>(simd, rows.start, weights, scales, panel, prefetch)
                    }
                    Panels::Float(weights) => self.float_tile::<S, ROWS>(simd, rows.start, weights, panel),
                };
                self.store(simd, &sums, rows.start, panel);
            });
        }
    }

    #[inline(always)]
    fn fixed_tile<S: Simd, const ROWS: usize>(
        &self,
        simd: S,
        first_row: usize,
        weights: &[i16],
        scales: &[f32],
        panel: usize,
        prefetch: Prefetch,
    ) -> Tile<S, ROWS> {
        let width = 2 * S::LANES;
        let panel_len = padded(self.matrix.inputs) * width;
        let weights = &weights[panel * panel_len..][..panel_len];
        let mut ahead = weights.as_ptr().cast::<u8>().wrapping_add(prefetch.offset);
        let mut totals = [[simd.splat(0.0); 2]; ROWS];
        for (chunk, weights) in weights.chunks(CHUNK * width).enumerate() {
            let index = chunk * self.input.rows() + first_row;
            let inputs = self.fixed.values[index * CHUNK..][..ROWS * CHUNK].as_ptr();
            let mut sums = [[simd.zero_ints(); 2]; ROWS];
            for (pair, line) in weights.chunks_exact(2 * width).enumerate() {
                simd.prefetch(ahead);
                if S::LANES > 8 {
                    simd.prefetch(ahead.wrapping_add(64));
                }
                ahead = ahead.wrapping_add(prefetch.step);
                // SAFETY: a line holds two vectors of pairs.
                let [low, high] = unsafe { [simd.read_pairs(line.as_ptr()), simd.read_pairs(line[width..].as_ptr())] };
                for row in 0..ROWS {
                    // SAFETY: `inputs` has `CHUNK` values for each row, and a chunk has at most `CHUNK / 2` lines.
                    let input = unsafe { simd.splat_pair(inputs.add(row * CHUNK + 2 * pair)) };
                    sums[row] = [simd.dot_pairs(sums[row][0], input, low), simd.dot_pairs(sums[row][1], input, high)];
                }
            }
            let input_scales = &self.fixed.scales[index..][..ROWS];
            for row in 0..ROWS {
                let scale = simd.splat(input_scales[row]);
                for half in 0..2 {
                    totals[row][half] = simd.mul_add(simd.to_floats(sums[row][half]), scale, totals[row][half]);
                }
            }
        }
        for half in 0..2 {
            let scale = simd.load(&scales[panel * width + half * S::LANES..]);
            for row in 0..ROWS {
                totals[row][half] = simd.mul(totals[row][half], scale);
            }
        }
        totals
    }

    #[inline(always)]
    fn float_tile<S: Simd, const ROWS: usize>(
        &self,
        simd: S,
        first_row: usize,
        weights: &[f32],
        panel: usize,
    ) -> Tile<S, ROWS> {
        let (width, depth) = (2 * S::LANES, self.input.stride());
        let weights = weights[panel * depth * width..][..depth * width].as_ptr();
        let inputs = self.input.values()[first_row * depth..][..ROWS * depth].as_ptr();
        let mut sums = [[simd.splat(0.0); 2]; ROWS];
        accumulate(
            simd,
            &mut sums,
            depth,
            // SAFETY: `inputs` has `depth` values for each row.
            #[inline(always)]
            |row, k| unsafe { *inputs.add(row * depth + k) },
            // SAFETY: `weights` has `depth` lines of two vectors.
            #[inline(always)]
            |k| unsafe { [simd.read(weights.add(k * width)), simd.read(weights.add(k * width + S::LANES))] },
        );
        sums
    }

    /// The outputs of a long prompt do not fit the cache, and their stores would otherwise wait for each line.
    #[inline(always)]
    fn prefetch_outputs<S: Simd>(&self, simd: S, rows: Range<usize>, panel: usize) {
        let width = self.panel_outputs::<S>();
        for row in rows {
            for column in (0..width).step_by(16) {
                simd.prefetch(self.out.address(row * self.out_stride + panel * width + column));
            }
        }
    }

    #[inline(always)]
    fn panel_outputs<S: Simd>(&self) -> usize {
        if self.matrix.gated { S::LANES } else { 2 * S::LANES }
    }

    #[inline(always)]
    fn store<S: Simd, const ROWS: usize>(&self, simd: S, sums: &Tile<S, ROWS>, first_row: usize, panel: usize) {
        let width = self.panel_outputs::<S>();
        for (row, &[low, high]) in sums.iter().enumerate() {
            // SAFETY: each tile of each panel belongs to one task, and the rows' padding holds a last partial panel.
            let out = unsafe { self.out.part((first_row + row) * self.out_stride + panel * width, width) };
            if self.matrix.gated {
                let decay = simd.exp2(simd.mul(low, simd.splat(-std::f32::consts::LOG2_E)));
                simd.store(simd.mul(simd.div(low, simd.add(decay, simd.splat(1.0))), high), out);
            } else {
                simd.store(low, out);
                simd.store(high, &mut out[S::LANES..]);
            }
        }
    }
}

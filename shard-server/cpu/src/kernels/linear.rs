//! Matrix products, and the kernels for dense weights.
//!
//! For fixed-point weights each chunk of each input row is first rounded to `i16` with a scale of its own, which is
//! finer than `f16` and confines an outlier to its chunk. A chunk's sum is an exact integer, and chunks add in order.

use std::ops::Range;

use shardfleet_backend::Result;

use super::{
    integer::{InputRun, RUN},
    matrix::{CHUNK, INPUT_LENGTH, Matrix, Panels},
    norm::sum_of_squares,
    output::Output,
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

/// Room for the input of a product, in the forms that the loaded matrices need.
#[derive(Default)]
pub struct RoundedInput {
    fixed: Option<FixedInput>,
    runs: Option<Region<InputRun>>,
}

impl RoundedInput {
    /// Makes room for `rows` of the input of `matrix`. Knowing the `widest` input of any saves growing again.
    pub fn reserve(&mut self, arena: &mut Arena, matrix: &Matrix, rows: usize, widest: usize) -> Result<()> {
        match &matrix.panels {
            Panels::Fixed { .. } if self.fixed.is_none() => self.fixed = Some(FixedInput::new(arena, rows, widest)?),
            Panels::Integer(panels) if self.runs.as_ref().is_none_or(|runs| runs.len() < rows * panels.runs()) => {
                // Padding makes some layouts wider than any input, each by a different amount.
                let runs = widest.div_ceil(RUN);
                let runs = if panels.runs() > runs { panels.runs() * 5 / 4 } else { runs };
                self.runs = Some(arena.resident_zeros(rows * runs)?);
            }
            _ => {}
        }
        Ok(())
    }
}

/// The input of a product, in fixed point.
struct FixedInput {
    /// `[chunk, row, CHUNK]`, so that a tile's rows lie a constant apart.
    values: Region<i16>,
    /// `[chunk, row]`.
    scales: Region<f32>,
}

impl FixedInput {
    fn new(arena: &mut Arena, rows: usize, width: usize) -> Result<Self> {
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
pub fn linear(pool: &mut Pool, rounded: &mut RoundedInput, input: &Buffer, matrix: &Matrix, out: &mut Buffer) {
    assert!(input.width() == matrix.inputs && out.width() >= matrix.outputs);
    let rows = input.rows();
    out.set_rows(rows);
    let out = Output::new(matrix, out);
    const RESERVED: &str = "room was reserved when the matrix was loaded";
    let operands = match &matrix.panels {
        Panels::Integer(panels) => {
            return panels.multiply(matrix.isa, pool, rounded.runs.as_mut().expect(RESERVED), input, &out);
        }
        Panels::Fixed { weights, scales } => {
            let fixed = rounded.fixed.as_mut().expect(RESERVED);
            fixed.fill(matrix.isa, pool, input);
            Operands::Fixed { input: fixed, weights, scales }
        }
        Panels::Float(weights) => Operands::Float(weights),
    };
    let tile_rows = matrix.isa.tile_rows();
    let block_rows = (BLOCK_BYTES / (2 * input.stride())).max(MIN_BLOCK_ROWS);
    let (tiles, blocks) = (rows.div_ceil(tile_rows), rows.div_ceil(block_rows));
    let product = Product { input, operands, matrix, tiles, out };
    pool.run(blocks * matrix.panel_count, |task, _| {
        let (block, panel) = (task / matrix.panel_count, task % matrix.panel_count);
        vectorised!(matrix.isa, |simd| product.block(simd, share(tiles, blocks, block), panel));
    });
}

enum Operands<'a> {
    Fixed { input: &'a FixedInput, weights: &'a [i16], scales: &'a [f32] },
    Float(&'a [f32]),
}

struct Product<'a> {
    input: &'a Buffer,
    operands: Operands<'a>,
    matrix: &'a Matrix,
    /// How many tiles the rows are shared among.
    tiles: usize,
    out: Output<'a>,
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
                self.out.prefetch(simd, rows.clone(), panel);
                let sums = match self.operands {
                    Operands::Fixed { input, weights, scales } => {
                        self.fixed_tile::<S, ROWS>(simd, (input, rows.start), weights, scales, panel, prefetch)
                    }
                    Operands::Float(weights) => self.float_tile::<S, ROWS>(simd, rows.start, weights, panel),
                };
                self.out.store(simd, &sums, rows.start, panel);
            });
        }
    }

    #[inline(always)]
    fn fixed_tile<S: Simd, const ROWS: usize>(
        &self,
        simd: S,
        (input, first_row): (&FixedInput, usize),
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
            let inputs = input.values[index * CHUNK..][..ROWS * CHUNK].as_ptr();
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
            let input_scales = &input.scales[index..][..ROWS];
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
}

//! Matrix products, and the kernels for all but 4-bit, rotated and FP8 weights.
//!
//! With 16-bit and 8-bit weights, the sum over a group of `i16` inputs is an exact integer, and groups add in order.
//! Unless they are rotated, rounding the inputs of 8-bit weights to 8 bits would cost
//! more accuracy than the weights do.

use std::{ops::Range, sync::Mutex};

use super::{
    adapters::Expansion,
    fp4::{self, Fp4Panels},
    fp8,
    matrix::{CHUNK, Matrix, Panels},
    nibbles,
    output::Output,
    packed::{Grids, Packed},
    pool::{Disjoint, Pool},
    rotated::{self, InputGroup},
    row_blocks::{RowBlock, RowBlocks},
    scratch::{FixedInput, Scratch},
    simd::{Simd, vectorised},
    tile::{Prefetch, Tile, accumulate, add_scaled, share, with_rows},
};
use crate::{
    buffer::{Buffer, padded},
    memory::Region,
};

/// The inputs that a task reuses for panel after panel, sized to stay in any L2 cache.
const BLOCK_BYTES: usize = 192 << 10;
/// Fewer rows than this would not hide the reading of a panel behind its arithmetic.
const MIN_BLOCK_ROWS: usize = 48;
/// How far ahead to ask for weights that are used only once.
const STREAM_AHEAD_BYTES: usize = 2048;
/// A lone row is bound by memory, which serves several streams faster than one. So it takes this many chunks side by
/// side. That gained up to a tenth on a Zen 3. Wider vectors keep to one stream, since it is not measured there.
const STREAMS: usize = 4;
/// For this many tiles, 8-bit weights are widened once and not by each tile.
const TILES_TO_WIDEN: usize = 3;

/// `out = input * transpose(matrix)`.
pub fn linear(pool: &mut Pool, scratch: &mut Scratch, input: &Buffer, matrix: &Matrix, out: &mut Buffer) {
    grouped_linear(pool, scratch, input, (std::slice::from_ref(matrix), &[input.rows()]), out);
}

/// The same with a matrix for each run of rows, which `ends` there. A matrix with no rows is not read.
pub fn grouped_linear(
    pool: &mut Pool,
    scratch: &mut Scratch,
    input: &Buffer,
    groups: (&[Matrix], &[usize]),
    out: &mut Buffer,
) {
    adapted_linear((pool, scratch), input, groups, None, out);
}

/// The same, plus what the rows' `adapters` give.
pub fn adapted_linear(
    (pool, scratch): (&mut Pool, &mut Scratch),
    input: &Buffer,
    (matrices, ends): (&[Matrix], &[usize]),
    adapters: Option<Expansion<'_>>,
    out: &mut Buffer,
) {
    const RESERVED: &str = "room was reserved when the matrix was loaded";
    let (first, Scratch { fixed, runs, groups, widened, blocks }) = (&matrices[0], scratch);
    assert!(input.width() == first.inputs && out.width() >= first.outputs && ends.last() == Some(&input.rows()));
    out.set_rows(input.rows());
    let (stride, values) = (out.stride(), Disjoint::new(out.values_mut()));
    let layout = first.panels.packed().map(|packed| &packed.layout);
    let (is_nibbles, is_rotated) = (layout.is_some_and(|it| it.bits == 4), layout.is_some_and(|it| it.rotated));

    let input_bytes = if is_rotated { 1 } else { 2 };
    let (tile_rows, block_rows) = match is_nibbles {
        true => (1, nibbles::BLOCK_ROWS),
        false => (first.isa.tile_rows(), (BLOCK_BYTES / (input_bytes * input.stride())).max(MIN_BLOCK_ROWS)),
    };
    blocks.clear();
    for (matrix, (&start, &end)) in [0].iter().chain(ends).zip(ends).enumerate() {
        let rows = end - start;
        let (tiles, count) = (rows.div_ceil(tile_rows), rows.div_ceil(block_rows));
        let edge = |block: usize| start + rows * (tiles * block / count) / tiles;
        blocks.extend((0..count).map(|block| RowBlock { matrix, rows: edge(block)..edge(block + 1) }));
    }
    let blocks = RowBlocks { blocks, matrices };

    if is_nibbles {
        return nibbles::multiply(pool, runs.as_mut().expect(RESERVED), input, blocks, (&values, stride, adapters));
    } else if is_rotated {
        rotated::round_input((first.isa, pool), blocks, input, groups.as_mut().expect(RESERVED));
    } else if matches!(first.panels, Panels::Fixed { .. }) || layout.is_some_and(|it| !it.is_fp8()) {
        fixed.as_mut().expect(RESERVED).fill(first.isa, pool, input, blocks);
    }
    pool.run(blocks.tasks(), |task, thread| {
        let ((rows, matrix, panel), fixed) = (blocks.task(task), || fixed.as_ref().expect(RESERVED));
        let operands = match &matrix.panels {
            Panels::Packed(weights) if is_rotated => {
                Operands::Rotated { input: groups.as_ref().expect(RESERVED), weights }
            }
            Panels::Packed(weights) if weights.layout.is_fp8() => Operands::Fp8(weights),
            Panels::Packed(weights) => Operands::Bytes { input: fixed(), weights, widened },
            Panels::Fixed { weights, scales } => Operands::Fixed { input: fixed(), weights, scales },
            Panels::Float(weights) => Operands::Float(weights),
            Panels::Fp4(weights) => Operands::Fp4(weights),
        };
        let product = Product { input, operands, matrix, out: Output::new(matrix, (&values, stride, adapters)) };
        vectorised!(matrix.isa, |simd| product.block(simd, rows, panel, thread));
    });
}

enum Operands<'a> {
    Fixed { input: &'a FixedInput, weights: &'a [i16], scales: &'a [f32] },
    Bytes { input: &'a FixedInput, weights: &'a Packed, widened: &'a [Mutex<Region<f32>>] },
    Rotated { input: &'a [InputGroup], weights: &'a Packed },
    Fp8(&'a Packed),
    Fp4(&'a Fp4Panels),
    Float(&'a [f32]),
}

struct Product<'a> {
    input: &'a Buffer,
    operands: Operands<'a>,
    matrix: &'a Matrix,
    out: Output<'a>,
}

/// The weights that the tiles of one task read.
#[derive(Clone, Copy)]
enum Panel<'a> {
    Fixed(&'a FixedInput, FixedPanel<'a>),
    Bytes(&'a FixedInput, &'a Packed),
    Rotated(&'a [InputGroup], &'a Packed),
    Fp4(&'a Fp4Panels),
    Fp8(&'a Packed),
    Float(&'a [f32]),
}

#[derive(Clone, Copy)]
struct FixedPanel<'a> {
    /// `[input pair, output, 2]`.
    weights: &'a [i16],
    /// The inputs that are summed before they are scaled. It divides `CHUNK`.
    group_size: usize,
    /// A scale for each output, at this distance from one group to the next.
    scales: &'a [f32],
    scales_stride: usize,
}

impl Product<'_> {
    /// Multiplies a block of rows by one panel.
    #[inline(always)]
    fn block<S: Simd>(&self, simd: S, block: Range<usize>, index: usize, thread: usize) {
        let parts = block.len().div_ceil(S::TILE_ROWS);
        let (width, depth) = (2 * S::LANES, padded(self.matrix.inputs));
        let mut room;
        let (panel, stored, line_bytes): (_, Range<*const u8>, _) = match self.operands {
            Operands::Fixed { input, weights, scales } => {
                let (weights, scales) = (&weights[index * depth * width..][..depth * width], &scales[index * width..]);
                let Range { start, end } = weights.as_ptr_range();
                let panel = FixedPanel { weights, group_size: CHUNK, scales, scales_stride: 0 };
                (Panel::Fixed(input, panel), start.cast()..end.cast(), 4 * width)
            }
            Operands::Bytes { input, weights: packed, widened } if parts >= TILES_TO_WIDEN => {
                room = widened[thread].lock().expect("a panic in a kernel aborts");
                let (weights, scales) = packed.widen(simd, index, &mut room);
                let panel = FixedPanel { weights, group_size: packed.layout.group_size, scales, scales_stride: width };
                (Panel::Fixed(input, panel), packed.panel(index).as_ptr_range(), 2 * width)
            }
            Operands::Bytes { input, weights, .. } => {
                (Panel::Bytes(input, weights), weights.panel(index).as_ptr_range(), 2 * width)
            }
            Operands::Rotated { input, weights } => {
                (Panel::Rotated(input, weights), weights.panel(index).as_ptr_range(), 4 * width)
            }
            Operands::Fp8(weights) => (Panel::Fp8(weights), weights.panel(index).as_ptr_range(), width),
            Operands::Fp4(weights) => {
                (Panel::Fp4(weights), weights.panel(index).as_ptr_range(), Fp4Panels::line_bytes(width))
            }
            Operands::Float(weights) => {
                let weights = &weights[index * depth * width..][..depth * width];
                let Range { start, end } = weights.as_ptr_range();
                (Panel::Float(weights), start.cast()..end.cast(), 4 * width)
            }
        };
        let bytes = stored.end.addr() - stored.start.addr();
        let lines = if matches!(panel, Panel::Fixed(..) | Panel::Bytes(..)) { depth / 2 } else { bytes / line_bytes };
        for part in 0..parts {
            // One tile streams its own panel. Several fetch a share of the next each, so memory is never idle.
            let prefetch = match parts {
                1 => Prefetch { from: stored.start.wrapping_add(STREAM_AHEAD_BYTES), step: line_bytes },
                _ => Prefetch {
                    from: stored.end.wrapping_add(bytes * part / parts),
                    step: bytes.div_ceil(lines * parts),
                },
            };
            let rows = share(block.len(), parts, part);
            let rows = block.start + rows.start..block.start + rows.end;
            self.out.prefetch(simd, rows.clone(), index);
            with_rows!(simd: S, rows.len(), |ROWS| {
                let sums = match panel {
                    Panel::Fixed(input, panel) => self.fixed_tile::<S, ROWS>(simd, (input, rows.start), panel, prefetch),
                    Panel::Bytes(input, weights) => {
                        self.byte_tile::<S, ROWS>(simd, (input, rows.start), weights, index, prefetch)
                    }
                    Panel::Rotated(input, weights) => {
                        let input = (&input[rows.start..], self.input.rows());
                        rotated::tile::<S, ROWS>(simd, input, (weights, index), prefetch)
                    }
                    Panel::Fp8(weights) => fp8::tile::<S, ROWS>(simd, (self.input, rows.start), (weights, index), prefetch),
                    Panel::Fp4(weights) => fp4::tile::<S, ROWS>(simd, (self.input, rows.start), (weights, index), prefetch),
                    Panel::Float(weights) => self.float_tile::<S, ROWS>(simd, rows.start, weights, prefetch),
                };
                self.out.store(simd, &sums, rows.start, index);
            });
        }
    }

    #[inline(always)]
    fn fixed_tile<S: Simd, const ROWS: usize>(
        &self,
        simd: S,
        (input, first_row): (&FixedInput, usize),
        panel: FixedPanel<'_>,
        mut ahead: Prefetch,
    ) -> Tile<S, ROWS> {
        let (width, mut totals) = (2 * S::LANES, [[simd.splat(0.0); 2]; ROWS]);
        let mut done = 0;
        if ROWS == 1 && S::LANES == 8 && panel.group_size == CHUNK {
            for weights in panel.weights.chunks_exact(STREAMS * CHUNK * width) {
                let mut tiles = [input.tile::<ROWS>(self.input.rows(), first_row, done * CHUNK); STREAMS];
                for stream in 1..STREAMS {
                    tiles[stream] = input.tile::<ROWS>(self.input.rows(), first_row, (done + stream) * CHUNK);
                }
                let mut sums = [[[simd.zero_ints(); 2]; ROWS]; STREAMS];
                for pair in 0..CHUNK / 2 {
                    for stream in 0..STREAMS {
                        let line = weights.as_ptr().wrapping_add((stream * CHUNK + 2 * pair) * width);
                        simd.prefetch(line.wrapping_add(weights.len()).cast());
                        // SAFETY: `weights` has a line of two vectors for each pair of each stream's chunk.
                        unsafe {
                            let weights = [simd.read_pairs(line), simd.read_pairs(line.add(width))];
                            add_products(simd, &mut sums[stream], tiles[stream].0.add(2 * pair), weights);
                        }
                    }
                }
                for stream in 0..STREAMS {
                    let scales = &panel.scales[(done + stream) * panel.scales_stride..];
                    add_scaled(
                        simd,
                        &mut totals,
                        &sums[stream],
                        tiles[stream].1,
                        [simd.load(scales), simd.load(&scales[S::LANES..])],
                    );
                }
                done += STREAMS;
                ahead.from = weights.as_ptr_range().end.wrapping_add(weights.len()).cast();
            }
        }
        for (group, weights) in panel.weights.chunks(panel.group_size * width).enumerate().skip(done) {
            let (inputs, input_scales) = input.tile::<ROWS>(self.input.rows(), first_row, group * panel.group_size);
            let mut sums = [[simd.zero_ints(); 2]; ROWS];
            for (pair, line) in weights.chunks_exact(2 * width).enumerate() {
                ahead.next_line(simd);
                // SAFETY: a line holds two vectors of pairs, and a group ends within its chunk.
                unsafe {
                    let weights = [simd.read_pairs(line.as_ptr()), simd.read_pairs(line[width..].as_ptr())];
                    add_products(simd, &mut sums, inputs.add(2 * pair), weights);
                }
            }
            let scales = &panel.scales[group * panel.scales_stride..];
            add_scaled(simd, &mut totals, &sums, input_scales, [simd.load(scales), simd.load(&scales[S::LANES..])]);
        }
        totals
    }

    #[inline(always)]
    fn byte_tile<S: Simd, const ROWS: usize>(
        &self,
        simd: S,
        (input, first_row): (&FixedInput, usize),
        weights: &Packed,
        panel: usize,
        Prefetch { from: mut ahead, step }: Prefetch,
    ) -> Tile<S, ROWS> {
        let (width, panel) = (2 * S::LANES, weights.panel(panel));
        assert!(weights.width == width && weights.layout.bits == 8);
        let mut totals = [[simd.splat(0.0); 2]; ROWS];
        for (group, bytes) in panel.chunks_exact(weights.group_len()).enumerate() {
            let first = group * weights.layout.group_size;
            let (inputs, input_scales) = input.tile::<ROWS>(self.input.rows(), first_row, first);
            let (grids, lines) = bytes.split_at(4 * width);
            for _ in 0..2 {
                simd.prefetch(ahead);
                ahead = ahead.wrapping_add(step);
            }
            let grids = Grids::read(simd, grids);
            let mut sums = [[simd.zero_ints(); 2]; ROWS];
            for (pair, line) in lines.chunks_exact(2 * width).enumerate() {
                simd.prefetch(ahead);
                ahead = ahead.wrapping_add(step);
                // SAFETY: a group ends within its chunk.
                unsafe { add_products(simd, &mut sums, inputs.add(2 * pair), grids.widen(simd, line)) };
            }
            add_scaled(simd, &mut totals, &sums, input_scales, grids.scales);
        }
        totals
    }

    #[inline(always)]
    fn float_tile<S: Simd, const ROWS: usize>(
        &self,
        simd: S,
        first_row: usize,
        panel: &[f32],
        Prefetch { from: mut ahead, step }: Prefetch,
    ) -> Tile<S, ROWS> {
        /// The inputs in a cache line.
        const LINE: usize = 16;
        /// Floats are used twice as fast as pairs, which is faster than the second cache sends them unasked.
        const NEAR_LINES: usize = 8;
        let (width, depth) = (2 * S::LANES, self.input.stride());
        let inputs = self.input.values()[first_row * depth..][..ROWS * depth].as_ptr();
        let mut sums = [[simd.splat(0.0); 2]; ROWS];
        for (line, weights) in panel[..depth * width].chunks_exact(LINE * width).enumerate() {
            let (inputs, weights) = (inputs.wrapping_add(line * LINE), weights.as_ptr());
            for row in 0..ROWS {
                simd.prefetch(inputs.wrapping_add(row * depth + LINE).cast());
            }
            for offset in (0..LINE * step).step_by(64) {
                simd.prefetch_far(ahead.wrapping_add(offset));
            }
            ahead = ahead.wrapping_add(LINE * step);
            accumulate(
                simd,
                &mut sums,
                LINE,
                // SAFETY: `inputs` has `depth` values for each row.
                #[inline(always)]
                |row, k| unsafe { *inputs.add(row * depth + k) },
                #[inline(always)]
                |k| {
                    for offset in (0..width).step_by(LINE) {
                        simd.prefetch(weights.wrapping_add((k + NEAR_LINES) * width + offset).cast());
                    }
                    // SAFETY: `weights` has `LINE` lines of two vectors.
                    unsafe { [simd.read(weights.add(k * width)), simd.read(weights.add(k * width + S::LANES))] }
                },
            );
        }
        sums
    }
}

/// Adds to each row's sums its pair of inputs times `weights`.
///
/// # Safety
/// For each row a pair must be readable at `inputs`, `CHUNK` values after that of the row before.
#[inline(always)]
pub(super) unsafe fn add_products<S: Simd, const ROWS: usize>(
    simd: S,
    sums: &mut [[S::Ints; 2]; ROWS],
    inputs: *const i16,
    [low, high]: [S::Ints; 2],
) {
    for row in 0..ROWS {
        // SAFETY: the caller vouches for the pointer.
        let input = unsafe { simd.splat_pair(inputs.add(row * CHUNK)) };
        sums[row] = [simd.dot_pairs(sums[row][0], input, low), simd.dot_pairs(sums[row][1], input, high)];
    }
}

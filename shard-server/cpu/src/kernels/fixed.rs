//! Products of a few rows in fixed point with 16-bit or 8-bit weights, which stream past them.
//!
//! The sum over a group of `i16` inputs is an exact integer, and groups add in order. Unless they are rotated, rounding
//! the inputs of 8-bit weights to 8 bits would cost more accuracy than the weights do.

use super::{
    compact,
    matrix::{CHUNK, FixedPanels},
    packed::{Grids, Packed},
    scratch::FixedInput,
    simd::Simd,
    tile::{Prefetch, Tile, add_scaled},
};

/// A lone row is bound by memory. A Zen 3 serves several streams up to a tenth faster than one, so with AVX2 the row
/// takes this many chunks side by side. A Zen 5 serves one stream fastest.
const STREAMS: usize = 4;

/// Multiplies some rows by one panel of 16-bit weights.
#[inline(always)]
pub fn tile<S: Simd, const ROWS: usize>(
    simd: S,
    (input, first_row): (&FixedInput, usize),
    (panels, index): (&FixedPanels, usize),
    mut ahead: Prefetch,
) -> Tile<S, ROWS> {
    let (width, panel, mut totals) = (2 * S::LANES, panels.panel(index), [[simd.splat(0.0); 2]; ROWS]);
    let scales = [simd.load(&panels.scales[index * width..]), simd.load(&panels.scales[index * width + S::LANES..])];
    let mut done = 0;
    if ROWS == 1 && S::LANES == 8 {
        for weights in panel.chunks_exact(STREAMS * CHUNK * width) {
            let mut tiles = [input.tile::<ROWS>(first_row, done * CHUNK); STREAMS];
            for stream in 1..STREAMS {
                tiles[stream] = input.tile::<ROWS>(first_row, (done + stream) * CHUNK);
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
                add_scaled(simd, &mut totals, &sums[stream], tiles[stream].1, scales);
            }
            done += STREAMS;
            ahead.from = weights.as_ptr_range().end.wrapping_add(weights.len()).cast();
        }
    }
    for (chunk, weights) in panel.chunks(CHUNK * width).enumerate().skip(done) {
        let (inputs, input_scales) = input.tile::<ROWS>(first_row, chunk * CHUNK);
        let mut sums = [[simd.zero_ints(); 2]; ROWS];
        for (pair, line) in weights.chunks_exact(2 * width).enumerate() {
            ahead.next_line(simd);
            // SAFETY: a line holds two vectors of pairs, and the input has a pair for each line of a chunk.
            unsafe {
                let weights = [simd.read_pairs(line.as_ptr()), simd.read_pairs(line[width..].as_ptr())];
                add_products(simd, &mut sums, inputs.add(2 * pair), weights);
            }
        }
        add_scaled(simd, &mut totals, &sums, input_scales, scales);
    }
    totals
}

/// The same for [`compact`] weights, whose lines are three vectors for two pairs of inputs.
#[inline(always)]
pub fn compact_tile<S: Simd, const ROWS: usize>(
    simd: S,
    (input, first_row): (&FixedInput, usize),
    (panels, index): (&FixedPanels, usize),
    mut ahead: Prefetch,
) -> Tile<S, ROWS> {
    let (width, mut totals) = (2 * S::LANES, [[simd.splat(0.0); 2]; ROWS]);
    let scales = &panels.scales[index * width..][..width];
    for (chunk, words) in panels.panel(index).chunks(compact::len(CHUNK * width)).enumerate() {
        let (inputs, input_scales) = input.tile::<ROWS>(first_row, chunk * CHUNK);
        let mut sums = [[simd.zero_ints(); 2]; ROWS];
        for (quad, line) in words.chunks_exact(3 * width).enumerate() {
            simd.prefetch(ahead.from.wrapping_add(128));
            ahead.next_line(simd);
            // SAFETY: a line holds three vectors, and the input has two pairs for each line of a chunk.
            unsafe {
                let [a, b, c, d] = simd.read_compact(line.as_ptr());
                add_products(simd, &mut sums, inputs.add(4 * quad), [a, b]);
                add_products(simd, &mut sums, inputs.add(4 * quad + 2), [c, d]);
            }
        }
        add_scaled(simd, &mut totals, &sums, input_scales, [simd.load(scales), simd.load(&scales[S::LANES..])]);
    }
    totals
}

/// The same for 8-bit weights.
#[inline(always)]
pub fn byte_tile<S: Simd, const ROWS: usize>(
    simd: S,
    (input, first_row): (&FixedInput, usize),
    (weights, panel): (&Packed, usize),
    Prefetch { from: mut ahead, step }: Prefetch,
) -> Tile<S, ROWS> {
    let (width, panel) = (2 * S::LANES, weights.panel(panel));
    assert!(weights.width == width && weights.layout.bits == 8);
    let mut totals = [[simd.splat(0.0); 2]; ROWS];
    for (group, bytes) in panel.chunks_exact(weights.group_len()).enumerate() {
        let first = group * weights.layout.group_size;
        let (inputs, input_scales) = input.tile::<ROWS>(first_row, first);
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

/// Adds to each row's sums its pair of inputs times `weights`.
///
/// # Safety
/// For each row a pair must be readable at `inputs`, `CHUNK` values after that of the row before.
#[inline(always)]
pub unsafe fn add_products<S: Simd, const ROWS: usize>(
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

//! Products with `f32` weights.

use super::{
    simd::Simd,
    tile::{Prefetch, Tile, accumulate},
};
use crate::buffer::Buffer;

/// Multiplies some rows by one panel.
#[inline(always)]
pub fn tile<S: Simd, const ROWS: usize>(
    simd: S,
    (input, first_row): (&Buffer, usize),
    panel: &[f32],
    Prefetch { from: mut ahead, step }: Prefetch,
) -> Tile<S, ROWS> {
    /// The inputs in a cache line.
    const LINE: usize = 16;
    /// Floats are used twice as fast as pairs, which is faster than the second cache sends them unasked.
    const NEAR_LINES: usize = 8;
    let (width, depth) = (2 * S::LANES, input.stride());
    let inputs = input.values()[first_row * depth..][..ROWS * depth].as_ptr();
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

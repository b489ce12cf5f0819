//! A page: the keys and values of one head of one block.
//!
//! Both are `i16`, so that attention multiplies pairs, with a scale for each token. Keys are `[pair of columns, token,
//! 2]`, and values `[pair of tokens, column, 2]`: each as the product that reads it runs. A page of FP8 has
//! the same order and no scales, and is widened before it is read.

use shardfleet_backend::{BLOCK_SIZE, KvScales, fp8};

use super::{matrix::WEIGHT_LENGTH, norm::sum_of_squares, simd::Simd};

pub const MAX_HEAD_DIM: usize = 512;
/// Those of a page's keys, and then those of its values.
pub const SCALES_LEN: usize = 2 * BLOCK_SIZE;
/// What the largest element of a token's value becomes. The rest of an `i32` is left for the weights of attention.
pub const LARGEST_VALUE: f32 = 8191.0;
/// Keeps the scale of a token of zeros above zero, and its square too.
const LEAST: f32 = 1e-15;

/// Of a page's keys, or of its values. `dim` is the size of a head, padded.
#[inline(always)]
pub const fn half_len(dim: usize) -> usize {
    BLOCK_SIZE * dim
}

#[inline(always)]
pub fn key_index(token: usize, column: usize) -> usize {
    (column / 2 * BLOCK_SIZE + token) * 2 + column % 2
}

#[inline(always)]
pub fn value_index(dim: usize, token: usize, column: usize) -> usize {
    (token / 2 * dim + column) * 2 + token % 2
}

/// Makes a head finite, so that a weight of zero in attention really hides a later token.
#[inline(always)]
pub fn clamp<S: Simd>(simd: S, head: &mut [f32]) {
    for vector in head.chunks_exact_mut(S::LANES) {
        simd.store(simd.min(simd.max(simd.load(vector), simd.splat(-1.0 / LEAST)), simd.splat(1.0 / LEAST)), vector);
    }
}

/// Rounds a key as a chunk of weights is, so that its product with a query fits an `i32`. Gives its scale.
#[inline(always)]
pub fn round_key<S: Simd>(simd: S, key: &[f32], out: &mut [i16]) -> f32 {
    // Rounding makes a head longer than it does a chunk.
    let by_length = sum_of_squares(simd, key).sqrt() * (1.0 / (WEIGHT_LENGTH - 32.0));
    round(simd, key, by_length.max(largest_size(simd, key) * (1.0 / f32::from(i16::MAX))), out)
}

#[inline(always)]
pub fn round_value<S: Simd>(simd: S, value: &[f32], out: &mut [i16]) -> f32 {
    round(simd, value, largest_size(simd, value) * (1.0 / LARGEST_VALUE), out)
}

#[inline(always)]
fn largest_size<S: Simd>(simd: S, head: &[f32]) -> f32 {
    let mut largest = simd.splat(0.0);
    for vector in head.chunks_exact(S::LANES) {
        largest = simd.max(simd.abs(simd.load(vector)), largest);
    }
    simd.largest(largest)
}

#[inline(always)]
fn round<S: Simd>(simd: S, head: &[f32], scale: f32, out: &mut [i16]) -> f32 {
    let scale = scale.max(LEAST);
    let factor = simd.splat(1.0 / scale);
    for (vector, out) in head.chunks_exact(S::LANES).zip(out.chunks_exact_mut(S::LANES)) {
        simd.store_i16(simd.mul(simd.load(vector), factor), out);
    }
    scale
}

/// Makes a page of `i16`, keys first, and its scales from one of FP8, whose `layer` has these scales.
#[inline(always)]
pub fn widen<S: Simd>(
    simd: S,
    [codes, value_codes]: [&[u8]; 2],
    layer: KvScales,
    (page, scales): (&mut [i16], &mut [f32]),
) {
    let (dim, mut lanes) = (codes.len() / half_len(1), [0.0; 16]);
    // A vector of keys has two columns of each of some tokens, and one of values some columns of two tokens in turn.
    for first in (0..2 * BLOCK_SIZE).step_by(S::LANES) {
        let indices = (first..BLOCK_SIZE * dim).step_by(2 * BLOCK_SIZE);
        let (mut squares, mut largest) = (simd.splat(0.0), simd.splat(LEAST));
        for index in indices.clone() {
            let key = read_fp8(simd, &codes[index..]);
            (squares, largest) = (simd.mul_add(key, key, squares), simd.max(simd.abs(key), largest));
        }
        simd.store(simd.add(squares, simd.swap_lanes(squares, 1)), &mut lanes);
        lanes.iter_mut().for_each(|lane| *lane = lane.sqrt() * (1.0 / (WEIGHT_LENGTH - 32.0)));
        let largest = simd.max(largest, simd.swap_lanes(largest, 1));
        let scale = simd.max(simd.load(&lanes), simd.mul(largest, simd.splat(1.0 / f32::from(i16::MAX))));
        let factor = simd.div(simd.splat(1.0), scale);
        for index in indices {
            simd.store_i16(simd.mul(read_fp8(simd, &codes[index..]), factor), &mut page[index..]);
        }
        simd.store(simd.mul(scale, simd.splat(layer.key * fp8::F16_FACTOR)), &mut lanes);
        (0..S::LANES / 2).for_each(|token| scales[first / 2 + token] = lanes[2 * token]);
    }
    let (codes, page) = (value_codes, &mut page[half_len(dim)..]);
    for token in (0..BLOCK_SIZE).step_by(2) {
        let indices = (value_index(dim, token, 0)..value_index(dim, token, dim)).step_by(S::LANES);
        let mut largest = simd.splat(LEAST);
        for index in indices.clone() {
            largest = simd.max(simd.abs(read_fp8(simd, &codes[index..])), largest);
        }
        for level in 1..S::LANES.ilog2() {
            largest = simd.max(largest, simd.swap_lanes(largest, 1 << level));
        }
        let factor = simd.div(simd.splat(LARGEST_VALUE), largest);
        for index in indices {
            simd.store_i16(simd.mul(read_fp8(simd, &codes[index..]), factor), &mut page[index..]);
        }
        simd.store(simd.mul(largest, simd.splat(layer.value * fp8::F16_FACTOR / LARGEST_VALUE)), &mut lanes);
        scales[BLOCK_SIZE + token..][..2].copy_from_slice(&lanes[..2]);
    }
}

#[inline(always)]
fn read_fp8<S: Simd>(simd: S, codes: &[u8]) -> S::Floats {
    // SAFETY: the slicing checks that there is a vector.
    unsafe { simd.read_fp8(codes[..S::LANES].as_ptr()) }
}

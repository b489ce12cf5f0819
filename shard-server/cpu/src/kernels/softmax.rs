//! Passes over a row of logits. Rows are a multiple of `PADDING` long, padded with negative infinity.

use std::f32::consts::LN_2;

use shardfleet_backend::{gumbel, random_bits, random_key_from};

use super::simd::{Isa, Simd, vectorised};
use crate::buffer::PADDING;

#[inline(always)]
fn largest_of<S: Simd>(simd: S, values: &[f32]) -> f32 {
    let mut largest = [simd.splat(f32::NEG_INFINITY); 2];
    for pair in values.chunks_exact(2 * S::LANES) {
        largest = [simd.max(simd.load(pair), largest[0]), simd.max(simd.load(&pair[S::LANES..]), largest[1])];
    }
    simd.largest(simd.max(largest[0], largest[1]))
}

/// The largest value that is not NaN, and the first index that has it.
pub fn arg_max(isa: Isa, values: &[f32]) -> (usize, f32) {
    #[inline(always)]
    fn run<S: Simd>(simd: S, values: &[f32]) -> (usize, f32) {
        // Finding the best stretch first keeps the search for the index short.
        const STRETCH: usize = 512;
        let (mut start, mut best) = (0, f32::NEG_INFINITY);
        for (index, stretch) in values.chunks(STRETCH).enumerate() {
            let largest = largest_of(simd, stretch);
            if largest > best {
                (start, best) = (index * STRETCH, largest);
            }
        }
        (start + values[start..].iter().position(|&value| value == best).unwrap_or(0), best)
    }
    vectorised!(isa, |simd| run(simd, values))
}

/// Writes `exp(value - largest)` for each value, and returns their sum.
pub fn exponentials(isa: Isa, values: &[f32], largest: f32, out: &mut [f32]) -> f32 {
    #[inline(always)]
    fn run<S: Simd>(simd: S, values: &[f32], largest: f32, out: &mut [f32]) -> f32 {
        let (largest, log2_e) = (simd.splat(largest), simd.splat(std::f32::consts::LOG2_E));
        // Short partial sums keep the many tiny terms from vanishing beside the few large ones.
        const STRETCH: usize = 1024;
        let mut total = 0.0;
        for (values, out) in values.chunks(STRETCH).zip(out.chunks_mut(STRETCH)) {
            let mut sum = simd.splat(0.0);
            for (vector, out) in values.chunks_exact(S::LANES).zip(out.chunks_exact_mut(S::LANES)) {
                let exponential = simd.exp2(simd.mul(simd.sub(simd.load(vector), largest), log2_e));
                simd.store(exponential, out);
                sum = simd.add(sum, exponential);
            }
            total += f64::from(simd.sum(sum));
        }
        total as f32
    }
    vectorised!(isa, |simd| run(simd, values, largest, out))
}

/// Replaces each value by `change(value)`, which should be simple enough to vectorise.
pub fn map(isa: Isa, values: &mut [f32], change: impl Fn(f32) -> f32) {
    vectorised!(isa, |_simd| {
        for value in values {
            *value = change(*value);
        }
    });
}

/// A value that at least `count` of `values` reach, found from the largest of each stretch.
pub fn floor_of_largest(isa: Isa, values: &[f32], count: usize, scratch: &mut [f32]) -> f32 {
    let stretches = values.chunks(2 * PADDING);
    let tops = &mut scratch[..stretches.len()];
    vectorised!(isa, |simd| {
        for (top, stretch) in tops.iter_mut().zip(stretches) {
            *top = largest_of(simd, stretch);
        }
    });
    if count > tops.len() {
        f32::NEG_INFINITY
    } else {
        *tops.select_nth_unstable_by(count - 1, |a, b| b.total_cmp(a)).1
    }
}

/// The sum of the weights of the values above `limit`.
pub fn weight_above(isa: Isa, values: &[f32], weights: &[f32], limit: f32) -> f64 {
    vectorised!(isa, |_simd| {
        let mut sums = [0f64; PADDING];
        for (values, weights) in values.as_chunks::<PADDING>().0.iter().zip(weights.as_chunks::<PADDING>().0) {
            for lane in 0..PADDING {
                let (value, weight) = (values[lane], weights[lane]);
                sums[lane] += f64::from(if value > limit { weight } else { 0.0 });
            }
        }
        sums.iter().sum()
    })
}

/// The arg-max of logit plus noise, among the logits above `floor`. The largest logit is that of `likeliest`.
pub fn draw(isa: Isa, logits: &[f32], likeliest: usize, floor: f32, key: u64) -> usize {
    const STRETCH: usize = 4 * PADDING;
    let most_noise = |bits: u32| LN_2 * (bits.leading_zeros() + 2) as f32;
    // The likeliest token sets a high mark at once, so that few others need their logarithms.
    let (mut winner, mut best) = (likeliest, logits[likeliest] + gumbel(random_bits(key, likeliest as u32)));
    vectorised!(isa, |simd| {
        for (first, logits) in (0u32..).step_by(STRETCH).zip(logits.chunks(STRETCH)) {
            let largest = largest_of(simd, logits);
            if largest <= floor || largest + most_noise(0) <= best {
                continue;
            }
            let mut bits = [0; STRETCH];
            let (key, mut least) = (random_key_from(key, first), u32::MAX);
            for index in 0..STRETCH {
                bits[index] = random_bits(key, index as u32);
                least = least.min(bits[index]);
            }
            if largest + most_noise(least) <= best {
                continue;
            }
            for ((token, &logit), &bits) in (first as usize..).zip(logits).zip(&bits) {
                if logit > floor && logit + most_noise(bits) > best {
                    let score = logit + gumbel(bits);
                    if score > best {
                        (winner, best) = (token, score);
                    }
                }
            }
        }
    });
    winner
}

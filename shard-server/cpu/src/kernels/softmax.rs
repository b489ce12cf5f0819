//! Reductions over a row of logits. Rows are a whole number of vectors, padded with negative infinity.

use super::simd::{Isa, Simd, vectorised};

/// The largest value that is not NaN, and the first index that has it.
pub fn arg_max(isa: Isa, values: &[f32]) -> (usize, f32) {
    #[inline(always)]
    fn run<S: Simd>(simd: S, values: &[f32]) -> (usize, f32) {
        // Finding the best stretch first keeps the search for the index short.
        const STRETCH: usize = 512;
        let (mut start, mut best) = (0, f32::NEG_INFINITY);
        for (index, stretch) in values.chunks(STRETCH).enumerate() {
            let mut largest = simd.splat(f32::NEG_INFINITY);
            for vector in stretch.chunks_exact(S::LANES) {
                largest = simd.max(simd.load(vector), largest);
            }
            let largest = simd.largest(largest);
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

//! The residual add and the RMS or layer norm, a row at a time.

use shardfleet_backend::Norm;

use super::{
    pool::{Disjoint, Pool},
    simd::{Isa, Simd, vectorised},
};
use crate::{buffer::Buffer, memory::Region};

/// `values` must be a whole number of vectors.
#[inline(always)]
pub fn sum_of_squares<S: Simd>(simd: S, values: &[f32]) -> f32 {
    let mut sum = simd.splat(0.0);
    for vector in values.chunks_exact(S::LANES) {
        let vector = simd.load(vector);
        sum = simd.mul_add(vector, vector, sum);
    }
    simd.sum(sum)
}

pub fn add_norm(
    isa: Isa,
    pool: &mut Pool,
    residual: &mut Buffer,
    delta: Option<&Buffer>,
    norm: &Norm<Region<f32>>,
    out: &mut Buffer,
) {
    let (rows, width, stride) = (residual.rows(), residual.width(), residual.stride());
    assert!(out.width() == width && norm.weight.len() == stride && delta.is_none_or(|delta| delta.width() == width));
    out.set_rows(rows);
    let (residual, out) = (Disjoint::new(residual.values_mut()), Disjoint::new(out.values_mut()));
    pool.run_rows(rows, |rows| {
        for row in rows {
            // SAFETY: each row belongs to one task.
            let (residual, out) = unsafe { (residual.part(row * stride, stride), out.part(row * stride, stride)) };
            vectorised!(isa, |simd| {
                if let Some(delta) = delta {
                    for (value, delta) in residual.iter_mut().zip(delta.row(row)) {
                        *value += delta;
                    }
                }
                out.copy_from_slice(residual);
                normalise(simd, out, width, norm);
                if norm.in_place {
                    residual.copy_from_slice(out);
                }
            });
        }
    });
}

/// Replaces the first `width` of `values` by their norm. The rest are padding, which is zero before and after.
#[inline(always)]
pub fn normalise<S: Simd>(simd: S, values: &mut [f32], width: usize, norm: &Norm<Region<f32>>) {
    if norm.centred {
        let mut sum = simd.splat(0.0);
        for vector in values.chunks_exact(S::LANES) {
            sum = simd.add(sum, simd.load(vector));
        }
        let mean = simd.sum(sum) / width as f32;
        for value in &mut values[..width] {
            *value -= mean;
        }
    }
    let scale = 1.0 / (sum_of_squares(simd, values) / width as f32 + norm.epsilon).sqrt();
    for (value, weight) in values[..width].iter_mut().zip(&*norm.weight) {
        *value = *value * scale * weight;
    }
    for (value, bias) in values.iter_mut().zip(norm.bias.as_deref().unwrap_or_default()) {
        *value += bias;
    }
}

//! The residual add and RMS norm, in one pass over each row.

use super::{
    pool::{Disjoint, Pool},
    simd::{Isa, Simd, vectorised},
};
use crate::buffer::Buffer;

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
    weight: &[f32],
    epsilon: f32,
    out: &mut Buffer,
) {
    let (rows, width, stride) = (residual.rows(), residual.width(), residual.stride());
    assert!(out.width() == width && weight.len() == stride && delta.is_none_or(|delta| delta.width() == width));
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
                let scale = 1.0 / (sum_of_squares(simd, residual) / width as f32 + epsilon).sqrt();
                for ((out, value), weight) in out.iter_mut().zip(&*residual).zip(weight) {
                    *out = value * scale * weight;
                }
            });
        }
    });
}

//! What lies between the products of a diffusion transformer, a row at a time.

use shardfleet_backend::Norm;

use super::{
    norm::sum_of_squares,
    pool::Pool,
    rows::for_each_row,
    simd::{Isa, Simd, vectorised},
};
use crate::{buffer::Buffer, memory::Region};

pub fn modulated_norm(
    (isa, pool): (Isa, &mut Pool),
    sums: &Buffer,
    [shift, scale]: [&[f32]; 2],
    epsilon: f32,
    out: &mut Buffer,
) {
    let width = sums.width();
    out.set_rows(sums.rows());
    for_each_row(pool, out, |row, out| {
        vectorised!(isa, |simd| {
            let mut total = simd.splat(0.0);
            for vector in sums.row(row).chunks_exact(lanes(simd)) {
                total = simd.add(total, simd.load(vector));
            }
            let mean = simd.sum(total) / width as f32;
            for (out, value) in out[..width].iter_mut().zip(sums.row(row)) {
                *out = value - mean;
            }
            let factor = 1.0 / (sum_of_squares(simd, out) / width as f32 + epsilon).sqrt();
            for ((out, scale), shift) in out.iter_mut().zip(scale).zip(shift) {
                *out = *out * factor * (1.0 + scale) + shift;
            }
        });
    });
}

#[inline(always)]
fn lanes<S: Simd>(_: S) -> usize {
    S::LANES
}

pub fn add_gated((isa, pool): (Isa, &mut Pool), sums: &mut Buffer, delta: &Buffer, gate: &[f32]) {
    for_each_row(pool, sums, |row, sums| {
        vectorised!(isa, |_simd| {
            for ((sum, delta), gate) in sums.iter_mut().zip(delta.row(row)).zip(gate) {
                *sum += gate * delta;
            }
        });
    });
}

/// A head must be a whole number of vectors.
pub fn norm_and_rotate(
    (isa, pool): (Isa, &mut Pool),
    qkv: &mut Buffer,
    head_dim: usize,
    norms: &[Norm<Region<f32>>; 2],
    turns: Option<&Buffer>,
) {
    let width = qkv.width() / 3;
    assert!(head_dim.is_multiple_of(isa.lanes()) && width.is_multiple_of(head_dim));
    for_each_row(pool, qkv, |row, qkv| {
        vectorised!(isa, |simd| {
            for (heads, norm) in qkv.chunks_exact_mut(width).zip(norms) {
                for head in heads.chunks_exact_mut(head_dim) {
                    let factor = 1.0 / (sum_of_squares(simd, head) / head_dim as f32 + norm.epsilon).sqrt();
                    for (value, weight) in head.iter_mut().zip(&*norm.weight) {
                        *value *= factor * weight;
                    }
                    let turns = turns.map_or(&[][..], |turns| turns.row(row).as_chunks().0);
                    for ([x, y], [cosine, sine]) in head.as_chunks_mut().0.iter_mut().zip(turns) {
                        (*x, *y) = (*x * cosine - *y * sine, *y * cosine + *x * sine);
                    }
                }
            }
        });
    });
}

//! What turns a matrix product into a convolution: gathering each pixel's neighbours, and putting the results in place.

use std::ops::Range;

use shardfleet_backend::{FeatureMap, MOMENT_PARTS, Placement, Window};

use super::{
    output::times_sigmoid,
    pool::{Disjoint, Pool},
    rows::for_each_row,
    simd::{Isa, Simd, vectorised},
    tile::share,
};
use crate::{buffer::Buffer, memory::Region};

pub fn channel_moments((isa, pool): (Isa, &mut Pool), (values, map): (&[f32], FeatureMap), out: &mut Buffer) {
    let channels = map.channels;
    out.set_rows(MOMENT_PARTS);
    for_each_row(pool, out, |part, out| {
        let pixels = share(map.pixels(), MOMENT_PARTS, part);
        out.fill(0.0);
        let (sums, squares) = out.split_at_mut(channels);
        vectorised!(isa, |_simd| {
            for pixel in values[pixels.start * channels..pixels.end * channels].chunks_exact(channels) {
                for ((sum, square), value) in sums.iter_mut().zip(&mut *squares).zip(pixel) {
                    *sum += value;
                    *square += value * value;
                }
            }
        });
    });
}

pub fn patches(
    (isa, pool): (Isa, &mut Pool),
    (values, map): (&[f32], FeatureMap),
    window: &Window<'_, Buffer>,
    pixels: Range<usize>,
    out: &mut Buffer,
) {
    let (channels, size, zoom) = (map.channels, window.size, usize::from(window.doubled));
    let (width, height, stride) = (map.width << zoom, map.height << zoom, out.stride());
    assert_eq!(out.width(), size * size * channels);
    out.set_rows(pixels.len());
    let (out, scales, shifts) = (Disjoint::new(out.values_mut()), window.affine.row(0), window.affine.row(1));
    pool.run_rows(pixels.len(), |rows| {
        // SAFETY: each row belongs to one task.
        let out = unsafe { out.part(rows.start * stride, rows.len() * stride) };
        vectorised!(isa, |simd| {
            for (index, pixel) in (pixels.start + rows.start..).take(rows.len()).enumerate() {
                for tap in 0..size * size {
                    let at = index * stride + tap * channels;
                    // The pixel to the left has already worked out all but this window's last column.
                    if index > 0 && pixel % width > 0 && tap % size + 1 < size {
                        out.copy_within(at - stride + channels..at - stride + 2 * channels, at);
                        continue;
                    }
                    let x = (pixel % width + tap % size).wrapping_sub(size / 2);
                    let y = (pixel / width + tap / size).wrapping_sub(size / 2);
                    let out = &mut out[at..][..channels];
                    if x >= width || y >= height {
                        out.fill(0.0);
                        continue;
                    }
                    let source = &values[((y >> zoom) * map.width + (x >> zoom)) * channels..];
                    for (((out, value), scale), shift) in out.iter_mut().zip(source).zip(scales).zip(shifts) {
                        *out = value * scale + shift;
                    }
                    if window.silu {
                        silu(simd, out);
                    }
                }
            }
        });
    });
}

#[inline(always)]
fn silu<S: Simd>(simd: S, values: &mut [f32]) {
    let mut vectors = values.chunks_exact_mut(S::LANES);
    for vector in &mut vectors {
        simd.store(times_sigmoid(simd, simd.load(vector), simd.load(vector)), vector);
    }
    for value in vectors.into_remainder() {
        *value /= 1.0 + (-*value).exp();
    }
}

pub fn place((isa, pool): (Isa, &mut Pool), sums: &Buffer, placement: &Placement<'_, Region<f32>>, map: &mut [f32]) {
    let (&Placement { first_pixel, factor, bias, accumulate }, channels) = (placement, sums.width());
    let map = Disjoint::new(map);
    pool.run_rows(sums.rows(), |rows| {
        vectorised!(isa, |_simd| {
            for row in rows {
                // SAFETY: each row, and so each pixel, belongs to one task.
                let pixel = unsafe { map.part((first_pixel + row) * channels, channels) };
                for (out, sum) in pixel.iter_mut().zip(sums.row(row)) {
                    *out = sum * factor + if accumulate { *out } else { 0.0 };
                }
                for (out, bias) in pixel.iter_mut().zip(bias.map_or(&[][..], |bias| bias)) {
                    *out += bias;
                }
            }
        });
    });
}

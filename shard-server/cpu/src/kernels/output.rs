//! The end of every matrix product: the adapters, the bias, the gate or activation, and the store.

use std::{
    f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI, LOG2_E},
    ops::Range,
};

use shardfleet_backend::{Activation, Gate};

use super::{adapters::Expansion, matrix::Matrix, pool::Disjoint, simd::Simd};

/// A product's buffer, of which each task writes some rows of one panel.
pub struct Output<'a> {
    matrix: &'a Matrix,
    values: &'a Disjoint<'a, f32>,
    stride: usize,
    adapters: Option<Expansion<'a>>,
}

/// A product's buffer with its stride, and what the rows' adapters add to it.
pub type Target<'a> = (&'a Disjoint<'a, f32>, usize, Option<Expansion<'a>>);

impl<'a> Output<'a> {
    pub fn new(matrix: &'a Matrix, (values, stride, adapters): Target<'a>) -> Self {
        Self { matrix, values, stride, adapters }
    }

    #[inline(always)]
    fn panel_width<S: Simd>(&self) -> usize {
        if self.matrix.gate.is_some() { S::LANES } else { 2 * S::LANES }
    }

    /// The outputs of a long prompt do not fit the cache, and their stores would otherwise wait for each line.
    #[inline(always)]
    pub fn prefetch<S: Simd>(&self, simd: S, rows: Range<usize>, panel: usize) {
        let width = self.panel_width::<S>();
        if let Some(adapters) = &self.adapters {
            adapters.prefetch(simd, rows.clone(), panel);
        }
        for row in rows {
            let first = row * self.stride + panel * width;
            simd.prefetch_far(self.values.address(first));
            if width > 16 {
                simd.prefetch_far(self.values.address(first + 16));
            }
        }
    }

    /// Each activation keeps zero at zero, and so the padding too.
    #[inline(always)]
    pub fn store<S: Simd>(&self, simd: S, sums: &[[S::Floats; 2]], first_row: usize, panel: usize) {
        // A function of its own, so that the activations are not compiled into each size of tile.
        simd.enable(
            #[inline(always)]
            || {
                let width = self.panel_width::<S>();
                let bias = self.matrix.bias.as_ref().map(|bias| &bias[panel * 2 * S::LANES..]);
                // The usual kinds are told apart once, since a jump for each vector costs a narrow matrix a twentieth.
                let is_silu = matches!(self.matrix.gate, Some(Gate::Silu));
                let is_plain = self.matrix.gate.is_none() && self.matrix.activation == Activation::Identity;
                if (is_silu || is_plain) && bias.is_none() && self.adapters.is_none() {
                    for (row, &[low, high]) in (first_row..).zip(sums) {
                        // SAFETY: as below.
                        let out = unsafe { self.values.part(row * self.stride + panel * width, width) };
                        if is_silu {
                            simd.store(gated(simd, Gate::Silu, low, high), out);
                        } else {
                            simd.store(low, out);
                            simd.store(high, &mut out[S::LANES..]);
                        }
                    }
                    return;
                }
                for (row, &[mut low, mut high]) in (first_row..).zip(sums) {
                    if let Some(adapters) = &self.adapters {
                        let [first, second] = adapters.columns::<S>(panel);
                        (low, high) = (adapters.add(simd, row, first, low), adapters.add(simd, row, second, high));
                    }
                    if let Some(bias) = bias {
                        (low, high) = (simd.add(low, simd.load(bias)), simd.add(high, simd.load(&bias[S::LANES..])));
                    }
                    // SAFETY: each row of each panel belongs to one task, and the padding holds a last partial panel.
                    let out = unsafe { self.values.part(row * self.stride + panel * width, width) };
                    if let Some(gate) = self.matrix.gate {
                        simd.store(gated(simd, gate, low, high), out);
                    } else {
                        simd.store(activate(simd, self.matrix.activation, low), out);
                        simd.store(activate(simd, self.matrix.activation, high), &mut out[S::LANES..]);
                    }
                }
            },
        );
    }
}

/// `factor * sigmoid(x)`.
#[inline(always)]
pub fn times_sigmoid<S: Simd>(simd: S, factor: S::Floats, x: S::Floats) -> S::Floats {
    simd.div(factor, simd.add(simd.exp2(simd.mul(x, simd.splat(-LOG2_E))), simd.splat(1.0)))
}

#[inline(always)]
fn gated<S: Simd>(simd: S, gate: Gate, g: S::Floats, u: S::Floats) -> S::Floats {
    match gate {
        Gate::Silu => simd.mul(times_sigmoid(simd, g, g), u),
        Gate::Gelu => simd.mul(activate(simd, Activation::Gelu, g), u),
        Gate::GeluTanh => simd.mul(activate(simd, Activation::GeluTanh, g), u),
        Gate::ScaledGeluTanh { factor } => {
            simd.mul(activate(simd, Activation::GeluTanh, g), simd.mul(u, simd.splat(factor)))
        }
        Gate::Clamped { alpha, limit } => {
            let (g, u) = (simd.min(simd.splat(limit), g), simd.max(simd.splat(-limit), simd.min(simd.splat(limit), u)));
            simd.mul(times_sigmoid(simd, g, simd.mul(g, simd.splat(alpha))), simd.add(u, simd.splat(1.0)))
        }
    }
}

#[inline(always)]
pub fn activate<S: Simd>(simd: S, activation: Activation, x: S::Floats) -> S::Floats {
    match activation {
        Activation::Identity => x,
        Activation::Silu => times_sigmoid(simd, x, x),
        Activation::QuickGelu => times_sigmoid(simd, x, simd.mul(x, simd.splat(1.702))),
        Activation::Relu => simd.max(simd.splat(0.0), x),
        Activation::Tanh => simd.sub(times_sigmoid(simd, simd.splat(2.0), simd.add(x, x)), simd.splat(1.0)),
        Activation::GeluTanh => {
            const SLOPE: f32 = 2.0 * FRAC_2_SQRT_PI * FRAC_1_SQRT_2;
            let slope = simd.mul_add(simd.mul(x, x), simd.splat(0.044715 * SLOPE), simd.splat(SLOPE));
            times_sigmoid(simd, x, simd.mul(x, slope))
        }
        Activation::Gelu => {
            // Abramowitz and Stegun's formula 7.1.26 gives the normal distribution's tail to within 1e-7.
            const SERIES: [f32; 5] = [1.061_405_4, -1.453_152, 1.421_413_8, -0.284_496_72, 0.254_829_6];
            let (size, one) = (simd.abs(x), simd.splat(1.0));
            let t = simd.div(one, simd.mul_add(size, simd.splat(0.327_591_1 * FRAC_1_SQRT_2), one));
            let mut series = simd.splat(-0.5 * SERIES[0]);
            for term in 1..SERIES.len() {
                series = simd.mul_add(series, t, simd.splat(-0.5 * SERIES[term]));
            }
            let density = simd.exp2(simd.mul(simd.mul(x, x), simd.splat(-0.5 * LOG2_E)));
            simd.mul_add(simd.mul(simd.mul(series, t), density), size, simd.max(simd.splat(0.0), x))
        }
    }
}

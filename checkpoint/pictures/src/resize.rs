//! Resampling that gives Pillow's bytes, on which models were trained. Other libraries round differently.

use std::f64::consts::PI;

use crate::{CHANNELS, Filter, Pixels, Size};

/// Of a weight, after its point.
const BITS: u32 = 22;
const HALF: i32 = 1 << (BITS - 1);

impl Filter {
    fn radius(self) -> f64 {
        match self {
            Self::Bilinear => 1.0,
            Self::Bicubic => 2.0,
            Self::Lanczos => 3.0,
        }
    }

    fn at(self, distance: f64) -> f64 {
        let (x, sinc) = (distance.abs(), |x: f64| if x == 0.0 { 1.0 } else { (x * PI).sin() / (x * PI) });
        match self {
            _ if x >= self.radius() => 0.0,
            Self::Bilinear => 1.0 - x,
            Self::Bicubic if x < 1.0 => (1.5 * x - 2.5) * x * x + 1.0,
            Self::Bicubic => (((x - 5.0) * x + 8.0) * x - 4.0) * -0.5,
            Self::Lanczos => sinc(x) * sinc(x / 3.0),
        }
    }

    /// For each new sample along one axis: the first old one that it draws on, and the weights from there on.
    fn taps(self, old: usize, new: usize) -> Vec<(usize, Vec<i32>)> {
        let scale = old as f64 / new as f64;
        let (reach, step) = (self.radius() * scale.max(1.0), 1.0 / scale.max(1.0));
        let of = |index: usize| {
            let centre = (index as f64 + 0.5) * scale;
            let [first, end] = [centre - reach, centre + reach].map(|edge| ((edge + 0.5) as usize).min(old));
            let weights: Vec<_> = (first..end).map(|at| self.at((at as f64 - centre + 0.5) * step)).collect();
            let total: f64 = weights.iter().sum();
            (first, weights.iter().map(|weight| (weight / total * f64::from(1 << BITS)).round() as i32).collect())
        };
        (0..new).map(of).collect()
    }
}

fn byte(sum: i32) -> u8 {
    (sum >> BITS).clamp(0, 255) as u8
}

impl Pixels {
    /// In two passes, with 8 bits between them. Since Pillow 13, what loses far more rows than columns loses those first.
    pub(crate) fn resize(self, [width, height]: Size, filter: Filter) -> Self {
        match self.size[1].saturating_sub(height) > 2 * self.size[0].saturating_sub(width) {
            true => self.down(height, filter).across(width, filter),
            false => self.across(width, filter).down(height, filter),
        }
    }

    fn across(self, width: usize, filter: Filter) -> Self {
        let [old, height] = self.size;
        if old == width {
            return self;
        }
        let (taps, mut bytes) = (filter.taps(old, width), vec![[0; CHANNELS]; width * height]);
        for (row, new) in self.bytes.as_chunks::<CHANNELS>().0.chunks(old).zip(bytes.chunks_mut(width)) {
            for ((first, weights), new) in taps.iter().zip(new) {
                let mut sums = [HALF; CHANNELS];
                for (pixel, weight) in row[*first..].iter().zip(weights) {
                    sums = std::array::from_fn(|channel| sums[channel] + i32::from(pixel[channel]) * weight);
                }
                *new = sums.map(byte);
            }
        }
        Self { size: [width, height], bytes: bytes.into_flattened() }
    }

    fn down(self, height: usize, filter: Filter) -> Self {
        let [width, old] = self.size;
        if old == height {
            return self;
        }
        let (mut sums, mut bytes) = (vec![0; width * CHANNELS], Vec::with_capacity(width * height * CHANNELS));
        for (first, weights) in filter.taps(old, height) {
            sums.fill(HALF);
            for (row, weight) in self.bytes.chunks(width * CHANNELS).skip(first).zip(weights) {
                sums.iter_mut().zip(row).for_each(|(sum, value)| *sum += i32::from(*value) * weight);
            }
            bytes.extend(sums.iter().copied().map(byte));
        }
        Self { size: [width, height], bytes }
    }
}

//! Loops that do nothing but read or multiply, which give the limits that kernels are judged against.

use std::{
    hint::black_box,
    time::{Duration, Instant},
};

use shardfleet_backend::Result;

use super::{
    pool::Pool,
    simd::{Isa, Simd, vectorised},
};
use crate::memory::{Arena, Region};

/// Independent sums, which hide each instruction's latency.
const CHAINS: usize = 12;
const STEPS: usize = 4096;

/// What a kernel multiplies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Arithmetic {
    Float,
    /// 16-bit and 8-bit weights, by 16-bit inputs.
    Int16,
    /// Rotated 8-bit weights, by 8-bit inputs.
    Int8,
    /// 4-bit weights by 8-bit inputs.
    Int4,
}

impl Arithmetic {
    pub const ALL: [Self; 4] = [Self::Float, Self::Int16, Self::Int8, Self::Int4];

    pub fn name(self) -> &'static str {
        ["f32", "int16", "int8", "int4"][self as usize]
    }
}

/// What an operation cannot avoid doing.
#[derive(Clone, Copy, Debug)]
pub struct Work {
    pub arithmetic: Arithmetic,
    pub multiply_adds: usize,
    /// Of weights, keys and values. Activations are taken to be in the cache.
    pub bytes: usize,
}

/// The most that some threads can do together in a second.
#[derive(Clone, Copy, Debug)]
pub struct Peaks {
    pub bytes: f64,
    multiply_adds: [f64; 4],
}

impl Peaks {
    /// `bytes` is how much to read. A model that partly fits the caches is read faster than a larger one.
    pub fn measure(isa: Isa, pool: &mut Pool, bytes: usize) -> Result<Self> {
        const PIECE: usize = 1 << 18;
        let mut values: Region<f32> = Arena::default().zeros(bytes.div_ceil(4).next_multiple_of(PIECE))?;
        // Each thread writes the pages that it will read, which puts them on its own node.
        pool.run_each(&mut values.chunks_mut(PIECE).collect::<Vec<_>>(), |_, piece, _| piece.fill(1.0));
        // Some processors serve one stream fastest, and some several.
        let bytes = [1, 4].map(|streams| {
            best_rate(pool, values.len() / PIECE, 4 * PIECE, |task| {
                vectorised!(isa, |simd| read(simd, &values[task * PIECE..][..PIECE], streams));
            })
        });
        let multiply_adds = Arithmetic::ALL.map(|arithmetic| {
            let in_a_lane = [1, 2, 4, 32][arithmetic as usize];
            best_rate(pool, 16 * pool.threads(), STEPS * CHAINS * isa.lanes() * in_a_lane, |_| {
                vectorised!(isa, |simd| multiply(simd, arithmetic));
            })
        });
        Ok(Self { bytes: bytes[0].max(bytes[1]), multiply_adds })
    }

    /// Raises them to what `work` reached in `time`. Neighbours on a shared machine can slow a probe down.
    pub fn raise(&mut self, work: Work, time: Duration) {
        let rate = &mut self.multiply_adds[work.arithmetic as usize];
        *rate = rate.max(work.multiply_adds as f64 / time.as_secs_f64());
        self.bytes = self.bytes.max(work.bytes as f64 / time.as_secs_f64());
    }

    /// The longer of its reading and its arithmetic.
    pub fn least_time(&self, work: Work) -> Duration {
        let multiplying = work.multiply_adds as f64 / self.multiply_adds(work.arithmetic);
        Duration::from_secs_f64(multiplying.max(work.bytes as f64 / self.bytes))
    }

    pub fn multiply_adds(&self, arithmetic: Arithmetic) -> f64 {
        self.multiply_adds[arithmetic as usize]
    }
}

/// Units a second in the best of many rounds, where each task does `units`.
fn best_rate(pool: &mut Pool, tasks: usize, units: usize, job: impl Fn(usize) + Sync) -> f64 {
    let (first, mut best) = (Instant::now(), f64::MAX);
    while first.elapsed().as_millis() < 250 {
        let started = Instant::now();
        pool.run(tasks, |task, _| job(task));
        best = best.min(started.elapsed().as_secs_f64());
    }
    (tasks * units) as f64 / best
}

#[inline(always)]
fn read<S: Simd>(simd: S, values: &[f32], streams: usize) {
    let (mut sum, len) = (simd.splat(0.0), values.len() / streams);
    for start in (0..len).step_by(16) {
        for stream in 0..streams {
            let line = &values[stream * len + start..];
            simd.prefetch(line.as_ptr().wrapping_add(512).cast());
            sum = simd.add(sum, simd.load(line));
        }
    }
    black_box(sum);
}

/// Each product depends on the sum before it, or the compiler would work it out once.
#[inline(always)]
fn multiply<S: Simd>(simd: S, arithmetic: Arithmetic) {
    let (float, codes) = black_box((simd.splat(0.0), [simd.zero_ints(); 8]));
    macro_rules! repeat {
        ($start:expr, |$sum:ident| $next:expr) => {{
            let mut sums = black_box([$start; CHAINS]);
            for _ in 0..STEPS {
                for chain in 0..CHAINS {
                    let $sum = sums[chain];
                    sums[chain] = $next;
                }
            }
            black_box(sums.map(|sum| sum));
        }};
    }
    match arithmetic {
        Arithmetic::Float => repeat!(float, |sum| simd.mul_add(sum, float, float)),
        Arithmetic::Int16 => repeat!(codes[0], |sum| simd.dot_pairs(sum, sum, codes[0])),
        Arithmetic::Int8 => repeat!(codes[0], |sum| simd.dot_bytes(sum, codes[0], sum)),
        Arithmetic::Int4 => repeat!(codes[0], |sum| simd.dot_nibbles(&codes, &[sum; 8])),
    }
}

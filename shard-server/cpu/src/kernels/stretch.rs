//! The arithmetic of attention: a tile of queries against one stretch of keys.
//!
//! A tile scores the keys, takes an exact softmax, and then sums values in order of position. Keys that a query may not
//! see weigh exactly zero, so its result is the same in any tile.
//!
//! A partial result is the weighted sum of values, then a vector's padding that ends in the largest score and the sum of
//! the weights. A sum of zero marks one that has seen no key.

use std::{f32::consts::LOG2_E, ops::Range};

use shardfleet_backend::{BIAS_REACH, BLOCK_SIZE, fp8};

use super::{
    kv_pool::{KvPool, MAX_HEAD_DIM},
    simd::{MAX_TILE_ROWS, Simd},
    tile::{accumulate, with_rows},
};
use crate::{buffer::PADDING, memory::Element};

/// Keys in a stretch: enough to hide its merging, and few enough that a tile's scores stay in the first cache.
pub const STRETCH: usize = 256;
const BLOCKS: usize = STRETCH / BLOCK_SIZE;
/// The padding keeps a tile's rows out of each other's cache sets.
const SCORES_STRIDE: usize = STRETCH + 16;
pub const SCORES_LEN: usize = MAX_TILE_ROWS * SCORES_STRIDE;
/// The keys and values of a stretch.
pub const WIDENED_LEN: usize = 2 * STRETCH * MAX_HEAD_DIM;
pub const MAX_PARTIAL_LEN: usize = partial_len(MAX_HEAD_DIM);

pub const fn partial_len(dim: usize) -> usize {
    dim + 16
}

/// One head of one token.
#[derive(Clone, Copy)]
#[repr(C, align(64))]
pub struct Query {
    /// Scaled for a softmax in base two.
    values: [f32; MAX_HEAD_DIM],
    first_key: usize,
    end_key: usize,
    head: usize,
    position: usize,
}

impl Element for Query {}

impl Default for Query {
    fn default() -> Self {
        Self { values: [0.0; MAX_HEAD_DIM], first_key: 0, end_key: 0, head: 0, position: 0 }
    }
}

impl Query {
    #[inline(always)]
    pub fn set(&mut self, values: &[f32], scale: f32, visible: Range<usize>, [head, position]: [usize; 2]) {
        for (scaled, value) in self.values.iter_mut().zip(values) {
            *scaled = value * scale;
        }
        (self.first_key, self.end_key, self.head, self.position) = (visible.start, visible.end, head, position);
    }

    /// The keys of a stretch that it sees.
    #[inline(always)]
    pub fn keys_in(&self, stretch: usize) -> Range<usize> {
        let clamp = |key: usize| key.clamp(stretch * STRETCH, (stretch + 1) * STRETCH);
        clamp(self.first_key)..clamp(self.end_key)
    }
}

/// One KV head of one sequence.
pub struct Head<'a> {
    pub kv: &'a KvPool,
    pub layer: usize,
    pub kv_head: usize,
    pub blocks: &'a [u32],
}

impl Head<'_> {
    /// Pages of FP8 are first widened into `room`, so that one kernel serves both kinds.
    #[inline(always)]
    pub fn stretch<'s>(&'s self, index: usize, room: &'s mut [u16]) -> Stretch<'s> {
        let (layout, mut pages) = (&self.kv.layout, [&self.kv.pages[..0]; 2 * BLOCKS]);
        let mut blocks = self.blocks[index * BLOCKS..].iter();
        let (mut last, mut rooms) = (pages[0], room.chunks_exact_mut(layout.page_len()).take(BLOCKS));
        for page in &mut pages {
            if let Some(&block) = blocks.next() {
                let start = layout.page(self.layer, self.kv_head, block);
                if layout.shape.fp8_scales.is_none() {
                    last = &self.kv.pages[start..][..layout.page_len()];
                } else if let Some(room) = rooms.next() {
                    for (half, &code) in room.iter_mut().zip(&self.kv.fp8_pages[start..]) {
                        *half = fp8::to_f16_bits(code);
                    }
                    last = room;
                }
            }
            *page = last;
        }
        assert!(!last.is_empty());
        Stretch {
            index,
            pages,
            dim: layout.dim,
            head_dim: layout.shape.head_dim,
            bias: &layout.shape.options.relative_bias,
        }
    }
}

pub struct Stretch<'a> {
    index: usize,
    /// Its own, and those of the next stretch to ask for. The sequence's last page stands for any after it.
    pages: [&'a [u16]; 2 * BLOCKS],
    dim: usize,
    head_dim: usize,
    bias: &'a [f32],
}

impl Stretch<'_> {
    /// The page that is `ahead` pages after that of a key of this stretch.
    #[inline(always)]
    fn page(&self, key: usize, ahead: usize) -> *const u16 {
        self.pages[key % STRETCH / BLOCK_SIZE + ahead].as_ptr()
    }

    /// Writes a partial result for each of `queries`, which are in order of position.
    #[inline(always)]
    pub fn attend<S: Simd>(&self, simd: S, queries: &[Query], scores: &mut [f32], out: &mut [f32]) {
        let stretch = self.index;
        let keys = queries[0].keys_in(stretch).start..queries[queries.len() - 1].keys_in(stretch).end;
        if keys.is_empty() {
            return;
        }
        let keys = keys.start / BLOCK_SIZE * BLOCK_SIZE..keys.end;
        let len = partial_len(self.dim);
        with_rows!(simd: S, queries.len(), |ROWS| self.score::<S, ROWS>(simd, queries, keys.clone(), scores));
        for (row, query) in queries.iter().enumerate() {
            let scores = &mut scores[row * SCORES_STRIDE..][..keys.len().next_multiple_of(PADDING)];
            let visible = query.keys_in(stretch);
            if let Some(bias) = self.bias.as_chunks::<{ 2 * BIAS_REACH + 1 }>().0.get(query.head) {
                for (score, key) in scores.iter_mut().zip(keys.clone()) {
                    *score += LOG2_E * bias[(key + BIAS_REACH).saturating_sub(query.position).min(2 * BIAS_REACH)];
                }
            }
            [out[(row + 1) * len - 2], out[(row + 1) * len - 1]] =
                softmax(simd, scores, visible.start - keys.start..visible.end - keys.start);
        }
        with_rows!(simd: S, queries.len(), |ROWS| self.weigh_values::<S, ROWS>(simd, keys.clone(), scores, out));
    }

    /// Writes each query's dot product with each key.
    #[inline(always)]
    fn score<S: Simd, const ROWS: usize>(&self, simd: S, queries: &[Query], keys: Range<usize>, scores: &mut [f32]) {
        let (queries, scores) = (&queries[..ROWS], &mut scores[..ROWS * SCORES_STRIDE]);
        let head_dim = self.head_dim.min(MAX_HEAD_DIM);
        let values_offset = BLOCK_SIZE * self.dim;
        for first in keys.clone().step_by(2 * S::LANES) {
            // The second vector may start past the last key. It is then never used.
            let pages = 2 * S::LANES / BLOCK_SIZE;
            let low = self.page(first, 0);
            let high = self.page(first, S::LANES / BLOCK_SIZE).wrapping_add(S::LANES % BLOCK_SIZE);
            let next = [self.page(first, pages), self.page(first, pages + 1)];
            let mut tile = [[simd.splat(0.0); 2]; ROWS];
            accumulate(
                simd,
                &mut tile,
                head_dim,
                #[inline(always)]
                |row, dim| queries[row].values[dim],
                #[inline(always)]
                |dim| {
                    let offset = dim * BLOCK_SIZE;
                    for page in 0..pages {
                        simd.prefetch(next[page].wrapping_add(offset).cast());
                        if waits_on_memory::<S, ROWS>() {
                            simd.prefetch_far([low, high][page].wrapping_add(values_offset + offset).cast());
                        }
                    }
                    // SAFETY: a page has `BLOCK_SIZE` keys for each dimension, and a vector ends within them.
                    unsafe { [simd.read_f16(low.add(offset)), simd.read_f16(high.add(offset))] }
                },
            );
            let column = (first - keys.start).min(STRETCH - 2 * S::LANES);
            for row in 0..ROWS {
                for half in 0..2 {
                    simd.store(tile[row][half], &mut scores[row * SCORES_STRIDE + column + half * S::LANES..]);
                }
            }
        }
    }

    #[inline(always)]
    fn weigh_values<S: Simd, const ROWS: usize>(&self, simd: S, keys: Range<usize>, weights: &[f32], out: &mut [f32]) {
        let dim = self.dim;
        assert!(keys.len() <= STRETCH && weights.len() >= ROWS * SCORES_STRIDE);
        for first in (0..dim).step_by(2 * S::LANES) {
            let mut tile = [[simd.splat(0.0); 2]; ROWS];
            for key in keys.clone().step_by(BLOCK_SIZE) {
                let [values, next] = [0, 2].map(|ahead| self.page(key, ahead).wrapping_add(BLOCK_SIZE * dim + first));
                let later_keys = self.page(key, BLOCKS).wrapping_add(first * BLOCK_SIZE);
                let weights = weights[key - keys.start..].as_ptr();
                accumulate(
                    simd,
                    &mut tile,
                    BLOCK_SIZE.min(keys.end - key),
                    // SAFETY: by the assertion, each row has a weight for each key.
                    #[inline(always)]
                    |row, token| unsafe { *weights.add(row * SCORES_STRIDE + token) },
                    #[inline(always)]
                    |token| {
                        if waits_on_memory::<S, ROWS>() {
                            simd.prefetch_far(later_keys.wrapping_add(token * 2 * S::LANES).cast());
                        } else {
                            simd.prefetch(next.wrapping_add(token * dim).cast());
                        }
                        let values = values.wrapping_add(token * dim);
                        // SAFETY: a page has `dim` values for each token, and `dim` is a multiple of two vectors.
                        unsafe { [simd.read_f16(values), simd.read_f16(values.add(S::LANES))] }
                    },
                );
            }
            for row in 0..ROWS {
                let out = &mut out[row * partial_len(dim) + first..][..2 * S::LANES];
                simd.store(tile[row][0], out);
                simd.store(tile[row][1], &mut out[S::LANES..]);
            }
        }
    }
}

/// A small tile asks for values while it scores, and for the next stretch's keys while it sums, so memory never idles.
const fn waits_on_memory<S: Simd, const ROWS: usize>() -> bool {
    3 * ROWS <= 2 * S::TILE_ROWS
}

/// Turns scores into weights, zero outside `visible`, and returns the largest score and the sum of the weights.
#[inline(always)]
fn softmax<S: Simd>(simd: S, scores: &mut [f32], visible: Range<usize>) -> [f32; 2] {
    scores[..visible.start].fill(f32::NEG_INFINITY);
    scores[visible.end..].fill(f32::NEG_INFINITY);
    // A finite start keeps a row that sees nothing from subtracting infinities.
    let mut largest = [simd.splat(f32::MIN); 2];
    for pair in scores.chunks_exact(2 * S::LANES) {
        largest = [simd.max(simd.load(pair), largest[0]), simd.max(simd.load(&pair[S::LANES..]), largest[1])];
    }
    let (largest, mut sum) = (simd.largest(simd.max(largest[0], largest[1])), simd.splat(0.0));
    for vector in scores.chunks_exact_mut(S::LANES) {
        let weight = simd.exp2(simd.sub(simd.load(vector), simd.splat(largest)));
        simd.store(weight, vector);
        sum = simd.add(sum, weight);
    }
    [largest, simd.sum(sum)]
}

/// Adds the partial result of the next stretch to that of the stretches before it.
#[inline(always)]
pub fn merge<S: Simd>(simd: S, merged: &mut [f32], partial: &[f32]) {
    let (largest, sum) = (merged.len() - 2, merged.len() - 1);
    if merged[sum] == 0.0 {
        return merged.copy_from_slice(partial);
    }
    let top = merged[largest].max(partial[largest]);
    let old = simd.exp2(simd.splat(merged[largest] - top));
    let new = simd.exp2(simd.splat(partial[largest] - top));
    // The last vector carries the sum along with it.
    for (merged, partial) in merged.chunks_exact_mut(S::LANES).zip(partial.chunks_exact(S::LANES)) {
        simd.store(simd.mul_add(simd.load(merged), old, simd.mul(simd.load(partial), new)), merged);
    }
    merged[largest] = top;
}

/// Writes the result that all of a query's stretches have merged into, times `scale`. A `sink` takes its share of the weight.
#[inline(always)]
pub fn finish(merged: &[f32], scale: f32, sink: Option<f32>, out: &mut [f32]) {
    let (largest, sum) = (merged[merged.len() - 2], merged[merged.len() - 1]);
    let factor = scale / sink.map_or(sum, |sink| sum + (sink * LOG2_E - largest).exp2());
    for (out, value) in out.iter_mut().zip(merged) {
        *out = value * factor;
    }
}

//! The arithmetic of attention: a tile of queries against one stretch of keys.
//!
//! A tile scores the keys, takes an exact softmax, and then sums values. Both products are of pairs of `i16`, and so
//! exact. Keys that a query may not see weigh exactly zero, so its result is the same in any tile.
//!
//! A partial result is the weighted sum of values, then a vector's padding that ends in the largest score and the sum of
//! the weights. A sum of zero marks one that has seen no key.

use std::{f32::consts::LOG2_E, ops::Range};

use shardfleet_backend::{BIAS_REACH, BLOCK_SIZE};

use super::{
    kv_page::{self, LARGEST_VALUE, MAX_HEAD_DIM, SCALES_LEN, half_len, key_index, value_index},
    kv_pool::KvPool,
    scratch::round_chunk,
    simd::{MAX_TILE_ROWS, Simd},
    tile::with_rows,
};
use crate::{buffer::PADDING, memory::Element};

/// Keys in a stretch: enough to hide its merging, and few enough that a tile's scores stay in the first cache.
pub const STRETCH: usize = 256;
const BLOCKS: usize = STRETCH / BLOCK_SIZE;
/// How many halves of pages ahead to ask for.
const AHEAD: usize = 4;
/// The padding keeps a tile's rows out of each other's cache sets.
const STRIDE: usize = STRETCH + 32;
/// What a query's weights in a stretch may add up to, before rounding adds at most `STRETCH / 2`.
const WEIGHTS_TOTAL: f32 = 262_000.0;
const _: () = assert!((WEIGHTS_TOTAL as i64 + STRETCH as i64 / 2) * LARGEST_VALUE as i64 <= i32::MAX as i64);
pub const MAX_PARTIAL_LEN: usize = partial_len(MAX_HEAD_DIM);

pub const fn partial_len(dim: usize) -> usize {
    dim + 16
}

/// A query's scores for a stretch, and the whole weights that they become.
#[derive(Clone, Copy)]
#[repr(C, align(64))]
pub struct Scores {
    floats: [f32; STRIDE],
    weights: [i16; STRIDE],
}

impl Element for Scores {}

impl Default for Scores {
    fn default() -> Self {
        Self { floats: [0.0; STRIDE], weights: [0; STRIDE] }
    }
}

/// Room for the pages of a stretch of FP8.
pub struct Widened {
    pages: Vec<i16>,
    scales: [f32; BLOCKS * SCALES_LEN],
}

impl Widened {
    pub fn new() -> Self {
        Self { pages: vec![0; BLOCKS * 2 * half_len(MAX_HEAD_DIM)], scales: [0.0; BLOCKS * SCALES_LEN] }
    }
}

/// One head of one token.
#[derive(Clone, Copy)]
#[repr(C, align(64))]
pub struct Query {
    values: [i16; MAX_HEAD_DIM],
    /// For a softmax in base two.
    scale: f32,
    first_key: usize,
    end_key: usize,
    head: usize,
    position: usize,
}

impl Element for Query {}

impl Default for Query {
    fn default() -> Self {
        Self { values: [0; MAX_HEAD_DIM], scale: 0.0, first_key: 0, end_key: 0, head: 0, position: 0 }
    }
}

impl Query {
    /// `values` is padded.
    #[inline(always)]
    pub fn set<S: Simd>(&mut self, simd: S, (values, scale): (&[f32], f32), visible: Range<usize>, place: [usize; 2]) {
        self.scale = scale * round_chunk(simd, values, &mut self.values);
        (self.first_key, self.end_key, [self.head, self.position]) = (visible.start, visible.end, place);
    }

    /// The keys of a stretch that it sees.
    #[inline(always)]
    pub fn keys_in(&self, stretch: usize) -> Range<usize> {
        let clamp = |key: usize| key.clamp(stretch * STRETCH, (stretch + 1) * STRETCH);
        clamp(self.first_key)..clamp(self.end_key)
    }
}

/// One KV head of one sequence.
#[derive(Clone, Copy)]
pub struct Head<'a> {
    pub kv: &'a KvPool,
    pub layer: usize,
    pub kv_head: usize,
    /// Up to that of the sequence's last row.
    pub blocks: &'a [u32],
}

#[derive(Clone, Copy)]
struct Page<'a> {
    keys: &'a [i16],
    values: &'a [i16],
    scales: &'a [f32],
}

impl Head<'_> {
    /// Pages of FP8 are first widened into `room`, so that one kernel serves both kinds.
    #[inline(always)]
    pub fn stretch<'s, S: Simd>(&'s self, simd: S, index: usize, room: &'s mut Widened) -> Stretch<'s> {
        let (Self { kv, layer, kv_head, .. }, blocks) = (*self, &self.blocks[index * BLOCKS..]);
        let (shape, half, own) = (&kv.layout.shape, half_len(kv.layout.dim), blocks.len().min(BLOCKS));
        let mut pages = [Page { keys: &[], values: &[], scales: &[] }; BLOCKS + 1];
        let places = blocks[..own].iter().map(|&block| kv.layout.page(layer, kv_head, block));
        if let Some(layers) = &shape.fp8_scales {
            let rooms = room.pages.chunks_exact_mut(2 * half).zip(room.scales.chunks_exact_mut(SCALES_LEN));
            for ((page, place), (room, scales)) in pages.iter_mut().zip(places).zip(rooms) {
                let codes = [&kv.fp8_pages[place.keys..][..half], &kv.fp8_pages[place.values..][..half]];
                kv_page::widen(simd, codes, layers[layer], (room, scales));
                *page = Page { keys: &room[..half], values: &room[half..], scales };
            }
        } else {
            for (page, place) in pages.iter_mut().zip(places) {
                let (keys, values) = (&kv.pages[place.keys..][..half], &kv.pages[place.values..][..half]);
                *page = Page { keys, values, scales: &kv.scales[place.scales..][..SCALES_LEN] };
            }
        }
        pages[own] = pages[own - 1];
        let mut reads = [pages[0].keys.as_ptr(); 2 * BLOCKS + AHEAD + 1];
        for (at, page) in pages[..own].iter().enumerate() {
            (reads[at], reads[own + at]) = (page.keys.as_ptr(), page.values.as_ptr());
            simd.prefetch(page.scales.as_ptr().cast());
            simd.prefetch(page.scales[BLOCK_SIZE..].as_ptr().cast());
        }
        // After the sequence's last stretch, the thread is likely to read the first of the next head.
        let (head, later) = if own < blocks.len() { (kv_head, &blocks[own..]) } else { (kv_head + 1, self.blocks) };
        if head < shape.kv_heads() && shape.fp8_scales.is_none() {
            for (read, &block) in reads[2 * own..][..AHEAD].iter_mut().zip(later) {
                *read = kv.pages[kv.layout.page(layer, head, block).keys..].as_ptr();
            }
        }
        Stretch {
            index,
            pages,
            own,
            reads,
            dim: kv.layout.dim,
            head_dim: shape.head_dim,
            bias: &shape.options.relative_bias,
        }
    }
}

pub struct Stretch<'a> {
    index: usize,
    /// The last of its `own` stands for the one after it too.
    pages: [Page<'a>; BLOCKS + 1],
    own: usize,
    /// Halves of pages in the order of their use: its keys, its values, and the first keys after them.
    reads: [*const i16; 2 * BLOCKS + AHEAD + 1],
    dim: usize,
    head_dim: usize,
    bias: &'a [f32],
}

impl Stretch<'_> {
    /// The page that is `ahead` pages after that of a key of this stretch.
    #[inline(always)]
    fn page(&self, key: usize, ahead: usize) -> Page<'_> {
        self.pages[key % STRETCH / BLOCK_SIZE + ahead]
    }

    /// What to ask for while reading the half of a page that is `later` halves after the keys of a key's page.
    #[inline(always)]
    fn wanted(&self, key: usize, later: usize) -> *const i16 {
        self.reads[key % STRETCH / BLOCK_SIZE + later + AHEAD]
    }

    /// Writes a partial result for each of `queries`, which are in order of position.
    #[inline(always)]
    pub fn attend<S: Simd>(&self, simd: S, queries: &[Query], scores: &mut [Scores], out: &mut [f32]) {
        let stretch = self.index;
        let keys = queries[0].keys_in(stretch).start..queries[queries.len() - 1].keys_in(stretch).end;
        if keys.is_empty() {
            return;
        }
        let keys = keys.start / BLOCK_SIZE * BLOCK_SIZE..keys.end;
        let (len, count, scores) =
            (partial_len(self.dim), keys.len().next_multiple_of(PADDING), &mut scores[..queries.len()]);
        with_rows!(simd: S, queries.len(), |ROWS| self.score::<S, ROWS>(simd, queries, keys.clone(), scores));

        // Each pass takes all the rows, so that one row's wait for a sum across lanes is another's work.
        let [mut largest, mut units] = [[0.0; MAX_TILE_ROWS]; 2];
        for (row, (query, scores)) in queries.iter().zip(&mut *scores).enumerate() {
            let (scores, visible) = (&mut scores.floats[..count], query.keys_in(stretch));
            if let Some(bias) = self.bias.as_chunks::<{ 2 * BIAS_REACH + 1 }>().0.get(query.head) {
                for (score, key) in scores.iter_mut().zip(keys.clone()) {
                    *score += LOG2_E * bias[(key + BIAS_REACH).saturating_sub(query.position).min(2 * BIAS_REACH)];
                }
            }
            largest[row] = hide_unseen(simd, scores, visible.start - keys.start..visible.end - keys.start);
        }
        let mut value_scales = [0.0; STRETCH];
        for (key, scales) in keys.clone().step_by(BLOCK_SIZE).zip(value_scales.chunks_exact_mut(BLOCK_SIZE)) {
            scales.copy_from_slice(&self.page(key, 0).scales[BLOCK_SIZE..]);
        }
        for (row, scores) in scores.iter_mut().enumerate() {
            let sum;
            [sum, units[row]] = softmax(simd, &mut scores.floats[..count], largest[row], &value_scales);
            [out[(row + 1) * len - 2], out[(row + 1) * len - 1]] = [largest[row], sum];
        }
        for (Scores { floats, weights }, unit) in scores.iter_mut().zip(units) {
            let factor = simd.splat(1.0 / unit);
            for (floats, weights) in floats[..count].chunks_exact(S::LANES).zip(weights.chunks_exact_mut(S::LANES)) {
                simd.store_i16(simd.mul(simd.load(floats), factor), weights);
            }
        }
        with_rows!(simd: S, queries.len(), |ROWS| self.weigh_values::<S, ROWS>(simd, keys.clone(), (scores, &units), out));
    }

    /// Writes each query's dot product with each key.
    #[inline(always)]
    fn score<S: Simd, const ROWS: usize>(&self, simd: S, queries: &[Query], keys: Range<usize>, scores: &mut [Scores]) {
        let (queries, scores) = (&queries[..ROWS], &mut scores[..ROWS]);
        let pairs = self.head_dim.min(MAX_HEAD_DIM).div_ceil(2);
        for first in keys.clone().step_by(2 * S::LANES) {
            // The second vector may start past the last key. It is then never used.
            let (pages, token) = (2 * S::LANES / BLOCK_SIZE, S::LANES % BLOCK_SIZE);
            let (low, high) = (self.page(first, 0), self.page(first, S::LANES / BLOCK_SIZE));
            let lines = [low.keys.as_ptr(), high.keys[key_index(token, 0)..].as_ptr()];
            let next = [self.wanted(first, 0), self.wanted(first, 1)];
            let mut sums = [[simd.zero_ints(); 2]; ROWS];
            for pair in 0..pairs {
                let offset = key_index(0, 2 * pair);
                for half in &next[..pages] {
                    simd.prefetch(half.wrapping_add(offset).cast());
                }
                // SAFETY: a page has `BLOCK_SIZE` keys for each pair, and a vector ends within them. A query has each pair.
                unsafe {
                    let keys = [simd.read_pairs(lines[0].add(offset)), simd.read_pairs(lines[1].add(offset))];
                    for row in 0..ROWS {
                        let query = simd.splat_pair(queries[row].values.as_ptr().add(2 * pair));
                        sums[row] = [
                            simd.dot_pairs(sums[row][0], query, keys[0]),
                            simd.dot_pairs(sums[row][1], query, keys[1]),
                        ];
                    }
                }
            }
            let column = (first - keys.start).min(STRETCH - 2 * S::LANES);
            let scales = [simd.load(low.scales), simd.load(&high.scales[token..])];
            for row in 0..ROWS {
                for half in 0..2 {
                    let scale = simd.mul(scales[half], simd.splat(queries[row].scale));
                    let score = simd.mul(simd.to_floats(sums[row][half]), scale);
                    simd.store(score, &mut scores[row].floats[column + half * S::LANES..]);
                }
            }
        }
    }

    /// A weight of one is worth its row's unit.
    #[inline(always)]
    fn weigh_values<S: Simd, const ROWS: usize>(
        &self,
        simd: S,
        keys: Range<usize>,
        (scores, units): (&[Scores], &[f32; MAX_TILE_ROWS]),
        out: &mut [f32],
    ) {
        let (dim, scores) = (self.dim, &scores[..ROWS]);
        assert!(keys.len() <= STRETCH);
        for first in (0..dim).step_by(2 * S::LANES) {
            let mut sums = [[simd.zero_ints(); 2]; ROWS];
            for key in keys.clone().step_by(BLOCK_SIZE) {
                let values = self.page(key, 0).values[value_index(dim, 0, first)..].as_ptr();
                let next = self.wanted(key, self.own);
                for pair in 0..BLOCK_SIZE.min(keys.end - key).div_ceil(2) {
                    if !waits_on_memory::<S, ROWS>() {
                        for offset in (0..4 * S::LANES).step_by(32) {
                            simd.prefetch(next.wrapping_add(2 * (pair * dim + first) + offset).cast());
                        }
                    } else if first == 0 {
                        for offset in (0..2 * dim).step_by(32) {
                            simd.prefetch(next.wrapping_add(2 * pair * dim + offset).cast());
                        }
                    }
                    // SAFETY: a page has `dim` columns for each pair of tokens, and `dim` is a multiple of two vectors.
                    // By the assertion, each row has a weight for each key.
                    unsafe {
                        let values = values.add(2 * pair * dim);
                        let values = [simd.read_pairs(values), simd.read_pairs(values.add(2 * S::LANES))];
                        for row in 0..ROWS {
                            let weights =
                                simd.splat_pair(scores[row].weights.as_ptr().add(key - keys.start + 2 * pair));
                            for half in 0..2 {
                                sums[row][half] = simd.dot_pairs(sums[row][half], weights, values[half]);
                            }
                        }
                    }
                }
            }
            for row in 0..ROWS {
                let out = &mut out[row * partial_len(dim) + first..][..2 * S::LANES];
                for half in 0..2 {
                    simd.store(
                        simd.mul(simd.to_floats(sums[row][half]), simd.splat(units[row])),
                        &mut out[half * S::LANES..],
                    );
                }
            }
        }
    }
}

/// A small tile asks for all the columns of values while it sums the first, so that memory is read in order.
const fn waits_on_memory<S: Simd, const ROWS: usize>() -> bool {
    3 * ROWS <= 2 * S::TILE_ROWS
}

/// Puts the scores outside `visible` out of the running, and gives the largest of the rest.
#[inline(always)]
fn hide_unseen<S: Simd>(simd: S, scores: &mut [f32], visible: Range<usize>) -> f32 {
    scores[..visible.start].fill(f32::NEG_INFINITY);
    scores[visible.end..].fill(f32::NEG_INFINITY);
    // A finite start keeps a row that sees nothing from subtracting infinities.
    let mut largest = [simd.splat(f32::MIN); 2];
    for pair in scores.chunks_exact(2 * S::LANES) {
        largest = [simd.max(simd.load(pair), largest[0]), simd.max(simd.load(&pair[S::LANES..]), largest[1])];
    }
    simd.largest(simd.max(largest[0], largest[1]))
}

/// Turns scores into weights times their values' scales. Gives the sum of the weights alone, and the smallest unit in
/// which each product fits an `i16` and all of them `WEIGHTS_TOTAL`.
#[inline(always)]
fn softmax<S: Simd>(simd: S, scores: &mut [f32], largest: f32, scales: &[f32]) -> [f32; 2] {
    let [mut sum, mut total, mut top] = [simd.splat(0.0); 3];
    for (vector, scales) in scores.chunks_exact_mut(S::LANES).zip(scales.chunks_exact(S::LANES)) {
        let weight = simd.exp2(simd.sub(simd.load(vector), simd.splat(largest)));
        let scaled = simd.mul(weight, simd.load(scales));
        simd.store(scaled, vector);
        (sum, total, top) = (simd.add(sum, weight), simd.add(total, scaled), simd.max(scaled, top));
    }
    let unit = (simd.sum(total) * (1.0 / WEIGHTS_TOTAL)).max(simd.largest(top) * (1.0 / f32::from(i16::MAX)));
    [simd.sum(sum), unit.max(f32::MIN_POSITIVE)]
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

/// Writes the result that all of a query's stretches have merged into. A `sink` takes its share of the weight.
#[inline(always)]
pub fn finish(merged: &[f32], sink: Option<f32>, out: &mut [f32]) {
    let (largest, sum) = (merged[merged.len() - 2], merged[merged.len() - 1]);
    let factor = 1.0 / sink.map_or(sum, |sink| sum + (sink * LOG2_E - largest).exp2());
    for (out, value) in out.iter_mut().zip(merged) {
        *out = value * factor;
    }
}

//! Causal attention over the paged pool.
//!
//! A tile is a few queries that share a KV head: heads of one token when decoding, of several tokens in a prompt. It
//! scores every key, takes an exact softmax, and then sums values in order of position. Positions that a query may not
//! see weigh exactly zero, so its result is the same in any tile.

use std::{ops::Range, sync::Mutex};

use shardfleet_backend::{BLOCK_SIZE, Result};

use super::{
    kv_pool::{KvPool, MAX_HEAD_DIM},
    pool::{Disjoint, Pool},
    simd::{Isa, MAX_TILE_ROWS, Simd, vectorised},
    tile::{accumulate, share, with_rows},
};
use crate::{
    buffer::Buffer,
    memory::{Arena, Region},
};

/// The rows of one sequence in the batch.
pub struct Queries<'a> {
    pub positions: Range<usize>,
    pub blocks: &'a [u32],
}

/// The first row and the first task of a sequence.
#[derive(Clone, Copy)]
struct Start {
    row: usize,
    task: usize,
}

pub struct Attention {
    /// For each thread, `[block, tile row, token]`.
    scores: Vec<Mutex<Region<f32>>>,
    starts: Vec<Start>,
}

impl Attention {
    pub fn new(arena: &mut Arena, threads: usize, sequences: usize, positions: usize) -> Result<Self> {
        let len = MAX_TILE_ROWS * positions.next_multiple_of(2 * BLOCK_SIZE);
        let scores = (0..threads).map(|_| arena.resident_zeros(len).map(Mutex::new)).collect::<Result<_>>()?;
        Ok(Self { scores, starts: Vec::with_capacity(sequences) })
    }

    /// Attends for `count` sequences, whose rows lie one after another in `qkv`.
    pub fn run<'a>(
        &mut self,
        (isa, pool): (Isa, &mut Pool),
        (count, sequence): (usize, impl Fn(usize) -> Queries<'a> + Sync),
        qkv: &Buffer,
        (kv, layer): (&KvPool, usize),
        out: &mut Buffer,
    ) {
        let shape = &kv.layout.shape;
        let largest_group = shape.groups.iter().map(Range::len).max().unwrap_or(0);
        let tiles_of = |tokens: usize| (tokens * largest_group).div_ceil(isa.tile_rows());
        let mut end = Start { row: 0, task: 0 };
        self.starts.clear();
        for tokens in (0..count).map(|index| sequence(index).positions.len()) {
            self.starts.push(end);
            end = Start { row: end.row + tokens, task: end.task + tiles_of(tokens) * shape.kv_heads() };
        }
        assert!(end.row == qkv.rows() && out.width() == shape.query_heads() * shape.head_dim);
        out.set_rows(end.row);
        let (out_stride, out) = (out.stride(), Disjoint::new(out.values_mut()));

        pool.run(end.task, |task, thread| {
            let index = self.starts.partition_point(|start| start.task <= task) - 1;
            let (start, Queries { positions, blocks }) = (self.starts[index], sequence(index));
            let tiles = tiles_of(positions.len());
            let (kv_head, tile) = ((task - start.task) / tiles, (task - start.task) % tiles);
            let group = &shape.groups[kv_head];
            let queries = share(positions.len() * group.len(), tiles, tile);
            if queries.is_empty() {
                return;
            }
            let mut rows: [Row<'_>; MAX_TILE_ROWS] = Default::default();
            for (row, query) in rows.iter_mut().zip(queries.clone()) {
                let (token, column) = (query / group.len(), (group.start + query % group.len()) * shape.head_dim);
                *row = Row {
                    query: &qkv.row(start.row + token)[column..][..shape.head_dim],
                    visible: positions.start + token + 1,
                    // SAFETY: each head of each token is in one tile.
                    out: unsafe { out.part((start.row + token) * out_stride + column, shape.head_dim) },
                };
            }
            let head = Head { kv, layer, kv_head, blocks };
            let scores = &mut self.scores[thread].lock().expect("a panic in a kernel aborts");
            vectorised!(isa, |simd| head.attend(simd, &mut rows[..queries.len()], scores));
        });
    }
}

/// One head of one token.
#[derive(Default)]
struct Row<'a> {
    query: &'a [f32],
    /// How many positions it may see.
    visible: usize,
    out: &'a mut [f32],
}

/// One KV head of one sequence.
struct Head<'a> {
    kv: &'a KvPool,
    layer: usize,
    kv_head: usize,
    blocks: &'a [u32],
}

impl Head<'_> {
    #[inline(always)]
    fn page(&self, index: usize) -> &[u16] {
        let layout = &self.kv.layout;
        &self.kv.pages[layout.page(self.layer, self.kv_head, self.blocks[index])..][..layout.page_len()]
    }

    /// `rows` are in order of position.
    #[inline(always)]
    fn attend<S: Simd>(&self, simd: S, rows: &mut [Row<'_>], scores: &mut [f32]) {
        let visible = rows[rows.len() - 1].visible;
        with_rows!(simd: S, rows.len(), |ROWS| {
            self.score::<S, ROWS>(simd, rows, visible, scores);
            let mut sums = [0.0; ROWS];
            for row in 0..ROWS {
                let scores = &mut scores[..visible.div_ceil(BLOCK_SIZE) * ROWS * BLOCK_SIZE];
                sums[row] = softmax::<S, ROWS>(simd, scores, row, rows[row].visible);
            }
            self.weigh_values::<S, ROWS>(simd, rows, visible, scores, sums);
        });
    }

    /// Writes each query's dot product with each key, scaled for a softmax in base two.
    #[inline(always)]
    fn score<S: Simd, const ROWS: usize>(&self, simd: S, rows: &[Row<'_>], visible: usize, scores: &mut [f32]) {
        let head_dim = self.kv.layout.shape.head_dim;
        let scale = std::f32::consts::LOG2_E / (head_dim as f32).sqrt();
        let mut queries = [[0.0; MAX_HEAD_DIM]; ROWS];
        for (scaled, row) in queries.iter_mut().zip(rows) {
            for (scaled, value) in scaled.iter_mut().zip(row.query) {
                *scaled = value * scale;
            }
        }
        let last_block = (visible - 1) / BLOCK_SIZE;
        let values_offset = BLOCK_SIZE * self.kv.layout.dim;
        for first in (0..visible).step_by(2 * S::LANES) {
            // The second vector may start past the last block. It then reads that block again, and is never used.
            let second = first + S::LANES;
            let low = self.page(first / BLOCK_SIZE)[first % BLOCK_SIZE..].as_ptr();
            let high = self.page((second / BLOCK_SIZE).min(last_block))[second % BLOCK_SIZE..].as_ptr();
            let next = ((first + 2 * S::LANES) / BLOCK_SIZE).min(last_block);
            let next = [self.page(next).as_ptr(), self.page((next + 1).min(last_block)).as_ptr()];
            let mut tile = [[simd.splat(0.0); 2]; ROWS];
            accumulate(
                simd,
                &mut tile,
                head_dim.min(MAX_HEAD_DIM),
                #[inline(always)]
                |row, dim| queries[row][dim],
                #[inline(always)]
                |dim| {
                    let offset = dim * BLOCK_SIZE;
                    // A small tile waits on memory: ask for the next keys, and for the values beside these.
                    if ROWS < S::TILE_ROWS {
                        simd.prefetch(next[0].wrapping_add(offset).cast());
                        simd.prefetch(low.wrapping_add(values_offset + offset).cast());
                        if S::LANES == BLOCK_SIZE {
                            simd.prefetch(next[1].wrapping_add(offset).cast());
                            simd.prefetch(high.wrapping_add(values_offset + offset).cast());
                        }
                    }
                    // SAFETY: a page has `BLOCK_SIZE` keys for each dimension, and a vector ends within them.
                    unsafe { [simd.read_f16(low.add(offset)), simd.read_f16(high.add(offset))] }
                },
            );
            for (half, position) in [first, second].into_iter().enumerate() {
                let block = &mut scores[position / BLOCK_SIZE * ROWS * BLOCK_SIZE..][..ROWS * BLOCK_SIZE];
                for row in 0..ROWS {
                    simd.store(tile[row][half], &mut block[row * BLOCK_SIZE + position % BLOCK_SIZE..]);
                }
            }
        }
    }

    #[inline(always)]
    fn weigh_values<S: Simd, const ROWS: usize>(
        &self,
        simd: S,
        rows: &mut [Row<'_>],
        visible: usize,
        weights: &[f32],
        sums: [f32; ROWS],
    ) {
        let (head_dim, dim) = (self.kv.layout.shape.head_dim, self.kv.layout.dim);
        for first in (0..head_dim).step_by(2 * S::LANES) {
            let mut tile = [[simd.splat(0.0); 2]; ROWS];
            for block in 0..visible.div_ceil(BLOCK_SIZE) {
                let values = self.page(block)[BLOCK_SIZE * dim + first..].as_ptr();
                let weights = &weights[block * ROWS * BLOCK_SIZE..][..ROWS * BLOCK_SIZE];
                accumulate(
                    simd,
                    &mut tile,
                    BLOCK_SIZE.min(visible - block * BLOCK_SIZE),
                    #[inline(always)]
                    |row, token| weights[row * BLOCK_SIZE + token],
                    // SAFETY: a page has `dim` values for each token, and `dim` is a multiple of two vectors.
                    #[inline(always)]
                    |token| unsafe {
                        [simd.read_f16(values.add(token * dim)), simd.read_f16(values.add(token * dim + S::LANES))]
                    },
                );
            }
            let mut results = [[0.0; crate::buffer::PADDING]; ROWS];
            for row in 0..ROWS {
                for half in 0..2 {
                    simd.store(simd.div(tile[row][half], simd.splat(sums[row])), &mut results[row][half * S::LANES..]);
                }
            }
            let count = (2 * S::LANES).min(head_dim - first);
            for (row, results) in rows.iter_mut().zip(&results) {
                row.out[first..][..count].copy_from_slice(&results[..count]);
            }
        }
    }
}

/// Turns one row's scores into weights, zero from `visible` on, and returns their sum.
#[inline(always)]
fn softmax<S: Simd, const ROWS: usize>(simd: S, scores: &mut [f32], row: usize, visible: usize) -> f32 {
    let blocks = scores.as_chunks_mut::<BLOCK_SIZE>().0.as_chunks_mut::<ROWS>().0;
    for (index, block) in blocks.iter_mut().enumerate().skip(visible / BLOCK_SIZE) {
        block[row][visible.saturating_sub(index * BLOCK_SIZE)..].fill(f32::NEG_INFINITY);
    }
    let mut largest = simd.splat(f32::NEG_INFINITY);
    for block in &*blocks {
        for vector in block[row].chunks_exact(S::LANES) {
            largest = simd.max(simd.load(vector), largest);
        }
    }
    let (largest, mut sum) = (simd.splat(simd.largest(largest)), simd.splat(0.0));
    for block in blocks {
        for vector in block[row].chunks_exact_mut(S::LANES) {
            let weight = simd.exp2(simd.sub(simd.load(vector), largest));
            simd.store(weight, vector);
            sum = simd.add(sum, weight);
        }
    }
    simd.sum(sum)
}

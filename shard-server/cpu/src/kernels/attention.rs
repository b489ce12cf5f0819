//! Attention over the paged pool: how it is divided among threads.
//!
//! Keys are taken a stretch at a time, at fixed positions. Each stretch gives a query a partial result of its own, and
//! these merge in order. So a query's result is the same whether one task walks its stretches or several share them.
//!
//! A task is a band of queries that share a KV head: heads of one token when decoding, of several tokens in a prompt.
//! The band's tiles take turns at a stretch while it is in the cache.

use std::{ops::Range, sync::Mutex};

use shardfleet_backend::{BLOCK_SIZE, Result};

use super::{
    kv_page::MAX_HEAD_DIM,
    kv_pool::{KvPool, copy_padded},
    pool::{Disjoint, Pool},
    simd::{Isa, MAX_TILE_ROWS, Simd, vectorised},
    stretch::{Head, MAX_PARTIAL_LEN, Query, STRETCH, Scores, Widened, finish, merge, partial_len},
    tile::share,
};
use crate::{
    buffer::Buffer,
    memory::{Arena, Region},
};

const BAND_ROWS: usize = 4 * MAX_TILE_ROWS;
/// With fewer bands than this for each thread, some threads would idle while others finish.
const BANDS_TO_BALANCE: usize = 4;
/// Room for the partial results of shared stretches, for each thread and position. That is enough for a few rows, and a
/// step that needs more keeps each band in one task.
const SHARED_LEN: usize = 12;

/// The rows of one sequence in the batch.
pub struct Queries<'a> {
    pub positions: Range<usize>,
    pub bidirectional: bool,
    pub blocks: &'a [u32],
}

/// The first row and the first band of a sequence.
#[derive(Clone, Copy)]
struct Start {
    row: usize,
    band: usize,
}

/// One thread's room.
struct Scratch {
    queries: Region<Query>,
    scores: Region<Scores>,
    /// A tile's results for one stretch, and the band's for all stretches so far.
    partials: Region<f32>,
    merged: Region<f32>,
    /// Touched only for a pool of FP8.
    widened: Widened,
}

pub struct Attention {
    scratch: Vec<Mutex<Scratch>>,
    starts: Vec<Start>,
    /// `[row, query head, stretch]`.
    shared: Region<f32>,
}

impl Attention {
    /// The floats that it takes beyond a little for each thread.
    pub fn shared_len(threads: usize, positions: usize) -> usize {
        threads * positions * SHARED_LEN
    }

    pub fn new(arena: &mut Arena, threads: usize, sequences: usize, positions: usize) -> Result<Self> {
        let mut scratch = || {
            Ok(Mutex::new(Scratch {
                queries: arena.resident_zeros(BAND_ROWS)?,
                scores: arena.resident_zeros(MAX_TILE_ROWS)?,
                partials: arena.resident_zeros(MAX_TILE_ROWS * MAX_PARTIAL_LEN)?,
                merged: arena.resident_zeros(BAND_ROWS * MAX_PARTIAL_LEN)?,
                widened: Widened::new(),
            }))
        };
        let scratch = (0..threads).map(|_| scratch()).collect::<Result<_>>()?;
        Ok(Self {
            scratch,
            starts: Vec::with_capacity(sequences),
            shared: arena.resident_zeros(Self::shared_len(threads, positions))?,
        })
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
        let bands_of = |tokens: usize| (tokens * largest_group).div_ceil(BAND_ROWS);
        let (mut end, mut stretches) = (Start { row: 0, band: 0 }, 0);
        self.starts.clear();
        for positions in (0..count).map(|index| sequence(index).positions) {
            self.starts.push(end);
            end.row += positions.len();
            end.band += bands_of(positions.len()) * shape.kv_heads();
            stretches = positions.end.div_ceil(STRETCH).max(stretches);
        }
        assert!(end.row == qkv.rows() && out.width() == shape.query_heads() * shape.head_dim);
        out.set_rows(end.row);
        let (out_stride, out) = (out.stride(), Disjoint::new(out.values_mut()));

        let band = |index: usize| {
            let owner = self.starts.partition_point(|start| start.band <= index) - 1;
            let (start, Queries { positions, bidirectional, blocks }) = (self.starts[owner], sequence(owner));
            let bands = bands_of(positions.len());
            let (kv_head, part) = ((index - start.band) / bands, (index - start.band) % bands);
            let blocks = &blocks[..positions.end.div_ceil(BLOCK_SIZE)];
            let (group, head) = (shape.groups[kv_head].clone(), Head { kv, layer, kv_head, blocks });
            let first = part * BAND_ROWS;
            let queries = first..(positions.len() * group.len()).min(first + BAND_ROWS);
            Band { head, first_row: start.row, positions, bidirectional, group, queries }
        };
        let scratch = |thread: usize| self.scratch[thread].lock().expect("a panic in a kernel aborts");
        // SAFETY: each head of each row is in one band, and one task finishes a band.
        let out = |(row, head)| unsafe { out.part(row * out_stride + head * shape.head_dim, shape.head_dim) };
        let len = partial_len(kv.layout.dim);
        let sink = |(_, head): (usize, usize)| shape.options.sinks.get(layer * shape.query_heads() + head).copied();

        let unbalanced = pool.threads() > 1 && end.band < BANDS_TO_BALANCE * pool.threads();
        if !(unbalanced && stretches > 1 && end.row * shape.query_heads() * stretches * len <= self.shared.len()) {
            return pool.run(end.band, |task, thread| {
                let (band, Scratch { queries, scores, partials, merged, widened }) =
                    (band(task), &mut *scratch(thread));
                vectorised!(isa, |simd| {
                    let queries = band.load(simd, qkv, queries);
                    merged.chunks_exact_mut(len).take(queries.len()).for_each(|merged| merged[len - 1] = 0.0);
                    for stretch in band.stretches() {
                        band.attend(
                            simd,
                            (queries, stretch),
                            (scores, partials, widened),
                            #[inline(always)]
                            |index, partial| merge(simd, &mut merged[index * len..][..len], partial),
                        );
                    }
                    for (place, merged) in band.places().zip(merged.chunks_exact(len)) {
                        finish(merged, sink(place), out(place));
                    }
                });
            });
        }

        let shared = Disjoint::new(&mut self.shared);
        // SAFETY: the first loop has one task for each stretch of a band, and the second one for each band.
        let shared = |(row, head), stretch| unsafe {
            shared.part(((row * shape.query_heads() + head) * stretches + stretch) * len, len)
        };
        pool.run(end.band * stretches, |task, thread| {
            let (band, stretch) = (band(task / stretches), task % stretches);
            if band.stretches().contains(&stretch) {
                let Scratch { queries, scores, partials, widened, .. } = &mut *scratch(thread);
                vectorised!(isa, |simd| {
                    band.attend(
                        simd,
                        (band.load(simd, qkv, queries), stretch),
                        (scores, partials, widened),
                        |index, partial| {
                            shared(band.place(band.queries.start + index), stretch).copy_from_slice(partial);
                        },
                    );
                });
            }
        });
        pool.run(end.band, |task, thread| {
            let (band, merged) = (band(task), &mut scratch(thread).merged[..len]);
            vectorised!(isa, |simd| {
                for place in band.places() {
                    merged[len - 1] = 0.0;
                    for stretch in stretches_of(band.visible(place.0)) {
                        merge(simd, merged, shared(place, stretch));
                    }
                    finish(merged, sink(place), out(place));
                }
            });
        });
    }
}

fn stretches_of(keys: Range<usize>) -> Range<usize> {
    keys.start / STRETCH..keys.end.div_ceil(STRETCH)
}

struct Band<'a> {
    head: Head<'a>,
    /// The sequence's first row in the batch, and the positions of all its rows.
    first_row: usize,
    positions: Range<usize>,
    bidirectional: bool,
    group: Range<usize>,
    /// Counted over the sequence's `[token, head of the group]`.
    queries: Range<usize>,
}

impl Band<'_> {
    /// A query's row in the batch, and its head.
    #[inline(always)]
    fn place(&self, query: usize) -> (usize, usize) {
        let (query, heads) = (query as u32, self.group.len() as u32);
        (self.first_row + (query / heads) as usize, self.group.start + (query % heads) as usize)
    }

    #[inline(always)]
    fn places(&self) -> impl Iterator<Item = (usize, usize)> {
        self.queries.clone().map(|query| self.place(query))
    }

    /// The keys that a row of the batch sees.
    #[inline(always)]
    fn visible(&self, row: usize) -> Range<usize> {
        self.head.kv.visible(self.head.layer, self.position(row), (self.positions.end, self.bidirectional))
    }

    #[inline(always)]
    fn position(&self, row: usize) -> usize {
        self.positions.start + row - self.first_row
    }

    /// The stretches of which any query sees a part.
    fn stretches(&self) -> Range<usize> {
        if self.queries.is_empty() {
            return 0..0;
        }
        let [first, last] = [self.queries.start, self.queries.end - 1].map(|query| self.visible(self.place(query).0));
        stretches_of(first.start..last.end)
    }

    #[inline(always)]
    fn load<'q, S: Simd>(&self, simd: S, qkv: &Buffer, queries: &'q mut [Query]) -> &'q [Query] {
        let shape = &self.head.kv.layout.shape;
        let (head_dim, scale, mut room) = (shape.head_dim, shape.base_two_scale(), [0.0; MAX_HEAD_DIM]);
        let padded = &mut room[..self.head.kv.layout.dim];
        for (query, (row, head)) in queries.iter_mut().zip(self.places()) {
            copy_padded(simd, &qkv.row(row)[head * head_dim..][..head_dim], padded);
            query.set(simd, (padded, scale), self.visible(row), [head, self.position(row)]);
        }
        &queries[..self.queries.len()]
    }

    /// Calls `take(index, partial result)` for each query that sees some of `stretch`.
    #[inline(always)]
    fn attend<S: Simd>(
        &self,
        simd: S,
        (queries, stretch): (&[Query], usize),
        (scores, partials, widened): (&mut [Scores], &mut [f32], &mut Widened),
        mut take: impl FnMut(usize, &[f32]),
    ) {
        let (len, tiles) = (partial_len(self.head.kv.layout.dim), queries.len().div_ceil(S::TILE_ROWS));
        let keys = self.head.stretch(simd, stretch, widened);
        for tile in 0..tiles {
            let rows = share(queries.len(), tiles, tile);
            keys.attend(simd, &queries[rows.clone()], scores, partials);
            for (index, partial) in rows.zip(partials.chunks_exact(len)) {
                if !queries[index].keys_in(stretch).is_empty() {
                    take(index, partial);
                }
            }
        }
    }
}

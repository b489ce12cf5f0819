//! Attention of every row over every row, with an online softmax, so that no more than a tile's scores ever exist.
//!
//! Both of its products run on pairs of `i16`, as those with 16-bit weights do. A head's keys and values are first
//! rounded into panels. Then each task takes a block of queries through them, `CHUNK` keys at a time.

use std::{f32::consts::LOG2_E, sync::Mutex};

use shardfleet_backend::{self as backend, Result};

use super::{
    fixed::add_products,
    matrix::CHUNK,
    pool::{Disjoint, Pool},
    scratch::round_chunk,
    simd::{Isa, Simd, vectorised},
    tile::with_rows,
};
use crate::{
    buffer::{Buffer, padded},
    memory::{Arena, Region},
};

/// Queries that take turns at a chunk of keys while it is in the cache. Every tile and every vector divides it.
const BLOCK: usize = 96;
/// What the largest weight of a chunk becomes, and what the sizes of a column of its values may add up to before
/// rounding adds at most `CHUNK / 2`. No sum exceeds the product of the two, which fits an `i32`. `CHUNK` divides the
/// second, so a column of equal values is exact.
const LARGEST_WEIGHT: f32 = 16_383.0;
const VALUES_TOTAL: f32 = 130_944.0;
const _: () = assert!(LARGEST_WEIGHT as i64 * (VALUES_TOTAL as i64 + CHUNK as i64 / 2) <= i32::MAX as i64);

/// Integers, and the scales that restore them.
struct Rounded {
    values: Region<i16>,
    scales: Region<f32>,
}

impl Rounded {
    fn new(arena: &mut Arena, rows: usize, width: usize) -> Result<Self> {
        Ok(Self { values: arena.resident_zeros(rows * width)?, scales: arena.resident_zeros(rows * width / CHUNK)? })
    }
}

/// One thread's room.
struct Scratch {
    /// `[chunk of columns, query, CHUNK]`.
    queries: Rounded,
    /// `[query, CHUNK]`, before and after the softmax.
    scores: Region<f32>,
    weights: Region<i16>,
    /// `[query, column]`.
    sums: Region<f32>,
}

struct Room {
    /// For each chunk of keys, `[panel of keys, pair of columns, key, 2]`, with scales `[chunk of columns, key]`.
    keys: Rounded,
    /// For each chunk of keys, `[panel of columns, pair of keys, column, 2]`, with a scale for each column.
    values: Rounded,
    scratch: Vec<Mutex<Scratch>>,
}

#[derive(Default)]
pub struct FullAttention {
    room: Option<Room>,
    /// The most values in a head's keys, and the widest head.
    size: [usize; 2],
}

/// Where one head lies in a row of queries, keys and values.
#[derive(Clone, Copy)]
struct Head<'a> {
    qkv: &'a Buffer,
    index: usize,
    dim: usize,
}

impl<'a> Head<'a> {
    /// The columns that a head is given, which are whole chunks.
    fn depth(self) -> usize {
        self.dim.next_multiple_of(CHUNK)
    }

    /// A row's query, key or value, by `part`. A row past the last is empty.
    #[inline(always)]
    fn get(self, part: usize, row: usize) -> &'a [f32] {
        let first = part * self.qkv.width() / 3 + self.index * self.dim;
        if row < self.qkv.rows() { &self.qkv.row(row)[first..][..self.dim] } else { &[] }
    }

    /// Rounds one chunk of the columns of that, and gives its scale.
    #[inline(always)]
    fn round<S: Simd>(self, simd: S, (part, row): (usize, usize), chunk: usize, out: &mut [i16]) -> f32 {
        let (mut floats, own) = ([0.0; CHUNK], self.get(part, row).chunks(CHUNK).nth(chunk).unwrap_or_default());
        floats[..own.len()].copy_from_slice(own);
        round_chunk(simd, &floats, out)
    }
}

impl FullAttention {
    fn size(rows: usize, head_dim: usize) -> [usize; 2] {
        let depth = head_dim.next_multiple_of(CHUNK);
        [rows.next_multiple_of(CHUNK) * depth, depth]
    }

    pub fn bytes(threads: usize, rows: usize, head_dim: usize) -> usize {
        let [values, depth] = Self::size(rows, head_dim);
        2 * values * size_of::<i16>() + threads * BLOCK * (depth + CHUNK) * (size_of::<i16>() + size_of::<f32>())
    }

    pub fn reserve(&mut self, (arena, threads): (&mut Arena, usize), rows: usize, head_dim: usize) -> Result<()> {
        let [values, depth] = [0, 1].map(|index| self.size[index].max(Self::size(rows, head_dim)[index]));
        if std::mem::replace(&mut self.size, [values, depth]) == [values, depth] {
            return Ok(());
        }
        let (keys, values) = (Rounded::new(arena, 1, values)?, Rounded::new(arena, 1, values)?);
        let mut scratch = || {
            Ok(Mutex::new(Scratch {
                queries: Rounded::new(arena, BLOCK, depth)?,
                scores: arena.resident_zeros(BLOCK * CHUNK)?,
                weights: arena.resident_zeros(BLOCK * CHUNK)?,
                sums: arena.resident_zeros(BLOCK * depth)?,
            }))
        };
        self.room = Some(Room { keys, values, scratch: (0..threads).map(|_| scratch()).collect::<Result<_>>()? });
        Ok(())
    }

    pub fn run(
        &mut self,
        (isa, pool): (Isa, &mut Pool),
        qkv: &Buffer,
        &backend::FullAttention { head_dim, scale, bias }: &backend::FullAttention<'_, Region<f32>>,
        out: &mut Buffer,
    ) {
        let (room, rows) = (self.room.as_mut().expect("attention was prepared"), qkv.rows());
        assert!(qkv.width() == 3 * out.width() && bias.is_none_or(|(_, reach)| rows <= reach + 1));
        out.set_rows(rows);
        let (heads, stride, out) = (out.width() / head_dim, out.stride(), Disjoint::new(out.values_mut()));
        for head in (0..heads).map(|index| Head { qkv, index, dim: head_dim }) {
            room.pack((isa, pool), head);
            let bias = bias.map(|(table, reach)| (&table[head.index * (2 * reach + 1)..], reach));
            pool.run(rows.div_ceil(BLOCK), |block, thread| {
                let scratch = &mut *room.scratch[thread].lock().expect("a panic in a kernel aborts");
                let (first, count) = (block * BLOCK, BLOCK.min(rows - block * BLOCK));
                let totals =
                    vectorised!(isa, |simd| Block { room, head, first, count }.attend(simd, scale, bias, scratch));
                for (row, (sums, total)) in (first..rows).zip(scratch.sums.chunks(head.depth()).zip(totals)) {
                    // SAFETY: each row belongs to one task.
                    let out = unsafe { out.part(row * stride + head.index * head_dim, head_dim) };
                    out.iter_mut().zip(sums).for_each(|(out, sum)| *out = sum / total);
                }
            });
        }
    }
}

impl Room {
    fn pack(&mut self, (isa, pool): (Isa, &mut Pool), head: Head<'_>) {
        let depth = head.depth();
        let parts = [&mut self.keys, &mut self.values];
        let parts = parts.map(|part| (Disjoint::new(&mut part.values), Disjoint::new(&mut part.scales)));
        pool.run(head.qkv.rows().div_ceil(CHUNK), |chunk, _| {
            // SAFETY: each chunk is one task.
            let [keys, values] = parts.each_ref().map(|(values, scales)| unsafe {
                (values.part(chunk * CHUNK * depth, CHUNK * depth), scales.part(chunk * depth, depth))
            });
            vectorised!(isa, |simd| {
                pack_keys(simd, head, chunk * CHUNK, keys);
                pack_values(simd, head, chunk * CHUNK, values);
            });
        });
    }
}

#[inline(always)]
fn pack_keys<S: Simd>(simd: S, head: Head<'_>, first: usize, (out, scales): (&mut [i16], &mut [f32])) {
    let (width, depth, mut rounded) = (2 * S::LANES, head.depth(), [0; CHUNK]);
    for key in 0..CHUNK {
        let panel = &mut out.as_chunks_mut::<2>().0[key / width * width * depth / 2..];
        for chunk in 0..depth / CHUNK {
            scales[chunk * CHUNK + key] = head.round(simd, (1, first + key), chunk, &mut rounded);
            for (line, pair) in panel[chunk * CHUNK / 2 * width..].chunks_mut(width).zip(rounded.as_chunks().0) {
                line[key % width] = *pair;
            }
        }
    }
}

#[inline(always)]
fn pack_values<S: Simd>(simd: S, head: Head<'_>, first: usize, (out, scales): (&mut [i16], &mut [f32])) {
    const LEAST: f32 = 1e-30;
    let width = 2 * S::LANES;
    for column in (0..padded(head.dim)).step_by(S::LANES) {
        let mut floats = [[0.0; 16]; CHUNK];
        let (mut total, mut largest) = (simd.splat(0.0), simd.splat(LEAST));
        for (key, floats) in floats.iter_mut().enumerate() {
            let own = head.get(2, first + key).get(column..).unwrap_or_default();
            floats.iter_mut().zip(own).take(S::LANES).for_each(|(float, value)| *float = *value);
            let size = simd.abs(simd.load(floats));
            (total, largest) = (simd.add(total, size), simd.max(size, largest));
        }
        let scale = simd.max(simd.div(largest, simd.splat(i16::MAX.into())), simd.div(total, simd.splat(VALUES_TOTAL)));
        simd.store(scale, &mut scales[column..]);
        let (factor, mut rounded) = (simd.div(simd.splat(1.0), scale), [[0; 16]; 2]);
        let lines = out.as_chunks_mut::<2>().0[column / width * width * CHUNK / 2..].chunks_mut(width);
        for (line, pair) in lines.zip(floats.as_chunks::<2>().0) {
            for key in 0..2 {
                simd.store_i16(simd.mul(simd.load(&pair[key]), factor), &mut rounded[key]);
            }
            for (lane, out) in line[column % width..][..S::LANES].iter_mut().enumerate() {
                *out = [rounded[0][lane], rounded[1][lane]];
            }
        }
    }
}

/// The dot products of each row of `inputs`, `[ROWS, CHUNK]`, with each column of the panel's `lines`.
#[inline(always)]
fn dot<S: Simd, const ROWS: usize>(simd: S, inputs: &[i16], lines: &[i16]) -> [[S::Ints; 2]; ROWS] {
    let (width, mut sums) = (2 * S::LANES, [[simd.zero_ints(); 2]; ROWS]);
    assert!(inputs.len() >= ROWS * CHUNK && lines.len() <= CHUNK * width);
    for (pair, line) in lines.chunks_exact(2 * width).enumerate() {
        // SAFETY: a line holds two vectors of pairs, and by the assertion each row has an input for each line.
        unsafe {
            let weights = [simd.read_pairs(line.as_ptr()), simd.read_pairs(line[width..].as_ptr())];
            add_products(simd, &mut sums, inputs.as_ptr().add(2 * pair), weights);
        }
    }
    sums
}

/// Some queries of one head.
struct Block<'a> {
    room: &'a Room,
    head: Head<'a>,
    first: usize,
    count: usize,
}

/// For each query of a block.
type Factors = [f32; BLOCK];

impl Block<'_> {
    /// Leaves each query's weighted values in `scratch`, and gives the sums of their weights.
    #[inline(always)]
    fn attend<S: Simd>(&self, simd: S, scale: f32, bias: Option<(&[f32], usize)>, scratch: &mut Scratch) -> Factors {
        let (rows, depth) = (self.head.qkv.rows(), self.head.depth());
        let Scratch { queries, scores, weights, sums } = scratch;
        for index in 0..BLOCK * depth / CHUNK {
            let (row, out) = (self.first + index % BLOCK, &mut queries.values[index * CHUNK..]);
            queries.scales[index] = scale * LOG2_E * self.head.round(simd, (0, row), index / BLOCK, out);
        }
        sums[..BLOCK * depth].fill(0.0);
        let (mut largest, mut totals) = ([f32::MIN; BLOCK], [0.0; BLOCK]);
        for chunk in 0..rows.div_ceil(CHUNK) {
            with_rows!(simd: S, S::TILE_ROWS, |ROWS| self.score::<S, ROWS>(simd, chunk, queries, scores));

            // Each chunk's weights are relative to its own largest score, so that they use all their bits.
            let (keys, mut own_largest, mut own_totals) = (CHUNK.min(rows - chunk * CHUNK), largest, [0.0; BLOCK]);
            for (query, scores) in scores.as_chunks_mut::<CHUNK>().0[..self.count].iter_mut().enumerate() {
                if let Some((table, reach)) = bias {
                    let own = &table[reach + chunk * CHUNK - (self.first + query)..][..keys];
                    scores.iter_mut().zip(own).for_each(|(score, bias)| *score += LOG2_E * bias);
                }
                if keys < CHUNK {
                    scores[keys..].fill(f32::MIN);
                }
                [own_largest[query], own_totals[query]] = softmax(simd, scores, &mut weights[query * CHUNK..]);
            }
            let (mut old, mut new) = ([0.0; BLOCK], [0.0; BLOCK]);
            for at in (0..BLOCK).step_by(S::LANES) {
                let (before, own) = (simd.load(&largest[at..]), simd.load(&own_largest[at..]));
                let top = simd.max(own, before);
                let factors = [simd.exp2(simd.sub(before, top)), simd.exp2(simd.sub(own, top))];
                let added = simd.mul(simd.load(&own_totals[at..]), factors[1]);
                simd.store(simd.mul_add(simd.load(&totals[at..]), factors[0], added), &mut totals[at..]);
                simd.store(top, &mut largest[at..]);
                simd.store(factors[0], &mut old[at..]);
                simd.store(factors[1], &mut new[at..]);
            }
            with_rows!(simd: S, S::TILE_ROWS, |ROWS| self.weigh::<S, ROWS>(simd, chunk, weights, [&old, &new], sums));
        }
        totals
    }

    /// Writes each query's score for each key of a chunk.
    #[inline(always)]
    fn score<S: Simd, const ROWS: usize>(&self, simd: S, chunk: usize, queries: &Rounded, scores: &mut [f32]) {
        let (width, depth, Rounded { values: keys, scales }) = (2 * S::LANES, self.head.depth(), &self.room.keys);
        for key in (0..CHUNK).step_by(width) {
            let panel = &keys[(chunk * CHUNK + key) * depth..][..self.head.dim.next_multiple_of(2) * width];
            for (part, lines) in panel.chunks(CHUNK * width).enumerate() {
                let scales = &scales[chunk * depth + part * CHUNK + key..];
                let scales = [simd.load(scales), simd.load(&scales[S::LANES..])];
                for first in (0..self.count).step_by(ROWS) {
                    let sums = dot::<S, ROWS>(simd, &queries.values[(part * BLOCK + first) * CHUNK..], lines);
                    let row_scales = &queries.scales[part * BLOCK + first..][..ROWS];
                    let scores = &mut scores[first * CHUNK + key..][..(ROWS - 1) * CHUNK + width];
                    for row in 0..ROWS {
                        for half in 0..2 {
                            let out = &mut scores[row * CHUNK + half * S::LANES..];
                            let scale = simd.mul(scales[half], simd.splat(row_scales[row]));
                            let before = if part == 0 { simd.splat(0.0) } else { simd.load(out) };
                            simd.store(simd.mul_add(simd.to_floats(sums[row][half]), scale, before), out);
                        }
                    }
                }
            }
        }
    }

    /// Multiplies each query's `sums` by its first factor, and adds a chunk's weighted values times its second.
    #[inline(always)]
    fn weigh<S: Simd, const ROWS: usize>(
        &self,
        simd: S,
        chunk: usize,
        weights: &[i16],
        [old, new]: [&Factors; 2],
        sums: &mut [f32],
    ) {
        let (width, depth, Rounded { values, scales }) = (2 * S::LANES, self.head.depth(), &self.room.values);
        for column in (0..self.head.dim).step_by(width) {
            let lines = &values[(chunk * depth + column) * CHUNK..][..CHUNK * width];
            let scales = &scales[chunk * depth + column..];
            let scales = [simd.load(scales), simd.load(&scales[S::LANES..])];
            for first in (0..self.count).step_by(ROWS) {
                let added = dot::<S, ROWS>(simd, &weights[first * CHUNK..], lines);
                let (old, new) = (&old[first..][..ROWS], &new[first..][..ROWS]);
                for row in 0..ROWS {
                    let out = &mut sums[(first + row) * depth + column..][..width];
                    for half in 0..2 {
                        let out = &mut out[half * S::LANES..];
                        let before = simd.mul(simd.load(out), simd.splat(old[row]));
                        let scale = simd.mul(scales[half], simd.splat(new[row]));
                        simd.store(simd.mul_add(simd.to_floats(added[row][half]), scale, before), out);
                    }
                }
            }
        }
    }
}

/// Turns scores into whole weights of up to `LARGEST_WEIGHT`, and gives the largest score and the sum of the weights.
#[inline(always)]
fn softmax<S: Simd>(simd: S, scores: &[f32; CHUNK], weights: &mut [i16]) -> [f32; 2] {
    let mut largest = simd.splat(f32::MIN);
    for vector in scores.chunks_exact(S::LANES) {
        largest = simd.max(simd.load(vector), largest);
    }
    let (largest, mut total) = (simd.largest(largest), simd.splat(0.0));
    for (vector, out) in scores.chunks_exact(S::LANES).zip(weights[..CHUNK].chunks_exact_mut(S::LANES)) {
        let weight = simd.exp2(simd.sub(simd.load(vector), simd.splat(largest)));
        let weight = simd.round(simd.mul(weight, simd.splat(LARGEST_WEIGHT)));
        simd.store_i16(weight, out);
        total = simd.add(total, weight);
    }
    [largest, simd.sum(total)]
}

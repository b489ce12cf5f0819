//! The paged keys and values, in `i16` or FP8, and the rotation that keys get on the way in.

use std::ops::Range;

use shardfleet_backend::{AttentionShape, BLOCK_SIZE, BlockTable, Error, HeadShape, KvScales, Norm, Result, Span, fp8};

use super::{
    kv_page::{self, MAX_HEAD_DIM, SCALES_LEN, half_len, key_index, value_index},
    norm::{normalise, sum_of_squares},
    peak::{Arithmetic, Work},
    pool::{Disjoint, Pool},
    rows::for_each_row,
    simd::{Isa, Simd, vectorised},
};
use crate::{
    buffer::{Buffer, padded},
    memory::{Arena, Region},
};

/// Blocks whose keys lie side by side within a head, and then their values. Attention then reads long runs, and yet a pool that is little used
/// touches few huge pages.
const NEIGHBOURS: usize = 16;
/// Heads of rows that are worth another thread's attention when they are stored.
const TASK_SIZE: usize = 32;

/// Where the token of one row of the batch lives.
#[derive(Clone, Copy)]
pub struct KvPosition {
    pub position: usize,
    pub block: u32,
    pub rotary: [u32; 3],
}

/// [Pages](kv_page), one for each block of each head of each layer.
pub struct KvPool {
    pub(super) pages: Region<i16>,
    pub(super) scales: Region<f32>,
    /// In their place, for a pool of FP8.
    pub(super) fp8_pages: Region<u8>,
    pub(super) layout: Layout,
    /// `[position, cosines then sines]`.
    rotations: Region<f32>,
}

pub(super) struct Layout {
    pub shape: AttentionShape,
    /// `head_dim`, padded.
    pub dim: usize,
}

impl Layout {
    /// A row's cosines and sines, from the `table` of each position's. With M-RoPE they are put together in `room`.
    #[inline(always)]
    fn rotation<'a>(&self, table: &'a [f32], rotary: [u32; 3], room: &'a mut [f32; MAX_HEAD_DIM]) -> &'a [f32] {
        let pairs = self.shape.rotation.inverse_frequencies.len();
        let of_axis = |axis: usize| &table[rotary[axis] as usize * 2 * pairs..][..2 * pairs];
        if rotary == [rotary[0]; 3] {
            return of_axis(0);
        }
        for (index, turn) in room[..2 * pairs].iter_mut().enumerate() {
            *turn = of_axis(self.shape.options.axis(index % pairs))[index];
        }
        &room[..2 * pairs]
    }

    #[inline(always)]
    pub fn page(&self, layer: usize, head: usize, block: u32) -> Place {
        let (block, heads, half) = (block as usize, self.shape.kv_heads(), half_len(self.dim));
        assert!(block < self.shape.blocks);
        let (first, own) = (block / NEIGHBOURS * NEIGHBOURS, block % NEIGHBOURS);
        let neighbours = NEIGHBOURS.min(self.shape.blocks - first);
        let before = first * self.shape.layers * heads + (layer * heads + head) * neighbours;
        let keys = (2 * before + own) * half;
        Place { keys, values: keys + neighbours * half, scales: (before + own) * SCALES_LEN }
    }
}

/// Where the parts of a page start.
#[derive(Clone, Copy)]
pub(super) struct Place {
    pub keys: usize,
    pub values: usize,
    pub scales: usize,
}

impl KvPool {
    /// Of one layer.
    pub fn bytes_per_token(heads: HeadShape) -> usize {
        let scales = if heads.fp8 { 0 } else { SCALES_LEN * size_of::<f32>() };
        heads.kv_heads * (2 * half_len(padded(heads.head_dim)) * heads.element_bytes() + scales) / BLOCK_SIZE
    }

    /// The sines and cosines of `positions`, where so many columns of a head turn.
    pub fn rotations_len(positions: usize, turned: usize) -> usize {
        positions * turned
    }

    pub fn new(arena: &mut Arena, pool: &mut Pool, shape: AttentionShape, positions: usize) -> Result<Self> {
        let head_dim = shape.head_dim;
        if head_dim > MAX_HEAD_DIM {
            return Err(Error::Device(format!("head_dim is {head_dim}; the CPU runs sizes up to {MAX_HEAD_DIM}")));
        }
        let (frequencies, scale) = (&shape.rotation.inverse_frequencies, shape.rotation.scale);
        let turned = 2 * frequencies.len();
        assert!(turned <= head_dim && shape.windows.len() == shape.layers);
        let mut rotations = arena.zeros(Self::rotations_len(positions, turned))?;
        let table = Disjoint::new(&mut rotations);
        pool.run_rows(positions, |positions| {
            for position in positions {
                // SAFETY: each position belongs to one task.
                let row = unsafe { table.part(position * turned, turned) };
                for (pair, frequency) in frequencies.iter().enumerate() {
                    let (sin, cos) = (position as f32 * frequency).sin_cos();
                    (row[pair], row[turned / 2 + pair]) = (cos * scale, sin * scale);
                }
            }
        });
        let pages = shape.blocks * shape.layers * shape.kv_heads();
        let layout = Layout { shape, dim: padded(head_dim) };
        let [wide, narrow] = if layout.shape.fp8_scales.is_some() { [0, pages] } else { [pages, 0] };
        Ok(Self {
            scales: arena.zeros(wide * SCALES_LEN)?,
            pages: arena.zeros(wide * 2 * half_len(layout.dim))?,
            fp8_pages: arena.zeros(narrow * 2 * half_len(layout.dim))?,
            layout,
            rotations,
        })
    }

    pub fn table(&self) -> BlockTable {
        self.layout.shape.options.table
    }

    /// Norms and rotates each row's queries.
    pub fn rotate_queries(
        &self,
        (isa, pool): (Isa, &mut Pool),
        qkv: &mut Buffer,
        norm: Option<&Norm<Region<f32>>>,
        places: &[KvPosition],
    ) {
        let (shape, dim) = (&self.layout.shape, self.layout.dim);
        let turned = 2 * shape.rotation.inverse_frequencies.len();
        for_each_row(pool, qkv, |index, row| {
            let [mut room, mut turns] = [[0.0; MAX_HEAD_DIM]; 2];
            let rotation = self.layout.rotation(&self.rotations, places[index].rotary, &mut turns);
            vectorised!(isa, |simd| {
                for head in row.chunks_exact_mut(shape.head_dim).take(shape.query_heads()) {
                    if let Some(norm) = norm {
                        norm_head(simd, head, &mut room[..dim], norm);
                    }
                    rotate(&mut head[..turned], rotation, shape.rotation.interleaved);
                }
            });
        });
    }

    /// What attention for `spans` involves.
    pub fn work(&self, spans: &[Span], layer: usize) -> Work {
        let (shape, mut pairs, mut keys) = (&self.layout.shape, 0, 0);
        for span in spans.iter().filter(|span| span.count > 0) {
            let end = span.start + span.count;
            let visible = |position| self.visible(layer, position, (end, span.bidirectional));
            pairs += (span.start..end).map(|position| visible(position).len()).sum::<usize>();
            keys += end - visible(span.start).start;
        }
        Work {
            arithmetic: Arithmetic::Int16,
            multiply_adds: 2 * pairs * shape.query_heads() * shape.head_dim,
            bytes: 2 * keys * shape.kv_heads() * shape.head_dim * shape.heads().element_bytes(),
        }
    }

    /// The keys that the token at `position` sees, in a span that stops before `end`.
    #[inline(always)]
    pub(super) fn visible(&self, layer: usize, position: usize, (end, bidirectional): (usize, bool)) -> Range<usize> {
        let shape = &self.layout.shape;
        let first = shape.windows[layer].map_or(0, |window| (position + 1).saturating_sub(window));
        match (shape.causal, shape.windows[layer]) {
            (true, _) if !bidirectional => first..position + 1,
            (false, Some(window)) => first..end.min(position + window),
            _ => first..end,
        }
    }

    /// Norms and rotates each row's queries in place, and stores its keys, normed and rotated too, and its values. No two
    /// rows may share a place.
    pub fn rotate_and_store(
        &mut self,
        (isa, pool): (Isa, &mut Pool),
        qkv: &mut Buffer,
        norms: Option<&[Norm<Region<f32>>; 2]>,
        places: &[KvPosition],
        layer: usize,
    ) {
        let Self { pages, scales, fp8_pages, layout, rotations } = self;
        let (shape, dim, stride) = (&layout.shape, layout.dim, qkv.stride());
        let (head_dim, query_heads, kv_heads) = (shape.head_dim, shape.query_heads(), shape.kv_heads());
        assert!(qkv.rows() == places.len() && qkv.width() == (query_heads + 2 * kv_heads) * head_dim);
        let (turned, interleaved) = (2 * shape.rotation.inverse_frequencies.len(), shape.rotation.interleaved);
        let qkv = Disjoint::new(qkv.values_mut());
        let store = Store { pages: Disjoint::new(pages), scales: Disjoint::new(scales), fp8: Disjoint::new(fp8_pages) };
        let fp8_scales = shape.fp8_scales.as_ref().map(|scales| scales[layer]);

        // A task takes a block's worth of rows through a few heads, so that each page is filled while it is in the cache.
        let task_heads = TASK_SIZE.div_ceil(places.len().clamp(1, BLOCK_SIZE));
        let parts = kv_heads.div_ceil(task_heads);
        pool.run(places.len().div_ceil(BLOCK_SIZE) * parts, |task, _| {
            let (first_row, first_head) = (task / parts * BLOCK_SIZE, task % parts * task_heads);
            vectorised!(isa, |simd| {
                let [mut key, mut value, mut room] = [[0.0; MAX_HEAD_DIM]; 3];
                let (key, value, mut rounded) = (&mut key[..dim], &mut value[..dim], [0; MAX_HEAD_DIM]);
                for kv_head in first_head..kv_heads.min(first_head + task_heads) {
                    for row in first_row..places.len().min(first_row + BLOCK_SIZE) {
                        let KvPosition { position, block, rotary } = places[row];
                        let (turns, token) = (layout.rotation(rotations, rotary, &mut room), position % BLOCK_SIZE);
                        // SAFETY: each KV head of each row, with its group of query heads, belongs to one task.
                        let head = |index: usize| unsafe { qkv.part(row * stride + index * head_dim, head_dim) };
                        if kv_head + 1 < kv_heads {
                            let next = [shape.groups[kv_head].end, query_heads + kv_head + 1];
                            for index in [next[0], next[1], next[1] + kv_heads] {
                                for column in (0..head_dim).step_by(16) {
                                    simd.prefetch_far(qkv.address(row * stride + index * head_dim + column));
                                }
                            }
                            let is_alone = places.get(row ^ 1).is_none_or(|other| other.block != block);
                            store.prefetch(simd, dim, (layout.page(layer, kv_head + 1, block), token), is_alone);
                        }
                        for query in shape.groups[kv_head].clone().map(head) {
                            if let Some([norm, _]) = norms {
                                norm_head(simd, query, key, norm);
                            }
                            rotate(&mut query[..turned], turns, interleaved);
                        }
                        copy_padded(simd, head(query_heads + kv_head), key);
                        copy_padded(simd, head(query_heads + kv_heads + kv_head), value);
                        if let Some([_, norm]) = norms {
                            normalise(simd, key, head_dim, norm);
                            if shape.options.value_norm {
                                let scale = 1.0 / (sum_of_squares(simd, value) / head_dim as f32 + norm.epsilon).sqrt();
                                value[..head_dim].iter_mut().for_each(|value| *value *= scale);
                            }
                        }
                        rotate(&mut key[..turned], turns, interleaved);
                        let place = (layout.page(layer, kv_head, block), token);
                        // SAFETY: no two rows share a place.
                        unsafe {
                            match fp8_scales {
                                Some(scales) => store.write_fp8(place, [key, value], scales),
                                None => store.write(simd, place, [key, value], &mut rounded[..dim]),
                            }
                        }
                    }
                }
            });
        });
    }
}

/// The pool, while several tasks write to it.
struct Store<'a> {
    pages: Disjoint<'a, i16>,
    scales: Disjoint<'a, f32>,
    fp8: Disjoint<'a, u8>,
}

impl Store<'_> {
    /// Asks for the lines that a token is written to. Those of keys are shared, so a prompt's tokens ask for some each.
    #[inline(always)]
    fn prefetch<S: Simd>(&self, simd: S, dim: usize, (page, token): (Place, usize), is_alone: bool) {
        for offset in if is_alone { 0..half_len(dim) } else { token * dim..(token + 1) * dim }.step_by(32) {
            simd.prefetch_far(self.pages.address(page.keys + offset));
        }
        for column in (0..dim).step_by(16) {
            simd.prefetch_far(self.pages.address(page.values + value_index(dim, token, column)));
        }
    }

    /// # Safety
    /// No other task may write this token of this page.
    #[inline(always)]
    unsafe fn write<S: Simd>(
        &self,
        simd: S,
        (page, token): (Place, usize),
        [key, value]: [&mut [f32]; 2],
        rounded: &mut [i16],
    ) {
        let (dim, scales) = (key.len(), page.scales + token);
        kv_page::clamp(simd, key);
        kv_page::clamp(simd, value);
        let (keys, values) =
            (self.pages.elements(page.keys, half_len(dim)), self.pages.elements(page.values, half_len(dim)));
        let pair_bits = |[low, high]: [i16; 2]| {
            let ([a, b], [c, d]) = (low.to_ne_bytes(), high.to_ne_bytes());
            i32::from_ne_bytes([a, b, c, d])
        };
        // The writes are volatile only so that the compiler makes no scatters of them, which are slower.
        // SAFETY: these indices lie in the page and are the token's own, which the caller vouches for. Pairs are aligned.
        unsafe {
            self.scales.part(scales, 1)[0] = kv_page::round_key(simd, key, rounded);
            for (pair, &rounded) in rounded[..dim].as_chunks::<2>().0.iter().enumerate() {
                keys.add(key_index(token, 2 * pair)).cast::<i32>().write_volatile(pair_bits(rounded));
            }
            self.scales.part(scales + BLOCK_SIZE, 1)[0] = kv_page::round_value(simd, value, rounded);
            for (column, &rounded) in rounded[..dim].iter().enumerate() {
                values.add(value_index(dim, token, column)).write_volatile(rounded);
            }
        }
    }

    /// # Safety
    /// As for `write`.
    #[inline(always)]
    unsafe fn write_fp8(&self, (page, token): (Place, usize), [key, value]: [&[f32]; 2], scales: KvScales) {
        let dim = key.len();
        // SAFETY: the indices are the token's own, which the caller vouches for.
        let byte = |index: usize| unsafe { &mut self.fp8.part(index, 1)[0] };
        for (column, (key, value)) in key.iter().zip(value).enumerate() {
            *byte(page.keys + key_index(token, column)) = fp8::narrow(key / scales.key);
            *byte(page.values + value_index(dim, token, column)) = fp8::narrow(value / scales.value);
        }
    }
}

/// Copies a head into room for it and its padding.
#[inline(always)]
pub(super) fn copy_padded<S: Simd>(simd: S, head: &[f32], padded: &mut [f32]) {
    if head.len() == padded.len() {
        for (from, to) in head.chunks_exact(S::LANES).zip(padded.chunks_exact_mut(S::LANES)) {
            simd.store(simd.load(from), to);
        }
    } else {
        padded[..head.len()].copy_from_slice(head);
        padded[head.len()..].fill(0.0);
    }
}

/// `padded` is room for a head and its padding.
#[inline(always)]
fn norm_head<S: Simd>(simd: S, head: &mut [f32], padded: &mut [f32], norm: &Norm<Region<f32>>) {
    copy_padded(simd, head, padded);
    normalise(simd, padded, head.len(), norm);
    head.copy_from_slice(&padded[..head.len()]);
}

#[inline(always)]
pub fn rotate(head: &mut [f32], rotation: &[f32], interleaved: bool) {
    let half = head.len() / 2;
    let (cosines, sines) = rotation.split_at(half);
    if interleaved {
        for (([first, second], cos), sin) in head.as_chunks_mut().0.iter_mut().zip(cosines).zip(sines) {
            (*first, *second) = (*first * cos - *second * sin, *second * cos + *first * sin);
        }
    } else {
        let (firsts, seconds) = head.split_at_mut(half);
        for (((first, second), cos), sin) in firsts.iter_mut().zip(seconds).zip(cosines).zip(sines) {
            (*first, *second) = (*first * cos - *second * sin, *second * cos + *first * sin);
        }
    }
}

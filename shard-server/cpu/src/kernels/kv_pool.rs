//! The paged keys and values, in `f16` or FP8, and the rotation that keys get on the way in.

use std::ops::Range;

use shardfleet_backend::{AttentionShape, BLOCK_SIZE, BlockTable, Error, HeadShape, Norm, Result, Span, fp8};

use super::{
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

pub const MAX_HEAD_DIM: usize = 512;
/// Blocks that lie side by side within a head. Attention then reads long runs, and yet a pool that is little used
/// touches few huge pages.
const NEIGHBOURS: usize = 16;

/// Where the token of one row of the batch lives.
#[derive(Clone, Copy)]
pub struct KvPosition {
    pub position: usize,
    pub block: u32,
    pub rotary: [u32; 3],
}

/// Pages, one for each block of each head of each layer. A page is keys `[dim, token]`, then values `[token, dim]`:
/// each as the product that reads it runs.
pub struct KvPool {
    pub(super) pages: Region<u16>,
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

#[inline(always)]
fn page_len(dim: usize) -> usize {
    2 * BLOCK_SIZE * dim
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
    pub fn page_len(&self) -> usize {
        page_len(self.dim)
    }

    /// Where a page starts.
    #[inline(always)]
    pub fn page(&self, layer: usize, head: usize, block: u32) -> usize {
        let (block, heads) = (block as usize, self.shape.kv_heads());
        assert!(block < self.shape.blocks);
        let first = block / NEIGHBOURS * NEIGHBOURS;
        let neighbours = NEIGHBOURS.min(self.shape.blocks - first);
        (first * self.shape.layers * heads + (layer * heads + head) * neighbours + block - first) * self.page_len()
    }
}

impl KvPool {
    /// Of one layer.
    pub fn bytes_per_token(heads: HeadShape) -> usize {
        heads.kv_heads * page_len(padded(heads.head_dim)) * heads.element_bytes() / BLOCK_SIZE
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
        let len = pages * layout.page_len();
        let [halves, bytes] = if layout.shape.fp8_scales.is_some() { [0, len] } else { [len, 0] };
        Ok(Self { pages: arena.zeros(halves)?, fp8_pages: arena.zeros(bytes)?, layout, rotations })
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

    /// What multiplies the keys and the values of a layer, as attention reads them.
    #[inline(always)]
    pub(super) fn factors(&self, layer: usize) -> [f32; 2] {
        let scales = self.layout.shape.fp8_scales.as_ref().map(|scales| scales[layer]);
        scales.map_or([1.0; 2], |scales| [scales.key * fp8::F16_FACTOR, scales.value * fp8::F16_FACTOR])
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
            arithmetic: Arithmetic::Float,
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

    /// Norms and rotates each row's queries and keys, and stores its keys and values. No two rows may share a place.
    pub fn rotate_and_store(
        &mut self,
        (isa, pool): (Isa, &mut Pool),
        qkv: &mut Buffer,
        norms: Option<&[Norm<Region<f32>>; 2]>,
        places: &[KvPosition],
        layer: usize,
    ) {
        let Self { pages, fp8_pages, layout, rotations } = self;
        let AttentionShape { head_dim, .. } = layout.shape;
        let (query_heads, kv_heads, stride) = (layout.shape.query_heads(), layout.shape.kv_heads(), qkv.stride());
        assert!(qkv.rows() == places.len() && qkv.width() == (query_heads + 2 * kv_heads) * head_dim);
        let rotation = &layout.shape.rotation;
        let turned = 2 * rotation.inverse_frequencies.len();
        let (qkv, pages, fp8_pages) = (Disjoint::new(qkv.values_mut()), Disjoint::new(pages), Disjoint::new(fp8_pages));
        let fp8_scales = layout.shape.fp8_scales.as_ref().map(|scales| scales[layer]);
        pool.run_rows(places.len(), |rows| {
            vectorised!(isa, |simd| {
                let mut halves = Halves { floats: [0.0; MAX_HEAD_DIM], bits: [0; MAX_HEAD_DIM] };
                let mut room = [0.0; MAX_HEAD_DIM];
                for row in rows {
                    let KvPosition { position, block, rotary } = places[row];
                    let turns = layout.rotation(rotations, rotary, &mut room);
                    // SAFETY: each row belongs to one task.
                    let row = unsafe { qkv.part(row * stride, stride) };
                    for (index, head) in row.chunks_exact_mut(head_dim).take(query_heads + kv_heads).enumerate() {
                        if let Some(norms) = norms {
                            norm_head(
                                simd,
                                head,
                                &mut halves.floats[..layout.dim],
                                &norms[usize::from(index >= query_heads)],
                            );
                        }
                        rotate(&mut head[..turned], turns, rotation.interleaved);
                    }
                    if let Some([_, key_norm]) = norms.filter(|_| layout.shape.options.value_norm) {
                        for head in row[(query_heads + kv_heads) * head_dim..].chunks_exact_mut(head_dim).take(kv_heads)
                        {
                            halves.floats[..head_dim].copy_from_slice(head);
                            let mean = sum_of_squares(simd, &halves.floats[..layout.dim]) / head_dim as f32;
                            let scale = 1.0 / (mean + key_norm.epsilon).sqrt();
                            head.iter_mut().for_each(|value| *value *= scale);
                        }
                    }
                    let token = position % BLOCK_SIZE;
                    for head in 0..kv_heads {
                        let page = layout.page(layer, head, block);
                        let key = &row[(query_heads + head) * head_dim..][..head_dim];
                        let value = &row[(query_heads + kv_heads + head) * head_dim..][..head_dim];
                        if let Some(scales) = fp8_scales {
                            for (dim, (key, value)) in key.iter().zip(value).enumerate() {
                                // SAFETY: this token's column of the keys and row of the values, which no other row has.
                                let byte = |place: usize| unsafe { &mut fp8_pages.part(page + place, 1)[0] };
                                *byte(dim * BLOCK_SIZE + token) = fp8::narrow(key / scales.key);
                                *byte((BLOCK_SIZE + token) * layout.dim + dim) = fp8::narrow(value / scales.value);
                            }
                            continue;
                        }
                        for (dim, &half) in halves.of(simd, key).iter().enumerate() {
                            // SAFETY: this token's column of the keys, which no other row has.
                            unsafe { pages.part(page + dim * BLOCK_SIZE + token, 1)[0] = half };
                        }
                        // SAFETY: this token's row of the values, which no other row has.
                        let stored = unsafe { pages.part(page + (BLOCK_SIZE + token) * layout.dim, head_dim) };
                        stored.copy_from_slice(halves.of(simd, value));
                    }
                }
            });
        });
    }
}

/// `padded` is room for a head, with zeros after it.
#[inline(always)]
fn norm_head<S: Simd>(simd: S, head: &mut [f32], padded: &mut [f32], norm: &Norm<Region<f32>>) {
    padded[..head.len()].copy_from_slice(head);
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

/// Room to narrow one head to `f16`.
struct Halves {
    floats: [f32; MAX_HEAD_DIM],
    bits: [u16; MAX_HEAD_DIM],
}

impl Halves {
    /// The result is always finite, so that a weight of zero in attention really hides a later token.
    #[inline(always)]
    fn of<S: Simd>(&mut self, simd: S, head: &[f32]) -> &[u16] {
        const LARGEST: f32 = 65504.0;
        self.floats[..head.len()].copy_from_slice(head);
        for start in (0..head.len()).step_by(S::LANES) {
            let finite =
                simd.min(simd.max(simd.load(&self.floats[start..]), simd.splat(-LARGEST)), simd.splat(LARGEST));
            simd.store_f16(finite, &mut self.bits[start..]);
        }
        &self.bits[..head.len()]
    }
}

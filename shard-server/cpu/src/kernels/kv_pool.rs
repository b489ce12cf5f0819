//! The paged keys and values, in `f16`, and the rotation that keys get on the way in.

use shardfleet_backend::{AttentionShape, BLOCK_SIZE, Error, Result};

use super::{
    pool::{Disjoint, Pool},
    simd::{Isa, Simd, vectorised},
};
use crate::{
    buffer::{Buffer, padded},
    memory::{Arena, Region},
};

pub const MAX_HEAD_DIM: usize = 256;
/// Blocks that lie side by side within a head. Attention then reads long runs, and yet a pool that is little used
/// touches few huge pages.
const NEIGHBOURS: usize = 16;

/// Where the token of one row of the batch lives.
#[derive(Clone, Copy)]
pub struct Place {
    pub position: usize,
    pub block: u32,
}

/// Pages, one for each block of each head of each layer. A page is keys `[dim, token]`, then values `[token, dim]`:
/// each as the product that reads it runs.
pub struct KvPool {
    pub(super) pages: Region<u16>,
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
    #[inline(always)]
    pub fn page_len(&self) -> usize {
        2 * BLOCK_SIZE * self.dim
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
    pub fn new(arena: &mut Arena, shape: AttentionShape, positions: usize) -> Result<Self> {
        let head_dim = shape.head_dim;
        if head_dim > MAX_HEAD_DIM || !head_dim.is_multiple_of(2) {
            return Err(Error::Device(format!("head_dim is {head_dim}; the CPU runs even sizes up to {MAX_HEAD_DIM}")));
        }
        let mut rotations = arena.zeros(positions * head_dim)?;
        for (position, row) in rotations.chunks_exact_mut(head_dim).enumerate() {
            for (pair, frequency) in shape.rotation.inverse_frequencies.iter().enumerate() {
                (row[head_dim / 2 + pair], row[pair]) = (position as f32 * frequency).sin_cos();
            }
        }
        let pages = shape.blocks * shape.layers * shape.kv_heads();
        let layout = Layout { shape, dim: padded(head_dim) };
        Ok(Self { pages: arena.zeros(pages * layout.page_len())?, layout, rotations })
    }

    /// Rotates each row's queries and keys, and stores its keys and values. No two rows may share a place.
    pub fn rotate_and_store(&mut self, isa: Isa, pool: &mut Pool, qkv: &mut Buffer, places: &[Place], layer: usize) {
        let Self { pages, layout, rotations } = self;
        let AttentionShape { head_dim, .. } = layout.shape;
        let (query_heads, kv_heads, stride) = (layout.shape.query_heads(), layout.shape.kv_heads(), qkv.stride());
        assert!(qkv.rows() == places.len() && qkv.width() == (query_heads + 2 * kv_heads) * head_dim);
        let (qkv, pages) = (Disjoint::new(qkv.values_mut()), Disjoint::new(pages));
        pool.run_rows(places.len(), |rows| {
            vectorised!(isa, |simd| {
                let mut halves = Halves { floats: [0.0; MAX_HEAD_DIM], bits: [0; MAX_HEAD_DIM] };
                for row in rows {
                    let Place { position, block } = places[row];
                    // SAFETY: each row belongs to one task.
                    let row = unsafe { qkv.part(row * stride, stride) };
                    for head in row.chunks_exact_mut(head_dim).take(query_heads + kv_heads) {
                        rotate(head, &rotations[position * head_dim..][..head_dim]);
                    }
                    let token = position % BLOCK_SIZE;
                    for head in 0..kv_heads {
                        let page = layout.page(layer, head, block);
                        let key = &row[(query_heads + head) * head_dim..][..head_dim];
                        for (dim, &half) in halves.of(simd, key).iter().enumerate() {
                            // SAFETY: this token's column of the keys, which no other row has.
                            unsafe { pages.part(page + dim * BLOCK_SIZE + token, 1)[0] = half };
                        }
                        let value = &row[(query_heads + kv_heads + head) * head_dim..][..head_dim];
                        // SAFETY: this token's row of the values, which no other row has.
                        let stored = unsafe { pages.part(page + (BLOCK_SIZE + token) * layout.dim, head_dim) };
                        stored.copy_from_slice(halves.of(simd, value));
                    }
                }
            });
        });
    }
}

#[inline(always)]
fn rotate(head: &mut [f32], rotation: &[f32]) {
    let half = head.len() / 2;
    let ((firsts, seconds), (cosines, sines)) = (head.split_at_mut(half), rotation.split_at(half));
    for (((first, second), cos), sin) in firsts.iter_mut().zip(seconds).zip(cosines).zip(sines) {
        (*first, *second) = (*first * cos - *second * sin, *second * cos + *first * sin);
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

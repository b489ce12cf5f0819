//! How a model is divided between the ranks of a group.

use std::ops::Range;

use crate::{Error, ModelConfig, Quantization};

/// Kernels work on tiles of this many columns, so cuts fall on its multiples where they can.
const TILE: usize = 32;

/// What one rank holds. Over all ranks, `heads`, `mlp` and `vocab` each cover the model once, in rank order.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize)]
pub struct Slice {
    pub heads: Range<usize>,
    /// Those that its query heads read, so neighbouring ranks may both hold one.
    pub kv_heads: Range<usize>,
    pub mlp: Range<usize>,
    pub vocab: Range<usize>,
}

impl Slice {
    pub fn of(config: &ModelConfig, rank: usize, size: usize) -> Result<Self, Error> {
        for (count, what) in [
            (config.num_heads, "query heads"),
            (config.intermediate_size, "MLP columns"),
            (config.vocab_size, "tokens"),
        ] {
            if size == 0 || size > count {
                return Err(Error::Split(format!(
                    "--num-shard must be from 1 to the model's {count} {what}, not {size}"
                )));
            }
        }
        if rank >= size {
            return Err(Error::Split(format!("--rank {rank} must be below --num-shard {size}; ranks count from 0")));
        }
        let heads = share(config.num_heads, rank, size);
        let group = config.num_heads / config.num_kv_heads;
        // A cut inside a group of quantised inputs would leave both sides with padding.
        let scale_group = config.quantization.and_then(Quantization::group_size).unwrap_or(TILE);
        Ok(Self {
            kv_heads: heads.start / group..heads.end.div_ceil(group),
            heads,
            mlp: tiled_share(config.intermediate_size, &[scale_group.max(TILE), TILE], rank, size),
            vocab: tiled_share(config.vocab_size, &[TILE], rank, size),
        })
    }
}

fn share(count: usize, rank: usize, size: usize) -> Range<usize> {
    count * rank / size..count * (rank + 1) / size
}

/// Cuts at multiples of the first of `tiles` that gives every rank something.
fn tiled_share(count: usize, tiles: &[usize], rank: usize, size: usize) -> Range<usize> {
    let tile = tiles.iter().copied().find(|&tile| count.div_ceil(tile) >= size).unwrap_or(1);
    let tiles = share(count.div_ceil(tile), rank, size);
    tiles.start * tile..count.min(tiles.end * tile)
}

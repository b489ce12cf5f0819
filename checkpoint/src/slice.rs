//! How a model is divided between the ranks of a group.

use std::ops::Range;

use crate::{Error, ModelConfig};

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
        Ok(Self {
            kv_heads: heads.start / group..heads.end.div_ceil(group),
            heads,
            mlp: tiled_share(config.intermediate_size, rank, size),
            vocab: tiled_share(config.vocab_size, rank, size),
        })
    }
}

fn share(count: usize, rank: usize, size: usize) -> Range<usize> {
    count * rank / size..count * (rank + 1) / size
}

fn tiled_share(count: usize, rank: usize, size: usize) -> Range<usize> {
    let tiles = count.div_ceil(TILE);
    if tiles < size {
        return share(count, rank, size);
    }
    let tiles = share(tiles, rank, size);
    tiles.start * TILE..count.min(tiles.end * TILE)
}

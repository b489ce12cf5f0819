//! How a model is divided between the ranks of a group.

use std::ops::Range;

use crate::{AttentionSpec, DenseMlpSpec, Error, MlpSpec, ModelConfig, Quantization};

/// Kernels work on tiles of this many columns, so cuts fall on its multiples where they can.
const TILE: usize = 32;

/// What one rank holds. Over all ranks, a layer's heads and MLP columns, and the vocabulary, are each covered once, in
/// rank order.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Slice {
    pub vocab: Range<usize>,
    rank: usize,
    size: usize,
    mlp_tile: usize,
}

impl Slice {
    pub fn of(config: &ModelConfig, rank: usize, size: usize) -> Result<Self, Error> {
        for (count, what) in narrowest(config) {
            if size == 0 || size > count {
                return Err(Error::Split(format!(
                    "--num-shard must be from 1 to the model's {count} {what}, not {size}"
                )));
            }
        }
        if rank >= size {
            return Err(Error::Split(format!("--rank {rank} must be below --num-shard {size}; ranks count from 0")));
        }
        // A cut inside a group of quantised inputs would leave both sides with padding.
        let mlp_tile = config.quantization.and_then(Quantization::group_size).unwrap_or(TILE).max(TILE);
        Ok(Self { vocab: tiled_share(config.vocab_size, &[TILE], rank, size), rank, size, mlp_tile })
    }

    /// The most ranks that a model splits into.
    pub fn most_ranks(config: &ModelConfig) -> usize {
        narrowest(config).into_iter().map(|(count, _)| count).fold(usize::MAX, usize::min)
    }

    /// The vocabulary of every rank of its group, in rank order.
    pub fn vocab_of_group(&self, config: &ModelConfig) -> Vec<Range<usize>> {
        (0..self.size).map(|rank| tiled_share(config.vocab_size, &[TILE], rank, self.size)).collect()
    }

    /// Its query heads.
    pub fn heads(&self, attention: &AttentionSpec) -> Range<usize> {
        share(attention.heads, self.rank, self.size)
    }

    /// Those that its query heads read, so neighbouring ranks may both hold one.
    pub fn kv_heads(&self, attention: &AttentionSpec) -> Range<usize> {
        let (heads, group) = (self.heads(attention), attention.heads / attention.kv_heads);
        heads.start / group..heads.end.div_ceil(group)
    }

    pub fn mlp_columns(&self, mlp: &DenseMlpSpec) -> Range<usize> {
        tiled_share(mlp.intermediate_size, &[self.mlp_tile, TILE], self.rank, self.size)
    }
}

/// The fewest that any layer has of each thing that is divided.
fn narrowest(config: &ModelConfig) -> [(usize, &'static str); 3] {
    let heads = config.attention_layers().map(|attention| attention.heads);
    let columns = config.layers.iter().map(|layer| match &layer.mlp {
        MlpSpec::Dense(mlp) => mlp.intermediate_size,
    });
    [
        (heads.fold(usize::MAX, usize::min), "query heads"),
        (columns.fold(usize::MAX, usize::min), "MLP columns"),
        (config.vocab_size, "tokens"),
    ]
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

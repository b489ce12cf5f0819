//! How a model is divided between the ranks of a group.

use std::ops::Range;

use crate::{AttentionSpec, DeltaNetSpec, Error, LayerSpec, ModelConfig, Quantization};

/// Kernels work on tiles of this many columns, so cuts fall on its multiples where they can.
const TILE: usize = 32;

/// What one rank holds. Over all ranks, a layer's heads and MLP columns, and the vocabulary, are each covered once, in
/// rank order.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Slice {
    pub vocab: Range<usize>,
    rank: usize,
    size: usize,
    /// Layers are cut into this many parts, of which a rank has whole ones. By default each rank has one.
    parts: usize,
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
        let parts = config.sum_parts.unwrap_or(size);
        if let Some((count, what)) = narrowest(config).into_iter().find(|(count, _)| parts > *count) {
            return Err(Error::Split(format!("--sum-parts must be at most the model's {count} {what}, not {parts}")));
        }
        if size > parts {
            return Err(Error::Split(format!("--num-shard {size} needs --sum-parts {size} or more, not {parts}")));
        }
        if rank >= size {
            return Err(Error::Split(format!("--rank {rank} must be below --num-shard {size}; ranks count from 0")));
        }
        // A cut inside a group of quantised inputs would leave both sides with padding.
        let group_sizes = [config.quantization, config.t5_quantize().map(Quantization::OnLoad)];
        let mlp_tile = group_sizes.into_iter().flatten().filter_map(Quantization::group_size).fold(TILE, usize::max);
        Ok(Self { vocab: tiled_share(config.vocab_size, &[TILE], rank, size), rank, size, parts, mlp_tile })
    }

    /// The most ranks that a model splits into.
    pub fn most_ranks(config: &ModelConfig) -> usize {
        narrowest(config).into_iter().map(|(count, _)| count).fold(config.sum_parts.unwrap_or(usize::MAX), usize::min)
    }

    /// The vocabulary of every rank of its group, in rank order.
    pub fn vocab_of_group(&self, config: &ModelConfig) -> Vec<Range<usize>> {
        (0..self.size).map(|rank| tiled_share(config.vocab_size, &[TILE], rank, self.size)).collect()
    }

    pub fn rank(&self) -> usize {
        self.rank
    }

    /// Its own of so many heads of a pipeline's part.
    pub fn share_of(&self, heads: usize) -> Range<usize> {
        share(heads, self.rank, self.size)
    }

    /// The parts of every rank of its group, in rank order.
    pub fn parts_of_group(&self) -> Vec<Range<usize>> {
        (0..self.size).map(|rank| share(self.parts, rank, self.size)).collect()
    }

    /// The query heads of each of its parts.
    pub fn head_parts(&self, attention: &AttentionSpec) -> Vec<Range<usize>> {
        share(self.parts, self.rank, self.size).map(|part| share(attention.heads, part, self.parts)).collect()
    }

    /// The value heads of each of its parts.
    pub fn value_head_parts(&self, delta_net: &DeltaNetSpec) -> Vec<Range<usize>> {
        share(self.parts, self.rank, self.size).map(|part| share(delta_net.value_heads, part, self.parts)).collect()
    }

    pub fn value_heads(&self, delta_net: &DeltaNetSpec) -> Range<usize> {
        joined(&self.value_head_parts(delta_net))
    }

    /// Those that its value heads read, so neighbouring ranks may both hold one.
    pub fn key_heads(&self, delta_net: &DeltaNetSpec) -> Range<usize> {
        let heads = self.value_heads(delta_net);
        heads.start / delta_net.group()..heads.end.div_ceil(delta_net.group())
    }

    /// The columns of each of its parts, in an MLP or an expert of this width.
    pub fn mlp_parts(&self, width: usize) -> Vec<Range<usize>> {
        let columns = |part| tiled_share(width, &[self.mlp_tile, TILE], part, self.parts);
        share(self.parts, self.rank, self.size).map(columns).collect()
    }

    /// Its query heads.
    pub fn heads(&self, attention: &AttentionSpec) -> Range<usize> {
        joined(&self.head_parts(attention))
    }

    /// Those that its query heads read, so neighbouring ranks may both hold one.
    pub fn kv_heads(&self, attention: &AttentionSpec) -> Range<usize> {
        let (heads, group) = (self.heads(attention), attention.heads / attention.kv_heads);
        heads.start / group..heads.end.div_ceil(group)
    }

    pub fn mlp_columns(&self, width: usize) -> Range<usize> {
        joined(&self.mlp_parts(width))
    }
}

fn joined(parts: &[Range<usize>]) -> Range<usize> {
    parts[0].start..parts[parts.len() - 1].end
}

/// The fewest that any layer has of each thing that is divided.
fn narrowest(config: &ModelConfig) -> [(usize, &'static str); 4] {
    let in_pipeline = config.image().into_iter().flat_map(|it| [it.transformer.heads, it.t5.shape.heads]);
    let heads = config.attention_layers().map(|attention| attention.heads).chain(in_pipeline);
    let in_pipeline = config.image().map(|it| it.t5.shape.intermediate_size);
    let columns = config.layers.iter().flat_map(|layer| layer.mlp.widths()).chain(in_pipeline);
    let value_heads = config.layers.iter().filter_map(LayerSpec::delta_net).map(|it| it.value_heads);
    [
        (heads.fold(usize::MAX, usize::min), "query heads"),
        (value_heads.fold(usize::MAX, usize::min), "value heads in each linear layer"),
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

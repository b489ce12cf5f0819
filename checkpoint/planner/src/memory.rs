//! What each rank takes of its device. The shard's graphs and the back ends do the counting.

use std::{cell::RefCell, rc::Rc};

use shardfleet_backend::Footprint;
use shardfleet_checkpoint::{DType, ModelConfig, Quantization, Slice};
use shardfleet_cpu::CpuFootprint;
use shardfleet_cuda::CudaFootprint;
use shardfleet_shard::{RankFootprint, SidePools};

use crate::{Budgets, Hardware, ShardPlan, ShardSlice};

/// The largest group that is remembered beside the last.
const MOST_KEPT: usize = 128;

/// The ranks of one group.
pub(crate) struct Ranks(Vec<(ShardSlice, RankFootprint)>);

/// The groups of one model that have been counted. A search tries many budgets on each.
#[derive(Default)]
pub(crate) struct Counted(RefCell<Vec<(Key, Rc<Ranks>)>>);

type Key = (DType, Option<Quantization>, bool, usize);

impl Counted {
    pub fn ranks(&self, config: &ModelConfig, dtype: DType, size: usize) -> Rc<Ranks> {
        let (key, mut known) = ((dtype, config.quantization, config.fp8_kv_cache, size), self.0.borrow_mut());
        if let Some((_, ranks)) = known.iter().find(|(other, _)| *other == key) {
            return ranks.clone();
        }
        let rank = |rank| {
            let slice = Slice::of(config, rank, size).expect("the shard count was checked");
            (typical_slice(config, &slice), RankFootprint::new(config, dtype, rank, &slice))
        };
        let ranks = Rc::new(Ranks((0..size).map(rank).collect()));
        // Advice may walk through thousands of shard counts, once each.
        known.retain(|((.., other), _)| *other <= MOST_KEPT);
        known.push((key, ranks.clone()));
        ranks
    }
}

impl Hardware {
    pub(crate) fn with_footprint<T>(&self, threads: usize, count: impl FnOnce(&(dyn Footprint + 'static)) -> T) -> T {
        match *self {
            Self::Cpu { compact_weights, .. } => count(&CpuFootprint { threads, compact_weights }),
            Self::Gpus { .. } => count(&CudaFootprint),
        }
    }
}

impl Ranks {
    /// Of the first rank, which in a group of one is the whole model.
    pub fn first(&self) -> &RankFootprint {
        &self.0[0].1
    }

    /// Of all their slots for adapters.
    pub fn adapter_bytes(&self) -> u64 {
        self.0.iter().map(|(_, footprint)| footprint.adapter_bytes()).sum()
    }

    pub fn plan(&self, device: &dyn Footprint, budgets: &Budgets, pools: SidePools) -> Vec<ShardPlan> {
        let plan = |(rank, (slice, footprint)): (usize, &(ShardSlice, RankFootprint))| {
            let kv_bytes_per_token = footprint.kv_bytes_per_token(device);
            let [window_bytes, state_bytes] = footprint.side_pool_bytes(device, pools);
            ShardPlan {
                window_bytes,
                state_bytes,
                rank,
                slice: slice.clone(),
                weights_bytes: footprint.weights_bytes(device),
                workspace_bytes: footprint.workspace_bytes(device, budgets),
                kv_bytes: kv_bytes_per_token.saturating_mul(budgets.max_batch_total_tokens as u64),
                kv_bytes_per_token,
            }
        };
        self.0.iter().enumerate().map(plan).collect()
    }
}

fn typical_slice(config: &ModelConfig, slice: &Slice) -> ShardSlice {
    let attention = config.attention_layers().next().expect("every model has attention");
    let width = config.layers[config.layers.len() - 1].mlp.widths().next().expect("every MLP has columns");
    ShardSlice {
        heads: slice.heads(attention),
        kv_heads: slice.kv_heads(attention),
        mlp: slice.mlp_columns(width),
        vocab: slice.vocab.clone(),
    }
}

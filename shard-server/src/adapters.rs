//! Reads LoRA adapters for one rank of a model: checks that each fits, and takes the rank's part of it.

use std::{collections::HashMap, path::Path};

use shardfleet_backend::LowRank;
use shardfleet_checkpoint::{Adapter, DType, ModelConfig, Slice};

use crate::{Failure, RankFootprint, loader::Adaptable};

pub struct AdapterReader {
    config: ModelConfig,
    matrices: Vec<Adaptable>,
    /// The whole shape of each module of those.
    shapes: HashMap<String, [usize; 2]>,
}

/// A rank's part of an adapter, ready for a slot.
pub struct RankAdapter {
    /// Of the whole adapter.
    pub digest: String,
    /// The highest of any module.
    pub rank: usize,
    pub matrices: Vec<LowRank>,
}

impl AdapterReader {
    /// `config` has slots for adapters.
    pub fn new(config: &ModelConfig, rank: usize, size: usize) -> Result<Self, Failure> {
        // No precision changes which matrices there are.
        let matrices = RankFootprint::new(config, DType::Bf16, rank, &Slice::of(config, rank, size)?).into_adaptable();
        let shapes = matrices.iter().flat_map(|matrix| matrix.modules(config)).collect();
        Ok(Self { config: config.clone(), matrices, shapes })
    }

    /// Every tensor must find its matrix: one that went unused would leave the answers those of another model.
    pub fn read(&self, dir: &Path) -> Result<RankAdapter, Failure> {
        let adapter = Adapter::open(dir, &self.config)?;
        let highest = self.config.adapter_slots.map_or(0, |slots| slots.rank);
        for (name, module) in &adapter.modules {
            let fault = match self.shapes.get(name) {
                None => "adapts no matrix of this model's layers. Adapters for the embeddings, the output layer and \
                         routed experts are not supported: check the base model, or merge the adapter into it"
                    .to_owned(),
                Some(shape) if *shape != module.shape => format!(
                    "adapts a matrix of the shape {:?}, but this model's is {shape:?}: it is for another base model",
                    module.shape
                ),
                Some(_) if module.rank > highest => {
                    let (rank, needed) = (module.rank, adapter.rank());
                    format!(
                        "has the rank {rank}, and at most {highest} is allowed: start with --max-lora-rank {needed}"
                    )
                }
                Some(_) => continue,
            };
            return Err(adapter.fault(module, fault).into());
        }
        let weights = adapter.read()?;
        let matrices = self.matrices.iter().map(|matrix| matrix.pack(&self.config, &adapter, &weights));
        Ok(RankAdapter { matrices: matrices.collect::<Result<_, _>>()?, rank: adapter.rank(), digest: weights.digest })
    }
}

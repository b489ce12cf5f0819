//! A LoRA adapter as PEFT saves it. For some modules it adds `scale * B * (A * x)` to the base model's product.

mod config;

use std::{
    collections::{BTreeMap, BTreeSet},
    path::Path,
};

use config::AdapterConfig;

use crate::{DType, Error, ModelConfig, Weights, weights::index::WeightFiles};

pub(crate) const CONFIG_FILE: &str = "adapter_config.json";
pub(crate) const WEIGHT_FILES: WeightFiles =
    WeightFiles { single: "adapter_model.safetensors", index: "adapter_model.safetensors.index.json" };
/// How the names of A and B end: as `save_pretrained` writes them, and as they are in a trainer's state.
const ENDINGS: [[&str; 2]; 2] =
    [[".lora_A.weight", ".lora_B.weight"], [".lora_A.default.weight", ".lora_B.default.weight"]];

/// An adapter of which only the config and the tensors' shapes have been read.
pub struct Adapter {
    weights: Weights,
    /// By their names in the base model, without the prefix of [`crate::ModelNames`]. There is at least one.
    pub modules: BTreeMap<String, AdapterModule>,
}

pub struct AdapterModule {
    pub rank: usize,
    pub scale: f32,
    /// The outputs and the inputs of the matrix that it adapts.
    pub shape: [usize; 2],
    tensors: [String; 2],
}

pub struct AdapterWeights {
    /// Of all that decides what the adapter adds.
    pub digest: String,
    /// For each module, A as `[rank, inputs]` and B as `[outputs, rank]`.
    pub matrices: BTreeMap<String, [StoredMatrix; 2]>,
}

pub struct StoredMatrix {
    pub dtype: DType,
    pub bytes: Vec<u8>,
}

impl Adapter {
    /// Leaves out the tensors for parts of `base` that are never loaded, such as a vision tower.
    pub fn open(dir: &Path, base: &ModelConfig) -> Result<Self, Error> {
        let config = AdapterConfig::read(dir)?;
        let file = dir.join(WEIGHT_FILES.single);
        if !file.exists() {
            return Err(Error::file(&file, "there is no such file: save the adapter with safe_serialization=True"));
        }
        let (weights, mut modules) = (Weights::of_files(dir, WEIGHT_FILES)?, BTreeMap::new());
        let is_used = |name: &&str| !base.unused_tensors.iter().flatten().any(|part| name.contains(part));
        for name in BTreeSet::from_iter(weights.names().filter(is_used)) {
            let split = |endings: [&str; 2]| {
                let module = endings.iter().find_map(|ending| name.strip_suffix(ending))?;
                Some((module, endings.map(|ending| format!("{module}{ending}"))))
            };
            let Some((module, tensors)) = ENDINGS.into_iter().find_map(split) else {
                let fault = "is not a lora_A or a lora_B of a layer's matrix, and no other kind is supported: merge this \
                             adapter into its model";
                return Err(weights.fault(name, fault));
            };
            let (rank, shape) = match tensors.each_ref().map(|tensor| weights.shape(tensor)) {
                [Some(&[rank, inputs]), Some(&[outputs, of_b])] if rank == of_b && rank > 0 => {
                    (rank, [outputs, inputs])
                }
                _ => return Err(weights.fault(name, "is not one of a lora_A and a lora_B of the same rank")),
            };
            let module = module.strip_prefix("base_model.model.").unwrap_or(module);
            let (stated, scale) = (config.rank(module), config.scale(module));
            if stated != rank as f64 {
                let fault = format!("it gives {module} the rank {stated}, but the tensors have the rank {rank}");
                return Err(Error::file(&config.path, fault));
            }
            let own = AdapterModule { rank, scale, shape, tensors: tensors.clone() };
            if modules.insert(plain_name(module, base), own).is_some_and(|other| other.tensors != tensors) {
                return Err(weights.fault(name, "adapts the same matrix as a tensor of another name"));
            }
        }
        match modules.is_empty() {
            true => Err(Error::file(&file, "it has no tensor for the model's layers, so it would change nothing")),
            false => Ok(Self { weights, modules }),
        }
    }

    /// The highest of any module.
    pub fn rank(&self) -> usize {
        self.modules.values().map(|module| module.rank).max().unwrap_or(0)
    }

    /// An error about one of its modules.
    pub fn fault(&self, module: &AdapterModule, fault: impl std::fmt::Display) -> Error {
        self.weights.fault(&module.tensors[0], fault)
    }

    /// Its size follows from the modules' shapes and ranks, so check those first.
    pub fn read(&self) -> Result<AdapterWeights, Error> {
        let (mut digest, mut matrices) = (ring::digest::Context::new(&ring::digest::SHA256), BTreeMap::new());
        for (name, &AdapterModule { rank, scale, shape: [outputs, inputs], ref tensors }) in &self.modules {
            let mut read = |tensor: &str, shape: [usize; 2]| {
                let (dtype, bytes) = self.weights.copy(tensor, &shape)?;
                digest.update(format!("{name:?} {shape:?} {dtype} {:08x}", scale.to_bits()).as_bytes());
                digest.update(&bytes);
                Ok::<_, Error>(StoredMatrix { dtype, bytes })
            };
            matrices.insert(name.clone(), [read(&tensors[0], [rank, inputs])?, read(&tensors[1], [outputs, rank])?]);
        }
        let digest = digest.finish().as_ref().iter().map(|byte| format!("{byte:02x}")).collect();
        Ok(AdapterWeights { digest, matrices })
    }
}

/// A model that also sees has its text model nested in one of two ways.
fn plain_name(module: &str, base: &ModelConfig) -> String {
    let inner = ["model.language_model.", "language_model."].iter().find_map(|outer| module.strip_prefix(outer));
    let inner = inner.unwrap_or(module);
    inner.strip_prefix(base.names.prefix).unwrap_or(inner).to_owned()
}

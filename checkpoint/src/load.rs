//! Reads a model's configuration from its folder. A setting that would change the arithmetic is honoured or refused.

use std::path::Path;

use crate::{
    DType, Error, ModelConfig, Overrides, Weights,
    families::{self, end_tokens},
    json::{self, Settings},
    pipeline, wrapper,
};

impl ModelConfig {
    /// Reads the configuration of a model that can be served.
    pub fn load(dir: &Path) -> Result<Self, Error> {
        Self::load_for_planning(dir)?.servable(dir)
    }

    pub(crate) fn servable(self, dir: &Path) -> Result<Self, Error> {
        match self.unservable {
            Some(reason) => Err(Error::Unsupported { path: dir.join("config.json"), reason }),
            None => Ok(self),
        }
    }

    /// Also reads a model of a known family that cannot be served, and says why in `unservable`.
    pub fn load_for_planning(dir: &Path) -> Result<Self, Error> {
        Self::read(dir, &Overrides::default())
    }

    pub(crate) fn read(dir: &Path, overrides: &Overrides) -> Result<Self, Error> {
        if pipeline::is_in(dir) {
            let reason = "--hf-overrides, --rope-scaling and --tokenizer are not supported for a pipeline".into();
            return match overrides.config.is_empty() && overrides.tokenizer.is_none() {
                true => families::flux::read(dir),
                false => Err(Error::Unsupported { path: dir.join(pipeline::MODEL_INDEX), reason }),
            };
        }
        let path = dir.join("config.json");
        let mut object = json::read(&path)?.ok_or_else(|| Error::file(&path, missing_config(dir)))?;
        let is_wrapped = wrapper::flatten(&mut object);
        overrides.apply_to_config(&mut object);
        let read = families::read(Settings { path: &path, object: &object }, dir, is_wrapped, overrides);
        let mut config = read.map_err(|error| match pipeline::is_in(&dir.join("..")) {
            true => {
                Error::file(dir, "it is one part of a pipeline: give the folder above, which holds model_index.json")
            }
            false => error,
        })?;
        // transformers would apply it, so serving the weights beside it would be another model.
        let path = dir.join("adapter_config.json");
        if path.exists() {
            let reason =
                "this is a LoRA adapter: move its files to a folder of their own, and give that to --lora-modules";
            return Err(Error::Unsupported { path, reason: reason.into() });
        }

        let path = dir.join("generation_config.json");
        for object in json::read(&path)?.iter().chain([&overrides.generation]) {
            config.end_tokens.extend(end_tokens(Settings { path: &path, object })?);
        }
        // Some checkpoints name an end token that the model has no row for, and so can never give.
        config.end_tokens.retain(|&id| (id as usize) < config.vocab_size);
        config.end_tokens.sort_unstable();
        config.end_tokens.dedup();
        Ok(config)
    }

    /// The precision to hold weights in: as asked, else as stored if they are in `dir`, else as the config claims.
    pub fn weight_dtype(&self, dir: &Path, asked: Option<DType>) -> Result<DType, Error> {
        if let Some(asked) = asked {
            return Ok(asked);
        }
        let stored = if Weights::are_in(dir)? { Weights::open(dir)?.main_dtype() } else { None };
        Ok(stored.or(self.dtype).unwrap_or(DType::Bf16))
    }
}

fn missing_config(dir: &Path) -> &'static str {
    if dir.join("adapter_config.json").exists() {
        "there is no such file, since this is a LoRA adapter: serve its base model, with --lora-modules NAME=FOLDER"
    } else if dir.read_dir().into_iter().flatten().flatten().any(|it| it.path().extension() == Some("gguf".as_ref())) {
        "there is no such file, and GGUF is not supported: serve the safetensors model, with --quantize if need be"
    } else {
        "there is no such file: give the folder that holds config.json, tokenizer.json and the safetensors weights, \
         or for a pipeline in diffusers' layout, model_index.json"
    }
}

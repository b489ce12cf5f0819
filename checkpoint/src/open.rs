//! Opens a checkpoint with an operator's [`Overrides`], and reads it as they make it.

use serde_json::{Map, Value};

use crate::{
    Checkpoint, Error, Files, HubOptions, ModelConfig, Overrides, Source, fetch, json, overrides::SAMPLING_KEYS,
};

/// Finds a model's files, and the tokenizer's if they are elsewhere, downloading those that the cache lacks.
pub async fn open(source: &Source, overrides: &Overrides, files: Files, hub: &HubOptions) -> Result<Checkpoint, Error> {
    let mut overrides = overrides.clone().sorted();
    let Some(wanted) = overrides.tokenizer.as_mut().filter(|_| files != Files::Config) else {
        return Ok(Checkpoint { overrides, ..fetch(source, files, hub).await? });
    };
    let tokenizer = fetch(wanted, Files::Tokenizer, hub).await.map_err(|error| Error::Tokenizer(error.into()))?;
    if tokenizer.commit.is_none() {
        let dir = std::path::absolute(&tokenizer.dir).map_err(Error::io(&tokenizer.dir))?;
        wanted.model_id = dir.components().as_path().display().to_string();
    }
    wanted.revision = tokenizer.commit;
    Ok(Checkpoint { tokenizer_dir: tokenizer.dir, overrides, ..fetch(source, files.without_tokenizer(), hub).await? })
}

impl Checkpoint {
    /// The configuration of a model that can be served.
    pub fn config(&self) -> Result<ModelConfig, Error> {
        self.blame(ModelConfig::read(&self.dir, &self.overrides).and_then(|config| config.servable(&self.dir)))
    }

    /// Also that of a model of a known family that cannot be served, which says why in `unservable`.
    pub fn config_for_planning(&self) -> Result<ModelConfig, Error> {
        self.blame(ModelConfig::read(&self.dir, &self.overrides))
    }

    /// An error speaks of `config.json`, which would send its reader to a file that is sound.
    fn blame(&self, read: Result<ModelConfig, Error>) -> Result<ModelConfig, Error> {
        read.map_err(|error| match ModelConfig::load(&self.dir) {
            Ok(config) if config.image().is_none() => Error::Overridden(error.into()),
            _ => error,
        })
    }

    /// The overridden keys of `config.json` that change nothing, being misspelt, unused or as they were.
    pub fn idle_overrides(&self) -> Vec<&str> {
        let config = ModelConfig::read(&self.dir, &self.overrides).ok();
        let is_idle = |key: &&str| {
            let mut others = self.overrides.clone();
            others.config.remove(*key);
            ModelConfig::read(&self.dir, &others).ok() == config
        };
        self.overrides.config.keys().map(String::as_str).filter(is_idle).collect()
    }

    /// The defaults of a request, under the keys of `generation_config.json`.
    pub fn generation_config(&self) -> Result<Map<String, Value>, Error> {
        let mut config = match self.overrides.ignore_generation_config {
            true => Map::new(),
            false => json::read(&self.dir.join("generation_config.json"))?.unwrap_or_default(),
        };
        config.retain(|key, _| SAMPLING_KEYS.contains(&key.as_str()));
        config.extend(self.overrides.generation.clone());
        Ok(config)
    }
}

//! A model's identity as the processes of a fleet share it: the manifest of its files, and its key.

use std::{path::Path, sync::Arc};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use shardfleet_checkpoint::{Checkpoint, Files, HubOptions, Manifest, ModelConfig, Overrides, Source, open};
use shardfleet_router::{Adapter, ModelKey};
use tokio::task::spawn_blocking;

/// A checkpoint as one process has read it.
pub struct ModelFiles {
    pub checkpoint: Checkpoint,
    pub config: ModelConfig,
    pub manifest: Manifest,
    /// Those that it starts with.
    pub adapters: Vec<Adapter>,
}

/// The `settings` of a [`ModelKey`]. A model on the hub with no such flags has none, as in releases that lack them.
#[derive(Default, Serialize, Deserialize)]
// A router that skipped a field it did not know would serve another model under this one's name.
#[serde(default, deny_unknown_fields)]
struct KeySettings {
    #[serde(skip_serializing_if = "Vec::is_empty")]
    aliases: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    adapters: Vec<Adapter>,
    #[serde(skip_serializing_if = "Overrides::is_empty")]
    overrides: Overrides,
    /// Present where a router reads a folder, whose path says nothing of its content.
    #[serde(skip_serializing_if = "Option::is_none")]
    tokenizer_digest: Option<String>,
}

impl ModelFiles {
    /// For whoever runs the model.
    pub async fn hash(checkpoint: Checkpoint, config: ModelConfig, adapters: Vec<Adapter>) -> Result<Self> {
        let read = move || {
            let manifest = Manifest::read(&checkpoint, Manifest::usual_cache())?;
            Ok(Self { checkpoint, config, manifest, adapters })
        };
        spawn_blocking(read).await?
    }

    /// For a router alone.
    pub async fn hash_without_weights(checkpoint: Checkpoint) -> Result<Self> {
        let read = move || {
            let manifest = Manifest::read_without_weights(&checkpoint, Manifest::usual_cache())?;
            Ok(Self { config: checkpoint.config()?, checkpoint, manifest, adapters: Vec::new() })
        };
        spawn_blocking(read).await?
    }

    /// What a router needs of a model that others run, and the model's aliases. Its `own` flags for requests apply
    /// only where the others gave none.
    pub async fn of_key(key: &ModelKey, own: &Overrides, hub: &HubOptions) -> Result<(Self, Vec<String>)> {
        let settings = KeySettings::deserialize(&*key.settings);
        let KeySettings { aliases, adapters, mut overrides, tokenizer_digest } =
            settings.context("its shards have a setting that this release does not know: update the routers first")?;
        let (given, own) = (overrides.of_requests(), own.of_requests());
        if given.is_empty() {
            let Overrides { config, processor, language_model_only, tokenizer, .. } = overrides;
            overrides = Overrides { config, processor, language_model_only, tokenizer, ..own };
        } else if !own.is_empty() && own.digest() != given.digest() {
            tracing::warn!(
                model = key.name,
                "using the shards' chat template and generation flags, and not this router's"
            );
        }
        let revision = key.revision.clone().filter(|_| !Path::new(&key.model_id).is_absolute());
        let source = Source { model_id: key.model_id.clone(), revision };
        let files = Self::hash_without_weights(open(&source, &overrides, Files::Metadata, hub).await?).await?;
        ensure!(
            tokenizer_digest.is_none_or(|theirs| theirs == files.tokenizer_digest()),
            "{} has other files on this host than its shards loaded: copy theirs here, or restart them on these",
            files.checkpoint.tokenizer_dir.display()
        );
        Ok((Self { adapters, ..files }, aliases))
    }

    pub fn tokenizer_digest(&self) -> String {
        self.manifest.tokenizer_digest(&self.config)
    }

    /// A folder is named in full, since other processes have other working directories.
    pub fn key(&self, name: String, aliases: Vec<String>, source: &Source) -> Result<ModelKey> {
        let Checkpoint { dir, commit, overrides, .. } = &self.checkpoint;
        let model_id = match commit {
            Some(_) => source.model_id.clone(),
            None => std::path::absolute(dir)?.components().as_path().display().to_string(),
        };
        let reads_folder = commit.is_none() || overrides.tokenizer.as_ref().is_some_and(|it| it.revision.is_none());
        let tokenizer_digest = reads_folder.then(|| self.tokenizer_digest());
        let adapters = self.adapters.clone();
        for Adapter { name: own, .. } in &adapters {
            ensure!(*own != name && !aliases.contains(own), "an adapter and its model are both named {own:?}");
        }
        let settings =
            serde_json::to_value(KeySettings { aliases, adapters, overrides: overrides.clone(), tokenizer_digest })?;
        let revision = commit.clone().or_else(|| self.manifest.revision());
        Ok(ModelKey { name, model_id, revision, settings: Arc::new(serde_json::from_value(settings)?) })
    }
}

/// [`Manifest::verify`], off the async threads.
pub async fn verify(manifest: &Manifest) -> Result<()> {
    let manifest = manifest.clone();
    Ok(spawn_blocking(move || manifest.verify()).await??)
}

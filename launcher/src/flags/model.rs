//! The flags that say which model, and under which name it is served.

use std::{
    env,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use clap::Args;
use serde::{Deserialize, Serialize};
use shardfleet_checkpoint::{Checkpoint, DownloadTally, Files, HubOptions, Overrides, Source, open};

use super::{overrides::OverrideArgs, pictures::PictureArgs, task::TaskArgs};

#[derive(Args, Default, Clone, Serialize, Deserialize)]
#[command(next_help_heading = "Model")]
pub struct ModelArgs {
    /// The same as --model-id
    #[arg(value_name = "MODEL", conflicts_with = "model_id")]
    model: Option<String>,
    /// A hub id, such as HuggingFaceTB/SmolLM2-135M-Instruct, or a folder [env: MODEL_ID]
    #[arg(long, visible_alias = "model")]
    model_id: Option<String>,
    /// A branch, tag or commit on the hub [default: main]
    #[arg(long, env = "REVISION")]
    revision: Option<String>,
    /// The download cache [default: HF_HUB_CACHE, or under HF_HOME]
    #[arg(long, env = "WEIGHTS_CACHE_OVERRIDE", aliases = ["weights-cache-override", "download-dir"], value_name = "FOLDER")]
    huggingface_hub_cache: Option<PathBuf>,
    #[command(flatten)]
    #[serde(skip)]
    pub task: TaskArgs,
    #[command(flatten)]
    #[serde(skip)]
    override_args: OverrideArgs,
    #[command(flatten)]
    #[serde(skip)]
    pub pictures: PictureArgs,
    /// A launcher has read the flags once for all its shards, so that none can read them differently.
    #[arg(skip)]
    overrides: Option<Overrides>,
    /// Counts what is downloaded for this model.
    #[arg(skip)]
    #[serde(skip)]
    pub downloads: DownloadTally,
}

impl ModelArgs {
    /// The files of `checkpoint`, named so that no hub is needed to find them. The cache stays, for adapters.
    pub fn pinned_to(&self, checkpoint: &Checkpoint) -> Result<Self> {
        let text = |dir: &Path| {
            // While the folder is away, a relative path could pass for a hub id.
            let dir = std::path::absolute(dir)?;
            dir.to_str().map(String::from).with_context(|| format!("the path {} is not UTF-8", dir.display()))
        };
        let mut overrides = checkpoint.overrides.clone();
        if let Some(tokenizer) = &mut overrides.tokenizer {
            *tokenizer = Source { model_id: text(&checkpoint.tokenizer_dir)?, revision: None };
        }
        let (model_id, huggingface_hub_cache) = (Some(text(&checkpoint.dir)?), self.huggingface_hub_cache.clone());
        Ok(Self { model_id, huggingface_hub_cache, overrides: Some(overrides), ..Self::default() })
    }

    pub fn overrides(&self) -> Result<Overrides> {
        let read = || Ok(self.pictures.apply(self.override_args.read(self.source().ok().as_ref())?));
        self.overrides.clone().map_or_else(read, Ok)
    }

    pub async fn open(&self, files: Files) -> Result<Checkpoint> {
        Ok(open(&self.source()?, &self.overrides()?, files, &self.hub()).await?)
    }

    pub fn hub(&self) -> HubOptions {
        let hub = HubOptions::from_env().with_tally(self.downloads.clone());
        self.huggingface_hub_cache.clone().into_iter().fold(hub, HubOptions::with_cache)
    }

    pub fn source(&self) -> Result<Source> {
        // Read by hand, so that the variable gives way to a positional model instead of conflicting with it.
        let model_id = self.model.clone().or_else(|| self.model_id.clone()).or_else(|| env::var("MODEL_ID").ok());
        let model_id = model_id.context("name a model, such as --model-id HuggingFaceTB/SmolLM2-135M-Instruct")?;
        Ok(Source { model_id, revision: self.revision.clone().filter(|revision| !revision.is_empty()) })
    }
}

#[derive(Args, Default, Clone, Serialize, Deserialize)]
#[command(next_help_heading = "Model")]
pub struct NameArgs {
    /// The name that clients use. The model answers to each of several, and replies with the first [default: the model id as typed]
    #[arg(long, env = "SHARDFLEET_SERVED_MODEL_NAME", value_parser = clap::builder::NonEmptyStringValueParser::new(), value_name = "NAME")]
    pub served_model_name: Vec<String>,
}

impl NameArgs {
    pub fn or(&self, model_id: String) -> String {
        self.served_model_name.first().cloned().unwrap_or(model_id)
    }

    /// The names after the first.
    pub fn aliases(&self) -> Vec<String> {
        self.served_model_name.iter().skip(1).cloned().collect()
    }
}

//! The flags that say which model, and under which name it is served.

use std::{
    env,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use clap::Args;
use serde::{Deserialize, Serialize};
use shardfleet_checkpoint::{HubOptions, Source};
use shardfleet_tokenizer::Tokenizer;

#[derive(Args, Default, Clone, Serialize, Deserialize)]
#[command(next_help_heading = "Model")]
pub struct ModelArgs {
    /// The same as --model-id
    #[arg(value_name = "MODEL", conflicts_with = "model_id")]
    model: Option<String>,
    /// A hub id, such as HuggingFaceTB/SmolLM2-135M-Instruct, or a folder [env: MODEL_ID]
    #[arg(long)]
    model_id: Option<String>,
    /// A branch, tag or commit on the hub [default: main]
    #[arg(long, env = "REVISION")]
    revision: Option<String>,
    /// The download cache [default: HF_HUB_CACHE, or under HF_HOME]
    #[arg(long, env = "WEIGHTS_CACHE_OVERRIDE", aliases = ["weights-cache-override", "download-dir"], value_name = "FOLDER")]
    huggingface_hub_cache: Option<PathBuf>,
    /// A Jinja chat template for routers and tokenizers to use in place of the model's: its file, or its text
    #[arg(long, env = "SHARDFLEET_CHAT_TEMPLATE", value_name = "FILE")]
    chat_template: Option<String>,
}

impl ModelArgs {
    pub fn in_folder(dir: &Path) -> Result<Self> {
        let model_id = dir.to_str().with_context(|| format!("the path {} is not UTF-8", dir.display()))?;
        Ok(Self { model_id: Some(model_id.to_owned()), ..Self::default() })
    }

    pub fn hub(&self) -> HubOptions {
        self.huggingface_hub_cache.clone().into_iter().fold(HubOptions::from_env(), HubOptions::with_cache)
    }

    /// Loads the tokenizer in a model's folder, off the async threads.
    pub async fn tokenizer(&self, dir: &Path) -> Result<Tokenizer> {
        let (dir, template) = (dir.to_owned(), self.chat_template.clone().filter(|template| !template.is_empty()));
        Ok(tokio::task::spawn_blocking(move || Tokenizer::load_with_template(&dir, template.as_deref())).await??)
    }

    pub fn source(&self) -> Result<Source> {
        // Read by hand, so that the variable gives way to a positional model instead of conflicting with it.
        let model_id = self.model.clone().or_else(|| self.model_id.clone()).or_else(|| env::var("MODEL_ID").ok());
        let model_id = model_id.context("name a model, such as --model-id HuggingFaceTB/SmolLM2-135M-Instruct")?;
        Ok(Source { model_id, revision: self.revision.clone().filter(|revision| !revision.is_empty()) })
    }
}

#[derive(Args, Clone, Serialize, Deserialize)]
pub struct NameArgs {
    /// The name that clients use [default: the model id as typed]
    #[arg(long, env = "SHARDFLEET_SERVED_MODEL_NAME", value_parser = clap::builder::NonEmptyStringValueParser::new(), value_name = "NAME")]
    pub served_model_name: Option<String>,
}

impl NameArgs {
    pub fn or(&self, model_id: String) -> String {
        self.served_model_name.clone().unwrap_or(model_id)
    }
}

//! Describes models and replicas to the router.

use std::time::Duration;

use anyhow::{Result, anyhow};
use shardfleet_checkpoint::{
    CLIP_TOKENIZER, Checkpoint, Embedding, Head, HubOptions, Manifest, ModelConfig, Overrides, Vision,
};
use shardfleet_proto::transport::{Address, Credentials};
use shardfleet_router::{
    GenerationDefaults, ModelKey, ModelSpec, PairPrompt, PictureRules, Pictures, Pipeline, PromptIdentity, ReplicaSpec,
    Resolver, Task,
};
use shardfleet_tokenizer::{AsyncTokenizer, Digests, Tokenizer};

use super::identity::{ModelFiles, verify};
use crate::{
    flags::{FrontendArgs, ModelArgs},
    machine::adapters::opener,
};

/// The router's flags that every model and replica is made with.
#[derive(Clone)]
pub struct ModelFactory {
    tokenizer_url: Option<Address>,
    pub(super) credentials: Credentials,
    pub step_timeout: Duration,
    restart_timeout: Duration,
}

impl ModelFactory {
    pub fn new(args: &FrontendArgs) -> Result<Self> {
        let FrontendArgs { step_timeout, restart_timeout, .. } = *args;
        Ok(Self {
            tokenizer_url: args.tokenizer_url.clone(),
            credentials: args.credentials.load()?,
            step_timeout,
            restart_timeout,
        })
    }

    /// For a launched model, which a tokenizer service cannot know.
    pub fn in_process(&self) -> Self {
        Self { tokenizer_url: None, ..self.clone() }
    }

    pub async fn describe(&self, key: ModelKey, files: &ModelFiles, hub: &HubOptions) -> Result<ModelSpec> {
        let ModelFiles { checkpoint, config, manifest, adapters } = files;
        let defaults = generation_defaults(checkpoint)?;
        // The task first, since it may read files that loading the tokenizer then verifies.
        let (task, tokenizer) = (task(checkpoint, config).await?, load_tokenizer(checkpoint, manifest).await?);
        if !tokenizer.has_chat_template() && matches!(task, Task::Generate) {
            tracing::warn!("the model has no chat template, so it serves completions and refuses chat");
        }
        let async_tokenizer = match &self.tokenizer_url {
            Some(address) => AsyncTokenizer::remote(address, &self.credentials, &key.name, tokenizer.clone())?,
            None => AsyncTokenizer::local(tokenizer.clone()),
        };
        Ok(ModelSpec {
            key,
            aliases: Vec::new(),
            prompts: PromptIdentity { tokenizer: files.tokenizer_digest(), overrides: checkpoint.overrides.digest() },
            title: None,
            task,
            pictures: match &config.vision {
                Vision::Absent => Pictures::NoTower,
                Vision::Unused(reason) => Pictures::Unused(reason.clone()),
                Vision::Used(spec) => Pictures::Taken(spec.preprocessing),
            },
            picture_rules: PictureRules::default(),
            end_tokens: config.end_tokens.iter().copied().chain(tokenizer.end_token()).collect(),
            defaults,
            tokenizer,
            async_tokenizer,
            request_limit: None,
            adapters: adapters.clone(),
            open_adapter: opener(config, hub),
        })
    }

    pub fn replica(&self, shards: Vec<Address>, epoch: u64) -> ReplicaSpec {
        let Self { step_timeout, restart_timeout, .. } = *self;
        ReplicaSpec { shards, credentials: self.credentials.clone(), epoch, step_timeout, restart_timeout }
    }

    /// Fetches the small files of the models that shards register.
    pub(super) fn resolver(self, args: ModelArgs) -> Resolver {
        Box::new(move |key| {
            let (factory, args) = (self.clone(), args.clone());
            let describe = async move {
                let (files, aliases) = ModelFiles::of_key(&key, &args.overrides()?, &args.hub()).await?;
                Ok(ModelSpec {
                    aliases,
                    picture_rules: args.pictures.rules(),
                    ..factory.describe(key, &files, &args.hub()).await?
                })
            };
            Box::pin(async { describe.await.map_err(|error: anyhow::Error| format!("{error:#}")) })
        })
    }
}

/// Off the async threads, since a large vocabulary takes a while.
pub async fn load_tokenizer(checkpoint: &Checkpoint, manifest: &Manifest) -> Result<Tokenizer> {
    let (dir, template) = (checkpoint.tokenizer_dir.clone(), checkpoint.overrides.chat_template.clone());
    let given = Overrides { chat_template: template.clone(), ..Overrides::default() };
    let digests = Digests { files: manifest.vocabulary_digest(), template: given.digest() };
    let tokenizer = tokio::task::spawn_blocking(move || Tokenizer::load_with_template(&dir, template.as_deref()));
    let tokenizer = tokenizer.await??.with_digests(digests);
    // Only now is it known that what was hashed is what was loaded.
    verify(manifest).await?;
    Ok(tokenizer)
}

pub fn generation_defaults(checkpoint: &Checkpoint) -> Result<GenerationDefaults> {
    let Checkpoint { dir, overrides, .. } = checkpoint;
    let source = match overrides.ignore_generation_config {
        true => "--generation-config".to_owned(),
        false => dir.join("generation_config.json").display().to_string(),
    };
    GenerationDefaults::new(checkpoint.generation_config()?, overrides.template_variables.clone())
        .map_err(|error| anyhow!("cannot use {source}: {error}"))
}

/// What the router must know of a model's purpose.
async fn task(checkpoint: &Checkpoint, config: &ModelConfig) -> Result<Task> {
    let encoder = match &config.task {
        shardfleet_checkpoint::Task::Generate(_) => return Ok(Task::Generate),
        shardfleet_checkpoint::Task::Image(spec) => {
            let dir = checkpoint.dir.join(CLIP_TOKENIZER);
            return Ok(Task::Image(Pipeline {
                clip_tokenizer: tokio::task::spawn_blocking(move || Tokenizer::load(&dir)).await??,
                clip_positions: spec.clip.positions,
                token_pixels: spec.token_pixels(),
                takes_guidance: spec.transformer.guidance,
            }));
        }
        shardfleet_checkpoint::Task::Encode(encoder) => encoder,
    };
    Ok(match encoder.head.clone() {
        Head::Embedding(Embedding { normalize, prompts, default_prompt, .. }) => Task::Embed {
            dimensions: config.hidden_size,
            normalize,
            prompts,
            default_prompt,
            fills_masks: encoder.fills_masks,
        },
        Head::Labels { names, independent } => {
            let pair_prompt = encoder.pair_prompt.map(|it| PairPrompt { parts: it.parts, instruction: it.instruction });
            Task::Label { names, independent, pair_prompt }
        }
        Head::TokenLabels(names) => Task::TokenLabels(names),
    })
}

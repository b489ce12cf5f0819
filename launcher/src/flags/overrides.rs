//! The flags that replace what a model's files say. They are read into one value, [`Overrides`].

use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::Args;
use serde_json::{Map, Value, json};
use shardfleet_checkpoint::{Overrides, Source};
use shardfleet_router::GenerationDefaults;

use super::parse::json_object;

type Object = Map<String, Value>;

#[derive(Args, Default, Clone)]
#[command(next_help_heading = "In place of the model's own settings")]
pub struct OverrideArgs {
    /// Keys that replace those of config.json
    #[arg(long, env = "SHARDFLEET_HF_OVERRIDES", value_parser = json_object, value_name = "JSON")]
    hf_overrides: Option<Object>,
    /// Replaces `rope_scaling` in config.json. TGI's `linear`, with --rope-factor, works too
    #[arg(long, env = "ROPE_SCALING", value_parser = rope_scaling, value_name = "JSON")]
    rope_scaling: Option<Object>,
    /// TGI's factor of --rope-scaling
    #[arg(long, env = "ROPE_FACTOR", hide = true)]
    rope_factor: Option<String>,
    /// vLLM's older way to replace `rope_theta`
    #[arg(long, hide = true)]
    rope_theta: Option<String>,
    /// A hub id or a folder that the tokenizer and its chat template come from
    #[arg(long, env = "SHARDFLEET_TOKENIZER", value_name = "MODEL")]
    tokenizer: Option<String>,
    /// The branch, tag or commit of the tokenizer [default: main, or the model's]
    #[arg(long, env = "SHARDFLEET_TOKENIZER_REVISION", value_name = "REVISION")]
    tokenizer_revision: Option<String>,
    /// A Jinja chat template: its file, or its text
    #[arg(long, env = "SHARDFLEET_CHAT_TEMPLATE", value_name = "FILE")]
    chat_template: Option<String>,
    /// Template variables, such as {"enable_thinking": false}; a request's `chat_template_kwargs` win
    #[arg(long, env = "SHARDFLEET_DEFAULT_CHAT_TEMPLATE_KWARGS", value_parser = template_variables, value_name = "JSON")]
    default_chat_template_kwargs: Option<Object>,
    /// Where sampling defaults come from: auto is the model's generation_config.json, vllm is none, or give a folder with such a file [default: auto]
    #[arg(long, env = "SHARDFLEET_GENERATION_CONFIG", value_name = "SOURCE")]
    generation_config: Option<String>,
    /// Merged over those defaults, such as {"temperature": 0}; its `max_new_tokens` limits every reply
    #[arg(long, env = "SHARDFLEET_OVERRIDE_GENERATION_CONFIG", value_parser = generation, value_name = "JSON")]
    override_generation_config: Option<Object>,
}

impl OverrideArgs {
    /// Reads the files that the flags name. `model` is absent in a router that serves whatever shards register.
    pub fn read(&self, model: Option<&Source>) -> Result<Overrides> {
        let folder = given(&self.generation_config).filter(|source| !source.eq_ignore_ascii_case("auto"));
        let mut generation = match folder.filter(|source| !source.eq_ignore_ascii_case("vllm")) {
            Some(dir) => Overrides::read_generation(Path::new(dir))
                .context("--generation-config takes auto, vllm, or a folder that holds generation_config.json")?,
            None => Object::new(),
        };
        generation.extend(self.override_generation_config.clone().unwrap_or_default());
        Ok(Overrides {
            config: self.config()?,
            tokenizer: self.tokenizer(model)?,
            chat_template: given(&self.chat_template).map(shardfleet_tokenizer::read_template).transpose()?,
            template_variables: self.default_chat_template_kwargs.clone().unwrap_or_default(),
            ignore_generation_config: folder.is_some(),
            generation,
            ..Overrides::default()
        })
    }

    fn config(&self) -> Result<Object> {
        let number = |flag, text: &str| {
            let number = text.trim().parse().ok().filter(|number: &f64| *number > 0.0 && number.is_finite());
            number.with_context(|| format!("{flag} must be a number above 0"))
        };
        let mut scaling = self.rope_scaling.clone().unwrap_or_default();
        if let Some(factor) = given(&self.rope_factor) {
            ensure!(!scaling.contains_key("factor"), "--rope-scaling has a `factor`: drop --rope-factor");
            if scaling.is_empty() {
                scaling.insert("rope_type".into(), "linear".into());
            }
            scaling.insert("factor".into(), number("--rope-factor", factor)?.into());
        }
        let mut config = self.hf_overrides.clone().unwrap_or_default();
        if !scaling.is_empty() {
            let is_alone = !config.contains_key("rope_scaling") && !config.contains_key("rope_parameters");
            ensure!(is_alone, "--rope-scaling and --hf-overrides both set RoPE's scaling: drop one");
            config.insert("rope_scaling".into(), scaling.into());
        }
        if let Some(theta) = given(&self.rope_theta) {
            let earlier = config.insert("rope_theta".into(), number("--rope-theta", theta)?.into());
            ensure!(earlier.is_none(), "--rope-theta and --hf-overrides both set `rope_theta`: drop one");
        }
        Ok(config)
    }

    /// `None` is the model's own, which launch lines often name again.
    fn tokenizer(&self, model: Option<&Source>) -> Result<Option<Source>> {
        let revision = given(&self.tokenizer_revision).map(String::from);
        let model_id = match (given(&self.tokenizer), model) {
            (Some(id), _) if model.is_none_or(|model| model.model_id != id) => id.to_owned(),
            (_, Some(model)) if revision.is_some() && revision != model.revision => model.model_id.clone(),
            (None, None) if revision.is_some() => bail!("--tokenizer-revision needs --tokenizer"),
            _ => return Ok(None),
        };
        Ok(Some(Source { model_id, revision }))
    }
}

/// Deployment templates often set a variable to nothing.
fn given(value: &Option<String>) -> Option<&str> {
    value.as_deref().filter(|value| !value.is_empty())
}

fn rope_scaling(text: &str) -> Result<Object, String> {
    match text.to_lowercase().as_str() {
        "linear" => json_object(&json!({"rope_type": "linear"}).to_string()),
        "dynamic" => {
            Err("dynamic scaling would spoil the keys that are already cached: give linear, or yarn as JSON".into())
        }
        _ => json_object(text),
    }
}

fn template_variables(text: &str) -> Result<Object, String> {
    let variables = json_object(text)?;
    match ["messages", "tools", "add_generation_prompt"].into_iter().find(|name| variables.contains_key(*name)) {
        Some(name) => Err(format!("`{name}` is a field of each request, and not a template variable")),
        None => Ok(variables),
    }
}

fn generation(text: &str) -> Result<Object> {
    let config = json_object(text).map_err(|error| anyhow!(error))?;
    let known: Vec<_> = Overrides::generation_keys().collect();
    let unknown: Vec<_> = config.keys().filter(|key| !known.contains(&key.as_str())).collect();
    ensure!(unknown.is_empty(), "{unknown:?} cannot be set: only {} can", known.join(", "));
    GenerationDefaults::new(config.clone(), Object::new()).map_err(|error| anyhow!(error))?;
    Ok(config)
}

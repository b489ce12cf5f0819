//! The files that sentence-transformers saves beside a model: how it pools, its prompts, and its length.

use std::{collections::BTreeMap, path::Path};

use serde::Deserialize;
use serde_json::Value;

use crate::{
    Error,
    json::{self, Settings},
    weights::index::stays_inside,
};

const MODULES: &str = "modules.json";
const LENGTH: &str = "sentence_bert_config.json";
const PROMPTS: &str = "config_sentence_transformers.json";
const TOKENIZER: &str = "tokenizer_config.json";

/// The older spelling of each pooling mode, and the newer.
const MODES: [(&str, &str); 6] = [
    ("pooling_mode_cls_token", "cls"),
    ("pooling_mode_max_tokens", "max"),
    ("pooling_mode_mean_tokens", "mean"),
    ("pooling_mode_mean_sqrt_len_tokens", "mean_sqrt_len_tokens"),
    ("pooling_mode_weightedmean_tokens", "weightedmean"),
    ("pooling_mode_lasttoken", "lasttoken"),
];

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Embedding {
    pub pooling: Pooling,
    pub normalize: bool,
    /// Whether the checkpoint says how to pool. If not, it is the mean, as in sentence-transformers.
    pub is_stated: bool,
    /// Texts to put before an input, by name.
    pub prompts: BTreeMap<String, String>,
    pub default_prompt: Option<String>,
}

/// How the states of a text's tokens become one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Pooling {
    First,
    Last,
    #[default]
    Mean,
    Max,
}

/// One step of a sentence-transformers pipeline.
#[derive(Deserialize)]
struct Module {
    path: String,
    r#type: String,
}

impl Module {
    /// The class without its package, which has moved between releases.
    fn kind(&self) -> &str {
        let own = self.r#type.strip_prefix("sentence_transformers.");
        own.and_then(|path| path.rsplit('.').next()).unwrap_or(&self.r#type)
    }

    fn config_file(&self) -> Option<String> {
        stays_inside(&self.path).then(|| format!("{}/config.json", self.path))
    }
}

/// What `modules.json` makes of a model.
pub(crate) enum Modules {
    /// There is no such file, or it adds nothing.
    Unstated,
    Embedding(Embedding),
    /// A decoder's score is the logit of the second token less that of the first.
    LogitScore([u32; 2]),
}

fn modules(dir: &Path) -> Result<Vec<Module>, Error> {
    Ok(json::read_as(&dir.join(MODULES), "a JSON list of modules")?.unwrap_or_default())
}

impl Modules {
    pub fn read(dir: &Path) -> Result<Self, Error> {
        let modules = modules(dir)?;
        let kinds: Vec<&str> = modules.iter().map(Module::kind).collect();
        match kinds[..] {
            [] | ["Transformer"] => return Ok(Self::Unstated),
            ["Transformer", "Pooling" | "LogitScore"] | ["Transformer", "Pooling", "Normalize"] => {}
            _ => {
                let reason = format!("the modules {kinds:?} are not supported; Transformer, Pooling and Normalize are");
                return Err(Error::Unsupported { path: dir.join(MODULES), reason });
            }
        }
        let outside = format!("the path of {} must be a folder inside the model's", kinds[1]);
        let path = dir.join(modules[1].config_file().ok_or_else(|| Error::file(&dir.join(MODULES), outside))?);
        let absent = || Error::file(&path, "there is no such file, and modules.json calls for it: copy its folder too");
        let settings = Settings { path: &path, object: &json::read(&path)?.ok_or_else(absent)? };
        if kinds[1] == "Pooling" {
            return Embedding::read(dir, settings, kinds.len() == 3).map(Self::Embedding);
        }
        let token = |key| settings.get(key)?.ok_or_else(|| settings.missing(key));
        Ok(Self::LogitScore([token("false_token_id")?, token("true_token_id")?]))
    }

    /// The small files that the encoder in `dir` may have, as far as those already there tell.
    pub fn files(dir: &Path) -> Vec<String> {
        let modules = modules(dir).unwrap_or_default();
        let second = modules.iter().find(|module| ["Pooling", "LogitScore"].contains(&module.kind()));
        [MODULES, LENGTH, PROMPTS, TOKENIZER, "added_tokens.json"]
            .map(String::from)
            .into_iter()
            .chain(second.and_then(Module::config_file))
            .collect()
    }

    /// Newer releases of sentence-transformers keep the length with the tokenizer, where 1e30 stands for none.
    pub fn usual_tokens(dir: &Path) -> Result<Option<usize>, Error> {
        for (file, key) in [(LENGTH, "max_seq_length"), (TOKENIZER, "model_max_length")] {
            let path = dir.join(file);
            let settings = Settings { path: &path, object: &json::read(&path)?.unwrap_or_default() };
            match settings.get::<f64>(key)? {
                Some(..2.0) => return Err(settings.invalid(format!("{key} must be at least 2"))),
                Some(length) => return Ok(Some(length as usize)),
                None => {}
            }
        }
        Ok(None)
    }
}

impl Embedding {
    fn read(dir: &Path, pooling: Settings<'_>, normalize: bool) -> Result<Self, Error> {
        let path = dir.join(PROMPTS);
        let settings = Settings { path: &path, object: &json::read(&path)?.unwrap_or_default() };
        let prompts: BTreeMap<String, String> = settings.get("prompts")?.unwrap_or_default();
        let default_prompt: Option<String> = settings.get("default_prompt_name")?;
        if let Some(name) = default_prompt.as_ref().filter(|name| !prompts.contains_key(*name)) {
            return Err(settings.invalid(format!("default_prompt_name {name:?} is not among the prompts")));
        }
        if pooling.get("include_prompt")? == Some(false) && prompts.values().any(|prompt| !prompt.is_empty()) {
            return Err(pooling.unsupported("include_prompt false is not supported; only true is".into()));
        }
        Ok(Self { pooling: Pooling::read(pooling)?, normalize, is_stated: true, prompts, default_prompt })
    }
}

impl Pooling {
    fn read(settings: Settings<'_>) -> Result<Self, Error> {
        const KEY: &str = "pooling_mode";
        let is_on = |(key, _): &(&str, &str)| settings.raw(key).is_some_and(|value| value == true);
        let modes: Vec<&str> = match settings.raw(KEY) {
            Some(Value::String(mode)) => vec![mode],
            Some(_) => settings.get(KEY)?.unwrap_or_default(),
            None => MODES.into_iter().filter(is_on).map(|(_, mode)| mode).collect(),
        };
        match modes[..] {
            [] | ["mean"] => Ok(Self::Mean),
            ["cls"] => Ok(Self::First),
            ["max"] => Ok(Self::Max),
            ["lasttoken"] => Ok(Self::Last),
            _ => Err(settings
                .unsupported(format!("pooling by {modes:?} is not supported; one of mean, cls, max and lasttoken is"))),
        }
    }
}

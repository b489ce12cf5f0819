//! `adapter_config.json`: the rank and the scale of each module, and the options that are refused.

use std::path::{Path, PathBuf};

use regex::RegexSet;
use serde_json::Value;

use super::CONFIG_FILE;
use crate::{
    Error,
    json::{self, Settings},
};

/// Keys that are read here, or that say only how the adapter was trained or which tensors it has. Any other must be
/// off, so that an option that PEFT gains later is refused too.
const UNDERSTOOD: [&str; 24] = [
    "alpha_pattern",
    "auto_mapping",
    "base_model_name_or_path",
    "ensure_weight_tying",
    "eva_config",
    "exclude_modules",
    "fan_in_fan_out",
    "inference_mode",
    "init_lora_weights",
    "layers_pattern",
    "layers_to_transform",
    "lora_alpha",
    "lora_dropout",
    "megatron_core",
    "merge_weights",
    "peft_type",
    "peft_version",
    "qalora_group_size",
    "r",
    "rank_pattern",
    "revision",
    "target_modules",
    "task_type",
    "use_rslora",
];
/// The other ways to start, such as PiSSA, also change the base model's weights.
const PLAIN_STARTS: [&str; 3] = ["gaussian", "eva", "orthogonal"];
const MERGE: &str = "merge this adapter into its model with PEFT's merge_and_unload(), and serve the result";

pub(super) struct AdapterConfig {
    pub path: PathBuf,
    rank: PerModule,
    alpha: PerModule,
    rank_stabilised: bool,
}

/// A number, and others for the modules whose names match a pattern.
struct PerModule {
    usual: f64,
    patterns: RegexSet,
    values: Vec<f64>,
}

impl AdapterConfig {
    pub fn read(dir: &Path) -> Result<Self, Error> {
        let path = dir.join(CONFIG_FILE);
        let absent =
            || Error::file(&path, "there is no such file: give the folder that PEFT's save_pretrained() wrote");
        let object = json::read(&path)?.ok_or_else(absent)?;
        let settings = Settings { path: &path, object: &object };
        let refuse = |key: &str| {
            let value: String = object[key].to_string().chars().take(80).collect();
            Err(settings.unsupported(format!("{key} is {value}, which is not supported: {MERGE}")))
        };
        if !settings.get::<&str>("peft_type")?.is_none_or(|kind| kind.eq_ignore_ascii_case("lora")) {
            return refuse("peft_type");
        }
        let start = settings.raw("init_lora_weights").and_then(Value::as_str);
        if start.is_some_and(|start| !PLAIN_STARTS.contains(&&*start.to_lowercase())) {
            return refuse("init_lora_weights");
        }
        if let Some((key, _)) = object.iter().find(|(key, value)| !UNDERSTOOD.contains(&&***key) && is_on(value)) {
            return refuse(key);
        }
        Ok(Self {
            rank: PerModule::read(settings, "r", "rank_pattern")?,
            alpha: PerModule::read(settings, "lora_alpha", "alpha_pattern")?,
            rank_stabilised: settings.get("use_rslora")?.unwrap_or(false),
            path,
        })
    }

    pub fn rank(&self, module: &str) -> f64 {
        self.rank.of(module)
    }

    pub fn scale(&self, module: &str) -> f32 {
        let rank = self.rank(module);
        (self.alpha.of(module) / if self.rank_stabilised { rank.sqrt() } else { rank }) as f32
    }
}

fn is_on(value: &Value) -> bool {
    match value {
        Value::Null => false,
        Value::Bool(is_on) => *is_on,
        Value::Number(_) => true,
        Value::String(text) => !["", "none"].contains(&&**text),
        Value::Array(items) => !items.is_empty(),
        Value::Object(fields) => !fields.is_empty(),
    }
}

impl PerModule {
    fn read(settings: Settings<'_>, key: &str, patterns_key: &str) -> Result<Self, Error> {
        /// PEFT's, for both the rank and alpha.
        const DEFAULT: f64 = 8.0;
        let (mut patterns, mut values) = (Vec::new(), Vec::new());
        if let Some(nested) = settings.nested(patterns_key)? {
            for pattern in nested.object.keys() {
                values.push(nested.get(pattern)?.ok_or_else(|| nested.missing(pattern))?);
                patterns.push(format!(r"^(.*\.)?({pattern})$"));
            }
        }
        let patterns = RegexSet::new(patterns).map_err(|error| settings.invalid(format!("{patterns_key}: {error}")))?;
        Ok(Self { usual: settings.get(key)?.unwrap_or(DEFAULT), patterns, values })
    }

    /// The first pattern in the file's order wins.
    fn of(&self, module: &str) -> f64 {
        self.patterns.matches(module).iter().next().map_or(self.usual, |first| self.values[first])
    }
}

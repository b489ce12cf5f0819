//! `config.json`: the shape of a Llama model. A setting that would change the arithmetic is honoured or refused.

use std::path::Path;

use serde_json::Value;

use crate::{
    DType, Error, Rope, Weights,
    json::{self, Settings},
};

/// Architectures, with their `model_type`, whose matrices are Llama's. Only the first can be served.
const LLAMA_SHAPED: [(&str, &str); 7] = [
    ("LlamaForCausalLM", "llama"),
    ("MistralForCausalLM", "mistral"),
    ("Qwen2ForCausalLM", "qwen2"),
    ("Qwen3ForCausalLM", "qwen3"),
    ("Phi3ForCausalLM", "phi3"),
    ("GlmForCausalLM", "glm"),
    ("Glm4ForCausalLM", "glm4"),
];

// Far above any real model, and low enough that no size in bytes overflows.
const MAX_WIDTH: usize = 1 << 20;
const MAX_COUNT: usize = 1 << 11;
const MAX_TOKENS: usize = 1 << 26;

/// What the forward pass and the memory plan need to know of a model.
#[derive(Clone, Debug, PartialEq)]
pub struct ModelConfig {
    pub vocab_size: usize,
    pub hidden_size: usize,
    pub intermediate_size: usize,
    pub num_layers: usize,
    pub num_heads: usize,
    pub num_kv_heads: usize,
    pub head_dim: usize,
    pub max_position_embeddings: usize,
    pub rms_norm_eps: f32,
    pub tie_word_embeddings: bool,
    /// The precision that the config claims; see [`Self::weight_dtype`].
    pub dtype: Option<DType>,
    /// Those of `config.json` and `generation_config.json` together, in rising order.
    pub end_tokens: Vec<u32>,
    pub rope: Rope,
    /// Why the model can be planned but not served. Only [`Self::load_for_planning`] sets it.
    pub unservable: Option<String>,
}

impl ModelConfig {
    /// Reads the configuration of a model that can be served.
    pub fn load(dir: &Path) -> Result<Self, Error> {
        let config = Self::load_for_planning(dir)?;
        match config.unservable {
            Some(reason) => Err(Error::Unsupported { path: dir.join("config.json"), reason }),
            None => Ok(config),
        }
    }

    /// Also reads a model that has Llama's matrices but cannot be served, and says why in `unservable`.
    pub fn load_for_planning(dir: &Path) -> Result<Self, Error> {
        let path = dir.join("config.json");
        let object = json::read(&path)?.ok_or_else(|| Error::file(&path, missing_config(dir)))?;
        let mut config = Self::read(Settings { path: &path, object: &object })?;

        let path = dir.join("generation_config.json");
        if let Some(object) = json::read(&path)? {
            config.end_tokens.extend(end_tokens(Settings { path: &path, object: &object })?);
        }
        // Some checkpoints name an end token that the model has no row for, and so can never give.
        config.end_tokens.retain(|&id| (id as usize) < config.vocab_size);
        config.end_tokens.sort_unstable();
        config.end_tokens.dedup();
        Ok(config)
    }

    fn read(settings: Settings<'_>) -> Result<Self, Error> {
        let mut obstacles = Vec::from_iter(foreign_architecture(settings)?);
        obstacles.extend(unimplemented_settings(settings));
        let size = |key, most, default: Option<usize>| match settings.get::<usize>(key)?.or(default) {
            Some(size) if (1..=most).contains(&size) => Ok(size),
            Some(size) => Err(settings.invalid(format!("{key} must be from 1 to {most}, not {size}"))),
            None => Err(settings.missing(key)),
        };
        let hidden_size = size("hidden_size", MAX_WIDTH, None)?;
        let num_heads = size("num_attention_heads", MAX_COUNT, None)?;
        let num_kv_heads = size("num_key_value_heads", MAX_COUNT, Some(num_heads))?;
        let head_dim = size("head_dim", MAX_COUNT, Some(hidden_size / num_heads))?;
        let max_position_embeddings = size("max_position_embeddings", MAX_TOKENS, Some(2048))?;
        if max_position_embeddings < 2 {
            return Err(settings.invalid("max_position_embeddings must leave room for a prompt and a reply".into()));
        }
        if !num_heads.is_multiple_of(num_kv_heads) {
            return Err(settings.invalid(format!(
                "num_attention_heads ({num_heads}) must be a multiple of num_key_value_heads ({num_kv_heads})"
            )));
        }
        if !head_dim.is_multiple_of(2) {
            return Err(settings.invalid(format!("head_dim ({head_dim}) must be even, since RoPE rotates pairs")));
        }
        let rope = match Rope::read(settings, max_position_embeddings) {
            Err(Error::Unsupported { reason, .. }) => {
                obstacles.push(reason);
                Rope::default()
            }
            read => read?,
        };
        let dtype = settings.get::<&str>("dtype")?.or(settings.get("torch_dtype")?).filter(|&name| name != "auto");
        Ok(Self {
            vocab_size: size("vocab_size", MAX_TOKENS, None)?,
            hidden_size,
            intermediate_size: size("intermediate_size", MAX_WIDTH, None)?,
            num_layers: size("num_hidden_layers", MAX_COUNT, None)?,
            num_heads,
            num_kv_heads,
            head_dim,
            max_position_embeddings,
            rms_norm_eps: settings.positive("rms_norm_eps")?.unwrap_or(1e-6) as f32,
            tie_word_embeddings: settings.get("tie_word_embeddings")?.unwrap_or(false),
            dtype: dtype.map(str::parse).transpose().map_err(|reason| settings.unsupported(reason))?,
            end_tokens: end_tokens(settings)?,
            rope,
            unservable: (!obstacles.is_empty()).then(|| obstacles.join(". Also, ")),
        })
    }

    /// Identifies everything that decides the arithmetic, however the files spell it and wherever they lie.
    pub fn fingerprint(&self, dtype: DType) -> String {
        let shape = [
            self.vocab_size,
            self.hidden_size,
            self.intermediate_size,
            self.num_layers,
            self.num_heads,
            self.num_kv_heads,
            self.head_dim,
            self.max_position_embeddings,
            self.tie_word_embeddings.into(),
        ];
        let description = format!("llama {shape:?} {} {:?} {dtype}", self.rms_norm_eps, self.rope);
        let digest = ring::digest::digest(&ring::digest::SHA256, description.as_bytes());
        digest.as_ref()[..8].iter().map(|byte| format!("{byte:02x}")).collect()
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
        "there is no such file, and LoRA adapters are not supported: merge the adapter into its base model"
    } else {
        "there is no such file: give the folder that holds config.json, tokenizer.json and the safetensors weights"
    }
}

/// Why an architecture with Llama's matrices cannot be served. Any other is an error.
fn foreign_architecture(settings: Settings<'_>) -> Result<Option<String>, Error> {
    let architecture = settings.get::<Vec<&str>>("architectures")?.and_then(|names| names.first().copied());
    let name = architecture.or(settings.get("model_type")?).ok_or_else(|| settings.missing("architectures"))?;
    let reason = format!("the architecture {name} is not supported; {} is", LLAMA_SHAPED[0].0);
    // The first Llama conversions wrote LLaMAForCausalLM.
    match LLAMA_SHAPED.iter().position(|(class, kind)| name.eq_ignore_ascii_case(class) || name == *kind) {
        Some(0) => Ok(None),
        Some(_) => Ok(Some(reason)),
        None => Err(settings.unsupported(reason)),
    }
}

fn unimplemented_settings(settings: Settings<'_>) -> Vec<String> {
    let mut found = Vec::new();
    for key in ["attention_bias", "mlp_bias", "bias", "rope_interleaved"] {
        if let Some(value) = settings.raw(key).filter(|&value| value != false) {
            found.push(format!("{key} {value} is not supported"));
        }
    }
    if let Some(name) = settings.raw("hidden_act").filter(|&name| name != "silu" && name != "swish") {
        found.push(format!("hidden_act {name} is not supported; only \"silu\" is"));
    }
    for key in ["quantization_config", "quantization", "compression_config"] {
        if let Some(value) = settings.raw(key) {
            let method = value["quant_method"].as_str().unwrap_or("unnamed method");
            found.push(format!("{key} ({method}) is not supported; only unquantised weights are"));
        }
    }
    let number = |key| settings.raw(key).and_then(Value::as_u64);
    if let Some(window) = number("sliding_window")
        && settings.raw("use_sliding_window").is_none_or(|used| used != false)
        && number("max_position_embeddings").is_none_or(|context| window < context)
    {
        found.push(format!("sliding_window {window} is not supported"));
    }
    found
}

fn end_tokens(settings: Settings<'_>) -> Result<Vec<u32>, Error> {
    let ids: Vec<i64> = match settings.raw("eos_token_id") {
        Some(Value::Array(_)) => settings.get("eos_token_id")?.unwrap_or_default(),
        _ => Vec::from_iter(settings.get::<i64>("eos_token_id")?),
    };
    // Old conversions write -1 for none.
    Ok(ids.into_iter().filter_map(|id| id.try_into().ok()).collect())
}

//! `config.json`: the shape of a model. A setting that would change the arithmetic is honoured or refused.

mod block;
mod encoder;
mod family;
pub(crate) mod quantization;
mod rope;

use std::path::Path;

use serde_json::Value;

use crate::{
    DType, Error, Weights,
    json::{self, Settings},
};
pub use block::{Block, Mlp};
pub use encoder::{Embedding, EncoderConfig, Head, Pooling};
pub use family::Family;
pub use quantization::{Method, Packing, Quantization, Quantize, ZeroPoints};
pub use rope::{Rope, RopeScaling};

// Far above any real model, and low enough that no size in bytes overflows.
const MAX_WIDTH: usize = 1 << 20;
const MAX_COUNT: usize = 1 << 11;
const MAX_TOKENS: usize = 1 << 26;

/// What the forward pass and the memory plan need to know of a model.
#[derive(Clone, Debug, PartialEq)]
pub struct ModelConfig {
    pub family: Family,
    pub vocab_size: usize,
    pub hidden_size: usize,
    pub intermediate_size: usize,
    pub num_layers: usize,
    pub num_heads: usize,
    pub num_kv_heads: usize,
    pub head_dim: usize,
    /// The context. Yarn may stretch it beyond the setting of this name, and RoBERTa skips its first positions.
    pub max_position_embeddings: usize,
    pub block: Block,
    /// For each layer, how many keys a query sees, its own included. `None` is no limit.
    pub windows: Vec<Option<usize>>,
    pub norm_epsilon: f32,
    pub tie_word_embeddings: bool,
    /// The precision that the config claims; see [`Self::weight_dtype`].
    pub dtype: Option<DType>,
    /// Those of `config.json` and `generation_config.json` together, in rising order.
    pub end_tokens: Vec<u32>,
    pub rope: Rope,
    /// The checkpoint's own, or else what [`Self::quantized`] has asked for.
    pub quantization: Option<Quantization>,
    /// Present if the model gives one row for a whole text, instead of generating.
    pub encoder: Option<EncoderConfig>,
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

    /// Also reads a model of a known family that cannot be served, and says why in `unservable`.
    pub fn load_for_planning(dir: &Path) -> Result<Self, Error> {
        let path = dir.join("config.json");
        let object = json::read(&path)?.ok_or_else(|| Error::file(&path, missing_config(dir)))?;
        let mut config = Self::read(Settings { path: &path, object: &object }, dir)?;
        // transformers would apply it, so serving the weights beside it would be another model.
        let path = dir.join("adapter_config.json");
        if path.exists() {
            let reason = "LoRA adapters are not supported: merge it into the model, or move it away to serve the base";
            return Err(Error::Unsupported { path, reason: reason.into() });
        }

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

    fn read(settings: Settings<'_>, dir: &Path) -> Result<Self, Error> {
        let family = Family::of(settings)?;
        let (keys, defaults, mut obstacles) = (family.keys(), family.defaults(), Vec::new());
        let block = Block::read(settings, family, &mut obstacles)?;
        let size = |key, most, default: Option<usize>| match settings.get::<usize>(key)?.or(default) {
            Some(size) if (1..=most).contains(&size) => Ok(size),
            Some(size) => Err(settings.invalid(format!("{key} must be from 1 to {most}, not {size}"))),
            None => Err(settings.missing(key)),
        };
        // To transformers a null means "work it out", and only an absent key means the family's value.
        let assumed = |key, default: Option<usize>| default.filter(|_| !settings.object.contains_key(key));
        let hidden_size = size(keys.hidden, MAX_WIDTH, None)?;
        let num_layers = size(keys.layers, MAX_COUNT, None)?;
        let num_heads = size(keys.heads, MAX_COUNT, None)?;
        let num_kv_heads =
            size(keys.kv_heads, MAX_COUNT, assumed(keys.kv_heads, defaults.kv_heads).or(Some(num_heads)))?;
        let head_dim = assumed(keys.head_dim, defaults.head_dim).unwrap_or(hidden_size / num_heads);
        let head_dim = size(keys.head_dim, MAX_COUNT, Some(head_dim))?;
        let context = size(keys.context, MAX_TOKENS, Some(defaults.context))?;
        if context < 2 {
            return Err(settings.invalid(format!("{} must leave room for a prompt and a reply", keys.context)));
        }
        if !num_heads.is_multiple_of(num_kv_heads) {
            return Err(settings.invalid(format!(
                "{} ({num_heads}) must be a multiple of {} ({num_kv_heads})",
                keys.heads, keys.kv_heads
            )));
        }
        if !head_dim.is_multiple_of(2) && !family.is_encoder() {
            return Err(settings.invalid(format!("{} ({head_dim}) must be even", keys.head_dim)));
        }
        let rope = match Rope::read(settings, family, head_dim, context) {
            Err(Error::Unsupported { reason, .. }) => {
                obstacles.push(reason);
                Rope::plain(head_dim)
            }
            read => read?,
        };
        let packing = match Packing::find(settings, dir) {
            Err(Error::Unsupported { reason, .. }) => {
                obstacles.push(reason);
                None
            }
            found => found?,
        };
        let encoder = family.is_encoder().then(|| EncoderConfig::read(settings, family, context, dir)).transpose()?;
        let context = context - encoder.as_ref().map_or(0, |encoder| encoder.first_position);
        let context = context.max(rope.stretched_context().min(MAX_TOKENS));
        let windows = block::windows(settings, family, (num_layers, context), &mut obstacles)?;
        let dtype = settings.get::<&str>("dtype")?.or(settings.get("torch_dtype")?).filter(|&name| name != "auto");
        let is_gpt2 = family == Family::Gpt2;
        Ok(Self {
            family,
            vocab_size: size(keys.vocab, MAX_TOKENS, None)?,
            hidden_size,
            intermediate_size: size(keys.intermediate, MAX_WIDTH, is_gpt2.then_some(4 * hidden_size))?,
            num_layers,
            num_heads,
            num_kv_heads,
            head_dim,
            max_position_embeddings: context,
            block,
            windows,
            norm_epsilon: settings.positive(keys.epsilon)?.unwrap_or(defaults.epsilon) as f32,
            tie_word_embeddings: settings.get("tie_word_embeddings")?.unwrap_or(is_gpt2),
            dtype: dtype.map(str::parse).transpose().map_err(|reason| settings.unsupported(reason))?,
            end_tokens: end_tokens(settings)?,
            rope,
            quantization: packing.map(Quantization::Packed),
            encoder,
            unservable: (!obstacles.is_empty()).then(|| obstacles.join(". Also, ")),
        })
    }

    /// The same model with its weights rounded while they load, unless the checkpoint has its own integers.
    pub fn quantized(&self, mode: Quantize) -> Option<Self> {
        self.packing().is_none().then(|| Self { quantization: Some(Quantization::OnLoad(mode)), ..self.clone() })
    }

    /// What the weights are rounded to while they load.
    pub fn quantize(&self) -> Option<Quantize> {
        if let Some(Quantization::OnLoad(mode)) = self.quantization { Some(mode) } else { None }
    }

    /// How the checkpoint has packed its weights.
    pub fn packing(&self) -> Option<Packing> {
        if let Some(Quantization::Packed(packing)) = self.quantization { Some(packing) } else { None }
    }

    /// Whether positions come from a table that is added to the embedding, instead of from RoPE.
    pub fn has_position_table(&self) -> bool {
        self.rope.columns == 0
    }

    /// What the model is for: "generate", "embed", "classify" or "rerank".
    pub fn task(&self) -> &'static str {
        match self.encoder.as_ref().map(|encoder| &encoder.head) {
            None => "generate",
            Some(Head::Embedding(_)) => "embed",
            Some(Head::Labels { names, .. }) if names.len() == 1 => "rerank",
            Some(Head::Labels { .. }) => "classify",
        }
    }

    /// The width of the row that an encoder gives for a text, or 0 for a model that generates.
    pub fn row_width(&self) -> usize {
        match self.encoder.as_ref().map(|encoder| &encoder.head) {
            None => 0,
            Some(Head::Embedding(_)) => self.hidden_size,
            Some(Head::Labels { names, .. }) => names.len(),
        }
    }

    /// The layers whose keys and values exist at once. An encoder's are scratch, which each layer overwrites.
    pub fn kv_layers(&self) -> usize {
        if self.encoder.is_some() { 1 } else { self.num_layers }
    }

    /// Identifies every setting that decides the arithmetic, however the files spell it and wherever they lie.
    pub fn fingerprint(&self, dtype: DType) -> String {
        let arithmetic = Self { dtype: Some(dtype), end_tokens: Vec::new(), ..self.clone() };
        crate::short_digest(ring::digest::digest(&ring::digest::SHA256, format!("{arithmetic:?}").as_bytes()))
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
    } else if dir.read_dir().into_iter().flatten().flatten().any(|it| it.path().extension() == Some("gguf".as_ref())) {
        "there is no such file, and GGUF is not supported: serve the safetensors model, with --quantize if need be"
    } else {
        "there is no such file: give the folder that holds config.json, tokenizer.json and the safetensors weights"
    }
}

fn end_tokens(settings: Settings<'_>) -> Result<Vec<u32>, Error> {
    let ids: Vec<i64> = match settings.raw("eos_token_id") {
        Some(Value::Array(_)) => settings.get("eos_token_id")?.unwrap_or_default(),
        _ => Vec::from_iter(settings.get::<i64>("eos_token_id")?),
    };
    // Old conversions write -1 for none.
    Ok(ids.into_iter().filter_map(|id| id.try_into().ok()).collect())
}

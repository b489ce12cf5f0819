//! Reads the settings that families have in common, under each family's own keys and defaults.

use std::{
    cell::{Cell, RefCell},
    ops::Deref,
    path::Path,
};

use serde_json::Value;

use super::{
    Classes, Family,
    layer_kinds::{LayerKind, WindowSchema},
};
use crate::{
    Error, Overrides,
    config::{
        Activation, AttentionSpec, DenseMlpSpec, LayerSpec, MixerSpec, MlpSpec, ModelConfig, ModelNames, NormKind,
        NormSpec, Projections, Quantization, ResidualSpec, Rope, RopeSchema, Task, Vision,
    },
    json::{Object, Settings},
};

// Far above any real model, and low enough that no size in bytes overflows.
pub const MAX_WIDTH: usize = 1 << 20;
pub const MAX_COUNT: usize = 1 << 11;
const MAX_TOKENS: usize = 1 << 26;

/// How a family spells the common settings, and what transformers takes for those that a config leaves out.
pub struct Schema {
    pub keys: Keys,
    /// With `None` the config must give it, as it must the next.
    pub vocab: Option<usize>,
    pub heads: Option<usize>,
    /// `None` is one for each query head.
    pub kv_heads: Option<usize>,
    /// `None` is the hidden size over the heads.
    pub head_dim: Option<usize>,
    /// The MLP's width in hidden sizes. With `None` the config must give it.
    pub mlp_ratio: Option<usize>,
    pub context: usize,
    pub epsilon: f64,
    pub tie_word_embeddings: bool,
    pub norm: NormKind,
    /// If it is gated, it is the only one allowed. If not, the config may name any other without a gate.
    pub activation: Activation,
    /// `None` where positions come from a table.
    pub rope: Option<RopeSchema>,
    pub windows: WindowSchema,
    /// Switches that are implemented in one position only: each with that position, and the one it has if left out.
    pub fixed_switches: &'static [(&'static str, bool, bool)],
}

pub struct Keys {
    pub vocab: &'static str,
    pub hidden: &'static str,
    pub intermediate: &'static str,
    pub layers: &'static str,
    pub heads: &'static str,
    pub kv_heads: &'static str,
    pub head_dim: &'static str,
    pub context: &'static str,
    pub epsilon: &'static str,
    pub activation: &'static str,
}

impl Keys {
    pub const USUAL: Self = Self {
        vocab: "vocab_size",
        hidden: "hidden_size",
        intermediate: "intermediate_size",
        layers: "num_hidden_layers",
        heads: "num_attention_heads",
        kv_heads: "num_key_value_heads",
        head_dim: "head_dim",
        context: "max_position_embeddings",
        epsilon: "rms_norm_eps",
        activation: "hidden_act",
    };
}

/// The common settings of one model.
pub struct Shape {
    pub vocab_size: usize,
    pub hidden_size: usize,
    pub intermediate_size: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    pub context: usize,
    pub activation: Activation,
    pub rope: Rope,
    /// One for each layer.
    pub kinds: Vec<LayerKind>,
    /// That of the sliding layers. A window as long as the context is none.
    pub window: Option<usize>,
    /// Whether kinds of layer take turns in this family.
    alternates: bool,
    norm: (NormKind, f32),
    tie_word_embeddings: bool,
    pub quantization: Option<Quantization>,
}

impl Shape {
    /// A norm of the model's usual kind and epsilon.
    pub fn norm(&self, name: &'static str) -> NormSpec {
        NormSpec { name, kind: self.norm.0, epsilon: self.norm.1 }
    }

    /// Attention with these modules, and with no biases, norms or window.
    pub fn attention(&self, qkv: Projections, output: &'static str) -> AttentionSpec {
        AttentionSpec {
            heads: self.heads,
            kv_heads: self.kv_heads,
            head_dim: self.head_dim,
            window: None,
            scale: None,
            rope: self.rope.clone(),
            qkv,
            qkv_bias: false,
            qk_norms: None,
            value_norm: false,
            kv_source: None,
            sinks: None,
            output_gate: false,
            output,
            output_bias: false,
        }
    }

    /// An MLP with these modules, and with no biases.
    pub fn mlp(&self, input: Projections, output: &'static str) -> DenseMlpSpec {
        DenseMlpSpec {
            intermediate_size: self.intermediate_size,
            activation: self.activation,
            input,
            output,
            bias: false,
        }
    }

    /// Those of attention and of the MLP, each with one of these norms and nothing else.
    pub fn residuals(&self, norms: [&'static str; 2]) -> [ResidualSpec; 2] {
        norms.map(|name| ResidualSpec { norm: self.norm(name), output_norm: None, scale: 1.0 })
    }

    /// Layers that differ only in their windows.
    pub fn layers(&self, attention: AttentionSpec, mlp: DenseMlpSpec, residuals: [ResidualSpec; 2]) -> Vec<LayerSpec> {
        self.layers_with(attention, |_| MlpSpec::Dense(mlp), residuals)
    }

    /// The same, with the MLP that `mlp` gives for each layer's index.
    pub fn layers_with(
        &self,
        attention: AttentionSpec,
        mlp: impl Fn(usize) -> MlpSpec,
        residuals: [ResidualSpec; 2],
    ) -> Vec<LayerSpec> {
        let layer = |(index, &kind)| LayerSpec {
            mixer: MixerSpec::Attention(AttentionSpec {
                window: self.window.filter(|_| kind == LayerKind::Sliding),
                ..attention.clone()
            }),
            mixer_residual: residuals[0],
            mlp: mlp(index),
            mlp_residual: residuals[1],
            input: None,
            scalar: None,
        };
        self.kinds.iter().enumerate().map(layer).collect()
    }
}

/// A `config.json`. It derefs to [`Settings`], which reads any key with errors that name it.
pub(super) struct Reader<'a> {
    settings: Settings<'a>,
    family: &'static Family,
    /// The model's folder.
    pub dir: &'a Path,
    pub overrides: &'a Overrides,
    obstacles: RefCell<Vec<String>>,
    /// Whether the family has taken the settings of experts into account.
    pub knows_experts: Cell<bool>,
}

impl<'a> Deref for Reader<'a> {
    type Target = Settings<'a>;

    fn deref(&self) -> &Settings<'a> {
        &self.settings
    }
}

impl<'a> Reader<'a> {
    pub(super) fn new(
        settings: Settings<'a>,
        family: &'static Family,
        dir: &'a Path,
        overrides: &'a Overrides,
    ) -> Self {
        Self { settings, family, dir, overrides, obstacles: RefCell::default(), knows_experts: Cell::default() }
    }

    pub fn switch(&self, key: &str, default: bool) -> Result<bool, Error> {
        Ok(self.get(key)?.unwrap_or(default))
    }

    /// Notes a setting that is not implemented. The model can then be planned, but not served.
    pub fn refuse(&self, reason: String) {
        self.obstacles.borrow_mut().push(reason);
    }

    pub fn shape(&self, schema: &Schema) -> Result<Shape, Error> {
        for &(key, implemented, default) in schema.fixed_switches {
            if self.switch(key, default)? != implemented {
                self.refuse(format!("{key} {} is not supported; only {implemented} is", !implemented));
            }
        }
        let (keys, activation) = (&schema.keys, self.activation(schema)?);
        // To transformers a null means "work it out", and only an absent key means the family's value.
        let assumed = |key, default: Option<usize>| default.filter(|_| !self.object.contains_key(key));
        let hidden_size = self.size(keys.hidden, MAX_WIDTH, None)?;
        let layers = self.size(keys.layers, MAX_COUNT, None)?;
        let heads = self.size(keys.heads, MAX_COUNT, schema.heads)?;
        let kv_heads = self.size(keys.kv_heads, MAX_COUNT, assumed(keys.kv_heads, schema.kv_heads).or(Some(heads)))?;
        let head_dim = assumed(keys.head_dim, schema.head_dim).unwrap_or(hidden_size / heads);
        let head_dim = self.size(keys.head_dim, MAX_COUNT, Some(head_dim))?;
        let context = self.size(keys.context, MAX_TOKENS, Some(schema.context))?;
        if context < 2 {
            return Err(self.invalid(format!("{} must leave room for a prompt and a reply", keys.context)));
        }
        if !heads.is_multiple_of(kv_heads) {
            let fault = format!("{} ({heads}) must be a multiple of {} ({kv_heads})", keys.heads, keys.kv_heads);
            return Err(self.invalid(fault));
        }
        if !head_dim.is_multiple_of(2) && matches!(self.family.classes, Classes::Decoder(_)) {
            return Err(self.invalid(format!("{} ({head_dim}) must be even", keys.head_dim)));
        }
        let rope = match &schema.rope {
            Some(rope) => self.or_refuse(Rope::read(self.settings, rope, head_dim, context), Rope::plain(head_dim))?,
            None => Rope::plain(0),
        };
        let quantization = self.or_refuse(Quantization::find(self.settings, self.dir), None)?;
        let context = context.max(rope.stretched_context().min(MAX_TOKENS));
        let (kinds, window) = schema.windows.read(self.settings, (layers, context), |reason| self.refuse(reason))?;
        let usual_width = schema.mlp_ratio.map(|it| it * hidden_size);
        Ok(Shape {
            kinds,
            window,
            alternates: schema.windows.pattern.is_some(),
            vocab_size: self.size(keys.vocab, MAX_TOKENS, schema.vocab)?,
            intermediate_size: self.size(keys.intermediate, MAX_WIDTH, usual_width)?,
            norm: (schema.norm, self.positive(keys.epsilon)?.unwrap_or(schema.epsilon) as f32),
            tie_word_embeddings: self.switch("tie_word_embeddings", schema.tie_word_embeddings)?,
            hidden_size,
            heads,
            kv_heads,
            head_dim,
            context,
            activation,
            rope,
            quantization,
        })
    }

    /// Puts a model together. It is a family's last call, since it collects what was refused.
    pub fn model(
        &self,
        shape: &Shape,
        names: ModelNames,
        layers: Vec<LayerSpec>,
        task: Task,
    ) -> Result<ModelConfig, Error> {
        let is_set = |key: &&str| self.raw(key).is_some_and(|value| value != 0);
        let experts = ["num_local_experts", "num_experts", "n_routed_experts"].into_iter().find(is_set);
        if let Some(key) = experts.filter(|_| !self.knows_experts.get()) {
            return Err(self
                .unsupported(format!("{key} is set, but mixtures of experts are not supported in this architecture")));
        }
        let has_full_layer = layers.iter().filter_map(LayerSpec::attention).any(|it| it.window.is_none());
        let dtype = self.get::<&str>("dtype")?.or(self.get("torch_dtype")?).filter(|&name| name != "auto");
        let obstacles = self.obstacles.borrow();
        Ok(ModelConfig {
            family: self.family.name,
            task,
            vision: Vision::Absent,
            vocab_size: shape.vocab_size,
            hidden_size: shape.hidden_size,
            max_position_embeddings: shape.context,
            layers,
            names,
            unused_tensors: None,
            window_pool: shape.alternates && has_full_layer,
            tie_word_embeddings: shape.tie_word_embeddings,
            dtype: dtype.map(str::parse).transpose().map_err(|reason| self.unsupported(reason))?,
            end_tokens: end_tokens(self.settings)?,
            quantization: shape.quantization,
            fp8_kv_cache: false,
            sum_parts: None,
            adapter_slots: None,
            draft: None,
            draft_head: None,
            unservable: (!obstacles.is_empty()).then(|| obstacles.join(". Also, ")),
        })
    }

    /// The RoPE that these settings give, where a family does not take it straight from the config.
    pub fn rope(&self, settings: &Object, schema: &RopeSchema, head_dim: usize, context: usize) -> Result<Rope, Error> {
        let settings = Settings { object: settings, ..self.settings };
        self.or_refuse(Rope::read(settings, schema, head_dim, context), Rope::plain(head_dim))
    }

    /// Notes what is not supported, and gives `fallback` to plan with.
    fn or_refuse<T>(&self, read: Result<T, Error>, fallback: T) -> Result<T, Error> {
        let Err(Error::Unsupported { reason, .. }) = read else { return read };
        self.refuse(reason);
        Ok(fallback)
    }

    fn activation(&self, schema: &Schema) -> Result<Activation, Error> {
        let (key, is_gated) = (schema.keys.activation, schema.activation.is_gated());
        let gates = match schema.activation {
            Activation::GatedGeluTanh => ["gelu_pytorch_tanh", "gelu_new"],
            Activation::GatedGelu => ["gelu", "gelu_python"],
            _ => ["silu", "swish"],
        };
        Ok(match (is_gated, self.get::<&str>(key)?) {
            (_, None) => schema.activation,
            (true, Some(name)) if gates.contains(&name) => schema.activation,
            (false, Some("gelu_new" | "gelu_fast" | "gelu_pytorch_tanh")) => Activation::GeluTanh,
            (false, Some("gelu")) => Activation::Gelu,
            (false, Some("relu")) => Activation::Relu,
            (_, Some(name)) => {
                let supported =
                    if is_gated { &format!("only {:?} is", gates[0]) } else { "gelu_new, gelu and relu are" };
                self.refuse(format!("{key} {name:?} is not supported; {supported}"));
                schema.activation
            }
        })
    }
}

/// Those of `config.json`, or of `generation_config.json`.
pub(crate) fn end_tokens(settings: Settings<'_>) -> Result<Vec<u32>, Error> {
    let ids: Vec<i64> = match settings.raw("eos_token_id") {
        Some(Value::Array(_)) => settings.get("eos_token_id")?.unwrap_or_default(),
        _ => Vec::from_iter(settings.get::<i64>("eos_token_id")?),
    };
    // Old conversions write -1 for none.
    Ok(ids.into_iter().filter_map(|id| id.try_into().ok()).collect())
}

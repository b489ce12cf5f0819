//! Llama 2 and 3, and SmolLM2. Most other decoders are written as their differences from these parts.

use super::{
    Classes, Family,
    layer_kinds::WindowSchema,
    reader::{Keys, Reader, Schema, Shape},
};
use crate::{
    Error,
    config::{
        Activation, AttentionSpec, DecoderSpec, DenseMlpSpec, ModelConfig, ModelNames, NormKind, Projections,
        ResidualSpec, RopeSchema, Task,
    },
};

pub const FAMILY: Family = Family { name: "Llama", classes: Classes::Decoder(&[("LlamaForCausalLM", "llama")]), read };

pub const SCHEMA: Schema = Schema {
    keys: Keys::USUAL,
    vocab: None,
    heads: None,
    kv_heads: None,
    head_dim: None,
    mlp_ratio: None,
    context: 2048,
    epsilon: 1e-6,
    tie_word_embeddings: false,
    norm: NormKind::Rms,
    activation: Activation::GatedSilu,
    rope: Some(RopeSchema::USUAL),
    windows: WindowSchema::NONE,
    fixed_switches: &[("bias", false, false), ("rope_interleaved", false, false), ("is_causal", true, true)],
};

pub const NAMES: ModelNames = ModelNames {
    prefix: "model.",
    embedding: "model.embed_tokens",
    positions: None,
    layers: "model.layers",
    transposed: false,
};

pub fn read(config: &Reader<'_>) -> Result<ModelConfig, Error> {
    let shape = config.shape(&SCHEMA)?;
    let bias = config.switch("attention_bias", false)?;
    let attention = AttentionSpec { qkv_bias: bias, output_bias: bias, ..attention(&shape) };
    let mlp = DenseMlpSpec { bias: config.switch("mlp_bias", false)?, ..mlp(&shape) };
    let layers = shape.layers(attention, mlp, residuals(&shape));
    config.model(&shape, NAMES, layers, Task::Generate(decoder(&shape)))
}

pub fn attention(shape: &Shape) -> AttentionSpec {
    shape.attention(
        Projections::Separate(&["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"]),
        "self_attn.o_proj",
    )
}

pub fn mlp(shape: &Shape) -> DenseMlpSpec {
    shape.mlp(Projections::Separate(&["mlp.gate_proj", "mlp.up_proj"]), "mlp.down_proj")
}

pub fn residuals(shape: &Shape) -> [ResidualSpec; 2] {
    shape.residuals(["input_layernorm", "post_attention_layernorm"])
}

pub fn decoder(shape: &Shape) -> DecoderSpec {
    DecoderSpec {
        final_norm: shape.norm("model.norm"),
        output_layer: "lm_head",
        embedding_scale: 1.0,
        logit_scale: 1.0,
        logit_cap: None,
        layer_inputs: None,
    }
}

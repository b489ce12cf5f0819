//! GLM-4 as transformers has it: Llama with biases on Q, K and V, a fused MLP, and RoPE on half of each head.

use super::{
    Classes, Family, llama,
    reader::{Reader, Schema, Shape},
};
use crate::{
    Error,
    config::{AttentionSpec, DenseMlpSpec, ModelConfig, Projections, RopeSchema, Task},
};

pub const FAMILY: Family = Family { name: "Glm", classes: Classes::Decoder(&[("GlmForCausalLM", "glm")]), read };

pub const ROPE: RopeSchema = RopeSchema { partial_rotary_factor: Some(0.5), interleaved: true, ..RopeSchema::USUAL };

pub const SCHEMA: Schema = Schema {
    kv_heads: Some(2),
    head_dim: Some(128),
    context: 131_072,
    epsilon: 1.5625e-7,
    rope: Some(ROPE),
    ..llama::SCHEMA
};

fn read(config: &Reader<'_>) -> Result<ModelConfig, Error> {
    let shape = config.shape(&SCHEMA)?;
    let layers = shape.layers(attention(config, &shape)?, mlp(&shape), llama::residuals(&shape));
    config.model(&shape, llama::NAMES, layers, Task::Generate(llama::decoder(&shape)))
}

pub fn attention(config: &Reader<'_>, shape: &Shape) -> Result<AttentionSpec, Error> {
    Ok(AttentionSpec { qkv_bias: config.switch("attention_bias", true)?, ..llama::attention(shape) })
}

pub fn mlp(shape: &Shape) -> DenseMlpSpec {
    DenseMlpSpec { input: Projections::Fused("mlp.gate_up_proj"), ..llama::mlp(shape) }
}

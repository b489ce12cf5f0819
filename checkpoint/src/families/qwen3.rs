//! Qwen3: Llama with a norm of each query and key, and Qwen2's windows. It may also embed or rerank.

use super::{
    Classes, Family, llama, qwen2, qwen3_retrieval,
    reader::{Reader, Schema, Shape},
};
use crate::{
    Error,
    config::{AttentionSpec, ModelConfig, Task},
};

pub const FAMILY: Family = Family {
    name: "Qwen3",
    classes: Classes::Decoder(&[
        ("Qwen3ForCausalLM", "qwen3"),
        ("Qwen3Model", "qwen3"),
        ("Qwen3ForSequenceClassification", "qwen3"),
    ]),
    read,
};

pub const SCHEMA: Schema = Schema { head_dim: Some(128), ..qwen2::SCHEMA };

fn read(config: &Reader<'_>) -> Result<ModelConfig, Error> {
    let shape = config.shape(&SCHEMA)?;
    let layers = shape.layers(attention(config, &shape)?, llama::mlp(&shape), llama::residuals(&shape));
    let task = match qwen3_retrieval::read(config, &shape)? {
        Some(encoder) => Task::Encode(encoder.into()),
        None => Task::Generate(llama::decoder(&shape)),
    };
    config.model(&shape, llama::NAMES, layers, task)
}

pub fn attention(config: &Reader<'_>, shape: &Shape) -> Result<AttentionSpec, Error> {
    let bias = config.switch("attention_bias", false)?;
    let qk_norms = Some([shape.norm("self_attn.q_norm"), shape.norm("self_attn.k_norm")]);
    Ok(AttentionSpec { qkv_bias: bias, output_bias: bias, qk_norms, ..llama::attention(shape) })
}

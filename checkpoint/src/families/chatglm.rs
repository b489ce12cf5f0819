//! GLM-4 as first published, with other names for its settings and tensors.

use super::{
    Classes, Family, glm, llama,
    reader::{Keys, Reader, Schema},
};
use crate::{
    Error,
    config::{AttentionSpec, DecoderSpec, DenseMlpSpec, ModelConfig, ModelNames, Projections, RopeSchema, Task},
};

pub const FAMILY: Family = Family {
    name: "ChatGlm",
    classes: Classes::Decoder(&[("ChatGLMModel", "chatglm"), ("ChatGLMForConditionalGeneration", "chatglm")]),
    read,
};

const SCHEMA: Schema = Schema {
    keys: Keys {
        vocab: "padded_vocab_size",
        intermediate: "ffn_hidden_size",
        layers: "num_layers",
        kv_heads: "multi_query_group_num",
        head_dim: "kv_channels",
        context: "seq_length",
        epsilon: "layernorm_epsilon",
        ..Keys::USUAL
    },
    kv_heads: Some(1),
    context: 2048,
    epsilon: 1e-5,
    rope: Some(RopeSchema { theta_ratio_key: Some("rope_ratio"), ..glm::ROPE }),
    fixed_switches: &[
        ("rmsnorm", true, true),
        ("post_layer_norm", true, true),
        ("multi_query_attention", true, false),
        ("apply_residual_connection_post_layernorm", false, false),
        ("position_encoding_2d", false, false),
    ],
    ..glm::SCHEMA
};

const NAMES: ModelNames = ModelNames {
    prefix: "transformer.",
    embedding: "transformer.embedding.word_embeddings",
    layers: "transformer.encoder.layers",
    ..llama::NAMES
};

fn read(config: &Reader<'_>) -> Result<ModelConfig, Error> {
    let shape = config.shape(&SCHEMA)?;
    for key in ["pre_seq_len", "quantization_bit"] {
        if let Some(value) = config.raw(key).filter(|&value| value != 0) {
            config.refuse(format!("{key} {value} is not supported"));
        }
    }
    let bias = config.switch("add_bias_linear", false)?;
    let attention = AttentionSpec {
        qkv_bias: bias || config.switch("add_qkv_bias", false)?,
        output_bias: bias,
        ..shape.attention(Projections::Fused("self_attention.query_key_value"), "self_attention.dense")
    };
    let mlp = DenseMlpSpec { bias, ..shape.mlp(Projections::Fused("mlp.dense_h_to_4h"), "mlp.dense_4h_to_h") };
    let layers = shape.layers(attention, mlp, llama::residuals(&shape));
    let decoder = DecoderSpec {
        final_norm: shape.norm("transformer.encoder.final_layernorm"),
        output_layer: "transformer.output_layer",
        ..llama::decoder(&shape)
    };
    config.model(&shape, NAMES, layers, Task::Generate(decoder))
}

//! GPT-2: learnt positions, layer norms, biases everywhere, and matrices stored transposed.

use super::{
    Classes, Family, llama,
    reader::{Keys, Reader, Schema},
};
use crate::{
    Error,
    config::{
        Activation, AttentionSpec, DecoderSpec, DenseMlpSpec, ModelConfig, ModelNames, NormKind, Projections, Task,
    },
};

pub const FAMILY: Family = Family { name: "Gpt2", classes: Classes::Decoder(&[("GPT2LMHeadModel", "gpt2")]), read };

const SCHEMA: Schema = Schema {
    keys: Keys {
        hidden: "n_embd",
        intermediate: "n_inner",
        layers: "n_layer",
        heads: "n_head",
        context: "n_positions",
        epsilon: "layer_norm_epsilon",
        activation: "activation_function",
        ..Keys::USUAL
    },
    mlp_ratio: Some(4),
    context: 1024,
    epsilon: 1e-5,
    tie_word_embeddings: true,
    norm: NormKind::Layer,
    activation: Activation::GeluTanh,
    rope: None,
    fixed_switches: &[
        ("scale_attn_weights", true, true),
        ("scale_attn_by_inverse_layer_idx", false, false),
        ("add_cross_attention", false, false),
    ],
    ..llama::SCHEMA
};

const NAMES: ModelNames = ModelNames {
    prefix: "transformer.",
    embedding: "transformer.wte",
    positions: Some("transformer.wpe"),
    layers: "transformer.h",
    transposed: true,
};

fn read(config: &Reader<'_>) -> Result<ModelConfig, Error> {
    let shape = config.shape(&SCHEMA)?;
    let attention = shape.attention(Projections::Fused("attn.c_attn"), "attn.c_proj");
    let attention = AttentionSpec { qkv_bias: true, output_bias: true, ..attention };
    let mlp = DenseMlpSpec { bias: true, ..shape.mlp(Projections::Fused("mlp.c_fc"), "mlp.c_proj") };
    let layers = shape.layers(attention, mlp, shape.residuals(["ln_1", "ln_2"]));
    let decoder = DecoderSpec { final_norm: shape.norm("transformer.ln_f"), ..llama::decoder(&shape) };
    config.model(&shape, NAMES, layers, Task::Generate(decoder))
}

//! What each family calls its modules.

use shardfleet_checkpoint::Family;

/// Matrices that share an input: a module for each, or one whose outputs are theirs in turn.
#[derive(Clone, Copy)]
pub enum Stored<const N: usize> {
    Apart([&'static str; N]),
    Fused(&'static str),
}

pub struct Names {
    /// Starts every name but the output layer's, unless the model was saved without one.
    pub prefix: &'static str,
    pub embedding: &'static str,
    pub positions: &'static str,
    pub final_norm: &'static str,
    pub output_layer: &'static str,
    /// Followed by a layer's number, and then by one of the names below.
    pub layers: &'static str,
    pub attention_norm: &'static str,
    pub qkv: Stored<3>,
    pub qk_norms: [&'static str; 2],
    pub attention_output: &'static str,
    pub mlp_norm: &'static str,
    /// The gate, if there is one, and then the other matrix that reads the norm.
    pub mlp_input: Stored<2>,
    pub mlp_output: &'static str,
    /// Of what attention adds to the residual, and of what the MLP does.
    pub output_norms: [&'static str; 2],
    /// Whether the layers' dense weights are stored `[inputs, outputs]`.
    pub transposed: bool,
}

const LLAMA: Names = Names {
    prefix: "model.",
    embedding: "model.embed_tokens",
    positions: "model.embed_positions",
    final_norm: "model.norm",
    output_layer: "lm_head",
    layers: "model.layers",
    attention_norm: "input_layernorm",
    qkv: Stored::Apart(["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"]),
    qk_norms: ["self_attn.q_norm", "self_attn.k_norm"],
    attention_output: "self_attn.o_proj",
    mlp_norm: "post_attention_layernorm",
    mlp_input: Stored::Apart(["mlp.gate_proj", "mlp.up_proj"]),
    mlp_output: "mlp.down_proj",
    output_norms: ["post_self_attn_layernorm", "post_mlp_layernorm"],
    transposed: false,
};

impl Names {
    pub fn of(family: Family) -> Self {
        let fused_mlp = Self { mlp_input: Stored::Fused("mlp.gate_up_proj"), ..LLAMA };
        match family {
            Family::Llama | Family::Mistral | Family::Qwen2 | Family::Qwen3 => LLAMA,
            Family::Bert | Family::DistilBert | Family::Roberta => unreachable!("{family:?} is an encoder"),
            Family::Glm | Family::Glm4 => fused_mlp,
            Family::Phi3 => Self { qkv: Stored::Fused("self_attn.qkv_proj"), ..fused_mlp },
            Family::ChatGlm => Self {
                prefix: "transformer.",
                embedding: "transformer.embedding.word_embeddings",
                final_norm: "transformer.encoder.final_layernorm",
                output_layer: "transformer.output_layer",
                layers: "transformer.encoder.layers",
                qkv: Stored::Fused("self_attention.query_key_value"),
                attention_output: "self_attention.dense",
                mlp_input: Stored::Fused("mlp.dense_h_to_4h"),
                mlp_output: "mlp.dense_4h_to_h",
                ..LLAMA
            },
            Family::Gpt2 => Self {
                prefix: "transformer.",
                embedding: "transformer.wte",
                positions: "transformer.wpe",
                final_norm: "transformer.ln_f",
                layers: "transformer.h",
                attention_norm: "ln_1",
                qkv: Stored::Fused("attn.c_attn"),
                attention_output: "attn.c_proj",
                mlp_norm: "ln_2",
                mlp_input: Stored::Fused("mlp.c_fc"),
                mlp_output: "mlp.c_proj",
                transposed: true,
                ..LLAMA
            },
        }
    }
}

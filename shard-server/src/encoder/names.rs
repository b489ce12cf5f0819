//! What each family of encoders calls its modules.

use shardfleet_backend::Activation;
use shardfleet_checkpoint::Family;

pub struct Names {
    /// Starts every name but a classifier's, unless the model was saved without a head.
    pub prefix: &'static str,
    /// Follows the prefix, and is followed by a layer's number and then by one of the names below.
    pub layers: &'static str,
    pub qkv: [&'static str; 3],
    pub attention_output: &'static str,
    pub attention_norm: &'static str,
    pub mlp_input: &'static str,
    pub mlp_output: &'static str,
    pub mlp_norm: &'static str,
    /// A classifier's two matrices, and what stands between them.
    pub classifier: ([&'static str; 2], Activation),
}

const BERT: Names = Names {
    prefix: "bert.",
    layers: "encoder.layer",
    qkv: ["attention.self.query", "attention.self.key", "attention.self.value"],
    attention_output: "attention.output.dense",
    attention_norm: "attention.output.LayerNorm",
    mlp_input: "intermediate.dense",
    mlp_output: "output.dense",
    mlp_norm: "output.LayerNorm",
    classifier: (["bert.pooler.dense", "classifier"], Activation::Tanh),
};

impl Names {
    pub fn of(family: Family) -> Self {
        match family {
            Family::Roberta => Self {
                prefix: "roberta.",
                classifier: (["classifier.dense", "classifier.out_proj"], Activation::Tanh),
                ..BERT
            },
            Family::DistilBert => Self {
                prefix: "distilbert.",
                layers: "transformer.layer",
                qkv: ["attention.q_lin", "attention.k_lin", "attention.v_lin"],
                attention_output: "attention.out_lin",
                attention_norm: "sa_layer_norm",
                mlp_input: "ffn.lin1",
                mlp_output: "ffn.lin2",
                mlp_norm: "output_layer_norm",
                classifier: (["pre_classifier", "classifier"], Activation::Relu),
            },
            _ => BERT,
        }
    }
}

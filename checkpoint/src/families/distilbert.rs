//! DistilBERT: BERT without token types, and with other names for its settings and tensors.

use super::{
    Classes, Family, bert,
    reader::{Keys, Reader, Schema},
};
use crate::{
    Error,
    config::{
        Activation, AttentionSpec, DenseMlpSpec, HeadNames, MaskHead, ModelConfig, ModelNames, Projections, Task,
    },
};

pub const FAMILY: Family =
    Family { name: "DistilBert", classes: Classes::Encoder(&[("DistilBert", "distilbert")]), read };

const SCHEMA: Schema = Schema {
    keys: Keys {
        hidden: "dim",
        intermediate: "hidden_dim",
        layers: "n_layers",
        heads: "n_heads",
        kv_heads: "n_heads",
        activation: "activation",
        ..Keys::USUAL
    },
    ..bert::SCHEMA
};

const NAMES: ModelNames = ModelNames {
    prefix: "distilbert.",
    embedding: "distilbert.embeddings.word_embeddings",
    positions: Some("distilbert.embeddings.position_embeddings"),
    layers: "distilbert.transformer.layer",
    transposed: false,
};

fn read(config: &Reader<'_>) -> Result<ModelConfig, Error> {
    let shape = config.shape(&SCHEMA)?;
    let qkv = Projections::Separate(&["attention.q_lin", "attention.k_lin", "attention.v_lin"]);
    let attention = AttentionSpec { qkv_bias: true, output_bias: true, ..shape.attention(qkv, "attention.out_lin") };
    let mlp = DenseMlpSpec { bias: true, ..shape.mlp(Projections::Fused("ffn.lin1"), "ffn.lin2") };
    let layers = shape.layers(attention, mlp, shape.residuals(["sa_layer_norm", "output_layer_norm"]));
    let classifier = HeadNames::two_layers(["pre_classifier", "classifier"], Activation::Relu);
    let masks = MaskHead {
        transform: bert::transform(&shape, ["vocab_transform", "vocab_layer_norm"]),
        output: "vocab_projector",
        biases: &["vocab_projector"],
    };
    let names = bert::names(&shape, "distilbert.embeddings.LayerNorm", classifier, masks);
    config.model(&shape, NAMES, layers, Task::Encode(bert::encoder(config, &shape, names)?.into()))
}

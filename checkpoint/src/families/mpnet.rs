//! MPNet: RoBERTa without token types, and with a bias by distance in its attention.

use super::{Classes, Family, reader::Reader, roberta};
use crate::{
    Error,
    config::{AttentionSpec, DenseMlpSpec, EncoderNames, EncoderSpec, ModelConfig, ModelNames, Projections, Task},
};

pub const FAMILY: Family = Family { name: "MPNet", classes: Classes::Encoder(&[("MPNet", "mpnet")]), read };

const NAMES: ModelNames = ModelNames {
    prefix: "mpnet.",
    embedding: "mpnet.embeddings.word_embeddings",
    positions: Some("mpnet.embeddings.position_embeddings"),
    layers: "mpnet.encoder.layer",
    transposed: false,
};

/// It follows the padding token, which transformers takes to be 1 whatever the config says.
const FIRST_POSITION: usize = 2;

fn read(config: &Reader<'_>) -> Result<ModelConfig, Error> {
    let shape = roberta::shape(config, FIRST_POSITION)?;
    let qkv = Projections::Separate(&["attention.attn.q", "attention.attn.k", "attention.attn.v"]);
    let attention = AttentionSpec { qkv_bias: true, output_bias: true, ..shape.attention(qkv, "attention.attn.o") };
    let mlp = DenseMlpSpec { bias: true, ..shape.mlp(Projections::Fused("intermediate.dense"), "output.dense") };
    let layers = shape.layers(attention, mlp, shape.residuals(["attention.LayerNorm", "output.LayerNorm"]));
    let names = EncoderNames {
        relative_bias: Some("mpnet.encoder.relative_attention_bias.weight"),
        ..roberta::names(&shape, "mpnet.embeddings.LayerNorm")
    };
    let encoder = EncoderSpec::read(**config, config.dir, names, shape.context)?;
    config.model(&shape, NAMES, layers, Task::Encode(EncoderSpec { first_position: FIRST_POSITION, ..encoder }.into()))
}

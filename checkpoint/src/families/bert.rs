//! BERT. The other encoders are written as their differences from these parts.

use super::{
    Classes, Family,
    layer_kinds::WindowSchema,
    reader::{Keys, Reader, Schema, Shape},
};
use crate::{
    Error,
    config::{
        Activation, AttentionSpec, DenseMlpSpec, EncoderNames, EncoderSpec, HeadNames, LayerSpec, MaskHead,
        ModelConfig, ModelNames, NormKind, Pooling, Projections, Task, Transform,
    },
};

pub const FAMILY: Family = Family { name: "Bert", classes: Classes::Encoder(&[("Bert", "bert")]), read };

pub const SCHEMA: Schema = Schema {
    vocab: None,
    heads: None,
    keys: Keys { kv_heads: Keys::USUAL.heads, epsilon: "layer_norm_eps", ..Keys::USUAL },
    kv_heads: None,
    head_dim: None,
    mlp_ratio: None,
    context: 512,
    epsilon: 1e-12,
    tie_word_embeddings: false,
    norm: NormKind::Layer,
    activation: Activation::Gelu,
    rope: None,
    windows: WindowSchema::NONE,
    fixed_switches: &[("is_decoder", false, false), ("add_cross_attention", false, false)],
};

const NAMES: ModelNames = ModelNames {
    prefix: "bert.",
    embedding: "bert.embeddings.word_embeddings",
    positions: Some("bert.embeddings.position_embeddings"),
    layers: "bert.encoder.layer",
    transposed: false,
};

fn read(config: &Reader<'_>) -> Result<ModelConfig, Error> {
    let shape = config.shape(&SCHEMA)?;
    let classifier = HeadNames::two_layers(["bert.pooler.dense", "classifier"], Activation::Tanh);
    let masks = MaskHead {
        transform: transform(&shape, ["cls.predictions.transform.dense", "cls.predictions.transform.LayerNorm"]),
        output: "cls.predictions.decoder",
        biases: &["cls.predictions.decoder", "cls.predictions"],
    };
    let names = EncoderNames {
        segments: "bert.embeddings.token_type_embeddings",
        ..names(&shape, "bert.embeddings.LayerNorm", classifier, masks)
    };
    let encoder = EncoderSpec { segments: segments(config)?, ..encoder(config, &shape, names)? };
    config.model(&shape, NAMES, layers(&shape), Task::Encode(encoder.into()))
}

/// Those of a model that has norms after each branch, and no token types.
pub fn names(shape: &Shape, embedding_norm: &'static str, classifier: HeadNames, masks: MaskHead) -> EncoderNames {
    EncoderNames {
        segments: "",
        embedding_norm: Some(shape.norm(embedding_norm)),
        final_norm: None,
        relative_bias: None,
        classifier,
        classifier_pooling: Pooling::First,
        token_classifier: HeadNames { transform: None, output: "classifier", bias: true },
        masks: Some(masks),
    }
}

/// What comes before the logits of a masked token.
pub fn transform(shape: &Shape, [dense, norm]: [&'static str; 2]) -> Transform {
    Transform { dense, bias: true, activation: shape.activation, norm: Some(shape.norm(norm)) }
}

pub fn encoder(config: &Reader<'_>, shape: &Shape, names: EncoderNames) -> Result<EncoderSpec, Error> {
    match config.get::<&str>("position_embedding_type")? {
        None | Some("absolute") => EncoderSpec::read(**config, config.dir, names, shape.context),
        Some(kind) => {
            Err(config.unsupported(format!("position_embedding_type {kind:?} is not supported; absolute is")))
        }
    }
}

/// Rows in the table of token types.
pub fn segments(config: &Reader<'_>) -> Result<usize, Error> {
    Ok(config.get::<std::num::NonZeroU16>("type_vocab_size")?.map_or(2, |count| count.get().into()))
}

pub fn layers(shape: &Shape) -> Vec<LayerSpec> {
    let qkv = Projections::Separate(&["attention.self.query", "attention.self.key", "attention.self.value"]);
    let attention =
        AttentionSpec { qkv_bias: true, output_bias: true, ..shape.attention(qkv, "attention.output.dense") };
    let mlp = DenseMlpSpec { bias: true, ..shape.mlp(Projections::Fused("intermediate.dense"), "output.dense") };
    shape.layers(attention, mlp, shape.residuals(["attention.output.LayerNorm", "output.LayerNorm"]))
}

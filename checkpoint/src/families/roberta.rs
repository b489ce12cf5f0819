//! RoBERTa: BERT whose positions start after its padding token. XLM-RoBERTa differs only in its tokenizer.

use super::{
    Classes, Family, bert,
    reader::{Reader, Shape},
};
use crate::{
    Error,
    config::{Activation, EncoderNames, EncoderSpec, HeadNames, MaskHead, ModelConfig, ModelNames, Task, Transform},
};

pub const FAMILY: Family = Family {
    name: "Roberta",
    classes: Classes::Encoder(&[("Roberta", "roberta"), ("XLMRoberta", "xlm-roberta")]),
    read,
};

const NAMES: ModelNames = ModelNames {
    prefix: "roberta.",
    embedding: "roberta.embeddings.word_embeddings",
    positions: Some("roberta.embeddings.position_embeddings"),
    layers: "roberta.encoder.layer",
    transposed: false,
};

fn read(config: &Reader<'_>) -> Result<ModelConfig, Error> {
    let first_position = config.get::<u32>("pad_token_id")?.unwrap_or(1) as usize + 1;
    let shape = shape(config, first_position)?;
    let names = EncoderNames {
        segments: "roberta.embeddings.token_type_embeddings",
        ..names(&shape, "roberta.embeddings.LayerNorm")
    };
    let encoder =
        EncoderSpec { segments: bert::segments(config)?, first_position, ..bert::encoder(config, &shape, names)? };
    config.model(&shape, NAMES, bert::layers(&shape), Task::Encode(encoder.into()))
}

/// BERT's, without the positions before the first.
pub fn shape(config: &Reader<'_>, first_position: usize) -> Result<Shape, Error> {
    let mut shape = config.shape(&bert::SCHEMA)?;
    if shape.context < first_position + 2 {
        return Err(config.invalid("max_position_embeddings leaves no room after pad_token_id".into()));
    }
    shape.context -= first_position;
    Ok(shape)
}

pub fn names(shape: &Shape, embedding_norm: &'static str) -> EncoderNames {
    let classifier = HeadNames::two_layers(["classifier.dense", "classifier.out_proj"], Activation::Tanh);
    let masks = MaskHead {
        transform: Transform {
            activation: Activation::Gelu,
            ..bert::transform(shape, ["lm_head.dense", "lm_head.layer_norm"])
        },
        output: "lm_head.decoder",
        biases: &["lm_head.decoder", "lm_head"],
    };
    bert::names(shape, embedding_norm, classifier, masks)
}

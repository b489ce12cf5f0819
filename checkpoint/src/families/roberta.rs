//! RoBERTa: BERT whose positions start after its padding token. XLM-RoBERTa differs only in its tokenizer.

use super::{Classes, Family, bert, reader::Reader};
use crate::{
    Error,
    config::{Activation, EncoderNames, EncoderSpec, ModelConfig, ModelNames, Task},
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
    let mut shape = config.shape(&bert::SCHEMA)?;
    let first_position = config.get::<u32>("pad_token_id")?.unwrap_or(1) as usize + 1;
    if shape.context < first_position + 2 {
        return Err(config.invalid("max_position_embeddings leaves no room after pad_token_id".into()));
    }
    shape.context -= first_position;
    let names = EncoderNames {
        segments: "roberta.embeddings.token_type_embeddings",
        embedding_norm: shape.norm("roberta.embeddings.LayerNorm"),
        classifier: (["classifier.dense", "classifier.out_proj"], Activation::Tanh),
    };
    let encoder =
        EncoderSpec::read(**config, config.dir, names, bert::segments(config)?, first_position, shape.context)?;
    config.model(&shape, NAMES, bert::layers(&shape), Task::Encode(encoder))
}

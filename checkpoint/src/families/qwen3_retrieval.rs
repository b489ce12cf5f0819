//! Qwen3-Embedding and Qwen3-Reranker. Their configs are a chat model's, so other files or an operator must say what they are.

use std::collections::HashMap;

use serde::Deserialize;

use super::{
    llama,
    reader::{Reader, Shape},
};
use crate::{
    Error,
    config::{EncoderNames, EncoderSpec, Head, HeadNames, Modules, PairPrompt, Pooling},
    json,
};

/// The reranker was trained on this text, and ranks at random without it.
const PROMPT: PairPrompt = PairPrompt {
    parts: [
        "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct \
         provided. Note that the answer can only be \"yes\" or \"no\".<|im_end|>\n<|im_start|>user\n<Instruct>: ",
        "\n<Query>: ",
        "\n<Document>: ",
        "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n",
    ],
    instruction: "Given a web search query, retrieve relevant passages that answer the query",
};

/// `None` for a model that generates.
pub fn read(config: &Reader<'_>, shape: &Shape) -> Result<Option<EncoderSpec>, Error> {
    let class = config.get::<Vec<&str>>("architectures")?.and_then(|names| names.first().copied());
    let answers = match (config.get("classifier_from_token")?, Modules::read(config.dir)?) {
        (Some(words), _) => Some(token_ids(config, words)?),
        (None, Modules::LogitScore(tokens)) => Some(tokens),
        (None, Modules::Unstated) if class != Some("Qwen3ForSequenceClassification") => return Ok(None),
        (None, _) => None,
    };
    if answers.iter().flatten().any(|&token| token as usize >= shape.vocab_size) {
        return Err(config.invalid("the tokens for no and yes must be below vocab_size".into()));
    }
    let decoder = llama::decoder(shape);
    let output = if answers.is_some() { decoder.output_layer } else { "score" };
    let classifier = HeadNames { transform: None, output, bias: false };
    let names = EncoderNames {
        segments: "",
        embedding_norm: None,
        final_norm: Some(decoder.final_norm),
        relative_bias: None,
        classifier,
        classifier_pooling: Pooling::Last,
        token_classifier: classifier,
        masks: None,
    };
    let mut spec =
        EncoderSpec { causal: true, answers, ..EncoderSpec::read(**config, config.dir, names, shape.context)? };
    if answers.is_some() {
        spec.head = Head::Labels { names: vec!["LABEL_0".into()], independent: true };
    }
    spec.pair_prompt = matches!(&spec.head, Head::Labels { names, .. } if names.len() == 1).then_some(PROMPT);
    Ok(Some(spec))
}

fn token_ids(config: &Reader<'_>, words: [&str; 2]) -> Result<[u32; 2], Error> {
    #[derive(Deserialize)]
    struct Tokenizer {
        model: Model,
    }
    #[derive(Deserialize)]
    struct Model {
        vocab: HashMap<String, u32>,
    }
    let Some(Tokenizer { model }) = json::read_as(&config.dir.join("tokenizer.json"), "a tokenizer")? else {
        config.refuse("classifier_from_token needs the model's own tokenizer.json".into());
        return Ok([0, 0]);
    };
    let unknown = |word| config.invalid(format!("classifier_from_token: {word:?} is not one token of the vocabulary"));
    let [no, yes] = words.map(|word| model.vocab.get(word).copied().ok_or_else(|| unknown(word)));
    Ok([no?, yes?])
}

//! What a model is for.

use std::collections::BTreeMap;

use shardfleet_tokenizer::Tokenizer;

use crate::{error::Error, sequence::Group};

/// What a checkpoint can do.
#[derive(Clone, Default)]
pub enum Task {
    #[default]
    Generate,
    Embed {
        dimensions: usize,
        normalize: bool,
        /// Texts to put before an input, by name.
        prompts: BTreeMap<String, String>,
        default_prompt: Option<String>,
        /// Whether it also guesses masked tokens.
        fills_masks: bool,
    },
    /// A logit for each label; with only one, it reranks. They are `independent` where several may be true at once.
    Label {
        names: Vec<String>,
        independent: bool,
        pair_prompt: Option<PairPrompt>,
    },
    /// A logit for each of these labels, at each token.
    TokenLabels(Vec<String>),
    Image(Pipeline),
}

/// The text in which a reranker must be given a query and a document.
#[derive(Clone, Copy)]
pub struct PairPrompt {
    /// Before the instruction, the query and the document, and after the document.
    pub parts: [&'static str; 4],
    /// For a request that gives none.
    pub instruction: &'static str,
}

/// What the router must know of a model that makes images. The model's own tokenizer is T5's.
#[derive(Clone)]
pub struct Pipeline {
    pub clip_tokenizer: Tokenizer,
    pub clip_positions: usize,
    /// The side of the square of pixels that one token of the latent stands for.
    pub token_pixels: usize,
    /// Whether the transformer takes a guidance scale. One that does not was distilled for few steps.
    pub takes_guidance: bool,
}

/// What a request asks of a model.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Purpose {
    Generate,
    Embed,
    Classify,
    Rerank,
    TokenClassify,
    /// No model has this alone.
    FillMask,
    Image,
}

impl Purpose {
    pub fn name(self) -> &'static str {
        match self {
            Self::Generate => "generate",
            Self::Embed => "embed",
            Self::Classify => "classify",
            Self::Rerank => "rerank",
            Self::TokenClassify => "token_classify",
            Self::FillMask => "fill_mask",
            Self::Image => "image",
        }
    }

    /// Completes "it cannot ...".
    pub(super) fn verb(self) -> &'static str {
        match self {
            Self::TokenClassify => "label tokens",
            Self::FillMask => "fill masks",
            Self::Image => "make images",
            _ => self.name(),
        }
    }

    /// Completes "it ...".
    pub fn ability(self) -> &'static str {
        match self {
            Self::Generate => "generates text, at /v1/chat/completions, /v1/completions and /generate",
            Self::Embed => "embeds text, at /v1/embeddings and /embed",
            Self::Classify => "classifies text, at /predict",
            Self::Rerank => "reranks texts, at /v1/rerank and /rerank, and scores pairs at /predict",
            Self::TokenClassify => "labels tokens, at / and /pooling",
            Self::FillMask => "fills masks, at /",
            Self::Image => "makes images, at /v1/images/generations",
        }
    }
}

impl Task {
    pub(crate) fn purpose(&self) -> Purpose {
        match self {
            Self::Generate => Purpose::Generate,
            Self::Embed { .. } => Purpose::Embed,
            Self::Label { names, .. } if names.len() == 1 => Purpose::Rerank,
            Self::Label { .. } => Purpose::Classify,
            Self::TokenLabels(_) => Purpose::TokenClassify,
            Self::Image(_) => Purpose::Image,
        }
    }

    pub(crate) fn serves(&self, purpose: Purpose) -> bool {
        match (self, purpose) {
            (Self::Label { .. }, Purpose::Classify) | (Self::Embed { fills_masks: true, .. }, Purpose::FillMask) => {
                true
            }
            _ => self.purpose() == purpose,
        }
    }

    /// Whether these shards give what this task reads. A router and its --shards are each told their model.
    pub(crate) fn check(&self, group: &Group) -> Result<(), Error> {
        let width = match self {
            Self::Generate | Self::Image(_) => 0,
            Self::Embed { dimensions, .. } => *dimensions,
            Self::Label { names, .. } | Self::TokenLabels(names) => names.len(),
        };
        let other = "the shards run another kind of model than the router: give both the same --model-id";
        let agrees = group.row_width as usize == width && group.makes_images == matches!(self, Self::Image(_));
        if agrees { Ok(()) } else { Err(Error::Unavailable(other.into())) }
    }
}

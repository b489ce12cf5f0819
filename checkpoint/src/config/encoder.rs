//! What an encoder makes of a text, and the modules around its layers.

use std::{collections::BTreeMap, fmt, path::Path};

use super::{Activation, Embedding, Modules, NormSpec, Pooling};
use crate::{Error, json::Settings};

const MAX_LABELS: usize = 1 << 16;

/// What only an encoder has.
#[derive(Clone, Debug, PartialEq)]
pub struct EncoderSpec {
    pub head: Head,
    /// Whether it also guesses masked tokens, if its checkpoint has the weights for that.
    pub fills_masks: bool,
    /// Whether a token sees only those up to itself, as in the decoder that it was made from.
    pub causal: bool,
    /// Such a decoder's tokens for no and for yes. Its one logit is then that of the second less that of the first.
    pub answers: Option<[u32; 2]>,
    pub pair_prompt: Option<PairPrompt>,
    /// Rows in the table of token types, which may be none.
    pub segments: usize,
    /// The row of the position table that the first token takes.
    pub first_position: usize,
    /// The longest input that the model was made for. Its position table may reach further.
    pub usual_tokens: usize,
    pub names: EncoderNames,
}

/// The text in which a reranker must be given a query and a document.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PairPrompt {
    /// Before the instruction, the query and the document, and after the document.
    pub parts: [&'static str; 4],
    /// For a request that gives none.
    pub instruction: &'static str,
}

/// The modules around an encoder's layers.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct EncoderNames {
    /// The table of token types.
    pub segments: &'static str,
    pub embedding_norm: Option<NormSpec>,
    /// Present where norms come before each branch. An embedding norm then stands for the first of them.
    pub final_norm: Option<NormSpec>,
    /// `[bucket, head]`: what every layer adds to a score, by the distance from its query to its key.
    pub relative_bias: Option<&'static str>,
    /// For the labels of a text, and how its tokens become one before that.
    pub classifier: HeadNames,
    pub classifier_pooling: Pooling,
    pub token_classifier: HeadNames,
    pub masks: Option<MaskHead>,
}

/// From a state to logits.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct HeadNames {
    pub transform: Option<Transform>,
    pub output: &'static str,
    pub bias: bool,
}

/// A square matrix, an activation and perhaps a norm.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Transform {
    pub dense: &'static str,
    pub bias: bool,
    pub activation: Activation,
    pub norm: Option<NormSpec>,
}

/// From the state of a masked token to the vocabulary's logits.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct MaskHead {
    pub transform: Transform,
    /// The embeddings stand in for it where the checkpoint lacks it.
    pub output: &'static str,
    /// The modules that may hold the bias.
    pub biases: &'static [&'static str],
}

/// What follows the last layer.
#[derive(Clone, Debug, PartialEq)]
pub enum Head {
    Embedding(Embedding),
    /// A logit for each label. They are `independent` where several may be true at once.
    Labels {
        names: Vec<String>,
        independent: bool,
    },
    /// The same for each token.
    TokenLabels(Vec<String>),
}

impl HeadNames {
    /// Two matrices with biases, and what stands between them.
    pub(crate) const fn two_layers([dense, output]: [&'static str; 2], activation: Activation) -> Self {
        Self { transform: Some(Transform { dense, bias: true, activation, norm: None }), output, bias: true }
    }
}

impl EncoderSpec {
    /// Reads the head and the usual length of a model with `context` positions.
    pub(crate) fn read(settings: Settings<'_>, dir: &Path, names: EncoderNames, context: usize) -> Result<Self, Error> {
        let class = settings.get::<Vec<&str>>("architectures")?.and_then(|names| names.first().copied());
        let is = |head: &str| class.is_some_and(|class| class.ends_with(head));
        let (head, fills_masks) = match Modules::read(dir)? {
            Modules::Embedding(embedding) => (Head::Embedding(embedding), false),
            _ if is("ForSequenceClassification") => {
                let names = labels(settings)?;
                let is_multiple = settings.get::<&str>("problem_type")? == Some("multi_label_classification");
                (Head::Labels { independent: names.len() == 1 || is_multiple, names }, false)
            }
            _ if is("ForTokenClassification") => (Head::TokenLabels(labels(settings)?), false),
            _ => (Head::Embedding(Embedding::default()), is("ForMaskedLM") || is("ForPreTraining")),
        };
        Ok(Self {
            head,
            fills_masks,
            causal: false,
            answers: None,
            pair_prompt: None,
            segments: 0,
            first_position: 0,
            usual_tokens: Modules::usual_tokens(dir)?.unwrap_or(usize::MAX).min(context),
            names,
        })
    }
}

fn labels(settings: Settings<'_>) -> Result<Vec<String>, Error> {
    let named: Option<BTreeMap<usize, String>> = settings.get("id2label")?;
    let count = named.as_ref().map(BTreeMap::len).or(settings.get("num_labels")?).unwrap_or(2);
    if !(1..=MAX_LABELS).contains(&count) {
        return Err(settings.invalid(format!("a classifier has from 1 to {MAX_LABELS} labels, not {count}")));
    }
    match named {
        Some(named) if named.keys().copied().eq(0..count) => Ok(named.into_values().collect()),
        Some(_) => Err(settings.invalid(format!("the ids of id2label must be 0 to {}", count - 1))),
        None => Ok((0..count).map(|id| format!("LABEL_{id}")).collect()),
    }
}

/// Completes "the model ...".
impl fmt::Display for Head {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Labels { names, .. } if names.len() == 1 => {
                f.write_str("reranks, with one score for a pair of texts")
            }
            Self::Labels { names, .. } => write!(f, "classifies among {} labels", names.len()),
            Self::TokenLabels(names) => write!(f, "gives each token one of {} labels", names.len()),
            Self::Embedding(Embedding { pooling, normalize, is_stated, .. }) => {
                let pooling = match pooling {
                    Pooling::First => "its first token",
                    Pooling::Last => "its last token",
                    Pooling::Mean => "the mean of its tokens",
                    Pooling::Max => "the maximum over its tokens",
                };
                let not = if *normalize { "" } else { "not " };
                let why = if *is_stated { "" } else { ", since it has no modules.json that says otherwise" };
                write!(f, "embeds a text as {pooling}, {not}normalised{why}")
            }
        }
    }
}

//! A model's identity: digests of all that decides its answers. `docs/identity.md` states how each is made.
//!
//! Processes of different releases compare these, so what is hashed never changes for a model that a release could serve.

mod config;
mod file;
mod manifest;

pub use manifest::Manifest;
use manifest::Part;
use ring::digest::{SHA256, digest};

use crate::{DType, ModelConfig, Overrides};

impl Manifest {
    /// Of the weights and the arithmetic, on a replica whose sequences have at most `longest` tokens.
    pub fn model_digest(&self, config: &ModelConfig, dtype: DType, longest: usize) -> String {
        digest_of(&(self.lines(&[Part::Weights]) + &config::arithmetic(config, dtype, longest)))
    }

    /// Of all that a router reads from a checkpoint.
    pub fn tokenizer_digest(&self, config: &ModelConfig) -> String {
        digest_of(&(self.lines(&[Part::Generation, Part::Tokenizer]) + &config::outputs(config)))
    }

    /// Of the tokenizer's files alone, which are all that a tokenizer service reads.
    pub fn vocabulary_digest(&self) -> String {
        digest_of(&self.lines(&[Part::Tokenizer]))
    }

    /// Of every file. It is to a folder what a commit is to a model on the hub. Without the weights there is none.
    pub fn revision(&self) -> Option<String> {
        self.has_weights
            .then(|| digest_of(&self.lines(&[Part::Weights, Part::Config, Part::Generation, Part::Tokenizer])))
    }
}

impl Overrides {
    /// Those that only a router applies. The others show in the configuration, or in the tokenizer's files.
    pub fn of_requests(&self) -> Self {
        let (config, processor) = Default::default();
        Self { config, processor, language_model_only: false, tokenizer: None, ..self.clone() }
    }

    /// Of [`Self::of_requests`], or empty if there are none.
    pub fn digest(&self) -> String {
        let overrides = Some(self.of_requests().sorted()).filter(|overrides| !overrides.is_empty());
        overrides.map(|overrides| digest_of(&serde_json::json!(overrides).to_string())).unwrap_or_default()
    }
}

fn digest_of(text: &str) -> String {
    crate::short_digest(digest(&SHA256, text.as_bytes()))
}

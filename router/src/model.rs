//! A served model: its name, its tokenizer and the engine of its replica.

use std::sync::Arc;

use shardfleet_proto::shard::Group;
use shardfleet_tokenizer::{Encoded, Encoder, Input, Tokenizer};

use crate::{
    chat::Dialect,
    defaults::GenerationDefaults,
    engine::{Engine, ReplicaSpec},
    error::Error,
};

/// A model to serve.
pub struct ModelSpec {
    /// What clients call it.
    pub name: String,
    /// The hub commit of its weights.
    pub revision: Option<String>,
    pub tokenizer: Tokenizer,
    pub encoder: Encoder,
    pub end_tokens: Vec<u32>,
    pub defaults: GenerationDefaults,
    pub replica: ReplicaSpec,
}

pub(crate) struct Model {
    pub name: String,
    pub revision: Option<String>,
    pub tokenizer: Tokenizer,
    pub encoder: Encoder,
    pub end_tokens: Vec<u32>,
    pub defaults: GenerationDefaults,
    pub dialect: Dialect,
    /// When it was added, in seconds since 1970.
    pub created: u64,
    pub engine: Engine,
}

impl Model {
    /// Encodes the prompt that the client gave in `field`.
    pub async fn encode(&self, field: &str, input: Input) -> Result<Encoded, Error> {
        // A tokenizer may add a start token even to nothing, which would hide the mistake.
        if matches!(&input, Input::Text { text, .. } if text.is_empty()) {
            return Err(Error::invalid(field, "is empty, but at least 1 token is needed"));
        }
        self.encoder.encode(input).await.map_err(|error| Error::encoding(field, error))
    }
}

/// What a supervisor may ask of, and tell, a model that it added.
#[derive(Clone)]
pub struct ModelHandle(pub(crate) Arc<Model>);

impl ModelHandle {
    /// Waits until the model has generated a token. An error is one that retrying cannot cure.
    pub async fn ready(&self) -> Result<Group, String> {
        self.0.engine.ready().await.map(Arc::unwrap_or_clone)
    }

    pub fn is_ready(&self) -> bool {
        self.0.engine.state().is_ready()
    }

    /// Tokens generated for clients, which excludes probes.
    pub fn tokens_served(&self) -> u64 {
        self.0.engine.stats().tokens_served
    }

    /// Gives the model up for good. Open requests end with `report`, and new ones are refused with it.
    pub fn fail(&self, report: String) {
        self.0.engine.stop(report);
    }
}

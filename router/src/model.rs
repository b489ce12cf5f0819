//! A served model: its name, its tokenizer and the engine of its replica.

use std::{
    sync::{Arc, Weak},
    time::Duration,
};

use shardfleet_proto::shard::Group;
use shardfleet_tokenizer::{Encoded, Encoder, Input, Tokenizer};
use tokio::sync::{Notify, watch};

use crate::{
    chat::Dialect,
    defaults::GenerationDefaults,
    engine::{Engine, ReplicaSpec},
    error::Error,
};

/// How often a tokenizer service is tried, and how long it may take.
const ENCODER_CHECK: Duration = Duration::from_secs(2);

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
    /// Why prompts cannot be encoded now.
    pub encoder_fault: watch::Sender<Option<String>>,
}

impl Model {
    /// Whether a request sent now would be computed now, load aside; and if not, why.
    pub fn health(&self) -> Result<(), Error> {
        let state = self.engine.state();
        let fault = if state.is_ready() { self.encoder_fault.borrow().clone() } else { Some(state.to_string()) };
        fault.map_or(Ok(()), |fault| Err(Error::Unavailable(fault)))
    }

    /// Keeps `encoder_fault` true of a tokenizer service, for as long as the model exists.
    pub async fn watch_encoder(model: Weak<Self>, health_changed: Arc<Notify>) {
        let mut logged = None;
        while let Some(model) = model.upgrade() {
            let trial = model.encoder.encode(Input::Text { text: String::new(), add_special_tokens: false });
            let fault = match tokio::time::timeout(ENCODER_CHECK, trial).await {
                Ok(outcome) => outcome.err().map(|error| error.to_string()),
                Err(_) => Some("the tokenizer at --tokenizer-url does not answer".into()),
            };
            if let Some(fault) = fault.as_ref().filter(|_| fault != logged) {
                tracing::warn!("{fault}");
            }
            logged.clone_from(&fault);
            model.encoder_fault.send_replace(fault);
            health_changed.notify_one();
            drop(model);
            tokio::time::sleep(ENCODER_CHECK).await;
        }
    }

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
    /// Waits until the model can encode and has generated a token. An error is one that retrying cannot cure.
    pub async fn ready(&self) -> Result<Group, String> {
        // The sender lives in the model, so waiting cannot fail.
        _ = self.0.encoder_fault.subscribe().wait_for(Option::is_none).await;
        self.0.engine.ready().await.map(Arc::unwrap_or_clone)
    }

    pub fn is_ready(&self) -> bool {
        self.0.health().is_ok()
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

//! Text to tokens and back: chat templates, encoding and incremental decoding, as a library and a gRPC service.
//!
//! Prompts come out exactly as transformers would build them. This crate knows nothing of scheduling or HTTP.

mod async_tokenizer;
mod clip;
mod decode_stream;
mod files;
mod passages;
mod python;
mod service;
mod settings;
mod spelling;
mod template;
mod tiktoken;
mod tokenizer;
mod vocabulary;
mod windows;
mod wire;
mod wordpiece;

use std::path::{Path, PathBuf};

use serde_json::{Map, Value};

pub use async_tokenizer::{AsyncTokenizer, SMALL_BYTES};
pub use decode_stream::DecodeStream;
pub use service::serve;
pub use shardfleet_proto::tokenizer::{Digests, EncodedPassage, Passage, Passages};
pub use tokenizer::{Tokenizer, read_template};
pub use vocabulary::VocabularyFiles;

/// The most tokens that one call gives, unless it names another limit.
pub const MAX_TOKENS: usize = 1 << 21;

/// What to encode.
#[derive(Clone, Debug, PartialEq)]
pub enum Input {
    Text { text: String, add_special_tokens: bool },
    Chat(Chat),
}

/// A conversation for the chat template. JSON keeps key order and the fields that only a template knows.
#[derive(Clone, Debug, PartialEq)]
pub struct Chat {
    pub messages: Vec<Value>,
    pub tools: Option<Vec<Value>>,
    /// Further template variables, such as `enable_thinking`.
    pub variables: Map<String, Value>,
    /// Opens the assistant's turn.
    pub add_generation_prompt: bool,
    /// Leaves the last message open. It excludes `add_generation_prompt`.
    pub continue_final_message: bool,
}

impl Chat {
    /// A conversation that the assistant is to answer.
    pub fn new(messages: Vec<Value>) -> Self {
        Self {
            messages,
            tools: None,
            variables: Map::new(),
            add_generation_prompt: true,
            continue_final_message: false,
        }
    }
}

/// An encoded prompt.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Encoded {
    pub ids: Vec<u32>,
    /// The text that a conversation became.
    pub rendered: Option<String>,
}

/// Why a tokenizer could not be loaded or a prompt encoded.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot load {}: {cause}", path.display())]
    Load { path: PathBuf, cause: String },
    #[error(
        "this model has no chat template: send a plain prompt, serve an instruction-tuned model, \
         or start the server with --chat-template"
    )]
    NoTemplate,
    #[error("the chat template refused this conversation: {0}")]
    Template(String),
    #[error("cannot encode the prompt: {0}")]
    Encode(String),
    #[error("it has more than {0} tokens")]
    TooLong(usize),
    /// Not the prompt's fault: the service is away or overloaded.
    #[error("the tokenizer is unavailable: {0}")]
    Unavailable(String),
}

impl Error {
    fn load(path: &Path, cause: impl ToString) -> Self {
        Self::Load { path: path.to_owned(), cause: cause.to_string() }
    }
}

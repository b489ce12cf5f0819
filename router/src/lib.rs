//! The router: public APIs in front, and behind them one engine for each replica.
//!
//! A request passes through these modules in order:
//!
//! 1. `api` turns an OpenAI, TGI or gRPC call into a `request::Draft`.
//! 2. `start` finds the model, takes a concurrency slot and has the prompt encoded; `request` validates the rest.
//!    `chat` fits tools to the model's template, and `constraint` makes the grammar.
//! 3. `engine` schedules it and exchanges steps with the shards. It sees token ids, never text.
//! 4. `generation` gathers its choices on the client's own task. `detokenizer` turns the ids of each into text, applies
//!    stop strings, and has `chat` separate reasoning and tool calls.

mod api;
mod chat;
mod constraint;
mod defaults;
mod detokenizer;
mod engine;
mod error;
mod front;
mod generation;
mod guard;
mod model;
mod request;
mod server;
mod start;
mod stop;
mod tokenize;

pub use defaults::GenerationDefaults;
pub use engine::ReplicaSpec;
pub use front::{Router, RouterOptions};
pub use guard::{GuardOptions, Guards};
pub use model::{ModelHandle, ModelSpec};
pub use request::RequestLimits;

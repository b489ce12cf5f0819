//! The router: public APIs in front, and behind them one engine for each replica.
//!
//! A request passes through these modules in order:
//!
//! 1. `api` turns an OpenAI, TGI or gRPC call into a `request::Draft`.
//! 2. `front` finds the model, takes a concurrency slot and has the prompt encoded; `request` validates the rest.
//! 3. `engine` schedules it and exchanges steps with the shards. It sees token ids, never text.
//! 4. `generation` turns the ids into text and applies stop strings, on the client's own task.

mod api;
mod engine;
mod error;
mod front;
mod generation;
mod model;
mod request;
mod server;
mod stop;

pub use engine::ReplicaSpec;
pub use front::{Router, RouterOptions};
pub use model::{ModelHandle, ModelSpec};

//! The router: public APIs in front, and behind them one engine for each replica.
//!
//! A request passes through these modules in order:
//!
//! 1. `api` turns an OpenAI, TGI or gRPC call into a `request::Draft`.
//! 2. `start` finds the model, takes a concurrency slot and has the prompt encoded; `request` validates the rest.
//!    `chat` fits tools to the model's template, and `constraint` makes the grammar.
//! 3. `replica` chooses where each choice runs, and moves it if that replica is lost. `cluster` forwards it if another
//!    router drives the replica.
//! 4. `engine` schedules it and exchanges steps with the shards. It sees token ids, never text.
//! 5. `generation` gathers its choices on the client's own task. `detokenizer` turns the ids of each into text, applies
//!    stop strings, and has `chat` separate reasoning and tool calls.
//!
//! A request to an encoder takes `encoder` in place of 2 and 5. `task` says which model can serve which request.
//! `telemetry` watches all of it.

mod admission;
mod api;
mod chat;
mod cluster;
mod console;
mod constraint;
mod defaults;
mod detokenizer;
mod encoder;
mod engine;
mod error;
mod front;
mod generation;
mod guard;
mod lifecycle;
mod model;
mod quota;
mod replica;
mod request;
mod server;
mod start;
mod stop;
mod task;
mod telemetry;
mod tokenize;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use cluster::{ClusterOptions, Registration, Resolver, ShardRecord, Store};
pub use defaults::GenerationDefaults;
pub use engine::ReplicaSpec;
pub use front::{Router, RouterOptions};
pub use guard::{GuardOptions, Guards};
pub use lifecycle::{Launch, Lifecycle, LifecycleError, ModelHandle, ReplicaHandle};
pub use model::{ModelKey, ModelSpec};
pub use quota::KeyLimits;
pub use replica::Routing;
pub use request::RequestLimits;
pub use task::Task;
pub use telemetry::{Buckets, Kind, Labels, Sink};

/// One request's panic must not take the others with it.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

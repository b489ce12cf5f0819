//! The router: public APIs in front, and behind them one engine for each replica.
//!
//! Its folders are layers. Each may use only those below it in this list:
//!
//! | Layer | Job |
//! |---|---|
//! | `server` | Makes the layers, listens, and drops clients that keep it waiting |
//! | `api`, `console` | Wire formats, in and out |
//! | `guard` | Keys, TLS and timeouts; makes the `RequestContext` |
//! | `tasks` | Validates, tokenizes, runs, and assembles the reply |
//! | `admission` | The limit on open requests, and quotas |
//! | `cluster` | Redis, leases, and forwarding to other routers |
//! | `catalog` | Served names, models, revisions and adapters |
//! | `chat`, `structured_output` | Messages, tools, the formats of calls and thoughts; grammars |
//! | `replica` | Load balancing and failover |
//! | `engine` | One replica's steps, around the scheduler crate |
//! | `sequence` | What the layers above pass down and get back |
//! | `responses` | The stored responses in this router's memory |
//! | `memory` | The budget for bytes in flight |
//! | `telemetry`, `validate`, and the loose files | Used by all, and know none |

mod admission;
mod api;
mod catalog;
mod chat;
mod clock;
mod cluster;
mod console;
mod context;
mod engine;
mod error;
#[cfg(test)]
mod fuzz;
mod guard;
mod memory;
mod replica;
mod responses;
mod sequence;
mod server;
mod structured_output;
mod sync;
mod tasks;
mod telemetry;
mod validate;

pub use admission::KeyLimits;
pub use api::batch::BatchLine;
pub use catalog::{
    AdapterOpener, GenerationDefaults, Launch, Lifecycle, LifecycleError, ModelHandle, ModelSpec, PairPrompt,
    PictureRules, Pictures, Pipeline, ReplicaHandle, Task,
};
pub use cluster::{ClusterOptions, Registration, Resolver, ShardRecord, Store};
pub use engine::ReplicaSpec;
pub use guard::{GuardOptions, Guards};
pub use replica::{ModelKey, Routing};
pub use responses::ResponseStoreLimits;
pub use sequence::{Adapter, PromptIdentity};
pub use server::{BatchAnswer, BatchRunner, Router, RouterOptions};
pub use tasks::RequestLimits;
pub use telemetry::{Buckets, Kind, Labels, Sink, count_lost_log_lines};

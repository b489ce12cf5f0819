//! Metrics, spans and the request log line.
//!
//! - `call` follows a request from the port to its end, and `legs` each of its sequences from replica to replica.
//! - `steps` counts what an engine does. A token costs it one comparison; the tallies are locked once a step.
//! - `tally` holds the figures. They live as long as their model or replica, so no series outlives its subject.
//! - `families` names them for a `Sink`: `text` is Prometheus's, and the launcher has OTLP's. `aliases` repeats them
//!   under other servers' names.
//!
//! No label, attribute or log field holds a prompt, a key or an error's text, which may quote a prompt.

mod aliases;
mod call;
mod families;
mod histogram;
mod legs;
mod steps;
mod tally;
pub(crate) mod text;

pub(crate) use call::{Call, observe};
pub use families::{Kind, Labels, Sink};
pub use histogram::Buckets;
pub(crate) use legs::Legs;
pub(crate) use steps::{JobClock, StepFacts, StepRecorder};
pub(crate) use tally::{ModelTally, ReplicaTally, Tallies};

//! Decides what each step of a replica computes: token budgets, KV block tables, the prefix cache and preemption.
//!
//! The scheduler is a pure state machine. Its owner calls [`Scheduler::submit`] and [`Scheduler::cancel`] as clients
//! come and go, sends each [`Step`] from [`Scheduler::plan`] to the shards, and hands it back to
//! [`Scheduler::commit`] with the tokens that it gave.
//!
//! Everything rests on one promise of the shards: steps run strictly in order, and within a layer all KV of a step
//! is written before any is read. So a block may be read as soon as its write is planned, and reused as soon as its
//! last reader is. A recurrent state may be read only from the next step on.

mod cache;
mod chunk;
mod embeddings;
mod host_time;
mod incarnation;
mod input;
mod pace;
mod plan;
mod pool;
mod queue;
mod scheduler;
mod sequence;
mod stages;
mod state;
mod step;
mod window;

pub use input::{Limits, Placeholder, Request, Resume, Stages};
pub use plan::STEPS_IN_FLIGHT;
pub use scheduler::{Load, Scheduler, TooLong};
pub use step::{Embedded, Encoding, Finish, Open, Progress, Sampled, Snapshot, StateUse, Step, Work};

/// An id in the model's vocabulary.
pub type Token = u32;

/// Names a request for its whole life. The caller chooses it; a lower id is older, and goes first at equal priority.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RequestId(pub u64);

/// Names one incarnation of a request on the shards. Ids count from 1 and are never used twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SeqId(pub u64);

/// A block of the KV pool or of the window pool, or a slot of the state pool.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct BlockId(pub u32);

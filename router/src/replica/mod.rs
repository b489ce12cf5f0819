//! Replicas as sequences see them, whichever router drives them.
//!
//! - `handle` is one replica, and `set` all those of a model.
//! - `balancer` is the pure policy that picks one.
//! - `flight` follows a sequence from replica to replica, which is how a stream survives a crash.

mod balancer;
mod flight;
mod handle;
mod set;
#[cfg(test)]
mod tests;

pub use balancer::Routing;
pub(crate) use flight::Flight;
pub use handle::ModelKey;
pub(crate) use handle::{Driver, RemoteRouter, Replica, ReplicaStatus};
pub(crate) use set::ReplicaSet;

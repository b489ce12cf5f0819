//! The shard's face to routers and to its peers, and the only place that sees protobuf.

mod adapters;
mod group;
mod grpc;
mod memory;
mod rendezvous;
mod session;
mod wire;

pub use group::Group;
pub use grpc::routes;
pub use rendezvous::Rendezvous;
pub use session::{Job, Session};

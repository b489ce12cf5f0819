//! The flags that several commands share, each declared once.
//!
//! A flag that TGI has is also read from TGI's environment name; any other, from its name behind `SHARDFLEET_`.

mod as_text;
pub mod compat;
mod credentials;
pub mod draft;
mod fleet;
mod frontend;
mod gpu;
mod guards;
mod image;
mod launch;
mod limits;
pub mod line;
pub mod lora;
mod model;
mod overrides;
pub mod parse;
mod pictures;
mod quantize;
mod replica;
mod service;
pub mod settings;
mod shard;
mod task;
mod telemetry;

pub use credentials::CredentialArgs;
pub use frontend::FrontendArgs;
pub use gpu::GpuSelection;
pub use launch::LaunchArgs;
pub use model::{ModelArgs, NameArgs};
pub use replica::{DeviceArg, ReplicaArgs};
pub use service::AddressArgs;
pub use shard::{ShardArgs, ShardSpec};
pub use telemetry::{LogArgs, TelemetryArgs};

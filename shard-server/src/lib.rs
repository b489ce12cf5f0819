//! One rank of a replica: it loads its slice of a model, meets its peers, and runs the steps that a router sends.
//!
//! One thread owns the device and runs steps in order. The async side only moves messages and watches deadlines.
//! Whatever goes wrong ends the shard with a [`Failure`]: the replica is the unit of recovery.
//!
//! The folders are layers, and each uses only those after it: `service`, `runners`, `speculation`, `footprint`,
//! `models`, `loader`.

mod adapters;
mod assignment;
mod check;
mod device;
mod footprint;
mod loader;
mod models;
pub mod profile;
pub mod runners;
mod service;
mod speculation;
mod status;
mod warm_up;

use std::{sync::Arc, time::Duration};

pub use adapters::{AdapterReader, RankAdapter};
pub use assignment::{Assignment, Budgets, SidePools};
pub use check::check_weights;
pub use footprint::{PipelineFootprint, RankFootprint};
use shardfleet_checkpoint::{HubOptions, Manifest, Overrides};
pub use shardfleet_cpu::Isa;
use shardfleet_grammar::Grammars;
use shardfleet_proto::transport::{Address, Credentials, Listener};
pub use speculation::MAX_DRAFT;
pub use status::{Cause, Failure, Phase};
use tokio::sync::{mpsc, oneshot};

use crate::{
    runners::RunnerType,
    service::{Rendezvous, Session},
};

/// What a rank runs on.
pub enum Device {
    Cpu { isa: Isa, threads: usize },
    Cuda(shardfleet_cuda::Options),
}

pub struct ShardOptions {
    pub assignment: Assignment,
    /// Of the assignment's files, from before they are loaded.
    pub manifest: Manifest,
    /// Part of its identity, though routers apply those that the assignment does not show.
    pub overrides: Overrides,
    /// Where adapters come from.
    pub hub: HubOptions,
    pub device: Device,
    /// Rank 0's address; every other rank needs it.
    pub master: Option<Address>,
    pub credentials: Credentials,
    pub rendezvous_timeout: Duration,
    /// The most tokens to draft for a sequence in a step, up to [`MAX_DRAFT`].
    pub speculate: usize,
}

/// Serves until it fails, or until `stop` completes and the router has no sequence left here.
///
/// The device thread cannot be interrupted, so the process should exit when this returns.
pub async fn run(
    options: ShardOptions,
    listener: Listener,
    enter: impl Fn(Phase) + Send + 'static,
    stop: impl Future<Output = ()>,
) -> Result<(), Failure> {
    let Assignment { tokenizer_dir, config, rank, .. } = &options.assignment;
    let runner = RunnerType::of(&options.assignment);
    let grammars = (*rank == 0 && runner.samples()).then(|| Grammars::new(tokenizer_dir.clone(), config.vocab_size));
    let (session, jobs) = Session::new(runner, grammars);
    let (lost_sender, mut lost) = mpsc::channel(1);
    let (rendezvous, joins) = Rendezvous::new(&options, lost_sender);
    let server = listener.serve(service::routes(&options, session.clone(), joins)?);

    let (ended, device) = oneshot::channel();
    let device_session = Arc::clone(&session);
    let work = move || _ = ended.send(device::run(&options, rendezvous, &device_session, jobs, enter));
    // NVIDIA's compiler and libraries expect the stack of a C thread.
    std::thread::Builder::new().name("device".into()).stack_size(16 << 20).spawn(work).map_err(Failure::of_host)?;

    let drained = async {
        stop.await;
        session.unused().await;
    };
    tokio::select! {
        biased;
        () = drained => Ok(()),
        ended = device => ended.unwrap_or_else(|_| Err(Failure::other("the device thread panicked"))),
        Some(failure) = lost.recv() => Err(failure),
        failure = session.overdue() => Err(failure),
        served = server => served.map_err(Failure::other),
    }
}

//! Checks a GPU against the CPU back end, from single instructions up to two ranks, and then times it.
//!
//! The order is such that the first failure is the nearest to its cause. A fault spoils a process's context for good,
//! so whoever runs the checks should go on in a new process after one fails.

mod bench;
mod images;
mod invariance;
mod kernels;
mod layer_timings;
mod layers;
mod model;
mod primitives;
mod products;
mod sampling;
mod stopwatch;
mod sweep;
mod timings;
mod weights;

use std::path::Path;

pub use invariance::CHECKS as INVARIANCE;
pub use kernels::CHECKS as KERNELS;
pub use model::CHECKS as GRAPHS;
pub use model::run_rank;
pub use primitives::CHECKS as PRIMITIVES;
use shardfleet_backend::Precision;
pub use sweep::CHECKS as SWEEP;
pub use timings::CHECKS as TIMINGS;

/// What to check, and how hard.
#[derive(Clone, Copy)]
pub struct Setup {
    pub ordinal: usize,
    pub precision: Precision,
    /// Keeps to tiny shapes, for an emulator or a sanitizer.
    pub small: bool,
    /// Where a sweep writes.
    pub table: Option<&'static Path>,
}

/// What a check found, or why it failed.
pub type Outcome = Result<String, Box<dyn std::error::Error>>;

pub struct Check {
    pub name: &'static str,
    pub run: fn(Setup) -> Outcome,
}

/// The error of a check that cannot run here, and why.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Skipped(pub &'static str);

//! The CUDA back end: one GPU as one rank of a replica.
//!
//! Every operation only queues work on one stream. Tokens, block tables and sampling rules live on the device, so a
//! plain step is one upload of changes, one graph, the output layer, the sampler and one download, and the next step is
//! queued before this one's tokens reach the host. NVIDIA's libraries are found, and the kernels compiled, at run time.

mod adapters;
mod attention;
mod backend;
mod buffer;
mod compiler;
mod delta_net;
pub mod devices;
mod download;
mod experts;
mod ffi;
mod footprint;
mod graphs;
mod images;
pub mod libraries;
mod matrix;
mod method;
mod packing;
mod params;
mod peers;
mod pool_size;
mod products;
mod sampler;
pub mod selftest;
mod step;
mod tiling;
mod tuning;
mod upload;

use std::path::PathBuf;

pub use attention::{check_biased_heads, check_heads};
pub use backend::Cuda;
pub use delta_net::check_delta_heads;
pub use ffi::nccl::invitation;
pub use footprint::{CudaFootprint, NCCL_BYTES};
pub use images::{check_image_shapes, check_tower_heads};
use shardfleet_backend::{Error, Precision, Result};

use crate::devices::Gpu;

/// What to try when ranks that have met cannot reach one another through NCCL.
pub const NCCL_ADVICE: &str = "NCCL_DEBUG=INFO shows where it stops. Within a host, try NCCL_P2P_DISABLE=1, then \
    NCCL_CUMEM_HOST_ENABLE=0, and give a container --shm-size=1g --ulimit memlock=-1. Across hosts, name the network \
    with NCCL_SOCKET_IFNAME, and try NCCL_IB_DISABLE=1";

/// Rises whenever ranks come to call NCCL differently, since those of one group must all call it alike.
pub const COLLECTIVES_VERSION: u32 = 1;

#[derive(Clone, Debug)]
pub struct Options {
    /// The GPU's index among the visible ones.
    pub ordinal: usize,
    /// The share of the GPU's total memory that this shard may take.
    pub memory_fraction: f64,
    /// Whether the user chose the size of the KV pool, so that it may not shrink to fit.
    pub pool_given: bool,
    /// Whether decoding steps replay CUDA graphs.
    pub graphs: bool,
    /// Whether a step is queued while the one before it runs.
    pub overlap: bool,
    /// Whether a long context is divided among blocks.
    pub split_kv: bool,
    /// Whether a row's bits must be the same in any batch.
    pub batch_invariant: bool,
    /// A table of timings, by which to choose among kernels.
    pub tuning: Option<PathBuf>,
    /// Whether another rank of the group may be on the same GPU.
    pub share_gpu: bool,
}

/// The precision in which `gpu` runs weights that are asked for in `asked`.
pub fn precision_on(gpu: &Gpu, asked: Precision) -> Result<Precision> {
    match asked {
        Precision::F32 => Err(Error::Device(
            "the CUDA kernels have no float32: pass --dtype bfloat16 or --dtype float16, or use --device cpu".into(),
        )),
        Precision::Bf16 if !gpu.has_bf16() => {
            tracing::warn!("{gpu} has no bfloat16, so the weights load as float16");
            Ok(Precision::F16)
        }
        same => Ok(same),
    }
}

//! One GPU as a back end: what it holds, and how it starts and joins its group.

mod images;
mod layers;
mod operations;
mod pictures;
mod stepping;

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use shardfleet_backend::{AttentionShape, BLOCK_SIZE, Error, HostLinear, Limits, Precision, Result, Tensors, Usage};

use crate::{
    Options,
    adapters::AdapterSlots,
    attention::{Attention, KvPool},
    buffer::Buffer,
    compiler::{self, Unit},
    delta_net::{DeltaNet, Scanner},
    devices::{self, Gpu},
    download::{Download, StepOutput},
    experts::{Experts, Mixer},
    ffi::{
        driver::{Context, Kernel, Module},
        memory::{Array, Pinned, Ptr},
        nccl::Nccl,
    },
    footprint::{gathered_logits, max_picks, nccl_bytes, row_scratch_bytes},
    graphs::Graphs,
    images::Images,
    libraries::{self, Kind},
    matrix::{Epilogue, Matrix},
    params::{
        AddParams, AppendParams, ColumnsParams, GatherParams, MapParams, NORM_THREADS, NormParams, PoolParams,
        PositionParams, ROW_THREADS, ScaleParams,
    },
    peers::Peers,
    pool_size::{self, Memory, PoolRequest},
    precision_on,
    products::{Products, Settings},
    sampler::Sampler,
    step::Step,
    tuning::Tuning,
    upload::Uploader,
};

const POOL_THREADS: u32 = 32;

struct Kernels {
    add_positions: Kernel<PositionParams>,
    add_norm: Kernel<NormParams>,
    scale_rows: Kernel<ScaleParams>,
    map_rows: Kernel<MapParams>,
    gather_rows: Kernel<GatherParams>,
    pool_rows: Kernel<PoolParams>,
    append_tokens: Kernel<AppendParams>,
    add_sums: Kernel<AddParams>,
    copy_columns: Kernel<ColumnsParams>,
}

impl Kernels {
    fn find(module: &Module) -> Result<Self> {
        Ok(Self {
            add_positions: module.kernel("add_positions", ROW_THREADS, 0)?,
            add_norm: module.kernel("add_norm", NORM_THREADS, 4 * NORM_THREADS / 32)?,
            scale_rows: module.kernel("scale_rows", ROW_THREADS, 0)?,
            map_rows: module.kernel("map_rows", ROW_THREADS, 0)?,
            gather_rows: module.kernel("gather_rows", ROW_THREADS, 0)?,
            pool_rows: module.kernel("pool_rows", POOL_THREADS, 0)?,
            append_tokens: module.kernel("append_tokens", ROW_THREADS, 0)?,
            add_sums: module.kernel("add_sums", ROW_THREADS, 0)?,
            copy_columns: module.kernel("copy_columns", ROW_THREADS, 0)?,
        })
    }
}

/// A GPU, as one rank of a replica. It stays on the thread that made it.
pub struct Cuda {
    // These two drop first and in this order: NCCL waits for the graphs that use it, and freeing memory for NCCL.
    pub(crate) graphs: Graphs,
    peers: Option<Peers>,

    pub(crate) context: Arc<Context>,
    pub(crate) module: Module,
    pub(crate) uploader: Uploader,
    pub(crate) precision: Precision,
    gpu: Gpu,
    options: Options,
    pub(crate) tuning: Tuning,
    pub(crate) limits: Limits,
    rank: usize,
    kernels: Kernels,
    pub(crate) products: Products,
    adapters: AdapterSlots,
    step: Step,
    /// One for each KV pool, which brings the shape of the heads.
    attention: Vec<Attention>,
    mixer: Mixer,
    /// Once a recurrent layer has loaded.
    scanner: Option<Scanner>,
    /// For a model that makes images or takes pictures.
    images: Option<Images>,
    /// Once rows have been read in the middle of a step.
    received: Option<Pinned>,
    /// On rank 0.
    sampler: Option<Sampler>,
    /// In a group, every rank's logits.
    all_logits: Array<f32>,
    chosen: Array<u32>,
    download: Download,
    /// What the step has emitted.
    output: StepOutput,
    /// When the step that is not yet collected was finished, and how long it may take.
    finished: Option<(Instant, Duration)>,
}

impl Cuda {
    pub fn new(options: &Options, precision: Precision, rank: usize, limits: Limits) -> Result<Self> {
        let context = Context::open(options.ordinal)?;
        let gpu = devices::describe(context.ordinal())?;
        gpu.check_supported()?;
        log_memory(&context, "the context")?;
        let (precision, ranks) = (precision_on(&gpu, precision)?, limits.vocab.len());
        if ranks > 1 {
            // A missing library should show before the weights load.
            libraries::open(Kind::Nccl)?;
        }
        let tuning = options.tuning.as_deref().map(|path| Tuning::load(path, &gpu)).transpose()?.unwrap_or_default();
        let module = Module::load(&context, &compiler::cubin(gpu.capability, precision, Unit::Common)?)?;
        let mut uploader = Uploader::new(&context, &module)?;
        let max_picks = max_picks(&limits);
        let samples = limits.samples();
        let sampler =
            (rank == 0 && samples).then(|| Sampler::new(&context, &module, &mut uploader, &limits, max_picks));
        let settings = Settings {
            capability: gpu.capability,
            precision,
            step_tokens: limits.step_tokens,
            batch_invariant: options.batch_invariant && !limits.images,
            only_our_order: limits.sum_tree.is_some(),
        };
        let mut products = Products::new(&context, &module, settings)?;
        log_memory(&context, "cuBLAS")?;
        products.scratch.make_room(row_scratch_bytes(&limits))?;
        Ok(Self {
            graphs: Graphs::new(if options.graphs && samples { limits.sequences } else { 0 }),
            peers: None,
            kernels: Kernels::find(&module)?,
            products,
            adapters: AdapterSlots::new(&context, &module)?,
            step: Step::new(&context, &limits)?,
            attention: Vec::new(),
            mixer: Mixer::new(&context, (gpu.capability, precision), limits.step_tokens)?,
            scanner: None,
            received: None,
            images: (limits.images || limits.pictures)
                .then(|| Images::new(&context, gpu.capability, precision))
                .transpose()?,
            sampler: sampler.transpose()?,
            all_logits: Array::unset(&context, gathered_logits(&limits))?,
            chosen: Array::unset(&context, max_picks)?,
            download: Download::new(&context, &limits)?,
            output: StepOutput::Nothing,
            finished: None,
            options: options.clone(),
            context,
            module,
            uploader,
            precision,
            gpu,
            tuning,
            limits,
            rank,
        })
    }

    /// The GPU that the driver really opened.
    pub fn gpu(&self) -> &Gpu {
        &self.gpu
    }

    /// The precision of the weights, which differs from the one asked for on a GPU without bfloat16.
    pub fn precision(&self) -> Precision {
        self.precision
    }

    /// The sizes of batch that have graphs. Each is recorded the second time that it runs.
    pub fn graph_buckets(&self) -> Vec<usize> {
        self.graphs.buckets.clone()
    }

    /// Names all that decides the bits of its results, given the model and the division among ranks, once that has loaded.
    pub fn arithmetic(&self) -> String {
        let version =
            |kind| libraries::open(kind).map_or_else(|_| String::new(), |library| library.version.to_string());
        let (capability, kernels, nvrtc) = (self.gpu.capability, compiler::source_digest(), version(Kind::Nvrtc));
        // Where cuBLAS has been shown to give the bits of our own kernel, its version makes no difference.
        let library = match self.products.library_orders() {
            _ if !self.options.batch_invariant || self.limits.images => {
                format!(", cuBLAS {} in any order", version(Kind::Cublas))
            }
            orders if orders.is_empty() => String::new(),
            orders => format!(", cuBLAS {} in the orders {orders:x?}", version(Kind::Cublas)),
        };
        let tower =
            if self.limits.pictures { format!(", a tower on cuBLAS {}", version(Kind::Cublas)) } else { String::new() };
        format!("cuda {capability}, kernels {kernels}, NVRTC {nvrtc}{library}{tower}")
    }

    /// How many of the `planned` blocks fit, in every one of `pools`, beside what each rank of the group now holds.
    pub fn agree_on_blocks(&mut self, planned: usize, pools: &[AttentionShape], patience: Duration) -> Result<usize> {
        let (free, total) = self.context.memory()?;
        let wanted = PoolRequest {
            planned,
            least: self.limits.sequence_tokens.div_ceil(BLOCK_SIZE),
            block_bytes: pools.iter().map(|it| it.layers * KvPool::block_bytes(it.heads())).sum(),
        };
        let fraction = (!self.options.pool_given).then_some(self.options.memory_fraction);
        let memory = Memory { total, free, ours: self.context.allocated(), nccl: nccl_bytes(&self.limits) };
        let own = pool_size::blocks(memory, wanted, fraction)?;
        log_memory(&self.context, "the graphs")?;
        self.peers.as_mut().map_or(Ok(own), |peers| peers.least(own as u32, patience).map(|least| least as usize))
    }

    /// What `pool` holds is lost. Graphs that were recorded on it still run.
    pub fn resize_pool(&mut self, pool: &mut KvPool, blocks: usize) -> Result<()> {
        pool.resize(&self.context, &mut self.uploader, blocks)?;
        log_memory(&self.context, "the KV pool")
    }

    /// Connects this rank to the others, by rank 0's [`crate::invitation`]. A group must do so before its first step.
    pub fn join(&mut self, invitation: &[u8], patience: Duration) -> Result<()> {
        log_memory(&self.context, "the weights")?;
        let nccl = Nccl::join(&self.context, invitation, self.rank, self.limits.vocab.len(), patience)?;
        let device = (&self.context, &self.module, &mut self.uploader);
        self.peers = Some(Peers::new(nccl, device, &self.limits, self.options.batch_invariant)?);
        log_memory(&self.context, "joining NCCL")
    }

    pub(crate) fn load(&mut self, parts: &[HostLinear<'_>], epilogue: Epilogue, usage: Usage) -> Result<Matrix> {
        self.products.load((&mut self.uploader, &self.tuning), parts, epilogue, usage)
    }

    fn nccl(&self) -> Option<&Nccl> {
        self.peers.as_ref().map(|peers| &peers.nccl)
    }

    fn gather_rows(&self, rows: Ptr<u32>, count: usize, input: &Buffer, out: Ptr<u8>) -> Result<()> {
        let params = GatherParams { rows, input: input.bytes(0), out, row_bytes: input.row_bytes() as u32 };
        self.kernels.gather_rows.launch([count, 1], params)
    }
}

/// What is neither free nor in our own arrays belongs to the driver, the libraries, the graphs and other programs.
fn log_memory(context: &Context, after: &str) -> Result<()> {
    let ((free, total), ours) = (context.memory()?, context.allocated());
    let (free_mib, others_mib) = (free >> 20, total.saturating_sub(free + ours) >> 20);
    tracing::debug!(after, free_mib, ours_mib = ours >> 20, others_mib, "GPU memory");
    Ok(())
}

fn blame(peers: Option<&Nccl>, error: Error, waited: Duration) -> Error {
    match peers {
        Some(peers) => peers.blame(error, waited),
        None => error,
    }
}

impl Tensors for Cuda {
    type Matrix = Matrix;
    type Vector = Array<f32>;
    type Buffer = Buffer;
    type Experts = Experts;
    type DeltaNet = DeltaNet;
}

//! The operations of a model, as launches.

use std::{
    ops::Range,
    sync::Arc,
    time::{Duration, Instant},
};

use shardfleet_backend::{
    Activation, AttentionShape, BLOCK_SIZE, Batch, BufferKind, Collective, Error, Graph, HostLinear, HostMatrix,
    Limits, LoadWeights, Masks, Norm, Operations, PagedAttention, Pooler, Pooling, Precision, Result, Sampling,
    SamplingRules, ScoredToken, Slot, Stepping, Tensors,
};

use crate::{
    Options,
    attention::{Attention, KvPool},
    buffer::Buffer,
    compiler,
    devices::{self, Gpu},
    download::{Download, StepOutput},
    ffi::{
        driver::{Context, Kernel, Module, Recording},
        memory::{Array, Ptr},
        nccl::{Floats, Nccl},
    },
    footprint::{gathered_logits, max_picks, qkv_scratch_bytes, row_scratch_bytes},
    graphs::Graphs,
    libraries::{self, Kind},
    matrix::{Epilogue, Matrix, send_floats},
    params::{
        self, AppendParams, EmbedParams, GatherParams, NORM_THREADS, NormParams, PoolParams, PositionParams,
        ROW_THREADS, ScaleParams, padded,
    },
    pool_size::{self, Memory, PoolRequest},
    precision_on,
    products::Products,
    sampler::{Logits, Sampler},
    step::Step,
    upload::Uploader,
};

const POOL_THREADS: u32 = 32;

struct Kernels {
    add_positions: Kernel<PositionParams>,
    add_norm: Kernel<NormParams>,
    scale_rows: Kernel<ScaleParams>,
    gather_rows: Kernel<GatherParams>,
    pool_rows: Kernel<PoolParams>,
    append_tokens: Kernel<AppendParams>,
}

impl Kernels {
    fn find(module: &Module) -> Result<Self> {
        Ok(Self {
            add_positions: module.kernel("add_positions", ROW_THREADS, 0)?,
            add_norm: module.kernel("add_norm", NORM_THREADS, 4 * NORM_THREADS / 32)?,
            scale_rows: module.kernel("scale_rows", ROW_THREADS, 0)?,
            gather_rows: module.kernel("gather_rows", ROW_THREADS, 0)?,
            pool_rows: module.kernel("pool_rows", POOL_THREADS, 0)?,
            append_tokens: module.kernel("append_tokens", ROW_THREADS, 0)?,
        })
    }
}

/// A GPU, as one rank of a replica. It stays on the thread that made it.
pub struct Cuda {
    // These two drop first and in this order: NCCL waits for the graphs that use it, and freeing memory for NCCL.
    pub(crate) graphs: Graphs,
    peers: Option<Nccl>,

    pub(crate) context: Arc<Context>,
    pub(crate) module: Module,
    pub(crate) uploader: Uploader,
    pub(crate) precision: Precision,
    gpu: Gpu,
    options: Options,
    limits: Limits,
    rank: usize,
    kernels: Kernels,
    pub(crate) products: Products,
    step: Step,
    /// One for each KV pool, which brings the shape of the heads.
    attention: Vec<Attention>,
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
        let (precision, ranks) = (precision_on(&gpu, precision)?, limits.vocab.len());
        if ranks > 1 {
            // A missing library should show before the weights load.
            libraries::open(Kind::Nccl)?;
        }
        let module = Module::load(&context, &compiler::cubin(gpu.capability, precision, None)?)?;
        let mut uploader = Uploader::new(&context, &module)?;
        let max_picks = max_picks(&limits);
        let samples = limits.samples();
        let sampler =
            (rank == 0 && samples).then(|| Sampler::new(&context, &module, &mut uploader, &limits, max_picks));
        let mut products = Products::new(&context, &module, (gpu.capability, precision), limits.step_tokens)?;
        products.scratch.make_room(row_scratch_bytes(&limits))?;
        Ok(Self {
            graphs: Graphs::new(if options.graphs && samples { limits.sequences } else { 0 }),
            peers: None,
            kernels: Kernels::find(&module)?,
            products,
            step: Step::new(&context, &limits)?,
            attention: Vec::new(),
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

    /// How many of the `planned` blocks fit beside what is loaded now, in every one of `pools`.
    pub fn pool_blocks(&self, planned: usize, pools: &[AttentionShape]) -> Result<usize> {
        let (free, total) = self.context.memory()?;
        let wanted = PoolRequest {
            planned,
            least: self.limits.sequence_tokens.div_ceil(BLOCK_SIZE),
            block_bytes: pools.iter().map(|it| it.layers * KvPool::block_bytes(it.kv_heads(), it.head_dim)).sum(),
        };
        let fraction = (!self.options.pool_given).then_some(self.options.memory_fraction);
        pool_size::blocks(Memory { total, free, ours: self.context.allocated() }, wanted, fraction)
    }

    /// Connects this rank to the others, by rank 0's [`crate::invitation`]. A group must do so before its first step.
    pub fn join(&mut self, invitation: &[u8], patience: Duration) -> Result<()> {
        self.peers = Some(Nccl::join(&self.context, invitation, self.rank, self.limits.vocab.len(), patience)?);
        Ok(())
    }

    fn load(&mut self, parts: &[HostLinear<'_>], epilogue: Epilogue) -> Result<Matrix> {
        let matrix = Matrix::load(&self.context, &mut self.uploader, self.precision, parts, epilogue)?;
        self.products.prepare(&matrix)?;
        Ok(matrix)
    }

    fn gather_rows(&self, rows: Ptr<u32>, count: usize, input: &Buffer, out: Ptr<u8>) -> Result<()> {
        let params = GatherParams { rows, input: input.bytes(0), out, row_bytes: input.row_bytes() as u32 };
        self.kernels.gather_rows.launch([count, 1], params)
    }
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
}

impl LoadWeights for Cuda {
    fn matrix(&mut self, parts: &[HostLinear<'_>], activation: Activation) -> Result<Matrix> {
        self.load(parts, Epilogue::Activate(activation))
    }

    fn gated_matrix(&mut self, gate: &HostLinear<'_>, up: &HostLinear<'_>) -> Result<Matrix> {
        self.load(&[gate.clone(), up.clone()], Epilogue::Gate)
    }

    fn vector(&mut self, values: &HostMatrix<'_>) -> Result<Array<f32>> {
        let vector = Array::unset(&self.context, padded(values.columns.len()))?;
        send_floats(&mut self.uploader, &vector, 0, values)?;
        Ok(vector)
    }
}

impl Operations for Cuda {
    fn buffer(&mut self, rows: usize, width: usize, kind: BufferKind) -> Result<Buffer> {
        Buffer::new(&self.context, rows, width, kind)
    }

    fn embed(&mut self, table: &Matrix, out: &mut Buffer) -> Result<()> {
        let (own, rows) = (&self.limits.vocab[self.rank], self.step.rows);
        assert!(table.outputs >= own.len() && table.input_stride == out.stride);
        let params = EmbedParams {
            rows: self.step.row_table.ptr(),
            tokens: self.step.tokens.ptr(),
            table: table.weights(),
            out: out.floats(rows),
            sequence_tokens: self.step.sequence_tokens as u32,
            first_token: own.start as u32,
            token_count: own.len() as u32,
            stride: out.stride as u32,
        };
        self.products.embed(table).launch([rows, 1], params)
    }

    fn add_positions(&mut self, positions: &Matrix, segments: Option<&Matrix>, out: &mut Buffer) -> Result<()> {
        assert!([Some(positions), segments].into_iter().flatten().all(|table| table.columns == out.stride));
        let params = PositionParams {
            rows: self.step.row_table.ptr(),
            positions: positions.dense(),
            segments: segments.map_or(Ptr::NULL, Matrix::dense),
            out: out.floats(self.step.rows),
            stride: out.stride as u32,
        };
        self.kernels.add_positions.launch([self.step.rows, 1], params)
    }

    fn add_norm(
        &mut self,
        residual: &mut Buffer,
        delta: Option<&Buffer>,
        norm: &Norm<Array<f32>>,
        out: &mut Buffer,
    ) -> Result<()> {
        let rows = self.step.rows;
        let params = NormParams {
            residual: residual.floats(rows),
            delta: delta.map_or(Ptr::NULL, |delta| delta.floats(rows)),
            weight: norm.weight.range(0, out.stride),
            bias: norm.bias.as_ref().map_or(Ptr::NULL, |bias| bias.range(0, out.stride)),
            out: out.halves(rows),
            width: out.width as u32,
            stride: out.stride as u32,
            centred: norm.centred.into(),
            in_place: norm.in_place.into(),
            epsilon: norm.epsilon,
        };
        self.kernels.add_norm.launch([rows, 1], params)
    }

    fn linear(&mut self, input: &Buffer, weight: &Matrix, out: &mut Buffer) -> Result<()> {
        self.products.multiply(self.step.rows, input, weight, out)
    }

    fn scale(&mut self, buffer: &mut Buffer, factor: f32) -> Result<()> {
        let (rows, stride) = (self.step.rows, buffer.stride);
        let params = ScaleParams { values: buffer.floats(rows), stride: stride as u32, factor };
        self.kernels.scale_rows.launch([rows, stride.div_ceil(8 * ROW_THREADS as usize)], params)
    }

    fn all_reduce(&mut self, buffer: &mut Buffer) -> Result<()> {
        let mut values = Floats { start: buffer.floats(self.step.rows), count: self.step.rows * buffer.stride };
        self.peers.as_mut().map_or(Ok(()), |peers| peers.all_reduce(&mut values))
    }

    fn keep_outputs(&mut self, buffers: [&mut Buffer; 2]) -> Result<()> {
        let Some(kept) = self.step.kept else { return Ok(()) };
        for buffer in buffers {
            // Blocks run in any order, so moving rows in place could overwrite one that is yet to move.
            let bytes = kept * buffer.row_bytes();
            self.gather_rows(self.step.kept_rows.ptr(), kept, buffer, self.products.scratch.range(0, bytes))?;
            self.products.scratch.copy_to(buffer.bytes(kept), bytes)?;
        }
        (self.step.rows, self.step.has_dropped_rows) = (kept, true);
        Ok(())
    }
}

impl PagedAttention for Cuda {
    type KvPool = KvPool;

    fn kv_pool(&mut self, shape: AttentionShape) -> Result<KvPool> {
        self.products.scratch.make_room(qkv_scratch_bytes(&self.limits, shape.heads()))?;
        let pool = KvPool::new(&self.context, &shape, self.attention.len())?;
        let (context, split_kv) = (&self.context, self.options.split_kv);
        self.attention.push(Attention::new(context, &self.module, &mut self.uploader, shape, &self.limits, split_kv)?);
        Ok(pool)
    }

    fn add_blocks(&mut self, slot: Slot, blocks: &[u32]) {
        self.step.add_blocks(&mut self.uploader, slot, blocks);
    }

    fn rotate_and_store(
        &mut self,
        qkv: &mut Buffer,
        norms: Option<&[Norm<Array<f32>>; 2]>,
        pool: &mut KvPool,
        layer: usize,
    ) -> Result<()> {
        self.attention[pool.index].rotate_and_store(&self.step, qkv, norms, pool, layer)
    }

    fn attend(&mut self, qkv: &Buffer, pool: &KvPool, layer: usize, out: &mut Buffer) -> Result<()> {
        self.attention[pool.index].attend(&self.step, qkv, pool, layer, out)
    }
}

impl Sampling for Cuda {
    fn max_picks(&self) -> usize {
        max_picks(&self.limits)
    }

    fn guess(&mut self, slot: Slot, first: usize, tokens: &[u32]) {
        self.uploader.write(&self.step.tokens, slot.0 * self.step.sequence_tokens + first, tokens);
    }

    fn gather(&mut self, input: &Buffer, picks: Range<usize>, out: &mut Buffer) -> Result<()> {
        assert_eq!(input.row_bytes(), out.row_bytes());
        self.step.rows = picks.len();
        self.gather_rows(
            self.step.pick_rows.range(picks.start, picks.len()),
            picks.len(),
            input,
            out.bytes(picks.len()),
        )
    }

    fn sample(&mut self, logits: &Buffer, picks: Range<usize>, masks: &Masks) -> Result<()> {
        let (count, stride) = (picks.len(), logits.stride);
        let (mut start, chosen) = (logits.floats(count), self.chosen.range(0, count));
        if let Some(peers) = &mut self.peers {
            let (part, all) = (Floats { start, count: count * stride }, peers.size() * count * stride);
            start = self.all_logits.range(0, all);
            peers.all_gather(&part, Some(&mut Floats { start, count: all }))?;
        }
        if let Some(sampler) = &mut self.sampler {
            sampler.choose(&mut self.uploader, &self.step, Logits { start, stride }, (picks.clone(), masks), chosen)?;
        }
        if let Some(peers) = &mut self.peers {
            peers.broadcast(&mut Floats { start: chosen.cast(), count }, 0)?;
        }
        let params = AppendParams {
            picks: self.step.picks.range(picks.start, count),
            chosen,
            tokens: self.step.tokens.ptr(),
            sequence_tokens: self.step.sequence_tokens as u32,
            count: count as u32,
        };
        self.kernels.append_tokens.launch([count.div_ceil(ROW_THREADS as usize), 1], params)
    }
}

impl Pooler for Cuda {
    fn pool(&mut self, input: &Buffer, pooling: Pooling, out: &mut Buffer) -> Result<()> {
        assert_eq!(input.stride, out.stride);
        let (input, spans) = (input.floats(self.step.rows), self.step.span_count);
        let pooling = match pooling {
            Pooling::First => params::POOL_FIRST,
            Pooling::Last => params::POOL_LAST,
            Pooling::Mean => params::POOL_MEAN,
            Pooling::Max => params::POOL_MAX,
        };
        self.step.rows = spans;
        let params =
            PoolParams { span_ends: self.step.span_ends.range(0, spans), input, out: out.target(spans, 0), pooling };
        self.kernels.pool_rows.launch([spans, out.stride.div_ceil(8 * POOL_THREADS as usize)], params)
    }

    fn emit(&mut self, rows: &Buffer) -> Result<()> {
        assert_eq!(rows.width, self.limits.emitted_width);
        self.output = StepOutput::Rows(rows.floats(self.step.span_count), self.step.span_count);
        Ok(())
    }

    fn emitted(&self) -> &[f32] {
        &self.download.rows
    }
}

impl Stepping for Cuda {
    fn open(&mut self, slot: Slot, tokens: &[u32], prompt_length: usize, rules: SamplingRules) {
        self.step.open(&mut self.uploader, slot, tokens);
        if let Some(sampler) = &mut self.sampler {
            sampler.open(&mut self.uploader, slot, prompt_length, &rules);
        }
    }

    fn begin(&mut self, batch: &Batch) -> Result<()> {
        self.uploader.patience = batch.patience;
        self.step.begin(&mut self.uploader, batch, self.graphs.bucket(batch));
        for attention in &mut self.attention {
            attention.plan(&mut self.uploader, &batch.spans, &self.step);
        }
        self.uploader.flush().map_err(|error| blame(self.peers.as_ref(), error, batch.patience))
    }

    /// Only the layers are recorded. The few launches after them are queued while the layers run.
    fn run(&mut self, graph: Graph, operations: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        let (Graph::Layers, Some(rows)) = (graph, self.step.bucket) else { return operations(self) };
        match self.graphs.seen.get(&rows) {
            Some(Some(recording)) => recording.replay(),
            Some(None) => {
                let recording = Recording::capture(self.context.clone(), || operations(self))?;
                self.graphs.seen.entry(rows).or_default().insert(recording).replay()
            }
            None => {
                self.graphs.seen.insert(rows, None);
                operations(self)
            }
        }
    }

    fn finish(&mut self) -> Result<()> {
        let earlier = self.finished.replace((Instant::now(), self.uploader.patience));
        assert!(earlier.is_none(), "a step is collected before the next is finished");
        let count = self.step.pick_count;
        let output = match &self.sampler {
            Some(sampler) => StepOutput::Choices(sampler.choices.range(0, count), count),
            None => std::mem::take(&mut self.output),
        };
        self.download.start(output)
    }

    /// A step that is overdue counts as run, so that `collect` can say why it is not.
    fn is_idle(&mut self) -> Result<bool> {
        let Some((finished, patience)) = self.finished.filter(|_| self.options.overlap) else { return Ok(true) };
        self.peers.as_ref().map_or(Ok(()), Nccl::check_health)?;
        Ok(self.download.has_arrived()? || finished.elapsed() > patience)
    }

    fn collect(&mut self) -> Result<&[ScoredToken]> {
        let (finished, patience) = self.finished.take().expect("a step was finished");
        let (peers, left) = (self.peers.as_ref(), patience.saturating_sub(finished.elapsed()));
        self.download.wait(left, || peers.map_or(Ok(()), Nccl::check_health)).map_err(|error| match peers {
            None if self.context.is_stuck() => {
                Error::Device(format!("the GPU did not finish a step within {:.1} s", patience.as_secs_f32()))
            }
            _ => blame(peers, error, patience),
        })
    }
}

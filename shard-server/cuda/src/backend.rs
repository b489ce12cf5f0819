//! The operations of a model, as launches.

use std::{
    ops::Range,
    sync::Arc,
    time::{Duration, Instant},
};

use shardfleet_backend::{
    Activation, AttentionShape, BLOCK_SIZE, Backend, Batch, Choice, Collective, Error, Graph, Holds, HostLinear,
    HostMatrix, Limits, Masks, Norm, Pooling, Precision, Result, SamplingRules, Slot,
};

use crate::{
    Options,
    attention::{Attention, KvPool},
    compiler,
    devices::{self, Gpu},
    ffi::{
        cublas::{Cublas, Output, Product},
        driver::{Context, Kernel, Module, Recording},
        memory::{Array, Ptr},
        nccl::{Floats, Nccl},
    },
    graphs::Graphs,
    libraries::{self, Kind},
    params::{AppendParams, EmbedParams, GateParams, GatherParams, Half, NormParams, ROW_THREADS, padded},
    pool_size::{self, Memory, Wanted},
    precision_on,
    sampler::{Download, Logits, Sampler},
    step::Step,
    tensors::{Buffer, Matrix},
    upload::Uploader,
};

struct Kernels {
    embed: Kernel<EmbedParams>,
    add_norm: Kernel<NormParams>,
    silu_multiply: Kernel<GateParams>,
    gather_rows: Kernel<GatherParams>,
    append_tokens: Kernel<AppendParams>,
}

impl Kernels {
    fn find(module: &Module) -> Result<Self> {
        Ok(Self {
            embed: module.kernel("embed", ROW_THREADS, 0)?,
            add_norm: module.kernel("add_norm", ROW_THREADS, 4 * ROW_THREADS / 32)?,
            silu_multiply: module.kernel("silu_multiply", ROW_THREADS, 0)?,
            gather_rows: module.kernel("gather_rows", ROW_THREADS, 0)?,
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
    cublas: Cublas,
    step: Step,
    /// Made with the KV pool, which brings the shape of the heads.
    attention: Option<Attention>,
    /// On rank 0.
    sampler: Option<Sampler>,
    /// For a gated product before its gate, and for rows on their way to the front of a buffer.
    scratch: Array<u8>,
    /// In a group, every rank's logits.
    all_logits: Array<f32>,
    chosen: Array<u32>,
    download: Download,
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
        let module = Module::load(&context, &compiler::cubin(gpu.capability, precision)?)?;
        let mut uploader = Uploader::new(&context, &module)?;
        let max_picks = max_picks(&limits);
        let widest_part = padded(limits.vocab.iter().map(Range::len).max().unwrap_or(0));
        let sampler = (rank == 0).then(|| Sampler::new(&context, &module, &mut uploader, &limits, max_picks));
        Ok(Self {
            graphs: Graphs::new(if options.graphs { limits.sequences } else { 0 }),
            peers: None,
            kernels: Kernels::find(&module)?,
            cublas: Cublas::new(&context, precision)?,
            step: Step::new(&context, &limits)?,
            attention: None,
            sampler: sampler.transpose()?,
            scratch: Array::unset(&context, limits.step_tokens * padded(limits.widest_input) * 4)?,
            all_logits: Array::unset(&context, if ranks > 1 { ranks * max_picks * widest_part } else { 0 })?,
            chosen: Array::unset(&context, max_picks)?,
            download: Download::new(&context, if rank == 0 { limits.step_tokens } else { 0 })?,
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

    /// How many of the `planned` blocks fit beside what is loaded now.
    pub fn pool_blocks(&self, planned: usize, layers: usize, kv_heads: usize, head_dim: usize) -> Result<usize> {
        let (free, total) = self.context.memory()?;
        let wanted = Wanted {
            planned,
            least: self.limits.sequence_tokens.div_ceil(BLOCK_SIZE),
            block_bytes: layers * KvPool::block_bytes(kv_heads, head_dim),
        };
        let fraction = (!self.options.pool_given).then_some(self.options.memory_fraction);
        pool_size::blocks(Memory { total, free, ours: self.context.allocated() }, wanted, fraction)
    }

    /// Connects this rank to the others, by rank 0's [`crate::invitation`]. A group must do so before its first step.
    pub fn join(&mut self, invitation: &[u8], patience: Duration) -> Result<()> {
        self.peers = Some(Nccl::join(&self.context, invitation, self.rank, self.limits.vocab.len(), patience)?);
        Ok(())
    }

    fn attention(&self) -> &Attention {
        self.attention.as_ref().expect("there is a KV pool")
    }

    /// Where a gated product waits for its gate.
    fn gate_up(&self, out: &Buffer) -> Ptr<Half> {
        self.scratch.range(0, 2 * self.step.rows * out.row_bytes()).cast()
    }

    pub(crate) fn silu_multiply(&self, out: &Buffer) -> Result<()> {
        let (rows, stride) = (self.step.rows, out.stride);
        let params = GateParams { gate_up: self.gate_up(out), out: out.halves(rows), stride: stride as u32 };
        self.kernels.silu_multiply.launch([rows, stride.div_ceil(8 * ROW_THREADS as usize)], params)
    }

    fn gather_rows(&self, rows: Ptr<u32>, count: usize, input: &Buffer, out: Ptr<u8>) -> Result<()> {
        let params = GatherParams { rows, input: input.bytes(0), out, row_bytes: input.row_bytes() as u32 };
        self.kernels.gather_rows.launch([count, 1], params)
    }
}

/// A decoding step reads the output layer once up to this many sequences, and prompts are scored in runs as long.
fn max_picks(limits: &Limits) -> usize {
    limits.sequences.clamp(32, 256)
}

fn blame(peers: Option<&Nccl>, error: Error, waited: Duration) -> Error {
    match peers {
        Some(peers) => peers.blame(error, waited),
        None => error,
    }
}

fn dense<'a>(part: &HostLinear<'a>) -> HostMatrix<'a> {
    let shardfleet_backend::HostWeight::Dense(matrix) = &part.weight else { todo!() };
    matrix.clone()
}

impl Backend for Cuda {
    type Matrix = Matrix;
    type Vector = Array<f32>;
    type Buffer = Buffer;
    type KvPool = KvPool;

    fn matrix(&mut self, parts: &[HostLinear<'_>], _: Activation) -> Result<Matrix> {
        let parts = &parts.iter().map(dense).collect::<Vec<_>>();
        Matrix::load(&self.context, &mut self.uploader, self.precision, parts)
    }

    fn gated_matrix(&mut self, gate: &HostLinear<'_>, up: &HostLinear<'_>) -> Result<Matrix> {
        Ok(Matrix { gated: true, ..self.matrix(&[gate.clone(), up.clone()], Activation::Identity)? })
    }

    fn vector(&mut self, values: &HostMatrix<'_>) -> Result<Array<f32>> {
        let vector = Array::unset(&self.context, padded(values.columns.len()))?;
        let values = HostMatrix { load_as: Precision::F32, ..values.clone() };
        self.uploader.stream(vector.ptr().cast(), vector.bytes(), |bytes| values.copy_row(0, bytes))?;
        Ok(vector)
    }

    fn buffer(&mut self, rows: usize, width: usize, holds: Holds) -> Result<Buffer> {
        Buffer::new(&self.context, rows, width, holds)
    }

    fn kv_pool(&mut self, shape: AttentionShape) -> Result<KvPool> {
        let qkv_bytes = self.limits.step_tokens * (shape.query_heads() + 2 * shape.kv_heads()) * shape.head_dim * 2;
        if qkv_bytes > self.scratch.bytes() {
            self.scratch = Array::unset(&self.context, qkv_bytes)?;
        }
        let pool = KvPool::new(&self.context, &shape)?;
        let (context, split_kv) = (&self.context, self.options.split_kv);
        self.attention =
            Some(Attention::new(context, &self.module, &mut self.uploader, shape, &self.limits, split_kv)?);
        Ok(pool)
    }

    fn max_picks(&self) -> usize {
        max_picks(&self.limits)
    }

    fn open(&mut self, slot: Slot, tokens: &[u32], prompt_length: usize, rules: SamplingRules) {
        self.step.open(&mut self.uploader, slot, tokens);
        if let Some(sampler) = &mut self.sampler {
            sampler.open(&mut self.uploader, slot, prompt_length, &rules);
        }
    }

    fn add_blocks(&mut self, slot: Slot, blocks: &[u32]) {
        self.step.add_blocks(&mut self.uploader, slot, blocks);
    }

    fn begin(&mut self, batch: &Batch) -> Result<()> {
        self.uploader.patience = batch.patience;
        self.step.begin(&mut self.uploader, batch, self.graphs.bucket(batch));
        if let Some(attention) = &mut self.attention {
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

    fn embed(&mut self, table: &Matrix, out: &mut Buffer) -> Result<()> {
        let (own, rows) = (&self.limits.vocab[self.rank], self.step.rows);
        assert!(table.outputs >= own.len() && table.stride == out.stride);
        let params = EmbedParams {
            rows: self.step.row_table.ptr(),
            tokens: self.step.tokens.ptr(),
            table: table.values.ptr(),
            out: out.floats(rows),
            sequence_tokens: self.step.sequence_tokens as u32,
            first_token: own.start as u32,
            token_count: own.len() as u32,
            stride: out.stride as u32,
        };
        self.kernels.embed.launch([rows, 1], params)
    }

    fn add_positions(&mut self, _: &Matrix, _: Option<&Matrix>, _: &mut Buffer) -> Result<()> {
        todo!()
    }

    fn pool(&mut self, _: &Buffer, _: Pooling, _: &mut Buffer) -> Result<()> {
        todo!()
    }

    fn emit(&mut self, _: &Buffer) -> Result<()> {
        todo!()
    }

    fn emitted(&self) -> &[f32] {
        todo!()
    }

    fn add_norm(
        &mut self,
        residual: &mut Buffer,
        delta: Option<&Buffer>,
        norm: &Norm<Array<f32>>,
        out: &mut Buffer,
    ) -> Result<()> {
        let (weight, epsilon) = (&norm.weight, norm.epsilon);
        let rows = self.step.rows;
        let params = NormParams {
            residual: residual.floats(rows),
            delta: delta.map_or(Ptr::NULL, |delta| delta.floats(rows)),
            weight: weight.range(0, out.stride),
            out: out.halves(rows),
            width: out.width as u32,
            stride: out.stride as u32,
            epsilon,
        };
        self.kernels.add_norm.launch([rows, 1], params)
    }

    fn linear(&mut self, input: &Buffer, weight: &Matrix, out: &mut Buffer) -> Result<()> {
        let (rows, outputs) = (self.step.rows, weight.outputs);
        assert_eq!(input.stride, weight.stride);
        let product = Product {
            input: input.halves(rows),
            weight: weight.values.ptr(),
            out: out.output(rows),
            rows,
            inputs: weight.stride,
            outputs,
            out_stride: out.stride,
        };
        if !weight.gated {
            assert!(outputs <= out.stride);
            return self.cublas.multiply(product);
        }
        assert_eq!(outputs, 2 * out.stride);
        self.cublas.multiply(Product { out: Output::Half(self.gate_up(out)), out_stride: outputs, ..product })?;
        self.silu_multiply(out)
    }

    fn rotate_and_store(
        &mut self,
        qkv: &mut Buffer,
        _: Option<&[Norm<Array<f32>>; 2]>,
        pool: &mut KvPool,
        layer: usize,
    ) -> Result<()> {
        self.attention().rotate_and_store(&self.step, qkv, pool, layer)
    }

    fn keep_outputs(&mut self, buffers: [&mut Buffer; 2]) -> Result<()> {
        let Some(kept) = self.step.kept else { return Ok(()) };
        for buffer in buffers {
            // Blocks run in any order, so moving rows in place could overwrite one that is yet to move.
            let bytes = kept * buffer.row_bytes();
            self.gather_rows(self.step.kept_rows.ptr(), kept, buffer, self.scratch.range(0, bytes))?;
            self.scratch.copy_to(buffer.bytes(kept), bytes)?;
        }
        (self.step.rows, self.step.has_dropped_rows) = (kept, true);
        Ok(())
    }

    fn attend(&mut self, qkv: &Buffer, pool: &KvPool, layer: usize, out: &mut Buffer) -> Result<()> {
        self.attention().attend(&self.step, qkv, pool, layer, out)
    }

    fn all_reduce(&mut self, buffer: &mut Buffer) -> Result<()> {
        let mut values = Floats { start: buffer.floats(self.step.rows), count: self.step.rows * buffer.stride };
        self.peers.as_mut().map_or(Ok(()), |peers| peers.all_reduce(&mut values))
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

    fn finish(&mut self) -> Result<()> {
        let earlier = self.finished.replace((Instant::now(), self.uploader.patience));
        assert!(earlier.is_none(), "a step is collected before the next is finished");
        match &self.sampler {
            Some(sampler) => self.download.start(sampler.choices.range(0, self.step.pick_count), self.step.pick_count),
            None => self.download.start(Ptr::NULL, 0),
        }
    }

    /// A step that is overdue counts as run, so that `collect` can say why it is not.
    fn is_idle(&mut self) -> Result<bool> {
        let Some((finished, patience)) = self.finished.filter(|_| self.options.overlap) else { return Ok(true) };
        self.peers.as_ref().map_or(Ok(()), Nccl::check_health)?;
        Ok(self.download.has_arrived()? || finished.elapsed() > patience)
    }

    fn collect(&mut self) -> Result<&[Choice]> {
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

//! Times each kernel at the shapes of an 8B model, beside the limit that binds it.
//!
//! Memory's limit is the rated one. The driver gives no rate for the tensor cores, so cuBLAS on a large product stands
//! for theirs.

use shardfleet_backend::{
    Activation, BLOCK_SIZE, BlockTable, BufferKind, LoadWeights, Masks, Operations, PagedAttention, Result, Sampling,
    SamplingRules, Slot, Stepping, Usage,
};

use super::{
    Check, Outcome, Setup,
    bench::{self, Device, attention_shape, groups, numbers, sampling_batch, span, tokens},
    layer_timings,
    stopwatch::{GROUP, HEAD_DIM, memory_limit, time},
    weights::{Kind, Source},
};
use crate::{Cuda, attention::KvPool, buffer::Buffer, matrix::Matrix};

pub const CHECKS: &[Check] = &[
    Check { name: "embedding", run: |setup| KernelTimer::new(setup)?.embed() },
    Check { name: "add and RMSNorm", run: |setup| KernelTimer::new(setup)?.add_norm() },
    Check { name: "SiLU-multiply", run: |setup| KernelTimer::new(setup)?.silu_multiply() },
    Check { name: "RoPE and KV write", run: |setup| KernelTimer::new(setup)?.rotate() },
    Check { name: "matrix product, one row", run: |setup| KernelTimer::new(setup)?.thin_product() },
    Check { name: "matrix product, a prompt", run: |setup| KernelTimer::new(setup)?.large_product() },
    Check { name: "attention, a prompt", run: |setup| KernelTimer::new(setup)?.prefill() },
    Check { name: "attention, a batch decoding", run: |setup| KernelTimer::new(setup)?.decode(false) },
    Check { name: "attention, one long context", run: |setup| KernelTimer::new(setup)?.decode(true) },
    Check { name: "sampling, greedy", run: |setup| KernelTimer::new(setup)?.sample(0.0, 1.0) },
    Check { name: "sampling, top-p", run: |setup| KernelTimer::new(setup)?.sample(1.0, 0.9) },
    Check { name: "a layer, 16-bit weights", run: |setup| layer_timings::decoding(setup, Kind::Dense) },
    Check { name: "a layer, FP8 by channel", run: |setup| layer_timings::decoding(setup, Kind::FP8_CHANNELS) },
    Check { name: "a layer, 8 bits by 64", run: |setup| layer_timings::decoding(setup, Kind::Integers(8, 64)) },
    Check { name: "a layer, 4 bits by 128", run: |setup| layer_timings::decoding(setup, Kind::Integers(4, 128)) },
    Check { name: "a layer, 4 bits by 32", run: |setup| layer_timings::decoding(setup, Kind::Integers(4, 32)) },
];

#[derive(Clone, Copy)]
struct Shape {
    kv_heads: usize,
    mlp: usize,
    vocab: usize,
    rows: usize,
    batch: usize,
    /// Of all decoding sequences together. At full size their KV is far larger than any GPU's cache.
    context: usize,
    repeats: usize,
}

const FULL: Shape =
    Shape { kv_heads: 8, mlp: 14_336, vocab: 128_256, rows: 4096, batch: 64, context: 131_072, repeats: 20 };
const SMALL: Shape = Shape { kv_heads: 1, mlp: 256, vocab: 1000, rows: 32, batch: 4, context: 256, repeats: 1 };

struct KernelTimer {
    gpu: Cuda,
    shape: Shape,
    hidden: usize,
}

impl KernelTimer {
    fn new(setup: Setup) -> Result<Self> {
        let shape = if setup.small { SMALL } else { FULL };
        let hidden = shape.kv_heads * GROUP * HEAD_DIM;
        let limits = bench::limits(shape.batch, shape.context + 1, shape.rows, hidden.max(shape.mlp), shape.vocab);
        let mut gpu = bench::gpu(setup, false, 0, &limits)?;
        gpu.begin_rows(&tokens(0, shape.rows, shape.vocab))?;
        Ok(Self { gpu, shape, hidden })
    }

    fn time(&mut self, work: impl FnMut(&mut Cuda) -> Result<()>) -> Result<f64> {
        time(&mut self.gpu, self.shape.repeats, work)
    }

    fn against_memory(&self, seconds: f64, bytes: usize) -> Outcome {
        let (limit, rate) = (memory_limit(&self.gpu)?, bytes as f64 / seconds);
        let (micros, share) = (seconds * 1e6, 100.0 * rate / limit);
        Ok(format!("{micros:.1} us, {:.1} GB/s, {share:.0}% of memory's {:.0} GB/s", rate / 1e9, limit / 1e9))
    }

    /// Zeros would draw less power, and so run at a higher clock. Making up every row would outlast the timing.
    fn buffer(&mut self, width: usize, kind: BufferKind) -> Result<Buffer> {
        let mut buffer = self.gpu.buffer(self.shape.rows, width, kind)?;
        self.gpu.write(&mut buffer, &numbers(0, 8 * width).repeat(self.shape.rows / 8))?;
        Ok(buffer)
    }

    fn matrix(&mut self, outputs: usize, usage: Usage) -> Result<Matrix> {
        self.gpu.matrix(&[Source::new(Kind::Dense, 0, outputs, self.hidden).linear()], Activation::Identity, usage)
    }

    fn embed(mut self) -> Outcome {
        let (table, mut out) =
            (self.matrix(self.shape.vocab, Usage::Table)?, self.buffer(self.hidden, BufferKind::Sums)?);
        let seconds = self.time(|gpu| gpu.embed(&table, &mut out))?;
        self.against_memory(seconds, self.shape.rows * self.hidden * (2 + 4))
    }

    fn add_norm(mut self) -> Outcome {
        let weight = bench::rms_norm(&mut self.gpu, 0, self.hidden, 1e-5)?;
        let (mut residual, delta) =
            (self.buffer(self.hidden, BufferKind::Sums)?, self.buffer(self.hidden, BufferKind::Sums)?);
        let mut out = self.buffer(self.hidden, BufferKind::Operands)?;
        let seconds = self.time(|gpu| gpu.add_norm(&mut residual, Some(&delta), &weight, &mut out))?;
        self.against_memory(seconds, self.shape.rows * self.hidden * (3 * 4 + 2))
    }

    fn silu_multiply(mut self) -> Outcome {
        let (source, rows) = (Source::new(Kind::Dense, 0, self.shape.mlp, self.hidden), self.shape.rows);
        let weight = bench::gated(&mut self.gpu, [&source.linear(); 2], rows)?;
        let (input, mut out) =
            (self.buffer(self.hidden, BufferKind::Operands)?, self.buffer(self.shape.mlp, BufferKind::Operands)?);
        self.gpu.linear(&input, &weight, &mut out)?;
        let seconds = self.time(|gpu| gpu.products.gate(rows, (&weight, crate::params::Slots::UNUSED), &out))?;
        self.against_memory(seconds, self.shape.rows * self.shape.mlp * 3 * 2)
    }

    /// Seconds and operations of the gate and up projections of so many rows.
    fn product(&mut self, rows: usize) -> Result<(f64, f64)> {
        let (outputs, usage) =
            (2 * self.shape.mlp, Usage::Product { rows: self.shape.rows, output: BufferKind::Operands });
        let (weight, input) = (self.matrix(outputs, usage)?, self.buffer(self.hidden, BufferKind::Operands)?);
        let mut out = self.gpu.buffer(rows, outputs, BufferKind::Operands)?;
        self.gpu.begin_rows(&vec![0; rows])?;
        Ok((self.time(|gpu| gpu.linear(&input, &weight, &mut out))?, (2 * rows * outputs * self.hidden) as f64))
    }

    fn thin_product(mut self) -> Outcome {
        let (seconds, _) = self.product(1)?;
        self.against_memory(seconds, 2 * self.shape.mlp * self.hidden * 2)
    }

    fn large_product(mut self) -> Outcome {
        let (seconds, operations) = self.product(self.shape.rows)?;
        Ok(format!("{:.1} us, {:.1} TFLOP/s", seconds * 1e6, operations / seconds / 1e12))
    }

    /// A pool that holds `length` tokens of each of `sequences`. The step is left on the last run of them.
    fn filled_pool(&mut self, sequences: usize, length: usize) -> Result<(KvPool, Buffer)> {
        let (Shape { kv_heads, rows, .. }, pages) = (self.shape, length / BLOCK_SIZE);
        let mut pool =
            self.gpu.kv_pool(attention_shape(sequences * pages, HEAD_DIM, &groups(&vec![GROUP; kv_heads])))?;
        let mut qkv = self.buffer(kv_heads * (GROUP + 2) * HEAD_DIM, BufferKind::Operands)?;
        for slot in 0..sequences {
            self.gpu.open(Slot(slot), &vec![0; length], length, SamplingRules::default());
            self.gpu.add_blocks(
                Slot(slot),
                BlockTable::Full,
                &(0..pages).map(|page| (page * sequences + slot) as u32).collect::<Vec<_>>(),
            );
            for (start, count) in (0..length).step_by(rows).map(|start| (start, rows.min(length - start))) {
                self.gpu.begin(&sampling_batch(vec![span(slot, start, count, count)]))?;
                self.gpu.rotate_and_store(&mut qkv, None, &mut pool, 0)?;
            }
        }
        Ok((pool, qkv))
    }

    fn rotate(mut self) -> Outcome {
        let (mut pool, mut qkv) = self.filled_pool(1, self.shape.rows)?;
        let seconds = self.time(|gpu| gpu.rotate_and_store(&mut qkv, None, &mut pool, 0))?;
        self.against_memory(seconds, 2 * self.shape.rows * qkv.row_bytes())
    }

    fn prefill(mut self) -> Outcome {
        let rows = self.shape.rows;
        let (product_seconds, product_operations) = self.product(rows)?;
        let ((pool, qkv), mut out) = (self.filled_pool(1, rows)?, self.buffer(self.hidden, BufferKind::Operands)?);
        let seconds = self.time(|gpu| gpu.attend(&qkv, &pool, 0, &mut out))?;
        let rate = (2 * rows * (rows + 1) * self.hidden) as f64 / seconds;
        let share = 100.0 * rate * product_seconds / product_operations;
        Ok(format!("{:.1} us, {:.1} TFLOP/s, {share:.0}% of cuBLAS's rate", seconds * 1e6, rate / 1e12))
    }

    fn decode(mut self, alone: bool) -> Outcome {
        let sequences = if alone { 1 } else { self.shape.batch };
        let length = self.shape.context / sequences;
        let ((pool, qkv), mut out) =
            (self.filled_pool(sequences, length)?, self.buffer(self.hidden, BufferKind::Operands)?);
        self.gpu.begin(&sampling_batch((0..sequences).map(|slot| span(slot, length - 1, 1, 1)).collect()))?;
        let seconds = self.time(|gpu| gpu.attend(&qkv, &pool, 0, &mut out))?;
        self.against_memory(seconds, self.shape.context * self.shape.kv_heads * 2 * HEAD_DIM * 2)
    }

    fn sample(mut self, temperature: f32, top_p: f32) -> Outcome {
        let Shape { batch, vocab, .. } = self.shape;
        let logits = self.gpu.filled(0, batch, vocab, BufferKind::Sums)?;
        for slot in 0..batch {
            self.gpu.open_in_one_block(slot, &[0], 1, SamplingRules { temperature, top_p, ..SamplingRules::default() });
        }
        self.gpu.begin(&sampling_batch((0..batch).map(|slot| span(slot, 0, 1, 1)).collect()))?;
        let masks = Masks::with_limits(&bench::limits(0, 0, 0, 0, vocab));
        let seconds = self.time(|gpu| gpu.sample(&logits, 0..batch, &masks))?;
        self.against_memory(seconds, batch * vocab * 4)
    }
}

//! The encoder of every BERT-like family, for any back end and any rank of any group. It is split as the decoder is.
//!
//! Each span of a batch is a whole text, so nothing outlives a step: every layer stores its keys and values in the
//! same one-layer pool, and the step ends with a row for each text.

mod names;
mod weights;

use shardfleet_backend::{self as backend, Backend, Batch, Graph, Holds, Limits, Pooling};
use shardfleet_checkpoint::{self as checkpoint, EncoderConfig, Head, Slice};

use crate::{Assignment, Failure};
use weights::{Branch, Weights};

struct Buffers<B: Backend> {
    /// `[rows, hidden]`, as are the next two. Every norm leaves its result both here and in `normed`.
    residual: B::Buffer,
    normed: B::Buffer,
    delta: B::Buffer,
    /// `[rows, 3 * heads, head_dim]`.
    qkv: B::Buffer,
    /// `[rows, heads, head_dim]`.
    attended: B::Buffer,
    /// `[rows, MLP columns]`.
    inner: B::Buffer,
    /// `[texts, the width of the result]`.
    result: B::Buffer,
}

pub struct Encoder<B: Backend> {
    weights: Weights<B>,
    buffers: Buffers<B>,
    pooling: Pooling,
    /// For a classifier, `[texts, hidden]` before its first matrix and after.
    pooled: Option<[B::Buffer; 2]>,
}

impl<B: Backend> Encoder<B> {
    pub fn load(
        backend: &mut B,
        assignment: &Assignment,
        encoder: &EncoderConfig,
        slice: &Slice,
        limits: &Limits,
    ) -> Result<Self, Failure> {
        let weights = Weights::load(backend, assignment, encoder, slice)?;
        let (rows, texts, hidden) = (limits.step_tokens, limits.sequences, assignment.config.hidden_size);
        let attention = slice.heads.len() * assignment.config.head_dim;
        let buffers = Buffers {
            residual: backend.buffer(rows, hidden, Holds::Sums)?,
            normed: backend.buffer(rows, hidden, Holds::Operands)?,
            delta: backend.buffer(rows, hidden, Holds::Sums)?,
            qkv: backend.buffer(rows, 3 * attention, Holds::Operands)?,
            attended: backend.buffer(rows, attention, Holds::Operands)?,
            inner: backend.buffer(rows, slice.mlp.len(), Holds::Operands)?,
            result: backend.buffer(texts, limits.emitted_width, Holds::Sums)?,
        };
        let mut for_texts = || backend.buffer(texts, hidden, Holds::Operands);
        let (pooling, pooled) = match &encoder.head {
            Head::Embedding(embedding) => (pooling(embedding.pooling), None),
            Head::Labels { .. } => (Pooling::First, Some([for_texts()?, for_texts()?])),
        };
        Ok(Self { weights, buffers, pooling, pooled })
    }

    /// Queues a whole step.
    pub fn begin(&mut self, backend: &mut B, kv: &mut B::KvPool, batch: &Batch) -> backend::Result<()> {
        backend.begin(batch)?;
        backend.run(Graph::Layers, |backend| self.forward(backend, kv))?;
        let Buffers { residual, result, .. } = &mut self.buffers;
        if let (Some([first, last]), Some([pooled, activated])) = (&self.weights.classifier, &mut self.pooled) {
            backend.pool(residual, self.pooling, pooled)?;
            backend.linear(pooled, first, activated)?;
            backend.linear(activated, last, result)?;
        } else {
            backend.pool(residual, self.pooling, result)?;
        }
        backend.emit(result)
    }

    fn forward(&mut self, backend: &mut B, kv: &mut B::KvPool) -> backend::Result<()> {
        let Buffers { residual, normed, delta, qkv, attended, inner, .. } = &mut self.buffers;
        let Weights { embedding, positions, segments, norm, layers, .. } = &self.weights;
        backend.embed(embedding, residual)?;
        backend.all_reduce(residual)?;
        backend.add_positions(positions, segments.as_ref(), residual)?;
        backend.add_norm(residual, None, norm, normed)?;
        let mut finish = |backend: &mut B, branch: &Branch<B>, inner: &B::Buffer, normed: &mut B::Buffer| {
            backend.linear(inner, &branch.output, delta)?;
            backend.all_reduce(delta)?;
            backend.add_norm(residual, Some(delta), &branch.norm, normed)
        };
        for [attention, mlp] in layers {
            backend.linear(normed, &attention.input, qkv)?;
            backend.rotate_and_store(qkv, None, kv, 0)?;
            backend.attend(qkv, kv, 0, attended)?;
            finish(backend, attention, attended, normed)?;

            backend.linear(normed, &mlp.input, inner)?;
            finish(backend, mlp, inner, normed)?;
        }
        Ok(())
    }
}

fn pooling(stated: checkpoint::Pooling) -> Pooling {
    match stated {
        checkpoint::Pooling::First => Pooling::First,
        checkpoint::Pooling::Last => Pooling::Last,
        checkpoint::Pooling::Mean => Pooling::Mean,
        checkpoint::Pooling::Max => Pooling::Max,
    }
}

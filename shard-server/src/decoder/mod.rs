//! The decoder of every family, for any back end and any rank of any group.
//!
//! A rank holds some attention heads, some MLP columns and some of the vocabulary. The matrices that read those parts
//! give partial sums, so each is followed by an all-reduce; the residual stream is whole on every rank.

mod names;
mod weights;

use std::ops::Range;

use shardfleet_backend::{self as backend, Backend, Batch, Graph, Holds, Limits, Masks};
use shardfleet_checkpoint::{ModelConfig, Slice};

use crate::{Assignment, Failure};
use weights::{Branch, Weights};

struct Buffers<B: Backend> {
    /// `[rows, hidden]`, as are the next two.
    residual: B::Buffer,
    normed: B::Buffer,
    /// What the last block adds to the residual.
    delta: B::Buffer,
    /// `[rows, query heads + 2 * KV heads, head_dim]`.
    qkv: B::Buffer,
    /// `[rows, query heads, head_dim]`.
    attended: B::Buffer,
    /// `[rows, MLP columns]`.
    gated: B::Buffer,
    /// `[picks, hidden]`.
    picked: B::Buffer,
    /// `[picks, the widest rank's vocabulary]`.
    logits: B::Buffer,
}

pub struct Decoder<B: Backend> {
    weights: Weights<B>,
    buffers: Buffers<B>,
}

impl<B: Backend> Branch<B> {
    /// Makes `delta`, which the branch adds to the residual. `scratch` is as wide, and is overwritten.
    fn finish(
        &self,
        backend: &mut B,
        inner: &B::Buffer,
        delta: &mut B::Buffer,
        scratch: &mut B::Buffer,
    ) -> backend::Result<()> {
        backend.linear(inner, &self.output, delta)?;
        backend.all_reduce(delta)?;
        self.output_norm.as_ref().map_or(Ok(()), |norm| backend.add_norm(delta, None, norm, scratch))
    }
}

impl<B: Backend> Buffers<B> {
    fn new(backend: &mut B, config: &ModelConfig, slice: &Slice, limits: &Limits) -> backend::Result<Self> {
        let (rows, picks, hidden) = (limits.step_tokens, backend.max_picks(), config.hidden_size);
        Ok(Self {
            residual: backend.buffer(rows, hidden, Holds::Sums)?,
            normed: backend.buffer(rows, hidden, Holds::Operands)?,
            delta: backend.buffer(rows, hidden, Holds::Sums)?,
            qkv: backend.buffer(
                rows,
                (slice.heads.len() + 2 * slice.kv_heads.len()) * config.head_dim,
                Holds::Operands,
            )?,
            attended: backend.buffer(rows, slice.heads.len() * config.head_dim, Holds::Operands)?,
            gated: backend.buffer(rows, slice.mlp.len(), Holds::Operands)?,
            picked: backend.buffer(picks, hidden, Holds::Operands)?,
            logits: backend.buffer(picks, limits.vocab.iter().map(Range::len).max().unwrap_or(0), Holds::Sums)?,
        })
    }
}

impl<B: Backend> Decoder<B> {
    pub fn load(backend: &mut B, assignment: &Assignment, slice: &Slice, limits: &Limits) -> Result<Self, Failure> {
        let weights = Weights::load(backend, assignment, slice)?;
        Ok(Self { weights, buffers: Buffers::new(backend, &assignment.config, slice, limits)? })
    }

    /// Queues a step as far as its first logits.
    pub fn begin(&mut self, backend: &mut B, kv: &mut B::KvPool, batch: &Batch) -> backend::Result<()> {
        backend.begin(batch)?;
        backend.run(Graph::Layers, |backend| self.forward(backend, kv))?;
        runs(batch, backend.max_picks()).take(1).try_for_each(|picks| self.logits(backend, picks))
    }

    /// Queues the rest of the step.
    pub fn finish(&mut self, backend: &mut B, batch: &Batch, masks: &Masks) -> backend::Result<()> {
        for picks in runs(batch, backend.max_picks()) {
            if picks.start > 0 {
                self.logits(backend, picks.clone())?;
            }
            backend.sample(&self.buffers.logits, picks, masks)?;
        }
        backend.finish()
    }

    fn logits(&mut self, backend: &mut B, picks: Range<usize>) -> backend::Result<()> {
        let Buffers { normed, picked, logits, .. } = &mut self.buffers;
        backend.run(Graph::Logits(picks.start), |backend| {
            backend.gather(normed, picks, picked)?;
            backend.linear(picked, self.weights.output_layer.as_ref().unwrap_or(&self.weights.embedding), logits)
        })
    }

    fn forward(&mut self, backend: &mut B, kv: &mut B::KvPool) -> backend::Result<()> {
        let Buffers { residual, normed, delta, qkv, attended, gated, .. } = &mut self.buffers;
        let Weights { embedding, positions, layers, final_norm, .. } = &self.weights;
        backend.embed(embedding, residual)?;
        backend.all_reduce(residual)?;
        if let Some(positions) = positions {
            backend.add_positions(positions, None, residual)?;
        }
        for (index, layer) in layers.iter().enumerate() {
            backend.add_norm(residual, (index > 0).then_some(delta), &layer.attention.norm, normed)?;
            backend.linear(normed, &layer.attention.input, qkv)?;
            backend.rotate_and_store(qkv, layer.qk_norms.as_ref(), kv, index)?;
            if index + 1 == layers.len() {
                backend.keep_outputs([qkv, residual])?;
            }
            backend.attend(qkv, kv, index, attended)?;
            layer.attention.finish(backend, attended, delta, normed)?;

            backend.add_norm(residual, Some(delta), &layer.mlp.norm, normed)?;
            backend.linear(normed, &layer.mlp.input, gated)?;
            layer.mlp.finish(backend, gated, delta, normed)?;
        }
        backend.add_norm(residual, Some(delta), final_norm, normed)
    }
}

/// The batch's picks, at most `most` at a time.
fn runs(batch: &Batch, most: usize) -> impl Iterator<Item = Range<usize>> + use<> {
    let count = batch.picks.len();
    (0..count).step_by(most).map(move |first| first..count.min(first + most))
}

//! The decoder of every family: from tokens to logits, and from those to the next tokens.

use std::ops::Range;

use shardfleet_backend::{
    self as backend, Batch, BufferKind, Graph, Masks, Norm, PictureOperations, Sampling, Stepping, Tensors,
};
use shardfleet_checkpoint::{DecoderSpec, ModelConfig, Slice};

use super::{
    draft_head::DraftHead,
    layers::{LayerInputs, LayerOperations, Stack, Style, scale},
};
use crate::{
    Failure,
    loader::{Builder, Role, Rows, WeightSlice},
};

pub struct Decoder<B: Tensors> {
    embedding: B::Matrix,
    embedding_scale: f32,
    positions: Option<B::Matrix>,
    layer_inputs: Option<LayerInputs<B>>,
    pub stack: Stack<B>,
    final_norm: Norm<B::Vector>,
    /// Absent where the embedding serves as the output layer.
    output_layer: Option<B::Matrix>,
    draft_head: Option<DraftHead<B>>,
    logit_scale: f32,
    logit_cap: Option<f32>,
    /// `[picks, hidden]`.
    picked: B::Buffer,
    /// `[picks, the widest rank's vocabulary]`.
    logits: B::Buffer,
}

impl<B: Tensors> Decoder<B> {
    pub fn build(
        builder: &mut impl Builder<B>,
        config: &ModelConfig,
        spec: &DecoderSpec,
        slice: &Slice,
    ) -> Result<Self, Failure> {
        let (hidden, context, tied) = (config.hidden_size, config.max_position_embeddings, config.tie_word_embeddings);
        let mut table = |role, name, rows, kept| {
            builder.matrix(role, &[WeightSlice::outputs(name, [rows, hidden], kept, false)], None)
        };
        let mut vocabulary = |role, name| table(role, name, config.vocab_size, slice.vocab.clone());
        let widest_vocab = slice.vocab_of_group(config).iter().map(Range::len).max().unwrap_or(0);
        Ok(Self {
            embedding: vocabulary(
                Role::Embedding { tied_to: tied.then_some(spec.output_layer) },
                config.names.embedding,
            )?,
            output_layer: (!tied).then(|| vocabulary(Role::OutputLayer, spec.output_layer)).transpose()?,
            positions: config.names.positions.map(|name| table(Role::Other, name, context, 0..context)).transpose()?,
            stack: Stack::build(builder, config, slice, Style::Decoder)?,
            layer_inputs: match &spec.layer_inputs {
                Some(inputs) => Some(LayerInputs {
                    norm: Norm { in_place: true, ..builder.norm(None, &inputs.norm, inputs.width)? },
                    embedded: builder.buffer(Rows::Tokens, hidden, BufferKind::Operands)?,
                }),
                None => None,
            },
            final_norm: Norm {
                in_place: config.draft_head().is_some(),
                ..builder.norm(None, &spec.final_norm, hidden)?
            },
            draft_head: config.draft_head().map(|spec| DraftHead::build(builder, config, spec)).transpose()?,
            picked: builder.buffer(Rows::Picks, hidden, BufferKind::Operands)?,
            logits: builder.buffer(Rows::Picks, widest_vocab, BufferKind::Sums)?,
            embedding_scale: spec.embedding_scale,
            logit_scale: spec.logit_scale,
            logit_cap: spec.logit_cap,
        })
    }
}

impl<B: LayerOperations + PictureOperations + Sampling + Stepping> Decoder<B> {
    /// Queues a step as far as its first logits, which is all that does not depend on the step before it.
    ///
    /// The batch's embedded rows come from the first of `embeddings`. Each of the others is added to them after a layer.
    pub fn begin(
        &mut self,
        backend: &mut B,
        kv: &mut [B::KvPool],
        batch: &Batch,
        embeddings: &[B::Buffer],
    ) -> backend::Result<()> {
        let embeddings = if batch.embedded.is_empty() { &[] } else { embeddings };
        backend.begin(batch)?;
        backend.run(Graph::Layers, |backend| self.forward(backend, kv, embeddings))?;
        runs(batch, backend.max_picks()).take(1).try_for_each(|picks| self.logits(backend, picks))
    }

    /// Queues the rest of the step. With a draft head, every row of the batch must have an output.
    pub fn finish(
        &mut self,
        backend: &mut B,
        kv: &mut [B::KvPool],
        batch: &Batch,
        masks: &Masks,
    ) -> backend::Result<()> {
        for picks in runs(batch, backend.max_picks()) {
            if picks.start > 0 {
                self.logits(backend, picks.clone())?;
            }
            backend.sample(&self.logits, picks, masks)?;
        }
        if let Some(head) = self.draft_head.as_mut().filter(|_| !batch.spans.is_empty()) {
            head.follow(backend, (&self.embedding, &mut self.stack), kv)?;
        }
        backend.finish()
    }

    /// Queues a whole step of the draft head. Each span has one row and one pick, two positions after it. The pick's row
    /// is that of the hidden state to go on from, in the step before.
    pub fn guess(
        &mut self,
        backend: &mut B,
        kv: &mut [B::KvPool],
        batch: &Batch,
        masks: &Masks,
    ) -> backend::Result<()> {
        let (head, picks) = (self.draft_head.as_mut().expect("the model has a head"), batch.picks.len());
        backend.begin(batch)?;
        head.forward(backend, (&self.embedding, &mut self.stack), kv, picks)?;
        // No family that has a head scales or caps its logits.
        backend.linear(
            &self.stack.buffers.normed,
            self.output_layer.as_ref().unwrap_or(&self.embedding),
            &mut self.logits,
        )?;
        backend.sample(&self.logits, 0..picks, masks)?;
        backend.finish()
    }

    fn logits(&mut self, backend: &mut B, picks: Range<usize>) -> backend::Result<()> {
        backend.run(Graph::Logits(picks.start), |backend| {
            backend.gather(&self.stack.buffers.normed, picks, &mut self.picked)?;
            backend.linear(&self.picked, self.output_layer.as_ref().unwrap_or(&self.embedding), &mut self.logits)?;
            scale(backend, &mut self.logits, self.logit_scale)?;
            self.logit_cap.map_or(Ok(()), |cap| backend.soft_cap(&mut self.logits, cap))
        })
    }

    fn forward(&mut self, backend: &mut B, kv: &mut [B::KvPool], embeddings: &[B::Buffer]) -> backend::Result<()> {
        let Stack { layers, buffers, .. } = &mut self.stack;
        let (residual, last) = (&mut buffers.residual, layers.len() - 1);
        backend.embed(&self.embedding, residual)?;
        backend.all_reduce(residual)?;
        scale(backend, residual, self.embedding_scale)?;
        embeddings.first().map_or(Ok(()), |rows| backend.embed_rows(rows, false, residual))?;
        if let Some(positions) = &self.positions {
            backend.add_positions(positions, None, residual)?;
        }
        if let Some(inputs) = &mut self.layer_inputs {
            backend.to_operands(residual, &mut inputs.embedded)?;
        }
        backend.add_norm(residual, None, &layers[0].mixer_residual.norm, &mut buffers.normed)?;
        for (index, layer) in layers.iter_mut().enumerate() {
            if index > 0 {
                buffers.add_norm(backend, &layer.mixer_residual.norm)?;
            }
            if let Some((input, common)) = layer.input.as_ref().zip(self.layer_inputs.as_ref()) {
                input.prepare(backend, common, buffers)?;
            }
            layer.mixer.forward(backend, buffers, kv, index == last)?;
            layer.mixer_residual.finish(backend, buffers)?;

            buffers.add_norm(backend, &layer.mlp_residual.norm)?;
            layer.mlp.forward(backend, buffers)?;
            layer.mlp_residual.finish(backend, buffers)?;
            embeddings.get(index + 1).map_or(Ok(()), |rows| backend.embed_rows(rows, true, &mut buffers.delta))?;

            layer.input.iter().try_for_each(|input| input.forward(backend, buffers))?;
            scale(backend, &mut buffers.residual, layer.scalar)?;
            scale(backend, &mut buffers.delta, layer.scalar)?;
        }
        buffers.add_norm(backend, &self.final_norm)
    }
}

/// The batch's picks, at most `most` at a time.
fn runs(batch: &Batch, most: usize) -> impl Iterator<Item = Range<usize>> + use<> {
    let count = batch.picks.len();
    (0..count).step_by(most).map(move |first| first..count.min(first + most))
}

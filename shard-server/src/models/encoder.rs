//! The encoder of every family.
//!
//! Each span of a batch is a whole text, so nothing outlives a step: layers that attend alike store their keys and
//! values in the same one-layer pool, and the step ends with a row for each text.

use shardfleet_backend::{
    self as backend, BIAS_REACH, Batch, BufferKind, Graph, ImageOperations, Norm, Pooler, Pooling, Stepping, Tensors,
};
use shardfleet_checkpoint::{self as checkpoint, EncoderSpec, Head, ModelConfig, Slice};

use super::{
    encoder_heads::{Classifier, MaskFiller},
    layers::{Buffers, LayerOperations, Stack, Style},
    relative_bias::bucket,
};
use crate::{
    Failure,
    assignment::emitted_width,
    loader::{Builder, Role, Rows, WeightSlice},
};

const BIAS_BUCKETS: usize = 32;

pub struct Encoder<B: Tensors> {
    embedding: B::Matrix,
    positions: Option<B::Matrix>,
    /// Two rows, for the texts of a pair.
    segments: Option<B::Matrix>,
    /// The one norm that belongs to no layer: the first if norms follow each branch, and else the last.
    outer_norm: Norm<B::Vector>,
    post_norm: bool,
    /// It ends with each token's state both in the residual and in `normed`.
    pub stack: Stack<B>,
    pooling: Pooling,
    labels: Labels<B>,
    /// Only rank 0 has one.
    mask_filler: Option<MaskFiller<B>>,
    /// `[texts, the width of the result]`.
    result: B::Buffer,
}

enum Labels<B: Tensors> {
    None,
    /// With room for the pooled states.
    OfTexts(Classifier<B>, B::Buffer),
    /// With room for the logits.
    OfTokens(Classifier<B>, B::Buffer),
}

impl<B: Tensors> Encoder<B> {
    pub fn build(
        builder: &mut impl Builder<B>,
        config: &ModelConfig,
        spec: &EncoderSpec,
        slice: &Slice,
    ) -> Result<Self, Failure> {
        let (hidden, end) = (config.hidden_size, spec.first_position + config.max_position_embeddings);
        let rows = |name, rows, kept| WeightSlice::outputs(name, [rows, hidden], kept, false);
        let segment = |row: usize| {
            // With one type, as RoBERTa has, both texts of a pair take it.
            let row = row.min(spec.segments - 1);
            rows(spec.names.segments, spec.segments, row..row + 1)
        };
        let positions = config.names.positions.map(|name| rows(name, end, spec.first_position..end));
        let (names, width) = (&spec.names, emitted_width(config));
        let outer_norm = names.final_norm.or(names.embedding_norm).expect("an encoder has one or the other");
        let post_norm = names.final_norm.is_none();
        let mut table = |kind, parts: &[WeightSlice]| builder.matrix(Role::EncoderTable(kind), parts, None);
        let mut this = Self {
            embedding: table("word", &[rows(config.names.embedding, config.vocab_size, slice.vocab.clone())])?,
            positions: positions.map(|rows| table("position", &[rows])).transpose()?,
            segments: (spec.segments > 0).then(|| table("token_type", &[segment(0), segment(1)])).transpose()?,
            outer_norm: Norm { in_place: true, ..builder.norm(None, &outer_norm, hidden)? },
            post_norm,
            stack: Stack::build(builder, config, slice, Style::Encoder { causal: spec.causal, post_norm })?,
            pooling: pooling(if let Head::Embedding(it) = &spec.head { it.pooling } else { names.classifier_pooling }),
            labels: match &spec.head {
                Head::Embedding(_) => Labels::None,
                Head::Labels { .. } => Labels::OfTexts(
                    Classifier::of_labels(builder, (config, spec), names.classifier, Rows::Sequences)?,
                    builder.buffer(Rows::Sequences, hidden, BufferKind::Operands)?,
                ),
                Head::TokenLabels(_) => Labels::OfTokens(
                    Classifier::of_labels(builder, (config, spec), names.token_classifier, Rows::Tokens)?,
                    builder.buffer(Rows::Tokens, width, BufferKind::Sums)?,
                ),
            },
            mask_filler: if slice.rank() == 0 { MaskFiller::build(builder, config, spec)? } else { None },
            result: builder.buffer(Rows::Sequences, width, BufferKind::Sums)?,
        };
        if let Some((name, attention)) = names.relative_bias.zip(config.attention_layers().next()) {
            let (table, reach) = (builder.floats(None, name, &[BIAS_BUCKETS, attention.heads])?, BIAS_REACH as isize);
            let row = |distance| &table[bucket(BIAS_BUCKETS, BIAS_REACH, distance) * attention.heads..];
            let own = slice.heads(attention).flat_map(|head| (-reach..=reach).map(move |distance| row(distance)[head]));
            this.stack.kv_groups[0].options.relative_bias = own.collect();
        }
        Ok(this)
    }

    pub fn fills_masks(&self) -> bool {
        self.mask_filler.is_some()
    }
}

impl<B: LayerOperations + ImageOperations + Pooler + Stepping> Encoder<B> {
    /// Queues a whole step.
    pub fn begin(&mut self, backend: &mut B, kv: &mut [B::KvPool], batch: &Batch) -> backend::Result<()> {
        backend.begin(batch)?;
        backend.run(Graph::Layers, |backend| self.forward(backend, kv))?;
        let Buffers { residual, normed, .. } = &self.stack.buffers;
        match &mut self.labels {
            Labels::None => backend.pool(residual, self.pooling, &mut self.result)?,
            Labels::OfTexts(classifier, pooled) => {
                backend.pool(residual, self.pooling, pooled)?;
                classifier.forward(backend, pooled, &mut self.result)?;
            }
            Labels::OfTokens(classifier, logits) => {
                classifier.forward(backend, normed, logits)?;
                backend.pool(logits, self.pooling, &mut self.result)?;
            }
        }
        backend.emit(&self.result)
    }

    /// Waits for the step last begun, which has so many rows, and gives each one's state or its labels' logits.
    pub fn token_rows(&mut self, backend: &mut B, rows: usize) -> backend::Result<Vec<f32>> {
        let sums =
            if let Labels::OfTokens(_, logits) = &mut self.labels { logits } else { &mut self.stack.buffers.residual };
        let mut values = Vec::new();
        backend.select_rows(sums, rows);
        backend.read_rows(sums, &mut values).map(|()| values)
    }

    /// Waits likewise, and gives `take` the vocabulary's logits at each of these rows, if it fills masks.
    pub fn mask_logits(&mut self, backend: &mut B, rows: &[usize], take: impl FnMut(&[f32])) -> backend::Result<()> {
        self.mask_filler
            .as_mut()
            .map_or(Ok(()), |filler| filler.logits(backend, &self.stack.buffers.normed, rows, take))
    }

    fn forward(&mut self, backend: &mut B, kv: &mut [B::KvPool]) -> backend::Result<()> {
        let Stack { layers, buffers, .. } = &mut self.stack;
        backend.embed(&self.embedding, &mut buffers.residual)?;
        backend.all_reduce(&mut buffers.residual)?;
        if let Some(positions) = &self.positions {
            backend.add_positions(positions, self.segments.as_ref(), &mut buffers.residual)?;
        }
        let first = if self.post_norm { &self.outer_norm } else { &layers[0].mixer_residual.norm };
        backend.add_norm(&mut buffers.residual, None, first, &mut buffers.normed)?;
        for index in 0..layers.len() {
            layers[index].mixer.forward(backend, buffers, kv, false)?;
            let (layer, next) = (&layers[index], layers.get(index + 1));
            let norms = match self.post_norm {
                true => [&layer.mixer_residual.norm, &layer.mlp_residual.norm],
                false => [&layer.mlp_residual.norm, next.map_or(&self.outer_norm, |next| &next.mixer_residual.norm)],
            };
            layer.mixer_residual.finish(backend, buffers)?;
            buffers.add_norm(backend, norms[0])?;

            layer.mlp.forward(backend, buffers)?;
            layer.mlp_residual.finish(backend, buffers)?;
            buffers.add_norm(backend, norms[1])?;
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

//! A model of either kind as the runner sees it, and what both ask of a device.

use shardfleet_backend::{self as backend, AttentionShape, Backend, Batch, Limits, Masks, Rotation};
use shardfleet_checkpoint::Slice;

use crate::{Assignment, Failure, decoder::Decoder, encoder::Encoder};

pub enum Model<B: Backend> {
    Decoder(Decoder<B>),
    Encoder(Encoder<B>),
}

impl<B: Backend> Model<B> {
    pub fn load(backend: &mut B, assignment: &Assignment, slice: &Slice, limits: &Limits) -> Result<Self, Failure> {
        Ok(match &assignment.config.encoder {
            None => Self::Decoder(Decoder::load(backend, assignment, slice, limits)?),
            Some(config) => Self::Encoder(Encoder::load(backend, assignment, config, slice, limits)?),
        })
    }

    /// Queues what of a step does not depend on the result of the step before it.
    pub fn begin(&mut self, backend: &mut B, kv: &mut B::KvPool, batch: &Batch) -> backend::Result<()> {
        match self {
            Self::Decoder(decoder) => decoder.begin(backend, kv, batch),
            Self::Encoder(encoder) => encoder.begin(backend, kv, batch),
        }
    }

    /// Queues the rest.
    pub fn finish(&mut self, backend: &mut B, batch: &Batch, masks: &Masks) -> backend::Result<()> {
        match self {
            Self::Decoder(decoder) => decoder.finish(backend, batch, masks),
            Self::Encoder(_) => backend.finish(),
        }
    }
}

/// The worst step of a rank.
pub fn limits(assignment: &Assignment) -> Result<Limits, Failure> {
    let Assignment { config, budgets, rank, size, .. } = assignment;
    let slices = (0..*size).map(|rank| Slice::of(config, rank, *size)).collect::<Result<Vec<_>, _>>()?;
    Ok(Limits {
        sequences: budgets.max_batch_size,
        sequence_tokens: budgets.max_total_tokens,
        step_tokens: budgets.max_batch_prefill_tokens + budgets.max_batch_size,
        widest_input: config.hidden_size.max(slices[*rank].mlp.len()).max(slices[*rank].heads.len() * config.head_dim),
        emitted_width: config.row_width(),
        vocab: slices.into_iter().map(|slice| slice.vocab).collect(),
    })
}

pub fn attention_shape(assignment: &Assignment, slice: &Slice, blocks: usize) -> AttentionShape {
    let Assignment { config, budgets, .. } = assignment;
    let group_size = config.num_heads / config.num_kv_heads;
    let local = |head: usize| head.clamp(slice.heads.start, slice.heads.end) - slice.heads.start;
    AttentionShape {
        layers: config.kv_layers(),
        blocks,
        head_dim: config.head_dim,
        groups: slice.kv_heads.clone().map(|kv| local(kv * group_size)..local((kv + 1) * group_size)).collect(),
        rotation: Rotation {
            inverse_frequencies: config.rope.inverse_frequencies(budgets.max_total_tokens),
            interleaved: config.rope.interleaved,
            scale: config.rope.scale as f32,
        },
        windows: config.windows[..config.kv_layers()].to_vec(),
        causal: config.encoder.is_none(),
    }
}

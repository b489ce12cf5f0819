//! The Llama decoder, for any back end and any rank of any group.
//!
//! A rank holds some attention heads, some MLP columns and some of the vocabulary. The matrices that read those parts
//! give partial sums, so each is followed by an all-reduce; the residual stream is whole on every rank.

use std::ops::Range;

use shardfleet_backend::{
    self as backend, Activation, AttentionShape, Backend, Batch, Graph, Holds, Limits, Masks, Norm,
};
use shardfleet_checkpoint::{ModelConfig, Slice};

use crate::{Assignment, Failure, loader::Loader};

struct Layer<B: Backend> {
    input_layernorm: Norm<B::Vector>,
    qkv_proj: B::Matrix,
    o_proj: B::Matrix,
    post_attention_layernorm: Norm<B::Vector>,
    gate_up_proj: B::Matrix,
    down_proj: B::Matrix,
}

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
    embed_tokens: B::Matrix,
    layers: Vec<Layer<B>>,
    norm: Norm<B::Vector>,
    /// Absent where the embedding serves as the output layer.
    lm_head: Option<B::Matrix>,
    buffers: Buffers<B>,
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
        emitted_width: 0,
        vocab: slices.into_iter().map(|slice| slice.vocab).collect(),
    })
}

pub fn attention_shape(config: &ModelConfig, slice: &Slice, blocks: usize) -> AttentionShape {
    let group_size = config.num_heads / config.num_kv_heads;
    let local = |head: usize| head.clamp(slice.heads.start, slice.heads.end) - slice.heads.start;
    AttentionShape {
        layers: config.num_layers,
        blocks,
        head_dim: config.head_dim,
        groups: slice.kv_heads.clone().map(|kv| local(kv * group_size)..local((kv + 1) * group_size)).collect(),
        rotation: shardfleet_backend::Rotation {
            inverse_frequencies: config.rope.inverse_frequencies(config.head_dim),
            interleaved: false,
            scale: 1.0,
        },
        windows: vec![None; config.num_layers],
        causal: true,
    }
}

impl<B: Backend> Layer<B> {
    fn load(
        backend: &mut B,
        loader: &Loader,
        config: &ModelConfig,
        slice: &Slice,
        index: usize,
    ) -> Result<Self, Failure> {
        let ModelConfig { hidden_size: hidden, intermediate_size: mlp, head_dim, .. } = *config;
        let (queries, keys) = (config.num_heads * head_dim, config.num_kv_heads * head_dim);
        let span = |heads: &Range<usize>| heads.start * head_dim..heads.end * head_dim;
        let matrix =
            |name: &str, outputs, inputs| loader.matrix(&format!("model.layers.{index}.{name}"), outputs, inputs);
        let vector = |name: &str| loader.vector(&format!("model.layers.{index}.{name}"), hidden);

        let q = matrix("self_attn.q_proj", queries, hidden)?.outputs(span(&slice.heads));
        let k = matrix("self_attn.k_proj", keys, hidden)?.outputs(span(&slice.kv_heads));
        let v = matrix("self_attn.v_proj", keys, hidden)?.outputs(span(&slice.kv_heads));
        let o = matrix("self_attn.o_proj", hidden, queries)?.inputs(span(&slice.heads));
        let gate = matrix("mlp.gate_proj", mlp, hidden)?.outputs(slice.mlp.clone());
        let up = matrix("mlp.up_proj", mlp, hidden)?.outputs(slice.mlp.clone());
        let down = matrix("mlp.down_proj", hidden, mlp)?.inputs(slice.mlp.clone());
        Ok(Self {
            input_layernorm: Norm {
                weight: backend.vector(&vector("input_layernorm")?.view())?,
                bias: None,
                centred: false,
                in_place: false,
                epsilon: config.rms_norm_eps,
            },
            qkv_proj: backend.matrix(&[q.view().into(), k.view().into(), v.view().into()], Activation::Identity)?,
            o_proj: backend.matrix(&[o.view().into()], Activation::Identity)?,
            post_attention_layernorm: Norm {
                weight: backend.vector(&vector("post_attention_layernorm")?.view())?,
                bias: None,
                centred: false,
                in_place: false,
                epsilon: config.rms_norm_eps,
            },
            gate_up_proj: backend.gated_matrix(&gate.view().into(), &up.view().into())?,
            down_proj: backend.matrix(&[down.view().into()], Activation::Identity)?,
        })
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
        let (config, loader) = (&assignment.config, Loader::open(assignment)?);
        let mut vocabulary = |name: &str| -> Result<B::Matrix, Failure> {
            let table = loader.matrix(name, config.vocab_size, config.hidden_size)?.outputs(slice.vocab.clone());
            Ok(backend.matrix(&[table.view().into()], Activation::Identity)?)
        };
        let embed_tokens = vocabulary("model.embed_tokens")?;
        let lm_head = (!config.tie_word_embeddings).then(|| vocabulary("lm_head")).transpose()?;
        let layers = (0..config.num_layers).map(|index| Layer::load(backend, &loader, config, slice, index));
        Ok(Self {
            embed_tokens,
            layers: layers.collect::<Result<_, _>>()?,
            norm: Norm {
                weight: backend.vector(&loader.vector("model.norm", config.hidden_size)?.view())?,
                bias: None,
                centred: false,
                in_place: false,
                epsilon: config.rms_norm_eps,
            },
            lm_head,
            buffers: Buffers::new(backend, config, slice, limits)?,
        })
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
            backend.linear(picked, self.lm_head.as_ref().unwrap_or(&self.embed_tokens), logits)
        })
    }

    fn forward(&mut self, backend: &mut B, kv: &mut B::KvPool) -> backend::Result<()> {
        let Buffers { residual, normed, delta, qkv, attended, gated, .. } = &mut self.buffers;
        backend.embed(&self.embed_tokens, residual)?;
        backend.all_reduce(residual)?;
        for (index, layer) in self.layers.iter().enumerate() {
            backend.add_norm(residual, (index > 0).then_some(delta), &layer.input_layernorm, normed)?;
            backend.linear(normed, &layer.qkv_proj, qkv)?;
            backend.rotate_and_store(qkv, None, kv, index)?;
            if index + 1 == self.layers.len() {
                backend.keep_outputs([qkv, residual])?;
            }
            backend.attend(qkv, kv, index, attended)?;
            backend.linear(attended, &layer.o_proj, delta)?;
            backend.all_reduce(delta)?;

            backend.add_norm(residual, Some(delta), &layer.post_attention_layernorm, normed)?;
            backend.linear(normed, &layer.gate_up_proj, gated)?;
            backend.linear(gated, &layer.down_proj, delta)?;
            backend.all_reduce(delta)?;
        }
        backend.add_norm(residual, Some(delta), &self.norm, normed)
    }
}

/// The batch's picks, at most `most` at a time.
fn runs(batch: &Batch, most: usize) -> impl Iterator<Item = Range<usize>> + use<> {
    let count = batch.picks.len();
    (0..count).step_by(most).map(move |first| first..count.min(first + most))
}

//! Attention over a paged KV cache. A rank has some of its query heads, and the KV heads that those read.

use std::ops::Range;

use shardfleet_backend::{
    self as backend, AttentionOptions, AttentionShape, BlockTable, BufferKind, HeadShape, KvScales, Norm, Operations,
    PagedAttention, RotaryEmbedding, Tensors,
};
use shardfleet_checkpoint::{AttentionSpec, Projections, Rope};

use super::{Buffers, Context, RowParallel, Style, borrow, place_of, projections};
use crate::{
    Failure,
    loader::{Builder, Role, WeightSlice},
};

pub struct Attention<B: Tensors> {
    qkv: B::Matrix,
    keys: Keys<B>,
    /// Of its output, with the buffer for its product.
    gate: Option<(B::Matrix, usize)>,
    output: RowParallel<B>,
    /// `[rows, query heads + 2 * KV heads, head_dim]`, and `[rows, query heads, head_dim]`.
    scratch: [usize; 2],
    /// Its [`KvGroup`], and its layer of that group's pool.
    group: usize,
    pool_layer: usize,
}

/// Where its keys and values come from.
enum Keys<B: Tensors> {
    /// With the norms of the queries and of the keys.
    Own(Option<[Norm<B::Vector>; 2]>),
    /// An earlier layer has stored them. With the norm of the queries.
    Shared(Option<Norm<B::Vector>>),
}

/// The layers that differ in no more than their windows and go by one block table, and so share a KV pool.
pub struct KvGroup {
    pub heads: HeadShape,
    /// For each KV head, the query heads that read it.
    readers: Vec<Range<usize>>,
    rope: Rope,
    scale: Option<f32>,
    causal: bool,
    /// One for each layer of the pool.
    windows: Vec<Option<usize>>,
    /// One for each layer too, if the pool holds FP8.
    fp8_scales: Vec<KvScales>,
    pub options: AttentionOptions,
}

impl KvGroup {
    pub fn layers(&self) -> usize {
        self.windows.len()
    }

    /// Its pool, on a server whose sequences have at most `longest` tokens.
    pub fn shape(&self, blocks: usize, longest: usize) -> AttentionShape {
        AttentionShape {
            layers: self.layers(),
            blocks,
            head_dim: self.heads.head_dim,
            groups: self.readers.clone(),
            rotation: RotaryEmbedding {
                inverse_frequencies: self.rope.inverse_frequencies(longest),
                interleaved: self.rope.interleaved,
                scale: self.rope.scale as f32,
            },
            scale: self.scale,
            windows: self.windows.clone(),
            causal: self.causal,
            fp8_scales: self.heads.fp8.then(|| self.fp8_scales.clone()),
            options: self.options.clone(),
        }
    }
}

/// Finds or makes the group of a layer, and gives the layer a place in its pool.
fn join_group(context: &mut Context<'_>, spec: &AttentionSpec, heads: HeadShape) -> (usize, usize) {
    let (own, size) = (context.slice.heads(spec), spec.heads / spec.kv_heads);
    let local = |head: usize| head.clamp(own.start, own.end) - own.start;
    let readers: Vec<_> = context.slice.kv_heads(spec).map(|kv| local(kv * size)..local((kv + 1) * size)).collect();
    let table = if context.config.window_pool && spec.window.is_some() { BlockTable::Window } else { BlockTable::Full };
    let is_alike = |it: &KvGroup| {
        let options = (it.options.table, it.options.value_norm, it.options.sinks.is_empty());
        (it.heads, &it.readers, &it.rope, it.scale) == (heads, &readers, &spec.rope, spec.scale)
            && options == (table, spec.value_norm, spec.sinks.is_none())
    };
    let groups = &mut context.kv_groups;
    let group = groups.iter().position(is_alike).unwrap_or(groups.len());
    if group == groups.len() {
        let (rope, causal) = (spec.rope.clone(), !matches!(context.style, Style::Encoder { causal: false, .. }));
        let mrope_section = context.config.vision().and_then(|it| it.mrope_section).unwrap_or_default();
        groups.push(KvGroup {
            heads,
            readers,
            rope,
            scale: spec.scale,
            causal,
            windows: Vec::new(),
            fp8_scales: Vec::new(),
            options: AttentionOptions {
                table,
                value_norm: spec.value_norm,
                mrope_section,
                ..AttentionOptions::default()
            },
        });
    }
    let windows = &mut groups[group].windows;
    match context.style {
        Style::Decoder => {
            windows.push(spec.window);
            (group, windows.len() - 1)
        }
        // Nothing outlives a layer, so each overwrites the keys and values of the one before.
        Style::Encoder { .. } => (group, place_of(windows, spec.window)),
    }
}

impl<B: Tensors> Attention<B> {
    pub(super) fn build(
        builder: &mut impl Builder<B>,
        context: &mut Context<'_>,
        layer: usize,
        spec: &AttentionSpec,
    ) -> Result<Self, Failure> {
        let (hidden, head_dim) = (context.hidden, spec.head_dim);
        let (own, own_kv) = (context.slice.heads(spec), context.slice.kv_heads(spec));
        let heads =
            HeadShape { query_heads: own.len(), kv_heads: own_kv.len(), head_dim, fp8: context.config.fp8_kv_cache };
        let share = |all: usize, own: Range<usize>| (all * head_dim, own.start * head_dim..own.end * head_dim);
        let (queries, keys) = (share(spec.heads, own.clone()), share(spec.kv_heads, own_kv));
        let output = (spec.output, queries.0, spec.output_bias);
        let parts: Vec<_> = context.slice.head_parts(spec).into_iter().map(|part| share(spec.heads, part).1).collect();
        let mut qkv = projections::slices(spec.qkv, &[queries, keys.clone(), keys], hidden, spec.qkv_bias);
        let mut gate = None;
        if spec.output_gate {
            let [queries, gates] = gated_queries(spec, own.clone(), hidden);
            qkv.splice(..1, queries);
            let buffer = context.scratch("attention gate", heads.output_width(), BufferKind::Sums);
            gate = Some((builder.matrix(Role::Layer(layer), &gates, None)?, buffer));
        }

        let mut norm =
            |index: usize| spec.qk_norms.map(|norms| builder.norm(Some(layer), &norms[index], head_dim)).transpose();
        let (keys, (group, pool_layer)) = if let Some(source) = spec.kv_source {
            qkv.truncate(qkv.len() - 2);
            (Keys::Shared(norm(0)?), context.kv_places[&source])
        } else {
            let (keys, place) = (Keys::Own(norm(0)?.zip(norm(1)?).map(Into::into)), join_group(context, spec, heads));
            let group = &mut context.kv_groups[place.0];
            if heads.fp8 {
                let module = spec.output.rsplit_once('.').map_or(spec.output, |(attention, _)| attention);
                group.fp8_scales.push(builder.kv_scales(layer, module)?);
            }
            if let Some(name) = spec.sinks {
                group.options.sinks.extend(&builder.floats(Some(layer), name, &[spec.heads])?[own]);
            }
            context.kv_places.insert(layer, place);
            (keys, place)
        };
        Ok(Self {
            qkv: builder.matrix(Role::Layer(layer), &qkv, None)?,
            keys,
            gate,
            output: RowParallel::build(builder, context, layer, output, &parts)?,
            scratch: [("qkv", heads.qkv_width()), ("mixed", heads.output_width())]
                .map(|(name, width)| context.scratch(name, width, BufferKind::Operands)),
            group,
            pool_layer,
        })
    }
}

/// The queries of these heads, and their gates, from a module in which the two take turns.
fn gated_queries(spec: &AttentionSpec, heads: Range<usize>, hidden: usize) -> [Vec<WeightSlice>; 2] {
    let (Projections::Separate(&[module, ..]) | Projections::Fused(module)) = spec.qkv else {
        unreachable!("attention has queries")
    };
    [0, 1].map(|which| {
        let slice = |head: usize| {
            let (first, shape) = ((2 * head + which) * spec.head_dim, [2 * spec.heads * spec.head_dim, hidden]);
            WeightSlice {
                summed: which == 1,
                ..WeightSlice::outputs(module, shape, first..first + spec.head_dim, spec.qkv_bias)
            }
        };
        heads.clone().map(slice).collect()
    })
}

impl<B: Operations + PagedAttention> Attention<B> {
    pub(super) fn qkv_buffer(&self) -> usize {
        self.scratch[0]
    }

    /// Leaves the rotated queries in `qkv`.
    pub(super) fn store(
        &self,
        backend: &mut B,
        normed: &B::Buffer,
        qkv: &mut B::Buffer,
        kv: &mut [B::KvPool],
    ) -> backend::Result<()> {
        backend.linear(normed, &self.qkv, qkv)?;
        match &self.keys {
            Keys::Own(norms) => backend.rotate_and_store(qkv, norms.as_ref(), &mut kv[self.group], self.pool_layer),
            Keys::Shared(norm) => backend.rotate_queries(qkv, norm.as_ref(), &kv[self.group]),
        }
    }

    pub(super) fn forward(
        &self,
        backend: &mut B,
        buffers: &mut Buffers<B>,
        kv: &mut [B::KvPool],
        is_last: bool,
    ) -> backend::Result<()> {
        let Buffers { residual, normed, delta, layer_input, scratch, .. } = buffers;
        let (qkv, attended, mut gate) = match &self.gate {
            Some((matrix, gate)) => {
                let [qkv, attended, gate] = borrow(&mut scratch.buffers, [self.scratch[0], self.scratch[1], *gate]);
                backend.linear(normed, matrix, gate)?;
                (qkv, attended, Some(gate))
            }
            None => {
                let [qkv, attended] = borrow(&mut scratch.buffers, self.scratch);
                (qkv, attended, None)
            }
        };
        self.store(backend, normed, qkv, kv)?;
        if is_last {
            backend.keep_outputs(&mut [Some(qkv), Some(residual), gate.as_deref_mut(), layer_input.as_mut()])?;
        }
        backend.attend(qkv, &kv[self.group], self.pool_layer, attended)?;
        if let Some(gate) = gate {
            backend.modulate(attended, gate, true)?;
        }
        self.output.forward(backend, attended, &mut scratch.parts, delta)
    }
}

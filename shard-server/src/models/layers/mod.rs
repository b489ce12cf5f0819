//! A model's layers, each built from its spec. A kind of mixer or MLP has a file here and a variant below.

mod attention;
mod delta_net;
mod experts;
mod layer_input;
mod mlp;
pub mod projections;
mod row_parallel;

use std::collections::HashMap;

use attention::Attention;
pub use attention::KvGroup;
use delta_net::DeltaNet;
use experts::{Experts, ParallelMlp};
use layer_input::LayerInput;
pub use layer_input::LayerInputs;
use mlp::DenseMlp;
use row_parallel::{PartBuffers, RowParallel};
use shardfleet_backend::{
    self as backend, BufferKind, MixExperts, Norm, Operations, PagedAttention, Recurrence, Tensors,
};
use shardfleet_checkpoint::{
    LayerInputsSpec, LayerSpec, MixerSpec, MlpSpec, ModelConfig, NormSpec, ResidualSpec, Slice, Task,
};

use crate::{
    Failure,
    assignment::sum_tree,
    loader::{Builder, Rows},
};

/// The operations of every kind of layer.
pub trait LayerOperations: Operations + PagedAttention + MixExperts + Recurrence {}

impl<B: Operations + PagedAttention + MixExperts + Recurrence> LayerOperations for B {}

/// How a graph uses its layers.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Style {
    /// Attention is causal, keys and values are kept, and norms come before each branch.
    Decoder,
    /// Keys and values are scratch. Norms come after each branch, in place, if it is `post_norm`.
    Encoder { causal: bool, post_norm: bool },
}

/// All of a model's layers, and the buffers that they work in.
pub struct Stack<B: Tensors> {
    pub layers: Vec<Layer<B>>,
    /// That of a draft head.
    pub draft_layer: Option<Layer<B>>,
    pub buffers: Buffers<B>,
    pub kv_groups: Vec<KvGroup>,
}

pub struct Buffers<B: Tensors> {
    /// `[rows, hidden]`, as are the next three.
    pub residual: B::Buffer,
    /// A branch's input.
    pub normed: B::Buffer,
    /// What the last branch adds to the residual.
    pub delta: B::Buffer,
    /// For a branch of two halves.
    second_delta: Option<B::Buffer>,
    /// The layer's own embedding of each token.
    layer_input: Option<B::Buffer>,
    scratch: Scratch<B>,
}

/// What lies between a branch's matrices. Layers share the buffers of one purpose and width.
struct Scratch<B: Tensors> {
    buffers: Vec<B::Buffer>,
    parts: PartBuffers<B>,
}

pub struct Layer<B: Tensors> {
    pub mixer: Mixer<B>,
    pub mixer_residual: Residual<B>,
    pub mlp: Mlp<B>,
    pub mlp_residual: Residual<B>,
    pub input: Option<LayerInput<B>>,
    /// Multiplies the stream at the layer's end.
    pub scalar: f32,
}

pub enum Mixer<B: Tensors> {
    Attention(Attention<B>),
    DeltaNet(DeltaNet<B>),
}

pub enum Mlp<B: Tensors> {
    Dense(DenseMlp<B>),
    Experts(Experts<B>),
    Parallel(ParallelMlp<B>),
}

/// How a mixer or an MLP joins the residual stream.
pub struct Residual<B: Tensors> {
    pub norm: Norm<B::Vector>,
    output_norm: Option<Norm<B::Vector>>,
    scale: f32,
}

/// What a layer is built with, and what the layers so far have asked to share.
struct Context<'a> {
    config: &'a ModelConfig,
    hidden: usize,
    slice: &'a Slice,
    style: Style,
    layer_inputs: Option<LayerInputsSpec>,
    kv_groups: Vec<KvGroup>,
    /// For each layer that stores keys and values, its group and its layer of that group's pool.
    kv_places: HashMap<usize, (usize, usize)>,
    scratch_shapes: Vec<(&'static str, usize, BufferKind)>,
    needs_second_delta: bool,
    /// With `--sum-parts`, the additions that follow each of the rank's parts, and the widths of the parts' inputs.
    own_additions: Option<Vec<usize>>,
    part_widths: Vec<usize>,
}

impl Context<'_> {
    /// The place of a buffer in the [`Scratch`].
    fn scratch(&mut self, purpose: &'static str, width: usize, kind: BufferKind) -> usize {
        place_of(&mut self.scratch_shapes, (purpose, width, kind))
    }
}

impl<B: Tensors> Stack<B> {
    pub fn build(
        builder: &mut impl Builder<B>,
        config: &ModelConfig,
        slice: &Slice,
        style: Style,
    ) -> Result<Self, Failure> {
        let hidden = config.hidden_size;
        let mut context = Context {
            config,
            hidden,
            slice,
            style,
            layer_inputs: if let Task::Generate(decoder) = &config.task { decoder.layer_inputs } else { None },
            kv_groups: Vec::new(),
            kv_places: HashMap::new(),
            scratch_shapes: Vec::new(),
            needs_second_delta: false,
            own_additions: sum_tree(config, slice).map(|tree| tree.own_additions(slice.rank()).to_vec()),
            part_widths: Vec::new(),
        };
        let layers =
            config.layers.iter().enumerate().map(|(index, spec)| Layer::build(builder, &mut context, index, spec));
        let layers = layers.collect::<Result<_, _>>()?;

        let draft_layer =
            config.draft_layer().map(|spec| Layer::build(builder, &mut context, config.layers.len(), &spec));
        let draft_layer = draft_layer.transpose()?;

        let parts = PartBuffers::build(builder, &context)?;
        let mut buffer = |width, kind| builder.buffer(Rows::Tokens, width, kind);
        let buffers = Buffers {
            residual: buffer(hidden, BufferKind::Sums)?,
            normed: buffer(hidden, BufferKind::Operands)?,
            delta: buffer(hidden, BufferKind::Sums)?,
            second_delta: context.needs_second_delta.then(|| buffer(hidden, BufferKind::Sums)).transpose()?,
            layer_input: context.layer_inputs.map(|it| buffer(it.width, BufferKind::Sums)).transpose()?,
            scratch: Scratch {
                buffers: context
                    .scratch_shapes
                    .iter()
                    .map(|&(_, width, kind)| buffer(width, kind))
                    .collect::<Result<_, _>>()?,
                parts,
            },
        };
        Ok(Self { layers, draft_layer, buffers, kv_groups: context.kv_groups })
    }
}

impl<B: Tensors> Layer<B> {
    fn build(
        builder: &mut impl Builder<B>,
        context: &mut Context<'_>,
        index: usize,
        spec: &LayerSpec,
    ) -> Result<Self, Failure> {
        let input = spec.input.zip(context.layer_inputs);
        Ok(Self {
            mixer: match &spec.mixer {
                MixerSpec::Attention(spec) => Mixer::Attention(Attention::build(builder, context, index, spec)?),
                MixerSpec::DeltaNet(spec) => Mixer::DeltaNet(DeltaNet::build(builder, context, index, spec)?),
            },
            mixer_residual: match &context.config.task {
                Task::Encode(encoder) if index == 0 && encoder.names.final_norm.is_some() => {
                    Residual::build(builder, context, index, &spec.mixer_residual, encoder.names.embedding_norm)?
                }
                _ => Residual::build(builder, context, index, &spec.mixer_residual, None)?,
            },
            mlp: match &spec.mlp {
                MlpSpec::Dense(spec) => Mlp::Dense(DenseMlp::build(builder, context, index, spec)?),
                MlpSpec::Experts(spec) => Mlp::Experts(Experts::build(builder, context, index, spec)?),
                MlpSpec::Parallel(spec) => Mlp::Parallel(ParallelMlp::build(builder, context, index, spec)?),
            },
            mlp_residual: Residual::build(builder, context, index, &spec.mlp_residual, None)?,
            input: input
                .map(|(own, common)| LayerInput::build(builder, context, index, (&own, &common)))
                .transpose()?,
            scalar: spec
                .scalar
                .map(|name| builder.floats(Some(index), name, &[1]))
                .transpose()?
                .map_or(1.0, |it| it[0]),
        })
    }
}

impl<B: LayerOperations> Mixer<B> {
    /// From `normed`, writes the sum over all ranks to `delta`. If it `is_last`, it also drops the rows that have no
    /// output from the buffers and from the batch, as soon as it has done with them.
    pub fn forward(
        &mut self,
        backend: &mut B,
        buffers: &mut Buffers<B>,
        kv: &mut [B::KvPool],
        is_last: bool,
    ) -> backend::Result<()> {
        match self {
            Self::Attention(attention) => attention.forward(backend, buffers, kv, is_last),
            Self::DeltaNet(delta_net) => delta_net.forward(backend, buffers, is_last),
        }
    }

    /// Only stores the keys and values of `normed`.
    pub fn store(&self, backend: &mut B, buffers: &mut Buffers<B>, kv: &mut [B::KvPool]) -> backend::Result<()> {
        let Self::Attention(attention) = self else { unreachable!("a draft head has attention") };
        attention.store(backend, &buffers.normed, &mut buffers.scratch.buffers[attention.qkv_buffer()], kv)
    }
}

impl<B: LayerOperations> Mlp<B> {
    /// From `normed`, writes the sum over all ranks to `delta`.
    pub fn forward(&self, backend: &mut B, buffers: &mut Buffers<B>) -> backend::Result<()> {
        let Buffers { normed, delta, scratch, .. } = buffers;
        match self {
            Self::Dense(mlp) => mlp.forward(backend, normed, scratch, delta),
            Self::Experts(experts) => {
                experts.route(backend, normed, scratch).and_then(|()| experts.mix(backend, normed, scratch, delta))
            }
            Self::Parallel(both) => both.forward(backend, buffers),
        }
    }
}

impl<B: Tensors> Residual<B> {
    /// An `embedding_norm` stands for its own.
    fn build(
        builder: &mut impl Builder<B>,
        context: &Context<'_>,
        layer: usize,
        spec: &ResidualSpec,
        embedding_norm: Option<NormSpec>,
    ) -> Result<Self, Failure> {
        let mut norm =
            |layer, spec, in_place| builder.norm(layer, spec, context.hidden).map(|it| Norm { in_place, ..it });
        Ok(Self {
            norm: match &embedding_norm {
                Some(spec) => norm(None, spec, true)?,
                None => norm(Some(layer), &spec.norm, matches!(context.style, Style::Encoder { post_norm: true, .. }))?,
            },
            output_norm: spec.output_norm.as_ref().map(|spec| norm(Some(layer), spec, true)).transpose()?,
            scale: spec.scale,
        })
    }
}

impl<B: Operations> Buffers<B> {
    /// Adds `delta` to the residual, and writes this norm of the sum to `normed`.
    pub fn add_norm(&mut self, backend: &mut B, norm: &Norm<B::Vector>) -> backend::Result<()> {
        backend.add_norm(&mut self.residual, Some(&self.delta), norm, &mut self.normed)
    }
}

impl<B: Operations> Residual<B> {
    /// Turns a branch's result into what it adds to the residual. `normed` is overwritten.
    pub fn finish(&self, backend: &mut B, Buffers { delta, normed, .. }: &mut Buffers<B>) -> backend::Result<()> {
        if let Some(norm) = &self.output_norm {
            backend.add_norm(delta, None, norm, normed)?;
        }
        scale(backend, delta, self.scale)
    }
}

/// Costs nothing where `factor` is 1, as it is in most models.
pub fn scale<B: Operations>(backend: &mut B, buffer: &mut B::Buffer, factor: f32) -> backend::Result<()> {
    if factor == 1.0 { Ok(()) } else { backend.scale(buffer, factor) }
}

/// The place of `value` in `values`, to which it is added if it is new.
fn place_of<T: PartialEq>(values: &mut Vec<T>, value: T) -> usize {
    values.iter().position(|other| *other == value).unwrap_or_else(|| {
        values.push(value);
        values.len() - 1
    })
}

fn borrow<T, const N: usize>(buffers: &mut [T], places: [usize; N]) -> [&mut T; N] {
    buffers.get_disjoint_mut(places).expect("buffers of different purposes are distinct")
}

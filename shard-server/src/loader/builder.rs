//! How a graph asks for its weights and buffers. A shard answers by loading them, and the planner by counting them.

use shardfleet_backend::{
    self as backend, Backend, BufferKind, Gate, HostDeltaNet, KvScales, Limits, Norm, Routing, Tensors, Usage,
};
use shardfleet_checkpoint::{Activation, ExpertLayout, ExpertsSpec, ModelConfig, NormSpec, Quantize};

use super::{
    Adaptable, ExpertsSlice, Loader, Module, Part, Role, WeightSlice, experts::check_alike, gated_matrix, matrix,
    names::path, table,
};
use crate::{Assignment, Failure};

/// Makes a graph's tensors on a back end `B`.
pub trait Builder<B: Tensors> {
    /// Parts that share an input, as one matrix. With a gated activation they are the gate and the up projection.
    fn matrix(&mut self, role: Role, parts: &[WeightSlice], then: Option<Activation>) -> Result<B::Matrix, Failure>;
    /// A norm of that `layer`, or with none, of the model.
    fn norm(&mut self, layer: Option<usize>, spec: &NormSpec, width: usize) -> Result<Norm<B::Vector>, Failure>;
    /// Those that a checkpoint may have for an FP8 cache, in the attention `module` of a layer.
    fn kv_scales(&mut self, layer: usize, module: &str) -> Result<KvScales, Failure>;
    /// The values of a small tensor of a layer, or of the model.
    fn floats(&mut self, layer: Option<usize>, name: &str, shape: &[usize]) -> Result<Vec<f32>, Failure>;
    /// Whether a module of the model has this tensor.
    fn has(&self, module: &str, tensor: &str) -> bool;
    /// How the checkpoint stores that layer's experts.
    fn expert_layout(&self, layer: usize, spec: &ExpertsSpec) -> ExpertLayout;
    fn experts(&mut self, slice: &ExpertsSlice<'_>, routing: Routing) -> Result<B::Experts, Failure>;
    /// Gives `net` its slots, and loads it.
    fn delta_net(&mut self, net: HostDeltaNet) -> Result<B::DeltaNet, Failure>;
    fn buffer(&mut self, rows: Rows, width: usize, kind: BufferKind) -> Result<B::Buffer, Failure>;
}

/// How many rows a buffer has.
#[derive(Clone, Copy)]
pub enum Rows {
    /// One for each token of a step.
    Tokens,
    Sequences,
    /// One for each pick whose logits exist at once.
    Picks,
    Fixed(usize),
}

impl Rows {
    pub fn count(self, limits: &Limits, max_picks: usize) -> usize {
        match self {
            Self::Tokens => limits.step_tokens,
            Self::Sequences => limits.sequences,
            Self::Picks => max_picks,
            Self::Fixed(rows) => rows,
        }
    }
}

/// Builds on a device, from a checkpoint.
pub struct CheckpointBuilder<'a, B> {
    backend: &'a mut B,
    loader: Loader,
    config: &'a ModelConfig,
    limits: Limits,
    max_picks: usize,
    state_slots: usize,
}

impl<'a, B> CheckpointBuilder<'a, B> {
    /// Runs `build`. `max_picks` is the back end's, or 0 for a graph that does not sample.
    pub fn run<T>(
        backend: &'a mut B,
        assignment: &'a Assignment,
        max_picks: usize,
        build: impl FnOnce(&mut Self) -> Result<T, Failure>,
    ) -> Result<T, Failure> {
        let (config, limits) = (&assignment.config, assignment.limits()?);
        let mut builder = Self {
            backend,
            loader: Loader::open(&assignment.dir, config, assignment.dtype)?,
            config,
            limits,
            max_picks,
            state_slots: assignment.side_pools().state_slots,
        };
        let built = build(&mut builder)?;
        if assignment.rank == 0 {
            builder.loader.check_unread(config)?;
        }
        Ok(built)
    }
}

pub(super) fn part(loader: &Loader, config: &ModelConfig, role: Role, slice: &WeightSlice) -> Result<Part, Failure> {
    let name = slice.module;
    let (name, transposed) = match role {
        Role::Layer(index) | Role::Gate(index) => (path(config, Some(index), name), config.names.transposed),
        // Of two tied weights, safetensors keeps either one.
        Role::Embedding { tied_to: Some(other) } if !loader.has_weight(name) && loader.has_weight(other) => {
            (other.to_owned(), false)
        }
        _ => (name.to_owned(), false),
    };
    let module = Module { transposed, ..Module::of(name, slice) };
    let mut part = loader.part(&module, slice.outputs.clone(), slice.inputs.clone())?;
    if matches!(role, Role::Embedding { .. } | Role::OutputLayer | Role::Gate(_)) {
        part.keep_inputs_whole();
    }
    match (role, part.unfit_for_lookup()) {
        (Role::Embedding { .. }, Some(form)) => {
            Err(Failure::other(format_args!("{} is quantised in {form}, which is not supported", slice.module)))
        }
        (Role::EncoderTable(kind), _) if part.is_packed() => {
            Err(Failure::other(format_args!("an encoder's {kind} embeddings cannot be quantised in its files")))
        }
        _ => Ok(part),
    }
}

pub fn ungated(activation: Activation) -> backend::Activation {
    match activation {
        Activation::Gelu => backend::Activation::Gelu,
        Activation::GeluTanh => backend::Activation::GeluTanh,
        Activation::Relu => backend::Activation::Relu,
        Activation::Silu => backend::Activation::Silu,
        Activation::Tanh => backend::Activation::Tanh,
        Activation::GatedSilu | Activation::GatedGelu | Activation::GatedGeluTanh | Activation::GatedClamped { .. } => {
            unreachable!("a gate takes two matrices")
        }
    }
}

fn gate(activation: Activation) -> Gate {
    match activation {
        Activation::GatedGelu => Gate::Gelu,
        Activation::GatedGeluTanh => Gate::GeluTanh,
        Activation::GatedClamped { alpha, limit } => Gate::Clamped { alpha, limit },
        _ => Gate::Silu,
    }
}

impl<B: Backend> CheckpointBuilder<'_, B> {
    fn load(&mut self, role: Role, parts: &[WeightSlice], then: Option<Activation>) -> Result<B::Matrix, Failure> {
        let usage = match role {
            Role::Layer(_) => {
                let output = if parts[0].summed { BufferKind::Sums } else { BufferKind::Operands };
                Usage::Product { rows: self.limits.step_tokens, output }
            }
            Role::Embedding { tied_to: Some(_) } | Role::OutputLayer => {
                Usage::Product { rows: self.max_picks, output: BufferKind::Sums }
            }
            Role::Embedding { tied_to: None } | Role::Gate(_) | Role::EncoderTable(_) | Role::Other => Usage::Table,
        };
        let mut parts =
            parts.iter().map(|slice| part(&self.loader, self.config, role, slice)).collect::<Result<Vec<_>, _>>()?;
        let quantize = match role {
            Role::Layer(_) => self.config.quantize(),
            Role::Embedding { .. } | Role::OutputLayer => {
                let quantize = self.config.quantize().map(|_| Quantize::VOCABULARY);
                return table(self.backend, parts.remove(0), quantize, usage);
            }
            Role::Gate(_) | Role::EncoderTable(_) | Role::Other => None,
        };
        match then {
            Some(gated) if gated.is_gated() => gated_matrix(self.backend, &parts, quantize, gate(gated), usage),
            _ => matrix(self.backend, parts, quantize, then.map_or(backend::Activation::Identity, ungated), usage),
        }
    }
}

impl<B: Backend> Builder<B> for CheckpointBuilder<'_, B> {
    fn matrix(&mut self, role: Role, parts: &[WeightSlice], then: Option<Activation>) -> Result<B::Matrix, Failure> {
        let mut matrix = self.load(role, parts, then)?;
        if let Some(slots) = self.config.adapter_slots
            && let Some(Adaptable { layout, .. }) = Adaptable::of(role, parts, then, slots)
        {
            self.backend.make_adaptable(&mut matrix, layout, slots.count)?;
        }
        Ok(matrix)
    }

    fn norm(&mut self, layer: Option<usize>, spec: &NormSpec, width: usize) -> Result<Norm<B::Vector>, Failure> {
        let module = path(self.config, layer, spec.name);
        self.loader.norm(|row| Ok(self.backend.vector(&row.view())?), &module, width, *spec)
    }

    fn kv_scales(&mut self, layer: usize, module: &str) -> Result<KvScales, Failure> {
        self.loader.kv_scales(&path(self.config, Some(layer), module))
    }

    fn floats(&mut self, layer: Option<usize>, name: &str, shape: &[usize]) -> Result<Vec<f32>, Failure> {
        self.loader.floats(&path(self.config, layer, name), shape)
    }

    fn has(&self, module: &str, tensor: &str) -> bool {
        self.loader.has(module, tensor)
    }

    fn expert_layout(&self, layer: usize, spec: &ExpertsSpec) -> ExpertLayout {
        self.loader.expert_layout(self.config, layer, spec)
    }

    fn experts(&mut self, slice: &ExpertsSlice<'_>, routing: Routing) -> Result<B::Experts, Failure> {
        let (loader, config, count) = (&self.loader, self.config, slice.spec.count);
        let (quantize, usage) = (config.quantize(), |expert| Usage::Expert { remaining: count - expert });
        let ([first_input, _], first_output) =
            (slice.inputs(loader, config, 0)?, slice.output(loader, config, 0, 0..1)?);
        let (mut inputs, mut outputs) = (Vec::new(), Vec::new());
        for expert in 0..count {
            let parts = slice.inputs(loader, config, expert)?;
            check_alike(&parts[0], &first_input)?;
            inputs.push(gated_matrix(self.backend, &parts, quantize, gate(slice.spec.activation), usage(expert))?);
        }
        for expert in 0..count {
            let part = slice.output(loader, config, expert, 0..slice.hidden)?;
            check_alike(&part, &first_output)?;
            outputs.push(matrix(self.backend, vec![part], quantize, backend::Activation::Identity, usage(expert))?);
        }
        Ok(self.backend.experts(routing, inputs, outputs)?)
    }

    fn delta_net(&mut self, net: HostDeltaNet) -> Result<B::DeltaNet, Failure> {
        Ok(self.backend.delta_net(HostDeltaNet { slots: self.state_slots, ..net })?)
    }

    fn buffer(&mut self, rows: Rows, width: usize, kind: BufferKind) -> Result<B::Buffer, Failure> {
        Ok(self.backend.buffer(rows.count(&self.limits, self.max_picks), width, kind)?)
    }
}

//! What a rank would take of its device, found by building its graph on a back end that only counts.
//!
//! The graph says which tensors there are, and a back end's [`Footprint`] what each takes. So a new layer or task is
//! planned as soon as it can be built.

mod pipeline;

pub use pipeline::PipelineFootprint;
use shardfleet_backend::{
    BLOCK_SIZE, BlockTable, BufferKind, ExpertsShape, Footprint, HeadShape, HostDeltaNet, KvScales, MatrixShape, Norm,
    Precision, Routing, Storage, Tensors,
};
use shardfleet_checkpoint::{
    Activation, AdapterSlots, DType, ExpertLayout, ExpertsSpec, Fp4Format, ModelConfig, NormKind, NormSpec,
    Quantization, Slice, Task, VisionSpec,
};

use crate::{
    Budgets, Failure, SidePools,
    assignment::{PictureRoom, Widths},
    loader::{Adaptable, Builder, ExpertsSlice, Role, Rows, WeightSlice, precision},
    models::{Decoder, Encoder},
};

/// All that one rank of a decoder or an encoder allocates, under any budgets.
pub struct RankFootprint {
    rank: usize,
    widths: Widths,
    counter: Counter,
    /// The heads of each KV pool, its layers, and its block table.
    pools: Vec<(HeadShape, usize, BlockTable)>,
    /// With the decoder's width.
    vision: Option<(VisionSpec, usize)>,
    /// With its context.
    draft: Option<(Box<Self>, usize)>,
}

struct Counter {
    dtype: DType,
    quantization: Option<Quantization>,
    weights_bytes: usize,
    /// Those of its matrices that are in bfloat16.
    bf16_weights: usize,
    /// Of its slices, and those of them that a token does not meet.
    parameters: usize,
    idle_parameters: usize,
    /// Of one slot of every recurrent layer.
    state_bytes: usize,
    experts: Vec<ExpertsShape>,
    /// Each shape once.
    matrices: Vec<MatrixShape>,
    buffers: Vec<(Rows, usize, BufferKind)>,
    adapter_slots: Option<AdapterSlots>,
    adaptable: Vec<Adaptable>,
}

impl RankFootprint {
    pub fn new(config: &ModelConfig, dtype: DType, rank: usize, slice: &Slice) -> Self {
        let mut counter = Counter { adapter_slots: config.adapter_slots, ..Counter::new(dtype, config.quantization) };
        let groups = match &config.task {
            Task::Generate(spec) => Decoder::build(&mut counter, config, spec, slice).map(|it| it.stack.kv_groups),
            Task::Encode(spec) => Encoder::build(&mut counter, config, spec, slice).map(|it| it.stack.kv_groups),
            Task::Image(_) => unreachable!("a pipeline has a footprint of its own"),
        };
        let pools = groups
            .expect("counting cannot fail")
            .iter()
            .map(|group| (group.heads, group.layers(), group.options.table))
            .collect();
        let shrunk =
            counter.adaptable.first().map(|matrix| (Rows::Tokens, matrix.layout.shrunk_width(), BufferKind::Sums));
        counter.buffers.extend(shrunk);
        let vision = config.vision().map(|spec| (spec.clone(), config.hidden_size));
        let draft = config.draft.as_ref().filter(|_| rank == 0).map(|draft| {
            let whole = Slice::of(&draft.config, 0, 1).expect("any model runs on one shard");
            (Box::new(Self::new(&draft.config, dtype, 0, &whole)), draft.config.max_position_embeddings)
        });
        Self { rank, widths: Widths::of(config, slice), counter, pools, vision, draft }
    }

    /// What its draft model takes of its weights, and with that model's KV pool, of its workspace.
    pub fn draft_bytes(&self, device: &dyn Footprint, budgets: &Budgets) -> Option<[u64; 2]> {
        let (draft, context) = self.draft.as_ref()?;
        let budgets = budgets.of_draft(*context);
        let pool = draft.kv_bytes_per_token(device) * budgets.max_batch_total_tokens as u64;
        Some([draft.weights_bytes(device), draft.workspace_bytes(device, &budgets) + pool])
    }

    /// What its vision tower takes, which is part of its weights and its workspace.
    pub fn tower(&self, device: &dyn Footprint, budgets: &Budgets) -> Option<PipelineFootprint> {
        let ((spec, width), dtype) = (self.vision.as_ref()?, self.counter.dtype);
        Some(PipelineFootprint::of_tower((&spec.tower, *width, dtype), PictureRoom::of(spec, budgets), device))
    }

    /// Its slice of every matrix, its norms and biases in f32, its slots for adapters, and any tower and draft model.
    pub fn weights_bytes(&self, device: &dyn Footprint) -> u64 {
        let tower = self.vision.as_ref().map_or(0, |(spec, width)| {
            let least = PictureRoom { tile: 1, rows: 1 };
            PipelineFootprint::of_tower((&spec.tower, *width, self.counter.dtype), least, device).weights_bytes
        });
        let draft = self.draft.as_ref().map_or(0, |(draft, _)| draft.weights_bytes(device));
        self.counter.weights_bytes_on(device) as u64 + self.adapter_bytes() + tower + draft
    }

    pub fn adapter_bytes(&self) -> u64 {
        let values: usize = self.counter.adaptable.iter().map(|it| it.layout.values(it.layout.max_rank)).sum();
        (self.counter.adapter_slots.map_or(0, |slots| slots.count) * values * size_of::<u16>()) as u64
    }

    /// In the order in which a shard loads them.
    pub(crate) fn into_adaptable(self) -> Vec<Adaptable> {
        self.counter.adaptable
    }

    pub fn kv_bytes_per_token(&self, device: &dyn Footprint) -> u64 {
        self.bytes_per_token(device, BlockTable::Full)
    }

    fn bytes_per_token(&self, device: &dyn Footprint, table: BlockTable) -> u64 {
        let pools = self.pools.iter().filter(|pool| pool.2 == table);
        pools.map(|&(heads, layers, _)| (layers * device.kv_bytes_per_token(heads)) as u64).sum()
    }

    /// Of its window pool, and of its states.
    pub fn side_pool_bytes(&self, device: &dyn Footprint, pools: SidePools) -> [u64; 2] {
        let window =
            self.bytes_per_token(device, BlockTable::Window).saturating_mul((pools.window_blocks * BLOCK_SIZE) as u64);
        [window, (self.counter.state_bytes as u64).saturating_mul(pools.state_slots as u64)]
    }

    /// The parameters in its slices, and those of them that one token goes through.
    pub fn parameters(&self) -> [u64; 2] {
        [self.counter.parameters, self.counter.parameters - self.counter.idle_parameters].map(|count| count as u64)
    }

    /// Everything else, for the worst step that `budgets` allow.
    pub fn workspace_bytes(&self, device: &dyn Footprint, budgets: &Budgets) -> u64 {
        let limits = self.widths.limits(budgets);
        let max_picks = device.max_picks(&limits);
        let heads: Vec<_> = self.pools.iter().map(|&(heads, ..)| heads).collect();
        let buffers = self.counter.buffers.iter();
        let buffers =
            buffers.map(|&(rows, width, kind)| device.buffer_bytes(rows.count(&limits, max_picks), width, kind));
        let overhead = device.overhead_bytes(self.rank, &limits, &self.counter.matrices, &heads);
        let mixing = device.mixing_bytes(&limits, &self.counter.experts, is_act_order(self.counter.quantization));
        let tower = self.tower(device, budgets).map_or(0, |tower| tower.workspace_bytes as usize);
        let draft = self.draft_bytes(device, budgets).map_or(0, |[_, workspace]| workspace as usize);
        buffers.fold(overhead + mixing + tower + draft, usize::saturating_add) as u64
    }
}

impl Tensors for Counter {
    type Matrix = ();
    type Vector = ();
    type Buffer = ();
    type Experts = ();
    type DeltaNet = ();
}

fn is_act_order(quantization: Option<Quantization>) -> bool {
    matches!(quantization, Some(Quantization::Packed(packing)) if packing.act_order)
}

impl Counter {
    fn new(dtype: DType, quantization: Option<Quantization>) -> Self {
        let (experts, matrices, buffers) = Default::default();
        Self {
            dtype,
            quantization,
            weights_bytes: 0,
            bf16_weights: 0,
            parameters: 0,
            idle_parameters: 0,
            state_bytes: 0,
            experts,
            matrices,
            buffers,
            adapter_slots: None,
            adaptable: Vec::new(),
        }
    }

    /// Counts a matrix that is not an expert's.
    fn count_matrix(&mut self, parts: &[WeightSlice], gated: bool, quantization: Option<Quantization>) {
        let shape = self.count(1, parts, gated, quantization);
        if !self.matrices.contains(&shape) {
            self.matrices.push(shape);
        }
    }

    /// Counts so many matrices of these parts, and gives their shape.
    fn count(
        &mut self,
        copies: usize,
        parts: &[WeightSlice],
        gated: bool,
        quantization: Option<Quantization>,
    ) -> MatrixShape {
        let (inputs, all_inputs) = (parts[0].inputs.clone(), parts[0].shape[1]);
        let storage = match quantization {
            None => Storage::Dense(precision(self.dtype)),
            Some(Quantization::Fp4(_)) => Storage::Fp4,
            Some(form) => Storage::Quantized {
                bits: form.bits(),
                group_size: form.group_size().unwrap_or(all_inputs),
                act_order: is_act_order(quantization),
                fp8: form.is_fp8(),
            },
        };
        let shape = MatrixShape {
            outputs: parts.iter().map(|part| part.outputs.len()).sum(),
            inputs,
            all_inputs,
            gated,
            storage,
        };
        let biases: usize = parts.iter().filter(|part| part.bias).map(|part| part.outputs.len()).sum();
        self.weights_bytes += copies * (shape.bytes() + biases * size_of::<f32>());
        if storage == Storage::Dense(Precision::Bf16) {
            self.bf16_weights += copies * shape.outputs * shape.inputs.len();
        }
        // Keys that also serve as values are held twice.
        let distinct = parts.chunk_by(|a, b| (a.module, &a.outputs) == (b.module, &b.outputs)).map(|same| &same[0]);
        let parameters: usize =
            distinct.map(|part| part.outputs.len() * (part.inputs.len() + usize::from(part.bias))).sum();
        self.parameters += copies * parameters;
        shape
    }

    fn weights_bytes_on(&self, device: &dyn Footprint) -> usize {
        self.weights_bytes - device.bytes_saved(self.bf16_weights)
    }

    fn count_floats(&mut self, count: usize) {
        self.weights_bytes += count * size_of::<f32>();
        self.parameters += count;
    }
}

impl Builder<Self> for Counter {
    fn matrix(&mut self, role: Role, parts: &[WeightSlice], then: Option<Activation>) -> Result<(), Failure> {
        let quantization = match role {
            Role::Layer(_) => self.quantization.filter(|&form| form != Quantization::Fp4(Fp4Format::Mx)),
            Role::Embedding { .. } | Role::OutputLayer => self.quantization.and_then(Quantization::of_vocabulary),
            Role::Gate(_) | Role::EncoderTable(_) | Role::Other => None,
        };
        self.count_matrix(parts, then.is_some_and(Activation::is_gated), quantization);
        self.adaptable.extend(self.adapter_slots.and_then(|slots| Adaptable::of(role, parts, then, slots)));
        Ok(())
    }

    fn norm(&mut self, _: Option<usize>, spec: &NormSpec, width: usize) -> Result<Norm<()>, Failure> {
        let (bias, centred) = ((spec.kind == NormKind::Layer).then_some(()), spec.kind.is_centred());
        self.count_floats((1 + bias.iter().len()) * width);
        Ok(Norm { weight: (), bias, centred, in_place: false, epsilon: spec.epsilon })
    }

    fn kv_scales(&mut self, _: usize, _: &str) -> Result<KvScales, Failure> {
        Ok(KvScales::default())
    }

    fn has(&self, _: &str, _: &str) -> bool {
        true
    }

    fn floats(&mut self, _: Option<usize>, _: &str, shape: &[usize]) -> Result<Vec<f32>, Failure> {
        let count = shape.iter().product();
        self.count_floats(count);
        Ok(vec![0.0; count])
    }

    fn expert_layout(&self, _: usize, spec: &ExpertsSpec) -> ExpertLayout {
        spec.layouts[0]
    }

    fn experts(&mut self, slice: &ExpertsSlice<'_>, _: Routing) -> Result<(), Failure> {
        let (&ExpertsSlice { spec, hidden, .. }, columns, before) = (slice, &slice.columns, self.parameters);
        let inputs = ["gate", "up"]
            .map(|name| WeightSlice::outputs(name, [spec.intermediate_size, hidden], columns.clone(), spec.bias));
        let output = WeightSlice::inputs("down", [hidden, spec.intermediate_size], columns.clone(), spec.bias);
        self.count(spec.count, &inputs, true, self.quantization);
        self.count(spec.count, &[output], false, self.quantization);
        self.idle_parameters += (self.parameters - before) / spec.count * (spec.count - spec.chosen);
        let shape = ExpertsShape { experts: spec.count, chosen: spec.chosen, hidden, columns: columns.len() };
        if !self.experts.contains(&shape) {
            self.experts.push(shape);
        }
        Ok(())
    }

    fn delta_net(&mut self, net: HostDeltaNet) -> Result<(), Failure> {
        self.state_bytes += net.shape.state_len() * size_of::<f32>();
        Ok(())
    }

    fn buffer(&mut self, rows: Rows, width: usize, kind: BufferKind) -> Result<(), Failure> {
        self.buffers.push((rows, width, kind));
        Ok(())
    }
}

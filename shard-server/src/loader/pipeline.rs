//! How the parts of a pipeline, and a vision tower, ask for their weights and buffers.
//! A shard loads them, and the planner counts them.

use std::{ops::Range, path::Path};

use shardfleet_backend::{Activation, Backend, BufferKind, Gate, Norm, Tensors, Usage};
use shardfleet_checkpoint::{Component, DType, ModelConfig, Quantize, Weights};

use super::{Dense, Loader, Module, Part, Weight, WeightSlice, gated_matrix, matrix};
use crate::Failure;

/// What follows a product.
#[derive(Clone, Copy)]
pub enum Then {
    Activate(Activation),
    /// The first of two parts gates the second.
    Gate(Gate),
}

/// How a matrix is used.
#[derive(Clone, Copy)]
pub struct Product {
    /// The most that it multiplies at once.
    pub rows: usize,
    pub then: Then,
    pub quantize: Option<Quantize>,
    /// See [`Usage::Unbatched`].
    pub is_unbatched: bool,
}

impl Product {
    pub fn new(rows: usize, quantize: Option<Quantize>) -> Self {
        Self { rows, then: Then::Activate(Activation::Identity), quantize, is_unbatched: false }
    }

    pub fn unbatched(rows: usize) -> Self {
        Self { is_unbatched: true, ..Self::new(rows, None) }
    }

    pub fn then(self, activation: Activation) -> Self {
        Self { then: Then::Activate(activation), ..self }
    }
}

/// Some rows of a table of embeddings. They stay on the host, since a prompt reads only a few.
#[derive(Default)]
pub struct HostTable(Option<(Range<usize>, Dense)>);

impl HostTable {
    /// Leaves `out` as it is if another rank has the row.
    pub fn read(&self, row: usize, out: &mut [f32]) {
        if let Some((own, values)) = self.0.as_ref().filter(|(own, _)| own.contains(&row)) {
            values.view().read_row(row - own.start, out);
        }
    }
}

pub trait PipelineBuilder<B: Tensors> {
    /// Has the names that follow mean the tensors of `component`.
    fn open(&mut self, component: Component) -> Result<(), Failure>;
    /// Parts that share an input, as one matrix. `path` comes before each one's name.
    fn matrix(&mut self, path: &str, parts: &[WeightSlice], product: Product) -> Result<B::Matrix, Failure>;
    /// A convolution's weight, `[outputs, inputs, size, size]`, as a matrix for so many rows of patches.
    fn kernel(&mut self, name: &str, shape: [usize; 3], rows: usize) -> Result<B::Matrix, Failure>;
    /// A tensor of this `shape` as a matrix. Its outputs are its first dimension, or if it is `transposed`, the rest.
    fn tensor(&mut self, name: &str, shape: &[usize], transposed: bool, product: Product)
    -> Result<B::Matrix, Failure>;
    /// The first of these that the name of some tensor starts with.
    fn root(&self, roots: &[&'static str]) -> &'static str;
    /// These rows of the first of `names` that is there.
    fn table(&mut self, names: &[&str], shape: [usize; 2], rows: Range<usize>) -> Result<HostTable, Failure>;
    /// The values of a small tensor.
    fn floats(&mut self, name: &str, shape: &[usize]) -> Result<Vec<f32>, Failure>;
    fn vector(&mut self, values: &[f32]) -> Result<B::Vector, Failure>;
    fn zeros(&mut self, len: usize) -> Result<B::Vector, Failure>;
    fn buffer(&mut self, rows: usize, width: usize, kind: BufferKind) -> Result<B::Buffer, Failure>;
    fn prepare_attention(&mut self, rows: usize, head_dim: usize) -> Result<(), Failure>;
    /// Refuses the open component if nothing has asked for some tensor whose name starts so.
    fn check_unread(&self, start: &str) -> Result<(), Failure>;

    /// An RMS norm, or if it is `centred`, a layer norm.
    fn norm(&mut self, module: &str, width: usize, centred: bool, epsilon: f32) -> Result<Norm<B::Vector>, Failure> {
        let mut vector = |tensor| self.floats(&format!("{module}.{tensor}"), &[width]).and_then(|it| self.vector(&it));
        let (weight, bias) = (vector("weight")?, centred.then(|| vector("bias")).transpose()?);
        Ok(Norm { weight, bias, centred, in_place: false, epsilon })
    }
}

/// Finds a pipeline's tensors, and loads them onto a device.
pub struct PipelineLoader<'a, D> {
    device: D,
    dir: &'a Path,
    dtype: DType,
    loader: Option<Loader>,
}

/// For a [`PipelineLoader`] that looks up every tensor as a load would, with the same errors, and keeps none.
pub struct NoDevice;

impl Tensors for NoDevice {
    type Matrix = ();
    type Vector = ();
    type Buffer = ();
    type Experts = ();
    type DeltaNet = ();
}

/// What a [`PipelineLoader`] asks of its device.
pub trait Destination<B: Tensors> {
    fn matrix(&mut self, parts: Vec<Part>, product: Product, output: BufferKind) -> Result<B::Matrix, Failure>;
    fn vector(&mut self, values: &[f32]) -> Result<B::Vector, Failure>;
    fn zeros(&mut self, len: usize) -> Result<B::Vector, Failure>;
    fn buffer(&mut self, rows: usize, width: usize, kind: BufferKind) -> Result<B::Buffer, Failure>;
    fn prepare_attention(&mut self, rows: usize, head_dim: usize) -> Result<(), Failure>;
}

impl<B: Backend> Destination<B> for &mut B {
    fn matrix(&mut self, parts: Vec<Part>, product: Product, output: BufferKind) -> Result<B::Matrix, Failure> {
        let rows = product.rows;
        let usage = if product.is_unbatched { Usage::Unbatched { rows } } else { Usage::Product { rows, output } };
        match product.then {
            Then::Activate(activation) => matrix(*self, parts, product.quantize, activation, usage),
            Then::Gate(gate) => gated_matrix(*self, &parts, product.quantize, gate, usage),
        }
    }

    fn vector(&mut self, values: &[f32]) -> Result<B::Vector, Failure> {
        Ok(B::vector(self, &Dense::of_row(values.iter().copied()).view())?)
    }

    fn zeros(&mut self, len: usize) -> Result<B::Vector, Failure> {
        Ok(B::zeros(self, len)?)
    }

    fn buffer(&mut self, rows: usize, width: usize, kind: BufferKind) -> Result<B::Buffer, Failure> {
        Ok(B::buffer(self, rows, width, kind)?)
    }

    fn prepare_attention(&mut self, rows: usize, head_dim: usize) -> Result<(), Failure> {
        Ok(B::prepare_attention(self, rows, head_dim)?)
    }
}

impl Destination<Self> for NoDevice {
    fn matrix(&mut self, _: Vec<Part>, _: Product, _: BufferKind) -> Result<(), Failure> {
        Ok(())
    }

    fn vector(&mut self, _: &[f32]) -> Result<(), Failure> {
        Ok(())
    }

    fn zeros(&mut self, _: usize) -> Result<(), Failure> {
        Ok(())
    }

    fn buffer(&mut self, _: usize, _: usize, _: BufferKind) -> Result<(), Failure> {
        Ok(())
    }

    fn prepare_attention(&mut self, _: usize, _: usize) -> Result<(), Failure> {
        Ok(())
    }
}

impl<'a, D> PipelineLoader<'a, D> {
    pub fn new(device: D, dir: &'a Path, dtype: DType) -> Self {
        Self { device, dir, dtype, loader: None }
    }

    /// With a decoder's checkpoint open, for its tower.
    pub fn of_tower(device: D, dir: &'a Path, config: &ModelConfig, dtype: DType) -> Result<Self, Failure> {
        Ok(Self { device, dir, dtype, loader: Some(Loader::new(Weights::open(dir)?, dtype, config.quantization, "")) })
    }

    fn loader(&self) -> &Loader {
        self.loader.as_ref().expect("a component was opened")
    }
}

impl<B: Tensors, D: Destination<B>> PipelineBuilder<B> for PipelineLoader<'_, D> {
    fn open(&mut self, component: Component) -> Result<(), Failure> {
        // Transformers 5 saves CLIP's tensors without it.
        let prefix = if component == Component::Clip { "text_model." } else { "" };
        self.loader = Some(Loader::new(Weights::of_component(self.dir, component)?, self.dtype, None, prefix));
        Ok(())
    }

    fn matrix(&mut self, path: &str, slices: &[WeightSlice], product: Product) -> Result<B::Matrix, Failure> {
        let part = |slice: &WeightSlice| {
            let module = Module::of(format!("{path}{}", slice.module), slice);
            self.loader().part(&module, slice.outputs.clone(), slice.inputs.clone())
        };
        let parts = slices.iter().map(part).collect::<Result<_, _>>()?;
        self.device.matrix(parts, product, if slices[0].summed { BufferKind::Sums } else { BufferKind::Operands })
    }

    fn kernel(&mut self, name: &str, [outputs, inputs, size]: [usize; 3], rows: usize) -> Result<B::Matrix, Failure> {
        let (loader, taps) = (self.loader(), size * size);
        let tensor = loader.weights.tensor(&loader.take_name(name), &[outputs, inputs, size, size])?;
        let weight =
            Weight::Dense(Dense::new(tensor, [outputs, inputs * taps], loader.load_as).each_row_transposed(taps));
        self.device.matrix(
            vec![Part { name: name.into(), weight, bias: None }],
            Product::new(rows, None),
            BufferKind::Sums,
        )
    }

    fn tensor(
        &mut self,
        name: &str,
        shape: &[usize],
        transposed: bool,
        product: Product,
    ) -> Result<B::Matrix, Failure> {
        let loader = self.loader();
        let tensor = loader.weights.tensor(&loader.take_name(name), shape)?;
        let dense = Dense::new(tensor, [shape[0], shape[1..].iter().product()], loader.load_as);
        let weight = Weight::Dense(if transposed { dense.transposed() } else { dense });
        self.device.matrix(vec![Part { name: name.into(), weight, bias: None }], product, BufferKind::Sums)
    }

    fn root(&self, roots: &[&'static str]) -> &'static str {
        let is_used = |root: &&str| self.loader().weights.names().any(|name| name.starts_with(root));
        roots.iter().copied().find(is_used).unwrap_or(roots[0])
    }

    fn table(&mut self, names: &[&str], shape: [usize; 2], rows: Range<usize>) -> Result<HostTable, Failure> {
        let loader = self.loader();
        let name = names.iter().find(|name| loader.has_weight(name)).unwrap_or(&names[0]);
        let mapped = Dense::new(loader.weights.tensor(&loader.take(name, "weight"), &shape)?, shape, loader.load_as);
        // A copy, since the file may change under a running server.
        Ok(HostTable(Some((rows.clone(), Dense::joined(&[&mapped.keep(rows.clone(), 0..shape[1])], rows.len())))))
    }

    fn floats(&mut self, name: &str, shape: &[usize]) -> Result<Vec<f32>, Failure> {
        self.loader().floats(name, shape)
    }

    fn vector(&mut self, values: &[f32]) -> Result<B::Vector, Failure> {
        self.device.vector(values)
    }

    fn zeros(&mut self, len: usize) -> Result<B::Vector, Failure> {
        self.device.zeros(len)
    }

    fn buffer(&mut self, rows: usize, width: usize, kind: BufferKind) -> Result<B::Buffer, Failure> {
        self.device.buffer(rows, width, kind)
    }

    fn prepare_attention(&mut self, rows: usize, head_dim: usize) -> Result<(), Failure> {
        self.device.prepare_attention(rows, head_dim)
    }

    fn check_unread(&self, start: &str) -> Result<(), Failure> {
        self.loader().ignore_all_but(start);
        self.loader().check_unread_beyond(Some(&[]), false)
    }
}

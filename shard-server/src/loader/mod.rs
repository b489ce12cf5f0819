//! Finds a rank's part of each weight in the checkpoint, and hands it to a back end. It knows no model's graph.

mod adaptable;
mod builder;
mod check;
mod dense;
mod experts;
mod fp4;
mod fp8;
mod names;
mod packed;
mod pipeline;
mod weight_slice;

use std::{cell::RefCell, collections::HashSet, ops::Range, path::Path};

use shardfleet_backend::{
    Activation, Gate, HostLinear, HostWeight, KvScales, Layout, LoadWeights, Norm, Precision, Quantized, Rounded,
    RoundedFp8, Usage,
};
use shardfleet_checkpoint::{DType, ModelConfig, NormKind, NormSpec, Quantization, Quantize, Weights};

use crate::Failure;
pub use adaptable::Adaptable;
pub use builder::{Builder, CheckpointBuilder, Rows, ungated};
pub use check::Checker;
use dense::Dense;
pub use experts::ExpertsSlice;
use fp4::Fp4;
use fp8::Fp8;
use names::Nesting;
use packed::Packed;
pub use pipeline::{HostTable, NoDevice, PipelineBuilder, PipelineLoader, Product, Then};
pub use weight_slice::{Role, WeightSlice};

const _: () = assert!(
    Rounded::group_size(8) == Quantize::Int8.group_size().unwrap()
        && Rounded::group_size(4) == Quantize::Int4.group_size().unwrap()
);

/// Back ends join matrices at multiples of this many outputs.
const SEAM: usize = 16;

pub struct Loader {
    weights: Weights,
    load_as: Precision,
    quantization: Option<Quantization>,
    /// What names start with where the model was saved with its output layer, and not where it was saved without.
    prefix: &'static str,
    nesting: Nesting,
    /// The tensors that were asked for, by their names in the checkpoint.
    wanted: RefCell<HashSet<String>>,
}

/// A module of the checkpoint that holds a matrix.
#[derive(Clone)]
pub struct Module {
    pub name: String,
    pub outputs: usize,
    pub inputs: usize,
    pub bias: bool,
    /// Whether a dense weight is stored `[inputs, outputs]`.
    pub transposed: bool,
    /// Its place in tensors that have a matrix for each expert, and how many those are.
    pub stack: Option<(usize, usize)>,
    /// Where the tensors have twice its outputs: whether it has the even ones, 0, or the odd ones, 1.
    pub parity: Option<usize>,
}

impl Module {
    /// An ordinary one, of the shape that `slice` is a part of.
    fn of(name: String, &WeightSlice { shape: [outputs, inputs], bias, .. }: &WeightSlice) -> Self {
        Self { name, outputs, inputs, bias, transposed: false, stack: None, parity: None }
    }

    /// The shape of a tensor that has this shape for each matrix.
    fn shape(&self, of_one: &[usize]) -> Vec<usize> {
        self.stack.iter().map(|&(_, count)| count).chain(of_one.iter().copied()).collect()
    }

    /// How many matrices its tensors have before its own, and in all.
    fn place(&self) -> (usize, usize) {
        self.stack.unwrap_or((0, 1))
    }

    /// The distance between its outputs in the tensors.
    fn step(&self) -> usize {
        1 + usize::from(self.parity.is_some())
    }
}

/// A rectangle of a module's matrix, mapped from its file. Dropping it returns the pages that were read.
pub struct Part {
    name: String,
    weight: Weight,
    bias: Option<Dense>,
}

enum Weight {
    Dense(Dense),
    Packed(Packed),
    Fp8(Fp8),
    Fp4(Fp4),
}

impl Loader {
    pub fn open(dir: &Path, config: &ModelConfig, dtype: DType) -> Result<Self, Failure> {
        let loader = Self::new(Weights::open(dir)?, dtype, config.quantization, config.names.prefix);
        if let Some(head) = config.draft_head() {
            let name = names::path(config, config.draft_head_scope(), head.projection);
            if !loader.has_weight(&name) {
                let fault = "is missing: this checkpoint was saved without its draft head, so drop --draft-head";
                return Err(loader.weights.fault(&loader.take(&name, "weight"), fault).into());
            }
        }
        Ok(loader)
    }

    fn new(weights: Weights, dtype: DType, quantization: Option<Quantization>, prefix: &'static str) -> Self {
        let (nesting, load_as) = (Nesting::of(&weights), precision(dtype));
        Self { nesting, weights, load_as, quantization, prefix, wanted: RefCell::default() }
    }

    pub fn has(&self, module: &str, tensor: &str) -> bool {
        self.find(module, tensor).is_some()
    }

    pub fn has_weight(&self, module: &str) -> bool {
        self.find(module, "weight").is_some() || packed::is_packed(self, module) || fp4::is_fp4(self, module)
    }

    fn part(&self, module: &Module, outputs: Range<usize>, inputs: Range<usize>) -> Result<Part, Failure> {
        let name = &module.name;
        let bias = module.bias.then(|| self.bias(module, outputs.clone())).transpose()?;
        // A quantised checkpoint may leave any module dense.
        let is_dense = self.find(name, "weight").is_some() && !packed::is_packed(self, name);
        let weight = match self.quantization {
            Some(Quantization::Fp4(format)) if fp4::is_fp4(self, name) => {
                Weight::Fp4(Fp4::open(self, format, module, outputs, inputs)?)
            }
            _ if module.stack.is_some() && packed::is_packed(self, name)
                || module.parity.is_some() && fp8::is_fp8(self, name) =>
            {
                let fault = "is quantised in a way that is not supported for experts that share a tensor";
                return Err(self.weights.fault(&self.take(name, "weight"), fault).into());
            }
            Some(Quantization::Packed(packing)) if !is_dense => {
                Weight::Packed(Packed::open(self, packing, module, outputs, inputs)?)
            }
            Some(Quantization::Fp8(format)) if fp8::is_fp8(self, name) => {
                Weight::Fp8(Fp8::open(self, format, module, outputs, inputs)?)
            }
            _ if fp8::is_fp8(self, name) => {
                let fault = "is FP8, yet config.json has no quantization_config that says so";
                return Err(self.weights.fault(&self.take(name, "weight"), fault).into());
            }
            _ if packed::is_packed(self, name) || self.find(name, "blocks").is_some() => {
                let fault = "is missing: its module is quantised, yet config.json has no quantization_config";
                return Err(self.weights.fault(&self.take(name, "weight"), fault).into());
            }
            _ => Weight::Dense(self.dense(module, outputs, inputs)?),
        };
        Ok(Part { name: name.clone(), weight, bias })
    }

    fn dense(&self, module: &Module, outputs: Range<usize>, inputs: Range<usize>) -> Result<Dense, Failure> {
        let ((before, count), step) = (module.place(), module.step());
        let mut shape = [step * module.outputs, module.inputs];
        if module.transposed {
            shape.reverse();
        }
        let tensor = self.weights.tensor(&self.take(&module.name, "weight"), &module.shape(&shape))?;
        let (whole, first) = (Dense::new(tensor, [count * shape[0], shape[1]], self.load_as), before * shape[0]);
        let (height, outputs) = (outputs.len(), step * outputs.start..step * outputs.end);
        let rows = match (module.transposed, module.stack) {
            (true, None) => return Ok(whole.keep(inputs, outputs).transposed()),
            // With every input, so that rounding gives a weight the same value on any shard count.
            (true, Some(_)) => whole.keep(first..first + module.inputs, outputs).transposed(),
            (false, _) => whole.keep(first + outputs.start..first + outputs.end, 0..module.inputs),
        };
        Ok(match module.parity {
            Some(parity) => rows.alternate_rows(parity).keep(0..height, inputs),
            None => rows.keep_columns(inputs),
        })
    }

    fn bias(&self, module: &Module, outputs: Range<usize>) -> Result<Dense, Failure> {
        let ((before, count), step, width) = (module.place(), module.step(), module.step() * module.outputs);
        let tensor = self.weights.tensor(&self.take(&module.name, "bias"), &module.shape(&[width]))?;
        let own = Dense::new(tensor, [count, width], Precision::F32)
            .keep(before..before + 1, step * outputs.start..step * outputs.end);
        Ok(match module.parity {
            Some(parity) => own.transposed().alternate_rows(parity).transposed(),
            None => own,
        })
    }

    /// Every value of a small tensor.
    pub fn floats(&self, name: &str, shape: &[usize]) -> Result<Vec<f32>, Failure> {
        let count = shape.iter().product();
        Ok(Dense::new(self.weights.tensor(&self.take_name(name), shape)?, [1, count], Precision::F32).first_row())
    }

    /// A norm's weight, or a bias. These are too small for rounding to save anything.
    fn row(&self, module: &str, tensor: &str, width: usize) -> Result<Dense, Failure> {
        Ok(Dense::new(self.weights.tensor(&self.take(module, tensor), &[width])?, [1, width], Precision::F32))
    }

    pub fn norm<V>(
        &self,
        mut load: impl FnMut(Dense) -> Result<V, Failure>,
        module: &str,
        width: usize,
        NormSpec { kind, epsilon, .. }: NormSpec,
    ) -> Result<Norm<V>, Failure> {
        let mut vector = |tensor| {
            let row = self.row(module, tensor, width)?;
            load(if kind == NormKind::RmsPlusOne {
                Dense::of_row(row.first_row().into_iter().map(|it| 1.0 + it))
            } else {
                row
            })
        };
        // The first BERT checkpoints kept TensorFlow's names.
        let [weight, bias] = if self.find(module, "gamma").is_some() { ["gamma", "beta"] } else { ["weight", "bias"] };
        let weight = vector(weight)?;
        let bias = (kind == NormKind::Layer).then(|| vector(bias)).transpose()?;
        Ok(Norm { weight, bias, centred: kind.is_centred(), in_place: false, epsilon })
    }

    /// The scales of an FP8 cache that an attention module holds, under any of their names. Those it lacks are 1.
    pub fn kv_scales(&self, module: &str) -> Result<KvScales, Failure> {
        let scale = |names: [&str; 3]| -> Result<f32, Failure> {
            let Some(tensor) = names.into_iter().find(|tensor| self.find(module, tensor).is_some()) else {
                return Ok(1.0);
            };
            let (name, mut value) = (self.take(module, tensor), [0.0]);
            let shape = self.weights.shape(&name).filter(|shape| shape.iter().all(|&size| size == 1));
            let shape = shape.ok_or_else(|| self.weights.fault(&name, "has several scales: drop --kv-cache-dtype"))?;
            Dense::new(self.weights.tensor(&name, shape)?, [1, 1], Precision::F32).view().read_row(0, &mut value);
            match value {
                [scale] if scale.is_normal() && scale > 0.0 => Ok(scale),
                [scale] => Err(self
                    .weights
                    .fault(&name, format!("is {scale}, which is no scale: drop --kv-cache-dtype"))
                    .into()),
            }
        };
        Ok(KvScales {
            key: scale(["k_scale", "k_proj.k_scale", "kv_scale"])?,
            value: scale(["v_scale", "v_proj.v_scale", "kv_scale"])?,
        })
    }
}

/// Loads parts that share an input as one matrix. Dense ones are rounded to `quantize`.
fn matrix<B: LoadWeights>(
    backend: &mut B,
    mut parts: Vec<Part>,
    quantize: Option<Quantize>,
    activation: Activation,
    usage: Usage,
) -> Result<B::Matrix, Failure> {
    let (_, leading) = parts.split_last().expect("a matrix has parts");
    if let Some(part) = leading.iter().find(|part| !part.outputs().is_multiple_of(SEAM)) {
        let reason = format!("{}: a quantised shard of it needs a multiple of {SEAM} outputs", part.name);
        parts = vec![Part::stacked(&parts).ok_or_else(|| Failure::other(reason))?];
    }
    with_linears(&parts, quantize, B::TAKES_ROTATED, |linears| backend.matrix(linears, activation, usage))
}

/// Loads a matrix that has a row for each token. An output layer would lose most from rounded inputs, and gain least.
fn table<B: LoadWeights>(
    backend: &mut B,
    part: Part,
    quantize: Option<Quantize>,
    usage: Usage,
) -> Result<B::Matrix, Failure> {
    with_linears(&[part], quantize, false, |linears| backend.matrix(linears, Activation::Identity, usage))
}

/// Loads a gate and the matrix that it gates.
fn gated_matrix<B: LoadWeights>(
    backend: &mut B,
    gate_and_up: &[Part],
    quantize: Option<Quantize>,
    gate: Gate,
    usage: Usage,
) -> Result<B::Matrix, Failure> {
    with_linears(gate_and_up, quantize, B::TAKES_ROTATED, |linears| {
        backend.gated_matrix([&linears[0], &linears[1]], gate, usage)
    })
}

fn with_linears<T>(
    parts: &[Part],
    quantize: Option<Quantize>,
    may_rotate: bool,
    load: impl FnOnce(&[HostLinear<'_>]) -> shardfleet_backend::Result<T>,
) -> Result<T, Failure> {
    if let Some(other) = parts.iter().find(|part| part.layout() != parts[0].layout()) {
        return Err(Failure::other(format_args!(
            "{} and {} read the same input but are not quantised alike, which is not supported: both must be dense, \
             or have the same groups in the same order (g_idx)",
            parts[0].name, other.name
        )));
    }
    let rounded = parts.iter().map(|part| -> Option<Box<dyn Quantized>> {
        Some(match (part.dense()?.view(), quantize?) {
            (dense, Quantize::Fp8) => Box::new(RoundedFp8::new(dense)),
            // Whoever runs a model in 32 bits does not want its inputs in 8.
            (dense, Quantize::Int8) if may_rotate && dense.load_as != Precision::F32 => {
                Box::new(Rounded::rotated(dense))
            }
            (dense, quantize) => Box::new(Rounded::new(dense, quantize.bits())),
        })
    });
    let rounded: Vec<_> = rounded.collect();
    let linears = parts.iter().zip(&rounded).map(|(part, rounded)| HostLinear {
        weight: match (&part.weight, rounded) {
            (_, Some(rounded)) => HostWeight::Quantized(&**rounded),
            (Weight::Packed(packed), _) => HostWeight::Quantized(packed),
            (Weight::Fp8(fp8), _) => HostWeight::Quantized(fp8),
            (Weight::Fp4(fp4), _) => HostWeight::Quantized(fp4),
            (Weight::Dense(dense), _) => HostWeight::Dense(dense.view()),
        },
        bias: part.bias.as_ref().map(Dense::view),
    });
    Ok(load(&linears.collect::<Vec<_>>())?)
}

impl Part {
    fn dense(&self) -> Option<&Dense> {
        if let Weight::Dense(dense) = &self.weight { Some(dense) } else { None }
    }

    fn layout(&self) -> Option<&Layout> {
        match &self.weight {
            Weight::Dense(_) => None,
            Weight::Packed(packed) => Some(packed.layout()),
            Weight::Fp8(fp8) => Some(fp8.layout()),
            Weight::Fp4(fp4) => Some(fp4.layout()),
        }
    }

    /// Keeps an FP8 weight from having its inputs rounded, which would cost a table of the vocabulary most.
    fn keep_inputs_whole(&mut self) {
        if let Weight::Fp8(fp8) = &mut self.weight {
            fp8.keep_inputs_whole();
        }
    }

    fn outputs(&self) -> usize {
        match &self.weight {
            Weight::Dense(dense) => dense.view().rows.len(),
            Weight::Packed(packed) => packed.outputs(),
            Weight::Fp8(fp8) => fp8.outputs(),
            Weight::Fp4(fp4) => fp4.outputs(),
        }
    }

    pub fn is_packed(&self) -> bool {
        self.layout().is_some()
    }

    /// Why its rows cannot serve as embeddings, if they cannot.
    pub fn unfit_for_lookup(&self) -> Option<&'static str> {
        let is_reordered = self.layout().is_some_and(|layout| layout.order.is_some());
        if let Weight::Fp4(_) = self.weight { Some("FP4") } else { is_reordered.then_some("act-order") }
    }

    /// Dense parts as one.
    fn stacked(parts: &[Self]) -> Option<Self> {
        let weights: Vec<&Dense> = parts.iter().map(Self::dense).collect::<Option<_>>()?;
        let biases: Option<Vec<&Dense>> = parts.iter().map(|part| part.bias.as_ref()).collect();
        let outputs = parts.iter().map(Self::outputs).sum();
        Some(Self {
            name: parts[0].name.clone(),
            weight: Weight::Dense(Dense::joined(&weights, outputs)),
            bias: biases.map(|biases| Dense::joined(&biases, 1)),
        })
    }
}

pub fn precision(dtype: DType) -> Precision {
    match dtype {
        DType::Bf16 => Precision::Bf16,
        DType::F16 => Precision::F16,
        DType::F32 => Precision::F32,
    }
}

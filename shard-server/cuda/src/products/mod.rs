//! Matrix products: how a matrix is stored, and the launches that multiply by it.
//!
//! A product writes bare sums, and a second kernel applies the adapters, the bias, the activation or the gate.
//! So it makes no difference to the bits whether the sums are our own kernel's or, where [`plan`] has found them equal, cuBLAS's.

pub mod kernels;
pub mod plan;
mod probe;

use std::{
    collections::{BTreeSet, HashMap},
    rc::Rc,
    sync::Arc,
};

use shardfleet_backend::{
    Activation, BufferKind, Codes, Error, HostLinear, HostWeight, Layout, Precision, Result, Usage,
};

use self::{
    kernels::{Readers, THIN_ROWS},
    plan::{Planner, Request},
};
use crate::{
    buffer::Buffer,
    compiler::{self, Unit},
    devices::Capability,
    ffi::{
        cublas::{Cublas, Product},
        cublas_lt::{CublasLt, GemmShape, Scaling},
        driver::{Attribute, Context, Kernel, Module},
        memory::{Array, Half, Ptr},
    },
    matrix::{Dimensions, Epilogue, Matrix, Shelf, Storage},
    method::{Method, Plan},
    packing::{Format, PANEL},
    params::{
        self, ActivateParams, CHUNK_COLUMNS, CompareParams, Completion, EmbedParams, GateParams, NORM_THREADS,
        ProductParams, ROW_THREADS, ReorderParams, RoundParams, Slots, Target, ThinParams, UnpackParams, padded,
    },
    tuning::Tuning,
    upload::Uploader,
};

/// Unpacking moves nine times the bytes of 4-bit weights, so it should pay only after a few passes of a thin kernel.
const MOST_THIN_ROWS: usize = 96;
/// About where unpacking would cost as much as our own kernel loses, if that has half of cuBLAS's rate.
const MOST_TILED_ROWS: usize = 256;
/// Large enough that each slab's product fills a GPU.
pub const SLAB_BYTES: usize = 128 << 20;
const FP8_TENSOR_CORES: Capability = Capability { major: 8, minor: 9 };

/// For `rows` of a gated product, before its gate.
pub fn gate_scratch_bytes(rows: usize, outputs: usize) -> usize {
    Buffer::size(rows, outputs, BufferKind::Operands)
}

/// For `rows` of inputs in FP8: their codes, and the floats of their scales.
pub fn rounded_lens(rows: usize, inputs: usize) -> [usize; 2] {
    [inputs, inputs.div_ceil(CHUNK_COLUMNS as usize)].map(|width| Buffer::capacity(rows) * width)
}

/// What decides how a GPU's products may be made.
#[derive(Clone, Copy)]
pub struct Settings {
    pub capability: Capability,
    pub precision: Precision,
    pub step_tokens: usize,
    pub batch_invariant: bool,
    /// Whether the bits must not depend on a matrix's shape either, which varies with the number of ranks.
    pub only_our_order: bool,
}

pub struct Products {
    context: Arc<Context>,
    capability: Capability,
    precision: Precision,
    step_tokens: usize,
    batch_invariant: bool,
    only_our_order: bool,
    multiprocessors: usize,
    cublas: Rc<CublasLt>,
    dense: Readers,
    packed: HashMap<Format, Readers>,
    /// None where a product in FP8 has proved unsound.
    plans: HashMap<Request, Option<Rc<Plan>>>,
    bias_and_activate: Kernel<ActivateParams>,
    gate_multiply: Kernel<GateParams>,
    reorder_columns: Kernel<ReorderParams>,
    round_rows: Kernel<RoundParams>,
    round_blocks: Kernel<RoundParams>,
    compare_rows: Kernel<CompareParams>,
    /// For a gated product before its gate. Between products it is free for other uses.
    pub scratch: Array<u8>,
    shelf: Shelf,
    reordered: Array<Half>,
    slab: Array<Half>,
    rounded: Array<u8>,
    rounded_scales: Array<f32>,
}

impl Products {
    pub fn new(context: &Arc<Context>, module: &Module, settings: Settings) -> Result<Self> {
        let Settings { capability, precision, step_tokens, batch_invariant, only_our_order } = settings;
        Ok(Self {
            multiprocessors: context.attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
            cublas: CublasLt::new(context, Cublas::new(context, precision)?)?,
            dense: Readers::find(module, None, context.shared_bytes()?)?,
            packed: HashMap::new(),
            plans: HashMap::new(),
            bias_and_activate: module.kernel("bias_and_activate", ROW_THREADS, 0)?,
            gate_multiply: module.kernel("gate_multiply", ROW_THREADS, 0)?,
            reorder_columns: module.kernel("reorder_columns", ROW_THREADS, 0)?,
            round_rows: module.kernel("round_rows", NORM_THREADS, 4 * NORM_THREADS / 32)?,
            round_blocks: module.kernel("round_blocks", ROW_THREADS, 0)?,
            compare_rows: module.kernel("compare_rows", ROW_THREADS, 0)?,
            scratch: Array::unset(context, 0)?,
            shelf: Shelf::default(),
            reordered: Array::unset(context, 0)?,
            slab: Array::unset(context, 0)?,
            rounded: Array::unset(context, 0)?,
            rounded_scales: Array::unset(context, 0)?,
            context: context.clone(),
            capability,
            precision,
            step_tokens,
            batch_invariant,
            only_our_order,
        })
    }

    /// What stands for each order of sums that is cuBLAS's own.
    pub fn library_orders(&self) -> BTreeSet<u64> {
        self.plans.values().flatten().filter_map(|plan| plan.library_order).collect()
    }

    /// Chooses how to store `parts` and multiply by them, sets aside the memory for that, and loads them.
    pub fn load(
        &mut self,
        (uploader, tuning): (&mut Uploader, &Tuning),
        parts: &[HostLinear<'_>],
        epilogue: Epilogue,
        usage: Usage,
    ) -> Result<Matrix> {
        let (mut storage, mut plan, context) = (Storage::Dense, None, self.context.clone());
        if let Usage::Expert { remaining } = usage {
            // Only the grouped kernels read it, so there is no method to choose.
            if let HostWeight::Quantized(source) = parts[0].weight {
                storage = Storage::Packed(Format::of(source.layout(), false));
            }
            return Matrix::load(
                (&context, uploader, self.precision),
                parts,
                (storage, epilogue),
                (&mut self.shelf, remaining),
            );
        }
        if let HostWeight::Quantized(source) = parts[0].weight {
            storage = Storage::Packed(Format::of(source.layout(), !self.batch_invariant));
            for &scaling in self.scalings(source.layout(), parts) {
                plan = self.plan((uploader, tuning), parts, Storage::Fp8(scaling), (epilogue, usage))?;
                if plan.is_some() {
                    storage = Storage::Fp8(scaling);
                    break;
                }
            }
        }
        let dimensions = Dimensions::of(parts, storage, epilogue);
        if let Storage::Packed(format) = storage {
            if !storage.is_fp4() {
                self.slab.make_room((slab_outputs(dimensions) + PANEL) * dimensions.input_stride)?;
            }
            if !self.packed.contains_key(&format) {
                let cubin = compiler::cubin(self.capability, self.precision, Unit::Weights(format))?;
                let readers =
                    Readers::find(&Module::load(&self.context, &cubin)?, Some(format), self.context.shared_bytes()?);
                self.packed.insert(format, readers?);
            }
        }
        if plan.is_none() && self.batch_invariant && !storage.is_fp4() {
            plan = self.plan((uploader, tuning), parts, storage, (epilogue, usage))?;
        }

        let mut matrix =
            Matrix::load((&context, uploader, self.precision), parts, (storage, epilogue), (&mut self.shelf, 1))?;
        (matrix.plan, matrix.is_unbatched) = (plan, matches!(usage, Usage::Unbatched { .. }));
        if let Epilogue::Gate(_) = epilogue {
            self.scratch.make_room(gate_scratch_bytes(self.step_tokens, dimensions.outputs))?;
        }
        if matrix.order.is_some() {
            let rows = if let Usage::Unbatched { rows } = usage { rows } else { self.step_tokens };
            self.reordered.make_room(rows * dimensions.input_stride)?;
        }
        Ok(matrix)
    }

    /// The ways in which the tensor cores might multiply such weights in FP8, best first.
    fn scalings(&self, layout: &Layout, parts: &[HostLinear<'_>]) -> &'static [Scaling] {
        let is_aligned =
            layout.inputs.is_multiple_of(16) && parts.iter().all(|part| part.weight.outputs().is_multiple_of(16));
        let may_round = layout.codes == Codes::Fp8 { round_inputs: true } && !self.only_our_order;
        if !may_round || self.capability < FP8_TENSOR_CORES || !is_aligned || layout.order.is_some() {
            &[]
        } else if layout.source_groups.first() == layout.source_groups.last() {
            &[Scaling::Channels, Scaling::Deferred]
        } else if layout.group_size == CHUNK_COLUMNS as usize && layout.columns() == layout.inputs {
            &[Scaling::Blocks]
        } else {
            &[]
        }
    }

    fn plan(
        &mut self,
        (uploader, tuning): (&mut Uploader, &Tuning),
        parts: &[HostLinear<'_>],
        storage: Storage,
        (epilogue, usage): (Epilogue, Usage),
    ) -> Result<Option<Rc<Plan>>> {
        let Usage::Product { rows, output } = usage else { return Ok(None) };
        let request = request(Dimensions::of(parts, storage, epilogue), storage, output, rows);
        if let Some(known) = self.plans.get(&request) {
            return Ok(known.clone());
        }
        if request.shape.scaling.is_some() {
            let [codes, scales] = rounded_lens(rows, request.shape.inputs);
            self.rounded.make_room(codes)?;
            self.rounded_scales.make_room(scales)?;
        }
        let planner = Planner::new(self, uploader, tuning, request)?;
        let plan = planner.map(|planner| planner.plan()).transpose()?.flatten().map(Rc::new);
        if let Storage::Fp8(scaling) = storage {
            let shape = format!("{}x{}", request.outputs, request.shape.inputs);
            match (&plan, scaling) {
                (Some(_), _) => tracing::info!("products of {shape} run on the FP8 tensor cores"),
                (None, Scaling::Channels) => {}
                (None, _) => tracing::info!("cuBLAS has no sound FP8 product of {shape} here, so it runs in 16 bits"),
            }
        }
        self.plans.insert(request, plan.clone());
        Ok(plan)
    }

    pub fn readers(&self, storage: Storage) -> &Readers {
        match storage {
            Storage::Packed(format) => &self.packed[&format],
            Storage::Dense => &self.dense,
            Storage::Fp8(_) => unreachable!("only cuBLAS reads weights for the FP8 tensor cores"),
        }
    }

    fn usual_tile(&self, storage: Storage, rows: usize, outputs: usize) -> usize {
        self.readers(storage).usual_tile(rows, outputs, self.multiprocessors)
    }

    pub fn embed(&self, table: &Matrix) -> &Kernel<EmbedParams> {
        assert!(table.order.is_none());
        self.readers(table.storage).embed.as_ref().expect("the loader refuses a table in FP4")
    }

    pub fn multiply(&self, rows: usize, input: &Buffer, matrix: &Matrix, out: &Buffer) -> Result<()> {
        self.multiply_adapted(rows, input, (matrix, Slots::UNUSED), out)
    }

    /// The same, plus what the rows' adapters give. Their input has been shrunk.
    pub fn multiply_adapted(
        &self,
        rows: usize,
        input: &Buffer,
        (matrix, adapters): (&Matrix, Slots),
        out: &Buffer,
    ) -> Result<()> {
        if rows == 0 {
            return Ok(());
        }
        let tile = || Method::Tile(self.usual_tile(matrix.storage, rows, matrix.dimensions.outputs));
        let planned = matrix.plan.as_ref().and_then(|plan| plan.method(rows, out.kind)).cloned();
        let method = planned.unwrap_or_else(|| match matrix.storage {
            Storage::Dense if matrix.is_unbatched => Method::AnyOrder,
            storage if self.batch_invariant || storage.is_fp4() => tile(),
            // A thin product completes its own sums, so it has no place for an adapter's.
            Storage::Packed(format) if format.thin_order && rows <= MOST_THIN_ROWS && !adapters.are_used() => {
                Method::Thin
            }
            Storage::Packed(format) if !format.thin_order && rows <= MOST_TILED_ROWS => tile(),
            _ => Method::AnyOrder,
        });
        if self.launch(&method, rows, input, (matrix, adapters), out)? {
            return Ok(());
        }
        let problem = format!("cuBLAS refused {rows} rows for an algorithm that took more and fewer at the start");
        Err(Error::Device(format!("{problem}: --no-batch-invariance lets it choose its own")))
    }

    /// False if cuBLAS finds that the method does not suit the product.
    pub fn multiply_by(
        &self,
        method: &Method,
        rows: usize,
        input: &Buffer,
        matrix: &Matrix,
        out: &Buffer,
    ) -> Result<bool> {
        self.launch(method, rows, input, (matrix, Slots::UNUSED), out)
    }

    fn launch(
        &self,
        method: &Method,
        rows: usize,
        input: &Buffer,
        (matrix, adapters): (&Matrix, Slots),
        out: &Buffer,
    ) -> Result<bool> {
        let input = self.in_order(rows, input, matrix)?;
        if let Method::Thin = method {
            return self.thin(rows, input, matrix, out).map(|()| true);
        }
        let Dimensions { outputs, written, .. } = matrix.dimensions;
        let Epilogue::Activate(activation) = matrix.epilogue else {
            let target = Target { floats: Ptr::NULL, halves: self.gate_up(rows, matrix), stride: outputs as u32 };
            let ran = self.sums(method, rows, input, matrix, target)?;
            return self.gate(rows, (matrix, adapters), out).map(|()| ran);
        };
        assert!(written <= out.stride);
        let ran = self.sums(method, rows, input, matrix, out.target(rows, 0))?;
        let with = self.completion(matrix, adapters);
        let is_bare = matrix.bias.is_empty() && with.output_scales.address() == 0 && !adapters.are_used();
        if !is_bare || activation != Activation::Identity {
            let params = ActivateParams {
                with,
                out: out.target(rows, 0),
                outputs: written as u32,
                activation: code(activation),
            };
            self.bias_and_activate.launch([rows, written.div_ceil(8 * ROW_THREADS as usize)], params)?;
        }
        Ok(ran)
    }

    /// The input, with its columns in the order of the weight's.
    fn in_order(&self, rows: usize, input: &Buffer, matrix: &Matrix) -> Result<Ptr<Half>> {
        let Some(order) = &matrix.order else {
            assert_eq!(input.stride, matrix.dimensions.input_stride);
            return Ok(input.halves(rows));
        };
        let params = ReorderParams {
            order: order.ptr(),
            input: input.halves(rows),
            out: self.reordered.range(0, rows * order.len()),
            input_stride: input.stride as u32,
            out_stride: order.len() as u32,
        };
        self.reorder_columns.launch([rows, order.len().div_ceil(ROW_THREADS as usize)], params)?;
        Ok(params.out)
    }

    fn sums(&self, method: &Method, rows: usize, input: Ptr<Half>, matrix: &Matrix, out: Target) -> Result<bool> {
        let Dimensions { written, input_stride, .. } = matrix.dimensions;
        let whole = self.library_product(rows, input, matrix, out);
        let library = |product: Product| match method {
            Method::Library(gemm, algorithm) => gemm.multiply(algorithm, &product),
            _ => self.cublas.plain.multiply(&product).map(|()| true),
        };
        match (method, matrix.storage) {
            (&Method::Tile(index), storage) => {
                let ((tile, kernel), weights) = (&self.readers(storage).tiles[index], matrix.weights());
                let [count, input_stride, outputs] = [rows, input_stride, written].map(|size| size as u32);
                let params = ProductParams { weights, input, out, rows: count, input_stride, outputs };
                kernel.launch(tile.grid(rows, written), params).map(|()| true)
            }
            (_, Storage::Dense) => library(whole),
            (_, Storage::Fp8(scaling)) => {
                let (codes, scales, stride) = (self.rounded.ptr(), self.rounded_scales.ptr(), input_stride as u32);
                let params = RoundParams {
                    input,
                    out: codes,
                    scales,
                    rows: rows as u32,
                    input_stride: stride,
                    out_stride: stride,
                };
                match scaling {
                    Scaling::Blocks => self
                        .round_blocks
                        .launch([whole.rows, input_stride.div_ceil(8 * ROW_THREADS as usize)], params)?,
                    _ => self.round_rows.launch([rows, 1], params)?,
                }
                library(whole)
            }
            (_, Storage::Packed(_)) => {
                let outputs = slab_outputs(matrix.dimensions);
                // The last slab overlaps the one before it, so that all have the shape that was probed.
                for first in (0..written).step_by(outputs).map(|first| first.min(written - outputs)) {
                    let weight = self.unpack(matrix, first, outputs)?.cast();
                    let out = whole.out.add(first * whole.kind.element_bytes());
                    if !library(Product { weight, out, outputs, ..whole })? {
                        return Ok(false);
                    }
                }
                Ok(true)
            }
        }
    }

    /// The whole product as cuBLAS takes it.
    fn library_product(&self, rows: usize, input: Ptr<Half>, matrix: &Matrix, out: Target) -> Product {
        let is_sums = out.floats.address() != 0;
        Product {
            input: if let Storage::Fp8(_) = matrix.storage { self.rounded.ptr() } else { input.cast() },
            weight: matrix.weights().bytes,
            scales: [matrix.scales.ptr(), self.rounded_scales.ptr()],
            out: if is_sums { out.floats.cast() } else { out.halves.cast() },
            kind: if is_sums { BufferKind::Sums } else { BufferKind::Operands },
            out_stride: out.stride as usize,
            rows: if matrix.storage == Storage::Fp8(Scaling::Blocks) { Buffer::capacity(rows) } else { rows },
            inputs: matrix.dimensions.input_stride,
            outputs: matrix.dimensions.written,
        }
    }

    /// Writes so many outputs from `first` on into the slab, and gives their place.
    fn unpack(&self, matrix: &Matrix, first: usize, outputs: usize) -> Result<Ptr<Half>> {
        let (panels, inputs) = (first / PANEL..(first + outputs).div_ceil(PANEL), matrix.dimensions.input_stride);
        let (out, stride) = (self.slab.range(0, panels.len() * PANEL * inputs), inputs as u32);
        let params = UnpackParams { weights: matrix.weights(), out, first_panel: panels.start as u32, stride };
        let kernel = self.readers(matrix.storage).unpack.as_ref().expect("the weights are packed");
        kernel.launch([panels.len(), inputs.div_ceil((ROW_THREADS / 32 * CHUNK_COLUMNS) as usize)], params)?;
        Ok(out.add(first % PANEL * inputs))
    }

    fn thin(&self, rows: usize, input: Ptr<Half>, matrix: &Matrix, out: &Buffer) -> Result<()> {
        let (first_up, activation) = match matrix.epilogue {
            Epilogue::Activate(activation) => (0, activation),
            Epilogue::Gate(_) => (matrix.dimensions.outputs / 2, Activation::Identity),
        };
        let outputs = (matrix.dimensions.outputs - first_up).min(out.stride);
        let blocks = outputs.div_ceil(if first_up > 0 { PANEL } else { 2 * PANEL });
        let params = ThinParams {
            weights: matrix.weights(),
            bias: matrix.bias.ptr(),
            input,
            out: out.target(rows, 0),
            rows: rows as u32,
            input_stride: matrix.dimensions.input_stride as u32,
            outputs: outputs as u32,
            first_up: first_up as u32,
            gating: matrix.gating(),
            activation: code(activation),
        };
        let kind = THIN_ROWS.iter().position(|&most| rows <= most).unwrap_or(THIN_ROWS.len() - 1);
        self.readers(matrix.storage).thin[kind].launch([blocks, rows.div_ceil(THIN_ROWS[kind])], params)
    }

    fn completion(&self, matrix: &Matrix, adapters: Slots) -> Completion {
        let output_scales =
            if matrix.storage == Storage::Fp8(Scaling::Deferred) { matrix.scales.ptr() } else { Ptr::NULL };
        Completion { row_scales: self.rounded_scales.ptr(), output_scales, bias: matrix.bias.ptr(), adapters }
    }

    fn gate_up(&self, rows: usize, matrix: &Matrix) -> Ptr<Half> {
        self.scratch.range(0, gate_scratch_bytes(rows, matrix.dimensions.outputs)).cast()
    }

    /// Finishes the gated product that waits in the scratch memory.
    pub fn gate(&self, rows: usize, (matrix, adapters): (&Matrix, Slots), out: &Buffer) -> Result<()> {
        let first_up = matrix.dimensions.outputs / 2;
        assert!(padded(out.width) <= first_up);
        let params = GateParams {
            gate_up: self.gate_up(rows, matrix),
            with: self.completion(matrix, adapters),
            out: out.halves(rows),
            first_up: first_up as u32,
            stride: out.stride as u32,
            gating: matrix.gating(),
        };
        self.gate_multiply.launch([rows, out.stride.div_ceil(8 * ROW_THREADS as usize)], params)
    }
}

pub fn request(dimensions: Dimensions, storage: Storage, output: BufferKind, most_rows: usize) -> Request {
    let (outputs, scaling) = match storage {
        Storage::Dense => (dimensions.written, None),
        Storage::Packed(_) => (slab_outputs(dimensions), None),
        Storage::Fp8(scaling) => (dimensions.written, Some(scaling)),
    };
    let shape = GemmShape { outputs, inputs: dimensions.input_stride, output, scaling };
    Request { storage, outputs: dimensions.written, shape, most_rows }
}

/// Even shares of the outputs, in whole tiles of cuBLAS's, that each fit a slab or nearly.
fn slab_outputs(Dimensions { written, input_stride, .. }: Dimensions) -> usize {
    let slabs = (written * input_stride * size_of::<Half>()).div_ceil(SLAB_BYTES);
    written.div_ceil(slabs).next_multiple_of(256).min(written)
}

fn code(activation: Activation) -> u32 {
    match activation {
        Activation::Identity => params::IDENTITY,
        Activation::Gelu => params::GELU,
        Activation::GeluTanh => params::GELU_TANH,
        Activation::QuickGelu => params::QUICK_GELU,
        Activation::Silu => params::SILU,
        Activation::Relu => params::RELU,
        Activation::Tanh => params::TANH,
    }
}

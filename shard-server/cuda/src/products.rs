//! Matrix products. With quantised weights, a few rows go to a kernel of our own, which reads them as they are stored
//! and finishes the result. All else goes to cuBLAS, for which quantised weights are first unpacked, a slab at a time.

use std::{collections::HashMap, sync::Arc};

use shardfleet_backend::{Activation, Precision, Result};

use crate::{
    buffer::Buffer,
    compiler,
    devices::Capability,
    ffi::{
        cublas::{Cublas, Product},
        driver::{Context, Kernel, Module},
        memory::{Array, Ptr},
    },
    matrix::{Epilogue, Matrix},
    packing::{Format, PANEL},
    params::{
        self, ActivateParams, CHUNK_COLUMNS, EmbedParams, GateParams, Half, ROW_THREADS, ReorderParams,
        THIN_SUMS_A_ROW, THIN_THREADS, Target, ThinParams, UnpackParams, padded,
    },
};

/// The rows that a block of each thin kernel takes.
const THIN_ROWS: [usize; 3] = [8, 16, 32];
/// Unpacking moves nine times the bytes of 4-bit weights, so it should pay only after a few passes of a thin kernel.
const MOST_THIN_ROWS: usize = 96;
/// Large enough that each slab's product fills a GPU.
pub const SLAB_BYTES: usize = 128 << 20;

/// For `rows` of a gated product, before its gate.
pub fn gate_scratch_bytes(rows: usize, outputs: usize) -> usize {
    rows * outputs * size_of::<Half>()
}

/// The kernels that read one format of quantised weights.
struct Readers {
    thin: Vec<Kernel<ThinParams>>,
    embed: Kernel<EmbedParams>,
    unpack: Kernel<UnpackParams>,
}

impl Readers {
    fn find(module: &Module, Format { bits, group_size }: Format) -> Result<Self> {
        let format = format!("int{bits}_{group_size}");
        let thin = THIN_ROWS.iter().map(|&rows| {
            let shared_bytes = THIN_THREADS / 32 * rows as u32 * THIN_SUMS_A_ROW * 4;
            module.kernel(&format!("thin_product_{format}_{rows}"), THIN_THREADS, shared_bytes)
        });
        Ok(Self {
            thin: thin.collect::<Result<_>>()?,
            embed: module.kernel(&format!("embed_{format}"), ROW_THREADS, 0)?,
            unpack: module.kernel(&format!("unpack_{format}"), ROW_THREADS, 0)?,
        })
    }

    fn thin(&self, rows: usize, input: Ptr<Half>, matrix: &Matrix, out: &Buffer) -> Result<()> {
        let (first_up, activation) = match matrix.epilogue {
            Epilogue::Activate(activation) => (0, activation),
            Epilogue::Gate => (matrix.outputs / 2, Activation::Identity),
        };
        let outputs = (matrix.outputs - first_up).min(out.stride);
        let blocks = outputs.div_ceil(if first_up > 0 { PANEL } else { 2 * PANEL });
        let params = ThinParams {
            weights: matrix.weights(),
            bias: matrix.bias.ptr(),
            input,
            out: out.target(rows, 0),
            rows: rows as u32,
            input_stride: matrix.input_stride as u32,
            outputs: outputs as u32,
            first_up: first_up as u32,
            activation: code(activation),
        };
        let kind = THIN_ROWS.iter().position(|&most| rows <= most).unwrap_or(THIN_ROWS.len() - 1);
        self.thin[kind].launch([blocks, rows.div_ceil(THIN_ROWS[kind])], params)
    }
}

pub struct Products {
    context: Arc<Context>,
    target: (Capability, Precision),
    step_tokens: usize,
    cublas: Cublas,
    readers: HashMap<Format, Readers>,
    embed: Kernel<EmbedParams>,
    bias_and_activate: Kernel<ActivateParams>,
    silu_multiply: Kernel<GateParams>,
    reorder_columns: Kernel<ReorderParams>,
    /// For a gated product before its gate. Between products it is free for other uses.
    pub scratch: Array<u8>,
    reordered: Array<Half>,
    slab: Array<Half>,
}

impl Products {
    pub fn new(
        context: &Arc<Context>,
        module: &Module,
        target: (Capability, Precision),
        step_tokens: usize,
    ) -> Result<Self> {
        Ok(Self {
            cublas: Cublas::new(context, target.1)?,
            readers: HashMap::new(),
            embed: module.kernel("embed", ROW_THREADS, 0)?,
            bias_and_activate: module.kernel("bias_and_activate", ROW_THREADS, 0)?,
            silu_multiply: module.kernel("silu_multiply", ROW_THREADS, 0)?,
            reorder_columns: module.kernel("reorder_columns", ROW_THREADS, 0)?,
            scratch: Array::unset(context, 0)?,
            reordered: Array::unset(context, 0)?,
            slab: Array::unset(context, 0)?,
            context: context.clone(),
            target,
            step_tokens,
        })
    }

    /// Compiles the kernels and sets aside the memory that products with `matrix` need.
    pub fn prepare(&mut self, matrix: &Matrix) -> Result<()> {
        if matrix.epilogue == Epilogue::Gate {
            self.scratch.make_room(gate_scratch_bytes(self.step_tokens, matrix.outputs))?;
        }
        if matrix.order.is_some() {
            self.reordered.make_room(self.step_tokens * matrix.input_stride)?;
        }
        if let Some(format) = matrix.format {
            self.slab.make_room(slab_outputs(matrix) * matrix.input_stride)?;
            if !self.readers.contains_key(&format) {
                let (capability, precision) = self.target;
                let module = Module::load(&self.context, &compiler::cubin(capability, precision, Some(format))?)?;
                self.readers.insert(format, Readers::find(&module, format)?);
            }
        }
        Ok(())
    }

    pub fn embed(&self, table: &Matrix) -> &Kernel<EmbedParams> {
        assert!(table.order.is_none());
        table.format.map_or(&self.embed, |format| &self.readers[&format].embed)
    }

    pub fn multiply(&self, rows: usize, input: &Buffer, matrix: &Matrix, out: &Buffer) -> Result<()> {
        let input = self.in_order(rows, input, matrix)?;
        if let Some(format) = matrix.format.filter(|_| rows <= MOST_THIN_ROWS) {
            return self.readers[&format].thin(rows, input, matrix, out);
        }
        let Epilogue::Activate(activation) = matrix.epilogue else {
            let gate_up = self.gate_up(rows, matrix);
            let stride = matrix.outputs as u32;
            let target = |first| Target { floats: Ptr::NULL, halves: gate_up.add(first), stride };
            self.wide(rows, input, matrix, matrix.outputs, target)?;
            return self.gate(rows, matrix, out);
        };
        let outputs = matrix.outputs.min(out.stride);
        self.wide(rows, input, matrix, outputs, |first| out.target(rows, first))?;
        if matrix.bias.is_empty() && activation == Activation::Identity {
            return Ok(());
        }
        let (bias, activation) = (matrix.bias.ptr(), code(activation));
        let params = ActivateParams { bias, out: out.target(rows, 0), outputs: outputs as u32, activation };
        self.bias_and_activate.launch([rows, outputs.div_ceil(8 * ROW_THREADS as usize)], params)
    }

    /// The input, with its columns in the order of the weight's.
    fn in_order(&self, rows: usize, input: &Buffer, matrix: &Matrix) -> Result<Ptr<Half>> {
        let Some(order) = &matrix.order else {
            assert_eq!(input.stride, matrix.input_stride);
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

    /// Has cuBLAS write the first `outputs` sums, those from any one output on at `target(that output)`.
    fn wide(
        &self,
        rows: usize,
        input: Ptr<Half>,
        matrix: &Matrix,
        outputs: usize,
        target: impl Fn(usize) -> Target,
    ) -> Result<()> {
        let inputs = matrix.input_stride;
        let multiply = |weight, first, outputs| {
            let Target { floats, halves, stride } = target(first);
            let (out, out_stride) = ((floats, halves), stride as usize);
            self.cublas.multiply(Product { input, weight, out, out_stride, rows, inputs, outputs })
        };
        let Some(unpack) = matrix.format.map(|format| &self.readers[&format].unpack) else {
            return multiply(matrix.dense(), 0, outputs);
        };
        let chunks_a_block = (ROW_THREADS / 32 * CHUNK_COLUMNS) as usize;
        for first in (0..outputs).step_by(slab_outputs(matrix)) {
            let outputs = slab_outputs(matrix).min(outputs - first);
            let weight = self.slab.range(0, outputs.next_multiple_of(PANEL) * inputs);
            let (first_output, stride) = (first as u32, inputs as u32);
            let params = UnpackParams { weights: matrix.weights(), out: weight, first_output, stride };
            unpack.launch([outputs.div_ceil(PANEL), matrix.columns.div_ceil(chunks_a_block)], params)?;
            multiply(weight, first, outputs)?;
        }
        Ok(())
    }

    fn gate_up(&self, rows: usize, matrix: &Matrix) -> Ptr<Half> {
        self.scratch.range(0, gate_scratch_bytes(rows, matrix.outputs)).cast()
    }

    /// Finishes the wide, gated product that waits in the scratch memory.
    pub fn gate(&self, rows: usize, matrix: &Matrix, out: &Buffer) -> Result<()> {
        assert!(padded(out.width) <= matrix.outputs / 2);
        let params = GateParams {
            gate_up: self.gate_up(rows, matrix),
            bias: matrix.bias.ptr(),
            out: out.halves(rows),
            first_up: matrix.outputs as u32 / 2,
            stride: out.stride as u32,
        };
        self.silu_multiply.launch([rows, out.stride.div_ceil(8 * ROW_THREADS as usize)], params)
    }
}

/// Even shares of the outputs, in whole tiles of cuBLAS's, that each fit a slab or nearly.
fn slab_outputs(matrix: &Matrix) -> usize {
    let slabs = (matrix.outputs * matrix.input_stride * size_of::<Half>()).div_ceil(SLAB_BYTES);
    matrix.outputs.div_ceil(slabs).next_multiple_of(256).min(matrix.outputs)
}

fn code(activation: Activation) -> u32 {
    match activation {
        Activation::Identity => params::IDENTITY,
        Activation::Gelu => params::GELU,
        Activation::GeluTanh => params::GELU_TANH,
        Activation::Relu => params::RELU,
        Activation::Tanh => params::TANH,
    }
}

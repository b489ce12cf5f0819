//! Tries a way to multiply on made-up numbers, and compares its bits with another's.
//!
//! The inputs are a few rows over and over, so that each meets many places in a tile. In all but one, the second half
//! cancels the first. What is left is only rounding, so any change in the order of a sum shows, even in 16 bits.

use std::{
    hash::{DefaultHasher, Hash, Hasher},
    ops::Range,
};

use shardfleet_backend::{
    Activation, BufferKind, Codes, Grid, HostLinear, HostMatrix, HostWeight, Layout, Precision, Quantized, Result, fp8,
    random_bits, random_key,
};

use super::Products;
use crate::{
    buffer::Buffer,
    ffi::{
        cublas_lt::{GemmShape, Scaling},
        memory::Array,
    },
    matrix::{Epilogue, Matrix, Shelf, Storage},
    method::Method,
    params::CompareParams,
    upload::Uploader,
};

/// The rows that differ. No tile is a multiple of it.
const PERIOD: usize = 7;
/// The row that does not cancel, by which a product can be seen to be right.
const PLAIN_ROW: usize = 1;

/// Numbers of eight significant bits and many sizes, so that their products' sums must be rounded.
fn number(seed: usize, index: usize) -> f32 {
    let bits = random_bits(random_key(0, seed), index as u32);
    f32::from_bits(bits & 0x807f_0000 | (123 + bits % 8) << 23)
}

/// Each output's weights are the last one's, moved along by one, and repeat halfway.
struct Weights {
    shape: GemmShape,
    run: Vec<f32>,
    layout: Layout,
}

impl Weights {
    fn new(shape: GemmShape) -> Self {
        let block = |input: usize| if shape.scaling == Some(Scaling::Blocks) { input as u32 / 128 } else { 0 };
        let blocks: Vec<_> = (0..shape.inputs).map(block).collect();
        let exact = |value: f32| if shape.scaling.is_some() { fp8::widen(fp8::narrow(value)) } else { value };
        Self {
            run: (0..shape.outputs + shape.inputs).map(|at| exact(number(PERIOD, at % (shape.inputs / 2)))).collect(),
            layout: Layout { codes: Codes::Fp8 { round_inputs: true }, ..Layout::new(8, &blocks) },
            shape,
        }
    }

    /// They vary both ways, so that a library that reads them in another order is found out.
    fn scale(&self, output: usize, group: usize) -> f32 {
        let block = self.layout.source_groups[group] as usize % (self.shape.inputs / 256).max(1);
        if self.shape.scaling.is_some() { 0.5f32.powi(((output + 2 * block) % 3) as i32) } else { 1.0 }
    }
}

impl Quantized for Weights {
    fn layout(&self) -> &Layout {
        &self.layout
    }

    fn outputs(&self) -> usize {
        self.shape.outputs
    }

    fn read(&self, outputs: Range<usize>, codes: &mut [u8], grids: &mut [Grid]) {
        let inputs = self.shape.inputs;
        let run: Vec<u8> =
            self.run[outputs.start..outputs.end + inputs].iter().map(|&value| fp8::narrow(value)).collect();
        let rows = codes.chunks_mut(self.layout.columns()).zip(grids.chunks_mut(self.layout.groups()));
        for (index, (codes, grids)) in rows.enumerate() {
            codes[..inputs].copy_from_slice(&run[index..][..inputs]);
            codes[inputs..].fill(0);
            for (group, grid) in grids.iter_mut().enumerate() {
                *grid = Grid { scale: self.scale(outputs.start + index, group), zero: 0 };
            }
        }
    }
}

pub struct Probe<'a> {
    products: &'a Products,
    weights: Weights,
    pub matrix: Matrix,
    /// `[PERIOD, inputs]`.
    rows: Vec<f32>,
    pub input: Buffer,
    pub out: Buffer,
    expected: Buffer,
    differs: Array<u32>,
}

impl<'a> Probe<'a> {
    pub fn new(products: &'a Products, uploader: &mut Uploader, shape: GemmShape, most_rows: usize) -> Result<Self> {
        let (context, precision, weights) = (&products.context, products.precision, Weights::new(shape));
        let GemmShape { outputs, inputs, output, scaling } = shape;
        let halves: Vec<u16> = weights.run.iter().map(|&value| crate::buffer::narrow(precision, value)).collect();
        let dense = HostMatrix {
            bytes: bytemuck::cast_slice(&halves),
            stored_as: precision,
            load_as: precision,
            stride: 1,
            rows: 0..outputs,
            columns: 0..inputs,
        };
        let (weight, storage) = match scaling {
            None => (HostWeight::Dense(dense), Storage::Dense),
            Some(scaling) => (HostWeight::Quantized(&weights), Storage::Fp8(scaling)),
        };
        let (parts, epilogue) = ([HostLinear { weight, bias: None }], Epilogue::Activate(Activation::Identity));
        let matrix =
            Matrix::load((context, uploader, precision), &parts, (storage, epilogue), (&mut Shelf::default(), 1))?;

        let value = |row: usize, column: usize| match column.checked_sub(inputs / 2) {
            Some(earlier) if row != PLAIN_ROW => -number(row, earlier),
            // Neighbouring blocks then have unlike scales, even where the weights' must be alike to cancel.
            _ if row == PLAIN_ROW && column / 128 % 2 == 1 => 4.0 * number(row, column),
            _ => number(row, column),
        };
        let rows: Vec<f32> = (0..PERIOD * inputs).map(|index| value(index / inputs, index % inputs)).collect();
        let most_rows = most_rows.max(PERIOD);
        let input = Buffer::new(context, most_rows, inputs, BufferKind::Operands)?;
        input.write(uploader, precision, &rows)?;
        let mut filled = PERIOD;
        while filled < most_rows {
            let count = filled.min(most_rows - filled);
            input.copy_rows(0..count, input.rows(filled, count))?;
            filled += count;
        }
        let (out, expected) =
            (Buffer::new(context, most_rows, outputs, output)?, Buffer::new(context, PERIOD, outputs, output)?);
        Ok(Self { products, weights, matrix, rows, input, out, expected, differs: Array::unset(context, 1)? })
    }

    /// Makes what `method` gives for `rows` the result to match. False if it cannot run.
    pub fn expect(&self, method: &Method, rows: usize) -> Result<bool> {
        let ran = self.products.multiply_by(method, rows, &self.input, &self.matrix, &self.out)?;
        self.out.copy_rows(0..PERIOD, self.expected.bytes(PERIOD))?;
        Ok(ran)
    }

    /// Our own product's result, from the first rows.
    pub fn expect_ours(&self) -> Result<()> {
        self.expect(&Method::Tile(0), PERIOD).map(drop)
    }

    /// Whether `method` runs for each of these counts of rows and, unless any will do, gives the expected bits.
    pub fn admits(&self, method: &Method, counts: [usize; 2]) -> Result<bool> {
        self.differs.clear()?;
        for rows in counts {
            if !self.products.multiply_by(method, rows, &self.input, &self.matrix, &self.out)? {
                return Ok(false);
            }
            let params = CompareParams {
                found: self.out.bytes(rows),
                expected: self.expected.bytes(PERIOD),
                differs: self.differs.ptr(),
                row_bytes: self.out.row_bytes() as u32,
                period: PERIOD as u32,
            };
            self.products.compare_rows.launch([rows, 1], params)?;
        }
        Ok(self.differs.download(1)? == [0] || !self.products.batch_invariant)
    }

    /// Whether the expected result is the product at all, as far as the rounding of inputs to FP8 lets one tell.
    pub fn is_right(&self, precision: Precision) -> Result<bool> {
        let (GemmShape { outputs, inputs, .. }, weights) = (self.weights.shape, &self.weights);
        let found = self.expected.read(precision, PLAIN_ROW + 1)?.swap_remove(PLAIN_ROW);
        let is_near = |output: usize| {
            let weight =
                |input: usize| weights.run[output + input] * weights.scale(output, input / weights.layout.group_size);
            let terms = (0..inputs).map(|input| f64::from(self.rows[PLAIN_ROW * inputs + input] * weight(input)));
            let (sum, squares) = terms.fold((0.0, 0.0), |(sum, squares), term| (sum + term, squares + term * term));
            (f64::from(found[output]) - sum).abs() <= 0.25 * squares.sqrt()
        };
        Ok((0..outputs).step_by(outputs.div_ceil(61)).chain([outputs - 1]).all(is_near))
    }

    /// Stands for the order of sums that gave the expected bits.
    pub fn digest(&self, precision: Precision) -> Result<u64> {
        let mut hasher = DefaultHasher::new();
        self.expected.read(precision, PERIOD)?.iter().flatten().for_each(|value| value.to_bits().hash(&mut hasher));
        Ok(hasher.finish())
    }
}

//! Weights as they lie in a checkpoint, on their way to a device.

use std::ops::Range;

use half::{bf16, f16};

use crate::Quantized;

/// A rank's part of a linear layer.
#[derive(Clone)]
pub struct HostLinear<'a> {
    pub weight: HostWeight<'a>,
    /// One row, with a column for each output. Where ranks' products are summed, only one of them has it.
    pub bias: Option<HostMatrix<'a>>,
}

impl<'a> From<HostMatrix<'a>> for HostLinear<'a> {
    fn from(weight: HostMatrix<'a>) -> Self {
        Self { weight: HostWeight::Dense(weight), bias: None }
    }
}

#[derive(Clone)]
pub enum HostWeight<'a> {
    Dense(HostMatrix<'a>),
    Quantized(&'a dyn Quantized),
}

impl HostWeight<'_> {
    pub fn outputs(&self) -> usize {
        match self {
            Self::Dense(matrix) => matrix.rows.len(),
            Self::Quantized(matrix) => matrix.outputs(),
        }
    }

    pub fn inputs(&self) -> usize {
        match self {
            Self::Dense(matrix) => matrix.columns.len(),
            Self::Quantized(matrix) => matrix.layout().inputs,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Precision {
    Bf16,
    F16,
    F32,
}

impl Precision {
    pub fn bytes(self) -> usize {
        if self == Self::F32 { 4 } else { 2 }
    }
}

/// A rectangle of a row-major tensor. Only the rectangle is read, so a rank touches only its own slice.
#[derive(Clone, Debug)]
pub struct HostMatrix<'a> {
    /// The whole tensor, little-endian and perhaps unaligned.
    pub bytes: &'a [u8],
    pub stored_as: Precision,
    /// The precision to hold it in.
    pub load_as: Precision,
    /// Elements in a row of the whole tensor.
    pub stride: usize,
    pub rows: Range<usize>,
    pub columns: Range<usize>,
}

impl HostMatrix<'_> {
    /// Writes the rectangle's row `row`, rounded to `load_as`, to the start of `out`.
    #[inline(always)]
    pub fn read_row(&self, row: usize, out: &mut [f32]) {
        let first = (self.rows.start + row) * self.stride + self.columns.start;
        let size = self.stored_as.bytes();
        let bytes = &self.bytes[first * size..][..self.columns.len() * size];
        let out = &mut out[..self.columns.len()];
        match self.stored_as {
            Precision::Bf16 => convert(bytes, out, |b| f32::from_bits(u32::from(u16::from_le_bytes(b)) << 16)),
            Precision::F16 => convert(bytes, out, |b| f16::from_le_bytes(b).to_f32()),
            Precision::F32 => convert(bytes, out, f32::from_le_bytes),
        }
        match self.load_as {
            same if same == self.stored_as => {}
            Precision::Bf16 => out.iter_mut().for_each(|x| *x = bf16::from_f32(*x).to_f32()),
            Precision::F16 => out.iter_mut().for_each(|x| *x = f16::from_f32(x.clamp(-65504.0, 65504.0)).to_f32()),
            Precision::F32 => {}
        }
    }

    /// Writes the rectangle's row `row` to `out` as little-endian `load_as`, and then zeros.
    pub fn copy_row(&self, row: usize, out: &mut [u8]) {
        const RUN: usize = 256;
        let (out, rest) = out.split_at_mut(self.columns.len() * self.load_as.bytes());
        rest.fill(0);
        if self.stored_as == self.load_as {
            let first = (self.rows.start + row) * self.stride + self.columns.start;
            return out.copy_from_slice(&self.bytes[first * self.stored_as.bytes()..][..out.len()]);
        }
        let mut values = [0.0; RUN];
        for (out, first) in out.chunks_mut(RUN * self.load_as.bytes()).zip(self.columns.clone().step_by(RUN)) {
            Self { columns: first..self.columns.end.min(first + RUN), ..self.clone() }.read_row(row, &mut values);
            match self.load_as {
                Precision::Bf16 => narrow(&values, out, |x| bf16::from_f32(x).to_le_bytes()),
                Precision::F16 => narrow(&values, out, |x| f16::from_f32(x).to_le_bytes()),
                Precision::F32 => narrow(&values, out, f32::to_le_bytes),
            }
        }
    }
}

fn narrow<const N: usize>(values: &[f32], out: &mut [u8], bytes: impl Fn(f32) -> [u8; N]) {
    for (element, value) in out.as_chunks_mut().0.iter_mut().zip(values) {
        *element = bytes(*value);
    }
}

#[inline(always)]
fn convert<const N: usize>(bytes: &[u8], out: &mut [f32], widen: impl Fn([u8; N]) -> f32) {
    for (value, element) in out.iter_mut().zip(bytes.as_chunks().0) {
        *value = widen(*element);
    }
}

//! Activations on the device. Rows are padded with zeros to a multiple of eight.

use std::{ops::Range, sync::Arc};

use half::{bf16, f16};
use shardfleet_backend::{BufferKind, HostMatrix, Precision, Result};

use crate::{
    ffi::{
        driver::Context,
        memory::{Array, Ptr},
    },
    params::{Half, Target, padded},
    upload::{STAGING_BYTES, Uploader},
};

/// Activations `[rows, stride]`. How many rows are in use belongs to the step, since a replayed graph could not set it.
pub struct Buffer {
    bytes: Array<u8>,
    pub(crate) kind: BufferKind,
    pub(crate) width: usize,
    pub(crate) stride: usize,
}

impl Buffer {
    /// cuBLAS multiplies FP8 in blocks only for a multiple of four rows.
    pub(crate) fn capacity(rows: usize) -> usize {
        rows.next_multiple_of(4)
    }

    /// The bytes in a buffer of this shape.
    pub(crate) fn size(rows: usize, width: usize, kind: BufferKind) -> usize {
        Self::capacity(rows) * padded(width) * kind.element_bytes()
    }

    pub(crate) fn new(context: &Arc<Context>, rows: usize, width: usize, kind: BufferKind) -> Result<Self> {
        let stride = padded(width);
        Ok(Self { bytes: Array::zeros(context, Self::size(rows, width, kind))?, kind, width, stride })
    }

    pub(crate) fn row_bytes(&self) -> usize {
        self.stride * self.kind.element_bytes()
    }

    /// The address of the first `rows` rows, which must exist.
    pub(crate) fn bytes(&self, rows: usize) -> Ptr<u8> {
        self.rows(0, rows)
    }

    pub(crate) fn rows(&self, first: usize, count: usize) -> Ptr<u8> {
        self.bytes.range(first * self.row_bytes(), count * self.row_bytes())
    }

    pub(crate) fn floats(&self, rows: usize) -> Ptr<f32> {
        assert_eq!(self.kind, BufferKind::Sums);
        self.bytes(rows).cast()
    }

    pub(crate) fn halves(&self, rows: usize) -> Ptr<Half> {
        assert_eq!(self.kind, BufferKind::Operands);
        self.bytes(rows).cast()
    }

    /// The first `rows` rows, from column `first` on.
    pub(crate) fn target(&self, rows: usize, first: usize) -> Target {
        let start = self.bytes(rows).add(first * self.kind.element_bytes());
        let (floats, halves) = if self.kind == BufferKind::Sums { (start, Ptr::NULL) } else { (Ptr::NULL, start) };
        Target { floats: floats.cast(), halves: halves.cast(), stride: self.stride as u32 }
    }

    /// Queues a copy of these rows.
    pub(crate) fn copy_rows(&self, rows: Range<usize>, target: Ptr<u8>) -> Result<()> {
        self.bytes.copy_to(target, rows.start * self.row_bytes()..rows.end * self.row_bytes())
    }

    /// Fills the first rows with `values`, which have no padding.
    pub(crate) fn write(&self, uploader: &mut Uploader, precision: Precision, values: &[f32]) -> Result<()> {
        let (width, row_bytes) = (self.width, self.row_bytes());
        let load_as = if self.kind == BufferKind::Sums { Precision::F32 } else { precision };
        let (bytes, rows) = (bytemuck::cast_slice(values), 0..values.len() / width);
        let matrix = HostMatrix { bytes, stored_as: Precision::F32, load_as, stride: width, rows, columns: 0..width };
        let rows_a_copy = STAGING_BYTES / row_bytes;
        for first in matrix.rows.clone().step_by(rows_a_copy) {
            let count = rows_a_copy.min(matrix.rows.end - first);
            uploader.stream(self.rows(first, count), count * row_bytes, |out| {
                out.chunks_mut(row_bytes).zip(first..).for_each(|(out, row)| matrix.copy_row(row, out));
            })?;
        }
        Ok(())
    }

    /// Waits for all queued work, and gives the first `rows`.
    pub(crate) fn read(&self, precision: Precision, rows: usize) -> Result<Vec<Vec<f32>>> {
        let bytes = self.bytes.download(rows * self.row_bytes())?;
        let values: Vec<f32> = match self.kind {
            BufferKind::Sums => bytes.as_chunks().0.iter().map(|x| f32::from_le_bytes(*x)).collect(),
            BufferKind::Operands => {
                bytes.as_chunks().0.iter().map(|x| widen(precision, u16::from_le_bytes(*x))).collect()
            }
        };
        Ok(values.chunks(self.stride).map(|row| row[..self.width].to_vec()).collect())
    }
}

pub fn widen(precision: Precision, bits: u16) -> f32 {
    if precision == Precision::Bf16 { bf16::from_bits(bits).to_f32() } else { f16::from_bits(bits).to_f32() }
}

pub fn narrow(precision: Precision, value: f32) -> u16 {
    if precision == Precision::Bf16 { bf16::from_f32(value).to_bits() } else { f16::from_f32(value).to_bits() }
}

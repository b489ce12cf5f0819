//! Weights and activations on the device. Rows are padded with zeros to a multiple of eight, both ways in a weight.

use std::{sync::Arc, thread};

use shardfleet_backend::{Holds, HostMatrix, Precision, Result};

use crate::{
    ffi::{
        cublas::Output,
        driver::Context,
        memory::{Array, Ptr},
    },
    params::{Half, padded},
    upload::{STAGING_BYTES, Uploader},
};

/// One thread that faults pages in and copies them is several times slower than PCIe.
const READERS: usize = 4;

/// A weight `[outputs, stride]`.
pub struct Matrix {
    pub(crate) values: Array<Half>,
    pub(crate) outputs: usize,
    pub(crate) stride: usize,
    /// Whether the first half of the outputs gates the second.
    pub(crate) gated: bool,
}

impl Matrix {
    /// Stacks `parts`, each from a multiple of eight rows. Attention's parts are such multiples already.
    pub(crate) fn load(
        context: &Arc<Context>,
        uploader: &mut Uploader,
        precision: Precision,
        parts: &[HostMatrix<'_>],
    ) -> Result<Self> {
        let stride = padded(parts[0].columns.len());
        let outputs = parts.iter().map(|part| padded(part.rows.len())).sum();
        let values = Array::zeros(context, outputs * stride)?;
        let (mut first_output, rows_a_copy) = (0, STAGING_BYTES / (2 * stride));
        for part in parts {
            let part = HostMatrix { load_as: precision, ..part.clone() };
            for first in (0..part.rows.len()).step_by(rows_a_copy) {
                let elements = rows_a_copy.min(part.rows.len() - first) * stride;
                let target = values.range((first_output + first) * stride, elements).cast();
                uploader.stream(target, 2 * elements, |bytes| read_rows(&part, first, 2 * stride, bytes))?;
            }
            first_output += padded(part.rows.len());
        }
        Ok(Self { values, outputs, stride, gated: false })
    }
}

fn read_rows(part: &HostMatrix<'_>, first: usize, row_bytes: usize, out: &mut [u8]) {
    let read = |first: usize, out: &mut [u8]| {
        out.chunks_mut(row_bytes).enumerate().for_each(|(row, out)| part.copy_row(first + row, out));
    };
    if out.len() < STAGING_BYTES / 4 {
        return read(first, out);
    }
    let share = (out.len() / row_bytes).div_ceil(READERS);
    thread::scope(|scope| {
        for (index, out) in out.chunks_mut(share * row_bytes).enumerate() {
            scope.spawn(move || read(first + index * share, out));
        }
    });
}

/// Activations `[rows, stride]`. How many rows are in use belongs to the step, since a replayed graph could not set it.
pub struct Buffer {
    bytes: Array<u8>,
    pub(crate) holds: Holds,
    pub(crate) width: usize,
    pub(crate) stride: usize,
}

impl Buffer {
    pub(crate) fn new(context: &Arc<Context>, rows: usize, width: usize, holds: Holds) -> Result<Self> {
        let stride = padded(width);
        Ok(Self { bytes: Array::zeros(context, rows * stride * element_bytes(holds))?, holds, width, stride })
    }

    pub(crate) fn row_bytes(&self) -> usize {
        self.stride * element_bytes(self.holds)
    }

    /// The address of the first `rows` rows, which must exist.
    pub(crate) fn bytes(&self, rows: usize) -> Ptr<u8> {
        self.rows(0, rows)
    }

    pub(crate) fn rows(&self, first: usize, count: usize) -> Ptr<u8> {
        self.bytes.range(first * self.row_bytes(), count * self.row_bytes())
    }

    pub(crate) fn floats(&self, rows: usize) -> Ptr<f32> {
        assert_eq!(self.holds, Holds::Sums);
        self.bytes(rows).cast()
    }

    pub(crate) fn halves(&self, rows: usize) -> Ptr<Half> {
        assert_eq!(self.holds, Holds::Operands);
        self.bytes(rows).cast()
    }

    pub(crate) fn output(&self, rows: usize) -> Output {
        match self.holds {
            Holds::Sums => Output::Float(self.floats(rows)),
            Holds::Operands => Output::Half(self.halves(rows)),
        }
    }
}

fn element_bytes(holds: Holds) -> usize {
    if holds == Holds::Sums { 4 } else { 2 }
}

//! Activations on the device. Rows are padded with zeros to a multiple of eight.

use std::sync::Arc;

use shardfleet_backend::{Holds, Result};

use crate::{
    ffi::{
        driver::Context,
        memory::{Array, Ptr},
    },
    params::{Half, Target, padded},
};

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

    /// The first `rows` rows, from column `first` on.
    pub(crate) fn target(&self, rows: usize, first: usize) -> Target {
        let start = self.bytes(rows).add(first * element_bytes(self.holds));
        let (floats, halves) = if self.holds == Holds::Sums { (start, Ptr::NULL) } else { (Ptr::NULL, start) };
        Target { floats: floats.cast(), halves: halves.cast(), stride: self.stride as u32 }
    }
}

fn element_bytes(holds: Holds) -> usize {
    if holds == Holds::Sums { 4 } else { 2 }
}

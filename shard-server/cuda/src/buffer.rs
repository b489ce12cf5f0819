//! Activations on the device. Rows are padded with zeros to a multiple of eight.

use std::sync::Arc;

use shardfleet_backend::{BufferKind, Result};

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
    pub(crate) kind: BufferKind,
    pub(crate) width: usize,
    pub(crate) stride: usize,
}

impl Buffer {
    /// The bytes in a buffer of this shape.
    pub(crate) fn size(rows: usize, width: usize, kind: BufferKind) -> usize {
        rows * padded(width) * element_bytes(kind)
    }

    pub(crate) fn new(context: &Arc<Context>, rows: usize, width: usize, kind: BufferKind) -> Result<Self> {
        let stride = padded(width);
        Ok(Self { bytes: Array::zeros(context, Self::size(rows, width, kind))?, kind, width, stride })
    }

    pub(crate) fn row_bytes(&self) -> usize {
        self.stride * element_bytes(self.kind)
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
        let start = self.bytes(rows).add(first * element_bytes(self.kind));
        let (floats, halves) = if self.kind == BufferKind::Sums { (start, Ptr::NULL) } else { (Ptr::NULL, start) };
        Target { floats: floats.cast(), halves: halves.cast(), stride: self.stride as u32 }
    }
}

fn element_bytes(kind: BufferKind) -> usize {
    if kind == BufferKind::Sums { 4 } else { 2 }
}

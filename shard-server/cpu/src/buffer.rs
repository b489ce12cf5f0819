//! Activations.

use shardfleet_backend::Result;

use crate::memory::{Arena, Region};

/// Rows are padded with zeros to a multiple of this, two of the widest vectors, so that no kernel has a tail.
pub const PADDING: usize = 32;

pub fn padded(width: usize) -> usize {
    width.next_multiple_of(PADDING)
}

/// `[rows, width]` in `f32`.
pub struct Buffer {
    values: Region<f32>,
    rows: usize,
    width: usize,
}

impl Buffer {
    /// The floats in a buffer of this shape.
    pub(crate) fn len(rows: usize, width: usize) -> usize {
        rows * padded(width)
    }

    pub fn new(arena: &mut Arena, capacity: usize, width: usize) -> Result<Self> {
        Ok(Self { values: arena.resident_zeros(Self::len(capacity, width))?, rows: capacity, width })
    }

    pub fn rows(&self) -> usize {
        self.rows
    }

    pub fn width(&self) -> usize {
        self.width
    }

    pub fn stride(&self) -> usize {
        padded(self.width)
    }

    pub fn set_rows(&mut self, rows: usize) {
        assert!(rows * self.stride() <= self.values.len(), "{rows} rows exceed the buffer");
        self.rows = rows;
    }

    /// The rows in use, with their padding.
    pub fn values(&self) -> &[f32] {
        &self.values[..self.rows * self.stride()]
    }

    pub fn values_mut(&mut self) -> &mut [f32] {
        let len = self.rows * self.stride();
        &mut self.values[..len]
    }

    /// One row, with its padding.
    pub fn row(&self, row: usize) -> &[f32] {
        &self.values()[row * self.stride()..][..self.stride()]
    }

    pub fn row_mut(&mut self, row: usize) -> &mut [f32] {
        let stride = self.stride();
        &mut self.values_mut()[row * stride..][..stride]
    }
}

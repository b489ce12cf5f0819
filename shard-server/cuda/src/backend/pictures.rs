//! The operations of a model that takes pictures, as launches.

use shardfleet_backend::{PictureOperations, Result};

use super::{Cuda, images::BLOCK_VALUES};
use crate::{
    buffer::Buffer,
    params::{AverageParams, EmbeddedParams, ROW_THREADS, TurnParams},
};

impl PictureOperations for Cuda {
    fn rotate_halves(&mut self, qkv: &mut Buffer, turns: &Buffer) -> Result<()> {
        assert_eq!(turns.width, turns.stride);
        let (rows, width) = (self.step.rows, qkv.width / 3);
        let params = TurnParams {
            qkv: qkv.halves(rows),
            turns: turns.floats(rows),
            heads: (width / turns.width) as u32,
            head_dim: turns.width as u32,
        };
        self.images().rotate_halves.launch([rows, width.div_ceil(ROW_THREADS as usize)], params)
    }

    fn join_rows(&mut self, input: &Buffer, out: &mut Buffer) -> Result<()> {
        assert!(input.width == input.stride && input.kind == out.kind);
        let rows = self.step.rows;
        self.step.rows /= out.width / input.width;
        input.copy_rows(0..rows, out.bytes(self.step.rows))
    }

    fn average_rows(&mut self, input: &Buffer, run: usize, out: &mut Buffer) -> Result<()> {
        let (input, rows, stride) = (input.floats(self.step.rows), self.step.rows / run, out.stride);
        self.step.rows = rows;
        let params = AverageParams { input, out: out.floats(rows), stride: stride as u32, run: run as u32 };
        self.images().average_rows.launch([rows, stride.div_ceil(BLOCK_VALUES)], params)
    }

    fn embed_rows(&mut self, embeddings: &Buffer, add: bool, sums: &mut Buffer) -> Result<()> {
        assert_eq!(embeddings.stride, sums.stride);
        let params = EmbeddedParams {
            rows: self.step.row_table.ptr(),
            embeddings: embeddings.halves(1),
            sums: sums.floats(self.step.rows),
            stride: sums.stride as u32,
            add: add.into(),
        };
        self.images().embed_rows.launch([self.step.rows, sums.stride.div_ceil(BLOCK_VALUES)], params)
    }
}

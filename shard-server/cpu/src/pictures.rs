//! The operations of a model that takes pictures.

use shardfleet_backend::{Embedded, PictureOperations, Result};

use crate::{
    Cpu, Operation,
    buffer::Buffer,
    kernels::{kv_pool::rotate, rows::for_each_row, simd::vectorised},
};

impl PictureOperations for Cpu {
    fn rotate_halves(&mut self, qkv: &mut Buffer, turns: &Buffer) -> Result<()> {
        let (isa, head_dim, turned) = (self.isa, turns.width(), qkv.width() / 3 * 2);
        for_each_row(&mut self.pool, qkv, |row, qkv| {
            vectorised!(isa, |_simd| {
                qkv[..turned]
                    .chunks_exact_mut(head_dim)
                    .for_each(|head| rotate(head, &turns.row(row)[..head_dim], false));
            });
        });
        self.done(|_| (Operation::RotateAndStore, None))
    }

    fn join_rows(&mut self, input: &Buffer, out: &mut Buffer) -> Result<()> {
        let (width, run) = (input.width(), out.width() / input.width());
        out.set_rows(input.rows() / run);
        for_each_row(&mut self.pool, out, |row, out| {
            for (out, row) in out.chunks_exact_mut(width).zip(row * run..(row + 1) * run) {
                out.copy_from_slice(&input.row(row)[..width]);
            }
        });
        self.done(|_| (Operation::Copy, None))
    }

    fn average_rows(&mut self, input: &Buffer, run: usize, out: &mut Buffer) -> Result<()> {
        out.set_rows(input.rows() / run);
        for_each_row(&mut self.pool, out, |row, out| {
            out.fill(0.0);
            for row in row * run..(row + 1) * run {
                out.iter_mut().zip(input.row(row)).for_each(|(sum, value)| *sum += value / run as f32);
            }
        });
        self.done(|_| (Operation::Copy, None))
    }

    fn embed_rows(&mut self, embeddings: &Buffer, add: bool, sums: &mut Buffer) -> Result<()> {
        for &Embedded { row, count, source } in &self.batch.embedded {
            for (row, source) in (row..row + count).zip(source..) {
                for (sum, value) in sums.row_mut(row).iter_mut().zip(embeddings.row(source)) {
                    *sum = if add { *sum + value } else { *value };
                }
            }
        }
        self.done(|_| (Operation::Embed, None))
    }
}

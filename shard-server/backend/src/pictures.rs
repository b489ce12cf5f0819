//! The operations that a model which takes pictures needs beyond those of one which makes images.

use crate::{Result, Tensors};

pub trait PictureOperations: Tensors {
    /// Turns column `i` of each query and key in `qkv`, `[rows, 3, heads, head_dim]`, with column `i + head_dim / 2`.
    /// `turns`, `[rows, head_dim]`, has the cosine in the first of those places and the sine in the second.
    fn rotate_halves(&mut self, qkv: &mut Self::Buffer, turns: &Self::Buffer) -> Result<()>;
    /// Puts runs of rows side by side, as many as fill a row of `out`, and selects the rows that this makes.
    fn join_rows(&mut self, input: &Self::Buffer, out: &mut Self::Buffer) -> Result<()>;
    /// Writes the mean of each `run` of rows, and selects those. Both buffers hold sums.
    fn average_rows(&mut self, input: &Self::Buffer, run: usize, out: &mut Self::Buffer) -> Result<()>;
    /// Replaces the rows of `sums` that [`crate::Batch::embedded`] lists by those of `embeddings`, which holds
    /// operands. Or it may `add` to them.
    fn embed_rows(&mut self, embeddings: &Self::Buffer, add: bool, sums: &mut Self::Buffer) -> Result<()>;
}

//! LoRA adapters on a device. A matrix has slots, and each row of a batch may name one.
//!
//! A row's input is first shrunk by the slot's A. That is then expanded by its B, and added to the row's sums before the
//! bias and the activation. Neither reads another row, so no batch changes a bit. Both are held as `f16`, scaled by a
//! power of two to the top of its range, and every back end lays them out alike.

use std::ops::Range;

use crate::{Result, Tensors};

/// The most modules whose outputs lie side by side in one matrix, as queries, keys and values do.
pub const MAX_MODULES: usize = 3;
/// The columns of B that are stored together.
pub const STRIP: usize = 16;
/// Ranks are padded with zeros to a multiple of this.
pub const RANK_STEP: usize = 4;
/// Widths are padded with zeros to a multiple of this, which covers every back end's own padding.
const PADDING: usize = 32;

pub trait Adapters: Tensors {
    /// Gives `matrix` so many empty slots. [`crate::Operations::linear`] then applies those that
    /// [`crate::Batch::adapters`] names.
    fn make_adaptable(&mut self, matrix: &mut Self::Matrix, layout: AdapterLayout, slots: usize) -> Result<()>;
    /// Fills a slot of every adaptable matrix, in the order in which they were made so. Steps that have begun still see
    /// what it held.
    fn write_adapter(&mut self, slot: usize, matrices: &[LowRank]) -> Result<()>;
}

/// Where a slot of one matrix has its values: A as `[module, rank, input]`, and then B as `[strip, rank, STRIP]`.
///
/// A strip is one module's part of a block of `STRIP` columns, so a block in which two modules meet has two.
#[derive(Clone)]
pub struct AdapterLayout {
    /// The highest that a slot takes, padded.
    pub max_rank: usize,
    pub modules: usize,
    pub input_stride: usize,
    /// In a gated matrix, the column at which the up projection starts.
    pub first_up: usize,
    /// For each block its first strip, and then the number of strips.
    pub first_strips: Vec<u32>,
    pub strip_modules: Vec<u32>,
    /// For each part of the matrix, its module and its first column.
    pub parts: Vec<(usize, usize)>,
}

/// One adapter's part of one matrix.
#[derive(Default)]
pub struct LowRank {
    pub shape: LowRankShape,
    pub values: Vec<u16>,
}

#[derive(Clone, Copy, Default)]
pub struct LowRankShape {
    /// What the values are laid out for: the highest of `ranks`.
    pub rank: usize,
    /// Each is padded, and is 0 for a module that the adapter leaves alone.
    pub ranks: [usize; MAX_MODULES],
    /// What multiplies a module's shrunk input.
    pub factors: [f32; MAX_MODULES],
}

impl AdapterLayout {
    /// Each of `parts` is a module, and how many of its outputs come next. A `gated` matrix has two.
    pub fn new(inputs: usize, parts: &[(usize, usize)], gated: bool, max_rank: usize) -> Self {
        let (mut column, mut blocks, mut placed) = (0, Vec::<Vec<u32>>::new(), Vec::new());
        for &(module, count) in parts {
            let end = column + count;
            blocks.resize(end.next_multiple_of(PADDING) / STRIP, Vec::new());
            for block in blocks[column / STRIP..end.div_ceil(STRIP)].iter_mut() {
                if !block.contains(&(module as u32)) {
                    block.push(module as u32);
                }
            }
            placed.push((module, column));
            column = if gated { end.next_multiple_of(PADDING) } else { end };
        }
        let modules = parts.iter().map(|part| part.0 + 1).max().unwrap_or(0);
        assert!(modules <= MAX_MODULES);
        let ends = blocks.iter().scan(0, |strips, block| {
            *strips += block.len() as u32;
            Some(*strips)
        });
        Self {
            max_rank: max_rank.next_multiple_of(RANK_STEP),
            modules,
            input_stride: inputs.next_multiple_of(PADDING),
            first_up: if gated { placed[1].1 } else { 0 },
            first_strips: [0].into_iter().chain(ends).collect(),
            strip_modules: blocks.concat(),
            parts: placed,
        }
    }

    /// Those that cover `column`.
    #[inline(always)]
    pub fn strips(&self, column: usize) -> Range<usize> {
        self.first_strips[column / STRIP] as usize..self.first_strips[column / STRIP + 1] as usize
    }

    /// Where a module's A starts, among values of this rank.
    #[inline(always)]
    pub fn a_offset(&self, rank: usize, module: usize) -> usize {
        rank * module * self.input_stride
    }

    /// The same for a strip of B.
    #[inline(always)]
    pub fn b_offset(&self, rank: usize, strip: usize) -> usize {
        rank * (self.modules * self.input_stride + strip * STRIP)
    }

    /// How many values an adapter of this rank has.
    pub fn values(&self, rank: usize) -> usize {
        self.b_offset(rank, self.strip_modules.len())
    }

    /// The width of a row's shrunk input, `[module, max_rank]`, in any matrix.
    pub fn shrunk_width(&self) -> usize {
        MAX_MODULES * self.max_rank
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_block_has_a_strip_for_each_module_in_it() {
        let mixed = AdapterLayout::new(40, &[(0, 10), (0, 10), (1, 6), (2, 7)], false, 5);
        assert_eq!((&mixed.first_strips[..], &mixed.strip_modules[..]), (&[0, 1, 4, 5, 5][..], &[0, 0, 1, 2, 2][..]));
        assert_eq!(mixed.values(mixed.max_rank), 8 * (3 * 64 + 5 * STRIP));
        let gated = AdapterLayout::new(32, &[(0, 10), (1, 10)], true, 4);
        assert_eq!((gated.first_up, gated.strips(16), gated.strips(32)), (32, 1..1, 1..2));
    }
}

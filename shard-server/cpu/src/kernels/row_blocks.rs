//! The rows of a product, in blocks that each meet one matrix. A dense product has one matrix, and a grouped one many.

use std::ops::Range;

use super::{matrix::Matrix, packed::Packed};

#[derive(Clone)]
pub struct RowBlock {
    pub matrix: usize,
    pub rows: Range<usize>,
}

/// Blocks that cover the rows in order, and matrices that are alike in shape and in kind.
#[derive(Clone, Copy)]
pub struct RowBlocks<'a> {
    pub blocks: &'a [RowBlock],
    pub matrices: &'a [Matrix],
    /// The panels that a task takes together.
    pub task_panels: usize,
}

impl<'a> RowBlocks<'a> {
    #[inline(always)]
    pub fn of_row(self, row: usize) -> &'a RowBlock {
        &self.blocks[self.blocks.partition_point(|block| block.rows.end <= row)]
    }

    /// The weights that a row meets, if they are packed. Act-order gives each matrix an order of inputs of its own.
    #[inline(always)]
    pub fn packed(self, row: usize) -> Option<&'a Packed> {
        self.matrices[self.of_row(row).matrix].panels.packed()
    }

    /// They go through a block's panels in order, so that a thread's run of them reads weights as one stream.
    pub fn tasks(self) -> usize {
        self.blocks.len() * self.matrices[0].panel_count.div_ceil(self.task_panels)
    }

    /// A task's rows, matrix and panels.
    #[inline(always)]
    pub fn task(self, task: usize) -> (Range<usize>, &'a Matrix, Range<usize>) {
        let panels = self.matrices[0].panel_count;
        let tasks = panels.div_ceil(self.task_panels);
        let (block, first) = (&self.blocks[task / tasks], task % tasks * self.task_panels);
        (block.rows.clone(), &self.matrices[block.matrix], first..panels.min(first + self.task_panels))
    }
}

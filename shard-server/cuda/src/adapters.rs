//! The slots for LoRA adapters, and the launch that shrinks a product's input. kernels/adapters.cuh has the rest.
//!
//! Each row's slot and each slot's shape are in tables, so one graph serves every mixture of adapters.

use std::sync::Arc;

use shardfleet_backend::{AdapterLayout, Batch, LowRank, Result};

use crate::{
    buffer::Buffer,
    ffi::{
        driver::{Context, Kernel, Module},
        memory::Array,
    },
    params::{Half, NONE, RANK_STEP, SHRINK_THREADS, ShrinkParams, SlotShape, Slots},
    step::Step,
    upload::{STAGING_BYTES, Uploader},
};

/// The slots of one matrix.
struct MatrixSlots {
    layout: AdapterLayout,
    shapes: Array<SlotShape>,
    values: Array<Half>,
    first_strips: Array<u32>,
    strip_modules: Array<u32>,
}

pub struct AdapterSlots {
    shrink_rows: Kernel<ShrinkParams>,
    matrices: Vec<MatrixSlots>,
    shrunk: Array<f32>,
    /// The slot of each row of the step, and of each that its last layer keeps.
    row_slots: [Array<u32>; 2],
    /// Room in which to make those.
    words: Vec<u32>,
    /// Whether any row of the step has an adapter.
    pub are_used: bool,
}

impl AdapterSlots {
    pub fn new(context: &Arc<Context>, module: &Module) -> Result<Self> {
        Ok(Self {
            shrink_rows: module.kernel("shrink_rows", SHRINK_THREADS, 4 * RANK_STEP * SHRINK_THREADS / 32)?,
            matrices: Vec::new(),
            shrunk: Array::unset(context, 0)?,
            row_slots: [Array::unset(context, 0)?, Array::unset(context, 0)?],
            words: Vec::new(),
            are_used: false,
        })
    }

    /// Gives the matrix its index.
    pub fn add_matrix(
        &mut self,
        (context, uploader): (&Arc<Context>, &mut Uploader),
        layout: AdapterLayout,
        slots: usize,
        rows: usize,
    ) -> Result<usize> {
        self.shrunk.make_room(rows * layout.shrunk_width())?;
        self.row_slots.iter_mut().try_for_each(|table| table.make_room(rows))?;
        self.words.reserve(rows);
        self.matrices.push(MatrixSlots {
            shapes: Array::zeros(context, slots)?,
            values: Array::unset(context, slots * layout.values(layout.max_rank))?,
            first_strips: uploader.table(context, &layout.first_strips)?,
            strip_modules: uploader.table(context, &layout.strip_modules)?,
            layout,
        });
        Ok(self.matrices.len() - 1)
    }

    pub fn write(&self, uploader: &mut Uploader, slot: usize, matrices: &[LowRank]) -> Result<()> {
        assert_eq!(matrices.len(), self.matrices.len());
        for (slots @ MatrixSlots { layout, .. }, LowRank { shape, values }) in self.matrices.iter().zip(matrices) {
            let mut target = slots.values.range(slot * layout.values(layout.max_rank), values.len()).cast();
            for run in bytemuck::cast_slice::<_, u8>(values).chunks(STAGING_BYTES) {
                uploader.stream(target, run.len(), |bytes| bytes.copy_from_slice(run))?;
                target = target.add(run.len());
            }
            let ranks = shape.ranks.map(|rank| rank as u32);
            uploader.write(
                &slots.shapes,
                slot,
                &[SlotShape { rank: shape.rank as u32, ranks, factors: shape.factors }],
            );
        }
        Ok(())
    }

    /// Fills the tables for a step that has begun.
    pub fn plan(&mut self, uploader: &mut Uploader, batch: &Batch, step: &Step) {
        self.are_used = !batch.adapters.is_empty();
        for (table, rows, is_kept) in [(0, Some(step.rows), false), (1, step.kept, true)] {
            let Some(rows) = rows.filter(|_| self.are_used) else { continue };
            self.words.clear();
            for (span, slot) in batch.spans.iter().zip(&batch.adapters) {
                let count = if is_kept { span.outputs } else { span.count };
                self.words.extend(std::iter::repeat_n(slot.map_or(NONE, |slot| slot as u32), count));
            }
            self.words.resize(rows, NONE);
            uploader.write(&self.row_slots[table], 0, &self.words);
        }
    }

    /// Queues the first half of the work for the matrix of this index, and gives what its product needs for the second.
    pub fn shrink(&self, matrix: Option<usize>, step: &Step, input: &Buffer) -> Result<Slots> {
        let Some(index) = matrix.filter(|_| self.are_used && step.rows > 0) else { return Ok(Slots::UNUSED) };
        let MatrixSlots { layout, shapes, values, first_strips, strip_modules } = &self.matrices[index];
        assert!(input.stride <= layout.input_stride);
        let slots = Slots {
            of_rows: self.row_slots[usize::from(step.has_dropped_rows)].range(0, step.rows),
            shapes: shapes.ptr(),
            values: values.ptr(),
            first_strips: first_strips.ptr(),
            strip_modules: strip_modules.ptr(),
            shrunk: self.shrunk.range(0, step.rows * layout.shrunk_width()),
            slot_values: layout.values(layout.max_rank) as u32,
            max_rank: layout.max_rank as u32,
            modules: layout.modules as u32,
            input_stride: layout.input_stride as u32,
            first_up: layout.first_up as u32,
        };
        let params = ShrinkParams { slots, input: input.halves(step.rows), stride: input.stride as u32 };
        let steps = layout.modules * layout.max_rank / RANK_STEP as usize;
        self.shrink_rows.launch([step.rows, steps], params).map(|()| slots)
    }
}

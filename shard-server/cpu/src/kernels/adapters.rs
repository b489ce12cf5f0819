//! LoRA: shrinking each row's input by its adapter's A, and expanding that by its B as a product's sums are stored.

use std::ops::Range;

use shardfleet_backend::{AdapterLayout, LowRank, LowRankShape, RANK_STEP, Result, STRIP, Span};

use super::{
    pool::{Disjoint, Pool},
    simd::{Isa, Simd, vectorised},
};
use crate::{
    buffer::Buffer,
    memory::{Arena, Region},
};

/// The most rows that take turns at a piece of A while it is in the registers.
const TILE_ROWS: usize = 4;
/// How far ahead to ask for A, in values.
const AHEAD: usize = 512;

/// The slots of one matrix.
struct Slots {
    layout: AdapterLayout,
    values: Vec<Region<u16>>,
    shapes: Vec<LowRankShape>,
}

#[derive(Default)]
pub struct AdapterSlots {
    matrices: Vec<Slots>,
    /// `[row, module, max_rank]`.
    shrunk: Option<Region<f32>>,
    /// The slot of each row of the batch. Empty if no row has one.
    row_slots: Vec<Option<usize>>,
    /// The rows that have a slot, as that slot and the row, in order.
    by_slot: Vec<(usize, usize)>,
    /// Runs of those that share a slot.
    tiles: Vec<Range<usize>>,
}

/// What is left to do for one product.
#[derive(Clone, Copy)]
pub struct Expansion<'a> {
    slots: &'a Slots,
    row_slots: &'a [Option<usize>],
    shrunk: &'a [f32],
}

impl AdapterSlots {
    /// Gives the matrix its index.
    pub fn add_matrix(&mut self, arena: &mut Arena, layout: AdapterLayout, slots: usize, rows: usize) -> Result<usize> {
        if self.shrunk.is_none() {
            self.shrunk = Some(arena.resident_zeros(rows * layout.shrunk_width())?);
            (self.row_slots, self.by_slot) = (Vec::with_capacity(rows), Vec::with_capacity(rows));
            self.tiles = Vec::with_capacity(rows);
        }
        let values = (0..slots).map(|_| arena.resident_zeros(layout.values(layout.max_rank))).collect::<Result<_>>()?;
        self.matrices.push(Slots { layout, values, shapes: vec![LowRankShape::default(); slots] });
        Ok(self.matrices.len() - 1)
    }

    pub fn write(&mut self, pool: &mut Pool, slot: usize, matrices: &[LowRank]) {
        assert_eq!(matrices.len(), self.matrices.len());
        pool.run_each(&mut self.matrices, |index, slots, _| {
            let LowRank { shape, values } = &matrices[index];
            slots.values[slot][..values.len()].copy_from_slice(values);
            slots.shapes[slot] = *shape;
        });
    }

    /// Notes which rows the products that follow have. `slots` is empty, or has an entry for each span.
    pub fn plan(&mut self, isa: Isa, spans: &[Span], slots: &[Option<usize>]) {
        self.row_slots.clear();
        self.row_slots.extend(spans.iter().zip(slots).flat_map(|(span, &slot)| std::iter::repeat_n(slot, span.count)));
        self.by_slot.clear();
        self.by_slot.extend(self.row_slots.iter().enumerate().filter_map(|(row, slot)| Some(((*slot)?, row))));
        self.by_slot.sort_unstable();
        self.tiles.clear();
        let (height, mut first) = (vectorised!(isa, |simd| tile_rows(simd)), 0);
        for tile in self.by_slot.chunk_by(|a, b| a.0 == b.0).flat_map(|same| same.chunks(height)) {
            self.tiles.push(first..first + tile.len());
            first += tile.len();
        }
    }

    /// Gives none if no row has an adapter for this matrix.
    pub fn shrink(&mut self, (isa, pool): (Isa, &mut Pool), matrix: usize, input: &Buffer) -> Option<Expansion<'_>> {
        let Self { matrices, shrunk, row_slots, by_slot, tiles } = self;
        let (slots @ Slots { layout, .. }, shrunk) = (&matrices[matrix], shrunk.as_mut()?);
        tiles.iter().find(|tile| slots.shapes[by_slot[tile.start].0].rank > 0)?;
        assert!(row_slots.len() == input.rows() && layout.input_stride == input.stride());
        let out = Disjoint::new(shrunk);
        pool.run(tiles.len() * layout.modules, |task, _| {
            let (rows, module) = (&by_slot[tiles[task / layout.modules].clone()], task % layout.modules);
            let (shape, values) = (&slots.shapes[rows[0].0], &slots.values[rows[0].0]);
            let a = &values[layout.a_offset(shape.rank, module)..][..shape.ranks[module] * input.stride()];
            for (step, a) in a.chunks_exact(RANK_STEP * input.stride()).enumerate() {
                let sums = vectorised!(isa, |simd| match rows.len() {
                    1 => dot::<_, 1>(simd, input, rows, a),
                    2 => dot::<_, 2>(simd, input, rows, a),
                    _ => dot::<_, TILE_ROWS>(simd, input, rows, a),
                });
                for (&(_, row), sums) in rows.iter().zip(sums) {
                    let first = row * layout.shrunk_width() + module * layout.max_rank + step * RANK_STEP;
                    // SAFETY: each module of each row belongs to one task.
                    unsafe { out.part(first, RANK_STEP) }.copy_from_slice(&sums.map(|sum| sum * shape.factors[module]));
                }
            }
        });
        Some(Expansion { slots, row_slots, shrunk })
    }
}

/// The sums of a tile take half of the registers.
#[inline(always)]
fn tile_rows<S: Simd>(_: S) -> usize {
    (S::REGISTERS / 2 / RANK_STEP).clamp(1, TILE_ROWS)
}

/// The dot product of each of at most `ROWS` rows with each of the `RANK_STEP` rows of `a`.
#[inline(always)]
fn dot<S: Simd, const ROWS: usize>(
    simd: S,
    input: &Buffer,
    rows: &[(usize, usize)],
    a: &[u16],
) -> [[f32; RANK_STEP]; TILE_ROWS] {
    let (depth, mut sums) = (input.stride(), [[simd.splat(0.0); RANK_STEP]; ROWS]);
    assert!(a.len() == RANK_STEP * depth && rows.len() <= ROWS);
    let mut inputs = [input.row(rows[0].1).as_ptr(); ROWS];
    inputs.iter_mut().zip(rows).for_each(|(start, &(_, row))| *start = input.row(row).as_ptr());
    for column in (0..depth).step_by(S::LANES) {
        // The next rows of A follow these, and are asked for at the rate at which these are used.
        for line in (0..RANK_STEP * S::LANES).step_by(32) {
            simd.prefetch(a.as_ptr().wrapping_add(a.len().max(AHEAD) + RANK_STEP * column + line).cast());
        }
        for rank in 0..RANK_STEP {
            // SAFETY: by the assertion each row of `a` has `depth` values, as each input has, and vectors divide that.
            unsafe {
                let weights = simd.read_f16(a.as_ptr().add(rank * depth + column));
                for row in 0..ROWS {
                    sums[row][rank] = simd.mul_add(simd.read(inputs[row].add(column)), weights, sums[row][rank]);
                }
            }
        }
    }
    let mut totals = [[0.0; RANK_STEP]; TILE_ROWS];
    for row in 0..ROWS {
        for rank in 0..RANK_STEP {
            totals[row][rank] = simd.sum(sums[row][rank]);
        }
    }
    totals
}

impl Expansion<'_> {
    /// The columns of a panel's two vectors.
    #[inline(always)]
    pub fn columns<S: Simd>(&self, panel: usize) -> [usize; 2] {
        match self.slots.layout.first_up {
            0 => [2 * panel * S::LANES, (2 * panel + 1) * S::LANES],
            first_up => [panel * S::LANES, first_up + panel * S::LANES],
        }
    }

    /// Asks for the parts of B that these rows will need, while their products run.
    #[inline(always)]
    pub fn prefetch<S: Simd>(&self, simd: S, rows: Range<usize>, panel: usize) {
        let Slots { layout, values, shapes } = self.slots;
        for slot in self.row_slots[rows].chunk_by(|a, b| a == b).filter_map(|same| same[0]) {
            let rank = shapes[slot].rank;
            for strips in self.columns::<S>(panel).map(|column| layout.strips(column)) {
                for at in (layout.b_offset(rank, strips.start)..layout.b_offset(rank, strips.end)).step_by(32) {
                    simd.prefetch_far(values[slot].as_ptr().wrapping_add(at).cast());
                }
            }
        }
    }

    /// Adds what the row's adapter gives to the vector of sums that starts at `column`.
    #[inline(always)]
    pub fn add<S: Simd>(&self, simd: S, row: usize, column: usize, mut sums: S::Floats) -> S::Floats {
        let (Some(slot), Slots { layout, values, shapes }) = (self.row_slots[row], self.slots) else { return sums };
        for strip in layout.strips(column) {
            let (shape, module) = (&shapes[slot], layout.strip_modules[strip] as usize);
            let shrunk = &self.shrunk[row * layout.shrunk_width() + module * layout.max_rank..][..shape.ranks[module]];
            let b = &values[slot][layout.b_offset(shape.rank, strip)..][..shrunk.len() * STRIP];
            let mut parts = [simd.splat(0.0); RANK_STEP];
            for (shrunk, b) in shrunk.as_chunks::<RANK_STEP>().0.iter().zip(b.as_chunks::<{ RANK_STEP * STRIP }>().0) {
                for rank in 0..RANK_STEP {
                    // SAFETY: vectors divide a strip, so the one at `column` ends within its line of `b`.
                    let weights = unsafe { simd.read_f16(b.as_ptr().add(rank * STRIP + column % STRIP)) };
                    parts[rank] = simd.mul_add(simd.splat(shrunk[rank]), weights, parts[rank]);
                }
            }
            sums = simd.add(sums, simd.add(simd.add(parts[0], parts[1]), simd.add(parts[2], parts[3])));
        }
        sums
    }
}

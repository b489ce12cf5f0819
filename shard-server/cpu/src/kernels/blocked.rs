//! Products of many rows with 16-bit or 8-bit weights.
//!
//! A slab of weights is expanded once and stays in the first cache while every row of a block passes it. So each weight
//! comes from memory once for the whole block, however wide the matrix is. With AVX-512 a tile spans two panels, which
//! takes the fewest loads for each product.

use std::{mem::MaybeUninit, ops::Range};

use shardfleet_backend::ROTATED_GROUP;

use super::{
    compact,
    matrix::{CHUNK, Matrix, Panels},
    output::Output,
    packed::{Grids, Packed, RUN},
    rotated::{Groups, InputGroup},
    scratch::FixedInput,
    simd::Simd,
    tile::with_rows,
};
use crate::buffer::padded;

/// Enough rows that expanding costs little, and few enough that their totals stay in the second cache.
pub const BLOCK_ROWS: usize = 256;
const MOST_PANELS: usize = 2;
/// A line is two vectors: a panel's weights for the inputs that one lane holds.
const SLAB_LINES: usize = CHUNK / 2;
/// The lines that the inner loop takes at once. They divide every group.
const STEP: usize = 4;
const MOST_GROUPS: usize = SLAB_LINES / (RUN / 2);

/// The lines of one panel that are summed as integers, and then scaled.
#[derive(Clone, Copy)]
pub struct Group<S: Simd> {
    lines: *const [S::Ints; 2],
    scales: [S::Floats; 2],
    zeros: [S::Ints; 2],
}

/// Where a group's lines go if they have to be expanded.
type Room<S> = [MaybeUninit<[<S as Simd>::Ints; 2]>];

/// A rounded input, and the weights that go with it.
pub trait Input: Copy {
    /// The rows of a tile in one group.
    type Tile: Copy;
    /// From one row's values to the next's.
    const ROW_BYTES: usize;
    /// The lines in every group, if that is known beforehand.
    const GROUP_LINES: Option<usize>;

    /// The lines in a panel, and in each of its groups but the last.
    fn lines(matrix: &Matrix) -> [usize; 2];
    /// Expands a group into `room`, or else points to it. Either way it has as many lines as `room`.
    fn weights<S: Simd>(simd: S, matrix: &Matrix, panel: usize, group: usize, room: &mut Room<S>) -> Group<S>;
    /// With the address of the first row's values, which are four bytes for each line.
    fn tile<const ROWS: usize>(self, first_row: usize, group: usize, group_lines: usize) -> (Self::Tile, *const u8);
    /// What the zero points take from a row's sum.
    fn start<S: Simd>(simd: S, tile: Self::Tile, row: usize, zeros: S::Ints) -> S::Ints;
    fn add<S: Simd>(simd: S, sum: S::Ints, weights: S::Ints, inputs: S::Ints) -> S::Ints;
    fn scale(tile: Self::Tile, row: usize) -> f32;
}

/// One task.
pub struct Block<'a> {
    pub matrix: &'a Matrix,
    pub rows: Range<usize>,
    pub panels: Range<usize>,
    pub out: &'a Output<'a>,
}

/// The groups that are in the first cache together.
struct Slab<'a, S: Simd> {
    groups: &'a [[Group<S>; MOST_PANELS]],
    first_group: usize,
    group_lines: usize,
    lines: usize,
    is_last: bool,
}

/// The next slab as it is stored, to be asked for evenly while this one is used.
#[derive(Clone, Copy)]
struct Ahead {
    from: *const u8,
    step: usize,
    panel_bytes: usize,
}

impl Block<'_> {
    #[inline(always)]
    pub fn multiply<S: Simd, I: Input>(&self, simd: S, input: I) {
        let (tile_rows, [lines, group_lines]) = (S::TILE_ROWS / S::TILE_PANELS, I::lines(self.matrix));
        let (whole_tiles, rest) = (self.rows.len() / tile_rows, self.rows.len() % tile_rows);
        let mut totals = [[MaybeUninit::uninit(); BLOCK_ROWS]; MOST_PANELS];
        for totals in &mut totals[..S::TILE_PANELS] {
            totals[..self.rows.len()].fill(MaybeUninit::new([simd.splat(0.0); 2]));
        }
        let [first, second] = &mut totals;
        // SAFETY: the loop above wrote these.
        let mut totals = unsafe {
            [
                first[..self.rows.len()].assume_init_mut(),
                second[..self.rows.len() * (S::TILE_PANELS - 1)].assume_init_mut(),
            ]
        };
        let mut rooms = [[MaybeUninit::uninit(); SLAB_LINES]; MOST_PANELS];
        let unused = Group { lines: std::ptr::null(), scales: [simd.splat(0.0); 2], zeros: [simd.zero_ints(); 2] };
        let mut groups = [[unused; MOST_PANELS]; MOST_GROUPS];
        let stored = self.matrix.stored(self.panels.start);
        let panel_bytes = stored.end.addr() - stored.start.addr();
        for first_line in (0..lines).step_by(SLAB_LINES) {
            let (first_group, count) = (first_line / group_lines, SLAB_LINES.min(lines - first_line));
            for (part, room) in rooms[..S::TILE_PANELS].iter_mut().enumerate() {
                // A last panel that has no partner is multiplied twice.
                let panel = (self.panels.start + part).min(self.panels.end - 1);
                for (group, room) in room[..count].chunks_mut(group_lines).enumerate() {
                    groups[group][part] = I::weights(simd, self.matrix, panel, first_group + group, room);
                }
            }
            let (groups, is_last) = (&groups[..count.div_ceil(group_lines)], first_line + count == lines);
            let slab = Slab { groups, first_group, group_lines, lines: count, is_last };
            let next = if is_last { S::TILE_PANELS * panel_bytes } else { panel_bytes * (first_line + count) / lines };
            let step = (panel_bytes * SLAB_LINES).div_ceil(lines * self.rows.len().div_ceil(tile_rows) * count / STEP);
            let mut ahead = Ahead { from: stored.start.wrapping_add(next), step, panel_bytes };
            for (first, tiles, rows) in [(0, whole_tiles, tile_rows), (whole_tiles * tile_rows, rest.min(1), rest)] {
                if tiles > 0 {
                    with_rows!(simd: S, rows, at most S::TILE_ROWS / S::TILE_PANELS, |ROWS| {
                        ahead = self.tiles::<S, I, ROWS>(simd, (input, first, tiles), &slab, &mut totals, ahead);
                    });
                }
            }
        }
    }

    /// Adds a slab's products to the `totals` of `count` tiles, from row `first` of the block.
    #[inline(always)]
    fn tiles<S: Simd, I: Input, const ROWS: usize>(
        &self,
        simd: S,
        (input, first, count): (I, usize, usize),
        slab: &Slab<'_, S>,
        totals: &mut [&mut [[S::Floats; 2]]; MOST_PANELS],
        mut ahead: Ahead,
    ) -> Ahead {
        for first in (first..).step_by(ROWS).take(count) {
            let row = self.rows.start + first;
            // Outputs are written between tiles, so that the arithmetic hides their wait for memory.
            if slab.is_last {
                for panel in self.panels.clone() {
                    self.out.prefetch(simd, row..row + ROWS, panel);
                }
            }
            for (index, group) in slab.groups.iter().enumerate() {
                let lines = I::GROUP_LINES.unwrap_or(slab.group_lines.min(slab.lines - index * slab.group_lines));
                let (tile, values) = input.tile::<ROWS>(row, slab.first_group + index, slab.group_lines);
                let sums = sum::<S, I, ROWS>(simd, (tile, values), (group, lines), &mut ahead);
                for part in 0..S::TILE_PANELS {
                    let totals = &mut totals[part][first..][..ROWS];
                    for row in 0..ROWS {
                        for half in 0..2 {
                            let scale = simd.mul(group[part].scales[half], simd.splat(I::scale(tile, row)));
                            let sum = simd.to_floats(sums[row][part][half]);
                            totals[row][half] = simd.mul_add(sum, scale, totals[row][half]);
                        }
                    }
                }
            }
            if slab.is_last {
                for (panel, totals) in self.panels.clone().zip(totals.iter()) {
                    self.out.store(simd, &totals[first..][..ROWS], row, panel);
                }
            }
        }
        ahead
    }
}

/// A tile's exact sums over one group.
#[inline(always)]
fn sum<S: Simd, I: Input, const ROWS: usize>(
    simd: S,
    (tile, values): (I::Tile, *const u8),
    (group, lines): (&[Group<S>; MOST_PANELS], usize),
    ahead: &mut Ahead,
) -> [[[S::Ints; 2]; MOST_PANELS]; ROWS] {
    let mut sums = [[[simd.zero_ints(); 2]; MOST_PANELS]; ROWS];
    for row in 0..ROWS {
        for part in 0..S::TILE_PANELS {
            for half in 0..2 {
                sums[row][part][half] = I::start(simd, tile, row, group[part].zeros[half]);
            }
        }
    }
    for step in 0..lines / STEP {
        for part in 0..S::TILE_PANELS {
            simd.prefetch_far(ahead.from.wrapping_add(part * ahead.panel_bytes));
        }
        ahead.from = ahead.from.wrapping_add(ahead.step);
        // The next tile's inputs.
        for line in [2 * step, 2 * step + 1] {
            simd.prefetch(values.wrapping_add(ROWS * I::ROW_BYTES + 64 * line));
        }
        for line in STEP * step..STEP * step + STEP {
            // SAFETY: the group has `lines` lines, and each row of the tile four bytes for each.
            unsafe {
                let mut weights = [[simd.zero_ints(); 2]; MOST_PANELS];
                for part in 0..S::TILE_PANELS {
                    weights[part] = group[part].lines.add(line).read_unaligned();
                }
                for row in 0..ROWS {
                    let inputs = simd.splat_pair(values.add(row * I::ROW_BYTES + 4 * line).cast());
                    for part in 0..S::TILE_PANELS {
                        for half in 0..2 {
                            sums[row][part][half] = I::add(simd, sums[row][part][half], weights[part][half], inputs);
                        }
                    }
                }
            }
        }
    }
    sums
}

#[inline(always)]
fn packed(matrix: &Matrix) -> &Packed {
    matrix.panels.packed().expect("the matrices of a product are stored alike")
}

/// 16-bit inputs, by 16-bit or 8-bit weights.
impl<'a> Input for &'a FixedInput {
    type Tile = &'a [f32];
    const ROW_BYTES: usize = 2 * CHUNK;
    const GROUP_LINES: Option<usize> = None;

    #[inline(always)]
    fn lines(matrix: &Matrix) -> [usize; 2] {
        match matrix.panels.packed() {
            Some(packed) => [packed.layout.columns() / 2, packed.layout.group_size / 2],
            None => [padded(matrix.inputs) / 2, CHUNK / 2],
        }
    }

    #[inline(always)]
    fn weights<S: Simd>(simd: S, matrix: &Matrix, panel: usize, group: usize, room: &mut Room<S>) -> Group<S> {
        let (width, zeros) = (2 * S::LANES, [simd.zero_ints(); 2]);
        let Panels::Fixed(panels) = &matrix.panels else {
            let bytes = packed(matrix).group(panel, group);
            let (grids, lines) = (Grids::read(simd, bytes), &bytes[4 * width..][..room.len() * 2 * width]);
            for (line, room) in lines.chunks_exact(2 * width).zip(&mut *room) {
                room.write(grids.widen(simd, line));
            }
            return Group { lines: room.as_ptr().cast(), scales: grids.scales, zeros };
        };
        let (scales, first, len) = (&panels.scales[panel * width..], group * CHUNK * width, room.len() * 2 * width);
        let scales = [simd.load(scales), simd.load(&scales[S::LANES..])];
        if !(S::READS_COMPACT && panels.is_compact) {
            return Group { lines: panels.panel(panel)[first..][..len].as_ptr().cast(), scales, zeros };
        }
        let words = &panels.panel(panel)[compact::len(first)..][..compact::len(len)];
        for (words, room) in words.chunks_exact(3 * width).zip(room.chunks_exact_mut(2)) {
            // SAFETY: `words` is three vectors.
            let [a, b, c, d] = unsafe { simd.read_compact(words.as_ptr()) };
            room[0].write([a, b]);
            room[1].write([c, d]);
        }
        Group { lines: room.as_ptr().cast(), scales, zeros }
    }

    #[inline(always)]
    fn tile<const ROWS: usize>(self, first_row: usize, group: usize, group_lines: usize) -> (Self::Tile, *const u8) {
        let (values, scales) = FixedInput::tile::<ROWS>(self, first_row, group * 2 * group_lines);
        (scales, values.cast())
    }

    #[inline(always)]
    fn start<S: Simd>(simd: S, _: Self::Tile, _: usize, _: S::Ints) -> S::Ints {
        simd.zero_ints()
    }

    #[inline(always)]
    fn add<S: Simd>(simd: S, sum: S::Ints, weights: S::Ints, inputs: S::Ints) -> S::Ints {
        simd.dot_pairs(sum, inputs, weights)
    }

    #[inline(always)]
    fn scale(tile: Self::Tile, row: usize) -> f32 {
        tile[row]
    }
}

/// Rotated 8-bit inputs and weights.
impl<'a> Input for Groups<'a> {
    type Tile = &'a [InputGroup];
    const ROW_BYTES: usize = size_of::<InputGroup>();
    const GROUP_LINES: Option<usize> = Some(ROTATED_GROUP / 4);

    #[inline(always)]
    fn lines(matrix: &Matrix) -> [usize; 2] {
        [packed(matrix).layout.columns() / 4, ROTATED_GROUP / 4]
    }

    #[inline(always)]
    fn weights<S: Simd>(simd: S, matrix: &Matrix, panel: usize, group: usize, room: &mut Room<S>) -> Group<S> {
        let lines =
            packed(matrix).group(panel, group)[..(1 + room.len()) * 8 * S::LANES].as_ptr().cast::<[S::Ints; 2]>();
        // SAFETY: the slicing checks that there is a line of grids before those of codes.
        let [low, high] = unsafe { lines.read_unaligned() };
        Group {
            lines: lines.wrapping_add(1),
            scales: [simd.reinterpret(simd.mask(low, !0xff)), simd.reinterpret(simd.mask(high, !0xff))],
            zeros: [simd.mask(low, 0xff), simd.mask(high, 0xff)],
        }
    }

    #[inline(always)]
    fn tile<const ROWS: usize>(self, first_row: usize, group: usize, _: usize) -> (Self::Tile, *const u8) {
        let tile = Groups::tile::<ROWS>(self, first_row, group);
        (tile, tile.as_ptr().cast())
    }

    #[inline(always)]
    fn start<S: Simd>(simd: S, tile: Self::Tile, row: usize, zeros: S::Ints) -> S::Ints {
        // SAFETY: the field is a pair.
        simd.multiply_pairs(unsafe { simd.splat_pair(tile[row].negated_sum.as_ptr()) }, zeros)
    }

    #[inline(always)]
    fn add<S: Simd>(simd: S, sum: S::Ints, weights: S::Ints, inputs: S::Ints) -> S::Ints {
        simd.dot_bytes(sum, weights, inputs)
    }

    #[inline(always)]
    fn scale(tile: Self::Tile, row: usize) -> f32 {
        tile[row].scale
    }
}

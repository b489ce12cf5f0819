//! Matrix products: how one is divided among threads, and which kernel each part takes.
//!
//! A few rows stay in registers while a panel of weights streams past them. For many rows it is the weights that stay,
//! in a [`blocked`] product. Both add the same exact sums in the same order, so the choice changes no bit.

use std::ops::Range;

use super::{
    adapters::Expansion,
    blocked::{self, Block},
    fixed, float,
    fp4::{self, Fp4Panels},
    fp8,
    matrix::{Matrix, Panels},
    nibbles::{self, Runs},
    output::Output,
    pool::{Disjoint, Pool},
    rotated::{self, Groups},
    row_blocks::{RowBlock, RowBlocks},
    scratch::{FixedInput, Scratch},
    simd::{Simd, vectorised},
    tile::{Prefetch, share, with_rows},
};
use crate::buffer::Buffer;

/// The inputs that a task of floats reuses for panel after panel, sized to stay in any L2 cache.
const BLOCK_BYTES: usize = 192 << 10;
/// Fewer rows than this would not hide the reading of a panel behind its arithmetic.
const MIN_BLOCK_ROWS: usize = 48;
/// With fewer tasks than this for each thread, some threads would idle while others finish.
const TASKS_TO_BALANCE: usize = 4;
/// How far ahead to ask for weights that are used only once.
const STREAM_AHEAD_BYTES: usize = 2048;
/// For more tiles than this, 8-bit weights are widened once and not by each tile.
const MOST_WIDENING_TILES: usize = 2;
const RESERVED: &str = "room was reserved when the matrix was loaded";

/// `out = input * transpose(matrix)`.
pub fn linear(pool: &mut Pool, scratch: &mut Scratch, input: &Buffer, matrix: &Matrix, out: &mut Buffer) {
    grouped_linear(pool, scratch, input, (std::slice::from_ref(matrix), &[input.rows()]), out);
}

/// The same with a matrix for each run of rows, which `ends` there. A matrix with no rows is not read.
pub fn grouped_linear(
    pool: &mut Pool,
    scratch: &mut Scratch,
    input: &Buffer,
    groups: (&[Matrix], &[usize]),
    out: &mut Buffer,
) {
    adapted_linear((pool, scratch), input, groups, None, out);
}

/// The same, plus what the rows' `adapters` give.
pub fn adapted_linear(
    (pool, scratch): (&mut Pool, &mut Scratch),
    input: &Buffer,
    (matrices, ends): (&[Matrix], &[usize]),
    adapters: Option<Expansion<'_>>,
    out: &mut Buffer,
) {
    let first = &matrices[0];
    assert!(input.width() == first.inputs && out.width() >= first.outputs && ends.last() == Some(&input.rows()));
    out.set_rows(input.rows());
    let (stride, values) = (out.stride(), Disjoint::new(out.values_mut()));
    let (form, shape) = (Form::of(first), first.isa.shape());

    let can_block = matches!(form, Form::Fixed | Form::Groups);
    let block_rows = match form {
        _ if can_block => {
            let blocks = (TASKS_TO_BALANCE * pool.threads() * shape.tile_panels).div_ceil(first.panel_count);
            input.rows().div_ceil(blocks).clamp(MIN_BLOCK_ROWS, blocked::BLOCK_ROWS)
        }
        Form::Runs => nibbles::BLOCK_ROWS,
        _ => (BLOCK_BYTES / (2 * input.stride())).max(MIN_BLOCK_ROWS),
    };
    let Scratch { fixed, runs, groups, blocks } = scratch;
    blocks.clear();
    for (matrix, (&start, &end)) in [0].iter().chain(ends).zip(ends).enumerate() {
        let count = (end - start).div_ceil(block_rows);
        let rows = (0..count).map(|block| share(end - start, count, block));
        blocks.extend(rows.map(|rows| RowBlock { matrix, rows: start + rows.start..start + rows.end }));
    }
    let widens = form == Form::Fixed && first.panels.packed().is_some();
    let most_streamed = if widens { MOST_WIDENING_TILES * shape.tile_rows } else { MIN_BLOCK_ROWS };
    let is_blocked = |rows: &Range<usize>| can_block && rows.len() > most_streamed;
    let task_panels = if blocks.iter().any(|block| is_blocked(&block.rows)) { shape.tile_panels } else { 1 };
    let blocks = RowBlocks { blocks, matrices, task_panels };

    let input = match form {
        Form::Float => Input::Float(input),
        Form::Fixed => Input::Fixed(fixed.as_mut().expect(RESERVED).fill(first.isa, pool, input, blocks)),
        Form::Groups => Input::Groups(rotated::round_input(pool, blocks, input, groups.as_mut().expect(RESERVED))),
        Form::Runs => Input::Runs(nibbles::round_input(pool, blocks, input, runs.as_mut().expect(RESERVED))),
    };
    pool.run(blocks.tasks(), |task, _| {
        let (rows, matrix, panels) = blocks.task(task);
        let out = &Output::new(matrix, (&values, stride, adapters));
        if is_blocked(&rows) {
            let block = Block { matrix, rows, panels, out };
            match input {
                Input::Fixed(input) => vectorised!(matrix.isa, |simd| block.multiply(simd, input)),
                Input::Groups(input) => vectorised!(matrix.isa, |simd| block.multiply(simd, input)),
                Input::Float(_) | Input::Runs(_) => unreachable!("these are never blocked"),
            }
        } else {
            for panel in panels {
                vectorised!(matrix.isa, |simd| stream(simd, (input, rows.clone()), (matrix, panel), out));
            }
        }
    });
}

/// What a matrix wants its input rounded to.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Form {
    Float,
    Fixed,
    Groups,
    Runs,
}

impl Form {
    fn of(matrix: &Matrix) -> Self {
        match &matrix.panels {
            Panels::Float(_) | Panels::Fp4(_) => Self::Float,
            Panels::Packed(packed) if packed.layout.is_fp8() => Self::Float,
            Panels::Packed(packed) if packed.layout.bits == 4 => Self::Runs,
            Panels::Packed(packed) if packed.layout.rotated => Self::Groups,
            Panels::Packed(_) | Panels::Fixed(_) => Self::Fixed,
        }
    }
}

#[derive(Clone, Copy)]
enum Input<'a> {
    Float(&'a Buffer),
    Fixed(&'a FixedInput),
    Groups(Groups<'a>),
    Runs(Runs<'a>),
}

/// Multiplies a block of rows by one panel, a tile of rows at a time.
#[inline(always)]
fn stream<S: Simd>(
    simd: S,
    (input, block): (Input<'_>, Range<usize>),
    (matrix, index): (&Matrix, usize),
    out: &Output<'_>,
) {
    let (width, parts, stored) = (2 * S::LANES, block.len().div_ceil(S::TILE_ROWS), matrix.stored(index));
    let line_bytes = match (input, &matrix.panels) {
        (Input::Runs(runs), _) => return nibbles::multiply(simd, (runs, block), (matrix, index), out),
        (_, Panels::Fixed(panels)) if panels.is_compact => 6 * width,
        (_, Panels::Fixed(_) | Panels::Float(_)) | (Input::Groups(_), _) => 4 * width,
        (_, Panels::Fp4(_)) => Fp4Panels::line_bytes(width),
        (Input::Fixed(_), Panels::Packed(_)) => 2 * width,
        (Input::Float(_), Panels::Packed(_)) => width,
    };
    let bytes = stored.end.addr() - stored.start.addr();
    for part in 0..parts {
        // One tile streams its own panel. Several fetch a share of the next each, so memory is never idle.
        let ahead = match parts {
            1 => Prefetch { from: stored.start.wrapping_add(STREAM_AHEAD_BYTES), step: line_bytes },
            _ => Prefetch { from: stored.end.wrapping_add(bytes * part / parts), step: line_bytes.div_ceil(parts) },
        };
        let rows = share(block.len(), parts, part);
        let row = block.start + rows.start;
        out.prefetch(simd, row..row + rows.len(), index);
        with_rows!(simd: S, rows.len(), |ROWS| {
            let sums = match (input, &matrix.panels) {
                (Input::Fixed(input), Panels::Fixed(panels)) if S::READS_COMPACT && panels.is_compact => {
                    fixed::compact_tile::<S, ROWS>(simd, (input, row), (panels, index), ahead)
                }
                (Input::Fixed(input), Panels::Fixed(panels)) => {
                    fixed::tile::<S, ROWS>(simd, (input, row), (panels, index), ahead)
                }
                (Input::Fixed(input), Panels::Packed(panels)) => {
                    fixed::byte_tile::<S, ROWS>(simd, (input, row), (panels, index), ahead)
                }
                (Input::Groups(input), Panels::Packed(panels)) => {
                    rotated::tile::<S, ROWS>(simd, (input, row), (panels, index), ahead)
                }
                (Input::Float(input), Panels::Packed(panels)) => {
                    fp8::tile::<S, ROWS>(simd, (input, row), (panels, index), ahead)
                }
                (Input::Float(input), Panels::Fp4(panels)) => {
                    fp4::tile::<S, ROWS>(simd, (input, row), (panels, index), ahead)
                }
                (Input::Float(input), Panels::Float(panels)) => {
                    float::tile::<S, ROWS>(simd, (input, row), &panels[index * input.stride() * width..], ahead)
                }
                _ => unreachable!("the matrices of a product are stored alike"),
            };
            out.store(simd, &sums, row, index);
        });
    }
}

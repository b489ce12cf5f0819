//! Quantising on load, from the weights alone.
//!
//! Groups lie at fixed columns of the whole tensor, and a slice that cuts one reads all of it. So a weight gets the
//! same value on any shard count. It does on any processor too: nothing here is fused or summed in a varying order.
#![allow(unsafe_code)]

use std::{array::from_fn, ops::Range};

use crate::{Grid, HostMatrix, Layout, Precision, Quantized, ROTATED_GROUP};

const LANES: usize = 8;
type Lanes = [f32; LANES];

/// How many steps a group's range may span in 4 bits. More than 15 clips its extremes to serve the rest better.
const SPANS: Lanes = [14.5, 14.8, 15.1, 15.4, 15.7, 16.0, 16.4, 16.8];
/// Adding this pushes a float's fraction off the end of its mantissa, which then ends in the nearest integer.
const SHIFT: f32 = 12_582_912.0;
/// Keeps the reciprocal of an all-zero group's range finite.
const LEAST_RANGE: f32 = 1e-30;

/// A dense weight, rounded to 4 or 8 bits as it is read.
pub struct Rounded<'a> {
    /// The slice, widened to whole groups.
    groups: HostMatrix<'a>,
    /// Where the slice starts in its first group.
    offset: usize,
    layout: Layout,
}

impl<'a> Rounded<'a> {
    pub fn new(matrix: HostMatrix<'a>, bits: usize) -> Self {
        let size = Self::group_size(bits);
        let Range { start, end } = matrix.columns;
        let group_of_input: Vec<u32> = (start..end).map(|column| (column / size) as u32).collect();
        let columns = start / size * size..end.next_multiple_of(size).min(matrix.stride);
        Self {
            groups: HostMatrix { columns, load_as: Precision::F32, ..matrix },
            offset: start % size,
            layout: Layout::new(bits, &group_of_input),
        }
    }

    /// In 8 bits, and [rotated](Layout::rotated).
    pub fn rotated(matrix: HostMatrix<'a>) -> Self {
        const _: () = assert!(Rounded::group_size(8) == ROTATED_GROUP);
        Self { layout: Layout::rotated(matrix.columns.clone()), ..Self::new(matrix, 8) }
    }

    /// How many columns share a scale and a zero point.
    pub const fn group_size(bits: usize) -> usize {
        match bits {
            4 => 32,
            8 => 64,
            _ => panic!("weights have 4 or 8 bits"),
        }
    }

    #[inline(always)]
    fn round(&self, outputs: Range<usize>, codes: &mut [u8], grids: &mut [Grid]) {
        let layout = &self.layout;
        let size = Self::group_size(layout.bits);
        let count = self.groups.columns.len().div_ceil(size);
        let (mut values, mut row_codes) = (vec![0.0; count * size], vec![0; count * size]);
        let mut row_grids = vec![Grid::default(); count];
        let packed = codes.chunks_exact_mut(layout.columns()).zip(grids.chunks_exact_mut(layout.groups()));
        for (output, (codes, grids)) in outputs.zip(packed) {
            self.groups.read_row(output, &mut values);
            if layout.rotated {
                values.as_chunks_mut().0.iter_mut().for_each(rotate);
                round_row::<64, 255>(&values, codes, grids);
                values[self.groups.columns.len()..].fill(0.0);
                continue;
            }
            match layout.bits {
                4 => round_row::<32, 15>(&values, &mut row_codes, &mut row_grids),
                _ => round_row::<64, 255>(&values, &mut row_codes, &mut row_grids),
            }
            for (grid, source) in grids.iter_mut().zip(&layout.source_groups) {
                *grid = row_grids[(source - layout.source_groups[0]) as usize];
            }
            let row_codes = &row_codes[self.offset..][..layout.inputs];
            let in_order = if layout.order.is_none() { layout.inputs } else { 0 };
            codes[..in_order].copy_from_slice(&row_codes[..in_order]);
            for (column, code) in codes.iter_mut().enumerate().skip(in_order) {
                *code = layout.input(column).map_or_else(|| grids[column / layout.group_size].zero, |it| row_codes[it]);
            }
        }
    }

    #[cfg(target_arch = "x86_64")]
    #[target_feature(enable = "avx2")]
    fn round_with_avx2(&self, outputs: Range<usize>, codes: &mut [u8], grids: &mut [Grid]) {
        self.round(outputs, codes, grids);
    }
}

impl Quantized for Rounded<'_> {
    fn layout(&self) -> &Layout {
        &self.layout
    }

    fn outputs(&self) -> usize {
        self.groups.rows.len()
    }

    fn read(&self, outputs: Range<usize>, codes: &mut [u8], grids: &mut [Grid]) {
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx2") {
            // SAFETY: the processor has the one feature that the function enables.
            return unsafe { self.round_with_avx2(outputs, codes, grids) };
        }
        self.round(outputs, codes, grids);
    }
}

/// The Walsh-Hadamard transform, scaled so that an input's unscaled one gives the same dot product as before.
#[inline(always)]
fn rotate(group: &mut [f32; ROTATED_GROUP]) {
    // The transform of an 8 by 8 square is that of its columns and then that of its rows.
    #[inline(always)]
    fn columns(mut rows: [Lanes; LANES]) -> [Lanes; LANES] {
        for distance in [1, 2, 4] {
            for low in (0..LANES).filter(|low| low & distance == 0) {
                let (a, b) = (rows[low], rows[low + distance]);
                (rows[low], rows[low + distance]) = (from_fn(|i| a[i] + b[i]), from_fn(|i| a[i] - b[i]));
            }
        }
        from_fn(|row| from_fn(|column| rows[column][row] * 0.125))
    }
    let square = from_fn(|row| std::hint::black_box(&*group).as_chunks().0[row]);
    group.copy_from_slice(columns(columns(square)).as_flattened());
}

/// Rounds groups of `SIZE` values to codes from zero to `TOP`.
#[inline(always)]
fn round_row<const SIZE: usize, const TOP: u8>(values: &[f32], codes: &mut [u8], grids: &mut [Grid]) {
    let (groups, top) = (values.as_chunks::<SIZE>().0, f32::from(TOP));
    for (values, grid) in groups.iter().zip(&mut *grids) {
        // Left to itself, the compiler would vectorise across groups, gathering each value alone.
        let values = std::hint::black_box(values);
        let (low, high) = extremes(values);
        let (range, middle) = (larger(high - low, LEAST_RANGE), 0.5 * (high + low));
        let (scale, zero) = if TOP == 15 {
            search(values, range, middle)
        } else {
            (range / top, zero_point(middle * top / range, top))
        };
        *grid = Grid::from_bits(Grid { scale, zero: zero as u8 }.to_bits());
    }
    for ((values, codes), grid) in groups.iter().zip(codes.as_chunks_mut::<SIZE>().0).zip(&*grids) {
        let (factor, zero) = (1.0 / grid.scale, f32::from(grid.zero));
        for (code, value) in codes.iter_mut().zip(values) {
            *code = (smaller(larger(value * factor + zero, 0.0), top) + SHIFT).to_bits() as u8;
        }
    }
}

/// The least and the greatest of zero and `values`.
#[inline(always)]
fn extremes(values: &[f32]) -> (f32, f32) {
    // Positive floats sort as their bits do, and negative ones by size above them. Integers' extremes vectorise.
    let high = values.iter().fold(0, |high, value| high.max(value.to_bits() as i32));
    let low = values.iter().fold((-0f32).to_bits(), |low, value| low.max(value.to_bits()));
    (f32::from_bits(low), f32::from_bits(high as u32))
}

/// The zero point that puts `middle`, which is counted in steps, halfway up the codes.
#[inline(always)]
fn zero_point(middle: f32, top: f32) -> f32 {
    nearest(smaller(larger(0.5 * top - middle, 0.0), top))
}

/// Tries a 4-bit grid in each lane, fits each one's scale by least squares, and returns the best scale and zero point.
#[inline(always)]
fn search(values: &[f32], range: f32, middle: f32) -> (f32, f32) {
    let factors: Lanes = from_fn(|lane| SPANS[lane] / range);
    let zeros: Lanes = from_fn(|lane| zero_point(middle * factors[lane], 15.0));
    let (mut products, mut squares) = ([0.0; LANES], [0.0; LANES]);
    for value in values {
        for lane in 0..LANES {
            let steps = nearest(smaller(larger(value * factors[lane], -zeros[lane]), 15.0 - zeros[lane]));
            products[lane] += steps * value;
            squares[lane] += steps * steps;
        }
    }
    let scales: Lanes = from_fn(|lane| products[lane] / larger(squares[lane], 1.0));
    // What a grid explains of the values' squares is never negative, so its bits sort as it does and can carry the lane.
    let ranks: [u32; LANES] = from_fn(|lane| (scales[lane] * products[lane]).to_bits() & !7 | lane as u32);
    let best = ranks.into_iter().fold(0, u32::max) as usize % LANES;
    (larger(scales[best], LEAST_RANGE), zeros[best])
}

/// Unlike `f32::max`, one instruction.
#[inline(always)]
fn larger(a: f32, b: f32) -> f32 {
    if a > b { a } else { b }
}

#[inline(always)]
fn smaller(a: f32, b: f32) -> f32 {
    if a < b { a } else { b }
}

#[inline(always)]
fn nearest(x: f32) -> f32 {
    (x + SHIFT) - SHIFT
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::random_bits;

    const ROWS: usize = 40;
    const STRIDE: usize = 300;

    /// Bell-shaped, with a size for each row. Row 0 is zeros, row 1 constant and row 2 negative.
    fn weights() -> Vec<f32> {
        let uniform = |key: u64, index: usize| random_bits(key, index as u32) as f32 / u32::MAX as f32 - 0.5;
        let bell = |index: usize| (1..=6).map(|key| uniform(key, index)).sum::<f32>();
        let weight = |index: usize| match index / STRIDE {
            0 => 0.0,
            1 => 0.37,
            2 => -bell(index).abs(),
            row => bell(index) * 10f32.powi(row as i32 % 9 - 6),
        };
        (0..ROWS * STRIDE).map(weight).collect()
    }

    /// The values that a back end would hold for these columns, by row.
    fn restored(weights: &[f32], columns: Range<usize>, bits: usize) -> Vec<Vec<f32>> {
        let bytes: Vec<u8> = weights.iter().flat_map(|weight| weight.to_le_bytes()).collect();
        let (stored_as, load_as) = (Precision::F32, Precision::Bf16);
        let matrix = HostMatrix { bytes: &bytes, stored_as, load_as, stride: STRIDE, rows: 0..ROWS, columns };
        let rounded = Rounded::new(matrix, bits);
        let layout = rounded.layout();
        let (mut codes, mut grids) = (vec![0; ROWS * layout.columns()], vec![Grid::default(); ROWS * layout.groups()]);
        let (mut plain_codes, mut plain_grids) = (codes.clone(), grids.clone());
        rounded.read(0..ROWS, &mut codes, &mut grids);
        rounded.round(0..ROWS, &mut plain_codes, &mut plain_grids);
        assert!(codes == plain_codes && grids == plain_grids);

        let mut rows = vec![vec![f32::NAN; layout.inputs]; ROWS];
        for (index, &code) in codes.iter().enumerate() {
            let grid = grids[index / layout.group_size];
            assert!(usize::from(code.max(grid.zero)) < 1 << bits && Grid::from_bits(grid.to_bits()) == grid);
            match layout.input(index % layout.columns()) {
                Some(input) => rows[index / layout.columns()][input] = grid.value(code),
                None => assert_eq!(code, grid.zero),
            }
        }
        rows
    }

    #[test]
    fn any_slice_gets_the_values_of_the_whole() {
        let weights = weights();
        for bits in [4, 8] {
            let whole = restored(&weights, 0..STRIDE, bits);
            for columns in [0..100, 100..200, 200..300, 32..96, 64..256, 70..71, 299..300] {
                for (slice, whole) in restored(&weights, columns.clone(), bits).iter().zip(&whole) {
                    assert_eq!(slice[..], whole[columns.clone()]);
                }
            }
        }
    }

    #[test]
    fn rows_of_any_size_come_out_about_as_close_as_on_a_symmetric_grid_of_32() {
        let weights = weights();
        for (bits, steps, allowed) in [(4, 8.0, 0.9), (8, 127.0, 1.1)] {
            let (mut ours, mut symmetric) = (0.0, 0.0);
            for (row, restored) in weights.chunks(STRIDE).zip(restored(&weights, 0..STRIDE, bits)) {
                let power = row.iter().map(|x| x * x).sum::<f32>().max(f32::MIN_POSITIVE);
                let error = row.iter().zip(restored).map(|(x, y)| (x - y).powi(2)).sum::<f32>() / power;
                assert!(error.sqrt() < 1.0 / steps);
                ours += error;
                for group in row.chunks(32) {
                    let scale = group.iter().fold(LEAST_RANGE, |largest, x| largest.max(x.abs())) / steps;
                    symmetric += group.iter().map(|x| (x - (x / scale).round() * scale).powi(2)).sum::<f32>() / power;
                }
            }
            assert!(ours < allowed * symmetric, "{bits} bits: {ours} against {symmetric}");
        }
    }
}

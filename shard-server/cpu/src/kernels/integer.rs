//! Products with 4-bit and 8-bit weights.
//!
//! Inputs are rounded to `i8` in runs of 32, each with its own scale, which confines an outlier to its run. A run's sum
//! is an exact integer, and runs add in order. A run's weights are unpacked into registers once and then meet every
//! row of a block, so one kernel serves any number of rows.

use std::{mem::MaybeUninit, ops::Range};

use shardfleet_backend::{Grid, Layout, Quantized, Result};

use super::{
    output::Output,
    pool::{Disjoint, Pool},
    simd::{Isa, Simd, vectorised},
    tile::share,
};
use crate::{
    buffer::Buffer,
    memory::{Arena, Element, Region},
};

/// Inputs that share a scale. Every group of weights is a whole number of runs.
pub const RUN: usize = 32;
/// A lane multiplies four bytes at a time.
const QUADS: usize = RUN / 4;
/// Enough rows to hide the unpacking, and few enough that their totals stay in the first cache.
const BLOCK_ROWS: usize = 64;
/// How far ahead to ask for weights.
const STREAM_AHEAD_BYTES: usize = 4096;

/// One run of one row of the input.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct InputRun {
    values: [i8; RUN],
    scale: f32,
    /// Minus the sum of `values`, by which a zero point is multiplied.
    negated_sum: f32,
}

impl Element for InputRun {}

impl InputRun {
    /// Without VNNI, two neighbours' products are summed in an `i16`, which saturates. So for 8-bit codes the scale
    /// also keeps the neighbours' sum within 128, and 128 times 255 fits. Every processor rounds in this way.
    #[inline(always)]
    fn round<S: Simd>(&mut self, simd: S, floats: &[f32; RUN], bits: usize) {
        const LEAST: f32 = 1e-30;
        let mut largest = simd.splat(LEAST);
        for vector in floats.chunks_exact(S::LANES) {
            let vector = simd.load(vector);
            largest = simd.max(simd.abs(vector), largest);
            if bits == 8 {
                largest = simd.max(simd.abs(simd.add(vector, simd.swap_neighbours(vector))), largest);
            }
        }
        let largest = simd.largest(largest);
        let (factor, mut sum) = (simd.splat(127.0 / largest), simd.splat(0.0));
        for (vector, values) in floats.chunks_exact(S::LANES).zip(self.values.chunks_exact_mut(S::LANES)) {
            let whole = simd.round(simd.mul(simd.load(vector), factor));
            simd.store_i8(whole, values);
            sum = simd.sub(sum, whole);
        }
        (self.scale, self.negated_sum) = (largest * (1.0 / 127.0), simd.sum(sum));
    }
}

/// Quantised weights, in panels two vectors of outputs wide.
pub struct IntegerPanels {
    /// `[panel, group]`: the grids `[half, lane]`, then the codes `[run, half, line, lane]`. A word holds four inputs'
    /// codes. In 4 bits, its high nibbles hold those of the four inputs half a run later.
    words: Region<u32>,
    layout: Layout,
    lanes: usize,
}

/// The outputs of a source that fill half a panel; none for padding.
pub type Half<'a> = Option<(&'a dyn Quantized, Range<usize>)>;

/// The words in one group of one panel.
fn group_len(layout: &Layout, lanes: usize) -> usize {
    2 * lanes * (1 + layout.group_size * layout.bits / 32)
}

/// Where the codes of a run of one output start in its panel. Their lines are a vector apart.
#[inline(always)]
fn codes_start(layout: &Layout, lanes: usize, (group, run): (usize, usize), (half, lane): (usize, usize)) -> usize {
    group * group_len(layout, lanes) + (2 + (2 * run + half) * layout.bits) * lanes + lane
}

impl IntegerPanels {
    pub fn pack(isa: Isa, arena: &mut Arena, pool: &mut Pool, layout: &Layout, halves: &[Half<'_>]) -> Result<Self> {
        let (lanes, panels) = (isa.lanes(), halves.len().div_ceil(2));
        let panel_len = layout.groups() * group_len(layout, lanes);
        let mut words = arena.zeros(panels * panel_len)?;
        let shared = Disjoint::new(&mut words);
        pool.run(panels, |panel, _| {
            // SAFETY: each panel is one task.
            let words = unsafe { shared.part(panel * panel_len, panel_len) };
            let mut codes = vec![0; lanes * layout.columns()];
            let mut grids = vec![Grid::default(); lanes * layout.groups()];
            for (half, source) in halves[2 * panel..].iter().take(2).enumerate() {
                let Some((source, outputs)) = source else { continue };
                let codes = &mut codes[..outputs.len() * layout.columns()];
                let grids = &mut grids[..outputs.len() * layout.groups()];
                source.read(outputs.clone(), codes, grids);
                for (lane, row) in codes.chunks(layout.columns()).zip(grids.chunks(layout.groups())).enumerate() {
                    pack_output(layout, lanes, row, (half, lane), words);
                }
            }
        });
        Ok(Self { words, layout: layout.clone(), lanes })
    }

    /// How many runs a row of the input becomes.
    pub fn runs(&self) -> usize {
        self.layout.columns() / RUN
    }

    pub fn bits(&self) -> usize {
        self.layout.bits
    }

    pub fn bytes(&self) -> usize {
        size_of_val(&*self.words)
    }

    fn panel_len(&self) -> usize {
        self.layout.groups() * group_len(&self.layout, self.lanes)
    }

    /// Adds the weights of one output to `out`.
    pub fn add_row(&self, output: usize, out: &mut [f32]) {
        let Self { layout, lanes, .. } = self;
        assert!(layout.order.is_none(), "a table has its inputs in order");
        let (panel, column) = (output / (2 * lanes), output % (2 * lanes));
        let words = &self.words[panel * self.panel_len()..];
        for (group, out) in out[..layout.inputs].chunks_mut(layout.group_size).enumerate() {
            let grid = Grid::from_bits(words[group * group_len(layout, *lanes) + column]);
            for (run, out) in out.chunks_mut(RUN).enumerate() {
                let lines = &words[codes_start(layout, *lanes, (group, run), (column / lanes, column % lanes))..];
                for (quad, out) in out.chunks_mut(4).enumerate() {
                    let word = match layout.bits {
                        4 => lines[quad % 4 * lanes] >> (quad / 4 * 4) & 0x0f0f_0f0f,
                        _ => lines[quad * lanes],
                    };
                    out.iter_mut().zip(word.to_le_bytes()).for_each(|(out, code)| *out += grid.value(code));
                }
            }
        }
    }

    /// Multiplies `input` by every panel. `runs` is room for the rounded input.
    pub fn multiply(&self, isa: Isa, pool: &mut Pool, runs: &mut [InputRun], input: &Buffer, out: &Output<'_>) {
        let (rows, count) = (input.rows(), self.runs());
        let (blocks, panels) = (rows.div_ceil(BLOCK_ROWS), self.words.len() / self.panel_len());
        self.round_input(isa, pool, runs, input, blocks);
        pool.run(blocks * panels, |task, _| {
            let (rows, panel) = (share(rows, blocks, task / panels), task % panels);
            let runs = &runs[rows.start * count..rows.end * count];
            match self.layout.bits {
                4 => vectorised!(isa, |simd| self.block::<_, 4>(simd, runs, rows, panel, out)),
                _ => vectorised!(isa, |simd| self.block::<_, 8>(simd, runs, rows, panel, out)),
            }
        });
    }

    /// Fills `runs` as `[block, run, row]`, the order in which a panel reads them.
    fn round_input(&self, isa: Isa, pool: &mut Pool, runs: &mut [InputRun], input: &Buffer, blocks: usize) {
        let (layout, count, runs) = (&self.layout, self.runs(), Disjoint::new(runs));
        pool.run_rows(input.rows(), |rows| {
            vectorised!(isa, |simd| {
                let mut gathered = [0.0; RUN];
                for row in rows {
                    let block = share(input.rows(), blocks, ((row + 1) * blocks - 1) / input.rows());
                    let values = input.row(row);
                    for run in 0..count {
                        let floats = match values.as_chunks().0.get(run) {
                            Some(floats) if layout.order.is_none() => floats,
                            _ => {
                                for (index, float) in gathered.iter_mut().enumerate() {
                                    *float = layout.input(run * RUN + index).map_or(0.0, |input| values[input]);
                                }
                                &gathered
                            }
                        };
                        let index = block.start * count + run * block.len() + row - block.start;
                        // SAFETY: each row belongs to one task, and `index` to one run of one row.
                        unsafe { &mut runs.part(index, 1)[0] }.round(simd, floats, layout.bits);
                    }
                }
            });
        });
    }

    /// Multiplies a block of rows by one panel.
    #[inline(always)]
    fn block<S: Simd, const BITS: usize>(
        &self,
        simd: S,
        inputs: &[InputRun],
        rows: Range<usize>,
        panel: usize,
        out: &Output<'_>,
    ) {
        assert!(self.lanes == S::LANES && self.layout.bits == BITS);
        let mut totals = [MaybeUninit::uninit(); BLOCK_ROWS];
        let totals = &mut totals[..rows.len()];
        totals.fill(MaybeUninit::new([simd.splat(0.0); 2]));
        // SAFETY: the line above wrote each one.
        let totals = unsafe { totals.assume_init_mut() };
        out.prefetch(simd, rows.clone(), panel);

        let words = &self.words[panel * self.panel_len()..][..self.panel_len()];
        let (mut words, mut inputs) = (words.as_ptr(), inputs[..self.runs() * rows.len()].as_ptr());
        // A burst of requests for memory would stall the arithmetic, so each row makes up to two of a run's.
        let lines = 2 * BITS * S::LANES / 16;
        let spread_lines = lines.min(2 * rows.len());
        let step = (64 * spread_lines).div_ceil(rows.len());
        for _ in 0..self.layout.groups() {
            let grids = words;
            stream(simd, words, 0..2 * S::LANES / 16);
            words = words.wrapping_add(2 * S::LANES);
            for _ in 0..self.layout.group_size / RUN {
                stream(simd, words, spread_lines..lines);
                let mut ahead = words.cast::<u8>().wrapping_add(STREAM_AHEAD_BYTES);
                // SAFETY: the loops follow the layout of `words` and of `inputs`, whose lengths were checked above.
                unsafe {
                    let runs = std::slice::from_raw_parts(inputs, totals.len());
                    let low = Weights::<S, BITS>::unpack(simd, grids, words);
                    let (high_grids, high_codes) = (grids.add(S::LANES), words.add(BITS * S::LANES));
                    if S::REGISTERS >= 4 * QUADS {
                        let high = Weights::<S, BITS>::unpack(simd, high_grids, high_codes);
                        for (total, run) in totals.iter_mut().zip(runs) {
                            request(simd, &mut ahead, step);
                            *total = [low.add_product(simd, run, total[0]), high.add_product(simd, run, total[1])];
                        }
                    } else {
                        for (total, run) in totals.iter_mut().zip(runs) {
                            request(simd, &mut ahead, step);
                            total[0] = low.add_product(simd, run, total[0]);
                        }
                        let high = Weights::<S, BITS>::unpack(simd, high_grids, high_codes);
                        for (total, run) in totals.iter_mut().zip(runs) {
                            total[1] = high.add_product(simd, run, total[1]);
                        }
                    }
                    (words, inputs) = (words.add(2 * BITS * S::LANES), inputs.add(totals.len()));
                }
            }
        }
        out.store(simd, totals, rows.start, panel);
    }
}

/// Asks for these cache lines, counted from a fixed distance after `words`.
#[inline(always)]
fn stream<S: Simd>(simd: S, words: *const u32, lines: Range<usize>) {
    for line in lines {
        simd.prefetch_far(words.cast::<u8>().wrapping_add(STREAM_AHEAD_BYTES + 64 * line));
    }
}

#[inline(always)]
fn request<S: Simd>(simd: S, ahead: &mut *const u8, step: usize) {
    simd.prefetch_far(*ahead);
    simd.prefetch_far(ahead.wrapping_add(64));
    *ahead = ahead.wrapping_add(step);
}

fn pack_output(layout: &Layout, lanes: usize, row: (&[u8], &[Grid]), (half, lane): (usize, usize), panel: &mut [u32]) {
    for (group, (codes, grid)) in row.0.chunks_exact(layout.group_size).zip(row.1).enumerate() {
        panel[group * group_len(layout, lanes) + half * lanes + lane] = grid.to_bits();
        for (run, codes) in codes.as_chunks::<RUN>().0.iter().enumerate() {
            let quad = |index: usize| u32::from_le_bytes(codes.as_chunks().0[index]);
            let lines = &mut panel[codes_start(layout, lanes, (group, run), (half, lane))..];
            match layout.bits {
                4 => (0..4).for_each(|line| lines[line * lanes] = quad(line) | quad(line + 4) << 4),
                _ => (0..8).for_each(|line| lines[line * lanes] = quad(line)),
            }
        }
    }
}

/// One run of one vector of outputs, in registers.
struct Weights<S: Simd, const BITS: usize> {
    codes: [S::Ints; QUADS],
    scale: S::Floats,
    zero: S::Floats,
}

impl<S: Simd, const BITS: usize> Weights<S, BITS> {
    /// # Safety
    /// One vector of `grids` and `BITS` vectors of `lines` must be readable.
    #[inline(always)]
    unsafe fn unpack(simd: S, grids: *const u32, lines: *const u32) -> Self {
        let mut codes = [simd.zero_ints(); QUADS];
        for line in 0..BITS {
            // SAFETY: the caller vouches for the pointer.
            let bytes = unsafe { simd.read_pairs(lines.add(line * S::LANES).cast()) };
            if BITS == 4 {
                codes[line] = simd.mask(bytes, 0x0f0f_0f0f);
                codes[line + 4] = simd.mask(simd.shift_nibble(bytes), 0x0f0f_0f0f);
            } else {
                codes[line] = bytes;
            }
        }
        // SAFETY: the caller vouches for the pointer.
        let grids = unsafe { simd.read_pairs(grids.cast()) };
        Self { codes, scale: simd.reinterpret(simd.mask(grids, !0xff)), zero: simd.to_floats(simd.mask(grids, 0xff)) }
    }

    #[inline(always)]
    fn add_product(&self, simd: S, run: &InputRun, total: S::Floats) -> S::Floats {
        let mut inputs = [simd.zero_ints(); QUADS];
        for quad in 0..QUADS {
            // SAFETY: the slice has the four bytes.
            inputs[quad] = unsafe { simd.splat_pair(run.values[4 * quad..][..4].as_ptr().cast()) };
        }
        let sum = simd.to_floats(simd.dot_bytes::<BITS>(&self.codes, &inputs));
        // Both terms are whole and below 2^24, so this is still exact.
        let sum = simd.mul_add(self.zero, simd.splat(run.negated_sum), sum);
        simd.mul_add(sum, simd.mul(self.scale, simd.splat(run.scale)), total)
    }
}

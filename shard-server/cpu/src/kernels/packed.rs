//! Quantised weights, packed at load into panels that a kernel reads as one stream.

use std::ops::Range;

use shardfleet_backend::{Grid, Layout, Quantized, Result};

use super::{
    pool::{Disjoint, Pool},
    simd::{Isa, Simd},
};
use crate::memory::{Arena, Region};

/// Every group of weights is a whole number of runs.
pub const RUN: usize = 32;

/// Panels are two vectors of outputs wide.
pub struct Packed {
    /// `[panel, group]`: a word of grid for each output, then the codes. In 8 bits they are `[input pair, output, 2]`, or
    /// if rotated, `[four inputs, output, 4]`. In 4 bits they are `[run, 4, output, 4]`, with the first half of a run in
    /// the low nibbles and the rest in the high. FP8 is `[input, output]`.
    bytes: Region<u8>,
    pub layout: Layout,
    /// Outputs in a panel.
    pub width: usize,
}

/// The outputs of a source that fill half a panel; none for padding.
pub type Half<'a> = Option<(&'a dyn Quantized, Range<usize>)>;

/// The bytes in one group of one panel.
fn group_len(layout: &Layout, width: usize) -> usize {
    width * (4 + layout.group_size * layout.bits / 8)
}

impl Packed {
    pub fn new(isa: Isa, arena: &mut Arena, pool: &mut Pool, layout: &Layout, halves: &[Half<'_>]) -> Result<Self> {
        let (lanes, panels) = (isa.lanes(), halves.len().div_ceil(2));
        let panel_len = layout.groups() * group_len(layout, 2 * lanes);
        let mut bytes = arena.zeros(panels * panel_len)?;
        let shared = Disjoint::new(&mut bytes);
        pool.run(panels, |panel, _| {
            let mut codes = vec![0; 2 * lanes * layout.columns()];
            let mut grids = vec![Grid::default(); 2 * lanes * layout.groups()];
            let rooms = codes.chunks_mut(lanes * layout.columns()).zip(grids.chunks_mut(lanes * layout.groups()));
            for (half, (codes, grids)) in halves[2 * panel..].iter().zip(rooms) {
                let Some((source, outputs)) = half else { continue };
                let count = outputs.len();
                source.read(
                    outputs.clone(),
                    &mut codes[..count * layout.columns()],
                    &mut grids[..count * layout.groups()],
                );
            }
            // SAFETY: each panel is one task.
            let panel = unsafe { shared.part(panel * panel_len, panel_len) };
            match lanes {
                8 => pack_panel::<16>(layout, &codes, &grids, panel),
                16 => pack_panel::<32>(layout, &codes, &grids, panel),
                _ => unreachable!("a vector of {lanes} lanes"),
            }
        });
        Ok(Self { bytes, layout: layout.clone(), width: 2 * lanes })
    }

    pub fn bytes(&self) -> usize {
        self.bytes.len()
    }

    #[inline(always)]
    pub fn group_len(&self) -> usize {
        group_len(&self.layout, self.width)
    }

    #[inline(always)]
    pub fn panel(&self, index: usize) -> &[u8] {
        let len = self.layout.groups() * self.group_len();
        &self.bytes[index * len..][..len]
    }

    #[inline(always)]
    pub fn group(&self, panel: usize, group: usize) -> &[u8] {
        &self.panel(panel)[group * self.group_len()..][..self.group_len()]
    }

    /// Adds the weights of one output to `out`.
    pub fn add_row(&self, output: usize, out: &mut [f32]) {
        let Self { layout, width, .. } = self;
        assert!(layout.order.is_none() && !layout.rotated, "a table has its inputs as they are");
        let (groups, column) = (self.panel(output / width).chunks(self.group_len()), output % width);
        for (group, out) in groups.zip(out[..layout.inputs].chunks_mut(layout.group_size)) {
            let (grids, codes) = group.split_at(4 * width);
            let grid = Grid::from_bits(u32::from_ne_bytes(grids.as_chunks().0[column]));
            for (input, out) in out.iter_mut().enumerate() {
                *out += layout.value(
                    grid,
                    match layout.bits {
                        4 => {
                            codes[((input / RUN * 4 + input / 4 % 4) * width + column) * 4 + input % 4]
                                >> (input / 16 % 2 * 4)
                                & 15
                        }
                        _ if layout.is_fp8() => codes[input * width + column],
                        _ => codes[(input / 2 * width + column) * 2 + input % 2],
                    },
                );
            }
        }
    }

    /// The inputs of `room.len()` packed columns from `first`, or as many as there are. `room` is used if need be.
    #[inline(always)]
    pub fn gather<'a>(&self, row: &'a [f32], first: usize, room: &'a mut [f32]) -> &'a [f32] {
        let count = room.len().min(self.layout.columns() - first);
        match row.get(first..first + count) {
            Some(values) if self.layout.order.is_none() => values,
            _ => {
                for (column, value) in (first..).zip(&mut room[..count]) {
                    *value = self.layout.input(column).map_or(0.0, |input| row[input]);
                }
                &room[..count]
            }
        }
    }
}

/// The grids of one group of a panel of 8-bit weights.
pub struct Grids<S: Simd> {
    pub scales: [S::Floats; 2],
    zeros: [S::Ints; 2],
}

impl<S: Simd> Grids<S> {
    #[inline(always)]
    pub fn read(simd: S, group: &[u8]) -> Self {
        let words = group[..8 * S::LANES].as_ptr();
        // SAFETY: the slicing checks that there are two vectors.
        let [low, high] = unsafe { [simd.read_pairs(words.cast()), simd.read_pairs(words.add(4 * S::LANES).cast())] };
        Self {
            scales: [simd.reinterpret(simd.mask(low, !0xff)), simd.reinterpret(simd.mask(high, !0xff))],
            zeros: [simd.double_low(simd.mask(low, 0xff)), simd.double_low(simd.mask(high, 0xff))],
        }
    }

    /// Each output's codes for one pair of inputs, less its zero point.
    #[inline(always)]
    pub fn widen(&self, simd: S, line: &[u8]) -> [S::Ints; 2] {
        let codes = line[..4 * S::LANES].as_ptr();
        // SAFETY: the slicing checks that there are the bytes of two vectors of pairs.
        let [low, high] = unsafe { [simd.read_bytes(codes), simd.read_bytes(codes.add(2 * S::LANES))] };
        [simd.sub_pairs(low, self.zeros[0]), simd.sub_pairs(high, self.zeros[1])]
    }
}

/// `codes` and `grids` have a row for each of the panel's `WIDTH` outputs.
fn pack_panel<const WIDTH: usize>(layout: &Layout, codes: &[u8], grids: &[Grid], panel: &mut [u8]) {
    for (group, bytes) in panel.chunks_exact_mut(group_len(layout, WIDTH)).enumerate() {
        let (words, runs) = bytes.split_at_mut(4 * WIDTH);
        for (column, word) in words.as_chunks_mut().0.iter_mut().enumerate() {
            *word = grids[column * layout.groups() + group].to_bits().to_ne_bytes();
        }
        for (run, bytes) in runs.chunks_exact_mut(WIDTH * RUN * layout.bits / 8).enumerate() {
            for column in 0..WIDTH {
                let codes = &codes[column * layout.columns() + group * layout.group_size + run * RUN..][..RUN];
                if layout.bits == 4 {
                    let quad = |index: usize| u32::from_ne_bytes(codes.as_chunks().0[index]);
                    let lines = &mut bytes.as_chunks_mut().0[..4 * WIDTH];
                    (0..4).for_each(|line| {
                        lines[line * WIDTH + column] = (quad(line) | quad(line + 4) << 4).to_ne_bytes()
                    });
                } else if layout.is_fp8() {
                    (0..RUN).for_each(|line| bytes[line * WIDTH + column] = codes[line]);
                } else if layout.rotated {
                    let lines = &mut bytes.as_chunks_mut::<4>().0[..RUN / 4 * WIDTH];
                    (0..RUN / 4).for_each(|line| lines[line * WIDTH + column] = codes.as_chunks().0[line]);
                } else {
                    let lines = &mut bytes.as_chunks_mut::<2>().0[..RUN / 2 * WIDTH];
                    (0..RUN / 2).for_each(|line| lines[line * WIDTH + column] = codes.as_chunks().0[line]);
                }
            }
        }
    }
}

//! The integers of GPTQ, AWQ and compressed-tensors checkpoints, read into the one form that back ends take.
//!
//! All three fill 32-bit words with codes from the lowest bits up, and differ in what runs along a word:
//!
//! | | Codes | Zero points | Scales |
//! |---|---|---|---|
//! | GPTQ | `[input words, outputs]` | `[groups, output words]` | `[groups, outputs]` |
//! | AWQ | `[inputs, output words]`, shuffled | `[groups, output words]`, shuffled | `[groups, outputs]` |
//! | compressed-tensors | `[outputs, input words]` | `[output words, groups]` | `[outputs, groups]` |

use std::ops::Range;

use shardfleet_backend::{Grid, Layout, Precision, Quantized};
use shardfleet_checkpoint::{Error, Integers, Method, Packing, ZeroPoints};

use super::{Dense, Loader, Module};

/// Where in a word AWQ puts each of its eight outputs.
const AWQ_PLACES: [usize; 8] = [0, 4, 1, 5, 2, 6, 3, 7];
/// Inputs are unpacked in runs of this many, which is whole words at either width.
const RUN: usize = 8;
/// Lines of GPTQ's codes that are transposed together, within the first cache.
const BLOCK_LINES: usize = 32;

/// A rectangle of a quantised matrix.
pub struct Packed {
    packing: Packing,
    codes: Integers,
    zero_points: Option<Integers>,
    scales: Dense,
    /// The outputs, inputs and groups of the whole matrix.
    whole: [usize; 3],
    outputs: Range<usize>,
    first_input: usize,
    layout: Layout,
}

pub fn is_packed(loader: &Loader, module: &str) -> bool {
    ["qweight", "weight_packed"].iter().any(|tensor| loader.find(module, tensor).is_some())
}

impl Packed {
    pub fn open(
        loader: &Loader,
        packing: Packing,
        module: &Module,
        outputs: Range<usize>,
        inputs: Range<usize>,
    ) -> Result<Self, Error> {
        let (height, width) = (module.outputs, module.inputs);
        let groups = width.div_ceil(packing.group_size.unwrap_or(width));
        let words = |codes: usize| (codes * packing.bits).div_ceil(32);
        let [codes, zero_points, scales] = match packing.method {
            Method::Gptq => {
                [("qweight", [words(width), height]), ("qzeros", [groups, words(height)]), ("scales", [groups, height])]
            }
            Method::Awq => {
                [("qweight", [width, words(height)]), ("qzeros", [groups, words(height)]), ("scales", [groups, height])]
            }
            Method::CompressedTensors => {
                // It only repeats what the config implies.
                loader.take(&module.name, "weight_shape");
                [
                    ("weight_packed", [height, words(width)]),
                    ("weight_zero_point", [words(height), groups]),
                    ("weight_scale", [height, groups]),
                ]
            }
        };
        let name = |tensor| loader.take(&module.name, tensor);
        let integers = |(tensor, shape): (_, [usize; 2])| loader.weights.integers(&name(tensor), &shape);
        Ok(Self {
            packing,
            codes: integers(codes)?,
            zero_points: (packing.zero_points != ZeroPoints::Middle).then(|| integers(zero_points)).transpose()?,
            scales: Dense::new(loader.weights.tensor(&name(scales.0), &scales.1)?, scales.1, Precision::F32),
            whole: [height, width, groups],
            outputs,
            first_input: inputs.start,
            layout: Layout::new(packing.bits, &group_of_input(loader, packing, module, groups)?[inputs]),
        })
    }

    /// Writes `[outputs, inputs]` codes. `inputs` starts a run, and may pass the matrix's end to finish one.
    fn unpack(&self, outputs: Range<usize>, inputs: Range<usize>, out: &mut [u8]) {
        match (self.packing.method, self.packing.bits) {
            (Method::Awq, _) => self.unpack_awq(outputs, inputs, out),
            (_, 4) => self.unpack_along_inputs(outputs, inputs, out, nibbles),
            _ => self.unpack_along_inputs(outputs, inputs, out, |word| word),
        }
    }

    fn unpack_along_inputs<const N: usize>(
        &self,
        outputs: Range<usize>,
        inputs: Range<usize>,
        out: &mut [u8],
        split: impl Fn([u8; 4]) -> [u8; N],
    ) {
        let ([height, width, _], words) = (self.whole, self.codes.words());
        let (out, row_words) = (out.as_chunks_mut::<N>().0, inputs.len() / N);
        let wanted = inputs.start / N..width.div_ceil(N).min(inputs.end / N);
        if self.packing.method == Method::Gptq {
            // Each line is a cache miss, and a loop that does nothing else has many of them under way at once.
            let mut lines = Vec::with_capacity(wanted.len() * outputs.len());
            wanted.for_each(|line| lines.extend_from_slice(&words[line * height..][outputs.clone()]));
            for (first, block) in (0..).step_by(BLOCK_LINES).zip(lines.chunks(BLOCK_LINES * outputs.len())) {
                for (output, row) in out.chunks_exact_mut(row_words).enumerate() {
                    for (codes, line) in row[first..].iter_mut().zip(block.chunks_exact(outputs.len())) {
                        *codes = split(line[output]);
                    }
                }
            }
        } else {
            for (row, output) in out.chunks_exact_mut(row_words).zip(outputs) {
                for (codes, word) in row.iter_mut().zip(&words[output * width.div_ceil(N)..][wanted.clone()]) {
                    *codes = split(*word);
                }
            }
        }
    }

    fn unpack_awq(&self, outputs: Range<usize>, inputs: Range<usize>, out: &mut [u8]) {
        let ([height, width, _], words) = (self.whole, self.codes.words());
        let (line_words, lines) = (height.div_ceil(8), inputs.start..inputs.end.min(width));
        // Two words are the sixteen outputs that back ends ask for, so each line is fetched once.
        let (mut low, mut high) = (vec![0; lines.len()], vec![0; lines.len()]);
        for first in (outputs.start / 8..outputs.end.div_ceil(8)).step_by(2) {
            let second = (first + 1).min(line_words - 1);
            let lines = words[lines.start * line_words..].chunks_exact(line_words);
            for ((low, high), line) in low.iter_mut().zip(&mut high).zip(lines) {
                (*low, *high) = (u32::from_le_bytes(line[first]), u32::from_le_bytes(line[second]));
            }
            for output in outputs.start.max(8 * first)..outputs.end.min(8 * first + 16) {
                let (column, shift) = (if output / 8 == first { &low } else { &high }, 4 * AWQ_PLACES[output % 8]);
                for (code, word) in out[(output - outputs.start) * inputs.len()..].iter_mut().zip(column) {
                    *code = (word >> shift & 0xf) as u8;
                }
            }
        }
    }

    fn zero_point(&self, output: usize, group: usize) -> u8 {
        let Packing { method, bits, zero_points, .. } = self.packing;
        let Some(stored) = &self.zero_points else { return 1 << (bits - 1) };
        let [height, _, groups] = self.whole;
        let (column, bit, line_words) = (output * bits / 32, output * bits % 32, (height * bits).div_ceil(32));
        let (index, shift) = match method {
            Method::Gptq => (group * line_words + column, bit),
            Method::Awq => (group * line_words + column, 4 * AWQ_PLACES[output % 8]),
            Method::CompressedTensors => (column * groups + group, bit),
        };
        let (mut word, mask) = (u32::from_le_bytes(stored.words()[index]), (1 << bits) - 1);
        if zero_points == ZeroPoints::StoredLessOne {
            // GPTQModel takes the ones away from a word at once, so a zero point of 0 has borrowed from the next.
            word = word.wrapping_add(u32::MAX / mask);
        }
        (word >> shift & mask) as u8
    }

    fn read_grids(&self, outputs: Range<usize>, grids: &mut [Grid]) {
        let (scales, groups) = (self.scales.view(), &self.layout.source_groups);
        let mut set = |output: usize, place: usize, scale: f32| {
            let grid = Grid { scale, zero: self.zero_point(output, groups[place] as usize) };
            // A scale in f32 loses its lowest bits.
            grids[(output - outputs.start) * groups.len() + place] = Grid::from_bits(grid.to_bits());
        };
        if self.packing.method == Method::CompressedTensors {
            let mut row = vec![0.0; scales.columns.len()];
            for output in outputs.clone() {
                scales.read_row(output, &mut row);
                groups.iter().enumerate().for_each(|(place, &group)| set(output, place, row[group as usize]));
            }
        } else {
            let (mut scales, mut row) = (scales, vec![0.0; outputs.len()]);
            scales.columns = outputs.clone();
            for (place, &group) in groups.iter().enumerate() {
                scales.read_row(group as usize, &mut row);
                outputs.clone().zip(&row).for_each(|(output, &scale)| set(output, place, scale));
            }
        }
    }
}

impl Quantized for Packed {
    fn layout(&self) -> &Layout {
        &self.layout
    }

    fn outputs(&self) -> usize {
        self.outputs.len()
    }

    fn read(&self, outputs: Range<usize>, codes: &mut [u8], grids: &mut [Grid]) {
        let (layout, outputs) = (&self.layout, self.outputs.start + outputs.start..self.outputs.start + outputs.end);
        self.read_grids(outputs.clone(), grids);

        let skipped = self.first_input % RUN;
        let runs = self.first_input - skipped..(self.first_input + layout.inputs).next_multiple_of(RUN);
        let mut unpacked = vec![0; outputs.len() * runs.len()];
        self.unpack(outputs, runs.clone(), &mut unpacked);

        let rows = codes.chunks_exact_mut(layout.columns()).zip(grids.chunks_exact(layout.groups()));
        for ((codes, grids), row) in rows.zip(unpacked.chunks_exact(runs.len())) {
            let row = &row[skipped..][..layout.inputs];
            let Some(order) = &layout.order else {
                let (real, padding) = codes.split_at_mut(row.len());
                real.copy_from_slice(row);
                padding.fill(grids[grids.len() - 1].zero);
                continue;
            };
            let groups = codes.chunks_exact_mut(layout.group_size).zip(order.chunks_exact(layout.group_size));
            for ((codes, inputs), grid) in groups.zip(grids) {
                for (code, &input) in codes.iter_mut().zip(inputs) {
                    *code = row.get(input as usize).copied().unwrap_or(grid.zero);
                }
            }
        }
    }
}

/// The group of each input of the whole matrix.
fn group_of_input(loader: &Loader, packing: Packing, module: &Module, groups: usize) -> Result<Vec<u32>, Error> {
    let size = packing.group_size.unwrap_or(module.inputs);
    let in_order = || (0..module.inputs).map(|input| (input / size) as u32).collect();
    let tensor = if packing.method == Method::CompressedTensors { "weight_g_idx" } else { "g_idx" };
    if !packing.act_order && loader.find(&module.name, tensor).is_none() {
        return Ok(in_order());
    }
    let name = loader.take(&module.name, tensor);
    let stored = loader.weights.integers(&name, &[module.inputs])?;
    let stored: Vec<u32> = stored.words().iter().map(|word| u32::from_le_bytes(*word)).collect();
    match stored.iter().find(|&&group| group as usize >= groups) {
        None => Ok(stored),
        // compressed-tensors fills it with -1 until there is an order.
        Some(_) if stored.iter().all(|&group| group == u32::MAX) => Ok(in_order()),
        Some(&group) => {
            Err(loader.weights.fault(&name, format!("names the group {}, and there are {groups}", group as i32)))
        }
    }
}

/// A word's eight codes of four bits, a byte each.
fn nibbles(word: [u8; 4]) -> [u8; 8] {
    let mut spread = u64::from(u32::from_le_bytes(word));
    spread = (spread | spread << 16) & 0x0000_ffff_0000_ffff;
    spread = (spread | spread << 8) & 0x00ff_00ff_00ff_00ff;
    ((spread | spread << 4) & 0x0f0f_0f0f_0f0f_0f0f).to_le_bytes()
}

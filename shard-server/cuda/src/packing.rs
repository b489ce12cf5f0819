//! Lays quantised weights out as kernels/quantized.cu reads them.

use shardfleet_backend::{Grid, Layout, Quantized};

use crate::params::{CHUNK_COLUMNS, PANEL_OUTPUTS};

pub const PANEL: usize = PANEL_OUTPUTS as usize;
const CHUNK: usize = CHUNK_COLUMNS as usize;
/// Words in one plane of a chunk's nibbles.
const PLANE_WORDS: usize = PANEL * CHUNK / 8;

/// What a set of kernels is compiled for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Format {
    pub bits: usize,
    pub group_size: usize,
}

impl Format {
    pub fn of(layout: &Layout) -> Self {
        Self { bits: layout.bits, group_size: layout.group_size }
    }

    fn chunk_words(self) -> usize {
        self.bits / 4 * PLANE_WORDS + PANEL * CHUNK / self.group_size
    }
}

/// Packed columns, in whole chunks.
pub fn columns(layout: &Layout) -> usize {
    layout.columns().next_multiple_of(CHUNK)
}

pub fn panel_bytes(layout: &Layout) -> usize {
    4 * Format::of(layout).chunk_words() * columns(layout) / CHUNK
}

/// Fills `out` with the panels of `source` from `first` on. What pads them has a scale of zero.
pub fn pack(source: &dyn Quantized, first: usize, out: &mut [u8]) {
    let layout = source.layout();
    let (format, width, groups) = (Format::of(layout), layout.columns(), layout.groups());
    let (mut codes, mut grids) = (vec![0; PANEL * width], vec![Grid::default(); PANEL * groups]);
    let (planes, groups_a_chunk) = (format.bits / 4, CHUNK / format.group_size);
    out.fill(0);
    for (panel, out) in (first..).zip(out.chunks_mut(panel_bytes(layout))) {
        let outputs = panel * PANEL..source.outputs().min((panel + 1) * PANEL);
        let count = outputs.len();
        source.read(outputs, &mut codes[..count * width], &mut grids[..count * groups]);
        let words: &mut [u32] = bytemuck::cast_slice_mut(out);
        for (index, chunk) in words.chunks_mut(format.chunk_words()).enumerate() {
            for output in 0..count {
                let (g, half) = (output % 8, output / 8);
                let eights = codes[output * width..][..width].as_chunks::<8>().0.iter().skip(index * CHUNK / 8);
                for (eight, codes) in eights.take(CHUNK / 8).enumerate() {
                    let (slice, lane) = (eight / 4, 4 * g + eight % 4);
                    let word = (slice / 2 * 32 + lane) * 4 + slice % 2 * 2 + half;
                    for plane in 0..planes {
                        chunk[plane * PLANE_WORDS + word] = nibbles(u64::from_le_bytes(*codes) >> (4 * plane));
                    }
                }
                let own = grids[output * groups..][..groups].iter().skip(index * groups_a_chunk);
                for (group, grid) in own.take(groups_a_chunk).enumerate() {
                    chunk[planes * PLANE_WORDS + (g * groups_a_chunk + group) * 2 + half] = grid.to_bits();
                }
            }
        }
    }
}

/// The low nibbles of eight bytes: the even bytes' first, and then the odd ones'.
fn nibbles(bytes: u64) -> u32 {
    let squeeze = |spread: u64| {
        let spread = spread & 0x000f_000f_000f_000f;
        let pairs = (spread | spread >> 12) & 0x0000_00ff_0000_00ff;
        u32::from((pairs | pairs >> 24) as u16)
    };
    squeeze(bytes) | squeeze(bytes >> 8) << 16
}

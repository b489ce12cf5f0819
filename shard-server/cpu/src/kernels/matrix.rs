//! Weights, packed at load into panels of outputs that a tile reads as one stream.
//!
//! 16-bit weights are held as `i16` with a power-of-two scale for each output, since processors multiply integer
//! pairs at twice the rate of floats. The scale keeps every bit of all but the smallest weights of a row; those round
//! by about a ten-thousandth of the row's typical weight. Where the processor can expand them quickly, those from
//! bfloat16 are then made [`compact`]. `f32` weights stay as they are, and quantised ones keep their codes.

use std::ops::Range;

use shardfleet_backend::{Activation, Codes, Gate, HostLinear, HostMatrix, HostWeight, Precision, Result};

use super::{
    compact,
    fp4::Fp4Panels,
    norm::sum_of_squares,
    packed::{Half, Packed},
    peak::{Arithmetic, Work},
    pool::{Disjoint, Pool},
    simd::{Isa, Simd, vectorised},
};
use crate::{
    buffer::padded,
    memory::{Arena, Region},
};

/// Inputs whose products are summed as integers before they are scaled.
pub const CHUNK: usize = 128;
/// The greatest length, as vectors, of a chunk of weights and of a chunk of inputs, before rounding adds at most 6.
/// By Cauchy-Schwarz no dot product exceeds the product of the two, which fits an `i32`.
pub const WEIGHT_LENGTH: f32 = 65_500.0;
pub const INPUT_LENGTH: f32 = 32_750.0;
const _: () = assert!((WEIGHT_LENGTH as i64 + 6) * (INPUT_LENGTH as i64 + 6) <= i32::MAX as i64);

/// A panel is two vectors of outputs wide.
pub enum Panels {
    Fixed(FixedPanels),
    /// `[panel, input, output]`.
    Float(Region<f32>),
    Packed(Packed),
    Fp4(Fp4Panels),
}

pub struct FixedPanels {
    /// `[panel, input pair, output, 2]`, perhaps [`compact`].
    weights: Region<i16>,
    /// `[panel, output]`.
    pub scales: Region<f32>,
    pub is_compact: bool,
    panel_len: usize,
}

impl FixedPanels {
    #[inline(always)]
    pub fn panel(&self, index: usize) -> &[i16] {
        &self.weights[index * self.panel_len..][..self.panel_len]
    }
}

impl Panels {
    pub fn packed(&self) -> Option<&Packed> {
        if let Self::Packed(packed) = self { Some(packed) } else { None }
    }
}

pub struct Matrix {
    pub(super) isa: Isa,
    pub(super) panels: Panels,
    pub(super) panel_count: usize,
    pub(super) inputs: usize,
    pub(super) outputs: usize,
    /// If it has one, a panel's first vector is the gate of its second.
    pub(super) gate: Option<Gate>,
    /// `[panel, output]`.
    pub(super) bias: Option<Region<f32>>,
    pub(super) activation: Activation,
    /// Its index among the matrices that have slots for adapters.
    pub adaptable: Option<usize>,
}

/// The part and the output behind a column of the panels; none for padding.
type Column = Option<(usize, usize)>;
/// The checkpoint row behind a column of dense panels.
type Source<'a> = Option<(&'a HostMatrix<'a>, usize)>;

impl Matrix {
    pub fn stacked(
        isa: Isa,
        arena: &mut Arena,
        pool: &mut Pool,
        parts: &[HostLinear<'_>],
        activation: Activation,
    ) -> Result<Self> {
        let outputs = |part: usize| (0..parts[part].weight.outputs()).map(move |output| Some((part, output)));
        let columns: Vec<_> = (0..parts.len()).flat_map(outputs).collect();
        Ok(Self { activation, ..Self::pack(isa, arena, pool, parts, &columns)? })
    }

    pub fn gated(
        isa: Isa,
        arena: &mut Arena,
        pool: &mut Pool,
        gate_and_up: [&HostLinear<'_>; 2],
        gate: Gate,
    ) -> Result<Self> {
        let outputs = gate_and_up[0].weight.outputs();
        let mut columns = Vec::new();
        for first in (0..outputs).step_by(isa.lanes()) {
            for part in 0..2 {
                columns.extend((first..first + isa.lanes()).map(|row| (row < outputs).then_some((part, row))));
            }
        }
        Ok(Self {
            outputs,
            gate: Some(gate),
            ..Self::pack(isa, arena, pool, &gate_and_up.map(HostLinear::clone), &columns)?
        })
    }

    fn pack(
        isa: Isa,
        arena: &mut Arena,
        pool: &mut Pool,
        parts: &[HostLinear<'_>],
        columns: &[Column],
    ) -> Result<Self> {
        let panel_count = columns.len().div_ceil(2 * isa.lanes());
        let panels = match &parts[0].weight {
            HostWeight::Dense(first) => {
                let source = |(part, row): (usize, usize)| match &parts[part].weight {
                    HostWeight::Dense(matrix) => (matrix, row),
                    HostWeight::Quantized(_) => panic!("the parts of a matrix are all dense or all quantised"),
                };
                let sources: Vec<_> = columns.iter().map(|column| column.map(source)).collect();
                Self::pack_dense(isa, arena, pool, first, &sources)?
            }
            HostWeight::Quantized(first) => {
                let half = |columns: &[Column]| -> Half<'_> {
                    let (part, output) = columns[0]?;
                    assert!(columns.iter().flatten().all(|column| column.0 == part), "a part ends inside a vector");
                    let HostWeight::Quantized(source) = parts[part].weight else {
                        panic!("the parts of a matrix are all dense or all quantised")
                    };
                    assert!(output > 0 || source.layout() == first.layout(), "the parts of a matrix have one layout");
                    Some((source, output..output + columns.iter().flatten().count()))
                };
                let halves: Vec<_> = columns.chunks(isa.lanes()).map(half).collect();
                match first.layout().codes {
                    Codes::Fp4 => Panels::Fp4(Fp4Panels::new(isa, arena, pool, first.layout(), &halves)?),
                    _ => Panels::Packed(Packed::new(isa, arena, pool, first.layout(), &halves)?),
                }
            }
        };
        Ok(Self {
            isa,
            panels,
            panel_count,
            inputs: parts[0].weight.inputs(),
            outputs: columns.len(),
            gate: None,
            bias: pack_bias(arena, parts, columns)?,
            activation: Activation::Identity,
            adaptable: None,
        })
    }

    fn pack_dense(
        isa: Isa,
        arena: &mut Arena,
        pool: &mut Pool,
        first: &HostMatrix<'_>,
        columns: &[Source<'_>],
    ) -> Result<Panels> {
        let (inputs, width) = (first.columns.len(), 2 * isa.lanes());
        let (depth, panel_count) = (padded(inputs), columns.len().div_ceil(width));
        let panel_len = depth * width;
        let columns_of = |panel: usize| &columns[panel * width..columns.len().min((panel + 1) * width)];

        Ok(if first.load_as == Precision::F32 {
            let mut weights = arena.zeros(panel_count * panel_len)?;
            let shared = Disjoint::new(&mut weights);
            pool.run(panel_count, |panel, _| {
                // SAFETY: each panel is one task.
                pack_float(columns_of(panel), width, unsafe { shared.part(panel * panel_len, panel_len) });
            });
            Panels::Float(weights)
        } else {
            let is_compact = first.load_as == Precision::Bf16 && isa.has_compact_weights();
            let panel_len = if is_compact { compact::len(panel_len) } else { panel_len };
            let (mut weights, mut scales) = (arena.zeros(panel_count * panel_len)?, arena.zeros(panel_count * width)?);
            let shared = (Disjoint::new(&mut weights), Disjoint::new(&mut scales));
            pool.run(panel_count, |panel, _| {
                // SAFETY: each panel is one task.
                let (weights, scales) =
                    unsafe { (shared.0.part(panel * panel_len, panel_len), shared.1.part(panel * width, width)) };
                vectorised!(isa, |simd| pack_fixed(simd, columns_of(panel), (weights, is_compact), scales));
            });
            Panels::Fixed(FixedPanels { weights, scales, is_compact, panel_len })
        })
    }

    pub fn inputs(&self) -> usize {
        self.inputs
    }

    pub fn outputs(&self) -> usize {
        self.outputs
    }

    /// Where a panel's weights lie, to ask for them and for those after them.
    #[inline(always)]
    pub(super) fn stored(&self, panel: usize) -> Range<*const u8> {
        fn addresses<T>(values: &[T]) -> Range<*const u8> {
            values.as_ptr().cast()..values.as_ptr_range().end.cast()
        }
        match &self.panels {
            Panels::Fixed(panels) => addresses(panels.panel(panel)),
            Panels::Packed(panels) => addresses(panels.panel(panel)),
            Panels::Fp4(panels) => addresses(panels.panel(panel)),
            Panels::Float(weights) => {
                let len = padded(self.inputs) * 2 * self.isa.lanes();
                addresses(&weights[panel * len..][..len])
            }
        }
    }

    /// Its inputs and outputs, and what a product with `rows` involves.
    pub fn work(&self, rows: usize) -> ([usize; 2], Option<Work>) {
        let (arithmetic, bytes) = match &self.panels {
            Panels::Fixed(panels) => (Arithmetic::Int16, size_of_val(&*panels.weights)),
            Panels::Float(weights) => (Arithmetic::Float, size_of_val(&**weights)),
            Panels::Fp4(panels) => (Arithmetic::Float, panels.bytes()),
            Panels::Packed(panels) if panels.layout.bits == 4 => (Arithmetic::Int4, panels.bytes()),
            Panels::Packed(panels) if panels.layout.rotated => (Arithmetic::Int8, panels.bytes()),
            Panels::Packed(panels) if panels.layout.is_fp8() => (Arithmetic::Float, panels.bytes()),
            Panels::Packed(panels) => (Arithmetic::Int16, panels.bytes()),
        };
        let (inputs, outputs) = (self.inputs, self.outputs * if self.gate.is_some() { 2 } else { 1 });
        let work = Work { arithmetic, multiply_adds: rows * inputs * outputs, bytes };
        ([inputs, outputs], (rows > 0).then_some(work))
    }

    /// Adds the weights of one output to `out`, so that a tied embedding needs no copy of its own.
    pub fn add_row(&self, output: usize, out: &mut [f32]) {
        assert!(self.gate.is_none() && output < self.outputs);
        let (width, depth) = (2 * self.isa.lanes(), padded(self.inputs));
        let (start, column) = (output / width * width * depth, output % width);
        match &self.panels {
            Panels::Fixed(panels) => {
                let (weights, scale) = (panels.panel(output / width), panels.scales[output]);
                for (input, value) in out[..depth].iter_mut().enumerate() {
                    let index = (input / 2 * width + column) * 2 + input % 2;
                    let weight = if panels.is_compact { compact::weight(weights, index) } else { weights[index] };
                    *value += f32::from(weight) * scale;
                }
            }
            Panels::Float(weights) => {
                for (value, line) in out[..depth].iter_mut().zip(weights[start..].chunks_exact(width)) {
                    *value += line[column];
                }
            }
            Panels::Packed(panels) => panels.add_row(output, out),
            Panels::Fp4(_) => unreachable!("the loader refuses a table in FP4"),
        }
    }
}

fn pack_bias(arena: &mut Arena, parts: &[HostLinear<'_>], columns: &[Column]) -> Result<Option<Region<f32>>> {
    if parts.iter().all(|part| part.bias.is_none()) {
        return Ok(None);
    }
    let read = |part: &HostLinear<'_>| {
        let mut values = vec![0.0; part.weight.outputs()];
        part.bias.iter().for_each(|bias| bias.read_row(0, &mut values));
        values
    };
    let (biases, mut packed) = (parts.iter().map(read).collect::<Vec<_>>(), arena.zeros(padded(columns.len()))?);
    for (packed, column) in packed.iter_mut().zip(columns) {
        *packed = column.map_or(0.0, |(part, output)| biases[part][output]);
    }
    Ok(Some(packed))
}

fn pack_float(columns: &[Source<'_>], width: usize, panel: &mut [f32]) {
    let mut values = vec![0.0; panel.len() / width];
    for (column, source) in columns.iter().enumerate() {
        let Some((matrix, row)) = source else { continue };
        matrix.read_row(*row, &mut values);
        for (line, value) in panel.chunks_exact_mut(width).zip(&values) {
            line[column] = *value;
        }
    }
}

#[inline(always)]
fn pack_fixed<S: Simd>(simd: S, columns: &[Source<'_>], (panel, is_compact): (&mut [i16], bool), scales: &mut [f32]) {
    if S::READS_COMPACT && is_compact {
        let mut weights = vec![0; panel.len() / 3 * 4];
        round_panel(simd, columns, &mut weights, scales);
        compact::compress(&weights, panel);
    } else {
        round_panel(simd, columns, panel, scales);
    }
}

#[inline(always)]
fn round_panel<S: Simd>(simd: S, columns: &[Source<'_>], panel: &mut [i16], scales: &mut [f32]) {
    let depth = panel.len() / (2 * S::LANES);
    let (mut values, mut rounded) = (vec![0.0; depth], vec![0; depth]);
    for (column, source) in columns.iter().enumerate() {
        let Some((matrix, row)) = source else { continue };
        matrix.read_row(*row, &mut values);
        scales[column] = weight_scale(simd, &values);
        let factor = simd.splat(1.0 / scales[column]);
        for (values, rounded) in values.chunks_exact(S::LANES).zip(rounded.chunks_exact_mut(S::LANES)) {
            simd.store_i16(simd.mul(simd.load(values), factor), rounded);
        }
        let lines = panel.as_chunks_mut::<2>().0.chunks_exact_mut(2 * S::LANES);
        for (line, pair) in lines.zip(rounded.as_chunks::<2>().0) {
            line[column] = *pair;
        }
    }
}

/// The smallest power of two by which `values` fit an `i16` each and `WEIGHT_LENGTH` a chunk.
#[inline(always)]
fn weight_scale<S: Simd>(simd: S, values: &[f32]) -> f32 {
    let mut longest = 0f32;
    for chunk in values.chunks(CHUNK) {
        longest = longest.max(sum_of_squares(simd, chunk));
    }
    let mut squares = simd.splat(0.0);
    for vector in values.chunks_exact(S::LANES) {
        let vector = simd.load(vector);
        squares = simd.max(simd.mul(vector, vector), squares);
    }
    let least = (longest.sqrt() / WEIGHT_LENGTH).max(simd.largest(squares).sqrt() / f32::from(i16::MAX));
    const MANTISSA: u32 = (1 << 23) - 1;
    f32::from_bits((least.max(f32::MIN_POSITIVE).to_bits() + MANTISSA) & !MANTISSA)
}

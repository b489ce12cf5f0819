//! What the checks share: devices of both kinds, made-up numbers, and ways to put them in and read them out.

use std::{ops::Range, time::Duration};

use half::bf16;
use shardfleet_backend::{
    Activation, AttentionShape, BLOCK_SIZE, Backend, Batch, BlockTable, BufferKind, Gate, HostLinear, HostMatrix,
    Limits, Norm, Pick, Precision, Result, RotaryEmbedding, SamplingRules, Slot, Span, Usage, random_bits, random_key,
};
use shardfleet_cpu::{Cpu, Isa};

use super::{Outcome, Setup};
use crate::{
    Cuda, Options,
    tuning::{Timing, Tuning},
};

/// Long enough for a sanitizer, or for two ranks that take turns on one GPU.
pub const PATIENCE: Duration = Duration::from_secs(120);

/// The limits of a rank that holds the whole vocabulary.
pub fn limits(
    sequences: usize,
    sequence_tokens: usize,
    step_tokens: usize,
    widest_input: usize,
    vocab: usize,
) -> Limits {
    Limits {
        sequences,
        sequence_tokens,
        step_tokens,
        widest_input,
        emitted_width: 0,
        images: false,
        pictures: false,
        vocab: std::iter::once(0..vocab).collect(),
        hidden_size: widest_input,
        sum_tree: None,
    }
}

pub fn options(setup: Setup, graphs: bool) -> Options {
    Options {
        ordinal: setup.ordinal,
        memory_fraction: 1.0,
        pool_given: true,
        graphs,
        overlap: true,
        split_kv: true,
        batch_invariant: true,
        tuning: None,
        share_gpu: true,
    }
}

pub fn gpu(setup: Setup, graphs: bool, rank: usize, limits: &Limits) -> Result<Cuda> {
    Cuda::new(&options(setup, graphs), setup.precision, rank, limits.clone())
}

/// Has the pools that `gpu` makes from now on use this variant of an operation on a format.
pub fn prefer(gpu: &mut Cuda, (operation, format, variant): (&str, &str, &str)) {
    let [operation, format, variant] = [operation, format, variant].map(str::to_owned);
    gpu.tuning =
        Tuning(vec![Timing { operation, format, shape: [1, 1], rows: 1, variant, micros: 0.0, same_bits: true }]);
}

pub fn cpu(limits: &Limits) -> Result<Cpu> {
    Cpu::new(Isa::available()[0], 1, 0, limits.clone())
}

/// Multiples of 1/64 from -2 to 2, which both 16-bit types hold exactly.
pub fn numbers(seed: usize, count: usize) -> Vec<f32> {
    let key = random_key(0, seed);
    (0..count as u32).map(|index| (random_bits(key, index) % 256) as f32 / 64.0 - 2.0).collect()
}

/// The same at many sizes, so that their products' sums must be rounded, and show their order.
pub fn uneven_numbers(seed: usize, count: usize) -> Vec<f32> {
    let key = random_key(4, seed);
    numbers(seed, count)
        .into_iter()
        .zip(0..)
        .map(|(x, index)| x / (1 << (random_bits(key, index) % 7)) as f32)
        .collect()
}

pub fn tokens(seed: usize, count: usize, vocab: usize) -> Vec<u32> {
    (0..count as u32).map(|index| random_bits(random_key(1, seed), index) % vocab as u32).collect()
}

/// A made-up weight, as a checkpoint would hold it.
pub struct Weight {
    bytes: Vec<u8>,
    rows: usize,
    columns: usize,
}

impl Weight {
    /// `scale` should be a power of two.
    pub fn new(seed: usize, rows: usize, columns: usize, scale: f32) -> Self {
        let bytes = numbers(seed, rows * columns).into_iter().flat_map(|x| bf16::from_f32(x * scale).to_le_bytes());
        Self { bytes: bytes.collect(), rows, columns }
    }

    /// One row of [`uneven_numbers`].
    pub fn uneven(seed: usize, columns: usize, scale: f32) -> Self {
        let bytes = uneven_numbers(seed, columns).into_iter().flat_map(|x| bf16::from_f32(x * scale).to_le_bytes());
        Self { bytes: bytes.collect(), rows: 1, columns }
    }

    pub fn part(&self, rows: Range<usize>, columns: Range<usize>) -> HostMatrix<'_> {
        let (stored_as, load_as) = (Precision::Bf16, Precision::Bf16);
        HostMatrix { bytes: &self.bytes, stored_as, load_as, stride: self.columns, rows, columns }
    }

    pub fn whole(&self) -> HostMatrix<'_> {
        self.part(0..self.rows, 0..self.columns)
    }
}

pub fn dense<B: Backend>(device: &mut B, parts: &[HostMatrix<'_>], usage: Usage) -> Result<B::Matrix> {
    device.matrix(&parts.iter().cloned().map(HostLinear::from).collect::<Vec<_>>(), Activation::Identity, usage)
}

/// A matrix with a SiLU gate, for products of up to `rows`.
pub fn gated<B: Backend>(device: &mut B, gate_and_up: [&HostLinear<'_>; 2], rows: usize) -> Result<B::Matrix> {
    device.gated_matrix(gate_and_up, Gate::Silu, Usage::Product { rows, output: BufferKind::Operands })
}

pub fn rms_norm<B: Backend>(device: &mut B, seed: usize, width: usize, epsilon: f32) -> Result<Norm<B::Vector>> {
    let weight = device.vector(&Weight::new(seed, 1, width, 1.0).whole())?;
    Ok(Norm { weight, bias: None, centred: false, in_place: false, epsilon })
}

pub fn attention_shape(blocks: usize, head_dim: usize, groups: &[Range<usize>]) -> AttentionShape {
    let frequency = |pair: usize| 10_000f32.powf(-2.0 * pair as f32 / head_dim as f32);
    let inverse_frequencies = (0..head_dim / 2).map(frequency).collect();
    AttentionShape {
        layers: 1,
        blocks,
        head_dim,
        groups: groups.to_vec(),
        rotation: RotaryEmbedding { inverse_frequencies, interleaved: false, scale: 1.0 },
        scale: None,
        windows: vec![None; 1],
        causal: true,
        fp8_scales: None,
        options: Default::default(),
    }
}

/// Groups of these sizes, one after another.
pub fn groups(sizes: &[usize]) -> Vec<Range<usize>> {
    sizes.iter().scan(0, |end, size| Some(std::mem::replace(end, *end + size)..*end)).collect()
}

pub fn span(slot: usize, start: usize, count: usize, outputs: usize) -> Span {
    Span::new(Slot(slot), start, count, outputs)
}

/// A batch that samples after each span.
pub fn sampling_batch(spans: Vec<Span>) -> Batch {
    let pick = |(row, span): (usize, &Span)| Pick { row, slot: span.slot, position: span.start + span.count };
    Batch { picks: spans.iter().enumerate().map(pick).collect(), spans, patience: PATIENCE, ..Batch::default() }
}

/// A back end whose buffers a check can reach. Values are row after row, with no padding.
pub trait Device: Backend {
    fn write(&mut self, buffer: &mut Self::Buffer, values: &[f32]) -> Result<()>;
    fn read(&mut self, buffer: &Self::Buffer, rows: usize) -> Result<Vec<Vec<f32>>>;

    fn filled(&mut self, seed: usize, rows: usize, width: usize, kind: BufferKind) -> Result<Self::Buffer> {
        let mut buffer = self.buffer(rows, width, kind)?;
        self.write(&mut buffer, &numbers(seed, rows * width))?;
        Ok(buffer)
    }

    /// Opens a sequence whose every block is block 0.
    fn open_in_one_block(&mut self, slot: usize, tokens: &[u32], prompt_length: usize, rules: SamplingRules) {
        self.open(Slot(slot), tokens, prompt_length, rules);
        self.add_blocks(Slot(slot), BlockTable::Full, &vec![0; tokens.len().div_ceil(BLOCK_SIZE)]);
    }

    /// Begins a step with a row for each of these tokens.
    fn begin_rows(&mut self, tokens: &[u32]) -> Result<()> {
        self.open_in_one_block(0, tokens, tokens.len(), SamplingRules::default());
        self.begin(&Batch {
            spans: vec![span(0, 0, tokens.len(), tokens.len())],
            patience: PATIENCE,
            ..Batch::default()
        })
    }
}

impl Device for Cpu {
    fn write(&mut self, buffer: &mut Self::Buffer, values: &[f32]) -> Result<()> {
        let width = buffer.width();
        buffer.set_rows(values.len() / width);
        values.chunks(width).enumerate().for_each(|(row, values)| buffer.row_mut(row)[..width].copy_from_slice(values));
        Ok(())
    }

    fn read(&mut self, buffer: &Self::Buffer, rows: usize) -> Result<Vec<Vec<f32>>> {
        Ok((0..rows).map(|row| buffer.row(row)[..buffer.width()].to_vec()).collect())
    }
}

impl Device for Cuda {
    fn write(&mut self, buffer: &mut Self::Buffer, values: &[f32]) -> Result<()> {
        buffer.write(&mut self.uploader, self.precision, values)
    }

    fn read(&mut self, buffer: &Self::Buffer, rows: usize) -> Result<Vec<Vec<f32>>> {
        buffer.read(self.precision, rows)
    }
}

/// The most that rounding to `precision` changes a number, as a share of it.
pub fn rounding(precision: Precision) -> f32 {
    if precision == Precision::Bf16 { 1.0 / 256.0 } else { 1.0 / 2048.0 }
}

/// Passes if each value is within `tolerance` of the expected one, as a share of the largest in its row.
pub fn compare(found: &[Vec<f32>], expected: &[Vec<f32>], tolerance: f32) -> Outcome {
    assert!(!expected.is_empty() && found.iter().map(Vec::len).eq(expected.iter().map(Vec::len)));
    let mut worst = 0f32;
    for (row, (found, expected)) in found.iter().zip(expected).enumerate() {
        let scale = expected.iter().fold(f32::MIN_POSITIVE, |scale, x| scale.max(x.abs()));
        for (column, (found, expected)) in found.iter().zip(expected).enumerate() {
            let error = (found - expected).abs() / scale;
            if error.is_nan() || error > tolerance {
                return Err(format!("row {row}, column {column} is {found}, not {expected}").into());
            }
            worst = worst.max(error);
        }
    }
    Ok(format!("error {worst:.1e}, limit {tolerance:.1e}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_comparison_fails_on_a_nan_and_judges_each_row_by_its_own_size() {
        let expected = [vec![100.0, 0.0], vec![0.5, 0.0]];
        assert!(compare(&[vec![100.0, 0.5], vec![0.5, 0.001]], &expected, 0.01).is_ok());
        assert!(compare(&[vec![100.0, 0.0], vec![0.5, 0.01]], &expected, 0.01).is_err());
        assert!(compare(&[vec![100.0, f32::NAN], vec![0.5, 0.0]], &expected, 0.01).is_err());
    }
}

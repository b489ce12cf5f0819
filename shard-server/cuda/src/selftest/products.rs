//! Matrix products and embeddings of each format of weight, against the CPU on the same weights in `f32`.

use shardfleet_backend::{
    Activation, BufferKind, HostLinear, HostMatrix, HostWeight, Limits, LoadWeights, Precision, Result, Usage, fp8,
};

use super::{
    Outcome, Setup,
    bench::{self, Device, Weight, compare, rounding},
    weights::{Kind, Source},
};
use crate::{Cuda, Options};

/// One for each thin kernel, one that takes it twice, and one for which weights are unpacked.
const ROWS: [usize; 5] = [1, 13, 30, 35, MOST_ROWS];
const MOST_ROWS: usize = 330;

/// The inputs, and the outputs of three weights.
#[derive(Clone, Copy)]
struct Shape(usize, [usize; 3]);

/// More chunks than a block has warps, and no multiple of eight.
const RAGGED: Shape = Shape(1099, [48, 37, 37]);
/// As the FP8 tensor cores need it.
const ALIGNED: Shape = Shape(384, [48, 32, 32]);

fn limits(Shape(inputs, outputs): Shape) -> Limits {
    bench::limits(1, MOST_ROWS, MOST_ROWS, inputs, outputs[2])
}

/// Rows that lose nothing when they are rounded to FP8: each 128 columns have the largest code, and a scale of their own.
fn whole_in_fp8(rows: usize, inputs: usize) -> Vec<f32> {
    let exact = |(index, x): (usize, f32)| {
        let (row, column) = (index / inputs, index % inputs);
        let value = if column % 128 == 0 { fp8::LARGEST } else { fp8::widen(fp8::narrow(128.0 * x)) };
        value / (128 << ((row + column / 128) % 3)) as f32
    };
    bench::numbers(rows, rows * inputs).into_iter().enumerate().map(exact).collect()
}

/// Stacked, gated and looked up, with biases, at each count of rows and for outputs of both kinds.
fn use_every_way(
    device: &mut impl Device,
    [first, second, third]: [HostWeight<'_>; 3],
    looks_up: bool,
) -> Result<Vec<Vec<f32>>> {
    let (inputs, widths, biases) = (first.inputs(), [first.outputs(), second.outputs()], Weight::new(7, 3, 48, 0.25));
    let biased = |weight: &HostWeight<'_>, row: usize| biases.part(row..row + 1, 0..weight.outputs());
    let [first, second, third] = [(first, 0), (second, 1), (third, 2)]
        .map(|(weight, row)| HostLinear { bias: Some(biased(&weight, row)), weight });
    let usage = |output| Usage::Product { rows: MOST_ROWS, output };
    let stacked = device.matrix(&[first, second.clone()], Activation::GeluTanh, usage(BufferKind::Operands))?;
    let gated = bench::gated(device, [&second, &third], MOST_ROWS)?;
    let plain = device.matrix(&[HostLinear { bias: None, ..third }], Activation::Identity, usage(BufferKind::Sums))?;

    let mut found = Vec::new();
    for rows in ROWS {
        let mut input = device.buffer(rows, inputs, BufferKind::Operands)?;
        device.write(&mut input, &whole_in_fp8(rows, inputs))?;
        device.begin_rows(&vec![0; rows])?;
        for (matrix, width, kind) in [
            (&stacked, widths[0] + widths[1], BufferKind::Operands),
            (&gated, widths[1], BufferKind::Operands),
            (&plain, widths[1], BufferKind::Sums),
        ] {
            let mut out = device.buffer(rows, width, kind)?;
            device.linear(&input, matrix, &mut out)?;
            found.extend(device.read(&out, rows)?);
        }
    }
    if looks_up {
        let mut out = device.buffer(4, inputs, BufferKind::Sums)?;
        device.begin_rows(&[36, 0, 9, 21])?;
        device.embed(&plain, &mut out)?;
        found.extend(device.read(&out, 4)?);
    }
    Ok(found)
}

/// Checks the products that serve by default, and then those of --no-batch-invariance.
pub fn against_floats(setup: Setup, kind: Kind) -> Outcome {
    let rounds_inputs = matches!(kind, Kind::Fp8 { round_inputs: true, .. });
    let shape @ Shape(inputs, outputs) = if rounds_inputs { ALIGNED } else { RAGGED };
    let sources = [0, 1, 2].map(|seed| Source::new(kind, seed, outputs[seed], inputs));
    let (floats, stored_as, load_as) = (sources.each_ref().map(Source::floats), Precision::F32, Precision::F32);
    let plain = [0, 1, 2].map(|index| {
        let (bytes, rows) = (bytemuck::cast_slice(&floats[index]), 0..outputs[index]);
        HostWeight::Dense(HostMatrix { bytes, stored_as, load_as, stride: inputs, rows, columns: 0..inputs })
    });
    let looks_up = !rounds_inputs
        && kind != Kind::Fp4
        && !matches!(sources[0].weight(), HostWeight::Quantized(it) if it.layout().order.is_some());
    let expected = use_every_way(&mut bench::cpu(&limits(shape))?, plain, looks_up)?;
    let findings = [true, false].map(|batch_invariant| {
        let options = Options { batch_invariant, ..bench::options(setup, false) };
        let mut gpu = Cuda::new(&options, setup.precision, 0, limits(shape))?;
        let found = use_every_way(&mut gpu, sources.each_ref().map(Source::weight), looks_up)?;
        compare(&found, &expected, 6.0 * rounding(gpu.precision))
    });
    let [invariant, free] = findings;
    free.map_err(|error| format!("with --no-batch-invariance, {error}"))?;
    invariant
}

/// Each activation, after a product.
pub fn activations(device: &mut impl Device) -> Result<Vec<Vec<f32>>> {
    let (weight, mut found) = (Weight::new(0, 37, 24, 0.25), Vec::new());
    for activation in [Activation::Gelu, Activation::QuickGelu, Activation::Relu, Activation::Silu, Activation::Tanh] {
        let matrix = LoadWeights::matrix(device, &[weight.whole().into()], activation, Usage::Table)?;
        let (input, mut out) =
            (device.filled(1, 3, 24, BufferKind::Operands)?, device.buffer(3, 37, BufferKind::Sums)?);
        device.begin_rows(&[0; 3])?;
        device.linear(&input, &matrix, &mut out)?;
        found.extend(device.read(&out, 3)?);
    }
    Ok(found)
}

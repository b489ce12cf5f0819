//! Matrix products and embeddings of each format of weight, against the CPU on the same weights in `f32`.

use std::ops::Range;

use shardfleet_backend::{
    Activation, BufferKind, Grid, HostLinear, HostMatrix, HostWeight, Layout, Limits, LoadWeights, Precision,
    Quantized, Result, random_bits, random_key,
};

use super::{
    Outcome, Setup,
    bench::{self, Device, Weight, compare, rounding},
};

/// One for each thin kernel, one that takes it twice, and one for cuBLAS.
const ROWS: [usize; 5] = [1, 13, 30, 35, 150];
/// More chunks than a block has warps, and no multiple of eight.
const INPUTS: usize = 1099;

/// Made-up codes and grids.
pub struct Packed {
    pub layout: Layout,
    pub outputs: usize,
    pub seed: usize,
}

impl Packed {
    /// Groups of `size` inputs, scattered as by act-order or not.
    pub fn layout(bits: usize, size: usize, inputs: usize, scattered: bool) -> Layout {
        let place = |input: usize| if scattered { input * 389 % inputs } else { input };
        Layout::new(bits, &(0..inputs).map(|input| (place(input) / size) as u32).collect::<Vec<_>>())
    }

    /// The same weights, as the bytes of `f32` rows.
    fn unpacked(&self) -> Vec<u8> {
        let Self { layout, outputs, .. } = self;
        let (mut codes, mut grids) =
            (vec![0; outputs * layout.columns()], vec![Grid::default(); outputs * layout.groups()]);
        self.read(0..*outputs, &mut codes, &mut grids);
        let mut values = vec![0f32; outputs * layout.inputs];
        for (index, code) in codes.into_iter().enumerate() {
            if let Some(input) = layout.input(index % layout.columns()) {
                values[index / layout.columns() * layout.inputs + input] = grids[index / layout.group_size].value(code);
            }
        }
        bytemuck::cast_slice(&values).to_vec()
    }
}

impl Quantized for Packed {
    fn layout(&self) -> &Layout {
        &self.layout
    }

    fn outputs(&self) -> usize {
        self.outputs
    }

    fn read(&self, outputs: Range<usize>, codes: &mut [u8], grids: &mut [Grid]) {
        let (layout, largest) = (&self.layout, (1u32 << self.layout.bits) - 1);
        for (index, (codes, grid)) in codes.chunks_mut(layout.group_size).zip(grids).enumerate() {
            let (output, group) = (outputs.start + index / layout.groups(), index % layout.groups());
            let bits = random_bits(random_key(self.seed as u64, output), layout.source_groups[group]);
            let scale = ((bits >> 8) % 16) as f32 - 7.5;
            *grid = Grid { scale: scale / 64.0 / (largest + 1) as f32, zero: (bits & largest) as u8 };
            for (column, code) in (group * layout.group_size..).zip(codes) {
                let drawn = ((bits ^ column as u32).wrapping_mul(0x9e37_79b9) >> 24 & largest) as u8;
                *code = if layout.input(column).is_some() { drawn } else { grid.zero };
            }
        }
    }
}

fn limits() -> Limits {
    bench::limits(1, 160, 160, INPUTS, 37)
}

/// Stacked, gated and looked up, with biases, at each count of rows and for outputs of both kinds.
fn use_every_way(
    device: &mut impl Device,
    [first, second, third]: [HostWeight<'_>; 3],
    looks_up: bool,
) -> Result<Vec<Vec<f32>>> {
    let biases = Weight::new(7, 3, 48, 0.25);
    let biased = |weight: &HostWeight<'_>, row: usize| biases.part(row..row + 1, 0..weight.outputs());
    let [first, second, third] = [(first, 0), (second, 1), (third, 2)]
        .map(|(weight, row)| HostLinear { bias: Some(biased(&weight, row)), weight });
    let stacked = device.matrix(&[first, second.clone()], Activation::GeluTanh)?;
    let gated = device.gated_matrix(&second, &third)?;
    let plain = device.matrix(&[HostLinear { bias: None, ..third }], Activation::Identity)?;

    let mut found = Vec::new();
    for rows in ROWS {
        let input = device.filled(rows, rows, INPUTS, BufferKind::Operands)?;
        device.begin_rows(&vec![0; rows])?;
        for (matrix, width, kind) in
            [(&stacked, 85, BufferKind::Operands), (&gated, 37, BufferKind::Operands), (&plain, 37, BufferKind::Sums)]
        {
            let mut out = device.buffer(rows, width, kind)?;
            device.linear(&input, matrix, &mut out)?;
            found.extend(device.read(&out, rows)?);
        }
    }
    if looks_up {
        let mut out = device.buffer(4, INPUTS, BufferKind::Sums)?;
        device.begin_rows(&[36, 0, 9, 21])?;
        device.embed(&plain, &mut out)?;
        found.extend(device.read(&out, 4)?);
    }
    Ok(found)
}

const OUTPUTS: [usize; 3] = [48, 37, 37];

fn against_floats(setup: Setup, weights: [HostWeight<'_>; 3], floats: [Vec<u8>; 3], looks_up: bool) -> Outcome {
    let (stored_as, load_as) = (Precision::F32, Precision::F32);
    let expected = [0, 1, 2].map(|index| {
        let (bytes, rows) = (&floats[index], 0..OUTPUTS[index]);
        HostWeight::Dense(HostMatrix { bytes, stored_as, load_as, stride: INPUTS, rows, columns: 0..INPUTS })
    });
    let mut gpu = bench::gpu(setup, false, 0, &limits())?;
    let expected = use_every_way(&mut bench::cpu(&limits())?, expected, looks_up)?;
    compare(&use_every_way(&mut gpu, weights, looks_up)?, &expected, 6.0 * rounding(gpu.precision))
}

pub fn dense(setup: Setup) -> Outcome {
    let weights = [0, 1, 2].map(|seed| Weight::new(seed, OUTPUTS[seed], INPUTS, 0.03125));
    let floats = [0, 1, 2].map(|seed| {
        bench::numbers(seed, OUTPUTS[seed] * INPUTS).into_iter().flat_map(|x| (x * 0.03125).to_le_bytes()).collect()
    });
    against_floats(setup, weights.each_ref().map(|weight| HostWeight::Dense(weight.whole())), floats, true)
}

pub fn packed(setup: Setup, bits: usize, group_size: usize, scattered: bool) -> Outcome {
    let layout = Packed::layout(bits, group_size, INPUTS, scattered);
    assert_eq!((layout.group_size, layout.order.is_some()), (group_size, scattered));
    let weights = [0, 1, 2].map(|seed| Packed { layout: layout.clone(), outputs: OUTPUTS[seed], seed });
    let floats = weights.each_ref().map(Packed::unpacked);
    against_floats(setup, weights.each_ref().map(|weight| HostWeight::Quantized(weight)), floats, !scattered)
}

/// Each activation, after cuBLAS.
pub fn activations(device: &mut impl Device) -> Result<Vec<Vec<f32>>> {
    let (weight, mut found) = (Weight::new(0, 37, 24, 0.25), Vec::new());
    for activation in [Activation::Gelu, Activation::Relu, Activation::Tanh] {
        let matrix = LoadWeights::matrix(device, &[weight.whole().into()], activation)?;
        let (input, mut out) =
            (device.filled(1, 3, 24, BufferKind::Operands)?, device.buffer(3, 37, BufferKind::Sums)?);
        device.begin_rows(&[0; 3])?;
        device.linear(&input, &matrix, &mut out)?;
        found.extend(device.read(&out, 3)?);
    }
    Ok(found)
}

use shardfleet_backend::{Activation, Gate, Grid, HostLinear, HostWeight, Layout, Quantized, Rounded};

use super::*;
use crate::kernels::{compact, linear::linear, matrix::Matrix, packed::RUN, scratch::Scratch};

fn product(threads: usize, input: &[Vec<f32>], matrix: &Matrix) -> Rows {
    let mut scratch = Scratch::default();
    scratch.reserve(&mut Arena::default(), matrix, input.len(), input[0].len()).unwrap();
    let mut out = buffer(&vec![vec![f32::NAN; matrix.outputs()]; input.len()]);
    linear(&mut Pool::new(threads).unwrap(), &mut scratch, &buffer(input), matrix, &mut out);
    rows_of(&out)
}

#[test]
fn products_match_the_twin_and_no_row_depends_on_the_others() {
    let (mut rng, mut arena, mut pool) = (StdRng::seed_from_u64(1), Arena::default(), Pool::new(2).unwrap());
    let shapes = (1..=13).map(|rows| (rows, 7 * rows + 2, 41 * rows - 40)).chain([
        (131, 35, 2049),
        (25, 64, 128),
        (530, 300, 70),
    ]);
    for (rows, outputs, inputs) in shapes {
        for (precision, tolerance) in [(Precision::Bf16, 1e-3), (Precision::F16, 1e-3), (Precision::F32, 2e-5)] {
            let (input, mut weights) = (random(&mut rng, rows, inputs), random(&mut rng, 2 * outputs, inputs));
            let bytes = stored(&mut weights, precision);
            let parts = [0..outputs, outputs..2 * outputs].map(|rows| host(&bytes, precision, rows, inputs).into());
            for isa in Isa::available() {
                let stacked = Matrix::stacked(isa, &mut arena, &mut pool, &parts, Activation::Identity).unwrap();
                let gated = Matrix::gated(isa, &mut arena, &mut pool, [&parts[0], &parts[1]], Gate::Silu).unwrap();
                let (plain_out, gated_out) = (product(3, &input, &stacked), product(3, &input, &gated));
                for (row, input) in input.iter().enumerate() {
                    let sums: Vec<f64> = weights.iter().map(|weights| dot(input, weights)).collect();
                    assert_close(&plain_out[row], &sums, tolerance);
                    let silu = |index: usize| sums[index] / (1.0 + (-sums[index]).exp()) * sums[outputs + index];
                    assert_close(&gated_out[row], &(0..outputs).map(silu).collect::<Vec<_>>(), 3.0 * tolerance);
                }
                assert_eq!(product(1, &input[rows - 1..], &stacked)[0], plain_out[rows - 1]);
                assert_eq!(product(1, &input[rows - 1..], &gated)[0], gated_out[rows - 1]);

                let mut unpacked = vec![0.0; padded(inputs)];
                stacked.add_row(outputs, &mut unpacked);
                assert_close(&unpacked[..inputs], &widened(&weights[outputs]), 2e-4);
            }
        }
    }
}

#[test]
fn every_weight_with_eight_significant_bits_is_compact_with_no_loss() {
    let all: Vec<i16> = (0..8).flat_map(|shift| (-255..=255).map(move |weight: i16| weight << shift)).collect();
    let mut rng = StdRng::seed_from_u64(10);
    for vector in 0..4 {
        let mut weights: Vec<i16> = (0..4 * 4096).map(|_| all[rng.random_range(0..all.len())]).collect();
        all.iter().enumerate().for_each(|(index, &it)| weights[(index / 32 * 4 + vector) * 32 + index % 32] = it);
        let mut words = vec![0; compact::len(weights.len())];
        compact::compress(&weights, &mut words);
        assert!((0..weights.len()).all(|index| compact::weight(&words, index) == weights[index]));
    }
}

#[test]
fn compact_weights_give_the_bits_of_whole_ones() {
    let (mut rng, mut arena, mut pool) = (StdRng::seed_from_u64(11), Arena::default(), Pool::new(2).unwrap());
    let mut weights = random(&mut rng, 70, 300);
    // `f16` holds all of these too, and is never made compact.
    let size = |rng: &mut StdRng| f32::from(rng.random_range(-255..=255i16)) * 2f32.powi(rng.random_range(-14..0));
    weights.iter_mut().flatten().for_each(|weight| *weight = size(&mut rng));
    for (isa, rows) in Isa::available().into_iter().flat_map(|isa| [(isa, 3), (isa, 60)]) {
        let input = random(&mut rng, rows, 300);
        let [compact, whole] = [Precision::Bf16, Precision::F16].map(|precision| {
            let bytes = stored(&mut weights, precision);
            let parts = [host(&bytes, precision, 0..70, 300).into()];
            product(2, &input, &Matrix::stacked(isa, &mut arena, &mut pool, &parts, Activation::Identity).unwrap())
        });
        assert_eq!(compact, whole);
    }
}

#[test]
fn fixed_point_survives_aligned_rows_outliers_zeros_and_any_magnitude() {
    let (mut rng, mut arena, mut pool) = (StdRng::seed_from_u64(2), Arena::default(), Pool::new(1).unwrap());
    let mut rows = random(&mut rng, 40, 300);
    for (index, row) in rows.iter_mut().enumerate() {
        match index % 4 {
            0 => row.fill(1.0 + index as f32 / 41.0),
            1 => row[index] = -3000.0,
            _ => {}
        }
        row.iter_mut().for_each(|value| *value *= 10f32.powi(index as i32 % 13 - 6));
    }
    rows.push(vec![0.0; 300]);
    let bytes = stored(&mut rows, Precision::Bf16);
    for isa in Isa::available() {
        let matrix = Matrix::stacked(
            isa,
            &mut arena,
            &mut pool,
            &[host(&bytes, Precision::Bf16, 0..41, 300).into()],
            Activation::Identity,
        )
        .unwrap();
        // A row times itself is the largest sum that the integers can be asked to hold.
        for (input, out) in rows.iter().zip(product(1, &rows, &matrix)) {
            for (weights, got) in rows.iter().zip(out) {
                let lengths = (dot(input, input) * dot(weights, weights)).sqrt();
                assert!((f64::from(got) - dot(input, weights)).abs() <= 2e-4 * lengths);
            }
        }
    }
}

/// The normal distribution, by Simpson's rule.
pub(super) fn share_below(x: f64) -> f64 {
    let (density, step) = (|x: f64| (-0.5 * x * x).exp() / std::f64::consts::TAU.sqrt(), x.clamp(-9.0, 9.0) / 400.0);
    let slice = |start: f64| (density(start) + 4.0 * density(start + step / 2.0) + density(start + step)) * step / 6.0;
    0.5 + (0..400).map(|index| slice(f64::from(index) * step)).sum::<f64>()
}

fn plain_activation(activation: Activation, x: f64) -> f64 {
    match activation {
        Activation::Identity => x,
        Activation::Gelu => x * share_below(x),
        Activation::GeluTanh => {
            0.5 * x * (1.0 + (std::f64::consts::FRAC_2_PI.sqrt() * (x + 0.044715 * x.powi(3))).tanh())
        }
        Activation::QuickGelu => x / (1.0 + (-1.702 * x).exp()),
        Activation::Silu => x / (1.0 + (-x).exp()),
        Activation::Relu => x.max(0.0),
        Activation::Tanh => x.tanh(),
    }
}

#[test]
fn biases_come_before_activations_and_gates() {
    let (mut rng, mut arena, mut pool) = (StdRng::seed_from_u64(5), Arena::default(), Pool::new(1).unwrap());
    let (mut weights, mut biases) = (random(&mut rng, 38, 1), random(&mut rng, 1, 19));
    let (weight_bytes, bias_bytes) = (stored(&mut weights, Precision::F32), stored(&mut biases, Precision::F32));
    let plain = HostLinear::from(host(&weight_bytes, Precision::F32, 0..19, 1));
    let bias = Some(host(&bias_bytes, Precision::F32, 0..1, 19));
    let biased = HostLinear { bias, ..host(&weight_bytes, Precision::F32, 19..38, 1).into() };
    let input = [0.0, 1e-3, -0.5, 2.0, -5.0, 30.0, -1e4].map(|x| vec![x]);
    let sum = |row: usize, output: usize| {
        dot(&input[row], &weights[output]) + output.checked_sub(19).map_or(0.0, |index| f64::from(biases[0][index]))
    };
    for isa in Isa::available() {
        use Activation::*;
        for activation in [Identity, Gelu, GeluTanh, QuickGelu, Relu, Silu, Tanh] {
            let matrix = Matrix::stacked(isa, &mut arena, &mut pool, &[plain.clone(), biased.clone()], activation);
            for (row, out) in product(1, &input, &matrix.unwrap()).iter().enumerate() {
                let expected: Vec<_> = (0..38).map(|output| plain_activation(activation, sum(row, output))).collect();
                assert_close(out, &expected, 2e-6);
            }
        }
        let gated = Matrix::gated(isa, &mut arena, &mut pool, [&biased, &biased], Gate::Silu).unwrap();
        for (row, out) in product(1, &input, &gated).iter().enumerate() {
            let expected: Vec<_> =
                (19..38).map(|output| sum(row, output)).map(|x| x * x / (1.0 + (-x).exp())).collect();
            assert_close(out, &expected, 2e-6);
        }
    }
}

struct Codes {
    layout: Layout,
    codes: Vec<u8>,
    grids: Vec<Grid>,
}

impl Codes {
    /// Output 0 has the largest code throughout, which is what could saturate a sum.
    fn random(rng: &mut StdRng, layout: &Layout, outputs: usize) -> Self {
        let top = ((1u32 << layout.bits) - 1) as u8;
        let grid = |_| Grid { scale: rng.random_range(-1.0..1.0) / f32::from(top), zero: rng.random_range(0..=top) };
        let grids: Vec<_> = (0..outputs * layout.groups()).map(grid).map(|it| Grid::from_bits(it.to_bits())).collect();
        let code = |index: usize| match layout.input(index % layout.columns()) {
            None => grids[index / layout.group_size].zero,
            Some(_) if index < layout.columns() => top,
            Some(_) => rng.random_range(0..=top),
        };
        Self { layout: layout.clone(), codes: (0..outputs * layout.columns()).map(code).collect(), grids }
    }

    fn linear(&self) -> HostLinear<'_> {
        HostLinear { weight: HostWeight::Quantized(self), bias: None }
    }

    /// `[output, packed column]`.
    fn values(&self) -> Rows {
        let values = self
            .codes
            .iter()
            .enumerate()
            .map(|(i, code)| self.layout.value(self.grids[i / self.layout.group_size], *code));
        values.collect::<Vec<_>>().chunks(self.layout.columns()).map(<[f32]>::to_vec).collect()
    }
}

impl Quantized for Codes {
    fn layout(&self) -> &Layout {
        &self.layout
    }

    fn outputs(&self) -> usize {
        self.grids.len() / self.layout.groups()
    }

    fn read(&self, outputs: Range<usize>, codes: &mut [u8], grids: &mut [Grid]) {
        let (columns, groups) = (self.layout.columns(), self.layout.groups());
        codes.copy_from_slice(&self.codes[outputs.start * columns..outputs.end * columns]);
        grids.copy_from_slice(&self.grids[outputs.start * groups..outputs.end * groups]);
    }
}

/// `input` in packed order, and for 4-bit weights rounded as the kernel promises to.
fn plain_rounding(layout: &Layout, input: &[f32]) -> Vec<f32> {
    let mut packed: Vec<_> = (0..layout.columns()).map(|it| layout.input(it).map_or(0.0, |it| input[it])).collect();
    for run in packed.chunks_mut(RUN).filter(|_| layout.bits == 4) {
        let largest = run.iter().fold(1e-30f32, |largest, x| largest.max(x.abs()));
        run.iter_mut().for_each(|x| *x = (*x * (127.0 / largest)).round_ties_even() * largest / 127.0);
    }
    packed
}

#[test]
fn integer_products_match_the_twin_and_no_row_depends_on_the_others() {
    let (mut rng, mut arena, mut pool) = (StdRng::seed_from_u64(6), Arena::default(), Pool::new(2).unwrap());
    let in_order = |inputs: Range<u32>, size: u32| inputs.map(|input| input / size).collect::<Vec<_>>();
    let scattered: Vec<u32> = (0..200).map(|_| rng.random_range(0..5)).collect();
    let cases = [
        (1, 1, in_order(0..1, 32), 32),
        (7, 37, in_order(0..96, 32), 32),
        (131, 21, in_order(0..250, 64), 64),
        (64, 48, in_order(0..230, 128), 128),
        (3, 9, in_order(100..256, 128), 32),
        (65, 17, scattered, 64),
        (70, 40, in_order(0..608, 32), 32),
    ];
    for ((rows, outputs, groups, group_size), bits) in cases.iter().flat_map(|case| [(case, 4), (case, 8)]) {
        // The twin leaves out the rounding to 16 bits, as it does for dense weights.
        let (layout, tolerance) = (Layout::new(bits, groups), if bits == 4 { 2e-6 } else { 3e-4 });
        assert!(layout.group_size == *group_size || layout.order.is_some());
        let mut input = random(&mut rng, *rows, groups.len());
        for (index, row) in input.iter_mut().enumerate().skip(1).take(6) {
            match index {
                1..=3 => row.fill(2.0 - index as f32),
                4 => row[0] = 500.0,
                _ => row.iter_mut().for_each(|x| *x = x.abs()),
            }
        }
        let [first, gate, up] = [16, *outputs, *outputs].map(|outputs| Codes::random(&mut rng, &layout, outputs));
        let weights = [first.values(), gate.values(), up.values()].concat();
        for isa in Isa::available() {
            let parts = [first.linear(), gate.linear()];
            let stacked = Matrix::stacked(isa, &mut arena, &mut pool, &parts, Activation::Identity).unwrap();
            let gated = Matrix::gated(isa, &mut arena, &mut pool, [&gate.linear(), &up.linear()], Gate::Silu).unwrap();
            let (plain_out, gated_out) = (product(3, &input, &stacked), product(3, &input, &gated));
            for (row, input) in input.iter().enumerate() {
                let rounded = plain_rounding(&layout, input);
                let sums: Vec<f64> = weights.iter().map(|weights| dot(&rounded, weights)).collect();
                assert_close(&plain_out[row], &sums[..16 + outputs], tolerance);
                let silu = |index: usize| sums[index] / (1.0 + (-sums[index]).exp()) * sums[outputs + index];
                assert_close(&gated_out[row], &(16..16 + outputs).map(silu).collect::<Vec<_>>(), 10.0 * tolerance);
            }
            assert_eq!(product(1, &input[rows - 1..], &stacked)[0], plain_out[rows - 1]);
            assert_eq!(product(1, &input[rows / 2..], &gated), gated_out[rows / 2..]);

            for output in (0..16 + outputs).filter(|_| layout.order.is_none()) {
                let mut unpacked = vec![0.0; padded(layout.inputs)];
                stacked.add_row(output, &mut unpacked);
                assert_eq!(unpacked, weights[output][..unpacked.len()]);
            }
        }
    }
}

#[test]
fn fp8_products_match_the_twin_in_whole_and_cut_blocks() {
    let mut rng = StdRng::seed_from_u64(9);
    for inputs in [0..256, 20..290, 96..1000] {
        let blocks: Vec<u32> = inputs.clone().map(|input| input / 128).collect();
        let layout = Layout { codes: shardfleet_backend::Codes::Fp8 { round_inputs: true }, ..Layout::new(8, &blocks) };
        let mut weights = Codes::random(&mut rng, &layout, 37);
        weights.grids.iter_mut().for_each(|grid| grid.zero = 0);
        for (index, code) in weights.codes.iter_mut().enumerate() {
            // Padding is zero, and so are the two codes that are not numbers.
            *code *= u8::from(layout.input(index % layout.columns()).is_some() && *code & 0x7f != 0x7f);
        }
        let (input, values) = (random(&mut rng, 29, inputs.len()), weights.values());
        for isa in Isa::available() {
            let (mut arena, mut pool) = (Arena::default(), Pool::new(2).unwrap());
            let matrix =
                Matrix::stacked(isa, &mut arena, &mut pool, &[weights.linear()], Activation::Identity).unwrap();
            let together = product(3, &input, &matrix);
            for (row, found) in input.iter().zip(&together) {
                let packed: Vec<f32> =
                    (0..layout.columns()).map(|at| layout.input(at).map_or(0.0, |it| row[it])).collect();
                let expected: Vec<f64> = values.iter().map(|weights| dot(&packed, weights)).collect();
                let largest = expected.iter().fold(0f64, |largest, x| largest.max(x.abs()));
                assert!(found.iter().zip(&expected).all(|(a, b)| (f64::from(*a) - b).abs() < 1e-5 * largest));
                assert_eq!(&product(1, std::slice::from_ref(row), &matrix)[0], found);
            }
        }
    }
}

fn hadamard_sign(row: usize, column: usize) -> f32 {
    if (row & column).count_ones().is_multiple_of(2) { 1.0 } else { -1.0 }
}

#[test]
fn rotated_products_never_saturate() {
    let (mut rng, mut arena, mut pool) = (StdRng::seed_from_u64(7), Arena::default(), Pool::new(1).unwrap());
    let weights = Codes::random(&mut rng, &Layout::rotated(0..64), 5);
    // Each of these is already whole at the scale that it gets, so the product is exact.
    let rotated: Rows = [[64, 63], [-64, -63], [127, -127], [0, 127], [-127, 0]]
        .map(|pair: [i8; 2]| pair.map(f32::from).repeat(32))
        .into();
    let unrotate =
        |row: &Vec<f32>| (0..64).map(|i| (0..64).map(|j| row[j] * hadamard_sign(i, j) / 64.0).sum()).collect();
    let input: Rows = rotated.iter().map(unrotate).collect();
    for isa in Isa::available() {
        let matrix = Matrix::stacked(isa, &mut arena, &mut pool, &[weights.linear()], Activation::Identity).unwrap();
        for (out, rotated) in product(1, &input, &matrix).iter().zip(&rotated) {
            assert_close(out, &weights.values().iter().map(|it| dot(rotated, it)).collect::<Vec<_>>(), 2e-6);
        }
    }
}

#[test]
fn any_slice_of_rotated_weights_is_near_the_dense_one_despite_outliers_and_no_row_depends_on_the_others() {
    let (mut rng, mut arena, mut pool) = (StdRng::seed_from_u64(8), Arena::default(), Pool::new(2).unwrap());
    let mut weights = random(&mut rng, 37, 300);
    let bytes = stored(&mut weights, Precision::Bf16);
    for (rows, columns) in [(1, 0..300), (13, 0..100), (131, 100..200), (5, 200..300), (3, 64..256), (2, 70..90)] {
        let mut input = random(&mut rng, rows + 2, columns.len());
        input[0].fill(0.0);
        input[1][3] = 40.0;
        let slice = HostMatrix { columns: columns.clone(), ..host(&bytes, Precision::Bf16, 0..37, 300) };
        let rounded = Rounded::rotated(slice);
        let parts = [HostLinear { weight: HostWeight::Quantized(&rounded), bias: None }];
        for isa in Isa::available() {
            let matrix = Matrix::stacked(isa, &mut arena, &mut pool, &parts, Activation::Identity).unwrap();
            let out = product(3, &input, &matrix);
            for (input, out) in input.iter().zip(&out) {
                for (weights, &got) in weights.iter().zip(out) {
                    let typical = (dot(input, input) * dot(weights, weights) / 300.0).sqrt();
                    assert!((f64::from(got) - dot(input, &weights[columns.clone()])).abs() <= 0.045 * typical);
                }
            }
            assert_eq!(product(1, &input[rows + 1..], &matrix)[0], out[rows + 1]);
        }
    }
}

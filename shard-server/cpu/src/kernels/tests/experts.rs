use shardfleet_backend::{Activation, Choice, Gate, Grid, HostLinear, HostWeight, Layout, Quantized, Routing};

use super::*;
use crate::kernels::{
    experts::{Experts, Mixer},
    matrix::Matrix,
    scratch::Scratch,
};

const EXPERTS: usize = 5;
const HIDDEN: usize = 40;
const COLUMNS: usize = 21;

/// Random FP4 weights.
struct Fp4 {
    layout: Layout,
    codes: Vec<u8>,
    grids: Vec<Grid>,
}

impl Fp4 {
    fn new(rng: &mut StdRng, outputs: usize, inputs: usize) -> Self {
        let layout = Layout::fp4(inputs);
        let code = |index: usize| if index % layout.columns() < inputs { rng.random_range(0..16) } else { 0 };
        let codes = (0..outputs * layout.columns()).map(code).collect();
        let grid = |index: usize| Grid {
            scale: (1 + index / layout.groups() % 3) as f32 / 30.0,
            zero: rng.random_range(0x28..0x40),
        };
        Self { grids: (0..outputs * layout.groups()).map(grid).collect(), codes, layout }
    }

    fn linear(&self) -> HostLinear<'_> {
        HostLinear { weight: HostWeight::Quantized(self), bias: None }
    }

    fn times(&self, input: &[f32]) -> Vec<f64> {
        let value = |(index, &code): (usize, &u8)| self.layout.value(self.grids[index / self.layout.group_size], code);
        let values: Vec<f32> = self.codes.iter().enumerate().map(value).collect();
        values.chunks(self.layout.columns()).map(|weights| dot(input, weights)).collect()
    }
}

impl Quantized for Fp4 {
    fn layout(&self) -> &Layout {
        &self.layout
    }

    fn outputs(&self) -> usize {
        self.grids.len() / self.layout.groups()
    }

    fn read(&self, outputs: Range<usize>, codes: &mut [u8], grids: &mut [Grid]) {
        codes.copy_from_slice(&self.codes[outputs.start * self.layout.columns()..][..codes.len()]);
        grids.copy_from_slice(&self.grids[outputs.start * self.layout.groups()..][..grids.len()]);
    }
}

fn plain_gate(gate: Gate, g: f64, u: f64) -> f64 {
    let sigmoid = |x: f64| 1.0 / (1.0 + (-x).exp());
    match gate {
        Gate::Silu => g * sigmoid(g) * u,
        Gate::Gelu => g * super::products::share_below(g) * u,
        Gate::GeluTanh => {
            0.5 * g * (1.0 + ((2.0 / std::f64::consts::PI).sqrt() * (g + 0.044715 * g.powi(3))).tanh()) * u
        }
        Gate::ScaledGeluTanh { factor } => f64::from(factor) * plain_gate(Gate::GeluTanh, g, u),
        Gate::Clamped { alpha, limit } => {
            let (g, u) = (g.min(limit.into()), u.clamp((-limit).into(), limit.into()));
            g * sigmoid(f64::from(alpha) * g) * (u + 1.0)
        }
    }
}

/// The result, and how many experts were read.
fn mix(threads: usize, experts: &Experts, input: &[Vec<f32>], logits: &[Vec<f32>]) -> (Rows, usize) {
    let mut mixer = Mixer::new(&mut Arena::default(), threads, experts.shape(), input.len()).unwrap();
    let (mut pool, mut out) = (Pool::new(threads).unwrap(), buffer(&vec![vec![f32::NAN; HIDDEN]; input.len()]));
    let read = mixer.mix((&mut pool, &mut Scratch::default()), [&buffer(input), &buffer(logits)], experts, &mut out);
    (rows_of(&out), read)
}

#[test]
fn a_mixture_in_fp4_matches_the_twin_over_several_passes_and_a_row_alone_reads_only_its_experts() {
    let (mut rng, mut arena, mut pool) = (StdRng::seed_from_u64(11), Arena::default(), Pool::new(2).unwrap());
    let shapes = [[COLUMNS, HIDDEN], [COLUMNS, HIDDEN], [HIDDEN, COLUMNS]];
    let weights: Vec<_> =
        (0..EXPERTS).map(|_| shapes.map(|[outputs, inputs]| Fp4::new(&mut rng, outputs, inputs))).collect();
    let (choice_bias, scales) = (vec![0.0; EXPERTS], vec![1.0; EXPERTS]);
    let routing =
        Routing { chosen: 2, sigmoid: false, choice_bias, groups: 1, kept_groups: 1, renormalize: true, scales };
    for (gate, rows) in [
        (Gate::Silu, 1100),
        (Gate::Gelu, 7),
        (Gate::GeluTanh, 9),
        (Gate::ScaledGeluTanh { factor: 0.5 }, 5),
        (Gate::Clamped { alpha: 1.702, limit: 0.5 }, 30),
    ] {
        let (input, logits) = (random(&mut rng, rows, HIDDEN), random(&mut rng, rows, EXPERTS));
        let twin = |(input, logits): (&Vec<f32>, &Vec<f32>)| {
            let (mut choices, mut sum) = ([Choice::default(); 2], vec![0.0; HIDDEN]);
            routing.choose(logits, &mut [0; 2 * EXPERTS], &mut choices);
            for Choice { expert, weight } in choices {
                let [g, u, down] = &weights[expert as usize];
                let gated: Vec<f32> = g
                    .times(input)
                    .into_iter()
                    .zip(u.times(input))
                    .map(|(g, u)| plain_gate(gate, g, u) as f32)
                    .collect();
                sum.iter_mut().zip(down.times(&gated)).for_each(|(sum, x)| *sum += f64::from(weight) * x);
            }
            sum
        };
        let expected: Vec<_> = input.iter().zip(&logits).map(twin).collect();
        for isa in Isa::available() {
            let mut experts = Experts { routing: routing.clone(), inputs: Vec::new(), outputs: Vec::new() };
            for [g, u, down] in &weights {
                experts
                    .inputs
                    .push(Matrix::gated(isa, &mut arena, &mut pool, [&g.linear(), &u.linear()], gate).unwrap());
                experts
                    .outputs
                    .push(Matrix::stacked(isa, &mut arena, &mut pool, &[down.linear()], Activation::Identity).unwrap());
            }
            let (found, _) = mix(3, &experts, &input, &logits);
            found.iter().zip(&expected).for_each(|(found, expected)| assert_close(found, expected, 1e-5));
            assert_eq!(mix(1, &experts, &input[rows - 1..], &logits[rows - 1..]), (found[rows - 1..].to_vec(), 2));
        }
    }
}

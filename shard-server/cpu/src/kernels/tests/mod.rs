//! Each kernel against a plain twin in `f64`, on odd shapes and every instruction set that this processor has.

mod attention;
mod delta_net;
mod experts;
mod images;
mod products;

use std::{
    ops::Range,
    sync::atomic::{AtomicUsize, Ordering},
};

use half::{bf16, f16};
use rand::{Rng, SeedableRng, rngs::StdRng};
use shardfleet_backend::{HostMatrix, Norm, Pooling, Precision, Slot, Span};

use super::{norm::add_norm, pool::Pool, rows::pool_spans, simd::Isa};
use crate::{
    buffer::{Buffer, padded},
    memory::{Arena, Region},
};

type Rows = Vec<Vec<f32>>;

fn random(rng: &mut StdRng, rows: usize, width: usize) -> Rows {
    (0..rows).map(|_| (0..width).map(|_| rng.random_range(-1.0..1.0)).collect()).collect()
}

fn buffer(rows: &[Vec<f32>]) -> Buffer {
    let mut buffer = Buffer::new(&mut Arena::default(), rows.len(), rows[0].len()).unwrap();
    rows.iter().enumerate().for_each(|(index, row)| buffer.row_mut(index)[..row.len()].copy_from_slice(row));
    buffer
}

fn rows_of(buffer: &Buffer) -> Rows {
    assert!((0..buffer.rows()).all(|row| buffer.row(row)[buffer.width()..].iter().all(|pad| *pad == 0.0)));
    (0..buffer.rows()).map(|row| buffer.row(row)[..buffer.width()].to_vec()).collect()
}

fn widened(values: &[f32]) -> Vec<f64> {
    values.iter().copied().map(f64::from).collect()
}

fn dot(a: &[f32], b: &[f32]) -> f64 {
    a.iter().zip(b).map(|(a, b)| f64::from(*a) * f64::from(*b)).sum()
}

/// The error may be `tolerance` times the row's largest value, or times one if that is less.
#[track_caller]
fn assert_close(got: &[f32], expected: &[f64], tolerance: f64) {
    assert_eq!(got.len(), expected.len());
    let scale = expected.iter().fold(1f64, |largest, value| largest.max(value.abs()));
    for (got, expected) in got.iter().zip(expected) {
        assert!((f64::from(*got) - expected).abs() <= tolerance * scale, "{got} is not {expected}");
    }
}

/// Rounds `rows` to `precision`, and gives them as a checkpoint would hold them.
fn stored(rows: &mut Rows, precision: Precision) -> Vec<u8> {
    let mut bytes = Vec::new();
    for value in rows.iter_mut().flatten() {
        match precision {
            Precision::Bf16 => *value = bf16::from_f32(*value).to_f32(),
            Precision::F16 => *value = f16::from_f32(*value).to_f32(),
            Precision::F32 => {}
        }
        match precision {
            Precision::Bf16 => bytes.extend(bf16::from_f32(*value).to_le_bytes()),
            Precision::F16 => bytes.extend(f16::from_f32(*value).to_le_bytes()),
            Precision::F32 => bytes.extend(value.to_le_bytes()),
        }
    }
    bytes
}

fn host(bytes: &[u8], precision: Precision, rows: Range<usize>, inputs: usize) -> HostMatrix<'_> {
    HostMatrix { bytes, stored_as: precision, load_as: precision, stride: inputs, rows, columns: 0..inputs }
}

fn norm(weight: &[f32], bias: Option<&[f32]>, centred: bool, in_place: bool) -> Norm<Region<f32>> {
    let vector = |values: &[f32]| {
        let mut vector = Arena::default().zeros(padded(values.len())).unwrap();
        vector[..values.len()].copy_from_slice(values);
        vector
    };
    Norm { weight: vector(weight), bias: bias.map(vector), centred, in_place, epsilon: 0.01 }
}

fn plain_norm(values: &[f32], norm: &Norm<Region<f32>>) -> Vec<f64> {
    let (values, count) = (widened(values), values.len() as f64);
    let mean = if norm.centred { values.iter().sum::<f64>() / count } else { 0.0 };
    let spread = (values.iter().map(|x| (x - mean).powi(2)).sum::<f64>() / count + f64::from(norm.epsilon)).sqrt();
    let bias = |index: usize| norm.bias.as_ref().map_or(0.0, |bias| f64::from(bias[index]));
    values.iter().enumerate().map(|(i, x)| (x - mean) / spread * f64::from(norm.weight[i]) + bias(i)).collect()
}

#[test]
fn each_kind_of_norm_matches_the_twin() {
    let (mut rng, mut pool) = (StdRng::seed_from_u64(3), Pool::new(2).unwrap());
    for (isa, (rows, width)) in Isa::available().into_iter().flat_map(|isa| [(isa, (1, 5)), (isa, (19, 77))]) {
        for kind in 0..8 {
            let [residual, delta, vectors] = [rows, rows, 2].map(|rows| random(&mut rng, rows, width));
            let norm = norm(&vectors[0], (kind & 1 > 0).then_some(&vectors[1]), kind & 2 > 0, kind & 4 > 0);
            let (mut sums, mut out) = (buffer(&residual), buffer(&delta));
            add_norm(isa, &mut pool, &mut sums, Some(&buffer(&delta)), &norm, &mut out);
            let (sums, out) = (rows_of(&sums), rows_of(&out));
            for row in 0..rows {
                let sum: Vec<f32> = residual[row].iter().zip(&delta[row]).map(|(a, b)| a + b).collect();
                assert_close(&out[row], &plain_norm(&sum, &norm), 1e-6);
                assert_eq!(&sums[row], if norm.in_place { &out[row] } else { &sum });
            }
        }
    }
}

#[test]
fn each_span_is_pooled_alone() {
    let input = buffer(&[vec![9.0, 9.0], vec![1.0, -8.0], vec![5.0, -1.0], vec![3.0, -3.0]]);
    let spans = [1, 3].map(|count| Span::new(Slot(0), 0, count, count));
    for (pooling, expected) in [
        (Pooling::First, [1.0, -8.0]),
        (Pooling::Last, [3.0, -3.0]),
        (Pooling::Mean, [3.0, -4.0]),
        (Pooling::Max, [5.0, -1.0]),
    ] {
        let mut out = buffer(&vec![vec![f32::NAN; 2]; 3]);
        pool_spans(&input, &spans, pooling, &mut out);
        assert_eq!(rows_of(&out), [[9.0, 9.0], expected]);
    }
}

#[test]
fn the_pool_runs_each_task_once_even_after_its_threads_have_slept() {
    let mut pool = Pool::new(5).unwrap();
    for round in 0..3000 {
        let runs: Vec<AtomicUsize> = (0..round % 37).map(|_| AtomicUsize::new(0)).collect();
        pool.run(runs.len(), |task, _| _ = runs[task].fetch_add(1, Ordering::Relaxed));
        assert!(runs.iter().all(|count| count.load(Ordering::Relaxed) == 1));
        if round % 500 == 0 {
            std::thread::sleep(std::time::Duration::from_millis(5));
        }
    }
}

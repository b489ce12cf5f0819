//! Each kernel against a plain twin in `f64`, on odd shapes and every instruction set that this processor has.

use std::{
    ops::Range,
    sync::atomic::{AtomicUsize, Ordering},
};

use half::{bf16, f16};
use rand::{Rng, SeedableRng, rngs::StdRng, seq::SliceRandom};
use shardfleet_backend::{AttentionShape, BLOCK_SIZE, HostMatrix, Precision};

use super::{
    attention::{Attention, Queries},
    kv_pool::{KvPool, Place},
    linear::{FixedInput, linear},
    matrix::Matrix,
    norm::add_norm,
    pool::Pool,
    simd::Isa,
};
use crate::{
    buffer::{Buffer, padded},
    memory::Arena,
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

fn product(threads: usize, input: &[Vec<f32>], matrix: &Matrix) -> Rows {
    let mut fixed = FixedInput::new(&mut Arena::default(), input.len(), input[0].len()).unwrap();
    let mut out = buffer(&vec![vec![f32::NAN; matrix.outputs()]; input.len()]);
    linear(&mut Pool::new(threads).unwrap(), &mut fixed, &buffer(input), matrix, &mut out);
    rows_of(&out)
}

#[test]
fn products_match_the_twin_and_no_row_depends_on_the_others() {
    let (mut rng, mut arena, mut pool) = (StdRng::seed_from_u64(1), Arena::default(), Pool::new(2).unwrap());
    let shapes = (1..=13).map(|rows| (rows, 7 * rows + 2, 41 * rows - 40)).chain([(131, 35, 2049), (25, 64, 128)]);
    for (rows, outputs, inputs) in shapes {
        for (precision, tolerance) in [(Precision::Bf16, 1e-3), (Precision::F16, 1e-3), (Precision::F32, 2e-5)] {
            let (input, mut weights) = (random(&mut rng, rows, inputs), random(&mut rng, 2 * outputs, inputs));
            let bytes = stored(&mut weights, precision);
            let parts = [0..outputs, outputs..2 * outputs].map(|rows| host(&bytes, precision, rows, inputs));
            for isa in Isa::available() {
                let stacked = Matrix::stacked(isa, &mut arena, &mut pool, &parts).unwrap();
                let gated = Matrix::gated(isa, &mut arena, &mut pool, &parts[0], &parts[1]).unwrap();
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
                stacked.read_row(outputs, &mut unpacked);
                assert_close(
                    &unpacked[..inputs],
                    &weights[outputs].iter().map(|w| f64::from(*w)).collect::<Vec<_>>(),
                    2e-4,
                );
            }
        }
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
        let matrix = Matrix::stacked(isa, &mut arena, &mut pool, &[host(&bytes, Precision::Bf16, 0..41, 300)]).unwrap();
        // A row times itself is the largest sum that the integers can be asked to hold.
        for (input, out) in rows.iter().zip(product(1, &rows, &matrix)) {
            for (weights, got) in rows.iter().zip(out) {
                let lengths = (dot(input, input) * dot(weights, weights)).sqrt();
                assert!((f64::from(got) - dot(input, weights)).abs() <= 2e-4 * lengths);
            }
        }
    }
}

#[test]
fn the_norm_matches_the_twin() {
    let mut rng = StdRng::seed_from_u64(3);
    for (isa, (rows, width)) in Isa::available().into_iter().flat_map(|isa| [(isa, (1, 5)), (isa, (19, 77))]) {
        let [residual, delta, weight] = [rows, rows, 1].map(|rows| random(&mut rng, rows, width));
        let (mut sums, mut out) = (buffer(&residual), buffer(&delta));
        let mut pool = Pool::new(2).unwrap();
        add_norm(isa, &mut pool, &mut sums, Some(&buffer(&delta)), buffer(&weight).row(0), 0.01, &mut out);
        for row in 0..rows {
            let sum: Vec<f32> = residual[row].iter().zip(&delta[row]).map(|(a, b)| a + b).collect();
            assert_eq!(rows_of(&sums)[row], sum);
            let rms = (dot(&sum, &sum) / width as f64 + 0.01).sqrt();
            let expected: Vec<f64> = sum.iter().zip(&weight[0]).map(|(x, w)| f64::from(x * w) / rms).collect();
            assert_close(&rows_of(&out)[row], &expected, 1e-6);
        }
    }
}

fn plain_attention(shape: &AttentionShape, qkv: &[Vec<f32>], position: usize) -> Vec<f64> {
    let dim = shape.head_dim;
    let head = |position: usize, index: usize| qkv[position][index * dim..][..dim].to_vec();
    let rotated = |position: usize, index: usize| {
        let mut head = head(position, index);
        for (pair, frequency) in shape.rotation.inverse_frequencies.iter().enumerate() {
            let ((sin, cos), a, b) = ((position as f32 * frequency).sin_cos(), head[pair], head[pair + dim / 2]);
            (head[pair], head[pair + dim / 2]) = (a * cos - b * sin, b * cos + a * sin);
        }
        head
    };
    let cached = |head: Vec<f32>| head.into_iter().map(|x| f16::from_f32(x).to_f32()).collect::<Vec<_>>();
    let mut out = Vec::new();
    for (kv_head, group) in shape.groups.iter().enumerate() {
        let key_head = shape.query_heads() + kv_head;
        let keys: Rows = (0..=position).map(|seen| cached(rotated(seen, key_head))).collect();
        let values: Rows = (0..=position).map(|seen| cached(head(seen, key_head + shape.kv_heads()))).collect();
        for query in group.clone().map(|index| rotated(position, index)) {
            let weights: Vec<f64> = keys.iter().map(|key| (dot(&query, key) / (dim as f64).sqrt()).exp()).collect();
            let weighed = |d: usize| weights.iter().zip(&values).map(|(w, value)| w * f64::from(value[d])).sum::<f64>();
            out.extend((0..dim).map(|d| weighed(d) / weights.iter().sum::<f64>()));
        }
    }
    out
}

/// Attends for one sequence, `chunk` tokens at a time, in shuffled blocks that another sequence has dirtied.
fn chunked_attention(isa: Isa, threads: usize, shape: &AttentionShape, qkv: &[Vec<f32>], chunk: usize) -> Rows {
    let (mut arena, mut pool) = (Arena::default(), Pool::new(threads).unwrap());
    let tokens = shape.blocks * BLOCK_SIZE;
    let mut kv = KvPool::new(&mut arena, shape.clone(), tokens).unwrap();
    let mut attention = Attention::new(&mut arena, threads, 1, qkv.len()).unwrap();
    let mut blocks: Vec<u32> = (0..shape.blocks as u32).collect();
    blocks.shuffle(&mut StdRng::seed_from_u64(chunk as u64));
    let places = |positions: Range<usize>| -> Vec<Place> {
        positions.map(|position| Place { position, block: blocks[position / BLOCK_SIZE] }).collect()
    };
    let mut dirt = buffer(&vec![vec![f32::NAN; qkv[0].len()]; tokens]);
    kv.rotate_and_store(isa, &mut pool, &mut dirt, &places(0..tokens), 1);

    let mut results = Vec::new();
    for (index, rows) in qkv.chunks(chunk).enumerate() {
        let positions = index * chunk..index * chunk + rows.len();
        let mut out = buffer(&vec![vec![f32::NAN; shape.query_heads() * shape.head_dim]; rows.len()]);
        let mut rows = buffer(rows);
        kv.rotate_and_store(isa, &mut pool, &mut rows, &places(positions.clone()), 1);
        let queries = |_| Queries { positions: positions.clone(), blocks: &blocks };
        attention.run((isa, &mut pool), (1, queries), &rows, (&kv, 1), &mut out);
        results.extend(rows_of(&out));
    }
    results
}

#[test]
fn attention_matches_the_twin_however_it_is_chunked() {
    let mut rng = StdRng::seed_from_u64(4);
    let cases = [(64, vec![0..3, 3..6], 70), (6, vec![0..1, 1..2], 33), (80, vec![0..1, 1..15, 15..17], 17)];
    for (head_dim, groups, tokens) in cases {
        let inverse_frequencies = (0..head_dim / 2).map(|pair| 0.7f32.powi(pair as i32)).collect();
        let shape = AttentionShape {
            layers: 2,
            blocks: 19,
            head_dim,
            groups,
            rotation: shardfleet_backend::Rotation { inverse_frequencies, interleaved: false, scale: 1.0 },
            windows: vec![None; 2],
            causal: true,
        };
        let mut qkv = random(&mut rng, tokens, (shape.query_heads() + 2 * shape.kv_heads()) * head_dim);
        qkv.iter_mut().flatten().for_each(|value| *value *= 3.0);
        for isa in Isa::available() {
            let whole = chunked_attention(isa, 3, &shape, &qkv, tokens);
            for (position, row) in whole.iter().enumerate() {
                assert_close(row, &plain_attention(&shape, &qkv, position), 1e-5);
            }
            for chunk in [1, 2, 5, 23] {
                assert_eq!(chunked_attention(isa, 1, &shape, &qkv, chunk), whole, "{isa:?}, chunks of {chunk}");
            }
        }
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

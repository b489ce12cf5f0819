use rand::{SeedableRng, rngs::StdRng};
use shardfleet_backend::{self as backend, FeatureMap, MOMENT_PARTS, Placement, Window};

use super::{assert_close, buffer, dot, norm, plain_norm, random, rows_of, widened};
use crate::{
    kernels::{convolution, full_attention::FullAttention, modulation, pool::Pool, simd::Isa},
    memory::{Arena, Region},
};

fn region(values: &[f32]) -> Region<f32> {
    let mut region = Arena::default().zeros(values.len()).unwrap();
    region.copy_from_slice(values);
    region
}

#[test]
fn full_attention_matches_the_twin_with_any_threads() {
    let mut rng = StdRng::seed_from_u64(1);
    for (rows, heads, dim, biased) in [(1, 1, 6, false), (77, 2, 64, true), (261, 2, 128, true), (130, 1, 200, false)] {
        let (qkv, scale, reach) = (random(&mut rng, rows, 3 * heads * dim), 8.0 / (dim as f32).sqrt(), rows + 2);
        let mut table = random(&mut rng, 1, heads * (2 * reach + 1)).remove(0);
        // The first head is causal, so some of its chunks are wholly hidden.
        table[reach + 1..2 * reach + 1].fill(-1e30);
        let table = region(&table);
        let get = |row: usize, part: usize, head: usize| &qkv[row][(part * heads + head) * dim..][..dim];
        let expected = |row: usize, head: usize| {
            let bias = |key| if biased { table[head * (2 * reach + 1) + reach + key - row] } else { 0.0 };
            let score = |key| f64::from(scale) * dot(get(row, 0, head), get(key, 1, head)) + f64::from(bias(key));
            let weights: Vec<f64> = (0..rows).map(|key| score(key).exp()).collect();
            let value = |column: usize| (0..rows).map(|key| weights[key] * f64::from(get(key, 2, head)[column])).sum();
            (0..dim).map(value).map(|sum: f64| sum / weights.iter().sum::<f64>()).collect::<Vec<_>>()
        };
        let expected: Vec<Vec<_>> =
            (0..rows).map(|row| (0..heads).flat_map(|it| expected(row, it)).collect()).collect();
        for isa in Isa::available() {
            let found = [1, 3].map(|threads| {
                let (mut pool, mut attention) = (Pool::new(threads).unwrap(), FullAttention::default());
                attention.reserve((&mut Arena::default(), threads), rows, dim).unwrap();
                let mut out = buffer(&vec![vec![f32::NAN; heads * dim]; rows]);
                let shape = backend::FullAttention { head_dim: dim, scale, bias: biased.then_some((&table, reach)) };
                attention.run((isa, &mut pool), &buffer(&qkv), &shape, &mut out);
                rows_of(&out)
            });
            assert!(found[0] == found[1]);
            found[0].iter().zip(&expected).for_each(|(found, expected)| assert_close(found, expected, 1e-3));
        }
    }
}

#[test]
fn equal_weights_on_equal_values_do_not_overflow() {
    for isa in Isa::available() {
        let (mut attention, mut out) = (FullAttention::default(), buffer(&vec![vec![0.0; 128]; 256]));
        attention.reserve((&mut Arena::default(), 1), 256, 128).unwrap();
        let shape = backend::FullAttention { head_dim: 128, scale: 1.0, bias: None };
        attention.run((isa, &mut Pool::new(1).unwrap()), &buffer(&vec![vec![-3e4; 384]; 256]), &shape, &mut out);
        rows_of(&out).iter().for_each(|row| assert_close(row, &[-3e4; 128], 1e-4));
    }
}

#[test]
fn modulation_and_rotation_match_the_twins() {
    let (mut rng, mut pool) = (StdRng::seed_from_u64(2), Pool::new(2).unwrap());
    for isa in Isa::available() {
        let ([sums, delta], factors) = ([0; 2].map(|_| random(&mut rng, 11, 77)), random(&mut rng, 3, 77));
        let (mut gated, mut normed) = (buffer(&sums), buffer(&delta));
        modulation::add_gated((isa, &mut pool), &mut gated, &buffer(&delta), &factors[2]);
        modulation::modulated_norm((isa, &mut pool), &gated, [&factors[0], &factors[1]], 0.01, &mut normed);
        let twin = norm(&factors[1].iter().map(|it| 1.0 + it).collect::<Vec<_>>(), Some(&factors[0]), true, false);
        for (row, normed) in rows_of(&normed).iter().enumerate() {
            let sum: Vec<f32> = (0..77).map(|at| sums[row][at] + factors[2][at] * delta[row][at]).collect();
            assert_close(normed, &plain_norm(&sum, &twin), 1e-6);
        }

        let (qkv, turns, weights) = (random(&mut rng, 9, 6 * 48), random(&mut rng, 9, 48), random(&mut rng, 2, 48));
        let (mut rotated, norms) = (buffer(&qkv), [0, 1].map(|part| norm(&weights[part], None, false, false)));
        modulation::norm_and_rotate((isa, &mut pool), &mut rotated, 48, &norms, Some(&buffer(&turns)));
        for (row, rotated) in rows_of(&rotated).iter().enumerate() {
            assert_eq!(rotated[4 * 48..], qkv[row][4 * 48..]);
            for head in 0..4 {
                let (x, turn) = (plain_norm(&qkv[row][head * 48..][..48], &norms[head / 2]), widened(&turns[row]));
                let pair =
                    |i: usize| [x[i] * turn[i] - x[i + 1] * turn[i + 1], x[i + 1] * turn[i] + x[i] * turn[i + 1]];
                assert_close(&rotated[head * 48..][..48], &(0..48).step_by(2).flat_map(pair).collect::<Vec<_>>(), 1e-6);
            }
        }
    }
}

#[test]
fn patches_moments_and_placing_match_the_twins() {
    let (mut rng, mut pool) = (StdRng::seed_from_u64(3), Pool::new(2).unwrap());
    let map = FeatureMap { width: 7, height: 23, channels: 19 };
    let (pixels, affine) = (random(&mut rng, map.pixels(), 19), random(&mut rng, 2, 19));
    let values = pixels.concat();
    for isa in Isa::available() {
        for (size, zoom, silu) in [(1, 1, false), (3, 1, true), (3, 2, false)] {
            let (width, height) = (7 * zoom, 23 * zoom);
            let mut out = buffer(&vec![vec![f32::NAN; size * size * 19]; width * height]);
            let window = Window { size, doubled: zoom == 2, affine: &buffer(&affine), silu };
            convolution::patches((isa, &mut pool), (&values, map), &window, 3..width * height, &mut out);
            for (pixel, found) in (3..).zip(rows_of(&out)) {
                let value = |at: usize| {
                    let x = (pixel % width + at / 19 % size).checked_sub(size / 2).filter(|&x| x < width)?;
                    let y = (pixel / width + at / 19 / size).checked_sub(size / 2).filter(|&y| y < height)?;
                    let value =
                        f64::from(pixels[y / zoom * 7 + x / zoom][at % 19] * affine[0][at % 19] + affine[1][at % 19]);
                    Some(if silu { value / (1.0 + (-value).exp()) } else { value })
                };
                assert_close(&found, &(0..found.len()).map(|at| value(at).unwrap_or(0.0)).collect::<Vec<_>>(), 1e-6);
            }
        }

        let mut moments = buffer(&vec![vec![f32::NAN; 38]; MOMENT_PARTS]);
        convolution::channel_moments((isa, &mut pool), (&values, map), &mut moments);
        let found: Vec<f32> = (0..38).map(|at| rows_of(&moments).iter().map(|part| part[at]).sum()).collect();
        let moment = |at: usize| pixels.iter().map(|pixel| f64::from(pixel[at % 19]).powi(1 + at as i32 / 19)).sum();
        assert_close(&found, &(0..38).map(moment).collect::<Vec<_>>(), 1e-6);

        for accumulate in [false, true] {
            let (mut placed, bias) = (values.clone(), region(&affine[1]));
            let placement = Placement { first_pixel: 2, factor: 4.0, bias: Some(&bias), accumulate };
            convolution::place((isa, &mut pool), &buffer(&affine[..1]), &placement, &mut placed);
            let mut expected = widened(&values);
            for (at, value) in expected[38..57].iter_mut().enumerate() {
                *value = f64::from(4.0 * affine[0][at] + affine[1][at]) + if accumulate { *value } else { 0.0 };
            }
            assert_close(&placed, &expected, 1e-6);
        }
    }
}

use rand::seq::SliceRandom;
use shardfleet_backend::{AttentionShape, BLOCK_SIZE, KvScales, RotaryEmbedding, fp8};

use super::*;
use crate::kernels::{
    attention::{Attention, Queries},
    kv_pool::{KvPool, KvPosition},
};

/// A sequence, and how layer 1 attends to it.
struct Case {
    shape: AttentionShape,
    norms: Option<[Norm<Region<f32>>; 2]>,
    qkv: Rows,
}

impl Case {
    fn new(head_dim: usize, groups: &[usize], tokens: usize) -> Self {
        let inverse_frequencies = (0..head_dim / 2).map(|pair| 0.7f32.powi(pair as i32)).collect();
        let end = |index: usize| groups[..index].iter().sum::<usize>();
        let shape = AttentionShape {
            layers: 2,
            blocks: tokens / BLOCK_SIZE + 18,
            head_dim,
            groups: (0..groups.len()).map(|index| end(index)..end(index + 1)).collect(),
            rotation: RotaryEmbedding { inverse_frequencies, interleaved: false, scale: 1.0 },
            scale: None,
            windows: vec![Some(1), None],
            causal: true,
            fp8_scales: None,
            options: Default::default(),
        };
        let width = (shape.query_heads() + 2 * shape.kv_heads()) * head_dim;
        let mut qkv = random(&mut StdRng::seed_from_u64(4), tokens, width);
        qkv.iter_mut().flatten().for_each(|value| *value *= 3.0);
        Self { shape, norms: None, qkv }
    }

    fn head(&self, position: usize, index: usize) -> Vec<f32> {
        self.qkv[position][index * self.shape.head_dim..][..self.shape.head_dim].to_vec()
    }

    fn rotated(&self, position: usize, index: usize) -> Vec<f32> {
        let (mut head, rotation) = (self.head(position, index), &self.shape.rotation);
        if let Some(norms) = &self.norms {
            let norm = &norms[usize::from(index >= self.shape.query_heads())];
            head = plain_norm(&head, norm).into_iter().map(|x| x as f32).collect();
        }
        let pairs = rotation.inverse_frequencies.len();
        for (pair, frequency) in rotation.inverse_frequencies.iter().enumerate() {
            let (first, second) = if rotation.interleaved { (2 * pair, 2 * pair + 1) } else { (pair, pair + pairs) };
            let ((sin, cos), a, b) = ((position as f32 * frequency).sin_cos(), head[first], head[second]);
            (head[first], head[second]) = ((a * cos - b * sin) * rotation.scale, (b * cos + a * sin) * rotation.scale);
        }
        head
    }

    fn plain(&self) -> Vec<Vec<f64>> {
        let (shape, tokens) = (&self.shape, self.qkv.len());
        let cached = |head: Vec<f32>, scale: f32| -> Vec<f32> {
            let round =
                |x: f32| if shape.fp8_scales.is_some() { fp8::widen(fp8::narrow(x / scale)) * scale } else { x };
            head.into_iter().map(round).collect()
        };
        let KvScales { key, value } = shape.kv_scales(1);
        let scale = shape.scale.map_or((shape.head_dim as f64).sqrt().recip(), f64::from);
        let mut out = vec![Vec::new(); tokens];
        for (kv_head, group) in shape.groups.iter().enumerate() {
            let key_head = shape.query_heads() + kv_head;
            let keys: Rows = (0..tokens).map(|seen| cached(self.rotated(seen, key_head), key)).collect();
            let values: Rows =
                (0..tokens).map(|seen| cached(self.head(seen, key_head + shape.kv_heads()), value)).collect();
            for (position, head) in (0..tokens).flat_map(|position| group.clone().map(move |head| (position, head))) {
                let query = self.rotated(position, head);
                let weight = |(seen, key): (usize, &Vec<f32>)| {
                    let too_old = shape.windows[1].is_some_and(|window| seen + window <= position);
                    let hidden = too_old || shape.causal && seen > position;
                    if hidden { 0.0 } else { (dot(&query, key) * scale).exp() }
                };
                let weights: Vec<f64> = keys.iter().enumerate().map(weight).collect();
                let weighed = |d: usize| weights.iter().zip(&values).map(|(w, it)| w * f64::from(it[d])).sum::<f64>();
                let total = weights.iter().sum::<f64>();
                out[position].extend((0..shape.head_dim).map(|d| weighed(d) / total));
            }
        }
        out
    }

    /// Attends `chunk` tokens at a time, in shuffled blocks that another sequence has dirtied.
    fn chunked(&self, isa: Isa, threads: usize, chunk: usize) -> Rows {
        let Self { shape, norms, qkv } = self;
        let (mut arena, mut pool) = (Arena::default(), Pool::new(threads).unwrap());
        let tokens = shape.blocks * BLOCK_SIZE;
        let mut kv = KvPool::new(&mut arena, &mut pool, shape.clone(), tokens).unwrap();
        let mut attention = Attention::new(&mut arena, threads, 1, tokens).unwrap();
        let mut blocks: Vec<u32> = (0..shape.blocks as u32).collect();
        blocks.shuffle(&mut StdRng::seed_from_u64(chunk as u64));
        let places = |positions: Range<usize>| -> Vec<KvPosition> {
            positions
                .map(|position| KvPosition {
                    position,
                    block: blocks[position / BLOCK_SIZE],
                    rotary: [position as u32; 3],
                })
                .collect()
        };
        let mut dirt = buffer(&vec![vec![f32::NAN; qkv[0].len()]; tokens]);
        kv.rotate_and_store((isa, &mut pool), &mut dirt, None, &places(0..tokens), 1);

        let mut results = Vec::new();
        let mut out = buffer(&vec![vec![f32::NAN; shape.query_heads() * shape.head_dim]; chunk]);
        for (index, rows) in qkv.chunks(chunk).enumerate() {
            let positions = index * chunk..index * chunk + rows.len();
            dirt.set_rows(rows.len());
            rows.iter().enumerate().for_each(|(index, row)| dirt.row_mut(index)[..row.len()].copy_from_slice(row));
            kv.rotate_and_store((isa, &mut pool), &mut dirt, norms.as_ref(), &places(positions.clone()), 1);
            let blocks = &blocks[..positions.end.div_ceil(BLOCK_SIZE)];
            let queries = |_| Queries { bidirectional: false, positions: positions.clone(), blocks };
            attention.run((isa, &mut pool), (1, queries), &dirt, (&kv, 1), &mut out);
            results.extend(rows_of(&out));
        }
        results
    }

    #[track_caller]
    fn check(&self, tolerance: f64) {
        let plain = self.plain();
        for isa in Isa::available() {
            let whole = self.chunked(isa, 3, self.qkv.len());
            whole.iter().zip(&plain).for_each(|(row, plain)| assert_close(row, plain, tolerance));
            // Few bands on several threads share out their stretches.
            for (threads, chunk) in [(1, 1), (2, 1), (1, 2), (2, 5), (1, 23)].into_iter().filter(|_| self.shape.causal)
            {
                assert!(self.chunked(isa, threads, chunk) == whole, "{isa:?}, {threads} threads, chunks of {chunk}");
            }
        }
    }
}

/// The twin rounds nothing to 16 bits. Rounding a value to `f16` alone could be wrong by this much.
const ROUNDING: f64 = 1.0 / 2048.0;

#[test]
fn attention_matches_the_twin_however_it_is_chunked() {
    Case::new(64, &[3, 3], 70).check(ROUNDING);
    Case::new(7, &[1, 1], 33).check(ROUNDING);
    Case::new(80, &[1, 14, 2], 17).check(ROUNDING);
    Case::new(8, &[1, 2], 600).check(ROUNDING);
}

#[test]
fn a_given_scale_replaces_the_usual_one() {
    let mut case = Case::new(16, &[2], 40);
    case.shape.scale = Some(0.07);
    case.check(ROUNDING);
}

#[test]
fn a_window_hides_older_keys() {
    for (window, tokens) in [(1, 20), (7, 300), (270, 560)] {
        let mut case = Case::new(8, &[2], tokens);
        case.shape.windows[1] = Some(window);
        case.check(ROUNDING);
    }
}

#[test]
fn an_encoder_sees_its_whole_span_without_rotation() {
    for tokens in [1, 9, 290] {
        let mut case = Case::new(32, &[1, 1], tokens);
        case.shape.causal = false;
        case.shape.rotation.inverse_frequencies.clear();
        case.check(ROUNDING);
    }
}

#[test]
fn heads_are_normed_and_then_rotated_in_part_in_either_pairing() {
    for interleaved in [false, true] {
        let mut case = Case::new(20, &[2, 1], 21);
        case.shape.rotation = RotaryEmbedding { inverse_frequencies: vec![1.0, 0.3, 0.1], interleaved, scale: 1.2 };
        case.check(ROUNDING);
        let weights = random(&mut StdRng::seed_from_u64(7), 2, 20);
        case.norms = Some([0, 1].map(|index| norm(&weights[index], None, false, false)));
        case.check(ROUNDING);
    }
}

#[test]
fn a_pool_of_fp8_uses_the_scales_of_its_layer() {
    let mut case = Case::new(40, &[1, 3], 300);
    // With no rotation, the twin rounds the very same keys. The values' scale makes the largest of them saturate.
    case.shape.rotation.inverse_frequencies.clear();
    case.shape.fp8_scales = Some(vec![KvScales::default(), KvScales { key: 0.3, value: 0.006 }]);
    case.check(ROUNDING);
}

#[test]
fn the_widest_heads_match_the_twin() {
    Case::new(512, &[2], 40).check(2e-3);
}

#[test]
fn no_sum_overflows_when_keys_are_aligned_and_every_weight_is_equal() {
    for head_dim in [2, 64, 512] {
        let mut case = Case::new(head_dim, &[1], 300);
        case.shape.rotation.inverse_frequencies.clear();
        case.shape.scale = Some(1e-3);
        case.qkv.iter_mut().for_each(|row| row.fill(-3.0));
        case.check(ROUNDING);
    }
}

#[test]
fn tokens_of_any_size_and_of_zeros_keep_their_precision() {
    let mut case = Case::new(64, &[2], 280);
    for (token, row) in case.qkv.iter_mut().enumerate() {
        row[128..192].iter_mut().for_each(|key| *key *= [1.0, 0.0, 1e-4][token % 3]);
        row[192..].iter_mut().for_each(|value| *value *= [1e5, 1.0, 0.0, 1e-3, 1.0][token % 5]);
    }
    // A row whose large values all weigh little shows the error of its scores undiluted.
    case.check(4.0 * ROUNDING);
}

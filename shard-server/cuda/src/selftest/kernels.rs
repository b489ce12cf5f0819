//! Each operation on the GPU against the same operation on the CPU, at shapes that are awkward on purpose.

use shardfleet_backend::{
    AttentionShape, BLOCK_SIZE, Batch, BlockTable, BufferKind, KvScales, Limits, Norm, Pooling, Result, SamplingRules,
    Slot, Span, Usage,
};

use super::{
    Check, Outcome, Setup,
    bench::{self, Device, PATIENCE, Weight, attention_shape, compare, groups, numbers, rounding, span, tokens},
    images::{attend_all, convolution, modulation},
    layers::{delta_net, experts},
    products::{activations, against_floats},
    sampling,
    weights::Kind,
};
use crate::{attention::KvPool, upload::STAGING_BYTES};

type Rows = Result<Vec<Vec<f32>>>;

/// Runs `$operation` on both devices, and allows so many roundings to 16 bits between them.
macro_rules! against_cpu {
    ($roundings:expr, $operation:ident $(, $argument:expr)*) => {
        against_cpu!(limits() => $roundings, $operation $(, $argument)*)
    };
    ($limits:expr => $roundings:expr, $operation:ident $(, $argument:expr)*) => {
        |setup| {
            let mut gpu = bench::gpu(setup, false, 0, &$limits)?;
            let found = $operation(&mut gpu $(, $argument)*)?;
            let expected = $operation(&mut bench::cpu(&$limits)? $(, $argument)*)?;
            compare(&found, &expected, $roundings * rounding(gpu.precision))
        }
    };
}

pub const CHECKS: &[Check] = &[
    Check { name: "embedding", run: against_cpu!(0.0, embed) },
    Check { name: "an upload in several copies", run: long_upload },
    Check { name: "positions and segments", run: against_cpu!(0.1, add_positions) },
    Check { name: "add and norm", run: against_cpu!(1.1, add_norm) },
    Check { name: "scaling", run: against_cpu!(0.0, scale) },
    Check { name: "matrix products", run: against_cpu!(1.5, linear) },
    Check { name: "SiLU-multiply", run: against_cpu!(6.0, gated) },
    Check { name: "activations", run: against_cpu!(1.5, activations) },
    Check { name: "16-bit weights, each batch size", run: |setup| against_floats(setup, Kind::Dense) },
    Check { name: "4 bits by 32", run: |setup| against_floats(setup, Kind::Integers(4, 32)) },
    Check { name: "4 bits by 64, act-order", run: |setup| against_floats(setup, Kind::Scattered(4, 64)) },
    Check { name: "4 bits by 128", run: |setup| against_floats(setup, Kind::Integers(4, 128)) },
    Check { name: "8 bits by 32, act-order", run: |setup| against_floats(setup, Kind::Scattered(8, 32)) },
    Check { name: "8 bits by 64", run: |setup| against_floats(setup, Kind::Integers(8, 64)) },
    Check { name: "8 bits by 128", run: |setup| against_floats(setup, Kind::Integers(8, 128)) },
    Check { name: "FP8 weights alone", run: |setup| against_floats(setup, Kind::FP8_WEIGHTS) },
    Check {
        name: "FP8 weights alone, in cut blocks",
        run: |setup| against_floats(setup, Kind::Fp8 { block: 128, first: 20, round_inputs: false }),
    },
    Check { name: "FP4", run: |setup| against_floats(setup, Kind::Fp4) },
    Check { name: "FP8 by channel", run: |setup| against_floats(setup, Kind::FP8_CHANNELS) },
    Check { name: "FP8 in blocks", run: |setup| against_floats(setup, Kind::FP8_BLOCKS) },
    Check { name: "experts", run: against_cpu!(6.0, experts, Kind::Dense, false) },
    Check { name: "experts, by sigmoid in groups", run: against_cpu!(6.0, experts, Kind::Scattered(8, 32), true) },
    Check { name: "experts in FP4", run: against_cpu!(6.0, experts, Kind::Fp4, false) },
    Check { name: "a delta net", run: against_cpu!(2.0, delta_net) },
    Check { name: "sums of parts", run: against_cpu!(0.0, parts) },
    Check { name: "RoPE", run: against_cpu!(1.1, rotate, 128, 64, false) },
    Check { name: "RoPE, partial, after a norm", run: against_cpu!(1.1, rotate, 128, 48, false) },
    Check { name: "RoPE, interleaved", run: against_cpu!(1.1, rotate, 128, 32, true) },
    Check { name: "RoPE, head size 256", run: against_cpu!(1.1, rotate, 256, 128, false) },
    Check { name: "RoPE, head size 512, partial", run: against_cpu!(1.1, rotate, 512, 200, false) },
    Check { name: "attention, head size 64", run: against_cpu!(8.0, attend, heads(64, &[1, 3])) },
    Check { name: "attention, head size 96", run: against_cpu!(8.0, attend, heads(96, &[18])) },
    Check { name: "attention, head size 128", run: against_cpu!(8.0, attend, heads(128, &[4, 4])) },
    Check { name: "attention, head size 256", run: against_cpu!(8.0, attend, heads(256, &[2])) },
    Check { name: "attention, head size 512", run: against_cpu!(8.0, attend, heads(512, &[1])) },
    Check { name: "attention, an FP8 cache", run: against_cpu!(8.0, attend, fp8_heads()) },
    Check {
        name: "attention, a sliding window",
        run: against_cpu!(8.0, attend, AttentionShape { windows: vec![Some(37)], ..heads(64, &[2]) }),
    },
    Check { name: "attention, sinks", run: against_cpu!(8.0, attend, heads_with_sinks()) },
    Check {
        name: "attention, scaled scores",
        run: against_cpu!(8.0, attend, AttentionShape { scale: Some(0.3), ..heads(32, &[2]) }),
    },
    Check {
        name: "attention, both ways, head size 32",
        run: against_cpu!(8.0, attend, AttentionShape { causal: false, ..heads(32, &[1, 1]) }),
    },
    Check { name: "images: modulation and RoPE", run: against_cpu!(for_images() => 1.1, modulation) },
    Check { name: "images: attention with a bias", run: against_cpu!(for_images() => 8.0, attend_all, 64, 2, 77) },
    Check { name: "images: attention, head size 128", run: against_cpu!(for_images() => 8.0, attend_all, 128, 2, 141) },
    Check { name: "images: attention, head size 512", run: against_cpu!(for_images() => 8.0, attend_all, 512, 1, 70) },
    Check { name: "images: convolution", run: against_cpu!(for_images() => 1.1, convolution) },
    Check { name: "pooling", run: pooling },
    Check { name: "attention, 64-bit offsets", run: far_blocks },
    Check { name: "sampling", run: sampling::check },
];

/// More than a block of threads takes at once, and no multiple of eight.
const WIDE: usize = 4100;
const ROWS: usize = 5;
const VOCAB: usize = 43;
/// A position whose angles are beyond the fast path of the GPU's sine.
const FAR: usize = 110_000;

fn for_images() -> Limits {
    Limits { images: true, ..bench::limits(1, 1, 1, WIDE, VOCAB) }
}

fn limits() -> Limits {
    bench::limits(4, FAR + ROWS, 400, WIDE, VOCAB)
}

fn embed(device: &mut impl Device) -> Rows {
    let table = bench::dense(device, &[Weight::new(0, VOCAB, WIDE, 1.0).whole()], Usage::Table)?;
    let mut out = device.buffer(ROWS, WIDE, BufferKind::Sums)?;
    device.begin_rows(&[7, 0, 42, 7, 13])?;
    device.embed(&table, &mut out)?;
    device.read(&out, ROWS)
}

/// Embeds tokens from both ends of a sequence that is too long for one staging buffer.
fn long_upload(setup: Setup) -> Outcome {
    const LENGTH: usize = STAGING_BYTES / 4 + 5000;
    fn ends(device: &mut impl Device) -> Rows {
        let table = bench::dense(device, &[Weight::new(0, VOCAB, 8, 1.0).whole()], Usage::Table)?;
        let mut out = device.buffer(2 * ROWS, 8, BufferKind::Sums)?;
        device.open_in_one_block(0, &tokens(0, 997, VOCAB).repeat(LENGTH / 997 + 1)[..LENGTH], 1, Default::default());
        let spans = vec![span(0, 0, ROWS, ROWS), span(0, LENGTH - ROWS, ROWS, ROWS)];
        device.begin(&Batch { spans, patience: PATIENCE, ..Batch::default() })?;
        device.embed(&table, &mut out)?;
        device.read(&out, 2 * ROWS)
    }
    let limits = bench::limits(2, LENGTH, 2 * ROWS, 8, VOCAB);
    compare(&ends(&mut bench::gpu(setup, false, 0, &limits)?)?, &ends(&mut bench::cpu(&limits)?)?, 0.0)
}

fn add_positions(device: &mut impl Device) -> Rows {
    let positions = bench::dense(device, &[Weight::new(0, 9, WIDE, 1.0).whole()], Usage::Table)?;
    let segments = bench::dense(device, &[Weight::new(1, 2, WIDE, 1.0).whole()], Usage::Table)?;
    let mut out = device.filled(2, ROWS, WIDE, BufferKind::Sums)?;
    device.begin_rows(&[0; 9])?;
    let spans = vec![Span { second_segment: Some(2), ..span(0, 0, 3, 3) }, span(0, 7, 2, 2)];
    device.begin(&Batch { spans, patience: PATIENCE, ..Batch::default() })?;
    device.add_positions(&positions, Some(&segments), &mut out)?;
    device.add_positions(&positions, None, &mut out)?;
    device.read(&out, ROWS)
}

fn add_norm(device: &mut impl Device) -> Rows {
    let (rms, bias) = (bench::rms_norm(device, 0, WIDE, 0.25)?, device.vector(&Weight::new(3, 1, WIDE, 1.0).whole())?);
    let layer = Norm { bias: Some(bias), centred: true, in_place: true, ..bench::rms_norm(device, 4, WIDE, 0.25)? };
    let (mut residual, mut delta) =
        (device.filled(1, ROWS, WIDE, BufferKind::Sums)?, device.buffer(ROWS, WIDE, BufferKind::Sums)?);
    device.write(&mut delta, &numbers(2, ROWS * WIDE).iter().map(|x| x + 1.5).collect::<Vec<_>>())?;
    let (mut out, mut rows) = (device.buffer(ROWS, WIDE, BufferKind::Operands)?, Vec::new());
    device.begin_rows(&[0; ROWS])?;
    for (delta, norm) in [(None, &rms), (Some(&delta), &rms), (Some(&delta), &layer)] {
        device.add_norm(&mut residual, delta, norm, &mut out)?;
        rows.extend([device.read(&out, ROWS)?, device.read(&residual, ROWS)?].concat());
    }
    Ok(rows)
}

fn scale(device: &mut impl Device) -> Rows {
    let mut values = device.filled(0, ROWS, WIDE, BufferKind::Sums)?;
    device.begin_rows(&[0; ROWS])?;
    device.scale(&mut values, 0.22)?;
    device.read(&values, ROWS)
}

fn parts(device: &mut impl Device) -> Rows {
    let (mut sums, other) =
        (device.filled(0, ROWS, WIDE, BufferKind::Sums)?, device.filled(1, ROWS, WIDE, BufferKind::Sums)?);
    let (input, mut part) =
        (device.filled(2, ROWS, WIDE, BufferKind::Operands)?, device.buffer(ROWS, 301, BufferKind::Operands)?);
    device.begin_rows(&[0; ROWS])?;
    device.add(&mut sums, &other)?;
    device.copy_columns(&input, 3, &mut part)?;
    Ok([device.read(&sums, ROWS)?, device.read(&part, ROWS)?].concat())
}

fn pooling(setup: Setup) -> Outcome {
    const WIDTH: usize = 299;
    fn pool(device: &mut impl Device) -> Rows {
        let (input, mut out) =
            (device.filled(0, 20, WIDTH, BufferKind::Sums)?, device.buffer(3, WIDTH, BufferKind::Sums)?);
        let mut rows = Vec::new();
        device.open_in_one_block(0, &[0; 12], 12, SamplingRules::default());
        for pooling in [Pooling::First, Pooling::Last, Pooling::Mean, Pooling::Max] {
            let spans = [12, 1, 7].map(|count| span(0, 0, count, count)).to_vec();
            device.begin(&Batch { spans, patience: PATIENCE, ..Batch::default() })?;
            device.pool(&input, pooling, &mut out)?;
            device.emit(&out)?;
            device.finish()?;
            device.collect()?;
            rows.extend(device.emitted().chunks(WIDTH).map(<[f32]>::to_vec));
        }
        Ok(rows)
    }
    let limits = Limits { emitted_width: WIDTH, ..bench::limits(3, 16, 20, WIDTH, VOCAB) };
    compare(&pool(&mut bench::gpu(setup, true, 0, &limits)?)?, &pool(&mut bench::cpu(&limits)?)?, 1e-6)
}

/// Stacks two parts of a tensor, for outputs of both kinds.
fn linear(device: &mut impl Device) -> Rows {
    let tensor = Weight::new(0, 120, 210, 1.0);
    let weight = bench::dense(
        device,
        &[tensor.part(3..67, 5..204), tensor.part(70..107, 5..204)],
        Usage::Product { rows: ROWS, output: BufferKind::Sums },
    )?;
    let (input, mut rows) = (device.filled(1, ROWS, 199, BufferKind::Operands)?, Vec::new());
    device.begin_rows(&[0; ROWS])?;
    for kind in [BufferKind::Sums, BufferKind::Operands] {
        let mut out = device.buffer(ROWS, 101, kind)?;
        device.linear(&input, &weight, &mut out)?;
        rows.extend(device.read(&out, ROWS)?);
    }
    Ok(rows)
}

fn gated(device: &mut impl Device) -> Rows {
    let [gate, up] = [0, 1].map(|seed| Weight::new(seed, WIDE, 20, 0.5));
    let weight = bench::gated(device, [&gate.whole().into(), &up.whole().into()], limits().step_tokens)?;
    let (input, mut out) =
        (device.filled(2, ROWS, 20, BufferKind::Operands)?, device.buffer(ROWS, WIDE, BufferKind::Operands)?);
    device.begin_rows(&[0; ROWS])?;
    device.linear(&input, &weight, &mut out)?;
    device.read(&out, ROWS)
}

/// Gives the rotated queries. The keys and values show only through attention.
fn rotate(device: &mut impl Device, head_dim: usize, pairs: usize, interleaved: bool) -> Rows {
    let heads = 40;
    let (mut shape, mut norms) = (attention_shape(1, head_dim, &groups(&[20, 20])), None);
    shape.rotation.inverse_frequencies.truncate(pairs);
    shape.rotation.interleaved = interleaved;
    if 2 * pairs < head_dim {
        shape.rotation.scale = 1.25;
        norms = Some([bench::rms_norm(device, 1, head_dim, 0.25)?, bench::rms_norm(device, 2, head_dim, 0.25)?]);
    }
    let mut pool = device.kv_pool(shape)?;
    let mut qkv = device.filled(0, 2 * ROWS, (heads + 4) * head_dim, BufferKind::Operands)?;
    device.open_in_one_block(0, &vec![0; FAR + ROWS], 1, SamplingRules::default());
    device.open_in_one_block(1, &[0; BLOCK_SIZE], 1, SamplingRules::default());
    let spans = vec![span(0, FAR, ROWS, ROWS), span(1, 6, ROWS, ROWS)];
    device.begin(&Batch { spans, patience: PATIENCE, ..Batch::default() })?;
    device.rotate_and_store(&mut qkv, norms.as_ref(), &mut pool, 0)?;
    Ok(device.read(&qkv, 2 * ROWS)?.into_iter().map(|row| row[..heads * head_dim].to_vec()).collect())
}

/// Blocks that each sequence of `attend` has.
const PAGES: usize = 20;

fn heads(head_dim: usize, sizes: &[usize]) -> AttentionShape {
    attention_shape(4 * PAGES, head_dim, &groups(sizes))
}

/// Nothing is rotated and the scales are powers of two, so that both devices round the same numbers.
fn heads_with_sinks() -> AttentionShape {
    let mut shape = heads(64, &[3]);
    shape.options.sinks = vec![-1.0, 2.0, 6.0];
    shape
}

fn fp8_heads() -> AttentionShape {
    let mut shape = AttentionShape { fp8_scales: Some(vec![KvScales { key: 0.25, value: 8.0 }]), ..heads(96, &[1, 2]) };
    shape.rotation.inverse_frequencies.clear();
    shape
}

/// Prompts; then a mixed step with a context long enough to split; then a step that keeps only some of its rows.
fn attend(device: &mut impl Device, shape: AttentionShape) -> Rows {
    let (head_dim, first_block, step_count) =
        (shape.head_dim, shape.blocks - 4 * PAGES, if shape.causal { 3 } else { 1 });
    let (width, out_width) = ((shape.query_heads() + 2 * shape.kv_heads()) * head_dim, shape.query_heads() * head_dim);
    let mut pool = device.kv_pool(shape)?;
    for slot in 0..4 {
        let blocks: Vec<_> = (0..PAGES).rev().map(|page| (first_block + 4 * page + slot) as u32).collect();
        device.open(Slot(slot), &tokens(slot, PAGES * BLOCK_SIZE, VOCAB), 1, SamplingRules::default());
        device.add_blocks(Slot(slot), BlockTable::Full, &blocks);
    }
    let steps = [
        vec![span(0, 0, 271, 271), span(1, 0, 17, 17), span(2, 0, 63, 63), span(3, 0, 1, 1)],
        vec![span(2, 63, 1, 1), span(1, 17, 50, 50), span(0, 271, 1, 1), span(3, 1, 1, 1)],
        vec![span(3, 2, 15, 0), span(0, 272, 9, 1), span(1, 67, 20, 3), span(2, 64, 1, 1)],
    ];
    let mut rows = Vec::new();
    for (seed, spans) in steps.into_iter().take(step_count).enumerate() {
        let batch = Batch { spans, patience: PATIENCE, ..Batch::default() };
        let (count, kept) = (batch.rows(), batch.spans.iter().map(|span| span.outputs).sum());
        let (mut qkv, mut residual) =
            (device.buffer(count, width, BufferKind::Operands)?, device.filled(9, count, 12, BufferKind::Sums)?);
        let mut out = device.buffer(count, out_width, BufferKind::Operands)?;
        device.write(&mut qkv, &numbers(seed, count * width))?;
        device.begin(&batch)?;
        device.rotate_and_store(&mut qkv, None, &mut pool, 0)?;
        device.keep_outputs(&mut [Some(&mut qkv), Some(&mut residual)])?;
        device.attend(&qkv, &pool, 0, &mut out)?;
        rows.extend([device.read(&out, kept)?, device.read(&residual, kept)?].concat());
    }
    Ok(rows)
}

/// Attention in blocks that lie more than 2^32 elements into a layer's pool.
fn far_blocks(setup: Setup) -> Outcome {
    const POOL_BYTES: usize = 8 << 30;
    let mut gpu = bench::gpu(setup, false, 0, &limits())?;
    if gpu.context.memory()?.0 < POOL_BYTES + (1 << 30) {
        return Err(super::Skipped("it needs 9 GiB of free GPU memory").into());
    }
    let found = attend(
        &mut gpu,
        AttentionShape {
            blocks: POOL_BYTES / KvPool::block_bytes(heads(64, &[2]).heads()) + 4 * PAGES,
            ..heads(64, &[2])
        },
    )?;
    compare(&found, &attend(&mut bench::cpu(&limits())?, heads(64, &[2]))?, 8.0 * rounding(gpu.precision))
}

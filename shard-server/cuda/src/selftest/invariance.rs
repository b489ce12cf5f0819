//! A row's bits, whatever else is in the batch and whichever kernel takes it. These comparisons allow no difference.

use shardfleet_backend::{
    Activation, AttentionShape, BLOCK_SIZE, Batch, BlockTable, BufferKind, KvScales, LoadWeights, Operations,
    PagedAttention, Result, SamplingRules, Slot, Stepping, Usage,
};

use super::{
    Check, Outcome, Setup,
    bench::{self, Device, PATIENCE, attention_shape, groups, prefer, span, uneven_numbers},
    weights::{Kind, Source},
};
use crate::{
    Options,
    attention::{self, Variant},
    matrix::Storage,
    method::Method,
};

pub const CHECKS: &[Check] = &[
    Check { name: "products, 16-bit weights", run: |setup| products(setup, Kind::Dense) },
    Check { name: "products, 4 bits by 128", run: |setup| products(setup, Kind::Integers(4, 128)) },
    Check { name: "products, 8 bits by 64", run: |setup| products(setup, Kind::Integers(8, 64)) },
    Check { name: "products, FP8 weights alone", run: |setup| products(setup, Kind::FP8_WEIGHTS) },
    Check { name: "products, FP8 by channel", run: |setup| products(setup, Kind::FP8_CHANNELS) },
    Check { name: "products, FP8 in blocks", run: |setup| products(setup, Kind::FP8_BLOCKS) },
    Check { name: "attention, head size 64", run: |setup| attention(setup, heads(64, 2)) },
    Check { name: "attention, head size 96", run: |setup| attention(setup, heads(96, 1)) },
    Check {
        name: "attention, head size 128, FP8",
        run: |setup| attention(setup, AttentionShape { fp8_scales: Some(vec![KvScales::default()]), ..heads(128, 1) }),
    },
    Check { name: "attention, head size 256", run: |setup| attention(setup, heads(256, 2)) },
    Check { name: "attention, head size 512", run: |setup| attention(setup, heads(512, 1)) },
    Check {
        name: "attention, a sliding window",
        run: |setup| attention(setup, AttentionShape { windows: vec![Some(530)], ..heads(32, 3) }),
    },
];

fn same_bits(found: &[Vec<f32>], expected: &[Vec<f32>]) -> bool {
    let bits = |rows: &[Vec<f32>]| rows.concat().into_iter().map(f32::to_bits).collect::<Vec<_>>();
    bits(found) == bits(expected) && found.iter().flatten().all(|value| value.is_finite())
}

/// The last rows of a large batch, again at the start of smaller ones, and then in each of our own tiles.
fn products(setup: Setup, kind: Kind) -> Outcome {
    let (outputs, inputs, most) = if setup.small { (80, 512, 330) } else { (6144, 4096, 2100) };
    let gpu = &mut bench::gpu(setup, false, 0, &bench::limits(1, most, most, inputs, 8))?;
    let (source, values) = (Source::new(kind, 0, outputs, inputs), uneven_numbers(1, most * inputs));
    let mut input = gpu.buffer(most, inputs, BufferKind::Operands)?;
    let mut note = "";
    for output in [BufferKind::Sums, BufferKind::Operands] {
        let matrix = gpu.matrix(&[source.linear()], Activation::Identity, Usage::Product { rows: most, output })?;
        let (out, mut expected) = (gpu.buffer(most, outputs, output)?, None);
        for rows in [most, most / 3, 70, 33, 17, 9, 5, 1] {
            gpu.write(&mut input, &values[(most - rows) * inputs..])?;
            gpu.products.multiply(rows, &input, &matrix, &out)?;
            let found = gpu.read(&out, rows)?;
            if !same_bits(&found, &expected.get_or_insert_with(|| found.clone())[most - rows..]) {
                return Err(format!("{rows} rows differ from the same rows among {most}").into());
            }
        }
        let is_ours = matrix.plan.as_ref().is_none_or(|plan| plan.library_order.is_none());
        note = match matrix.storage {
            Storage::Fp8(_) => "on the FP8 tensor cores",
            _ if is_ours => "in our own order",
            _ => "in cuBLAS's order",
        };
        if let (true, Some(expected)) = (is_ours, expected) {
            gpu.write(&mut input, &values[..70 * inputs])?;
            for (index, (tile, _)) in gpu.products.readers(matrix.storage).tiles.iter().enumerate() {
                gpu.products.multiply_by(&Method::Tile(index), 70, &input, &matrix, &out)?;
                if !same_bits(&out.read(gpu.precision, 70)?, &expected[..70]) {
                    return Err(format!("{} gives other bits", tile.name()).into());
                }
            }
        }
    }
    Ok(format!("equal, {note}"))
}

/// Four segments, the last of them partial.
const LENGTH: usize = 840;
/// The rows that are compared, which cross the end of a segment.
const TAIL: usize = 80;

fn heads(head_dim: usize, query_heads: usize) -> AttentionShape {
    attention_shape(LENGTH.div_ceil(BLOCK_SIZE), head_dim, &groups(&[query_heads]))
}

/// The last rows of a sequence, in chunks of these sizes.
fn attend(
    setup: Setup,
    shape: &AttentionShape,
    variant: &str,
    split_kv: bool,
    chunks: &[usize],
) -> Result<Vec<Vec<f32>>> {
    let (heads, options) = (shape.heads(), Options { split_kv, ..bench::options(setup, false) });
    let gpu = &mut crate::Cuda::new(&options, setup.precision, 0, bench::limits(1, LENGTH, LENGTH, 8, 8))?;
    prefer(gpu, ("prefill", attention::format(heads), variant));
    let (mut pool, width) = (gpu.kv_pool(shape.clone())?, heads.qkv_width());
    let (values, mut rows) = (uneven_numbers(2, LENGTH * width), Vec::new());
    let mut qkv = gpu.buffer(LENGTH, width, BufferKind::Operands)?;
    let mut out = gpu.buffer(TAIL, heads.output_width(), BufferKind::Operands)?;
    gpu.open(Slot(0), &[0; LENGTH], LENGTH, SamplingRules::default());
    gpu.add_blocks(Slot(0), BlockTable::Full, &(0..shape.blocks as u32).rev().collect::<Vec<_>>());
    let mut start = 0;
    for &count in [LENGTH - TAIL].iter().chain(chunks) {
        gpu.write(&mut qkv, &values[start * width..][..count * width])?;
        gpu.begin(&Batch { spans: vec![span(0, start, count, count)], patience: PATIENCE, ..Batch::default() })?;
        gpu.rotate_and_store(&mut qkv, None, &mut pool, 0)?;
        if start > 0 {
            gpu.attend(&qkv, &pool, 0, &mut out)?;
            rows.extend(gpu.read(&out, count)?);
        }
        start += count;
    }
    Ok(rows)
}

fn attention(setup: Setup, shape: AttentionShape) -> Outcome {
    let shared_bytes = crate::ffi::driver::Context::open(setup.ordinal)?.shared_bytes()?;
    let (variants, expected) =
        (Variant::for_prompts(shape.head_dim, shared_bytes), attend(setup, &shape, "prefill", false, &[TAIL])?);
    for variant in &variants {
        if !same_bits(&attend(setup, &shape, variant.name, true, &[1, 6, 1, 1, 3, 1, 66, 1])?, &expected) {
            return Err(format!("decoding and split chunks of {} differ from one whole chunk", variant.name).into());
        }
    }
    Ok(format!("equal in {} kernels, whole and split", variants.len() + 1))
}

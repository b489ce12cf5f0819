//! Times every variant of the products and of attention at the shapes of an 8B model, and writes a tuning table.
//!
//! Each line is written as soon as it is known, and each check is one family of variants, so a crash loses little.

use std::{error::Error, fs::File, io::Write};

use shardfleet_backend::{
    Activation, AttentionShape, BLOCK_SIZE, BlockTable, BufferKind, KvScales, LoadWeights, Operations, PagedAttention,
    Result, SamplingRules, Slot, Stepping, Usage,
};

use super::{
    Check, Outcome, Setup,
    bench::{self, Device, attention_shape, groups, prefer, sampling_batch, span, uneven_numbers},
    stopwatch::{GROUP, time},
    weights::{Kind, Source},
};
use crate::{
    Cuda, Options,
    attention::{self, DECODING_BLOCKS, Variant},
    buffer::Buffer,
    devices::{self, Nvml},
    ffi::driver::{Attribute, Context, Recording},
    libraries,
    matrix::{Matrix, Storage},
    method::Method,
    products::{self, plan::Planner},
    tuning::{self, Timing},
};

pub const CHECKS: &[Check] = &[
    Check { name: "the table's head", run: head },
    Check { name: "products, 16-bit weights", run: |setup| products(setup, Kind::Dense) },
    Check { name: "attention, a 16-bit cache", run: |setup| attention(setup, false) },
    Check { name: "products, FP8 by channel", run: |setup| products(setup, Kind::FP8_CHANNELS) },
    Check { name: "products, 4 bits", run: |setup| products(setup, Kind::Integers(4, 128)) },
    Check { name: "products, FP8 in blocks", run: |setup| products(setup, Kind::FP8_BLOCKS) },
    Check { name: "attention, an FP8 cache", run: |setup| attention(setup, true) },
    Check { name: "products, 8 bits", run: |setup| products(setup, Kind::Integers(8, 64)) },
    Check { name: "products, FP8 weights alone", run: |setup| products(setup, Kind::FP8_WEIGHTS) },
];

/// What --no-batch-invariance runs. It is timed to show the price of invariance, and never chosen.
const ANY_ORDER: &str = "any-order";

type Fallible<T> = std::result::Result<T, Box<dyn Error>>;

struct Table {
    file: File,
    lines: usize,
}

impl Table {
    fn open(setup: Setup, is_new: bool) -> Fallible<Self> {
        let path = setup.table.ok_or("name the table with --sweep FILE")?;
        let opened = if is_new { File::create(path) } else { File::options().append(true).open(path) };
        Ok(Self { file: opened.map_err(|error| format!("cannot write {}: {error}", path.display()))?, lines: 0 })
    }

    fn add(&mut self, timing: &Timing) -> Fallible<()> {
        self.lines += 1;
        Ok(self.file.write_all(format!("{timing}\n").as_bytes())?)
    }
}

fn head(setup: Setup) -> Outcome {
    let (gpu, context, nvml) = (devices::describe(setup.ordinal)?, Context::open(setup.ordinal)?, Nvml::open());
    let megahertz = |clock| context.attribute(clock).map(|kilohertz| format!("{} MHz", kilohertz / 1000));
    let known = |value: Option<String>| value.unwrap_or_else(|| "unknown".into());
    let described = [
        ("driver", known(nvml.as_ref().and_then(Nvml::driver_release))),
        ("NVRTC", libraries::open(libraries::Kind::Nvrtc)?.version.to_string()),
        ("cuBLAS", libraries::open(libraries::Kind::Cublas)?.version.to_string()),
        ("clock", megahertz(Attribute::CU_DEVICE_ATTRIBUTE_CLOCK_RATE)?),
        ("memory clock", megahertz(Attribute::CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE)?),
        ("power limit", known(nvml.and_then(|nvml| nvml.power_limit_watts(&gpu)).map(|watts| format!("{watts} W")))),
    ];
    let mut table = Table::open(setup, true)?;
    for (name, value) in tuning::required_head(&gpu).into_iter().chain(described) {
        writeln!(table.file, "{name}\t{value}")?;
    }
    writeln!(table.file, "# operation, format, shape, rows, variant, microseconds, bits against the default")?;
    Ok("written".into())
}

/// Microseconds for `work`, replayed as a graph so that launches cost what they do in a decoding step.
fn time_in_graph(gpu: &mut Cuda, repeats: usize, mut work: impl FnMut(&mut Cuda) -> Result<()>) -> Result<f64> {
    work(gpu)?;
    let recording = Recording::capture(gpu.context.clone(), || work(gpu))?;
    Ok(1e6 * time(gpu, repeats, |_| recording.replay())?)
}

/// One matrix, in copies that together outgrow a GPU's cache.
struct Products {
    gpu: Cuda,
    copies: Vec<Matrix>,
    input: Buffer,
    out: Buffer,
}

impl Products {
    fn new(setup: Setup, source: &Source, batch_invariant: bool, rows: usize, output: BufferKind) -> Result<Self> {
        const CACHE_BYTES: usize = 128 << 20;
        let (outputs, inputs) = (source.weight().outputs(), source.weight().inputs());
        let options = Options { batch_invariant, ..bench::options(setup, false) };
        let mut gpu = Cuda::new(&options, setup.precision, 0, bench::limits(1, rows, rows, 8, 8))?;
        let mut copies: Vec<Matrix> = Vec::new();
        while copies.first().is_none_or(|first| !setup.small && copies.len() * first.stored_bytes() < CACHE_BYTES) {
            copies.push(gpu.matrix(&[source.linear()], Activation::Identity, Usage::Product { rows, output })?);
        }
        let (mut input, out) = (gpu.buffer(rows, inputs, BufferKind::Operands)?, gpu.buffer(rows, outputs, output)?);
        gpu.write(&mut input, &uneven_numbers(0, 8 * inputs))?;
        (8..rows).step_by(8).try_for_each(|first| input.copy_rows(0..8, input.rows(first, 8)))?;
        Ok(Self { gpu, copies, input, out })
    }

    /// Microseconds, and the first rows of the result. With no `method`, of the default.
    fn time(&mut self, method: Option<&Method>, rows: usize, repeats: usize) -> Result<Option<(f64, Vec<Vec<f32>>)>> {
        let Self { gpu, copies, input, out } = self;
        let multiply = |gpu: &Cuda, matrix| match method {
            Some(method) => gpu.products.multiply_by(method, rows, input, matrix, out),
            None => gpu.products.multiply(rows, input, matrix, out).map(|()| true),
        };
        if !multiply(gpu, &copies[0])? {
            return Ok(None);
        }
        // With many rows, where the weights come from makes no difference.
        let copies = &copies[..if rows > 512 { 1 } else { copies.len() }];
        let micros = time_in_graph(gpu, repeats, |gpu| copies.iter().try_for_each(|it| multiply(gpu, it).map(drop)))?;
        Ok(Some((micros / copies.len() as f64, gpu.read(out, 8)?)))
    }
}

fn products(setup: Setup, kind: Kind) -> Outcome {
    use BufferKind::{Operands, Sums};
    let layers = [
        (6144, 4096, Operands, 8192),
        (4096, 4096, Sums, 8192),
        (28_672, 4096, Operands, 8192),
        (4096, 14_336, Sums, 8192),
    ];
    let has_vocabulary = matches!(kind, Kind::Dense | Kind::Integers(8, _));
    let full = layers.into_iter().chain(has_vocabulary.then_some((128_256, 4096, Sums, 256)));
    let shapes: Vec<_> = if setup.small { vec![(64, 256, Sums, 16)] } else { full.collect() };
    let (mut table, repeats) = (Table::open(setup, false)?, if setup.small { 1 } else { 5 });
    for (outputs, inputs, output, most_rows) in shapes {
        let source = Source::new(kind, 0, outputs, inputs);
        let (mut ours, mut free) = (
            Products::new(setup, &source, true, most_rows, output)?,
            Products::new(setup, &source, false, most_rows, output)?,
        );
        let Matrix { storage, dimensions, .. } = ours.copies[0];
        if matches!(kind, Kind::Fp8 { round_inputs: true, .. }) && !matches!(storage, Storage::Fp8(_)) {
            return Err(super::Skipped("cuBLAS has no such FP8 product on this GPU").into());
        }
        let request = products::request(dimensions, storage, output, most_rows);
        let tiles = if let Storage::Fp8(_) = storage { &[][..] } else { &ours.gpu.products.readers(storage).tiles };
        let tiles: Vec<_> = tiles.iter().map(|(tile, _)| *tile).collect();
        let planner = Planner::new(&ours.gpu.products, &mut ours.gpu.uploader, &ours.gpu.tuning, request)?;
        let counts = products::plan::row_ranges(most_rows).into_iter().map(|range| *range.end());
        let algorithms = |rows| planner.as_ref().map_or(Ok(Vec::new()), |planner| planner.algorithms(rows));
        let counts = counts.map(|rows| Ok((rows, algorithms(rows)?))).collect::<Result<Vec<_>>>()?;
        drop(planner);

        for (rows, algorithms) in counts {
            let (_, expected) = ours.time(None, rows, 1)?.expect("the default runs");
            // A small tile would take too long over many rows, and could not win.
            let own = tiles.iter().enumerate().filter(|(_, tile)| rows <= 2 * tile.rows * tile.rows);
            let own = own.map(|(index, tile)| (tile.name(), Some(Method::Tile(index))));
            let library =
                algorithms.into_iter().enumerate().map(|(index, method)| (format!("cublas-{index}"), Some(method)));
            for (variant, method) in own.chain(library).chain([(ANY_ORDER.into(), None)]) {
                let timed =
                    if method.is_some() { &mut ours } else { &mut free }.time(method.as_ref(), rows, repeats)?;
                let Some((micros, found)) = timed else { continue };
                let (operation, format, shape) = ("product".into(), request.format(setup.precision), [outputs, inputs]);
                table.add(&Timing { operation, format, shape, rows, variant, micros, same_bits: found == expected })?;
            }
        }
    }
    Ok(format!("{} timings", table.lines))
}

/// Microseconds for attention over `sequences` of `length` tokens, of which the last `count` are new, and its last row.
fn time_attention(
    gpu: &mut Cuda,
    shape: &AttentionShape,
    [sequences, length, count]: [usize; 3],
    repeats: usize,
) -> Result<(f64, Vec<f32>)> {
    let (heads, pages) = (shape.heads(), length / BLOCK_SIZE);
    let mut pool = gpu.kv_pool(AttentionShape { blocks: sequences * pages, ..shape.clone() })?;
    let (mut qkv, mut out) = (
        gpu.buffer(length, heads.qkv_width(), BufferKind::Operands)?,
        gpu.buffer(length, heads.output_width(), BufferKind::Operands)?,
    );
    gpu.write(&mut qkv, &uneven_numbers(0, 16 * heads.qkv_width()))?;
    (16..length).step_by(16).try_for_each(|first| qkv.copy_rows(0..16, qkv.rows(first, 16)))?;
    for slot in 0..sequences {
        gpu.open(Slot(slot), &vec![0; length], length, SamplingRules::default());
        gpu.add_blocks(
            Slot(slot),
            BlockTable::Full,
            &(0..pages).map(|page| (page * sequences + slot) as u32).collect::<Vec<_>>(),
        );
        gpu.begin(&sampling_batch(vec![span(slot, 0, length, length)]))?;
        gpu.rotate_and_store(&mut qkv, None, &mut pool, 0)?;
    }
    gpu.begin(&sampling_batch((0..sequences).map(|slot| span(slot, length - count, count, count)).collect()))?;
    let micros = time_in_graph(gpu, repeats, |gpu| gpu.attend(&qkv, &pool, 0, &mut out))?;
    Ok((micros, gpu.read(&out, sequences * count)?.swap_remove(sequences * count - 1)))
}

fn attention(setup: Setup, fp8: bool) -> Outcome {
    let (mut table, shared_bytes) = (Table::open(setup, false)?, Context::open(setup.ordinal)?.shared_bytes()?);
    let (head_sizes, kv_heads, repeats): (&[usize], _, _) =
        if setup.small { (&[64], 1, 1) } else { (&[128, 64], 8, 10) };
    // Each is sequences, their length and their new tokens. One choice serves a batch and one long context.
    let (prompt, decoding) = match setup.small {
        true => (vec![[1, 48, 48]], vec![[2, 272, 1]]),
        false => (vec![[1, 4096, 4096]], vec![[16, 4096, 1], [1, 16_384, 1]]),
    };
    for &head_dim in head_sizes {
        let fp8_scales = fp8.then(|| vec![KvScales::default()]);
        let shape = AttentionShape { fp8_scales, ..attention_shape(0, head_dim, &groups(&vec![GROUP; kv_heads])) };
        let format = attention::format(shape.heads());
        let kernels = Variant::for_prompts(head_dim, shared_bytes).iter().map(|variant| variant.name).collect();
        for (operation, loads, variants) in
            [("prefill", &prompt, kernels), ("decode", &decoding, DECODING_BLOCKS.map(|it| it.0).to_vec())]
        {
            let (mut expected, longest) = (None, loads.iter().map(|load| load[1]).max().unwrap_or(0));
            for variant in variants.into_iter().chain([ANY_ORDER]) {
                let options = Options { batch_invariant: variant != ANY_ORDER, ..bench::options(setup, false) };
                let mut gpu = Cuda::new(&options, setup.precision, 0, bench::limits(16, longest, longest, 8, 8))?;
                prefer(&mut gpu, (operation, format, variant));
                let timed = loads.iter().map(|&load| time_attention(&mut gpu, &shape, load, repeats));
                let (micros, rows): (Vec<f64>, Vec<_>) = timed.collect::<Result<_>>()?;
                table.add(&Timing {
                    operation: operation.into(),
                    format: format.into(),
                    shape: [head_dim, 1],
                    rows: loads[0][0] * loads[0][2],
                    variant: variant.into(),
                    micros: micros.iter().sum(),
                    same_bits: *expected.get_or_insert_with(|| rows.clone()) == rows,
                })?;
            }
        }
    }
    Ok(format!("{} timings", table.lines))
}

//! Times products, attention, sampling, loading and the all-reduce: `cargo bench -p shardfleet-cpu -- [WORDS]`.
//!
//! Only figures whose titles have all the words are taken. Each is the best of several rounds, on one thread a rank.

use std::time::{Duration, Instant};

use shardfleet_backend::{
    Activation, AttentionShape, BLOCK_SIZE, Batch, BlockTable, BufferKind, Collective, HostLinear, HostMatrix,
    HostWeight, Limits, LoadWeights, Masks, Operations, PagedAttention, Pick, Precision, Result, RotaryEmbedding,
    Rounded, Sampling, SamplingRules, Slot, Span, Stepping, Usage, gumbel, random_bits,
};
use shardfleet_cpu::{Arithmetic, Cpu, Isa, Segment, SharedMemory};

// The shapes of SmolLM2-135M.
const HIDDEN: usize = 576;
const MLP: usize = 1536;
const VOCAB: usize = 49152;
const CONTEXT: usize = 8192;

/// Prints `title` and what `figure` makes of the best time of `work`, unless the command line leaves it out.
fn report(title: String, mut work: impl FnMut() -> Result<()>, figure: impl Fn(f64) -> String) -> Result<()> {
    if wanted(&title) {
        let (first, mut best) = (Instant::now(), f64::MAX);
        while first.elapsed().as_millis() < 200 {
            let started = Instant::now();
            work()?;
            best = best.min(started.elapsed().as_secs_f64());
        }
        println!("{title}: {}", figure(best));
    }
    Ok(())
}

fn wanted(title: &str) -> bool {
    let mut words = std::env::args().skip(1).filter(|word| !word.starts_with("--"));
    words.all(|word| title.split(' ').any(|own| own == word))
}

fn limits() -> Limits {
    let vocab = std::iter::once(0..VOCAB).collect();
    Limits {
        sequences: 1,
        sequence_tokens: CONTEXT,
        step_tokens: 512,
        widest_input: MLP,
        emitted_width: 0,
        images: false,
        pictures: false,
        hidden_size: MLP,
        sum_tree: None,
        vocab,
    }
}

fn peaks(isa: Isa) -> Result<()> {
    if wanted(&format!("{} peak", isa.name())) {
        let peaks = Cpu::new(isa, 1, 0, limits())?.measure_peaks(256 << 20)?;
        let rates = Arithmetic::ALL.map(|it| format!("{:.0} {} GOP/s", 2e-9 * peaks.multiply_adds(it), it.name()));
        println!("{} peak: {:.1} GB/s, {}", isa.name(), peaks.bytes / 1e9, rates.join(", "));
    }
    Ok(())
}

fn products(isa: Isa, bits: usize) -> Result<()> {
    // Enough copies that none is still in a cache when its turn comes again.
    let copies = 1024 / bits;
    let name = format!("{} {bits}-bit", isa.name());
    let mut cpu = Cpu::new(isa, 1, 0, limits())?;
    let weight = |index| half::bf16::from_f32(random_bits(1, index as u32) as i32 as f32 * 1e-10).to_le_bytes();
    let bytes: Vec<u8> = (0..HIDDEN * MLP).flat_map(weight).collect();
    for (inputs, outputs) in [(HIDDEN, MLP), (MLP, HIDDEN)] {
        let (stored_as, load_as) = (Precision::Bf16, if bits == 32 { Precision::F32 } else { Precision::Bf16 });
        let dense =
            HostMatrix { bytes: &bytes, stored_as, load_as, stride: inputs, rows: 0..outputs, columns: 0..inputs };
        let rounded = (bits < 16)
            .then(|| if bits == 8 { Rounded::rotated(dense.clone()) } else { Rounded::new(dense.clone(), bits) });
        let weight = rounded.as_ref().map_or(HostWeight::Dense(dense), |rounded| HostWeight::Quantized(rounded));
        let host = [HostLinear { weight, bias: None }];
        let load = || cpu.matrix(&host, Activation::Identity, Usage::Table).map(drop);
        let rate = |seconds| format!("{:.0} million weights/s", (HIDDEN * MLP) as f64 / seconds / 1e6);
        report(format!("{name} load {inputs} x {outputs}"), load, rate)?;

        let mut matrices = Vec::new();
        for rows in [1, 2, 4, 9, 16, 128, 256] {
            let title = format!("{name} product {rows} x {inputs} x {outputs}");
            while wanted(&title) && matrices.len() < copies {
                matrices.push(cpu.matrix(&host, Activation::Identity, Usage::Table)?);
            }
            let mut input = cpu.buffer(rows, inputs, BufferKind::Operands)?;
            let mut out = cpu.buffer(rows, outputs, BufferKind::Operands)?;
            input.values_mut().fill(1.0);
            let (count, mut turns) = ((copies / 4 / rows).max(1), matrices.iter().cycle());
            let some = || turns.by_ref().take(count).try_for_each(|matrix| cpu.linear(&input, matrix, &mut out));
            report(title, some, |seconds| {
                let weights = (count * HIDDEN * MLP) as f64 / seconds / 1e9;
                format!("{:.0} GOP/s, {:.1} GB/s of codes", 2.0 * weights * rows as f64, weights * bits as f64 / 8.0)
            })?;
        }
    }
    Ok(())
}

/// `spans` are each a start and a count.
fn attention(isa: Isa, heads: (usize, usize, usize), causal: bool, spans: &[(usize, usize)]) -> Result<()> {
    const LAYERS: usize = 16;
    let (kv_heads, group, head_dim) = heads;
    let mut cpu = Cpu::new(isa, 1, 0, limits())?;
    let (blocks, groups) = (CONTEXT / BLOCK_SIZE, (0..kv_heads).map(|it| it * group..(it + 1) * group).collect());
    let rotation = RotaryEmbedding { inverse_frequencies: Vec::new(), interleaved: false, scale: 1.0 };
    let windows = vec![None; LAYERS];
    let mut pool = cpu.kv_pool(AttentionShape {
        layers: LAYERS,
        blocks,
        head_dim,
        groups,
        rotation,
        scale: None,
        windows,
        causal,
        fp8_scales: None,
        options: Default::default(),
    })?;
    cpu.open(Slot(0), &[0; CONTEXT], CONTEXT, SamplingRules::default());
    cpu.add_blocks(Slot(0), BlockTable::Full, &(0..blocks as u32).collect::<Vec<_>>());
    let mut qkv = cpu.buffer(512, kv_heads * (group + 2) * head_dim, BufferKind::Operands)?;
    let mut out = cpu.buffer(512, kv_heads * group * head_dim, BufferKind::Operands)?;
    for &(start, count) in spans {
        let title = format!("{} attention of {count} after {start} in heads of {head_dim}", isa.name());
        if !wanted(&title) {
            continue;
        }
        // Pages that were never written would all be one page, and always in the cache.
        for (start, count) in (0..start).step_by(512).map(|start| (start, 512)).chain([(start, count)]) {
            let mut batch = Batch::with_limits(&limits());
            batch.spans.push(Span::new(Slot(0), start, count, 0));
            cpu.begin(&batch)?;
            qkv.set_rows(count);
            (0..LAYERS).try_for_each(|layer| cpu.rotate_and_store(&mut qkv, None, &mut pool, layer))?;
        }
        let pairs = if causal { (start + 1..=start + count).sum() } else { count * count };
        let (operations, bytes) = (4 * kv_heads * group * head_dim * pairs, 4 * kv_heads * head_dim * (start + count));
        let mut layers = (0..LAYERS).cycle();
        report(
            title,
            || cpu.attend(&qkv, &pool, layers.next().unwrap_or(0), &mut out),
            |seconds| {
                format!("{:.0} GFLOP/s, {:.1} GB/s", operations as f64 / seconds / 1e9, bytes as f64 / seconds / 1e9)
            },
        )?;
    }
    Ok(())
}

fn sampling(isa: Isa) -> Result<()> {
    let mut cpu = Cpu::new(isa, 1, 0, limits())?;
    let mut logits = cpu.buffer(1, VOCAB, BufferKind::Sums)?;
    (0..).zip(logits.values_mut()).for_each(|(token, logit)| *logit = 1.5 * gumbel(random_bits(2, token)));
    let (mut batch, masks) = (Batch::with_limits(&limits()), Masks::with_limits(&limits()));
    batch.picks.push(Pick { row: 0, slot: Slot(0), position: 1 });
    cpu.begin(&batch)?;
    const SEEDS: u64 = 20;
    for (name, temperature, top_k, top_p) in [("greedy", 0.0, 0, 1.0), ("top-p", 0.8, 0, 0.9), ("top-k", 0.8, 50, 0.9)]
    {
        let mut sample = |seed| {
            cpu.open(Slot(0), &[0], 1, SamplingRules { temperature, top_k, top_p, seed, ..Default::default() });
            cpu.sample(&logits, 0..1, &masks)
        };
        let micros = |seconds| format!("{:.0} us", seconds * 1e6 / SEEDS as f64);
        report(format!("{} sampling {name}", isa.name()), || (0..SEEDS).try_for_each(&mut sample), micros)?;
    }
    Ok(())
}

fn all_reduce(rows: usize) -> Result<()> {
    const CALLS: u32 = 2000;
    let title = format!("all-reduce of {rows} rows between 2 ranks");
    if !wanted(&title) {
        return Ok(());
    }
    let segment = Segment::create(std::process::id().into(), 2)?;
    let time = |rank| -> Result<Duration> {
        let mut group = SharedMemory::join(segment.name(), rank, 2, Duration::from_secs(60))?;
        let (mut values, mut best) = (vec![0.0; rows * HIDDEN], Duration::MAX);
        for _ in 0..5 {
            let started = Instant::now();
            (0..CALLS).try_for_each(|_| group.all_reduce(&mut values))?;
            best = best.min(started.elapsed());
        }
        Ok(best)
    };
    let best = std::thread::scope(|scope| {
        scope.spawn(|| time(1));
        time(0)
    })?;
    println!("{title}: {:.2?}", best / CALLS);
    Ok(())
}

fn main() -> Result<()> {
    for isa in Isa::available() {
        peaks(isa)?;
        [32, 16, 8, 4].into_iter().try_for_each(|bits| products(isa, bits))?;
        attention(isa, (3, 3, 64), true, &[(0, 128), (512, 512), (7680, 256), (160, 1), (8000, 1), (8000, 5)])?;
        attention(isa, (12, 1, 32), false, &[(0, 16), (0, 256)])?;
        sampling(isa)?;
    }
    [1, 16, 512].into_iter().try_for_each(all_reduce)
}

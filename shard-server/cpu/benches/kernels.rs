//! Times the matrix product, attention and the all-reduce: `cargo bench -p shardfleet-cpu`.
//!
//! The shapes are SmolLM2-135M's. Each figure is the best of several rounds, on one thread a rank.

use std::time::{Duration, Instant};

use shardfleet_backend::{
    AttentionShape, BLOCK_SIZE, Backend, Batch, Collective, Holds, HostMatrix, Limits, Precision, Result,
    SamplingRules, Slot, Span,
};
use shardfleet_cpu::{Cpu, Isa, Segment, SharedMemory};

const HIDDEN: usize = 576;
const MLP: usize = 1536;
const HEAD_DIM: usize = 64;
const CONTEXT: usize = 1024;

fn best_seconds(rounds: usize, mut work: impl FnMut() -> Result<()>) -> Result<f64> {
    let (first, mut best) = (Instant::now(), f64::MAX);
    for _ in (0..rounds).take_while(|_| first.elapsed().as_secs() < 1) {
        let started = Instant::now();
        work()?;
        best = best.min(started.elapsed().as_secs_f64());
    }
    Ok(best)
}

fn limits() -> Limits {
    let vocab = std::iter::once(0..1).collect();
    Limits { sequences: 1, sequence_tokens: CONTEXT, step_tokens: 512, widest_input: MLP, emitted_width: 0, vocab }
}

fn products(isa: Isa) -> Result<()> {
    // Enough copies that none is still in a cache when its turn comes again.
    const COPIES: usize = 64;
    let mut cpu = Cpu::new(isa, 1, 0, limits())?;
    let bytes: Vec<u8> = (0..2 * HIDDEN * MLP).map(|index| (index % 61) as u8).collect();
    for (inputs, outputs) in [(HIDDEN, MLP), (MLP, HIDDEN)] {
        let (stored_as, load_as) = (Precision::Bf16, Precision::Bf16);
        let host =
            [HostMatrix { bytes: &bytes, stored_as, load_as, stride: inputs, rows: 0..outputs, columns: 0..inputs }
                .into()];
        let matrices = (0..COPIES)
            .map(|_| cpu.matrix(&host, shardfleet_backend::Activation::Identity))
            .collect::<Result<Vec<_>>>()?;
        for rows in [1, 16, 128, 512] {
            let (mut input, mut out) =
                (cpu.buffer(rows, inputs, Holds::Operands)?, cpu.buffer(rows, outputs, Holds::Operands)?);
            input.values_mut().fill(1.0);
            let all = || matrices.iter().try_for_each(|matrix| cpu.linear(&input, matrix, &mut out));
            let rate = (2 * COPIES * HIDDEN * MLP) as f64 / best_seconds(5, all)? / 1e9;
            println!(
                "{} product {rows:3} x {inputs:4} x {outputs:4}: {:4.0} GOP/s, {rate:4.1} GB/s",
                isa.name(),
                rate * rows as f64
            );
        }
    }
    Ok(())
}

fn attention(isa: Isa) -> Result<()> {
    let mut cpu = Cpu::new(isa, 1, 0, limits())?;
    let (blocks, groups) = (CONTEXT / BLOCK_SIZE, vec![0..3, 3..6, 6..9]);
    let shape = AttentionShape {
        layers: 1,
        blocks,
        head_dim: HEAD_DIM,
        groups,
        rotation: shardfleet_backend::Rotation { inverse_frequencies: Vec::new(), interleaved: false, scale: 1.0 },
        windows: vec![None; 1],
        causal: true,
    };
    let mut pool = cpu.kv_pool(shape)?;
    cpu.open(Slot(0), &[0; CONTEXT], CONTEXT, SamplingRules::default());
    cpu.add_blocks(Slot(0), &(0..blocks as u32).collect::<Vec<_>>());
    for (start, count) in [(0, 512), (512, 512), (CONTEXT - 1, 1)] {
        let mut batch = Batch::with_limits(&limits());
        batch.spans.push(Span { slot: Slot(0), start, count, outputs: 0, second_segment: None });
        cpu.begin(&batch)?;
        let (mut qkv, mut out) =
            (cpu.buffer(count, 15 * HEAD_DIM, Holds::Operands)?, cpu.buffer(count, HIDDEN, Holds::Operands)?);
        cpu.rotate_and_store(&mut qkv, None, &mut pool, 0)?;
        let seconds = best_seconds(30, || cpu.attend(&qkv, &pool, 0, &mut out))?;
        let operations = 4 * HIDDEN * (start + 1..=start + count).sum::<usize>();
        println!(
            "{} attention of {count:3} after {start:4}: {:4.0} GFLOP/s",
            isa.name(),
            operations as f64 / seconds / 1e9
        );
    }
    Ok(())
}

fn all_reduce(rows: usize) -> Result<()> {
    const CALLS: usize = 2000;
    let segment = Segment::create(std::process::id().into(), 2)?;
    let time = |rank| {
        let mut group = SharedMemory::join(segment.name(), rank, 2, Duration::from_secs(60))?;
        let mut values = vec![0.0; rows * HIDDEN];
        best_seconds(5, || (0..CALLS).try_for_each(|_| group.all_reduce(&mut values)))
    };
    let seconds = std::thread::scope(|scope| {
        scope.spawn(|| time(1));
        time(0)
    })?;
    println!("all-reduce of {rows:3} rows between 2 ranks: {:.2} us", seconds / CALLS as f64 * 1e6);
    Ok(())
}

fn main() -> Result<()> {
    for isa in Isa::available() {
        products(isa)?;
        attention(isa)?;
    }
    [1, 16, 512].into_iter().try_for_each(all_reduce)
}

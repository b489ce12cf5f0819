//! Whole steps of a model of one attention layer: eagerly, as graphs, and on two ranks.
//!
//! Masks force each sequence along fixed tokens, which still have to be fed back on the device. So runs that round
//! differently stay comparable, by the log-probabilities that they give those tokens.

use shardfleet_backend::{
    Backend, BlockTable, BufferKind, Graph, Limits, Logprobs, Masks, Result, SamplingRules, Slot, Usage,
};

use super::{
    Check, Outcome, Setup,
    bench::{self, PATIENCE, Weight, attention_shape, compare, groups, rounding, sampling_batch, span, tokens},
};

pub const CHECKS: &[Check] = &[
    Check { name: "eager steps against the CPU", run: eager },
    Check { name: "graphs against eager steps", run: graphs },
];

const HIDDEN: usize = 72;
const HEAD_DIM: usize = 64;
/// Each rank has a KV head and two query heads.
const KV_HEADS: usize = 2;
const VOCAB: usize = 301;
/// Three sequences pad to a graph of four. They cross the end of a block, and the length at which keys are split.
const PROMPTS: [usize; 3] = [253, 13, 2];
const STEPS: usize = 7;
const PAGES: usize = 17;

fn limits(ranks: usize) -> Limits {
    let vocab = (0..ranks).map(|rank| VOCAB * rank / ranks..VOCAB * (rank + 1) / ranks).collect();
    Limits {
        sequences: 4,
        sequence_tokens: 16 * PAGES,
        step_tokens: 272,
        widest_input: 2 * KV_HEADS * HEAD_DIM,
        emitted_width: 0,
        images: false,
        vocab,
        hidden_size: HIDDEN,
        pictures: false,
        sum_tree: None,
    }
}

fn on_cpu() -> Result<Vec<Vec<f32>>> {
    generate(&mut bench::cpu(&limits(1))?, 0, 1)
}

fn eager(setup: Setup) -> Outcome {
    let mut gpu = bench::gpu(setup, false, 0, &limits(1))?;
    compare(&generate(&mut gpu, 0, 1)?, &on_cpu()?, 4.0 * rounding(gpu.precision))
}

fn graphs(setup: Setup) -> Outcome {
    let mut gpu = bench::gpu(setup, true, 0, &limits(1))?;
    let found = generate(&mut gpu, 0, 1)?;
    if !gpu.graphs.seen.values().any(Option::is_some) {
        return Err("no graph was recorded".into());
    }
    compare(&found, &generate(&mut bench::gpu(setup, false, 0, &limits(1))?, 0, 1)?, 0.0)
}

/// One of two ranks, each in its own process, whose graphs hold NCCL's collectives. Rank 0 compares with the CPU.
///
/// The caller should keep its process until the other rank has returned too, since NCCL may still be sending to it.
pub fn run_rank(setup: Setup, rank: usize, invitation: &[u8]) -> Outcome {
    let gpu = Box::leak(Box::new(bench::gpu(setup, true, rank, &limits(2))?));
    gpu.join(invitation, PATIENCE).map_err(|error| format!("{error}. {}", crate::NCCL_ADVICE))?;
    let found = generate(gpu, rank, 2)?;
    if rank == 0 { compare(&found, &on_cpu()?, 4.0 * rounding(gpu.precision)) } else { Ok(String::new()) }
}

/// Gives each step's log-probabilities. A step is begun before the one before it is collected, as in a server.
fn generate<B: Backend>(device: &mut B, rank: usize, ranks: usize) -> Result<Vec<Vec<f32>>> {
    let (limits, kv_heads) = (limits(ranks), KV_HEADS / ranks);
    let own = |heads: usize| heads * HEAD_DIM * rank / ranks..heads * HEAD_DIM * (rank + 1) / ranks;
    let [q, k, v] = [0, 1, 2].map(|seed| Weight::new(seed, 2 * KV_HEADS * HEAD_DIM, HIDDEN, 0.125));
    let parts =
        [q.part(own(2 * KV_HEADS), 0..HIDDEN), k.part(own(KV_HEADS), 0..HIDDEN), v.part(own(KV_HEADS), 0..HIDDEN)];
    let usage = |output| Usage::Product { rows: limits.step_tokens, output };
    let qkv_proj = bench::dense(device, &parts, usage(BufferKind::Operands))?;
    let o_proj = bench::dense(
        device,
        &[Weight::new(3, HIDDEN, 2 * KV_HEADS * HEAD_DIM, 0.03125).part(0..HIDDEN, own(2 * KV_HEADS))],
        usage(BufferKind::Sums),
    )?;
    let table = bench::dense(
        device,
        &[Weight::new(4, VOCAB, HIDDEN, 0.125).part(limits.vocab[rank].clone(), 0..HIDDEN)],
        usage(BufferKind::Sums),
    )?;
    let norm = bench::rms_norm(device, 5, HIDDEN, 1e-5)?;
    let mut pool = device.kv_pool(attention_shape(PROMPTS.len() * PAGES, HEAD_DIM, &groups(&vec![2; kv_heads])))?;

    let mut buffer = |width, kind| device.buffer(limits.step_tokens, width, kind);
    let (mut residual, mut delta) = (buffer(HIDDEN, BufferKind::Sums)?, buffer(HIDDEN, BufferKind::Sums)?);
    let (mut normed, mut picked) = (buffer(HIDDEN, BufferKind::Operands)?, buffer(HIDDEN, BufferKind::Operands)?);
    let mut qkv = buffer(4 * kv_heads * HEAD_DIM, BufferKind::Operands)?;
    let mut attended = buffer(2 * kv_heads * HEAD_DIM, BufferKind::Operands)?;
    let mut logits = buffer(VOCAB.div_ceil(ranks), BufferKind::Sums)?;

    for (slot, length) in PROMPTS.into_iter().enumerate() {
        let rules = SamplingRules { logprobs: Logprobs::Raw, ..SamplingRules::default() };
        device.open(Slot(slot), &tokens(slot, length, VOCAB), length, rules);
        device.add_blocks(
            Slot(slot),
            BlockTable::Full,
            &(0..PAGES).map(|page| (slot * PAGES + page) as u32).collect::<Vec<_>>(),
        );
    }
    let (mut logprobs, mut masks, picks) = (Vec::new(), Masks::with_limits(&limits), 0..PROMPTS.len());
    let mut collect =
        |device: &mut B| device.collect().map(|all| logprobs.push(all.iter().map(|one| one.logprob).collect()));
    for step in 0..STEPS {
        let span =
            |(slot, length)| if step == 0 { span(slot, 0, length, 1) } else { span(slot, length + step - 1, 1, 1) };
        device.begin(&sampling_batch(PROMPTS.into_iter().enumerate().map(span).collect()))?;
        device.run(Graph::Layers, |device| {
            device.embed(&table, &mut residual)?;
            device.all_reduce(&mut residual)?;
            device.add_norm(&mut residual, None, &norm, &mut normed)?;
            device.linear(&normed, &qkv_proj, &mut qkv)?;
            device.rotate_and_store(&mut qkv, None, &mut pool, 0)?;
            device.keep_outputs(&mut [Some(&mut qkv), Some(&mut residual)])?;
            device.attend(&qkv, &pool, 0, &mut attended)?;
            device.linear(&attended, &o_proj, &mut delta)?;
            device.all_reduce(&mut delta)?;
            device.add_norm(&mut residual, Some(&delta), &norm, &mut normed)
        })?;
        device.gather(&normed, picks.clone(), &mut picked)?;
        device.linear(&picked, &table, &mut logits)?;
        if step > 0 {
            collect(device)?;
        }
        masks.clear();
        for (pick, token) in tokens(100 + step, picks.len(), VOCAB).into_iter().enumerate() {
            masks.add(pick)[token as usize / 32] = 1 << (token % 32);
        }
        device.sample(&logits, picks.clone(), &masks)?;
        device.finish()?;
    }
    collect(device)?;
    Ok(logprobs)
}

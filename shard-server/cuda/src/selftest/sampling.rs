//! The GPU's sampler against the CPU's, on the same logits: the same tokens, and nearly the same log-probabilities.

use shardfleet_backend::{
    BufferKind, Limits, Logprobs, Masks, Result, SamplingRules, ScoredToken, random_bits, random_key,
};

use super::{
    Outcome, Setup,
    bench::{self, Device, numbers, sampling_batch, span, tokens},
};

const VOCAB: usize = 3001;
/// More than the kernel has blocks, so that some take two.
const PICKS: usize = 150;
const HISTORY: usize = 60;
const PROMPT: usize = 35;
/// History and bias keep to these tokens, and their logits are raised, so that the penalties decide something.
const COMMON: usize = 40;

pub fn check(setup: Setup) -> Outcome {
    let limits = bench::limits(PICKS, HISTORY + 1, PICKS, 8, VOCAB);
    let found = choose(&mut bench::gpu(setup, false, 0, &limits)?, &limits)?;
    let expected = choose(&mut bench::cpu(&limits)?, &limits)?;
    assert_eq!((found.len(), expected.len()), (PICKS, PICKS));
    let near = |a: (u32, f32), b: (u32, f32)| a.0 == b.0 && (a.1 - b.1).abs() <= 1e-4 * (1.0 + b.1.abs());
    for (pick, (found, expected)) in found.iter().zip(&expected).enumerate() {
        let [found, expected] = [found, expected].map(|own| [&[(own.token, own.logprob)], own.alternatives()].concat());
        if found.len() != expected.len() || !found.iter().zip(&expected).all(|(a, b)| near(*a, *b)) {
            return Err(format!("pick {pick} gave {found:?}, not {expected:?}, under {:?}", rules(pick)).into());
        }
    }
    Ok(format!("the same tokens under {PICKS} mixes of rules"))
}

/// Each rule is on for some picks, independently of the others.
fn rules(pick: usize) -> SamplingRules {
    let draw = |rule: u32| random_bits(random_key(2, pick), rule) as usize;
    let one_of = |rule: u32, values: &[f32]| values[draw(rule) % values.len()];
    SamplingRules {
        logit_bias: [vec![], vec![], vec![(3, 4.5), (VOCAB as u32 - 1, 9.0), (17, -100.0)]][draw(0) % 3].clone(),
        repetition_penalty: one_of(1, &[1.0, 1.0, 1.25, 0.75]),
        frequency_penalty: one_of(2, &[0.0, 0.0, 0.5, -1.0]),
        frequency_by_share: draw(3) % 2 == 0,
        presence_penalty: one_of(4, &[0.0, 0.0, 1.5]),
        min_tokens: [0, HISTORY - PROMPT, HISTORY - PROMPT + 1][draw(5) % 3],
        end_tokens: (0..COMMON as u32).step_by(2).collect(),
        temperature: one_of(6, &[0.0, 0.015625, 0.5, 1.0, 4.0]),
        top_k: [0, 0, 1, 50, 2000, VOCAB + 1][draw(7) % 6],
        top_p: one_of(8, &[1.0, 1.0, 0.9, 0.3, 0.0]),
        min_p: one_of(9, &[0.0, 0.0, 0.0, 0.02]),
        typical_p: one_of(10, &[1.0, 1.0, 0.6]),
        seed: random_key(3, pick),
        logprobs: [Logprobs::None, Logprobs::Raw, Logprobs::Processed, Logprobs::Processed][draw(11) % 4],
        alternatives: [0, 1, 3, 20][draw(12) % 4],
    }
}

/// There are only 256 different values, so ties are everywhere.
fn logits(pick: usize) -> impl Iterator<Item = f32> {
    numbers(pick, VOCAB).into_iter().enumerate().map(|(token, x)| 4.0 * x + if token < COMMON { 3.0 } else { 0.0 })
}

fn choose(device: &mut impl Device, limits: &Limits) -> Result<Vec<ScoredToken>> {
    let (mut spans, mut masks) = (Vec::new(), Masks::with_limits(limits));
    for pick in 0..PICKS {
        device.open_in_one_block(pick, &tokens(pick, HISTORY, COMMON), PROMPT, rules(pick));
        // Every tenth scores a token of its prompt.
        spans.push(span(pick, if pick % 10 == 9 { PROMPT - 2 } else { HISTORY - 1 }, 1, 1));
        if pick % 7 == 3 {
            let words = &mut masks.add(pick)[..VOCAB / 32];
            words.copy_from_slice(&tokens(pick, words.len(), u32::MAX as usize));
        }
    }
    device.begin(&sampling_batch(spans))?;
    let most = device.max_picks();
    let mut buffer = device.buffer(most, VOCAB, BufferKind::Sums)?;
    for picks in (0..PICKS).step_by(most).map(|first| first..PICKS.min(first + most)) {
        device.write(&mut buffer, &picks.clone().flat_map(logits).collect::<Vec<_>>())?;
        device.sample(&buffer, picks, &masks)?;
    }
    device.finish()?;
    Ok(device.collect()?.to_vec())
}

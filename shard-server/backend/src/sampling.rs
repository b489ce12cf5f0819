//! Sampling rules as data, and the random function that every back end shares.
//!
//! A token is the arg-max of its logit plus Gumbel noise, which samples the softmax exactly. The noise is a pure
//! function of seed, position and token, so a sequence resumes anywhere with nothing saved.

/// The most alternatives beside a token.
pub const MAX_ALTERNATIVES: usize = 20;

/// Which distribution the log-probability of a sampled token is taken from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Logprobs {
    None,
    /// The model's own.
    Raw,
    /// The one sampled from, after every rule.
    Processed,
}

/// How a sequence's tokens are chosen. Rules apply in the order of the fields; the step protocol documents each.
#[derive(Clone, Debug)]
pub struct SamplingRules {
    pub logit_bias: Vec<(u32, f32)>,
    pub repetition_penalty: f32,
    pub frequency_penalty: f32,
    pub frequency_by_share: bool,
    pub presence_penalty: f32,
    pub min_tokens: usize,
    pub end_tokens: Vec<u32>,
    pub temperature: f32,
    pub top_k: usize,
    pub top_p: f32,
    pub min_p: f32,
    pub typical_p: f32,
    pub seed: u64,
    pub logprobs: Logprobs,
    pub alternatives: usize,
}

impl Default for SamplingRules {
    /// Greedy, with every rule off.
    fn default() -> Self {
        Self {
            logit_bias: Vec::new(),
            repetition_penalty: 1.0,
            frequency_penalty: 0.0,
            frequency_by_share: false,
            presence_penalty: 0.0,
            min_tokens: 0,
            end_tokens: Vec::new(),
            temperature: 0.0,
            top_k: 0,
            top_p: 1.0,
            min_p: 0.0,
            typical_p: 1.0,
            seed: 0,
            logprobs: Logprobs::None,
            alternatives: 0,
        }
    }
}

/// The tokens that some of a step's picks may choose from, a bit each. A mask applies just before temperature.
#[derive(Debug)]
pub struct Masks {
    /// 32-bit words in a mask; token `t` is bit `t % 32` of word `t / 32`.
    pub words: usize,
    /// The masked picks, in rising order. Only rank 0 has any.
    pub picks: Vec<usize>,
    /// `[masked pick, words]`.
    pub bits: Vec<u32>,
}

impl Masks {
    /// No masks, and room for one a sequence.
    pub fn with_limits(limits: &crate::Limits) -> Self {
        let words = limits.vocab_size().div_ceil(32);
        Self { words, picks: Vec::with_capacity(limits.sequences), bits: Vec::with_capacity(limits.sequences * words) }
    }

    pub fn clear(&mut self) {
        self.picks.clear();
        self.bits.clear();
    }

    /// Adds a mask that allows nothing, for the caller to fill.
    pub fn add(&mut self, pick: usize) -> &mut [u32] {
        let start = self.bits.len();
        self.picks.push(pick);
        self.bits.resize(start + self.words, 0);
        &mut self.bits[start..]
    }

    pub fn get(&self, pick: usize) -> Option<&[u32]> {
        self.picks.binary_search(&pick).ok().map(|index| &self.bits[index * self.words..][..self.words])
    }
}

/// A sampled or scored token.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct ScoredToken {
    pub token: u32,
    pub logprob: f32,
    pub alternative_count: usize,
    /// Tokens and their log-probabilities, likeliest first.
    pub alternatives: [(u32, f32); MAX_ALTERNATIVES],
}

impl ScoredToken {
    pub fn alternatives(&self) -> &[(u32, f32)] {
        &self.alternatives[..self.alternative_count]
    }
}

const GOLDEN_RATIO: u64 = 0x9e37_79b9_7f4a_7c15;

/// SplitMix64's finaliser.
#[inline(always)]
fn mix(mut x: u64) -> u64 {
    x = (x ^ (x >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    x = (x ^ (x >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    x ^ (x >> 31)
}

/// The part of the random function that all tokens of a position share.
#[inline]
pub fn random_key(seed: u64, position: usize) -> u64 {
    mix(mix(seed.wrapping_add(GOLDEN_RATIO)).wrapping_add((position as u64).wrapping_mul(GOLDEN_RATIO)))
}

#[inline(always)]
pub fn random_bits(key: u64, token: u32) -> u32 {
    (mix(random_key_from(key, token)) >> 32) as u32
}

/// The key under which token 0 has the bits that token `first` has under `key`.
#[inline(always)]
pub fn random_key_from(key: u64, first: u32) -> u64 {
    key.wrapping_add(u64::from(first).wrapping_mul(GOLDEN_RATIO))
}

/// Gumbel noise. Small `bits` give large noise, where `f32` resolves them best, and it is always below
/// `ln 2 * (bits.leading_zeros() + 1)`, which lets a sampler skip nearly every logarithm.
#[inline]
pub fn gumbel(bits: u32) -> f32 {
    let uniform = (bits as f32 + 0.5) / 4_294_967_296.0;
    -(-(-uniform).ln_1p()).ln()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn noise_has_the_mean_and_variance_of_gumbel_and_keeps_its_bound() {
        let draws =
            (0..400).flat_map(|position| (0..500).map(move |token| random_bits(random_key(7, position), token)));
        let noise: Vec<f64> = draws.map(|bits| f64::from(gumbel(bits))).collect();
        let mean = noise.iter().sum::<f64>() / noise.len() as f64;
        let variance = noise.iter().map(|x| (x - mean).powi(2)).sum::<f64>() / noise.len() as f64;
        assert!((mean - 0.5772).abs() < 0.01 && (variance - 1.6449).abs() < 0.03, "{mean} {variance}");

        for bits in (0..32).map(|shift| 1u32 << shift).chain([0]) {
            assert!(gumbel(bits) <= std::f32::consts::LN_2 * (bits.leading_zeros() + 1) as f32 + 1e-5);
        }
    }
}

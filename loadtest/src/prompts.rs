//! Fresh prompts of an exact length, made without a tokenizer.

use std::time::Duration;

use rand::{Rng, SeedableRng, rngs::StdRng};

/// Each of these is one token after a space, in the usual vocabularies. Counts are checked against the server's.
const WORDS: &str = "time year people way day man thing woman life child world school state family student group \
    country problem hand part place case week company system program question work government number night point \
    home water room mother area money story fact month lot right study book eye job word business issue side kind \
    head house service friend father power hour game line end member law car city community name team minute idea \
    body information back parent face level office door health person art war history party result change morning \
    reason research girl moment air teacher force education foot boy age policy process music market sense nation \
    plan college interest death experience effect use class control care field development role effort rate heart \
    show leader light voice mind price report decision son view town road arm difference value building action \
    model season society tax director position player record paper space ground form event matter center site \
    project activity star table need court oil situation cost industry figure street image phone data picture";

/// One completion to ask for, and the token counts that it should have.
#[derive(Clone, Debug)]
pub struct Request {
    pub prompt: String,
    pub input_tokens: usize,
    pub output_tokens: usize,
}

/// The source of all randomness in a run.
pub struct Prompts {
    words: Vec<&'static str>,
    rng: StdRng,
}

impl Prompts {
    pub fn new(seed: Option<u64>) -> Self {
        Self {
            words: WORDS.split_whitespace().collect(),
            rng: StdRng::seed_from_u64(seed.unwrap_or_else(rand::random)),
        }
    }

    pub fn request(&mut self, input_tokens: usize, output_tokens: usize) -> Request {
        self.extend(&Request { prompt: String::new(), input_tokens: 0, output_tokens }, input_tokens)
    }

    /// `base` with fresh words after its prompt.
    pub fn extend(&mut self, base: &Request, more_tokens: usize) -> Request {
        let mut request = Request { input_tokens: base.input_tokens + more_tokens, ..base.clone() };
        for _ in 0..more_tokens {
            request.prompt.push(' ');
            request.prompt.push_str(self.words[self.rng.random_range(0..self.words.len())]);
        }
        request
    }

    /// The wait for the next arrival of a Poisson process.
    pub fn interval(&mut self, rate: f64) -> Duration {
        Duration::from_secs_f64((1.0 - self.rng.random::<f64>()).ln().abs() / rate)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn prompts_differ_but_can_share_a_prefix() {
        let mut prompts = Prompts::new(Some(1));
        let base = prompts.request(20, 5);
        let (first, second) = (prompts.extend(&base, 8), prompts.extend(&base, 8));
        assert_ne!(first.prompt, second.prompt);
        assert!(first.prompt.starts_with(&base.prompt) && second.prompt.starts_with(&base.prompt));
        assert_eq!((first.prompt.split_whitespace().count(), first.input_tokens, first.output_tokens), (28, 28, 5));
    }

    #[test]
    fn intervals_are_exponential() {
        let mut prompts = Prompts::new(Some(2));
        let waits: Vec<f64> = (0..20_000).map(|_| prompts.interval(4.0).as_secs_f64()).collect();
        let mean = waits.iter().sum::<f64>() / 20_000.0;
        let above_mean = waits.iter().filter(|&&wait| wait > 0.25).count() as f64 / 20_000.0;
        assert!((mean - 0.25).abs() < 0.01, "{mean}");
        assert!((above_mean - (-1.0f64).exp()).abs() < 0.02, "{above_mean}");
    }
}

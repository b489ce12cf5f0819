//! When the tokens of one reply arrived.

use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use tokio::sync::oneshot;

use crate::prompts::{Input, Request};

/// A tokenizer may put a start token and a lone space before the prompt's words.
const MAX_ADDED_TOKENS: usize = 2;

/// The server's own token counts.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Usage {
    pub input_tokens: usize,
    pub output_tokens: usize,
    pub cached_tokens: usize,
}

/// One chunk of a stream.
#[derive(Clone, Copy, Debug)]
pub struct Arrival {
    /// Time since the request was sent.
    pub after: Duration,
    /// A share of the reply's tokens when the server does not say how many each chunk has.
    pub tokens: f64,
}

/// A reply that had the token counts asked for. It has at least one arrival.
#[derive(Debug)]
pub struct Trace {
    pub arrivals: Vec<Arrival>,
    pub usage: Usage,
    /// How many an encoder was given.
    pub texts: usize,
    /// Whether its stream broke, and the rest came in another.
    pub was_resumed: bool,
}

impl Trace {
    /// A reply that comes whole: an encoder's, or an image, which has no texts.
    pub fn of_texts(after: Duration, texts: usize, input_tokens: usize) -> Self {
        let usage = Usage { input_tokens, output_tokens: 0, cached_tokens: 0 };
        Self { arrivals: vec![Arrival { after, tokens: 0.0 }], usage, texts, was_resumed: false }
    }

    pub fn first_token_ms(&self) -> f64 {
        self.arrivals[0].after.as_secs_f64() * 1e3
    }

    pub fn latency_ms(&self) -> f64 {
        self.arrivals[self.arrivals.len() - 1].after.as_secs_f64() * 1e3
    }

    /// The mean over the tokens after the first chunk, if there are any.
    pub fn per_token_ms(&self) -> Option<f64> {
        let tokens: f64 = self.gaps().map(|gap| gap.1).sum();
        (tokens > 0.0).then(|| (self.latency_ms() - self.first_token_ms()) / tokens)
    }

    /// 100 tokens in and 6 out, the last four in one chunk.
    #[cfg(test)]
    pub fn example() -> Self {
        let arrivals = [(500, 1.0), (750, 1.0), (1250, 4.0)]
            .map(|(ms, tokens)| Arrival { after: Duration::from_millis(ms), tokens });
        Self {
            arrivals: arrivals.to_vec(),
            usage: Usage { input_tokens: 100, output_tokens: 6, cached_tokens: 0 },
            texts: 0,
            was_resumed: false,
        }
    }

    /// Each wait after the first chunk, and the tokens that ended it.
    pub fn gaps(&self) -> impl Iterator<Item = (Duration, f64)> {
        self.arrivals.windows(2).map(|pair| (pair[1].after - pair[0].after, pair[1].tokens))
    }
}

/// Builds a [`Trace`] while the reply streams.
pub struct Recorder {
    sent: Instant,
    arrivals: Vec<Arrival>,
    on_first_token: Option<oneshot::Sender<()>>,
    pub usage: Option<Usage>,
    /// The reply of a chat, which its next turn quotes.
    pub text: String,
    pub was_resumed: bool,
}

impl Recorder {
    pub fn start(on_first_token: Option<oneshot::Sender<()>>) -> Self {
        Self {
            sent: Instant::now(),
            arrivals: Vec::new(),
            on_first_token,
            usage: None,
            text: String::new(),
            was_resumed: false,
        }
    }

    pub fn arrived(&mut self, tokens: usize) {
        if tokens > 0 {
            self.arrivals.push(Arrival { after: self.sent.elapsed(), tokens: tokens as f64 });
            if let Some(waiter) = self.on_first_token.take() {
                let _ = waiter.send(());
            }
        }
    }

    /// Checks the reply against the request, since a rate is worthless if the server did other work than was asked.
    pub fn finish(mut self, request: &Request) -> anyhow::Result<Trace> {
        let usage = self.usage.context("the stream ended without token counts")?;
        if let Input::Words(prompt) = &request.input {
            let words = prompt.bytes().filter(|&byte| byte == b' ').count();
            ensure!(
                (words..=words + MAX_ADDED_TOKENS).contains(&usage.input_tokens),
                "the server counted {} prompt tokens in {words} one-token words",
                usage.input_tokens
            );
        }
        ensure!(
            usage.output_tokens == request.output_tokens,
            "the server generated {} tokens, not {}: does it honour ignore_eos?",
            usage.output_tokens,
            request.output_tokens
        );
        if self.arrivals.is_empty() {
            // Control tokens and parts of characters have no text, so a short reply can be wholly silent.
            self.arrived(usage.output_tokens);
        }
        let scale = usage.output_tokens as f64 / self.arrivals.iter().map(|arrival| arrival.tokens).sum::<f64>();
        self.arrivals.iter_mut().for_each(|arrival| arrival.tokens *= scale);
        Ok(Trace { arrivals: self.arrivals, usage, texts: 0, was_resumed: self.was_resumed })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn record(chunks: &[usize], usage: Option<(usize, usize)>) -> anyhow::Result<Vec<f64>> {
        let mut recorder = Recorder::start(None);
        chunks.iter().for_each(|&tokens| recorder.arrived(tokens));
        recorder.usage =
            usage.map(|(input_tokens, output_tokens)| Usage { input_tokens, output_tokens, cached_tokens: 0 });
        let trace = recorder.finish(&Request { input: Input::Words(" word".repeat(10)), output_tokens: 6 })?;
        Ok(trace.arrivals.iter().map(|arrival| arrival.tokens).collect())
    }

    #[test]
    fn chunks_add_up_to_the_usage() {
        assert_eq!(record(&[1, 0, 5], Some((10, 6))).unwrap(), [1.0, 5.0]);
        assert_eq!(record(&[1, 1, 1], Some((11, 6))).unwrap(), [2.0, 2.0, 2.0]);
        assert_eq!(record(&[], Some((10, 6))).unwrap(), [6.0]);
    }

    #[test]
    fn other_counts_than_those_asked_for_fail() {
        for usage in [None, Some((9, 6)), Some((13, 6)), Some((10, 5))] {
            assert!(record(&[6], usage).is_err(), "{usage:?}");
        }
    }
}

//! A reply in the making: the choices of one request, read on the task of its client.
//!
//! Streamed and whole replies come from the same code, so a stream's pieces join to the unstreamed reply.

use std::time::Instant;

use futures_util::{
    StreamExt,
    stream::{self, BoxStream, SelectAll},
};
use shardfleet_proto::shard::{Alternative, ScoredToken};
use shardfleet_tokenizer::Tokenizer;

use crate::{
    chat::Said, detokenizer::Detokenizer, error::Error, front::Slot, quota::Meter, replica::Flight, request::Fan,
    telemetry::Call,
};

/// Bounds one message, and the time for which a reader that fell behind keeps a thread.
const MAX_CHUNK_TOKENS: usize = 64;

pub(crate) struct Token {
    pub id: u32,
    /// The text that it adds; empty for a special token and while a character is incomplete.
    pub text: String,
    pub logprob: f32,
    pub alternatives: Vec<Alternative>,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Reason {
    Length,
    EndToken,
    StopString,
    /// An end token or a stop string, after complete tool calls.
    ToolCalls,
}

#[derive(Clone, Copy)]
pub(crate) struct Finish {
    pub reason: Reason,
    pub prompt_tokens: usize,
    pub generated_tokens: usize,
    pub cached_tokens: usize,
    /// Absent if the request was greedy.
    pub seed: Option<u64>,
    /// When it left the queue.
    pub started: Instant,
}

/// One of the client's own stop strings or stop tokens.
pub(crate) enum Stop {
    Text(String),
    Token(u32),
}

/// Tokens so far, over all choices. Each prompt counts once.
#[derive(Clone, Copy, Default)]
pub(crate) struct Usage {
    pub prompt_tokens: usize,
    pub generated_tokens: usize,
    pub cached_tokens: usize,
}

/// The next part of a choice, or all of it.
#[derive(Default)]
pub(crate) struct Chunk {
    /// Which choice, counted over all prompts.
    pub index: usize,
    /// Which prompt.
    pub prompt: usize,
    /// Whether this is the choice's first chunk.
    pub first: bool,
    /// In the first chunk, if asked for: the score of each prompt token but the first.
    pub prompt_scores: Vec<ScoredToken>,
    pub tokens: Vec<Token>,
    /// May lag behind `tokens`, while it could be the start of a stop string or a tag.
    pub said: Said,
    pub finish: Option<Finish>,
    pub stop: Option<Stop>,
    pub usage: Usage,
    /// Whether every choice has now ended.
    pub last: bool,
}

impl Chunk {
    fn mean_logprob(&self) -> f32 {
        self.tokens.iter().map(|token| token.logprob).sum::<f32>() / self.tokens.len().max(1) as f32
    }
}

/// What an API needs, beside the chunks, to write a reply.
pub(crate) struct Context {
    pub model: String,
    pub tokenizer: Tokenizer,
    pub prompts: Vec<Vec<u32>>,
    /// Characters in the prompts that were given as text.
    pub characters: usize,
    /// The shard count and the device, such as "1-cpu".
    pub hardware: String,
    pub received: Instant,
    pub queued: Instant,
}

impl Context {
    /// A prompt as tokens with their text, special ones included. One without a score, as the first is, gets 0.
    pub fn scored_prompt(&self, prompt: usize, scores: Vec<ScoredToken>) -> Vec<Token> {
        let mut decoder = self.tokenizer.decoder(&[], false);
        let scores =
            std::iter::once(ScoredToken::default()).chain(scores).chain(std::iter::repeat_with(ScoredToken::default));
        let token = |(&id, score): (&u32, ScoredToken)| Token {
            id,
            text: decoder.push(id),
            logprob: score.logprob,
            alternatives: score.alternatives,
        };
        self.prompts[prompt].iter().zip(scores).map(token).collect()
    }
}

/// Dropping it cancels the request.
pub(crate) struct Generation {
    choices: SelectAll<BoxStream<'static, Result<Chunk, Error>>>,
    /// Choices beyond the places of the slot, which start as others end.
    pending: std::vec::IntoIter<BoxStream<'static, Result<Chunk, Error>>>,
    meter: Option<Meter>,
    /// Given up as soon as the reply ends, so that a client may send its next request the moment it sees the end.
    slot: Option<Slot>,
    call: Call,
    fan: Fan,
    unfinished: usize,
    usage: Usage,
}

impl Generation {
    /// `choices` holds `fan.generated` for each prompt.
    pub fn new(
        choices: Vec<(Flight, Detokenizer)>,
        fan: Fan,
        prompt_tokens: usize,
        slot: Slot,
        meter: Option<Meter>,
    ) -> Self {
        let unfinished = choices.len();
        let choices = choices.into_iter().enumerate().map(|(index, (flight, text))| {
            // Boxed, since `unfold` moves its state in and out for each chunk.
            let choice = Box::new(Choice { flight: Some(flight), failure: None, text });
            let chunks = stream::unfold(choice, |mut choice| async { Some((choice.next().await?, choice)) });
            chunks.map(move |chunk| Ok(Chunk { index, prompt: index / fan.generated, ..chunk? })).boxed()
        });
        let usage = Usage { prompt_tokens, ..Usage::default() };
        let mut pending = choices.collect::<Vec<_>>().into_iter();
        Self {
            choices: pending.by_ref().take(slot.places).collect(),
            pending,
            meter,
            slot: Some(slot),
            call: Call::current(),
            fan,
            unfinished,
            usage,
        }
    }

    /// The next chunk of any choice. An error ends them all. Safe to cancel.
    pub async fn next(&mut self) -> Option<Result<Chunk, Error>> {
        let next = self.choices.next().await?.map(|chunk| self.count(chunk));
        if next.as_ref().map_or(true, |chunk| chunk.last) {
            match &next {
                Ok(_) => self.call.completed(self.usage.cached_tokens),
                Err(error) => self.call.failed(error),
            }
            self.choices.clear();
            (self.pending, self.slot, self.meter, self.call) = Default::default();
        }
        Some(next)
    }

    fn count(&mut self, chunk: Chunk) -> Chunk {
        self.usage.generated_tokens += chunk.tokens.len();
        if let Some(meter) = &mut self.meter {
            meter.tokens = self.usage.generated_tokens;
        }
        if let Some(finish) = chunk.finish {
            self.choices.extend(self.pending.next());
            self.unfinished -= 1;
            self.call.choice_ended(finish.reason == Reason::Length);
            // A prompt's later choices find what its first has computed, which is no saving to report.
            if chunk.index.is_multiple_of(self.fan.generated) {
                self.usage.cached_tokens += finish.cached_tokens;
            }
        }
        Chunk { usage: self.usage, last: self.unfinished == 0, ..chunk }
    }

    /// The choices to return, each whole and with the final usage. There is at least one.
    pub async fn collect(mut self) -> Result<Vec<(Chunk, Finish)>, Error> {
        let mut wholes: Vec<_> = (0..self.unfinished).map(|_| Chunk { first: true, ..Chunk::default() }).collect();
        while let Some(chunk) = self.next().await.transpose()? {
            let whole = &mut wholes[chunk.index];
            whole.prompt_scores.extend(chunk.prompt_scores);
            whole.tokens.extend(chunk.tokens);
            whole.said.append(chunk.said);
            (whole.prompt, whole.finish, whole.stop) = (chunk.prompt, chunk.finish, chunk.stop);
        }
        let Fan { generated, returned, ranked } = self.fan;
        if ranked {
            for rivals in wholes.chunks_mut(generated) {
                rivals.sort_by(|a, b| b.mean_logprob().total_cmp(&a.mean_logprob()));
            }
        }
        let kept = wholes.into_iter().enumerate().filter(|(at, _)| at % generated < returned).map(|(_, whole)| whole);
        let numbered = kept.enumerate().map(|(index, whole)| {
            let finish = whole.finish.expect("a choice ends with a finish or an error");
            (Chunk { index, usage: self.usage, ..whole }, finish)
        });
        Ok(numbered.collect())
    }
}

struct Choice {
    /// Dropped when the choice ends, which frees its work after a stop string.
    flight: Option<Flight>,
    /// Follows the tokens that arrived before it.
    failure: Option<Error>,
    text: Detokenizer,
}

impl Choice {
    /// Waits for a token or the end, and adds the tokens that are already waiting.
    async fn next(&mut self) -> Option<Result<Chunk, Error>> {
        let mut chunk = Chunk { first: self.text.generated_tokens == 0, ..Chunk::default() };
        while let Some(flight) = &mut self.flight {
            let update = match chunk.tokens.len() {
                0 => Some(flight.next().await),
                MAX_CHUNK_TOKENS => None,
                // Clients time the first token, so it leaves without waiting for others to be decoded.
                _ if self.text.generated_tokens == 1 => None,
                _ => flight.try_next(),
            };
            match update {
                Some(Ok(update)) => self.text.apply(update, || flight.started(), &mut chunk),
                Some(Err(error)) => self.failure = Some(error),
                None => break,
            }
            if chunk.finish.is_some() || self.failure.is_some() {
                self.flight = None;
            }
        }
        if chunk.tokens.is_empty() && chunk.finish.is_none() { self.failure.take().map(Err) } else { Some(Ok(chunk)) }
    }
}

//! A reply in the making: token ids from the engine become text here, on the task of the client that reads them.
//!
//! Streamed and whole replies come from the same code, so a stream's pieces join to the unstreamed text.

use shardfleet_proto::shard::{Alternative, ScoredToken};
use shardfleet_tokenizer::{Decoder, Tokenizer};

use crate::{
    engine::{Ticket, Update},
    error::Error,
    front::Slot,
    request::{TextRules, ValidRequest},
    stop::StopMatcher,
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
}

#[derive(Clone, Copy)]
pub(crate) struct Finish {
    pub reason: Reason,
    pub prompt_tokens: usize,
    pub generated_tokens: usize,
    pub cached_tokens: usize,
    /// Absent if the request was greedy.
    pub seed: Option<u64>,
}

/// The next part of a reply, or all of it.
#[derive(Default)]
pub(crate) struct Chunk {
    /// In the first chunk, if asked for: the score of each prompt token but the first.
    pub prompt_scores: Vec<ScoredToken>,
    pub tokens: Vec<Token>,
    /// May lag behind `tokens`, while it could be the start of a stop string.
    pub text: String,
    pub finish: Option<Finish>,
}

/// What an API needs, beside the chunks, to write a reply.
pub(crate) struct Context {
    pub model: String,
    pub tokenizer: Tokenizer,
    pub prompt: Vec<u32>,
}

impl Context {
    /// The prompt as tokens with their text, special ones included. The first has no score, and is given 0.
    pub fn scored_prompt(&self, scores: Vec<ScoredToken>) -> Vec<Token> {
        let mut decoder = self.tokenizer.decoder(&[], false);
        let scores = std::iter::once(ScoredToken::default()).chain(scores);
        let token = |(&id, score): (&u32, ScoredToken)| Token {
            id,
            text: decoder.push(id),
            logprob: score.logprob,
            alternatives: score.alternatives,
        };
        self.prompt.iter().zip(scores).map(token).collect()
    }
}

/// Dropping it cancels the request.
pub(crate) struct Generation {
    /// Given up as soon as the reply ends, so that a client may send its next request the moment it sees the end.
    open: Option<(Ticket, Slot)>,
    /// Follows the tokens that arrived before it.
    failure: Option<Error>,
    text: Detokenizer,
}

impl Generation {
    pub fn new(ticket: Ticket, slot: Slot, text: Detokenizer) -> Self {
        Self { open: Some((ticket, slot)), failure: None, text }
    }

    /// Waits for a token or the end, and adds the tokens that are already waiting. Safe to cancel.
    pub async fn next(&mut self) -> Option<Result<Chunk, Error>> {
        let mut chunk = Chunk::default();
        while let Some((ticket, _)) = &mut self.open {
            let update = match chunk.tokens.len() {
                0 => Some(ticket.next().await),
                MAX_CHUNK_TOKENS => None,
                // Clients time the first token, so it leaves without waiting for others to be decoded.
                _ if self.text.generated_tokens == 1 => None,
                _ => ticket.try_next(),
            };
            match update {
                Some(Ok(update)) => self.text.apply(update, &mut chunk),
                Some(Err(error)) => self.failure = Some(error),
                None => break,
            }
            if chunk.finish.is_some() || self.failure.is_some() {
                self.open = None;
            }
        }
        if chunk.tokens.is_empty() && chunk.finish.is_none() { self.failure.take().map(Err) } else { Some(Ok(chunk)) }
    }

    /// The whole reply.
    pub async fn collect(mut self) -> Result<(Chunk, Finish), Error> {
        let mut whole = Chunk::default();
        loop {
            let chunk = self.next().await.expect("a reply ends with a finish or an error")?;
            whole.prompt_scores.extend(chunk.prompt_scores);
            whole.tokens.extend(chunk.tokens);
            whole.text.push_str(&chunk.text);
            if let Some(finish) = chunk.finish {
                whole.finish = Some(finish);
                return Ok((whole, finish));
            }
        }
    }
}

/// Folds an engine's updates into chunks.
pub(crate) struct Detokenizer {
    decoder: Decoder,
    stops: StopMatcher,
    keep_stop: bool,
    /// Gathered until the first token, so that they are reported in one piece.
    prompt_scores: Vec<ScoredToken>,
    prompt_tokens: usize,
    generated_tokens: usize,
    seed: Option<u64>,
}

impl Detokenizer {
    pub fn new(tokenizer: &Tokenizer, request: &ValidRequest, rules: TextRules) -> Self {
        Self {
            decoder: tokenizer.decoder(&request.tokens.prompt, !rules.keep_special_tokens),
            stops: StopMatcher::new(rules.stop, rules.keep_stop),
            keep_stop: rules.keep_stop,
            prompt_scores: Vec::new(),
            prompt_tokens: request.tokens.prompt.len(),
            generated_tokens: 0,
            seed: (request.rules.temperature > 0.0).then_some(request.rules.seed),
        }
    }

    fn apply(&mut self, update: Update, chunk: &mut Chunk) {
        self.prompt_scores.extend(update.prompt_scores);
        let mut reason = update.finish.map(|finish| match finish {
            shardfleet_scheduler::Finish::Length => Reason::Length,
            shardfleet_scheduler::Finish::EndToken => Reason::EndToken,
        });
        if update.token.is_some() || reason.is_some() {
            chunk.prompt_scores.append(&mut self.prompt_scores);
        }
        if let Some(ScoredToken { id, logprob, alternatives }) = update.token {
            self.generated_tokens += 1;
            let mut text = self.decoder.push(id);
            if reason.is_some() {
                text.push_str(&self.decoder.finish());
            }
            let sent = chunk.text.len();
            if self.stops.push(&text, &mut chunk.text) {
                reason = Some(Reason::StopString);
                if self.keep_stop {
                    text.truncate(chunk.text.len() - sent);
                }
            }
            chunk.tokens.push(Token { id, text, logprob, alternatives });
        }
        if let Some(reason) = reason {
            self.stops.flush(&mut chunk.text);
            let Self { prompt_tokens, generated_tokens, seed, .. } = *self;
            let cached_tokens = update.cached_tokens;
            chunk.finish = Some(Finish { reason, prompt_tokens, generated_tokens, cached_tokens, seed });
        }
    }
}

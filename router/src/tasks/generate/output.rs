//! What a generation gives an API to write.

use std::{sync::Arc, time::Instant};

use shardfleet_tokenizer::Tokenizer;

use super::reply_seed::ReplySeed;
use crate::{
    chat::{MessageDelta, Piece},
    sequence::{Alternative, Group, ScoredToken},
};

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
    /// Those of `generated_tokens` that are a thought or its tags.
    pub reasoning_tokens: usize,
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
    pub reasoning_tokens: usize,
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
    pub message: MessageDelta,
    /// If asked for, the same in the order written. No piece spans two tokens, so they do not depend on timing.
    pub pieces: Vec<Piece>,
    /// Prompt tokens that this choice found in the prefix cache.
    pub cached_tokens: usize,
    pub finish: Option<Finish>,
    pub stop: Option<Stop>,
    pub usage: Usage,
    /// Whether every choice has now ended.
    pub last: bool,
    /// In a resumable stream, the shards that computed it.
    pub group: Option<Arc<Group>>,
}

impl Chunk {
    pub(super) fn mean_logprob(&self) -> f32 {
        self.tokens.iter().map(|token| token.logprob).sum::<f32>() / self.tokens.len().max(1) as f32
    }
}

/// What an API needs, beside the chunks, to write a reply.
pub(crate) struct GenerationInfo {
    pub model: String,
    pub fingerprint: String,
    pub seed: ReplySeed,
    pub tokenizer: Tokenizer,
    pub prompts: Vec<Vec<u32>>,
    /// Characters in the prompts that were given as text.
    pub characters: usize,
    /// The shard count and the device, such as "1-cpu".
    pub hardware: String,
    pub received: Instant,
    pub queued: Instant,
}

impl GenerationInfo {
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

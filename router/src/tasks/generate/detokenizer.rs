//! Folds the engine's updates for one choice into chunks: ids become text, stop strings cut it, and in a conversation
//! it is split into reasoning, content and tool calls.

use std::time::Instant;

use shardfleet_scheduler::Request;
use shardfleet_tokenizer::{DecodeStream, Tokenizer};

use super::{
    output::{Chunk, Finish, Reason, Stop, Token},
    params::Stopping,
    thinking::ThoughtMeter,
};
use crate::{
    chat::{Parser, Piece, ReplyFormat, StopMatcher},
    sequence::{ScoredToken, Update},
};

pub(crate) struct Detokenizer {
    decoder: DecodeStream,
    /// Special tokens that the parser must see, with their text.
    tags: Vec<(u32, &'static str)>,
    /// For the text as written. In a conversation, most stop strings are the parser's, and apply to the content alone.
    stops: StopMatcher,
    keep_stop: bool,
    stop_tokens: Vec<u32>,
    parser: Option<Box<(Parser, ThoughtMeter)>>,
    /// What the parser made of the last token.
    pieces: Vec<Piece>,
    in_pieces: bool,
    /// Gathered until the first token, so that they are reported in one piece.
    prompt_scores: Vec<ScoredToken>,
    prompt_tokens: usize,
    pub generated_tokens: usize,
    seed: Option<u64>,
}

impl Detokenizer {
    /// `seed` is reported at the end, and absent if the request is greedy. `id_seed` decides the ids of its calls.
    pub fn new(
        tokenizer: &Tokenizer,
        request: &Request,
        seed: Option<u64>,
        id_seed: u128,
        stopping: &Stopping,
        format: Option<&ReplyFormat>,
    ) -> Self {
        let rules = &stopping.text;
        let mut tags = format.map(ReplyFormat::special_tags).unwrap_or_default();
        tags.retain(|(id, _)| !request.end_tokens.contains(id));
        let (raw, of_content) = rules.stop.iter().cloned().partition(|stop| format.is_none_or(|it| it.is_markup(stop)));
        let parser = format.map(|format| {
            let meter = ThoughtMeter::new(tokenizer.clone(), format.thought_budget, request.max_tokens);
            Box::new((format.parser(StopMatcher::new(of_content, rules.keep_stop), id_seed), meter))
        });
        Self {
            decoder: tokenizer.decoder(&request.prompt, !rules.keep_special_tokens),
            tags,
            stops: StopMatcher::new(raw, rules.keep_stop),
            keep_stop: rules.keep_stop,
            stop_tokens: stopping.stop_token_ids.clone(),
            parser,
            pieces: Vec::new(),
            in_pieces: rules.in_pieces,
            prompt_scores: Vec::new(),
            prompt_tokens: request.prompt.len(),
            generated_tokens: 0,
            seed,
        }
    }

    /// The tokens that must come next, if a thought has used up its budget.
    pub fn overdue_end_of_thought(&self) -> Option<Vec<u32>> {
        let (parser, meter) = self.parser.as_deref()?;
        let is_between_characters = || self.decoder.clone().finish().is_empty();
        meter.overdue_end(parser, self.generated_tokens).filter(|_| is_between_characters())
    }

    /// `started` is when the choice left the queue.
    pub fn apply(&mut self, update: Update, started: impl FnOnce() -> Instant, chunk: &mut Chunk) {
        self.prompt_scores.extend(update.prompt_scores);
        chunk.cached_tokens = update.cached_tokens;
        let mut reason = update.finish.map(|finish| match finish {
            shardfleet_scheduler::Finish::Length => Reason::Length,
            shardfleet_scheduler::Finish::EndToken => Reason::EndToken,
        });
        if update.token.is_some() || reason.is_some() {
            chunk.prompt_scores.append(&mut self.prompt_scores);
        }
        let (mut released, has_token) = (String::new(), update.token.is_some());
        if let Some(ScoredToken { id, logprob, alternatives }) = update.token {
            self.generated_tokens += 1;
            let mut text = self.decode(id, reason.is_some());
            if self.stops.push(&text, &mut released) {
                reason = Some(Reason::StopString);
                chunk.stop = self.stops.found.take().map(Stop::Text);
                if self.keep_stop {
                    text.truncate(released.len());
                }
            } else if self.stop_tokens.contains(&id) {
                chunk.stop = Some(Stop::Token(id));
            }
            chunk.tokens.push(Token { id, text, logprob, alternatives });
        }
        if reason.is_some() {
            self.stops.flush(&mut released);
        }
        match self.parser {
            Some(_) => reason = self.parse(&released, has_token, reason, chunk),
            None => chunk.message.text.push_str(&released),
        }
        if let Some(reason) = reason {
            let Self { prompt_tokens, generated_tokens, seed, .. } = *self;
            let reasoning_tokens = self.parser.as_ref().map_or(0, |it| it.1.tokens);
            let (cached_tokens, started) = (update.cached_tokens, started());
            chunk.finish = Some(Finish {
                reason,
                prompt_tokens,
                generated_tokens,
                cached_tokens,
                reasoning_tokens,
                seed,
                started,
            });
        }
    }

    /// Gives the `reason` to end, which the parser may find or change.
    fn parse(&mut self, text: &str, has_token: bool, mut reason: Option<Reason>, chunk: &mut Chunk) -> Option<Reason> {
        let (parser, meter) = self.parser.as_deref_mut()?;
        let was_thinking = parser.end_of_thought().is_some();
        parser.push(text, &mut self.pieces);
        if has_token {
            meter.count(was_thinking || parser.end_of_thought().is_some(), &self.pieces);
        }
        if reason.is_some() || parser.stop().is_some() {
            let called = parser.finish(reason != Some(Reason::EndToken), &mut self.pieces);
            if let Some(stop) = parser.stop() {
                (reason, chunk.stop) = (Some(Reason::StopString), Some(Stop::Text(stop.into())));
            }
            reason = reason.map(|reason| if called && reason != Reason::Length { Reason::ToolCalls } else { reason });
        }
        match self.in_pieces {
            true => chunk.pieces.append(&mut self.pieces),
            false => self.pieces.drain(..).for_each(|piece| chunk.message.add(piece)),
        }
        reason
    }

    fn decode(&mut self, id: u32, is_last: bool) -> String {
        match self.tags.iter().find(|(tag, _)| *tag == id) {
            Some((_, tag)) => self.decoder.finish() + tag,
            None if is_last => self.decoder.push(id) + &self.decoder.finish(),
            None => self.decoder.push(id),
        }
    }
}

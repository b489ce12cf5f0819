//! A reply in the making: the choices of one request, read on the task of its client.
//!
//! Streamed and whole replies come from the same code, so a stream's pieces join to the unstreamed reply.

use futures_util::{
    StreamExt,
    stream::{self, BoxStream, SelectAll},
};

use super::{
    cost::ScoreLimit,
    detokenizer::Detokenizer,
    output::{Chunk, Finish, Reason, Usage},
    params::ChoiceCounts,
    resume::Resumption,
};
use crate::{
    admission::{AdmissionPermit, QuotaCharge},
    error::Error,
    replica::Flight,
    telemetry::RequestRecord,
};

/// Bounds one message, and the time for which a reader that fell behind keeps a thread.
const MAX_CHUNK_TOKENS: usize = 64;

/// Dropping it cancels the request.
pub(crate) struct Generation {
    choices: SelectAll<BoxStream<'static, Result<Chunk, Error>>>,
    /// Choices beyond the places of the permit, which start as others end.
    pending: std::vec::IntoIter<BoxStream<'static, Result<Chunk, Error>>>,
    charge: Option<QuotaCharge>,
    /// Present if a whole reply has a score for each token.
    score_limit: Option<ScoreLimit>,
    /// Given up as soon as the reply ends, so that a client may send its next request the moment it sees the end.
    permit: Option<AdmissionPermit>,
    record: RequestRecord,
    counts: ChoiceCounts,
    unfinished: usize,
    usage: Usage,
    resumption: Option<Box<Resumption>>,
}

impl Generation {
    /// `choices` holds `counts.generated` for each prompt.
    pub(super) fn new(
        choices: Vec<(Flight, Detokenizer)>,
        counts: ChoiceCounts,
        prompt_tokens: usize,
        (permit, charge): (AdmissionPermit, Option<QuotaCharge>),
        score_limit: Option<ScoreLimit>,
        record: RequestRecord,
        resumption: Option<Box<Resumption>>,
    ) -> Self {
        let (unfinished, is_resumable) = (choices.len(), resumption.is_some());
        let choices = choices.into_iter().enumerate().map(|(index, (flight, text))| {
            // Boxed, since `unfold` moves its state in and out for each chunk.
            let choice = Box::new(Choice { flight: Some(flight), failure: None, text, is_resumable });
            let chunks = stream::unfold(choice, |mut choice| async { Some((choice.next().await?, choice)) });
            chunks.map(move |chunk| Ok(Chunk { index, prompt: index / counts.generated, ..chunk? })).boxed()
        });
        let usage = Usage { prompt_tokens, ..Usage::default() };
        let mut pending = choices.collect::<Vec<_>>().into_iter();
        Self {
            // A resumable stream is read one choice after another, which no timing changes. The others run meanwhile.
            choices: pending.by_ref().take(if is_resumable { 1 } else { permit.places }).collect(),
            pending,
            charge,
            score_limit,
            permit: Some(permit),
            record,
            counts,
            unfinished,
            usage,
            resumption,
        }
    }

    /// Present if the stream is resumable. It stands at the last chunk.
    pub fn resumption(&self) -> Option<&Resumption> {
        self.resumption.as_deref()
    }

    /// The next chunk of any choice. An error ends them all. Safe to cancel.
    pub async fn next(&mut self) -> Option<Result<Chunk, Error>> {
        let next = match (self.choices.len(), self.unfinished) {
            // `SelectAll` allocates for each item, which the usual request can do without.
            (1, 1) => self.choices.iter_mut().next()?.next().await,
            _ => self.choices.next().await,
        };
        let next = next?.and_then(|chunk| self.count(chunk));
        if next.as_ref().map_or(true, |chunk| chunk.last) {
            match &next {
                Ok(_) => self.record.completed(self.usage.cached_tokens),
                Err(error) => self.record.failed(error),
            }
            if next.as_ref().is_err_and(Error::is_refusal) && self.usage.generated_tokens == 0 {
                self.charge.take().into_iter().for_each(QuotaCharge::refund_later);
            }
            self.choices.clear();
            (self.pending, self.permit, self.charge, self.record) = Default::default();
        }
        Some(next)
    }

    fn count(&mut self, chunk: Chunk) -> Result<Chunk, Error> {
        let opens_prompt = chunk.index.is_multiple_of(self.counts.generated);
        self.usage.generated_tokens += chunk.tokens.len();
        if let Some(charge) = &mut self.charge {
            charge.set_output_tokens(self.usage.generated_tokens);
        }
        if let Some(finish) = chunk.finish {
            self.choices.extend(self.pending.next());
            self.unfinished -= 1;
            self.usage.reasoning_tokens += finish.reasoning_tokens;
            self.record.choice_ended(finish.reason == Reason::Length);
            // A prompt's later choices find what its first has computed, which is no saving to report.
            if opens_prompt {
                self.usage.cached_tokens += finish.cached_tokens;
            }
        }
        let mut chunk = Chunk { usage: self.usage, last: self.unfinished == 0, ..chunk };
        self.resumption.iter_mut().try_for_each(|resumption| resumption.advance(&mut chunk, opens_prompt))?;
        Ok(chunk)
    }

    /// The choices to return, each whole and with the final usage. There is at least one.
    pub async fn collect(mut self) -> Result<Vec<(Chunk, Finish)>, Error> {
        let mut wholes: Vec<_> = (0..self.unfinished).map(|_| Chunk { first: true, ..Chunk::default() }).collect();
        while let Some(chunk) = self.next().await.transpose()? {
            if let Some(limit) = self.score_limit {
                limit.check(self.usage.generated_tokens).inspect_err(|error| self.record.failed(error))?;
            }
            let whole = &mut wholes[chunk.index];
            whole.prompt_scores.extend(chunk.prompt_scores);
            whole.tokens.extend(chunk.tokens);
            whole.message.append(chunk.message);
            whole.pieces.extend(chunk.pieces);
            whole.cached_tokens = chunk.cached_tokens;
            (whole.prompt, whole.finish, whole.stop) = (chunk.prompt, chunk.finish, chunk.stop);
        }
        let ChoiceCounts { generated, returned, ranked } = self.counts;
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
    /// Then a chunk has one token, so that timing does not change the events.
    is_resumable: bool,
}

impl Choice {
    /// Waits for a token or the end, and adds the tokens that are already waiting.
    async fn next(&mut self) -> Option<Result<Chunk, Error>> {
        let mut chunk = Chunk { first: self.text.generated_tokens == 0, ..Chunk::default() };
        while let Some(flight) = &mut self.flight {
            let update = match chunk.tokens.len() {
                0 => Some(flight.next().await),
                MAX_CHUNK_TOKENS => None,
                _ if self.is_resumable => None,
                // Clients time the first token, so it leaves without waiting for others to be decoded.
                _ if self.text.generated_tokens == 1 => None,
                _ => flight.try_next(),
            };
            match update {
                Some(Ok(update)) => match self.text.overdue_end_of_thought().filter(|_| update.finish.is_none()) {
                    None => self.text.apply(update, || flight.started(), &mut chunk),
                    Some(ids) => {
                        flight.replace_last_token(&ids);
                        for id in ids {
                            if chunk.finish.is_none() {
                                self.text.apply(update.forcing(id), || flight.started(), &mut chunk);
                            }
                        }
                    }
                },
                Some(Err(error)) => self.failure = Some(error),
                None => break,
            }
            if self.is_resumable {
                chunk.group = flight.group().cloned();
            }
            if chunk.finish.is_some() || self.failure.is_some() {
                self.flight = None;
            }
        }
        if chunk.tokens.is_empty() && chunk.finish.is_none() { self.failure.take().map(Err) } else { Some(Ok(chunk)) }
    }
}

//! What surrounds a choice in the replies of both generating routes, whole or streamed.

use axum::{
    Json,
    response::{IntoResponse, Response},
};
use serde::Serialize;

use super::{Failure, fields::Delivery};
use crate::{
    api::reply::{self, Events},
    front::unix_seconds,
    generation::{Chunk, Context, Finish, Generation, Reason},
};

/// What differs between the two routes.
pub(super) trait Route: Send + 'static {
    const ID_PREFIX: &str;
    const WHOLE_OBJECT: &str;
    const CHUNK_OBJECT: &str;

    /// A choice's own fields.
    type Content: Serialize;

    /// Whether each token must be reported, even one that adds no text.
    fn has_logprobs(&self) -> bool;

    /// The content for a whole reply or, if `streamed`, for the next chunk of one.
    fn content(&mut self, chunk: Chunk, context: &Context, streamed: bool) -> Self::Content;
}

#[derive(Serialize)]
struct Envelope<'a, C> {
    id: &'a str,
    object: &'static str,
    created: u64,
    model: &'a str,
    choices: &'a [Choice<'a, C>],
    #[serde(skip_serializing_if = "Option::is_none")]
    usage: Option<Usage>,
    /// vLLM puts these here for chat and in the choice for completions. Both routes give both.
    #[serde(skip_serializing_if = "Option::is_none")]
    prompt_token_ids: Option<&'a [u32]>,
}

#[derive(Serialize)]
struct Choice<'a, C> {
    index: usize,
    #[serde(flatten)]
    content: C,
    finish_reason: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    token_ids: Option<Vec<u32>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    prompt_token_ids: Option<&'a [u32]>,
}

#[derive(Serialize)]
struct Usage {
    prompt_tokens: usize,
    completion_tokens: usize,
    total_tokens: usize,
    prompt_tokens_details: PromptDetails,
}

#[derive(Serialize)]
struct PromptDetails {
    cached_tokens: usize,
}

impl From<Finish> for Usage {
    fn from(finish: Finish) -> Self {
        Self {
            prompt_tokens: finish.prompt_tokens,
            completion_tokens: finish.generated_tokens,
            total_tokens: finish.prompt_tokens + finish.generated_tokens,
            prompt_tokens_details: PromptDetails { cached_tokens: finish.cached_tokens },
        }
    }
}

pub(super) async fn respond<R: Route>(
    mut route: R,
    (generation, context): (Generation, Context),
    delivery: Delivery,
) -> Result<Response, Failure> {
    let id = format!("{}-{:032x}", R::ID_PREFIX, rand::random::<u128>());
    let object = if delivery.stream { R::CHUNK_OBJECT } else { R::WHOLE_OBJECT };
    let writer = Writer { id, object, created: unix_seconds(), context, delivery };
    if !delivery.stream {
        let (chunk, finish) = generation.collect().await?;
        let heavy = route.has_logprobs();
        let whole =
            move || Json(writer.envelope(&[writer.choice(&mut route, chunk, true)], Some(finish))).into_response();
        return Ok(reply::render(heavy, whole).await);
    }
    let mut first = true;
    Ok(reply::stream(generation, move |chunk, events| match chunk {
        Ok(chunk) => writer.stream(&mut route, chunk, std::mem::take(&mut first), events),
        Err(error) => {
            events.json(&Failure::from(error));
            events.done();
        }
    }))
}

struct Writer {
    id: String,
    object: &'static str,
    created: u64,
    context: Context,
    delivery: Delivery,
}

impl Writer {
    fn stream<R: Route>(&self, route: &mut R, chunk: Chunk, first: bool, events: &mut Events) {
        let finish = chunk.finish;
        if first || finish.is_some() || !chunk.text.is_empty() || self.delivery.token_ids || route.has_logprobs() {
            events.json(&self.envelope(&[self.choice(route, chunk, first)], None));
        }
        if finish.is_some() {
            if self.delivery.include_usage {
                events.json(&self.envelope::<R::Content>(&[], finish));
            }
            events.done();
        }
    }

    fn choice<R: Route>(&self, route: &mut R, chunk: Chunk, first: bool) -> Choice<'_, R::Content> {
        Choice {
            index: 0,
            finish_reason: chunk.finish.map(|finish| if finish.reason == Reason::Length { "length" } else { "stop" }),
            token_ids: self.delivery.token_ids.then(|| chunk.tokens.iter().map(|token| token.id).collect()),
            prompt_token_ids: (self.delivery.token_ids && first).then_some(&self.context.prompt),
            content: route.content(chunk, &self.context, self.delivery.stream),
        }
    }

    fn envelope<'a, C>(&'a self, choices: &'a [Choice<'a, C>], usage: Option<Finish>) -> Envelope<'a, C> {
        Envelope {
            id: &self.id,
            object: self.object,
            created: self.created,
            model: &self.context.model,
            choices,
            usage: usage.map(Usage::from),
            prompt_token_ids: choices.first().and_then(|choice| choice.prompt_token_ids),
        }
    }
}

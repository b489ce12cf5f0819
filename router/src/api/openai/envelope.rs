//! What surrounds the choices in the replies of both generating routes, whole or streamed.

use axum::{
    Json,
    response::{IntoResponse, Response},
};
use serde::Serialize;
use utoipa::ToSchema;

use super::{Failure, fields::Delivery};
use crate::{
    api::http::reply::{self, Events},
    context::RequestContext,
    tasks::generate::{self, Chunk, Generation, GenerationInfo, Reason, Stop},
};

/// What differs between the two routes.
pub(super) trait Route: Send + 'static {
    const ID_PREFIX: &str;
    const WHOLE_OBJECT: &str;
    const CHUNK_OBJECT: &str;

    /// A choice's own fields.
    type Content: Serialize + ToSchema;

    /// Whether each token must be reported, even one that adds no text.
    fn has_logprobs(&self) -> bool;

    /// The content for a whole choice or, if `streamed`, for the next chunk of one.
    fn content(&mut self, chunk: Chunk, info: &GenerationInfo, streamed: bool) -> Self::Content;
}

/// A reply, or in a stream the next chunk of one.
#[derive(Serialize, ToSchema)]
pub(super) struct Envelope<C: ToSchema> {
    id: String,
    object: &'static str,
    created: u64,
    model: String,
    /// Identifies the weights, configuration, tokenizer and template that gave this reply.
    system_fingerprint: String,
    #[schema(inline)]
    choices: Vec<Choice<C>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    usage: Option<Usage>,
    /// vLLM puts these here for chat and in the choice for completions. Both routes give both.
    #[serde(skip_serializing_if = "Option::is_none")]
    prompt_token_ids: Option<Vec<u32>>,
}

/// The fields of an [`Envelope`] that differ from one chunk to the next.
#[derive(Serialize)]
struct Changing<'a, C: ToSchema> {
    choices: &'a [Choice<C>],
    #[serde(skip_serializing_if = "Option::is_none")]
    usage: Option<Usage>,
    #[serde(skip_serializing_if = "Option::is_none")]
    prompt_token_ids: Option<&'a [u32]>,
}

#[derive(Serialize, ToSchema)]
struct Choice<C: ToSchema> {
    index: usize,
    #[serde(flatten)]
    content: C,
    /// `stop`, `length` or `tool_calls`; null until a choice's last chunk.
    finish_reason: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    stop_reason: Option<StopReason>,
    #[serde(skip_serializing_if = "Option::is_none")]
    token_ids: Option<Vec<u32>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    prompt_token_ids: Option<Vec<u32>>,
}

/// The stop string or stop token that ended a choice.
#[derive(Serialize, ToSchema)]
#[serde(untagged)]
pub(in crate::api) enum StopReason {
    Text(String),
    Token(u32),
}

#[derive(Serialize, ToSchema)]
struct Usage {
    prompt_tokens: usize,
    completion_tokens: usize,
    total_tokens: usize,
    prompt_tokens_details: PromptDetails,
    completion_tokens_details: CompletionDetails,
}

#[derive(Serialize, ToSchema)]
struct CompletionDetails {
    /// Those of thoughts, with their tags. They count once a choice has ended.
    reasoning_tokens: usize,
}

#[derive(Serialize, ToSchema)]
struct PromptDetails {
    cached_tokens: usize,
}

impl From<generate::Usage> for Usage {
    fn from(
        generate::Usage { prompt_tokens, generated_tokens, cached_tokens, reasoning_tokens }: generate::Usage,
    ) -> Self {
        Self {
            prompt_tokens,
            completion_tokens: generated_tokens,
            total_tokens: prompt_tokens + generated_tokens,
            prompt_tokens_details: PromptDetails { cached_tokens },
            completion_tokens_details: CompletionDetails { reasoning_tokens },
        }
    }
}

pub(super) async fn respond<R: Route>(
    context: &RequestContext,
    route: R,
    (generation, info): (Generation, GenerationInfo),
    delivery: Delivery,
) -> Result<Response, Failure> {
    let id = format!("{}-{:032x}", R::ID_PREFIX, info.seed.draw("reply", 0));
    let mut writer = Writer { route, id, created: info.seed.created, info, delivery };
    if delivery.stream {
        let (headers, opening) = (reply::early_headers(&writer.info), writer.opening());
        return Ok(reply::stream(generation, headers, Events::default(), move |chunk, events| match chunk {
            Ok(chunk) => writer.stream(chunk, &opening, events),
            Err(error) => {
                events.json(&Failure::from(error));
                events.done();
            }
        }));
    }
    let wholes = generation.collect().await?;
    let (usage, bytes) = (wholes[0].0.usage, generate::rendered_bytes(&wholes, writer.route.has_logprobs()));
    let headers = reply::whole_headers(&writer.info, wholes[0].1, usage);
    let whole = move || {
        let choices = wholes.into_iter().map(|(chunk, _)| writer.choice(chunk)).collect();
        (headers, Json(writer.envelope(choices, Some(usage)))).into_response()
    };
    Ok(reply::render(context, bytes, whole).await)
}

struct Writer<R> {
    route: R,
    id: String,
    created: u64,
    info: GenerationInfo,
    delivery: Delivery,
}

impl<R: Route> Writer<R> {
    /// What every chunk starts with, which is written only once.
    fn opening(&self) -> Vec<u8> {
        let mut empty = serde_json::to_vec(&self.envelope(Vec::new(), None)).expect("reply types serialise");
        empty.truncate(empty.strip_suffix(br#","choices":[]}"#).expect("the choices come last").len());
        empty
    }

    fn stream(&mut self, chunk: Chunk, opening: &[u8], events: &mut Events) {
        let mut write = |choices: &[Choice<R::Content>], usage: Option<generate::Usage>| {
            let (usage, prompt_token_ids) = (usage.map(Usage::from), prompt_token_ids(choices));
            events.joined(opening, &Changing { choices, usage, prompt_token_ids });
        };
        let Chunk { first, finish, usage, last, .. } = chunk;
        if first
            || finish.is_some()
            || !chunk.message.is_empty()
            || self.delivery.token_ids
            || self.route.has_logprobs()
        {
            write(&[self.choice(chunk)], self.delivery.continuous_usage.then_some(usage));
        }
        if last {
            if self.delivery.include_usage {
                write(&[], Some(usage));
            }
            events.done();
        }
    }

    fn choice(&mut self, mut chunk: Chunk) -> Choice<R::Content> {
        let with_ids = self.delivery.token_ids;
        Choice {
            index: chunk.index,
            finish_reason: chunk.finish.map(|finish| match finish.reason {
                Reason::Length => "length",
                Reason::EndToken | Reason::StopString => "stop",
                Reason::ToolCalls => "tool_calls",
            }),
            stop_reason: chunk.stop.take().map(|stop| match stop {
                Stop::Text(text) => StopReason::Text(text),
                Stop::Token(id) => StopReason::Token(id),
            }),
            token_ids: with_ids.then(|| chunk.tokens.iter().map(|token| token.id).collect()),
            prompt_token_ids: (with_ids && chunk.first).then(|| self.info.prompts[chunk.prompt].clone()),
            content: self.route.content(chunk, &self.info, self.delivery.stream),
        }
    }

    fn envelope(&self, choices: Vec<Choice<R::Content>>, usage: Option<generate::Usage>) -> Envelope<R::Content> {
        Envelope {
            id: self.id.clone(),
            object: if self.delivery.stream { R::CHUNK_OBJECT } else { R::WHOLE_OBJECT },
            created: self.created,
            model: self.info.model.clone(),
            system_fingerprint: self.info.fingerprint.clone(),
            prompt_token_ids: prompt_token_ids(&choices).map(<[u32]>::to_vec),
            choices,
            usage: usage.map(Usage::from),
        }
    }
}

fn prompt_token_ids<C: ToSchema>(choices: &[Choice<C>]) -> Option<&[u32]> {
    choices.first().filter(|choice| choice.index == 0)?.prompt_token_ids.as_deref()
}

//! Anthropic's Messages API: its routes and its error shape. `request` and `blocks` translate a request, and `writer` its
//! reply.

mod blocks;
mod request;
mod writer;

use std::sync::Arc;

use axum::{
    Extension, Json,
    extract::State,
    http::StatusCode,
    response::{IntoResponse, Response},
    routing::post,
};
use request::MessagesRequest;
use serde::Serialize;
use utoipa::{OpenApi, ToSchema};
use writer::{Reply, Writer};

use super::{
    Api,
    http::{
        body::UnreadBody,
        reply::{self, Events},
    },
};
use crate::{
    context::RequestContext,
    error::Error,
    tasks::{Tasks, generate, tokenize::tokenize},
};

#[derive(OpenApi)]
#[openapi(paths(messages, count_tokens))]
struct Paths;

pub(super) fn api() -> Api {
    let routes = axum::Router::new()
        .route("/v1/messages", post(messages))
        .route("/v1/messages/count_tokens", post(count_tokens));
    Api { routes, document: Paths::openapi }
}

/// Answers a conversation, for Anthropic's clients.
#[utoipa::path(post, path = "/v1/messages", tag = "anthropic", request_body = MessagesRequest, responses(
    (status = 200, description = "The message, or with `stream` its events",
        content((Reply = "application/json"), (Object = "text/event-stream"))),
    (status = "default", description = "Refused", body = Failure),
))]
async fn messages(
    State(tasks): State<Arc<Tasks>>,
    Extension(context): Extension<RequestContext>,
    body: UnreadBody,
) -> Result<Response, Failure> {
    let mut request = MessagesRequest::parse(&body.read()?)?;
    let (model, params) = (request.model.take(), request.params()?);
    let (is_streamed, prompt) = (params.choices.streamed, request.prompt(&context)?);
    let (generation, info) = generate::start(&tasks, &context, model.as_deref(), vec![prompt], params).await?;
    let mut writer = Writer::new(&info);
    if is_streamed {
        let headers = reply::early_headers(&info);
        return Ok(reply::stream(generation, headers, Events::default(), move |chunk, events| match chunk {
            Ok(chunk) => writer.write(chunk, Some(events)),
            Err(error) => events.named("error", &Failure::from(error)),
        }));
    }
    let reply = reply::only_choice(&context, generation, &info, move |whole| {
        writer.write(whole, None);
        writer.reply
    });
    Ok(reply.await?)
}

#[derive(Serialize, ToSchema)]
struct TokenCount {
    input_tokens: usize,
}

/// Counts the tokens of the prompt that a request becomes, even if they are too many for the model.
#[utoipa::path(post, path = "/v1/messages/count_tokens", tag = "anthropic", request_body = MessagesRequest, responses(
    (status = 200, description = "The count", body = TokenCount),
    (status = "default", description = "Refused", body = Failure),
))]
async fn count_tokens(
    State(tasks): State<Arc<Tasks>>,
    Extension(context): Extension<RequestContext>,
    body: UnreadBody,
) -> Result<Json<TokenCount>, Failure> {
    let mut request = MessagesRequest::parse(&body.read()?)?;
    let (model, prompt) = (request.model.take(), request.prompt(&context)?);
    let tokenized = tokenize(&tasks, &context, model.as_deref(), "messages", prompt, false).await?;
    Ok(Json(TokenCount { input_tokens: tokenized.ids.len() }))
}

#[derive(Serialize, ToSchema)]
#[schema(as = AnthropicFailure)]
pub(super) struct Failure {
    #[serde(skip)]
    status: StatusCode,
    r#type: &'static str,
    error: Detail,
}

#[derive(Serialize, ToSchema)]
#[schema(as = AnthropicFailureDetail)]
struct Detail {
    r#type: &'static str,
    message: String,
}

impl Failure {
    pub fn new(status: StatusCode, message: String) -> Self {
        let kind = match status.as_u16() {
            401 => "authentication_error",
            404 => "not_found_error",
            413 => "request_too_large",
            429 => "rate_limit_error",
            529 => "overloaded_error",
            500.. => "api_error",
            _ => "invalid_request_error",
        };
        Self { status, r#type: "error", error: Detail { r#type: kind, message } }
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let status = match error {
            // Claude Code looks for these words, and then compacts its history.
            Error::ContextLength { tokens, allowed, .. } => {
                let message = format!("prompt is too long: {tokens} tokens > {allowed} maximum");
                return Self::new(StatusCode::BAD_REQUEST, message);
            }
            Error::Malformed(_) | Error::Invalid { .. } | Error::Template(_) => 400,
            Error::UnknownModel { .. } => 404,
            Error::TooLarge(_) => 413,
            Error::Overloaded(_) | Error::RateLimited(_) => 429,
            Error::Failed(_) => 500,
            Error::Unavailable(_) => 529,
        };
        Self::new(StatusCode::from_u16(status).expect("it has three digits"), error.to_string())
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        reply::error(self.status, &self.error.message, &self)
    }
}

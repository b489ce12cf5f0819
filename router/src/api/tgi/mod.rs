//! Text Generation Inference's API, which addresses the first model: its routes and errors here, and beside them
//! what it reads and writes.

pub(super) mod info;
mod parameters;
mod writer;

use axum::{
    Json,
    extract::State,
    http::StatusCode,
    response::{IntoResponse, Response},
};
use parameters::Request;
use serde::Serialize;
use utoipa::ToSchema;
use writer::{Event, Whole, Writer};

use super::{body::Body, openai, reply};
use crate::{Router, error::Error};

/// What differs between the routes that generate.
#[derive(Clone, Copy, PartialEq)]
enum Route {
    Generate,
    GenerateStream,
    Root,
}

/// Continues text.
#[utoipa::path(post, path = "/generate", tag = "tgi", request_body = Request, responses(
    (status = 200, description = "The reply", body = Whole),
    (status = "default", description = "Refused", body = Failure),
))]
pub(super) async fn generate(State(router): State<Router>, body: axum::body::Body) -> Result<Response, Failure> {
    serve(&router, Body::read(body, router.options().payload_limit).await?, Route::Generate).await
}

/// Continues text, with an event for each token.
#[utoipa::path(post, path = "/generate_stream", tag = "tgi", request_body = Request, responses(
    (status = 200, description = "Server-sent events", body = Event, content_type = "text/event-stream"),
    (status = "default", description = "Refused", body = Failure),
))]
pub(super) async fn generate_stream(State(router): State<Router>, body: axum::body::Body) -> Result<Response, Failure> {
    serve(&router, Body::read(body, router.options().payload_limit).await?, Route::GenerateStream).await
}

/// Continues text, streamed if `stream` is true.
///
/// Here `return_full_text` is true by default.
#[utoipa::path(post, path = "/", tag = "tgi", request_body = Request, responses(
    (status = 200, description = "A list of one reply, or server-sent events",
        content((Vec<Whole> = "application/json"), (Event = "text/event-stream"))),
    (status = "default", description = "Refused", body = Failure),
))]
pub(super) async fn root(State(router): State<Router>, body: axum::body::Body) -> Result<Response, Failure> {
    serve(&router, Body::read(body, router.options().payload_limit).await?, Route::Root).await
}

/// SageMaker's route, which takes the body of `/`, of a chat or of a completion.
///
/// They are told apart by `inputs`, `messages` and `prompt`.
#[utoipa::path(post, path = "/invocations", tag = "tgi", request_body = Request, responses(
    (status = "default", description = "What that route answers"),
))]
pub(super) async fn invocations(State(router): State<Router>, body: axum::body::Body) -> Result<Response, Failure> {
    let body = Body::read(body, router.options().payload_limit).await?;
    match ["inputs", "messages", "prompt"].map(|key| body.has(key)) {
        [false, true, _] => Ok(openai::chat::serve(&router, body).await.into_response()),
        [false, false, true] => Ok(openai::completions::serve(&router, body).await.into_response()),
        _ => serve(&router, body, Route::Root).await,
    }
}

async fn serve(router: &Router, body: Body, route: Route) -> Result<Response, Failure> {
    let (prompt, draft, wishes) = Request::parse(body)?.translate(route)?;
    let streamed = draft.choices.streamed;
    let (generation, context) = router.generate(None, vec![prompt], draft).await?;
    if streamed {
        let (headers, mut writer) = (reply::early_headers(&context), Writer::new(context, wishes));
        return Ok(reply::stream(generation, headers, move |chunk, events| match chunk {
            Ok(chunk) => writer.stream(chunk, events),
            Err(error @ Error::Unavailable(_)) => {
                events.json(&Failure { error_type: "incomplete_generation", ..error.into() });
            }
            Err(error) => events.json(&Failure::from(error)),
        }));
    }
    let ranked = generation.collect().await?;
    let (headers, heavy) = (reply::whole_headers(&context, ranked[0].1, ranked[0].0.usage), wishes.details);
    let render = move || match Writer::new(context, wishes).whole(ranked) {
        whole if route == Route::Root => (headers, Json([whole])).into_response(),
        whole => (headers, Json(whole)).into_response(),
    };
    Ok(reply::render(heavy, render).await)
}

#[derive(Serialize, ToSchema)]
#[schema(as = TgiFailure)]
pub(super) struct Failure {
    #[serde(skip)]
    status: StatusCode,
    error: String,
    error_type: &'static str,
}

/// An error's status and `error_type`.
pub(super) fn classify(error: &Error) -> (StatusCode, &'static str) {
    match error {
        Error::Invalid { field, .. } if field.starts_with("tool") => (StatusCode::UNPROCESSABLE_ENTITY, "tool_error"),
        Error::Template(_) => (StatusCode::UNPROCESSABLE_ENTITY, "template_error"),
        Error::Malformed(_) | Error::Invalid { .. } => (StatusCode::UNPROCESSABLE_ENTITY, "validation"),
        Error::TooLarge(_) => (StatusCode::PAYLOAD_TOO_LARGE, "validation"),
        Error::UnknownModel { .. } => (StatusCode::NOT_FOUND, "validation"),
        Error::Overloaded(_) | Error::RateLimited(_) => (StatusCode::TOO_MANY_REQUESTS, "overloaded"),
        Error::Unavailable(_) => (StatusCode::SERVICE_UNAVAILABLE, "unavailable"),
        Error::Failed(_) => (StatusCode::FAILED_DEPENDENCY, "generation"),
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let (status, error_type) = classify(&error);
        Self { status, error: error.to_string(), error_type }
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        reply::error(self.status, self)
    }
}

//! Text Generation Inference's API, which addresses the first model: its routes and errors here, and beside them
//! what it reads and writes.

mod info;
mod parameters;
mod text_to_image;
mod writer;

use std::sync::Arc;

use axum::{
    Extension, Json,
    extract::State,
    http::{HeaderMap, StatusCode},
    response::{IntoResponse, Response},
    routing::{get, post},
};
pub(super) use parameters::Request;
use serde::Serialize;
use utoipa::{OpenApi, ToSchema};
use writer::{Event, Whole, Writer};

use super::{
    Api,
    http::{
        body::{Body, UnreadBody},
        reply,
    },
};
use crate::{
    context::RequestContext,
    error::Error,
    tasks::{Tasks, generate},
};

#[derive(OpenApi)]
#[openapi(paths(generate, generate_stream, root, info::info))]
struct Paths;

pub(super) fn api() -> Api {
    let routes = axum::Router::new()
        .route("/generate", post(generate))
        .route("/generate_stream", post(generate_stream))
        .route("/info", get(info::info));
    Api { routes, document: Paths::openapi }
}

/// What differs between the routes that generate.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Route {
    Generate,
    GenerateStream,
    Root,
}

/// Continues text.
#[utoipa::path(post, path = "/generate", tag = "tgi", request_body = Request, responses(
    (status = 200, description = "The reply", body = Whole),
    (status = "default", description = "Refused", body = Failure),
))]
async fn generate(
    State(tasks): State<Arc<Tasks>>,
    Extension(context): Extension<RequestContext>,
    body: UnreadBody,
) -> Result<Response, Failure> {
    serve(&tasks, &context, body.read()?, Route::Generate).await
}

/// Continues text, with an event for each token.
#[utoipa::path(post, path = "/generate_stream", tag = "tgi", request_body = Request, responses(
    (status = 200, description = "Server-sent events", body = Event, content_type = "text/event-stream"),
    (status = "default", description = "Refused", body = Failure),
))]
async fn generate_stream(
    State(tasks): State<Arc<Tasks>>,
    Extension(context): Extension<RequestContext>,
    body: UnreadBody,
) -> Result<Response, Failure> {
    serve(&tasks, &context, body.read()?, Route::GenerateStream).await
}

/// Continues text, streamed if `stream` is true.
///
/// Here `return_full_text` is true by default. With `Accept: image/png`, or where the model makes images, the answer is
/// an image of `inputs`, and `parameters` has the fields of `/v1/images/generations`. Where the default model is an
/// encoder, this is `/models/{name}`.
#[utoipa::path(post, path = "/", tag = "tgi", request_body = Request, responses(
    (status = 200, description = "A list of one reply, or server-sent events",
        content((Vec<Whole> = "application/json"), (Event = "text/event-stream"))),
    (status = "default", description = "Refused", body = Failure),
))]
pub(super) async fn root(
    tasks: &Arc<Tasks>,
    context: &RequestContext,
    headers: HeaderMap,
    body: UnreadBody,
) -> Result<Response, Failure> {
    if text_to_image::is_asked_for(tasks, &headers) {
        let answer = text_to_image::serve(tasks, context, &headers, body.read()?).await;
        return answer.map_err(|error| match Failure::from(error) {
            // That task's servers know no 422.
            it @ Failure { status: StatusCode::UNPROCESSABLE_ENTITY, .. } => {
                Failure { status: StatusCode::BAD_REQUEST, ..it }
            }
            failure => failure,
        });
    }
    serve(tasks, context, body.read()?, Route::Root).await
}

pub(super) async fn serve(
    tasks: &Tasks,
    context: &RequestContext,
    body: Body,
    route: Route,
) -> Result<Response, Failure> {
    let request = Request::parse(body)?;
    let (adapter, (prompt, params, options)) = (request.adapter(), request.translate(route)?);
    let streamed = params.choices.streamed;
    let started = generate::start(tasks, context, adapter.as_deref(), vec![prompt], params).await;
    let (generation, info) = started.map_err(|error| match error {
        Error::UnknownModel { .. } => {
            Error::invalid("parameters.adapter_id", "is not a loaded adapter: /v1/models lists those")
        }
        error => error,
    })?;
    if streamed {
        let (headers, mut writer) = (reply::early_headers(&info), Writer::new(info, options));
        return Ok(reply::stream(generation, headers, Default::default(), move |chunk, events| match chunk {
            Ok(chunk) => writer.stream(chunk, events),
            Err(error @ Error::Unavailable(_)) => {
                events.json(&Failure { error_type: "incomplete_generation", ..error.into() });
            }
            Err(error) => events.json(&Failure::from(error)),
        }));
    }
    let ranked = generation.collect().await?;
    let headers = reply::whole_headers(&info, ranked[0].1, ranked[0].0.usage);
    let bytes = generate::rendered_bytes(&ranked, options.details);
    let render = move || match Writer::new(info, options).whole(ranked) {
        whole if route == Route::Root => (headers, Json([whole])).into_response(),
        whole => (headers, Json(whole)).into_response(),
    };
    Ok(reply::render(context, bytes, render).await)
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
        Error::Malformed(_) | Error::Invalid { .. } | Error::ContextLength { .. } => {
            (StatusCode::UNPROCESSABLE_ENTITY, "validation")
        }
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
        reply::error(self.status, &self.error, &self)
    }
}

//! OpenAI's API: the error shape here, and what its two generating routes share in `fields` and
//! `envelope`.

pub(super) mod chat;
pub(super) mod completions;
mod embeddings;
mod envelope;
mod fields;
mod images;
pub(super) mod responses;

use axum::{
    http::StatusCode,
    response::{IntoResponse, Response},
    routing::post,
};
use serde::Serialize;
use utoipa::{OpenApi, ToSchema};

use super::{Api, http::reply, tgi};
use crate::error::Error;

#[derive(OpenApi)]
#[openapi(paths(chat::chat, completions::completions, embeddings::embeddings, images::generations))]
struct Paths;

pub(super) fn api() -> Api {
    let routes = axum::Router::new()
        .route("/v1/chat/completions", post(chat::chat))
        .route("/v1/completions", post(completions::completions))
        .route("/v1/embeddings", post(embeddings::embeddings))
        .route("/v1/images/generations", post(images::generations));
    Api { routes, document: Paths::openapi }
}

#[derive(Serialize, ToSchema)]
#[schema(as = OpenAiFailure)]
pub(super) struct Failure {
    #[serde(skip)]
    pub status: StatusCode,
    error: Detail,
    /// By which TGI's clients choose their exception.
    error_type: &'static str,
}

#[derive(Serialize, ToSchema)]
#[schema(as = FailureDetail)]
struct Detail {
    message: String,
    r#type: &'static str,
    param: Option<String>,
    code: &'static str,
}

impl Failure {
    pub fn new(status: StatusCode, code: &'static str, message: String, param: Option<String>) -> Self {
        let r#type = match status {
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
            _ if status.is_client_error() => "invalid_request_error",
            _ => "server_error",
        };
        Self { status, error: Detail { message, r#type, param, code }, error_type: code }
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let (message, error_type) = (error.to_string(), tgi::classify(&error).1);
        let (status, code, param) = match error {
            Error::Malformed(_) => (StatusCode::BAD_REQUEST, "invalid_body", None),
            Error::Invalid { field, .. } => (StatusCode::BAD_REQUEST, "invalid_value", Some(field)),
            Error::ContextLength { field, .. } => (StatusCode::BAD_REQUEST, "context_length_exceeded", Some(field)),
            Error::Template(_) => (StatusCode::BAD_REQUEST, "invalid_value", Some("messages".into())),
            Error::TooLarge(_) => (StatusCode::PAYLOAD_TOO_LARGE, "payload_too_large", None),
            Error::UnknownModel { .. } => (StatusCode::NOT_FOUND, "model_not_found", Some("model".into())),
            Error::Overloaded(_) => (StatusCode::TOO_MANY_REQUESTS, "overloaded", None),
            Error::RateLimited(_) => (StatusCode::TOO_MANY_REQUESTS, "rate_limit_exceeded", None),
            Error::Unavailable(_) => (StatusCode::SERVICE_UNAVAILABLE, "unavailable", None),
            Error::Failed(_) => (StatusCode::INTERNAL_SERVER_ERROR, "generation_failed", None),
        };
        Self { error_type, ..Self::new(status, code, message, param) }
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        reply::error(self.status, &self.error.message, &self)
    }
}

/// OpenAI's error, with Xinference's `detail` beside it.
#[derive(Serialize, ToSchema)]
#[schema(as = ModelFailure)]
pub(super) struct DetailedFailure {
    pub detail: String,
    #[serde(flatten)]
    pub openai: Box<Failure>,
}

impl DetailedFailure {
    pub fn new(status: StatusCode, code: &'static str, detail: String) -> Self {
        Self { openai: Box::new(Failure::new(status, code, detail.clone(), None)), detail }
    }
}

impl From<Error> for DetailedFailure {
    fn from(error: Error) -> Self {
        Self { detail: error.to_string(), openai: Box::new(error.into()) }
    }
}

impl IntoResponse for DetailedFailure {
    fn into_response(self) -> Response {
        reply::error(self.openai.status, &self.detail, &self)
    }
}

pub(super) fn unknown_route(status: StatusCode, message: String) -> Response {
    Failure::new(status, "unknown_route", message, None).into_response()
}

//! OpenAI's API: the model list and the error shape here, and what its two generating routes share in `fields` and
//! `envelope`.

pub(super) mod chat;
pub(super) mod completions;
mod envelope;
mod fields;

use axum::{
    Json,
    extract::{Path, State, rejection::PathRejection},
    http::StatusCode,
    response::{IntoResponse, Response},
};
use serde::Serialize;
use utoipa::ToSchema;

use super::{reply, tgi};
use crate::{Router, error::Error};

#[derive(Serialize, ToSchema)]
#[schema(as = OpenAiFailure)]
pub(super) struct Failure {
    #[serde(skip)]
    status: StatusCode,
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
    fn new(status: StatusCode, code: &'static str, message: String, param: Option<String>) -> Self {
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
            Error::Template(_) => (StatusCode::BAD_REQUEST, "invalid_value", Some("messages".into())),
            Error::TooLarge(_) => (StatusCode::PAYLOAD_TOO_LARGE, "payload_too_large", None),
            Error::UnknownModel { .. } => (StatusCode::NOT_FOUND, "model_not_found", Some("model".into())),
            Error::Overloaded(_) => (StatusCode::TOO_MANY_REQUESTS, "overloaded", None),
            Error::Unavailable(_) => (StatusCode::SERVICE_UNAVAILABLE, "unavailable", None),
            Error::Failed(_) => (StatusCode::INTERNAL_SERVER_ERROR, "generation_failed", None),
        };
        Self { error_type, ..Self::new(status, code, message, param) }
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        reply::error(self.status, self)
    }
}

pub(super) fn unknown_route(status: StatusCode, message: String) -> Response {
    Failure::new(status, "unknown_route", message, None).into_response()
}

#[derive(Serialize, ToSchema)]
pub(super) struct Models {
    object: &'static str,
    data: Vec<Model>,
}

#[derive(Serialize, ToSchema)]
pub(super) struct Model {
    id: String,
    object: &'static str,
    created: u64,
    owned_by: &'static str,
    /// Null until the shards have told it.
    max_model_len: Option<u32>,
    root: String,
    /// Always null: there are no adapters.
    parent: Option<String>,
}

/// Lists the served models.
#[utoipa::path(get, path = "/v1/models", tag = "openai", responses((status = 200, description = "The list", body = Models)))]
pub(super) async fn models(State(router): State<Router>) -> Json<Models> {
    Json(Models { object: "list", data: router.models().iter().map(|model| describe(model)).collect() })
}

/// Describes one served model.
#[utoipa::path(get, path = "/v1/models/{id}", tag = "openai",
    params(("id" = String, Path, description = "The served name, whose slashes need no escaping")),
    responses(
        (status = 200, description = "The model", body = Model),
        (status = "default", description = "Refused", body = Failure),
    ),
)]
pub(super) async fn model(
    State(router): State<Router>,
    id: Result<Path<String>, PathRejection>,
) -> Result<Json<Model>, Failure> {
    let Path(id) = id.map_err(|_| Error::invalid("model", "is not UTF-8"))?;
    Ok(Json(describe(&*router.model(Some(&id))?)))
}

fn describe(model: &crate::model::Model) -> Model {
    Model {
        id: model.name.clone(),
        object: "model",
        created: model.created,
        owned_by: "shardfleet",
        max_model_len: model.engine.group().ok().map(|group| group.max_total_tokens),
        root: model.name.clone(),
        parent: None,
    }
}

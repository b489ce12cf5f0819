//! `/health` and `/livez`.

use axum::{extract::State, http::StatusCode, response::Response};
use serde::Serialize;
use utoipa::ToSchema;

use super::reply;
use crate::Router;

/// TGI's shape, with the cause added.
#[derive(Serialize, ToSchema)]
struct Unhealthy {
    error: &'static str,
    error_type: &'static str,
    cause: String,
}

/// Whether the router itself works.
#[utoipa::path(get, path = "/livez", tag = "status", responses((status = 200, description = "It does")))]
pub(super) async fn livez() {}

/// Whether requests can be served, whatever the load.
///
/// `/ping` and `/` say the same.
#[utoipa::path(get, path = "/health", tag = "status", responses(
    (status = 200, description = "They can"),
    (status = 503, description = "They cannot", body = Unhealthy),
))]
pub(super) async fn health(State(router): State<Router>) -> Response {
    let Err(cause) = router.health() else { return Response::default() };
    let body = Unhealthy { error: "unhealthy", error_type: "healthcheck", cause: cause.to_string() };
    reply::error(StatusCode::SERVICE_UNAVAILABLE, body)
}

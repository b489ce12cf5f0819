//! The public APIs. Each module only translates: its requests into a `Draft`, and chunks and errors into its replies.

mod body;
mod grpc;
mod openai;
mod reply;
mod status;
mod tgi;

use axum::{
    extract::Request,
    http::{StatusCode, header::CONTENT_TYPE},
    response::Response,
    routing::{get, post},
};
pub(crate) use grpc::keep_health_true;
use tonic_health::server::HealthReporter;

use crate::Router;

const VERSION: &str = env!("CARGO_PKG_VERSION");

/// Every route and gRPC service, and the means to keep gRPC health true.
pub(crate) fn routes(router: Router) -> (axum::Router, HealthReporter) {
    let (grpc, health) = grpc::routes(router.clone());
    let http = axum::Router::new()
        .route("/v1/chat/completions", post(openai::chat))
        .route("/v1/completions", post(openai::completions))
        .route("/v1/models", get(openai::models))
        .route("/generate", post(tgi::generate))
        .route("/generate_stream", post(tgi::generate_stream))
        .route("/info", get(tgi::info))
        .route("/health", get(status::health))
        .route("/livez", get(StatusCode::OK))
        .route("/v1/fleet", get(status::fleet))
        .with_state(router);
    (http.merge(grpc).fallback(no_such_route), health)
}

async fn no_such_route(request: Request) -> Response {
    let message = format!("there is no {} {}", request.method(), request.uri().path());
    if request.headers().get(CONTENT_TYPE).is_some_and(|kind| kind.as_bytes().starts_with(b"application/grpc")) {
        return tonic::Status::unimplemented(message).into_http();
    }
    openai::not_found(message)
}

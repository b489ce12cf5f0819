//! The public APIs. Each module only translates: its requests into a `Draft` or an encoder's `Inputs`, and results and
//! errors into its replies.

mod body;
mod encoders;
mod fleet;
mod grpc;
mod models;
mod openai;
mod openapi;
mod reply;
mod status;
mod structured;
mod tgi;
mod tokens;

use axum::{
    extract::Request,
    http::{StatusCode, header::CONTENT_TYPE},
    response::Response,
    routing::{get, post},
};
pub(crate) use body::parse_json;
pub(crate) use grpc::keep_health_true;
use tonic_health::server::HealthReporter;

use crate::{Router, console, telemetry};

const VERSION: &str = env!("CARGO_PKG_VERSION");

/// Every route and gRPC service, and the means to keep gRPC health true.
pub(crate) fn routes(router: Router) -> (axum::Router, HealthReporter) {
    let (grpc, health) = grpc::routes(router.clone());
    let http = axum::Router::new()
        .route("/v1/chat/completions", post(openai::chat::chat))
        .route("/v1/completions", post(openai::completions::completions))
        .route("/v1/embeddings", post(encoders::openai::embeddings))
        .route("/v1/rerank", post(encoders::cohere::rerank))
        .route("/v2/rerank", post(encoders::cohere::rerank))
        .route("/embed", post(encoders::tei::embed))
        .route("/predict", post(encoders::tei::predict))
        .route("/rerank", post(encoders::tei::rerank))
        .route("/v1/models", get(models::list).post(models::launch))
        .route("/v1/models/{*id}", get(models::one).delete(models::stop))
        .route("/v1/cluster/auth", get(models::auth))
        .route("/", get(status::health).post(tgi::root))
        .route("/invocations", post(tgi::invocations))
        .route("/generate", post(tgi::generate))
        .route("/generate_stream", post(tgi::generate_stream))
        .route("/tokenize", post(tokens::tokenize))
        .route("/chat_tokenize", post(tokens::chat_tokenize))
        .route("/detokenize", post(tokens::detokenize))
        .route("/tokenizer_info", get(tokens::tokenizer_info))
        .route("/info", get(tgi::info::info))
        .route("/ping", get(status::health))
        .route("/health", get(status::health))
        .route("/livez", get(status::livez))
        .route("/v1/fleet", get(fleet::fleet))
        .route("/metrics", get(telemetry::text::metrics))
        .route("/ui", get(console::page))
        .route("/ui/", get(console::without_slash))
        .route("/ui/{file}", get(console::file))
        .route("/openapi.json", get(openapi::document))
        .route("/api-doc/openapi.json", get(openapi::document))
        .route("/docs", get(openapi::page))
        .method_not_allowed_fallback(wrong_method)
        .with_state(router);
    (http.merge(grpc).fallback(no_such_route), health)
}

async fn wrong_method(request: Request) -> Response {
    let message = format!("{} does not take {}: /docs lists the routes", request.uri().path(), request.method());
    openai::unknown_route(StatusCode::METHOD_NOT_ALLOWED, message)
}

async fn no_such_route(request: Request) -> Response {
    let path = request.uri().path();
    let hint = match path.split('/').nth(1) {
        Some("vertex") => "Vertex AI's API is not supported",
        Some("v2" | "inference.GRPCInferenceService") => "KServe's API is not supported",
        _ => "/docs lists the routes",
    };
    let message = format!("there is no {} {path}: {hint}", request.method());
    if request.headers().get(CONTENT_TYPE).is_some_and(|kind| kind.as_bytes().starts_with(b"application/grpc")) {
        return tonic::Status::unimplemented(message).into_http();
    }
    openai::unknown_route(StatusCode::NOT_FOUND, message)
}

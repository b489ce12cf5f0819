//! The public APIs. Each only translates: its requests into a task's parameters, and results and errors into its replies.

mod admin;
mod anthropic;
pub(crate) mod batch;
mod cohere;
mod grpc;
mod http;
mod intake;
mod openai;
mod openapi;
mod pipelines;
mod pooling;
mod refusal;
mod sagemaker;
mod tei;
mod tgi;
mod tokens;

use std::sync::{Arc, OnceLock};

use axum::{
    extract::{FromRef, Request},
    http::{StatusCode, header::CONTENT_TYPE},
    middleware::from_fn_with_state,
    response::{IntoResponse, Response},
};
pub(crate) use grpc::keep_health_true;
pub(crate) use intake::PayloadLimit;
pub(crate) use refusal::refuser_of;
use tonic_health::server::HealthReporter;

use crate::{
    catalog::{Catalog, Lifecycle},
    cluster::{Cluster, FleetResponses},
    console,
    memory::MemoryBudget,
    tasks::Tasks,
    telemetry::Snapshot,
};

const VERSION: &str = env!("CARGO_PKG_VERSION");

/// Every HTTP API.
const APIS: &[fn() -> Api] = &[
    openai::api,
    openai::responses::api,
    anthropic::api,
    cohere::api,
    tei::api,
    pooling::api,
    tgi::api,
    pipelines::api,
    sagemaker::api,
    tokens::api,
    admin::api,
];

/// One API's routes, and its part of the OpenAPI document.
struct Api {
    routes: axum::Router<AppState>,
    document: fn() -> utoipa::openapi::OpenApi,
}

/// What handlers can ask for. Most take only a part.
#[derive(Clone)]
pub(crate) struct AppState {
    pub tasks: Arc<Tasks>,
    pub cluster: Arc<Cluster>,
    /// Set where a supervisor can launch models.
    pub lifecycle: Arc<OnceLock<Arc<dyn Lifecycle>>>,
    pub payload_limit: PayloadLimit,
    pub memory: Arc<MemoryBudget>,
    pub responses: Arc<FleetResponses>,
}

impl AppState {
    /// Every metric, as it is now.
    pub fn snapshot(&self) -> Snapshot {
        self.tasks.catalog.snapshot(self.cluster.redis_answers(), self.memory.bytes_held())
    }
}

impl FromRef<AppState> for Arc<Tasks> {
    fn from_ref(app: &AppState) -> Self {
        app.tasks.clone()
    }
}

impl FromRef<AppState> for Arc<Catalog> {
    fn from_ref(app: &AppState) -> Self {
        app.tasks.catalog.clone()
    }
}

/// Every route and gRPC service, and the means to keep gRPC health true.
pub(crate) fn routes(app: AppState) -> (axum::Router, HealthReporter) {
    intake::start();
    let receive = from_fn_with_state(app.payload_limit, intake::receive);
    let (grpc, health) = grpc::routes(app.clone());
    let (routes, documents): (Vec<_>, _) = APIS.iter().map(|api| api()).map(|api| (api.routes, api.document)).unzip();
    let http = routes.into_iter().fold(axum::Router::new(), axum::Router::merge).with_state(app);
    let http =
        http.merge(openapi::routes(documents)).merge(console::routes()).method_not_allowed_fallback(wrong_method);
    (http.merge(grpc).route_layer(receive).fallback(no_such_route), health)
}

async fn wrong_method(request: Request) -> Response {
    let message = format!("{} does not take {}: /docs lists the routes", request.uri().path(), request.method());
    unknown_route(&request, StatusCode::METHOD_NOT_ALLOWED, message)
}

fn unknown_route(request: &Request, status: StatusCode, message: String) -> Response {
    match refusal::is_anthropic(request) {
        true => anthropic::Failure::new(status, message).into_response(),
        false => openai::unknown_route(status, message),
    }
}

async fn no_such_route(request: Request) -> Response {
    let path = request.uri().path();
    let hint = match path.split('/').nth(1) {
        Some("vertex") => "Vertex AI's API is not supported",
        Some("v2" | "inference.GRPCInferenceService") => "KServe's API is not supported",
        Some("v1") if path.starts_with("/v1/v1/") => "the client adds /v1 itself, so leave it out of the base URL",
        _ => "/docs lists the routes",
    };
    let message = format!("there is no {} {path}: {hint}", request.method());
    if request.headers().get(CONTENT_TYPE).is_some_and(|kind| kind.as_bytes().starts_with(b"application/grpc")) {
        return tonic::Status::unimplemented(message).into_http();
    }
    unknown_route(&request, StatusCode::NOT_FOUND, message)
}

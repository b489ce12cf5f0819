//! The routes for operators: models and their launches, adapters, the fleet, health and metrics.

mod adapters;
pub(super) mod fleet;
mod health;
mod metrics;
pub(super) mod models;

use axum::routing::{get, post};
use utoipa::OpenApi;

use super::Api;

#[derive(OpenApi)]
#[openapi(paths(
    models::list,
    models::launch,
    models::one,
    models::stop,
    models::auth,
    adapters::load,
    adapters::unload,
    health::health,
    health::livez,
    fleet::fleet,
    metrics::metrics
))]
struct Paths;

pub(super) fn api() -> Api {
    let routes = axum::Router::new()
        .route("/v1/models", get(models::list).post(models::launch))
        .route("/v1/models/{*id}", get(models::one).delete(models::stop))
        .route("/v1/cluster/auth", get(models::auth))
        .route("/v1/load_lora_adapter", post(adapters::load))
        .route("/v1/unload_lora_adapter", post(adapters::unload))
        .route("/", get(health::health))
        .route("/ping", get(health::health))
        .route("/health", get(health::health))
        .route("/livez", get(health::livez))
        .route("/v1/fleet", get(fleet::fleet))
        .route("/metrics", get(metrics::metrics));
    Api { routes, document: Paths::openapi }
}

//! The routes for operators: models and their launches, the fleet, health and metrics.

pub(super) mod fleet;
mod health;
mod metrics;
pub(super) mod models;

use axum::routing::get;
use utoipa::OpenApi;

use super::Api;

#[derive(OpenApi)]
#[openapi(paths(
    models::list,
    models::launch,
    models::one,
    models::stop,
    models::auth,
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
        .route("/", get(health::health))
        .route("/ping", get(health::health))
        .route("/health", get(health::health))
        .route("/livez", get(health::livez))
        .route("/v1/fleet", get(fleet::fleet))
        .route("/metrics", get(metrics::metrics));
    Api { routes, document: Paths::openapi }
}

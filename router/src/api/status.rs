//! `/health`, `/livez` and `/v1/fleet`.

use axum::{Json, extract::State, http::StatusCode, response::Response};
use serde::Serialize;
use utoipa::ToSchema;

use super::reply;
use crate::{Router, engine::Engine};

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

#[derive(Serialize, ToSchema)]
pub(super) struct Fleet {
    models: Vec<Model>,
}

#[derive(Serialize, ToSchema)]
#[schema(as = FleetModel)]
struct Model {
    name: String,
    replicas: Vec<Replica>,
}

#[derive(Serialize, ToSchema)]
struct Replica {
    state: &'static str,
    /// Why it is not ready.
    cause: Option<String>,
    restarts: u64,
    queued: usize,
    running: usize,
    preemptions: u64,
    steps: u64,
    kv_blocks_total: u32,
    kv_blocks_used: usize,
    shards: Vec<Shard>,
}

#[derive(Serialize, ToSchema)]
struct Shard {
    rank: usize,
    address: String,
}

/// Lists models, replicas, shards and load.
#[utoipa::path(get, path = "/v1/fleet", tag = "status", responses((status = 200, description = "The fleet", body = Fleet)))]
pub(super) async fn fleet(State(router): State<Router>) -> Json<Fleet> {
    let models = router.models().into_iter();
    let models = models.map(|model| Model { name: model.name.clone(), replicas: vec![replica(&model.engine)] });
    Json(Fleet { models: models.collect() })
}

fn replica(engine: &Engine) -> Replica {
    let (status, stats) = (engine.status(), engine.stats());
    let shards = status.shards.iter().enumerate().map(|(rank, address)| Shard { rank, address: address.to_string() });
    Replica {
        state: status.state.name(),
        cause: (!status.state.is_ready()).then(|| status.state.to_string()),
        restarts: stats.restarts,
        queued: stats.load.queued,
        running: stats.load.running,
        preemptions: stats.load.preemptions,
        steps: stats.steps,
        kv_blocks_total: status.group.map_or(0, |group| group.num_blocks),
        kv_blocks_used: stats.load.blocks_used,
        shards: shards.collect(),
    }
}

//! `/health` and `/v1/fleet`.

use axum::{Json, extract::State, http::StatusCode, response::Response};
use serde::Serialize;

use super::reply;
use crate::{Router, engine::Engine};

/// TGI's shape, with the cause added.
#[derive(Serialize)]
struct Unhealthy {
    error: &'static str,
    error_type: &'static str,
    cause: String,
}

pub(super) async fn health(State(router): State<Router>) -> Response {
    let Err(cause) = router.health() else { return Response::default() };
    let body = Unhealthy { error: "unhealthy", error_type: "healthcheck", cause: cause.to_string() };
    reply::error(StatusCode::SERVICE_UNAVAILABLE, body)
}

#[derive(Serialize)]
pub(super) struct Fleet {
    models: Vec<Model>,
}

#[derive(Serialize)]
struct Model {
    name: String,
    replicas: Vec<Replica>,
}

#[derive(Serialize)]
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

#[derive(Serialize)]
struct Shard {
    rank: usize,
    address: String,
}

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

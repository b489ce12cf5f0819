//! The description of the fleet, as `/v1/fleet` and the `Fleet` RPC give it.

use axum::{Extension, Json, extract::State};
use serde::Serialize;
use shardfleet_proto::{shard, v1};
use utoipa::ToSchema;

use crate::{
    api::AppState,
    catalog::{Catalog, Launch, Purpose},
    cluster::Cluster,
    context::{Admin, RequestContext},
    replica::Driver,
    sequence::PromptIdentity,
};

#[derive(Serialize, ToSchema)]
pub(in crate::api) struct Fleet {
    /// Each revision under a served name has its own entry.
    models: Vec<Model>,
    /// The one that answers comes first.
    routers: Vec<Member>,
    /// "up" or "down"; null without --redis-url.
    redis: Option<&'static str>,
    /// What has registered in Redis and is not in use.
    refused: Vec<Refusal>,
    /// Whether the server that answers launches and stops models: "on", "no_admin_key", or "no_launcher" for a router
    /// alone.
    launching: Option<&'static str>,
}

#[derive(Serialize, ToSchema)]
#[schema(as = FleetModel)]
struct Model {
    name: String,
    /// The hub commit, or a digest of the folder's content.
    revision: Option<String>,
    /// "generate", "embed", "classify", "rerank", "token_classify" or "image"; null until its files have been read.
    task: Option<&'static str>,
    /// "downloading", "loading", "ready", "unavailable", "stopping" or "failed".
    state: &'static str,
    /// Why it is not ready.
    cause: Option<String>,
    /// Whether it has a chat template. A model that generates without one takes only completions.
    can_chat: bool,
    /// Present while its weights are downloaded.
    #[serde(skip_serializing_if = "Option::is_none")]
    download: Option<Download>,
    replicas: Vec<Replica>,
}

/// The files of weights that the cache lacked.
#[derive(Serialize, ToSchema)]
pub(super) struct Download {
    done_bytes: u64,
    total_bytes: u64,
}

impl Download {
    pub fn of(launch: &Launch) -> Option<Self> {
        match *launch {
            Launch::Downloading { done, total: total @ 1.. } => Some(Self { done_bytes: done, total_bytes: total }),
            _ => None,
        }
    }

    /// From 0 to 1.
    pub fn share(&self) -> f32 {
        self.done_bytes as f32 / self.total_bytes as f32
    }
}

#[derive(Serialize, ToSchema)]
struct Replica {
    id: String,
    state: String,
    /// Why it is not ready.
    cause: Option<String>,
    draining: bool,
    /// The id of the router that drives it.
    router: Option<String>,
    epoch: u64,
    /// Identifies its weights, configuration, tokenizer and template. A request moves only between replicas that have
    /// the same one.
    fingerprint: Option<String>,
    /// Identifies its kind of device and its order of sums. Replicas with the same one and the same fingerprint give
    /// the same bits.
    arithmetic: Option<String>,
    restarts: u64,
    queued: u64,
    running: u64,
    preemptions: u64,
    steps: u64,
    /// Tokens guessed by speculation so far.
    tokens_drafted: u64,
    /// How many of those were right.
    drafts_accepted: u64,
    /// How long rank 0 has computed.
    busy_seconds: f64,
    /// How long it has waited for the router while there was work.
    idle_seconds: f64,
    kv_blocks_total: u32,
    kv_blocks_used: u64,
    traffic: Traffic,
    shards: Vec<Shard>,
    /// By rank.
    devices: Vec<String>,
    last_failure: Option<LastFailure>,
}

#[derive(Serialize, ToSchema)]
struct Shard {
    rank: usize,
    address: String,
    /// Of its GPU, or on the CPU its resident memory. Absent while it is not known.
    #[serde(skip_serializing_if = "Option::is_none")]
    memory_used_bytes: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    memory_total_bytes: Option<u64>,
}

/// What a replica has served under its router.
#[derive(Serialize, ToSchema)]
struct Traffic {
    prompt_tokens: u64,
    cached_tokens: u64,
    generated_tokens: u64,
    /// Sequences that have had a first token, and how long they waited for it in all.
    first_tokens: u64,
    first_token_seconds: f64,
    /// Tokens after a first, and how long after the token before they came in all.
    later_tokens: u64,
    later_token_seconds: f64,
}

impl From<shard::Traffic> for Traffic {
    fn from(traffic: shard::Traffic) -> Self {
        Self {
            prompt_tokens: traffic.prompt_tokens,
            cached_tokens: traffic.cached_tokens,
            generated_tokens: traffic.generated_tokens,
            first_tokens: traffic.first_tokens,
            first_token_seconds: traffic.first_token_seconds,
            later_tokens: traffic.later_tokens,
            later_token_seconds: traffic.later_token_seconds,
        }
    }
}

#[derive(Serialize, ToSchema)]
struct LastFailure {
    cause: String,
    /// In seconds since 1970.
    time: u64,
}

#[derive(Serialize, ToSchema)]
#[schema(as = FleetRouter)]
struct Member {
    id: String,
    /// "ready", "draining" or "unreachable".
    state: &'static str,
    cause: Option<String>,
}

#[derive(Serialize, ToSchema)]
struct Refusal {
    name: String,
    cause: String,
}

/// Lists models, replicas, shards, devices, load and last failures.
#[utoipa::path(get, path = "/v1/fleet", tag = "status", responses((status = 200, description = "The fleet", body = Fleet)))]
pub(super) async fn fleet(State(app): State<AppState>, Extension(context): Extension<RequestContext>) -> Json<Fleet> {
    let launching = match (app.lifecycle.get(), context.caller.admin) {
        (None, _) => "no_launcher",
        (_, Admin::Off) => "no_admin_key",
        _ => "on",
    };
    Json(Fleet { launching: Some(launching), ..Fleet::of(&app.tasks.catalog, &app.cluster) })
}

impl Fleet {
    pub fn of(catalog: &Catalog, cluster: &Cluster) -> Self {
        let (mut launches, membership) = (catalog.launches(), cluster.membership());
        let mut models = Vec::new();
        for model in catalog.models() {
            let launch = if model.replicas.discovered { None } else { launches.remove(&model.key.name) };
            let health = model.health();
            let state = match (&launch, &health) {
                (Some(launch), _) => launch.stage(),
                (None, Ok(())) => "ready",
                (None, Err(_)) if model.stopping.get().is_some() => "stopping",
                (None, Err(_)) => "unavailable",
            };
            models.push(Model {
                name: model.key.name.clone(),
                revision: model.key.revision.clone(),
                task: Some(model.task.purpose().name()),
                state,
                cause: launch.as_ref().map(Launch::excuse).or(health.err().map(|error| error.to_string())),
                can_chat: model.task.purpose() == Purpose::Generate && model.tokenizer.has_chat_template(),
                download: launch.as_ref().and_then(Download::of),
                replicas: model
                    .replicas
                    .all()
                    .iter()
                    .map(|replica| Replica::of(catalog, &model.prompts, replica))
                    .collect(),
            });
        }
        models.extend(launches.into_iter().map(|(name, launch)| Model {
            name,
            revision: None,
            task: None,
            state: launch.stage(),
            cause: Some(launch.excuse()),
            can_chat: false,
            download: Download::of(&launch),
            replicas: Vec::new(),
        }));
        let redis = membership.as_ref().map(|membership| if membership.redis_answers { "up" } else { "down" });
        let membership = membership.unwrap_or_default();
        let this = (catalog.router_id.clone(), (if catalog.is_draining() { "draining" } else { "ready" }, None));
        let routers = std::iter::once(this).chain(membership.peers.iter().map(|peer| (peer.id.clone(), peer.state())));
        Self {
            models,
            routers: routers.map(|(id, (state, cause))| Member { id, state, cause }).collect(),
            redis,
            refused: membership.refused.into_iter().map(|(name, cause)| Refusal { name, cause }).collect(),
            launching: None,
        }
    }
}

impl Replica {
    fn of(catalog: &Catalog, prompts: &PromptIdentity, replica: &crate::replica::Replica) -> Self {
        let driver = match replica.driver() {
            Driver::Nobody => None,
            Driver::Engine(_) => Some(catalog.router_id.clone()),
            Driver::Remote(peer) => Some(peer.id().to_owned()),
        };
        let report = replica.report();
        let shard = |(rank, address)| {
            let memory = report.memory.iter().find(|memory| memory.rank as usize == rank);
            let (memory_used_bytes, memory_total_bytes) = memory.map(|it| (it.used_bytes, it.total_bytes)).unzip();
            Shard { rank, address, memory_used_bytes, memory_total_bytes }
        };
        Self {
            id: report.id,
            state: report.state,
            cause: report.cause,
            draining: report.draining,
            router: driver,
            epoch: report.epoch,
            restarts: report.restarts,
            queued: report.queued,
            running: report.running,
            preemptions: report.preemptions,
            steps: report.steps,
            tokens_drafted: report.tokens_drafted,
            drafts_accepted: report.drafts_accepted,
            busy_seconds: report.busy_seconds,
            idle_seconds: report.idle_seconds,
            kv_blocks_total: report.group.as_ref().map_or(0, |group| group.num_blocks),
            kv_blocks_used: report.kv_blocks_used,
            traffic: report.traffic.unwrap_or_default().into(),
            arithmetic: report.group.as_ref().map(|group| group.arithmetic.clone()).filter(|id| !id.is_empty()),
            fingerprint: report.group.map(|group| prompts.fingerprint(&group)),
            shards: report.shards.into_iter().enumerate().map(shard).collect(),
            devices: report.devices,
            last_failure: report
                .last_failure
                .zip(report.last_failure_time)
                .map(|(cause, time)| LastFailure { cause, time }),
        }
    }
}

impl From<Fleet> for v1::FleetResponse {
    fn from(fleet: Fleet) -> Self {
        let model = |Model { name, revision, task, state, cause, replicas, .. }| v1::Model {
            name,
            revision: revision.unwrap_or_default(),
            task: task.unwrap_or_default().into(),
            state: state.into(),
            cause,
            replicas: replicas.into_iter().map(Into::into).collect(),
        };
        Self { models: fleet.models.into_iter().map(model).collect() }
    }
}

impl From<Replica> for v1::Replica {
    fn from(replica: Replica) -> Self {
        Self {
            state: replica.state,
            cause: replica.cause,
            restarts: replica.restarts,
            queued: replica.queued,
            running: replica.running,
            preemptions: replica.preemptions,
            steps: replica.steps,
            tokens_drafted: replica.tokens_drafted,
            drafts_accepted: replica.drafts_accepted,
            busy_seconds: replica.busy_seconds,
            idle_seconds: replica.idle_seconds,
            kv_blocks_total: replica.kv_blocks_total.into(),
            kv_blocks_used: replica.kv_blocks_used,
            shards: replica.shards.into_iter().map(|shard| shard.address).collect(),
            id: replica.id,
            fingerprint: replica.fingerprint.unwrap_or_default(),
            draining: replica.draining,
            router: replica.router.unwrap_or_default(),
            devices: replica.devices,
            last_failure: replica.last_failure.map(|failure| failure.cause),
        }
    }
}

//! `/v1/models`: OpenAI's list, which is also Xinference's, and Xinference's calls that launch and stop a model.

use std::sync::Arc;

use axum::{
    Extension, Json,
    extract::{Path, RawQuery, State, rejection::PathRejection},
    http::StatusCode,
    response::{IntoResponse, Response},
};
use serde::Serialize;
use serde_json::{Map, Value};
use utoipa::ToSchema;

use super::fleet::Download;
use crate::{
    api::{AppState, http::body::UnreadBody, openai::DetailedFailure},
    catalog::{Catalog, Launch, Lifecycle, LifecycleError, Purpose},
    context::{Admin, RequestContext},
    error::Error,
    sequence::{Adapter, max_model_len},
};

impl From<LifecycleError> for DetailedFailure {
    fn from(error: LifecycleError) -> Self {
        let (status, code) = match error {
            LifecycleError::Invalid(_) => (StatusCode::BAD_REQUEST, "invalid_value"),
            LifecycleError::Failed(_) => (StatusCode::SERVICE_UNAVAILABLE, "launch_failed"),
            LifecycleError::Cancelled => (StatusCode::from_u16(499).expect("it is a status"), "cancelled"),
        };
        Self::new(status, code, error.to_string())
    }
}

#[derive(Serialize, ToSchema)]
pub(super) struct Models {
    object: &'static str,
    data: Vec<Model>,
}

/// OpenAI's fields, then our own, then vLLM's, then Xinference's.
#[derive(Serialize, ToSchema)]
pub(super) struct Model {
    id: String,
    object: &'static str,
    created: u64,
    owned_by: &'static str,
    /// "generate", "embed", "classify", "rerank", "token_classify" or "image".
    task: &'static str,
    /// Null until the shards have told it.
    max_model_len: Option<u32>,
    root: String,
    /// For a LoRA adapter, its base model.
    parent: Option<String>,
    model_type: &'static str,
    model_name: String,
    model_ability: Vec<&'static str>,
    model_format: &'static str,
    revision: Option<String>,
    context_length: Option<u32>,
    accelerators: Vec<String>,
    replica: usize,
}

fn describe(model: &crate::catalog::Model) -> Model {
    let (replicas, longest) = (model.replicas.all(), model.group().ok().map(|group| max_model_len(&group)));
    let devices = replicas.iter().flat_map(|replica| replica.report().devices);
    let purpose = model.task.purpose();
    let can_chat = purpose == Purpose::Generate && model.tokenizer.has_chat_template();
    Model {
        id: model.key.name.clone(),
        object: "model",
        created: model.created,
        owned_by: "shardfleet",
        task: purpose.name(),
        max_model_len: longest,
        root: model.key.name.clone(),
        parent: None,
        model_type: match purpose {
            Purpose::Generate => "LLM",
            Purpose::Embed => "embedding",
            other => other.name(),
        },
        model_name: model.title.clone().unwrap_or_else(|| model.key.name.clone()),
        model_ability: [if purpose == Purpose::Image { "text2image" } else { purpose.name() }]
            .into_iter()
            .chain(can_chat.then_some("chat"))
            .chain(model.takes_pictures().then_some("vision"))
            .collect(),
        model_format: "pytorch",
        revision: model.key.revision.clone(),
        context_length: longest,
        accelerators: devices.filter(|device| !device.starts_with("cpu")).collect(),
        replica: replicas.len(),
    }
}

/// The entry for one of a model's names, which may be an adapter's.
fn entry(id: String, (model, adapter): (Arc<crate::catalog::Model>, Option<Arc<Adapter>>)) -> Model {
    let base = describe(&model);
    match adapter {
        Some(adapter) => {
            Model { root: id.clone(), id, parent: Some(base.id.clone()), revision: adapter.revision.clone(), ..base }
        }
        None if model.aliases.contains(&id) => Model { id, ..base },
        None => base,
    }
}

/// Lists the served models, and then their adapters.
#[utoipa::path(get, path = "/v1/models", tag = "models", responses((status = 200, description = "The list", body = Models)))]
pub(super) async fn list(State(catalog): State<Arc<Catalog>>) -> Json<Models> {
    let models = catalog.served_names().into_iter().filter_map(|id| Some((catalog.resolve(Some(&id)).ok()?, id)));
    Json(Models { object: "list", data: models.map(|(found, id)| entry(id, found)).collect() })
}

#[derive(Serialize, ToSchema)]
struct Progress {
    /// From 0 to 1. The download is the first half.
    progress: f32,
    /// "downloading", "loading", "ready" or "failed".
    stage: &'static str,
    /// Why it failed.
    detail: Option<String>,
    /// Present while its weights are downloaded.
    #[serde(skip_serializing_if = "Option::is_none")]
    download: Option<Download>,
}

type Id = Result<Path<String>, PathRejection>;

fn id(id: Id) -> Result<String, Error> {
    id.map(|Path(id)| id).map_err(|_| Error::invalid("model", "is not UTF-8"))
}

/// Describes one served model.
///
/// With `/progress` after the name, it says how far the launch has come.
#[utoipa::path(get, path = "/v1/models/{id}", tag = "models",
    params(("id" = String, Path, description = "The served name, whose slashes need no escaping")),
    responses(
        (status = 200, description = "The model", body = Model),
        (status = "default", description = "Refused", body = DetailedFailure),
    ),
)]
pub(super) async fn one(State(catalog): State<Arc<Catalog>>, name: Id) -> Result<Response, DetailedFailure> {
    let name = id(name)?;
    let launches = catalog.launches();
    let launch = |name: &str| launches.get(name).cloned();
    if let Some(name) = name.strip_suffix("/progress").filter(|_| !catalog.names().contains(&name)) {
        let progress = match launch(name) {
            None => catalog.model(Some(name)).map(|_| Progress {
                progress: 1.0,
                stage: "ready",
                detail: None,
                download: None,
            })?,
            Some(Launch::Failed(cause)) => {
                Progress { progress: 0.0, stage: "failed", detail: Some(cause), download: None }
            }
            Some(launch) => {
                let download = Download::of(&launch);
                let share =
                    if launch == Launch::Loading { 1.0 } else { download.as_ref().map_or(0.0, Download::share) };
                Progress { progress: share / 2.0, stage: launch.stage(), detail: None, download }
            }
        };
        return Ok(Json(progress).into_response());
    }
    match launch(&name) {
        Some(launch) => Err(Error::Unavailable(launch.excuse()).into()),
        None => {
            let found = catalog.resolve(Some(&name))?;
            Ok(Json(entry(name, found)).into_response())
        }
    }
}

/// The means to launch and stop, for a caller with the admin key.
pub(in crate::api) fn lifecycle(
    app: &AppState,
    context: &RequestContext,
) -> Result<Arc<dyn Lifecycle>, DetailedFailure> {
    require_admin(context, "launching and stopping are off: start with --admin-key")?;
    let alone = || denied(StatusCode::FORBIDDEN, "a router alone starts no shards: ask a `serve`");
    app.lifecycle.get().cloned().ok_or_else(alone)
}

/// `off` is the message where the server has no admin key.
pub(super) fn require_admin(context: &RequestContext, off: &str) -> Result<(), DetailedFailure> {
    let needed = "this needs the admin key: send the header `Authorization: Bearer ADMIN_KEY`";
    match context.caller.admin {
        Admin::Off => Err(denied(StatusCode::FORBIDDEN, off)),
        Admin::Unknown => Err(denied(StatusCode::UNAUTHORIZED, needed)),
        Admin::Denied => Err(denied(StatusCode::FORBIDDEN, needed)),
        Admin::Granted => Ok(()),
    }
}

fn denied(status: StatusCode, message: &str) -> DetailedFailure {
    DetailedFailure::new(status, "permission_denied", message.to_owned())
}

#[derive(Serialize, ToSchema)]
pub(super) struct Launched {
    model_uid: String,
}

/// Launches a model. It needs the admin key.
///
/// The body has `model_name`, and may have Xinference's other keys and every per-model setting of `serve`.
#[utoipa::path(post, path = "/v1/models", tag = "models", request_body = Object,
    params(("wait_ready" = Option<bool>, Query, description = "False answers before the model has generated")),
    responses(
        (status = 200, description = "Its served name", body = Launched),
        (status = "default", description = "Refused, or the failure report", body = DetailedFailure),
    ),
)]
pub(super) async fn launch(
    State(app): State<AppState>,
    Extension(context): Extension<RequestContext>,
    RawQuery(query): RawQuery,
    body: UnreadBody,
) -> Result<Json<Launched>, DetailedFailure> {
    let body = body.read();
    let (lifecycle, request) = (lifecycle(&app, &context)?, body?.parse::<Map<String, Value>>()?);
    let query = query.unwrap_or_default().to_lowercase();
    let wait = match query.split('&').find_map(|pair| pair.strip_prefix("wait_ready=")) {
        None | Some("true" | "1") => true,
        Some("false" | "0") => false,
        Some(_) => return Err(Error::invalid("wait_ready", "must be true or false").into()),
    };
    Ok(Json(Launched { model_uid: lifecycle.launch(request, wait).await? }))
}

/// Drains a model and stops it, or cancels its launch. It needs the admin key.
#[utoipa::path(delete, path = "/v1/models/{id}", tag = "models",
    params(("id" = String, Path, description = "The served name")),
    responses(
        (status = 200, description = "It has gone; the body is null"),
        (status = "default", description = "Refused", body = DetailedFailure),
    ),
)]
pub(super) async fn stop(
    State(app): State<AppState>,
    Extension(context): Extension<RequestContext>,
    name: Id,
) -> Result<Json<()>, DetailedFailure> {
    Ok(Json(lifecycle(&app, &context)?.stop(&id(name)?).await?))
}

#[derive(Serialize, ToSchema)]
pub(super) struct Auth {
    auth: bool,
}

/// Whether the server has keys. Xinference's client asks this before it will send one.
#[utoipa::path(get, path = "/v1/cluster/auth", tag = "models", responses((status = 200, description = "The answer", body = Auth)))]
pub(super) async fn auth(Extension(context): Extension<RequestContext>) -> Json<Auth> {
    Json(Auth { auth: context.caller.server_has_keys })
}

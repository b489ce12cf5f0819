//! `GET /info`.

use std::sync::Arc;

use axum::{Json, extract::State};
use serde::Serialize;
use utoipa::ToSchema;

use super::Failure;
use crate::{
    api::VERSION,
    catalog::Purpose,
    tasks::{Tasks, image::MAX_IMAGES},
};

#[derive(Serialize, ToSchema)]
pub(in crate::api) struct Info {
    model_id: String,
    model_sha: Option<String>,
    model_pipeline_tag: &'static str,
    model_dtype: String,
    model_device_type: String,
    num_shard: u32,
    max_concurrent_requests: usize,
    max_best_of: usize,
    max_stop_sequences: usize,
    max_input_tokens: u32,
    max_total_tokens: u32,
    max_batch_prefill_tokens: u32,
    max_batch_total_tokens: u32,
    max_batch_size: u32,
    max_client_batch_size: usize,
    validation_workers: usize,
    router: &'static str,
    version: &'static str,
    /// Always null, as is `docker_label`.
    sha: Option<String>,
    docker_label: Option<String>,
}

/// Describes the default model and the limits on a request.
#[utoipa::path(get, path = "/info", tag = "tgi", responses(
    (status = 200, description = "The description", body = Info),
    (status = 503, description = "The model is starting", body = Failure),
))]
pub(super) async fn info(State(tasks): State<Arc<Tasks>>) -> Result<Json<Info>, Failure> {
    let model = tasks.catalog.model(None)?;
    let (group, limits) = (model.group()?, tasks.limits);
    Ok(Json(Info {
        model_id: model.key.name.clone(),
        model_sha: model.key.revision.clone(),
        model_pipeline_tag: match model.task.purpose() {
            Purpose::Generate => "text-generation",
            Purpose::Embed => "feature-extraction",
            Purpose::Classify => "text-classification",
            Purpose::Rerank => "text-ranking",
            Purpose::TokenClassify => "token-classification",
            Purpose::FillMask => "fill-mask",
            Purpose::Image => "text-to-image",
        },
        model_dtype: group.dtype.clone(),
        model_device_type: group.device.clone(),
        num_shard: group.size,
        max_concurrent_requests: tasks.admission.max_concurrent_requests(),
        max_best_of: limits.max_best_of,
        max_stop_sequences: limits.max_stop_sequences,
        max_input_tokens: group.max_input_tokens,
        max_total_tokens: group.max_total_tokens,
        max_batch_prefill_tokens: group.max_batch_prefill_tokens,
        max_batch_total_tokens: group.num_blocks * group.block_size,
        max_batch_size: group.max_sequences,
        max_client_batch_size: match model.task.purpose() {
            Purpose::Generate => limits.max_client_batch_size,
            Purpose::Image => MAX_IMAGES,
            _ => limits.max_encoder_inputs,
        },
        validation_workers: limits.validation_workers,
        router: "shardfleet",
        version: VERSION,
        sha: None,
        docker_label: None,
    }))
}

//! Launching and stopping models over gRPC, by the same rules as over HTTP.

use axum::http::StatusCode;
use serde_json::{Map, Value, json};
use shardfleet_proto::v1::{
    LaunchModelRequest, LaunchModelResponse, StopModelRequest, StopModelResponse, models_server::Models,
};
use tonic::{Code, Request, Response, Status};

use super::context::context_of;
use crate::api::{AppState, admin::models::lifecycle, openai::DetailedFailure};

pub(super) struct Service(pub AppState);

impl From<DetailedFailure> for Status {
    fn from(failure: DetailedFailure) -> Self {
        let code = match failure.openai.status {
            StatusCode::BAD_REQUEST => Code::InvalidArgument,
            StatusCode::UNAUTHORIZED => Code::Unauthenticated,
            StatusCode::FORBIDDEN => Code::PermissionDenied,
            StatusCode::SERVICE_UNAVAILABLE => Code::Unavailable,
            _ => Code::Cancelled,
        };
        // A status travels in a header, and clients refuse long ones.
        Self::new(code, failure.detail.chars().take(2000).collect::<String>())
    }
}

#[tonic::async_trait]
impl Models for Service {
    async fn launch_model(
        &self,
        request: Request<LaunchModelRequest>,
    ) -> Result<Response<LaunchModelResponse>, Status> {
        let lifecycle = lifecycle(&self.0, &context_of(&request)?)?;
        let LaunchModelRequest { model_name, model_uid, model_path, replica, n_gpu, gpu_idx, settings, no_wait } =
            request.into_inner();
        let named = [
            ("model_name", json!(model_name)),
            ("model_uid", json!(model_uid)),
            ("model_path", json!(model_path)),
            ("replica", json!(replica)),
            ("n_gpu", json!(n_gpu)),
            ("gpu_idx", json!((!gpu_idx.is_empty()).then_some(gpu_idx))),
        ];
        let named = named.into_iter().filter(|(_, value)| !value.is_null()).map(|(key, value)| (key.to_owned(), value));
        let request: Map<_, _> =
            settings.into_iter().map(|(key, value)| (key, Value::String(value))).chain(named).collect();
        let model_uid = lifecycle.launch(request, !no_wait).await.map_err(DetailedFailure::from)?;
        Ok(Response::new(LaunchModelResponse { model_uid }))
    }

    async fn stop_model(&self, request: Request<StopModelRequest>) -> Result<Response<StopModelResponse>, Status> {
        lifecycle(&self.0, &context_of(&request)?)?
            .stop(&request.get_ref().model_uid)
            .await
            .map_err(DetailedFailure::from)?;
        Ok(Response::new(StopModelResponse {}))
    }
}

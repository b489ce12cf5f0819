//! vLLM's routes that load and unload LoRA adapters.

use std::sync::Arc;

use axum::{Extension, extract::State};
use serde::Deserialize;
use utoipa::ToSchema;

use super::models::require_admin;
use crate::{
    api::{
        http::body::{UnreadBody, required},
        openai::DetailedFailure,
    },
    catalog::Catalog,
    context::RequestContext,
};

const OFF: &str = "loading and unloading adapters are off: start with --admin-key";

#[derive(Deserialize, ToSchema)]
struct LoadAdapter {
    /// The name that requests give as `model`.
    #[schema(value_type = String, examples("sql"))]
    lora_name: Option<String>,
    /// A folder on the server, or a hub id with an optional `@revision`.
    #[schema(value_type = String, examples("/adapters/sql"))]
    lora_path: Option<String>,
    /// Replaces an adapter that has the name. Requests that are running keep the old one.
    load_inplace: Option<bool>,
    /// Needed only where several models take adapters.
    base_model_name: Option<String>,
}

#[derive(Deserialize, ToSchema)]
struct UnloadAdapter {
    #[schema(value_type = String, examples("sql"))]
    lora_name: Option<String>,
}

/// Serves a LoRA adapter under a name. It needs the admin key.
#[utoipa::path(post, path = "/v1/load_lora_adapter", tag = "models", request_body = LoadAdapter, responses(
    (status = 200, description = "It is served", body = String, content_type = "text/plain"),
    (status = "default", description = "Refused", body = DetailedFailure),
))]
pub(super) async fn load(
    State(catalog): State<Arc<Catalog>>,
    Extension(context): Extension<RequestContext>,
    body: UnreadBody,
) -> Result<String, DetailedFailure> {
    require_admin(&context, OFF)?;
    let LoadAdapter { lora_name, lora_path, load_inplace, base_model_name } = body.read()?.parse()?;
    let (name, source) = (required("lora_name", lora_name)?, required("lora_path", lora_path)?);
    catalog.load_adapter(&name, &source, base_model_name.as_deref(), load_inplace == Some(true)).await?;
    Ok(format!("Success: LoRA adapter '{name}' added successfully."))
}

/// Stops serving a LoRA adapter. Requests that are running finish with it. It needs the admin key.
#[utoipa::path(post, path = "/v1/unload_lora_adapter", tag = "models", request_body = UnloadAdapter, responses(
    (status = 200, description = "It has gone", body = String, content_type = "text/plain"),
    (status = "default", description = "Refused", body = DetailedFailure),
))]
pub(super) async fn unload(
    State(catalog): State<Arc<Catalog>>,
    Extension(context): Extension<RequestContext>,
    body: UnreadBody,
) -> Result<String, DetailedFailure> {
    require_admin(&context, OFF)?;
    let name = required("lora_name", body.read()?.parse::<UnloadAdapter>()?.lora_name)?;
    catalog.unload_adapter(&name)?;
    Ok(format!("Success: LoRA adapter '{name}' removed successfully."))
}

//! Hugging Face's text-to-image task, which shares `/` with text generation and answers with a bare file.

use std::sync::Arc;

use axum::{
    http::{HeaderMap, header},
    response::{IntoResponse, Response},
};
use serde::Deserialize;
use serde_json::Value;

use crate::{
    api::http::{body::Body, image::ImageFields},
    catalog::Purpose,
    context::RequestContext,
    error::Error,
    tasks::{
        Tasks,
        image::{self, ImageFormat},
    },
};

#[derive(Deserialize)]
struct Inputs {
    inputs: Option<Value>,
}

fn accepted(headers: &HeaderMap) -> &str {
    headers.get(header::ACCEPT).and_then(|value| value.to_str().ok()).unwrap_or_default()
}

/// Whether the client wants an image first of all, or the default model makes nothing else.
pub(super) fn is_asked_for(tasks: &Tasks, headers: &HeaderMap) -> bool {
    accepted(headers).starts_with("image/")
        || tasks.catalog.model(None).is_ok_and(|it| it.task.purpose() == Purpose::Image)
}

pub(super) async fn serve(
    tasks: &Arc<Tasks>,
    context: &RequestContext,
    headers: &HeaderMap,
    mut body: Body,
) -> Result<Response, Error> {
    body.hoist("parameters")?;
    let (mut fields, Inputs { inputs }) = (ImageFields::parse(&body)?, body.parse()?);
    drop(body);
    let wanted = ImageFormat::ALL.into_iter().find(|format| accepted(headers).starts_with(format.media_type()));
    fields.output_format = fields.output_format.or(wanted);
    let params = fields.params("inputs", inputs)?;
    if params.prompts.len() > 1 || params.n > Some(1) {
        let field = if params.prompts.len() > 1 { "inputs" } else { "n" };
        return Err(Error::invalid(
            field,
            "asks for several images, but this route gives one: use /v1/images/generations",
        ));
    }
    let (drawing, info) = image::start(tasks, context, fields.model.as_deref(), params).await?;
    let file = drawing.collect().await?.remove(0).file;
    Ok(([("content-type", info.format.media_type()), ("x-seed", &info.seeds[0].to_string())], file).into_response())
}

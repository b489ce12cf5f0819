//! OpenAI's `/v1/embeddings`.

use axum::{extract::State, response::Response};
use base64::{Engine, prelude::BASE64_STANDARD};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use utoipa::ToSchema;

use super::{Embeddable, Truncation, Usage, embeddable, respond};
use crate::{
    Router,
    api::{
        body::{Body, Unsupported},
        openai::Failure,
    },
    encoder::{Answer, Embedding, Inputs},
};

/// vLLM's.
const UNSUPPORTED: &[Unsupported] = &[
    ("messages", &[]),
    ("add_special_tokens", &["true"]),
    ("embed_dtype", &[r#""float32""#]),
    ("endianness", &[r#""native""#, r#""little""#]),
    ("priority", &["0"]),
];

#[derive(Deserialize, ToSchema)]
struct EmbeddingsRequest {
    /// The default is the first model that embeds.
    model: Option<String>,
    #[schema(value_type = Embeddable)]
    input: Option<Value>,
    encoding_format: Option<Format>,
    /// Keeps only the first ones, before any normalising.
    dimensions: Option<i64>,
    /// The default is what the checkpoint says.
    normalize: Option<bool>,
    /// One of the checkpoint's prompts, to put before each text.
    prompt_name: Option<String>,
}

#[derive(Deserialize, ToSchema, PartialEq)]
#[serde(rename_all = "lowercase")]
#[schema(as = EncodingFormat)]
enum Format {
    Float,
    Base64,
}

#[derive(Serialize, ToSchema)]
struct Embeddings {
    object: &'static str,
    data: Vec<Item>,
    model: String,
    usage: Usage,
}

#[derive(Serialize, ToSchema)]
#[schema(as = EmbeddingItem)]
struct Item {
    object: &'static str,
    index: usize,
    embedding: Vector,
}

#[derive(Serialize, ToSchema)]
#[serde(untagged)]
enum Vector {
    Floats(Vec<f32>),
    /// Of little-endian 32-bit floats.
    Base64(String),
}

/// Embeds texts or token ids.
#[utoipa::path(post, path = "/v1/embeddings", tag = "encoders", request_body = super::With<EmbeddingsRequest>, responses(
    (status = 200, description = "A vector for each input", body = Embeddings),
    (status = "default", description = "Refused", body = Failure),
))]
pub(in crate::api) async fn embeddings(
    State(router): State<Router>,
    body: axum::body::Body,
) -> Result<Response, Failure> {
    let body = Body::read(body, router.options().payload_limit).await?;
    body.refuse(UNSUPPORTED)?;
    let EmbeddingsRequest { model, input, encoding_format, dimensions, normalize, prompt_name } = body.parse()?;
    let inputs = Inputs::new("input", embeddable("input", input)?, Truncation::parse(&body)?);
    drop(body);
    let wishes = Embedding { normalize, dimensions, prompt_name };
    let Answer { items, receipt } = router.embed(model.as_deref(), inputs, wishes).await?;
    let (numbers, is_packed) = (items.iter().map(Vec::len).sum(), encoding_format == Some(Format::Base64));
    let item = move |(index, values): (usize, Vec<f32>)| {
        let bytes = || values.iter().flat_map(|value| value.to_le_bytes()).collect::<Vec<u8>>();
        let embedding =
            if is_packed { Vector::Base64(BASE64_STANDARD.encode(bytes())) } else { Vector::Floats(values) };
        Item { object: "embedding", index, embedding }
    };
    let reply = respond(receipt, numbers, move |receipt| Embeddings {
        object: "list",
        data: items.into_iter().enumerate().map(item).collect(),
        model: receipt.model.clone(),
        usage: Usage::of(receipt),
    });
    Ok(reply.await)
}

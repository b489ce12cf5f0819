//! The fields and headers that the HTTP routes of all encoders share.

use axum::{
    Json,
    http::HeaderMap,
    response::{IntoResponse, Response},
};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use utoipa::ToSchema;

use super::{
    body::{Body, required},
    reply::{self, millis},
};
use crate::{
    context::RequestContext,
    error::Error,
    tasks::encode::{EncodeInfo, Input, Truncation},
};

/// A float in JSON, with its comma.
const NUMBER_BYTES: usize = 14;

/// What every route takes for inputs that are too long.
#[derive(Deserialize, ToSchema)]
#[schema(as = Truncation)]
pub(crate) struct TruncationFields {
    /// Cuts an input that is too long, instead of refusing it. The default is false, or true with --auto-truncate.
    #[serde(alias = "truncation")]
    truncate: Option<bool>,
    /// The side that is cut. The default is "right".
    #[serde(alias = "truncation_side")]
    truncation_direction: Option<Side>,
    /// Cuts inputs to this many tokens, or with -1 to the model's limit.
    truncate_prompt_tokens: Option<i64>,
}

/// A request, with the fields that say how to truncate its inputs.
// Only the schema is used, since `flatten` loses an error's path.
#[derive(ToSchema)]
#[expect(dead_code)]
pub(crate) struct With<T: ToSchema> {
    #[serde(flatten)]
    request: T,
    #[serde(flatten)]
    truncation: TruncationFields,
}

#[derive(Deserialize, ToSchema, PartialEq)]
#[serde(rename_all = "lowercase")]
enum Side {
    #[serde(alias = "Left")]
    Left,
    #[serde(alias = "Right")]
    Right,
}

impl TruncationFields {
    pub fn parse(body: &Body) -> Result<Truncation, Error> {
        let Self { truncate, truncation_direction: side, truncate_prompt_tokens: length } = body.parse()?;
        Ok(Truncation { truncate, length, document_length: None, keep_end: side == Some(Side::Left) })
    }
}

/// What can be embedded. Only the schema is used: an untagged enum could not say what is wrong with a value.
#[derive(ToSchema)]
#[serde(untagged)]
#[expect(dead_code)]
pub(crate) enum Embeddable {
    Text(String),
    Texts(Vec<String>),
    Tokens(Vec<u32>),
    TokenLists(Vec<Vec<u32>>),
}

#[derive(Deserialize, ToSchema)]
#[serde(untagged, expecting = "expected a text or a list of texts")]
#[schema(as = EncoderTexts)]
pub(crate) enum Texts {
    One(String),
    List(Vec<String>),
}

impl Texts {
    pub fn is_list(&self) -> bool {
        matches!(self, Self::List(_))
    }

    pub fn into_list(self) -> Vec<String> {
        match self {
            Self::One(text) => vec![text],
            Self::List(texts) => texts,
        }
    }
}

/// Reads an [`Embeddable`].
pub(crate) fn embeddable(field: &str, value: Option<Value>) -> Result<Vec<Input>, Error> {
    let id = |item: &Value| item.as_u64()?.try_into().ok();
    let one = |item: Value| match item {
        Value::String(text) => Some(Input::Text(text)),
        Value::Array(items) => items.iter().map(id).collect::<Option<_>>().map(Input::Tokens),
        _ => None,
    };
    let inputs = match required(field, value)? {
        Value::Array(items) if !items.first().is_some_and(Value::is_number) => items.into_iter().map(one).collect(),
        lone => one(lone).map(|input| vec![input]),
    };
    inputs.ok_or_else(|| Error::invalid(field, "must be a text, a list of token ids, or a list of either"))
}

#[derive(Serialize, ToSchema)]
#[schema(as = EncoderUsage)]
pub(crate) struct Usage {
    prompt_tokens: usize,
    total_tokens: usize,
}

impl Usage {
    pub fn of(info: &EncodeInfo) -> Self {
        Self { prompt_tokens: info.tokens, total_tokens: info.tokens }
    }
}

/// A reply of about `numbers` numbers, with the headers of text-embeddings-inference.
pub(crate) async fn respond<T: Serialize>(
    context: &RequestContext,
    info: EncodeInfo,
    numbers: usize,
    body: impl FnOnce(&EncodeInfo) -> T + Send + 'static,
) -> Response {
    let EncodeInfo { received, queued, started, .. } = info;
    let headers: HeaderMap = reply::headers([
        ("x-compute-type", info.hardware.clone()),
        ("x-compute-time", millis(received.elapsed())),
        ("x-compute-characters", info.characters.to_string()),
        ("x-compute-tokens", info.tokens.to_string()),
        ("x-total-time", millis(received.elapsed())),
        ("x-tokenization-time", millis(queued - received)),
        ("x-queue-time", millis(started - queued)),
        ("x-inference-time", millis(started.elapsed())),
    ])
    .collect();
    reply::render(context, numbers * NUMBER_BYTES, move || (headers, Json(body(&info))).into_response()).await
}

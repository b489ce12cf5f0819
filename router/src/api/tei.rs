//! `/embed`, `/embed_all`, `/predict` and `/rerank`, as Hugging Face's text-embeddings-inference has them. Each also takes `model`.

use std::sync::Arc;

use axum::{
    Extension,
    extract::State,
    response::{IntoResponse, Response},
    routing::post,
};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use utoipa::{OpenApi, ToSchema};

use super::{
    Api, cohere,
    http::{
        body::{Body, UnreadBody, required},
        encode::{Embeddable, TruncationFields, With, embeddable, respond},
    },
    tgi::Failure,
};
use crate::{
    context::RequestContext,
    error::Error,
    tasks::{
        Tasks,
        encode::{self, Activation, EmbedParams, EncodeOutput, Input, Inputs, Scored},
    },
};

#[derive(OpenApi)]
#[openapi(paths(embed, embed_all, predict, rerank))]
struct Paths;

pub(super) fn api() -> Api {
    let routes = axum::Router::new()
        .route("/embed", post(embed))
        .route("/embed_all", post(embed_all))
        .route("/predict", post(predict))
        .route("/rerank", post(rerank));
    Api { routes, document: Paths::openapi }
}

#[derive(Deserialize, ToSchema)]
struct EmbedRequest {
    /// The default is the first model that embeds.
    model: Option<String>,
    #[schema(value_type = Embeddable)]
    inputs: Option<Value>,
    /// The default is true, whatever the checkpoint says.
    normalize: Option<bool>,
    /// Keeps only the first ones, before any normalising.
    dimensions: Option<i64>,
    /// One of the checkpoint's prompts, to put before each text.
    prompt_name: Option<String>,
}

/// Embeds texts or token ids, as text-embeddings-inference does.
#[utoipa::path(post, path = "/embed", tag = "encoders", request_body = With<EmbedRequest>, responses(
    (status = 200, description = "A vector for each input", body = Vec<Vec<f32>>),
    (status = "default", description = "Refused", body = Failure),
))]
async fn embed(
    State(tasks): State<Arc<Tasks>>,
    Extension(context): Extension<RequestContext>,
    body: UnreadBody,
) -> Result<Response, Failure> {
    Ok(serve_embed(&tasks, &context, body.read()?).await?)
}

impl EmbedRequest {
    fn read(body: Body, normalizes: bool) -> Result<(Option<String>, Inputs, EmbedParams), Error> {
        let Self { model, inputs, normalize, dimensions, prompt_name } = body.parse()?;
        let inputs = Inputs::new("inputs", embeddable("inputs", inputs)?, TruncationFields::parse(&body)?);
        Ok((model, inputs, EmbedParams { normalize: normalize.or(Some(normalizes)), dimensions, prompt_name }))
    }
}

pub(super) async fn serve_embed(tasks: &Tasks, context: &RequestContext, body: Body) -> Result<Response, Error> {
    let (model, inputs, params) = EmbedRequest::read(body, true)?;
    let EncodeOutput { items, info } = encode::embed(tasks, context, model.as_deref(), inputs, params).await?;
    Ok(respond(context, info, items.iter().map(Vec::len).sum(), |_| items).await)
}

/// Gives a vector for each token, before any pooling.
///
/// Here `normalize` is false by default.
#[utoipa::path(post, path = "/embed_all", tag = "encoders", request_body = With<EmbedRequest>, responses(
    (status = 200, description = "For each input, a vector for each token", body = Vec<Vec<Vec<f32>>>),
    (status = "default", description = "Refused", body = Failure),
))]
async fn embed_all(
    State(tasks): State<Arc<Tasks>>,
    Extension(context): Extension<RequestContext>,
    body: UnreadBody,
) -> Result<Response, Failure> {
    let (model, inputs, params) = EmbedRequest::read(body.read()?, false)?;
    let EncodeOutput { items, info } = encode::embed_tokens(&tasks, &context, model.as_deref(), inputs, params).await?;
    Ok(respond(&context, info, items.iter().flatten().map(Vec::len).sum(), |_| items).await)
}

#[derive(Deserialize, ToSchema)]
struct PredictRequest {
    /// The default is the first model that classifies.
    model: Option<String>,
    #[schema(value_type = Classifiable)]
    inputs: Option<Value>,
    /// Gives logits instead of probabilities.
    raw_scores: Option<bool>,
}

/// Only the schema is used.
#[derive(ToSchema)]
#[serde(untagged)]
#[expect(dead_code)]
enum Classifiable {
    Text(String),
    /// One input: a text, or the two of a pair.
    Pair(Vec<String>),
    Batch(Vec<Vec<String>>),
}

#[derive(Serialize, ToSchema)]
struct Prediction {
    score: f32,
    label: String,
}

#[derive(Serialize, ToSchema)]
#[serde(untagged)]
enum Predictions {
    One(Vec<Prediction>),
    Batch(Vec<Vec<Prediction>>),
}

/// Reads a [`Classifiable`], and says whether it is a batch.
fn classifiable(value: Value) -> Result<(Vec<Input>, bool), Error> {
    let one = |item: Value| match item {
        Value::String(text) => Some(Input::Text(text)),
        Value::Array(mut texts) => match (texts.pop(), texts.pop(), texts.is_empty()) {
            (Some(Value::String(text)), None, _) => Some(Input::Text(text)),
            (Some(Value::String(second)), Some(Value::String(first)), true) => Some(Input::Pair(first, second)),
            _ => None,
        },
        _ => None,
    };
    let (items, is_batch) = match value {
        Value::Array(items) if items.first().is_none_or(Value::is_array) => (items, true),
        lone => (vec![lone], false),
    };
    let shapes = r#"must be "text", a pair ["first", "second"], or a batch of lists such as [["one"], ["another"]]"#;
    Ok((items.into_iter().map(one).collect::<Option<_>>().ok_or_else(|| Error::invalid("inputs", shapes))?, is_batch))
}

/// Classifies texts or pairs of them.
#[utoipa::path(post, path = "/predict", tag = "encoders", request_body = With<PredictRequest>, responses(
    (status = 200, description = "Every label, likeliest first; for a batch, a list of such lists", body = Predictions),
    (status = "default", description = "Refused", body = Failure),
))]
async fn predict(
    State(tasks): State<Arc<Tasks>>,
    Extension(context): Extension<RequestContext>,
    body: UnreadBody,
) -> Result<Response, Failure> {
    let body = body.read()?;
    let PredictRequest { model, inputs, raw_scores } = body.parse()?;
    let (list, is_batch) = classifiable(required("inputs", inputs)?)?;
    let inputs = Inputs::new("inputs", list, TruncationFields::parse(&body)?);
    drop(body);
    let EncodeOutput { items, info } =
        encode::classify(&tasks, &context, model.as_deref(), inputs, Activation::unless(raw_scores == Some(true)))
            .await?;
    let reply = respond(&context, info, items.iter().map(Vec::len).sum(), move |_| {
        let prediction = |Scored { subject, score }| Prediction { score, label: subject };
        let mut lists = items.into_iter().map(|labels| labels.into_iter().map(prediction).collect());
        if is_batch { Predictions::Batch(lists.collect()) } else { Predictions::One(lists.next().unwrap_or_default()) }
    });
    Ok(reply.await)
}

#[derive(Deserialize, ToSchema)]
struct RankRequest {
    /// The default is the first model that reranks.
    model: Option<String>,
    #[schema(value_type = String)]
    query: Option<String>,
    #[schema(value_type = Vec<String>)]
    texts: Option<Vec<String>>,
    /// Gives logits instead of their sigmoids.
    raw_scores: Option<bool>,
    return_text: Option<bool>,
    /// What to rank by, for a model that takes that, as Qwen3-Reranker does. Others ignore it.
    instruction: Option<String>,
}

#[derive(Serialize, ToSchema)]
struct Rank {
    index: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    text: Option<String>,
    score: f32,
}

/// Orders texts by their relevance to a query, as text-embeddings-inference does.
///
/// With `documents` in place of `texts`, it is `/v1/rerank`.
#[utoipa::path(post, path = "/rerank", tag = "encoders", request_body = With<RankRequest>, responses(
    (status = 200, description = "Every text, most relevant first", body = Vec<Rank>),
    (status = "default", description = "Refused", body = Failure),
))]
async fn rerank(
    State(tasks): State<Arc<Tasks>>,
    Extension(context): Extension<RequestContext>,
    body: UnreadBody,
) -> Result<Response, Failure> {
    let body = body.read()?;
    if body.has("documents") && !body.has("texts") {
        return Ok(cohere::serve(&tasks, &context, body).await.into_response());
    }
    Ok(serve_rerank(&tasks, &context, body).await?)
}

pub(super) async fn serve_rerank(tasks: &Tasks, context: &RequestContext, body: Body) -> Result<Response, Error> {
    if body.has("top_n") {
        return Err(Error::invalid("top_n", "needs `documents` in place of `texts`, as on /v1/rerank"));
    }
    let RankRequest { model, query, texts, raw_scores, return_text, instruction } = body.parse()?;
    let (query, texts) = (required("query", query)?, required("texts", texts)?);
    let mut kept = if return_text == Some(true) { texts.clone() } else { Vec::new() };
    let inputs = Inputs { instruction, ..Inputs::ranking("texts", query, texts, TruncationFields::parse(&body)?) };
    drop(body);
    let EncodeOutput { items, info } =
        encode::rerank(tasks, context, model.as_deref(), inputs, raw_scores == Some(true)).await?;
    let rank = move |Scored { subject: index, score }: Scored<usize>| Rank {
        index,
        text: kept.get_mut(index).map(std::mem::take),
        score,
    };
    Ok(respond(context, info, items.len(), |_| items.into_iter().map(rank).collect::<Vec<_>>()).await)
}

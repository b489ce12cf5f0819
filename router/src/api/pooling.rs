//! vLLM's routes for encoders: `/pooling`, `/classify` and `/score`.

use std::sync::Arc;

use axum::{Extension, extract::State, response::Response, routing::post};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use utoipa::{OpenApi, ToSchema};

use super::{
    Api,
    http::{
        body::{Body, UnreadBody, Unsupported, required},
        encode::{Embeddable, Texts, TruncationFields, Usage, With, embeddable, respond},
    },
    openai::Failure,
};
use crate::{
    catalog::Purpose,
    clock::unix_seconds,
    context::RequestContext,
    error::Error,
    tasks::{
        Tasks,
        encode::{self, Activation, EmbedParams, EncodeOutput, Input, Inputs, Scored},
    },
};

#[derive(OpenApi)]
#[openapi(paths(pooling, classify, score))]
struct Paths;

pub(super) fn api() -> Api {
    let routes = axum::Router::new()
        .route("/pooling", post(pooling))
        .route("/classify", post(classify))
        .route("/score", post(score))
        .route("/v1/score", post(score));
    Api { routes, document: Paths::openapi }
}

const UNSUPPORTED: &[Unsupported] =
    &[("messages", &[]), ("add_special_tokens", &["true"]), ("encoding_format", &[r#""float""#]), ("priority", &["0"])];

#[derive(Deserialize, ToSchema)]
struct PoolingRequest {
    /// The default is the first model that can do the task.
    model: Option<String>,
    #[schema(value_type = Embeddable)]
    input: Option<Value>,
    /// Only on `/pooling`. The default is the model's own.
    task: Option<PoolingTask>,
    /// False gives logits, or vectors that are not normalised.
    #[serde(alias = "activation", alias = "softmax", alias = "normalize")]
    use_activation: Option<bool>,
    /// Keeps only the first ones of a vector, before any normalising.
    dimensions: Option<i64>,
}

#[derive(Clone, Copy, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
enum PoolingTask {
    Embed,
    TokenEmbed,
    Classify,
    TokenClassify,
}

#[derive(Serialize, ToSchema)]
struct PoolingReply {
    id: String,
    object: &'static str,
    created: u64,
    model: String,
    data: Vec<Indexed>,
    usage: Usage,
}

#[derive(Serialize, ToSchema)]
#[schema(as = PoolingItem)]
struct Indexed {
    index: usize,
    object: &'static str,
    #[serde(flatten)]
    item: Item,
}

#[derive(Serialize, ToSchema)]
#[serde(untagged)]
#[schema(as = PoolingResult)]
enum Item {
    Pooled { data: Vec<f32> },
    Tokens { data: Vec<Vec<f32>> },
    Class { label: String, probs: Vec<f32>, num_classes: usize },
    Score { score: f32 },
}

async fn reply(
    context: &RequestContext,
    object: &'static str,
    EncodeOutput { items, info }: EncodeOutput<Item>,
) -> Response {
    let numbers = |item: &Item| match item {
        Item::Pooled { data } | Item::Class { probs: data, .. } => data.len(),
        Item::Tokens { data } => data.iter().map(Vec::len).sum(),
        Item::Score { .. } => 1,
    };
    let reply = respond(context, info, items.iter().map(numbers).sum(), move |info| PoolingReply {
        id: format!("{object}-{:032x}", rand::random::<u128>()),
        object: "list",
        created: unix_seconds(),
        model: info.model.clone(),
        data: items.into_iter().enumerate().map(|(index, item)| Indexed { index, object, item }).collect(),
        usage: Usage::of(info),
    });
    reply.await
}

impl PoolingRequest {
    fn read(body: Body) -> Result<(Self, Inputs, Activation), Error> {
        body.refuse(UNSUPPORTED)?;
        let mut request: Self = body.parse()?;
        let inputs = Inputs::new("input", embeddable("input", request.input.take())?, TruncationFields::parse(&body)?);
        let activation = Activation::unless(request.use_activation == Some(false));
        Ok((request, inputs, activation))
    }
}

/// The purpose of the model of that name, or with no name that of the first encoder.
fn purpose(tasks: &Tasks, model: Option<&str>, wanted: &[Purpose]) -> Result<Purpose, Error> {
    let others = tasks.catalog.models().into_iter().filter(|_| model.is_none());
    let mut purposes = [tasks.catalog.model(model)?].into_iter().chain(others).map(|model| model.task.purpose());
    Ok(purposes.find(|purpose| wanted.contains(purpose)).unwrap_or(wanted[0]))
}

fn scores(labels: &[Scored<String>]) -> Vec<f32> {
    labels.iter().map(|label| label.score).collect()
}

/// Gives an encoder's vectors or scores, for each input or for each token.
#[utoipa::path(post, path = "/pooling", tag = "encoders", request_body = With<PoolingRequest>, responses(
    (status = 200, description = "`data` for each input", body = PoolingReply),
    (status = "default", description = "Refused", body = Failure),
))]
async fn pooling(
    State(tasks): State<Arc<Tasks>>,
    Extension(context): Extension<RequestContext>,
    body: UnreadBody,
) -> Result<Response, Failure> {
    let (request, inputs, activation) = PoolingRequest::read(body.read()?)?;
    let (tasks, model) = (&*tasks, request.model.as_deref());
    let own =
        match purpose(tasks, model, &[Purpose::Embed, Purpose::Classify, Purpose::Rerank, Purpose::TokenClassify])? {
            Purpose::Embed => PoolingTask::Embed,
            Purpose::TokenClassify => PoolingTask::TokenClassify,
            _ => PoolingTask::Classify,
        };
    let params = EmbedParams { normalize: request.use_activation, dimensions: request.dimensions, prompt_name: None };
    let (pooled, tokens) = (|data| Item::Pooled { data }, |data| Item::Tokens { data });
    let items = match request.task.unwrap_or(own) {
        PoolingTask::Embed => encode::embed(tasks, &context, model, inputs, params).await?.map(pooled),
        PoolingTask::TokenEmbed => encode::embed_tokens(tasks, &context, model, inputs, params).await?.map(tokens),
        PoolingTask::Classify => encode::label_scores(tasks, &context, model, inputs, activation)
            .await?
            .map(|labels| pooled(scores(&labels))),
        PoolingTask::TokenClassify => {
            encode::token_scores(tasks, &context, model, inputs, activation).await?.map(tokens)
        }
    };
    Ok(reply(&context, "pooling", items).await)
}

/// Classifies texts, as vLLM does.
#[utoipa::path(post, path = "/classify", tag = "encoders", request_body = With<PoolingRequest>, responses(
    (status = 200, description = "For each input, the likeliest `label` and `probs` of all", body = PoolingReply),
    (status = "default", description = "Refused", body = Failure),
))]
async fn classify(
    State(tasks): State<Arc<Tasks>>,
    Extension(context): Extension<RequestContext>,
    body: UnreadBody,
) -> Result<Response, Failure> {
    let (request, inputs, activation) = PoolingRequest::read(body.read()?)?;
    let class = |labels: Vec<Scored<String>>| {
        let best = labels.iter().min_by(|a, b| b.score.total_cmp(&a.score)).expect("a classifier has a label");
        Item::Class { label: best.subject.clone(), probs: scores(&labels), num_classes: labels.len() }
    };
    let labels = encode::label_scores(&tasks, &context, request.model.as_deref(), inputs, activation).await?;
    Ok(reply(&context, "classify", labels.map(class)).await)
}

#[derive(Deserialize, ToSchema)]
struct ScoreRequest {
    /// The default is the first model that reranks or embeds.
    model: Option<String>,
    /// One for all documents, or one for each.
    #[serde(alias = "text_1", alias = "data_1")]
    #[schema(value_type = Texts)]
    queries: Option<Texts>,
    #[serde(alias = "text_2", alias = "data_2", alias = "items")]
    #[schema(value_type = Texts)]
    documents: Option<Texts>,
    /// False gives a reranker's logits instead of their sigmoids.
    #[serde(alias = "activation")]
    use_activation: Option<bool>,
    /// What to rank by, for a model that takes that, as Qwen3-Reranker does. Others ignore it.
    instruction: Option<String>,
}

/// Scores pairs of texts: by a reranker, or by the cosine of an embedder's vectors.
///
/// `/v1/score` is the same. `text_1` and `text_2` are older names of the two fields.
#[utoipa::path(post, path = "/score", tag = "encoders", request_body = With<ScoreRequest>, responses(
    (status = 200, description = "A `score` for each pair", body = PoolingReply),
    (status = "default", description = "Refused", body = Failure),
))]
async fn score(
    State(tasks): State<Arc<Tasks>>,
    Extension(context): Extension<RequestContext>,
    body: UnreadBody,
) -> Result<Response, Failure> {
    let body = body.read()?;
    body.refuse(UNSUPPORTED)?;
    let ScoreRequest { model, queries, documents, use_activation, instruction } = body.parse()?;
    let (model, cut) = (model.as_deref(), TruncationFields::parse(&body)?);
    drop(body);
    let (mut queries, documents) =
        (required("queries", queries)?.into_list(), required("documents", documents)?.into_list());
    if documents.is_empty() || ![1, documents.len()].contains(&queries.len()) {
        let counts = format!("has {} texts for {} documents", queries.len(), documents.len());
        return Err(
            Error::invalid("queries", format!("{counts}, but needs 1 or as many, and at least 1 document")).into()
        );
    }
    let scores = if purpose(&tasks, model, &[Purpose::Rerank, Purpose::Embed])? == Purpose::Embed {
        encode::similarity(&tasks, &context, model, [("queries", queries), ("documents", documents)], cut).await?
    } else {
        let inputs = match queries.len() {
            1 => Inputs::ranking("documents", queries.remove(0), documents, cut),
            _ => Inputs::new(
                "documents",
                queries.into_iter().zip(documents).map(|(a, b)| Input::Pair(a, b)).collect(),
                cut,
            ),
        };
        encode::relevance(&tasks, &context, model, Inputs { instruction, ..inputs }, use_activation == Some(false))
            .await?
    };
    Ok(reply(&context, "score", scores.map(|score| Item::Score { score })).await)
}

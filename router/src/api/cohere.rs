//! `/v1/rerank`, whose reply has what the clients of both Cohere and Jina read. Cohere's newer one calls `/v2/rerank`.

use std::sync::Arc;

use axum::{Extension, extract::State, response::Response, routing::post};
use serde::{Deserialize, Serialize};
use utoipa::{OpenApi, ToSchema};

use super::{
    Api,
    http::{
        body::{Body, UnreadBody, Unsupported, required},
        encode::{TruncationFields, Usage, With, respond},
    },
    openai::Failure,
};
use crate::{
    context::RequestContext,
    tasks::{
        Tasks,
        encode::{self, EncodeOutput, Inputs, Scored, Truncation},
    },
    validate::within,
};

#[derive(OpenApi)]
#[openapi(paths(rerank))]
struct Paths;

pub(super) fn api() -> Api {
    let routes = axum::Router::new().route("/v1/rerank", post(rerank)).route("/v2/rerank", post(rerank));
    Api { routes, document: Paths::openapi }
}

const UNSUPPORTED: &[Unsupported] = &[
    ("rank_fields", &[r#"["text"]"#, "[]"]),
    ("max_chunks_per_doc", &["1"]),
    ("return_embeddings", &["false"]),
    ("priority", &["0"]),
];

#[derive(Deserialize, ToSchema)]
struct RerankRequest {
    /// The default is the first model that reranks.
    model: Option<String>,
    #[schema(value_type = String)]
    query: Option<String>,
    #[schema(value_type = Vec<Given>)]
    documents: Option<Vec<Given>>,
    /// How many of the best to return. The default, and 0, is all.
    top_n: Option<i64>,
    /// The default is true.
    return_documents: Option<bool>,
    /// Cuts each document to this many tokens, and further if the model needs that.
    #[serde(alias = "max_doc_length")]
    max_tokens_per_doc: Option<i64>,
    /// What to rank by, for a model that takes that, as Qwen3-Reranker does. Others ignore it.
    instruction: Option<String>,
}

#[derive(Deserialize, ToSchema)]
#[serde(untagged, expecting = "a document is a string, or an object with a string in `text`")]
#[schema(as = GivenDocument)]
enum Given {
    Text(String),
    Object(Document),
}

#[derive(Deserialize, Serialize, ToSchema)]
struct Document {
    text: String,
}

#[derive(Serialize, ToSchema)]
struct Reranking {
    id: String,
    model: String,
    results: Vec<Ranked>,
    usage: Usage,
}

#[derive(Serialize, ToSchema)]
struct Ranked {
    index: usize,
    /// From 0 to 1.
    relevance_score: f32,
    #[serde(skip_serializing_if = "Option::is_none")]
    document: Option<Document>,
}

/// Orders documents by their relevance to a query, for the clients of Cohere and Jina.
///
/// `/v2/rerank` is the same.
#[utoipa::path(post, path = "/v1/rerank", operation_id = "rerank_documents", tag = "encoders",
    request_body = With<RerankRequest>,
    responses(
        (status = 200, description = "The best documents, most relevant first", body = Reranking),
        (status = "default", description = "Refused", body = Failure),
    ),
)]
async fn rerank(
    State(tasks): State<Arc<Tasks>>,
    Extension(context): Extension<RequestContext>,
    body: UnreadBody,
) -> Result<Response, Failure> {
    serve(&tasks, &context, body.read()?).await
}

pub(super) async fn serve(tasks: &Tasks, context: &RequestContext, body: Body) -> Result<Response, Failure> {
    body.refuse(UNSUPPORTED)?;
    let RerankRequest { model, query, documents, top_n, return_documents, max_tokens_per_doc, instruction } =
        body.parse()?;
    let cut = Truncation { document_length: max_tokens_per_doc, ..TruncationFields::parse(&body)? };
    drop(body);
    let top_n = within("top_n", top_n.filter(|&count| count != 0).unwrap_or(i64::MAX), 0..=i64::MAX)? as usize;
    let text = |(Given::Text(text) | Given::Object(Document { text }))| text;
    let texts: Vec<String> = required("documents", documents)?.into_iter().map(text).collect();
    let mut kept = if return_documents == Some(false) { Vec::new() } else { texts.clone() };
    let inputs = Inputs { instruction, ..Inputs::ranking("documents", required("query", query)?, texts, cut) };
    let EncodeOutput { items, info } = encode::rerank(tasks, context, model.as_deref(), inputs, false).await?;
    let ranked = move |Scored { subject: index, score }: Scored<usize>| Ranked {
        index,
        relevance_score: score,
        document: kept.get_mut(index).map(|text| Document { text: std::mem::take(text) }),
    };
    let reply = respond(context, info, items.len(), move |info| Reranking {
        id: format!("rerank-{:032x}", rand::random::<u128>()),
        model: info.model.clone(),
        results: items.into_iter().take(top_n).map(ranked).collect(),
        usage: Usage::of(info),
    });
    Ok(reply.await)
}

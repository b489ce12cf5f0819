//! `/v1/rerank`, whose reply has what the clients of both Cohere and Jina read. Cohere's newer one calls `/v2/rerank`.

use axum::{extract::State, response::Response};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{Truncation, Usage, respond};
use crate::{
    Router,
    api::{
        body::{Body, Unsupported, required},
        openai::Failure,
    },
    encoder::{Answer, Cut, Inputs, Scored},
    request::within,
};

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
    request_body = super::With<RerankRequest>,
    responses(
        (status = 200, description = "The best documents, most relevant first", body = Reranking),
        (status = "default", description = "Refused", body = Failure),
    ),
)]
pub(in crate::api) async fn rerank(State(router): State<Router>, body: axum::body::Body) -> Result<Response, Failure> {
    let body = Body::read(body, router.options().payload_limit).await?;
    body.refuse(UNSUPPORTED)?;
    let RerankRequest { model, query, documents, top_n, return_documents, max_tokens_per_doc } = body.parse()?;
    let cut = Cut { document_length: max_tokens_per_doc, ..Truncation::parse(&body)? };
    drop(body);
    let top_n = within("top_n", top_n.filter(|&count| count != 0).unwrap_or(i64::MAX), 0..=i64::MAX)? as usize;
    let text = |(Given::Text(text) | Given::Object(Document { text }))| text;
    let texts: Vec<String> = required("documents", documents)?.into_iter().map(text).collect();
    let mut kept = if return_documents == Some(false) { Vec::new() } else { texts.clone() };
    let inputs = Inputs::ranking("documents", required("query", query)?, texts, cut);
    let Answer { items, receipt } = router.rerank(model.as_deref(), inputs, false).await?;
    let ranked = move |Scored { subject: index, score }: Scored<usize>| Ranked {
        index,
        relevance_score: score,
        document: kept.get_mut(index).map(|text| Document { text: std::mem::take(text) }),
    };
    let reply = respond(receipt, items.len(), move |receipt| Reranking {
        id: format!("rerank-{:032x}", rand::random::<u128>()),
        model: receipt.model.clone(),
        results: items.into_iter().take(top_n).map(ranked).collect(),
        usage: Usage::of(receipt),
    });
    Ok(reply.await)
}

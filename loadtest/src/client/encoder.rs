//! OpenAI's `/v1/embeddings`, and the `/predict` and `/rerank` of text-embeddings-inference.

use std::time::Instant;

use anyhow::{Context, ensure};
use serde::{Deserialize, de::IgnoredAny};
use serde_json::json;

use super::http::{HttpClient, excerpt};
use crate::{
    prompts::{Task, Texts},
    trace::Trace,
};

#[derive(Deserialize)]
struct Embeddings {
    data: Vec<IgnoredAny>,
    usage: Option<Usage>,
}

#[derive(Deserialize)]
struct Usage {
    prompt_tokens: usize,
}

pub async fn encode(client: &HttpClient, task: Task, request: &Texts) -> anyhow::Result<Trace> {
    let Texts { query, texts, .. } = request;
    let (path, body) = match task {
        // A flat list of two would be taken for one pair.
        Task::Classify => ("/predict", json!({ "inputs": texts.iter().map(|text| [text]).collect::<Vec<_>>() })),
        Task::Rerank => ("/rerank", json!({ "query": query, "texts": texts })),
        // OpenAI's own clients ask for base64.
        _ => ("/v1/embeddings", json!({ "input": texts, "encoding_format": "base64" })),
    };
    let sent = Instant::now();
    let response = client.post(path, body).await?;
    let in_header = response.headers().get("x-compute-tokens").and_then(|count| count.to_str().ok()?.parse().ok());
    let bytes = response.bytes().await?;
    let after = sent.elapsed();

    let parsed = match task {
        Task::Classify | Task::Rerank => serde_json::from_slice(&bytes).map(|data| Embeddings { data, usage: None }),
        _ => serde_json::from_slice(&bytes),
    };
    let Embeddings { data, usage } =
        parsed.ok().with_context(|| format!("not a reply of {path}: {}", excerpt(&bytes)))?;
    ensure!(data.len() == texts.len(), "the server gave {} results for {} texts", data.len(), texts.len());
    let tokens = usage.map(|usage| usage.prompt_tokens).or(in_header).unwrap_or(request.tokens);
    Ok(Trace::of_texts(after, texts.len(), tokens))
}

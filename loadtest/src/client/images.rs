//! OpenAI's `/v1/images/generations`.

use std::time::Instant;

use anyhow::{Context, ensure};
use serde::{Deserialize, de::IgnoredAny};
use serde_json::json;

use super::http::{HttpClient, excerpt};
use crate::{prompts::ImageShape, trace::Trace};

const PATH: &str = "/v1/images/generations";

#[derive(Deserialize)]
struct Images {
    data: Vec<IgnoredAny>,
}

pub async fn draw(client: &HttpClient, prompt: &str, shape: ImageShape) -> anyhow::Result<Trace> {
    let mut body = json!({ "prompt": prompt.trim(), "response_format": "b64_json" });
    if let Some((width, height)) = shape.size {
        body["size"] = json!(format!("{width}x{height}"));
    }
    if let Some(steps) = shape.steps {
        // Xinference reads it only from `kwargs`.
        body["kwargs"] = json!(json!({ "num_inference_steps": steps }).to_string());
        body["num_inference_steps"] = json!(steps);
    }
    let sent = Instant::now();
    let bytes = client.post(PATH, body).await?.bytes().await?;
    let after = sent.elapsed();
    let Images { data } =
        serde_json::from_slice(&bytes).ok().with_context(|| format!("not a reply of {PATH}: {}", excerpt(&bytes)))?;
    ensure!(data.len() == 1, "the server gave {} images for one", data.len());
    Ok(Trace::of_texts(after, 0, 0))
}

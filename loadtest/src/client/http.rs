//! OpenAI's completions and chat, with the extensions that open servers share.

use anyhow::{Context, anyhow, bail};
use clap::ValueEnum;
use reqwest::header::{AUTHORIZATION, HeaderMap, HeaderValue};
use serde::{Deserialize, de::IgnoredAny};
use serde_json::{Value, json};

use super::{CONNECT_TIMEOUT, ClientOptions};
use crate::{
    prompts::{Input, Request, Task},
    resume::Attempts,
    sse,
    trace::{Recorder, Usage},
};

const RESUMABLE: &str = "x-shardfleet-resumable";
const MAX_SHOWN_CHARACTERS: usize = 300;

pub struct HttpClient {
    for_streams: reqwest::Client,
    /// Reuses its connections, since an encoder's short requests would soon use up the ports.
    for_replies: reqwest::Client,
    base: String,
    resumes: bool,
    pub model: Option<String>,
}

impl HttpClient {
    /// Also gives the task that the server lists for the model.
    pub async fn connect(base: &str, options: &ClientOptions) -> anyhow::Result<(Self, Option<Task>)> {
        // This fails only when a provider is installed already.
        #[allow(
            deprecated,
            reason = "ring lacks post-quantum key exchange, but the other provider needs a large C build"
        )]
        let _ = rustls::crypto::ring::default_provider().install_default();
        let mut headers = HeaderMap::new();
        if let Some(key) = &options.api_key {
            let mut value = HeaderValue::try_from(format!("Bearer {key}")).context("--api-key is not printable")?;
            value.set_sensitive(true);
            headers.insert(AUTHORIZATION, value);
        }
        // A proxy would be measured along with the server.
        let builder =
            || reqwest::Client::builder().no_proxy().connect_timeout(CONNECT_TIMEOUT).default_headers(headers.clone());
        // llama.cpp closes a connection after a stream without saying so, which fails the request that comes next.
        let (for_streams, for_replies) = (builder().pool_max_idle_per_host(0).build()?, builder().build()?);
        let listed = listed_model(&for_streams, base, options).await?;
        let model = options.model.clone().or(listed["id"].as_str().map(str::to_owned));
        Ok((Self { for_streams, for_replies, base: base.to_owned(), resumes: options.resume, model }, task_of(&listed)))
    }

    /// A status other than success is an error.
    pub async fn post(&self, path: &str, body: Value) -> anyhow::Result<reqwest::Response> {
        accepted(self.request(path, body).send().await?).await
    }

    /// Names the model in `body`.
    fn request(&self, path: &str, mut body: Value) -> reqwest::RequestBuilder {
        if let Some(model) = &self.model {
            body["model"] = json!(model);
        }
        let client = if body["stream"] == true { &self.for_streams } else { &self.for_replies };
        client.post(format!("{}{path}", self.base)).json(&body)
    }

    pub async fn stream(&self, request: &Request, recorder: &mut Recorder) -> anyhow::Result<()> {
        let (path, key, input) = match &request.input {
            Input::Words(prompt) => ("/v1/completions", "prompt", json!(prompt)),
            Input::Chat(messages) => ("/v1/chat/completions", "messages", json!(messages)),
        };
        let body = json!({
            key: input,
            "max_tokens": request.output_tokens,
            "temperature": 0,
            "ignore_eos": true,
            "return_token_ids": true,
            "stream": true,
            "stream_options": { "include_usage": true },
        });
        let ask = |last_id: &Option<Vec<u8>>| {
            let request = self.request(path, body.clone()).header(RESUMABLE, self.resumes.to_string());
            last_id.iter().fold(request, |request, id| request.header("last-event-id", &id[..])).send()
        };
        let (mut last_id, mut attempts) = (None, Attempts::default());
        let mut response = accepted(ask(&last_id).await?).await?;
        let is_resumable = response.headers().contains_key(RESUMABLE);
        loop {
            let (mut parser, mut is_done) = (sse::Parser::default(), false);
            let mut broke = loop {
                match response.chunk().await {
                    Ok(Some(bytes)) => parser.feed(&bytes, |data| {
                        is_done |= data == b"[DONE]";
                        record(data, recorder)
                    })?,
                    _ if is_done => return Ok(()),
                    Ok(None) if !is_resumable => return Ok(()),
                    Ok(None) => break anyhow!("the stream ended early"),
                    Err(error) => break error.into(),
                }
            };
            if parser.last_id.is_some() {
                (last_id, attempts) = (parser.last_id, Attempts::default());
            }
            response = loop {
                if !is_resumable || !attempts.allow_another().await {
                    return Err(broke);
                }
                broke = match ask(&last_id).await {
                    Ok(response) if matches!(response.status().as_u16(), 429 | 502..=504) => refusal(response).await,
                    Ok(response) => break accepted(response).await?,
                    Err(error) => error.into(),
                };
            };
            recorder.was_resumed = true;
        }
    }
}

async fn accepted(response: reqwest::Response) -> anyhow::Result<reqwest::Response> {
    if response.status().is_success() { Ok(response) } else { Err(refusal(response).await) }
}

async fn refusal(mut response: reqwest::Response) -> anyhow::Error {
    let start = response.chunk().await.ok().flatten().unwrap_or_default();
    anyhow!("HTTP {}: {}", response.status(), excerpt(&start))
}

/// The entry of the name given, or else the first that does the task given. Null for a server that lists no models,
/// which then needs no name.
async fn listed_model(client: &reqwest::Client, base: &str, options: &ClientOptions) -> anyhow::Result<Value> {
    let response = client.get(format!("{base}/v1/models")).timeout(CONNECT_TIMEOUT).send().await?;
    let listing: Value = response.json().await.unwrap_or_default();
    let entries = listing["data"].as_array().map_or(&[][..], Vec::as_slice);
    let entry = match &options.model {
        Some(name) => entries.iter().find(|entry| entry["id"] == *name),
        // Other servers list no task, and a model may do one beside its own. If it cannot, the server says why.
        None => {
            entries.iter().find(|entry| options.task.is_some() && task_of(entry) == options.task).or(entries.first())
        }
    };
    Ok(entry.cloned().unwrap_or_default())
}

fn task_of(entry: &Value) -> Option<Task> {
    Task::from_str(entry["task"].as_str()?, true).ok()
}

#[derive(Deserialize)]
struct Chunk {
    choices: Option<Vec<Choice>>,
    usage: Option<WireUsage>,
    error: Option<IgnoredAny>,
}

#[derive(Deserialize)]
struct Choice {
    text: Option<String>,
    delta: Option<Delta>,
    token_ids: Option<Vec<IgnoredAny>>,
}

#[derive(Default, Deserialize)]
struct Delta {
    content: Option<String>,
    reasoning: Option<String>,
    reasoning_content: Option<String>,
}

#[derive(Deserialize)]
struct WireUsage {
    prompt_tokens: usize,
    completion_tokens: usize,
    prompt_tokens_details: Option<PromptDetails>,
}

#[derive(Deserialize)]
struct PromptDetails {
    cached_tokens: Option<usize>,
}

fn record(data: &[u8], recorder: &mut Recorder) -> anyhow::Result<()> {
    if data == b"[DONE]" {
        return Ok(());
    }
    let chunk: Chunk = serde_json::from_slice(data).with_context(|| format!("not a completion: {}", excerpt(data)))?;
    if chunk.error.is_some() {
        bail!("the stream ended with {}", excerpt(data));
    }
    for choice in chunk.choices.unwrap_or_default() {
        let Delta { content, reasoning, reasoning_content } = choice.delta.unwrap_or_default();
        recorder.text += content.as_deref().unwrap_or_default();
        let has_text =
            [choice.text, content, reasoning, reasoning_content].iter().flatten().any(|text| !text.is_empty());
        recorder.arrived(choice.token_ids.map_or(usize::from(has_text), |ids| ids.len()));
    }
    if let Some(usage) = chunk.usage {
        recorder.usage = Some(Usage {
            input_tokens: usage.prompt_tokens,
            output_tokens: usage.completion_tokens,
            cached_tokens: usage.prompt_tokens_details.and_then(|details| details.cached_tokens).unwrap_or(0),
        });
    }
    Ok(())
}

/// The message of an error in OpenAI's or TGI's shape, or else the start of the body.
pub fn excerpt(bytes: &[u8]) -> String {
    let body: Value = serde_json::from_slice(bytes).unwrap_or_default();
    let message = body["error"]["message"].as_str().or(body["error"].as_str());
    message
        .map_or_else(|| String::from_utf8_lossy(bytes), Into::into)
        .trim()
        .chars()
        .take(MAX_SHOWN_CHARACTERS)
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ids_count_a_chunks_tokens_and_text_stands_in_for_them() {
        let mut recorder = Recorder::start(None);
        for event in [
            r#"{"choices":[{"text":"a b c","token_ids":[1,2,3]}],"usage":null}"#,
            r#"{"choices":[{"text":" d"}]}"#,
            r#"{"choices":[{"text":"","finish_reason":"length"}]}"#,
            r#"{"choices":[],"usage":{"prompt_tokens":9,"completion_tokens":4,"prompt_tokens_details":{"cached_tokens":8}}}"#,
            "[DONE]",
        ] {
            record(event.as_bytes(), &mut recorder).unwrap();
        }
        let trace = recorder.finish(&Request { input: Input::Words(" word".repeat(9)), output_tokens: 4 }).unwrap();
        assert_eq!(trace.arrivals.iter().map(|arrival| arrival.tokens).collect::<Vec<_>>(), [3.0, 1.0]);
        assert_eq!(trace.usage.cached_tokens, 8);
    }

    #[test]
    fn an_error_inside_a_stream_fails_the_request() {
        let error = record(br#"{"error":{"message":"overloaded"}}"#, &mut Recorder::start(None)).unwrap_err();
        assert!(error.to_string().contains("overloaded"));
    }
}

//! `POST /v1/chat/completions`.

use axum::{extract::State, response::Response};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use shardfleet_proto::shard::LogprobKind;
use shardfleet_tokenizer::{Chat, Input, Tokenizer};

use super::{
    Failure,
    envelope::{Route, respond},
    fields::Fields,
};
use crate::{
    Router,
    api::body::{Body, Unsupported, required},
    error::Error,
    generation::{Chunk, Context},
    request::{Prompt, Scoring},
};

const UNSUPPORTED: &[Unsupported] = &[
    ("tools", &["[]"]),
    ("tool_choice", &[r#""none""#, r#""auto""#]),
    ("functions", &["[]"]),
    ("function_call", &[r#""none""#, r#""auto""#]),
    ("modalities", &[r#"["text"]"#]),
    ("audio", &[]),
    ("prediction", &[]),
    ("web_search_options", &[]),
    ("reasoning_effort", &[r#""none""#]),
    ("documents", &["[]"]),
    ("chat_template", &[]),
    ("add_special_tokens", &["false"]),
    ("echo", &["false"]),
];

const ROLES: &str = "system, developer, user, assistant or tool";

#[derive(Deserialize)]
struct ChatFields {
    messages: Option<Vec<Map<String, Value>>>,
    logprobs: Option<bool>,
    top_logprobs: Option<i64>,
    chat_template_kwargs: Option<Map<String, Value>>,
    add_generation_prompt: Option<bool>,
    continue_final_message: Option<bool>,
}

pub(in crate::api) async fn chat(State(router): State<Router>, body: axum::body::Body) -> Result<Response, Failure> {
    let (mut fields, own) = {
        let body = Body::read(body, router.options().payload_limit).await?;
        body.refuse(UNSUPPORTED)?;
        (Fields::parse(&body)?, body.parse::<ChatFields>()?)
    };
    let logprobs = own.logprobs == Some(true);
    if !logprobs && own.top_logprobs.is_some_and(|count| count != 0) {
        return Err(Error::invalid("top_logprobs", "needs `logprobs` to be true").into());
    }
    let output = if logprobs { LogprobKind::Raw } else { LogprobKind::None };
    let scoring = Scoring { output, prompt: false, alternatives: own.top_logprobs };
    let (model, delivery) = (fields.model.take(), fields.delivery());
    let draft = fields.draft("messages", "top_logprobs", scoring)?;
    let started = router.generate(model.as_deref(), Prompt::Encode(Input::Chat(conversation(own)?)), draft).await?;
    respond(ChatRoute { logprobs, first: true }, started, delivery).await
}

fn conversation(fields: ChatFields) -> Result<Chat, Error> {
    let messages = required("messages", fields.messages.filter(|messages| !messages.is_empty()))?;
    let mut chat = Chat::new(messages.into_iter().enumerate().map(normalise).collect::<Result<_, _>>()?);
    chat.variables = fields.chat_template_kwargs.unwrap_or_default();
    chat.continue_final_message = fields.continue_final_message == Some(true);
    chat.add_generation_prompt = fields.add_generation_prompt.unwrap_or(!chat.continue_final_message);
    if chat.add_generation_prompt && chat.continue_final_message {
        return Err(Error::invalid("continue_final_message", "cannot be true together with `add_generation_prompt`"));
    }
    Ok(chat)
}

/// Gives a message the role and the plain-text content that templates expect. Other keys pass through to the template.
fn normalise((index, mut message): (usize, Map<String, Value>)) -> Result<Value, Error> {
    let invalid = |key: &str, problem: &str| Error::invalid(format!("messages[{index}].{key}"), problem);
    message.retain(|_, value| !value.is_null());
    let role = match message.get("role").and_then(Value::as_str) {
        Some("system" | "developer") => "system",
        Some("user") => "user",
        Some("assistant") => "assistant",
        Some("tool") => "tool",
        Some(other) => return Err(invalid("role", &format!("is {other:.40}, but must be {ROLES}"))),
        None => return Err(invalid("role", &format!("must be {ROLES}"))),
    };
    let content = match message.get_mut("content").map(Value::take) {
        Some(Value::String(text)) => text,
        Some(Value::Array(parts)) => {
            let texts =
                parts.iter().enumerate().map(|(at, part)| match (part["type"].as_str(), part["text"].as_str()) {
                    (Some("text"), Some(text)) => Ok(text),
                    (Some("text") | None, _) => Err(invalid(&format!("content[{at}]"), "needs a `type` and a `text`")),
                    (Some(other), _) => Err(invalid(
                        &format!("content[{at}]"),
                        &format!("has the type {other:.40}, but only text parts are supported"),
                    )),
                });
            texts.collect::<Result<Vec<_>, _>>()?.join("\n")
        }
        None if role == "assistant" => String::new(),
        _ => return Err(invalid("content", "must be a string or a list of text parts")),
    };
    message.insert("role".into(), role.into());
    message.insert("content".into(), content.into());
    Ok(message.into())
}

struct ChatRoute {
    logprobs: bool,
    first: bool,
}

#[derive(Serialize)]
struct Content {
    #[serde(skip_serializing_if = "Option::is_none")]
    message: Option<Message>,
    #[serde(skip_serializing_if = "Option::is_none")]
    delta: Option<Message>,
    logprobs: Option<Logprobs>,
}

#[derive(Serialize)]
struct Message {
    #[serde(skip_serializing_if = "Option::is_none")]
    role: Option<&'static str>,
    content: String,
}

#[derive(Serialize)]
struct Logprobs {
    content: Vec<Logprob>,
}

#[derive(Serialize)]
struct Logprob {
    token: String,
    logprob: f32,
    bytes: Vec<u8>,
    #[serde(skip_serializing_if = "Option::is_none")]
    top_logprobs: Option<Vec<Logprob>>,
}

impl Logprob {
    fn new(tokenizer: &Tokenizer, id: u32, logprob: f32, top_logprobs: Option<Vec<Self>>) -> Self {
        Self { token: tokenizer.token_text(id), logprob, bytes: tokenizer.token_bytes(id), top_logprobs }
    }
}

impl Route for ChatRoute {
    const ID_PREFIX: &str = "chatcmpl";
    const WHOLE_OBJECT: &str = "chat.completion";
    const CHUNK_OBJECT: &str = "chat.completion.chunk";

    type Content = Content;

    fn has_logprobs(&self) -> bool {
        self.logprobs
    }

    fn content(&mut self, chunk: Chunk, Context { tokenizer, .. }: &Context, streamed: bool) -> Content {
        let scored = chunk.tokens.iter().map(|token| {
            let top = token.alternatives.iter().map(|other| Logprob::new(tokenizer, other.id, other.logprob, None));
            Logprob::new(tokenizer, token.id, token.logprob, Some(top.collect()))
        });
        let logprobs = self.logprobs.then(|| Logprobs { content: scored.collect() });
        let message =
            Some(Message { role: std::mem::take(&mut self.first).then_some("assistant"), content: chunk.text });
        let (message, delta) = if streamed { (None, message) } else { (message, None) };
        Content { message, delta, logprobs }
    }
}

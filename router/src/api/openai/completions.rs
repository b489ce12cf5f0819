//! `POST /v1/completions`.

use axum::{extract::State, response::Response};
use serde::{Deserialize, Serialize, Serializer};
use serde_json::Value;
use shardfleet_proto::shard::LogprobKind;
use shardfleet_tokenizer::{Input, Tokenizer};

use super::{
    Failure,
    envelope::{Route, respond},
    fields::Fields,
};
use crate::{
    Router,
    api::body::{Body, Unsupported, required},
    error::Error,
    generation::{Chunk, Context, Token},
    request::{Prompt, Scoring},
};

const UNSUPPORTED: &[Unsupported] = &[("suffix", &[r#""""#]), ("prompt_embeds", &[])];
const DEFAULT_MAX_TOKENS: usize = 16;

#[derive(Deserialize)]
struct CompletionFields {
    prompt: Option<Value>,
    echo: Option<bool>,
    logprobs: Option<i64>,
    add_special_tokens: Option<bool>,
}

pub(in crate::api) async fn completions(
    State(router): State<Router>,
    body: axum::body::Body,
) -> Result<Response, Failure> {
    let (mut fields, own) = {
        let body = Body::read(body, router.options().payload_limit).await?;
        body.refuse(UNSUPPORTED)?;
        (Fields::parse(&body)?, body.parse::<CompletionFields>()?)
    };
    let prompt = prompt(required("prompt", own.prompt)?, own.add_special_tokens != Some(false))?;
    let echo = (own.echo == Some(true)).then(|| match &prompt {
        Prompt::Encode(Input::Text { text, .. }) => Echo::Text(text.clone()),
        _ => Echo::Tokens,
    });
    let logprobs = own.logprobs.is_some();
    let output = if logprobs { LogprobKind::Raw } else { LogprobKind::None };
    let scoring = Scoring { output, prompt: logprobs && echo.is_some(), alternatives: own.logprobs };
    let (model, delivery) = (fields.model.take(), fields.delivery());
    let mut draft = fields.draft("prompt", "logprobs", scoring)?;
    draft.stopping.default_max_tokens = Some(DEFAULT_MAX_TOKENS);
    let started = router.generate(model.as_deref(), prompt, draft).await?;
    respond(CompletionRoute { logprobs, echo, offset: 0 }, started, delivery).await
}

/// Text or token ids, bare or as a list of one prompt.
fn prompt(mut value: Value, add_special_tokens: bool) -> Result<Prompt, Error> {
    if let Value::Array(prompts) = &mut value
        && prompts.first().is_some_and(|first| first.is_string() || first.is_array())
    {
        if prompts.len() > 1 {
            return Err(Error::invalid("prompt", format!("is a list of {}, but only 1 is supported", prompts.len())));
        }
        value = prompts.remove(0);
    }
    match value {
        Value::String(text) => Ok(Prompt::Encode(Input::Text { text, add_special_tokens })),
        ids => serde_json::from_value(ids)
            .map(Prompt::Tokens)
            .map_err(|_| Error::invalid("prompt", "must be a string or a list of token ids")),
    }
}

/// How the prompt to be echoed was given.
enum Echo {
    Text(String),
    Tokens,
}

struct CompletionRoute {
    logprobs: bool,
    /// Taken by the first chunk.
    echo: Option<Echo>,
    /// Characters in the tokens reported so far.
    offset: usize,
}

#[derive(Serialize)]
struct Content {
    text: String,
    logprobs: Option<Logprobs>,
}

/// Parallel lists with an entry for each token. The first token of an echoed prompt has null scores.
#[derive(Default, Serialize)]
struct Logprobs {
    tokens: Vec<String>,
    token_logprobs: Vec<Option<f32>>,
    top_logprobs: Vec<Option<Top>>,
    text_offset: Vec<usize>,
}

/// The likeliest tokens and the chosen one, as a JSON object from text to log-probability.
struct Top(Vec<(String, f32)>);

impl Top {
    fn new(token: &Token, tokenizer: &Tokenizer) -> Self {
        let mut entries: Vec<(String, f32)> = Vec::new();
        let alternatives = token.alternatives.iter().map(|other| (other.id, other.logprob));
        for (id, logprob) in alternatives.chain([(token.id, token.logprob)]) {
            // Parts of characters all print alike. The likeliest keeps the key, so that the maximum stays right.
            let text = tokenizer.token_text(id);
            if entries.iter().all(|(seen, _)| *seen != text) {
                entries.push((text, logprob));
            }
        }
        Self(entries)
    }
}

impl Serialize for Top {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.iter().map(|(text, logprob)| (text, logprob)))
    }
}

impl Route for CompletionRoute {
    const ID_PREFIX: &str = "cmpl";
    const WHOLE_OBJECT: &str = "text_completion";
    const CHUNK_OBJECT: &str = "text_completion";

    type Content = Content;

    fn has_logprobs(&self) -> bool {
        self.logprobs
    }

    fn content(&mut self, chunk: Chunk, context: &Context, _streamed: bool) -> Content {
        let echo = self.echo.take();
        let logprobs = self.logprobs.then(|| {
            let prompt = if echo.is_some() { context.scored_prompt(chunk.prompt_scores) } else { Vec::new() };
            let mut logprobs = Logprobs::default();
            for (index, token) in prompt.iter().chain(&chunk.tokens).enumerate() {
                let scored = index > 0 || prompt.is_empty();
                logprobs.tokens.push(context.tokenizer.token_text(token.id));
                logprobs.token_logprobs.push(scored.then_some(token.logprob));
                logprobs.top_logprobs.push(scored.then(|| Top::new(token, &context.tokenizer)));
                logprobs.text_offset.push(self.offset);
                self.offset += token.text.chars().count();
            }
            logprobs
        });
        let text = match echo {
            Some(Echo::Text(prompt)) => prompt + &chunk.text,
            Some(Echo::Tokens) => context.tokenizer.decode(&context.prompt, false) + &chunk.text,
            None => chunk.text,
        };
        Content { text, logprobs }
    }
}

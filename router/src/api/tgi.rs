//! Text Generation Inference's API: `/generate`, `/generate_stream` and `/info`. They address the first model.

use axum::{
    Json,
    extract::State,
    http::StatusCode,
    response::{IntoResponse, Response},
};
use serde::{Deserialize, Serialize};
use shardfleet_proto::shard::LogprobKind;
use shardfleet_tokenizer::{Input, Tokenizer};

use super::{
    VERSION,
    body::{Body, Unsupported, required},
    reply::{self, Events},
};
use crate::{
    Router,
    error::Error,
    generation::{self, Chunk, Context, Finish, Generation, Reason},
    request::{Draft, MAX_STOP_STRINGS, Names, Prompt, Sampling, Scoring, Stopping, TextRules},
};

const UNSUPPORTED: &[Unsupported] = &[
    ("parameters.best_of", &["1"]),
    ("parameters.grammar", &[]),
    ("parameters.watermark", &["false"]),
    ("parameters.adapter_id", &[]),
];
const NAMES: Names = Names { prompt: "inputs", max_tokens: "max_new_tokens", alternatives: "top_n_tokens" };

#[derive(Deserialize)]
struct Request {
    inputs: Option<String>,
    parameters: Option<Parameters>,
}

#[derive(Default, Deserialize)]
struct Parameters {
    do_sample: Option<bool>,
    temperature: Option<f64>,
    top_k: Option<i64>,
    top_p: Option<f64>,
    typical_p: Option<f64>,
    repetition_penalty: Option<f64>,
    frequency_penalty: Option<f64>,
    seed: Option<u64>,
    max_new_tokens: Option<i64>,
    stop: Option<Vec<String>>,
    truncate: Option<i64>,
    top_n_tokens: Option<i64>,
    details: Option<bool>,
    decoder_input_details: Option<bool>,
    return_full_text: Option<bool>,
}

impl Parameters {
    /// TGI is greedy unless it is asked to sample, or given a value that only sampling would use.
    fn samples(&self) -> bool {
        self.do_sample == Some(true)
            || self.top_k.is_some_and(|k| k > 0)
            || [self.temperature, self.top_p, self.typical_p].into_iter().flatten().any(|value| value != 1.0)
    }

    fn draft(self, scoring: Scoring) -> Draft {
        let sampling = Sampling {
            temperature: if self.samples() { self.temperature } else { Some(0.0) },
            top_k: self.top_k,
            top_p: self.top_p,
            typical_p: self.typical_p,
            repetition_penalty: self.repetition_penalty,
            frequency_penalty: self.frequency_penalty,
            frequency_by_share: true,
            seed: self.seed,
            ..Sampling::default()
        };
        let text = TextRules { stop: self.stop.unwrap_or_default(), keep_stop: true, keep_special_tokens: false };
        let stopping = Stopping { max_tokens: self.max_new_tokens, text, ..Stopping::default() };
        Draft { names: NAMES, truncate: self.truncate, sampling, stopping, scoring }
    }
}

/// What a reply is written from.
struct Writer {
    context: Context,
    details: bool,
    prefill: bool,
    /// The prompt, if it is to be returned, and then the text so far.
    text: String,
    tokens_sent: usize,
}

async fn start(router: &Router, body: axum::body::Body, streamed: bool) -> Result<(Generation, Writer), Error> {
    let request: Request = {
        let body = Body::read(body, router.options().payload_limit).await?;
        body.refuse(UNSUPPORTED)?;
        body.parse()?
    };
    let inputs = required("inputs", request.inputs)?;
    let parameters = request.parameters.unwrap_or(Parameters { do_sample: Some(true), ..Parameters::default() });
    let prefill = parameters.decoder_input_details == Some(true);
    if streamed && prefill {
        return Err(Error::invalid("decoder_input_details", "is not supported in a stream: use /generate"));
    }
    // A stream's last event carries a token, so there must be one.
    if let Some(given @ ..=0) = parameters.max_new_tokens {
        return Err(Error::invalid(NAMES.max_tokens, format!("must be at least 1, but is {given}")));
    }
    let details = prefill || parameters.details == Some(true);
    let text = if parameters.return_full_text == Some(true) { inputs.clone() } else { String::new() };
    let output = if details || streamed { LogprobKind::Processed } else { LogprobKind::None };
    let scoring = Scoring { output, prompt: prefill, alternatives: parameters.top_n_tokens };
    let prompt = Prompt::Encode(Input::Text { text: inputs, add_special_tokens: true });
    let (generation, context) = router.generate(None, prompt, parameters.draft(scoring)).await?;
    Ok((generation, Writer { context, details, prefill, text, tokens_sent: 0 }))
}

pub(super) async fn generate(State(router): State<Router>, body: axum::body::Body) -> Result<Response, Failure> {
    let (generation, writer) = start(&router, body, false).await?;
    let (chunk, finish) = generation.collect().await?;
    let counts = [("x-prompt-tokens", finish.prompt_tokens), ("x-generated-tokens", finish.generated_tokens)];
    let headers = counts.map(|(name, count)| (name, count.to_string()));
    Ok(reply::render(writer.details, move || (headers, Json(writer.whole(chunk, finish))).into_response()).await)
}

pub(super) async fn generate_stream(State(router): State<Router>, body: axum::body::Body) -> Result<Response, Failure> {
    let (generation, mut writer) = start(&router, body, true).await?;
    Ok(reply::stream(generation, move |chunk, events| match chunk {
        Ok(chunk) => writer.stream(chunk, events),
        Err(error) => events.json(&Failure::from(error)),
    }))
}

#[derive(Serialize)]
struct Whole {
    generated_text: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    details: Option<Details>,
}

#[derive(Serialize)]
struct Details {
    #[serde(flatten)]
    summary: Summary,
    prefill: Vec<PrefillToken>,
    tokens: Vec<Token>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    top_tokens: Vec<Vec<Token>>,
}

#[derive(Serialize)]
struct Summary {
    finish_reason: &'static str,
    generated_tokens: usize,
    seed: Option<u64>,
    input_length: usize,
}

#[derive(Serialize)]
struct Event<'a> {
    index: usize,
    token: Token,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    top_tokens: Vec<Token>,
    generated_text: Option<&'a str>,
    details: Option<Summary>,
}

#[derive(Serialize)]
struct Token {
    id: u32,
    text: String,
    logprob: f32,
    special: bool,
}

#[derive(Serialize)]
struct PrefillToken {
    id: u32,
    text: String,
    logprob: Option<f32>,
}

impl From<Finish> for Summary {
    fn from(finish: Finish) -> Self {
        let finish_reason = match finish.reason {
            Reason::Length => "length",
            Reason::EndToken => "eos_token",
            Reason::StopString => "stop_sequence",
        };
        Self {
            finish_reason,
            generated_tokens: finish.generated_tokens,
            seed: finish.seed,
            input_length: finish.prompt_tokens,
        }
    }
}

/// A generated token, and the likeliest ones at its position.
fn spell(tokenizer: &Tokenizer, token: generation::Token) -> (Token, Vec<Token>) {
    let alone = |id, logprob| Token { id, text: tokenizer.token_text(id), logprob, special: tokenizer.is_special(id) };
    let generation::Token { id, text, logprob, alternatives } = token;
    let chosen =
        if tokenizer.is_special(id) { alone(id, logprob) } else { Token { id, text, logprob, special: false } };
    (chosen, alternatives.iter().map(|other| alone(other.id, other.logprob)).collect())
}

impl Writer {
    fn whole(self, chunk: Chunk, finish: Finish) -> Whole {
        let details = self.details.then(|| {
            let prompt = if self.prefill { self.context.scored_prompt(chunk.prompt_scores) } else { Vec::new() };
            let prefill = prompt.into_iter().enumerate().map(|(index, token)| PrefillToken {
                id: token.id,
                text: token.text,
                logprob: (index > 0).then_some(token.logprob),
            });
            let spelled = chunk.tokens.into_iter().map(|token| spell(&self.context.tokenizer, token));
            let (tokens, mut top_tokens): (_, Vec<_>) = spelled.unzip();
            top_tokens.retain(|top| !top.is_empty());
            Details { summary: finish.into(), prefill: prefill.collect(), tokens, top_tokens }
        });
        Whole { generated_text: self.text + &chunk.text, details }
    }

    fn stream(&mut self, chunk: Chunk, events: &mut Events) {
        self.text.push_str(&chunk.text);
        for token in chunk.tokens {
            self.tokens_sent += 1;
            let finish = chunk.finish.filter(|finish| finish.generated_tokens == self.tokens_sent);
            let (token, top_tokens) = spell(&self.context.tokenizer, token);
            events.json(&Event {
                index: self.tokens_sent,
                token,
                top_tokens,
                generated_text: finish.map(|_| self.text.as_str()),
                details: finish.filter(|_| self.details).map(Summary::from),
            });
        }
    }
}

#[derive(Serialize)]
pub(super) struct Info {
    model_id: String,
    model_sha: Option<String>,
    model_pipeline_tag: &'static str,
    model_dtype: String,
    model_device_type: String,
    num_shard: u32,
    max_concurrent_requests: usize,
    max_best_of: usize,
    max_stop_sequences: usize,
    max_input_tokens: u32,
    max_total_tokens: u32,
    max_batch_prefill_tokens: u32,
    max_batch_total_tokens: u32,
    max_batch_size: u32,
    max_client_batch_size: usize,
    router: &'static str,
    version: &'static str,
}

pub(super) async fn info(State(router): State<Router>) -> Result<Json<Info>, Failure> {
    let model = router.model(None)?;
    let group = model.engine.group()?;
    Ok(Json(Info {
        model_id: model.name.clone(),
        model_sha: model.revision.clone(),
        model_pipeline_tag: "text-generation",
        model_dtype: group.dtype.clone(),
        model_device_type: group.device.clone(),
        num_shard: group.size,
        max_concurrent_requests: router.options().max_concurrent_requests,
        max_best_of: 1,
        max_stop_sequences: MAX_STOP_STRINGS,
        max_input_tokens: group.max_input_tokens,
        max_total_tokens: group.max_total_tokens,
        max_batch_prefill_tokens: group.max_batch_prefill_tokens,
        max_batch_total_tokens: group.num_blocks * group.block_size,
        max_batch_size: group.max_sequences,
        max_client_batch_size: 1,
        router: "shardfleet",
        version: VERSION,
    }))
}

#[derive(Serialize)]
pub(super) struct Failure {
    #[serde(skip)]
    status: StatusCode,
    error: String,
    error_type: &'static str,
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let (status, error_type) = match error {
            Error::Malformed(_) | Error::Invalid { .. } => (StatusCode::UNPROCESSABLE_ENTITY, "validation"),
            Error::TooLarge(_) => (StatusCode::PAYLOAD_TOO_LARGE, "validation"),
            Error::UnknownModel { .. } => (StatusCode::NOT_FOUND, "validation"),
            Error::Overloaded(_) => (StatusCode::TOO_MANY_REQUESTS, "overloaded"),
            Error::Unavailable(_) => (StatusCode::SERVICE_UNAVAILABLE, "unavailable"),
            Error::Failed(_) => (StatusCode::FAILED_DEPENDENCY, "generation"),
        };
        Self { status, error: error.to_string(), error_type }
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        reply::error(self.status, self)
    }
}

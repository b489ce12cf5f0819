//! `/tokenize` in TGI's shape and in vLLM's, TGI's `/chat_tokenize`, and vLLM's `/detokenize` and `/tokenizer_info`.

use std::{ops::Range, sync::Arc};

use axum::{
    Extension, Json,
    extract::State,
    response::{IntoResponse, Response},
    routing::{get, post},
};
use serde::{Deserialize, Serialize, Serializer};
use utoipa::{OpenApi, ToSchema};

use super::{
    Api,
    http::{
        body::{Body, UnreadBody, required},
        reply,
    },
    openai::{self, chat::ChatInput},
    tgi,
};
use crate::{
    context::RequestContext,
    error::Error,
    sequence,
    tasks::{
        Prompt, Tasks,
        tokenize::{self, Tokenized},
    },
};

/// A token with its offsets or its name, in a reply.
const TOKEN_ENTRY_BYTES: usize = 64;
/// Its id alone.
const TOKEN_ID_BYTES: usize = 8;

#[derive(OpenApi)]
#[openapi(paths(tokenize, chat_tokenize, detokenize, tokenizer_info))]
struct Paths;

pub(super) fn api() -> Api {
    let routes = axum::Router::new()
        .route("/tokenize", post(tokenize))
        .route("/chat_tokenize", post(chat_tokenize))
        .route("/detokenize", post(detokenize))
        .route("/tokenizer_info", get(tokenizer_info));
    Api { routes, document: Paths::openapi }
}

/// TGI's request has `inputs`. vLLM's has `prompt`, or the `messages` and other fields of a chat request.
#[derive(Deserialize, ToSchema)]
struct TokenizeRequest {
    model: Option<String>,
    inputs: Option<String>,
    prompt: Option<String>,
    /// For `prompt`. The default is true.
    add_special_tokens: Option<bool>,
    return_token_strs: Option<bool>,
}

#[derive(Serialize, ToSchema)]
#[serde(untagged)]
enum TokenizeReply {
    #[schema(value_type = Vec<Span>)]
    Tgi(Spans),
    Vllm {
        count: usize,
        max_model_len: u32,
        tokens: Vec<u32>,
        token_strs: Option<Vec<String>>,
    },
}

/// A token, and the bytes of the input that it came from.
#[derive(Serialize, ToSchema)]
struct Span {
    id: u32,
    text: String,
    start: usize,
    stop: usize,
}

/// Spelt out one at a time, since all at once they would take more than the reply itself.
struct Spans(Tokenized);

impl Spans {
    fn rendered_bytes(&self) -> usize {
        self.0.ids.len() * TOKEN_ENTRY_BYTES + self.0.text.len()
    }
}

impl Serialize for Spans {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let Tokenized { ids, text, spans } = &self.0;
        serializer.collect_seq(ids.iter().zip(spans).map(|(&id, &Range { start, end })| {
            let bytes = text.as_bytes().get(start..end).unwrap_or_default();
            Span { id, text: String::from_utf8_lossy(bytes).into_owned(), start, stop: end }
        }))
    }
}

/// Tokenizes text or a conversation.
#[utoipa::path(post, path = "/tokenize", tag = "tokens", request_body = TokenizeRequest, responses(
    (status = 200, description = "A list for `inputs`, and otherwise an object", body = TokenizeReply),
    (status = 422, description = "`inputs` was refused", body = tgi::Failure),
    (status = "default", description = "Refused", body = openai::Failure),
))]
async fn tokenize(
    State(tasks): State<Arc<Tasks>>,
    Extension(context): Extension<RequestContext>,
    body: UnreadBody,
) -> Response {
    match body.read() {
        Ok(body) if body.has("inputs") => {
            as_tgi(&tasks, &context, body).await.map_err(tgi::Failure::from).into_response()
        }
        Ok(body) => as_vllm(&tasks, &context, body).await.map_err(openai::Failure::from).into_response(),
        Err(error) => openai::Failure::from(error).into_response(),
    }
}

async fn as_tgi(tasks: &Tasks, context: &RequestContext, body: Body) -> Result<Response, Error> {
    let TokenizeRequest { model, inputs, .. } = body.parse()?;
    let prompt = Prompt::Text { text: required("inputs", inputs)?, add_special_tokens: true };
    drop(body);
    let spans = Spans(tokenize::tokenize(tasks, context, model.as_deref(), "inputs", prompt, true).await?);
    Ok(reply::render(context, spans.rendered_bytes(), move || Json(TokenizeReply::Tgi(spans)).into_response()).await)
}

async fn as_vllm(tasks: &Tasks, context: &RequestContext, body: Body) -> Result<Response, Error> {
    let request: TokenizeRequest = body.parse()?;
    let (field, prompt) = match request.prompt {
        Some(text) => ("prompt", Prompt::Text { text, add_special_tokens: request.add_special_tokens != Some(false) }),
        None if body.has("messages") => ("messages", ChatInput::parse(&body)?.prompt()?),
        None => return Err(Error::invalid("prompt", "is required, or else `messages` or `inputs`")),
    };
    drop(body);
    let model = tasks.catalog.find(request.model.as_deref(), &context.record)?;
    let max_model_len = sequence::max_model_len(&*model.group()?);
    let tokens = tokenize::tokenize(tasks, context, Some(&model.key.name), field, prompt, false).await?.ids;
    let with_names = request.return_token_strs == Some(true);
    let bytes = tokens.len() * if with_names { TOKEN_ENTRY_BYTES } else { TOKEN_ID_BYTES };
    let render = move || {
        let names = || tokens.iter().map(|&id| model.tokenizer.token_name(id).unwrap_or_default()).collect();
        let token_strs = with_names.then(names);
        Json(TokenizeReply::Vllm { count: tokens.len(), max_model_len, tokens, token_strs }).into_response()
    };
    Ok(reply::render(context, bytes, render).await)
}

#[derive(Serialize, ToSchema)]
struct ChatTokenizeReply {
    #[schema(value_type = Vec<Span>)]
    tokenize_response: Spans,
    templated_text: String,
}

/// Renders a conversation by the chat template, and tokenizes it.
#[utoipa::path(post, path = "/chat_tokenize", tag = "tokens", request_body = ChatInput, responses(
    (status = 200, description = "The prompt", body = ChatTokenizeReply),
    (status = "default", description = "Refused", body = tgi::Failure),
))]
async fn chat_tokenize(
    State(tasks): State<Arc<Tasks>>,
    Extension(context): Extension<RequestContext>,
    body: UnreadBody,
) -> Result<Response, tgi::Failure> {
    let body = body.read()?;
    let (model, prompt) = (body.parse::<TokenizeRequest>()?.model, ChatInput::parse(&body)?.prompt()?);
    drop(body);
    let spans = Spans(tokenize::tokenize(&tasks, &context, model.as_deref(), "messages", prompt, true).await?);
    let bytes = spans.rendered_bytes() + 2 * spans.0.text.len();
    let render = move || {
        Json(ChatTokenizeReply { templated_text: spans.0.text.clone(), tokenize_response: spans }).into_response()
    };
    Ok(reply::render(&context, bytes, render).await)
}

#[derive(Deserialize, ToSchema)]
struct DetokenizeRequest {
    model: Option<String>,
    #[schema(value_type = Vec<u32>)]
    tokens: Option<Vec<u32>>,
    /// The default is false.
    skip_special_tokens: Option<bool>,
}

#[derive(Serialize, ToSchema)]
pub(super) struct DetokenizeReply {
    prompt: String,
}

/// Gives the text of token ids.
#[utoipa::path(post, path = "/detokenize", tag = "tokens", request_body = DetokenizeRequest, responses(
    (status = 200, description = "The text", body = DetokenizeReply),
    (status = "default", description = "Refused", body = openai::Failure),
))]
async fn detokenize(
    State(tasks): State<Arc<Tasks>>,
    Extension(context): Extension<RequestContext>,
    body: UnreadBody,
) -> Result<Response, openai::Failure> {
    let request: DetokenizeRequest = body.read()?.parse()?;
    let (ids, skip) = (required("tokens", request.tokens)?, request.skip_special_tokens == Some(true));
    let prompt = tokenize::detokenize(&tasks, &context, request.model.as_deref(), "tokens", ids, skip).await?;
    Ok(reply::render(&context, prompt.len(), move || Json(DetokenizeReply { prompt }).into_response()).await)
}

#[derive(Serialize, ToSchema)]
pub(super) struct TokenizerInfo {
    bos_token: Option<String>,
    eos_token: Option<String>,
    pad_token: Option<String>,
    unk_token: Option<String>,
    chat_template: Option<String>,
}

/// Describes the default model's tokenizer.
///
/// With it, lm-eval tokenizes through this server and needs no copy of the tokenizer.
#[utoipa::path(get, path = "/tokenizer_info", tag = "tokens", responses(
    (status = 200, description = "The description", body = TokenizerInfo),
    (status = 503, description = "There is no model yet", body = openai::Failure),
))]
async fn tokenizer_info(State(tasks): State<Arc<Tasks>>) -> Result<Json<TokenizerInfo>, openai::Failure> {
    let tokenizer = &tasks.catalog.model(None)?.tokenizer;
    let [bos_token, eos_token, pad_token, unk_token] =
        ["bos_token", "eos_token", "pad_token", "unk_token"].map(|name| tokenizer.named_token(name).map(String::from));
    let chat_template = tokenizer.default_template().map(String::from);
    Ok(Json(TokenizerInfo { bos_token, eos_token, pad_token, unk_token, chat_template }))
}

//! The gRPC API, `shardfleet.v1`, with the standard health and reflection services.

use std::convert::Infallible;

use futures_util::{StreamExt, stream::BoxStream};
use shardfleet_proto::{
    shard::LogprobKind,
    v1::{
        self, FinishReason, GenerateRequest, GenerateResponse, InfoRequest, InfoResponse, TokenizeRequest,
        TokenizeResponse, generate_request,
        text_generation_server::{SERVICE_NAME, TextGeneration, TextGenerationServer},
        tokenize_request,
    },
};
use shardfleet_tokenizer::{Chat, Input};
use tonic::{Code, Request, Response, Status, service::Routes};
use tonic_health::{ServingStatus, server::HealthReporter};

use super::{VERSION, body::required, reply};
use crate::{
    Router,
    error::Error,
    generation::{Chunk, Context, Finish, Generation, Reason, Token},
    request::{Draft, Names, Prompt, Sampling, Scoring, Stopping, TextRules},
};

pub(super) fn routes(router: Router) -> (axum::Router, HealthReporter) {
    let (reporter, health) = tonic_health::server::health_reporter();
    let reflection = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(v1::DESCRIPTORS)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
    };
    let limit = router.options().payload_limit;
    let routes = Routes::new(TextGenerationServer::new(Service(router)).max_decoding_message_size(limit))
        .add_service(health)
        .add_service(reflection().build_v1().expect("the descriptors are built in"))
        .add_service(reflection().build_v1alpha().expect("the descriptors are built in"));
    (routes.into_axum_router(), reporter)
}

/// Makes gRPC health say what `/health` says, for the whole server and for the service.
pub(crate) async fn keep_health_true(router: &Router, reporter: HealthReporter) -> Infallible {
    let mut reported = None;
    loop {
        let status = if router.health().is_ok() { ServingStatus::Serving } else { ServingStatus::NotServing };
        if reported.replace(status) != Some(status) {
            reporter.set_service_status("", status).await;
            reporter.set_service_status(SERVICE_NAME, status).await;
        }
        router.health_changed().await;
    }
}

impl From<Error> for Status {
    fn from(error: Error) -> Self {
        let code = match error {
            Error::Malformed(_) | Error::Invalid { .. } | Error::TooLarge(_) => Code::InvalidArgument,
            Error::UnknownModel { .. } => Code::NotFound,
            Error::Overloaded(_) => Code::ResourceExhausted,
            Error::Unavailable(_) => Code::Unavailable,
            Error::Failed(_) => Code::Internal,
        };
        Self::new(code, error.to_string())
    }
}

struct Service(Router);

#[tonic::async_trait]
impl TextGeneration for Service {
    type GenerateStreamStream = BoxStream<'static, Result<GenerateResponse, Status>>;

    async fn generate(&self, request: Request<GenerateRequest>) -> Result<Response<GenerateResponse>, Status> {
        let (generation, mut writer) = self.start(request.into_inner()).await?;
        let (chunk, _) = generation.collect().await?;
        let heavy = writer.logprobs.output || writer.logprobs.prompt;
        Ok(Response::new(reply::render(heavy, move || writer.response(chunk)).await))
    }

    async fn generate_stream(
        &self,
        request: Request<GenerateRequest>,
    ) -> Result<Response<Self::GenerateStreamStream>, Status> {
        let started = self.start(request.into_inner()).await?;
        let stream = futures_util::stream::unfold(started, |(mut generation, mut writer)| async {
            let response = generation.next().await?.map(|chunk| writer.response(chunk)).map_err(Status::from);
            Some((response, (generation, writer)))
        });
        Ok(Response::new(stream.boxed()))
    }

    async fn tokenize(&self, request: Request<TokenizeRequest>) -> Result<Response<TokenizeResponse>, Status> {
        let request = request.into_inner();
        let (field, input) = match request.input.ok_or_else(|| no_input("text or messages"))? {
            tokenize_request::Input::Text(given) => ("text", text(given)),
            tokenize_request::Input::Messages(given) => ("messages", chat(given)?),
        };
        let model = self.0.model(Some(&request.model))?;
        let _slot = self.0.take_slot()?;
        Ok(Response::new(TokenizeResponse { ids: model.encode(field, input).await? }))
    }

    async fn info(&self, request: Request<InfoRequest>) -> Result<Response<InfoResponse>, Status> {
        let model = self.0.model(Some(&request.get_ref().model))?;
        let group = model.engine.group()?;
        Ok(Response::new(InfoResponse {
            model: model.name.clone(),
            revision: model.revision.clone().unwrap_or_default(),
            version: VERSION.into(),
            max_input_tokens: group.max_input_tokens,
            max_total_tokens: group.max_total_tokens,
            max_batch_prefill_tokens: group.max_batch_prefill_tokens,
            max_batch_total_tokens: group.num_blocks * group.block_size,
            max_concurrent_requests: self.0.options().max_concurrent_requests.try_into().unwrap_or(u32::MAX),
            dtype: group.dtype.clone(),
            device: group.device.clone(),
            num_shard: group.size,
            chat: model.tokenizer.has_chat_template(),
        }))
    }
}

impl Service {
    async fn start(&self, request: GenerateRequest) -> Result<(Generation, Writer), Error> {
        let (field, prompt) = match request.input.ok_or_else(|| no_input("text, messages or token_ids"))? {
            generate_request::Input::Text(given) => ("text", Prompt::Encode(text(given))),
            generate_request::Input::Messages(given) => ("messages", Prompt::Encode(chat(given)?)),
            generate_request::Input::TokenIds(given) => ("token_ids", Prompt::Tokens(given.ids)),
        };
        let (stopping, logprobs) = (request.stopping.unwrap_or_default(), request.logprobs.unwrap_or_default());
        if logprobs.alternatives > 0 && !logprobs.output && !logprobs.prompt {
            return Err(Error::invalid("alternatives", "needs `output` or `prompt` to be true"));
        }
        let draft = Draft {
            names: Names { prompt: field, max_tokens: "max_tokens", alternatives: "alternatives" },
            truncate: None,
            sampling: sampling(request.sampling.unwrap_or_default()),
            stopping: Stopping {
                max_tokens: stopping.max_tokens.map(i64::from),
                ignore_eos: stopping.ignore_eos,
                text: TextRules { stop: stopping.stop, ..TextRules::default() },
                ..Stopping::default()
            },
            scoring: Scoring {
                output: if logprobs.output { LogprobKind::Raw } else { LogprobKind::None },
                prompt: logprobs.prompt,
                alternatives: Some(logprobs.alternatives.into()),
            },
        };
        let (generation, context) = self.0.generate(Some(&request.model), prompt, draft).await?;
        Ok((generation, Writer { context, logprobs }))
    }
}

fn no_input(choices: &str) -> Error {
    Error::invalid("input", format!("is required: give {choices}"))
}

fn text(text: String) -> Input {
    Input::Text { text, add_special_tokens: true }
}

fn chat(given: v1::Messages) -> Result<Input, Error> {
    let messages = required("messages", Some(given.messages).filter(|messages| !messages.is_empty()))?;
    let messages = messages.into_iter().enumerate().map(|(index, v1::Message { role, content })| match role.as_str() {
        "system" | "user" | "assistant" => Ok(serde_json::json!({ "role": role, "content": content })),
        _ => Err(Error::invalid(
            format!("messages[{index}].role"),
            format!("is {role:.40}, but must be system, user or assistant"),
        )),
    });
    Ok(Input::Chat(Chat::new(messages.collect::<Result<_, _>>()?)))
}

fn sampling(given: v1::Sampling) -> Sampling {
    Sampling {
        temperature: given.temperature.map(f64::from),
        top_k: given.top_k.map(i64::from),
        top_p: given.top_p.map(f64::from),
        min_p: given.min_p.map(f64::from),
        repetition_penalty: given.repetition_penalty.map(f64::from),
        frequency_penalty: given.frequency_penalty.map(f64::from),
        presence_penalty: given.presence_penalty.map(f64::from),
        logit_bias: given.logit_bias.into_iter().map(|(id, bias)| (id, bias.into())).collect(),
        seed: given.seed,
        ..Sampling::default()
    }
}

struct Writer {
    context: Context,
    /// `prompt` is cleared once the prompt has been sent.
    logprobs: v1::Logprobs,
}

impl Writer {
    fn response(&mut self, chunk: Chunk) -> GenerateResponse {
        let with_prompt = std::mem::take(&mut self.logprobs.prompt);
        let prompt = if with_prompt { self.context.scored_prompt(chunk.prompt_scores) } else { Vec::new() };
        GenerateResponse {
            text: chunk.text,
            tokens: chunk.tokens.into_iter().map(|token| self.token(token, self.logprobs.output)).collect(),
            prompt_tokens: prompt.into_iter().enumerate().map(|(index, token)| self.token(token, index > 0)).collect(),
            finish: chunk.finish.map(finish),
        }
    }

    fn token(&self, token: Token, scored: bool) -> v1::Token {
        let tokenizer = &self.context.tokenizer;
        let plain = |id, text, logprob| v1::Token {
            id,
            text,
            logprob,
            special: tokenizer.is_special(id),
            alternatives: vec![],
        };
        let alternatives = token.alternatives.iter().filter(|_| scored);
        let alternatives =
            alternatives.map(|other| plain(other.id, tokenizer.token_text(other.id), Some(other.logprob)));
        v1::Token {
            alternatives: alternatives.collect(),
            ..plain(token.id, token.text, scored.then_some(token.logprob))
        }
    }
}

fn finish(finish: Finish) -> v1::Finish {
    let reason = match finish.reason {
        Reason::Length => FinishReason::Length,
        Reason::EndToken => FinishReason::EndToken,
        Reason::StopString => FinishReason::StopString,
    };
    v1::Finish {
        reason: reason.into(),
        prompt_tokens: finish.prompt_tokens as u32,
        generated_tokens: finish.generated_tokens as u32,
        cached_tokens: finish.cached_tokens as u32,
        seed: finish.seed,
    }
}

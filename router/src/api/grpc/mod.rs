//! The gRPC API, `shardfleet.v1`, with the standard health and reflection services.

mod context;
mod deadline;
mod encode;
mod image;
mod lifecycle;
mod request;
mod writer;

use std::{convert::Infallible, sync::Arc};

use context::context_of;
use deadline::Deadline;
use futures_util::{StreamExt, stream::BoxStream};
use prost::Message;
use shardfleet_proto::v1::{
    self, DetokenizeRequest, DetokenizeResponse, FleetRequest, FleetResponse, GenerateRequest, GenerateResponse,
    InfoRequest, InfoResponse, TokenizeRequest, TokenizeResponse,
    encoding_server::{self, EncodingServer},
    image_generation_server::{self, ImageGenerationServer},
    models_server::ModelsServer,
    text_generation_server::{SERVICE_NAME, TextGeneration, TextGenerationServer},
    tokenize_request,
};
use tonic::{Code, Request, Response, Status, service::Routes};
use tonic_health::{ServingStatus, server::HealthReporter};
use writer::Writer;

use super::{AppState, VERSION, admin::fleet::Fleet, http::reply, intake::resumable};
use crate::{
    catalog::Catalog,
    cluster::Cluster,
    context::{RequestContext, Resumable},
    error::Error,
    tasks::{
        Tasks,
        generate::{self, Generation},
        tokenize,
    },
};

/// Of a request for health or reflection, which holds one name and does not count among the bytes in flight.
const MAX_PROBE_BYTES: usize = 4 << 10;

pub(super) fn routes(app: AppState) -> (axum::Router, HealthReporter) {
    let (reporter, health) = tonic_health::server::health_reporter();
    let reflection = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(v1::DESCRIPTORS)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
    };
    let limit = app.payload_limit.0;
    let generation = Service { tasks: app.tasks.clone(), cluster: app.cluster.clone() };
    let routes = Routes::new(TextGenerationServer::new(generation).max_decoding_message_size(limit))
        .add_service(EncodingServer::new(encode::Service(app.tasks.clone())).max_decoding_message_size(limit))
        .add_service(ImageGenerationServer::new(image::Service(app.tasks.clone())).max_decoding_message_size(limit))
        .add_service(ModelsServer::new(lifecycle::Service(app)).max_decoding_message_size(limit))
        .add_service(health.max_decoding_message_size(MAX_PROBE_BYTES))
        .add_service(
            reflection().build_v1().expect("the descriptors are built in").max_decoding_message_size(MAX_PROBE_BYTES),
        )
        .add_service(
            reflection()
                .build_v1alpha()
                .expect("the descriptors are built in")
                .max_decoding_message_size(MAX_PROBE_BYTES),
        );
    (routes.into_axum_router(), reporter)
}

/// Makes gRPC health say what `/health` says, for the whole server and for each service that runs a model.
pub(crate) async fn keep_health_true(catalog: &Catalog, reporter: HealthReporter) -> Infallible {
    let (mut reported, mut changes) = (None, catalog.changes.subscribe());
    loop {
        let status = if catalog.health().is_ok() { ServingStatus::Serving } else { ServingStatus::NotServing };
        if reported.replace(status) != Some(status) {
            for service in ["", SERVICE_NAME, encoding_server::SERVICE_NAME, image_generation_server::SERVICE_NAME] {
                reporter.set_service_status(service, status).await;
            }
        }
        // The sender lives in the catalog, so waiting cannot fail.
        _ = changes.changed().await;
    }
}

impl From<Error> for Status {
    fn from(error: Error) -> Self {
        let code = match error {
            Error::Malformed(_) | Error::Invalid { .. } | Error::ContextLength { .. } | Error::Template(_) => {
                Code::InvalidArgument
            }
            Error::TooLarge(_) => Code::OutOfRange,
            Error::UnknownModel { .. } => Code::NotFound,
            Error::Overloaded(_) | Error::RateLimited(_) => Code::ResourceExhausted,
            Error::Unavailable(_) => Code::Unavailable,
            Error::Failed(_) => Code::Internal,
        };
        // A status travels in a header, and clients refuse long ones.
        Self::new(code, error.to_string().chars().take(2000).collect::<String>())
    }
}

struct Service {
    tasks: Arc<Tasks>,
    cluster: Arc<Cluster>,
}

#[tonic::async_trait]
impl TextGeneration for Service {
    type GenerateStreamStream = BoxStream<'static, Result<GenerateResponse, Status>>;

    async fn generate(&self, request: Request<GenerateRequest>) -> Result<Response<GenerateResponse>, Status> {
        let (deadline, context) = (Deadline::of(&request), context_of(&request)?);
        let (generation, writer) = deadline.bound(self.start(context.clone(), request, false)).await??;
        let wholes = deadline.bound(generation.collect()).await??;
        let bytes = generate::rendered_bytes(&wholes, true);
        let render = move || {
            let mut choices = wholes.into_iter().map(|(chunk, _)| writer.response(chunk));
            let first = choices.next().expect("there is a choice");
            GenerateResponse { other_choices: choices.collect(), ..first }
        };
        Ok(Response::new(reply::render(&context, bytes, render).await))
    }

    async fn generate_stream(
        &self,
        request: Request<GenerateRequest>,
    ) -> Result<Response<Self::GenerateStreamStream>, Status> {
        let (deadline, context) = (Deadline::of(&request), context_of(&request)?);
        let started = deadline.bound(self.start(context, request, true)).await??;
        let stream = futures_util::stream::try_unfold(started, move |(mut generation, writer)| async move {
            while let Some(chunk) = deadline.bound(generation.next()).await?.transpose()? {
                if let Some(resume_token) = generation.resumption().map_or(Some(String::new()), |it| it.token(0)) {
                    return Ok(Some((
                        GenerateResponse { resume_token, ..writer.response(chunk) },
                        (generation, writer),
                    )));
                }
            }
            Ok(None)
        });
        Ok(Response::new(stream.boxed()))
    }

    async fn tokenize(&self, request: Request<TokenizeRequest>) -> Result<Response<TokenizeResponse>, Status> {
        let (deadline, context, request) = (Deadline::of(&request), context_of(&request)?, request.into_inner());
        let (field, prompt) = match request.input.ok_or_else(|| request::no_input("text or messages"))? {
            tokenize_request::Input::Text(given) => ("text", request::text(given, request.add_special_tokens)),
            tokenize_request::Input::Messages(given) => ("messages", request::conversation(given)?),
        };
        let tokenized =
            tokenize::tokenize(&self.tasks, &context, Some(&request.model), field, prompt, request.return_spans);
        let tokenized = deadline.bound(tokenized).await??;
        let spans = tokenized.spans.iter().map(|span| v1::Span { start: span.start as u32, stop: span.end as u32 });
        let rendered = if field == "messages" { tokenized.text } else { String::new() };
        Ok(Response::new(TokenizeResponse { ids: tokenized.ids, rendered, spans: spans.collect() }))
    }

    async fn detokenize(&self, request: Request<DetokenizeRequest>) -> Result<Response<DetokenizeResponse>, Status> {
        let (deadline, context, request) = (Deadline::of(&request), context_of(&request)?, request.into_inner());
        let text = tokenize::detokenize(
            &self.tasks,
            &context,
            Some(&request.model),
            "ids",
            request.ids,
            request.skip_special_tokens,
        );
        Ok(Response::new(DetokenizeResponse { text: deadline.bound(text).await?? }))
    }

    async fn fleet(&self, _: Request<FleetRequest>) -> Result<Response<FleetResponse>, Status> {
        Ok(Response::new(Fleet::of(&self.tasks.catalog, &self.cluster).into()))
    }

    async fn info(&self, request: Request<InfoRequest>) -> Result<Response<InfoResponse>, Status> {
        let model = self.tasks.catalog.find(Some(&request.get_ref().model), &context_of(&request)?.record)?;
        let group = model.group()?;
        Ok(Response::new(InfoResponse {
            model: model.key.name.clone(),
            revision: model.key.revision.clone().unwrap_or_default(),
            version: VERSION.into(),
            max_input_tokens: group.max_input_tokens,
            max_total_tokens: group.max_total_tokens,
            max_batch_prefill_tokens: group.max_batch_prefill_tokens,
            max_batch_total_tokens: group.num_blocks * group.block_size,
            max_concurrent_requests: self.tasks.admission.max_concurrent_requests().try_into().unwrap_or(u32::MAX),
            dtype: group.dtype.clone(),
            device: group.device.clone(),
            num_shard: group.size,
            chat: model.tokenizer.has_chat_template(),
            task: model.task.purpose().name().into(),
        }))
    }
}

impl Service {
    async fn start(
        &self,
        mut context: RequestContext,
        request: Request<GenerateRequest>,
        streamed: bool,
    ) -> Result<(Generation, Writer), Error> {
        let (metadata, _, mut request) = request.into_parts();
        let token = Some(std::mem::take(&mut request.resume_token)).filter(|token| !token.is_empty());
        if std::mem::take(&mut request.resumable) || token.is_some() || resumable::is_asked_for(metadata.as_ref())? {
            let parts: [&[u8]; 2] = [&[streamed.into()], &request.encode_to_vec()];
            context.resumable = Some(Arc::new(Resumable::new("resume_token", &parts, token)));
        }
        let model = std::mem::take(&mut request.model);
        let (logprobs, with_prompt) = (request.logprobs.unwrap_or_default(), request.return_prompt_tokens);
        let (prompts, params) = request::translate(request, streamed)?;
        let (generation, info) = generate::start(&self.tasks, &context, Some(&model), prompts, params).await?;
        Ok((generation, Writer { info, logprobs, with_prompt: with_prompt || logprobs.prompt }))
    }
}

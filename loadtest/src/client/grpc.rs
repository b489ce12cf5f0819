//! shardfleet's own `TextGeneration` service.

use anyhow::{Context, anyhow};
use shardfleet_proto::v1::{
    GenerateRequest, Message, Messages, Sampling, Stopping, generate_request::Input,
    text_generation_client::TextGenerationClient,
};
use tonic::{
    metadata::AsciiMetadataValue,
    transport::{Channel, Endpoint},
};

use super::{CONNECT_TIMEOUT, ClientOptions};
use crate::{
    prompts::{self, Request},
    resume::ResumingStream,
    trace::{Recorder, Usage},
};

pub struct GrpcClient {
    client: TextGenerationClient<Channel>,
    model: String,
    resumable: bool,
    authorization: Option<AsciiMetadataValue>,
}

impl GrpcClient {
    pub async fn connect(base: &str, options: &ClientOptions) -> anyhow::Result<Self> {
        let authorization = options.api_key.as_ref().map(|key| format!("Bearer {key}").parse());
        let channel = Endpoint::new(base.to_owned())?.connect_timeout(CONNECT_TIMEOUT).connect().await?;
        Ok(Self {
            client: TextGenerationClient::new(channel),
            model: options.model.clone().unwrap_or_default(),
            resumable: options.resume,
            authorization: authorization.transpose().context("--api-key is not printable")?,
        })
    }

    pub async fn stream(&self, request: &Request, recorder: &mut Recorder) -> anyhow::Result<()> {
        let max_tokens = Some(request.output_tokens.try_into()?);
        let input = match &request.input {
            prompts::Input::Words(prompt) => Input::Text(prompt.clone()),
            prompts::Input::Chat(messages) => {
                let message = |message: &prompts::Message| Message {
                    role: message.role.into(),
                    content: message.content.clone(),
                    ..Message::default()
                };
                Input::Messages(Messages { messages: messages.iter().map(message).collect(), ..Messages::default() })
            }
        };
        let is_chat = matches!(input, Input::Messages(_));
        let request = GenerateRequest {
            model: self.model.clone(),
            input: Some(input),
            sampling: Some(Sampling { temperature: Some(0.0), ..Sampling::default() }),
            stopping: Some(Stopping { max_tokens, ignore_eos: true, ..Stopping::default() }),
            resumable: self.resumable,
            ..GenerateRequest::default()
        };
        let mut stream = ResumingStream::new(request, |request| {
            let (mut client, mut call) = (self.client.clone(), tonic::Request::new(request));
            if let Some(value) = &self.authorization {
                call.metadata_mut().insert("authorization", value.clone());
            }
            async move { client.generate_stream(call).await }
        });
        while let Some(piece) = stream.message().await.map_err(describe)? {
            recorder.arrived(piece.tokens.len());
            if is_chat {
                recorder.text += &piece.text;
            }
            if let Some(finish) = piece.finish {
                recorder.usage = Some(Usage {
                    input_tokens: finish.prompt_tokens as usize,
                    output_tokens: finish.generated_tokens as usize,
                    cached_tokens: finish.cached_tokens as usize,
                });
            }
        }
        recorder.was_resumed = stream.was_resumed;
        Ok(())
    }
}

/// A status prints its metadata too, which would keep equal failures from being counted together.
fn describe(status: tonic::Status) -> anyhow::Error {
    anyhow!("gRPC {:?}: {}", status.code(), status.message())
}

//! Sends one request over either protocol: a greedy, streamed completion, texts for an encoder, or an image.

mod encoder;
mod grpc;
mod http;
mod images;

use std::time::Duration;

use anyhow::{Context, anyhow, bail};
use tokio::sync::oneshot;

use crate::{
    prompts::{ImageShape, Request, Task, Texts},
    trace::{Recorder, Trace},
};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

/// How to talk to a server.
pub struct ClientOptions {
    pub grpc: bool,
    /// Whether to ask for streams that can be resumed.
    pub resume: bool,
    /// `None` asks for the server's first.
    pub model: Option<String>,
    /// `None` takes the task that the server lists.
    pub task: Option<Task>,
    pub api_key: Option<String>,
    /// For one whole request.
    pub timeout: Duration,
}

enum Protocol {
    Http(http::HttpClient),
    Grpc(grpc::GrpcClient),
}

pub struct Client {
    protocol: Protocol,
    timeout: Duration,
    /// Absent if it was not given and the server lists none.
    pub model: Option<String>,
    pub task: Task,
}

impl Client {
    pub async fn connect(base: &str, options: ClientOptions) -> anyhow::Result<Self> {
        let connecting = async {
            if options.grpc {
                let protocol = Protocol::Grpc(grpc::GrpcClient::connect(base, &options).await?);
                return anyhow::Ok((protocol, options.model.clone(), options.task));
            }
            let (client, listed_task) = http::HttpClient::connect(base, &options).await?;
            let model = client.model.clone();
            Ok((Protocol::Http(client), model, options.task.or(listed_task)))
        };
        let advice = || format!("cannot use {base}: start a server there, or give --url");
        let (protocol, model, task) = connecting.await.with_context(advice)?;
        Ok(Self { protocol, timeout: options.timeout, model, task: task.unwrap_or(Task::Generate) })
    }

    /// Streams a reply to its end, and gives its text too if it is a chat's.
    /// `on_first_token` is dropped unsent if the request fails before that token.
    pub async fn complete(
        &self,
        request: &Request,
        on_first_token: Option<oneshot::Sender<()>>,
    ) -> anyhow::Result<(Trace, String)> {
        let mut recorder = Recorder::start(on_first_token);
        match &self.protocol {
            Protocol::Http(client) => self.in_time(client.stream(request, &mut recorder)).await?,
            Protocol::Grpc(client) => self.in_time(client.stream(request, &mut recorder)).await?,
        }
        let text = std::mem::take(&mut recorder.text);
        Ok((recorder.finish(request)?, text))
    }

    pub async fn encode(&self, texts: &Texts) -> anyhow::Result<Trace> {
        let Protocol::Http(client) = &self.protocol else { bail!("encoders are driven over HTTP: leave out --grpc") };
        self.in_time(encoder::encode(client, self.task, texts)).await
    }

    pub async fn draw(&self, prompt: &str, shape: ImageShape) -> anyhow::Result<Trace> {
        let Protocol::Http(client) = &self.protocol else { bail!("images are asked for over HTTP: leave out --grpc") };
        self.in_time(images::draw(client, prompt, shape)).await
    }

    async fn in_time<T>(&self, request: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
        let late = |_| anyhow!("no whole reply within {} s (--timeout)", self.timeout.as_secs());
        tokio::time::timeout(self.timeout, request).await.map_err(late)?
    }
}

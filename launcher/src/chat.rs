//! `shardfleet chat`: a conversation in the terminal, over gRPC.

use std::{
    io::{IsTerminal, Write, stdout},
    pin::pin,
};

use anyhow::{Result, anyhow, bail};
use clap::Args;
use shardfleet_proto::{
    transport::root_cause,
    v1::{
        GenerateRequest, InfoRequest, Message, Messages, Sampling, Stopping, generate_request::Input,
        text_generation_client::TextGenerationClient,
    },
};
use tokio::{
    io::{AsyncBufReadExt, BufReader},
    signal::ctrl_c,
};
use tonic::{
    Code, Request, Status,
    metadata::AsciiMetadataValue,
    service::{Interceptor, interceptor::InterceptedService},
    transport::{Channel, Endpoint},
};

const HELP: &str = "/clear starts again, Ctrl-C stops a reply, and Ctrl-D leaves.";

type Client = TextGenerationClient<InterceptedService<Channel, Authorization>>;

struct Authorization(Option<AsciiMetadataValue>);

impl Interceptor for Authorization {
    fn call(&mut self, mut request: Request<()>) -> Result<Request<()>, Status> {
        if let Some(value) = &self.0 {
            request.metadata_mut().insert("authorization", value.clone());
        }
        Ok(request)
    }
}

#[derive(Args)]
pub struct ChatArgs {
    /// The server
    #[arg(long, default_value = "http://127.0.0.1:3000")]
    url: String,
    /// The server's API key, if it has one
    #[arg(long, env = "API_KEY", hide_env_values = true, value_name = "KEY")]
    api_key: Option<String>,
    /// The served name [default: the server's first model]
    #[arg(long)]
    model: Option<String>,
    /// A system message to start with
    #[arg(long)]
    system: Option<String>,
    /// 0 is greedy
    #[arg(long, default_value = "0.7")]
    temperature: f32,
    /// The longest reply [default: until the context is full]
    #[arg(long, value_name = "TOKENS")]
    max_tokens: Option<u32>,
}

pub async fn run(args: ChatArgs) -> Result<()> {
    let url = if args.url.contains("://") { args.url.clone() } else { format!("http://{}", args.url) };
    let unreachable = |e| anyhow!("cannot reach {url} ({}): start `shardfleet serve`, or set --url", root_cause(&e));
    if url.starts_with("https://") {
        bail!("`chat` does not speak TLS: use an OpenAI client, or a server without --tls-cert");
    }
    let key = args.api_key.as_ref().map(|key| format!("Bearer {}", key.trim()).parse()).transpose();
    let key = Authorization(key.map_err(|_| anyhow!("--api-key must be printable ASCII"))?);
    let channel = Endpoint::new(url.clone()).map_err(unreachable)?.connect().await.map_err(unreachable)?;
    let mut client = TextGenerationClient::with_interceptor(channel, key);
    let info = client.info(InfoRequest { model: args.model.clone().unwrap_or_default() }).await;
    let refused = |status: Status| match status.code() {
        Code::Unimplemented => anyhow!("{url} is not a shardfleet router: give --url the address that `serve` printed"),
        _ => anyhow!("{}", status.message()),
    };
    let model = info.map_err(refused)?.into_inner().model;
    let interactive = std::io::stdin().is_terminal();
    if interactive {
        eprintln!("Chatting with {model}. {HELP}");
    }

    let opening = Vec::from_iter(args.system.clone().map(|content| message("system", content)));
    let (mut messages, mut lines) = (opening.clone(), BufReader::new(tokio::io::stdin()).lines());
    loop {
        if interactive {
            eprint!("\n> ");
        }
        let line = tokio::select! {
            line = lines.next_line() => line?,
            _ = ctrl_c() => None,
        };
        let Some(line) = line else { return Ok(()) };
        match line.trim() {
            "" => {}
            "/help" => eprintln!("{HELP}"),
            "/clear" => messages.clone_from(&opening),
            _ => {
                messages.push(message("user", line));
                match reply(&mut client, &args, &model, &messages).await {
                    Ok(content) => messages.push(message("assistant", content)),
                    Err(status) if interactive && status.code() != Code::Cancelled => {
                        eprintln!("error: {}", status.message());
                        messages.pop();
                    }
                    Err(status) => bail!("{}", status.message()),
                }
            }
        }
    }
}

fn message(role: &str, content: String) -> Message {
    Message { role: role.to_owned(), content, ..Message::default() }
}

/// Prints the reply as it comes, and returns it.
async fn reply(client: &mut Client, args: &ChatArgs, model: &str, messages: &[Message]) -> Result<String, Status> {
    let request = GenerateRequest {
        model: model.to_owned(),
        input: Some(Input::Messages(Messages { messages: messages.to_vec(), ..Messages::default() })),
        sampling: Some(Sampling { temperature: Some(args.temperature), ..Sampling::default() }),
        stopping: Some(Stopping { max_tokens: args.max_tokens, ..Stopping::default() }),
        ..GenerateRequest::default()
    };
    let (mut pieces, mut content) = (client.generate_stream(request).await?.into_inner(), String::new());
    let mut interrupted = pin!(ctrl_c());
    while let Some(piece) = tokio::select! {
        piece = pieces.message() => piece?,
        _ = &mut interrupted => None,
    } {
        // Shown, since a silent model looks stuck, but no part of the conversation.
        show(&piece.reasoning)?;
        show(&piece.text)?;
        content += &piece.text;
    }
    show("\n")?;
    Ok(content)
}

/// A model's text must not be able to drive the terminal.
fn show(text: &str) -> Result<(), Status> {
    let text = text.replace(|c: char| c.is_control() && !matches!(c, '\n' | '\t'), "");
    stdout().write_all(text.as_bytes()).and_then(|()| stdout().flush()).map_err(|e| Status::cancelled(e.to_string()))
}

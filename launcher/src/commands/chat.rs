//! `shardfleet chat`: a conversation in the terminal, over gRPC.

use std::{
    io::{IsTerminal, Write, stdout},
    pin::pin,
};

use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use shardfleet_loadtest::ResumingStream;
use shardfleet_proto::v1::{
    FleetRequest, GenerateRequest, InfoRequest, Message, Messages, Picture, Sampling, Stopping,
    generate_request::Input, picture::Source, text_generation_client::TextGenerationClient,
};
use tokio::{
    io::{AsyncBufReadExt, BufReader},
    signal::ctrl_c,
};
use tonic::{Code, Status};

use super::client;

const HELP: &str =
    "/image FILE adds a picture to your next line, /clear starts again, Ctrl-C stops a reply, and Ctrl-D leaves.";

type Client = TextGenerationClient<client::Connection>;

#[derive(Args)]
pub struct ChatArgs {
    /// The server
    #[arg(long, default_value = "http://127.0.0.1:3000")]
    url: String,
    /// The server's API key, if it has one
    #[arg(long, env = "API_KEY", hide_env_values = true, value_name = "KEY")]
    api_key: Option<String>,
    /// The served name [default: the server's first model that generates]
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
    let mut client = TextGenerationClient::new(client::connect(&args.url, args.api_key.as_deref()).await?);
    let info = client.info(InfoRequest { model: args.model.clone().unwrap_or_default() }).await;
    let refused = |status| client::refusal(&args.url, &status);
    let mut model = info.map_err(refused)?.into_inner().model;
    if args.model.is_none() {
        let served = client.fleet(FleetRequest {}).await.map_err(refused)?.into_inner().models;
        model = served.into_iter().find(|each| each.task == "generate").map_or(model, |each| each.name);
    }
    let interactive = std::io::stdin().is_terminal();
    if interactive {
        eprintln!("Chatting with {model}. {HELP}");
    }

    let opening = Vec::from_iter(args.system.clone().map(|content| message("system", content)));
    let (mut messages, mut lines) = (opening.clone(), BufReader::new(tokio::io::stdin()).lines());
    let mut pictures = Vec::new();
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
            "/clear" => (messages, pictures) = (opening.clone(), Vec::new()),
            command if command.split_whitespace().next() == Some("/image") => match picture(&command["/image".len()..])
            {
                Ok(picture) => pictures.push(picture),
                Err(error) if interactive => eprintln!("error: {error:#}"),
                Err(error) => return Err(error),
            },
            _ => {
                messages.push(Message { pictures: std::mem::take(&mut pictures), ..message("user", line) });
                match reply(&client, &args, &model, &messages).await {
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

/// A file or a URL, which a terminal may have put in quotes.
fn picture(given: &str) -> Result<Picture> {
    let place = given.trim().trim_matches(['"', '\'']);
    ensure!(!place.is_empty(), "give a file or a URL, as in /image photo.jpg");
    let source = match ["http://", "https://", "data:"].iter().any(|scheme| place.starts_with(scheme)) {
        true => Source::Url(place.into()),
        false => {
            // A file that is dragged into a terminal has its spaces escaped.
            let path = place.replace("\\ ", " ");
            let at_home = path.strip_prefix("~/").and_then(|rest| Some(std::env::home_dir()?.join(rest)));
            let file = std::fs::read(at_home.unwrap_or_else(|| path.into()));
            Source::Data(file.with_context(|| format!("cannot read {place:?}"))?)
        }
    };
    Ok(Picture { source: Some(source), offset: 0 })
}

/// Prints the reply as it comes, and returns it.
async fn reply(client: &Client, args: &ChatArgs, model: &str, messages: &[Message]) -> Result<String, Status> {
    let request = GenerateRequest {
        model: model.to_owned(),
        input: Some(Input::Messages(Messages { messages: messages.to_vec(), ..Messages::default() })),
        sampling: Some(Sampling { temperature: Some(args.temperature), ..Sampling::default() }),
        stopping: Some(Stopping { max_tokens: args.max_tokens, ..Stopping::default() }),
        resumable: true,
        ..GenerateRequest::default()
    };
    let call = |request| {
        let mut client = client.clone();
        async move { client.generate_stream(request).await }
    };
    let (mut pieces, mut content) = (ResumingStream::new(request, call), String::new());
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

fn show(text: &str) -> Result<(), Status> {
    let text = client::printable(text);
    stdout().write_all(text.as_bytes()).and_then(|()| stdout().flush()).map_err(|e| Status::cancelled(e.to_string()))
}

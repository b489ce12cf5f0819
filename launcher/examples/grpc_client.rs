//! Streams an answer over gRPC, confined to a JSON schema.
//!
//! Start a server, then: `cargo run --example grpc_client -- http://127.0.0.1:3000 "What is the capital of France?"`

use std::{io::Write, time::Duration};

use anyhow::Context;
use shardfleet_proto::v1::{
    Constraint, GenerateRequest, Message, Messages, Sampling, Stopping, constraint::Kind, generate_request::Input,
    text_generation_client::TextGenerationClient,
};

const SCHEMA: &str = r#"{
    "type": "object",
    "properties": {"answer": {"type": "string", "maxLength": 80}},
    "required": ["answer"],
    "additionalProperties": false
}"#;

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let mut args = std::env::args().skip(1);
    let (url, question) = args.next().zip(args.next()).context("give a server's URL and a question")?;
    let mut client = TextGenerationClient::new(tonic::transport::Endpoint::new(url)?.connect().await?);

    let messages = vec![Message { role: "user".into(), content: question, ..Message::default() }];
    let mut request = tonic::Request::new(GenerateRequest {
        input: Some(Input::Messages(Messages { messages, ..Messages::default() })),
        sampling: Some(Sampling { temperature: Some(0.0), ..Sampling::default() }),
        stopping: Some(Stopping { max_tokens: Some(128), ..Stopping::default() }),
        constraint: Some(Constraint { kind: Some(Kind::JsonSchema(SCHEMA.into())) }),
        ..GenerateRequest::default()
    });
    request.set_timeout(Duration::from_secs(60));
    if let Ok(key) = std::env::var("API_KEY") {
        request.metadata_mut().insert("authorization", format!("Bearer {key}").parse()?);
    }

    let mut pieces = client.generate_stream(request).await?.into_inner();
    while let Some(piece) = pieces.message().await? {
        print!("{}", piece.text);
        std::io::stdout().flush()?;
        if let Some(finish) = piece.finish {
            println!("\n{} tokens, {:?}", finish.generated_tokens, finish.reason());
        }
    }
    Ok(())
}

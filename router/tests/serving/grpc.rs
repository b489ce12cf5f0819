//! The gRPC API, on the same port as HTTP.

use futures_util::{StreamExt, TryStreamExt, stream};
use serde_json::json;
use shardfleet_proto::v1::{generate_request::Input, text_generation_client::TextGenerationClient, *};
use tonic::{Code, transport::Channel};
use tonic_health::pb::{HealthCheckRequest, health_check_response::ServingStatus, health_client::HealthClient};

use crate::Server;

async fn channel(server: &Server) -> Channel {
    Channel::from_shared(format!("http://{}", server.address)).unwrap().connect().await.unwrap()
}

fn request(text: &str) -> GenerateRequest {
    GenerateRequest { input: Some(Input::Text(text.into())), ..Default::default() }
}

#[tokio::test]
async fn a_stream_joins_to_the_unary_reply() {
    let server = Server::ready(1).await;
    let mut client = TextGenerationClient::new(channel(&server).await);
    let messages = Messages {
        messages: vec![Message { role: "user".into(), content: "say:猫 a".into(), ..Default::default() }],
        ..Default::default()
    };
    let request = GenerateRequest {
        input: Some(Input::Messages(messages.clone())),
        sampling: Some(Sampling { seed: Some(3), ..Default::default() }),
        logprobs: Some(Logprobs { output: true, prompt: true, alternatives: 2, processed: false }),
        ..Default::default()
    };
    let whole = client.generate(request.clone()).await.unwrap().into_inner();
    assert_eq!((whole.text.as_str(), whole.finish.unwrap().reason()), ("猫 a", FinishReason::EndToken));
    assert_eq!((whole.prompt_tokens[0].logprob, whole.prompt_tokens[1].logprob), (None, Some(-1.0)));
    assert_eq!(whole.tokens[0].alternatives.len(), 2);

    let pieces: Vec<_> = client.generate_stream(request).await.unwrap().into_inner().try_collect().await.unwrap();
    let joined = GenerateResponse {
        text: pieces.iter().map(|piece| piece.text.as_str()).collect(),
        tokens: pieces.iter().flat_map(|piece| piece.tokens.clone()).collect(),
        prompt_tokens: pieces[0].prompt_tokens.clone(),
        finish: pieces.last().unwrap().finish,
        ..Default::default()
    };
    assert_eq!(joined, whole);

    let tokenize = TokenizeRequest {
        model: "fake".into(),
        input: Some(tokenize_request::Input::Messages(messages)),
        ..Default::default()
    };
    let ids = client.tokenize(tokenize).await.unwrap().into_inner().ids;
    assert_eq!(ids, whole.prompt_tokens.iter().map(|token| token.id).collect::<Vec<_>>());
    assert!(client.info(InfoRequest::default()).await.unwrap().into_inner().chat);
}

#[tokio::test]
async fn refusals_have_their_status_codes() {
    let server = Server::ready(1).await;
    let mut client = TextGenerationClient::new(channel(&server).await);
    let not_a_number = Some(Sampling { temperature: Some(f32::NAN), ..Default::default() });
    for (request, code) in [
        (GenerateRequest::default(), Code::InvalidArgument),
        (GenerateRequest { sampling: not_a_number, ..request("a") }, Code::InvalidArgument),
        (GenerateRequest { model: "gpt".into(), ..request("a") }, Code::NotFound),
    ] {
        assert_eq!(client.generate_stream(request).await.unwrap_err().code(), code);
    }
}

#[tokio::test]
async fn a_cancelled_call_frees_its_work() {
    let server = Server::ready(1).await;
    server.shards.stall_at(8);
    let mut client = TextGenerationClient::new(channel(&server).await);
    let stream = client.generate_stream(request("hello")).await.unwrap();
    server.until(json!({"running": 1})).await;
    drop(stream);
    server.until(json!({"running": 0, "kv_blocks_used": 0})).await;
}

#[tokio::test]
async fn the_server_itself_ends_a_call_at_its_deadline() {
    let server = Server::ready(1).await;
    server.shards.stall_at(8);
    let mut client = TextGenerationClient::new(channel(&server).await);
    // tonic's client times only the wait for a reply's headers, so it never cancels this stream.
    let mut call = tonic::Request::new(request("hello"));
    call.set_timeout(std::time::Duration::from_secs(2));
    let pieces: Result<Vec<_>, _> = client.generate_stream(call).await.unwrap().into_inner().try_collect().await;
    assert_eq!(pieces.unwrap_err().code(), Code::DeadlineExceeded);
    server.until(json!({"running": 0, "kv_blocks_used": 0})).await;
}

#[tokio::test]
async fn health_follows_the_shards() {
    let server = Server::ready(1).await;
    let check = HealthCheckRequest { service: text_generation_server::SERVICE_NAME.into() };
    let watch = HealthClient::new(channel(&server).await).watch(check).await.unwrap().into_inner();
    let mut statuses = watch.map(|reply| reply.unwrap().status());
    assert_eq!(statuses.next().await, Some(ServingStatus::Serving));
    server.shards.world().up = false;
    server.shards.world().crash();
    assert_eq!(statuses.next().await, Some(ServingStatus::NotServing));
    server.shards.world().up = true;
    assert_eq!(statuses.next().await, Some(ServingStatus::Serving));
}

#[tokio::test]
async fn both_versions_of_reflection_list_the_service() {
    let server = Server::ready(1).await;
    macro_rules! list_services {
        ($version:ident) => {{
            use tonic_reflection::pb::$version::{
                ServerReflectionRequest, server_reflection_client::ServerReflectionClient,
                server_reflection_request::MessageRequest,
            };
            let message_request = Some(MessageRequest::ListServices(String::new()));
            let requests = stream::iter([ServerReflectionRequest { message_request, ..Default::default() }]);
            let mut client = ServerReflectionClient::new(channel(&server).await);
            format!("{:?}", client.server_reflection_info(requests).await.unwrap().into_inner().message().await)
        }};
    }
    for listing in [list_services!(v1), list_services!(v1alpha)] {
        assert!(listing.contains(text_generation_server::SERVICE_NAME), "{listing}");
    }
}

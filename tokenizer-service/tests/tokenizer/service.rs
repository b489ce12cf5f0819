//! The gRPC service and the remote encoder, over loopback.

use serde_json::json;
use shardfleet_proto::{
    tokenizer::{DecodeRequest, tokenizer_client::TokenizerClient},
    transport::{Address, ClusterToken, Credentials, Listener},
};
use shardfleet_tokenizer::{AsyncTokenizer, Chat, Digests, Error, Input, Tokenizer, serve};
use tokio_stream::StreamExt;
use tonic_health::pb::{HealthCheckRequest, health_check_response::ServingStatus, health_client::HealthClient};

use crate::fixtures::{END, assert_error, byte, byte_level, chat, load, text, with_template};

async fn start(address: &str, token: Option<ClusterToken>, tokenizer: Tokenizer) -> Address {
    let listener = Listener::bind(&address.parse().unwrap(), token).await.unwrap();
    let address = listener.address().clone();
    tokio::spawn(serve(listener, "model".into(), tokenizer));
    address
}

#[tokio::test]
async fn remote_results_and_errors_equal_local_ones() {
    let template = "{{ raise_exception('no') if messages[0].role == 'bad' }}{{ [messages, tools, x] | tojson }}";
    let full = Chat {
        tools: Some(vec![json!({"z": 1, "a": 2})]),
        variables: json!({"x": "é"}).as_object().unwrap().clone(),
        ..chat(&[("user", "猫")])
    };
    let inputs =
        [text("a b"), Input::Chat(full), Input::Chat(chat(&[("user", "")])), Input::Chat(chat(&[("bad", "")]))];
    for tokenizer in [with_template(template).unwrap(), load(&byte_level(), &[]).unwrap()] {
        let address = start("127.0.0.1:0", None, tokenizer.clone()).await;
        let remote =
            AsyncTokenizer::remote(&address, &Credentials::default(), "model", with_template("unused").unwrap())
                .unwrap();
        for input in &inputs {
            assert_eq!(format!("{:?}", remote.encode(input.clone()).await), format!("{:?}", tokenizer.encode(input)));
        }
    }
}

#[tokio::test]
async fn a_service_that_is_away_or_refuses_is_unavailable_and_may_come_later() {
    let dir = tempfile::tempdir().unwrap();
    let address = format!("unix:{}/socket", dir.path().display());
    let token: ClusterToken = "secret".parse().unwrap();
    let own = load(&byte_level(), &[]).unwrap();
    let remote = |token: Option<&ClusterToken>, model| {
        AsyncTokenizer::remote(&address.parse().unwrap(), &Credentials::new(token.cloned()), model, own.clone())
            .unwrap()
    };
    let early = remote(Some(&token), "model");
    assert!(matches!(early.encode(text("a")).await, Err(Error::Unavailable(reason)) if reason.contains(&address)));

    start(&address, Some(token.clone()), load(&byte_level(), &[]).unwrap()).await;
    assert_eq!(early.encode(text("a")).await.unwrap().ids, [byte(b'a')]);
    assert_error(remote(None, "model").encode(text("a")).await, &["unavailable", "--cluster-token"]);
    assert_error(remote(Some(&token), "other").encode(text("a")).await, &["unavailable", "\"other\""]);
}

#[tokio::test]
async fn a_caller_tokenizes_by_itself_where_the_service_has_another_tokenizer() {
    let tokenizer = |text: &str, files: &str, template: &str| {
        with_template(text).unwrap().with_digests(Digests { files: files.into(), template: template.into() })
    };
    let address = start("127.0.0.1:0", None, tokenizer("service", "f", "t")).await;
    for (files, template, expected) in
        [("f", "t", "service"), ("f", "", "service"), ("g", "t", "own"), ("f", "u", "own")]
    {
        let remote =
            AsyncTokenizer::remote(&address, &Credentials::default(), "model", tokenizer("own", files, template))
                .unwrap();
        assert_eq!(remote.encode(Input::Chat(chat(&[("user", "")]))).await.unwrap().rendered.unwrap(), expected);
    }
}

#[tokio::test]
async fn it_decodes_whole_and_streamed_and_reports_health() {
    let address = start("127.0.0.1:0", None, load(&byte_level(), &[]).unwrap()).await;
    let connection = address.connect(None).await.unwrap();
    let mut client = TokenizerClient::new(connection.clone());
    let request = |ids| DecodeRequest { model: String::new(), ids, skip_special_tokens: true };

    let long = "猫".repeat(1000);
    let ids = long.bytes().map(byte).chain([END]).collect();
    assert_eq!(client.decode(request(ids)).await.unwrap().into_inner().text, long);

    let requests = [vec![byte(b'a'), byte(0xc3)], vec![END], vec![byte(0xa9), byte(0xc3)]].map(request);
    let replies = client.decode_stream(tokio_stream::iter(requests)).await.unwrap().into_inner();
    assert_eq!(replies.map(|reply| reply.unwrap().text).collect::<Vec<_>>().await, ["a", "", "é", "\u{fffd}"]);

    let health = HealthClient::new(connection).check(HealthCheckRequest::default()).await.unwrap();
    assert_eq!(health.into_inner().status(), ServingStatus::Serving);
}

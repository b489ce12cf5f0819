//! The whole router, from a loopback port to fake shards.

mod chat;
mod engine;
mod grpc;
mod lifecycle;
mod replicas;
mod routes;
mod shards;

use std::{net::SocketAddr, path::Path, time::Duration};

use reqwest::Response;
use serde_json::{Map, Value, json};
use shardfleet_router::{
    GenerationDefaults, KeyLimits, ModelHandle, ModelKey, ModelSpec, ReplicaSpec, RequestLimits, Router, RouterOptions,
    Routing,
};
use shardfleet_tokenizer::{AsyncTokenizer, Tokenizer};
use shards::{END, Shards};
use tempfile::TempDir;
use tokio::{net::TcpListener, task::JoinHandle};

const PATIENCE: Duration = Duration::from_secs(30);
const MAX_REQUESTS: usize = 6;
const PAYLOAD_LIMIT: usize = 100_000;

/// Each byte is a token, and `<end>` is the only special one.
fn byte_tokenizer(dir: &Path) -> Tokenizer {
    let vocab: Map<_, _> = (0..END).map(|byte| (format!("<0x{byte:02X}>"), byte.into())).collect();
    let end = json!({
        "id": END, "content": "<end>", "special": true,
        "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
    });
    let tokenizer = json!({
        "added_tokens": [end],
        "model": {"type": "BPE", "vocab": vocab, "merges": [], "byte_fallback": true},
        "decoder": {"type": "Sequence", "decoders": [{"type": "ByteFallback"}, {"type": "Fuse"}]},
    });
    let template = "{% for m in messages %}{{ m.role }}={{ m.content }}\n{% endfor %}";
    std::fs::write(dir.join("tokenizer.json"), tokenizer.to_string()).unwrap();
    if !dir.join("chat_template.jinja").exists() {
        std::fs::write(dir.join("chat_template.jinja"), template).unwrap();
    }
    Tokenizer::load(dir).unwrap()
}

/// A router and the shards of its model, "fake".
struct Server {
    router: Router,
    model: ModelHandle,
    shards: Shards,
    address: SocketAddr,
    client: reqwest::Client,
    serving: JoinHandle<std::io::Result<()>>,
    dir: TempDir,
}

impl Server {
    async fn ready(size: u32) -> Self {
        Self::ready_with(size, |_| {}).await
    }

    async fn ready_with(size: u32, adjust: impl FnOnce(&mut ReplicaSpec)) -> Self {
        let dir = TempDir::new().unwrap();
        let server = Self::start(Shards::start(dir.path(), size, None).await, dir, adjust).await;
        server.model.ready().await.unwrap();
        server
    }

    async fn start(shards: Shards, dir: TempDir, adjust: impl FnOnce(&mut ReplicaSpec)) -> Self {
        #[allow(deprecated, reason = "reqwest needs some provider, even for plain HTTP")]
        let _ = rustls::crypto::ring::default_provider().install_default();
        let mut replica = ReplicaSpec {
            shards: shards.addresses.iter().rev().cloned().collect(),
            credentials: Default::default(),
            epoch: 1,
            step_timeout: PATIENCE,
            restart_timeout: PATIENCE,
        };
        adjust(&mut replica);
        let router = Router::new(RouterOptions {
            max_picture_bytes: 1 << 30,
            max_concurrent_requests: Some(MAX_REQUESTS),
            payload_limit: PAYLOAD_LIMIT,
            max_bytes_in_flight: 256 << 20,
            limits: RequestLimits::default(),
            key_limits: KeyLimits::default(),
            response_store: shardfleet_router::ResponseStoreLimits { bytes: 1 << 20, age: PATIENCE },
            share_prefix_cache: false,
            max_queue_time: None,
            restart_timeout: replica.restart_timeout,
            routing: Routing::Affinity,
            log_requests: true,
        });
        let tokenizer = byte_tokenizer(dir.path());
        let async_tokenizer = AsyncTokenizer::local(tokenizer.clone());
        let spec = ModelSpec {
            pictures: Default::default(),
            picture_rules: Default::default(),
            key: ModelKey { name: "fake".into(), model_id: "fake".into(), ..ModelKey::default() },
            prompts: Default::default(),
            tokenizer,
            async_tokenizer,
            end_tokens: vec![END],
            defaults: GenerationDefaults::default(),
            aliases: Vec::new(),
            title: None,
            task: Default::default(),
            request_limit: None,
            adapters: Vec::new(),
            open_adapter: None,
        };
        let model = router.add_model(spec);
        model.add_replica(replica, Vec::new());
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        let client = reqwest::Client::builder().no_proxy().timeout(PATIENCE).build().unwrap();
        Self { serving: tokio::spawn(router.clone().serve(listener)), router, model, shards, address, client, dir }
    }

    async fn get(&self, path: &str) -> Response {
        self.client.get(format!("http://{}{path}", self.address)).send().await.unwrap()
    }

    fn request(&self, path: &str) -> reqwest::RequestBuilder {
        self.client.post(format!("http://{}{path}", self.address))
    }

    async fn post(&self, path: &str, body: Value) -> Response {
        self.request(path).json(&body).send().await.unwrap()
    }

    async fn ok(&self, path: &str, body: Value) -> Value {
        let response = self.post(path, body).await;
        let (status, body) = (response.status(), response.json().await.unwrap());
        assert_eq!(status, 200, "{body}");
        body
    }

    /// Starts a seeded completion, and returns once it has been accepted or refused.
    async fn stream(&self, prompt: &str, max_tokens: usize) -> Response {
        self.post("/v1/completions", json!({"prompt": prompt, "max_tokens": max_tokens, "seed": 7, "stream": true}))
            .await
    }

    async fn replica(&self) -> Value {
        self.get("/v1/fleet").await.json::<Value>().await.unwrap()["models"][0]["replicas"][0].take()
    }

    /// Waits until `/v1/fleet` shows all of `expected`.
    async fn until(&self, expected: Value) {
        let expected = expected.as_object().unwrap();
        eventually(async || {
            let replica = self.replica().await;
            expected.iter().all(|(key, value)| replica[key] == *value)
        })
        .await;
    }

    async fn until_served(&self, tokens: u64) {
        eventually(async || self.model.tokens_served() == tokens).await;
    }
}

async fn eventually(condition: impl AsyncFn() -> bool) {
    let poll = async {
        while !condition().await {
            tokio::time::sleep(Duration::from_millis(2)).await;
        }
    };
    tokio::time::timeout(PATIENCE, poll).await.expect("the condition never held");
}

/// A stream's JSON events, and whether `[DONE]` followed them.
async fn events(response: Response) -> (Vec<Value>, bool) {
    assert_eq!(response.status(), 200);
    let text = response.text().await.unwrap();
    let body = text.strip_suffix("data: [DONE]\n\n");
    let lines = body.unwrap_or(&text).lines().filter_map(|line| line.strip_prefix("data: "));
    (lines.map(|line| serde_json::from_str(line).unwrap()).collect(), body.is_some())
}

fn join(events: &[Value], pointer: &str) -> String {
    events.iter().filter_map(|event| event.pointer(pointer)?.as_str()).collect()
}

/// The text of a streamed completion, or the error that ended it.
async fn outcome(response: Response) -> Result<String, String> {
    let (events, done) = events(response).await;
    assert!(done);
    match join(&events, "/error/message") {
        error if error.is_empty() => Ok(join(&events, "/choices/0/text")),
        error => Err(error),
    }
}

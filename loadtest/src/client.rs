//! Sends one greedy, streamed completion over either protocol.

mod grpc;
mod http;

use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use tokio::sync::oneshot;

use crate::{
    BenchArgs,
    prompts::Request,
    trace::{Recorder, Trace},
};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

enum Protocol {
    Http(http::HttpClient),
    Grpc(grpc::GrpcClient),
}

pub struct Client {
    protocol: Protocol,
    timeout: Duration,
}

impl Client {
    pub async fn connect(args: &BenchArgs) -> anyhow::Result<Self> {
        let base = base_url(&args.url)?;
        let protocol = if args.grpc {
            grpc::GrpcClient::connect(base, args).await.map(Protocol::Grpc)
        } else {
            http::HttpClient::connect(base, args).await.map(Protocol::Http)
        };
        let protocol = protocol.with_context(|| format!("cannot use {base}: start a server there, or give --url"))?;
        Ok(Self { protocol, timeout: Duration::from_secs(args.timeout) })
    }

    /// Streams a reply to its end. `on_first_token` is dropped unsent if the request fails before that token.
    pub async fn complete(
        &self,
        request: &Request,
        on_first_token: Option<oneshot::Sender<()>>,
    ) -> anyhow::Result<Trace> {
        let mut recorder = Recorder::start(on_first_token);
        let stream = async {
            match &self.protocol {
                Protocol::Http(client) => client.stream(request, &mut recorder).await,
                Protocol::Grpc(client) => client.stream(request, &mut recorder).await,
            }
        };
        let late = |_| anyhow!("no whole reply within {} s (--timeout)", self.timeout.as_secs());
        tokio::time::timeout(self.timeout, stream).await.map_err(late)??;
        recorder.finish(request)
    }
}

/// OpenAI clients are given a URL that ends in `/v1`, so people pass that here too.
fn base_url(url: &str) -> anyhow::Result<&str> {
    ensure!(url.starts_with("http://") || url.starts_with("https://"), "--url must start with http:// or https://");
    let url = url.trim_end_matches('/');
    Ok(url.strip_suffix("/v1").unwrap_or(url))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn urls_may_name_the_api_prefix() {
        for url in ["http://host:1", "http://host:1/", "http://host:1/v1", "http://host:1/v1/"] {
            assert_eq!(base_url(url).unwrap(), "http://host:1");
        }
        assert!(base_url("host:1").is_err());
    }
}

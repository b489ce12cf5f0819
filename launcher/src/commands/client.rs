//! How the command-line tools reach a running server.

use anyhow::{Error, Result, anyhow, bail};
use shardfleet_proto::transport::root_cause;
use tonic::{
    Code, Request, Status,
    metadata::AsciiMetadataValue,
    service::{Interceptor, interceptor::InterceptedService},
    transport::{Channel, Endpoint},
};

pub type Connection = InterceptedService<Channel, Authorization>;

pub struct Authorization(Option<AsciiMetadataValue>);

impl Interceptor for Authorization {
    fn call(&mut self, mut request: Request<()>) -> Result<Request<()>, Status> {
        if let Some(value) = &self.0 {
            request.metadata_mut().insert("authorization", value.clone());
        }
        Ok(request)
    }
}

pub async fn connect(url: &str, key: Option<&str>) -> Result<Connection> {
    let url = if url.contains("://") { url.to_owned() } else { format!("http://{url}") };
    let unreachable = |e| anyhow!("cannot reach {url} ({}): start `shardfleet serve`, or set --url", root_cause(&e));
    if url.starts_with("https://") {
        bail!("this command does not speak TLS: use an HTTP client, or a server without --tls-cert");
    }
    let key = key.map(|key| format!("Bearer {}", key.trim()).parse()).transpose();
    let key = Authorization(key.map_err(|_| anyhow!("--api-key and --admin-key must be printable ASCII"))?);
    let channel = Endpoint::new(url.clone()).map_err(unreachable)?.connect().await.map_err(unreachable)?;
    Ok(InterceptedService::new(channel, key))
}

pub fn refusal(url: &str, status: &Status) -> Error {
    match status.code() {
        Code::Unimplemented => anyhow!("{url} is not a shardfleet router: give --url the address that `serve` printed"),
        _ => anyhow!("{}", status.message()),
    }
}

/// A server's text must not be able to drive the terminal.
pub fn printable(text: &str) -> String {
    text.replace(|c: char| c.is_control() && !matches!(c, '\n' | '\t'), "")
}

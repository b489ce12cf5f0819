//! How the command-line tools reach a running server.

use anyhow::{Error, Result, anyhow};
use shardfleet_proto::transport::root_cause;
use tonic::{
    Code, Request, Status,
    metadata::AsciiMetadataValue,
    service::{Interceptor, interceptor::InterceptedService},
    transport::{Channel, Endpoint},
};

pub type Connection = InterceptedService<Channel, Authorization>;

#[derive(Clone)]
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
    let unreachable = |error| {
        let cause = root_cause(&error);
        anyhow!("cannot reach {url} ({cause}): {}", advice(&cause))
    };
    let key = key.map(|key| format!("Bearer {}", key.trim()).parse()).transpose();
    let key = Authorization(key.map_err(|_| anyhow!("--api-key and --admin-key must be printable ASCII"))?);
    let channel = Endpoint::new(url.clone()).map_err(unreachable)?.connect().await.map_err(unreachable)?;
    Ok(InterceptedService::new(channel, key))
}

/// rustls's errors reach us only as text.
fn advice(cause: &str) -> &'static str {
    if cause.contains("CaUsedAsEndEntity") {
        "the server's certificate is an authority's; make it with `-addext basicConstraints=critical,CA:FALSE`"
    } else if cause.contains("UnknownIssuer") || cause.contains("no native certs") {
        "set SSL_CERT_FILE to the PEM file of the authority that signed the server's certificate"
    } else if cause.contains("certificate") {
        "give --url a name that the server's certificate has, or renew the certificate"
    } else if cause.contains("corrupt message") {
        "the server does not speak TLS, so start --url with http://"
    } else {
        "start `shardfleet serve`, or set --url"
    }
}

pub fn refusal(url: &str, status: &Status) -> Error {
    match status.code() {
        Code::Unimplemented => anyhow!("{url} is not a shardfleet router: give --url the address that `serve` printed"),
        // No status came, but the connection broke.
        _ if std::error::Error::source(status).is_some() && !url.starts_with("https://") => {
            anyhow!("{url} hung up ({}): if it has --tls-cert, start --url with https://", root_cause(status))
        }
        _ => anyhow!("{}", status.message()),
    }
}

/// A server's text must not be able to drive the terminal.
pub fn printable(text: &str) -> String {
    text.replace(|c: char| c.is_control() && !matches!(c, '\n' | '\t'), "")
}

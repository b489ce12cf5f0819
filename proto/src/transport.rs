//! How internal services reach one another: a Unix socket or TCP, with a cluster token off loopback.
//! TCP may also have mutual TLS.

mod accept;
mod dial;
mod refusals;
mod stream;

use std::{fmt, io, path::PathBuf, str::FromStr, time::Duration};

use shardfleet_tls::{MutualTls, MutualTlsOptions};
use subtle::ConstantTimeEq;
use tokio::{
    net::{TcpListener, UnixListener, UnixStream},
    sync::mpsc,
};
use tokio_stream::{
    StreamExt,
    wrappers::{ReceiverStream, UnixListenerStream},
};
use tonic::{
    Request, Status,
    metadata::AsciiMetadataValue,
    service::{Interceptor, Routes, interceptor::InterceptedService},
    transport::{Channel, Endpoint, Server},
};

/// The largest internal message. One step can open many long prompts, far beyond tonic's default of 4 MiB.
pub const MAX_MESSAGE_BYTES: usize = 256 << 20;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// Calls that were dropped while their peer stood still. Past this many, HTTP/2 closes the connection and every other
/// call on it, and its default is 20.
const MAX_RESET_CALLS: usize = 1 << 16;
/// It also sets how many small messages may pile up unread before HTTP/2 closes the connection: one for every 512 bytes.
const CONNECTION_WINDOW: u32 = 64 << 20;
const TOKEN_HEADER: &str = "x-cluster-token";

/// A channel that presents the cluster token on every call.
pub type Connection = InterceptedService<Channel, PresentToken>;

/// Why an internal service could not be served or reached.
#[derive(Debug, thiserror::Error)]
pub enum TransportError {
    #[error("{0:?} is not an address: give HOST:PORT, [IPV6]:PORT or unix:PATH")]
    BadAddress(String),
    #[error("a cluster token must be printable ASCII, without spaces and not empty")]
    BadToken,
    #[error("{0} can be reached from other hosts: set --cluster-token, to the same secret on every service")]
    TokenNeeded(Address),
    #[error("cannot listen on {address}: {cause}")]
    Listen { address: Address, cause: io::Error },
    #[error("cannot reach {address}: {cause}")]
    Connect { address: Address, cause: String },
}

/// Starts the cause of a failed handshake, which tonic passes on only as text.
const TLS_REFUSAL: &str = "the TLS handshake failed: ";

impl TransportError {
    /// Whether one side would not have the other's certificate, or has no TLS.
    pub fn is_tls_refusal(&self) -> bool {
        matches!(self, Self::Connect { cause, .. } if cause.starts_with(TLS_REFUSAL))
    }
}

/// Where an internal service listens.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Address {
    Unix(PathBuf),
    /// `host:port`. The name is resolved at each connection, since a restarted peer may have moved.
    Tcp(String),
}

impl FromStr for Address {
    type Err = TransportError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let bad = || TransportError::BadAddress(text.to_owned());
        if let Some(path) = text.strip_prefix("unix://").or_else(|| text.strip_prefix("unix:")) {
            return if path.is_empty() { Err(bad()) } else { Ok(Self::Unix(path.into())) };
        }
        let authority = text.strip_prefix("http://").unwrap_or(text).trim_end_matches('/');
        let parsed: tonic::codegen::http::uri::Authority = authority.parse().map_err(|_| bad())?;
        if parsed.host().is_empty() || parsed.port_u16().is_none() || authority.contains('@') {
            return Err(bad());
        }
        Ok(Self::Tcp(authority.to_owned()))
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Unix(path) => write!(f, "unix:{}", path.display()),
            Self::Tcp(authority) => f.write_str(authority),
        }
    }
}

impl Address {
    /// Connects once; the caller decides whether to try again.
    pub async fn connect(&self, token: Option<&ClusterToken>) -> Result<Connection, TransportError> {
        self.connect_with(&Credentials::new(token.cloned())).await
    }

    /// As [`connect`](Self::connect), with TLS if `credentials` have it.
    pub async fn connect_with(&self, credentials: &Credentials) -> Result<Connection, TransportError> {
        let endpoint = self.endpoint()?;
        let channel = match credentials.tls_for(self) {
            Some(tls) => endpoint.connect_with_connector(dial::connector(tls, CONNECT_TIMEOUT)).await,
            None => endpoint.connect().await,
        };
        let channel = channel.map_err(|e| TransportError::Connect { address: self.clone(), cause: root_cause(&e) })?;
        Ok(InterceptedService::new(channel, PresentToken(credentials.token.clone())))
    }

    /// A connection that is made at its first call, and made again after it breaks.
    pub fn connect_lazy(&self, token: Option<&ClusterToken>) -> Result<Connection, TransportError> {
        self.connect_lazy_with(&Credentials::new(token.cloned()))
    }

    /// As [`connect_lazy`](Self::connect_lazy), with TLS if `credentials` have it.
    pub fn connect_lazy_with(&self, credentials: &Credentials) -> Result<Connection, TransportError> {
        let endpoint = self.endpoint()?;
        let channel = match credentials.tls_for(self) {
            Some(tls) => endpoint.connect_with_connector_lazy(dial::connector(tls, CONNECT_TIMEOUT)),
            None => endpoint.connect_lazy(),
        };
        Ok(InterceptedService::new(channel, PresentToken(credentials.token.clone())))
    }

    fn endpoint(&self) -> Result<Endpoint, TransportError> {
        let endpoint = match self {
            Self::Unix(path) => Endpoint::from_shared(format!("unix://{}", path.display())),
            // A host that loses power closes no socket; only pings notice.
            Self::Tcp(authority) => Endpoint::from_shared(format!("http://{authority}"))
                .map(|e| e.http2_keep_alive_interval(PING_INTERVAL).keep_alive_timeout(PING_TIMEOUT)),
        };
        let endpoint = endpoint.map_err(|_| TransportError::BadAddress(self.to_string()))?;
        Ok(endpoint
            .connect_timeout(CONNECT_TIMEOUT)
            .initial_connection_window_size(CONNECTION_WINDOW)
            .http2_max_concurrent_reset_streams(MAX_RESET_CALLS)
            .http2_max_local_error_reset_streams(None))
    }
}

const PING_INTERVAL: Duration = Duration::from_secs(2);
const PING_TIMEOUT: Duration = Duration::from_secs(8);

/// The innermost message of an error: tonic's outer ones say only "transport error".
pub fn root_cause(mut error: &dyn std::error::Error) -> String {
    while let Some(source) = error.source() {
        error = source;
    }
    error.to_string()
}

/// The secret that internal services share. It never prints.
#[derive(Clone)]
pub struct ClusterToken(AsciiMetadataValue);

impl FromStr for ClusterToken {
    type Err = TransportError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        // A token read from a file or a Kubernetes secret often ends in a newline.
        let text = text.trim();
        if text.is_empty() || !text.bytes().all(|byte| byte.is_ascii_graphic()) {
            return Err(TransportError::BadToken);
        }
        let mut value: AsciiMetadataValue = text.parse().map_err(|_| TransportError::BadToken)?;
        value.set_sensitive(true);
        Ok(Self(value))
    }
}

impl fmt::Debug for ClusterToken {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("ClusterToken(..)")
    }
}

/// What a service shows its peers, and asks of them. The default is nothing.
#[derive(Clone, Debug, Default)]
pub struct Credentials {
    token: Option<ClusterToken>,
    tls: Option<MutualTls>,
}

impl Credentials {
    pub fn new(token: Option<ClusterToken>) -> Self {
        Self { token, tls: None }
    }

    /// Adds mutual TLS, from PEM files that are read again when they change. Call it inside a Tokio runtime.
    ///
    /// A peer needs a certificate that a CA in `ca` has signed, with the DNS name `peer_name` if that is given.
    pub fn with_tls(
        self,
        certificate: PathBuf,
        key: PathBuf,
        ca: PathBuf,
        peer_name: Option<String>,
    ) -> io::Result<Self> {
        let tls = MutualTls::load(MutualTlsOptions { certificate, key, ca, peer_name }).map_err(io::Error::other)?;
        Ok(Self { tls: Some(tls), ..self })
    }

    pub fn token(&self) -> Option<&ClusterToken> {
        self.token.as_ref()
    }

    /// A Unix socket never leaves its host.
    fn tls_for(&self, address: &Address) -> Option<&MutualTls> {
        self.tls.as_ref().filter(|_| matches!(address, Address::Tcp(_)))
    }
}

/// Adds the cluster token, and the current trace if there is one, to outgoing calls.
#[derive(Clone, Debug)]
pub struct PresentToken(Option<ClusterToken>);

impl Interceptor for PresentToken {
    fn call(&mut self, mut request: Request<()>) -> Result<Request<()>, Status> {
        if let Some(token) = &self.0 {
            request.metadata_mut().insert(TOKEN_HEADER, token.0.clone());
        }
        crate::trace::pass_on(request.metadata_mut());
        Ok(request)
    }
}

#[derive(Clone)]
struct RequireToken(Option<ClusterToken>);

impl Interceptor for RequireToken {
    fn call(&mut self, request: Request<()>) -> Result<Request<()>, Status> {
        let Some(expected) = &self.0 else { return Ok(request) };
        match request.metadata().get(TOKEN_HEADER) {
            Some(given) if bool::from(given.as_bytes().ct_eq(expected.0.as_bytes())) => Ok(request),
            _ => Err(Status::unauthenticated(
                "wrong or missing cluster token: give every service the same --cluster-token",
            )),
        }
    }
}

enum Socket {
    Unix(UnixListener),
    Tcp(TcpListener),
}

/// A bound internal address. Binding comes before slow start-up work, so that a taken address fails at once.
pub struct Listener {
    socket: Socket,
    address: Address,
    credentials: Credentials,
}

impl Listener {
    /// Binds `address`, refusing to face other hosts without a token.
    pub async fn bind(address: &Address, token: Option<ClusterToken>) -> Result<Self, TransportError> {
        Self::bind_with(address, Credentials::new(token)).await
    }

    /// As [`bind`](Self::bind), with TLS if `credentials` have it. TLS does not stand in for the token.
    pub async fn bind_with(address: &Address, credentials: Credentials) -> Result<Self, TransportError> {
        let failed = |cause| TransportError::Listen { address: address.clone(), cause };
        match address {
            Address::Unix(path) => {
                if is_stale_socket(path).await {
                    std::fs::remove_file(path).map_err(failed)?;
                }
                let socket = Socket::Unix(UnixListener::bind(path).map_err(failed)?);
                Ok(Self { socket, address: address.clone(), credentials })
            }
            Address::Tcp(authority) => {
                let resolved: Vec<_> = tokio::net::lookup_host(authority).await.map_err(failed)?.collect();
                if credentials.token.is_none() && !resolved.iter().all(|candidate| candidate.ip().is_loopback()) {
                    return Err(TransportError::TokenNeeded(address.clone()));
                }
                let listener = TcpListener::bind(&resolved[..]).await.map_err(failed)?;
                let address = Address::Tcp(listener.local_addr().map_err(failed)?.to_string());
                Ok(Self { socket: Socket::Tcp(listener), address, credentials })
            }
        }
    }

    /// The address in use, with the real port if port 0 was asked for.
    pub fn address(&self) -> &Address {
        &self.address
    }

    /// Serves `routes` until the future is dropped. With a token, every call needs it.
    pub async fn serve(self, routes: Routes) -> Result<(), tonic::transport::Error> {
        let mut server = Server::builder()
            .initial_connection_window_size(CONNECTION_WINDOW)
            .http2_max_pending_accept_reset_streams(Some(MAX_RESET_CALLS))
            // These are counted over a connection's whole life.
            .http2_max_local_error_reset_streams(Some(usize::MAX))
            .layer(tonic::service::InterceptorLayer::new(RequireToken(self.credentials.token)));
        match self.socket {
            Socket::Unix(listener) => {
                server.add_routes(routes).serve_with_incoming(UnixListenerStream::new(listener)).await
            }
            Socket::Tcp(listener) => {
                let mut server =
                    server.http2_keepalive_interval(Some(PING_INTERVAL)).http2_keepalive_timeout(Some(PING_TIMEOUT));
                let (accepted, incoming) = mpsc::channel(1);
                let incoming = ReceiverStream::new(incoming).map(Ok::<_, io::Error>);
                tokio::select! {
                    served = server.add_routes(routes).serve_with_incoming(incoming) => served,
                    never = accept::run(listener, self.credentials.tls, accepted) => match never {},
                }
            }
        }
    }
}

/// Whether `path` is a socket that a killed process left behind.
async fn is_stale_socket(path: &std::path::Path) -> bool {
    use std::os::unix::fs::FileTypeExt;
    path.symlink_metadata().is_ok_and(|meta| meta.file_type().is_socket())
        && UnixStream::connect(path).await.is_err_and(|e| e.kind() == io::ErrorKind::ConnectionRefused)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_parse_in_their_usual_spellings() {
        for (text, shown) in [
            ("localhost:80", "localhost:80"),
            ("http://127.0.0.1:3001/", "127.0.0.1:3001"),
            ("[::1]:9", "[::1]:9"),
            ("unix:///tmp/a b", "unix:/tmp/a b"),
        ] {
            assert_eq!(text.parse::<Address>().unwrap().to_string(), shown);
        }
        for text in ["", "host", ":80", "host:99999", "https://host:1", "host:1/path", "unix:", "me@host:1"] {
            assert!(text.parse::<Address>().is_err(), "{text}");
        }
    }

    #[tokio::test]
    async fn facing_other_hosts_needs_a_token() {
        let refused = Listener::bind(&"0.0.0.0:0".parse().unwrap(), None).await;
        assert!(matches!(refused, Err(TransportError::TokenNeeded(_))));
        assert!(Listener::bind(&"127.0.0.1:0".parse().unwrap(), None).await.is_ok());
    }

    #[tokio::test]
    async fn a_stale_socket_is_replaced_and_a_live_one_is_not() {
        let path = std::env::temp_dir().join(format!("shardfleet-transport-{}", std::process::id()));
        let address = Address::Unix(path.clone());
        let first = Listener::bind(&address, None).await.unwrap();
        assert!(Listener::bind(&address, None).await.is_err());
        drop(first);
        assert!(Listener::bind(&address, None).await.is_ok());
        std::fs::remove_file(path).unwrap();
    }
}

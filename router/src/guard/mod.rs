//! What stands between the port and the APIs. The layers wrap every route and RPC alike, so a new one is guarded
//! without anyone remembering to. They give each request the [`RequestContext`] that its handler passes down.

mod keys;

use std::{path::PathBuf, sync::Arc, time::Duration};

use axum::{
    body::Body,
    extract::{Request, State},
    http::{HeaderName, HeaderValue, Method, StatusCode, header},
    middleware::{Next, from_fn, from_fn_with_state},
    response::Response,
};
use http_body_util::BodyExt;
use shardfleet_tls::public_acceptor;
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;
use tower_http::cors::{AllowHeaders, AllowOrigin, Any, CorsLayer};

use self::keys::{Identity, Keys};
use crate::{
    context::RequestContext,
    sync::lock,
    telemetry::{MetricsRegistry, RequestRecord},
};

const REQUEST_ID: HeaderName = HeaderName::from_static("x-request-id");
const MAX_REQUEST_ID_BYTES: usize = 128;

/// Writes a refusal, from its status, its kind and its message.
pub(crate) type Refuse = fn(StatusCode, &str, &str) -> Response;
/// Chooses the shape of error that a request's client understands.
pub(crate) type RefuserOf = fn(&Request) -> Refuse;

/// Where requests are recorded.
#[derive(Clone)]
pub(crate) struct Recording {
    pub metrics: Arc<MetricsRegistry>,
    /// Whether each gets a log line.
    pub is_logged: bool,
}

/// How the port is protected. The default asks for no key, speaks plain HTTP and allows no other origin.
#[derive(Clone, Default)]
pub struct GuardOptions {
    pub api_keys: Vec<String>,
    /// More keys, one a line.
    pub api_key_file: Option<PathBuf>,
    /// Launches and stops models, and works for inference too.
    pub admin_key: Option<String>,
    /// PEM files: the certificate chain and its private key.
    pub tls: Option<(PathBuf, PathBuf)>,
    /// The origins whose pages may call the server; `*` is any.
    pub cors_origins: Vec<String>,
    /// How long a client may take over a connection's first headers, and over each body.
    pub read_timeout: Option<Duration>,
    /// How long a client may take nothing of a reply.
    pub write_timeout: Option<Duration>,
}

#[derive(Default)]
pub struct Guards {
    keys: Arc<Keys>,
    cors: Option<CorsLayer>,
    pub(crate) tls: Option<TlsAcceptor>,
    pub(crate) read_timeout: Option<Duration>,
    pub(crate) write_timeout: Option<Duration>,
}

impl Guards {
    /// Reads the files now, so that a fault in one stops the start.
    pub fn new(options: GuardOptions) -> Result<Self, String> {
        let GuardOptions { api_keys, api_key_file, admin_key, tls, cors_origins, read_timeout, write_timeout } =
            options;
        Ok(Self {
            keys: Arc::new(Keys::new(&api_keys, api_key_file, admin_key.as_deref())?),
            cors: (!cors_origins.is_empty()).then(|| cors(&cors_origins)).transpose()?,
            tls: tls.map(|(certificate, key)| public_acceptor(certificate, key)).transpose()?,
            read_timeout,
            write_timeout,
        })
    }

    /// The last layer added is the first that a request meets.
    pub(crate) fn around(&self, mut routes: axum::Router, refuser: RefuserOf, recording: Recording) -> axum::Router {
        if let Some(timeout) = self.read_timeout {
            routes = routes.layer(from_fn_with_state((timeout, refuser), limit_body_time));
        }
        routes = routes.layer(from_fn_with_state((self.keys.clone(), refuser), require_key));
        if let Some(cors) = &self.cors {
            routes = routes.layer(cors.clone());
        }
        routes.layer(from_fn_with_state(recording, record)).layer(from_fn(identify))
    }
}

fn cors(origins: &[String]) -> Result<CorsLayer, String> {
    let parse = |origin: &String| {
        let bare = origin.trim().trim_end_matches('/');
        let is_origin = bare.split_once("://").is_some_and(|(_, host)| !host.is_empty() && !host.contains(['/', '*']));
        let value = HeaderValue::from_str(&bare.to_ascii_lowercase()).ok().filter(|_| is_origin);
        value.ok_or_else(|| format!("--cors-allow-origin {origin:?}: give an origin such as https://example.com, or *"))
    };
    let allowed = match origins.iter().any(|origin| origin == "*") {
        true => AllowOrigin::any(),
        false => AllowOrigin::list(origins.iter().map(parse).collect::<Result<Vec<_>, _>>()?),
    };
    // A wildcard would not cover `Authorization`.
    let layer = CorsLayer::new().allow_origin(allowed).allow_headers(AllowHeaders::mirror_request());
    Ok(layer.allow_methods([Method::GET, Method::POST, Method::DELETE]).expose_headers(Any))
}

/// Gives each request an id, the caller's own if it is plain enough to repeat, and returns it with the reply.
async fn identify(mut request: Request, next: Next) -> Response {
    let is_plain = |id: &&HeaderValue| {
        let allowed = |byte: &u8| byte.is_ascii_alphanumeric() || b"-_.:=+/".contains(byte);
        (1..=MAX_REQUEST_ID_BYTES).contains(&id.len()) && id.as_bytes().iter().all(allowed)
    };
    let id = request.headers().get(REQUEST_ID).filter(is_plain).cloned().unwrap_or_else(|| {
        HeaderValue::try_from(format!("{:032x}", rand::random::<u128>())).expect("hexadecimal digits are a header")
    });
    request.headers_mut().insert(REQUEST_ID, id.clone());
    let mut response = next.run(request).await;
    tracing::debug!(request_id = id.to_str().unwrap_or_default(), status = response.status().as_u16(), "answered");
    response.headers_mut().insert(REQUEST_ID, id);
    response
}

/// Records every request that asks for work. Probes, scrapes and the console's polls would drown those out.
async fn record(State(recording): State<Recording>, mut request: Request, next: Next) -> Response {
    if !matches!(*request.method(), Method::POST | Method::DELETE) || request.uri().path().starts_with("/grpc.") {
        return next.run(request).await;
    }
    let id = request.headers().get(REQUEST_ID).and_then(|id| id.to_str().ok()).unwrap_or_default();
    let record = RequestRecord::open(&request, id, &recording.metrics, recording.is_logged);
    request.extensions_mut().insert(record.clone());
    let response = next.run(request).await;
    record.answered(&response);
    response
}

/// Probes and scrapes come from load balancers and orchestrators, which hold no key. Xinference's client asks whether to
/// send one, and the console and `/docs` must load before they can ask for one.
fn is_open(request: &Request) -> bool {
    match *request.method() {
        Method::GET | Method::HEAD => {
            let path = request.uri().path();
            matches!(path, "/" | "/health" | "/livez" | "/ping" | "/metrics" | "/v1/cluster/auth")
                || matches!(path, "/ui" | "/docs" | "/docs/")
                || path.starts_with("/ui/")
        }
        _ => matches!(request.uri().path(), "/grpc.health.v1.Health/Check" | "/grpc.health.v1.Health/Watch"),
    }
}

async fn require_key(
    State((keys, refuser)): State<(Arc<Keys>, RefuserOf)>,
    mut request: Request,
    next: Next,
) -> Response {
    let Identity { caller, is_admitted, key } = keys.identify(request.headers());
    let record: RequestRecord = request.extensions_mut().remove().unwrap_or_default();
    record.set_key(key);
    if is_admitted || is_open(&request) {
        let memory = request.extensions_mut().remove().expect("the listener gives each request a reservation");
        let headers = Arc::default();
        let context = RequestContext { caller, record, memory, reply_headers: Arc::clone(&headers), resumable: None };
        request.extensions_mut().insert(context);
        let mut response = next.run(request).await;
        response.headers_mut().extend(std::mem::take(&mut *lock(&headers)));
        return response;
    }
    let message = "a valid API key is needed: send the header `Authorization: Bearer KEY` or `x-api-key: KEY`";
    let mut refusal = refuser(&request)(StatusCode::UNAUTHORIZED, "authentication_error", message);
    refusal.headers_mut().insert(header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
    refusal
}

/// Bounds the time for a whole body, however steadily it trickles. The handler's own time is not counted.
async fn limit_body_time(
    State((timeout, refuser)): State<(Duration, RefuserOf)>,
    request: Request,
    next: Next,
) -> Response {
    let (refuse, read) = (refuser(&request), CancellationToken::new());
    let dropped_with_body = read.clone().drop_guard();
    let request = request.map(|body| {
        Body::new(body.map_err(move |error| {
            let _held = &dropped_with_body;
            error
        }))
    });
    tokio::select! {
        response = next.run(request) => response,
        Err(_) = tokio::time::timeout(timeout, read.cancelled()) => {
            let seconds = timeout.as_secs_f32();
            let message = format!("the request body took over {seconds} s to arrive: send it faster, or raise --read-timeout");
            refuse(StatusCode::REQUEST_TIMEOUT, "timeout", &message)
        }
    }
}

//! Requests to the hub. Redirects are followed here, so that the token goes only to the hub itself.

use std::{
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::{Duration, Instant},
};

use reqwest::{
    Method, Response, StatusCode, Url,
    header::{self, HeaderMap},
};

use super::{
    HubOptions,
    cache::{is_commit, is_hex},
    options::DEFAULT_ENDPOINT,
    rate_limit::told_wait,
};
use crate::Error;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_REDIRECTS: usize = 10;
const MAX_API_BYTES: usize = 16 << 20;
/// How long one fetch waits for rate limits, in all. The hub counts requests in windows of five minutes.
pub(super) const PATIENCE: Duration = Duration::from_secs(600);
/// The pauses between attempts that get nowhere.
pub(super) const RETRY_PAUSES: [Duration; 3] =
    [Duration::from_millis(200), Duration::from_millis(600), Duration::from_millis(1800)];

const SET_TOKEN: &str = "set HF_TOKEN to a token from https://huggingface.co/settings/tokens";

/// Why a step of a fetch failed.
#[derive(Debug, thiserror::Error)]
pub(super) enum Failure {
    /// A proxy's own 404 looks like that of a mirror that lacks the file. Only the hub's error code is certain.
    #[error("{answer}")]
    NotFound { answer: String, is_certain: bool },
    /// Another attempt may succeed.
    #[error("{0}; check the network, HTTPS_PROXY and HF_ENDPOINT")]
    Transient(String),
    #[error("{0}")]
    Lasting(String),
    #[error("{}", describe_local(.0))]
    Local(#[from] Error),
}

fn describe_local(error: &Error) -> String {
    match error {
        Error::Io { .. } => format!("{error}; set HF_HUB_CACHE to a writable folder with room for the model"),
        _ => error.to_string(),
    }
}

/// What the hub says of a file. A mirror may leave any of it out.
#[derive(Default)]
pub(super) struct FileInfo {
    pub commit: Option<String>,
    /// In hex: the SHA-256 of a large file, or the Git hash of a small one.
    pub hash: Option<String>,
    pub size: Option<u64>,
}

pub(super) struct Client<'a> {
    http: reqwest::Client,
    endpoint: Url,
    options: &'a HubOptions,
    patience_seconds: AtomicU64,
}

impl<'a> Client<'a> {
    pub fn new(options: &'a HubOptions) -> Result<Self, Failure> {
        let endpoint = Url::parse(&options.endpoint).ok().filter(|url| ["http", "https"].contains(&url.scheme()));
        let endpoint = endpoint.ok_or_else(|| {
            Failure::Lasting(format!(
                "HF_ENDPOINT must start with http:// or https://, and is {:?}",
                options.endpoint()
            ))
        })?;
        if options.token.as_ref().is_some_and(|token| !token.bytes().all(|byte| byte.is_ascii_graphic())) {
            return Err(Failure::Lasting(format!("the hub token has characters that no token has: {SET_TOKEN}")));
        }
        // It fails only if a provider is installed already.
        #[allow(deprecated, reason = "the provider with post-quantum key exchange needs a large C build")]
        let _ = rustls::crypto::ring::default_provider().install_default();
        let http = reqwest::Client::builder()
            .user_agent(concat!("shardfleet/", env!("CARGO_PKG_VERSION")))
            .redirect(reqwest::redirect::Policy::none())
            .connect_timeout(CONNECT_TIMEOUT)
            .read_timeout(options.timeout)
            .build()
            .map_err(|e| Failure::Lasting(format!("{}; install ca-certificates or set SSL_CERT_FILE", cause(&e))))?;
        Ok(Self { http, endpoint, options, patience_seconds: PATIENCE.as_secs().into() })
    }

    fn url<'s>(&self, segments: impl IntoIterator<Item = &'s str>) -> Url {
        let mut url = self.endpoint.clone();
        url.path_segments_mut().expect("an HTTP URL has a path").pop_if_empty().extend(segments);
        url
    }

    fn file_url(&self, model: &str, revision: &str, file: &str) -> Url {
        self.url(model.split('/').chain(["resolve", revision]).chain(file.split('/')))
    }

    /// A mirror may redirect to the hub itself, which gets the token if it is one of its own, and not the mirror's.
    fn token_for(&self, url: &Url) -> Option<&str> {
        let is_the_hub = url.origin().ascii_serialization() == DEFAULT_ENDPOINT;
        let token = self.options.token.as_deref()?;
        (url.origin() == self.endpoint.origin() || (is_the_hub && token.starts_with("hf_"))).then_some(token)
    }

    /// Whoever is at `url`, for a message. Its path and query are left out, since they may be signed.
    fn party(&self, url: &Url) -> String {
        match url.origin() {
            origin if origin == self.endpoint.origin() => self.options.endpoint(),
            origin => format!("{} (to which {} redirected)", origin.ascii_serialization(), self.options.endpoint()),
        }
    }

    pub fn unreachable(&self, url: &Url, error: &reqwest::Error) -> Failure {
        Failure::Transient(format!("the connection to {} failed: {}", self.party(url), cause(error)))
    }

    /// Sets how long it will wait for rate limits from now on, in all.
    pub fn set_patience(&self, patience: Duration) {
        self.patience_seconds.store(patience.as_secs(), Relaxed);
    }

    /// Follows redirects until there is none, or `is_enough` accepts one as the answer.
    async fn send(
        &self,
        method: Method,
        mut url: Url,
        offset: u64,
        mut is_enough: impl FnMut(&Response) -> bool,
    ) -> Result<Response, Failure> {
        for _ in 0..MAX_REDIRECTS {
            let response = self.send_when_allowed(&method, &url, offset).await?;
            if is_enough(&response) || !response.status().is_redirection() {
                return Ok(response);
            }
            let next = text(response.headers(), "location").and_then(|location| url.join(location).ok());
            url = next
                .filter(|next| next.scheme() == "https" || url.scheme() == "http")
                .ok_or_else(|| Failure::Lasting("the hub redirected to a missing or unencrypted address".into()))?;
        }
        Err(Failure::Lasting(format!("the hub redirected more than {MAX_REDIRECTS} times; check HF_ENDPOINT")))
    }

    /// One request, repeated for as long as the answer is to wait.
    async fn send_when_allowed(&self, method: &Method, url: &Url, offset: u64) -> Result<Response, Failure> {
        loop {
            // Sizes and offsets must count the file's own bytes.
            let mut request =
                self.http.request(method.clone(), url.clone()).header(header::ACCEPT_ENCODING, "identity");
            if let Some(token) = self.token_for(url) {
                request = request.bearer_auth(token);
            }
            if offset > 0 {
                request = request.header(header::RANGE, format!("bytes={offset}-"));
            }
            let response = request.send().await.map_err(|e| self.unreachable(url, &e))?;
            let (status, headers) = (response.status(), response.headers());
            // Every answer of the hub has a `RateLimit`.
            let is_limited = status == StatusCode::TOO_MANY_REQUESTS
                || (status == StatusCode::SERVICE_UNAVAILABLE && headers.contains_key(header::RETRY_AFTER));
            let Some(wait) = told_wait(headers).filter(|_| is_limited) else { return Ok(response) };
            let (party, seconds) = (self.party(url), wait.as_secs_f64().ceil().max(1.0) as u64);
            let Some(left) = self.patience_seconds.load(Relaxed).checked_sub(seconds) else {
                let fix = if self.options.token.is_none() { format!(", or {SET_TOKEN}") } else { String::new() };
                return Err(Failure::Lasting(format!(
                    "{party} answered {status}, and says to wait another {seconds} s: start again then{fix}"
                )));
            };
            self.patience_seconds.store(left, Relaxed);
            tracing::warn!(host = party, status = status.as_u16(), seconds, "waiting, as the hub says to");
            tokio::time::sleep(Duration::from_secs(seconds)).await;
        }
    }

    /// Turns an error status into its cause and fix.
    pub fn accept(&self, response: Response, revision: &str, file: &str) -> Result<Response, Failure> {
        let (status, url) = (response.status(), response.url());
        if !status.is_client_error() && !status.is_server_error() {
            return Ok(response);
        }
        let (code, token) = (text(response.headers(), "x-error-code"), self.token_for(url));
        let said = text(response.headers(), "x-error-message").unwrap_or_default().to_ascii_lowercase();
        let answer = format!("{} answered {status} for {file}", self.party(url));
        let access = match (&self.options.token, token) {
            (None, _) => SET_TOKEN,
            (Some(_), Some(_)) => "check that the token in HF_TOKEN has access to it, and has not expired",
            (Some(_), None) => "set HF_ENDPOINT to that host, since HF_TOKEN is not sent on to any other",
        };
        let is_storage = url.origin() != self.endpoint.origin() && code.is_none();
        Err(match (code, status.as_u16()) {
            (_, 401) if token.is_some() && said.contains("expired") => {
                Failure::Lasting(format!("the hub token has expired ({answer}): {SET_TOKEN}, or unset it"))
            }
            (_, 401) if token.is_some() && said.contains("invalid credentials") => Failure::Lasting(format!(
                "the hub token is wrong, expired or revoked ({answer}): {SET_TOKEN}, or unset it"
            )),
            (Some("GatedRepo"), _) => {
                Failure::Lasting(format!("it is gated ({answer}): accept its terms on its hub page, and {access}"))
            }
            (Some("RevisionNotFound"), _) => {
                Failure::Lasting(format!("it has no revision {revision:?} ({answer}): check --revision"))
            }
            (_, 403 | 407 | 451) if is_storage => Failure::Lasting(format!(
                "{answer}: large files come from that host, so allow it in any proxy or firewall"
            )),
            // The hub does not tell strangers whether a private model exists.
            (Some("RepoNotFound"), _) | (_, 401 | 403) => Failure::Lasting(format!(
                "there is no such folder, and the hub does not know it or denies access ({answer}): check the \
                 spelling; if it is private or gated, {access}"
            )),
            (_, 404) => Failure::NotFound { answer, is_certain: code == Some("EntryNotFound") },
            (_, 408 | 429 | 500..) => Failure::Transient(answer),
            _ => Failure::Lasting(answer),
        })
    }

    /// Whether the hub answers at all.
    pub async fn ping(&self) -> Result<(), Failure> {
        match self.send(Method::HEAD, self.endpoint.clone(), 0, |_| true).await?.status() {
            status if status.is_server_error() && status != StatusCode::NOT_IMPLEMENTED => {
                Err(Failure::Transient(format!("{} answered {status}", self.options.endpoint())))
            }
            _ => Ok(()),
        }
    }

    pub async fn describe(&self, model: &str, revision: &str, file: &str) -> Result<FileInfo, Failure> {
        self.head(model, revision, file, |info| info.hash.is_some() && info.size.is_some()).await
    }

    /// Gathers what the hub says of a file, following redirects only until that `suffices`.
    async fn head(
        &self,
        model: &str,
        revision: &str,
        file: &str,
        suffices: fn(&FileInfo) -> bool,
    ) -> Result<FileInfo, Failure> {
        let mut info = FileInfo::default();
        let mut hubs = vec![self.endpoint.origin()];
        let gather = |response: &Response| {
            let (headers, is_file) = (response.headers(), response.status().is_success());
            let own = |name| text(headers, name).filter(|_| is_file);
            // A storage host's etag may look like a SHA-256 without being one. Only a hub knows of commits.
            hubs.extend(headers.contains_key("x-repo-commit").then(|| response.url().origin()));
            if hubs.contains(&response.url().origin()) {
                let commit = text(headers, "x-repo-commit").filter(|commit| is_commit(commit));
                info.commit = info.commit.take().or(commit.map(str::to_owned));
                info.hash = info.hash.take().or(text(headers, "x-linked-etag").or(own("etag")).and_then(hash_in));
            }
            let size = text(headers, "x-linked-size").or(own("content-length"));
            info.size = info.size.or(size.and_then(|size| size.parse().ok()));
            suffices(&info)
        };
        let response = self.send(Method::HEAD, self.file_url(model, revision, file), 0, gather).await?;
        self.accept(response, revision, file)?;
        Ok(info)
    }

    /// The commit that `revision` is at. Success also shows that the model is there, and so that a later 404 means a
    /// missing file. It must have one of the files `landmarks`.
    pub async fn resolve(&self, model: &str, revision: &str, landmarks: &[&str]) -> Result<String, Failure> {
        let (landmark, has_commit) = (landmarks[0], |info: &FileInfo| info.commit.is_some());
        let mut info = self.head(model, revision, landmark, has_commit).await;
        for other in &landmarks[1..] {
            if let Err(Failure::NotFound { .. }) = info {
                info = self.head(model, revision, other, has_commit).await.or(info);
            }
        }
        let info = info.map_err(|failure| match failure {
            Failure::NotFound { answer, .. } => Failure::Lasting(format!(
                "there is no such folder, and the hub has no such model with a {landmark} at the revision \
                 {revision:?} ({answer}): check the spelling of --model-id and --revision"
            )),
            other => other,
        })?;
        match info.commit {
            _ if is_commit(revision) => Ok(revision.to_owned()),
            Some(commit) => Ok(commit),
            None => self.commit_from_api(model, revision).await,
        }
    }

    async fn commit_from_api(&self, model: &str, revision: &str) -> Result<String, Failure> {
        let url = self.url(["api", "models"].into_iter().chain(model.split('/')).chain(["revision", revision]));
        let mut response = self.send(Method::GET, url, 0, |_| false).await?;
        let mut body = Vec::new();
        while body.len() < MAX_API_BYTES
            && let Some(chunk) = response.chunk().await.map_err(|e| self.unreachable(response.url(), &e))?
        {
            body.extend_from_slice(&chunk);
        }
        let answer: serde_json::Value = serde_json::from_slice(&body).unwrap_or_default();
        answer["sha"].as_str().filter(|commit| is_commit(commit)).map(str::to_owned).ok_or_else(|| {
            Failure::Lasting(format!(
                "{} does not say which commit {revision:?} is: check HF_ENDPOINT, or give --revision a full commit hash",
                self.options.endpoint()
            ))
        })
    }

    /// Asks for a file from `offset` on. The status is left to the caller.
    pub async fn get(&self, model: &str, commit: &str, file: &str, offset: u64) -> Result<Response, Failure> {
        self.send(Method::GET, self.file_url(model, commit, file), offset, |_| false).await
    }

    /// Repeats a small request that fails quickly. One that has used up the timeout is not repeated.
    pub async fn persist<T, F>(&self, request: impl Fn() -> F) -> Result<T, Failure>
    where
        F: Future<Output = Result<T, Failure>>,
    {
        let started = Instant::now();
        for pause in RETRY_PAUSES {
            match request().await {
                Err(Failure::Transient(_)) if started.elapsed() < self.options.timeout.min(CONNECT_TIMEOUT) => {}
                outcome => return outcome,
            }
            tokio::time::sleep(pause).await;
        }
        request().await
    }
}

pub(super) fn text<'h>(headers: &'h HeaderMap, name: &str) -> Option<&'h str> {
    headers.get(name)?.to_str().ok()
}

/// Any other etag is unsafe as a file name, and need not differ between files.
fn hash_in(etag: &str) -> Option<String> {
    let hash = etag.trim_start_matches("W/").trim_matches('"');
    (matches!(hash.len(), 40 | 64) && is_hex(hash)).then(|| hash.to_owned())
}

/// The innermost message. reqwest's own is vague, and quotes URLs that may be signed.
fn cause(error: &reqwest::Error) -> String {
    let sources = std::iter::successors(std::error::Error::source(error), |source| source.source());
    sources.last().map_or_else(|| "the request failed".to_owned(), ToString::to_string)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn past_a_mirror_only_the_hub_gets_a_token_and_only_its_own() {
        for (token, url, is_sent) in [
            ("hf_made_up", "https://mirror.test/a", true),
            ("hf_made_up", "https://huggingface.co/a", true),
            ("hf_made_up", "http://huggingface.co/a", false),
            ("hf_made_up", "https://cdn.huggingface.co/a", false),
            ("the-mirror-s", "https://huggingface.co/a", false),
        ] {
            let variables = [("HF_ENDPOINT", "https://mirror.test"), ("HF_TOKEN", token)];
            let options =
                HubOptions::from_variables(|name| variables.iter().find(|it| it.0 == name).map(|it| it.1.into()));
            assert_eq!(Client::new(&options).unwrap().token_for(&url.parse().unwrap()).is_some(), is_sent, "{url}");
        }
    }
}

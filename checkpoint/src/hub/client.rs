//! Requests to the hub. Redirects are followed here, so that the token goes only to the hub itself.

use std::time::{Duration, Instant};

use reqwest::{
    Method, Response, StatusCode, Url,
    header::{self, HeaderMap},
};

use super::{
    HubOptions,
    cache::{is_commit, is_hex},
};
use crate::Error;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_REDIRECTS: usize = 10;
const MAX_API_BYTES: usize = 16 << 20;
/// The pauses between attempts that get nowhere.
pub(super) const RETRY_PAUSES: [Duration; 3] =
    [Duration::from_millis(200), Duration::from_millis(600), Duration::from_millis(1800)];

const SET_TOKEN: &str = "set HF_TOKEN to a token from https://huggingface.co/settings/tokens";

/// Why a step of a fetch failed.
#[derive(Debug, thiserror::Error)]
pub(super) enum Failure {
    #[error("{0}")]
    NotFound(String),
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
        Ok(Self { http, endpoint, options })
    }

    fn url<'s>(&self, segments: impl IntoIterator<Item = &'s str>) -> Url {
        let mut url = self.endpoint.clone();
        url.path_segments_mut().expect("an HTTP URL has a path").pop_if_empty().extend(segments);
        url
    }

    fn file_url(&self, model: &str, revision: &str, file: &str) -> Url {
        self.url(model.split('/').chain(["resolve", revision]).chain(file.split('/')))
    }

    fn is_hub(&self, url: &Url) -> bool {
        url.origin() == self.endpoint.origin()
    }

    pub fn unreachable(&self, error: &reqwest::Error) -> Failure {
        Failure::Transient(format!("the connection to {} failed: {}", self.options.endpoint(), cause(error)))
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
            // Sizes and offsets must count the file's own bytes.
            let mut request =
                self.http.request(method.clone(), url.clone()).header(header::ACCEPT_ENCODING, "identity");
            if let Some(token) = self.options.token.as_ref().filter(|_| self.is_hub(&url)) {
                request = request.bearer_auth(token);
            }
            if offset > 0 {
                request = request.header(header::RANGE, format!("bytes={offset}-"));
            }
            let response = request.send().await.map_err(|e| self.unreachable(&e))?;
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

    /// Turns an error status into its cause and fix.
    pub fn accept(&self, response: Response, revision: &str, file: &str) -> Result<Response, Failure> {
        let status = response.status();
        if !status.is_client_error() && !status.is_server_error() {
            return Ok(response);
        }
        let answer = format!("{} answered {status} for {file}", self.options.endpoint());
        let access = match self.options.token {
            Some(_) => "check that the token in HF_TOKEN is valid and has access to it",
            None => SET_TOKEN,
        };
        Err(match (text(response.headers(), "x-error-code"), status.as_u16()) {
            (Some("GatedRepo"), _) => {
                Failure::Lasting(format!("it is gated ({answer}): accept its terms on its hub page, and {access}"))
            }
            (Some("RevisionNotFound"), _) => {
                Failure::Lasting(format!("it has no revision {revision:?} ({answer}): check --revision"))
            }
            // The hub does not tell strangers whether a private model exists.
            (Some("RepoNotFound"), _) | (_, 401 | 403) => Failure::Lasting(format!(
                "there is no such folder, and the hub does not know it or denies access ({answer}): check the \
                 spelling; if it is private or gated, {access}"
            )),
            (_, 404) => Failure::NotFound(answer),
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
        let gather = |response: &Response| {
            let (headers, is_file) = (response.headers(), response.status().is_success());
            let own = |name| text(headers, name).filter(|_| is_file);
            // A storage host's etag may look like a SHA-256 without being one.
            if self.is_hub(response.url()) {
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
    /// missing file.
    pub async fn resolve(&self, model: &str, revision: &str) -> Result<String, Failure> {
        let info = self.head(model, revision, "config.json", |info| info.commit.is_some()).await;
        let info = info.map_err(|failure| match failure {
            Failure::NotFound(answer) => Failure::Lasting(format!(
                "there is no such folder, and the hub has no such model with a config.json at the revision \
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
            && let Some(chunk) = response.chunk().await.map_err(|e| self.unreachable(&e))?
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

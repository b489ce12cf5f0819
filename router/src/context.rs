//! What the guards have learnt of a request. It is passed as an argument to whatever needs it.

use std::sync::{Arc, Mutex};

use axum::http::HeaderMap;
use ring::digest::{Context, Digest, SHA256};

use crate::{memory::Reservation, sync::lock, telemetry::RequestRecord};

#[derive(Clone)]
pub(crate) struct RequestContext {
    pub caller: Caller,
    pub record: RequestRecord,
    /// Its part of the bytes in flight.
    pub memory: Reservation,
    /// Added to its reply, whatever that is.
    pub reply_headers: Arc<Mutex<HeaderMap>>,
    /// Present if its client wants a stream that it can resume.
    pub resumable: Option<Arc<Resumable>>,
}

/// It names the format of what follows.
pub(crate) const RESUME_TOKEN_PREFIX: &str = "sf1.";

pub(crate) struct Resumable {
    /// The same whenever the same request is sent.
    pub request: Digest,
    /// Of the last event that the client has, if this is not its first attempt.
    pub token: Option<String>,
    /// What its API calls the token.
    pub field: &'static str,
}

impl Resumable {
    pub fn new(field: &'static str, request: &[&[u8]], token: Option<String>) -> Self {
        let mut digest = Context::new(&SHA256);
        request.iter().for_each(|part| digest.update(part));
        Self { request: digest.finish(), token, field }
    }
}

impl RequestContext {
    /// Tells the client of something that it asked for and does not get. `notes` are the server's own words.
    pub fn warn(&self, header: &'static str, notes: impl IntoIterator<Item = impl AsRef<str>>) {
        let notes: Vec<_> = notes.into_iter().map(|note| note.as_ref().to_owned()).collect();
        if !notes.is_empty() {
            lock(&self.reply_headers).insert(header, notes.join(", ").try_into().expect("they are plain ASCII"));
        }
    }
}

/// Who sent a request, as far as its API key tells.
#[derive(Clone, Copy)]
pub(crate) struct Caller {
    /// Stands for its key, the same on every router. It is 0 without a key.
    pub owner: u64,
    /// Whether there are other keys that it could crowd out.
    pub has_rivals: bool,
    pub admin: Admin,
    /// Whether the server has a key of any kind.
    pub server_has_keys: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Admin {
    /// The server has no admin key.
    Off,
    /// It gave no key that the server knows.
    Unknown,
    /// It gave a key for inference.
    Denied,
    Granted,
}

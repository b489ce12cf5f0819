//! Reads the headers with which a client asks for a resumable stream, and for the rest of one.

use axum::http::{HeaderMap, request::Parts};

use crate::{
    context::{RESUME_TOKEN_PREFIX, Resumable},
    error::Error,
    validate::json,
};

pub(in crate::api) const RESUMABLE: &str = "x-shardfleet-resumable";
const LAST_EVENT_ID: &str = "Last-Event-ID";

pub(in crate::api) fn is_asked_for(headers: &HeaderMap) -> Result<bool, Error> {
    match headers.get(RESUMABLE).map(|value| value.as_bytes().to_ascii_lowercase()).as_deref() {
        Some(b"true" | b"1") => Ok(true),
        None | Some(b"false" | b"0" | b"") => Ok(false),
        Some(_) => Err(Error::invalid(RESUMABLE, "must be true or false")),
    }
}

pub(super) fn of(head: &Parts, body: &str) -> Result<Option<Resumable>, Error> {
    let token = head.headers.get(LAST_EVENT_ID).filter(|id| !id.is_empty());
    let token = token.map(|id| String::from_utf8_lossy(id.as_bytes()).into_owned());
    // Another server's id means nothing from a client that has not asked.
    if !is_asked_for(&head.headers)? && !token.as_ref().is_some_and(|id| id.starts_with(RESUME_TOKEN_PREFIX)) {
        return Ok(None);
    }
    // A client may write the same JSON in another way the second time. If it is not JSON, the handler says so.
    let mut body = json::parse(body).unwrap_or_default();
    body.sort_all_objects();
    Ok(Some(Resumable::new(LAST_EVENT_ID, &[head.uri.path().as_bytes(), body.to_string().as_bytes()], token)))
}

//! API keys. Only their digests are compared, in constant time, so timing shows neither a key nor its length.

use std::path::PathBuf;

use axum::http::HeaderValue;
use ring::digest::{Digest, SHA256, digest};
use subtle::{Choice, ConstantTimeEq};

use super::reload::Reloading;

const FORM: &str = "a key is printable ASCII, without spaces, commas or quotes, and not empty";

pub(super) struct Keys {
    fixed: Vec<Digest>,
    file: Option<Reloading<Vec<Digest>>>,
}

impl Keys {
    pub fn new(keys: &[String], file: Option<PathBuf>) -> Result<Self, String> {
        let fixed = keys.iter().map(|key| {
            digest_of(key)
                .ok_or_else(|| format!("--api-key is not valid (it may come from API_KEY or VLLM_API_KEY): {FORM}"))
        });
        let file = file.map(|path| Reloading::new(vec![("--api-key-file", path)], |files| parse_file(&files[0])));
        let keys = Self { fixed: fixed.collect::<Result<_, _>>()?, file: file.transpose()? };
        // Later, emptying the file revokes its keys. At the start it can only be a mistake.
        if keys.file.as_ref().is_some_and(|file| file.get().is_empty()) {
            return Err("--api-key-file holds no key: write one on each line".into());
        }
        Ok(keys)
    }

    pub fn admit(&self, authorization: Option<&HeaderValue>) -> bool {
        let credentials = authorization.and_then(|value| value.to_str().ok()?.split_once(' '));
        let bearer = credentials.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
        let Some(given) = bearer.and_then(|(_, key)| digest_of(key)) else { return false };
        let from_file = self.file.as_ref().map(Reloading::get).unwrap_or_default();
        let known = self.fixed.iter().chain(from_file.iter());
        known.fold(Choice::from(0), |found, key| found | key.as_ref().ct_eq(given.as_ref())).into()
    }
}

fn digest_of(key: &str) -> Option<Digest> {
    let key = key.trim().as_bytes();
    let is_valid = !key.is_empty() && key.iter().all(|byte| byte.is_ascii_graphic() && !b"\"',".contains(byte));
    is_valid.then(|| digest(&SHA256, key))
}

/// One key a line. Blank lines and lines that start with `#` are skipped.
fn parse_file(bytes: &[u8]) -> Result<Vec<Digest>, String> {
    let text = str::from_utf8(bytes).map_err(|_| "--api-key-file is not UTF-8 text: save it as UTF-8")?;
    let lines = text.trim_start_matches('\u{feff}').lines().map(str::trim).zip(1..);
    let keys = lines.filter(|(line, _)| !line.is_empty() && !line.starts_with('#'));
    keys.map(|(key, line)| {
        digest_of(key).ok_or_else(|| {
            format!("line {line} of --api-key-file: {FORM}; give each key and each comment its own line")
        })
    })
    .collect()
}

//! API keys. Only their digests are compared, in constant time, so timing shows neither a key nor its length.

use std::path::PathBuf;

use axum::http::HeaderMap;
use ring::digest::{Digest, SHA256, digest};
use shardfleet_tls::Reloading;
use subtle::{Choice, ConstantTimeEq};

use crate::context::{Admin, Caller};

const FORM: &str = "a key is printable ASCII, without spaces, commas or quotes, and not empty";

#[derive(Default)]
pub(super) struct Keys {
    admin: Option<Digest>,
    fixed: Vec<Digest>,
    file: Option<Reloading<Vec<Digest>>>,
}

/// What a request's key tells.
pub(super) struct Identity {
    pub caller: Caller,
    /// Whether it may use the models.
    pub is_admitted: bool,
    /// The start of the key's SHA-256, known or not, if the server asks for keys.
    pub key: Option<u32>,
}

impl Keys {
    pub fn new(keys: &[String], file: Option<PathBuf>, admin: Option<&str>) -> Result<Self, String> {
        let admin = admin.map(|key| digest_of(key).ok_or_else(|| format!("--admin-key is not valid: {FORM}")));
        let fixed = keys.iter().map(|key| {
            digest_of(key)
                .ok_or_else(|| format!("--api-key is not valid (it may come from API_KEY or VLLM_API_KEY): {FORM}"))
        });
        let file = file.map(|path| Reloading::new(vec![("--api-key-file", path)], |files| parse_file(&files[0])));
        let keys = Self { admin: admin.transpose()?, fixed: fixed.collect::<Result<_, _>>()?, file: file.transpose()? };
        // Later, emptying the file revokes its keys. At the start it can only be a mistake.
        if keys.file.as_ref().is_some_and(|file| file.get().is_empty()) {
            return Err("--api-key-file holds no key: write one on each line".into());
        }
        Ok(keys)
    }

    /// Anthropic's clients send their key as `x-api-key`, and some send both headers, of which one is a placeholder.
    pub fn identify(&self, headers: &HeaderMap) -> Identity {
        let text = |name| headers.get(name)?.to_str().ok();
        let credentials = text("authorization").and_then(|value| value.split_once(' '));
        let bearer = credentials.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).map(|(_, key)| key);
        let mut each = bearer.into_iter().chain(text("x-api-key")).map(|key| self.identity(digest_of(key)));
        let first = each.next().unwrap_or_else(|| self.identity(None));
        each.find(|second| first.caller.owner == 0 && second.caller.owner != 0).unwrap_or(first)
    }

    fn identity(&self, given: Option<Digest>) -> Identity {
        let from_file = self.file.as_ref().map(Reloading::get).unwrap_or_default();
        let is_client = is_among(given, self.fixed.iter().chain(from_file.iter()));
        let is_admin = is_among(given, self.admin.iter());
        let needs_key = !self.fixed.is_empty() || self.file.is_some();
        let known = given.filter(|_| is_client || is_admin);
        let caller = Caller {
            owner: known.and_then(|digest| digest.as_ref().first_chunk().copied()).map_or(0, u64::from_be_bytes),
            has_rivals: self.fixed.len() + from_file.len() > 1,
            admin: match self.admin {
                None => Admin::Off,
                Some(_) if is_admin => Admin::Granted,
                Some(_) if is_client => Admin::Denied,
                Some(_) => Admin::Unknown,
            },
            server_has_keys: needs_key || self.admin.is_some(),
        };
        let key = given.filter(|_| caller.server_has_keys).and_then(|digest| digest.as_ref().first_chunk().copied());
        Identity { caller, is_admitted: known.is_some() || !needs_key, key: key.map(u32::from_be_bytes) }
    }
}

fn is_among<'a>(given: Option<Digest>, keys: impl Iterator<Item = &'a Digest>) -> bool {
    given
        .is_some_and(|given| keys.fold(Choice::from(0), |found, key| found | key.as_ref().ct_eq(given.as_ref())).into())
}

fn digest_of(key: &str) -> Option<Digest> {
    let key = key.trim().as_bytes();
    let is_valid = !key.is_empty() && key.iter().all(|byte| byte.is_ascii_graphic() && !b"\"',".contains(byte));
    is_valid.then(|| digest(&SHA256, key))
}

/// One key a line. Blank lines and lines that start with `#` are skipped.
fn parse_file(bytes: &[u8]) -> Result<Vec<Digest>, String> {
    let text = str::from_utf8(bytes).map_err(|_| "--api-key-file is not UTF-8 text: save it as UTF-8")?;
    let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n");
    let lines = text.split(['\n', '\r']).map(str::trim).zip(1..);
    let keys = lines.filter(|(line, _)| !line.is_empty() && !line.starts_with('#'));
    keys.map(|(key, line)| {
        digest_of(key).ok_or_else(|| {
            format!("line {line} of --api-key-file: {FORM}; give each key and each comment its own line")
        })
    })
    .collect()
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::sync::until;

    #[test]
    fn lines_may_end_in_any_way() {
        for end in ["\n", "\r\n", "\r"] {
            let file = |lines: &[&str]| parse_file(lines.join(end).as_bytes());
            assert_eq!(file(&["# ours", "one", "", "two", ""]).unwrap().len(), 2, "{end:?}");
            assert!(file(&["one", "", "t w o"]).unwrap_err().starts_with("line 3 "), "{end:?}");
        }
    }

    #[tokio::test]
    async fn keys_in_a_file_compete_and_revoking_the_last_does_not_open_the_server() {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, "one\ntwo\n").unwrap();
        let keys = Keys::new(&[], Some(file.path().into()), None).unwrap();
        let header = HeaderMap::from_iter([(axum::http::header::AUTHORIZATION, "Bearer one".parse().unwrap())]);
        let Identity { caller, is_admitted, .. } = keys.identify(&header);
        assert!(is_admitted && caller.has_rivals);

        std::fs::write(&file, "").unwrap();
        assert!(until(Duration::from_secs(30), || keys.identify(&header).caller.owner == 0).await);
        assert_eq!([header, HeaderMap::new()].map(|header| keys.identify(&header).is_admitted), [false, false]);
    }
}

//! The lines of OpenAI's batch files: a request in, and its answer out.

use axum::{
    body::Bytes,
    http::{HeaderMap, StatusCode},
};
use ring::digest::{Context, SHA256};
use serde::Serialize;
use serde_json::{Map, Value, json, value::RawValue};

use super::{http::turns::take, openai::Failure};
use crate::{
    error::Error,
    validate::{excerpt, json::parse, not_json},
};

const URLS: [&str; 16] = [
    "/v1/chat/completions",
    "/v1/completions",
    "/v1/responses",
    "/v1/responses/input_tokens",
    "/v1/embeddings",
    "/v1/images/generations",
    "/v1/rerank",
    "/v2/rerank",
    "/rerank",
    "/v1/score",
    "/score",
    "/classify",
    "/pooling",
    "/tokenize",
    "/v1/messages",
    "/v1/messages/count_tokens",
];

/// A line of a batch file that is not blank.
pub struct BatchLine {
    /// From 1, blank lines included.
    pub number: u64,
    /// Without its line break, and no more of it than the payload limit and one byte.
    pub bytes: Vec<u8>,
}

/// A line's request, as it would come over HTTP.
pub(crate) struct BatchRequest {
    pub url: &'static str,
    pub body: Bytes,
}

/// What a line got.
pub(crate) enum Outcome {
    Answered {
        status: StatusCode,
        headers: HeaderMap,
        body: Bytes,
    },
    /// It is no request. With a code and the cause.
    Unusable(&'static str, String),
}

impl BatchLine {
    /// It follows from the line alone, so a later run can tell which lines an output file has answered.
    fn id(&self) -> String {
        let mut digest = Context::new(&SHA256);
        digest.update(&self.number.to_be_bytes());
        digest.update(&self.bytes);
        let start = *digest.finish().as_ref().first_chunk().expect("a digest has 32 bytes");
        format!("batch_req_{:032x}", u128::from_be_bytes(start))
    }

    /// How its answer begins, whatever that is.
    pub fn start_of_answer(&self) -> String {
        format!(r#"{{"id":"{}""#, self.id())
    }

    /// Its `custom_id`, and its request or what it gets in place of an answer.
    pub(crate) fn read(&self, limit: usize) -> (Value, Result<BatchRequest, Outcome>) {
        let unusable = |code, problem: &str| Outcome::Unusable(code, format!("line {} {problem}", self.number));
        if self.bytes.len() > limit {
            let problem = format!("is over the limit of {limit} bytes: send less, or raise --payload-limit");
            return (Value::Null, Err(unusable("payload_too_large", &problem)));
        }
        let text = str::from_utf8(&self.bytes).map_err(|_| "is not UTF-8: save the file as UTF-8".to_owned());
        let mut line = match text.and_then(|text| parse(text).map_err(|error| not_json(&error))) {
            Ok(line @ Value::Object(_)) => line,
            Ok(_) => return (Value::Null, Err(unusable("invalid_json_line", "is not a JSON object"))),
            Err(problem) => return (Value::Null, Err(unusable("invalid_json_line", &problem))),
        };
        let is_post =
            line["method"].is_null() || line["method"].as_str().is_some_and(|it| it.eq_ignore_ascii_case("POST"));
        let request = match URLS.into_iter().find(|url| line["url"] == *url) {
            _ if !is_post => Err(unusable("invalid_method", "must have the `method` POST")),
            None => {
                let given = excerpt(line["url"].as_str().unwrap_or_default());
                Err(unusable(
                    "invalid_url",
                    &format!("has the `url` {given:?}, but must have one of {}", URLS.join(", ")),
                ))
            }
            Some(_) if !line["body"].is_object() => Err(unusable("invalid_body", "needs a `body` that is an object")),
            Some(_) if line["body"]["stream"] == true => {
                let refusal = Failure::from(Error::invalid("stream", "cannot be true in a batch: leave it out"));
                let body = json!(refusal).to_string().into();
                Err(Outcome::Answered { status: refusal.status, headers: HeaderMap::new(), body })
            }
            Some(url) => Ok(BatchRequest { url, body: line["body"].to_string().into() }),
        };
        (take(&mut line, "custom_id"), request)
    }

    /// The line of the output file, with its line break.
    pub(crate) fn answer(&self, custom_id: Value, outcome: &Outcome) -> Vec<u8> {
        #[derive(Serialize)]
        struct Answer<'a> {
            id: &'a str,
            custom_id: Value,
            response: Option<Response<'a>>,
            error: Option<Value>,
        }
        #[derive(Serialize)]
        struct Response<'a> {
            status_code: u16,
            request_id: &'a str,
            body: Option<&'a RawValue>,
            /// Those that warn of something.
            #[serde(skip_serializing_if = "Map::is_empty")]
            headers: Map<String, Value>,
        }
        let id = self.id();
        let (response, error) = match outcome {
            Outcome::Answered { status, headers, body } => {
                let request_id = headers.get("x-request-id").and_then(|id| id.to_str().ok()).unwrap_or(&id);
                let warnings = headers.iter().filter(|(name, _)| name.as_str().starts_with("x-shardfleet-"));
                let headers = warnings.map(|(name, value)| (name.to_string(), value.to_str().ok().into())).collect();
                let body = serde_json::from_slice(body).ok();
                (Some(Response { status_code: status.as_u16(), request_id, body, headers }), None)
            }
            Outcome::Unusable(code, message) => {
                (None, Some(json!({"code": code, "message": message, "line": self.number})))
            }
        };
        let mut line = serde_json::to_vec(&Answer { id: &id, custom_id, response, error }).expect("it serialises");
        line.push(b'\n');
        line
    }
}

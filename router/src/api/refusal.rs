//! The shapes in which the guards refuse a request, before it reaches any API.

use axum::{
    extract::Request,
    http::{StatusCode, header},
    response::{IntoResponse, Response},
};
use serde_json::json;

use super::{anthropic, http::reply};
use crate::guard::Refuse;

/// The shape of error that a request's client understands.
pub(crate) fn refuser_of(request: &Request) -> Refuse {
    let path = request.uri().path();
    match request.headers().get(header::CONTENT_TYPE) {
        Some(kind) if kind.as_bytes().starts_with(b"application/grpc") => as_grpc,
        _ if is_anthropic(request) => as_anthropic,
        _ if path.starts_with("/v1/") || ["/v2/rerank", "/pooling", "/classify", "/score"].contains(&path) => as_openai,
        _ => as_tgi,
    }
}

pub(super) fn is_anthropic(request: &Request) -> bool {
    request.uri().path().starts_with("/v1/messages")
}

fn as_anthropic(status: StatusCode, _: &str, message: &str) -> Response {
    anthropic::Failure::new(status, message.into()).into_response()
}

fn as_grpc(status: StatusCode, _: &str, message: &str) -> Response {
    match status {
        StatusCode::UNAUTHORIZED => tonic::Status::unauthenticated(message).into_http(),
        _ => tonic::Status::deadline_exceeded(message).into_http(),
    }
}

fn as_openai(status: StatusCode, kind: &str, message: &str) -> Response {
    reply::error(status, message, json!({"error": {"message": message, "type": kind, "param": null, "code": null}}))
}

fn as_tgi(status: StatusCode, kind: &str, message: &str) -> Response {
    reply::error(status, message, json!({"error": message, "error_type": kind}))
}

#[cfg(test)]
mod tests {
    use axum::body::{Body, to_bytes};

    use super::*;

    #[tokio::test]
    async fn each_rerank_route_is_refused_in_the_shape_of_its_other_errors() {
        for (path, is_openai) in [("/v1/rerank", true), ("/v2/rerank", true), ("/rerank", false)] {
            let request = axum::http::Request::post(path).body(Body::empty()).unwrap();
            let body = refuser_of(&request)(StatusCode::UNAUTHORIZED, "kind", "message").into_body();
            let body: serde_json::Value = serde_json::from_slice(&to_bytes(body, 1024).await.unwrap()).unwrap();
            assert_eq!(body["error"].is_object(), is_openai, "{path}");
        }
    }
}

//! OpenAI's Responses API, which is chat in another shape. `input` and `tools` translate a request, and `writer` its reply.

mod input;
mod request;
mod tools;
mod writer;

use std::sync::Arc;

use axum::{
    Extension, Json,
    extract::{Path, RawQuery, State, rejection::PathRejection},
    http::{StatusCode, header::CONTENT_TYPE},
    response::{IntoResponse, Response},
    routing::{get, post},
};
use request::{ResponsesRequest, Translated};
use serde_json::{Value, json};
use utoipa::OpenApi;
use writer::{Reply, Writer};

use super::Failure;
use crate::{
    api::{
        Api, AppState,
        http::{
            body::UnreadBody,
            reply::{self, Events},
        },
    },
    context::RequestContext,
    error::Error,
    tasks::{generate, tokenize::tokenize},
    validate::excerpt,
};

#[derive(OpenApi)]
#[openapi(paths(create, input_tokens, retrieve, delete))]
struct Paths;

pub(in crate::api) fn api() -> Api {
    let routes = axum::Router::new()
        .route("/v1/responses", post(create))
        .route("/v1/responses/input_tokens", post(input_tokens))
        .route("/v1/responses/{id}", get(retrieve).delete(delete));
    Api { routes, document: Paths::openapi }
}

/// Answers a conversation that is given as items.
#[utoipa::path(post, path = "/v1/responses", operation_id = "create_response", tag = "openai",
    request_body = ResponsesRequest,
    responses(
        (status = 200, description = "The response, or with `stream` its events",
            content((Reply = "application/json"), (Object = "text/event-stream"))),
        (status = "default", description = "Refused", body = Failure),
    ),
)]
async fn create(
    State(AppState { tasks, responses: store, .. }): State<AppState>,
    Extension(context): Extension<RequestContext>,
    body: UnreadBody,
) -> Result<Response, Failure> {
    let Translated { model, prompt, params, setup } = request::translate(body.read()?, &store, &context).await?;
    let is_streamed = params.choices.streamed;
    let (generation, info) = generate::start(&tasks, &context, model.as_deref(), vec![prompt], params).await?;
    context.memory.resize(context.memory.bytes() + setup.bytes);
    let mut writer = Writer::new(setup, &info, Arc::clone(&store), context.caller.owner);
    if is_streamed {
        let mut opening = Events::default();
        writer.open(&mut opening);
        return Ok(reply::stream(generation, reply::early_headers(&info), opening, move |chunk, events| match chunk {
            Ok(chunk) => writer.write(chunk, Some(events)),
            Err(error) => writer.fail(&error, events),
        }));
    }
    let reply = reply::only_choice(&context, generation, &info, move |whole| {
        writer.write(whole, None);
        writer.reply
    });
    Ok(reply.await?)
}

/// Counts the tokens of the prompt that a request becomes.
#[utoipa::path(post, path = "/v1/responses/input_tokens", tag = "openai", request_body = ResponsesRequest, responses(
    (status = 200, description = "`input_tokens`", body = Object),
    (status = "default", description = "Refused", body = Failure),
))]
async fn input_tokens(
    State(AppState { tasks, responses: store, .. }): State<AppState>,
    Extension(context): Extension<RequestContext>,
    body: UnreadBody,
) -> Result<Json<Value>, Failure> {
    let Translated { model, prompt, .. } = request::translate(body.read()?, &store, &context).await?;
    let count = tokenize(&tasks, &context, model.as_deref(), "input", prompt, false).await?.ids.len();
    Ok(Json(json!({"object": "response.input_tokens", "input_tokens": count})))
}

/// Gives a stored response.
#[utoipa::path(get, path = "/v1/responses/{id}", operation_id = "get_response", tag = "openai",
    params(("id" = String, Path)),
    responses(
        (status = 200, description = "The response", body = Reply),
        (status = "default", description = "Refused", body = Failure),
    ),
)]
async fn retrieve(
    State(app): State<AppState>,
    Extension(context): Extension<RequestContext>,
    id: Result<Path<String>, PathRejection>,
    RawQuery(query): RawQuery,
) -> Result<Response, Failure> {
    if query.is_some_and(|query| query.split('&').any(|pair| pair == "stream=true")) {
        return Err(Error::invalid("stream", "is not supported for a stored response: leave it out").into());
    }
    let id = id.map(|Path(id)| id).unwrap_or_default();
    let stored = app.responses.response(&context, &id).await?.ok_or_else(|| not_found(&id))?;
    Ok(([(CONTENT_TYPE, "application/json")], stored.json.clone()).into_response())
}

/// Forgets a stored response.
#[utoipa::path(delete, path = "/v1/responses/{id}", operation_id = "delete_response", tag = "openai",
    params(("id" = String, Path)),
    responses(
        (status = 200, description = "It is gone", body = Object),
        (status = "default", description = "Refused", body = Failure),
    ),
)]
async fn delete(
    State(app): State<AppState>,
    Extension(context): Extension<RequestContext>,
    id: Result<Path<String>, PathRejection>,
) -> Result<Json<Value>, Failure> {
    let id = id.map(|Path(id)| id).unwrap_or_default();
    match app.responses.remove(context.caller.owner, &id).await {
        true => Ok(Json(json!({"id": id, "object": "response", "deleted": true}))),
        false => Err(not_found(&id)),
    }
}

fn not_found(id: &str) -> Failure {
    let message = format!(
        "the response {:?} is not stored: it may have expired or been deleted, or belong to another key",
        excerpt(id)
    );
    Failure::new(StatusCode::NOT_FOUND, "response_not_found", message, None)
}

//! The OpenAPI document, generated from the types that the routes read and write, and the page that teaches it.

use std::sync::{Arc, LazyLock};

use axum::{
    Json,
    extract::State,
    response::{IntoResponse, Redirect, Response},
    routing::get,
};
use serde_json::{Map, Value, json};
use utoipa::{OpenApi, openapi};

use crate::console;

/// For each route, requests that work. docs/console.md describes the fields.
const EXAMPLES: &str = include_str!("examples.json");

#[derive(OpenApi)]
#[openapi(info(
    title = "shardfleet",
    description = "OpenAI's API, Anthropic's and Text Generation Inference's. Null means absent."
))]
struct Head;

/// The document is made when it is first asked for, so that no start waits for it.
type Document = Arc<LazyLock<Value, Box<dyn FnOnce() -> Value + Send>>>;

/// `parts` has the document of each API.
pub(super) fn routes(parts: Vec<fn() -> openapi::OpenApi>) -> axum::Router {
    let lazy: Document = Arc::new(LazyLock::new(Box::new(|| merge(parts))));
    axum::Router::new()
        .route("/openapi.json", get(document))
        .route("/api-doc/openapi.json", get(document))
        .route("/docs", get(page))
        // The page's links are relative, so that it works under a proxy's prefix.
        .route("/docs/", get(Redirect::temporary("../docs")))
        .with_state(lazy)
}

fn merge(parts: Vec<fn() -> openapi::OpenApi>) -> Value {
    let mut document = json!(parts.into_iter().fold(Head::openapi(), |all, part| all.merge_from(part())));
    document["components"]["securitySchemes"] = json!({"apiKey": {"type": "http", "scheme": "bearer"}});
    // A key is needed only if the server was given one.
    document["security"] = json!([{}, {"apiKey": []}]);
    let routes = document["paths"].as_object_mut().into_iter().flat_map(|paths| paths.values_mut());
    for schema in routes.filter_map(|route| route.pointer_mut("/post/responses/200/content/text~1event-stream/schema"))
    {
        *schema = sent_event(schema.take());
    }
    add_examples(&mut document);
    document
}

/// OpenAPI's own `examples` hold only a body, which other tools show. `x-examples` has the whole request.
fn add_examples(document: &mut Value) {
    let examples: Map<String, Value> = serde_json::from_str(EXAMPLES).expect("examples.json is a JSON object");
    for (route, examples) in examples {
        let (method, path) = route.split_once(' ').expect("a route is a method and a path");
        let operation = document["paths"].get_mut(path).and_then(|methods| methods.get_mut(method.to_lowercase()));
        let operation = operation.expect("each example is of a route");
        if let Some(content) = operation.pointer_mut("/requestBody/content/application~1json") {
            let body = |(index, example): (usize, &Value)| {
                (format!("example_{}", index + 1), json!({"summary": example["summary"], "value": example["body"]}))
            };
            content["examples"] = examples.as_array().into_iter().flatten().enumerate().map(body).collect();
            // OpenAPI allows only one of the two.
            content.as_object_mut().and_then(|content| content.remove("example"));
        }
        operation["x-examples"] = examples;
    }
}

/// OpenAPI describes a server-sent event by its fields, of which `data` holds the JSON.
fn sent_event(schema: Value) -> Value {
    let data = json!({"type": "string", "contentMediaType": "application/json", "contentSchema": schema});
    json!({"type": "object", "properties": {"data": data}})
}

async fn document(State(document): State<Document>) -> Response {
    Json(&**document).into_response()
}

/// The document is the same on every server, so the page holds it, and can be read before a key is entered.
async fn page(State(document): State<Document>) -> Response {
    let escape = |text: &str| text.replace('&', "&amp;").replace('<', "&lt;");
    let routes = entries(&document["paths"]).flat_map(|(path, methods)| {
        entries(methods).map(move |(method, route)| {
            let summary = route["summary"].as_str().unwrap_or_default();
            format!("<li>{} {}: {}</li>", method.to_uppercase(), escape(path), escape(summary))
        })
    });
    console::docs_page(&routes.collect::<String>(), &document)
}

fn entries(object: &Value) -> impl Iterator<Item = (&String, &Value)> {
    object.as_object().into_iter().flatten()
}

//! The OpenAPI document, generated from the types that the routes read and write, and a page that lists it.

use std::sync::LazyLock;

use axum::{Json, response::Html};
use serde_json::{Value, json};
use utoipa::OpenApi;

use super::{encoders, fleet, models, openai, status, tgi, tokens};

#[derive(OpenApi)]
#[openapi(
    info(title = "shardfleet", description = "OpenAI's API and Text Generation Inference's. Null means absent."),
    paths(
        openai::chat::chat,
        openai::completions::completions,
        encoders::openai::embeddings,
        encoders::cohere::rerank,
        encoders::tei::embed,
        encoders::tei::predict,
        encoders::tei::rerank,
        models::list,
        models::launch,
        models::one,
        models::stop,
        models::auth,
        tgi::generate,
        tgi::generate_stream,
        tgi::root,
        tgi::invocations,
        tgi::info::info,
        tokens::tokenize,
        tokens::chat_tokenize,
        tokens::detokenize,
        tokens::tokenizer_info,
        status::health,
        status::livez,
        fleet::fleet,
        crate::telemetry::text::metrics,
    )
)]
struct Api;

static DOCUMENT: LazyLock<Value> = LazyLock::new(|| {
    let mut document = json!(Api::openapi());
    document["components"]["securitySchemes"] = json!({"apiKey": {"type": "http", "scheme": "bearer"}});
    // A key is needed only if the server was given one.
    document["security"] = json!([{}, {"apiKey": []}]);
    let routes = document["paths"].as_object_mut().into_iter().flat_map(|paths| paths.values_mut());
    for schema in routes.filter_map(|route| route.pointer_mut("/post/responses/200/content/text~1event-stream/schema"))
    {
        *schema = sent_event(schema.take());
    }
    document
});

/// OpenAPI describes a server-sent event by its fields, of which `data` holds the JSON.
fn sent_event(schema: Value) -> Value {
    let data = json!({"type": "string", "contentMediaType": "application/json", "contentSchema": schema});
    json!({"type": "object", "properties": {"data": data}})
}

pub(super) async fn document() -> Json<&'static Value> {
    Json(&DOCUMENT)
}

/// Plain HTML, since a server may have no way out to the scripts of Swagger UI.
pub(super) async fn page() -> Html<String> {
    let escape = |text: &str| text.replace('&', "&amp;").replace('<', "&lt;");
    let entries = |object: &'static Value| object.as_object().into_iter().flatten();
    let details = |title: String, body: &Value| {
        format!("<details><summary>{}</summary><pre>{}</pre></details>", escape(&title), escape(&format!("{body:#}")))
    };
    let routes = entries(&DOCUMENT["paths"]).flat_map(|(path, methods)| {
        entries(methods).map(move |(method, route)| {
            let summary = route["summary"].as_str().unwrap_or_default();
            details(format!("{} {path}: {summary}", method.to_uppercase()), route)
        })
    });
    let types = entries(&DOCUMENT["components"]["schemas"]).map(|(name, schema)| details(name.clone(), schema));
    Html(format!(
        "<!doctype html><html lang=en><meta charset=utf-8><title>shardfleet API</title><h1>shardfleet API</h1>\
         <p>From <a href=openapi.json>openapi.json</a>.<h2>Routes</h2>{}<h2>Types</h2>{}",
        routes.collect::<String>(),
        types.collect::<String>(),
    ))
}

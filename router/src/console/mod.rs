//! The console at `/ui`, and the page at `/docs`: static files, built in. They hold no data, so they need no key; the
//! pages call the public API.

use axum::{
    extract::{Path, rejection::PathRejection},
    http::{StatusCode, header},
    response::{IntoResponse, Redirect, Response},
    routing::get,
};

/// Nothing inline runs and nothing is fetched elsewhere, so even markup that reached the page would be inert.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; connect-src 'self'; \
    base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'";

const HTML: &str = "text/html; charset=utf-8";
const STYLE: &str = "text/css; charset=utf-8";
const SCRIPT: &str = "text/javascript; charset=utf-8";
const FILES: &[(&str, &str, &str)] = &[
    ("icon.svg", "image/svg+xml", include_str!("icon.svg")),
    ("style.css", STYLE, include_str!("style.css")),
    ("docs.css", STYLE, include_str!("docs.css")),
    ("admin.js", SCRIPT, include_str!("admin.js")),
    ("api.js", SCRIPT, include_str!("api.js")),
    ("charts.js", SCRIPT, include_str!("charts.js")),
    ("chat.js", SCRIPT, include_str!("chat.js")),
    ("curl.js", SCRIPT, include_str!("curl.js")),
    ("docs.js", SCRIPT, include_str!("docs.js")),
    ("dom.js", SCRIPT, include_str!("dom.js")),
    ("encoders.js", SCRIPT, include_str!("encoders.js")),
    ("example.js", SCRIPT, include_str!("example.js")),
    ("fleet.js", SCRIPT, include_str!("fleet.js")),
    ("generators.js", SCRIPT, include_str!("generators.js")),
    ("keys.js", SCRIPT, include_str!("keys.js")),
    ("launch.js", SCRIPT, include_str!("launch.js")),
    ("main.js", SCRIPT, include_str!("main.js")),
    ("markdown.js", SCRIPT, include_str!("markdown.js")),
    ("panel.js", SCRIPT, include_str!("panel.js")),
    ("pictures.js", SCRIPT, include_str!("pictures.js")),
    ("playground.js", SCRIPT, include_str!("playground.js")),
    ("schema.js", SCRIPT, include_str!("schema.js")),
    ("storage.js", SCRIPT, include_str!("storage.js")),
    ("stream.js", SCRIPT, include_str!("stream.js")),
    ("theme.js", SCRIPT, include_str!("theme.js")),
    ("transcript.js", SCRIPT, include_str!("transcript.js")),
];

pub(crate) fn routes() -> axum::Router {
    axum::Router::new().route("/ui", get(page)).route("/ui/", get(without_slash)).route("/ui/{file}", get(file))
}

async fn page() -> Response {
    serve(HTML, include_str!("index.html"))
}

/// The page for an OpenAPI `document`. `list_items` are the HTML of its routes, for a browser that runs no scripts.
pub(crate) fn docs_page(list_items: &str, document: &serde_json::Value) -> Response {
    // With no `<`, nothing in it can end the element that holds it.
    let json = document.to_string().replace('<', "\\u003c");
    serve(HTML, include_str!("docs.html").replace("{{routes}}", list_items).replace("{{document}}", &json))
}

/// The page's links are relative, so that it works under a proxy's prefix.
async fn without_slash() -> Redirect {
    Redirect::temporary("../ui")
}

async fn file(name: Result<Path<String>, PathRejection>) -> Response {
    match name.ok().and_then(|Path(name)| FILES.iter().find(|(known, ..)| *known == name)) {
        Some((_, kind, body)) => serve(kind, *body),
        None => (StatusCode::NOT_FOUND, "the console has no such file").into_response(),
    }
}

fn serve(kind: &'static str, body: impl IntoResponse) -> Response {
    let headers = [
        (header::CONTENT_TYPE, kind),
        (header::CONTENT_SECURITY_POLICY, POLICY),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::CACHE_CONTROL, "no-cache"),
    ];
    (headers, body).into_response()
}

//! The console at `/ui`: static files, built in. They hold no data, so they need no key; the page calls the public API.

use axum::{
    extract::{Path, rejection::PathRejection},
    http::{StatusCode, header},
    response::{IntoResponse, Redirect, Response},
    routing::get,
};

/// Nothing inline runs and nothing is fetched elsewhere, so even markup that reached the page would be inert.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; connect-src 'self'; \
    base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'";

const SCRIPT: &str = "text/javascript; charset=utf-8";
const FILES: &[(&str, &str, &str)] = &[
    ("style.css", "text/css; charset=utf-8", include_str!("style.css")),
    ("icon.svg", "image/svg+xml", include_str!("icon.svg")),
    ("main.js", SCRIPT, include_str!("main.js")),
    ("api.js", SCRIPT, include_str!("api.js")),
    ("dom.js", SCRIPT, include_str!("dom.js")),
    ("fleet.js", SCRIPT, include_str!("fleet.js")),
    ("charts.js", SCRIPT, include_str!("charts.js")),
    ("chat.js", SCRIPT, include_str!("chat.js")),
    ("pictures.js", SCRIPT, include_str!("pictures.js")),
    ("images.js", SCRIPT, include_str!("images.js")),
    ("admin.js", SCRIPT, include_str!("admin.js")),
];

pub(crate) fn routes() -> axum::Router {
    axum::Router::new().route("/ui", get(page)).route("/ui/", get(without_slash)).route("/ui/{file}", get(file))
}

async fn page() -> Response {
    serve("text/html; charset=utf-8", include_str!("index.html"))
}

/// The page's links are relative, so that it works under a proxy's prefix.
async fn without_slash() -> Redirect {
    Redirect::temporary("../ui")
}

async fn file(name: Result<Path<String>, PathRejection>) -> Response {
    match name.ok().and_then(|Path(name)| FILES.iter().find(|(known, ..)| *known == name)) {
        Some((_, kind, body)) => serve(kind, body),
        None => (StatusCode::NOT_FOUND, "the console has no such file").into_response(),
    }
}

fn serve(kind: &'static str, body: &'static str) -> Response {
    let headers = [
        (header::CONTENT_TYPE, kind),
        (header::CONTENT_SECURITY_POLICY, POLICY),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::CACHE_CONTROL, "no-cache"),
    ];
    (headers, body).into_response()
}

//! Writes HTTP replies: JSON, errors, and streams of server-sent events.

use std::{convert::Infallible, time::Duration};

use axum::{
    Extension, Json,
    body::Body,
    http::{HeaderMap, HeaderName, HeaderValue, StatusCode, header},
    response::{IntoResponse, Response},
};
use serde::Serialize;
use tokio::time::{Instant, Interval, MissedTickBehavior, interval_at};

use crate::{
    api::intake::resumable::RESUMABLE,
    context::RequestContext,
    error::Error,
    tasks::{
        generate::{Chunk, Finish, Generation, GenerationInfo, Resumption, Usage, rendered_bytes},
        image::{Drawing, ImageEvent},
    },
    telemetry::Reason,
};

/// A stream that was quiet for a whole such period gets a comment, so that proxies keep it open.
const KEEP_ALIVE: Duration = Duration::from_secs(5);
/// A token's event in chat fits this.
const USUAL_EVENT_BYTES: usize = 384;
/// Rendering this much takes well under a millisecond.
const INLINE_BYTES: usize = 128 << 10;

/// An error reply, with `Retry-After` where retrying may help.
pub(crate) fn error(status: StatusCode, message: &str, body: impl Serialize) -> Response {
    let mut response = (status, Extension(Reason::of(message)), Json(body)).into_response();
    if matches!(status.as_u16(), 429 | 503 | 529) {
        response.headers_mut().insert(header::RETRY_AFTER, HeaderValue::from_static("1"));
    }
    response
}

pub(crate) fn headers<const N: usize>(
    pairs: [(&'static str, String); N],
) -> impl Iterator<Item = (HeaderName, HeaderValue)> {
    pairs.into_iter().filter_map(|(name, value)| Some((HeaderName::from_static(name), value.try_into().ok()?)))
}

pub(crate) fn millis(time: Duration) -> String {
    time.as_millis().to_string()
}

/// Those of TGI's headers that are known before the first token.
pub(crate) fn early_headers(info: &GenerationInfo) -> HeaderMap {
    headers([("x-compute-type", info.hardware.clone()), ("x-compute-characters", info.characters.to_string())])
        .collect()
}

/// TGI's headers for a reply that has just ended. `finish` is that of its first choice.
pub(crate) fn whole_headers(info: &GenerationInfo, finish: Finish, usage: Usage) -> HeaderMap {
    let (total, inference) = (info.received.elapsed(), finish.started.elapsed());
    let mut all = early_headers(info);
    all.extend(headers([
        ("x-compute-time", total.as_secs_f64().to_string()),
        ("x-total-time", millis(total)),
        ("x-validation-time", millis(info.queued - info.received)),
        ("x-queue-time", millis(finish.started - info.queued)),
        ("x-inference-time", millis(inference)),
        ("x-time-per-token", millis(inference / finish.generated_tokens.max(1) as u32)),
        ("x-prompt-tokens", usage.prompt_tokens.to_string()),
        ("x-generated-tokens", usage.generated_tokens.to_string()),
    ]));
    all
}

/// Runs `render`, which takes about `bytes` of memory, once there is room. Spelling out thousands of scores would delay
/// other streams, so that is done off the async threads.
pub(crate) async fn render<T: Send + 'static>(
    context: &RequestContext,
    bytes: usize,
    render: impl FnOnce() -> T + Send + 'static,
) -> T {
    let memory = context.memory.clone();
    memory.grow_in_turn(bytes).await;
    if !memory.is_large() && bytes <= INLINE_BYTES {
        return render();
    }
    // The work holds the memory, since it goes on even if its client leaves.
    tokio::task::spawn_blocking(move || (render(), memory).0).await.expect("rendering does not panic")
}

/// Waits for a request's one choice, and answers with the JSON that `write` makes of it.
pub(crate) async fn only_choice<T: Serialize>(
    context: &RequestContext,
    generation: Generation,
    info: &GenerationInfo,
    write: impl FnOnce(Chunk) -> T + Send + 'static,
) -> Result<Response, Error> {
    let mut wholes = generation.collect().await?;
    let bytes = rendered_bytes(&wholes, false);
    let (whole, finish) = wholes.remove(0);
    let headers = whole_headers(info, finish, whole.usage);
    Ok(render(context, bytes, move || (headers, Json(write(whole))).into_response()).await)
}

/// Events on their way to one write.
#[derive(Default)]
pub(crate) struct Events(Vec<u8>);

impl Events {
    pub fn json(&mut self, event: &impl Serialize) {
        self.0.extend_from_slice(b"data: ");
        serde_json::to_writer(&mut self.0, event).expect("reply types serialise");
        self.0.extend_from_slice(b"\n\n");
    }

    /// An event of the fields in `opening`, which is an object without its last brace, and then those of the object `rest`.
    pub fn joined(&mut self, opening: &[u8], rest: &impl Serialize) {
        self.0.extend_from_slice(b"data: ");
        self.0.extend_from_slice(opening);
        let brace = self.0.len();
        serde_json::to_writer(&mut self.0, rest).expect("reply types serialise");
        self.0[brace] = b',';
        self.0.extend_from_slice(b"\n\n");
    }

    /// An event with an `event:` line.
    pub fn named(&mut self, name: &str, event: &impl Serialize) {
        self.0.extend_from_slice(&[b"event: ", name.as_bytes(), b"\n"].concat());
        self.json(event);
    }

    pub fn done(&mut self) {
        self.0.extend_from_slice(b"data: [DONE]\n\n");
    }

    /// Gives each event its id, and drops those that the client has.
    fn identify(&mut self, resumption: Option<&Resumption>) {
        let Some(resumption) = resumption else { return };
        let plain = String::from_utf8(std::mem::take(&mut self.0)).expect("events are JSON");
        // JSON has no line breaks of its own.
        for (index, event) in plain.split_inclusive("\n\n").enumerate() {
            if let Some(id) = resumption.token(index) {
                self.0.extend_from_slice(format!("id: {id}\n{event}").as_bytes());
            }
        }
    }
}

/// Work whose results can be streamed.
pub(crate) trait Source: Send + 'static {
    type Item;

    /// Safe to cancel.
    fn next(&mut self) -> impl Future<Output = Option<Result<Self::Item, Error>>> + Send;

    fn resumption(&self) -> Option<&Resumption> {
        None
    }
}

impl Source for Generation {
    type Item = Chunk;

    fn next(&mut self) -> impl Future<Output = Option<Result<Chunk, Error>>> + Send {
        Generation::next(self)
    }

    fn resumption(&self) -> Option<&Resumption> {
        Generation::resumption(self)
    }
}

impl Source for Drawing {
    type Item = ImageEvent;

    fn next(&mut self) -> impl Future<Output = Option<Result<ImageEvent, Error>>> + Send {
        Drawing::next(self)
    }
}

struct Stream<S, F> {
    source: S,
    write: F,
    ticks: Interval,
    quiet: bool,
    /// Sent before any token.
    opening: Events,
}

impl<S: Source, F: FnMut(Result<S::Item, Error>, &mut Events)> Stream<S, F> {
    async fn next(&mut self) -> Option<Vec<u8>> {
        let mut events = std::mem::take(&mut self.opening);
        events.0.reserve(USUAL_EVENT_BYTES);
        while events.0.is_empty() {
            tokio::select! {
                biased;
                chunk = self.source.next() => {
                    // An error has no id, so a client that resumes after it goes on from the event before.
                    let resumption = self.source.resumption().filter(|_| matches!(chunk, Some(Ok(_))));
                    (self.write)(chunk?, &mut events);
                    events.identify(resumption);
                }
                _ = self.ticks.tick() => if std::mem::replace(&mut self.quiet, true) {
                    return Some(b": keep-alive\n\n".to_vec());
                },
            }
        }
        self.quiet = false;
        Some(events.0)
    }
}

/// Streams the events that `write` makes of each chunk. The body owns the source, so it is read only as fast as
/// the client reads, and cancelled when the client leaves.
pub(crate) fn stream<S: Source, F>(source: S, mut early: HeaderMap, mut opening: Events, write: F) -> Response
where
    F: FnMut(Result<S::Item, Error>, &mut Events) + Send + 'static,
{
    opening.identify(source.resumption());
    early.extend(source.resumption().into_iter().flat_map(|_| headers([(RESUMABLE, "true".into())])));
    let mut ticks = interval_at(Instant::now() + KEEP_ALIVE, KEEP_ALIVE);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    // Boxed, since `unfold` moves its state in and out for each event.
    let stream = Box::new(Stream { source, write, ticks, quiet: true, opening });
    let body = futures_util::stream::unfold(stream, |mut stream| async {
        Some((Ok::<_, Infallible>(stream.next().await?), stream))
    });
    let headers = [("content-type", "text/event-stream"), ("cache-control", "no-cache"), ("x-accel-buffering", "no")];
    (headers, early, Body::from_stream(body)).into_response()
}

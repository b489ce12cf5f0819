//! Receives the body of every request, over HTTP or gRPC, and pays for it before an API sees it.
//!
//! Its bytes are reserved as they arrive, and what parsing will take is reserved before any is parsed. The handler of a
//! large body runs on other threads than those that serve connections and drive replicas.

mod decode;
pub(super) mod parsed_size;
pub(super) mod resumable;

use std::sync::{Arc, LazyLock};

use axum::{
    Extension,
    body::{Body, BodyDataStream, Bytes, HttpBody},
    extract::{Request, State},
    http::{
        Method,
        header::{CONTENT_ENCODING, EXPECT},
    },
    middleware::Next,
    response::Response,
};
use decode::Compression;
use futures_util::StreamExt;
use shardfleet_tokenizer::SMALL_BYTES;
use tokio::{
    runtime::{Builder, Runtime},
    sync::Semaphore,
};
use tokio_util::task::AbortOnDropHandle;

use crate::{context::RequestContext, error::Error, memory::Reservation};

/// What a request holds apart from its body: its head, its task and its record.
const REQUEST_BYTES: usize = 4 << 10;
/// Before a gRPC message: a flag and its length.
const GRPC_PREFIX_BYTES: usize = 5;
/// How much beyond the limit is read and thrown away after a refusal. Many HTTP clients read no reply until they have
/// sent it all, and would see a reset connection instead.
const MAX_DISCARDED_BYTES: usize = 64 << 20;

/// The refused bodies that may be read to their end at once. Beyond them it is a flood, and connections are closed.
static DISCARDING: Semaphore = Semaphore::const_new(512);
/// They take turns. Hundreds that were all ready to be read would stand in front of every other task.
static TURNS: Semaphore = Semaphore::const_new(4);
const DISCARDED_IN_A_TURN: usize = 32 << 10;

static LARGE_REQUESTS: LazyLock<Runtime> = LazyLock::new(|| {
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let mut builder = Builder::new_multi_thread();
    builder.worker_threads((cores / 4).clamp(1, 4)).thread_name("large-requests").enable_all();
    builder.build().expect("a runtime can be made")
});

/// The largest request body or gRPC message, in bytes.
#[derive(Clone, Copy)]
pub(crate) struct PayloadLimit(pub usize);

/// An HTTP request's body, or why it was refused. Its handler reports that, in the shape of its own API.
#[derive(Clone)]
pub(super) struct Received(pub Result<String, Error>);

/// How a client takes a refusal that comes before the end of its body.
#[derive(Clone, Copy, PartialEq)]
enum Sender {
    Listens,
    /// With `Expect: 100-continue`, it sends nothing until the body is first read.
    WaitsToBeAsked,
    SendsAllFirst,
}

/// Starts the threads for large requests, which could fail later on a machine that has run out of descriptors.
pub(super) fn start() {
    LazyLock::force(&LARGE_REQUESTS);
}

pub(super) async fn receive(
    State(PayloadLimit(limit)): State<PayloadLimit>,
    Extension(RequestContext { memory, .. }): Extension<RequestContext>,
    request: Request,
    next: Next,
) -> Response {
    // gRPC's reflection streams its requests.
    if request.method() != Method::POST || request.uri().path().starts_with("/grpc.") {
        return next.run(request).await;
    }
    let (mut head, body) = request.into_parts();
    let is_grpc = head.uri.path().starts_with("/shardfleet.");
    let prefix = if is_grpc { GRPC_PREFIX_BYTES } else { 0 };
    let sender = match head.headers.contains_key(EXPECT) {
        _ if is_grpc => Sender::Listens,
        true => Sender::WaitsToBeAsked,
        false => Sender::SendsAllFirst,
    };
    let received = read(body, limit, prefix, sender, &memory).await;
    let is_large =
        head.headers.contains_key(CONTENT_ENCODING) || received.as_ref().is_ok_and(|it| it.len() > SMALL_BYTES);
    let handle = async move {
        let body = if is_grpc {
            let parsed = |bytes: &Bytes| parsed_size::of_protobuf(bytes.get(prefix..).unwrap_or_default());
            match received.and_then(|bytes| memory.try_resize(REQUEST_BYTES + parsed(&bytes)).map(|()| bytes)) {
                Ok(bytes) => Body::from(bytes),
                Err(error) => return tonic::Status::from(error).into_http(),
            }
        } else {
            let compression = Compression::of(head.headers.get(CONTENT_ENCODING));
            let text = async { paid_text(received?, compression?, limit, &memory).await };
            let text = text.await.and_then(|text| {
                let resumable = resumable::of(&head, &text)?.map(Arc::new);
                head.extensions.get_mut::<RequestContext>().expect("it has passed the guards").resumable = resumable;
                Ok(text)
            });
            head.extensions.insert(Received(text));
            Body::empty()
        };
        next.run(Request::from_parts(head, body)).await
    };
    if !is_large {
        return handle.await;
    }
    let handled = AbortOnDropHandle::new(LARGE_REQUESTS.spawn(handle)).await;
    handled.unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic()))
}

/// An HTTP body as text, with room reserved to parse it. The `limit` counts its inflated bytes.
async fn paid_text(
    mut body: Bytes,
    compression: Option<Compression>,
    limit: usize,
    memory: &Reservation,
) -> Result<String, Error> {
    if let Some(compression) = compression {
        let held = REQUEST_BYTES + body.len();
        let pay = |length| check_length(length, limit).and_then(|()| memory.try_resize_unfinished(held + length));
        body = compression.inflate(&body, pay).await?.into();
    }
    let text = decode::text(&body)?;
    memory.try_resize(REQUEST_BYTES + parsed_size::of_json(text.as_bytes())).map(|()| text)
}

fn check_length(length: usize, limit: usize) -> Result<(), Error> {
    if length <= limit {
        return Ok(());
    }
    Err(Error::TooLarge(format!(
        "the request body is over the limit of {limit} bytes: send less, or raise --payload-limit"
    )))
}

/// `prefix` bytes do not count against the `limit`.
async fn read(body: Body, limit: usize, prefix: usize, sender: Sender, memory: &Reservation) -> Result<Bytes, Error> {
    let announced = body.size_hint().lower().try_into().unwrap_or(usize::MAX);
    let (mut frames, mut length) = (body.into_data_stream(), 0);
    // A body that could not be finished now is refused before more of it is read. It holds only what has come.
    let pay = |length: usize| {
        check_length(length.max(announced).saturating_sub(prefix), limit)?;
        memory.try_resize_unfinished(REQUEST_BYTES + length.max(announced))?;
        memory.resize(REQUEST_BYTES + length);
        Ok(())
    };
    let mut kept = pay(0).map(|()| Vec::new());
    while let Ok(bytes) = &mut kept
        && let Some(frame) = frames.next().await
    {
        let frame = frame.map_err(|error| Error::Malformed(error.to_string()))?;
        length += frame.len();
        match pay(length) {
            Ok(()) => bytes.extend_from_slice(&frame),
            Err(refusal) => {
                kept = Err(refusal);
                memory.resize(REQUEST_BYTES);
            }
        }
    }
    let is_sending = sender == Sender::SendsAllFirst || (sender == Sender::WaitsToBeAsked && length > 0);
    if kept.is_err() && is_sending {
        discard(frames, limit.saturating_add(MAX_DISCARDED_BYTES).saturating_sub(length)).await;
    }
    kept.map(Bytes::from)
}

async fn discard(mut frames: BodyDataStream, most: usize) {
    let Ok(_place) = DISCARDING.try_acquire() else { return };
    let mut length = 0;
    while length <= most
        && let Some(Ok(frame)) = frames.next().await
    {
        length += frame.len();
        if length % DISCARDED_IN_A_TURN < frame.len() {
            let _turn = TURNS.acquire().await;
            tokio::task::yield_now().await;
        }
    }
}

//! How a trace passes between processes: W3C's `traceparent`. Until a process installs a tracer, all of it is inert.

use std::sync::LazyLock;

use opentelemetry::{
    Context, KeyValue,
    global::{self, BoxedTracer},
    propagation::{Extractor, Injector},
    trace::{SpanBuilder, SpanKind, TraceContextExt},
};
use tonic::{codegen::http::HeaderMap, metadata::MetadataMap};

/// Made at the first request, which is after a tracer has been installed.
static TRACER: LazyLock<BoxedTracer> = LazyLock::new(|| global::tracer("shardfleet"));

/// Starts a span, which ends when the last clone of the result is dropped.
pub fn start(span: SpanBuilder, parent: &Context) -> Context {
    parent.with_span(span.start_with_context(&*TRACER, parent))
}

/// The span of the caller who sent `headers`, if they name one.
pub fn caller(headers: &HeaderMap) -> Context {
    global::get_text_map_propagator(|propagator| propagator.extract_with_context(&Context::new(), &Incoming(headers)))
}

/// The span of an internal service's work for a traced request. Probes and other calls get none.
pub fn serving(name: &'static str, call: &MetadataMap, (key, value): (&'static str, &str)) -> Option<Context> {
    let caller = caller(call.as_ref());
    if !caller.span().span_context().is_sampled() {
        return None;
    }
    let span = SpanBuilder::from_name(name).with_kind(SpanKind::Server);
    Some(start(span.with_attributes([KeyValue::new(key, value.to_owned())]), &caller))
}

/// Names the current span in an outgoing call.
pub(crate) fn pass_on(call: &mut MetadataMap) {
    global::get_text_map_propagator(|propagator| propagator.inject(&mut Outgoing(call)));
}

struct Incoming<'a>(&'a HeaderMap);

impl Extractor for Incoming<'_> {
    fn get(&self, key: &str) -> Option<&str> {
        // W3C lets a longer `tracestate` be dropped. Each span would carry a copy.
        self.0.get(key)?.to_str().ok().filter(|value| value.len() <= 512)
    }

    fn keys(&self) -> Vec<&str> {
        self.0.keys().map(|key| key.as_str()).collect()
    }
}

struct Outgoing<'a>(&'a mut MetadataMap);

impl Injector for Outgoing<'_> {
    fn set(&mut self, key: &str, value: String) {
        if let (Ok(key), Ok(value)) = (key.parse::<tonic::metadata::AsciiMetadataKey>(), value.parse()) {
            self.0.insert(key, value);
        }
    }
}

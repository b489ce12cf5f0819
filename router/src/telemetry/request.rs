//! One request, from the port to its end. When the last handle to it goes, it is counted, its span ends and it is logged.

use std::{
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use axum::{
    extract::{MatchedPath, Request},
    http::{Method, StatusCode},
    response::Response,
};
use opentelemetry::{
    Array, Context, KeyValue, StringValue, Value,
    context::FutureExt,
    trace::{SpanBuilder, SpanKind, Status, TraceContextExt},
};
use shardfleet_proto::trace;
use tonic::Code;

use super::{
    metrics::{FINISHES, MetricsRegistry, ModelMetrics, Outcome, Requests},
    reason::Reason,
};
use crate::{error::Error, sync::lock};

/// Under one request, which may have a thousand sequences.
const MOST_SPANS: usize = 128;
const MOST_PATH_CHARACTERS: usize = 128;

/// A handle to a request's record. The default, for requests that are not recorded, does nothing.
#[derive(Clone, Default)]
pub(crate) struct RequestRecord(Option<Arc<Record>>);

struct Record {
    id: String,
    method: Method,
    path: String,
    received: Instant,
    trace: Context,
    is_logged: bool,
    facts: Mutex<Facts>,
}

/// Times count from the request's arrival.
#[derive(Default)]
struct Facts {
    model: Option<Arc<ModelMetrics>>,
    operation: Option<&'static str>,
    /// The last that it was given to.
    replica: Option<String>,
    status: Option<StatusCode>,
    outcome: Option<Outcome>,
    reason: Option<Reason>,
    /// The start of its key's SHA-256.
    key: Option<u32>,
    /// Whether a reply has begun and not ended.
    is_open: bool,
    prompt_tokens: Option<usize>,
    max_tokens: Option<usize>,
    cached_tokens: usize,
    generated_tokens: usize,
    finishes: [u64; FINISHES.len()],
    failovers: u64,
    /// Whether it asks for the rest of an earlier stream.
    is_resumed: bool,
    spans: usize,
    placed: Option<Duration>,
    started: Option<Duration>,
    first_token: Option<Duration>,
}

fn refusal(response: &Response) -> Option<Outcome> {
    let code = response.headers().get("grpc-status").map(|code| Code::from_bytes(code.as_bytes()));
    Some(match (code, response.status().as_u16()) {
        (Some(Code::Ok), _) | (None, ..=399) => return None,
        (Some(Code::Cancelled | Code::DeadlineExceeded), _) | (None, 499) => Outcome::Cancelled,
        (Some(Code::Unauthenticated | Code::PermissionDenied), _) | (None, 401 | 403) => Outcome::Unauthorized,
        (Some(Code::ResourceExhausted), _) | (None, 429) => Outcome::Overloaded,
        (Some(Code::Unavailable), _) | (None, 503 | 529) => Outcome::Unavailable,
        (Some(Code::Internal | Code::Unknown), _) | (None, 424 | 500..) => Outcome::Failed,
        _ => Outcome::Invalid,
    })
}

impl RequestRecord {
    /// Starts the record. It counts under `metrics.nameless` until it names a served model.
    pub fn open(request: &Request, id: &str, metrics: &MetricsRegistry, is_logged: bool) -> Self {
        let method = request.method();
        let route = request.extensions().get::<MatchedPath>().map_or("", MatchedPath::as_str);
        let span =
            SpanBuilder::from_name(format!("{method} {route}").trim_end().to_owned()).with_kind(SpanKind::Server);
        Self(Some(Arc::new(Record {
            id: id.to_owned(),
            method: method.clone(),
            path: request.uri().path().chars().take(MOST_PATH_CHARACTERS).collect(),
            received: Instant::now(),
            trace: trace::start(span, &trace::caller(request.headers())),
            is_logged,
            facts: Mutex::new(Facts { model: Some(metrics.nameless.clone()), ..Facts::default() }),
        })))
    }

    /// The head of its reply is on its way.
    pub fn answered(&self, response: &Response) {
        self.note(|facts, _| {
            facts.status = Some(response.status());
            facts.outcome = facts.outcome.or(refusal(response));
            let of_grpc = || response.extensions().get().map(|status: &tonic::Status| Reason::of(status.message()));
            facts.reason = facts.reason.take().or_else(|| response.extensions().get().cloned()).or_else(of_grpc);
        });
    }

    fn note(&self, change: impl FnOnce(&mut Facts, Duration)) {
        if let Some(record) = &self.0 {
            change(&mut lock(&record.facts), record.received.elapsed());
        }
    }

    /// Says what it asks for, as a `gen_ai.operation.name` such as "chat" or "embeddings".
    pub fn begin(&self, operation: &'static str) {
        self.note(|facts, _| facts.operation = Some(operation));
    }

    pub fn resumes(&self) {
        self.note(|facts, _| facts.is_resumed = true);
    }

    pub fn set_key(&self, key: Option<u32>) {
        self.note(|facts, _| facts.key = key);
    }

    pub fn set_model(&self, model: &Arc<ModelMetrics>) {
        self.note(|facts, _| facts.model = Some(model.clone()));
    }

    /// It is valid, and has this many tokens in all its inputs.
    pub fn accepted(&self, prompt_tokens: usize) {
        self.note(|facts, _| facts.prompt_tokens = Some(prompt_tokens));
    }

    /// It will generate with these settings, and counts as cancelled until [`Self::completed`] or [`Self::failed`].
    pub fn generates(&self, max_tokens: usize, temperature: f32, top_p: f32) {
        self.note(|facts, _| (facts.is_open, facts.max_tokens) = (true, Some(max_tokens)));
        if let Some(record) = self.recording() {
            record.trace.span().set_attributes([
                KeyValue::new("gen_ai.request.max_tokens", max_tokens as i64),
                KeyValue::new("gen_ai.request.temperature", as_typed(temperature)),
                KeyValue::new("gen_ai.request.top_p", as_typed(top_p)),
            ]);
        }
    }

    /// It will make images, and counts as cancelled in the same way.
    pub fn draws(&self) {
        self.note(|facts, _| facts.is_open = true);
    }

    pub fn choice_ended(&self, by_length: bool) {
        self.note(|facts, _| facts.finishes[usize::from(by_length)] += 1);
    }

    pub fn completed(&self, cached_tokens: usize) {
        self.note(|facts, _| (facts.is_open, facts.cached_tokens) = (false, cached_tokens));
    }

    /// Needed only where the reply's status does not tell.
    pub fn failed(&self, error: &Error) {
        self.note(|facts, _| {
            (facts.outcome, facts.reason) = (Some(error.into()), Some(Reason::of(&error.to_string())))
        });
    }

    /// Runs `work` in a span, which calls to other processes join.
    pub async fn during<T>(&self, name: &'static str, work: impl Future<Output = T>) -> T {
        work.with_context(self.child(name, Vec::new).unwrap_or_default()).await
    }

    pub(super) fn placed(&self, replica: &str) {
        self.note(|facts, now| (facts.replica, facts.placed) = (Some(replica.to_owned()), facts.placed.or(Some(now))));
    }

    pub(super) fn started(&self) {
        self.note(|facts, now| _ = facts.started.get_or_insert(now));
    }

    pub(super) fn first_token(&self) {
        self.note(|facts, now| _ = facts.first_token.get_or_insert(now));
    }

    pub(super) fn failed_over(&self) {
        self.note(|facts, _| facts.failovers += 1);
    }

    pub(super) fn generated(&self, tokens: usize) {
        self.note(|facts, _| facts.generated_tokens += tokens);
    }

    fn recording(&self) -> Option<&Record> {
        self.0.as_deref().filter(|record| record.trace.span().is_recording())
    }

    /// The request's span, while it may have more under it.
    pub(super) fn trace(&self) -> Context {
        let record = self.recording().filter(|record| lock(&record.facts).spans < MOST_SPANS);
        record.map(|record| record.trace.clone()).unwrap_or_default()
    }

    pub(super) fn child(&self, name: &'static str, attributes: impl FnOnce() -> Vec<KeyValue>) -> Option<Context> {
        let record = self.recording()?;
        let mut facts = lock(&record.facts);
        facts.spans += 1;
        let span = || trace::start(SpanBuilder::from_name(name).with_attributes(attributes()), &record.trace);
        (facts.spans <= MOST_SPANS).then(span)
    }
}

/// 0.7, and not the 0.699999988 that widening gives.
fn as_typed(value: f32) -> f64 {
    (f64::from(value) * 1e6).round() / 1e6
}

impl Drop for Record {
    fn drop(&mut self) {
        let (facts, total) = (std::mem::take(&mut *lock(&self.facts)), self.received.elapsed());
        let is_cut_short = facts.is_open || facts.status.is_none();
        let outcome = facts.outcome.unwrap_or(if is_cut_short { Outcome::Cancelled } else { Outcome::Ok });
        facts.model.iter().for_each(|model| facts.count(&mut lock(&model.requests), outcome, total));
        if self.trace.span().is_recording() {
            self.end_span(&facts, outcome);
        }
        if self.is_logged {
            self.log(&facts, outcome, total);
        }
    }
}

impl Facts {
    fn model(&self) -> Option<&str> {
        self.model.as_ref().map(|model| model.name.as_str()).filter(|name| !name.is_empty())
    }

    fn queued(&self) -> Option<Duration> {
        Some(self.started?.saturating_sub(self.placed?))
    }

    fn finish_reasons(&self) -> impl Iterator<Item = &'static str> {
        FINISHES.into_iter().zip(self.finishes).filter(|(_, count)| *count > 0).map(|(reason, _)| reason)
    }

    fn count(&self, metrics: &mut Requests, outcome: Outcome, total: Duration) {
        metrics.outcomes[outcome as usize] += 1;
        metrics.finishes.iter_mut().zip(self.finishes).for_each(|(sum, count)| *sum += count);
        // A client that gave up after a slow start still saw that start.
        self.queued().into_iter().for_each(|time| metrics.queue.add(time));
        self.first_token.into_iter().for_each(|time| metrics.first_token.add(time));
        let (Outcome::Ok, Some(prompt_tokens), Some(placed), Some(started)) =
            (outcome, self.prompt_tokens, self.placed, self.started)
        else {
            return;
        };
        let prefilled = self.first_token.unwrap_or(total);
        metrics.duration.add(total);
        metrics.validation.add(placed);
        metrics.prefill.add(prefilled.saturating_sub(started));
        metrics.inference.add(total - started);
        metrics.prompt_tokens.add(prompt_tokens);
        let Some(max_tokens) = self.max_tokens else { return };
        metrics.max_tokens.add(max_tokens);
        metrics.generated_tokens.add(self.generated_tokens);
        metrics.decode.add(total - prefilled);
        // Choices run side by side.
        let per_choice = self.generated_tokens as f64 / self.finishes.iter().sum::<u64>().max(1) as f64;
        if per_choice >= 2.0 {
            metrics.per_token.add((total - prefilled).div_f64(per_choice - 1.0));
        }
    }
}

impl Record {
    fn end_span(&self, facts: &Facts, outcome: Outcome) {
        let span = self.trace.span();
        span.set_attributes([
            KeyValue::new("http.request.method", self.method.to_string()),
            KeyValue::new("url.path", self.path.clone()),
            KeyValue::new("shardfleet.request_id", self.id.clone()),
            KeyValue::new("shardfleet.outcome", outcome.name()),
        ]);
        span.set_attributes(facts.status.map(|it| KeyValue::new("http.response.status_code", i64::from(it.as_u16()))));
        if let Some(operation) = facts.operation {
            span.update_name(facts.model().map_or(operation.to_owned(), |model| format!("{operation} {model}")));
            span.set_attribute(KeyValue::new("gen_ai.operation.name", operation));
            span.set_attribute(KeyValue::new("gen_ai.provider.name", "shardfleet"));
        }
        if let Some(model) = facts.model() {
            let keys = ["gen_ai.request.model", "gen_ai.response.model"];
            span.set_attributes(keys.map(|key| KeyValue::new(key, model.to_owned())));
        }
        if let Some(prompt_tokens) = facts.prompt_tokens {
            span.set_attribute(KeyValue::new("gen_ai.usage.input_tokens", prompt_tokens as i64));
            span.set_attribute(KeyValue::new("shardfleet.failovers", facts.failovers as i64));
        }
        if facts.max_tokens.is_some() {
            let reasons = Array::String(facts.finish_reasons().map(StringValue::from).collect());
            span.set_attributes([
                KeyValue::new("gen_ai.usage.output_tokens", facts.generated_tokens as i64),
                KeyValue::new("gen_ai.usage.cache_read.input_tokens", facts.cached_tokens as i64),
                KeyValue::new("gen_ai.response.finish_reasons", Value::Array(reasons)),
            ]);
        }
        if !matches!(outcome, Outcome::Ok | Outcome::Cancelled) {
            span.set_attribute(KeyValue::new("error.type", outcome.name()));
        }
        // The conventions leave a server's status alone for its client's mistakes.
        if matches!(outcome, Outcome::Unavailable | Outcome::Failed) {
            span.set_status(Status::error(outcome.name()));
        }
        span.end();
    }

    fn log(&self, facts: &Facts, outcome: Outcome, total: Duration) {
        let millis = |time: Duration| (time.as_secs_f64() * 1e4).round() / 10.0;
        let (span, generates) = (self.trace.span(), facts.max_tokens.is_some());
        let context = Some(span.span_context()).filter(|context| context.is_valid());
        tracing::info!(
            request_id = self.id,
            path = self.path,
            model = facts.model(),
            status = facts.status.map(|status| status.as_u16()),
            outcome = outcome.name(),
            reason = facts.reason.as_ref().map(|reason| reason.0.as_str()),
            key = facts.key.map(|key| format!("{key:08x}")),
            prompt_tokens = facts.prompt_tokens,
            cached_tokens = (generates && !facts.is_open).then_some(facts.cached_tokens),
            generated_tokens = generates.then_some(facts.generated_tokens),
            validation_ms = facts.placed.map(millis),
            queue_ms = facts.queued().map(millis),
            first_token_ms = facts.first_token.map(millis),
            total_ms = millis(total),
            replica = facts.replica.as_deref(),
            failovers = (facts.failovers > 0).then_some(facts.failovers),
            resumed = facts.is_resumed.then_some(true),
            trace_id = context.map(|context| tracing::field::display(context.trace_id())),
            "request"
        );
    }
}

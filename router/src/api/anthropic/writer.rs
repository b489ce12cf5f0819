//! Writes a message, or its events. A whole reply is made by the same steps as a streamed one.

use serde::Serialize;
use serde_json::{Value, json};
use utoipa::ToSchema;

use crate::{
    api::http::reply::Events,
    chat::{Piece, ToolCallDelta},
    tasks::generate::{Chunk, GenerationInfo, Reason, Stop},
    validate::json::parse,
};

/// Clients need one, and send it back unread.
const SIGNATURE: &str = "unsigned";

#[derive(Serialize, ToSchema)]
#[schema(as = AnthropicMessage)]
pub(super) struct Reply {
    id: String,
    r#type: &'static str,
    role: &'static str,
    model: String,
    /// Blocks of the type `thinking`, `text` and `tool_use`.
    #[schema(value_type = Vec<Object>)]
    content: Vec<Value>,
    /// `end_turn`, `max_tokens`, `stop_sequence` or `tool_use`.
    stop_reason: Option<&'static str>,
    stop_sequence: Option<String>,
    usage: Usage,
}

#[derive(Default, Serialize, ToSchema)]
#[schema(as = AnthropicUsage)]
struct Usage {
    /// Without those that came from the prefix cache.
    input_tokens: usize,
    cache_read_input_tokens: usize,
    /// Always 0, since filling the cache costs nothing more.
    cache_creation_input_tokens: usize,
    output_tokens: usize,
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Thinking,
    Text,
    ToolUse,
}

/// Where events go. There is none for a whole reply.
type Sink<'a, 'b> = &'a mut Option<&'b mut Events>;

pub(super) struct Writer {
    pub reply: Reply,
    /// The kind of the last block while that is open, and its text.
    open: Option<(Kind, String)>,
}

impl Writer {
    pub fn new(info: &GenerationInfo) -> Self {
        let reply = Reply {
            id: format!("msg_{:032x}", info.seed.draw("reply", 0)),
            r#type: "message",
            role: "assistant",
            model: info.model.clone(),
            content: Vec::new(),
            stop_reason: None,
            stop_sequence: None,
            usage: Usage::default(),
        };
        Self { reply, open: None }
    }

    pub fn write(&mut self, chunk: Chunk, mut events: Option<&mut Events>) {
        let events = &mut events;
        // Only with the first token is it known what the cache held.
        if chunk.first {
            self.reply.usage.cache_read_input_tokens = chunk.cached_tokens;
            self.reply.usage.input_tokens = chunk.usage.prompt_tokens - chunk.cached_tokens;
            emit(events, "message_start", || json!({"message": self.reply}));
        }
        chunk.pieces.into_iter().for_each(|piece| self.add(piece, events));
        let Some(finish) = chunk.finish else { return };
        self.end_block(events);
        self.reply.usage.output_tokens = finish.generated_tokens;
        (self.reply.stop_reason, self.reply.stop_sequence) = match (finish.reason, chunk.stop) {
            (Reason::ToolCalls, _) => (Some("tool_use"), None),
            (Reason::Length, _) => (Some("max_tokens"), None),
            (Reason::StopString, Some(Stop::Text(stop))) => (Some("stop_sequence"), Some(stop)),
            _ => (Some("end_turn"), None),
        };
        let Reply { stop_reason, stop_sequence, usage, .. } = &self.reply;
        let delta = json!({"stop_reason": stop_reason, "stop_sequence": stop_sequence});
        emit(events, "message_delta", || json!({"delta": delta, "usage": usage}));
        emit(events, "message_stop", || json!({}));
    }

    fn add(&mut self, piece: Piece, events: Sink) {
        let (kind, call, text) = match piece {
            Piece::Reasoning(text) => (Kind::Thinking, None, text),
            Piece::Text(text) => (Kind::Text, None, text),
            Piece::Call(ToolCallDelta { id, name, arguments, .. }) => (Kind::ToolUse, id.zip(name), arguments),
        };
        if call.is_some() || self.open.as_ref().is_none_or(|(open, _)| *open != kind) {
            self.end_block(events);
            let block = match (kind, call) {
                (Kind::Thinking, _) => json!({"type": "thinking", "thinking": "", "signature": ""}),
                (_, Some((id, name))) => json!({"type": "tool_use", "id": id, "name": name, "input": {}}),
                _ => json!({"type": "text", "text": ""}),
            };
            emit(events, "content_block_start", || json!({"index": self.reply.content.len(), "content_block": block}));
            self.reply.content.push(block);
            self.open = Some((kind, String::new()));
        }
        match &mut self.open {
            Some((_, whole)) if events.is_none() => *whole += &text,
            _ if text.is_empty() => {}
            _ => self.emit_delta(
                events,
                match kind {
                    Kind::Thinking => json!({"type": "thinking_delta", "thinking": text}),
                    Kind::Text => json!({"type": "text_delta", "text": text}),
                    Kind::ToolUse => json!({"type": "input_json_delta", "partial_json": text}),
                },
            ),
        }
    }

    fn end_block(&mut self, events: Sink) {
        let Some((kind, text)) = self.open.take() else { return };
        let block = self.reply.content.last_mut().expect("it was begun");
        match kind {
            Kind::Thinking => (block["thinking"], block["signature"]) = (text.into(), SIGNATURE.into()),
            Kind::Text => block["text"] = text.into(),
            // Arguments that were cut short are no object.
            Kind::ToolUse => block["input"] = parse(&text).ok().filter(Value::is_object).unwrap_or(json!({})),
        }
        if kind == Kind::Thinking {
            self.emit_delta(events, json!({"type": "signature_delta", "signature": SIGNATURE}));
        }
        emit(events, "content_block_stop", || json!({"index": self.reply.content.len() - 1}));
    }

    fn emit_delta(&self, events: Sink, delta: Value) {
        emit(events, "content_block_delta", || json!({"index": self.reply.content.len() - 1, "delta": delta}));
    }
}

fn emit(events: Sink, name: &str, fields: impl FnOnce() -> Value) {
    #[derive(Serialize)]
    struct Event<'a> {
        r#type: &'a str,
        #[serde(flatten)]
        fields: Value,
    }
    if let Some(events) = events {
        events.named(name, &Event { r#type: name, fields: fields() });
    }
}

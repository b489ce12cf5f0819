//! Writes a response, and as it grows, its events. A whole reply is made by the same steps as a streamed one.

use std::sync::Arc;

use serde::Serialize;
use serde_json::{Map, Value, json};
use utoipa::ToSchema;

use super::tools::Namespaces;
use crate::{
    api::{http::reply::Events, intake::parsed_size},
    chat::{Piece, ToolCallDelta},
    cluster::FleetResponses,
    error::Error,
    responses::{Item, Stored},
    tasks::generate::{Chunk, Finish, GenerationInfo, Reason, ReplySeed},
};

/// What a response takes from its request.
pub(super) struct Setup {
    echoed: Map<String, Value>,
    namespaces: Namespaces,
    /// The input, if the response is to be stored.
    items: Option<Vec<Arc<Item>>>,
    /// About the memory that it holds.
    pub bytes: usize,
}

impl Setup {
    pub fn new(echoed: Map<String, Value>, namespaces: Namespaces, items: Option<Vec<Arc<Item>>>) -> Self {
        let of_echo = parsed_size::of_json(&serde_json::to_vec(&echoed).expect("a map serialises"));
        let bytes = of_echo + items.iter().flatten().map(|item| item.json.len()).sum::<usize>();
        Self { echoed, namespaces, items, bytes }
    }
}

/// A response. It also repeats the request's settings, such as `tools`.
#[derive(Serialize, ToSchema)]
#[schema(as = ResponseObject)]
pub(super) struct Reply {
    id: String,
    object: &'static str,
    created_at: u64,
    model: String,
    /// `in_progress`, `completed`, `incomplete` or `failed`.
    status: &'static str,
    /// Items of the type `reasoning`, `message`, `function_call` and `custom_tool_call`.
    #[schema(value_type = Vec<Object>)]
    output: Vec<Value>,
    #[schema(value_type = Option<Object>)]
    usage: Value,
    #[schema(value_type = Option<Object>)]
    error: Value,
    #[schema(value_type = Option<Object>)]
    incomplete_details: Value,
    /// Whether it is stored.
    store: bool,
    #[serde(flatten)]
    #[schema(ignore)]
    echoed: Map<String, Value>,
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Reasoning,
    Message,
    Function,
    Custom,
}

impl Kind {
    /// The start of its ids, the name of its events, and the key of its whole text in the last of those.
    fn words(self) -> (&'static str, &'static str, &'static str) {
        match self {
            Self::Reasoning => ("rs", "reasoning_text", "text"),
            Self::Message => ("msg", "output_text", "text"),
            Self::Function => ("fc", "function_call_arguments", "arguments"),
            Self::Custom => ("ctc", "custom_tool_call_input", "input"),
        }
    }
}

/// The item that is being written.
struct Open {
    kind: Kind,
    item: Value,
    text: String,
}

fn new_id(seed: ReplySeed, prefix: &str, index: usize) -> String {
    format!("{prefix}_{:032x}", seed.draw(prefix, index))
}

fn output_text(text: &str) -> Value {
    json!({"type": "output_text", "text": text, "annotations": [], "logprobs": []})
}

/// Where events go. There is none for a whole reply.
type Sink<'a, 'b> = &'a mut Option<&'b mut Events>;

pub(super) struct Writer {
    pub reply: Reply,
    open: Option<Open>,
    sequence_number: usize,
    namespaces: Namespaces,
    items: Option<Vec<Arc<Item>>>,
    store: Arc<FleetResponses>,
    owner: u64,
    seed: ReplySeed,
}

impl Writer {
    pub fn new(
        Setup { echoed, namespaces, items, .. }: Setup,
        info: &GenerationInfo,
        store: Arc<FleetResponses>,
        owner: u64,
    ) -> Self {
        let reply = Reply {
            id: new_id(info.seed, "resp", 0),
            object: "response",
            created_at: info.seed.created,
            model: info.model.clone(),
            status: "in_progress",
            output: Vec::new(),
            usage: Value::Null,
            error: Value::Null,
            incomplete_details: Value::Null,
            store: items.is_some(),
            echoed,
        };
        Self { reply, open: None, sequence_number: 0, namespaces, items, store, owner, seed: info.seed }
    }

    pub fn open(&mut self, events: &mut Events) {
        for name in ["created", "in_progress"] {
            self.emit_reply(&mut Some(events), name);
        }
    }

    pub fn write(&mut self, chunk: Chunk, mut events: Option<&mut Events>) {
        let events = &mut events;
        for piece in chunk.pieces {
            let (kind, call, text) = match piece {
                Piece::Reasoning(text) => (Kind::Reasoning, None, text),
                Piece::Text(text) => (Kind::Message, None, text),
                Piece::Call(ToolCallDelta { id, name, arguments, is_custom, .. }) => {
                    (if is_custom { Kind::Custom } else { Kind::Function }, id.zip(name), arguments)
                }
            };
            if call.is_some() || self.open.as_ref().is_none_or(|open| open.kind != kind) {
                self.end_item("completed", events);
                self.begin_item(kind, call, events);
            }
            if !text.is_empty() {
                self.emit_inside(events, &format!("{}.delta", kind.words().1), |_| json!({"delta": text}));
                self.open.as_mut().expect("one was begun").text += &text;
            }
        }
        if let Some(finish) = chunk.finish {
            self.finish(finish, events);
        }
    }

    /// No event says that the open item is done, since a client would then run half a call.
    pub fn fail(&mut self, error: &Error, events: &mut Events) {
        self.end_item("incomplete", &mut None);
        let code = if matches!(error, Error::Invalid { .. }) { "invalid_prompt" } else { "server_error" };
        (self.reply.status, self.reply.store) = ("failed", false);
        self.reply.error = json!({"code": code, "message": error.to_string()});
        self.emit_reply(&mut Some(events), "failed");
    }

    fn begin_item(&mut self, kind: Kind, call: Option<(String, String)>, events: Sink) {
        let (prefix, _, key) = kind.words();
        let mut item = match kind {
            // Clients add the deltas to a part that must be there already.
            Kind::Reasoning => {
                json!({"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": ""}]})
            }
            Kind::Message => json!({"type": "message", "role": "assistant", "content": []}),
            Kind::Function => json!({"type": "function_call", key: ""}),
            Kind::Custom => json!({"type": "custom_tool_call", key: ""}),
        };
        (item["id"], item["status"]) =
            (new_id(self.seed, prefix, self.reply.output.len()).into(), "in_progress".into());
        if let Some((id, called)) = call {
            let (namespace, name) = self.namespaces.of(&called);
            (item["call_id"], item["name"]) = (id.into(), name.into());
            namespace.into_iter().for_each(|namespace| item["namespace"] = namespace.into());
        }
        let index = self.reply.output.len();
        self.emit(events, "output_item.added", |_| json!({"output_index": index, "item": item}));
        self.open = Some(Open { kind, item, text: String::new() });
        if kind == Kind::Message {
            self.emit_inside(events, "content_part.added", |_| json!({"part": output_text("")}));
        }
    }

    fn end_item(&mut self, status: &'static str, events: Sink) {
        let Some((kind, (_, name, key))) = self.open.as_ref().map(|open| (open.kind, open.kind.words())) else {
            return;
        };
        self.emit_inside(events, &format!("{name}.done"), |open| match kind {
            Kind::Function => json!({key: open.text, "name": open.item["name"]}),
            _ => json!({key: open.text}),
        });
        if kind == Kind::Message {
            self.emit_inside(events, "content_part.done", |open| json!({"part": output_text(&open.text)}));
        }
        let Open { mut item, text, .. } = self.open.take().expect("it is open");
        match kind {
            Kind::Reasoning => item["content"][0]["text"] = text.into(),
            Kind::Message => item["content"] = json!([output_text(&text)]),
            Kind::Function | Kind::Custom => item[key] = text.into(),
        }
        item["status"] = status.into();
        let index = self.reply.output.len();
        self.emit(events, "output_item.done", |_| json!({"output_index": index, "item": item}));
        self.reply.output.push(item);
    }

    fn finish(&mut self, finish: Finish, events: Sink) {
        let Finish { reason, prompt_tokens, generated_tokens, cached_tokens, reasoning_tokens, .. } = finish;
        let is_cut = reason == Reason::Length;
        match self.open.as_ref().map(|open| open.kind) {
            _ if is_cut => self.end_item("incomplete", events),
            Some(Kind::Function | Kind::Custom) if reason != Reason::ToolCalls => self.end_item("incomplete", events),
            // Clients wait for an answer, even an empty one.
            None | Some(Kind::Reasoning) if reason != Reason::ToolCalls => {
                self.end_item("completed", events);
                self.begin_item(Kind::Message, None, events);
            }
            _ => {}
        }
        self.end_item("completed", events);
        self.reply.status = if is_cut { "incomplete" } else { "completed" };
        self.reply.incomplete_details = is_cut.then(|| json!({"reason": "max_output_tokens"})).into();
        self.reply.usage = json!({
            "input_tokens": prompt_tokens,
            "input_tokens_details": {"cached_tokens": cached_tokens, "cache_write_tokens": 0},
            "output_tokens": generated_tokens,
            "output_tokens_details": {"reasoning_tokens": reasoning_tokens},
            "total_tokens": prompt_tokens + generated_tokens,
        });
        // Before the last event, after which the client may refer to it.
        self.keep();
        self.emit_reply(events, self.reply.status);
    }

    fn keep(&mut self) {
        let Some(mut items) = self.items.take() else { return };
        let own = |item: &Value| Item::new(item["id"].as_str().map(String::from), item.to_string());
        items.extend(self.reply.output.iter().map(own));
        let json = serde_json::to_vec(&self.reply).expect("a reply serialises").into_boxed_slice();
        self.reply.store = self.store.local.has_room_for(&items, json.len());
        if self.reply.store {
            self.store.insert(self.owner, self.reply.id.clone(), Stored { json: json.into(), items });
        }
    }

    fn emit_reply(&mut self, events: Sink, name: &str) {
        self.emit(events, name, |writer| json!({"response": writer.reply}));
    }

    /// An event about the open item.
    fn emit_inside(&mut self, events: Sink, name: &str, fields: impl FnOnce(&Open) -> Value) {
        self.emit(events, name, |writer| {
            let open = writer.open.as_ref().expect("an item is open");
            let mut event = fields(open);
            (event["item_id"], event["output_index"]) = (open.item["id"].clone(), writer.reply.output.len().into());
            if matches!(open.kind, Kind::Reasoning | Kind::Message) {
                event["content_index"] = 0.into();
            }
            if name.starts_with("output_text") {
                event["logprobs"] = json!([]);
            }
            event
        });
    }

    fn emit(&mut self, events: Sink, name: &str, fields: impl FnOnce(&Self) -> Value) {
        #[derive(Serialize)]
        struct Event<'a> {
            r#type: &'a str,
            sequence_number: usize,
            #[serde(flatten)]
            fields: Value,
        }
        if let Some(events) = events {
            let (name, sequence_number) = (&format!("response.{name}"), self.sequence_number);
            events.named(name, &Event { r#type: name, sequence_number, fields: fields(self) });
            self.sequence_number += 1;
        }
    }
}

//! Input items as a chat's messages.

use serde_json::Value;

use super::tools::Namespaces;
use crate::{
    api::http::{
        skipped::SkippedTools,
        turns::{Turns, take, take_required_text, take_text},
    },
    chat::{Content, Message, Part, PastCall, Picture},
    error::Error,
    validate::excerpt,
};

pub(super) struct History<'a> {
    pub turns: Turns,
    pub namespaces: &'a Namespaces,
    pub skipped: &'a mut SkippedTools,
}

impl History<'_> {
    /// Adds the item that was given in `field`.
    pub fn add(&mut self, mut item: Value, field: &str) -> Result<(), Error> {
        if !item.is_object() {
            return Err(Error::invalid(field, "must be an object"));
        }
        let item = &mut item;
        match take_text(item, field, "type")?.as_deref().unwrap_or("message") {
            "message" => match take_required_text(item, field, "role")?.as_str() {
                "assistant" => self.turns.assistant().texts.extend(texts(item, field, "content")?),
                role @ ("system" | "developer" | "user") => {
                    self.turns.push(Message::new(role, Content::from_iter(parts(item, field, "content")?)))
                }
                _ => {
                    return Err(Error::invalid(
                        format!("{field}.role"),
                        "must be system, developer, user or assistant",
                    ));
                }
            },
            "reasoning" => {
                let (content, summary) = (texts(item, field, "content")?, texts(item, field, "summary")?);
                // OpenAI's own are encrypted, and leave nothing to show.
                if let Some(thoughts) = [content, summary].into_iter().find(|texts| !texts.is_empty()) {
                    self.turns.assistant().thoughts.extend(thoughts);
                }
            }
            kind @ ("function_call" | "custom_tool_call") => {
                let (id, name) = (take_text(item, field, "call_id")?, take_required_text(item, field, "name")?);
                let name = self.namespaces.flat_name(item["namespace"].as_str(), name);
                self.turns.assistant().calls.push(match kind {
                    "function_call" => PastCall::function(id, name, Some(take(item, "arguments"))),
                    _ => PastCall::custom(id, name, take_text(item, field, "input")?),
                });
            }
            "function_call_output" | "custom_tool_call_output" => {
                let id = take_text(item, field, "call_id")?.unwrap_or_default();
                let output = Content::from_iter(parts(item, field, "output")?);
                self.turns.push(Message::new("tool", output).with("tool_call_id", id));
            }
            // What a hosted tool did, in a conversation that began elsewhere.
            kind if kind.ends_with("_call") || kind.ends_with("_output") || kind.starts_with("mcp_") => {
                self.skipped.add(kind);
            }
            other => {
                return Err(Error::invalid(
                    format!("{field}.type"),
                    format!("is {:?}, which is not supported", excerpt(other)),
                ));
            }
        }
        Ok(())
    }
}

/// What the assistant has said or thought.
fn texts(item: &mut Value, field: &str, key: &str) -> Result<Vec<String>, Error> {
    let text = |part| match part {
        Part::Text(text) => Ok(text),
        Part::Picture(picture) => Err(Error::invalid(picture.field, "is a picture, which the assistant cannot send")),
    };
    parts(item, field, key)?.into_iter().map(text).collect()
}

/// The string at `key`, or each part there.
fn parts(item: &mut Value, field: &str, key: &str) -> Result<Vec<Part>, Error> {
    let field = format!("{field}.{key}");
    match take(item, key) {
        Value::Null => Ok(Vec::new()),
        Value::String(text) => Ok(vec![Part::Text(text)]),
        Value::Array(parts) => {
            parts.into_iter().enumerate().map(|(at, it)| part(it, format!("{field}[{at}]"))).collect()
        }
        // Lua's empty list.
        Value::Object(fields) if fields.is_empty() => Ok(Vec::new()),
        _ => Err(Error::invalid(&field, "must be a string or a list of parts")),
    }
}

fn part(mut part: Value, field: String) -> Result<Part, Error> {
    match part["type"].as_str().unwrap_or("text") {
        "refusal" => take_required_text(&mut part, &field, "refusal").map(Part::Text),
        kind if kind.ends_with("text") => take_required_text(&mut part, &field, "text").map(Part::Text),
        "input_image" => match take_text(&mut part, &field, "image_url")? {
            Some(url) => Picture::of_url(field, url).map(Part::Picture),
            None => Err(Error::invalid(field, "needs an `image_url`: this server stores no files")),
        },
        other => {
            let problem = format!("has the type {:?}, but only text and input_image are supported", excerpt(other));
            Err(Error::invalid(field, problem))
        }
    }
}

//! Content blocks as a chat's messages.

use serde_json::{Value, json};

use crate::{
    api::http::{
        skipped::SkippedTools,
        turns::{Turns, take, take_required_text, take_text},
    },
    chat::{Content, Message, Part, PastCall, Picture},
    error::Error,
    validate::excerpt,
};

/// Starts a block that Claude Code changes with every request, which would defeat the prefix cache.
const BILLING: &str = "x-anthropic-billing-header:";

pub(super) struct History<'a> {
    pub turns: Turns,
    pub skipped: &'a mut SkippedTools,
}

impl History<'_> {
    pub fn add_system(&mut self, content: Value, field: &str) -> Result<(), Error> {
        let mut texts = texts(content, field)?;
        if let Some(first) = texts.first_mut().filter(|first| first.starts_with(BILLING)) {
            *first = first.split_once('\n').map_or("", |(_, rest)| rest).into();
        }
        texts.retain(|text| !text.is_empty());
        if !texts.is_empty() {
            self.turns.push(Message::new("system", texts.join("\n")));
        }
        Ok(())
    }

    /// Adds the message that was given in `field`.
    pub fn add(&mut self, mut message: Value, field: &str) -> Result<(), Error> {
        let (content, inner) = (take(&mut message, "content"), &format!("{field}.content"));
        match take_required_text(&mut message, field, "role")?.as_str() {
            "system" => self.add_system(content, inner),
            "user" => self.add_user(blocks(content, inner)?),
            "assistant" => self.add_assistant(blocks(content, inner)?),
            _ => Err(Error::invalid(format!("{field}.role"), "must be user, assistant or system")),
        }
    }

    /// Results come first, and any text after them.
    fn add_user(&mut self, blocks: Vec<(String, Value)>) -> Result<(), Error> {
        let (mut said, mut has_results) = (Vec::new(), false);
        for (field, mut block) in blocks {
            if block["type"] != "tool_result" {
                said.push(part((field, block))?);
                continue;
            }
            let id = take_required_text(&mut block, &field, "tool_use_id")?;
            let content = Some(take(&mut block, "content")).filter(|content| !content.is_null());
            let parts = self::blocks(content.unwrap_or("".into()), &format!("{field}.content"))?.into_iter().map(part);
            let result: Content = parts.collect::<Result<_, _>>()?;
            // No template has a place for the flag.
            let result = if block["is_error"] == true { result.prefixed("Error: ") } else { result };
            self.turns.push(Message::new("tool", result).with("tool_call_id", id));
            has_results = true;
        }
        if !said.is_empty() || !has_results {
            self.turns.push(Message::new("user", Content::from_iter(said)));
        }
        Ok(())
    }

    fn add_assistant(&mut self, blocks: Vec<(String, Value)>) -> Result<(), Error> {
        let turn = self.turns.assistant();
        for (field, mut block) in blocks {
            match block["type"].as_str().unwrap_or_default() {
                "thinking" => turn.thoughts.extend(take_text(&mut block, &field, "thinking")?),
                "redacted_thinking" => {}
                "tool_use" => {
                    let (id, name) =
                        (take_text(&mut block, &field, "id")?, take_required_text(&mut block, &field, "name")?);
                    turn.calls.push(PastCall::function(id, name, Some(take(&mut block, "input"))));
                }
                // What a hosted tool did, in a conversation that began elsewhere.
                kind if kind.ends_with("_tool_use") || kind.ends_with("_tool_result") => self.skipped.add(kind),
                _ => turn.texts.push(text(block, &field)?),
            }
        }
        Ok(())
    }
}

/// Each with the field that it was given in.
fn blocks(content: Value, field: &str) -> Result<Vec<(String, Value)>, Error> {
    match content {
        Value::String(text) => {
            Ok(vec![(field.into(), Value::from_iter([("type", json!("text")), ("text", text.into())]))])
        }
        Value::Array(blocks) => Ok((0..).map(|at| format!("{field}[{at}]")).zip(blocks).collect()),
        _ => Err(Error::invalid(field, "must be a string or a list of blocks")),
    }
}

fn texts(content: Value, field: &str) -> Result<Vec<String>, Error> {
    blocks(content, field)?.into_iter().map(|(field, block)| text(block, &field)).collect()
}

fn part((field, mut block): (String, Value)) -> Result<Part, Error> {
    if block["type"] != "image" {
        return text(block, &field).map(Part::Text);
    }
    let (mut source, inner) = (take(&mut block, "source"), format!("{field}.source"));
    match source["type"].as_str() {
        Some("base64") => Picture::of_base64(field, &take_required_text(&mut source, &inner, "data")?),
        Some("url") => Picture::of_url(field, take_required_text(&mut source, &inner, "url")?),
        _ => Err(Error::invalid(inner, "must have the `type` base64 or url: this server stores no files")),
    }
    .map(Part::Picture)
}

fn text(mut block: Value, field: &str) -> Result<String, Error> {
    match block["type"].as_str() {
        Some("text") => take_required_text(&mut block, field, "text"),
        Some("tool_reference") => take_required_text(&mut block, field, "tool_name"),
        Some("document") if block["source"]["type"] == "text" => {
            take_required_text(&mut block["source"], &format!("{field}.source"), "data")
        }
        Some(other) => Err(Error::invalid(
            field,
            format!(
                "has the type {:?}, but only text is supported here, and images from the user or a tool",
                excerpt(other)
            ),
        )),
        None => Err(Error::invalid(field, "must be an object with a `type`")),
    }
}

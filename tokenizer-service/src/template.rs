//! Chat templates, chosen and rendered as transformers' `apply_chat_template` does.

use std::io;

use minijinja::{AutoEscape, Environment, ErrorKind, Value, syntax::SyntaxConfig, value::Serde};
use serde_json::json;

use crate::{
    Chat, Error, python,
    settings::{DEFAULT, Settings, TOOL_USE, TemplateSource},
};

/// One unit is an instruction or 64 bytes of data. This renders tens of thousands of messages and stops a runaway
/// template within about a second.
const FUEL: u64 = 10_000_000;
/// Of a rendered prompt. A template can repeat what it is given.
const MAX_PROMPT_BYTES: usize = 64 << 20;
const MAX_GENERATION_TAGS: usize = 256;
/// Appended to a message that is to be continued, to find its end in the rendered text. The trailing space shows
/// whether the template trims.
const END_MARK: &str = "CONTINUE_FINAL_MESSAGE_TAG ";

pub(crate) struct Templates {
    environment: Environment<'static>,
    /// The text of them all.
    pub source: String,
    pub default: Option<String>,
    /// Whether they show a message's content only as a list of parts, as some that were made for pictures do.
    needs_parts: bool,
}

impl Templates {
    pub fn new(settings: Settings, sources: &[TemplateSource]) -> Result<Self, Error> {
        let mut environment = Environment::new();
        let syntax = SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build();
        environment.set_syntax(syntax.expect("the delimiters are the default ones"));
        environment.set_auto_escape_callback(|_| AutoEscape::None);
        environment.set_fuel(Some(FUEL));
        python::install(&mut environment);
        for (name, token) in settings.special_tokens {
            environment.add_global(name, Serde(token));
        }
        let source = sources.iter().map(|template| template.text.as_str()).collect();
        let default = sources.iter().find(|each| each.name == DEFAULT).map(|each| each.text.clone());
        let mut templates = Self { environment, source, default, needs_parts: false };
        for source in sources {
            let broken = |e| Error::load(&source.path, format!("the chat template is broken: {e}"));
            templates.compile(source).and_then(|()| templates.try_out(source.name)).map_err(broken)?;
        }
        let shows = |content| {
            let chat = Chat::new(vec![json!({"role": "user", "content": content})]);
            templates.render(&chat).is_ok_and(|prompt| prompt.contains("probe_text"))
        };
        templates.needs_parts = !shows(json!("probe_text")) && shows(text_part("probe_text".into()));
        Ok(templates)
    }

    /// Compiles a template. transformers' `{% generation %}` only marks text for training, so it becomes a plain
    /// scope. Letting the parser point at each tag spares look-alikes in strings and comments.
    fn compile(&mut self, source: &TemplateSource) -> Result<(), minijinja::Error> {
        let mut text = source.text.replace("\r\n", "\n").replace('\r', "\n");
        for _ in 0..MAX_GENERATION_TAGS {
            let Err(error) = self.add(source.name, &text) else { return Ok(()) };
            let range = error.range().unwrap_or_default();
            match text.get(range.clone()) {
                Some("generation") => text.replace_range(range, "with"),
                Some("endgeneration") => text.replace_range(range, "endwith"),
                _ => return Err(error),
            }
        }
        self.add(source.name, &text)
    }

    fn add(&mut self, name: &'static str, text: &str) -> Result<(), minijinja::Error> {
        let text = python::rewrite(text, name, self.environment.syntax())?;
        self.environment.add_template_owned(name, text)
    }

    /// Finds the faults that only show when a template runs. It is free to refuse this particular conversation.
    fn try_out(&self, name: &str) -> Result<(), minijinja::Error> {
        use ErrorKind::{OutOfFuel, TemplateNotFound, UnknownFilter, UnknownFunction, UnknownMethod, UnknownTest};
        let chat = Chat::new(vec![json!({"role": "user", "content": "Hello"})]);
        match self.run(name, &chat.messages, &chat) {
            Err(e)
                if [OutOfFuel, TemplateNotFound, UnknownFilter, UnknownFunction, UnknownTest].contains(&e.kind()) =>
            {
                Err(e)
            }
            // A method of an undefined value only means that the template wanted more input.
            Err(e) if e.kind() == UnknownMethod && e.detail().is_some_and(|text| text.starts_with("string")) => Err(e),
            _ => Ok(()),
        }
    }

    pub fn render(&self, chat: &Chat) -> Result<String, Error> {
        check(chat)?;
        let has = |name| self.environment.get_template(name).is_ok();
        let name = if chat.tools.is_some() && has(TOOL_USE) { TOOL_USE } else { DEFAULT };
        if !has(name) {
            return Err(refusal("this model's only template is for conversations with tools"));
        }
        let mut messages = chat.messages.clone();
        messages.iter_mut().for_each(normalise);
        for content in messages.iter_mut().filter_map(|message| message.get_mut("content")) {
            if self.needs_parts && content.is_string() {
                *content = text_part(content.take());
            }
        }
        if chat.continue_final_message {
            final_text(&mut messages)
                .ok_or_else(|| refusal("the last message has no text to continue"))?
                .push_str(END_MARK);
        }
        let rendered = self.run(name, &messages, chat).map_err(|error| match error.kind() {
            ErrorKind::OutOfFuel => refusal("rendering it takes too long; send fewer or shorter messages"),
            ErrorKind::WriteFailure => Error::Template(format!("it becomes more than {MAX_PROMPT_BYTES} bytes")),
            _ => Error::Template(error.to_string()),
        })?;
        if chat.continue_final_message { cut_at_mark(rendered) } else { Ok(rendered) }
    }

    fn run(&self, name: &str, messages: &[serde_json::Value], chat: &Chat) -> Result<String, minijinja::Error> {
        let standard = [
            ("messages", Value::from(Serde(messages))),
            ("tools", Value::from(Serde(&chat.tools))),
            ("documents", Value::from(())),
            ("add_generation_prompt", Value::from(chat.add_generation_prompt)),
        ];
        let given = chat.variables.iter().map(|(name, value)| (name.as_str(), Value::from(Serde(value))));
        let (variables, mut prompt) = (Value::from_pairs(standard.into_iter().chain(given)), BoundedPrompt(Vec::new()));
        self.environment.get_template(name)?.render_captured_to(variables, &mut prompt)?;
        Ok(String::from_utf8(prompt.0).expect("a template writes text"))
    }
}

struct BoundedPrompt(Vec<u8>);

impl io::Write for BoundedPrompt {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.0.len() + bytes.len() > MAX_PROMPT_BYTES {
            return Err(io::ErrorKind::StorageFull.into());
        }
        self.0.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn text_part(text: serde_json::Value) -> serde_json::Value {
    json!([{"type": "text", "text": text}])
}

fn refusal(reason: &str) -> Error {
    Error::Template(reason.to_owned())
}

fn check(chat: &Chat) -> Result<(), Error> {
    if chat.messages.is_empty() {
        return Err(refusal("it has no messages"));
    }
    if chat.add_generation_prompt && chat.continue_final_message {
        return Err(refusal("continue_final_message needs add_generation_prompt to be false"));
    }
    match ["messages", "tools", "add_generation_prompt"].iter().find(|&&name| chat.variables.contains_key(name)) {
        Some(name) => Err(Error::Template(format!("{name} is a field of the request, not a template variable"))),
        None => Ok(()),
    }
}

/// As transformers does: drops null fields, and fills in the two names by which templates read a message's reasoning.
fn normalise(message: &mut serde_json::Value) {
    let Some(fields) = message.as_object_mut() else { return };
    fields.retain(|_, value| !value.is_null());
    let reasoning = ["reasoning_content", "thinking", "reasoning"].iter().find_map(|&key| fields.get(key));
    let Some(reasoning) = reasoning.cloned() else { return };
    let thinking = fields.shift_remove("thinking").unwrap_or_else(|| reasoning.clone());
    fields.shift_insert(0, "thinking".into(), thinking);
    fields.insert("reasoning_content".into(), reasoning);
}

fn final_text(messages: &mut [serde_json::Value]) -> Option<&mut String> {
    let text = match messages.last_mut()?.get_mut("content")? {
        serde_json::Value::Array(parts) => parts.iter_mut().rev().find_map(|part| part.get_mut("text"))?,
        content => content,
    };
    if let serde_json::Value::String(text) = text { Some(text) } else { None }
}

fn cut_at_mark(mut rendered: String) -> Result<String, Error> {
    let lost = || refusal("the template leaves out the last message, so it cannot be continued");
    let mark = rendered.rfind(END_MARK.trim_end()).ok_or_else(lost)?;
    let template_trims = !rendered[mark..].starts_with(END_MARK);
    rendered.truncate(if template_trims { rendered[..mark].trim_end_matches(python::is_space).len() } else { mark });
    Ok(rendered)
}

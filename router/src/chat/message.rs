//! One message as clients send it, and as templates expect it.

use serde::Deserialize;
use serde_json::{Map, Value, json};
use utoipa::ToSchema;

use super::{
    content::{self, Picture},
    tools::CUSTOM_INPUT,
};
use crate::{
    error::Error,
    validate::{excerpt, json::parse},
};

const ROLES: &str = "system, developer, user, assistant or tool";

/// One turn. Other keys, such as `name` and `tool_call_id`, pass through to the template.
#[derive(Deserialize, ToSchema)]
pub(crate) struct Message {
    #[schema(value_type = String, pattern = "^(system|developer|user|assistant|tool)$")]
    role: Option<String>,
    content: Option<Content>,
    tool_calls: Option<Vec<PastCall>>,
    #[serde(flatten)]
    #[schema(ignore)]
    other: Map<String, Value>,
    /// Those whose markers are in `content`.
    #[serde(skip)]
    pictures: Vec<Picture>,
}

#[derive(Deserialize, ToSchema)]
#[serde(untagged, expecting = "expected a string or a list of parts")]
#[schema(as = MessageContent)]
enum Content {
    Text(String),
    Parts(Vec<Part>),
}

#[derive(Deserialize, ToSchema)]
struct Part {
    #[schema(value_type = String, pattern = "^(text|image_url)$")]
    r#type: Option<String>,
    text: Option<String>,
    refusal: Option<String>,
    /// `{"url": ...}`, with a `data:` URL or one of --allowed-media-domains.
    #[schema(value_type = Option<Object>)]
    image_url: Option<Value>,
    /// A thought as Mistral and Anthropic return it: a string, or a list of text parts.
    #[schema(ignore)]
    thinking: Option<Value>,
}

/// A call that the assistant made in an earlier turn. It has `function` or `custom`.
#[derive(Deserialize, ToSchema)]
pub(crate) struct PastCall {
    id: Option<Value>,
    function: Option<PastFunction>,
    custom: Option<PastCustom>,
}

#[derive(Deserialize, ToSchema)]
struct PastFunction {
    name: String,
    /// A JSON object, usually in a string.
    arguments: Option<Value>,
}

#[derive(Deserialize, ToSchema)]
struct PastCustom {
    name: String,
    input: Option<String>,
}

impl Message {
    pub fn new(role: &str, content: impl Into<content::Content>) -> Self {
        let content::Content { text, pictures } = content.into();
        Self {
            role: Some(role.into()),
            content: Some(Content::Text(text)),
            tool_calls: None,
            other: Map::new(),
            pictures,
        }
    }

    /// Sets another key for the template, unless `value` is empty.
    pub fn with(mut self, key: &str, value: String) -> Self {
        self.other.extend((!value.is_empty()).then(|| (key.into(), value.into())));
        self
    }

    pub fn with_calls(self, calls: Vec<PastCall>) -> Self {
        Self { tool_calls: Some(calls), ..self }
    }

    /// With a role that templates know, plain text as content, and each call's arguments as an object. Its pictures join
    /// `pictures`.
    pub(super) fn normalise(mut self, index: usize, pictures: &mut Vec<Picture>) -> Result<Value, Error> {
        let invalid = |key: &str, problem: &str| Error::invalid(format!("messages[{index}].{key}"), problem);
        let role = match self.role.as_deref() {
            Some("developer") => "system",
            // With `function_call`, it is from before there were tools.
            Some("function") => "tool",
            Some(role @ ("system" | "user" | "assistant" | "tool")) => role,
            Some(other) => return Err(invalid("role", &format!("is {:?}, but must be {ROLES}", excerpt(other)))),
            None => return Err(invalid("role", &format!("must be {ROLES}"))),
        };
        let (mut said, mut thoughts) = (Vec::new(), Vec::new());
        match self.content {
            Some(Content::Text(text)) => said.push(content::Part::Text(text)),
            Some(Content::Parts(parts)) => {
                for (at, part) in parts.into_iter().enumerate() {
                    said.extend(part.read(|| format!("messages[{index}].content[{at}]"), &mut thoughts)?);
                }
            }
            None if matches!(role, "assistant" | "tool") => {}
            None => return Err(invalid("content", "must be a string or a list of parts")),
        }
        let content::Content { text: content, pictures: own } = said.into_iter().collect();
        pictures.extend(own.into_iter().chain(self.pictures));
        let mut message = Map::from_iter([("role".into(), role.into()), ("content".into(), content.into())]);
        let old = self.other.shift_remove("function_call").and_then(|call| serde_json::from_value(call).ok());
        let calls = match self.tool_calls.filter(|calls| !calls.is_empty()) {
            Some(calls) => calls,
            None => Vec::from_iter(old.map(|function| PastCall { id: None, function: Some(function), custom: None })),
        };
        if !calls.is_empty() {
            let call = |(at, call): (usize, PastCall)| {
                call.normalise().ok_or_else(|| invalid(&format!("tool_calls[{at}]"), "needs a `function`"))
            };
            message.insert("tool_calls".into(), calls.into_iter().enumerate().map(call).collect::<Result<_, _>>()?);
        }
        message.extend(self.other.into_iter().filter(|(_, value)| !value.is_null()));
        let in_parts = (!thoughts.is_empty()).then(|| thoughts.join("\n").into());
        if let Some(reasoning) = message.get("reasoning").cloned().or(in_parts) {
            message.entry("reasoning_content").or_insert(reasoning);
        }
        Ok(message.into())
    }
}

impl Part {
    /// A thought says nothing, and joins `thoughts`.
    fn read(self, field: impl Fn() -> String, thoughts: &mut Vec<String>) -> Result<Option<content::Part>, Error> {
        match (self.r#type.as_deref(), self.text.or(self.refusal)) {
            (Some("text" | "refusal" | "input_text" | "output_text"), Some(text)) => {
                Ok(Some(content::Part::Text(text)))
            }
            (Some("image_url" | "input_image"), _) => {
                let mut given = self.image_url.unwrap_or_default();
                match given.get_mut("url").map(Value::take).unwrap_or(given) {
                    Value::String(url) => Ok(Some(content::Part::Picture(Picture::of_url(field(), url)?))),
                    _ => Err(Error::invalid(field(), "needs an `image_url` with a `url`")),
                }
            }
            (Some("thinking" | "reasoning" | "redacted_thinking"), text) => {
                let thinking = self.thinking.unwrap_or_default();
                let parts = thinking.as_array().into_iter().flatten().filter_map(|part| part["text"].as_str());
                thoughts.extend(parts.chain(thinking.as_str()).map(String::from).chain(text));
                Ok(None)
            }
            (Some("text") | None, _) => Err(Error::invalid(field(), "needs a `type` and a `text`")),
            (Some(other), _) => {
                let problem = format!("has the type {:?}, but only text and image_url are supported", excerpt(other));
                Err(Error::invalid(field(), problem))
            }
        }
    }
}

impl PastCall {
    pub fn function(id: Option<String>, name: String, arguments: Option<Value>) -> Self {
        Self { id: id.map(Value::from), function: Some(PastFunction { name, arguments }), custom: None }
    }

    pub fn custom(id: Option<String>, name: String, input: Option<String>) -> Self {
        Self { id: id.map(Value::from), function: None, custom: Some(PastCustom { name, input }) }
    }

    fn normalise(self) -> Option<Value> {
        let (name, arguments) = match (self.function, self.custom) {
            (Some(PastFunction { name, arguments }), _) => (name, arguments.unwrap_or_default()),
            (None, custom) => custom.map(|it| (it.name, json!({CUSTOM_INPUT: it.input.unwrap_or_default()})))?,
        };
        let arguments = match arguments {
            Value::String(text) if text.trim().is_empty() => Value::Null,
            // A call that the length limit cut short is not JSON, and is shown as it was.
            Value::String(text) => parse(&text).unwrap_or(Value::String(text)),
            given => given,
        };
        let is_empty = arguments.is_null() || arguments == json!([]);
        let mut call = json!({"type": "function", "function": {"name": name}});
        call["function"]["arguments"] = if is_empty { json!({}) } else { arguments };
        if let Some(id) = self.id {
            call["id"] = id;
        }
        Some(call)
    }
}

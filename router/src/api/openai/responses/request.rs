//! A request to `/v1/responses`, as a conversation and its parameters.

use std::sync::Arc;

use axum::http::StatusCode;
use serde::Deserialize;
use serde_json::{Map, Value, json};
use utoipa::ToSchema;

use super::{input::History, tools, writer::Setup};
use crate::{
    api::{
        http::{
            body::{Body, Unsupported},
            skipped::SkippedTools,
            structured::Structured,
            turns::Turns,
        },
        intake::parsed_size,
        openai::{Failure, fields::Fields},
    },
    chat::{Conversation, Message, Reasoning, Rendering, Tools},
    cluster::FleetResponses,
    context::RequestContext,
    error::Error,
    responses::Item,
    structured_output::Constraint,
    tasks::{
        Prompt,
        generate::{GenerateParams, Scoring},
    },
    validate::excerpt,
};

const UNSUPPORTED: &[Unsupported] = &[
    ("background", &["false"]),
    ("conversation", &[]),
    ("prompt", &[]),
    ("moderation", &[]),
    ("top_logprobs", &["0"]),
    ("n", &["1"]),
    ("best_of", &["1"]),
    ("return_token_ids", &["false"]),
];
const NOT_STORED: &str = "is not stored. It may have expired or been deleted, or belong to another key: send the whole conversation in `input`";
const LOGPROBS: &str = "message.output_text.logprobs";

/// Chat's fields for sampling, stopping and structured output may be given too.
#[derive(Deserialize, ToSchema)]
pub(super) struct ResponsesRequest {
    #[schema(examples("tgi"))]
    model: Option<String>,
    /// A user's message, or a list of items.
    #[schema(examples("Hello"))]
    input: Option<Value>,
    /// A first system message. It does not carry over to the next response.
    instructions: Option<String>,
    /// The input and output of that response come first.
    previous_response_id: Option<String>,
    /// The default is true.
    store: Option<bool>,
    stream: Option<bool>,
    /// Of the type `function`, `custom` or `namespace`. Hosted tools are left out.
    #[schema(value_type = Option<Vec<Object>>)]
    tools: Option<Vec<Value>>,
    tool_choice: Option<Value>,
    parallel_tool_calls: Option<bool>,
    #[schema(minimum = 0)]
    max_output_tokens: Option<i64>,
    temperature: Option<f64>,
    top_p: Option<f64>,
    reasoning: Option<ReasoningOptions>,
    /// Chat's spelling of `reasoning.effort`.
    reasoning_effort: Option<String>,
    /// The most tokens in a thought.
    thinking_token_budget: Option<i64>,
    text: Option<TextOptions>,
    include: Option<Vec<String>>,
    #[schema(value_type = Option<Object>)]
    metadata: Option<Map<String, Value>>,
    #[schema(value_type = Option<Object>)]
    chat_template_kwargs: Option<Map<String, Value>>,
}

#[derive(Deserialize, ToSchema)]
struct ReasoningOptions {
    effort: Option<String>,
}

#[derive(Deserialize, ToSchema)]
struct TextOptions {
    /// `{"type": "json_schema", name, schema, strict}`, or just the type `json_object` or `text`.
    #[schema(value_type = Option<Object>)]
    format: Option<Value>,
}

pub(super) struct Translated {
    pub model: Option<String>,
    pub prompt: Prompt,
    pub params: GenerateParams,
    pub setup: Setup,
}

pub(super) async fn translate(
    body: Body,
    store: &FleetResponses,
    context: &RequestContext,
) -> Result<Translated, Failure> {
    body.refuse(UNSUPPORTED)?;
    let (mut request, fields, structured): (ResponsesRequest, _, Structured) =
        (body.parse()?, Fields::parse(&body)?, body.parse()?);
    drop(body);
    if request.include.iter().flatten().any(|included| included == LOGPROBS) {
        return Err(Error::invalid("include", format!("has {LOGPROBS}, which only /v1/chat/completions gives")).into());
    }
    let format = request.text.take().and_then(|text| text.format).unwrap_or(json!({"type": "text"}));
    let params = request.params(fields.params(("input", "top_logprobs"), Scoring::default(), structured)?, &format)?;

    let (mut skipped, mut offered) = (SkippedTools::default(), request.tools.take().unwrap_or_default());
    let first_kind = offered.first().and_then(|tool| Some(tool["type"].as_str()?.to_owned()));
    let (tools, namespaces) = tools::translate(&mut offered, &mut skipped)?;
    let tool_choice = request.tool_choice.take().unwrap_or("auto".into());
    let choice = tools::choice(&tool_choice, &namespaces, first_kind.as_deref().filter(|_| offered.is_empty()))?;
    let tools = Tools::new(tools, choice, request.parallel_tool_calls)?;

    let mut history = History { turns: Turns::default(), namespaces: &namespaces, skipped: &mut skipped };
    let instructions = request.instructions.clone().filter(|text| !text.is_empty());
    instructions.into_iter().for_each(|text| history.turns.push(Message::new("system", text)));
    let items = request.read_items(&mut history, store, context).await?;
    let messages = history.turns.finish();
    if messages.is_empty() {
        return Err(Error::invalid("input", "is required, and needs at least 1 message").into());
    }
    let effort = request.reasoning.and_then(|reasoning| reasoning.effort).filter(|effort| !effort.is_empty());
    let effort = effort.or(request.reasoning_effort);
    let reasoning = Reasoning::default().with_effort("reasoning.effort", effort.as_deref())?;
    let rendering = Rendering {
        reasoning: reasoning.with_budget("thinking_token_budget", request.thinking_token_budget)?,
        variables: request.chat_template_kwargs.unwrap_or_default(),
        ..Rendering::default()
    };
    let prompt = Prompt::Chat(Box::new(Conversation::new(messages, tools, rendering)?));
    skipped.report(context);

    let echoed = [
        ("instructions", request.instructions.into()),
        ("previous_response_id", request.previous_response_id.into()),
        ("tools", offered.into()),
        ("tool_choice", tool_choice),
        ("parallel_tool_calls", (request.parallel_tool_calls != Some(false)).into()),
        ("max_output_tokens", request.max_output_tokens.into()),
        ("temperature", request.temperature.into()),
        ("top_p", request.top_p.into()),
        ("reasoning", json!({"effort": effort, "summary": null})),
        ("text", Value::from_iter([("format", format)])),
        ("truncation", "disabled".into()),
        ("metadata", request.metadata.unwrap_or_default().into()),
    ];
    let setup = Setup::new(echoed.into_iter().map(|(key, value)| (key.to_owned(), value)).collect(), namespaces, items);
    Ok(Translated { model: request.model, prompt, params, setup })
}

impl ResponsesRequest {
    fn params(&self, mut params: GenerateParams, format: &Value) -> Result<GenerateParams, Error> {
        const FIELD: &str = "text.format";
        let constraint = match format["type"].as_str() {
            Some("text") => None,
            Some("json_object") => Some(Constraint::json_object(FIELD)),
            Some("json_schema") => Some(Constraint::json(FIELD, format["schema"].clone(), format["strict"] == true)?),
            _ => return Err(Error::invalid(FIELD, "must have the `type` text, json_object or json_schema")),
        };
        if let Some(other) = params.constraint.as_ref().filter(|_| constraint.is_some()) {
            return Err(Error::invalid(other.field, format!("cannot be used with `{FIELD}`")));
        }
        params.constraint = params.constraint.or(constraint);
        if self.max_output_tokens.is_some() {
            (params.stopping.max_tokens, params.names.max_tokens) = (self.max_output_tokens, "max_output_tokens");
        }
        params.choices.streamed = self.stream == Some(true);
        params.stopping.text.in_pieces = true;
        Ok(params)
    }

    /// Adds the earlier response's items and then its own to `history`. Gives them all, if they are to be stored.
    async fn read_items(
        &mut self,
        history: &mut History<'_>,
        store: &FleetResponses,
        context: &RequestContext,
    ) -> Result<Option<Vec<Arc<Item>>>, Failure> {
        let mut items = Vec::new();
        let is_stored = self.store != Some(false) && store.local.has_room_for(&[], 0);
        // A short request may refer to much.
        let load = |item: &Item| {
            context.memory.try_grow(parsed_size::of_json(item.json.as_bytes()))?;
            Ok::<Value, Error>(serde_json::from_str(&item.json).expect("it was written from a value"))
        };
        if let Some(id) = self.previous_response_id.as_deref() {
            const FIELD: &str = "previous_response_id";
            let message = || format!("`{FIELD}` is {:?}, which {NOT_STORED}", excerpt(id));
            let absent =
                || Failure::new(StatusCode::BAD_REQUEST, "previous_response_not_found", message(), Some(FIELD.into()));
            items.clone_from(&store.response(context, id).await?.ok_or_else(absent)?.items);
            items.iter().try_for_each(|item| history.add(load(item)?, FIELD))?;
        }
        let given = match self.input.take().unwrap_or_default() {
            Value::Null => Vec::new(),
            Value::String(text) => vec![Value::from_iter([("role", "user".into()), ("content", Value::from(text))])],
            Value::Array(given) => given,
            _ => return Err(Error::invalid("input", "must be a string or a list of items").into()),
        };
        for (index, mut item) in given.into_iter().enumerate() {
            let field = format!("input[{index}]");
            let is_reference = item["type"] == "item_reference" || (item["type"].is_null() && item["role"].is_null());
            if let Some(id) = item["id"].as_str().filter(|_| is_reference) {
                let absent =
                    || Error::invalid(format!("{field}.id"), format!("is {:?}, which {NOT_STORED}", excerpt(id)));
                let stored = store.item(context, id).await?.ok_or_else(absent)?;
                item = load(&stored)?;
                items.push(stored);
            } else if is_stored {
                items.push(Item::new(None, item.to_string()));
            }
            history.add(item, &field)?;
        }
        Ok(is_stored.then_some(items))
    }
}

//! Translates gRPC requests.

use serde_json::{Map, Value, json};
use shardfleet_proto::v1::{self, GenerateRequest, constraint::Kind, generate_request::Input, picture, prompt};

use crate::{
    chat::{Content, Conversation, Message, Part, PastCall, Picture, PictureSource, Rendering, ToolChoice, Tools},
    error::Error,
    sequence::{LogprobKind, SamplingOptions},
    structured_output::Constraint,
    tasks::{
        Prompt,
        generate::{Choices, Echo, FieldNames, GenerateParams, Scoring, Stopping, TextRules},
    },
    validate::parse_json,
};

pub(super) fn translate(request: GenerateRequest, streamed: bool) -> Result<(Vec<Prompt>, GenerateParams), Error> {
    let one = |given: v1::Prompt| match given.input.ok_or_else(|| no_input("each prompt text or token_ids"))? {
        prompt::Input::Text(given) => Ok(text(given, request.add_special_tokens)),
        prompt::Input::TokenIds(given) => Ok(Prompt::Tokens(given.ids)),
    };
    let (field, prompts) = match request.input.ok_or_else(|| no_input("text, messages, token_ids or prompts"))? {
        Input::Text(given) => ("text", vec![text(given, request.add_special_tokens)]),
        Input::Messages(given) => ("messages", vec![conversation(given)?]),
        Input::TokenIds(given) => ("token_ids", vec![Prompt::Tokens(given.ids)]),
        Input::Prompts(given) if given.prompts.is_empty() => return Err(no_input("at least one of prompts")),
        Input::Prompts(given) => ("prompts", given.prompts.into_iter().map(one).collect::<Result<_, Error>>()?),
    };
    let params = GenerateParams {
        names: FieldNames {
            prompt: field,
            max_tokens: "max_tokens",
            alternatives: "alternatives",
            truncate: "truncate",
        },
        truncate: request.truncate.map(i64::from),
        choices: Choices { n: request.n.map(i64::from), best_of: request.best_of.map(i64::from), streamed },
        sampling: sampling(request.sampling.unwrap_or_default()),
        constraint: request.constraint.and_then(|given| given.kind).map(constraint).transpose()?,
        stopping: stopping(request.stopping.unwrap_or_default()),
        scoring: scoring(request.logprobs.unwrap_or_default(), request.return_prompt_tokens)?,
        priority: request.priority.into(),
        cache_salt: request.cache_salt,
    };
    Ok((prompts, params))
}

pub(super) fn no_input(choices: &str) -> Error {
    Error::invalid("input", format!("is required: give {choices}"))
}

pub(super) fn text(text: String, add_special_tokens: Option<bool>) -> Prompt {
    Prompt::Text { text, add_special_tokens: add_special_tokens != Some(false) }
}

pub(super) fn conversation(given: v1::Messages) -> Result<Prompt, Error> {
    let choice = match v1::ToolChoice::try_from(given.tool_choice) {
        Ok(v1::ToolChoice::Auto | v1::ToolChoice::Required) if !given.required_tool.is_empty() => {
            ToolChoice::Named(given.required_tool)
        }
        Ok(v1::ToolChoice::Auto) => ToolChoice::Auto,
        Ok(v1::ToolChoice::Required) => ToolChoice::Required,
        Ok(v1::ToolChoice::None) if given.required_tool.is_empty() => ToolChoice::None,
        _ => return Err(Error::invalid("tool_choice", "is not a known value, or contradicts `required_tool`")),
    };
    let tools = given.tools.into_iter().map(tool).collect::<Result<_, _>>()?;
    let rendering = Rendering {
        variables: object("template_variables_json", &given.template_variables_json)?.unwrap_or_default(),
        add_generation_prompt: given.add_generation_prompt,
        continue_final_message: given.continue_final_message,
        ..Rendering::default()
    };
    let tools = Tools::of_chat(tools, choice, given.parallel_tool_calls)?;
    let messages = given.messages.into_iter().enumerate().map(message).collect::<Result<_, _>>()?;
    Ok(Prompt::Chat(Box::new(Conversation::new(messages, tools, rendering)?)))
}

/// A JSON object, or nothing for an empty string.
fn object(field: &str, json: &str) -> Result<Option<Map<String, Value>>, Error> {
    match Some(json).filter(|json| !json.is_empty()).map(|json| parse_json(field, json)).transpose()? {
        None => Ok(None),
        Some(Value::Object(object)) => Ok(Some(object)),
        Some(_) => Err(Error::invalid(field, "must be a JSON object")),
    }
}

fn present(text: String) -> Option<String> {
    Some(text).filter(|text| !text.is_empty())
}

fn tool(given: v1::Tool) -> Result<Value, Error> {
    let function = json!({
        "name": given.name,
        "description": present(given.description),
        "parameters": object("parameters_json", &given.parameters_json)?,
        "strict": given.strict.then_some(true),
    });
    Ok(json!({"type": "function", "function": function}))
}

fn message((index, given): (usize, v1::Message)) -> Result<Message, Error> {
    let call = |call: v1::ToolCall| PastCall::function(present(call.id), call.name, Some(call.arguments_json.into()));
    Ok(Message::new(&given.role, content(index, &given.content, given.pictures)?)
        .with_calls(given.tool_calls.into_iter().map(call).collect())
        .with("name", given.name)
        .with("tool_call_id", given.tool_call_id)
        .with("reasoning", given.reasoning))
}

fn content(index: usize, text: &str, pictures: Vec<v1::Picture>) -> Result<Content, Error> {
    let (mut parts, mut done) = (Vec::new(), 0);
    for (at, v1::Picture { source, offset }) in pictures.into_iter().enumerate() {
        let field = format!("messages[{index}].pictures[{at}]");
        let Some(before) = text.get(done..offset as usize) else {
            return Err(Error::invalid(
                field,
                "needs an `offset` between characters of `content`, and none below the last",
            ));
        };
        let picture = match source {
            Some(picture::Source::Data(file)) => Picture::new(field, PictureSource::File(file.into())),
            Some(picture::Source::Url(url)) => Picture::of_url(field, url)?,
            None => return Err(Error::invalid(field, "needs `data` or a `url`")),
        };
        parts.extend([Part::Text(before.into()), Part::Picture(picture)]);
        done = offset as usize;
    }
    Ok(parts.into_iter().chain([Part::Text(text[done..].into())]).collect())
}

fn constraint(given: Kind) -> Result<Constraint, Error> {
    match given {
        Kind::JsonSchema(schema) => Constraint::json("constraint.json_schema", schema.into(), true),
        Kind::Regex(pattern) => Constraint::regex("constraint.regex", pattern),
        Kind::Choice(options) => Constraint::choice("constraint.choice", &options.texts),
        Kind::Grammar(source) => Constraint::lark_or_gbnf("constraint.grammar", source),
    }
}

fn sampling(given: v1::Sampling) -> SamplingOptions {
    SamplingOptions {
        model_defaults: true,
        typical_p: given.typical_p.map(f64::from),
        temperature: given.temperature.map(f64::from),
        top_k: given.top_k.map(i64::from),
        top_p: given.top_p.map(f64::from),
        min_p: given.min_p.map(f64::from),
        repetition_penalty: given.repetition_penalty.map(f64::from),
        frequency_penalty: given.frequency_penalty.map(f64::from),
        presence_penalty: given.presence_penalty.map(f64::from),
        logit_bias: given.logit_bias.into_iter().map(|(id, bias)| (id, bias.into())).collect(),
        seed: given.seed,
        frequency_by_share: false,
    }
}

fn stopping(given: v1::Stopping) -> Stopping {
    Stopping {
        max_tokens: given.max_tokens.map(i64::from),
        default_max_tokens: None,
        min_tokens: Some(given.min_tokens.into()),
        ignore_eos: given.ignore_eos,
        stop_token_ids: given.stop_token_ids,
        text: TextRules {
            stop: given.stop,
            keep_stop: given.keep_stop,
            keep_special_tokens: given.keep_special_tokens,
            in_pieces: false,
        },
    }
}

fn scoring(given: v1::Logprobs, lists_prompt: bool) -> Result<Scoring, Error> {
    if given.alternatives > 0 && !given.output && !given.prompt {
        return Err(Error::invalid("alternatives", "needs `output` or `prompt` to be true"));
    }
    let output = match (given.output, given.processed) {
        (true, true) => LogprobKind::Processed,
        (true, false) => LogprobKind::Raw,
        (false, true) => return Err(Error::invalid("processed", "needs `output` to be true")),
        (false, false) => LogprobKind::None,
    };
    let echo = if lists_prompt { Echo::Listed } else { Echo::Nothing };
    Ok(Scoring { output, prompt: given.prompt, alternatives: Some(given.alternatives.into()), echo })
}

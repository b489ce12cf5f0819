//! Tokenizing and detokenizing without generating, for every API.

use std::ops::Range;

use shardfleet_tokenizer::{Input, MAX_TOKENS};

use super::{
    Tasks,
    prompt::{self, Prompt, TokenLimit},
};
use crate::{
    context::RequestContext,
    error::Error,
    validate::{at_most, check_vocabulary},
};

/// Of a detokenized text. One id can stand for hundreds of bytes.
const MAX_TEXT_BYTES: usize = 32 << 20;

pub(crate) struct Tokenized {
    pub ids: Vec<u32>,
    /// The text as given, or what a conversation became.
    pub text: String,
    /// If asked for, the bytes of `text` that each id came from.
    pub spans: Vec<Range<usize>>,
}

/// The ids that `generate` would make of the prompt that was given in `field`, even if they are too many for the model.
pub(crate) async fn tokenize(
    tasks: &Tasks,
    context: &RequestContext,
    model: Option<&str>,
    field: &str,
    prompt: Prompt,
    with_spans: bool,
) -> Result<Tokenized, Error> {
    let (record, limit) = (&context.record, TokenLimit::After(0));
    let model = tasks.catalog.find(model, record)?;
    let _permit = tasks.admission.admit(&context.caller, &model, 1)?;
    let (ids, text, add_special_tokens) = match prompt {
        Prompt::Tokens(_) => return Err(Error::invalid(field, "is tokenized already")),
        Prompt::Text { text, add_special_tokens } if with_spans => (Vec::new(), text, add_special_tokens),
        Prompt::Text { text, add_special_tokens } => {
            let input = Input::Text { text: text.clone(), add_special_tokens };
            (prompt::tokenize_even_if_empty(&model, record, field, input, limit).await?.ids, text, add_special_tokens)
        }
        Prompt::Chat(conversation) => {
            let (encoded, ..) = prompt::render(tasks, context, &model, field, conversation, limit).await?;
            (encoded.ids, encoded.rendered.unwrap_or_default(), false)
        }
    };
    if !with_spans {
        context.memory.try_resize(text.len() + size_of_val(&ids[..]))?;
        return Ok(Tokenized { ids, text, spans: Vec::new() });
    }
    // Reserved first, so that no text is tokenized in vain. It has at most about one token for each byte.
    let held = |text: &str, tokens: usize| text.len() + tokens * size_of::<(u32, Range<usize>)>();
    let bytes = text.len();
    context.memory.try_resize(held(&text, bytes.min(MAX_TOKENS)))?;
    let find_spans = move || {
        let (ids, spans) = model.tokenizer.spans(&text, add_special_tokens)?.into_iter().unzip();
        Ok(Tokenized { ids, text, spans })
    };
    let tokenized = tasks.workers.run(bytes, find_spans).await?.map_err(|error| Error::encoding(field, error))?;
    context.memory.resize(held(&tokenized.text, tokenized.ids.len()));
    Ok(tokenized)
}

pub(crate) async fn detokenize(
    tasks: &Tasks,
    context: &RequestContext,
    model: Option<&str>,
    field: &str,
    ids: Vec<u32>,
    skip_special_tokens: bool,
) -> Result<String, Error> {
    let model = tasks.catalog.find(model, &context.record)?;
    let _permit = tasks.admission.admit(&context.caller, &model, 1)?;
    at_most(field, ids.len(), MAX_TOKENS, "tokens")?;
    check_vocabulary(field, &ids, model.group()?.vocab_size)?;
    let bytes = size_of_val(&ids[..]);
    let decode = move || {
        let (mut decoder, mut text) = (model.tokenizer.decoder(&[], skip_special_tokens), String::new());
        for id in ids {
            text += &decoder.push(id);
            if text.len() > MAX_TEXT_BYTES {
                return None;
            }
        }
        Some(text + &decoder.finish())
    };
    let too_long =
        || Error::invalid(field, format!("stands for more than the {MAX_TEXT_BYTES} bytes that are allowed"));
    let text = tasks.workers.run(bytes, decode).await?.ok_or_else(too_long)?;
    context.memory.try_resize(text.len())?;
    Ok(text)
}

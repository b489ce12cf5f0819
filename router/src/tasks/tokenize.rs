//! Tokenizing and detokenizing without generating, for every API.

use std::ops::Range;

use shardfleet_tokenizer::Input;

use super::{
    Tasks,
    prompt::{self, Prompt},
};
use crate::{chat::ChatFormat, context::RequestContext, error::Error, validate::check_vocabulary};

pub(crate) struct Tokenized {
    pub ids: Vec<u32>,
    /// The text as given, or what a conversation became.
    pub text: String,
    /// If asked for, the bytes of `text` that each id came from.
    pub spans: Vec<Range<usize>>,
}

/// The ids that `generate` would make of the prompt that was given in `field`, however many they are.
pub(crate) async fn tokenize(
    tasks: &Tasks,
    context: &RequestContext,
    model: Option<&str>,
    field: &str,
    prompt: Prompt,
    with_spans: bool,
) -> Result<Tokenized, Error> {
    let model = tasks.catalog.find(model, &context.record)?;
    let _permit = tasks.admission.admit(&context.caller, &model, 1)?;
    let (ids, text, add_special_tokens) = match prompt {
        Prompt::Tokens(_) => return Err(Error::invalid(field, "is tokenized already")),
        Prompt::Text { text, add_special_tokens } if with_spans => (Vec::new(), text, add_special_tokens),
        Prompt::Text { text, add_special_tokens } => {
            let input = Input::Text { text: text.clone(), add_special_tokens };
            (prompt::tokenize_even_if_empty(&model, &context.record, field, input).await?.ids, text, add_special_tokens)
        }
        Prompt::Chat(conversation) => {
            let (chat, _) = conversation.for_template(&ChatFormat::of(&model.tokenizer));
            let encoded = prompt::tokenize(&model, &context.record, field, Input::Chat(chat)).await?;
            (encoded.ids, encoded.rendered.unwrap_or_default(), false)
        }
    };
    if !with_spans {
        return Ok(Tokenized { ids, text, spans: Vec::new() });
    }
    let find_spans = move || {
        let (ids, spans) = model.tokenizer.spans(&text, add_special_tokens)?.into_iter().unzip();
        Ok(Tokenized { ids, text, spans })
    };
    tasks.work(find_spans).await?.map_err(|error| Error::encoding(field, error))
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
    check_vocabulary(field, &ids, model.group()?.vocab_size)?;
    tasks.work(move || model.tokenizer.decode(&ids, skip_special_tokens)).await
}

//! A prompt as a client gives it, and the way from there to tokens.

use shardfleet_tokenizer::{Encoded, Error as TokenizerError, Input, MAX_TOKENS};

use super::{
    Tasks,
    pictures::{self, Opened},
};
use crate::{
    catalog::Model,
    chat::{Conversation, ReplyFormat},
    context::RequestContext,
    error::Error,
    sequence::Group,
    telemetry::RequestRecord,
};

pub(crate) enum Prompt {
    Text { text: String, add_special_tokens: bool },
    Chat(Box<Conversation>),
    Tokens(Vec<u32>),
}

/// How far a long text is tokenized before it is refused.
#[derive(Clone, Copy)]
pub(super) enum TokenLimit<'a> {
    /// It is a prompt for these shards.
    Prompt(&'a Group),
    /// It may be of any length, in a request that has had this many tokenized already.
    After(usize),
}

pub(super) fn check_length(field: &str, tokens: usize, group: &Group) -> Result<(), Error> {
    let fits = tokens <= group.max_input_tokens as usize;
    if fits { Ok(()) } else { Err(too_long(field, tokens, &tokens.to_string(), "shorten it", group)) }
}

fn too_long(field: &str, tokens: usize, in_words: &str, remedy: &str, group: &Group) -> Error {
    let (context, allowed) = (group.max_total_tokens as usize, group.max_input_tokens as usize);
    let problem = format!("has {in_words} tokens, but at most {allowed} are allowed: {remedy}");
    Error::ContextLength { field: field.into(), problem, context, tokens, allowed }
}

/// Renders and tokenizes a conversation. Says what to expect of the reply, and where the prompt has pictures.
pub(super) async fn render(
    tasks: &Tasks,
    context: &RequestContext,
    model: &Model,
    field: &str,
    conversation: Box<Conversation>,
    limit: TokenLimit<'_>,
) -> Result<(Encoded, ReplyFormat, Vec<Opened>), Error> {
    let mut opened = pictures::open(tasks, context, model, conversation.pictures()).await?;
    let encode = |input| tokenize(model, &context.record, field, input, limit);
    let (encoded, format) = conversation.encode(&model.chat_format, |chat| encode(Input::Chat(chat))).await?;
    if opened.is_empty() {
        return Ok((encoded, format, opened));
    }
    let tokens: usize = opened.iter().map(Opened::tokens).sum();
    match limit {
        TokenLimit::Prompt(group) if tokens > group.max_input_tokens as usize => {
            let remedy = "send fewer, or have the server scale them down with --mm-processor-kwargs";
            return Err(too_long(field, tokens, &format!("pictures of {tokens}"), remedy, group));
        }
        _ if tokens > MAX_TOKENS => return Err(Error::encoding(field, TokenizerError::TooLong(MAX_TOKENS))),
        _ => {}
    }
    let text = pictures::expand(&encoded.rendered.unwrap_or_default(), &mut opened)?;
    let ids = encode(Input::Text { text: text.clone(), add_special_tokens: false }).await?.ids;
    pictures::locate(&text, &ids, &mut opened)?;
    Ok((Encoded { ids, rendered: Some(text) }, format, opened))
}

/// Tokenizes what the client gave in `field`, and refuses an empty text.
pub(super) async fn tokenize(
    model: &Model,
    record: &RequestRecord,
    field: &str,
    input: Input,
    limit: TokenLimit<'_>,
) -> Result<Encoded, Error> {
    // A tokenizer may add a start token even to nothing, which would hide the mistake.
    if matches!(&input, Input::Text { text, .. } if text.is_empty()) {
        return Err(Error::empty(field));
    }
    tokenize_even_if_empty(model, record, field, input, limit).await
}

pub(super) async fn tokenize_even_if_empty(
    model: &Model,
    record: &RequestRecord,
    field: &str,
    mut input: Input,
    limit: TokenLimit<'_>,
) -> Result<Encoded, Error> {
    if let Input::Chat(chat) = &mut input {
        model.defaults.fill_chat(chat);
    }
    let most = match limit {
        // A client that is a little over learns by how much.
        TokenLimit::Prompt(group) => 2 * group.max_input_tokens as usize,
        TokenLimit::After(done) => MAX_TOKENS.saturating_sub(done),
    };
    let encoded = record.during("tokenize", model.async_tokenizer.encode_within(input, most)).await;
    let is_over = match &encoded {
        Ok(Encoded { ids, .. }) => ids.len() > most,
        Err(error) => matches!(error, TokenizerError::TooLong(_)),
    };
    match limit {
        TokenLimit::Prompt(group) if is_over && encoded.is_err() => {
            Err(too_long(field, most + 1, &format!("more than {most}"), "shorten it", group))
        }
        TokenLimit::After(_) if is_over => Err(Error::encoding(field, TokenizerError::TooLong(MAX_TOKENS))),
        _ => encoded.map_err(|error| Error::encoding(field, error)),
    }
}

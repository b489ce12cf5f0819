//! Conversations, whichever API they came by: messages and tools on the way in, and reasoning, content and tool calls
//! on the way out.

mod content;
mod format;
mod grammar;
mod history;
mod markup;
mod message;
mod parser;
mod placement;
mod probe;
mod reasoning;
mod reply;
mod stop_strings;
mod tools;

use std::sync::Arc;

pub(crate) use content::{Content, Part, Picture, PictureSource};
pub(crate) use format::{ChatFormat, UNREAD_CALLS};
pub(crate) use message::{Message, PastCall};
pub(crate) use parser::{MessageDelta, Parser, Piece, ToolCallDelta};
pub(crate) use reasoning::Reasoning;
pub(crate) use reply::ReplyFormat;
use serde_json::{Map, Value};
use shardfleet_tokenizer::{Chat, Encoded};
pub(crate) use stop_strings::StopMatcher;
pub(crate) use tools::{Tool, ToolChoice, Tools};

use crate::error::Error;

/// How a conversation is rendered.
#[derive(Default)]
pub(crate) struct Rendering {
    pub variables: Map<String, Value>,
    pub reasoning: Reasoning,
    pub add_generation_prompt: Option<bool>,
    pub continue_final_message: bool,
    /// Added to the last message, below a rule.
    pub postscript: Option<String>,
}

/// A validated conversation that is not yet fitted to a model.
pub(crate) struct Conversation {
    chat: Chat,
    tools: Tools,
    reasoning: Reasoning,
    pictures: Vec<Picture>,
}

impl Conversation {
    pub fn new(messages: Vec<Message>, tools: Tools, rendering: Rendering) -> Result<Self, Error> {
        if messages.is_empty() {
            return Err(Error::invalid("messages", "is empty, but at least 1 message is needed"));
        }
        let Rendering { variables, reasoning, add_generation_prompt, continue_final_message, postscript } = rendering;
        let add_generation_prompt = add_generation_prompt.unwrap_or(!continue_final_message);
        if add_generation_prompt && continue_final_message {
            return Err(Error::invalid(
                "continue_final_message",
                "cannot be true together with `add_generation_prompt`",
            ));
        }
        let mut pictures = Vec::new();
        let messages = messages.into_iter().enumerate().map(|(index, message)| message.normalise(index, &mut pictures));
        let mut messages = messages.collect::<Result<Vec<_>, _>>()?;
        if let Some(postscript) = postscript
            && let Some(Value::String(text)) = messages.last_mut().and_then(|last| last.get_mut("content"))
        {
            *text += &format!("\n---\n{postscript}");
        }
        Ok(Self {
            chat: Chat { messages, tools: None, variables, add_generation_prompt, continue_final_message },
            tools,
            reasoning,
            pictures,
        })
    }

    pub fn pictures(&self) -> &[Picture] {
        &self.pictures
    }

    /// Fits it to a model, and has `encode` render and tokenize it. Gives the prompt, and what to expect of the reply.
    /// In the prompt, each picture's marker follows what the template wrote for it.
    pub async fn encode<Encoding: Future<Output = Result<Encoded, Error>>>(
        self,
        chat_format: &Arc<ChatFormat>,
        encode: impl Fn(Chat) -> Encoding,
    ) -> Result<(Encoded, ReplyFormat), Error> {
        let Self { mut chat, tools, reasoning, pictures } = self;
        let encode = |mut chat: Chat| {
            if !pictures.is_empty() {
                chat.messages.iter_mut().for_each(|message| content::into_parts(message, &pictures));
            }
            encode(chat)
        };
        let definitions = || Vec::from_iter(tools.all.iter().map(|tool| tool.definition.clone()));
        let (spare, continues) = ((!tools.all.is_empty()).then(|| chat.clone()), chat.continue_final_message);
        let budget = chat_format.fit(&mut chat, (&tools, definitions()), reasoning)?;
        let encoded = match (encode(chat).await, spare) {
            // No probe could try every schema, so only a refusal shows that a template needs plainer ones.
            (Err(refusal @ Error::Template(_)), Some(mut chat)) => {
                let mut plain = definitions();
                plain.iter_mut().for_each(tools::make_plain);
                chat_format.fit(&mut chat, (&tools, plain), reasoning)?;
                encode(chat).await.map_err(|error| if matches!(error, Error::Template(_)) { refusal } else { error })?
            }
            (encoded, _) => encoded?,
        };
        let prompt = (encoded.rendered.as_deref().unwrap_or_default(), continues);
        let reply_format = ReplyFormat::new(chat_format.clone(), tools, budget, prompt);
        Ok((encoded, reply_format))
    }
}

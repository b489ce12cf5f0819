//! What to expect of the reply to one conversation: the grammar that confines it and the parser that reads it.

use std::sync::Arc;

use super::{
    format::{ChatFormat, thought_tags},
    grammar::{ReplyGrammar, Thinking},
    markup::{ThoughtFormat, ToolCallFormat},
    parser::Parser,
    stop_strings::StopMatcher,
    tools::Tools,
};
use crate::{error::Error, structured_output::Constraint};

pub(crate) struct ReplyFormat {
    chat_format: Arc<ChatFormat>,
    tools: Arc<Tools>,
    thinking: Thinking,
    /// The most tokens in a thought.
    pub thought_budget: Option<usize>,
}

impl ReplyFormat {
    /// `continues` is whether `prompt` ends inside the assistant's last message.
    pub(super) fn new(
        chat_format: Arc<ChatFormat>,
        tools: Tools,
        thought_budget: Option<usize>,
        (prompt, continues): (&str, bool),
    ) -> Self {
        let thinking = match (chat_format.thoughts, prompt.trim_end()) {
            (None, _) => Thinking::No,
            (Some(format), prompt) if prompt.ends_with(format.opening()) => Thinking::Begun(format),
            _ if continues => Thinking::No,
            (Some(format @ ThoughtFormat::Harmony), _) => Thinking::Maybe(format),
            (Some(format), prompt) if prompt.ends_with(format.closing()) => Thinking::No,
            (Some(format), _) => Thinking::Maybe(format),
        };
        Self { chat_format, tools: Arc::new(tools), thinking, thought_budget }
    }

    /// `stops` apply to the content, and `id_seed` decides the ids of calls.
    pub fn parser(&self, stops: StopMatcher, id_seed: u128) -> Parser {
        let parser =
            Parser::new(self.chat_format.tool_calls, self.tools.clone()).with_stops(stops).with_id_seed(id_seed);
        let begun = if let Thinking::Begun(format) = self.thinking { Some(format) } else { None };
        parser.with_thoughts(self.chat_format.thoughts, begun)
    }

    /// About the memory that its parsers share.
    pub fn bytes(&self) -> usize {
        const PARSED_BYTES_PER_BYTE: usize = 8;
        self.tools.all.iter().map(|tool| PARSED_BYTES_PER_BYTE * tool.definition.to_string().len()).sum()
    }

    /// Whether the model may write calls that the parser will not see.
    pub fn may_miss_calls(&self) -> bool {
        !self.chat_format.reads_calls && self.tools.may_call() && !self.tools.forced()
    }

    fn tags(&self) -> impl Iterator<Item = &'static str> {
        let of_calls = self.tools.may_call().then(|| self.chat_format.tool_calls.tags());
        thought_tags(self.chat_format.thoughts).chain(of_calls.into_iter().flatten())
    }

    /// The special tokens that the parser acts on, with their text.
    pub fn special_tags(&self) -> Vec<(u32, &'static str)> {
        self.chat_format.special.iter().copied().filter(|&(_, tag)| self.tags().any(|read| read == tag)).collect()
    }

    /// Whether a stop string holds one of the tags that the parser takes out, and so could never be in the content.
    pub fn is_markup(&self, stop: &str) -> bool {
        self.tags().any(|tag| stop.contains(tag))
    }

    /// Widens or replaces the client's constraint on the `content`, to leave room for a thought and to shape calls.
    /// Without `grammars`, a call that the model is free to make goes unchecked.
    pub fn constrain(&self, content: Option<Constraint>, grammars: bool) -> Result<Option<Constraint>, Error> {
        let (ChatFormat { tool_calls: format, special, .. }, tools) = (&*self.chat_format, &*self.tools);
        let checks_free_calls = grammars
            && *format != ToolCallFormat::Glm4
            && tools.may_call()
            && (tools.is_restricted() || tools.callable().any(|tool| tool.is_strict()));
        let is_needed = match &content {
            Some(_) => tools.may_call() || self.thinking != Thinking::No,
            None => tools.forced() || checks_free_calls,
        };
        if !is_needed {
            return Ok(content);
        }
        ReplyGrammar { format: *format, thinking: self.thinking, tools, special }.around(content).map(Some)
    }
}

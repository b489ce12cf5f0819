//! What to expect of the reply to one conversation: the grammar that confines it and the parser that reads it.

use super::{
    Dialect, Parser, Tools,
    dialect::{ARGUMENTS, END_CALL, END_THINK, Format, THINK},
};
use crate::constraint::{Constraint, json_in_lark, text_in_lark};

pub(crate) struct Reading {
    dialect: Dialect,
    tools: Tools,
    thinking: Thinking,
}

#[derive(Clone, Copy, PartialEq)]
enum Thinking {
    /// The model does not think, or the prompt has closed the thought for it.
    No,
    Maybe,
    /// The prompt has opened a thought.
    Begun,
}

impl Reading {
    pub fn new(dialect: Dialect, tools: Tools, prompt: &str) -> Self {
        let thinking = match prompt.trim_end() {
            _ if !dialect.thinks => Thinking::No,
            prompt if prompt.ends_with(THINK) => Thinking::Begun,
            prompt if prompt.ends_with(END_THINK) => Thinking::No,
            _ => Thinking::Maybe,
        };
        Self { dialect, tools, thinking }
    }

    pub fn parser(&self) -> Parser {
        let names = self.tools.callable().map(|tool| tool.name().to_owned()).collect();
        Parser::new(self.dialect.format, names, self.tools.parallel, self.thinking == Thinking::Begun)
    }

    /// The special tokens that the parser acts on, with their text.
    pub fn special_tags(&self) -> Vec<(u32, &'static str)> {
        let wanted = |tag| self.may_call() || tag == THINK || tag == END_THINK;
        self.dialect.special.iter().copied().filter(|&(_, tag)| wanted(tag)).collect()
    }

    /// Widens or replaces the client's constraint on the `content`, to leave room for a thought and to shape calls.
    /// Without `grammars`, a call that the model is free to make goes unchecked.
    pub fn constrain(&self, content: Option<Constraint>, grammars: bool) -> Option<Constraint> {
        let format = self.dialect.format;
        let opening = if format == Format::Glm4 { String::new() } else { self.tag(format.opening()) };
        let is_strict = grammars && format != Format::Glm4 && self.tools.callable().any(|tool| tool.is_strict());
        let (field, answer) = match content {
            _ if self.tools.forced() => ("tools", format!("{opening} calls")),
            Some(content) if self.may_call() => (content.field, format!("{opening} calls | {}", content.into_lark())),
            Some(content) if self.thinking != Thinking::No => (content.field, content.into_lark()),
            None if is_strict => {
                ("tools", format!("TEXT | preamble calls\n{}", self.up_to("preamble", format.opening())))
            }
            content => return content,
        };
        let thought = format!("\n{}", self.up_to("thought", END_THINK));
        let start = match self.thinking {
            Thinking::No => "answer".into(),
            Thinking::Maybe => format!(r#"({} thought "\n\n")? answer{thought}"#, self.tag(THINK)),
            Thinking::Begun => format!(r#"thought "\n\n" answer{thought}"#),
        };
        let calls = if self.may_call() { self.calls() } else { String::new() };
        Some(Constraint::lark(field, format!("start: {start}\nanswer: {answer}\nTEXT: /(?s:.*)/\n{calls}")))
    }

    fn may_call(&self) -> bool {
        self.tools.callable().next().is_some()
    }

    /// The rule `calls`: all that follows the first call's opening tag.
    fn calls(&self) -> String {
        let format = self.dialect.format;
        let opening = self.tag(format.opening());
        let more = |rule: &str| if self.tools.parallel { format!("({rule})*") } else { String::new() };
        let calls = match format {
            Format::Hermes => {
                let call = format!(r#""\n" call "\n" {}"#, self.tag(END_CALL));
                format!("{call} {}", more(&format!(r#""\n" {opening} {call}"#)))
            }
            // Its templates refuse a turn with several calls.
            Format::Llama3 => "call".into(),
            Format::MistralList => format!(r#"" "? "[" call {} "]""#, more(r#"", " call"#)),
            Format::MistralNamed | Format::Glm4 => format!("call {}", more(&format!("{opening} call"))),
        };
        let each = self.tools.callable().map(|tool| {
            let (name, arguments) = (tool.name(), json_in_lark(tool.schema(), !tool.is_strict()));
            let object = |key| {
                let head = text_in_lark(&format!(r#"{{"name": "{name}", "{key}": "#));
                format!(r#"{head} {arguments} "}}""#)
            };
            match format {
                Format::Hermes | Format::MistralList => object("arguments"),
                Format::Llama3 => object("parameters"),
                Format::MistralNamed => format!("{} {} {arguments}", text_in_lark(name), self.tag(ARGUMENTS)),
                Format::Glm4 => format!("{} {arguments}", text_in_lark(&format!("{name}\n"))),
            }
        });
        format!("calls: {calls}\ncall: {}\n", each.collect::<Vec<_>>().join(" | "))
    }

    /// A rule for any text that ends at the first `tag`.
    fn up_to(&self, rule: &str, tag: &str) -> String {
        let lazy = if self.special_id(tag).is_some() { "" } else { "[lazy]" };
        format!("{rule}{lazy}: TEXT {}", self.tag(tag))
    }

    fn tag(&self, tag: &str) -> String {
        self.special_id(tag).map_or_else(|| text_in_lark(tag), |id| format!("<[{id}]>"))
    }

    fn special_id(&self, tag: &str) -> Option<u32> {
        self.dialect.special.iter().find(|(_, text)| *text == tag).map(|&(id, _)| id)
    }
}

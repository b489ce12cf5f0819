//! Splits a reply into reasoning, content and tool calls as it arrives.
//!
//! It reads one character at a time and never looks ahead, so the result cannot depend on how the text was split.
//! Text that only looked like the start of a call is given back as content.
//!
//! `thought` or `harmony` takes the thought out, `calls` finds the calls in the rest, `json` and `xml` read their
//! arguments, and everything leaves through `output`.

mod calls;
mod custom;
mod harmony;
mod json;
mod output;
#[cfg(test)]
mod tests;
mod thought;
mod xml;

use std::sync::Arc;

use calls::CallParser;
use harmony::HarmonyParser;
use output::Output;
pub(crate) use output::{MessageDelta, Piece, ToolCallDelta};
use thought::ThoughtParser;

use super::{
    markup::{ThoughtFormat, ToolCallFormat},
    stop_strings::StopMatcher,
    tools::Tools,
};

pub(crate) struct Parser {
    frame: Frame,
    calls: CallParser,
    out: Output,
}

enum Frame {
    Tagged(ThoughtParser),
    Harmony(HarmonyParser),
}

impl Parser {
    pub(super) fn new(format: ToolCallFormat, tools: Arc<Tools>) -> Self {
        let calls = CallParser::new(format, tools.may_call());
        Self { frame: Frame::Tagged(ThoughtParser::new(None)), calls, out: Output::new(format, tools) }
    }

    pub(super) fn with_stops(mut self, stops: StopMatcher) -> Self {
        self.out.stops = stops;
        self
    }

    pub(super) fn with_id_seed(mut self, id_seed: u128) -> Self {
        self.out.id_seed = id_seed;
        self
    }

    /// `own` is the template's format, and `begun` that of a thought which the prompt has opened.
    pub(super) fn with_thoughts(self, own: Option<ThoughtFormat>, begun: Option<ThoughtFormat>) -> Self {
        let frame = match own {
            Some(ThoughtFormat::Harmony) => Frame::Harmony(HarmonyParser::new(begun.is_some())),
            _ => Frame::Tagged(ThoughtParser::new(begun)),
        };
        Self { frame, ..self }
    }

    /// Adds what `text` settles to `pieces`, in order. Nothing follows a stop string.
    pub fn push(&mut self, text: &str, pieces: &mut Vec<Piece>) {
        let Self { frame, calls, out } = self;
        for c in text.chars() {
            match frame {
                Frame::Tagged(thought) => thought.step(c, calls, out),
                Frame::Harmony(harmony) => harmony.step(c, calls, out),
            }
        }
        pieces.append(&mut out.pieces);
    }

    /// Gives up what was held back, and returns whether the reply has made calls and left none unfinished. It `is_cut` if
    /// the model would have gone on.
    pub fn finish(&mut self, is_cut: bool, pieces: &mut Vec<Piece>) -> bool {
        let Self { frame, calls, out } = self;
        match frame {
            Frame::Tagged(thought) => thought.finish(calls, out),
            Frame::Harmony(harmony) => harmony.finish(calls, out),
        }
        if !is_cut {
            calls.end(out);
        }
        calls.finish(out);
        let called = out.finish();
        pieces.append(&mut out.pieces);
        called
    }

    /// The stop string that has ended the content.
    pub fn stop(&self) -> Option<&str> {
        self.out.stops.found.as_deref()
    }

    /// If a thought is open, the text that would end it.
    pub fn end_of_thought(&self) -> Option<&'static str> {
        match &self.frame {
            Frame::Tagged(thought) => thought.open().map(|format| match format {
                ThoughtFormat::Think => "\n</think>",
                _ => format.closing(),
            }),
            // Where no call can follow, another thought must not.
            Frame::Harmony(harmony) => harmony.is_thinking().then(|| match self.out.tools.may_call() {
                true => "<|end|><|start|>assistant",
                false => "<|end|><|start|>assistant<|channel|>final",
            }),
        }
    }
}

/// Adds `c` to `held`, and returns the one of `tags` that this now ends in. Otherwise all is given to `release` except
/// a possible start of a tag and the blanks before it.
fn seek(tags: &[&'static str], c: char, held: &mut String, release: impl FnOnce(&str)) -> Option<&'static str> {
    held.push(c);
    // A run of blanks is not searched again for each blank that it gains.
    if c.is_whitespace() {
        return None;
    }
    let begun = |tag: &&str| (1..=tag.len()).rev().find(|&length| held.ends_with(&tag[..length]));
    let begun = tags.iter().filter_map(begun).max().unwrap_or(0);
    let safe = held[..held.len() - begun].trim_end().len();
    release(&held[..safe]);
    held.drain(..safe);
    tags.iter().copied().find(|tag| held.ends_with(tag))
}

/// Adds `text` as it stands inside a JSON string.
fn escape(text: &str, json: &mut String) {
    let quoted = serde_json::Value::from(text).to_string();
    json.push_str(&quoted[1..quoted.len() - 1]);
}

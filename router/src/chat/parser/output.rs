//! What the parsers find, in the order found.

use std::sync::Arc;

use super::custom::InputDecoder;
use crate::chat::{
    markup::ToolCallFormat,
    stop_strings::StopMatcher,
    tools::{Tool, Tools, is_name},
};

/// The next part of a reply.
#[derive(Debug, PartialEq)]
pub(crate) enum Piece {
    Reasoning(String),
    Text(String),
    Call(ToolCallDelta),
}

/// A tool call, or the next part of one.
#[derive(Debug, PartialEq)]
pub(crate) struct ToolCallDelta {
    pub index: usize,
    /// Present in the first part, as is `name`.
    pub id: Option<String>,
    pub name: Option<String>,
    /// JSON, or for a custom tool its free text.
    pub arguments: String,
    pub is_custom: bool,
}

/// A reply or the next part of one, with its pieces gathered by kind.
#[derive(Debug, Default, PartialEq)]
pub(crate) struct MessageDelta {
    pub reasoning: String,
    pub text: String,
    pub calls: Vec<ToolCallDelta>,
}

impl MessageDelta {
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    pub fn append(&mut self, next: Self) {
        self.reasoning += &next.reasoning;
        self.text += &next.text;
        next.calls.into_iter().for_each(|call| self.add(Piece::Call(call)));
    }

    pub fn add(&mut self, piece: Piece) {
        match (piece, self.calls.last_mut()) {
            (Piece::Reasoning(more), _) => self.reasoning += &more,
            (Piece::Text(more), _) => self.text += &more,
            (Piece::Call(call), Some(last)) if last.index == call.index => last.arguments += &call.arguments,
            (Piece::Call(call), _) => self.calls.push(call),
        }
    }
}

pub(super) struct Output {
    pub pieces: Vec<Piece>,
    pub tools: Arc<Tools>,
    /// For the content.
    pub stops: StopMatcher,
    /// Calls that have begun, reported or not.
    pub calls: usize,
    pub id_seed: u128,
    format: ToolCallFormat,
    is_in_call: bool,
    /// How many calls had begun at the last content.
    calls_at_text: Option<usize>,
    /// Present while the call is of a custom tool.
    custom: Option<InputDecoder>,
}

impl Output {
    pub fn new(format: ToolCallFormat, tools: Arc<Tools>) -> Self {
        let stops = StopMatcher::new(Vec::new(), false);
        Self {
            pieces: Vec::new(),
            tools,
            stops,
            calls: 0,
            id_seed: 0,
            format,
            is_in_call: false,
            calls_at_text: None,
            custom: None,
        }
    }

    fn is_stopped(&self) -> bool {
        self.stops.found.is_some()
    }

    pub fn reasoning(&mut self, text: &str) {
        if text.is_empty() || self.is_stopped() {
            return;
        }
        self.release_text();
        match self.pieces.last_mut() {
            Some(Piece::Reasoning(last)) => *last += text,
            _ => self.pieces.push(Piece::Reasoning(text.into())),
        }
    }

    pub fn text(&mut self, text: &str) {
        if !text.is_empty() && !self.is_stopped() {
            // The blanks around a call go with it, so the texts on its two sides would run together.
            let needs_gap = self.calls_at_text.replace(self.calls).is_some_and(|calls| calls < self.calls);
            self.with_text(|stops, released| {
                released.extend(needs_gap.then_some('\n'));
                stops.push(text, released);
            });
        }
    }

    /// A stop string does not reach across a thought or a call.
    fn release_text(&mut self) {
        self.with_text(StopMatcher::flush);
    }

    fn with_text(&mut self, release: impl FnOnce(&mut StopMatcher, &mut String)) {
        if let Some(Piece::Text(last)) = self.pieces.last_mut() {
            return release(&mut self.stops, last);
        }
        let mut released = String::new();
        release(&mut self.stops, &mut released);
        self.pieces.extend((!released.is_empty()).then_some(Piece::Text(released)));
    }

    pub fn tool(&self, name: &str) -> Option<&Tool> {
        self.tools.callable().find(|tool| tool.name() == name)
    }

    /// After a tag, even an unknown name is a call: the client can tell the model of its mistake.
    pub fn is_call(&self, name: &str, is_tagged: bool) -> bool {
        self.tool(name).is_some()
            || (is_tagged && is_name(name) && self.tools.may_call() && !self.tools.is_restricted())
    }

    pub fn begin_call(&mut self, name: &str) {
        self.release_text();
        if !self.is_stopped() {
            self.custom = self.tool(name).filter(|tool| tool.is_custom).map(|_| InputDecoder::default());
            (self.calls, self.is_in_call) = (self.calls + 1, true);
            self.report(Some(name), String::new());
        }
    }

    pub fn arguments(&mut self, json: &str) {
        let arguments = self.custom.as_mut().map_or_else(|| json.into(), |decoder| decoder.push(json));
        if !arguments.is_empty() {
            self.report(None, arguments);
        }
    }

    pub fn end_call(&mut self) {
        self.is_in_call = false;
    }

    fn report(&mut self, name: Option<&str>, arguments: String) {
        if self.is_stopped() || (!self.tools.parallel && self.calls > 1) {
            return;
        }
        match self.pieces.last_mut() {
            Some(Piece::Call(last)) if name.is_none() => last.arguments += &arguments,
            _ => self.pieces.push(Piece::Call(ToolCallDelta {
                index: self.calls - 1,
                id: name.map(|_| self.format.call_id(self.id_seed.wrapping_add(self.calls as u128))),
                name: name.map(String::from),
                arguments,
                is_custom: self.custom.is_some(),
            })),
        }
    }

    /// Returns whether there are calls, and none is unfinished.
    pub fn finish(&mut self) -> bool {
        self.release_text();
        self.calls > 0 && !self.is_in_call
    }
}

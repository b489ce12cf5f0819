//! The description of one step, as a device needs it.

use std::time::Duration;

/// A sequence's place in the device's tables, below [`crate::Limits::sequences`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Slot(pub usize);

/// Consecutive tokens of one sequence, a row each.
#[derive(Clone, Copy, Debug)]
pub struct Span {
    pub slot: Slot,
    /// The position of the first token.
    pub start: usize,
    pub count: usize,
    /// How many rows, from the end, need a final hidden state. The rest need only their keys and values.
    pub outputs: usize,
    /// The position at which the second text of a pair starts: rows before it are in segment 0, the rest in 1.
    pub second_segment: Option<usize>,
}

/// A row whose logits are wanted.
#[derive(Clone, Copy, Debug)]
pub struct Pick {
    /// The row, counted among the batch's outputs.
    pub row: usize,
    pub slot: Slot,
    /// The position of the token that the logits predict. Inside the prompt it is scored; after it, sampled.
    pub position: usize,
}

/// One step. Rows follow the order of the spans.
#[derive(Debug)]
pub struct Batch {
    pub spans: Vec<Span>,
    pub picks: Vec<Pick>,
    /// How long to wait for the other ranks in any one collective.
    pub patience: Duration,
}

impl Batch {
    /// An empty batch with room for the worst step, so that filling it never allocates.
    pub fn with_limits(limits: &crate::Limits) -> Self {
        Self {
            spans: Vec::with_capacity(limits.sequences),
            picks: Vec::with_capacity(limits.step_tokens),
            patience: Duration::MAX,
        }
    }

    pub fn rows(&self) -> usize {
        self.spans.iter().map(|span| span.count).sum()
    }
}

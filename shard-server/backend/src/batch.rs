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
    /// Whether each of its tokens sees all the others, even where attention is causal.
    pub bidirectional: bool,
}

impl Span {
    /// Plain text.
    pub fn new(slot: Slot, start: usize, count: usize, outputs: usize) -> Self {
        Self { slot, start, count, outputs, second_segment: None, bidirectional: false }
    }
}

/// Consecutive rows of a batch whose embeddings were computed, and not looked up.
#[derive(Clone, Copy, Debug)]
pub struct Embedded {
    pub row: usize,
    pub count: usize,
    /// The first of them in the buffer that holds them.
    pub source: usize,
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

/// Where a span finds the state of the recurrent layers, and where it leaves it. Each is a slot of the state pool.
#[derive(Clone, Copy, Debug, Default)]
pub struct StateUse {
    /// With none it starts from zeros. No other span of the step writes it.
    pub source: Option<u32>,
    /// The sequence's own, which leaves out any draft, and up to two snapshots.
    pub saves: [Option<StateSave>; 3],
}

#[derive(Clone, Copy, Debug)]
pub struct StateSave {
    /// How many of the span's rows the state has taken in: at least one.
    pub after: usize,
    pub slot: u32,
}

/// One step. Rows follow the order of the spans.
#[derive(Debug, Default)]
pub struct Batch {
    pub spans: Vec<Span>,
    /// One for each span, if the model has recurrent layers.
    pub states: Vec<StateUse>,
    /// For each span, the slot of its adapter. Empty if no span has one.
    pub adapters: Vec<Option<usize>>,
    pub picks: Vec<Pick>,
    /// In the order of the rows.
    pub embedded: Vec<Embedded>,
    /// For each row, the positions that RoPE turns it by: its time, row and column. Empty if all are the rows' own.
    pub rotary: Vec<[u32; 3]>,
    /// How long to wait for the other ranks in any one collective.
    pub patience: Duration,
}

impl Batch {
    /// An empty batch with room for the worst step, so that filling it never allocates.
    pub fn with_limits(limits: &crate::Limits) -> Self {
        let rows = if limits.pictures { limits.step_tokens } else { 0 };
        Self {
            spans: Vec::with_capacity(limits.spans()),
            states: Vec::with_capacity(limits.sequences),
            adapters: Vec::with_capacity(limits.spans()),
            embedded: Vec::with_capacity(rows),
            rotary: Vec::with_capacity(rows),
            picks: Vec::with_capacity(limits.step_tokens),
            patience: Duration::MAX,
        }
    }

    pub fn rows(&self) -> usize {
        self.spans.iter().map(|span| span.count).sum()
    }
}

//! The requests that wait, in the order in which they start.

use std::{
    collections::{BTreeSet, HashMap},
    ops::Index,
};

use crate::{RequestId, sequence::Sequence};

/// How many later arrivals may pass a request for each point by which their priority is lower.
const PLACES_PER_POINT: i128 = 256;

/// A place in the order of service. Priority only shifts it by a fixed distance, so no request waits for ever.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Turn(i128, RequestId);

impl Turn {
    pub fn new(id: RequestId, priority: i16) -> Self {
        Self(i128::from(id.0) + i128::from(priority) * PLACES_PER_POINT, id)
    }
}

#[derive(Default)]
pub(crate) struct Queue {
    order: BTreeSet<Turn>,
    sequences: HashMap<RequestId, Sequence>,
}

impl Queue {
    pub fn insert(&mut self, id: RequestId, sequence: Sequence) {
        self.order.insert(Turn::new(id, sequence.priority));
        self.sequences.insert(id, sequence);
    }

    pub fn remove(&mut self, id: RequestId) -> Option<Sequence> {
        let sequence = self.sequences.remove(&id)?;
        self.order.remove(&Turn::new(id, sequence.priority));
        Some(sequence)
    }

    /// From the head on.
    pub fn ids(&self) -> impl Iterator<Item = RequestId> {
        self.order.iter().map(|turn| turn.1)
    }

    pub fn len(&self) -> usize {
        self.order.len()
    }
}

impl Index<RequestId> for Queue {
    type Output = Sequence;

    fn index(&self, id: RequestId) -> &Sequence {
        &self.sequences[&id]
    }
}

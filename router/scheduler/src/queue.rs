//! The requests that wait, in the order in which they start. Each owner has a lane, and the lanes take turns.

use std::{
    collections::{BTreeSet, HashMap, VecDeque},
    ops::Index,
};

use crate::{RequestId, sequence::Sequence};

/// How many later arrivals may pass a request for each point by which their priority is lower.
const PLACES_PER_POINT: i128 = 256;

/// A place in an owner's lane. Priority only shifts it by a fixed distance, so no request waits for ever.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Turn(i128, RequestId);

impl Turn {
    pub fn new(id: RequestId, priority: i16) -> Self {
        Self(i128::from(id.0) + i128::from(priority) * PLACES_PER_POINT, id)
    }
}

#[derive(Default)]
pub(crate) struct Queue {
    /// None is empty.
    lanes: HashMap<u64, BTreeSet<Turn>>,
    /// The owners of the lanes, next to start first.
    rota: VecDeque<u64>,
    sequences: HashMap<RequestId, Sequence>,
}

impl Queue {
    pub fn insert(&mut self, id: RequestId, sequence: Sequence) {
        let lane = self.lanes.entry(sequence.owner).or_default();
        if lane.is_empty() {
            self.rota.push_back(sequence.owner);
        }
        lane.insert(Turn::new(id, sequence.priority));
        self.sequences.insert(id, sequence);
    }

    pub fn remove(&mut self, id: RequestId) -> Option<Sequence> {
        let sequence = self.sequences.remove(&id)?;
        let lane = self.lanes.get_mut(&sequence.owner).expect("a waiting request has a lane");
        lane.remove(&Turn::new(id, sequence.priority));
        if lane.is_empty() {
            self.lanes.remove(&sequence.owner);
            self.rota.retain(|&owner| owner != sequence.owner);
        }
        Some(sequence)
    }

    /// Removes a request that is starting, which uses up its owner's turn.
    pub fn start(&mut self, id: RequestId) -> Sequence {
        let sequence = self.remove(id).expect("it was waiting");
        if let Some(at) = self.rota.iter().position(|&owner| owner == sequence.owner) {
            self.rota.remove(at);
            self.rota.push_back(sequence.owner);
        }
        sequence
    }

    /// From the head on, lane by lane.
    pub fn ids(&self) -> impl Iterator<Item = RequestId> {
        self.rota.iter().flat_map(|owner| &self.lanes[owner]).map(|turn| turn.1)
    }

    pub fn len(&self) -> usize {
        self.sequences.len()
    }
}

impl Index<RequestId> for Queue {
    type Output = Sequence;

    fn index(&self, id: RequestId) -> &Sequence {
        &self.sequences[&id]
    }
}

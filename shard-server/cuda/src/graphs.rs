//! Which steps run as CUDA graphs, and the graphs recorded so far.
//!
//! Invariant: whether a step is padded, recorded or replayed follows from the steps alone, so all ranks agree.

use std::collections::HashMap;

use shardfleet_backend::{Batch, Graph};

use crate::ffi::driver::Recording;

/// Beyond this a step is long enough to hide its own launches.
const MOST_ROWS: usize = 512;

/// In a graph each row reads its keys for itself, which is wasteful for a longer span than a draft.
const MOST_ROWS_A_SPAN: usize = 17;

pub struct Graphs {
    /// The counts of rows that have a graph, in rising order.
    pub buckets: Vec<usize>,
    /// A bucket first runs once unrecorded, so that cuBLAS and NCCL set up what they may not during a capture.
    /// Steps in which some row has an adapter have graphs of their own, so that the others do not pay for them.
    pub seen: HashMap<(Graph, usize, bool), Option<Recording>>,
}

impl Graphs {
    pub fn new(sequences: usize) -> Self {
        let buckets = buckets(sequences);
        Self { seen: HashMap::with_capacity(2 * buckets.len()), buckets }
    }

    /// The rows of the graph that runs `batch`, if each sequence has one token or a draft, and needs every output.
    /// No graph puts a picture's rows in place.
    pub fn bucket(&self, batch: &Batch) -> Option<usize> {
        let decoding = batch.spans.iter().all(|span| span.count <= MOST_ROWS_A_SPAN && span.outputs == span.count);
        let needed = batch.rows();
        self.buckets.iter().copied().find(|&rows| decoding && batch.embedded.is_empty() && rows >= needed)
    }
}

/// Small batches are bound by reading the weights, so padding them costs little.
fn buckets(sequences: usize) -> Vec<usize> {
    let most = sequences.min(MOST_ROWS);
    let sizes = [1, 2, 4].into_iter().chain((8..64).step_by(8)).chain((64..256).step_by(16)).chain((256..).step_by(32));
    sizes.take_while(|&rows| rows < most).chain((most > 0).then_some(most)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn buckets_end_at_the_largest_batch() {
        assert_eq!((buckets(0), buckets(1), buckets(4)), (vec![], vec![1], vec![1, 2, 4]));
        assert_eq!(buckets(21), [1, 2, 4, 8, 16, 21]);
        assert!(buckets(9000).ends_with(&[448, 480, 512]));
    }
}

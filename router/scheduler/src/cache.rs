//! All the pools that a replica's sequences draw on, and how much of a prompt they can give together.

use crate::{
    BlockId, Limits,
    embeddings::Embeddings,
    pool::{Digest, Pool},
    window::first_block,
};

pub(crate) struct Cache {
    pub limits: Limits,
    pub kv: Pool,
    /// Each of these two is empty if the model has no use for it.
    pub window: Pool,
    pub states: Pool,
    pub embeddings: Embeddings,
}

/// A prefix from which a sequence can go on, and what each pool has of it.
#[derive(Default)]
pub(crate) struct Hit {
    pub kv: Vec<BlockId>,
    /// Those that its next token reads.
    pub window: Vec<BlockId>,
    pub state: Option<BlockId>,
    /// How many blocks the KV pool alone could have given: the prefix that it shares with other prompts.
    pub shared: usize,
}

impl Cache {
    pub fn new(limits: Limits) -> Self {
        let [kv, window, states] = [limits.num_blocks, limits.window_blocks, limits.state_slots].map(Pool::new);
        Self { limits, kv, window, states, embeddings: Embeddings::default() }
    }

    pub fn has_window(&self) -> bool {
        self.limits.window_tokens > 0
    }

    pub fn has_states(&self) -> bool {
        self.limits.state_slots > 0
    }

    /// The longest prefix of these blocks that has all its KV, the window before its end, and the state at its end.
    pub fn lookup(&self, digests: &[Digest]) -> Hit {
        let mut kv = self.kv.lookup(digests);
        let shared = kv.len();
        if !self.has_window() && !self.has_states() {
            return Hit { kv, shared, ..Hit::default() };
        }
        let window_start =
            |end: usize| if self.has_window() { first_block(&self.limits, end * self.limits.block_size) } else { end };
        let (mut cached_from, mut best) = (0, 0);
        for (end, digest) in (1..).zip(&digests[..shared]) {
            if self.window.find(digest).is_none() {
                cached_from = end;
            }
            if cached_from <= window_start(end) && (!self.has_states() || self.states.find(digest).is_some()) {
                best = end;
            }
        }
        kv.truncate(best);
        let state = digests[..best].last().and_then(|digest| self.states.find(digest));
        Hit { kv, window: self.window.lookup(&digests[window_start(best)..best]), state, shared }
    }
}

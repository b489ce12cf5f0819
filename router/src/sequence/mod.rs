//! A sequence, as a task hands it down and as its results come back.
//!
//! A task makes a [`SequenceSpec`]. The replica, cluster and engine layers read its `scheduling` and carry its `payload`
//! to the shards unopened, so they need no change for a new task or a new sampling rule.

mod adapter;
mod event;
mod fingerprint;
mod payload;
mod sampling;

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering},
};

pub use adapter::Adapter;
pub(crate) use event::{Alternative, Event, ScoredToken, Update};
pub(crate) use fingerprint::Fingerprint;
pub use fingerprint::PromptIdentity;
pub(crate) use payload::{Payload, Probe};
pub(crate) use sampling::{Grammar, LogprobKind, SamplingOptions, SamplingParams};
/// The shards of a replica describe themselves with this: their model, device and budgets.
pub(crate) use shardfleet_proto::shard::Group;
pub(crate) use shardfleet_proto::shard::{Tile, Tower};
use shardfleet_scheduler::{Placeholder, Request, RequestId, Resume};

/// A validated sequence, which is safe to give to any replica with its fingerprint.
#[derive(Clone)]
pub(crate) struct SequenceSpec {
    pub scheduling: Scheduling,
    pub payload: Payload,
    /// One for each of the request's placeholders. They are kept to the end, since it may have to start again.
    pub tiles: Vec<Tile>,
}

/// What decides where and when a sequence runs.
#[derive(Clone)]
pub(crate) struct Scheduling {
    pub fingerprint: Fingerprint,
    pub request: Request,
    /// It takes a slot on the replica, which other sequences with the same adapter share.
    pub adapter: Option<Arc<Adapter>>,
}

impl Scheduling {
    /// Whether `group` computes what it asks for, its length aside.
    pub fn can_run_on(&self, group: &Group) -> bool {
        self.fingerprint.matches(group)
            && self.adapter.as_ref().is_none_or(|it| it.rank <= group.max_adapter_rank)
            && self.has_tower_on(group)
    }

    /// Whether `group` can encode its pictures, if it has any.
    pub fn has_tower_on(&self, group: &Group) -> bool {
        let fits = |it: &Placeholder| it.len <= max_tile_tokens(group);
        self.request.placeholders.iter().all(fits)
    }
}

impl SequenceSpec {
    pub fn new(group: &Group, request: Request, payload: Payload) -> Self {
        Self {
            scheduling: Scheduling { fingerprint: Fingerprint::of(group), request, adapter: None },
            payload,
            tiles: Vec::new(),
        }
    }

    pub fn with_tiles(mut self, tiles: &[(Placeholder, Tile)]) -> Self {
        (self.scheduling.request.placeholders, self.tiles) = tiles.iter().cloned().unzip();
        self
    }

    /// The same with an adapter, whose keys and values are of no use to any other.
    pub fn with_adapter(mut self, adapter: Option<&Arc<Adapter>>) -> Self {
        if let Some(adapter) = adapter {
            // Every other salt starts with a hex digit.
            self.scheduling.request.cache_salt.insert_str(0, &format!("+{}", adapter.digest));
            self.scheduling.adapter = Some(adapter.clone());
        }
        self
    }
}

/// A sequence as one replica is given it, with how far it has come on others.
pub(crate) struct Submission {
    pub id: RequestId,
    pub spec: SequenceSpec,
    pub resume: Resume,
}

/// The length that clients keep their text within. A pipeline's total also counts an image's tokens.
pub(crate) fn max_model_len(group: &Group) -> u32 {
    if group.makes_images { group.max_input_tokens } else { group.max_total_tokens }
}

/// The most tokens in one tile of a picture, or 0 if the shards have no tower.
pub(crate) fn max_tile_tokens(group: &Group) -> usize {
    let of = |tower: Tower| match tower.bidirectional {
        true => tower.max_tile_tokens.min(group.max_batch_prefill_tokens),
        false => tower.max_tile_tokens,
    };
    group.tower.map_or(0, of) as usize
}

/// Ids rise over the whole process, so a request keeps its place in the order when it changes replica.
pub(crate) fn next_request_id() -> RequestId {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    RequestId(NEXT.fetch_add(1, Ordering::Relaxed))
}

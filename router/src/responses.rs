//! Finished responses and their items, for `previous_response_id` and `item_reference`.
//!
//! They hold prompts, so they stay in routers' memory, and each key sees only its own. When the store is full, the
//! key that holds the most loses its oldest, so no key can push out a smaller user.

use std::{
    collections::HashMap,
    convert::Infallible,
    num::NonZeroUsize,
    sync::{Arc, Mutex, MutexGuard},
    time::{Duration, Instant},
};

use axum::body::Bytes;
use lru::LruCache;
use ring::digest::{SHA256, digest};

use crate::sync::lock;

const SWEEP_INTERVAL: Duration = Duration::from_secs(60);
/// What the maps take for each response and each item.
const ENTRY_BYTES: usize = 256;
const REMEMBERED_DELETIONS: NonZeroUsize = NonZeroUsize::new(4096).unwrap();

/// How much a router keeps of the responses of `/v1/responses`.
#[derive(Clone, Copy, Debug)]
pub struct ResponseStoreLimits {
    /// With 0, nothing is kept.
    pub bytes: usize,
    /// Since a response was made or last used.
    pub age: Duration,
}

/// One item of a conversation. The responses of a chain share it.
pub(crate) struct Item {
    /// Present if this server made it.
    pub id: Option<String>,
    pub json: String,
    /// By which a copy from another router is known to be the same.
    digest: [u8; 32],
}

impl Item {
    pub fn new(id: Option<String>, json: String) -> Arc<Self> {
        let mut digest: [u8; 32] = digest(&SHA256, json.as_bytes()).as_ref().as_chunks().0[0];
        // A client may send back as its own an item that this server made.
        digest[0] ^= u8::from(id.is_some());
        Arc::new(Self { id, json, digest })
    }
}

#[derive(Clone)]
pub(crate) struct Stored {
    /// The reply as it was sent.
    pub json: Bytes,
    /// Its whole input, without `instructions`, and then its output.
    pub items: Vec<Arc<Item>>,
}

impl Stored {
    pub fn bytes(&self) -> usize {
        self.own_bytes() + self.items.iter().map(|item| ENTRY_BYTES + item.json.len()).sum::<usize>()
    }

    fn own_bytes(&self) -> usize {
        ENTRY_BYTES + self.json.len() + size_of_val(&self.items[..])
    }
}

/// What one key has stored.
struct Shelf {
    /// With when each was last used.
    responses: LruCache<String, (Arc<Stored>, Instant)>,
    /// Each item by its digest, and how often the responses hold it.
    uses: HashMap<[u8; 32], (Arc<Item>, usize)>,
    by_id: HashMap<String, Arc<Item>>,
    bytes: usize,
}

impl Shelf {
    fn new() -> Self {
        Self { responses: LruCache::unbounded(), uses: HashMap::new(), by_id: HashMap::new(), bytes: 0 }
    }

    fn add(&mut self, id: String, mut stored: Stored, used: Instant) {
        // A resumed stream stores its response again, and a copy may come twice.
        if let Some((_, known)) = self.responses.peek_mut(&id) {
            *known = used.max(*known);
            return;
        }
        let is_old = self.responses.peek_mru().is_some_and(|(_, (_, newest))| used < *newest);
        self.bytes += stored.own_bytes();
        for item in &mut stored.items {
            let (shared, uses) = self.uses.entry(item.digest).or_insert_with(|| (item.clone(), 0));
            (*item, *uses) = (shared.clone(), *uses + 1);
            if *uses == 1 {
                self.bytes += ENTRY_BYTES + item.json.len();
                self.by_id.extend(item.id.clone().map(|id| (id, item.clone())));
            }
        }
        self.responses.put(id.clone(), (Arc::new(stored), used));
        // Routers hand theirs over from the newest to the oldest.
        if is_old {
            self.responses.demote(&id);
        }
    }

    fn remove(&mut self, id: &str) -> bool {
        self.responses.pop(id).map(|(stored, _)| self.release(&stored)).is_some()
    }

    fn release(&mut self, stored: &Stored) {
        self.bytes -= stored.own_bytes();
        for item in &stored.items {
            let (_, uses) = self.uses.get_mut(&item.digest).expect("it was counted");
            *uses -= 1;
            if *uses == 0 {
                self.uses.remove(&item.digest);
                self.bytes -= ENTRY_BYTES + item.json.len();
                item.id.as_ref().map(|id| self.by_id.remove(id));
            }
        }
    }

    fn drop_oldest(&mut self) {
        if let Some((_, (stored, _))) = self.responses.pop_lru() {
            self.release(&stored);
        }
    }
}

pub(crate) struct ResponseStore {
    limits: ResponseStoreLimits,
    /// By owner.
    shelves: Mutex<HashMap<u64, Shelf>>,
    /// By owner and id. A copy that was on its way must not bring one back.
    deleted: Mutex<LruCache<(u64, String), ()>>,
}

/// A response, as routers pass it to one another.
pub(crate) struct Entry {
    pub owner: u64,
    pub id: String,
    pub stored: Stored,
    /// Since it was made or last used.
    pub idle: Duration,
}

impl ResponseStore {
    pub fn new(limits: ResponseStoreLimits) -> Self {
        Self { limits, shelves: Mutex::default(), deleted: Mutex::new(LruCache::new(REMEMBERED_DELETIONS)) }
    }

    /// Forgets what is too old, on an idle server too.
    pub async fn keep_fresh(&self) -> Infallible {
        loop {
            tokio::time::sleep(SWEEP_INTERVAL).await;
            // Those that another router has handed over are not in the order of their age.
            for shelf in self.fresh().values_mut() {
                let old = shelf.responses.iter().filter(|(_, (_, used))| used.elapsed() >= self.limits.age);
                old.map(|(id, _)| id.clone()).collect::<Vec<_>>().iter().for_each(|id| _ = shelf.remove(id));
            }
        }
    }

    fn fresh(&self) -> MutexGuard<'_, HashMap<u64, Shelf>> {
        let mut shelves = lock(&self.shelves);
        shelves.retain(|_, shelf| {
            while shelf.responses.peek_lru().is_some_and(|(_, (_, used))| used.elapsed() >= self.limits.age) {
                shelf.drop_oldest();
            }
            !shelf.responses.is_empty()
        });
        shelves
    }

    /// Whether a response with these items, and this many bytes more, could be kept.
    pub fn has_room_for(&self, items: &[Arc<Item>], more: usize) -> bool {
        let each = items.iter().map(|item| ENTRY_BYTES + size_of_val(item) + item.json.len());
        ENTRY_BYTES + more + each.sum::<usize>() <= self.limits.bytes
    }

    pub fn insert(&self, Entry { owner, id, stored, idle }: Entry) {
        let mut shelves = self.fresh();
        let is_deleted = lock(&self.deleted).contains(&(owner, id.clone()));
        if is_deleted || !self.has_room_for(&stored.items, stored.json.len()) {
            return;
        }
        let used = Instant::now().checked_sub(idle).unwrap_or_else(Instant::now);
        shelves.entry(owner).or_insert_with(Shelf::new).add(id, stored, used);
        while shelves.values().map(|shelf| shelf.bytes).sum::<usize>() > self.limits.bytes {
            shelves.values_mut().max_by_key(|shelf| shelf.bytes).expect("one holds the bytes").drop_oldest();
        }
    }

    pub fn response(&self, owner: u64, id: &str) -> Option<Arc<Stored>> {
        let mut shelves = self.fresh();
        let (stored, used) =
            shelves.get_mut(&owner)?.responses.get_mut(id).filter(|it| it.1.elapsed() < self.limits.age)?;
        *used = Instant::now();
        Some(stored.clone())
    }

    pub fn item(&self, owner: u64, id: &str) -> Option<Arc<Item>> {
        self.fresh().get(&owner)?.by_id.get(id).cloned()
    }

    /// Returns whether it was there.
    pub fn remove(&self, owner: u64, id: &str) -> bool {
        lock(&self.deleted).put((owner, id.to_owned()), ());
        self.fresh().get_mut(&owner).is_some_and(|shelf| shelf.remove(id))
    }

    /// The owners and ids of the latest deletions.
    pub fn deleted(&self) -> Vec<(u64, String)> {
        lock(&self.deleted).iter().map(|(key, ())| key.clone()).collect()
    }

    /// Everything, the most recently used first.
    pub fn entries(&self) -> Vec<Entry> {
        let mut entries = Vec::new();
        for (&owner, shelf) in self.fresh().iter() {
            for (id, (stored, used)) in &shelf.responses {
                entries.push(Entry { owner, id: id.clone(), stored: Stored::clone(stored), idle: used.elapsed() });
            }
        }
        entries.sort_by_key(|entry| entry.idle);
        entries
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LIMIT: usize = 100_000;

    fn store() -> ResponseStore {
        ResponseStore::new(ResponseStoreLimits { bytes: LIMIT, age: Duration::MAX })
    }

    fn item(id: &str, bytes: usize) -> Arc<Item> {
        Item::new(Some(id.into()), id.to_owned() + &"x".repeat(bytes))
    }

    fn put(store: &ResponseStore, owner: u64, id: &str, items: Vec<Arc<Item>>) {
        store.insert(Entry {
            owner,
            id: id.into(),
            stored: Stored { json: Bytes::new(), items },
            idle: Duration::ZERO,
        });
    }

    #[test]
    fn a_key_that_floods_the_store_loses_only_its_own() {
        let store = store();
        put(&store, 1, "small", vec![item("a", 1000)]);
        (0..100).for_each(|at| put(&store, 2, &at.to_string(), vec![item(&at.to_string(), 10_000)]));
        let found =
            [(1, "small"), (2, "small"), (2, "0"), (2, "99")].map(|(key, id)| store.response(key, id).is_some());
        assert_eq!(found, [true, false, false, true]);
        assert_eq!([(1, "a"), (2, "a"), (2, "0")].map(|(key, id)| store.item(key, id).is_some()), [true, false, false]);
        assert!(store.fresh().values().map(|shelf| shelf.bytes).sum::<usize>() <= LIMIT);
    }

    #[test]
    fn copies_share_their_items_and_do_not_undo_a_deletion() {
        let store = store();
        ["first", "first", "second", "third"].into_iter().for_each(|id| put(&store, 1, id, vec![item("a", LIMIT / 2)]));
        assert_eq!(store.entries().len(), 3);
        assert!(["first", "second", "third"].into_iter().all(|id| store.remove(1, id)));
        put(&store, 1, "first", vec![item("a", 1)]);
        assert!(store.fresh().is_empty());
    }

    #[test]
    fn a_chain_shares_its_items_and_they_go_with_its_last_response() {
        let (store, large) = (store(), item("large", LIMIT / 3));
        ["first", "second", "third"].into_iter().for_each(|id| put(&store, 1, id, vec![large.clone(), large.clone()]));
        assert!(store.remove(1, "first") && store.remove(1, "third") && store.item(1, "large").is_some());
        assert!(store.remove(1, "second") && store.item(1, "large").is_none());
        assert!(store.fresh().is_empty() && Arc::strong_count(&large) == 1);
    }
}

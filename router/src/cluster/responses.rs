//! The stored responses of the whole fleet. They go from router to router, and never through Redis.
//!
//! A response stays where it was made, and one other router gets a copy. A router that lacks one asks all the others.

use std::{
    collections::{BTreeMap, BTreeSet},
    convert::Infallible,
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    sync::Arc,
    time::Duration,
};

use futures_util::{StreamExt, future::join_all, stream::FuturesUnordered};
use shardfleet_proto::shard::{Nothing, ResponseKey, StoredItem, StoredResponse};
use tokio::{
    sync::Semaphore,
    time::{sleep, timeout},
};
use tonic::Status;

use super::{Cluster, peer::Peer, wire::Client};
use crate::{
    context::RequestContext,
    error::Error,
    responses::{Entry, Item, ResponseStore, Stored},
};

/// How long a router that is shutting down takes over passing its responses on.
const HAND_OVER_TIME: Duration = Duration::from_secs(3);
const MENDING_INTERVAL: Duration = Duration::from_millis(500);
/// An answer takes its memory before that can be counted, and a short request may refer to much.
const MOST_LOOKUPS: usize = 16;

pub(crate) struct FleetResponses {
    pub local: Arc<ResponseStore>,
    cluster: Arc<Cluster>,
    lookups: Semaphore,
}

impl FleetResponses {
    pub fn new(local: Arc<ResponseStore>, cluster: Arc<Cluster>) -> Self {
        Self { local, cluster, lookups: Semaphore::new(MOST_LOOKUPS) }
    }

    fn peers(&self) -> Vec<Arc<Peer>> {
        self.cluster.membership().map(|it| it.peers).unwrap_or_default()
    }

    /// The other routers that stay, in an order of their own for each response.
    fn keepers(&self, id: &str) -> Vec<Arc<Peer>> {
        let mut peers = self.peers();
        peers.retain(|peer| peer.takes_replicas());
        peers.sort_by_key(|peer| BuildHasherDefault::<DefaultHasher>::new().hash_one((id, &peer.id)));
        peers
    }

    pub fn insert(&self, owner: u64, id: String, stored: Stored) {
        let entry = Entry { owner, id, stored, idle: Duration::ZERO };
        if let Some(keeper) = self.keepers(&entry.id).into_iter().next() {
            let copy = encode(&entry);
            tokio::spawn(async move { keep(&keeper, copy).await });
        }
        self.local.insert(entry);
    }

    /// Gives each response to two routers that stay, as far as time allows, so that restarting all in turn loses none.
    pub async fn hand_over(&self) {
        if timeout(HAND_OVER_TIME, self.copy_all(2)).await.is_err() {
            tracing::warn!("there was no time to hand the oldest stored responses over to other routers");
        }
    }

    /// Makes up for the copies that went with a router, and tells one that was away what has been deleted.
    pub async fn keep_mending(&self) -> Infallible {
        let mut known = BTreeSet::new();
        loop {
            sleep(MENDING_INTERVAL).await;
            let connected = self.peers().into_iter().filter_map(|peer| Some((peer.connection()?, peer)));
            let connected: BTreeMap<_, _> = connected.collect();
            let before = std::mem::replace(&mut known, connected.keys().copied().collect());
            for (_, peer) in connected.iter().filter(|(connection, _)| !before.contains(*connection)) {
                for (owner, id) in self.local.deleted() {
                    _ = forget(peer, key(owner, &id, false)).await;
                }
            }
            // An arrival counts too: it may be the first router that can keep a copy.
            if !known.is_empty() && known != before {
                let responses = self.copy_all(1).await;
                tracing::debug!(responses, routers = known.len(), "copied the stored responses to other routers");
            }
        }
    }

    /// Gives how many there were.
    async fn copy_all(&self, copies: usize) -> usize {
        let entries = self.local.entries();
        for entry in &entries {
            join_all(self.keepers(&entry.id).iter().take(copies).map(|keeper| keep(keeper, encode(entry)))).await;
        }
        entries.len()
    }

    pub async fn response(&self, context: &RequestContext, id: &str) -> Result<Option<Arc<Stored>>, Error> {
        match self.local.response(context.caller.owner, id) {
            Some(stored) => Ok(Some(stored)),
            None => Ok(self.ask(context, id, false).await?.map(Arc::new)),
        }
    }

    pub async fn item(&self, context: &RequestContext, id: &str) -> Result<Option<Arc<Item>>, Error> {
        match self.local.item(context.caller.owner, id) {
            Some(item) => Ok(Some(item)),
            None => Ok(self.ask(context, id, true).await?.and_then(|mut stored| stored.items.pop())),
        }
    }

    /// Returns whether any router had it.
    pub async fn remove(&self, owner: u64, id: &str) -> bool {
        let (peers, key) = (self.peers(), key(owner, id, false));
        let was_here = self.local.remove(owner, &key.id);
        join_all(peers.iter().map(|peer| forget(peer, key.clone()))).await.iter().any(Result::is_ok) || was_here
    }

    async fn ask(&self, context: &RequestContext, id: &str, is_item: bool) -> Result<Option<Stored>, Error> {
        let _turn = self.lookups.acquire().await;
        let (peers, key) = (self.peers(), &key(context.caller.owner, id, is_item));
        let find = |mut client: Client| async move { client.find_response(key.clone()).await };
        let mut answers: FuturesUnordered<_> = peers.iter().map(|peer| peer.call(find)).collect();
        while let Some(answer) = answers.next().await {
            if let Ok(found) = answer {
                let stored = decode(found).stored;
                return context.memory.try_grow(stored.bytes()).map(|()| Some(stored));
            }
        }
        Ok(None)
    }
}

async fn keep(peer: &Peer, response: StoredResponse) -> Result<Nothing, Status> {
    peer.call(|mut client| async move { client.keep_response(response).await }).await
}

async fn forget(peer: &Peer, key: ResponseKey) -> Result<Nothing, Status> {
    peer.call(|mut client| async move { client.forget_response(key).await }).await
}

fn key(owner: u64, id: &str, is_item: bool) -> ResponseKey {
    // Longer than any id that is given out, so that a client's megabyte is not kept, or sent to every router.
    const MOST_CHARACTERS: usize = 64;
    ResponseKey { owner, id: id.chars().take(MOST_CHARACTERS).collect(), is_item }
}

/// What another router gets when it asks this one.
pub(super) fn find(store: &ResponseStore, ResponseKey { owner, id, is_item }: ResponseKey) -> Option<StoredResponse> {
    let stored = match is_item {
        true => Stored { json: Default::default(), items: vec![store.item(owner, &id)?] },
        false => Arc::unwrap_or_clone(store.response(owner, &id)?),
    };
    Some(encode(&Entry { owner, id, stored, idle: Duration::ZERO }))
}

fn encode(Entry { owner, id, stored, idle }: &Entry) -> StoredResponse {
    StoredResponse {
        owner: *owner,
        id: id.clone(),
        json: stored.json.to_vec(),
        items: stored.items.iter().map(|item| StoredItem { id: item.id.clone(), json: item.json.clone() }).collect(),
        idle_milliseconds: idle.as_millis() as u64,
    }
}

pub(super) fn decode(StoredResponse { owner, id, json, items, idle_milliseconds }: StoredResponse) -> Entry {
    let items = items.into_iter().map(|item| Item::new(item.id, item.json)).collect();
    Entry { owner, id, stored: Stored { json: json.into(), items }, idle: Duration::from_millis(idle_milliseconds) }
}

//! The stored responses of the whole fleet. They go from router to router, and never through Redis.
//!
//! A response stays where it was made, and one other router gets a copy. A router that lacks one asks all the others.

use std::{
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    sync::Arc,
    time::Duration,
};

use futures_util::{StreamExt, future::join_all, stream::FuturesUnordered};
use shardfleet_proto::shard::{ResponseKey, StoredItem, StoredResponse};
use tokio::{sync::Semaphore, time::timeout};

use super::{Cluster, peer::Peer, wire::Client};
use crate::{
    context::RequestContext,
    error::Error,
    responses::{Entry, Item, ResponseStore, Stored},
};

/// How long a router that is shutting down takes over passing its responses on.
const HAND_OVER_TIME: Duration = Duration::from_secs(3);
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
            tokio::spawn(
                async move { keeper.call(|mut client| async move { client.keep_response(copy).await }).await },
            );
        }
        self.local.insert(entry);
    }

    /// Gives each response to two routers that stay, as far as time allows, so that restarting all in turn loses none.
    pub async fn hand_over(&self) {
        let all = async {
            for entry in self.local.entries() {
                let (keepers, entry) = (self.keepers(&entry.id), &entry);
                let copies = keepers.iter().take(2);
                join_all(
                    copies.map(|it| it.call(|mut client| async move { client.keep_response(encode(entry)).await })),
                )
                .await;
            }
        };
        if timeout(HAND_OVER_TIME, all).await.is_err() {
            tracing::warn!("there was no time to hand the oldest stored responses over to other routers");
        }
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
        let (peers, key) = (self.peers(), &key(owner, id, false));
        let forget = |mut client: Client| async move { client.forget_response(key.clone()).await };
        let was_here = self.local.remove(owner, id);
        join_all(peers.iter().map(|peer| peer.call(forget))).await.iter().any(Result::is_ok) || was_here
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

fn key(owner: u64, id: &str, is_item: bool) -> ResponseKey {
    // Longer than any id that is given out, so that a client's megabyte is not sent to every router.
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

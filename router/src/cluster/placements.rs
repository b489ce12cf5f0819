//! Follows where another router sends prompts, so that a conversation finds its replica through any router.
//!
//! Hashes of prompts go only over the links that carry the prompts themselves, and never through Redis. A router that is
//! too old for these calls refuses them, and then only cache hits are lost.

use std::{collections::HashMap, sync::Arc};

use shardfleet_proto::shard::{KnownPrefixesRequest, Nothing, Prefixes, ReplicaReport};
use tokio_util::sync::CancellationToken;
use tonic::Status;

use super::wire::Client;
use crate::catalog::Catalog;

/// For one connection to one router.
pub(super) struct PlacementFollower {
    catalog: Arc<Catalog>,
    client: Client,
    lost: CancellationToken,
    /// For each of its replicas, the group whose earlier prompts have been asked for.
    caught_up: HashMap<String, u64>,
}

impl PlacementFollower {
    /// It ends when the connection is `lost`.
    pub fn start(catalog: Arc<Catalog>, client: Client, lost: CancellationToken) -> Self {
        let follower = Self { catalog: catalog.clone(), client: client.clone(), lost, caught_up: HashMap::new() };
        follower.spawn(follow(catalog, client));
        follower
    }

    /// Asks what was placed earlier on each of its `replicas`, once that is in this router's catalog.
    pub fn catch_up(&mut self, replicas: &[ReplicaReport]) {
        self.caught_up.retain(|id, _| replicas.iter().any(|report| report.id == *id));
        for report in replicas {
            let Some(group) = report.group.as_ref().map(|group| group.id) else { continue };
            let is_known = || {
                let mut known = self.catalog.replicas().filter(|replica| replica.id == report.id);
                known.any(|replica| replica.status().group.is_some_and(|known| known.id == group))
            };
            if self.caught_up.get(&report.id) != Some(&group) && is_known() {
                self.caught_up.insert(report.id.clone(), group);
                let (catalog, mut client, replica) = (self.catalog.clone(), self.client.clone(), report.id.clone());
                self.spawn(async move {
                    let known = client.known_prefixes(KnownPrefixesRequest { replica }).await?.into_inner();
                    learn(&catalog, &known);
                    tracing::debug!(replica = known.replica, count = known.hashes.len(), "learnt a replica's prefixes");
                    Ok(())
                });
            }
        }
    }

    fn spawn(&self, work: impl Future<Output = Result<(), Status>> + Send + 'static) {
        tokio::spawn(self.lost.clone().run_until_cancelled_owned(work));
    }
}

async fn follow(catalog: Arc<Catalog>, mut client: Client) -> Result<(), Status> {
    let mut placements = client.watch_placements(Nothing {}).await?.into_inner();
    while let Some(placed) = placements.message().await? {
        learn(&catalog, &placed);
    }
    Ok(())
}

fn learn(catalog: &Catalog, prefixes: &Prefixes) {
    if !prefixes.hashes.is_empty() {
        catalog.models().iter().for_each(|model| model.replicas.learn(prefixes));
    }
}

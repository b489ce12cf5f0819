//! A router's part in a fleet that shares a Redis: it finds shard groups and other routers, and holds leases.

mod member;
mod model_loader;
mod peer;
mod placements;
mod refusals;
mod registry;
mod responses;
mod service;
mod store;
mod wire;

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
    time::Duration,
};

use member::Member;
pub use model_loader::Resolver;
use peer::Peer;
pub use registry::{Registration, ShardRecord};
pub(crate) use responses::FleetResponses;
use shardfleet_proto::transport::{Address, Credentials, Listener};
pub use store::Store;
use tracing::info;

use crate::{
    catalog::{Catalog, FleetNames},
    responses::ResponseStore,
    sync::lock,
};

/// How a router joins a fleet.
pub struct ClusterOptions {
    pub store: Arc<Store>,
    /// For other routers' calls.
    pub listener: Listener,
    /// Where they reach it.
    pub advertise: Address,
    pub credentials: Credentials,
    pub step_timeout: Duration,
    pub resolve: Resolver,
}

/// The fleet beyond its replicas, for `/v1/fleet`.
#[derive(Clone, Default)]
pub(crate) struct Membership {
    pub redis_answers: bool,
    pub peers: Vec<Arc<Peer>>,
    /// What is in the registry and not in use, by name, and why.
    pub refused: BTreeMap<String, String>,
}

/// This router's part in the fleet, which is none until it joins.
#[derive(Default)]
pub(crate) struct Cluster {
    membership: Mutex<Option<Membership>>,
}

impl Cluster {
    /// Takes part in a fleet until the catalog closes, and then gives its leases up.
    pub async fn join(self: Arc<Self>, catalog: Arc<Catalog>, responses: Arc<ResponseStore>, options: ClusterOptions) {
        let ClusterOptions { store, listener, advertise, credentials, step_timeout, resolve } = options;
        *lock(&self.membership) = Some(Membership::default());
        catalog.set_fleet_names(FleetNames::Unknown);
        let serving = tokio::spawn(listener.serve(service::routes(catalog.clone(), responses, store.heartbeat() / 2)));
        info!(router = catalog.router_id, %advertise, "joining the fleet");
        let mut member = Member::new(self, catalog.clone(), store, credentials, step_timeout, resolve);
        catalog.closing.run_until_cancelled(member.run(&advertise)).await;
        member.leave().await;
        serving.abort();
    }

    /// Absent without Redis.
    pub fn membership(&self) -> Option<Membership> {
        lock(&self.membership).clone()
    }

    pub fn redis_answers(&self) -> Option<bool> {
        lock(&self.membership).as_ref().map(|membership| membership.redis_answers)
    }
}

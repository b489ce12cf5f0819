//! The heartbeat: it holds and gives up leases, and keeps the catalog in line with Redis and the other routers.
//!
//! A lease only keeps routers from fighting. The shards' epoch fence is what keeps a replica to one driver, so a
//! router goes on driving for as long as Redis is silent, and stops for good once it hears of another owner.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use shardfleet_proto::transport::{Address, Credentials};
use tokio::time::{Instant, timeout_at};
use tracing::{info, warn};

use super::{
    Cluster, Membership,
    model_loader::{ModelLoader, Resolver},
    peer::Peer,
    refusals::RefusalLog,
    registry::{LeaseRequests, Listing, Snapshot},
    store::Store,
};
use crate::{
    catalog::{Catalog, FleetNames},
    engine::{Engine, ReplicaSpec, State},
    replica::{Driver, ModelKey, Replica},
    sync::lock,
    telemetry::ReplicaMetrics,
};

/// After this many leases without reaching its shards, a router lets another try: the fault may be its own.
const LEASES_TO_ATTACH: u32 = 5;
/// After this many leases, a group that lacks ranks is worth a warning.
const LEASES_TO_GATHER: u32 = 10;

/// A replica that was found, and not pinned.
struct DiscoveredReplica {
    replica: Arc<Replica>,
    /// Present while this router holds its lease.
    held: Option<HeldLease>,
    unowned_since: Instant,
    /// Whether this router was the last to let go of it, and so lets the others ask first.
    gave_up: bool,
    /// Whether its shards have refused this router since they last served any.
    was_refused: bool,
    /// The router that told of it last, unless Redis lists it too.
    witness: Option<Arc<Peer>>,
}

struct HeldLease {
    engine: Arc<Engine>,
    epoch: u64,
    shards: Vec<Address>,
    draining_since: Option<Instant>,
    last_ready: Instant,
}

pub(super) struct Member {
    cluster: Arc<Cluster>,
    catalog: Arc<Catalog>,
    store: Arc<Store>,
    credentials: Credentials,
    step_timeout: Duration,
    loader: ModelLoader,
    refusals: RefusalLog,
    /// The last that Redis gave.
    snapshot: Snapshot,
    redis_answers: bool,
    /// Whether Redis has ever been complete.
    has_settled: bool,
    peers: BTreeMap<String, Arc<Peer>>,
    found: BTreeMap<String, DiscoveredReplica>,
}

impl Member {
    pub fn new(
        cluster: Arc<Cluster>,
        catalog: Arc<Catalog>,
        store: Arc<Store>,
        credentials: Credentials,
        step_timeout: Duration,
        resolve: Resolver,
    ) -> Self {
        Self {
            cluster,
            catalog,
            store,
            credentials,
            step_timeout,
            loader: ModelLoader::new(resolve),
            refusals: RefusalLog::default(),
            snapshot: Snapshot::default(),
            redis_answers: false,
            has_settled: false,
            peers: BTreeMap::new(),
            found: BTreeMap::new(),
        }
    }

    pub async fn run(&mut self, advertise: &Address) {
        let mut changes = self.catalog.changes.subscribe();
        loop {
            let (requests, next_beat) = (self.lease_requests(), Instant::now() + self.store.heartbeat());
            let snapshot = self.store.sync((&self.catalog.router_id, Some(advertise)), &requests, &self.snapshot).await;
            self.redis_answers = snapshot.is_some();
            if let Some(snapshot) = snapshot {
                self.snapshot = snapshot;
                self.obey_leases(&requests.claim);
            }
            // Between heartbeats it follows the other routers, and goes back to Redis early if a lease should move.
            loop {
                changes.mark_unchanged();
                self.reconcile();
                let LeaseRequests { release, claim, .. } = self.lease_requests();
                let is_news = |now: Vec<String>, sent: &[String]| now.iter().any(|id| !sent.contains(id));
                let has_news = is_news(release, &requests.release) || is_news(claim, &requests.claim);
                if (self.redis_answers && has_news) || timeout_at(next_beat, changes.changed()).await.is_err() {
                    break;
                }
                if Instant::now() >= next_beat {
                    break;
                }
            }
        }
    }

    pub async fn leave(&mut self) {
        let release = self.found.keys().cloned().collect();
        self.found.values_mut().for_each(|found| found.let_go("this router is shutting down"));
        let requests = LeaseRequests { release, ..LeaseRequests::default() };
        self.store.sync((&self.catalog.router_id, None), &requests, &self.snapshot).await;
    }

    fn lease_requests(&self) -> LeaseRequests {
        let (me, snapshot) = (&self.catalog.router_id, &self.snapshot);
        let held =
            self.found.iter().filter_map(|(id, found)| Some((id.clone(), found.held.as_ref()?.epoch.to_string())));
        let mut requests = LeaseRequests { keep: held.collect(), ..LeaseRequests::default() };
        let mine = snapshot.leases.iter().filter(|(id, lease)| lease.router == *me && !requests.keep.contains_key(*id));
        requests.release = mine.map(|(id, _)| id.clone()).collect();

        // Beyond its share it holds back for a while, so that other routers get theirs.
        let others = self.peers.values().filter(|peer| peer.takes_replicas()).count();
        let share =
            if self.catalog.is_draining() && others > 0 { 0 } else { snapshot.groups.len().div_ceil(others + 1) };
        let models = self.catalog.models();
        for (id, listing) in snapshot.groups.iter().filter(|(id, _)| !snapshot.leases.contains_key(*id)) {
            let Some(found) = self.found.get(id) else { continue };
            let is_free = matches!(found.replica.driver(), Driver::Nobody) && !listing.draining;
            let is_due = (requests.keep.len() + requests.claim.len() < share
                && !(found.gave_up && snapshot.routers.len() > 1))
                || found.unowned_since.elapsed() > self.store.lease + self.store.heartbeat();
            if is_free && is_due && models.iter().any(|model| model.key == listing.model) {
                requests.claim.push(id.clone());
            }
        }
        requests
    }

    /// Starts an engine for each lease that was just won, and stops those whose lease another router has.
    fn obey_leases(&mut self, claimed: &[String]) {
        let models = self.catalog.models();
        for (id, found) in &mut self.found {
            let Some(lease) = self.snapshot.leases.get(id) else { continue };
            if lease.router != self.catalog.router_id {
                found.let_go("another router holds its lease");
            } else if let (true, Some(listing), Ok(epoch)) =
                (claimed.contains(id), self.snapshot.groups.get(id), lease.epoch.parse())
                && let Some(model) =
                    models.iter().find(|model| model.key == listing.model && model.key == found.replica.key)
            {
                info!(replica = id, epoch, "took a replica");
                let spec = ReplicaSpec {
                    shards: listing.shards.clone(),
                    credentials: self.credentials.clone(),
                    epoch,
                    step_timeout: self.step_timeout,
                    restart_timeout: self.catalog.restart_timeout,
                };
                let (changes, metrics) = (self.catalog.changes.clone(), found.replica.metrics.clone());
                let model = (model.key.name.as_str(), model.prompts.clone());
                let engine = Arc::new(Engine::spawn(model, id, spec, true, changes, metrics));
                found.replica.set_driver(Driver::Engine(engine.clone()));
                found.held = Some(HeldLease {
                    engine,
                    epoch,
                    shards: listing.shards.clone(),
                    draining_since: None,
                    last_ready: Instant::now(),
                });
            }
        }
    }

    /// Brings peers, replicas and models into line with the last snapshot and with what the peers say now.
    fn reconcile(&mut self) {
        let before = self.outline();
        // What an absent or freshly emptied Redis lacks may still exist.
        let is_complete = self.redis_answers && self.snapshot.settled;
        self.follow_routers(is_complete);
        let mut reported = BTreeMap::new();
        for peer in self.peers.values() {
            for report in peer.reports() {
                let rival = reported.get(&report.id).map(|(_, _, epoch)| *epoch);
                if rival.is_none_or(|epoch| epoch < report.epoch) {
                    let listed = self.snapshot.groups.get(&report.id).map(|listing| &listing.model);
                    let key =
                        ModelKey::reported(&report, listed.or(self.found.get(&report.id).map(|it| &it.replica.key)));
                    reported.insert(report.id.clone(), (peer.clone(), key, report.epoch));
                }
            }
        }
        let known = self.found.keys().chain(self.snapshot.groups.keys()).chain(reported.keys());
        for id in known.cloned().collect::<BTreeSet<_>>() {
            let (listing, report) = (self.snapshot.groups.get(&id), reported.remove(&id));
            let mut found = self.found.remove(&id);
            if let Some(found) = &mut found {
                found.review(listing, is_complete, self.snapshot.routers.len() > 1, &self.store);
            }
            if found.as_ref().is_none_or(|found| found.held.is_none()) {
                let may_exist = |found: &&DiscoveredReplica| !is_complete || found.is_out_of_sight(&self.store);
                let remembered = found.as_ref().filter(may_exist).map(|found| &found.replica.key);
                let key = report.as_ref().map(|(_, key, _)| key).or(listing.map(|listing| &listing.model));
                let Some(key) = key.or(remembered).cloned() else {
                    found.inspect(DiscoveredReplica::note_departure);
                    continue;
                };
                found = found.filter(|found| found.replica.key == key);
                let metrics = || ReplicaMetrics::new(self.catalog.metrics.of_model(&key.name));
                let found = found.get_or_insert_with(|| DiscoveredReplica {
                    replica: Replica::new(id.clone(), key.clone(), false, Driver::Nobody, metrics()),
                    held: None,
                    unowned_since: Instant::now(),
                    gave_up: false,
                    was_refused: false,
                    witness: None,
                });
                if listing.is_some() {
                    found.witness = None;
                } else if let Some((peer, ..)) = &report {
                    found.witness = Some(peer.clone());
                }
                if report.is_some() || self.snapshot.leases.contains_key(&id) {
                    found.unowned_since = Instant::now();
                }
                if self.snapshot.leases.get(&id).is_some_and(|lease| lease.router != self.catalog.router_id) {
                    found.gave_up = false;
                }
                found.replica.set_driver(report.map_or(Driver::Nobody, |(peer, ..)| Driver::Remote(peer)));
            }
            if let (Some(found), Some(listing)) = (&found, listing) {
                found.replica.draining.store(listing.draining, Relaxed);
                lock(&found.replica.devices).clone_from(&listing.devices);
            }
            self.found.extend(found.map(|found| (id, found)));
        }
        let replicas: Vec<_> = self.found.values().map(|found| found.replica.clone()).collect();
        self.loader.update(&self.catalog, &replicas);
        self.publish();
        if self.outline() != before {
            self.catalog.changes.send_replace(());
        }
    }

    /// What a request that waits for a replica, or another router, would want to hear a change of.
    fn outline(&self) -> Vec<(String, &'static str, bool)> {
        let replicas = self.catalog.replicas();
        let line = |replica: Arc<Replica>| {
            let status = replica.status();
            (replica.id.clone(), status.state.name(), status.draining)
        };
        replicas.map(line).collect()
    }

    fn follow_routers(&mut self, is_complete: bool) {
        let listed = &self.snapshot.routers;
        for (id, peer) in &self.peers {
            peer.explain_silence(is_complete && !listed.contains_key(id), self.store.lease);
        }
        let is_gone =
            |id: &String, peer: &mut Arc<Peer>| is_complete && !listed.contains_key(id) && !peer.is_reachable();
        self.peers.extract_if(.., is_gone).for_each(|(_, peer)| peer.forgotten.cancel());
        for (id, address) in listed.iter().filter(|(id, _)| **id != self.catalog.router_id) {
            self.peers.entry(id.clone()).or_insert_with(|| {
                Peer::watch(&self.catalog, (id.clone(), address.clone()), self.credentials.clone(), self.store.lease)
            });
        }
    }

    fn publish(&mut self) {
        let mut refused = self.loader.refusals();
        refused.extend(self.snapshot.refused.clone());
        let timing = (Instant::now().into_std(), self.store.lease * LEASES_TO_GATHER);
        for (name, cause) in self.refusals.due(&refused, &self.snapshot.partial, timing) {
            warn!("not using {name}: {cause}");
        }
        let peers = self.peers.values().cloned().collect();
        *lock(&self.cluster.membership) = Some(Membership { redis_answers: self.redis_answers, peers, refused });
        self.has_settled |= self.snapshot.settled;
        if self.has_settled {
            let names = self.found.values().map(|found| found.replica.key.name.clone());
            self.catalog.set_fleet_names(FleetNames::Known(names.collect()));
        }
    }
}

impl DiscoveredReplica {
    /// Lets go of a replica that has left, changed, finished draining or stayed out of reach.
    fn review(&mut self, listing: Option<&Listing>, is_complete: bool, has_rivals: bool, store: &Store) {
        self.was_refused = self.was_refused && !self.replica.status().state.is_ready();
        let Some(held) = &mut self.held else { return };
        let state = held.engine.state();
        if state.is_ready() {
            held.last_ready = Instant::now();
        }
        // Time for every router to hear of a drain.
        let notice = store.heartbeat() * 2;
        held.draining_since = match listing {
            Some(listing) => listing.draining.then(|| held.draining_since.unwrap_or_else(Instant::now)),
            None => held.draining_since,
        };
        let is_drained = held.draining_since.is_some_and(|since| since.elapsed() >= notice) && self.replica.is_idle();
        let reason = match (listing, state) {
            (_, State::Failed(cause)) => cause,
            _ if is_drained => "it has drained".into(),
            (Some(listing), _) if listing.shards != held.shards || listing.model != self.replica.key => {
                "it has registered anew".into()
            }
            (None, state) if is_complete && !state.is_ready() => "its shards have gone".into(),
            // Only once: if they refuse every router, one should stay and say why.
            (_, State::Refused(cause)) if has_rivals && !self.was_refused => {
                self.was_refused = true;
                cause
            }
            _ if has_rivals && is_complete && held.last_ready.elapsed() > store.lease * LEASES_TO_ATTACH => {
                "its shards are not serving this router".into()
            }
            _ => return,
        };
        self.let_go(&reason);
    }

    /// Whether only the connection to its router is lost, for a time in which that may be mended.
    fn is_out_of_sight(&self, store: &Store) -> bool {
        let is_cut_off = self.witness.as_ref().is_some_and(|peer| !peer.is_reachable() && !peer.has_left());
        is_cut_off && self.unowned_since.elapsed() < store.lease
    }

    /// One that its own router has withdrawn was stopped, even if too quickly for a report to show it draining.
    fn note_departure(&self) {
        if self.witness.as_ref().is_some_and(|peer| peer.is_reachable() || peer.has_left()) {
            self.replica.draining.store(true, Relaxed);
        }
    }

    fn let_go(&mut self, reason: &str) {
        if let Some(held) = self.held.take() {
            info!(replica = self.replica.id, epoch = held.epoch, reason, "let go of a replica");
            self.replica.set_driver(Driver::Nobody);
            held.engine.stop(reason.to_owned());
            (self.unowned_since, self.gave_up) = (Instant::now(), true);
        }
    }
}

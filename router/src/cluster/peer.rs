//! Another router: what it says it drives, and the way to send it sequences.
//!
//! Routers hear this from each other and not from Redis, so it stays true while Redis is away.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use opentelemetry::context::FutureExt;
use shardfleet_proto::{
    shard::{
        Grammar, PROTOCOL_VERSION, PrepareOnRequest, ReplicaReport, Report, WatchRequest, peer_client::PeerClient,
    },
    transport::{Address, Credentials, MAX_MESSAGE_BYTES, root_cause},
};
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use tonic::{Response, Status};

use super::{
    placements::PlacementFollower,
    wire::{self, Client},
};
use crate::{catalog::Catalog, engine::EventStream, replica::RemoteRouter, sequence::Submission, sync::lock};

const RECONNECT: Duration = Duration::from_millis(250);

pub(crate) struct Peer {
    pub id: String,
    pub address: Address,
    /// The open connection, or why there is none.
    contact: Mutex<Result<Contact, Option<String>>>,
    last_report: Mutex<LastReport>,
    /// Ends the watch.
    pub(super) forgotten: CancellationToken,
}

/// What decides whether a router that has gone has left or is lost.
struct LastReport {
    time: Instant,
    /// Whether it was shutting down, or is now known to have been.
    leaving: bool,
    /// Whether the silence since then has been logged.
    logged: bool,
}

impl LastReport {
    fn now(leaving: bool) -> Self {
        Self { time: Instant::now(), leaving, logged: false }
    }
}

struct Contact {
    client: Client,
    /// Differs for each connection.
    serial: u64,
    /// Cancelled when it goes silent, which a frozen router's open streams would not show.
    lost: CancellationToken,
    replicas: HashMap<String, Arc<ReplicaReport>>,
    draining: bool,
}

impl Peer {
    /// Starts to watch it. It counts as gone whenever it has said nothing for `patience`.
    pub(super) fn watch(
        catalog: &Arc<Catalog>,
        (id, address): (String, Address),
        credentials: Credentials,
        patience: Duration,
    ) -> Arc<Self> {
        let forgotten = catalog.closing.child_token();
        let peer = Arc::new(Self {
            id,
            address,
            contact: Mutex::new(Err(None)),
            last_report: Mutex::new(LastReport::now(false)),
            forgotten,
        });
        let (watched, catalog) = (peer.clone(), catalog.clone());
        tokio::spawn(peer.forgotten.clone().run_until_cancelled_owned(async move {
            loop {
                let lost = watched.forgotten.child_token();
                let Err(cause) = watched.follow(&catalog, &credentials, patience, &lost).await;
                let before = std::mem::replace(&mut *lock(&watched.contact), Err(Some(cause)));
                lost.cancel();
                if !matches!(before, Err(Some(_))) {
                    catalog.changes.send_replace(());
                }
                sleep(RECONNECT).await;
            }
        }));
        peer
    }

    async fn follow(
        &self,
        catalog: &Arc<Catalog>,
        credentials: &Credentials,
        patience: Duration,
        lost: &CancellationToken,
    ) -> Result<std::convert::Infallible, String> {
        let silent = |_| format!("it has said nothing for {patience:.1?}");
        let refused = |status: Status| std::error::Error::source(&status).map_or(status.message().into(), root_cause);
        let connection = timeout(patience, self.address.connect_with(credentials)).await.map_err(silent)?;
        let mut client = PeerClient::new(connection.map_err(|error| error.to_string())?)
            .max_decoding_message_size(MAX_MESSAGE_BYTES);
        let hello = WatchRequest {
            protocol_version: PROTOCOL_VERSION,
            router: catalog.router_id.clone(),
            expected: self.id.clone(),
        };
        let mut reports = timeout(patience, client.watch(hello)).await.map_err(silent)?.map_err(refused)?.into_inner();
        let mut placements = PlacementFollower::start(catalog.clone(), client.clone(), lost.clone());
        let (mut last_states, serial) = (None, rand::random());
        loop {
            let report = timeout(patience, reports.message()).await.map_err(silent)?.map_err(refused)?;
            let Report { replicas, draining, adapter_changes } = report.ok_or("it has shut down")?;
            catalog.merge_adapter_changes(adapter_changes);
            placements.catch_up(&replicas);
            let state = |each: &ReplicaReport| (each.id.clone(), each.state.clone(), each.restarts, each.draining);
            let states = Some(replicas.iter().map(state).collect::<Vec<_>>());
            let replicas = replicas.into_iter().map(|report| (report.id.clone(), Arc::new(report))).collect();
            *lock(&self.last_report) = LastReport::now(draining);
            *lock(&self.contact) =
                Ok(Contact { client: client.clone(), serial, lost: lost.clone(), replicas, draining });
            // Load is left out: routers that woke each other for it would never rest.
            if states != last_states {
                last_states = states;
                catalog.changes.send_replace(());
            }
        }
    }

    fn with_contact<T>(&self, read: impl FnOnce(&Contact) -> T) -> Option<T> {
        lock(&self.contact).as_ref().ok().map(read)
    }

    /// Makes a call, which fails as soon as the router has gone silent.
    pub(super) async fn call<T, F>(&self, call: impl FnOnce(Client) -> F) -> Result<T, Status>
    where
        F: Future<Output = Result<Response<T>, Status>>,
    {
        let gone = || Status::unavailable("the other router is gone");
        let (client, lost) = self.with_contact(|it| (it.client.clone(), it.lost.clone())).ok_or_else(gone)?;
        lost.run_until_cancelled(call(client)).await.ok_or_else(gone)?.map(Response::into_inner)
    }

    /// "ready", "draining" or "unreachable", and for the last, why.
    pub fn state(&self) -> (&'static str, Option<String>) {
        match &*lock(&self.contact) {
            Ok(contact) => (if contact.draining { "draining" } else { "ready" }, None),
            Err(cause) => ("unreachable", cause.clone()),
        }
    }

    /// Changes whenever the connection is made anew, and so calls may have been missed.
    pub(super) fn connection(&self) -> Option<u64> {
        self.with_contact(|contact| contact.serial)
    }

    pub fn is_reachable(&self) -> bool {
        self.with_contact(|_| ()).is_some()
    }

    /// Whether it has exited in order.
    pub fn has_left(&self) -> bool {
        !self.is_reachable() && lock(&self.last_report).leaving
    }

    /// Logs a silence once, when its kind is clear. A router that exits in order removes its record from Redis at
    /// once, whereas a lost one's stays for most of a `lease`. A connection that is soon mended is not logged.
    pub(super) fn explain_silence(&self, is_unlisted: bool, lease: Duration) {
        let (_, Some(cause)) = self.state() else { return };
        let mut last = lock(&self.last_report);
        let is_recent = last.time.elapsed() < lease / 2;
        last.leaving |= is_unlisted && is_recent;
        if (is_recent && !last.leaving) || std::mem::replace(&mut last.logged, true) {
            return;
        }
        if last.leaving {
            tracing::info!(router = self.id, "a router has left the fleet");
        } else {
            tracing::warn!(router = self.id, address = %self.address, cause, "cannot reach a router");
        }
    }

    pub fn takes_replicas(&self) -> bool {
        self.with_contact(|contact| !contact.draining) == Some(true)
    }

    pub fn reports(&self) -> Vec<Arc<ReplicaReport>> {
        self.with_contact(|contact| contact.replicas.values().cloned().collect()).unwrap_or_default()
    }
}

#[tonic::async_trait]
impl RemoteRouter for Peer {
    fn id(&self) -> &str {
        &self.id
    }

    fn report(&self, replica: &str) -> Option<Arc<ReplicaReport>> {
        self.with_contact(|contact| contact.replicas.get(replica).cloned())?
    }

    /// A task reads the stream as fast as it comes, so that a slow client cannot stall a connection that others share.
    fn forward(&self, replica: &str, submission: Submission) -> EventStream {
        let (events, received) = EventStream::detached();
        if let Some((mut client, lost)) = self.with_contact(|contact| (contact.client.clone(), contact.lost.clone())) {
            let request = wire::encode_submission(replica, submission);
            let trace = opentelemetry::Context::current();
            tokio::spawn(async move {
                let relay = async {
                    let mut stream = client.forward(request).with_context(trace).await.ok()?.into_inner();
                    loop {
                        for event in stream.message().await.ok()??.events {
                            events.send(wire::decode_event(event)?).ok()?;
                        }
                    }
                };
                tokio::select! {
                    None::<()> = relay => {}
                    () = events.closed() => {}
                    () = lost.cancelled() => {}
                }
            });
        }
        received
    }

    async fn prepare(&self, replica: &str, grammar: Grammar) -> Result<(), Status> {
        let request = PrepareOnRequest { replica: replica.to_owned(), grammar: Some(grammar) };
        self.call(|mut client| async move { client.prepare_on(request).await }).await.map(drop)
    }
}

//! Serves other routers the replicas that this one drives, its placements and its stored responses.
//! A sequence is never forwarded twice.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use futures_util::{
    StreamExt,
    stream::{BoxStream, unfold},
};
use shardfleet_proto::{
    shard::{
        ForwardEvents, ForwardRequest, KnownPrefixesRequest, Nothing, PROTOCOL_VERSION, Prefixes, PrepareOnRequest,
        Prepared, Report, ResponseKey, StoredResponse, WatchRequest,
        peer_server::{Peer, PeerServer},
    },
    trace,
    transport::MAX_MESSAGE_BYTES,
};
use tokio_stream::wrappers::BroadcastStream;
use tonic::{Request, Response, Status, service::Routes};

use super::{responses, wire};
use crate::{catalog::Catalog, replica::Replica, responses::ResponseStore};

/// Bounds one message.
const MOST_EVENTS: usize = 64;

struct Service {
    catalog: Arc<Catalog>,
    responses: Arc<ResponseStore>,
    report_interval: Duration,
}

pub(super) fn routes(catalog: Arc<Catalog>, responses: Arc<ResponseStore>, report_interval: Duration) -> Routes {
    let service = Service { catalog, responses, report_interval };
    Routes::new(PeerServer::new(service).max_decoding_message_size(MAX_MESSAGE_BYTES))
}

fn driven(catalog: &Catalog) -> BTreeMap<String, Arc<Replica>> {
    let replicas = catalog.replicas();
    replicas.filter(|replica| replica.engine().is_some()).map(|replica| (replica.id.clone(), replica)).collect()
}

impl Service {
    fn replica(&self, id: &str) -> Result<Arc<Replica>, Status> {
        driven(&self.catalog).remove(id).ok_or_else(|| Status::unavailable("this router does not drive that replica"))
    }
}

#[tonic::async_trait]
impl Peer for Service {
    type WatchStream = BoxStream<'static, Result<Report, Status>>;
    type ForwardStream = BoxStream<'static, Result<ForwardEvents, Status>>;
    type WatchPlacementsStream = BoxStream<'static, Result<Prefixes, Status>>;

    async fn watch(&self, request: Request<WatchRequest>) -> Result<Response<Self::WatchStream>, Status> {
        let (WatchRequest { protocol_version, router: caller, expected }, id) =
            (request.into_inner(), &self.catalog.router_id);
        if protocol_version != PROTOCOL_VERSION {
            return Err(Status::failed_precondition(format!(
                "router {caller} speaks protocol version {protocol_version} and router {id} {PROTOCOL_VERSION}"
            )));
        }
        if expected != *id {
            return Err(Status::not_found(format!("router {id} has that address: give each its own --advertise")));
        }
        let (mut changes, interval) = (self.catalog.changes.subscribe(), self.report_interval);
        changes.mark_changed();
        let reports = unfold((self.catalog.clone(), changes, 0), move |(catalog, mut changes, mut told)| async move {
            _ = tokio::time::timeout(interval, changes.changed()).await;
            let replicas = driven(&catalog).values().map(|replica| replica.report()).collect();
            let adapter_changes = catalog.adapter_changes(&mut told);
            let report = Report { replicas, draining: catalog.is_draining(), adapter_changes };
            (!catalog.closing.is_cancelled()).then_some((Ok(report), (catalog, changes, told)))
        });
        Ok(Response::new(reports.boxed()))
    }

    async fn forward(&self, request: Request<ForwardRequest>) -> Result<Response<Self::ForwardStream>, Status> {
        let replica = self.replica(&request.get_ref().replica)?;
        let span = trace::serving("forward", request.metadata(), ("shardfleet.replica", &replica.id));
        let submission = wire::decode_submission(request.into_inner());
        let active = replica.submit(submission.ok_or_else(|| Status::invalid_argument("the sequence cannot run"))?);
        let batches = unfold(Some((active, span)), |open| async {
            let (mut active, span) = open?;
            let mut events = vec![active.next().await];
            events.extend(std::iter::from_fn(|| active.try_next()).take(MOST_EVENTS - 1));
            let goes_on = !events.iter().any(|event| event.is_last());
            let events = events.into_iter().map(wire::encode_event).collect();
            Some((Ok(ForwardEvents { events }), goes_on.then_some((active, span))))
        });
        Ok(Response::new(batches.boxed()))
    }

    async fn prepare_on(&self, request: Request<PrepareOnRequest>) -> Result<Response<Prepared>, Status> {
        let PrepareOnRequest { replica, grammar } = request.into_inner();
        self.replica(&replica)?.prepare(grammar.unwrap_or_default()).await?;
        Ok(Response::new(Prepared {}))
    }

    async fn watch_placements(&self, _: Request<Nothing>) -> Result<Response<Self::WatchPlacementsStream>, Status> {
        let placements = BroadcastStream::new(self.catalog.placements.subscribe());
        let placements = placements.filter_map(|placed| async { placed.ok().map(Ok) });
        Ok(Response::new(placements.take_until(self.catalog.closing.clone().cancelled_owned()).boxed()))
    }

    async fn known_prefixes(&self, request: Request<KnownPrefixesRequest>) -> Result<Response<Prefixes>, Status> {
        found(self.catalog.models().iter().find_map(|model| model.replicas.known_prefixes(&request.get_ref().replica)))
    }

    async fn keep_response(&self, request: Request<StoredResponse>) -> Result<Response<Nothing>, Status> {
        self.responses.insert(responses::decode(request.into_inner()));
        Ok(Response::new(Nothing {}))
    }

    async fn find_response(&self, request: Request<ResponseKey>) -> Result<Response<StoredResponse>, Status> {
        found(responses::find(&self.responses, request.into_inner()))
    }

    async fn forget_response(&self, request: Request<ResponseKey>) -> Result<Response<Nothing>, Status> {
        let ResponseKey { owner, id, .. } = request.get_ref();
        found(self.responses.remove(*owner, id).then_some(Nothing {}))
    }
}

fn found<T>(answer: Option<T>) -> Result<Response<T>, Status> {
    answer.map(Response::new).ok_or_else(|| Status::not_found("this router does not have it"))
}

//! The gRPC face of a shard.

use std::sync::Arc;

use shardfleet_proto::{
    shard::{
        Grammar, JoinRequest, Prepared, RouterMessage, ShardMessage, Welcome,
        router_message::Kind,
        shard_server::{Shard, ShardServer},
    },
    transport::MAX_MESSAGE_BYTES,
};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Response, Status, Streaming, service::Routes};

use super::{
    adapters, memory,
    rendezvous::JoiningRank,
    session::{QUEUED_REPLIES, Replies, Session, check_protocol},
    wire,
};
use crate::{Failure, ShardOptions};

struct Service {
    session: Arc<Session>,
    /// Present on rank 0 of a group of several.
    joiners: Option<mpsc::Sender<JoiningRank>>,
}

pub fn routes(
    options: &ShardOptions,
    session: Arc<Session>,
    joiners: Option<mpsc::Sender<JoiningRank>>,
) -> Result<Routes, Failure> {
    let adapters = adapters::service(options, session.clone())?;
    let steps = ShardServer::new(Service { session, joiners }).max_decoding_message_size(MAX_MESSAGE_BYTES);
    Ok(Routes::new(steps).add_service(memory::service(options)).add_service(adapters))
}

#[tonic::async_trait]
impl Shard for Service {
    type StepsStream = ReceiverStream<Result<ShardMessage, Status>>;
    type JoinStream = ReceiverStream<Result<Welcome, Status>>;

    async fn steps(&self, request: Request<Streaming<RouterMessage>>) -> Result<Response<Self::StepsStream>, Status> {
        let (replies, outgoing) = mpsc::channel(QUEUED_REPLIES);
        let session = self.session.clone();
        tokio::spawn(async move {
            let ended = read_steps(&session, request.into_inner(), &replies).await;
            session.detach(&replies);
            if let Err(status) = ended {
                let _ = replies.try_send(Err(status));
            }
        });
        Ok(Response::new(ReceiverStream::new(outgoing)))
    }

    async fn prepare(&self, request: Request<Grammar>) -> Result<Response<Prepared>, Status> {
        let grammars =
            self.session.grammars.as_ref().ok_or_else(|| Status::failed_precondition("only rank 0 samples"))?;
        grammars.prepare(wire::grammar(request.into_inner())?).await.map_err(wire::grammar_status)?;
        Ok(Response::new(Prepared {}))
    }

    async fn join(&self, request: Request<JoinRequest>) -> Result<Response<Self::JoinStream>, Status> {
        let request = request.into_inner();
        check_protocol("joining shard", request.protocol_version)?;
        let joiners = self.joiners.as_ref().ok_or_else(|| {
            Status::failed_precondition(
                "--master-addr must be the --listen address of rank 0, with the same --num-shard",
            )
        })?;
        let (link, outgoing) = mpsc::channel(1);
        // A rank that has restarted must wait for rank 0 to notice and restart too.
        joiners
            .try_send(JoiningRank { request, link })
            .map_err(|_| Status::unavailable("rank 0 is not forming a group"))?;
        Ok(Response::new(ReceiverStream::new(outgoing)))
    }
}

async fn read_steps(
    session: &Session,
    mut incoming: Streaming<RouterMessage>,
    replies: &Replies,
) -> Result<(), Status> {
    let Some(RouterMessage { kind: Some(Kind::Attach(attach)) }) = incoming.message().await? else {
        return Err(Status::invalid_argument("a step stream starts with `attach`"));
    };
    session.attach(&attach, replies)?;
    while let Some(message) = incoming.message().await? {
        let Some(Kind::Step(step)) = message.kind else {
            return Err(Status::invalid_argument("only steps follow `attach`"));
        };
        session.enqueue(step, replies)?;
    }
    Ok(())
}

//! Fetches and reads an adapter away from the steps, and leaves it for the first step that uses it.

use std::sync::Arc;

use shardfleet_checkpoint::{Files, HubOptions, Source, fetch};
use shardfleet_proto::shard::{
    Adapter, StageRequest, Staged,
    adapters_server::{Adapters, AdaptersServer},
};
use tonic::{Request, Response, Status};

use super::session::Session;
use crate::{AdapterReader, Assignment, Failure, RankAdapter, ShardOptions};

pub struct Service {
    session: Arc<Session>,
    hub: HubOptions,
    /// Absent where there are no slots.
    reader: Option<Arc<AdapterReader>>,
}

pub fn service(options: &ShardOptions, session: Arc<Session>) -> Result<AdaptersServer<Service>, Failure> {
    let Assignment { config, rank, size, .. } = &options.assignment;
    let reader = config.adapter_slots.map(|_| AdapterReader::new(config, *rank, *size)).transpose()?.map(Arc::new);
    Ok(AdaptersServer::new(Service { session, hub: options.hub.clone(), reader }))
}

impl Service {
    async fn read(&self, Adapter { model_id, revision, digest, .. }: Adapter) -> Result<RankAdapter, Failure> {
        let reader =
            self.reader.clone().ok_or_else(|| Failure::other("the shard was started without --enable-lora"))?;
        let dir = fetch(&Source { model_id: model_id.clone(), revision }, Files::Adapter, &self.hub).await?.dir;
        let adapter = tokio::task::spawn_blocking(move || reader.read(&dir)).await.map_err(Failure::other)??;
        match adapter.digest == digest {
            true => Ok(adapter),
            false => Err(Failure::other(format_args!("{model_id} has other files than when the adapter was loaded"))),
        }
    }
}

#[tonic::async_trait]
impl Adapters for Service {
    async fn stage(&self, request: Request<StageRequest>) -> Result<Response<Staged>, Status> {
        let StageRequest { epoch, slot, adapter } = request.into_inner();
        let read = self.read(adapter.unwrap_or_default()).await;
        let adapter = read.map_err(|failure| Status::failed_precondition(failure.message))?;
        self.session.stage(epoch, slot as usize, adapter).map(|()| Response::new(Staged {}))
    }
}

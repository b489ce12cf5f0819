//! Asks a replica's shards how full their devices are, apart from the step streams, so that no step waits for it.

use std::{convert::Infallible, time::Duration};

use futures_util::future::join_all;
use shardfleet_proto::{
    shard::{DeviceMemory, MemoryRequest, device_client::DeviceClient},
    transport::Address,
};
use tokio::time::timeout;

use super::{ReplicaSpec, Shared};
use crate::sync::lock;

const INTERVAL: Duration = Duration::from_secs(10);

/// Keeps `shared.memory` fresh while the replica is ready, and empty while it is not.
pub(super) async fn watch(spec: &ReplicaSpec, shared: &Shared) -> Infallible {
    let mut status = shared.status.subscribe();
    loop {
        // The sender lives in the shared, so waiting cannot fail.
        _ = status.wait_for(|now| now.state.is_ready()).await;
        let answers = join_all(spec.shards.iter().map(|shard| timeout(INTERVAL, ask(spec, shard)))).await;
        *lock(&shared.memory) = answers.into_iter().flatten().flatten().collect();
        if timeout(INTERVAL, status.wait_for(|now| !now.state.is_ready())).await.is_ok() {
            lock(&shared.memory).clear();
        }
    }
}

async fn ask(spec: &ReplicaSpec, shard: &Address) -> Option<DeviceMemory> {
    let connection = shard.connect_with(&spec.credentials).await.ok()?;
    DeviceClient::new(connection).memory(MemoryRequest {}).await.ok().map(tonic::Response::into_inner)
}

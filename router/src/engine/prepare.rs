//! Has rank 0 compile a grammar before its request is queued, so that a bad one is refused and no step waits for it.

use std::time::Duration;

use shardfleet_proto::shard::Grammar;
use tokio::time::timeout;
use tonic::Status;

use super::Engine;

/// Longer than a shard lets a grammar wait and compile.
const CALL_TIMEOUT: Duration = Duration::from_secs(45);

impl Engine {
    /// The shard's own answer, or UNAVAILABLE if it is lost first.
    pub async fn prepare(&self, grammar: Grammar) -> Result<(), Status> {
        let lost = || Status::unavailable("the shards were lost");
        let mut status = self.shared.status.subscribe();
        let mut leader = status.borrow().leader.clone().ok_or_else(lost)?;
        tokio::select! {
            outcome = timeout(CALL_TIMEOUT, leader.prepare(grammar)) => outcome.map_err(|_| lost())?.map(drop),
            _ = status.wait_for(|now| !now.state.is_ready()) => Err(lost()),
        }
    }
}

//! Has rank 0 compile a grammar before its request is queued, so that a bad one is refused and no step waits for it.

use std::time::Duration;

use shardfleet_proto::shard::Grammar;
use tokio::time::{sleep, timeout};
use tonic::Code;

use super::{Engine, State};
use crate::error::Error;

/// Few, since the grammar itself may be what kills the shard.
const ATTEMPTS: usize = 3;
/// Longer than a shard lets a grammar wait and compile.
const CALL_TIMEOUT: Duration = Duration::from_secs(45);
/// Long enough for the engine to notice that the shard is gone.
const PAUSE: Duration = Duration::from_millis(250);

impl Engine {
    /// Waits for shards that are restarting, as a queued request would. The client gave the grammar in `field`.
    pub async fn prepare(&self, field: &str, grammar: &Grammar) -> Result<(), Error> {
        let mut status = self.board.status.subscribe();
        for _ in 0..ATTEMPTS {
            let mut leader = {
                let settled = status.wait_for(|now| !matches!(now.state, State::Restarting(_))).await;
                let now = settled.expect("the board outlives this call");
                now.state.refusal().map_or(Ok(()), Err)?;
                now.leader.clone().expect("a ready replica has a rank 0")
            };
            let outcome = tokio::select! {
                outcome = timeout(CALL_TIMEOUT, leader.prepare(grammar.clone())) => outcome,
                _ = status.changed() => continue,
            };
            match outcome {
                Ok(Ok(_)) => return Ok(()),
                Ok(Err(refusal)) if refusal.code() == Code::InvalidArgument => {
                    return Err(Error::invalid(field, refusal.message()));
                }
                Ok(Err(refusal)) if refusal.code() == Code::ResourceExhausted => {
                    return Err(Error::Unavailable(format!("`{field}` {}", refusal.message())));
                }
                _ => sleep(PAUSE).await,
            }
        }
        Err(Error::Unavailable(format!("the shards were lost {ATTEMPTS} times while `{field}` was being compiled")))
    }
}

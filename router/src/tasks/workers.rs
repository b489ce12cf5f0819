//! Threads for slow work on text and images, away from the async ones.

use std::sync::Arc;

use shardfleet_tokenizer::SMALL_BYTES;
use tokio::sync::Semaphore;

use crate::error::Error;

/// Large inputs queue apart, so that they never delay small ones.
pub(crate) struct Workers {
    small: Arc<Semaphore>,
    large: Arc<Semaphore>,
}

impl Workers {
    /// With `threads` for each size.
    pub fn new(threads: usize) -> Self {
        let pool = || Arc::new(Semaphore::new(threads.clamp(1, Semaphore::MAX_PERMITS)));
        Self { small: pool(), large: pool() }
    }

    /// Works on `bytes` of input. The caller holds an admission permit, which bounds the queue.
    pub(super) async fn run<T: Send + 'static>(
        &self,
        bytes: usize,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T, Error> {
        let pool = if bytes <= SMALL_BYTES { &self.small } else { &self.large };
        let permit = pool.clone().acquire_owned().await.expect("the semaphore is never closed");
        // The work holds the permit, since it goes on even if its client leaves.
        let task = tokio::task::spawn_blocking(move || (work(), permit).0);
        task.await.map_err(|error| Error::Failed(error.to_string()))
    }
}

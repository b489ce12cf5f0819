//! What a request does, whichever API it came by: validate, tokenize, run, and assemble the reply.
//!
//! Each task is a folder, whose functions take [`Tasks`] and the request's context.

pub(crate) mod encode;
pub(crate) mod generate;
mod limits;
mod prompt;
pub(crate) mod tokenize;

use std::{sync::Arc, time::Duration};

pub use limits::RequestLimits;
pub(crate) use prompt::Prompt;
use tokio::sync::Semaphore;

use crate::{
    admission::{Admission, Quotas, TokenMeter},
    catalog::Catalog,
    context::RequestContext,
    error::Error,
    sequence::Group,
};

/// What every task draws on.
pub(crate) struct Tasks {
    pub catalog: Arc<Catalog>,
    pub admission: Arc<Admission>,
    pub quotas: Arc<Quotas>,
    pub limits: RequestLimits,
    /// Whether different keys may reuse one another's cached prefixes.
    pub share_prefix_cache: bool,
    /// How long a request may wait to start.
    pub max_queue_time: Option<Duration>,
    /// One permit for each of `limits.validation_workers`.
    pub workers: Arc<Semaphore>,
}

impl Tasks {
    /// Charges the caller for a valid request, and records how that went: a 429 alone does not say which limit was met.
    async fn accept(&self, context: &RequestContext, prompt_tokens: usize) -> Result<Option<TokenMeter>, Error> {
        let meter =
            self.quotas.charge(context, prompt_tokens).await.inspect_err(|error| context.record.failed(error))?;
        context.record.accepted(prompt_tokens);
        Ok(meter)
    }

    /// Runs slow work on text away from the async threads. The caller holds an admission permit, which bounds the queue.
    async fn work<T: Send + 'static>(&self, work: impl FnOnce() -> T + Send + 'static) -> Result<T, Error> {
        let permit = self.workers.clone().acquire_owned().await.expect("the semaphore is never closed");
        // The work holds the permit, since it goes on even if its client leaves.
        let task = tokio::task::spawn_blocking(move || (work(), permit).0);
        task.await.map_err(|error| Error::Failed(error.to_string()))
    }
}

/// The shard count and the device, such as "1-cpu".
fn hardware(group: &Group) -> String {
    format!("{}-{}", group.size, group.device)
}

fn queued_too_long(most: Duration) -> Error {
    let seconds = most.as_secs_f32();
    Error::Unavailable(format!("the request did not start within {seconds} s: retry it, or raise --max-queue-time"))
}

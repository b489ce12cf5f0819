//! What a request does, whichever API it came by: validate, tokenize, run, and assemble the reply.
//!
//! Each task is a folder, whose functions take [`Tasks`] and the request's context.

pub(crate) mod encode;
pub(crate) mod generate;
pub(crate) mod image;
mod limits;
mod pictures;
mod prompt;
pub(crate) mod tokenize;
mod workers;

use std::{sync::Arc, time::Duration};

pub use limits::RequestLimits;
pub(crate) use pictures::PictureStore;
pub(crate) use prompt::Prompt;
pub(crate) use workers::Workers;

use crate::{
    admission::{Admission, QuotaCharge, Quotas},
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
    pub workers: Workers,
    pub pictures: PictureStore,
}

impl Tasks {
    /// Charges the caller for a valid request, and records how that went: a 429 alone does not say which limit was met.
    async fn accept(&self, context: &RequestContext, prompt_tokens: usize) -> Result<Option<QuotaCharge>, Error> {
        let charge =
            self.quotas.charge(context, prompt_tokens).await.inspect_err(|error| context.record.failed(error))?;
        context.record.accepted(prompt_tokens);
        Ok(charge)
    }
}

/// A request that is refused after it was accepted costs its key nothing.
async fn refund_if_refused<T>(
    context: &RequestContext,
    charge: &mut Option<QuotaCharge>,
    outcome: Result<T, Error>,
) -> Result<T, Error> {
    if let Some(charge) = charge.take_if(|_| outcome.as_ref().is_err_and(Error::is_refusal)) {
        charge.refund(context).await;
    }
    outcome
}

/// The shard count and the device, such as "1-cpu".
fn hardware(group: &Group) -> String {
    format!("{}-{}", group.size, group.device)
}

/// Two revisions under one name may differ in their task.
fn replaced() -> Error {
    Error::Unavailable("the model of that name is being replaced by one of another kind".into())
}

fn queued_too_long(most: Duration) -> Error {
    let seconds = most.as_secs_f32();
    Error::Unavailable(format!("the request did not start within {seconds} s: retry it, or raise --max-queue-time"))
}

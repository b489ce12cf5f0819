//! When a client tries again for the rest of a stream that has broken.

use std::time::Duration;

use shardfleet_proto::v1::{GenerateRequest, GenerateResponse};
use tokio::time::{Instant, sleep};
use tonic::{Code, Status, Streaming};

/// Long enough for a lone server to be started again.
const PATIENCE: Duration = Duration::from_secs(30);
const PAUSE: Duration = Duration::from_millis(250);

/// The attempts since the last event.
#[derive(Default)]
pub(crate) struct Attempts {
    broke: Option<Instant>,
}

impl Attempts {
    /// Pauses, unless it is the first, and says whether there should be another.
    pub async fn allow_another(&mut self) -> bool {
        if self.broke.is_some() {
            sleep(PAUSE).await;
        }
        self.broke.get_or_insert_with(Instant::now).elapsed() < PATIENCE
    }
}

/// The messages of `GenerateStream`, across breaks if the request is `resumable`. `call` sends a request.
pub struct ResumingStream<C> {
    call: C,
    request: GenerateRequest,
    messages: Option<Streaming<GenerateResponse>>,
    /// Whether the server has accepted it, so that a failure is not just a wrong address.
    has_begun: bool,
    pub was_resumed: bool,
}

impl<C, F> ResumingStream<C>
where
    C: FnMut(GenerateRequest) -> F,
    F: Future<Output = Result<tonic::Response<Streaming<GenerateResponse>>, Status>>,
{
    pub fn new(request: GenerateRequest, call: C) -> Self {
        Self { call, request, messages: None, has_begun: false, was_resumed: false }
    }

    pub async fn message(&mut self) -> Result<Option<GenerateResponse>, Status> {
        let mut attempts = Attempts::default();
        loop {
            match self.attempt().await {
                Err(status) if self.may_resume_after(&status) && attempts.allow_another().await => self.messages = None,
                outcome => return outcome,
            }
        }
    }

    fn may_resume_after(&self, status: &Status) -> bool {
        // One with a source was made here, of a connection that broke.
        let is_passing = matches!(status.code(), Code::Unavailable | Code::ResourceExhausted)
            || std::error::Error::source(status).is_some();
        self.request.resumable && self.has_begun && is_passing
    }

    async fn attempt(&mut self) -> Result<Option<GenerateResponse>, Status> {
        let messages = match &mut self.messages {
            Some(messages) => messages,
            absent => {
                let messages = (self.call)(self.request.clone()).await?.into_inner();
                self.was_resumed = std::mem::replace(&mut self.has_begun, true);
                absent.insert(messages)
            }
        };
        let message = messages.message().await?;
        if let Some(message) = &message {
            // An older server gives no tokens, and would start again from the beginning.
            self.request.resumable &= !message.resume_token.is_empty();
            self.request.resume_token.clone_from(&message.resume_token);
        }
        Ok(message)
    }
}

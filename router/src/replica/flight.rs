//! One sequence, from its first replica to its last.
//!
//! A flight remembers what it has passed on. When its replica is lost it gives that to another with the same
//! fingerprint, and since sampling depends only on seed, position and tokens, nothing changes for the reader.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use shardfleet_scheduler::{RequestId, Resume};
use tokio::time::{sleep, timeout};
use tonic::Code;

use super::{Replica, Stay};
use crate::{
    engine::{Event, Submission, Update, next_request_id},
    error::Error,
    model::{Model, Placement},
    request::ValidRequest,
    telemetry::Legs,
};

/// How long a replica that has just lost a sequence is passed over: its state may not show the loss yet.
const SHUN: Duration = Duration::from_millis(50);
/// Few, since the grammar itself may be what kills the shard.
const PREPARE_ATTEMPTS: usize = 3;
/// Long enough for an engine to notice that its shard is gone.
const PREPARE_PAUSE: Duration = Duration::from_millis(250);

/// Dropping it cancels the sequence.
pub(crate) struct Flight {
    model: Arc<Model>,
    id: RequestId,
    request: ValidRequest,
    resume: Resume,
    stay: Option<Stay>,
    shunned: Vec<Arc<Replica>>,
    /// Where its grammar was compiled.
    preferred: Option<Arc<Replica>>,
    /// From its first replica, since what it recomputes later is no saving to report.
    cached_tokens: Option<usize>,
    /// When it first left a queue.
    started: Option<Instant>,
    /// What arrived while only the start was awaited.
    early: Option<Update>,
    legs: Legs,
}

impl Flight {
    /// Nothing runs until it is launched or read.
    pub fn new(model: Arc<Model>, request: ValidRequest, preferred: Option<Arc<Replica>>) -> Self {
        Self {
            model,
            id: next_request_id(),
            request,
            resume: Resume::default(),
            stay: None,
            shunned: Vec::new(),
            preferred,
            cached_tokens: None,
            started: None,
            early: None,
            legs: Legs::new(),
        }
    }

    /// Has the request's grammar, if any, compiled on the replica that should run it, and returns that replica.
    pub async fn prepare(model: &Model, request: &ValidRequest) -> Result<Option<Arc<Replica>>, Error> {
        let (Some(grammar), field) = (&request.rules.grammar, request.grammar_field) else { return Ok(None) };
        for _ in 0..PREPARE_ATTEMPTS {
            let replica = find(model, request, &mut Vec::new()).await?;
            match replica.prepare(grammar.clone()).await {
                Ok(()) => return Ok(Some(replica)),
                Err(refusal) if refusal.code() == Code::InvalidArgument => {
                    return Err(Error::invalid(field, refusal.message()));
                }
                Err(refusal) if refusal.code() == Code::ResourceExhausted => {
                    return Err(Error::Unavailable(format!("`{field}` {}", refusal.message())));
                }
                Err(_) => sleep(PREPARE_PAUSE).await,
            }
        }
        let problem = format!("the shards were lost {PREPARE_ATTEMPTS} times while `{field}` was being compiled");
        Err(Error::Unavailable(problem))
    }

    /// Queues it at once if a replica is ready, so that sequences launched together arrive together.
    pub fn launch(&mut self) {
        if let Some(replica) = self.preferred.take() {
            self.submit(&replica);
        } else if let Placement::On(replica) = self.model.place(&self.request, &[]) {
            self.submit(&replica);
        }
    }

    pub fn started(&self) -> Instant {
        self.started.unwrap_or_else(Instant::now)
    }

    /// Waits until it has left the queue.
    pub async fn start(&mut self) -> Result<(), Error> {
        while self.started.is_none() && self.early.is_none() {
            let event = self.next_event().await?;
            self.early = self.absorb(event).transpose()?;
        }
        Ok(())
    }

    /// Nothing follows a finish or an error.
    pub async fn next(&mut self) -> Result<Update, Error> {
        if let Some(update) = self.early.take() {
            return Ok(update);
        }
        loop {
            let event = self.next_event().await?;
            if let Some(outcome) = self.absorb(event) {
                return outcome;
            }
        }
    }

    /// An update that is already waiting.
    pub fn try_next(&mut self) -> Option<Result<Update, Error>> {
        let event = self.stay.as_mut()?.try_next()?;
        self.absorb(event)
    }

    async fn next_event(&mut self) -> Result<Event, Error> {
        loop {
            if let Some(stay) = &mut self.stay {
                return Ok(stay.next().await);
            }
            // Boxed, so that every open stream does not carry room for a wait that few ever have.
            let replica = Box::pin(find(&self.model, &self.request, &mut self.shunned)).await?;
            self.submit(&replica);
        }
    }

    fn submit(&mut self, replica: &Arc<Replica>) {
        let ValidRequest { group, tokens, second_segment, rules, seed, .. } = &self.request;
        tracing::debug!(
            request = self.id.0,
            replica = replica.id,
            resumed = self.resume.output.len(),
            "chose a replica"
        );
        let _traced = self.legs.submitted(replica);
        self.stay = Some(replica.submit(Submission {
            id: self.id,
            fingerprint: group.fingerprint.clone(),
            tokens: tokens.clone(),
            second_segment: *second_segment,
            resume: self.resume.clone(),
            rules: rules.clone(),
            seed: *seed,
        }));
    }

    /// What the reader should hear of an event, if anything.
    fn absorb(&mut self, event: Event) -> Option<Result<Update, Error>> {
        match event {
            Event::Started => {
                self.started.get_or_insert_with(Instant::now);
                self.shunned.clear();
                self.legs.started();
                None
            }
            Event::Advanced(update) => {
                if let Some(token) = &update.token {
                    self.resume.output.push(token.id);
                    self.legs.token();
                }
                self.resume.scored += update.prompt_scores.len();
                self.resume.crashes = 0;
                Some(Ok(Update { cached_tokens: *self.cached_tokens.get_or_insert(update.cached_tokens), ..update }))
            }
            Event::Lost { implicated } => {
                self.legs.lost();
                self.resume.crashes += u32::from(implicated);
                self.shunned.extend(self.stay.take().map(|stay| stay.replica.clone()));
                None
            }
            Event::Stuck(problem) => Some(Err(Error::invalid(self.request.grammar_field, problem))),
            Event::Poisonous => Some(Err(Error::Failed(
                "this request crashed the model's shards twice while running alone: see the server's log".into(),
            ))),
        }
    }
}

/// A ready replica that can run `request`. It waits for one for up to `--restart-timeout`.
async fn find(model: &Model, request: &ValidRequest, shunned: &mut Vec<Arc<Replica>>) -> Result<Arc<Replica>, Error> {
    let search = async {
        let (mut changes, mut _waiter) = (model.changes.subscribe(), None);
        loop {
            match model.place(request, shunned) {
                Placement::On(replica) => return Ok(replica),
                Placement::Nowhere(error) => return Err(error),
                Placement::Later(expected) => _waiter = expected.map(|replica| replica.wait_for_return()),
            }
            if shunned.is_empty() {
                // The sender lives in the model, so waiting cannot fail.
                _ = changes.changed().await;
            } else {
                sleep(SHUN).await;
                shunned.clear();
            }
        }
    };
    let late =
        "no replica with the weights and precision that this request began on came back within --restart-timeout";
    timeout(model.restart_timeout, search).await.unwrap_or_else(|_| Err(Error::Unavailable(late.into())))
}

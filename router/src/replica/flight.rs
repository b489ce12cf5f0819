//! One sequence, from its first replica to its last.
//!
//! A flight remembers what it has passed on. When its replica is lost it gives that to another with the same
//! fingerprint, and since sampling depends only on seed, position and tokens, nothing changes for the reader.
//! An image starts again from its seed.
//! That holds to the last bit where the two have the same arithmetic, so such a replica is preferred.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use shardfleet_scheduler::{RequestId, Resume, Stages};
use tokio::time::{sleep, timeout};
use tonic::Code;

use super::{
    handle::{ActiveSequence, Replica},
    set::{Placement, ReplicaSet},
};
use crate::{
    error::Error,
    sequence::{Event, Grammar, Group, Scheduling, SequenceSpec, Submission, Update, next_request_id},
    telemetry::{RequestRecord, SequenceSpans},
};

/// How long a replica that has just lost a sequence is passed over: its state may not show the loss yet.
const SHUN: Duration = Duration::from_millis(50);
/// Few, since the grammar itself may be what kills the shard.
const PREPARE_ATTEMPTS: usize = 3;
/// Long enough for an engine to notice that its shard is gone.
const PREPARE_PAUSE: Duration = Duration::from_millis(250);

/// A grammar that has been compiled, and the field that it was given in.
pub(crate) struct PreparedGrammar {
    replica: Arc<Replica>,
    field: &'static str,
}

/// Dropping it cancels the sequence.
pub(crate) struct Flight {
    replicas: Arc<ReplicaSet>,
    id: RequestId,
    spec: SequenceSpec,
    resume: Resume,
    active: Option<ActiveSequence>,
    /// The group that it was last given to.
    group: Option<Arc<Group>>,
    /// Where the reply that it repeats was computed.
    like: Option<Arc<Group>>,
    shunned: Vec<Arc<Replica>>,
    /// Where its grammar was compiled.
    preferred: Option<Arc<Replica>>,
    /// The field to blame if its grammar fails on the way.
    grammar_field: &'static str,
    /// From its first replica, since what it recomputes later is no saving to report.
    cached_tokens: Option<usize>,
    /// When it first left a queue.
    started: Option<Instant>,
    /// What arrived while only the start was awaited.
    early: Option<Update>,
    spans: SequenceSpans,
}

impl Flight {
    /// Nothing runs until it is launched or read.
    pub fn new(
        replicas: Arc<ReplicaSet>,
        spec: SequenceSpec,
        grammar: Option<&PreparedGrammar>,
        record: RequestRecord,
    ) -> Self {
        Self {
            replicas,
            id: next_request_id(),
            spec,
            resume: Resume::default(),
            active: None,
            group: None,
            like: None,
            shunned: Vec::new(),
            preferred: grammar.map(|grammar| grammar.replica.clone()),
            grammar_field: grammar.map_or("", |grammar| grammar.field),
            cached_tokens: None,
            started: None,
            early: None,
            spans: SequenceSpans::new(record),
        }
    }

    /// Prefers a replica with the arithmetic of `group`.
    pub fn computing_like(self, group: Option<Arc<Group>>) -> Self {
        Self { like: group, ..self }
    }

    pub fn group(&self) -> Option<&Arc<Group>> {
        self.group.as_ref()
    }

    /// Has a grammar compiled on the replica that should run its sequence, preferring one that computes `like` a group.
    pub async fn prepare(
        replicas: &ReplicaSet,
        scheduling: &Scheduling,
        like: Option<&Group>,
        (field, grammar): (&'static str, Grammar),
    ) -> Result<PreparedGrammar, Error> {
        for _ in 0..PREPARE_ATTEMPTS {
            let replica = find(replicas, scheduling, like.map(|it| &*it.arithmetic), &mut Vec::new()).await?;
            match replica.prepare(grammar.clone().into()).await {
                Ok(()) => return Ok(PreparedGrammar { replica, field }),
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
        } else if let Placement::On(replica) =
            self.replicas.place(&self.spec.scheduling, self.like.as_ref().map(|it| &*it.arithmetic), &[])
        {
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
        let event = self.active.as_mut()?.try_next()?;
        self.absorb(event)
    }

    /// Goes on as if the model had written `ids` in place of the token that was read last. The sequence is given to a
    /// replica anew, as after a failover, and finds most of its work in the prefix cache.
    pub fn replace_last_token(&mut self, ids: &[u32]) {
        self.resume.output.pop();
        self.resume.output.extend(ids);
        ids.iter().skip(1).for_each(|_| self.spans.token());
        let replica = self.active.take().map(|active| active.replica.clone());
        self.id = next_request_id();
        replica.iter().for_each(|replica| self.submit(replica));
    }

    async fn next_event(&mut self) -> Result<Event, Error> {
        loop {
            if let Some(active) = &mut self.active {
                return Ok(active.next().await);
            }
            let arithmetic = self.group.as_ref().filter(|_| self.has_output()).or(self.like.as_ref());
            let arithmetic = arithmetic.map(|group| &*group.arithmetic);
            // Boxed, so that every open stream does not carry room for a wait that few ever have.
            let replica = Box::pin(find(&self.replicas, &self.spec.scheduling, arithmetic, &mut self.shunned)).await?;
            self.submit(&replica);
        }
    }

    fn has_output(&self) -> bool {
        !self.resume.output.is_empty() || self.resume.scored > 0 || self.resume.stages > 0
    }

    fn submit(&mut self, replica: &Arc<Replica>) {
        let before = std::mem::replace(&mut self.group, replica.status().group);
        if self.has_output()
            && before.zip(self.group.as_ref()).is_some_and(|(old, new)| old.arithmetic != new.arithmetic)
        {
            replica.metrics.took_over_inexactly();
        }
        tracing::debug!(
            request = self.id.0,
            replica = replica.id,
            resumed = self.resume.output.len(),
            "chose a replica"
        );
        let _traced = self.spans.submitted(&replica.id, &replica.metrics);
        self.active =
            Some(replica.submit(Submission { id: self.id, spec: self.spec.clone(), resume: self.resume.clone() }));
    }

    /// What the reader should hear of an event, if anything.
    fn absorb(&mut self, event: Event) -> Option<Result<Update, Error>> {
        match event {
            Event::Started => {
                self.started.get_or_insert_with(Instant::now);
                self.shunned.clear();
                self.spans.started(self.spec.scheduling.request.stages.is_some());
                None
            }
            Event::Advanced(update) => {
                if let Some(token) = &update.token {
                    self.resume.output.push(token.id);
                    self.spans.token();
                }
                if let Some(Stages { count, .. }) = self.spec.scheduling.request.stages {
                    self.resume.stages = update.stages;
                    self.spans.stages_left(count.saturating_sub(update.stages));
                }
                self.resume.scored += update.prompt_scores.len();
                self.resume.crashes = 0;
                Some(Ok(Update { cached_tokens: *self.cached_tokens.get_or_insert(update.cached_tokens), ..update }))
            }
            Event::Lost { implicated } => {
                self.spans.lost();
                self.resume.crashes += u32::from(implicated);
                self.shunned.extend(self.active.take().map(|active| active.replica.clone()));
                None
            }
            Event::Stuck(problem) if self.spec.scheduling.request.stages.is_some() => Some(Err(Error::Failed(problem))),
            Event::Stuck(problem) if self.spec.scheduling.request.whole => {
                Some(Err(Error::invalid("model", format!("cannot answer this: {problem}"))))
            }
            Event::Stuck(problem) => Some(Err(Error::invalid(self.grammar_field, problem))),
            Event::LacksAdapter => Some(Err(Error::Failed(
                "the shards cannot read the adapter, whose files may have moved or changed: see the server's log, and load it again with `load_inplace`".into(),
            ))),
            Event::Poisonous => Some(Err(Error::Failed(
                "this request crashed the model's shards twice while running alone: see the server's log".into(),
            ))),
        }
    }
}

/// A ready replica that can run the sequence. It waits for one for up to `--restart-timeout`.
async fn find(
    replicas: &ReplicaSet,
    scheduling: &Scheduling,
    arithmetic: Option<&str>,
    shunned: &mut Vec<Arc<Replica>>,
) -> Result<Arc<Replica>, Error> {
    let search = async {
        let (mut changes, mut _waiter) = (replicas.changes.subscribe(), None);
        loop {
            match replicas.place(scheduling, arithmetic, shunned) {
                Placement::On(replica) => return Ok(replica),
                Placement::Nowhere(error) => return Err(error),
                Placement::Later(expected) => _waiter = expected.map(|replica| replica.wait_for_return()),
            }
            if shunned.is_empty() {
                // The sender lives in the set, so waiting cannot fail.
                _ = changes.changed().await;
            } else {
                sleep(SHUN).await;
                shunned.clear();
            }
        }
    };
    let late =
        "no replica with the weights and precision that this request began on came back within --restart-timeout";
    timeout(replicas.restart_timeout, search).await.unwrap_or_else(|_| Err(Error::Unavailable(late.into())))
}

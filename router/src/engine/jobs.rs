//! The open requests of a replica: the scheduler, and beside it each request's sampling rules and client.
//!
//! A request is in both or in neither.

use std::{collections::HashMap, sync::Arc, time::Instant};

use shardfleet_proto::shard::{self, Group, SamplingRules, StepResult};
use shardfleet_scheduler::{Load, RequestId, Scheduler, Step};
use tracing::{debug, warn};

use super::{Update, Updates, wire};
use crate::{error::Error, request::ValidRequest};

struct Job {
    rules: Arc<SamplingRules>,
    seed: u64,
    grammar_field: &'static str,
    started: Option<Instant>,
    updates: Updates,
}

pub(super) struct Jobs {
    group: Arc<Group>,
    scheduler: Scheduler,
    open: HashMap<RequestId, Job>,
}

impl Jobs {
    pub fn new(group: Arc<Group>) -> Self {
        Self { scheduler: Scheduler::new(wire::limits(&group)), group, open: HashMap::new() }
    }

    pub fn load(&self) -> Load {
        self.scheduler.load()
    }

    pub fn submit(&mut self, id: RequestId, request: ValidRequest, updates: Updates) {
        let ValidRequest { group, tokens, rules, seed, grammar_field } = request;
        debug!(request = id.0, prompt_tokens = tokens.prompt.len(), max_tokens = tokens.max_tokens, "queued a request");
        self.open.insert(id, Job { rules, seed, grammar_field, started: None, updates });
        if group.fingerprint != self.group.fingerprint {
            self.fail(id, another_model());
        } else if self.scheduler.submit(id, tokens).is_err() {
            self.fail(id, smaller_limits());
        }
    }

    pub fn cancel(&mut self, id: RequestId) {
        if self.open.remove(&id).is_some() {
            debug!(request = id.0, "cancelled a request");
            self.scheduler.cancel(id);
        }
    }

    /// The next step, and the message that asks the shards for it.
    pub fn plan(&mut self) -> Option<(Step, shard::Step)> {
        let mut step = self.scheduler.plan()?;
        let message = wire::encode_step(&mut step, |id| {
            let job = self.open.get_mut(&id).expect("the request is open");
            job.started.get_or_insert_with(Instant::now);
            SamplingRules { seed: job.seed, ..SamplingRules::clone(&job.rules) }
        });
        Some((step, message))
    }

    /// Hands a step's result to the clients and returns how many tokens they got, or says why it is not believable.
    pub fn commit(&mut self, step: Step, result: StepResult) -> Result<u64, String> {
        let mut results = wire::align_results(&step, result, self.group.vocab_size)?;
        for (work, result) in step.work.iter().zip(&results).filter(|(_, result)| !result.error.is_empty()) {
            if let Some(job) = self.open.get(&work.request) {
                self.scheduler.cancel(work.request);
                self.fail(work.request, Error::invalid(job.grammar_field, &result.error));
            }
        }
        let sampled: Vec<_> = results.iter().map(|result| result.tokens.first().map(|token| token.id)).collect();
        let mut served = 0;
        for progress in self.scheduler.commit(step, &sampled) {
            let (result, job) = (&mut results[progress.work], &self.open[&progress.request]);
            let update = Update {
                prompt_scores: result.prompt_scores.drain(progress.scores).collect(),
                token: result.tokens.pop(),
                finish: progress.finish,
                cached_tokens: progress.cached_tokens,
                started: job.started.expect("it has run"),
            };
            served += u64::from(update.token.is_some());
            // A client that has left has also sent a cancellation.
            _ = job.updates.send(Ok(update));
            if let Some(finish) = progress.finish {
                debug!(request = progress.request.0, ?finish, "finished a request");
                self.open.remove(&progress.request);
            }
        }
        Ok(served)
    }

    /// The group is lost. Requests wait for the next, except those that keep crashing it.
    pub fn crash(&mut self) {
        for id in self.scheduler.crash() {
            warn!(request = id.0, "failing a request that crashed the shards twice while running alone");
            let cause = "this request crashed the model's shards twice while running alone: see the server's log";
            self.fail(id, Error::Failed(cause.into()));
        }
    }

    /// Continues on the group that came back, with the requests that it can continue exactly.
    pub fn move_to(&mut self, group: Arc<Group>) {
        if group.fingerprint != self.group.fingerprint {
            warn!(before = self.group.fingerprint, now = group.fingerprint, "the shards came back with another model");
            self.fail_all(&another_model());
        }
        for id in self.scheduler.resize(wire::limits(&group)) {
            self.fail(id, smaller_limits());
        }
        self.group = group;
    }

    pub fn fail_all(&mut self, error: &Error) {
        for (id, job) in self.open.drain() {
            self.scheduler.cancel(id);
            _ = job.updates.send(Err(error.clone()));
        }
    }

    /// Ends a request that the scheduler does not have.
    fn fail(&mut self, id: RequestId, error: Error) {
        _ = self.open.remove(&id).expect("the request is open").updates.send(Err(error));
    }
}

fn another_model() -> Error {
    Error::Unavailable("the shards restarted with another model or precision: send the request again".into())
}

fn smaller_limits() -> Error {
    Error::Unavailable("the shards restarted with token limits that this request exceeds: see /info".into())
}

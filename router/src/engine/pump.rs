//! The engine's loop: attach, pump steps until the group is lost, and attach again. Commands are served throughout.

use std::{
    collections::{HashSet, VecDeque},
    pin::pin,
    sync::Arc,
    time::Duration,
};

use shardfleet_proto::transport::Address;
use shardfleet_scheduler::{Load, Step};
use tokio::{
    sync::mpsc,
    time::{Instant, sleep},
};
use tokio_util::task::AbortOnDropHandle;
use tracing::{debug, error, info, warn};

use super::{
    Command, ReplicaSpec, Shared,
    adapters::Stager,
    attach::attach,
    link::{Link, Loss},
    memory,
    sequences::Sequences,
    state::State,
};
use crate::{
    sequence::{Fingerprint, PromptIdentity},
    sync::lock,
    telemetry::StepFacts,
};

const FIRST_RETRY: Duration = Duration::from_millis(25);
const SLOWEST_LOCAL_RETRY: Duration = Duration::from_millis(50);
const SLOWEST_REMOTE_RETRY: Duration = Duration::from_secs(1);
/// After being fenced or refused, when an early retry could only fight another router or fill the logs.
const RETRY_AFTER_REFUSAL: Duration = Duration::from_secs(10);
/// When, and then how often, to say why the shards are still away.
const FIRST_REMINDER: Duration = Duration::from_secs(3);
const REMINDER: Duration = Duration::from_secs(15);

/// The engine was told to stop, or every handle to it was dropped.
struct Stopped;

pub(super) struct Pump {
    spec: ReplicaSpec,
    prompts: PromptIdentity,
    leased: bool,
    inbox: mpsc::UnboundedReceiver<Command>,
    shared: Arc<Shared>,
    /// Absent until the first group has told its limits.
    sequences: Option<Sequences>,
}

impl Pump {
    pub fn new(
        spec: ReplicaSpec,
        prompts: PromptIdentity,
        leased: bool,
        inbox: mpsc::UnboundedReceiver<Command>,
        shared: Arc<Shared>,
    ) -> Self {
        Self { spec, prompts, leased, inbox, shared, sequences: None }
    }

    pub async fn run(mut self) {
        let (spec, shared) = (self.spec.clone(), self.shared.clone());
        // A task of its own, so that it is not polled at every step.
        let _memory = AbortOnDropHandle::new(tokio::spawn(async move { memory::watch(&spec, &shared).await }));
        let Err(Stopped) = self.drive().await;
    }

    async fn drive(&mut self) -> Result<std::convert::Infallible, Stopped> {
        let mut pause = Duration::ZERO;
        loop {
            let link = self.reattach(pause).await?;
            self.adopt(&link);
            let mut in_flight = VecDeque::new();
            let loss = self.pump(link, &mut in_flight).await?;
            self.shared.note_loss(loss.to_string());
            // The state changes first, so that the requests that are handed back look elsewhere.
            let mut implicated = HashSet::new();
            pause = match loss {
                Loss::Fenced(cause) => self.refuse(State::Fenced(cause))?,
                Loss::Broken(cause) | Loss::Refused(cause) | Loss::Mixed(cause) => {
                    let Load { queued, running, .. } = self.sequences().load();
                    warn!(cause, requests = queued + running, "lost the shards");
                    self.shared.set_state(State::Restarting(cause));
                    implicated.extend(in_flight.iter().flat_map(Step::requests));
                    Duration::ZERO
                }
            };
            self.sequences().hand_back(&implicated);
        }
    }

    /// Keeps two steps in flight. With none in flight it waits without a timer, but still watches the streams.
    async fn pump(&mut self, mut link: Link, in_flight: &mut VecDeque<Step>) -> Result<Loss, Stopped> {
        // Since when there has been work that no result has been counted against.
        let mut wanted_since = None;
        let mut stager = Stager::new(link.adapter_clients(), self.spec.epoch);
        loop {
            while let Ok(command) = self.inbox.try_recv() {
                self.obey(Some(command))?;
            }
            self.sequences().swap_adapters(&mut stager);
            while let Some((step, message)) = self.sequences().plan() {
                link.send(message, step.encoding_tokens());
                in_flight.push_back(step);
            }
            wanted_since = (!in_flight.is_empty()).then(|| wanted_since.unwrap_or_else(Instant::now));
            self.publish_load();
            tokio::select! {
                biased;
                result = link.next_result() => {
                    let result = match result {
                        Ok(result) => result,
                        Err(loss) => return Ok(loss),
                    };
                    let step = in_flight.pop_front().expect("a link answers only what was sent");
                    let (now, busy) = (Instant::now(), Duration::from_micros(result.busy_micros.into()));
                    let wanted = now - wanted_since.replace(now).unwrap_or(now);
                    let accepted: usize = result.sequences.iter().map(|it| it.tokens.len().saturating_sub(1)).sum();
                    let facts = StepFacts::new(&step, busy, wanted, accepted);
                    match self.sequences().commit(step, result, &facts) {
                        Ok(tokens) => {
                            let mut stats = self.shared.stats();
                            stats.steps += 1;
                            stats.tokens_served += tokens;
                            stats.busy += busy;
                            stats.wanted += wanted;
                            stats.tokens_drafted += facts.drafted;
                            stats.drafts_accepted += facts.accepted;
                        }
                        Err(cause) => return Ok(Loss::Broken(cause)),
                    }
                }
                (slot, outcome) = stager.next() => self.sequences().staged(slot, outcome),
                command = self.inbox.recv() => self.obey(command)?,
            }
        }
    }

    /// Tries to attach, first after `pause`, until it works. After `restart_timeout` the replica counts as down.
    async fn reattach(&mut self, mut pause: Duration) -> Result<Link, Stopped> {
        let leased = self.leased;
        let spec = &self.spec.clone();
        let is_local = spec.shards.iter().all(|address| matches!(address, Address::Unix(_)));
        let slowest = if is_local { SLOWEST_LOCAL_RETRY } else { SLOWEST_REMOTE_RETRY };
        let mut patience = pin!(sleep(spec.restart_timeout));
        let mut reminder = Instant::now() + FIRST_REMINDER;
        let mut last_loss = None;
        loop {
            let mut attempt = pin!(async move {
                sleep(pause).await;
                attach(spec, leased).await
            });
            let outcome = loop {
                self.publish_load();
                let waiting = matches!(self.shared.state(), State::Restarting(_));
                tokio::select! {
                    outcome = &mut attempt => break outcome,
                    command = self.inbox.recv() => self.obey(command)?,
                    () = &mut patience, if waiting => {
                        let cause = last_loss.as_ref().map_or("they do not answer".into(), Loss::to_string);
                        self.refuse(State::Down(cause))?;
                    }
                }
            };
            let loss = match outcome {
                Ok(link) => match self.objection(&link)? {
                    None => return Ok(link),
                    Some(cause) => Loss::Refused(cause.into()),
                },
                Err(loss) => loss,
            };
            pause = match &loss {
                Loss::Fenced(cause) => self.refuse(State::Fenced(cause.clone()))?,
                Loss::Refused(cause) => self.refuse(State::Refused(cause.clone()))?,
                // Once, it may be a restart between two answers. The same mixture again is a mistake.
                Loss::Mixed(cause) if last_loss.as_ref() == Some(&loss) => {
                    self.refuse(State::Refused(cause.clone()))?
                }
                Loss::Mixed(cause) | Loss::Broken(cause) => {
                    if Instant::now() >= reminder {
                        reminder = Instant::now() + REMINDER;
                        info!(cause, "waiting for the shards");
                    } else if last_loss.as_ref() != Some(&loss) {
                        debug!(cause, "waiting for the shards");
                    }
                    pause.mul_f32(1.25).clamp(FIRST_RETRY, slowest)
                }
            };
            last_loss = Some(loss);
        }
    }

    /// Why this router's requests must not run on the group that it has reached.
    fn objection(&self, link: &Link) -> Result<Option<&'static str>, Stopped> {
        if self.leased && self.has_changed(link) {
            self.shared.set_state(State::Failed("its shards came back with another model".into()));
            return Err(Stopped);
        }
        Ok(self.prompts.conflict(link.group()))
    }

    fn has_changed(&self, link: &Link) -> bool {
        self.shared.status.borrow().group.as_ref().is_some_and(|before| !Fingerprint::of(before).matches(link.group()))
    }

    fn adopt(&mut self, link: &Link) {
        let (group, fingerprint) = (link.group().clone(), self.prompts.fingerprint(link.group()));
        if self.has_changed(link) {
            warn!(fingerprint, "the shards came back with another model");
        }
        if let Some(sequences) = &mut self.sequences {
            sequences.move_to(group.clone());
            info!(fingerprint, "the shards are back");
            self.shared.stats().restarts += 1;
            self.shared.metrics.restarted();
        } else {
            info!(fingerprint, "a replica is ready");
            self.sequences = Some(Sequences::new(group.clone(), self.shared.metrics.clone()));
        }
        self.shared.status.send_modify(|status| {
            status.group = Some(group);
            status.shards = link.addresses();
            status.devices = link.devices();
            status.leader = Some(link.leader());
        });
        self.shared.set_state(State::Ready);
    }

    /// Enters a state in which requests fail, and returns how long to wait before trying to leave it.
    fn refuse(&mut self, state: State) -> Result<Duration, Stopped> {
        if self.leased && matches!(state, State::Fenced(_)) {
            self.shared.set_state(State::Failed("another router has fenced this one".into()));
            return Err(Stopped);
        }
        if self.shared.state().name() != state.name() {
            error!("{state}");
        }
        self.shared.set_state(state);
        Ok(RETRY_AFTER_REFUSAL)
    }

    fn obey(&mut self, command: Option<Command>) -> Result<(), Stopped> {
        match command {
            // The state may have changed since the replica was chosen. Dropping the sender reports a loss.
            Some(Command::Submit(submission, events)) => {
                if self.shared.state().is_ready() {
                    self.sequences().submit(*submission, events);
                }
            }
            Some(Command::Cancel(id)) => self.sequences.iter_mut().for_each(|sequences| sequences.cancel(id)),
            Some(Command::Stop) | None => return Err(Stopped),
        }
        Ok(())
    }

    fn publish_load(&self) {
        self.shared.stats().load = self.sequences.as_ref().map(Sequences::load).unwrap_or_default();
        let (mut published, held) =
            (lock(&self.shared.adapters), || self.sequences.iter().flat_map(Sequences::adapter_digests));
        if !held().eq(published.iter()) {
            *published = held().map(String::from).collect();
        }
    }

    fn sequences(&mut self) -> &mut Sequences {
        self.sequences.as_mut().expect("steps and requests come only after a first group")
    }
}

/// However the task ends, a panic included, health must fail. Each event stream then finds its channel closed, which is
/// a loss.
impl Drop for Pump {
    fn drop(&mut self) {
        self.shared.set_state(State::Failed("the model's engine stopped unexpectedly: see the router's log".into()));
        lock(&self.shared.memory).clear();
        let load = &mut self.shared.stats().load;
        *load = Load { preemptions: load.preemptions, ..Load::default() };
    }
}

//! A served model: its name, its tokenizer and its replicas. Two revisions under one name are two models.

use std::{
    cmp::Reverse,
    sync::{
        Arc, Mutex, OnceLock, Weak,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use serde::{Deserialize, Serialize};
use shardfleet_proto::shard::Group;
use shardfleet_tokenizer::{AsyncTokenizer, Encoded, Input, Tokenizer};
use tokio::sync::watch;

use crate::{
    RouterOptions,
    chat::Dialect,
    defaults::GenerationDefaults,
    engine::State,
    error::Error,
    front::unix_seconds,
    lock,
    replica::{Candidate, Chooser, Glance, Replica},
    request::ValidRequest,
    task::Task,
    telemetry::{Call, ModelTally},
};

/// How often a tokenizer service is tried, and how long it may take.
const ENCODER_CHECK: Duration = Duration::from_secs(2);

/// Names a model across the fleet, and says where any router finds its tokenizer.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct ModelKey {
    /// What clients call it.
    pub name: String,
    /// A hub id or a folder.
    pub model_id: String,
    /// The hub commit of its weights.
    pub revision: Option<String>,
}

/// A model to serve.
pub struct ModelSpec {
    pub key: ModelKey,
    /// The `model_name` that it was launched with.
    pub title: Option<String>,
    pub task: Task,
    pub tokenizer: Tokenizer,
    pub encoder: AsyncTokenizer,
    pub end_tokens: Vec<u32>,
    pub defaults: GenerationDefaults,
    /// The most open requests of this model alone.
    pub request_limit: Option<usize>,
}

pub(crate) struct Model {
    pub key: ModelKey,
    pub title: Option<String>,
    pub task: Task,
    pub tokenizer: Tokenizer,
    pub encoder: AsyncTokenizer,
    pub end_tokens: Vec<u32>,
    pub defaults: GenerationDefaults,
    pub dialect: Dialect,
    pub request_limit: Option<usize>,
    /// When it was added, in seconds since 1970.
    pub created: u64,
    /// Whether it was found through Redis, so that replicas may yet join it.
    pub discovered: bool,
    pub restart_timeout: Duration,
    /// The router's, told of every change of state.
    pub changes: watch::Sender<()>,
    /// Places among the router's open requests that are this model's.
    pub open: AtomicUsize,
    pub tally: Arc<ModelTally>,
    /// Why it takes no new request, ever again.
    pub stopping: OnceLock<String>,
    /// Why even open requests fail.
    closed: OnceLock<String>,
    /// Why prompts cannot be encoded now.
    encoder_fault: Mutex<Option<String>>,
    replicas: Mutex<Vec<Arc<Replica>>>,
    chooser: Mutex<Chooser>,
}

/// Where a sequence can run.
pub(crate) enum Placement {
    On(Arc<Replica>),
    /// Nowhere yet, but perhaps on this replica when it is back.
    Later(Option<Arc<Replica>>),
    Nowhere(Error),
}

impl Model {
    pub fn new(
        spec: ModelSpec,
        discovered: bool,
        options: &RouterOptions,
        changes: watch::Sender<()>,
        tally: Arc<ModelTally>,
    ) -> Arc<Self> {
        let ModelSpec { key, title, task, tokenizer, encoder, end_tokens, defaults, request_limit } = spec;
        let model = Arc::new(Self {
            key,
            title,
            task,
            dialect: Dialect::of(&tokenizer),
            encoder_fault: Mutex::new(encoder.is_remote().then(|| "the tokenizer has not answered yet".into())),
            tokenizer,
            encoder,
            end_tokens,
            defaults,
            request_limit,
            created: unix_seconds(),
            discovered,
            restart_timeout: options.restart_timeout,
            changes,
            open: AtomicUsize::new(0),
            tally,
            stopping: OnceLock::new(),
            closed: OnceLock::new(),
            replicas: Mutex::default(),
            chooser: Mutex::new(Chooser::new(options.routing)),
        });
        if model.encoder.is_remote() {
            tokio::spawn(Self::watch_encoder(Arc::downgrade(&model)));
        }
        model
    }

    pub fn replicas(&self) -> Vec<Arc<Replica>> {
        lock(&self.replicas).clone()
    }

    pub fn pin(&self, replica: Arc<Replica>) {
        lock(&self.replicas).push(replica);
    }

    /// Replaces the replicas that were found through Redis.
    pub fn share(&self, found: impl Iterator<Item = Arc<Replica>>) {
        let mut replicas = lock(&self.replicas);
        replicas.retain(|replica| replica.pinned);
        replicas.extend(found);
        lock(&self.chooser).retain(|id| replicas.iter().any(|replica| replica.id == id));
    }

    /// Refuses new requests with `reason`, and tells other routers to send none.
    pub fn begin_drain(&self, reason: String) {
        _ = self.stopping.set(reason);
        self.replicas()
            .iter()
            .filter(|replica| replica.pinned)
            .for_each(|replica| replica.draining.store(true, Relaxed));
        self.changes.send_replace(());
    }

    /// Whether it has been stopped, or has failed for good.
    pub fn is_over(&self) -> bool {
        self.stopping.get().or(self.closed.get()).is_some()
    }

    /// Whether nothing runs for this router's clients, or on replicas that no other router could take over.
    pub fn is_idle(&self) -> bool {
        self.open.load(Relaxed) == 0 && self.replicas().iter().all(|replica| !replica.pinned || replica.is_idle())
    }

    /// Gives the model up for good. Requests end, and are refused, with `reason`.
    pub fn close(&self, reason: String) {
        let reason = self.closed.get_or_init(|| reason);
        let pinned = self.replicas().into_iter().filter(|replica| replica.pinned);
        pinned.filter_map(|replica| replica.engine()).for_each(|engine| engine.stop(reason.clone()));
        self.changes.send_replace(());
    }

    fn glances(&self) -> Vec<(Arc<Replica>, Glance)> {
        self.replicas().into_iter().map(|replica| (replica.clone(), replica.glance())).collect()
    }

    /// The replica that is the best hope for a new request.
    pub fn best(&self) -> Result<Glance, Error> {
        if let Some(reason) = self.closed.get().or(self.stopping.get()) {
            return Err(Error::Unavailable(reason.clone()));
        }
        let rank = |glance: &Glance| {
            let longest = glance.group.as_ref().map(|group| group.max_total_tokens);
            (glance.draining, glance.state.distance(), Reverse(longest), glance.open)
        };
        match self.replicas().iter().map(|replica| replica.glance()).min_by_key(rank) {
            None => Err(Error::Unavailable("the model has no replica".into())),
            Some(best) if best.draining => Err(Error::Unavailable("the model's replicas are all draining".into())),
            Some(best) => Ok(best),
        }
    }

    /// Whether a request sent now would be computed now, load aside; and if not, why.
    pub fn health(&self) -> Result<(), Error> {
        let Glance { state, group, .. } = self.best()?;
        group.map_or(Ok(()), |group| self.task.check(&group))?;
        let fault = if state.is_ready() { lock(&self.encoder_fault).clone() } else { Some(state.to_string()) };
        fault.map_or(Ok(()), |fault| Err(Error::Unavailable(fault)))
    }

    /// The group to validate a new request against, unless new requests are being refused.
    pub fn accepting(&self) -> Result<Arc<Group>, Error> {
        let Glance { state, group, .. } = self.best()?;
        let accepts = matches!(state, State::Ready | State::Restarting(_));
        let group = group.filter(|_| accepts).ok_or_else(|| Error::Unavailable(state.to_string()))?;
        self.task.check(&group).map(|()| group)
    }

    /// A group that describes the model, even if none can serve now.
    pub fn group(&self) -> Result<Arc<Group>, Error> {
        self.accepting().or_else(|error| self.glances().into_iter().find_map(|(_, glance)| glance.group).ok_or(error))
    }

    /// How many sequences its replicas can run at once.
    pub fn seats(&self) -> usize {
        self.replicas()
            .iter()
            .filter_map(|replica| replica.glance().group)
            .map(|group| group.max_sequences as usize)
            .sum()
    }

    pub fn place(&self, request: &ValidRequest, shunned: &[Arc<Replica>]) -> Placement {
        if let Some(reason) = self.closed.get() {
            return Placement::Nowhere(Error::Unavailable(reason.clone()));
        }
        let (all, tokens) = (self.glances(), &request.tokens);
        let suits = |group: &Group| {
            group.fingerprint == request.group.fingerprint
                && tokens.prompt.len() + tokens.max_tokens <= group.max_total_tokens as usize
        };
        let usable = |(replica, glance): &&(Arc<Replica>, Glance)| {
            let is_shunned = shunned.iter().any(|other| Arc::ptr_eq(other, replica));
            glance.state.is_ready() && glance.group.as_deref().is_some_and(suits) && !is_shunned
        };
        let mut ready: Vec<_> = all.iter().filter(usable).collect();
        // A draining replica is the last resort of a request that was accepted already.
        if ready.iter().any(|(_, glance)| !glance.draining) {
            ready.retain(|(_, glance)| !glance.draining);
        }
        if !ready.is_empty() {
            let candidates: Vec<_> = ready.iter().filter_map(|(replica, glance)| candidate(replica, glance)).collect();
            // Nothing of a whole sequence is cached, so only load counts.
            let prefix = if tokens.whole { &[] } else { &tokens.prompt[..] };
            let choose = || lock(&self.chooser).choose(&candidates, &tokens.cache_salt, prefix);
            return Placement::On(ready[if all.len() > 1 { choose() } else { 0 }].0.clone());
        }
        let hope = all.iter().find(|(_, glance)| match glance.state {
            State::Starting | State::Restarting(_) => true,
            State::Ready => glance.group.as_deref().is_some_and(suits),
            _ => false,
        });
        if hope.is_some() || self.discovered {
            return Placement::Later(hope.map(|(replica, _)| replica.clone()));
        }
        Placement::Nowhere(Error::Unavailable(match all.iter().min_by_key(|(_, glance)| glance.state.distance()) {
            Some((_, Glance { state: State::Ready, group: Some(group), .. })) => {
                if group.fingerprint == request.group.fingerprint {
                    "the shards restarted with token limits that this request exceeds: see /info".into()
                } else {
                    "the shards restarted with another model or precision: send the request again".into()
                }
            }
            Some((_, glance)) => glance.state.to_string(),
            None => "the model has no replica".into(),
        }))
    }

    /// Keeps `encoder_fault` true of a tokenizer service, for as long as the model exists.
    async fn watch_encoder(model: Weak<Self>) {
        let mut logged = None;
        while let Some(model) = model.upgrade() {
            let trial = model.encoder.encode(Input::Text { text: String::new(), add_special_tokens: false });
            let fault = match tokio::time::timeout(ENCODER_CHECK, trial).await {
                Ok(outcome) => outcome.err().map(|error| error.to_string()),
                Err(_) => Some("the tokenizer at --tokenizer-url does not answer".into()),
            };
            if let Some(fault) = fault.as_ref().filter(|_| fault != logged) {
                tracing::warn!("{fault}");
            }
            logged.clone_from(&fault);
            *lock(&model.encoder_fault) = fault;
            model.changes.send_replace(());
            drop(model);
            tokio::time::sleep(ENCODER_CHECK).await;
        }
    }

    /// Encodes the prompt that the client gave in `field`.
    pub async fn encode(&self, field: &str, input: Input) -> Result<Encoded, Error> {
        // A tokenizer may add a start token even to nothing, which would hide the mistake.
        if matches!(&input, Input::Text { text, .. } if text.is_empty()) {
            return Err(Error::empty(field));
        }
        self.encode_even_if_empty(field, input).await
    }

    pub async fn encode_even_if_empty(&self, field: &str, input: Input) -> Result<Encoded, Error> {
        let encoded = Call::current().during("tokenize", self.encoder.encode(input)).await;
        encoded.map_err(|error| Error::encoding(field, error))
    }
}

fn candidate<'a>(replica: &'a Replica, glance: &Glance) -> Option<Candidate<'a>> {
    let group = glance.group.as_ref()?;
    Some(Candidate {
        id: &replica.id,
        life: group.id,
        open: glance.open,
        seats: group.max_sequences as usize,
        pool_tokens: group.num_blocks as usize * group.block_size as usize,
        used_tokens: glance.blocks_used * group.block_size as usize,
    })
}

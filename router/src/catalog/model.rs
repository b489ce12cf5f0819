//! A served model: its name, its tokenizer and its replicas. Two revisions under one name are two models.

use std::{
    sync::{
        Arc, Mutex, OnceLock, Weak,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use futures_util::future::BoxFuture;
use shardfleet_tokenizer::{AsyncTokenizer, Input, Tokenizer};

use super::{
    defaults::GenerationDefaults,
    pictures::{PictureRules, Pictures},
    task::Task,
};
use crate::{
    chat::ChatFormat,
    clock::unix_seconds,
    engine::State,
    error::Error,
    replica::{ModelKey, ReplicaSet, ReplicaStatus},
    sequence::{Adapter, Group, PromptIdentity},
    sync::lock,
    telemetry::ModelMetrics,
};

/// How often a tokenizer service is tried, and how long it may take.
const TOKENIZER_CHECK: Duration = Duration::from_secs(2);

/// Finds an adapter by its name and its folder or hub id, and checks it against a model and a highest rank.
pub type AdapterOpener =
    Box<dyn Fn(String, String, usize) -> BoxFuture<'static, Result<Adapter, String>> + Send + Sync>;

/// A model to serve.
pub struct ModelSpec {
    pub key: ModelKey,
    /// Other names that it answers to. Replies and metrics have the key's.
    pub aliases: Vec<String>,
    /// Identifies the tokenizer and the settings below.
    pub prompts: PromptIdentity,
    /// The `model_name` that it was launched with.
    pub title: Option<String>,
    pub task: Task,
    pub pictures: Pictures,
    pub picture_rules: PictureRules,
    pub tokenizer: Tokenizer,
    /// Tokenizes prompts off the async threads, here or at --tokenizer-url.
    pub async_tokenizer: AsyncTokenizer,
    pub end_tokens: Vec<u32>,
    pub defaults: GenerationDefaults,
    /// The most open requests of this model alone.
    pub request_limit: Option<usize>,
    /// The LoRA adapters that it starts with, and the means to load more.
    pub adapters: Vec<Adapter>,
    pub open_adapter: Option<AdapterOpener>,
}

pub(crate) struct Model {
    pub key: ModelKey,
    pub aliases: Vec<String>,
    pub prompts: PromptIdentity,
    pub title: Option<String>,
    pub task: Task,
    pub pictures: Pictures,
    pub picture_rules: PictureRules,
    pub tokenizer: Tokenizer,
    pub async_tokenizer: AsyncTokenizer,
    pub end_tokens: Vec<u32>,
    pub defaults: GenerationDefaults,
    pub request_limit: Option<usize>,
    pub(super) adapters: Vec<Arc<Adapter>>,
    pub(super) open_adapter: Option<AdapterOpener>,
    pub chat_format: Arc<ChatFormat>,
    /// When it was added, in seconds since 1970.
    pub created: u64,
    pub replicas: Arc<ReplicaSet>,
    /// Places among the router's open requests that are this model's.
    pub open: AtomicUsize,
    pub metrics: Arc<ModelMetrics>,
    /// Why it takes no new request, ever again.
    pub stopping: OnceLock<String>,
    /// Why prompts cannot be tokenized now.
    tokenizer_fault: Mutex<Option<String>>,
}

impl Model {
    pub(super) fn new(spec: ModelSpec, replicas: ReplicaSet, metrics: Arc<ModelMetrics>) -> Arc<Self> {
        let ModelSpec {
            key,
            aliases,
            prompts,
            title,
            task,
            pictures,
            picture_rules,
            tokenizer,
            async_tokenizer,
            end_tokens,
            defaults,
            request_limit,
            adapters,
            open_adapter,
        } = spec;
        let chat_format = Arc::new(ChatFormat::learn(&tokenizer, &defaults.template_variables));
        if matches!(task, Task::Generate) {
            chat_format.log(&key.name);
        }
        let model = Arc::new(Self {
            chat_format,
            key,
            aliases,
            prompts,
            title,
            task,
            pictures,
            picture_rules,
            tokenizer_fault: Mutex::new(
                async_tokenizer.is_remote().then(|| "the tokenizer has not answered yet".into()),
            ),
            tokenizer,
            async_tokenizer,
            end_tokens,
            defaults,
            request_limit,
            adapters: adapters.into_iter().map(Arc::new).collect(),
            open_adapter,
            created: unix_seconds(),
            replicas: Arc::new(replicas),
            open: AtomicUsize::new(0),
            metrics,
            stopping: OnceLock::new(),
        });
        if model.async_tokenizer.is_remote() {
            tokio::spawn(Self::watch_tokenizer(Arc::downgrade(&model)));
        }
        model
    }

    /// Its name, and then its aliases.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        [&self.key.name].into_iter().chain(&self.aliases).map(String::as_str)
    }

    pub fn takes_pictures(&self) -> bool {
        matches!(self.pictures, Pictures::Taken(_))
    }

    /// Refuses new requests with `reason`, and tells other routers to send none.
    pub fn begin_drain(&self, reason: String) {
        _ = self.stopping.set(reason);
        self.replicas
            .all()
            .iter()
            .filter(|replica| replica.pinned)
            .for_each(|replica| replica.draining.store(true, Relaxed));
        self.replicas.changes.send_replace(());
    }

    /// Whether it has been stopped, or has failed for good.
    pub fn is_over(&self) -> bool {
        self.stopping.get().or(self.replicas.closed()).is_some()
    }

    /// Whether nothing runs for this router's clients, or on replicas that no other router could take over.
    pub fn is_idle(&self) -> bool {
        self.open.load(Relaxed) == 0 && self.replicas.all().iter().all(|replica| !replica.pinned || replica.is_idle())
    }

    /// The replica that is the best hope for a new request.
    pub fn best(&self) -> Result<ReplicaStatus, Error> {
        match self.replicas.closed().or(self.stopping.get()) {
            Some(reason) => Err(Error::Unavailable(reason.clone())),
            None => self.replicas.best(),
        }
    }

    /// Whether a request sent now would be computed now, load aside; and if not, why.
    pub fn health(&self) -> Result<(), Error> {
        let ReplicaStatus { state, group, .. } = self.best()?;
        group.map_or(Ok(()), |group| self.task.check(&group))?;
        let fault = if state.is_ready() { lock(&self.tokenizer_fault).clone() } else { Some(state.to_string()) };
        fault.map_or(Ok(()), |fault| Err(Error::Unavailable(fault)))
    }

    /// The group to validate a new request against, unless new requests are being refused.
    pub fn accepting(&self) -> Result<Arc<Group>, Error> {
        let ReplicaStatus { state, group, .. } = self.best()?;
        let accepts = matches!(state, State::Ready | State::Restarting(_));
        let group = group.filter(|_| accepts).ok_or_else(|| Error::Unavailable(state.to_string()))?;
        self.task.check(&group).map(|()| group)
    }

    /// A group that describes the model, even if none can serve now.
    pub fn group(&self) -> Result<Arc<Group>, Error> {
        self.accepting()
            .or_else(|error| self.replicas.statuses().into_iter().find_map(|(_, status)| status.group).ok_or(error))
    }

    /// Keeps `tokenizer_fault` true of a tokenizer service, for as long as the model exists.
    async fn watch_tokenizer(model: Weak<Self>) {
        let mut logged = None;
        while let Some(model) = model.upgrade() {
            let trial = model.async_tokenizer.encode(Input::Text { text: String::new(), add_special_tokens: false });
            let fault = match tokio::time::timeout(TOKENIZER_CHECK, trial).await {
                Ok(outcome) => outcome.err().map(|error| error.to_string()),
                Err(_) => Some("the tokenizer at --tokenizer-url does not answer".into()),
            };
            if let Some(fault) = fault.as_ref().filter(|_| fault != logged) {
                tracing::warn!("{fault}");
            }
            logged.clone_from(&fault);
            *lock(&model.tokenizer_fault) = fault;
            model.replicas.changes.send_replace(());
            drop(model);
            tokio::time::sleep(TOKENIZER_CHECK).await;
        }
    }
}

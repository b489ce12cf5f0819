//! What all APIs share: the served models and the bound on open requests.

use std::{
    sync::{Arc, PoisonError, RwLock},
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use tokio::sync::{Notify, Semaphore, watch};
use tokio_util::sync::CancellationToken;

use crate::{
    chat::Dialect,
    engine::Engine,
    error::Error,
    model::{Model, ModelHandle, ModelSpec},
    request::RequestLimits,
};

/// Limits on the router as a whole.
#[derive(Clone, Copy, Debug)]
pub struct RouterOptions {
    /// Queued and running requests, over all models.
    pub max_concurrent_requests: usize,
    /// The largest request body or gRPC message, in bytes.
    pub payload_limit: usize,
    pub limits: RequestLimits,
}

/// Serves models over HTTP and gRPC. Clones share everything.
#[derive(Clone)]
pub struct Router(Arc<Shared>);

struct Shared {
    options: RouterOptions,
    /// In the order added, since the first is the default.
    models: RwLock<Vec<Arc<Model>>>,
    admission: watch::Sender<Admission>,
    /// One permit for each of `validation_workers`.
    workers: Arc<Semaphore>,
    health_changed: Arc<Notify>,
    shutdown: CancellationToken,
}

#[derive(Default)]
struct Admission {
    open: usize,
    draining: bool,
}

/// Places among the open requests, held until dropped.
pub(crate) struct Slot(Router, usize);

impl Drop for Slot {
    fn drop(&mut self) {
        self.0.0.admission.send_modify(|admission| admission.open -= self.1);
    }
}

impl Router {
    pub fn new(options: RouterOptions) -> Self {
        Self(Arc::new(Shared {
            options,
            models: RwLock::default(),
            admission: watch::Sender::default(),
            workers: Arc::new(Semaphore::new(options.limits.validation_workers.clamp(1, Semaphore::MAX_PERMITS))),
            health_changed: Arc::default(),
            shutdown: CancellationToken::new(),
        }))
    }

    /// Serves a model, in place of any of the same name. Its requests get 503 until its shards have generated a token.
    pub fn add_model(&self, spec: ModelSpec) -> ModelHandle {
        let ModelSpec { name, revision, tokenizer, encoder, end_tokens, defaults, replica } = spec;
        self.remove_model(&name);
        let engine = Engine::spawn(name.clone(), replica, self.0.health_changed.clone());
        let (dialect, created) = (Dialect::of(&tokenizer), unix_seconds());
        let encoder_fault =
            watch::Sender::new(encoder.is_remote().then(|| "the tokenizer has not answered yet".into()));
        let model = Arc::new(Model {
            name,
            revision,
            tokenizer,
            encoder,
            end_tokens,
            defaults,
            dialect,
            created,
            engine,
            encoder_fault,
        });
        if model.encoder.is_remote() {
            tokio::spawn(Model::watch_encoder(Arc::downgrade(&model), self.0.health_changed.clone()));
        }
        self.0.models.write().unwrap_or_else(PoisonError::into_inner).push(model.clone());
        self.0.health_changed.notify_one();
        ModelHandle(model)
    }

    /// Stops serving a model. Its open requests end with an error.
    pub fn remove_model(&self, name: &str) {
        let mut models = self.0.models.write().unwrap_or_else(PoisonError::into_inner);
        for model in models.extract_if(.., |model| model.name == name) {
            model.engine.stop(format!("the model {name:?} was removed"));
        }
    }

    /// Fails readiness, refuses new work and waits for open requests. If some are left at `timeout`, ends them with
    /// an error and returns false.
    pub async fn drain(&self, timeout: Duration) -> bool {
        self.refuse_new_work();
        let mut admission = self.0.admission.subscribe();
        let drained = tokio::time::timeout(timeout, admission.wait_for(|now| now.open == 0)).await.is_ok();
        if !drained {
            let open = self.0.admission.borrow().open;
            tracing::warn!(open, "ending the requests that outlasted --graceful-termination-timeout");
            self.stop_engines();
        }
        drained
    }

    /// Ends all requests, lets go of the shards and makes [`Self::serve`] return.
    pub fn shutdown(&self) {
        self.refuse_new_work();
        self.stop_engines();
        self.0.shutdown.cancel();
    }

    fn refuse_new_work(&self) {
        self.0.admission.send_modify(|admission| admission.draining = true);
        self.0.health_changed.notify_one();
    }

    fn stop_engines(&self) {
        self.models().iter().for_each(|model| model.engine.stop(Error::shutting_down().to_string()));
    }

    pub(crate) fn options(&self) -> RouterOptions {
        self.0.options
    }

    pub(crate) async fn shutdown_requested(&self) {
        self.0.shutdown.cancelled().await;
    }

    /// Waits until [`Self::health`] may have changed. Only one task may wait.
    pub(crate) async fn health_changed(&self) {
        self.0.health_changed.notified().await;
    }

    /// Whether a request sent now would be computed now by some model, load aside; and if not, why.
    pub(crate) fn health(&self) -> Result<(), Error> {
        if self.0.admission.borrow().draining {
            return Err(Error::shutting_down());
        }
        self.models()
            .iter()
            .map(|model| model.health())
            .reduce(|first, next| next.or(first))
            .unwrap_or_else(|| Err(no_models()))
    }

    pub(crate) fn models(&self) -> Vec<Arc<Model>> {
        self.0.models.read().unwrap_or_else(PoisonError::into_inner).clone()
    }

    /// The model of that name. No name, an empty one and the placeholders of TGI's clients all mean the first.
    pub(crate) fn model(&self, name: Option<&str>) -> Result<Arc<Model>, Error> {
        let models = self.0.models.read().unwrap_or_else(PoisonError::into_inner);
        let name = name.unwrap_or_default();
        match models.iter().find(|model| model.name == name) {
            Some(model) => Ok(model.clone()),
            None if matches!(name, "" | "tgi" | "dummy") => models.first().cloned().ok_or_else(no_models),
            None => {
                let served = models.iter().map(|model| model.name.clone()).collect();
                Err(Error::UnknownModel { asked: name.to_owned(), served })
            }
        }
    }

    /// Takes `count` places if even one is free, so that a request for many choices is not shut out by small ones.
    pub(crate) fn take_slot(&self, count: usize) -> Result<Slot, Error> {
        let limit = self.0.options.max_concurrent_requests;
        let mut outcome = Ok(());
        self.0.admission.send_modify(|admission| match admission {
            Admission { draining: true, .. } => outcome = Err(Error::shutting_down()),
            Admission { open, .. } if *open >= limit => outcome = Err(Error::Overloaded(limit)),
            Admission { open, .. } => *open += count,
        });
        outcome.map(|()| Slot(self.clone(), count))
    }

    /// Runs slow work on text away from the async threads. The caller holds a slot, which bounds the queue.
    pub(crate) async fn work<T: Send + 'static>(&self, work: impl FnOnce() -> T + Send + 'static) -> Result<T, Error> {
        let permit = self.0.workers.clone().acquire_owned().await.expect("the semaphore is never closed");
        // The work holds the permit, since it goes on even if its client leaves.
        let task = tokio::task::spawn_blocking(move || (work(), permit).0);
        task.await.map_err(|error| Error::Failed(error.to_string()))
    }
}

fn no_models() -> Error {
    Error::Unavailable("no model is being served yet".into())
}

pub(crate) fn unix_seconds() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |since| since.as_secs())
}

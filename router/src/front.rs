//! What all APIs share: the served models, the bound on open requests, and the way from a draft to a generation.

use std::{
    sync::{Arc, PoisonError, RwLock},
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use tokio::sync::{Notify, watch};
use tokio_util::sync::CancellationToken;

use crate::{
    engine::Engine,
    error::Error,
    generation::{Context, Detokenizer, Generation},
    model::{Model, ModelHandle, ModelSpec},
    request::{Draft, Prompt},
};

/// Limits on the router as a whole.
#[derive(Clone, Copy, Debug)]
pub struct RouterOptions {
    /// Queued and running requests, over all models.
    pub max_concurrent_requests: usize,
    /// The largest request body or gRPC message, in bytes.
    pub payload_limit: usize,
}

/// Serves models over HTTP and gRPC. Clones share everything.
#[derive(Clone)]
pub struct Router(Arc<Shared>);

struct Shared {
    options: RouterOptions,
    /// In the order added, since the first is the default.
    models: RwLock<Vec<Arc<Model>>>,
    admission: watch::Sender<Admission>,
    health_changed: Arc<Notify>,
    shutdown: CancellationToken,
}

#[derive(Default)]
struct Admission {
    open: usize,
    draining: bool,
}

/// A place among the open requests, held until dropped.
pub(crate) struct Slot(Router);

impl Drop for Slot {
    fn drop(&mut self) {
        self.0.0.admission.send_modify(|admission| admission.open -= 1);
    }
}

impl Router {
    pub fn new(options: RouterOptions) -> Self {
        Self(Arc::new(Shared {
            options,
            models: RwLock::default(),
            admission: watch::Sender::default(),
            health_changed: Arc::default(),
            shutdown: CancellationToken::new(),
        }))
    }

    /// Serves a model, in place of any of the same name. Its requests get 503 until its shards have generated a token.
    pub fn add_model(&self, spec: ModelSpec) -> ModelHandle {
        let ModelSpec { name, revision, tokenizer, encoder, end_tokens, replica } = spec;
        self.remove_model(&name);
        let engine = Engine::spawn(name.clone(), replica, self.0.health_changed.clone());
        let model = Arc::new(Model { name, revision, tokenizer, encoder, end_tokens, created: unix_seconds(), engine });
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
        let states: Vec<_> = self.models().iter().map(|model| model.engine.state()).collect();
        match states.first() {
            _ if states.iter().any(|state| state.is_ready()) => Ok(()),
            Some(state) => Err(Error::Unavailable(state.to_string())),
            None => Err(no_models()),
        }
    }

    pub(crate) fn models(&self) -> Vec<Arc<Model>> {
        self.0.models.read().unwrap_or_else(PoisonError::into_inner).clone()
    }

    /// The model of that name. No name, an empty one and TGI's placeholder all mean the first.
    pub(crate) fn model(&self, name: Option<&str>) -> Result<Arc<Model>, Error> {
        let models = self.0.models.read().unwrap_or_else(PoisonError::into_inner);
        let name = name.unwrap_or_default();
        match models.iter().find(|model| model.name == name) {
            Some(model) => Ok(model.clone()),
            None if matches!(name, "" | "tgi") => models.first().cloned().ok_or_else(no_models),
            None => {
                let served = models.iter().map(|model| model.name.clone()).collect();
                Err(Error::UnknownModel { asked: name.to_owned(), served })
            }
        }
    }

    pub(crate) fn take_slot(&self) -> Result<Slot, Error> {
        let limit = self.0.options.max_concurrent_requests;
        let mut outcome = Ok(());
        self.0.admission.send_modify(|admission| match admission {
            Admission { draining: true, .. } => outcome = Err(Error::shutting_down()),
            Admission { open, .. } if *open >= limit => outcome = Err(Error::Overloaded(limit)),
            Admission { open, .. } => *open += 1,
        });
        outcome.map(|()| Slot(self.clone()))
    }

    /// Starts a request. Every refusal happens here, before a reply's first byte.
    pub(crate) async fn generate(
        &self,
        model: Option<&str>,
        prompt: Prompt,
        draft: Draft,
    ) -> Result<(Generation, Context), Error> {
        let model = self.model(model)?;
        // Taken before encoding, so that it bounds the encoder's queue too.
        let slot = self.take_slot()?;
        let group = model.engine.accepting()?;
        let prompt = match prompt {
            Prompt::Encode(input) => model.encode(draft.names.prompt, input).await?,
            Prompt::Tokens(ids) => ids,
        };
        let (request, text_rules) = draft.validate(prompt, group, &model.end_tokens)?;
        let text = Detokenizer::new(&model.tokenizer, &request, text_rules);
        let prompt = request.tokens.prompt.clone();
        let context = Context { model: model.name.clone(), tokenizer: model.tokenizer.clone(), prompt };
        Ok((Generation::new(model.engine.submit(request), slot, text), context))
    }
}

fn no_models() -> Error {
    Error::Unavailable("no model is being served yet".into())
}

pub(crate) fn unix_seconds() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |since| since.as_secs())
}

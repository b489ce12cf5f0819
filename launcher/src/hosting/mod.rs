//! The models that `serve` runs on this machine, whether from its command line, a file or a request.
//!
//! Each has one task, which owns its shards from the download to the end. Nothing that goes wrong there reaches
//! another model, unless the server has no reason to go on.

mod instance;
pub mod resources;
pub mod settings;
mod state;
mod xinference;

use std::{
    collections::HashMap,
    hash::{BuildHasher, RandomState},
    path::Path,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use anyhow::{Context, Error, Result, anyhow, ensure};
use instance::{Instance, headline};
use resources::Resources;
pub use settings::LaunchArgs;
use settings::Settings;
use shardfleet_router::{Launch, Lifecycle, LifecycleError, ModelHandle, Router};
use state::{Saved, State};
use tokio::sync::{mpsc, watch};
use tokio_util::sync::CancellationToken;

use crate::{front::ModelMaker, logging::LogArgs};

const MOST_MODELS: usize = 256;

/// What every model on this machine shares.
pub struct Host {
    pub router: Router,
    pub models: ModelMaker,
    pub log: LogArgs,
    /// For the settings that a launch leaves out.
    pub defaults: Settings,
    /// How long a model that is being stopped may drain.
    pub grace: Duration,
    /// Whether models can come from elsewhere, so that the server is of use without its own.
    pub outlives_models: bool,
    pub resources: Resources,
}

/// Where a model came from, which decides what its failure to start means.
enum Origin {
    /// The command line or its file: the server stops.
    Start,
    /// The state file: it is listed as failed.
    Saved,
    /// If somebody waits for the report, it leaves no trace. Otherwise it is listed as failed.
    Request { request: Settings, awaited: bool },
}

#[derive(Clone, PartialEq)]
enum Stage {
    Downloading,
    Loading,
    Ready,
    /// With the full report.
    Failed(String),
}

/// The task ends last, and its end closes `stage`.
#[derive(Clone)]
struct Entry {
    stage: watch::Receiver<Stage>,
    stop: CancellationToken,
}

impl Entry {
    async fn stop(mut self) {
        self.stop.cancel();
        _ = self.stage.wait_for(|_| false).await;
    }
}

#[derive(Clone)]
pub struct Hosting(Arc<Shared>);

struct Shared {
    host: Host,
    entries: Mutex<HashMap<String, Entry>>,
    state: Option<Mutex<State>>,
    fatal: mpsc::Sender<Error>,
    closing: CancellationToken,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Hosting {
    /// The receiver gets any failure that should end the server.
    pub fn new(host: Host, state_dir: Option<&Path>) -> Result<(Self, mpsc::Receiver<Error>)> {
        let (state, (fatal, failures)) = (state_dir.map(State::open).transpose()?.map(Mutex::new), mpsc::channel(1));
        let shared = Shared { host, entries: Mutex::default(), state, fatal, closing: CancellationToken::new() };
        Ok((Self(Arc::new(shared)), failures))
    }

    /// Starts `models`, then the saved ones. Each takes its hardware before the next, so the order decides placement
    /// and the default model; they load side by side.
    pub fn start(&self, models: Vec<LaunchArgs>) -> Result<()> {
        let saved = self.0.state.as_ref().map(|state| lock(state).models.clone()).unwrap_or_default();
        let mut starts = Vec::new();
        for args in models {
            let name = args.name.or(args.model.source()?.model_id);
            ensure!(
                starts.iter().all(|(other, _)| *other != name),
                "two models are named {name:?}: set `served_model_name`"
            );
            starts.push((name, args));
        }
        let own: Vec<_> = starts.iter().map(|(name, _)| name.clone()).collect();
        let mut queue: Vec<_> = starts.into_iter().map(|(name, args)| (name, None, Ok(args), Origin::Start)).collect();
        for Saved { name, request } in saved {
            if own.contains(&name) {
                tracing::warn!(model = name, "not restoring a model, since the command line has one of that name");
                continue;
            }
            let wish = xinference::translate(request);
            let title = wish.as_ref().ok().map(|wish| wish.model_name.clone());
            let args = wish.and_then(|wish| LaunchArgs::from_settings(wish.settings, &self.0.host.defaults));
            queue.push((name, title, args, Origin::Saved));
        }
        // Every name is taken at once, so that clients get 503 and not 404, and no launch can come between.
        let mut turn = None;
        for (name, title, args, origin) in queue {
            turn = Some(self.spawn(name, title, args, origin, turn)?);
        }
        Ok(())
    }

    /// Kills every model's shards, and waits until they are gone.
    pub async fn close(&self) {
        self.0.closing.cancel();
        let entries: Vec<_> = lock(&self.0.entries).values().cloned().collect();
        for entry in entries {
            entry.stop().await;
        }
    }

    fn spawn(
        &self,
        name: String,
        title: Option<String>,
        args: Result<LaunchArgs>,
        origin: Origin,
        after: Option<Entry>,
    ) -> Result<Entry> {
        let (stages, stage) = watch::channel(Stage::Downloading);
        let (entry, mut entries) = (Entry { stage, stop: self.0.closing.child_token() }, lock(&self.0.entries));
        ensure!(!entries.contains_key(&name), "there is already a model named {name:?}: stop it, or give another name");
        ensure!(entries.len() < MOST_MODELS, "the server has its limit of {MOST_MODELS} models: stop one first");
        entries.insert(name.clone(), entry.clone());
        self.0.host.router.set_launch(&name, Some(Launch::Downloading));
        let life = Life { shared: self.0.clone(), name, origin, stages, stop: entry.stop.clone(), handle: None };
        tokio::spawn(life.run(title, args, after));
        Ok(entry)
    }

    fn accept(&self, mut request: Settings, awaited: bool) -> Result<(String, Entry)> {
        let wish = xinference::translate(request.clone())?;
        let args = LaunchArgs::from_settings(wish.settings, &self.0.host.defaults)?;
        if let Some(path) = request.get_mut("model_path").filter(|path| path.is_string()) {
            *path = std::path::absolute(path.as_str().unwrap_or_default())?.to_string_lossy().into();
        }
        let name = wish.uid.unwrap_or_else(|| match lock(&self.0.entries).contains_key(&wish.model_name) {
            true => format!("{}-{:08x}", wish.model_name, RandomState::new().hash_one(()) as u32),
            false => wish.model_name.clone(),
        });
        let origin = Origin::Request { request, awaited };
        Ok((name.clone(), self.spawn(name, Some(wish.model_name), Ok(args), origin, None)?))
    }
}

#[tonic::async_trait]
impl Lifecycle for Hosting {
    async fn launch(&self, request: Settings, wait: bool) -> Result<String, LifecycleError> {
        let accepted = self.accept(request, wait);
        let (name, mut entry) = accepted.map_err(|error| LifecycleError::Invalid(format!("{error:#}")))?;
        if !wait {
            return Ok(name);
        }
        let settled = entry.stage.wait_for(|stage| matches!(stage, Stage::Ready | Stage::Failed(_))).await;
        match settled.map(|stage| stage.clone()) {
            Ok(Stage::Failed(report)) => {
                entry.stop().await;
                Err(LifecycleError::Failed(report))
            }
            Ok(_) => Ok(name),
            Err(_) => Err(LifecycleError::Cancelled),
        }
    }

    async fn stop(&self, name: &str) -> Result<(), LifecycleError> {
        let entry = lock(&self.0.entries).get(name).cloned();
        let entry =
            entry.ok_or_else(|| LifecycleError::Invalid(format!("this server runs no model named {name:?}")))?;
        if let Some(state) = &self.0.state {
            // Under the lock, so that a launch that has just finished cannot save itself afterwards.
            let mut state = lock(state);
            state.set(name, None).map_err(|error| LifecycleError::Failed(format!("{error:#}")))?;
            entry.stop.cancel();
        }
        entry.stop().await;
        Ok(())
    }
}

/// The task of one model.
struct Life {
    shared: Arc<Shared>,
    name: String,
    origin: Origin,
    stages: watch::Sender<Stage>,
    stop: CancellationToken,
    handle: Option<ModelHandle>,
}

impl Life {
    async fn run(mut self, title: Option<String>, args: Result<LaunchArgs>, after: Option<Entry>) {
        let start = async {
            if let Some(mut earlier) = after {
                _ = self.stop.run_until_cancelled(earlier.stage.wait_for(|stage| *stage != Stage::Downloading)).await;
            }
            Instance::start(&self.shared.host, &self.name, title, &args?, &self.stop).await
        };
        let outcome = match start.await {
            Ok(None) => Ok(()),
            Err(error) => Err(error),
            Ok(Some(mut instance)) => {
                self.handle = Some(instance.handle.clone());
                let outcome = self.serve(&mut instance).await;
                match &outcome {
                    Ok(()) => instance.handle.remove(),
                    Err(report) => instance.handle.fail(headline(report)),
                }
                instance.stop().await;
                outcome
            }
        };
        if let Err(report) = outcome {
            self.fail(report).await;
        }
    }

    /// Until it has been stopped and has drained, or has failed for good.
    async fn serve(&self, instance: &mut Instance) -> Result<()> {
        let (handle, Shared { host, closing, .. }) = (instance.handle.clone(), &*self.shared);
        self.enter(Stage::Loading, Some(Launch::Loading));
        let wanted = async {
            if let Some(ready) = self.stop.run_until_cancelled(handle.ready()).await {
                ready.map_err(|reason| anyhow!(reason))?;
                self.save()?;
                tracing::info!(model = self.name, "a model is ready");
                self.enter(Stage::Ready, None);
            }
            self.stop.cancelled().await;
            closing.run_until_cancelled(handle.drain(host.grace)).await;
            Ok(())
        };
        tokio::select! {
            biased;
            report = instance.failure() => Err(report),
            stopped = wanted => stopped,
        }
    }

    fn save(&self) -> Result<()> {
        let (Some(state), Origin::Request { request, .. }) = (&self.shared.state, &self.origin) else { return Ok(()) };
        let mut state = lock(state);
        if self.stop.is_cancelled() {
            return Ok(());
        }
        state.set(&self.name, Some(request.clone())).context("the model would not come back after a restart")
    }

    async fn fail(&mut self, report: Error) {
        let was_ready = *self.stages.borrow() == Stage::Ready;
        let is_last = lock(&self.shared.entries).len() == 1 && !self.shared.host.outlives_models;
        if !was_ready && let Some(handle) = self.handle.take() {
            handle.remove();
        }
        self.enter(Stage::Failed(format!("{report:#}")), Some(Launch::Failed(headline(&report))));
        if matches!(self.origin, Origin::Start) && (!was_ready || is_last) {
            _ = self.shared.fatal.try_send(report);
        } else {
            tracing::error!(model = self.name, "{report:#}");
        }
        if was_ready || !matches!(self.origin, Origin::Request { awaited: true, .. }) {
            self.stop.cancelled().await;
        }
    }

    fn enter(&self, stage: Stage, launch: Option<Launch>) {
        self.shared.host.router.set_launch(&self.name, launch);
        self.stages.send_replace(stage);
    }
}

/// However the task ends, its name is free again.
impl Drop for Life {
    fn drop(&mut self) {
        self.handle.iter().for_each(ModelHandle::remove);
        self.shared.host.router.set_launch(&self.name, None);
        lock(&self.shared.entries).remove(&self.name);
    }
}

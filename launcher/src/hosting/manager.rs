//! The models that `serve` runs on this machine, whether from its command line, a file or a request.
//!
//! Each has one task, which owns its shards from the download to the end. Nothing that goes wrong there reaches
//! another model, unless the server has no reason to go on.

use std::{
    collections::HashMap,
    hash::{BuildHasher, RandomState},
    path::Path,
    pin::pin,
    sync::{Arc, Mutex},
};

use anyhow::{Context, Error, Result, anyhow, ensure};
use shardfleet_checkpoint::DownloadedBytes;
use shardfleet_router::{Launch, Lifecycle, LifecycleError, ModelHandle};
use tokio::sync::{mpsc, watch};
use tokio_util::sync::CancellationToken;

use super::{
    HostContext,
    instance::{ModelInstance, summary},
    lock,
    state::{SavedModel, StateFile},
    xinference,
};
use crate::flags::{LaunchArgs, settings::Settings};

const MAX_MODELS: usize = 256;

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
enum LaunchStage {
    Downloading,
    Loading,
    Ready,
    /// With the full report.
    Failed(String),
}

/// The task ends last, and its end closes `stage`.
#[derive(Clone)]
struct LaunchHandle {
    stage: watch::Receiver<LaunchStage>,
    stop: CancellationToken,
}

impl LaunchHandle {
    async fn stop(mut self) {
        self.stop.cancel();
        _ = self.stage.wait_for(|_| false).await;
    }
}

#[derive(Clone)]
pub struct ModelManager(Arc<Shared>);

struct Shared {
    host: HostContext,
    entries: Mutex<HashMap<String, LaunchHandle>>,
    state: Option<Mutex<StateFile>>,
    fatal: mpsc::Sender<Error>,
    closing: CancellationToken,
}

impl ModelManager {
    /// The receiver gets any failure that should end the server.
    pub fn new(host: HostContext, state_dir: Option<&Path>) -> Result<(Self, mpsc::Receiver<Error>)> {
        let (state, (fatal, failures)) =
            (state_dir.map(StateFile::open).transpose()?.map(Mutex::new), mpsc::channel(1));
        let shared = Shared { host, entries: Mutex::default(), state, fatal, closing: CancellationToken::new() };
        Ok((Self(Arc::new(shared)), failures))
    }

    /// Starts `models`, then the saved ones. Each takes its hardware before the next, so the order decides placement
    /// and the default model; they load side by side.
    pub fn start(&self, models: Vec<LaunchArgs>) -> Result<()> {
        let saved = self.0.state.as_ref().map(|state| lock(state).models.clone()).unwrap_or_default();
        let (mut starts, mut own) = (Vec::new(), Vec::new());
        for args in models {
            let name = args.name.or(args.model.source()?.model_id);
            let names = [vec![name.clone()], args.name.aliases()].concat();
            for name in &names {
                ensure!(!own.contains(name), "two models are named {name:?}: set `served_model_name`");
            }
            own.extend(names);
            for adapter in args.replica.lora.adapters.sources()? {
                ensure!(
                    !own.contains(&adapter.name),
                    "the adapter {:?} has the name of a model or of another adapter",
                    adapter.name
                );
                own.push(adapter.name);
            }
            starts.push((name, args));
        }
        let mut queue: Vec<_> = starts.into_iter().map(|(name, args)| (name, None, Ok(args), Origin::Start)).collect();
        for SavedModel { name, request } in saved {
            if own.contains(&name) {
                tracing::warn!(model = name, "not restoring a model, since the command line has one of that name");
                continue;
            }
            let launch = xinference::translate(request);
            let title = launch.as_ref().ok().map(|launch| launch.model_name.clone());
            let args = launch.and_then(|launch| LaunchArgs::from_settings(launch.settings, &self.0.host.defaults));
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
        after: Option<LaunchHandle>,
    ) -> Result<LaunchHandle> {
        let (stages, stage) = watch::channel(LaunchStage::Downloading);
        let (entry, mut entries) = (LaunchHandle { stage, stop: self.0.closing.child_token() }, lock(&self.0.entries));
        ensure!(!entries.contains_key(&name), "there is already a model named {name:?}: stop it, or give another name");
        ensure!(entries.len() < MAX_MODELS, "the server has its limit of {MAX_MODELS} models: stop one first");
        entries.insert(name.clone(), entry.clone());
        self.0.host.router.set_launch(&name, Some(Launch::Downloading { done: 0, total: 0 }));
        let lifecycle = ModelLifecycle {
            shared: self.0.clone(),
            name,
            origin,
            stages,
            stop: entry.stop.clone(),
            handle: None,
            was_ready: false,
        };
        tokio::spawn(lifecycle.run(title, args, after));
        Ok(entry)
    }

    fn accept(&self, mut request: Settings, awaited: bool) -> Result<(String, LaunchHandle)> {
        let launch = xinference::translate(request.clone())?;
        let args = LaunchArgs::from_settings(launch.settings, &self.0.host.defaults)?;
        if let Some(path) = request.get_mut("model_path").filter(|path| path.is_string()) {
            *path = std::path::absolute(path.as_str().unwrap_or_default())?.to_string_lossy().into();
        }
        let name = launch.uid.unwrap_or_else(|| match lock(&self.0.entries).contains_key(&launch.model_name) {
            true => format!("{}-{:08x}", launch.model_name, RandomState::new().hash_one(()) as u32),
            false => launch.model_name.clone(),
        });
        // Not in `translate`, since a state file may hold such a name from an earlier release.
        ensure!(
            !name.split('/').any(|part| matches!(part, "." | "..")),
            "a model cannot be named {name:?}, since a URL drops `.` and `..` and so could not stop it: give another \
             served name, in `model_uid`"
        );
        let origin = Origin::Request { request, awaited };
        Ok((name.clone(), self.spawn(name, Some(launch.model_name), Ok(args), origin, None)?))
    }
}

#[tonic::async_trait]
impl Lifecycle for ModelManager {
    async fn launch(&self, request: Settings, wait: bool) -> Result<String, LifecycleError> {
        let accepted = self.accept(request, wait);
        let (name, mut entry) = accepted.map_err(|error| LifecycleError::Invalid(format!("{error:#}")))?;
        if !wait {
            return Ok(name);
        }
        let settled = entry.stage.wait_for(|stage| matches!(stage, LaunchStage::Ready | LaunchStage::Failed(_))).await;
        match settled.map(|stage| stage.clone()) {
            Ok(LaunchStage::Failed(report)) => {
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
struct ModelLifecycle {
    shared: Arc<Shared>,
    name: String,
    origin: Origin,
    stages: watch::Sender<LaunchStage>,
    stop: CancellationToken,
    handle: Option<ModelHandle>,
    was_ready: bool,
}

impl ModelLifecycle {
    async fn run(mut self, title: Option<String>, args: Result<LaunchArgs>, after: Option<LaunchHandle>) {
        if let Some(mut earlier) = after {
            let placed = earlier.stage.wait_for(|stage| *stage != LaunchStage::Downloading);
            _ = self.stop.run_until_cancelled(placed).await;
        }
        if let Err(report) = async { self.host(title, &args?).await }.await {
            self.fail(report).await;
        }
    }

    /// Starts it and serves it. If it ends because its folder has changed, it starts again from the new files.
    async fn host(&mut self, title: Option<String>, args: &LaunchArgs) -> Result<()> {
        while let Some(mut instance) = self.start(title.clone(), args).await? {
            // The old revision has answered for the name until now, and has kept its place among the models.
            self.handle.replace(instance.handle.clone()).inspect(ModelHandle::remove);
            let outcome = self.serve(&mut instance).await;
            self.was_ready |= *self.stages.borrow() == LaunchStage::Ready;
            match &outcome {
                Ok(()) => instance.handle.remove(),
                Err(report) => instance.handle.fail(summary(report)),
            }
            let is_outdated =
                outcome.is_err() && self.stop.run_until_cancelled(instance.is_outdated()).await == Some(true);
            instance.stop().await;
            if !is_outdated {
                return outcome;
            }
            tracing::warn!(model = self.name, "the model's files have changed, so it is loaded anew");
        }
        Ok(())
    }

    /// Fetches it and starts its shards, and meanwhile tells the router how the download goes.
    async fn start(&self, title: Option<String>, args: &LaunchArgs) -> Result<Option<ModelInstance>> {
        let (host, mut downloaded) = (&self.shared.host, args.model.downloads.subscribe());
        let mut started = pin!(ModelInstance::start(host, &self.name, title, args, &self.stop));
        loop {
            tokio::select! {
                instance = &mut started => return instance,
                Ok(()) = downloaded.changed() => {
                    let DownloadedBytes { done, total } = *downloaded.borrow();
                    host.router.set_launch(&self.name, Some(Launch::Downloading { done, total }));
                }
            }
        }
    }

    /// Until it has been stopped and has drained, or has failed for good.
    async fn serve(&self, instance: &mut ModelInstance) -> Result<()> {
        let (handle, Shared { host, closing, .. }) = (instance.handle.clone(), &*self.shared);
        self.enter(LaunchStage::Loading, Some(Launch::Loading));
        let wanted = async {
            if let Some(ready) = self.stop.run_until_cancelled(handle.ready()).await {
                ready.map_err(|reason| anyhow!(reason))?;
                self.save()?;
                tracing::info!(model = self.name, "a model is ready");
                self.enter(LaunchStage::Ready, None);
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
        let was_ready = self.was_ready;
        let is_last = lock(&self.shared.entries).len() == 1 && !self.shared.host.outlives_models;
        if !was_ready && let Some(handle) = self.handle.take() {
            handle.remove();
        }
        self.enter(LaunchStage::Failed(format!("{report:#}")), Some(Launch::Failed(summary(&report))));
        if matches!(self.origin, Origin::Start) && (!was_ready || is_last) {
            _ = self.shared.fatal.try_send(report);
        } else {
            tracing::error!(model = self.name, "{report:#}");
        }
        if was_ready || !matches!(self.origin, Origin::Request { awaited: true, .. }) {
            self.stop.cancelled().await;
        }
    }

    fn enter(&self, stage: LaunchStage, launch: Option<Launch>) {
        self.shared.host.router.set_launch(&self.name, launch);
        self.stages.send_replace(stage);
    }
}

/// However the task ends, its name is free again.
impl Drop for ModelLifecycle {
    fn drop(&mut self) {
        self.handle.iter().for_each(ModelHandle::remove);
        self.shared.host.router.set_launch(&self.name, None);
        lock(&self.shared.entries).remove(&self.name);
    }
}

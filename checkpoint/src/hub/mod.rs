//! From a model id to a folder of files. Many processes may share one cache, and a cached model never needs the hub.

mod cache;
mod client;
mod download;
mod files;
mod lock;
mod options;
mod progress;
mod rate_limit;
mod tally;

use std::{
    collections::HashSet,
    path::{Path, PathBuf},
    time::Duration,
};

use crate::{
    Error, Overrides, Source, json, pipeline,
    weights::{
        convert_pickles,
        index::{Index, WeightFiles, stays_inside},
    },
};
use cache::{CacheState, Repository, is_commit};
use client::{Client, Failure, PATIENCE};
use download::Snapshot;
pub use files::Files;
pub use options::HubOptions;
pub use tally::{DownloadTally, DownloadedBytes};

/// How long a start that could use the cache waits to hear of a newer commit.
const QUICK: Duration = Duration::from_secs(2);
/// How long it then waits for optional files that whoever filled the cache left out.
const TOP_UP: Duration = Duration::from_secs(10);
const PROBE: Duration = Duration::from_secs(5);
/// How the address of a model's page starts. Only the id is taken from it: requests still go to `HF_ENDPOINT`.
const HUB_PAGES: [&str; 4] = ["huggingface.co/", "www.huggingface.co/", "hf.co/", "hf://"];

/// A folder that holds the wanted files.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Checkpoint {
    pub dir: PathBuf,
    /// The hub commit, unless the source was a folder. As a revision, it gives this same folder.
    pub commit: Option<String>,
    /// `dir`, or in a pipeline the folder of T5's, unless the overrides name another tokenizer.
    pub tokenizer_dir: PathBuf,
    /// Their tokenizer is named by its commit or its whole path, so they give another process these same files.
    pub overrides: Overrides,
}

impl Checkpoint {
    fn new(dir: PathBuf, commit: Option<String>) -> Self {
        let tokenizer_dir = if pipeline::is_in(&dir) { dir.join(pipeline::T5_TOKENIZER) } else { dir.clone() };
        Self { tokenizer_dir, dir, commit, overrides: Overrides::default() }
    }
}

/// Finds a model's files, downloading those that the cache lacks.
pub async fn fetch(source: &Source, files: Files, hub: &HubOptions) -> Result<Checkpoint, Error> {
    let source = &source.plain();
    let model = &source.model_id;
    if source.is_folder()? {
        if let Some(revision) = &source.revision {
            tracing::warn!(model, revision, "--revision has no effect on a folder");
        }
        return Ok(Checkpoint::new(model.into(), None));
    }
    let job = Job { model, revision: source.revision(), files, hub, repository: Repository::new(&hub.cache, model) };
    let commit = job.run().await.map_err(|failure| source.error(failure))?;
    Ok(Checkpoint::new(job.repository.snapshot(&commit), Some(commit)))
}

impl Source {
    fn revision(&self) -> &str {
        self.revision.as_deref().unwrap_or("main")
    }

    /// The same model by its id, where it was given as the address of its page, or with a slash at the end.
    fn plain(&self) -> Self {
        let typed = self.model_id.trim();
        if Path::new(&self.model_id).exists() {
            return self.clone();
        }
        let address = typed.strip_prefix("https://").or(typed.strip_prefix("http://")).unwrap_or(typed);
        let page = HUB_PAGES.iter().find_map(|site| address.strip_prefix(site));
        let path = page.map_or(typed, |page| page.split(['?', '#']).next().unwrap_or_default()).trim_end_matches('/');
        let view = ["/tree/", "/blob/", "/resolve/"].iter().find_map(|view| page.and(path.split_once(view)));
        let (id, revision) = view.map_or((path, None), |(id, rest)| (id, rest.split('/').next()));
        if !is_hub_id(id) {
            return self.clone();
        }
        let revision = self.revision.clone().or(revision.map(|revision| revision.replace("%2F", "/")));
        Self { model_id: id.to_owned(), revision }
    }

    fn error(&self, reason: impl ToString) -> Error {
        Error::Fetch { model: self.model_id.clone(), reason: reason.to_string() }
    }

    /// Whether this names a folder rather than a model on the hub. It is an error to be neither.
    pub fn is_folder(&self) -> Result<bool, Error> {
        self.plain().locate()
    }

    fn locate(&self) -> Result<bool, Error> {
        let path = Path::new(&self.model_id);
        match path.metadata() {
            Ok(metadata) if metadata.is_dir() => Ok(true),
            _ if is_hub_id(&self.model_id) && is_revision(self.revision()) && !path.is_file() => Ok(false),
            Ok(_) => Err(self.error("it is a file: give the folder that holds config.json, or a pipeline's model_index.json. GGUF and other \
                 checkpoints in a single file are not supported")),
            Err(_) if is_hub_id(&self.model_id) => {
                Err(self.error(format!("--revision {:?} is not a branch, tag or commit", self.revision())))
            }
            Err(e) => {
                Err(self.error(format!("there is no such folder ({e}), and a hub id looks like ORGANISATION/NAME")))
            }
        }
    }
}

impl HubOptions {
    /// Whether the cache alone could serve `source`.
    pub fn has_cached(&self, source: &Source) -> bool {
        let source = source.plain();
        let repository = Repository::new(&self.cache, &source.model_id);
        let commit = repository.commit_of(source.revision());
        commit.is_some_and(|commit| !matches!(repository.holding(&commit, Files::All), CacheState::Lacks(_)))
    }

    /// Asks the hub once whether it is there and, given a model, whether it would serve it. The error says why not.
    pub async fn probe(&self, source: Option<&Source>) -> Result<(), String> {
        let ask = async {
            if self.offline {
                return Err(Failure::Lasting("HF_HUB_OFFLINE is set".into()));
            }
            let client = Client::new(self)?;
            client.set_patience(Duration::ZERO);
            match source.map(Source::plain) {
                Some(source) => {
                    client.resolve(&source.model_id, source.revision(), Files::All.landmarks()).await.map(drop)
                }
                None => client.ping().await,
            }
        };
        self.within(PROBE, ask).await.map_err(|failure| failure.to_string())
    }

    async fn within<T>(&self, limit: Duration, work: impl Future<Output = Result<T, Failure>>) -> Result<T, Failure> {
        let late = |_| Failure::Transient(format!("{} did not answer within {limit:?}", self.endpoint()));
        tokio::time::timeout(limit, work).await.map_err(late)?
    }
}

fn is_hub_id(id: &str) -> bool {
    let is_name = |name: &str| {
        (1..=96).contains(&name.len())
            && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
            && !name.starts_with(['.', '-'])
            && !name.contains("--")
    };
    id.split('/').count() <= 2 && id.split('/').all(is_name)
}

/// A revision becomes a path under `refs`.
fn is_revision(revision: &str) -> bool {
    stays_inside(revision) && !revision.contains(char::is_whitespace)
}

struct Job<'a> {
    model: &'a str,
    revision: &'a str,
    files: Files,
    hub: &'a HubOptions,
    repository: Repository,
}

impl Job<'_> {
    /// Gives the commit of a snapshot that holds the files.
    async fn run(&self) -> Result<String, Failure> {
        let cached = self.repository.commit_of(self.revision).map(|it| (self.repository.holding(&it, self.files), it));
        let commit = match cached {
            Some((CacheState::Everything, commit)) if is_commit(self.revision) => commit,
            Some((CacheState::Everything | CacheState::Enough, commit)) if self.hub.offline => commit,
            Some((CacheState::Everything | CacheState::Enough, commit)) => self.refresh(&commit).await.unwrap_or_else(|reason| {
                tracing::warn!(model = self.model, commit, %reason, "cannot update from the hub, so using the cache");
                commit
            }),
            _ if self.hub.offline => {
                let lacking = if let Some((CacheState::Lacks(file), _)) = cached { file } else { "this model".into() };
                return Err(Failure::Lasting(format!(
                    "HF_HUB_OFFLINE is set, and the cache {} lacks {lacking} at the revision {:?}: start once without \
                     it, or give a folder",
                    self.hub.cache.display(),
                    self.revision
                )));
            }
            _ => {
                let client = Client::new(self.hub)?;
                let commit = client.persist(|| client.resolve(self.model, self.revision, self.files.landmarks())).await?;
                self.download(&client, &commit).await?;
                commit
            }
        };
        // The files are there, so a read-only cache need not stop the start.
        if let Err(reason) = self.repository.record(self.revision, &commit) {
            tracing::warn!(model = self.model, %reason, "cannot record the revision in the cache");
        }
        Ok(commit)
    }

    /// Brings a usable snapshot up to date, without waiting long for a hub that is away.
    async fn refresh(&self, cached: &str) -> Result<String, Failure> {
        let client = Client::new(self.hub)?;
        client.set_patience(Duration::ZERO);
        let own = self.files.landmarks().iter().find(|file| self.repository.has(cached, file));
        let landmarks = own.map_or(self.files.landmarks(), std::slice::from_ref);
        let commit = self.hub.within(QUICK, client.resolve(self.model, self.revision, landmarks)).await?;
        if commit == cached {
            self.hub.within(TOP_UP, self.download(&client, &commit)).await?;
        } else {
            client.set_patience(PATIENCE);
            self.download(&client, &commit).await?;
        }
        Ok(commit)
    }

    /// A `tokenizer.model` of any other kind cannot be served, which is worth knowing before the weights are fetched.
    fn expect_tiktoken(&self, dir: &Path) -> Result<(), Failure> {
        let config = json::read(&dir.join("tokenizer_config.json"))?.unwrap_or_default();
        if config.get("tokenizer_class").is_some_and(|class| class == "ChatGLM4Tokenizer") {
            return Ok(());
        }
        Err(Failure::Lasting(format!(
            "it has a tokenizer.model and no tokenizer.json. Fetch it with `hf download {} --local-dir FOLDER`, and \
             serve that folder to be told how to convert it",
            self.model
        )))
    }

    async fn download(&self, client: &Client<'_>, commit: &str) -> Result<(), Failure> {
        let repository = &self.repository;
        if repository.holding(commit, self.files) == CacheState::Everything {
            return Ok(());
        }
        let snapshot = Snapshot { client, repository, model: self.model, commit };
        let lacks = |names: &[String]| {
            let hint = if names[0] == "config.json" {
                ". GGUF files are not supported, and a LoRA adapter goes in --lora-modules"
            } else {
                ""
            };
            let names = names.join(" or ");
            Failure::Lasting(format!("it has no {names} at the commit {commit}, and cannot be served without{hint}"))
        };
        let (dir, require) = (repository.snapshot(commit), async |names: &[String]| {
            for name in names {
                if snapshot.obtain(name).await? {
                    return Ok(());
                }
            }
            Err(lacks(names))
        });
        let mut asked = HashSet::new();
        let mut obtain_optional = async || {
            for file in self.files.names(&dir).optional {
                if asked.insert(file.clone()) && !repository.is_known_absent(commit, &file) {
                    snapshot.obtain(&file).await?;
                }
            }
            Ok::<_, Failure>(())
        };
        // Optional files come first, so that an interrupted run never leaves a snapshot that looks usable without them.
        obtain_optional().await?;
        require(&self.files.names(&dir).required[0]).await?;
        // The config names others, and one of those may name more.
        obtain_optional().await?;
        obtain_optional().await?;
        for names in &self.files.names(&dir).required[1..] {
            require(names).await?;
        }
        let has = |file| repository.has(commit, file);
        if self.files.has_tokenizer() && !has("tokenizer.json") && has("tokenizer.model") {
            self.expect_tiktoken(&dir)?;
        }
        let mut weights = Vec::new();
        for (folder, files) in WeightFiles::places(&dir).into_iter().filter(|_| self.files.has_weights()) {
            let [single, index] = [files.single, files.index].map(|name| format!("{folder}{name}"));
            let indexed = repository.has(commit, &index) && repository.is_known_absent(commit, &single);
            if !indexed && let Some(found) = snapshot.find(&single).await? {
                weights.push(found);
                continue;
            }
            snapshot.obtain(&index).await?;
            let index = Index::read(&dir.join(&folder), files)?.ok_or_else(|| {
                Failure::Lasting(format!(
                    "it has neither {single} nor {index}. If it has pytorch_model.bin, fetch it with \
                     `hf download {} --local-dir FOLDER`, and serve that folder: {}",
                    self.model,
                    convert_pickles("FOLDER")
                ))
            })?;
            for file in Vec::from_iter(index.files()) {
                let file = format!("{folder}{file}");
                weights.push(snapshot.find(&file).await?.ok_or_else(|| lacks(&[file]))?);
            }
        }
        snapshot.obtain_counted(weights, &self.hub.tally).await
    }
}

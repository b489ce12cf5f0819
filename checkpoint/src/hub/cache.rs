//! One model's folder in the cache, laid out as huggingface_hub lays it out, so that each can use the other's files.
//!
//! ```text
//! models--ORG--NAME/blobs/ETAG                the bytes; ETAG.incomplete while they arrive
//! models--ORG--NAME/snapshots/COMMIT/FILE     a link to a blob
//! models--ORG--NAME/refs/REVISION             the commit that a branch or tag was last seen at
//! models--ORG--NAME/.no_exist/COMMIT/FILE     marks a file that the commit does not have
//! .locks/models--ORG--NAME/ETAG.lock          held while a blob is written
//! ```
//!
//! Whatever is visible under its final name is whole, so readers take no lock.

use std::{
    fs,
    io::ErrorKind,
    path::{Path, PathBuf},
};

use super::files::{Files, Names};
use crate::{
    Error,
    weights::index::{Index, WeightFiles},
};

/// How much of what is wanted a snapshot holds.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum CacheState {
    Everything,
    /// Every required file. Nobody has asked the hub about some optional ones.
    Enough,
    Lacks(String),
}

pub(super) struct Repository {
    dir: PathBuf,
    locks: PathBuf,
}

pub(super) fn is_commit(revision: &str) -> bool {
    revision.len() == 40 && is_hex(revision)
}

pub(super) fn is_hex(text: &str) -> bool {
    text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}

impl Repository {
    pub fn new(cache: &Path, model_id: &str) -> Self {
        let name = format!("models--{}", model_id.replace('/', "--"));
        Self { dir: cache.join(&name), locks: cache.join(".locks").join(name) }
    }

    pub fn snapshot(&self, commit: &str) -> PathBuf {
        self.dir.join("snapshots").join(commit)
    }

    pub fn blob(&self, name: &str) -> PathBuf {
        self.dir.join("blobs").join(name)
    }

    pub fn lock_file(&self, blob: &str) -> PathBuf {
        self.locks.join(format!("{blob}.lock"))
    }

    pub fn has(&self, commit: &str, file: &str) -> bool {
        self.snapshot(commit).join(file).is_file()
    }

    fn absence_mark(&self, commit: &str, file: &str) -> PathBuf {
        self.dir.join(".no_exist").join(commit).join(file)
    }

    pub fn is_known_absent(&self, commit: &str, file: &str) -> bool {
        self.absence_mark(commit, file).exists()
    }

    pub fn mark_absent(&self, commit: &str, file: &str) -> Result<(), Error> {
        let path = self.absence_mark(commit, file);
        create_parent(&path)?;
        fs::write(&path, "").map_err(Error::io(&path))
    }

    pub fn holding(&self, commit: &str, files: Files) -> CacheState {
        let dir = self.snapshot(commit);
        let Names { required: choices, optional } = files.names(&dir);
        let choose =
            |names: &Vec<String>| names.iter().find(|name| self.has(commit, name)).unwrap_or(&names[0]).clone();
        let mut required: Vec<String> = choices.iter().map(choose).collect();
        for (folder, names) in WeightFiles::places(&dir).into_iter().filter(|_| files.has_weights()) {
            match Index::read(&dir.join(&folder), names) {
                _ if self.has(commit, &format!("{folder}{}", names.single)) => {}
                Ok(Some(index)) => required.extend(index.files().map(|file| format!("{folder}{file}"))),
                _ => required.push(format!("{folder}{} or {folder}{}", names.single, names.index)),
            }
        }
        let mut optional = optional.iter().chain(choices.iter().map(|names| &names[0]));
        match required.into_iter().find(|file| !self.has(commit, file)) {
            Some(file) => CacheState::Lacks(file),
            None if optional.all(|file| self.has(commit, file) || self.is_known_absent(commit, file)) => {
                CacheState::Everything
            }
            None => CacheState::Enough,
        }
    }

    /// Shows a finished blob in a snapshot. The caller holds the blob's lock.
    pub fn link(&self, commit: &str, file: &str, blob: &str) -> Result<(), Error> {
        let path = self.snapshot(commit).join(file);
        create_parent(&path)?;
        // Relative, so that the cache can be moved or mounted elsewhere.
        let target = format!("{}blobs/{blob}", "../".repeat(Path::new(file).components().count() + 1));
        if path.is_symlink() {
            fs::remove_file(&path).map_err(Error::io(&path))?;
        }
        match std::os::unix::fs::symlink(target, &path) {
            Err(e) if e.kind() == ErrorKind::AlreadyExists => Ok(()),
            // Some network and FAT volumes have no links.
            Err(_) => fs::rename(self.blob(blob), &path).map_err(Error::io(&path)),
            Ok(()) => Ok(()),
        }
    }

    /// The commit that `revision` is, or was when last seen.
    pub fn commit_of(&self, revision: &str) -> Option<String> {
        if is_commit(revision) {
            return Some(revision.to_owned());
        }
        let text = fs::read_to_string(self.dir.join("refs").join(revision)).ok()?;
        is_commit(text.trim()).then(|| text.trim().to_owned())
    }

    /// Records that `revision` is at `commit`. A ref never leaves a snapshot that can be served for one that cannot,
    /// or fetching just a config would break the next offline start; the move waits for the weights.
    pub fn record(&self, revision: &str, commit: &str) -> Result<(), Error> {
        let servable = |commit: &str| !matches!(self.holding(commit, Files::All), CacheState::Lacks(_));
        let waiting = self.dir.join(".waiting_refs").join(commit);
        let point = |revision: &str| replace(&self.dir.join("refs").join(revision), commit, &self.dir);
        match self.commit_of(revision) {
            Some(old) if old == commit => {}
            Some(old) if servable(&old) && !servable(commit) => return replace(&waiting, revision, &self.dir),
            _ => point(revision)?,
        }
        if let Ok(revision) = fs::read_to_string(&waiting)
            && super::is_revision(&revision)
            && servable(commit)
        {
            point(&revision)?;
            // Another server may have removed it first.
            let _ = fs::remove_file(waiting);
        }
        Ok(())
    }
}

pub(super) fn create_parent(path: &Path) -> Result<(), Error> {
    let parent = path.parent().expect("cache paths are below the cache");
    fs::create_dir_all(parent).map_err(Error::io(parent))
}

/// Writes a small file so that no reader sees it half written.
fn replace(path: &Path, text: &str, scratch: &Path) -> Result<(), Error> {
    use std::{io::Write, os::unix::fs::PermissionsExt};
    create_parent(path)?;
    let write = || {
        // Temporary files are private by default, and a cache may be shared between users.
        let mut file = tempfile::Builder::new().permissions(fs::Permissions::from_mode(0o666)).tempfile_in(scratch)?;
        file.write_all(text.as_bytes())?;
        file.persist(path).map(drop).map_err(|e| e.error)
    };
    write().map_err(Error::io(path))
}

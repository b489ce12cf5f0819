//! Brings one file into a snapshot: locked, resumed, checked, and only then renamed into place.

use std::{
    fs,
    io::{self, Read},
    path::{Path, PathBuf},
};

use reqwest::StatusCode;
use ring::digest::{Context, SHA256, digest};
use tokio::io::AsyncWriteExt;

use super::{
    cache::{Repository, create_parent},
    client::{Client, Failure, FileInfo, RETRY_PAUSES, text},
    lock,
    progress::Progress,
    tally::{DownloadTally, FileTally},
};
use crate::Error;

const WRITE_BUFFER_BYTES: usize = 1 << 20;
/// The hub promises larger files only over Xet, a protocol of its own. A mirror may still serve them.
const MAX_HTTP_BYTES: u64 = 50_000_000_000;

/// One commit of a model, on the hub and in the cache.
pub(super) struct Snapshot<'a> {
    pub client: &'a Client<'a>,
    pub repository: &'a Repository,
    pub model: &'a str,
    pub commit: &'a str,
}

/// A file that the commit has.
pub(super) struct Found {
    file: String,
    /// None if the cache has it too.
    info: Option<FileInfo>,
}

impl Snapshot<'_> {
    /// Makes sure that the cache has `file`. False means that the commit has no such file.
    pub async fn obtain(&self, file: &str) -> Result<bool, Failure> {
        let Some(found) = self.find(file).await? else { return Ok(false) };
        self.fetch(found, &mut FileTally::default()).await.map(|()| true)
    }

    /// Makes sure that the cache has `files`, whose sizes are all in `tally` before the first byte comes.
    pub async fn obtain_counted(&self, files: Vec<Found>, tally: &DownloadTally) -> Result<(), Failure> {
        let expect = |found: &Found| tally.expect(found.info.as_ref().and_then(|info| info.size).unwrap_or(0));
        let tallies: Vec<_> = files.iter().map(expect).collect();
        for (found, mut tally) in files.into_iter().zip(tallies) {
            self.fetch(found, &mut tally).await?;
            tally.finish();
        }
        Ok(())
    }

    /// Looks for `file` in the cache and then on the hub, without downloading it.
    pub async fn find(&self, file: &str) -> Result<Option<Found>, Failure> {
        let &Self { client, repository, model, commit } = self;
        if repository.has(commit, file) {
            return Ok(Some(Found { file: file.to_owned(), info: None }));
        }
        let info = match client.persist(|| client.describe(model, commit, file)).await {
            Err(Failure::NotFound { is_certain: false, .. }) => return Ok(None),
            Err(Failure::NotFound { .. }) => return Ok(repository.mark_absent(commit, file).map(|()| None)?),
            described => described?,
        };
        Ok(Some(Found { file: file.to_owned(), info: Some(info) }))
    }

    async fn fetch(&self, found: Found, tally: &mut FileTally) -> Result<(), Failure> {
        let &Self { repository, commit, .. } = self;
        let Found { file, info: Some(info) } = &found else { return Ok(()) };
        let name = match &info.hash {
            Some(hash) => hash.clone(),
            None => hex(&digest(&SHA256, format!("{commit}/{file}").as_bytes()).as_ref()[..16]),
        };
        let (blob, partial) = (repository.blob(&name), repository.blob(&format!("{name}.incomplete")));
        let _lock = lock::acquire(&repository.lock_file(&name), &partial, file, info.size, tally).await?;
        if repository.has(commit, file) {
            return Ok(());
        }
        if !fs::metadata(&blob).is_ok_and(|found| info.size.is_none_or(|size| size == found.len())) {
            create_parent(&blob)?;
            Download { snapshot: self, file, info, partial: &partial }.complete(tally).await?;
            fs::rename(&partial, &blob).map_err(Error::io(&blob))?;
        }
        repository.link(commit, file, &name)?;
        Ok(())
    }
}

struct Download<'a> {
    snapshot: &'a Snapshot<'a>,
    file: &'a str,
    info: &'a FileInfo,
    partial: &'a Path,
}

impl Download<'_> {
    /// Leaves the whole, checked file at `partial`. It keeps trying for as long as attempts get further.
    async fn complete(&self, tally: &mut FileTally) -> Result<(), Failure> {
        let (mut pauses, mut furthest) = (RETRY_PAUSES.iter(), self.written());
        let mut was_damaged = false;
        loop {
            let reason = match self.receive(tally).await {
                Ok(()) => match self.fault().await? {
                    None => return Ok(()),
                    Some(fault) => {
                        self.discard()?;
                        // The first time, what an earlier run left may be to blame.
                        if std::mem::replace(&mut was_damaged, true) {
                            let file = self.file;
                            return Err(Failure::Lasting(format!(
                                "{file} arrived damaged twice ({fault}); check HF_ENDPOINT and any proxy"
                            )));
                        }
                        (pauses, furthest) = (RETRY_PAUSES.iter(), 0);
                        fault
                    }
                },
                Err(Failure::Transient(reason)) => reason,
                Err(failure) => return Err(failure),
            };
            if self.written() > furthest {
                (pauses, furthest) = (RETRY_PAUSES.iter(), self.written());
            }
            let Some(&pause) = pauses.next() else {
                return Err(Failure::Transient(format!("the download of {} keeps failing: {reason}", self.file)));
            };
            tracing::warn!(file = self.file, reason, "retrying a download");
            tokio::time::sleep(pause).await;
        }
    }

    fn written(&self) -> u64 {
        fs::metadata(self.partial).map_or(0, |metadata| metadata.len())
    }

    fn discard(&self) -> Result<(), Error> {
        fs::write(self.partial, "").map_err(Error::io(self.partial))
    }

    /// One attempt at the rest of the file.
    async fn receive(&self, tally: &mut FileTally) -> Result<(), Failure> {
        let &Snapshot { client, model, commit, .. } = self.snapshot;
        let failed = Error::io(self.partial);
        let mut written = self.written();
        if written > 0 && self.info.size.is_some_and(|size| written >= size) {
            return Ok(());
        }
        let response = client.get(model, commit, self.file, written).await?;
        let range = text(response.headers(), "content-range").unwrap_or_default();
        match response.status() {
            StatusCode::PARTIAL_CONTENT if range.starts_with(&format!("bytes {written}-")) => {}
            StatusCode::PARTIAL_CONTENT | StatusCode::RANGE_NOT_SATISFIABLE => {
                self.discard()?;
                return Err(Failure::Transient("the hub could not resume it".into()));
            }
            // A server without ranges sends everything.
            StatusCode::OK => {
                self.discard()?;
                written = 0;
            }
            _ => {}
        }
        let is_refused = response.status().is_client_error() && !matches!(response.status().as_u16(), 401 | 408 | 429);
        if let Some(size) = self.info.size.filter(|&size| size > MAX_HTTP_BYTES && is_refused) {
            return Err(Failure::Lasting(format!(
                "{} was refused ({}). It has {} GB, and the hub serves files over 50 GB only through Xet: fetch it into \
                 this cache with `hf download {model} --revision {commit}`, and start again",
                self.file,
                response.status(),
                size / 1_000_000_000
            )));
        }
        let mut response = client.accept(response, commit, self.file)?;

        let file = tokio::fs::File::options().append(true).create(true).open(self.partial).await.map_err(failed)?;
        let mut file = tokio::io::BufWriter::with_capacity(WRITE_BUFFER_BYTES, file);
        let mut progress = Progress::start("downloading", self.file, self.info.size, written);
        let ended = loop {
            match response.chunk().await {
                Ok(Some(chunk)) if self.info.size.is_none_or(|size| written <= size) => {
                    file.write_all(&chunk).await.map_err(failed)?;
                    written += chunk.len() as u64;
                    progress.set(written);
                    tally.set(written);
                }
                Ok(_) => break Ok(()),
                Err(error) => break Err(client.unreachable(response.url(), &error)),
            }
        };
        file.flush().await.map_err(failed)?;
        ended?;
        if let Some(size) = self.info.size.filter(|&size| written < size) {
            return Err(Failure::Transient(format!("it ended after {written} of {size} bytes")));
        }
        Ok(())
    }

    /// What is wrong with the received file. Without a fault, it is on the disk and safe from a power cut.
    async fn fault(&self) -> Result<Option<String>, Error> {
        if let Some(size) = self.info.size.filter(|&size| size != self.written()) {
            return Ok(Some(format!("it is longer than the {size} bytes announced")));
        }
        let expected = self.info.hash.clone().filter(|hash| hash.len() == 2 * SHA256.output_len());
        let path = PathBuf::from(self.partial);
        let check = tokio::task::spawn_blocking(move || {
            let file = fs::File::open(path)?;
            if let Some(expected) = expected {
                let found = sha256(&file)?;
                if found != expected {
                    return Ok(Some(format!("its SHA-256 is {found}, not {expected}")));
                }
            }
            file.sync_all().map(|()| None)
        });
        check.await.unwrap_or_else(|e| Err(io::Error::other(e))).map_err(Error::io(self.partial))
    }
}

fn sha256(mut file: &fs::File) -> io::Result<String> {
    let (mut context, mut buffer) = (Context::new(&SHA256), vec![0; WRITE_BUFFER_BYTES]);
    loop {
        match file.read(&mut buffer)? {
            0 => return Ok(hex(context.finish().as_ref())),
            count => context.update(&buffer[..count]),
        }
    }
}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

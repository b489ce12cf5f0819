//! The files of a checkpoint that are read, each with its SHA-256.

use std::{collections::BTreeMap, io::ErrorKind, path::PathBuf, sync::Mutex};

use serde::{Deserialize, Serialize};

use super::file::FileDigest;
use crate::{
    Checkpoint, Error, Weights,
    config::{fp4::MODELOPT_FILE, quantization::SIDE_FILES},
    families, json, pipeline,
};

/// Of the vocabulary, only the first that is there is read.
const VOCABULARIES: [&str; 3] = ["tokenizer.json", "tokenizer.model", "vocab.txt"];
const TOKENIZER_FILES: [&str; 6] = [
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "sentence_bert_config.json",
    "chat_template.jinja",
    "additional_chat_templates/tool_use.jinja",
];
/// A processor's template, which is read only where the tokenizer has none.
const PROCESSOR_TEMPLATE: &str = "chat_template.json";
const CONFIG_FILE: &str = "config.json";
const GENERATION_FILE: &str = "generation_config.json";

/// A checkpoint's content at one moment.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Manifest {
    dir: PathBuf,
    tokenizer_dir: PathBuf,
    /// Where the digests of large files are kept between starts.
    cache: Option<PathBuf>,
    pub(super) has_weights: bool,
    files: Vec<Entry>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Entry {
    part: Part,
    name: String,
    digest: FileDigest,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) enum Part {
    Weights,
    /// These reach the identity through the settings that are read from them.
    Config,
    Generation,
    Tokenizer,
}

impl Manifest {
    /// Blocks, at worst for as long as reading the weights takes.
    pub fn read(checkpoint: &Checkpoint, cache: Option<PathBuf>) -> Result<Self, Error> {
        Self { has_weights: true, ..Self::empty(checkpoint, cache) }.reread()
    }

    /// For a router, which may not have the weights.
    pub fn read_without_weights(checkpoint: &Checkpoint, cache: Option<PathBuf>) -> Result<Self, Error> {
        Self::empty(checkpoint, cache).reread()
    }

    fn empty(Checkpoint { dir, tokenizer_dir, .. }: &Checkpoint, cache: Option<PathBuf>) -> Self {
        Self { dir: dir.clone(), tokenizer_dir: tokenizer_dir.clone(), cache, has_weights: false, files: Vec::new() }
    }

    /// Fails with [`Error::Changed`] if a file has other bytes now, or is new. An untouched one is not read.
    ///
    /// A file that is missing may only be away for a moment, which is another error. If it is one of the tokenizer's
    /// and nothing has changed, it is none at all: whoever needs that file has read it, or will say so.
    pub fn verify(&self) -> Result<(), Error> {
        let now = self.reread()?;
        let gone: Vec<_> = self.files.iter().filter(|entry| now.find(entry.part, &entry.name).is_none()).collect();
        let is_vocabulary = |entry: &Entry| VOCABULARIES.contains(&entry.name.as_str());
        let changed = now.files.iter().find(|entry| match self.find(entry.part, &entry.name) {
            Some(before) => before.sha256 != entry.digest.sha256,
            // A lesser vocabulary shows only because the one in use is away.
            None => !(is_vocabulary(entry) && gone.iter().any(|entry| is_vocabulary(entry))),
        });
        // A folder that cannot be loaded as it is has not yet become another revision.
        let is_needed = |entry: &&&Entry| match changed {
            Some(_) => entry.name == CONFIG_FILE || (is_vocabulary(entry) && !now.files.iter().any(is_vocabulary)),
            None => entry.part != Part::Tokenizer,
        };
        let path = |entry: &Entry| self.path(entry.part, &entry.name);
        match (gone.iter().find(is_needed), changed) {
            (Some(entry), _) => Err(Error::file(&path(entry), "this file was there at the start, and is missing now")),
            (None, Some(entry)) => Err(Error::Changed(path(entry))),
            (None, None) => Ok(()),
        }
    }

    fn find(&self, part: Part, name: &str) -> Option<&FileDigest> {
        self.files.iter().find(|entry| entry.part == part && entry.name == name).map(|entry| &entry.digest)
    }

    fn path(&self, part: Part, name: &str) -> PathBuf {
        if part == Part::Tokenizer { &self.tokenizer_dir } else { &self.dir }.join(name)
    }

    /// Those that may be there.
    fn names(&self) -> Result<Vec<(Part, String)>, Error> {
        let weights = if self.has_weights { Weights::open(&self.dir)?.file_names(&self.dir) } else { Vec::new() };
        let config = [CONFIG_FILE, SIDE_FILES[0].0, SIDE_FILES[1].0, MODELOPT_FILE].map(String::from);
        // An encoder's length may be in a file that the tokenizer has too.
        let side_files =
            families::side_files(&self.dir).into_iter().filter(|name| !TOKENIZER_FILES.contains(&name.as_str()));
        let vocabulary = VOCABULARIES.into_iter().find(|name| self.tokenizer_dir.join(name).exists());
        let tokenizer = vocabulary.into_iter().chain(TOKENIZER_FILES).map(String::from);
        let mut names = vec![(Part::Generation, GENERATION_FILE.to_owned())];
        names.extend(weights.into_iter().map(|name| (Part::Weights, name)));
        names.extend(config.into_iter().chain(side_files).map(|name| (Part::Config, name)));
        names.extend(tokenizer.map(|name| (Part::Tokenizer, name)));
        let settings = json::read(&self.tokenizer_dir.join(TOKENIZER_FILES[0])).ok().flatten().unwrap_or_default();
        if settings.get("chat_template").is_none_or(|it| it.is_null())
            && !self.tokenizer_dir.join(TOKENIZER_FILES[4]).exists()
        {
            names.push((Part::Tokenizer, PROCESSOR_TEMPLATE.into()));
        }
        if pipeline::is_in(&self.dir) {
            names.extend(pipeline::config_files().map(|name| (Part::Config, name)));
            // A router reads CLIP's tokenizer itself, even where a tokenizer service has T5's.
            names.extend(pipeline::tokenizer_files(pipeline::CLIP_TOKENIZER).map(|name| (Part::Generation, name)));
        }
        Ok(names)
    }

    /// The same files as they are now, hashed side by side.
    fn reread(&self) -> Result<Self, Error> {
        let names = self.names()?;
        let threads = std::thread::available_parallelism().map_or(1, usize::from).min(names.len());
        let (queue, found) = (Mutex::new(names), Mutex::new(BTreeMap::new()));
        let next = || queue.lock().expect("no holder panics").pop();
        let work = || {
            while let Some((part, name)) = next() {
                let digest = FileDigest::of(&self.path(part, &name), self.find(part, &name), self.cache.as_deref());
                found.lock().expect("no holder panics").insert((part, name), digest);
            }
        };
        std::thread::scope(|scope| {
            // If a thread cannot be had, the others do its share.
            (1..threads).for_each(|_| _ = std::thread::Builder::new().name("hash".into()).spawn_scoped(scope, work));
            work();
        });
        let mut files = Vec::new();
        for ((part, name), digest) in found.into_inner().expect("no holder panics") {
            match digest {
                Ok(digest) => files.push(Entry { part, name, digest }),
                Err(error) if error.kind() == ErrorKind::NotFound && part != Part::Weights => {}
                Err(error) => return Err(Error::io(&self.path(part, &name))(error)),
            }
        }
        Ok(Self { files, ..self.clone() })
    }

    /// As `sha256sum` prints them, by part and then by name.
    pub(super) fn lines(&self, parts: &[Part]) -> String {
        let entries = self.files.iter().filter(|entry| parts.contains(&entry.part));
        entries.map(|Entry { name, digest, .. }| format!("{}  {name}\n", digest.sha256)).collect()
    }

    /// `shardfleet/digests` in the user's cache.
    pub fn usual_cache() -> Option<PathBuf> {
        let set = |name| std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
        let caches = set("XDG_CACHE_HOME").or_else(|| Some(set("HOME")?.join(".cache")))?;
        Some(caches.join("shardfleet/digests"))
    }
}

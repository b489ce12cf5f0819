//! A value made from files, made again when they change.
//!
//! The files are read when the value is wanted, at most once a second, so an idle server does nothing. Contents are
//! compared, not times, which also follows the swapped symlinks of a Kubernetes secret.

use std::{
    fmt, fs,
    path::PathBuf,
    sync::{Arc, Mutex, PoisonError},
    time::{Duration, Instant},
};

const INTERVAL: Duration = Duration::from_secs(1);

type Contents = Result<Vec<Vec<u8>>, String>;
type Parse<T> = Box<dyn Fn(&[Vec<u8>]) -> Result<T, String> + Send + Sync>;

pub struct Reloading<T> {
    /// Each file, and the flag that named it.
    files: Vec<(&'static str, PathBuf)>,
    parse: Parse<T>,
    latest: Mutex<Latest<T>>,
}

struct Latest<T> {
    checked: Instant,
    contents: Contents,
    value: Arc<T>,
}

impl<T> Reloading<T> {
    pub fn new(
        files: Vec<(&'static str, PathBuf)>,
        parse: impl Fn(&[Vec<u8>]) -> Result<T, String> + Send + Sync + 'static,
    ) -> Result<Self, String> {
        let contents = read(&files)?;
        let latest = Latest { checked: Instant::now(), value: Arc::new(parse(&contents)?), contents: Ok(contents) };
        Ok(Self { files, parse: Box::new(parse), latest: Mutex::new(latest) })
    }

    /// Also reads the files while nobody wants the value, until it is dropped.
    pub(crate) fn watched(self) -> Arc<Self>
    where
        T: Send + Sync + 'static,
    {
        let shared = Arc::new(self);
        let watched = Arc::downgrade(&shared);
        tokio::spawn(async move {
            while watched.upgrade().map(|reloading| reloading.get()).is_some() {
                tokio::time::sleep(INTERVAL).await;
            }
        });
        shared
    }

    /// The last good value: a file that is half written or gone changes nothing.
    pub fn get(&self) -> Arc<T> {
        let mut latest = self.latest.lock().unwrap_or_else(PoisonError::into_inner);
        if latest.checked.elapsed() >= INTERVAL {
            let contents = read(&self.files);
            if contents != latest.contents {
                match contents.as_deref().map_err(String::clone).and_then(&self.parse) {
                    Ok(value) => {
                        latest.value = Arc::new(value);
                        tracing::info!("reloaded {self:?}");
                    }
                    Err(error) => tracing::warn!("keeping the last good {self:?}: {error}"),
                }
            }
            (latest.checked, latest.contents) = (Instant::now(), contents);
        }
        latest.value.clone()
    }
}

/// Only the flags: the contents are secrets.
impl<T> fmt::Debug for Reloading<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.files.iter().map(|(flag, _)| *flag).collect::<Vec<_>>().join(" and "))
    }
}

fn read(files: &[(&'static str, PathBuf)]) -> Contents {
    files
        .iter()
        .map(|(flag, path)| fs::read(path).map_err(|e| format!("cannot read {flag} {}: {e}", path.display())))
        .collect()
}

//! Where the hub and its cache are, read from the environment as huggingface_hub reads it.

use std::{
    ffi::OsString,
    fmt,
    path::{Path, PathBuf},
    time::Duration,
};

use super::tally::DownloadTally;

pub(super) const DEFAULT_ENDPOINT: &str = "https://huggingface.co";
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30);

/// How to reach the hub and where to keep its files.
#[derive(Clone)]
pub struct HubOptions {
    pub(super) cache: PathBuf,
    pub(super) endpoint: String,
    pub(super) token: Option<String>,
    pub(super) offline: bool,
    /// How long the hub may stay silent before a request counts as failed.
    pub(super) timeout: Duration,
    pub(super) tally: DownloadTally,
}

impl HubOptions {
    /// Reads `HF_HOME`, `HF_HUB_CACHE`, `HF_ENDPOINT`, `HF_TOKEN` or the token file, `HF_HUB_OFFLINE` and
    /// `HF_HUB_DOWNLOAD_TIMEOUT`, and their older names.
    pub fn from_env() -> Self {
        Self::from_variables(|name| std::env::var_os(name))
    }

    /// As [`Self::from_env`], with the variables that `lookup` gives.
    pub fn from_variables(lookup: impl Fn(&str) -> Option<OsString>) -> Self {
        // Deployment templates often set a variable to nothing.
        let first = |names: &[&str]| names.iter().find_map(|name| lookup(name).filter(|value| !value.is_empty()));
        let text = |names: &[&str]| first(names).map(|value| value.to_string_lossy().trim().to_owned());
        let user_home = first(&["HOME"]).map(PathBuf::from).or_else(std::env::home_dir).unwrap_or_default();
        let path = |names: &[&str]| {
            let path = PathBuf::from(first(names)?);
            Some(path.strip_prefix("~").map_or_else(|_| path.clone(), |rest| user_home.join(rest)))
        };
        let home = path(&["HF_HOME"]).unwrap_or_else(|| {
            path(&["XDG_CACHE_HOME"]).unwrap_or_else(|| user_home.join(".cache")).join("huggingface")
        });
        let token_file = path(&["HF_TOKEN_PATH"]).unwrap_or_else(|| home.join("token"));
        let token = text(&["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "HF_API_TOKEN"])
            .or_else(|| std::fs::read_to_string(token_file).ok());
        let timeout = text(&["HF_HUB_DOWNLOAD_TIMEOUT"]).and_then(|value| {
            let seconds = value.parse::<u32>().ok().filter(|&seconds| seconds > 0);
            if seconds.is_none() {
                tracing::warn!("ignoring HF_HUB_DOWNLOAD_TIMEOUT={value}, which is not a whole number of seconds");
            }
            Some(Duration::from_secs(seconds?.into()))
        });
        Self {
            cache: path(&["HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"]).unwrap_or_else(|| home.join("hub")),
            endpoint: text(&["HF_ENDPOINT"]).as_deref().unwrap_or(DEFAULT_ENDPOINT).trim_end_matches('/').to_owned(),
            token: token.map(|token| token.trim().to_owned()).filter(|token| !token.is_empty()),
            offline: text(&["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"])
                .is_some_and(|value| ["1", "on", "yes", "true"].contains(&&*value.to_ascii_lowercase())),
            timeout: timeout.unwrap_or(DEFAULT_TIMEOUT),
            tally: DownloadTally::default(),
        }
    }

    pub fn with_cache(self, dir: PathBuf) -> Self {
        Self { cache: dir, ..self }
    }

    /// Has the weights that are downloaded counted in `tally`.
    pub fn with_tally(self, tally: DownloadTally) -> Self {
        Self { tally, ..self }
    }

    pub fn cache(&self) -> &Path {
        &self.cache
    }

    /// The hub's address, without any password in it.
    pub fn endpoint(&self) -> String {
        match self.endpoint.rsplit_once('@') {
            Some((before, host)) => format!("{}://{host}", before.split_once("://").unwrap_or_default().0),
            None => self.endpoint.clone(),
        }
    }

    pub fn is_offline(&self) -> bool {
        self.offline
    }
}

impl fmt::Debug for HubOptions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("HubOptions")
            .field("cache", &self.cache)
            .field("endpoint", &self.endpoint())
            .field("offline", &self.offline)
            .finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn options(variables: &[(&str, &str)]) -> HubOptions {
        let all = [variables, &[("HOME", "/nobody")]].concat();
        HubOptions::from_variables(|name| all.iter().find(|(key, _)| *key == name).map(|(_, value)| value.into()))
    }

    #[test]
    fn the_most_specific_variable_places_the_cache() {
        let variables =
            [("HF_HUB_CACHE", "/a"), ("HUGGINGFACE_HUB_CACHE", "/b"), ("HF_HOME", "~/c"), ("XDG_CACHE_HOME", "/d")];
        let caches = ["/a", "/b", "/nobody/c/hub", "/d/huggingface/hub", "/nobody/.cache/huggingface/hub"];
        for (unset, cache) in caches.into_iter().enumerate() {
            assert_eq!(options(&variables[unset..]).cache(), Path::new(cache));
        }
        assert_eq!(options(&[("HF_HUB_CACHE", ""), ("HF_HOME", "/c")]).cache(), Path::new("/c/hub"));
    }

    #[test]
    fn the_token_comes_from_the_variable_or_the_file_and_never_prints() {
        let home = tempfile::tempdir().unwrap();
        std::fs::write(home.path().join("token"), "filed\n").unwrap();
        let home = ("HF_HOME", home.path().to_str().unwrap());
        assert_eq!(options(&[home]).token.as_deref(), Some("filed"));
        let given = options(&[home, ("HF_TOKEN", "secret"), ("HF_ENDPOINT", "https://me:secret@mirror.test/")]);
        assert_eq!(given.token.as_deref(), Some("secret"));
        assert_eq!(given.endpoint(), "https://mirror.test");
        assert!(!format!("{given:?}").contains("secret"));
    }

    #[test]
    fn offline_takes_the_usual_spellings() {
        for (value, offline) in [("1", true), ("TRUE", true), ("yes", true), ("0", false), ("", false)] {
            assert_eq!(options(&[("HF_HUB_OFFLINE", value)]).is_offline(), offline, "{value}");
        }
    }
}

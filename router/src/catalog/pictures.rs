//! Whether a model takes pictures, and what its operator allows of them.

use std::sync::Arc;

use shardfleet_pictures::Preprocessing;
use tokio::sync::OnceCell;

#[derive(Clone, Default)]
pub enum Pictures {
    #[default]
    NoTower,
    /// Its vision tower is not loaded, for this reason.
    Unused(String),
    Taken(Preprocessing),
}

#[derive(Clone)]
pub struct PictureRules {
    /// In one request.
    pub(crate) most: usize,
    /// The hosts that pictures may be fetched from, and the private networks in which those may lie.
    pub(crate) domains: Arc<[String]>,
    /// It can reach only those.
    pub(crate) client: OnceCell<reqwest::Client>,
}

impl PictureRules {
    pub fn new(most: Option<usize>, domains: &[String]) -> Self {
        Self { most: most.unwrap_or(64), domains: domains.into(), client: OnceCell::new() }
    }
}

impl Default for PictureRules {
    fn default() -> Self {
        Self::new(None, &[])
    }
}

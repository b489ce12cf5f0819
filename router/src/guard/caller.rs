//! Who is calling. It is set around each handler, so that no API has to pass it along.

use std::sync::{Arc, Mutex};

use axum::http::HeaderMap;

tokio::task_local! {
    static CALLER: Caller;
}

/// The default is a caller without a key.
#[derive(Clone, Default)]
pub(crate) struct Caller {
    /// Stands for its key, the same on every router.
    pub owner: u64,
    /// Whether there are other keys that it could crowd out.
    pub has_rivals: bool,
    pub admin: Admin,
    /// Whether the server has a key of any kind.
    pub server_has_keys: bool,
    /// Added to its reply, whatever that is.
    pub reply_headers: Arc<Mutex<HeaderMap>>,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum Admin {
    /// The server has no admin key.
    #[default]
    Off,
    /// It gave no key that the server knows.
    Unknown,
    /// It gave a key for inference.
    Denied,
    Granted,
}

impl Caller {
    pub fn current() -> Self {
        CALLER.try_with(Self::clone).unwrap_or_default()
    }

    pub(super) async fn during<T>(self, handler: impl Future<Output = T>) -> T {
        CALLER.scope(self, handler).await
    }
}

//! Serves HTTP/1, HTTP/2 and gRPC on one port.

use std::{io, time::Duration};

use axum::serve::ListenerExt;
use tokio::net::TcpListener;

use crate::{Router, api};

/// How long the last replies get to reach their clients after a shutdown.
const FLUSH_TIME: Duration = Duration::from_secs(1);

impl Router {
    /// Serves until [`Self::shutdown`]. Call it once.
    pub async fn serve(self, listener: TcpListener) -> io::Result<()> {
        let (routes, health) = api::routes(self.clone());
        // Nagle's algorithm would hold each small token event back until the previous one is acknowledged.
        let listener = listener.tap_io(|stream| {
            if let Err(error) = stream.set_nodelay(true) {
                tracing::debug!(%error, "cannot set TCP_NODELAY");
            }
        });
        let router = self.clone();
        let server =
            axum::serve(listener, routes).with_graceful_shutdown(async move { router.shutdown_requested().await });
        let flushed = async {
            self.shutdown_requested().await;
            tokio::time::sleep(FLUSH_TIME).await;
        };
        tokio::select! {
            biased;
            never = api::keep_health_true(&self, health) => match never {},
            result = server => result,
            () = flushed => Ok(()),
        }
    }
}

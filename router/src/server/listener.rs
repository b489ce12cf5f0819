//! Serves HTTP/1, HTTP/2 and gRPC on one port.

use std::{pin::pin, time::Duration};

use axum::serve::Listener;
use hyper_util::{
    rt::{TokioExecutor, TokioIo, TokioTimer},
    server::conn::auto::Builder,
    service::TowerToHyperService,
};
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::TlsAcceptor;
use tokio_util::{either::Either, sync::CancellationToken, task::TaskTracker};
use tower::ServiceExt;

use crate::guard::Guards;

/// How long the last replies get to reach their clients after a shutdown.
const FLUSH_TIME: Duration = Duration::from_secs(1);
/// How long a used connection may wait for its next request's headers. Load balancers usually allow 60 s, and the side
/// that sends requests must be the one to close.
const KEEP_ALIVE: Duration = Duration::from_secs(120);

/// Serves `routes` until `shutdown` is cancelled, and then lets the last replies out.
pub(super) async fn serve(
    mut listener: TcpListener,
    routes: axum::Router,
    guards: &Guards,
    shutdown: &CancellationToken,
) {
    let connections = TaskTracker::new();
    let accept = async {
        loop {
            // This waits out errors such as too many open files.
            let (stream, _) = Listener::accept(&mut listener).await;
            let connection = Connection { shutdown: shutdown.clone(), routes: routes.clone(), tls: guards.tls.clone() };
            connections.spawn(connection.serve(stream, guards.read_timeout.unwrap_or(KEEP_ALIVE)));
        }
    };
    tokio::select! {
        biased;
        () = shutdown.cancelled() => {}
        () = accept => {}
    }
    drop(listener);
    connections.close();
    _ = tokio::time::timeout(FLUSH_TIME, connections.wait()).await;
}

struct Connection {
    shutdown: CancellationToken,
    routes: axum::Router,
    tls: Option<TlsAcceptor>,
}

impl Connection {
    /// Closes a connection that has not finished its handshake and first headers in `patience`.
    async fn serve(self, stream: TcpStream, patience: Duration) {
        let asked = CancellationToken::new();
        tokio::select! {
            Err(_) = tokio::time::timeout(patience, asked.cancelled()) => tracing::debug!("closed a silent connection"),
            ended = self.converse(stream, asked.clone()) => if let Err(error) = ended {
                tracing::debug!(%error, "a connection failed");
            },
        }
    }

    async fn converse(self, stream: TcpStream, asked: CancellationToken) -> Result<(), tower::BoxError> {
        // Nagle's algorithm would hold each small token event back until the previous one is acknowledged.
        stream.set_nodelay(true)?;
        let stream = match &self.tls {
            Some(tls) => Either::Left(Box::new(Box::pin(tls.accept(stream)).await?)),
            None => Either::Right(stream),
        };
        let service = TowerToHyperService::new(self.routes.map_request(move |request| {
            asked.cancel();
            request
        }));
        let mut builder = Builder::new(TokioExecutor::new());
        builder.http1().timer(TokioTimer::new()).header_read_timeout(KEEP_ALIVE);
        // A token's event is so small that copying it costs less than a vectored write.
        builder.http1().writev(false);
        builder.http2().timer(TokioTimer::new()).keep_alive_interval(KEEP_ALIVE);
        let mut connection = pin!(builder.serve_connection(TokioIo::new(stream), service));
        tokio::select! {
            ended = &mut connection => return ended,
            () = self.shutdown.cancelled() => connection.as_mut().graceful_shutdown(),
        }
        connection.await
    }
}

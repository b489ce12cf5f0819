//! Accepts TCP connections, and passes on only those whose peer agrees with this process about TLS.
//!
//! Each handshake is a task of its own, so a peer that stalls holds up nobody.

use std::{collections::VecDeque, convert::Infallible, io, net::IpAddr, time::Duration};

use hyper::{server::conn::http2, service::service_fn};
use hyper_util::rt::{TokioExecutor, TokioIo};
use shardfleet_tls::{HandshakeError, MutualTls, PEER_HAS_NO_TLS};
use tokio::{
    io::AsyncWriteExt,
    net::{TcpListener, TcpStream},
    sync::mpsc,
    task::{AbortHandle, JoinSet},
    time::{sleep, timeout},
};
use tonic::Status;

use super::{refusals, stream::Stream};

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// Past this many, the oldest is closed. A real peer's takes milliseconds, so that one has stalled.
const MAX_HANDSHAKES: usize = 256;
/// After an error such as too many open files, which an immediate retry would meet again.
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);
/// The first byte of every TLS connection. HTTP/2 starts with a letter.
const TLS_HANDSHAKE: u8 = 0x16;
/// How an HTTP/2 server opens.
const EMPTY_SETTINGS: [u8; 9] = [0, 0, 0, 4, 0, 0, 0, 0, 0];

const PEER_HAS_TLS: &str =
    "it speaks TLS, and this process does not: give this one --cluster-cert, --cluster-key and --cluster-ca";
/// What a caller in plain text is told.
const TLS_NEEDED: &str =
    "it needs TLS, and was called in plain text: give the caller --cluster-cert, --cluster-key and --cluster-ca";

pub(super) async fn run(listener: TcpListener, tls: Option<MutualTls>, accepted: mpsc::Sender<Stream>) -> Infallible {
    // The set ends its tasks when the listener goes, and the queue knows their order.
    let (mut tasks, mut open) = (JoinSet::new(), VecDeque::<AbortHandle>::new());
    loop {
        let Ok((socket, peer)) = listener.accept().await else {
            sleep(ACCEPT_PAUSE).await;
            continue;
        };
        while tasks.try_join_next().is_some() {}
        open.retain(|task| !task.is_finished());
        if open.len() == MAX_HANDSHAKES
            && let Some(oldest) = open.pop_front()
        {
            oldest.abort();
        }
        let (tls, accepted) = (tls.clone(), accepted.clone());
        open.push_back(tasks.spawn(async move {
            match timeout(HANDSHAKE_TIMEOUT, handshake(socket, peer.ip(), tls)).await {
                Ok(Ok(Some(stream))) => _ = accepted.send(stream).await,
                Ok(Ok(None)) => {}
                Ok(Err(error)) => tracing::debug!(%peer, %error, "a connection ended in its handshake"),
                Err(_) => tracing::debug!(%peer, "closed a connection that had not finished its handshake"),
            }
        }));
    }
}

/// Gives no stream for a peer that is refused. Both logs then have the reason.
async fn handshake(mut socket: TcpStream, peer: IpAddr, tls: Option<MutualTls>) -> io::Result<Option<Stream>> {
    let log = |cause: &str| refusals::log("cannot accept a peer", peer, cause);
    socket.set_nodelay(true)?;
    let mut first = [0];
    if socket.peek(&mut first).await? == 0 {
        return Err(io::ErrorKind::UnexpectedEof.into());
    }
    match (tls, first == [TLS_HANDSHAKE]) {
        (None, false) => return Ok(Some(Stream::new(socket))),
        (Some(tls), true) => match tls.accept(socket).await {
            Ok(stream) => return Ok(Some(Stream::new(stream))),
            Err(HandshakeError::Refused(cause)) => log(&cause),
            Err(HandshakeError::Broken(error)) => return Err(error),
        },
        (Some(_), false) => {
            log(PEER_HAS_NO_TLS);
            refuse_calls(socket).await;
        }
        (None, true) => {
            log(PEER_HAS_TLS);
            // A bare close would look like a restart. Bytes that are not TLS tell the caller what it has reached.
            socket.write_all(&EMPTY_SETTINGS).await?;
            tokio::io::copy(&mut socket, &mut tokio::io::sink()).await?;
        }
    }
    Ok(None)
}

/// Answers in gRPC, which even a caller that knows nothing of TLS can show. No route is within its reach.
async fn refuse_calls(socket: TcpStream) {
    let refuse = service_fn(|_| async {
        Ok::<_, Infallible>(Status::unauthenticated(TLS_NEEDED).into_http::<tonic::body::Body>())
    });
    _ = http2::Builder::new(TokioExecutor::new()).serve_connection(TokioIo::new(socket), refuse).await;
}

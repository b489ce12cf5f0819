//! Opens TCP connections with mutual TLS.

use std::{io, time::Duration};

use hyper_util::{client::legacy::connect::HttpConnector, rt::TokioIo};
use shardfleet_tls::{HandshakeError, MutualTls};
use tonic::transport::Uri;
use tower::{BoxError, ServiceExt, service_fn, util::BoxService};

use super::{TLS_REFUSAL, refusals, stream::Stream};

pub(super) fn connector(tls: &MutualTls, timeout: Duration) -> BoxService<Uri, TokioIo<Stream>, BoxError> {
    let tls = tls.clone();
    BoxService::new(service_fn(move |uri| dial(tls.clone(), uri, timeout)))
}

async fn dial(tls: MutualTls, uri: Uri, timeout: Duration) -> Result<TokioIo<Stream>, BoxError> {
    let peer = uri.authority().map(ToString::to_string).unwrap_or_default();
    let mut tcp = HttpConnector::new();
    tcp.set_nodelay(true);
    // The name's addresses share this, so a dead one leaves time for the next.
    tcp.set_connect_timeout(Some(timeout));
    match tls.connect(tcp.oneshot(uri).await?.into_inner()).await {
        Ok(stream) => Ok(TokioIo::new(Stream::new(stream))),
        Err(HandshakeError::Refused(cause)) => {
            refusals::log("cannot connect to a peer", peer, &cause);
            Err(format!("{TLS_REFUSAL}{cause}").into())
        }
        Err(HandshakeError::Broken(error)) if error.kind() == io::ErrorKind::UnexpectedEof => {
            Err("it closed the connection during the TLS handshake".into())
        }
        Err(HandshakeError::Broken(error)) => Err(error.into()),
    }
}

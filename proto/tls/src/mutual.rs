//! Mutual TLS between services. Every handshake takes the latest good files, and open connections are left alone.

use std::{io, path::PathBuf, sync::Arc, time::Duration};

use rustls::{
    CertificateError, ClientConfig, Error, ServerConfig,
    client::Resumption,
    pki_types::{CertificateDer, DnsName, ServerName, UnixTime},
    sign::{CertifiedKey, SingleCertAndKey},
    version::TLS13,
};
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt},
    net::TcpStream,
};
use tokio_rustls::{TlsAcceptor, TlsConnector, TlsStream};

use crate::{
    pem,
    refusal::{HandshakeError, certificate_fault},
    reload::Reloading,
    verifier::Verifier,
};

const CERTIFICATE: &str = "--cluster-cert";
const KEY: &str = "--cluster-key";
const CA: &str = "--cluster-ca";
/// How long a refused peer gets to read the alert and hang up.
const CLOSING_TIME: Duration = Duration::from_secs(1);

/// The three files are PEM.
pub struct MutualTlsOptions {
    pub certificate: PathBuf,
    pub key: PathBuf,
    pub ca: PathBuf,
    /// A DNS name that every certificate must have.
    pub peer_name: Option<String>,
}

#[derive(Clone, Debug)]
pub struct MutualTls(Arc<Reloading<Sides>>);

struct Sides {
    acceptor: TlsAcceptor,
    connector: TlsConnector,
}

impl MutualTls {
    /// Reads the files now, so that a fault in one stops the start. Call it inside a Tokio runtime.
    pub fn load(MutualTlsOptions { certificate, key, ca, peer_name }: MutualTlsOptions) -> Result<Self, String> {
        let name = peer_name.map(|name| match DnsName::try_from(name.as_str()) {
            Ok(parsed) => Ok(ServerName::DnsName(parsed.to_owned())),
            Err(_) => Err(format!("--cluster-peer-name {name:?} is not a DNS name: give one such as fleet.internal")),
        });
        let name = name.transpose()?;
        let sides = Reloading::new(vec![(CERTIFICATE, certificate), (KEY, key), (CA, ca)], move |files| {
            let identity = pem::identity((CERTIFICATE, &files[0]), (KEY, &files[1]))?;
            let verifier = Verifier::new(pem::certificates((CA, &files[2]))?, name.clone())
                .map_err(|error| format!("{CA} holds a certificate that cannot be read ({error})"))?;
            check_own(&identity.cert, &verifier)?;
            Sides::new(identity, verifier).map_err(|error| error.to_string())
        })?;
        // Weeks may pass between handshakes, which is too late to hear of a bad file.
        Ok(Self(sides.watched()))
    }

    /// The caller sets the time limit.
    pub async fn accept(&self, socket: TcpStream) -> Result<TlsStream<TcpStream>, HandshakeError> {
        match self.0.get().acceptor.accept(socket).into_fallible().await {
            Ok(stream) => Ok(stream.into()),
            Err((error, socket)) => {
                close_gently(socket).await;
                Err(error.into())
            }
        }
    }

    /// Returns once the peer has accepted this side too. The caller sets the time limit.
    pub async fn connect(&self, socket: TcpStream) -> Result<TlsStream<TcpStream>, HandshakeError> {
        let dialled = socket.peer_addr()?.ip().into();
        let mut stream = self.0.get().connector.connect(dialled, socket).await?;
        // In TLS 1.3 the caller is done before its certificate is checked. What comes next is the verdict: an alert, or
        // the settings with which an HTTP/2 server opens.
        if stream.fill_buf().await?.is_empty() {
            return Err(HandshakeError::Broken(io::ErrorKind::UnexpectedEof.into()));
        }
        Ok(stream.into())
    }
}

impl Sides {
    /// Sessions are never resumed, since that would skip the check of the certificate.
    fn new(identity: CertifiedKey, verifier: Verifier) -> Result<Self, Error> {
        let (identity, verifier) = (Arc::new(SingleCertAndKey::from(identity)), Arc::new(verifier));
        let mut server = ServerConfig::builder_with_provider(pem::provider())
            .with_protocol_versions(&[&TLS13])?
            .with_client_cert_verifier(verifier.clone())
            .with_cert_resolver(identity.clone());
        server.alpn_protocols = vec![b"h2".into()];
        server.send_tls13_tickets = 0;
        let mut client = ClientConfig::builder_with_provider(pem::provider())
            .with_protocol_versions(&[&TLS13])?
            .dangerous()
            .with_custom_certificate_verifier(verifier)
            .with_client_cert_resolver(identity);
        client.alpn_protocols = vec![b"h2".into()];
        client.resumption = Resumption::disabled();
        Ok(Self { acceptor: Arc::new(server).into(), connector: Arc::new(client).into() })
    }
}

/// Refuses a certificate that the peers would refuse, so that it never replaces one that works.
fn check_own(chain: &[CertificateDer], verifier: &Verifier) -> Result<(), String> {
    let check = |time| verifier.check_own(&chain[0], &chain[1..], time);
    let outcome = match check(UnixTime::now()) {
        // The issuer's clock may be a little ahead, and files that were refused are not tried again.
        Err(Error::InvalidCertificate(CertificateError::NotValidYetContext { not_before, .. })) => {
            tracing::warn!("{CERTIFICATE} is not valid yet, and peers refuse it until it is: check this host's clock");
            check(not_before)
        }
        outcome => outcome,
    };
    outcome.map_err(|error| match error {
        Error::InvalidCertificate(fault) => format!("{CERTIFICATE} {}", certificate_fault(&fault)),
        _ => format!("{CERTIFICATE} is not usable ({error})"),
    })
}

/// Closing a socket with unread bytes resets it, and the peer may then miss the alert that says why.
async fn close_gently(mut socket: TcpStream) {
    let drain = async {
        socket.shutdown().await?;
        tokio::io::copy(&mut socket, &mut tokio::io::sink()).await
    };
    _ = tokio::time::timeout(CLOSING_TIME, drain).await;
}

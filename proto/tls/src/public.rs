//! The public port's TLS. Each handshake takes the certificate afresh, so renewing it disturbs no open connection.

use std::{path::PathBuf, sync::Arc};

use rustls::{
    ServerConfig,
    server::{ClientHello, ResolvesServerCert},
    sign::CertifiedKey,
};
use tokio_rustls::TlsAcceptor;

use crate::{pem, reload::Reloading};

const CERTIFICATE: &str = "--tls-cert";
const KEY: &str = "--tls-key";

pub fn public_acceptor(certificate: PathBuf, key: PathBuf) -> Result<TlsAcceptor, String> {
    let identity = Reloading::new(vec![(CERTIFICATE, certificate), (KEY, key)], |files| {
        pem::identity((CERTIFICATE, &files[0]), (KEY, &files[1]))
    })?;
    let config = ServerConfig::builder_with_provider(pem::provider()).with_safe_default_protocol_versions();
    let mut config = config.map_err(|e| e.to_string())?.with_no_client_auth().with_cert_resolver(Arc::new(identity));
    config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
    Ok(Arc::new(config).into())
}

impl ResolvesServerCert for Reloading<CertifiedKey> {
    fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        Some(self.get())
    }
}

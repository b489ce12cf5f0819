//! TLS, with a certificate that each handshake takes afresh, so that renewing it disturbs no open connection.

use std::{path::PathBuf, sync::Arc};

use rustls::{
    ServerConfig,
    crypto::CryptoProvider,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    server::{ClientHello, ResolvesServerCert},
    sign::CertifiedKey,
};
use tokio_rustls::TlsAcceptor;

use super::reload::Reloading;

#[allow(deprecated, reason = "the provider with post-quantum key exchange needs a large C build")]
fn provider() -> CryptoProvider {
    rustls::crypto::ring::default_provider()
}

pub(super) fn acceptor(certificate: PathBuf, key: PathBuf) -> Result<TlsAcceptor, String> {
    let identity =
        Reloading::new(vec![("--tls-cert", certificate), ("--tls-key", key)], |pem| identity(&pem[0], &pem[1]))?;
    let config = ServerConfig::builder_with_provider(Arc::new(provider())).with_safe_default_protocol_versions();
    let mut config = config.map_err(|e| e.to_string())?.with_no_client_auth().with_cert_resolver(Arc::new(identity));
    config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
    Ok(Arc::new(config).into())
}

impl ResolvesServerCert for Reloading<CertifiedKey> {
    fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        Some(self.get())
    }
}

fn identity(certificate: &[u8], key: &[u8]) -> Result<CertifiedKey, String> {
    let [certificate, key] = [certificate, key].map(|pem| pem.strip_prefix("\u{feff}".as_bytes()).unwrap_or(pem));
    let chain: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(certificate).collect();
    let chain = chain.ok().filter(|chain| !chain.is_empty()).ok_or("--tls-cert holds no PEM certificate")?;
    let key = PrivateKeyDer::from_pem_slice(key).map_err(|_| "--tls-key holds no unencrypted PEM private key")?;
    CertifiedKey::from_der(chain, key, &provider())
        .map_err(|e| format!("--tls-key is not a usable key for the first certificate of --tls-cert ({e})"))
}

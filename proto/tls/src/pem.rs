//! Certificates and keys from PEM files. Each file comes with the flag that named it, for the errors.

use std::sync::Arc;

use rustls::{
    Error,
    crypto::CryptoProvider,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    sign::CertifiedKey,
};

type File<'a> = (&'a str, &'a [u8]);

#[allow(deprecated, reason = "the provider with post-quantum key exchange needs a large C build")]
pub(crate) fn provider() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

pub(crate) fn certificates((flag, pem): File) -> Result<Vec<CertificateDer<'static>>, String> {
    match CertificateDer::pem_slice_iter(without_bom(pem)).collect::<Result<Vec<_>, _>>() {
        Ok(found) if found.is_empty() => Err(format!("{flag} holds no PEM certificate")),
        Ok(found) => Ok(found),
        Err(_) => Err(format!("{flag} holds a PEM certificate that is cut short or damaged")),
    }
}

/// A certificate chain, with the key of its first certificate.
pub(crate) fn identity(chain: File, (key_flag, key): File) -> Result<CertifiedKey, String> {
    let (chain_flag, chain) = (chain.0, certificates(chain)?);
    let key = PrivateKeyDer::from_pem_slice(without_bom(key))
        .map_err(|_| format!("{key_flag} holds no unencrypted PEM private key"))?;
    CertifiedKey::from_der(chain, key, &provider()).map_err(|error| match error {
        // `openssl x509 -req` writes version 1 unless it is given an extension.
        Error::InvalidCertificate(cause) => format!(
            "{chain_flag} does not start with an X.509 version 3 certificate ({cause}): issue one with a subjectAltName"
        ),
        _ => format!("{key_flag} is not a usable key for the first certificate of {chain_flag} ({error})"),
    })
}

fn without_bom(pem: &[u8]) -> &[u8] {
    pem.strip_prefix("\u{feff}".as_bytes()).unwrap_or(pem)
}

//! Who belongs to the cluster. The rule is the same for the side that calls and the side that answers.
//!
//! The address that was dialled is not part of it: pods get theirs after their certificate was issued, and share it.

use std::sync::Arc;

use rustls::{
    DigitallySignedStruct, DistinguishedName, Error, RootCertStore, SignatureScheme,
    client::{
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
        verify_server_cert_signed_by_trust_anchor, verify_server_name,
    },
    crypto::{WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature},
    pki_types::{CertificateDer, ServerName, UnixTime},
    server::{
        ParsedCertificate, WebPkiClientVerifier,
        danger::{ClientCertVerified, ClientCertVerifier},
    },
};

use crate::pem::provider;

/// Accepts a certificate that one of the CAs has signed, and that has `name` if there is one.
#[derive(Debug)]
pub(crate) struct Verifier {
    authorities: Arc<RootCertStore>,
    of_clients: Arc<dyn ClientCertVerifier>,
    name: Option<ServerName<'static>>,
    algorithms: WebPkiSupportedAlgorithms,
}

impl Verifier {
    pub fn new(certificates: Vec<CertificateDer>, name: Option<ServerName<'static>>) -> Result<Self, Error> {
        let mut authorities = RootCertStore::empty();
        certificates.into_iter().try_for_each(|certificate| authorities.add(certificate))?;
        let authorities = Arc::new(authorities);
        let of_clients = WebPkiClientVerifier::builder_with_provider(authorities.clone(), provider()).build();
        let of_clients = of_clients.map_err(|error| Error::General(error.to_string()))?;
        Ok(Self { authorities, of_clients, name, algorithms: provider().signature_verification_algorithms })
    }

    /// Whether a peer with the same files would accept this chain, on either side of a connection.
    pub fn check_own(&self, own: &CertificateDer, issuers: &[CertificateDer], now: UnixTime) -> Result<(), Error> {
        self.check_server(own, issuers, now)?;
        self.verify_client_cert(own, issuers, now).map(drop)
    }

    fn check_server(&self, peer: &CertificateDer, issuers: &[CertificateDer], now: UnixTime) -> Result<(), Error> {
        let parsed = ParsedCertificate::try_from(peer)?;
        verify_server_cert_signed_by_trust_anchor(&parsed, &self.authorities, issuers, now, self.algorithms.all)?;
        self.check_name(peer)
    }

    fn check_name(&self, peer: &CertificateDer) -> Result<(), Error> {
        self.name.as_ref().map_or(Ok(()), |name| verify_server_name(&ParsedCertificate::try_from(peer)?, name))
    }
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        peer: &CertificateDer<'_>,
        issuers: &[CertificateDer<'_>],
        _dialled: &ServerName<'_>,
        _ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        self.check_server(peer, issuers, now).map(|()| ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        peer: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls12_signature(message, peer, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        peer: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls13_signature(message, peer, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}

impl ClientCertVerifier for Verifier {
    /// With no hints a caller sends whatever certificate it has, so the log can say what is wrong with it.
    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        peer: &CertificateDer<'_>,
        issuers: &[CertificateDer<'_>],
        now: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        let verified = self.of_clients.verify_client_cert(peer, issuers, now)?;
        self.check_name(peer).map(|()| verified)
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        peer: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.of_clients.verify_tls12_signature(message, peer, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        peer: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.of_clients.verify_tls13_signature(message, peer, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.of_clients.supported_verify_schemes()
    }
}

//! Why a handshake failed, in words that name the fix.
//!
//! One side finds the fault and the other gets only an alert, so each fault is worded twice. The words hold no times
//! and nothing that the peer sent, so a retry gives the same text.

use std::io;

use rustls::{AlertDescription as Alert, CertificateError, Error, InvalidMessage};

pub const PEER_HAS_NO_TLS: &str =
    "it speaks plain text, and this process needs TLS: give it --cluster-cert, --cluster-key and --cluster-ca";

#[derive(Debug)]
pub enum HandshakeError {
    /// One side will not have the other, until someone changes a flag or a file.
    Refused(String),
    /// The connection broke, as when a peer restarts or a probe only opens the port.
    Broken(io::Error),
}

impl From<io::Error> for HandshakeError {
    fn from(error: io::Error) -> Self {
        let cause = error.get_ref().and_then(|inner| inner.downcast_ref()).map(explain);
        cause.map_or(Self::Broken(error), Self::Refused)
    }
}

fn explain(error: &Error) -> String {
    match error {
        Error::InvalidCertificate(fault) => format!("its certificate {}", certificate_fault(fault)),
        Error::NoCertificatesPresented => {
            "it has no certificate: give it --cluster-cert, --cluster-key and --cluster-ca".into()
        }
        Error::AlertReceived(alert) => alert_meaning(*alert),
        Error::InvalidMessage(InvalidMessage::InvalidContentType) => PEER_HAS_NO_TLS.into(),
        _ => format!("the handshake failed ({error}): a peer must speak TLS 1.3 and HTTP/2"),
    }
}

/// The rest of a sentence that starts with the certificate.
pub(crate) fn certificate_fault(fault: &CertificateError) -> String {
    use CertificateError::*;
    match fault {
        // The second is another CA that has the same name.
        UnknownIssuer | BadSignature => {
            "is not signed by a CA in --cluster-ca: issue it from one, or add its CA to that file on every service"
                .into()
        }
        Expired | ExpiredContext { .. } => "has expired: renew it, or check this host's clock".into(),
        NotValidYet | NotValidYetContext { .. } => "is not valid yet: check the hosts' clocks".into(),
        NotValidForName | NotValidForNameContext { .. } => {
            "lacks the name in --cluster-peer-name: issue it with that name as a subjectAltName".into()
        }
        InvalidPurpose | InvalidPurposeContext { .. } => {
            "does not allow this use: issue it with the extended key usages serverAuth and clientAuth".into()
        }
        _ => format!("is not usable ({fault}): issue an X.509 version 3 certificate that is not itself a CA"),
    }
}

fn alert_meaning(alert: Alert) -> String {
    let verdict = match alert {
        Alert::UnknownCA | Alert::DecryptError => {
            "is not signed by a CA in its --cluster-ca: add the CA there, or issue --cluster-cert from one that it has"
        }
        Alert::CertificateExpired => {
            "has expired or is not valid yet: renew --cluster-cert, or check the hosts' clocks"
        }
        Alert::BadCertificate => {
            "is bad, as when it lacks the name in the peer's --cluster-peer-name: issue --cluster-cert with that name"
        }
        _ => return format!("it ended the handshake with the alert {alert:?}: its own log says why"),
    };
    format!("it says that this process's certificate {verdict}")
}

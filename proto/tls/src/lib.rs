//! TLS from files that may change while the process runs: on the public port, and mutually between services.

mod mutual;
mod pem;
mod public;
mod refusal;
mod reload;
mod verifier;

pub use mutual::{MutualTls, MutualTlsOptions};
pub use public::public_acceptor;
pub use refusal::{HandshakeError, PEER_HAS_NO_TLS};
pub use reload::Reloading;

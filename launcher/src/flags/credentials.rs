//! The flags by which routers, shards and tokenizers know one another.

use std::path::PathBuf;

use anyhow::Result;
use clap::Args;
use shardfleet_proto::transport::Credentials;

#[derive(Args)]
pub struct CredentialArgs {
    /// The secret that routers, shards and tokenizers share; needed for TCP off loopback
    #[arg(long, env = "SHARDFLEET_CLUSTER_TOKEN", hide_env_values = true, value_name = "SECRET")]
    cluster_token: Option<String>,
    /// A PEM certificate chain, for mutual TLS between routers, shards and tokenizers; read again when it changes
    #[arg(long, env = "SHARDFLEET_CLUSTER_CERT", requires_all = ["cluster_key", "cluster_ca"], value_name = "FILE")]
    cluster_cert: Option<PathBuf>,
    /// The PEM private key of --cluster-cert
    #[arg(long, env = "SHARDFLEET_CLUSTER_KEY", requires = "cluster_cert", value_name = "FILE")]
    cluster_key: Option<PathBuf>,
    /// The PEM certificates of the CAs that sign every service's --cluster-cert
    #[arg(long, env = "SHARDFLEET_CLUSTER_CA", requires = "cluster_cert", value_name = "FILE")]
    cluster_ca: Option<PathBuf>,
    /// A DNS name that every service's certificate must have, for a CA that signs for others too [default: any name]
    #[arg(long, env = "SHARDFLEET_CLUSTER_PEER_NAME", requires = "cluster_cert", value_name = "NAME")]
    cluster_peer_name: Option<String>,
}

impl CredentialArgs {
    /// The token is parsed here and not by clap, whose errors repeat the value.
    pub fn load(&self) -> Result<Credentials> {
        let plain = Credentials::new(self.cluster_token.as_deref().map(str::parse).transpose()?);
        let (Some(certificate), Some(key), Some(ca)) = (&self.cluster_cert, &self.cluster_key, &self.cluster_ca) else {
            return Ok(plain);
        };
        let credentials =
            plain.with_tls(certificate.clone(), key.clone(), ca.clone(), self.cluster_peer_name.clone())?;
        tracing::info!("TCP between services uses mutual TLS");
        Ok(credentials)
    }
}

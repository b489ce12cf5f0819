//! The flags of a process that listens: its address, and how long it may drain.

use std::{
    env,
    net::{IpAddr, Ipv4Addr, SocketAddr},
    time::Duration,
};

use anyhow::{Result, bail};
use clap::Args;
use serde::{Deserialize, Serialize};

use super::parse::seconds;

const DEFAULT_PORT: u16 = 3000;

#[derive(Args)]
#[command(next_help_heading = "Address")]
pub struct AddressArgs {
    /// The IP address for HTTP and gRPC; 0.0.0.0 opens it to other hosts [default: 127.0.0.1] [env: HOSTNAME]
    #[arg(long, visible_alias = "host", value_parser = ip_address)]
    hostname: Option<IpAddr>,
    /// The port for HTTP and gRPC; 0 picks a free one [default: 3000] [env: PORT]
    #[arg(long, short)]
    port: Option<u16>,
}

impl AddressArgs {
    /// Containers set both variables for their own ends, so neither is simply trusted.
    pub fn socket_address(&self) -> Result<SocketAddr> {
        let inherited = || env::var("HOSTNAME").ok()?.parse().ok();
        let ip = self.hostname.or_else(inherited).unwrap_or(Ipv4Addr::LOCALHOST.into());
        let port = match (self.port, env::var("PORT")) {
            (Some(port), _) => port,
            (None, Ok(link)) if link.contains("://") => {
                tracing::warn!("ignoring PORT={link}, which is a service link and not a port; using {DEFAULT_PORT}");
                DEFAULT_PORT
            }
            (None, Ok(port)) if !port.is_empty() => match port.trim().parse() {
                Ok(port) => port,
                Err(_) => bail!("PORT is {port:?}: set it, or --port, to a number from 0 to 65535"),
            },
            (None, _) => DEFAULT_PORT,
        };
        Ok(SocketAddr::new(ip, port))
    }
}

#[derive(Args, Clone, Serialize, Deserialize)]
pub struct GraceArgs {
    /// How long open requests may go on after SIGTERM
    #[arg(long, env = "GRACEFUL_TERMINATION_TIMEOUT", alias = "shutdown-timeout", default_value = "90", value_parser = seconds, value_name = "SECONDS")]
    pub graceful_termination_timeout: Duration,
}

fn ip_address(text: &str) -> Result<IpAddr, String> {
    let text = if text == "localhost" { "127.0.0.1" } else { text.trim_start_matches('[').trim_end_matches(']') };
    text.parse().map_err(|_| "give an IP address, such as 127.0.0.1, ::1 or 0.0.0.0".to_owned())
}

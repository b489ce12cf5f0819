//! Fetches a picture from a host that the operator has listed.
//!
//! The URL that is checked is the one that is used, and so is the address. No proxy or credential takes part.

use std::{
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use bytes::Bytes;
use ipnet::IpNet;
use reqwest::{
    Client, Url,
    dns::{Addrs, Name, Resolve, Resolving},
    header::LOCATION,
};
use shardfleet_proto::transport::root_cause;
use tokio::sync::OnceCell;

use crate::{catalog::PictureRules, error::Error, memory::Reservation, validate::excerpt};

/// For one picture, with its redirects.
const TIMEOUT: Duration = Duration::from_secs(10);
const MAX_REDIRECTS: usize = 5;
const MAX_URL_BYTES: usize = 16 << 10;
/// Addresses that are not on the internet. The rest of IPv6 outside 2000::/3 is none either.
const PRIVATE: [&str; 12] = [
    "0.0.0.0/8",
    "10.0.0.0/8",
    "100.64.0.0/10",
    "127.0.0.0/8",
    "169.254.0.0/16",
    "172.16.0.0/12",
    "192.0.0.0/24",
    "192.168.0.0/16",
    "198.18.0.0/15",
    "224.0.0.0/3",
    "2001::/23",
    "2002::/16",
];

pub(super) async fn fetch(
    rules: &PictureRules,
    (field, url): (&str, &str),
    most_bytes: usize,
    memory: &Reservation,
) -> Result<Bytes, Error> {
    let invalid = |problem: String| Error::invalid(field, problem);
    let failed = |error: reqwest::Error| invalid(format!("cannot be fetched: {}", root_cause(&error.without_url())));
    let download = async {
        let (hosts, mut url) =
            (Hosts(rules.domains.clone()), (url.len() <= MAX_URL_BYTES).then(|| url.parse().ok()).flatten());
        for hop in 0..=MAX_REDIRECTS {
            let target = hosts.check(url).map_err(|problem| match hop {
                0 => invalid(format!("is {problem}")),
                _ => invalid(format!("redirects to what is {problem}")),
            })?;
            let mut response = hosts.client(&rules.client).await?.get(target.clone()).send().await.map_err(failed)?;
            let status = response.status();
            if let Some(location) = response.headers().get(LOCATION).filter(|_| status.is_redirection()) {
                url = target.join(&String::from_utf8_lossy(location.as_bytes())).ok();
                continue;
            }
            if !status.is_success() {
                return Err(invalid(format!("cannot be fetched: its host answered {status}")));
            }
            let (announced, mut file) = (response.content_length().unwrap_or(0) as usize, Vec::new());
            while announced.max(file.len()) <= most_bytes {
                let Some(chunk) = response.chunk().await.map_err(failed)? else { return Ok(file.into()) };
                memory.try_grow(chunk.len())?;
                file.extend_from_slice(&chunk);
            }
            return Err(invalid(format!(
                "is over the limit of {most_bytes} bytes: scale it down, or raise --payload-limit"
            )));
        }
        Err(invalid(format!("redirects more than {MAX_REDIRECTS} times")))
    };
    let late = |_| Err(invalid(format!("was not fetched within {TIMEOUT:?}: send it as a data URL")));
    tokio::time::timeout(TIMEOUT, download).await.unwrap_or_else(late)
}

/// The entries of --allowed-media-domains: names, addresses, and private networks in which those names may lie.
#[derive(Clone)]
struct Hosts(Arc<[String]>);

impl Hosts {
    /// An error completes "it is ...".
    fn check(&self, url: Option<Url>) -> Result<Url, String> {
        let Some(url) = url.filter(|url| matches!(url.scheme(), "http" | "https")) else {
            return Err(
                "not a data, http or https URL: send \"data:image/png;base64,\" and then the file in base64".into()
            );
        };
        let host = url.host_str().unwrap_or_default();
        let is_same = |entry: &String| bare(entry).eq_ignore_ascii_case(bare(host));
        if !self.0.iter().any(is_same) {
            let fix = "send the picture as a data URL, or start the server with that host in --allowed-media-domains";
            Err(format!("on the host {:?}, which this server may not fetch from: {fix}", excerpt(host)))
        } else if !url.username().is_empty() || url.password().is_some() {
            Err("a URL with a user or a password, which this server never sends: use a signed URL".into())
        } else {
            Ok(url)
        }
    }

    fn may_reach(&self, address: IpAddr) -> bool {
        let address = address.to_canonical();
        let is_in = |entry: &str| entry.parse().is_ok_and(|network: IpNet| network.contains(&address));
        let is_public = (address.is_ipv4() || is_in("2000::/3")) && !PRIVATE.into_iter().any(is_in);
        is_public || self.0.iter().any(|entry| is_in(entry) || bare(entry).parse() == Ok(address))
    }

    /// It is made at the first use, since it reads the machine's certificates.
    async fn client<'a>(&self, cell: &'a OnceCell<Client>) -> Result<&'a Client, Error> {
        let build = async || {
            // It fails only if a provider is installed already.
            #[allow(deprecated, reason = "the provider with post-quantum key exchange needs a large C build")]
            let _ = rustls::crypto::ring::default_provider().install_default();
            let builder = Client::builder().user_agent(concat!("shardfleet/", env!("CARGO_PKG_VERSION")));
            builder.no_proxy().redirect(reqwest::redirect::Policy::none()).dns_resolver(self.clone()).build()
        };
        let fix = "install ca-certificates or set SSL_CERT_FILE";
        let failed = |error| Error::Failed(format!("this server cannot fetch pictures: {}; {fix}", root_cause(&error)));
        cell.get_or_try_init(build).await.map_err(failed)
    }
}

impl Resolve for Hosts {
    fn resolve(&self, name: Name) -> Resolving {
        let hosts = self.clone();
        Box::pin(async move {
            let found = tokio::net::lookup_host((name.as_str(), 0)).await?;
            let allowed: Vec<SocketAddr> = found.filter(|address| hosts.may_reach(address.ip())).collect();
            if allowed.is_empty() {
                return Err("its host has a private address, which --allowed-media-domains must list too".into());
            }
            Ok(Box::new(allowed.into_iter()) as Addrs)
        })
    }
}

/// Without the brackets of an IPv6 address, or the dot that may end a name.
fn bare(host: &str) -> &str {
    host.trim_matches(['[', ']']).trim_end_matches('.')
}

#[cfg(test)]
mod tests {
    use super::*;

    fn hosts() -> Hosts {
        Hosts(["Files.example", "10.1.0.0/16", "192.168.0.7", "::1"].map(String::from).into())
    }

    #[test]
    fn only_a_whole_listed_host_passes() {
        for (url, expected) in [
            ("https://files.example:8443/a.png", true),
            ("HTTP://FILES.EXAMPLE./a.png", true),
            ("http://[::1]/", true),
            ("http://0xc0.168.0.7/", true),
            ("http://10.1.0.1/", false),
            ("http://a.files.example/", false),
            ("http://files.example.other.example/", false),
            ("http://files.example@other.example/", false),
            (r"http://other.example\@files.example/", false),
            ("http://other.example#files.example", false),
            ("http://user:password@files.example/", false),
            ("ftp://files.example/", false),
            ("file:///a.png", false),
        ] {
            assert_eq!(hosts().check(url.parse().ok()).is_ok(), expected, "{url}");
        }
    }

    #[test]
    fn a_name_may_lead_to_a_private_address_only_if_that_is_listed() {
        let reaches = |address: &str| hosts().may_reach(address.parse().unwrap());
        assert_eq!(["93.184.0.1", "2606:2800::1", "10.1.2.3", "::ffff:192.168.0.7", "::1"].map(reaches), [true; 5]);
        let private =
            ["10.2.0.1", "169.254.1.1", "::ffff:127.0.0.1", "fd00::1", "64:ff9b::a00:1", "0.0.0.0", "100.64.0.1"];
        assert_eq!(private.map(reaches), [false; 7]);
    }
}

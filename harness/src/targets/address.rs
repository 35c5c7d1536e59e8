//! Where a server listens.

use std::fmt;
use std::net::{TcpStream, ToSocketAddrs};
use std::time::Duration;

use anyhow::{Context, Result};
use ureq::http::Uri;

#[derive(Debug, Clone)]
pub(crate) struct Address(Uri);

impl Address {
    pub fn parse(url: &str) -> Result<Self> {
        let url = if url.contains("://") { url.to_owned() } else { format!("http://{url}") };
        let is_plain =
            |uri: &Uri| uri.scheme_str() == Some("http") && uri.host().is_some_and(|host| !host.is_empty());
        let uri = url.parse().ok().filter(is_plain);
        uri.map(Self).context("--url must be a plain HTTP address such as http://127.0.0.1:8080")
    }

    pub fn uri(&self) -> &Uri {
        &self.0
    }

    pub fn port(&self) -> u16 {
        self.0.port_u16().unwrap_or(80)
    }

    /// Connects, and sends nothing.
    pub fn is_open(&self) -> bool {
        let host = self.0.host().unwrap_or_default().trim_matches(['[', ']']);
        let mut addresses = (host, self.port()).to_socket_addrs().into_iter().flatten();
        addresses.any(|address| TcpStream::connect_timeout(&address, Duration::from_secs(10)).is_ok())
    }
}

/// Without the credentials or the query, which may hold a key.
impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "http://{}:{}{}",
            self.0.host().unwrap_or_default(),
            self.port(),
            self.0.path().trim_end_matches('/')
        )
    }
}

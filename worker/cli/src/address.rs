//! Parses a worker's address and credentials, for the command line and for a sandbox.

use std::time::Duration;

use abide_api::Bearer;
use anyhow::{Context, Result};
use tonic::transport::{Certificate, ClientTlsConfig, Endpoint};

use crate::{environment::env, exit::UsageError};

pub const ANSWER_LIMIT: Duration = Duration::from_secs(5);

/// `addresses` is separated by commas. `authority` is a CA certificate in PEM, which is trusted in place of the
/// system's.
pub fn endpoints(addresses: &str, authority: Option<&str>) -> Result<Vec<Endpoint>> {
    let endpoint = |address: &str| {
        let is_loopback = ["localhost:", "127.", "[::1]:"].iter().any(|start| address.starts_with(start));
        let url = match address {
            path if path.starts_with('/') => format!("unix:{path}"),
            url if url.starts_with("unix:") || url.contains("://") => url.into(),
            host => format!("{}://{host}", if is_loopback && authority.is_none() { "http" } else { "https" }),
        };
        let unusable =
            || UsageError(format!("a worker's address is like https://HOST:PORT or unix:/PATH, and not `{address}`"));
        let endpoint =
            Endpoint::from_shared(url.clone()).map_err(|_| unusable())?.connect_timeout(ANSWER_LIMIT).tcp_nodelay(true);
        let endpoint = endpoint
            .http2_keep_alive_interval(ANSWER_LIMIT)
            .keep_alive_timeout(ANSWER_LIMIT * 4)
            .initial_connection_window_size(32 << 20);
        match url.split(':').next() {
            Some("unix" | "http") => Ok(endpoint),
            Some("https") => {
                let tls = authority.map_or(ClientTlsConfig::new().with_native_roots(), |pem| {
                    ClientTlsConfig::new().ca_certificate(Certificate::from_pem(pem))
                });
                endpoint.tls_config(tls).context("TLS cannot be set up; check ABIDE_CA")
            }
            _ => Err(unusable().into()),
        }
    };
    addresses.split(',').map(str::trim).map(endpoint).collect()
}

/// `ABIDE_CA` holds the certificate, or names its file.
pub fn authority() -> Result<Option<String>> {
    let read = |given: String| if given.contains("-----BEGIN") { Ok(given) } else { std::fs::read_to_string(&given) };
    env("ABIDE_CA").map(read).transpose().context("cannot read the file that ABIDE_CA names")
}

pub fn bearer(token: &str) -> Result<Bearer> {
    Ok(Bearer::new(token).ok_or(UsageError("ABIDE_TOKEN holds characters that no token has".into()))?)
}

//! `[api]` in `config.toml`, which says where the API listens on TCP.

use std::{
    net::SocketAddr,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, bail};
use serde::Deserialize;
use tokio::net::TcpListener;
use tonic::transport::{Identity, Server, ServerTlsConfig};

/// A sandbox whose machine is gone is noticed after twice this time.
const KEEPALIVE: Duration = Duration::from_secs(20);

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ApiConfig {
    pub listen: Option<SocketAddr>,
    tls_cert: Option<PathBuf>,
    tls_key: Option<PathBuf>,
    behind_tls_proxy: bool,
}

/// A port that is bound, and not yet served.
pub struct BoundApi {
    pub listener: TcpListener,
    pub server: Server,
    pub url: String,
}

impl ApiConfig {
    /// Relative paths start in the home.
    pub async fn bind(&self, home: &Path) -> Result<Option<BoundApi>> {
        let Some(address) = self.listen else { return Ok(None) };
        let server =
            Server::builder().http2_keepalive_interval(Some(KEEPALIVE)).http2_keepalive_timeout(Some(KEEPALIVE));
        let read = |path: &Path| {
            std::fs::read(home.join(path))
                .with_context(|| format!("cannot read {}, which `[api]` in config.toml names", path.display()))
        };
        let (scheme, server) = match (&self.tls_cert, &self.tls_key) {
            (Some(cert), Some(key)) => {
                let tls = ServerTlsConfig::new()
                    .identity(Identity::from_pem(read(cert)?, read(key)?))
                    .timeout(Duration::from_secs(10));
                (
                    "https",
                    server
                        .tls_config(tls)
                        .context("`api.tls_cert` and `api.tls_key` have to be a certificate and its key, in PEM")?,
                )
            }
            (None, None) if address.ip().is_loopback() || self.behind_tls_proxy => ("http", server),
            _ => bail!(
                "on {address}, tokens would travel in the clear; set both `api.tls_cert` and `api.tls_key`, or `api.behind_tls_proxy = true`"
            ),
        };
        let listener = TcpListener::bind(address)
            .await
            .with_context(|| format!("cannot listen on {address}, which is `api.listen`"))?;
        Ok(Some(BoundApi { url: format!("{scheme}://{}", listener.local_addr()?), listener, server }))
    }
}

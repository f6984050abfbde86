//! `[api]` in `config.toml`, which says where the API listens on TCP.

use std::{
    net::SocketAddr,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use abide_tls::{IdentityFiles, Pem, Reloading, TlsFiles, crypto_provider};
use anyhow::{Context, Result, bail};
use serde::Deserialize;
use tokio::net::TcpListener;
use tokio_rustls::{
    TlsAcceptor,
    rustls::{ServerConfig, sign::SingleCertAndKey},
};
use tonic::transport::Server;

/// A sandbox whose machine is gone is noticed after twice this time.
const KEEPALIVE: Duration = Duration::from_secs(20);

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ApiConfig {
    pub listen: Option<SocketAddr>,
    tls_cert: Option<PathBuf>,
    tls_key: Option<PathBuf>,
    pub(super) behind_tls_proxy: bool,
}

/// A port that is bound, and not yet served.
pub struct BoundApi {
    pub listener: TcpListener,
    pub server: Server,
    pub tls: Option<Reloading<TlsAcceptor>>,
    pub url: String,
}

impl ApiConfig {
    /// Relative paths start in the home.
    pub async fn bind(&self, home: &Path) -> Result<Option<BoundApi>> {
        let Some(address) = self.listen else { return Ok(None) };
        let server =
            Server::builder().http2_keepalive_interval(Some(KEEPALIVE)).http2_keepalive_timeout(Some(KEEPALIVE));
        let tls = self.tls_for(address, home, &[b"h2"])?;
        let listener = TcpListener::bind(address)
            .await
            .with_context(|| format!("cannot listen on {address}, which is `api.listen`"))?;
        let scheme = if tls.is_some() { "https" } else { "http" };
        Ok(Some(BoundApi { url: format!("{scheme}://{}", listener.local_addr()?), listener, server, tls }))
    }

    /// Returns None if the address can do without TLS. `protocols` are those that the acceptor offers by ALPN.
    pub(super) fn tls_for(
        &self,
        address: SocketAddr,
        home: &Path,
        protocols: &'static [&'static [u8]],
    ) -> Result<Option<Reloading<TlsAcceptor>>> {
        match (&self.tls_cert, &self.tls_key) {
            (Some(certificate), Some(key)) => {
                let identity = IdentityFiles {
                    certificate: Pem::file("`api.tls_cert`", home.join(certificate)),
                    key: Pem::file("`api.tls_key`", home.join(key)),
                };
                reloading_acceptor(identity, protocols).map(Some)
            }
            (None, None) if address.ip().is_loopback() || self.behind_tls_proxy => Ok(None),
            _ => bail!(
                "on {address}, tokens would travel in the clear; set both `api.tls_cert` and `api.tls_key`, or `api.behind_tls_proxy = true`"
            ),
        }
    }
}

fn reloading_acceptor(identity: IdentityFiles, protocols: &'static [&'static [u8]]) -> Result<Reloading<TlsAcceptor>> {
    let acceptor = Reloading::new(TlsFiles { authority: None, identity: Some(identity) }, move |certificates| {
        let identity = certificates.identity.as_ref().expect("the files name an identity");
        let mut config = ServerConfig::builder_with_provider(crypto_provider())
            .with_safe_default_protocol_versions()
            .map_err(|error| error.to_string())?
            .with_no_client_auth()
            .with_cert_resolver(Arc::new(SingleCertAndKey::from(identity.certified_key.clone())));
        config.alpn_protocols = protocols.iter().map(|protocol| protocol.to_vec()).collect();
        Ok(TlsAcceptor::from(Arc::new(config)))
    });
    acceptor.map_err(anyhow::Error::msg)
}

//! Where the API listens: on Unix sockets, and on TCP.

use std::{
    net::SocketAddr,
    os::unix::fs::FileTypeExt,
    path::{Path, PathBuf},
    time::Duration,
};

use abide_api::{
    DESCRIPTORS, MAX_MESSAGE_BYTES, abide_service_server::AbideServiceServer,
    sandbox_service_server::SandboxServiceServer,
};
use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use tokio::net::{TcpListener, UnixListener};
use tokio_stream::wrappers::UnixListenerStream;
use tonic::transport::{
    Identity, Server, ServerTlsConfig,
    server::{Router, TcpIncoming},
};
use tonic_health::ServingStatus;

use crate::api::{Api, Gate};

/// How soon a sandbox whose machine is gone is noticed: twice this.
const KEEPALIVE: Duration = Duration::from_secs(20);

/// `[api]` in `config.toml`.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ApiConfig {
    pub listen: Option<SocketAddr>,
    tls_cert: Option<PathBuf>,
    tls_key: Option<PathBuf>,
    behind_tls_proxy: bool,
}

/// Bound, and not yet served.
pub struct Tcp {
    listener: TcpListener,
    server: Server,
    pub url: String,
}

impl ApiConfig {
    /// Relative paths start in the home.
    pub async fn bind(&self, home: &Path) -> Result<Option<Tcp>> {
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
        Ok(Some(Tcp { url: format!("{scheme}://{}", listener.local_addr()?), listener, server }))
    }
}

impl Tcp {
    /// The home's own token is no good here.
    pub async fn serve(self, api: Api) -> Result<()> {
        Ok(router(self.server, api, None)
            .await?
            .serve_with_incoming(TcpIncoming::from(self.listener).with_nodelay(Some(true)))
            .await?)
    }
}

pub async fn serve_socket(listener: UnixListener, api: Api, owners_token: String) -> Result<()> {
    Ok(router(Server::builder(), api, Some(owners_token))
        .await?
        .serve_with_incoming(UnixListenerStream::new(listener))
        .await?)
}

pub fn bind_socket(path: &Path) -> Result<UnixListener> {
    if std::fs::symlink_metadata(path).is_ok_and(|stale| stale.file_type().is_socket()) {
        std::fs::remove_file(path)?;
    }
    UnixListener::bind(path).with_context(|| format!("cannot listen on {}", path.display()))
}

pub async fn bind_own_socket(path: &Path) -> Result<UnixListener> {
    ensure!(
        tokio::net::UnixStream::connect(path).await.is_err(),
        "{} is in use; give --listen another path",
        path.display()
    );
    bind_socket(path)
}

/// Health and reflection need no token.
async fn router(server: Server, api: Api, owners_token: Option<String>) -> Result<Router> {
    let ((reporter, health), stopping) = (tonic_health::server::health_reporter(), api.stopping.clone());
    reporter.set_serving::<AbideServiceServer<Gate>>().await;
    tokio::spawn(async move {
        stopping.cancelled().await;
        reporter.set_not_serving::<AbideServiceServer<Gate>>().await;
        reporter.set_service_status("", ServingStatus::NotServing).await;
    });
    let reflection =
        || tonic_reflection::server::Builder::configure().register_encoded_file_descriptor_set(DESCRIPTORS);
    let sandboxes = api
        .activities
        .docks()
        .map(|docks| SandboxServiceServer::new(docks.clone()).max_decoding_message_size(MAX_MESSAGE_BYTES));
    // Wider than a stream's, so that one job whose output nobody reads does not hold up a sandbox's others.
    Ok(server
        .initial_connection_window_size(16 << 20)
        .add_service(AbideServiceServer::new(Gate::new(api, owners_token)).max_decoding_message_size(MAX_MESSAGE_BYTES))
        .add_optional_service(sandboxes)
        .add_service(health)
        .add_service(reflection().build_v1()?)
        .add_service(reflection().build_v1alpha()?))
}

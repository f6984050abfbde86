//! `[http]` in `config.toml`, which says where the API is served over HTTP, to which origins, and within which limits.

use std::{net::SocketAddr, num::NonZeroU32, path::Path};

use abide_http::{AllowedHosts, CurrentTlsAcceptor, Listener, OriginPolicy, TokenLimits};
use abide_runtime::capacity::{MIB, machine};
use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use tokio::net::TcpListener;
use url::Url;

use super::{api::ApiConfig, ports};
use crate::local::home::Home;

#[derive(Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct HttpConfig {
    listen: Option<SocketAddr>,
    /// The base address under which clients know it, if that is not where it listens.
    url: Option<String>,
    pub cors_origins: Vec<String>,
    max_body_mb: NonZeroU32,
    max_streams: NonZeroU32,
    requests_per_second: NonZeroU32,
    max_connections: Option<NonZeroU32>,
    /// In cloud mode nothing is served unless `listen` asks for it.
    #[serde(skip)]
    in_cloud: bool,
}

impl Default for HttpConfig {
    fn default() -> Self {
        Self {
            listen: None,
            url: None,
            cors_origins: Vec::new(),
            max_body_mb: const { NonZeroU32::new(16).unwrap() },
            max_streams: const { NonZeroU32::new(256).unwrap() },
            requests_per_second: const { NonZeroU32::new(200).unwrap() },
            max_connections: None,
            in_cloud: false,
        }
    }
}

/// A port that is bound, and not yet served.
pub struct BoundHttp {
    pub listener: Listener,
    pub url: String,
    pub origins: OriginPolicy,
    pub limits: TokenLimits,
    /// This is true only for a local worker that nothing but its own machine is meant to reach.
    pub takes_owners_token: bool,
}

impl HttpConfig {
    /// Returns the settings with each origin written as browsers write it.
    pub(super) fn checked(&self, in_cloud: bool) -> Result<Self> {
        if let Some(text) = &self.url {
            let is_base = |url: &Url| ["http", "https"].contains(&url.scheme()) && url.query().is_none();
            ensure!(Url::parse(text).is_ok_and(|url| is_base(&url)), "`http.url` must be like https://HOST");
            ensure!(self.listen.is_some(), "`http.url` needs `http.listen`, where its requests reach the worker");
        }
        let cors_origins = self.cors_origins.iter().map(|text| read_origin(text)).collect::<Result<_>>()?;
        Ok(Self { cors_origins, in_cloud, ..self.clone() })
    }

    /// Binds `http.listen`, which has the TLS settings of `[api]`. Their relative paths start in the home.
    pub async fn bind_configured(&self, api: &ApiConfig, home: &Path) -> Result<Option<BoundHttp>> {
        let Some(address) = self.listen else { return Ok(None) };
        let tls = api.tls_for(address, home, &[b"h2", b"http/1.1"])?;
        let socket = TcpListener::bind(address)
            .await
            .with_context(|| format!("cannot listen on {address}, which is `http.listen`"))?;
        let is_private = address.ip().is_loopback() && tls.is_none() && self.url.is_none() && !api.behind_tls_proxy;
        let hosts = if is_private { AllowedHosts::Loopback } else { AllowedHosts::Any };
        let tls = tls.map(|tls| Box::new(move || tls.current()) as CurrentTlsAcceptor);
        self.bound(socket, tls, hosts).map(Some)
    }

    /// Binds the home's own port on loopback, if there is no `http.listen`. Only the worker that serves the home's socket does.
    pub async fn bind_default(&self, home: &Home) -> Result<Option<BoundHttp>> {
        if !self.uses_default_port() {
            return Ok(None);
        }
        let socket = ports::bind_as_before(&home.http_file()).await.context("the API cannot listen on loopback")?;
        ports::save_address(&home.http_file(), &socket)?;
        self.bound(socket, None, AllowedHosts::Loopback).map(Some)
    }

    /// Returns the base address of the home's own port, which another worker of the home may be serving.
    pub fn default_address(&self, home: &Home) -> Option<String> {
        if !self.uses_default_port() {
            return None;
        }
        Some(format!("http://{}", ports::last_bound(&home.http_file())?))
    }

    fn uses_default_port(&self) -> bool {
        self.listen.is_none() && !self.in_cloud
    }

    fn bound(&self, socket: TcpListener, tls: Option<CurrentTlsAcceptor>, hosts: AllowedHosts) -> Result<BoundHttp> {
        let url = match &self.url {
            Some(url) => url.trim_end_matches('/').into(),
            None => format!("{}://{}", if tls.is_some() { "https" } else { "http" }, socket.local_addr()?),
        };
        let max_connections = match self.max_connections {
            Some(most) => most.get() as usize,
            None => machine::raise_open_file_limit() / 2,
        };
        Ok(BoundHttp {
            listener: Listener { socket, tls, max_connections },
            url,
            takes_owners_token: matches!(hosts, AllowedHosts::Loopback) && !self.in_cloud,
            origins: OriginPolicy { hosts, cors_origins: self.cors_origins.clone() },
            limits: TokenLimits {
                max_body_bytes: self.max_body_mb.get() as usize * MIB,
                max_streams: self.max_streams,
                requests_per_second: self.requests_per_second,
            },
        })
    }
}

fn read_origin(text: &str) -> Result<String> {
    if text == "*" {
        return Ok(text.into());
    }
    let is_origin = |url: &Url| {
        let names_one_host = url.host_str().is_some_and(|host| !host.contains('*'));
        names_one_host && matches!(url.path(), "" | "/") && url.query().is_none() && url.username().is_empty()
    };
    let url = Url::parse(text).ok().filter(is_origin).with_context(|| {
        format!("`{text}` in `http.cors_origins` must be like https://HOST or http://HOST:PORT, with no path, or `*`")
    })?;
    Ok(url[..url::Position::AfterPort].into())
}

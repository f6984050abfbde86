//! Where the console listens, and under which address browsers know it.

use std::net::{Ipv4Addr, SocketAddr};

use abide_api::{MAX_MESSAGE_BYTES, abide_service_server::AbideServiceServer};
use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use tokio::net::TcpListener;
use tonic::service::Routes;
use url::Url;

use crate::{
    api::{Api, Gate},
    local::home::Home,
};

/// `[console]` in `config.toml`.
#[derive(Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ConsoleConfig {
    listen: Option<SocketAddr>,
    url: Option<String>,
    /// Then there is no console unless `listen` asks for one.
    #[serde(skip)]
    pub in_cloud: bool,
}

impl ConsoleConfig {
    pub fn check(&self) -> Result<()> {
        let Some(text) = &self.url else {
            return match self.listen.filter(|address| !address.ip().is_loopback()) {
                Some(address) => bail!(
                    "on {address}, sign-ins would travel in the clear; put a proxy with TLS in front, and set `console.url` to its address"
                ),
                None => Ok(()),
            };
        };
        let is_safe = |url: &Url| match url.scheme() {
            "https" => true,
            "http" => matches!(url.host_str(), Some("localhost" | "127.0.0.1" | "[::1]")),
            _ => false,
        };
        ensure!(
            Url::parse(text).is_ok_and(|url| is_safe(&url) && url.path() == "/"),
            "`console.url` must be like https://HOST, with no path; only localhost may do without TLS"
        );
        ensure!(self.listen.is_some(), "`console.url` needs `console.listen`, where the proxy finds the worker");
        Ok(())
    }

    /// As browsers name its origin.
    pub fn address(&self, home: &Home) -> Option<String> {
        let url = self.url.clone().or_else(|| Some(format!("http://{}", last_bound(home)?)));
        Some(Url::parse(&url.filter(|_| self.is_on())?).ok()?.origin().ascii_serialization())
    }

    /// Unless it is told a port, it takes the one that it had, so that open pages find it again.
    pub async fn bind(&self, home: &Home) -> Result<Option<TcpListener>> {
        if !self.is_on() {
            return Ok(None);
        }
        let listener = match self.listen {
            Some(address) => TcpListener::bind(address)
                .await
                .with_context(|| format!("cannot listen on {address}, which is `console.listen`"))?,
            None => {
                let ports = [last_bound(home).map_or(0, |address| address.port()), 0];
                let addresses = ports.map(|port| SocketAddr::from((Ipv4Addr::LOCALHOST, port)));
                TcpListener::bind(&addresses[..]).await.context("the console cannot listen on loopback")?
            }
        };
        let address = listener.local_addr()?;
        if last_bound(home) != Some(address) {
            let file = home.console_file();
            std::fs::write(&file, address.to_string()).with_context(|| format!("cannot write {}", file.display()))?;
        }
        Ok(Some(listener))
    }

    fn is_on(&self) -> bool {
        self.listen.is_some() || !self.in_cloud
    }
}

/// The console is a client of the API, with no socket between them. The home's own token is no good here.
pub async fn serve(listener: Option<TcpListener>, api: Api) -> Result<()> {
    let Some((listener, address)) = listener.zip(api.console.address(&api.home)) else {
        return std::future::pending().await;
    };
    let service = AbideServiceServer::new(Gate::new(api, None)).max_decoding_message_size(MAX_MESSAGE_BYTES);
    Ok(abide_console::serve(listener, address, Routes::new(service)).await?)
}

fn last_bound(home: &Home) -> Option<SocketAddr> {
    std::fs::read_to_string(home.console_file()).ok()?.parse().ok()
}

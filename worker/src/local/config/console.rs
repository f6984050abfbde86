//! `[console]` in `config.toml`, which says where the console listens, and under which address browsers know it.

use std::net::SocketAddr;

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use tokio::net::TcpListener;
use url::Url;

use super::ports;
use crate::local::home::Home;

#[derive(Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ConsoleConfig {
    listen: Option<SocketAddr>,
    url: Option<String>,
    /// In cloud mode there is no console unless `listen` asks for one.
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

    /// Returns the console's origin as browsers name it.
    pub fn address(&self, home: &Home) -> Option<String> {
        if !self.is_on() {
            return None;
        }
        let url = self.url.clone().or_else(|| Some(format!("http://{}", ports::last_bound(&home.console_file())?)))?;
        Some(Url::parse(&url).ok()?.origin().ascii_serialization())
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
                ports::bind_as_before(&home.console_file()).await.context("the console cannot listen on loopback")?
            }
        };
        ports::save_address(&home.console_file(), &listener)?;
        Ok(Some(listener))
    }

    fn is_on(&self) -> bool {
        self.listen.is_some() || !self.in_cloud
    }
}

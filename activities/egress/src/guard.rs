//! Decides whether a host may be reached, and at which addresses.

use std::{
    io,
    net::{IpAddr, SocketAddr, UdpSocket},
    sync::{Arc, OnceLock},
};

use serde::Deserialize;
use tokio::net::{TcpStream, lookup_host};
use url::{Host, Url};

use crate::{Destination, is_public};

/// `[egress]` in `config.toml`.
#[derive(Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    /// These may be reached although they are not public. This list wins over `deny`.
    pub allow: Vec<Destination>,
    /// These belong to the inner network although their addresses are public.
    pub deny: Vec<Destination>,
    /// The HTTP proxy through which public hosts are reached.
    pub proxy: Option<String>,
}

/// What the documents and runs of a worker's users may connect to.
#[derive(Clone, Copy, PartialEq)]
pub enum TenantAccess {
    Unrestricted,
    PublicOnly,
}

/// No message has a path, a query or a resolved address, since those may be secret.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "{host}:{port} is not a public address, so this worker does not connect to it; its operator can list it under \
         `egress.allow` in config.toml"
    )]
    Refused { host: String, port: u16 },
    #[error("`{host}` was not found: {cause}")]
    NotFound { host: String, cause: io::Error },
    #[error("{host}:{port} cannot be reached: {cause}")]
    Unreachable { host: String, port: u16, cause: io::Error },
    #[error("the address is not an http or https URL")]
    NotHttp,
}

#[derive(Clone)]
pub struct Guard {
    /// A guard without settings lets everything through.
    settings: Option<Arc<Settings>>,
}

/// How an HTTP request gets to a host that has passed the check.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Route {
    Unrestricted,
    /// The port is given only if some entry of the settings names it. All other ports follow the same rules.
    Direct(Option<u16>),
    Proxy,
}

static INSTALLED: OnceLock<(Arc<Settings>, TenantAccess)> = OnceLock::new();

/// Sets the policy of this process. It fails if any code has already got a guard, since that one would not follow it.
pub fn install(settings: Settings, access: TenantAccess) -> Result<(), &'static str> {
    if let Some(proxy) = &settings.proxy
        && !Url::parse(proxy).is_ok_and(|url| is_http(&url))
    {
        return Err("`egress.proxy` must be like http://HOST:PORT");
    }
    INSTALLED.set((Arc::new(settings), access)).map_err(|_| "the egress guard was used before it was configured")
}

fn installed() -> &'static (Arc<Settings>, TenantAccess) {
    INSTALLED.get_or_init(|| (Arc::default(), TenantAccess::Unrestricted))
}

impl Guard {
    /// Permits public addresses, and what the settings allow.
    pub fn new(settings: Settings) -> Self {
        Self { settings: Some(Arc::new(settings)) }
    }

    /// This is for addresses that the operator has chosen.
    pub fn unrestricted() -> Self {
        Self { settings: None }
    }

    /// This is for addresses that a model has chosen. It has the worker's settings, and applies in every mode.
    pub fn public_only() -> Self {
        Self { settings: Some(installed().0.clone()) }
    }

    /// This is for addresses that come from a document, a run or a tenant's server. It applies in cloud mode.
    pub fn for_tenants() -> Self {
        match installed().1 {
            TenantAccess::Unrestricted => Self::unrestricted(),
            TenantAccess::PublicOnly => Self::public_only(),
        }
    }

    pub fn is_restricted(&self) -> bool {
        self.settings.is_some()
    }

    /// Whether the settings permit this address. `name` is the host name that resolved to it. This does no I/O.
    pub fn permits(&self, name: Option<&str>, address: SocketAddr) -> bool {
        let port = Some(address.port());
        self.is_exempt(name, address.ip(), port) || self.counts_as_public(name, address.ip(), port)
    }

    /// Gives the addresses to connect to. `host` is a name or an IP address. One forbidden address refuses the whole name.
    pub async fn resolve(&self, host: &str, port: u16) -> Result<Vec<SocketAddr>, Error> {
        let (name, addresses) = look_up(host).await?;
        if !self.permits_all(name.as_deref(), &addresses, Some(port)) {
            return Err(Error::Refused { host: host.to_owned(), port });
        }
        Ok(addresses.into_iter().map(|address| SocketAddr::new(address, port)).collect())
    }

    /// Connects directly, and never through `egress.proxy`.
    pub async fn connect(&self, host: &str, port: u16) -> Result<TcpStream, Error> {
        let addresses = self.resolve(host, port).await?;
        let connected = TcpStream::connect(&addresses[..]).await;
        connected.map_err(|cause| Error::Unreachable { host: host.to_owned(), port, cause })
    }

    /// Checks the URL's host, and gives the proxy that a program has to use for it, if there is one.
    pub async fn upstream_proxy_for(&self, url: &Url) -> Result<Option<&str>, Error> {
        match self.route(url).await? {
            Route::Proxy => Ok(self.proxy()),
            Route::Unrestricted | Route::Direct(_) => Ok(None),
        }
    }

    pub(crate) async fn route(&self, url: &Url) -> Result<Route, Error> {
        let (true, Some(host), Some(port)) = (is_http(url), url.host_str(), url.port_or_known_default()) else {
            return Err(Error::NotHttp);
        };
        let Some(settings) = &self.settings else { return Ok(Route::Unrestricted) };
        let addresses = self.resolve(host, port).await?;
        let is_exempt = addresses.iter().any(|address| self.is_exempt(url.domain(), address.ip(), Some(port)));
        if settings.proxy.is_some() && !is_exempt {
            return Ok(Route::Proxy);
        }
        let is_port_listed = settings.allow.iter().chain(&settings.deny).any(|entry| entry.port == Some(port));
        Ok(Route::Direct(if is_port_listed { Some(port) } else { None }))
    }

    pub(crate) fn proxy(&self) -> Option<&str> {
        self.settings.as_ref()?.proxy.as_deref()
    }

    pub(crate) fn permits_all(&self, name: Option<&str>, addresses: &[IpAddr], port: Option<u16>) -> bool {
        addresses.iter().all(|&address| {
            self.is_exempt(name, address, port)
                || (self.counts_as_public(name, address, port) && !is_own_address(address))
        })
    }

    fn is_exempt(&self, name: Option<&str>, address: IpAddr, port: Option<u16>) -> bool {
        let Some(settings) = &self.settings else { return true };
        settings.allow.iter().any(|entry| entry.covers(name, address, port))
    }

    fn counts_as_public(&self, name: Option<&str>, address: IpAddr, port: Option<u16>) -> bool {
        let mut denied = self.settings.iter().flat_map(|settings| &settings.deny);
        is_public(address) && !denied.any(|entry| entry.covers(name, address, port))
    }
}

fn is_http(url: &Url) -> bool {
    matches!(url.scheme(), "http" | "https")
}

/// Gives the host's name, unless it is an IP address, and its addresses.
pub(crate) async fn look_up(host: &str) -> Result<(Option<String>, Vec<IpAddr>), Error> {
    let not_found = |cause| Error::NotFound { host: host.to_owned(), cause };
    if let Ok(address) = host.parse::<IpAddr>() {
        return Ok((None, vec![address]));
    }
    match Host::parse(host).map_err(|error| not_found(io::Error::other(error)))? {
        Host::Ipv4(address) => Ok((None, vec![address.into()])),
        Host::Ipv6(address) => Ok((None, vec![address.into()])),
        Host::Domain(name) => {
            let found = lookup_host((name.as_str(), 0)).await.map_err(not_found)?;
            let addresses: Vec<IpAddr> = found.map(|address| address.ip()).collect();
            if addresses.is_empty() {
                return Err(not_found(io::Error::other("it has no address")));
            }
            Ok((Some(name), addresses))
        }
    }
}

/// A connection to this machine's own public address would pass no firewall outside the machine.
///
/// Connecting a UDP socket sends nothing. It only makes the kernel choose a source address, which equals the destination
/// if that is local.
pub(crate) fn is_own_address(address: IpAddr) -> bool {
    let address = address.to_canonical();
    let source = || -> io::Result<IpAddr> {
        let socket = UdpSocket::bind(if address.is_ipv4() { "0.0.0.0:0" } else { "[::]:0" })?;
        socket.connect((address, socket.local_addr()?.port()))?;
        Ok(socket.local_addr()?.ip())
    };
    source().is_ok_and(|source| source == address)
}

//! Ports on loopback that a local worker keeps across restarts, so that open pages and running programs find it again.

use std::{
    net::{Ipv4Addr, SocketAddr},
    path::Path,
};

use anyhow::{Context, Result};
use tokio::net::TcpListener;

/// Returns the address that was last saved in the file.
pub fn last_bound(file: &Path) -> Option<SocketAddr> {
    std::fs::read_to_string(file).ok()?.parse().ok()
}

/// Takes the port of the last time if that is free, and otherwise any.
pub async fn bind_as_before(file: &Path) -> std::io::Result<TcpListener> {
    let ports = [last_bound(file).map_or(0, |address| address.port()), 0];
    let addresses = ports.map(|port| SocketAddr::from((Ipv4Addr::LOCALHOST, port)));
    TcpListener::bind(&addresses[..]).await
}

pub fn save_address(file: &Path, listener: &TcpListener) -> Result<()> {
    let address = listener.local_addr()?;
    if last_bound(file) != Some(address) {
        std::fs::write(file, address.to_string()).with_context(|| format!("cannot write {}", file.display()))?;
    }
    Ok(())
}

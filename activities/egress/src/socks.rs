//! A SOCKS5 proxy (RFC 1928) on loopback, which connects only where the guard permits.

use std::{
    io,
    net::{Ipv4Addr, Ipv6Addr, SocketAddr},
    sync::Arc,
};

use parking_lot::Mutex;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, copy_bidirectional},
    net::{TcpListener, TcpStream},
    task::{JoinHandle, JoinSet},
};

use crate::Guard;

const VERSION: u8 = 5;
const NO_AUTHENTICATION: u8 = 0;
const CONNECT: u8 = 1;
const IPV4: u8 = 1;
const DOMAIN_NAME: u8 = 3;
const IPV6: u8 = 4;
const SUCCEEDED: u8 = 0;
const GENERAL_FAILURE: u8 = 1;

/// Dropping it closes its port and all of its connections.
pub struct SocksProxy {
    address: SocketAddr,
    last_error: Arc<Mutex<Option<String>>>,
    server: JoinHandle<()>,
}

impl SocksProxy {
    pub async fn start(guard: Guard) -> io::Result<Self> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
        let address = listener.local_addr()?;
        let last_error = Arc::new(Mutex::new(None));
        let server = tokio::spawn(accept_connections(listener, guard, last_error.clone()));
        Ok(Self { address, last_error, server })
    }

    /// The scheme tells curl to leave the resolving of names to the proxy.
    pub fn url(&self) -> String {
        format!("socks5h://{}", self.address)
    }

    /// Why the last failed connection failed. The protocol tells the client only a number.
    pub fn last_error(&self) -> Option<String> {
        self.last_error.lock().clone()
    }
}

impl Drop for SocksProxy {
    fn drop(&mut self) {
        self.server.abort();
    }
}

async fn accept_connections(listener: TcpListener, guard: Guard, last_error: Arc<Mutex<Option<String>>>) {
    let mut connections = JoinSet::new();
    while let Ok((client, _)) = listener.accept().await {
        while connections.try_join_next().is_some() {}
        connections.spawn(relay(client, guard.clone(), last_error.clone()));
    }
}

async fn relay(mut client: TcpStream, guard: Guard, last_error: Arc<Mutex<Option<String>>>) -> io::Result<()> {
    let (host, port) = read_request(&mut client).await?;
    let reply = |status| [VERSION, status, 0, IPV4, 0, 0, 0, 0, 0, 0];
    match guard.connect(&host, port).await {
        Ok(mut server) => {
            client.write_all(&reply(SUCCEEDED)).await?;
            copy_bidirectional(&mut client, &mut server).await.map(drop)
        }
        Err(error) => {
            *last_error.lock() = Some(error.to_string());
            client.write_all(&reply(GENERAL_FAILURE)).await
        }
    }
}

/// Gives the host and the port that the client asks for.
async fn read_request(client: &mut TcpStream) -> io::Result<(String, u16)> {
    let unsupported = || io::Error::other("this is not a SOCKS5 request to connect");
    if client.read_u8().await? != VERSION {
        return Err(unsupported());
    }
    let _offered_methods = read_counted_bytes(client).await?;
    client.write_all(&[VERSION, NO_AUTHENTICATION]).await?;

    let mut header = [0; 4];
    client.read_exact(&mut header).await?;
    let host = match header {
        [VERSION, CONNECT, _, IPV4] => Ipv4Addr::from(client.read_u32().await?).to_string(),
        [VERSION, CONNECT, _, IPV6] => Ipv6Addr::from(client.read_u128().await?).to_string(),
        [VERSION, CONNECT, _, DOMAIN_NAME] => String::from_utf8_lossy(&read_counted_bytes(client).await?).into_owned(),
        _ => return Err(unsupported()),
    };
    Ok((host, client.read_u16().await?))
}

async fn read_counted_bytes(client: &mut TcpStream) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; client.read_u8().await?.into()];
    client.read_exact(&mut bytes).await?;
    Ok(bytes)
}

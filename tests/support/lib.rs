//! The stand-ins, and the harness that runs the real binary against them. All of it listens on loopback only.

mod cable;
pub mod chaos;
mod context_editing;
pub mod drivers;
pub mod fleet;
mod gate;
mod issuer;
pub mod labels;
mod loaded_tools;
mod mcp_client;
mod messengers;
mod model;
mod provider_rules;
pub mod services;
mod shared_temporal;
mod slack_blocks;
mod stack;
mod tls;
mod tools;
mod web;
mod wire;

pub use abide_store_tests::{eventually, within};
pub use cable::Cable;
pub use gate::Gate;
pub use issuer::{Issuer, IssuerKind};
pub use mcp_client::McpClient;
pub use messengers::{Messenger, Posting};
pub use model::{Asked, Model, Play};
pub use stack::{Output, Stack, is_alive, send_signal};
pub use tls::Authority;
pub use tools::{Reply, Tools, tool};
pub use web::{Visit, Web};
pub use wire::Wire;

/// Serves until the test's runtime ends, and gives the base URL.
pub async fn serve(router: axum::Router) -> String {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    let listener = axum::serve::ListenerExt::tap_io(listener, |connection| connection.set_nodelay(true).unwrap());
    tokio::spawn(axum::serve(listener, router.layer(axum::extract::DefaultBodyLimit::disable())).into_future());
    url
}

/// As Windows PowerShell's `>` saves it.
pub fn in_utf16(text: &str) -> Vec<u8> {
    format!("\u{feff}{}", text.replace('\n', "\r\n")).encode_utf16().flat_map(u16::to_le_bytes).collect()
}

/// A port on loopback that refuses connections for as long as the socket is kept.
pub fn closed_port() -> (tokio::net::TcpSocket, String) {
    let socket = tokio::net::TcpSocket::new_v4().unwrap();
    socket.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let address = socket.local_addr().unwrap().to_string();
    (socket, address)
}

/// The size of a test's input. It is small by default, and the environment variable makes a measurement of it.
pub fn size_from_env(variable: &str, default: usize) -> usize {
    match std::env::var(variable) {
        Ok(size) => size.parse().unwrap_or_else(|_| panic!("{variable} is not a number")),
        Err(_) => default,
    }
}

//! An MCP client over stdio and streamable HTTP. It sends only what dispatch has ticketed, and never twice.

mod delivery;
mod handshake;
mod http;
mod issuer_binding;
mod keyring;
mod line;
mod listener;
mod listing;
mod login;
mod meter;
mod oauth_http;
mod output;
mod resources;
mod server;
mod session;

pub use listing::Listing;
pub use login::Login;
pub use server::Server;
pub use session::{Opening, Session};

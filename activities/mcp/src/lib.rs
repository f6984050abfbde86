//! An MCP client over stdio and streamable HTTP. It sends only what dispatch has ticketed, and never twice.

mod delivery;
mod handshake;
mod http;
mod keyring;
mod line;
mod listener;
mod listing;
mod login;
mod meter;
mod output;
mod resources;
mod server;
mod session;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use listing::Listing;
pub use login::Login;
pub use server::Server;
pub use session::{Opening, Session};

/// Nothing is left half changed under these locks, so a panic elsewhere need not spread.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

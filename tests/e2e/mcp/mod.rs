//! abide as a client of MCP servers, and as a server.

mod client;
mod connect;
mod drift;
mod hostile;
mod identity;
mod oauth;
mod own_logins;
mod server;
mod toolsets;

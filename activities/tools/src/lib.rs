//! The tools that abide provides itself, as opposed to those of MCP servers.
//!
//! This crate does not know Temporal, or on which worker a run is hosted. Its caller finds those out, and passes a
//! [`ToolContext`].

pub mod attached;
pub mod builtin;
pub mod channels;
mod context;
pub mod own_tools;
pub mod peers;

pub use context::ToolContext;

//! The tools that abide provides itself, as opposed to those of MCP servers.
//!
//! This crate does not know Temporal, or on which worker a run is hosted. Its caller finds those out, and passes a
//! [`ToolContext`].

pub mod own_tools;
pub mod channels;
pub mod peers;
pub mod attached;
pub mod builtin;
mod context;

pub use context::ToolContext;

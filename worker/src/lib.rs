//! The `abide` binary: the worker with its API, the command line, and the local stack.

mod api;
mod cli;
mod demo;
pub mod history;
mod local;
mod serve;

pub use cli::main;
pub use local::install::temporal_program;

/// Differs between any two builds, also of one version.
fn build_id() -> String {
    buildid::build_id().map(hex::encode).unwrap_or_else(|| env!("CARGO_PKG_VERSION").to_owned())
}

/// A variable that is set to nothing counts as not set.
fn env(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

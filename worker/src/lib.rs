//! The `abide` binary: the serving worker, the local stack, and the commands that need either.

mod api;
mod autostart;
mod commands;
mod demo;

pub mod history;
mod local;
mod serve;

use abide_cli::{address as dial, env};
pub use local::install::temporal_program;

/// glibc's allocator is slower, and holds on to hundreds of megabytes once long runs have fragmented it.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// The binary is also the helper that confines a command, the one that holds its network, the one that evaluates expressions, and a harness's way to its gateway.
pub fn main() -> std::process::ExitCode {
    match &std::env::args_os().collect::<Vec<_>>()[..] {
        #[cfg(target_os = "linux")]
        [_, first, rest @ ..] if first == abide_executor::confine::HELPER => abide_executor::confine::main(rest),
        [_, first, rest @ ..] if first == abide_executor::network::HELPER => abide_executor::network::main(rest),
        [_, first] if first == abide_activities::jq::HELPER => abide_activities::jq::main(),
        [_, first] if first == abide_harness::HELPER => abide_harness::bridge(),
        _ => abide_cli::main(autostart::from_env, &commands::Commands),
    }
}

/// Differs between any two builds, also of one version.
fn build_id() -> String {
    buildid::build_id().map(hex::encode).unwrap_or_else(|| env!("CARGO_PKG_VERSION").to_owned())
}

//! The `abide` binary: the worker with its API, the command line, and the local stack.

mod cli;
mod demo;
mod dial;
pub mod history;
mod local;
mod serve;

pub use local::install::temporal_program;

/// glibc's allocator is slower, and holds on to hundreds of megabytes once long runs have fragmented it.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// An error that is the user's way of asking, and so has exit status 2.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Misuse(String);

/// The binary is also the helper that confines a command, the one that holds its network, the one that evaluates expressions, and a harness's way to its gateway.
pub fn main() -> std::process::ExitCode {
    match &std::env::args_os().collect::<Vec<_>>()[..] {
        #[cfg(target_os = "linux")]
        [_, first, rest @ ..] if first == abide_executor::confine::HELPER => abide_executor::confine::main(rest),
        [_, first, rest @ ..] if first == abide_executor::network::HELPER => abide_executor::network::main(rest),
        [_, first] if first == abide_activities::jq::HELPER => abide_activities::jq::main(),
        [_, first] if first == abide_harness::HELPER => abide_harness::bridge(),
        _ => cli::main(),
    }
}

/// Differs between any two builds, also of one version.
fn build_id() -> String {
    buildid::build_id().map(hex::encode).unwrap_or_else(|| env!("CARGO_PKG_VERSION").to_owned())
}

/// A variable that is set to nothing counts as not set.
fn env(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

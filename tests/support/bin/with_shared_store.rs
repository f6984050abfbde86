//! Runs a command, such as the end-to-end tests, with PostgreSQL and SeaweedFS in place of each stack's own store.

use std::process::{Command, ExitCode};

use abide_tests::services::SharedStore;

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let (words, store) = (std::env::args().skip(1).collect::<Vec<_>>(), SharedStore::start().await);
    let status = Command::new(&words[0]).args(&words[1..]).envs(&store.env).status().unwrap();
    if status.success() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

//! The argument by which a command names a run.

use clap::Args;

#[derive(Args)]
pub struct RunRef {
    /// The run's id, or the start of it
    pub run: String,
}

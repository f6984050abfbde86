//! The arguments of `abide download`.

use std::path::PathBuf;

use clap::Args;

use crate::run_ref::RunRef;

#[derive(Args)]
pub struct DownloadArgs {
    #[command(flatten)]
    pub run: RunRef,
    /// By default all
    pub names: Vec<String>,
    /// Where to save them
    #[arg(short, long, value_name = "FOLDER", default_value = ".")]
    pub output: PathBuf,
    /// Replace files that are there
    #[arg(long)]
    pub force: bool,
    /// Save what the run or a rejection has overwritten, in place of artifacts. Names are then files or folders
    #[arg(long)]
    pub overwritten: bool,
}

//! Where a run's processes live. All spawning goes through [`Executor`], so a sandbox can do it from afar.

mod local;

use std::{collections::BTreeMap, path::PathBuf};

pub use local::Local;
use tokio::io::{AsyncRead, AsyncWrite};

#[async_trait::async_trait]
pub trait Executor: Send + Sync {
    async fn spawn(&self, launch: Launch) -> Result<Process, Error>;
}

#[derive(Clone)]
pub struct Launch {
    pub program: String,
    pub args: Vec<String>,
    pub folder: PathBuf,
    /// All that the process gets, beyond a short list of harmless settings such as `PATH`.
    pub env: BTreeMap<String, String>,
}

pub struct Process {
    pub stdin: Box<dyn AsyncWrite + Send + Unpin>,
    pub stdout: Box<dyn AsyncRead + Send + Unpin>,
    pub stderr: Box<dyn AsyncRead + Send + Unpin>,
    /// Whether it ended with status 0.
    pub succeeded: tokio::sync::oneshot::Receiver<bool>,
    pub leash: Leash,
}

/// Dropping it ends the process and its descendants. So does the worker's death, by any signal.
pub type Leash = Box<dyn Send + Sync>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("its working folder {0} does not exist; set `stdio.working_dir`, or apply its file again")]
    NoFolder(PathBuf),
    #[error(
        "the program `{0}` was not found; install it or give its full path. If it is new on your PATH, run `abide down` first"
    )]
    NoProgram(String),
    #[error("`{program}` cannot be started: {source}")]
    Spawn { program: String, source: std::io::Error },
}

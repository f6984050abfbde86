//! What the command line needs of the worker on this machine. The worker's crate implements it.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use anyhow::Result;
use tokio::time::Instant;

use crate::{connection::Connection, output};

/// How long a command waits for a local worker to come up.
pub const START_LIMIT: Duration = Duration::from_secs(90);
/// The pause between two attempts to reach a worker that is awaited.
pub const POLL_INTERVAL: Duration = Duration::from_millis(20);

/// Gives the stack in `ABIDE_HOME`, and creates that folder if need be.
pub type OpenLocalStack = fn() -> Result<Arc<dyn LocalStack>>;

/// The worker of one home folder, which may or may not be running.
#[async_trait::async_trait]
pub trait LocalStack: Send + Sync {
    fn home(&self) -> &Path;

    fn worker_log(&self) -> PathBuf;

    /// Connects to the worker if it runs, and starts none.
    async fn try_connect(&self) -> Result<Option<Connection>>;

    /// Like [`Self::start_and_wait`], but first stops a background worker of another build.
    async fn connect_to_this_build(&self) -> Result<Connection>;

    /// Starts a worker if none runs, and waits until one answers, of whichever build.
    async fn start_and_wait(&self) -> Result<Connection>;
}

/// Tells the user, once, that the command waits for a worker.
pub struct WaitNotice {
    due_at: Option<Instant>,
}

impl WaitNotice {
    pub fn start() -> Self {
        Self { due_at: Some(Instant::now() + Duration::from_secs(3)) }
    }

    pub fn print_if_due(&mut self) {
        if self.due_at.is_some_and(|due_at| Instant::now() > due_at) {
            self.due_at = None;
            output::note("Waiting for the worker…");
        }
    }
}

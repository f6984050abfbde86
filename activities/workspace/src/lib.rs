//! A run's files and commands, on its host.
//!
//! The folder is a working copy. What counts is the latest snapshot in the store, which another worker can restore.

mod blobs;
pub mod changes;
mod commands;
mod edit;
mod git;
mod git_egress;
mod jobs;
mod journal;
mod layout;
mod opening;
mod output;
mod program;
mod push;
mod read;
mod restore;
mod rules;
mod scan;
mod search;
mod secrets;
mod slot;
mod tree;
mod undo;
mod walk;

/// For the fuzz targets.
#[doc(hidden)]
pub mod parsers {
    pub use crate::{
        edit::replaced,
        layout::{native, text},
        output::take_text,
        read::decoded,
        secrets::secret_in,
    };
}

use std::{io, sync::Arc};

use abide_executor::Executor;
use abide_proto::{
    failure::{Code, Failure},
    id::RunId,
    mask::Mask,
    review::Changes,
};
use abide_store::Snapshot;
pub use commands::Sighting;
pub use edit::Edit;
pub use jobs::{Handle, Job, Place};
pub use journal::{Entry, Journal, Tenant};
pub use opening::{Brief, Means};
pub use output::Page;
use parking_lot::Mutex;
pub use program::{Program, Ran};
pub use search::Grep;
pub use slot::Grounds;

use crate::{blobs::Blobs, commands::Commands, git::Git, layout::Layout, secrets::Secrets, tree::Tree};

pub struct Workspace {
    journal: Arc<dyn Journal>,
    run: RunId,
    grounds: Grounds,
    executor: Arc<dyn Executor>,
    git: Git,
    disk: Arc<Disk>,
    commands: Commands,
    /// Held over an edit and its snapshot.
    state: tokio::sync::Mutex<State>,
}

/// What work on another thread needs.
struct Disk {
    layout: Layout,
    blobs: Blobs,
    secrets: Mutex<Secrets>,
}

struct State {
    /// As the store has it.
    recorded: Snapshot,
    baseline: Tree,
    /// From the latest scan, which spares the next one reading what has not changed.
    head: Tree,
}

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Store(#[from] abide_store::Error),
    /// The run cannot go on with this workspace.
    #[error(transparent)]
    Failed(#[from] Failure),
    /// One call cannot be done. The text is for the model.
    #[error("{0}")]
    Refused(String),
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        Code::WorkspaceUnavailable.because(format!("the workspace cannot be read or written: {error}")).into()
    }
}

impl Workspace {
    /// Of the run's secrets, and of the values in the workspace's secret files.
    pub fn mask(&self) -> Arc<Mask> {
        self.disk.mask()
    }

    /// Stores what has changed since the last one.
    pub async fn snapshot(&self) -> Result<()> {
        self.snapshot_locked(&mut *self.state.lock().await).await
    }

    pub async fn stop_commands(&self) {
        self.commands.stop_all().await;
    }

    /// Ends the commands that still run, and gives all that differs from the baseline.
    pub async fn final_changes(&self) -> Result<Changes> {
        self.commands.stop_all().await;
        let mut state = self.state.lock().await;
        self.snapshot_locked(&mut state).await?;
        Ok(changes::between(&state.baseline, &state.head, &state.recorded.earlier))
    }

    async fn snapshot_locked(&self, state: &mut State) -> Result<()> {
        let (baseline, cache, touched) = (state.baseline.clone(), state.head.clone(), state.recorded.touched.clone());
        state.head = self.disk.work(move |disk| scan::against(disk, &baseline, &cache, &touched)).await?;
        let edited = !changes::between(&state.baseline, &state.head, &state.recorded.earlier).is_empty();
        self.record(state, Snapshot { head: state.head.digest().clone(), edited, ..state.recorded.clone() }).await
    }

    async fn record(&self, state: &mut State, snapshot: Snapshot) -> Result<()> {
        if snapshot != state.recorded {
            self.journal.note(self.run, Entry::Snapshot(snapshot.clone().into())).await?;
            state.recorded = snapshot;
        }
        Ok(())
    }
}

impl Disk {
    /// By its name, or by that of a link to it.
    fn is_secret(&self, path: &str) -> bool {
        abide_proto::workspace::is_secret(path) || self.secrets.lock().targets.contains(path)
    }

    /// On a thread of its own, so that heartbeats and leases go on.
    async fn work<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Self) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let disk = self.clone();
        match tokio::task::spawn_blocking(move || work(&disk)).await {
            Ok(result) => result,
            Err(_) => Err(Code::Internal.because("work on the workspace broke off; the worker's log has more").into()),
        }
    }

    fn mask(&self) -> Arc<Mask> {
        self.secrets.lock().mask.clone()
    }
}

/// For a path that the model has named.
fn refusal(path: &str) -> impl Fn(io::Error) -> Error {
    move |error| {
        Error::Refused(match error.kind() {
            io::ErrorKind::NotFound => format!("`{path}` does not exist. Use ls or glob to find it."),
            _ => format!("`{path}`: {error}"),
        })
    }
}

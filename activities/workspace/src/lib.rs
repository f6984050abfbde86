//! A run's files and commands, on its host.
//!
//! The folder is a working copy. What counts is the latest snapshot in the store, which another worker can restore. A local
//! folder is the user's own. A managed folder is one that abide has created, such as a clone.
//!
//! This crate reaches the store only through the traits of `abide_workspace_storage`.

mod access;
mod authorship;
mod blobs;
mod blocked;
mod cache;
pub mod changes;
mod commands;
mod copy_budget;
mod dependencies;
mod edit;
mod enclosing_repository;
mod encrypted;
mod file_count;
mod git;
mod git_dependencies;
mod git_egress;
mod ignore_rules;
mod ignored_listing;
mod inventory;
mod jobs;
mod late_review;
mod layout;
mod merge;
mod opening;
mod output;
mod paths;
mod program;
mod push;
mod read;
mod rescan;
mod restore;
mod revision;
mod run_info;
pub mod saved_files;
mod scan;
mod search;
mod secrets;
#[cfg(test)]
mod tests;
mod text_file;
mod tool_settings;
mod tree;
mod undo;
mod walk;
mod workspace_root;

/// The fuzz targets call these functions.
#[doc(hidden)]
pub mod parsers {
    pub use crate::{
        output::take_text,
        paths::{native, text},
        secrets::secret_in,
    };
}

use std::{io, sync::Arc};

use abide_executor::Executor;
use abide_mask::Mask;
use abide_proto::{
    failure::{Code, Failure},
    id::RunId,
    review::Changes,
    store_error::StoreError,
};
use abide_workspace_storage::{Snapshot, WorkspaceRequest, WorkspaceStore};
pub use commands::{CommandReport, Stdin};
pub use edit::Edit;
pub use jobs::{Job, JobRunner, WorkspaceHandle};
pub use late_review::{LateReview, finish_interrupted_reviews};
pub use opening::WorkspaceDeps;
pub use output::OutputPage;
use parking_lot::Mutex;
pub use program::{Program, ProgramOutput};
pub use run_info::WorkspaceRunInfo;
pub use search::Grep;
pub use text_file::{TextFile, invalid_text_note};
pub use undo::Rejection;
pub use workspace_root::{WorkspaceRoot, remove_unless_in_use};

use crate::{
    authorship::Authors, blobs::Blobs, commands::Commands, git::Git, inventory::Inventory, layout::Layout,
    secrets::Secrets, tree::Tree,
};

/// The open workspace of one run, which its sub-agents share.
pub struct Workspace {
    workspace_store: Arc<dyn WorkspaceStore>,
    run: RunId,
    workspace_root: WorkspaceRoot,
    executor: Arc<dyn Executor>,
    git: Git,
    disk: Arc<Disk>,
    commands: Commands,
    authors: Authors,
    /// This lock is held during an edit and its snapshot.
    state: tokio::sync::Mutex<State>,
}

/// The parts of a workspace that blocking file operations need.
struct Disk {
    layout: Layout,
    blobs: Blobs,
    secrets: Mutex<Secrets>,
}

#[derive(Clone)]
struct State {
    /// The snapshot as the store has it.
    recorded: Snapshot,
    baseline: Tree,
    /// The result of the latest scan. It lets the next scan skip the files that have not changed.
    head: Tree,
    /// The inventory that `recorded` names, once it has been read.
    inventory: Option<Arc<Inventory>>,
}

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Store(#[from] StoreError),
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
    /// Returns the mask for the run's secrets, and for the values in the workspace's secret files.
    pub fn mask(&self) -> Arc<Mask> {
        self.disk.mask()
    }

    /// Stores what has changed since the last snapshot.
    pub async fn snapshot(&self) -> Result<()> {
        self.snapshot_locked(&mut *self.state.lock().await).await
    }

    pub async fn stop_commands(&self) {
        self.commands.stop_all().await;
    }

    /// Ends the commands that still run, and returns all that differs from the baseline.
    pub async fn final_changes(&self) -> Result<Changes> {
        self.commands.stop_all().await;
        let mut state = self.state.lock().await;
        self.authors.clear();
        self.snapshot_locked(&mut state).await?;
        Ok(changes::between(&state.baseline, &state.head, &state.recorded))
    }

    async fn snapshot_locked(&self, state: &mut State) -> Result<()> {
        // An activity that ends during the scan may write behind it, so the next author is settled first.
        let next_author = self.authors.current();
        let mut next = state.clone();
        let rescan = move |disk: &Disk| rescan::rescan(disk, &mut next, next_author).map(|failure| (next, failure));
        let (next, failure) = self.disk.run_blocking(rescan).await?;
        if next.recorded != state.recorded {
            self.workspace_store.save(self.run, WorkspaceRequest::Scan(next.recorded.clone().into())).await?;
        }
        *state = next;
        failure.map_or(Ok(()), |failure| Err(failure.into()))
    }

    /// Closes a workspace whose run has ended or moved. A last scan records what the agent has done until now.
    fn close(self: &Arc<Self>) {
        self.commands.tell_all_to_stop();
        let Ok(runtime) = tokio::runtime::Handle::try_current() else { return };
        if self.authors.current() == abide_proto::review::Author::Person {
            return;
        }
        let workspace = self.clone();
        runtime.spawn(async move {
            // It is refused if the run has moved, and then the next host scans.
            let _ = workspace.final_changes().await;
        });
    }

    async fn save_snapshot(&self, state: &mut State, snapshot: Snapshot) -> Result<()> {
        if snapshot != state.recorded {
            self.workspace_store.save(self.run, WorkspaceRequest::Snapshot(snapshot.clone().into())).await?;
            state.recorded = snapshot;
        }
        Ok(())
    }
}

impl Disk {
    /// A file is secret by its own name, or by the name of a link to it.
    fn is_secret(&self, path: &str) -> bool {
        abide_proto::workspace::is_secret(path) || self.secrets.lock().targets.contains(path)
    }

    /// Runs on a blocking thread, so that lease renewals continue.
    async fn run_blocking<T: Send + 'static>(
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

/// Turns an I/O error on a path that the model has named into a refusal for the model.
fn path_error(path: &str) -> impl Fn(io::Error) -> Error {
    move |error| {
        Error::Refused(match error.kind() {
            io::ErrorKind::NotFound => format!("`{path}` does not exist. Use ls or glob to find it."),
            _ => format!("`{path}`: {error}"),
        })
    }
}

//! Finds what a run has changed in its workspace.

use abide_proto::{id::RunId, review::Changes};
use abide_rules::file_review::StoredChanges;
use abide_workspace::{LateReview, changes};

use crate::{Result, Runs};

impl Runs {
    /// Until a change set is captured, the run's latest snapshot tells what it has changed.
    pub async fn changes(&self, run: RunId) -> Result<(Changes, Option<StoredChanges>)> {
        Ok(match (self.store.change_set(run).await?, self.store.last_snapshot_of(run).await?) {
            (Some(set), _) => (set.changes.clone(), Some(set)),
            (None, Some(snapshot)) => (changes::of(&self.store, &snapshot).await?, None),
            (None, None) => (Changes::default(), None),
        })
    }

    /// A run that was stopped in the middle of a command may lack its last snapshot.
    pub async fn complete_snapshot(&self, run: RunId) -> Result<()> {
        if let Some(late) = LateReview::of(&self.store, &self.workspace_root, run).await? {
            late.complete_snapshot().await?;
        }
        Ok(())
    }
}

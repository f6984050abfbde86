//! Removes this machine's folders of the sessions and runs that the store no longer has.

use std::{path::PathBuf, time::Duration};

use abide_workspace::remove_unless_in_use;
use tokio::time::{Instant, sleep};

use super::unfinished;
use crate::{Result, Runs};

/// A worker lets go of an ended run's folder within five seconds.
const WAIT_FOR_RELEASE: Duration = Duration::from_secs(30);

impl Runs {
    /// Returns a folder that is still in use, if there is one. Each worker of a cluster does this from time to time.
    pub async fn remove_orphaned_folders(&self) -> Result<Option<PathBuf>> {
        for (owner, folder) in self.workspace_root.folders_of_sessions() {
            if self.store.has_session_or_run(owner).await? {
                continue;
            }
            let path = folder.clone();
            let removal = tokio::task::spawn_blocking(move || remove_unless_in_use(&path));
            match removal.await.expect("the removal does not panic") {
                Ok(true) => {}
                Ok(false) => return Ok(Some(folder)),
                Err(error) => return Err(unfinished(format!("{} cannot be removed ({error})", folder.display()))),
            }
        }
        Ok(None)
    }

    pub(super) async fn await_removal_of_orphaned_folders(&self) -> Result<()> {
        let deadline = Instant::now() + WAIT_FOR_RELEASE;
        while let Some(folder) = self.remove_orphaned_folders().await? {
            if Instant::now() > deadline {
                return Err(unfinished(format!("{} is still in use", folder.display())));
            }
            sleep(Duration::from_millis(100)).await;
        }
        Ok(())
    }
}

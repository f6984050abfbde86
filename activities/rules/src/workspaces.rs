//! Who may record a workspace's state, which local folders a run claims, and how much it may publish.
//!
//! A run's host epoch goes up each time that the run moves to another worker. A writer names the epoch that it was given.

use std::path::Path;

use abide_proto::{
    run::RunState,
    store_error::{StoreError, StoreResult},
};

use crate::plan::RunSpec;

const MAX_ARTIFACTS: i64 = 100;

/// Only the run's current host may write for it, and only until the run has ended.
pub fn require_current_host(state: RunState, run_epoch: i64, writer_epoch: i64) -> StoreResult<()> {
    if state.is_final() {
        return Err(StoreError::Stopped);
    }
    if writer_epoch != run_epoch {
        return Err(StoreError::Fenced);
    }
    Ok(())
}

/// Whether the result of a scan is recorded.
#[derive(Debug, PartialEq, Eq)]
pub enum ScanDecision {
    Record,
    /// It is recorded only if the run has no change set yet, and no later run has taken over its workspace.
    RecordIfUnreviewed,
}

/// A scan is still accepted after a run was cancelled or has failed, since its commands are stopped only then.
///
/// A writer without an epoch is not the run's host, and may only scan for a run that has ended.
pub fn decide_scan(state: RunState, run_epoch: i64, writer_epoch: Option<i64>) -> StoreResult<ScanDecision> {
    let may_write = match writer_epoch {
        Some(writer_epoch) => writer_epoch == run_epoch,
        None => state.is_final(),
    };
    match state {
        _ if !may_write => Err(StoreError::Fenced),
        RunState::Completed => Err(StoreError::Stopped),
        ended if ended.is_final() => Ok(ScanDecision::RecordIfUnreviewed),
        _ => Ok(ScanDecision::Record),
    }
}

/// Returns the local folders that no other run may write to while this one lives. A sub-agent works under its parent's claim.
pub fn folders_to_claim(run_spec: &RunSpec) -> Vec<&Path> {
    let mut folders: Vec<&Path> = Vec::new();
    if run_spec.edits() && run_spec.depth == 0 {
        for (_, folder) in run_spec.inputs.folders() {
            folders.push(folder);
        }
    }
    folders
}

/// Returns the stored name of a claim. Two folders overlap exactly if one's name starts with the other's.
pub fn folder_claim(machine: &str, folder: &Path) -> String {
    format!("{machine}:{}/", folder.display())
}

/// `other_artifacts` counts the run's artifacts, except one that the new artifact replaces.
pub fn require_room_for_artifact(other_artifacts: i64) -> StoreResult<()> {
    if other_artifacts >= MAX_ARTIFACTS {
        return Err(StoreError::Refused(format!(
            "a run may publish {MAX_ARTIFACTS} files; put the rest into an archive"
        )));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_current_host_of_a_live_run_may_write() {
        assert!(require_current_host(RunState::Running, 2, 2).is_ok());
        assert!(matches!(require_current_host(RunState::Running, 2, 1), Err(StoreError::Fenced)));
        for writer_epoch in [1, 2] {
            assert!(matches!(require_current_host(RunState::Failed, 2, writer_epoch), Err(StoreError::Stopped)));
        }
    }

    #[test]
    fn a_live_run_takes_scans_only_from_its_host() {
        assert_eq!(decide_scan(RunState::Running, 2, Some(2)).unwrap(), ScanDecision::Record);
        for writer_epoch in [Some(1), None] {
            assert!(matches!(decide_scan(RunState::Running, 2, writer_epoch), Err(StoreError::Fenced)));
        }
    }

    #[test]
    fn an_ended_run_takes_a_last_scan_unless_it_has_completed() {
        for writer_epoch in [Some(2), None] {
            for state in [RunState::Cancelled, RunState::Failed, RunState::Terminated] {
                assert_eq!(decide_scan(state, 2, writer_epoch).unwrap(), ScanDecision::RecordIfUnreviewed);
            }
            assert!(matches!(decide_scan(RunState::Completed, 2, writer_epoch), Err(StoreError::Stopped)));
        }
        assert!(matches!(decide_scan(RunState::Cancelled, 2, Some(1)), Err(StoreError::Fenced)));
    }

    #[test]
    fn a_claim_covers_subfolders_on_the_same_machine_only() {
        let project = folder_claim("laptop", Path::new("/src/app"));
        assert!(folder_claim("laptop", Path::new("/src/app/docs")).starts_with(&project));
        assert!(!folder_claim("laptop", Path::new("/src/app2")).starts_with(&project));
        assert!(!folder_claim("server", Path::new("/src/app")).starts_with(&project));
    }

    #[test]
    fn a_run_may_publish_a_hundred_files() {
        assert!(require_room_for_artifact(99).is_ok());
        assert!(require_room_for_artifact(100).unwrap_err().to_string().contains("100 files"));
    }
}

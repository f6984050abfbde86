//! The versions of files that are no longer in a run's workspace, and that a person can get back.

use std::{collections::BTreeMap, fs::File, io::Seek, sync::Arc};

use abide_proto::{
    failure::Code,
    id::RunId,
    review::{Changes, FileDecision, SavedFile, SnapshotFile},
    store_error::StoreResult,
};
use abide_rules::file_review::StoredChanges;
use abide_workspace_storage::ReviewStore;

use crate::{Result, blobs::Blobs};

/// These are what a rejection has overwritten, what the person had saved in a file that the agent changed again, and
/// the ignored or secret files that the agent has replaced. A further version of a path gets a suffix, such as `.~2~`.
pub async fn list(
    store: &dyn ReviewStore,
    run: RunId,
    changes: &Changes,
    set: Option<&StoredChanges>,
) -> StoreResult<Vec<SavedFile>> {
    let mut versions = store.overwritten_files(run).await?;
    versions.extend(changes.own_versions.clone().into_iter().map(|(path, leaf)| SavedFile { path, leaf }));
    for change in changes.files.iter().filter(|change| change.protected) {
        let is_back =
            set.is_some_and(|set| set.reconciled && set.decision(&change.path).is_some_and(FileDecision::reverts));
        if !is_back && let Some(leaf) = &change.before {
            versions.push(SavedFile { path: change.path.clone(), leaf: leaf.clone() });
        }
    }

    let mut by_path = BTreeMap::<String, Vec<SnapshotFile>>::new();
    for SavedFile { path, leaf } in versions {
        let leaves = by_path.entry(path).or_default();
        if !leaves.contains(&leaf) {
            leaves.push(leaf);
        }
    }
    let mut files = Vec::new();
    for (path, leaves) in by_path {
        for (number, leaf) in (1..).zip(leaves) {
            let path = if number == 1 { path.clone() } else { format!("{path}.~{number}~") };
            files.push(SavedFile { path, leaf });
        }
    }
    Ok(files)
}

/// Returns a temporary file with the decrypted content. It has no name, and is positioned at its start.
pub async fn content(store: &(impl ReviewStore + Clone + 'static), org: &str, leaf: SnapshotFile) -> Result<File> {
    let blobs = Blobs::new(Arc::new(store.clone()), store.secret_files_key(org));
    let read = move || -> Result<File> {
        let mut file = blobs.write_content(&leaf, tempfile::tempfile()?)?;
        file.rewind()?;
        Ok(file)
    };
    tokio::task::spawn_blocking(read).await.map_err(|_| Code::Internal.because("reading a saved file broke off"))?
}

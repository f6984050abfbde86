//! Compares two snapshots, and renders the result as diffs or as a patch. This needs only the store, and no folder.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    os::unix::fs::PermissionsExt,
    sync::Arc,
};

use abide_executor::Executor;
use abide_proto::{
    review::{Change, Changes, SnapshotFile},
    store_error::StoreResult,
    workspace::is_secret,
};
use abide_workspace_storage::{BlobStore, Snapshot};
use similar::TextDiff;

use crate::{
    Error, Result, copy_budget,
    git::Git,
    paths::{native, parent_folders},
    tree::Tree,
};

const MAX_IGNORED: usize = 100;

pub async fn of(store: &dyn BlobStore, snapshot: &Snapshot) -> StoreResult<Changes> {
    if !snapshot.edited && snapshot.ignored.folders.is_empty() {
        return Ok(Changes::default());
    }
    let head = Tree::load(store, &snapshot.head, None).await?;
    Ok(between(&Tree::load(store, &snapshot.baseline, Some(&head)).await?, &head, snapshot))
}

/// The snapshot adds what the two trees do not say.
pub(crate) fn between(baseline: &Tree, head: &Tree, snapshot: &Snapshot) -> Changes {
    let earlier = &snapshot.earlier;
    let mut sides: BTreeMap<_, _> =
        baseline.differences(head).into_iter().map(|(path, old, new)| (path, (old, new))).collect();
    sides.extend(earlier.iter().map(|(path, leaf)| (path.clone(), (Some(leaf.clone()), head.leaf(path).cloned()))));
    let is_unstored = |path: &str, before: &Option<SnapshotFile>| {
        is_secret(path) || matches!(before, Some(SnapshotFile::Secret { .. }))
    };
    // The copy of an ignored file is older than what a file tool found there.
    sides.retain(|path, (before, _)| is_unstored(path, before) || !snapshot.ignored.changed.contains_key(path));
    let mut changes = Changes::default();
    let mut deleted = BTreeMap::<_, Vec<_>>::new();
    let mut deleted_secrets = BTreeMap::new();
    let ignored = head.all_ignored(Some(baseline)).into_iter().map(|(path, _)| path);
    changes.ignored = ignored.filter(|path| !baseline.ignores(path)).take(MAX_IGNORED).collect();
    for (path, (before, after)) in sides.into_iter().filter(|(_, (before, after))| before != after) {
        if is_unstored(&path, &before) {
            if let (Some(secret), None) = (before, after) {
                deleted_secrets.insert(secret, path.clone());
            }
            changes.secrets.push(path);
        } else if let (Some(leaf @ SnapshotFile::File { size: 1.., .. }), None) = (&before, &after) {
            deleted.entry(leaf.sha256()).or_default().push(Change::new(path, before, after));
        } else {
            changes.files.push(Change::new(path, before, after));
        }
    }
    // A rename is a file whose content has gone from one place and appeared in another.
    for change in changes.files.iter_mut().filter(|change| change.before.is_none()) {
        if let Some(old_path) = change.after.as_ref().and_then(|leaf| deleted_secrets.remove(leaf)) {
            changes.secrets.retain(|path| *path != old_path);
            change.old_path = Some(old_path);
            change.before = change.after.clone();
            continue;
        }
        let content = change.after.as_ref().filter(|leaf| leaf.size() > 0).and_then(SnapshotFile::sha256);
        let Some(same_content) = deleted.get_mut(&content).filter(|same_content| !same_content.is_empty()) else {
            continue;
        };
        let has_same_name = |removed: &Change| removed.path.rsplit('/').next() == change.path.rsplit('/').next();
        let removed = same_content.swap_remove(same_content.iter().position(has_same_name).unwrap_or(0));
        change.old_path = Some(removed.path);
        change.before = removed.before;
    }
    changes.files.extend(deleted.into_values().flatten());
    add_ignored_files(&mut changes, baseline, head, snapshot);
    add_authorship(&mut changes, head, snapshot);
    changes.files.sort_by(|a, b| (a.protected, &a.path).cmp(&(b.protected, &b.path)));
    changes
}

fn add_ignored_files(changes: &mut Changes, baseline: &Tree, head: &Tree, snapshot: &Snapshot) {
    let renamed: BTreeSet<String> = changes.files.iter().filter_map(|change| change.old_path.clone()).collect();
    for (path, (before, after)) in snapshot.ignored.changed.iter().filter(|(path, _)| !renamed.contains(*path)) {
        if is_secret(path) && !changes.secrets.contains(path) {
            changes.secrets.push(path.clone());
        }
        changes.ignored.retain(|new| new != path);
        let mut change = Change { protected: true, ..Change::new(path.clone(), before.clone(), after.clone()) };
        if !copy_budget::has_priority(path) {
            change.folder =
                parent_folders(path).find(|folder| baseline.ignores(folder) || head.ignores(folder)).map(Into::into);
        }
        changes.files.push(change);
    }
    changes.folders = snapshot.ignored.folders.clone();
    changes.lost = snapshot.ignored.lost.iter().filter(|path| !renamed.contains(*path)).cloned().collect();
}

fn add_authorship(changes: &mut Changes, head: &Tree, snapshot: &Snapshot) {
    let shared = &snapshot.authorship.shared;
    for change in &mut changes.files {
        let why = change.sides().iter().find_map(|(path, ..)| shared.get(*path)).map(|(why, _)| *why);
        change.shared = why;
    }
    for (path, (_, version)) in shared {
        let current = snapshot.ignored.changed.get(path).map_or(head.leaf(path), |(_, after)| after.as_ref());
        match (version, current) {
            (None | Some(SnapshotFile::Secret { .. }), _) => {}
            (Some(SnapshotFile::Encrypted { mark, .. }), Some(SnapshotFile::Secret { mark: current }))
                if mark == current => {}
            (Some(version), current) if Some(version) == current => {}
            (Some(version), _) => drop(changes.own_versions.insert(path.clone(), version.clone())),
        }
    }
    changes.own_edits = snapshot.authorship.own_edits.iter().cloned().collect();
}

/// Returns the change's hunks, or None if it cannot be shown or leaves the content as it was.
pub async fn diff(store: &dyn BlobStore, change: &Change) -> StoreResult<Option<String>> {
    if change.protected || change.hidden().is_some() || change.keeps_content() {
        return Ok(None);
    }
    let old = shown_content(store, change.before.as_ref()).await?;
    let new = shown_content(store, change.after.as_ref()).await?;
    Ok(tokio::task::spawn_blocking(move || hunks(&old, &new)).await.ok())
}

async fn shown_content(store: &dyn BlobStore, leaf: Option<&SnapshotFile>) -> StoreResult<Vec<u8>> {
    match leaf {
        Some(SnapshotFile::File { sha256, .. }) => store.blob(sha256).await,
        Some(SnapshotFile::Link { target }) => Ok(format!("{target}\n").into()),
        Some(SnapshotFile::Secret { .. } | SnapshotFile::Encrypted { .. }) | None => Ok(Vec::new()),
    }
}

fn hunks(old: &[u8], new: &[u8]) -> String {
    // Only a line feed ends a line, as in git.
    let lines = |bytes: &[u8]| -> Vec<String> {
        let line = |line: &[u8]| {
            line.utf8_chunks().map(|chunk| format!("{}{}", chunk.valid(), chunk.invalid().escape_ascii())).collect()
        };
        bytes.split_inclusive(|byte| *byte == b'\n').map(line).collect()
    };
    let old = lines(old);
    let new = lines(new);
    let old: Vec<&str> = old.iter().map(|line| &**line).collect();
    let new: Vec<&str> = new.iter().map(|line| &**line).collect();
    let mut config = TextDiff::configure();
    config.newline_terminated(true).timeout(std::time::Duration::from_secs(2));
    config.diff_slices(&old, &new).unified_diff().to_string()
}

/// Returns a patch for `git apply` that is exact to the byte. A file that is ignored or holds a secret is left out.
pub async fn patch(
    store: &dyn BlobStore,
    executor: Arc<dyn Executor>,
    changes: &Changes,
    reverse: bool,
) -> Result<Vec<u8>> {
    let folder = tempfile::tempdir()?;
    let [old, new] = if reverse { ["b", "a"] } else { ["a", "b"] }.map(|side| folder.path().join(side));
    [&old, &new].into_iter().try_for_each(fs::create_dir)?;
    let files = changes.files.iter().filter(|change| change.fits_in_patch());
    for (path, before, after) in files.flat_map(Change::sides) {
        for (side, leaf) in [(&old, before), (&new, after)] {
            let Some(leaf) = leaf else { continue };
            let place = side.join(native(path));
            fs::create_dir_all(place.parent().unwrap_or(side))?;
            match leaf {
                SnapshotFile::File { sha256, size, mode, .. } => {
                    let file = store.copy_blob(sha256, *size, fs::File::create_new(place)?).await?;
                    file.set_permissions(fs::Permissions::from_mode(mode & 0o777 | 0o400))?;
                }
                SnapshotFile::Link { target } => std::os::unix::fs::symlink(native(target), place)?,
                SnapshotFile::Secret { .. } | SnapshotFile::Encrypted { .. } => {}
            }
        }
    }
    let git = Git { executor, tokens: Default::default() };
    let unaffected = git
        .at(folder.path())
        .env("GIT_CONFIG_GLOBAL", "/dev/null")
        .env("GIT_CONFIG_NOSYSTEM", 1)
        .env("GIT_DIR", "none");
    let args = ["diff", "--no-index", "--binary", "--no-prefix", "--no-renames", "a", "b"];
    unaffected
        .allowing_differences()
        .run(&args)
        .await
        .map_err(|why| Error::Refused(format!("the patch cannot be made: {why}")))
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_diff_shows_line_ends_and_foreign_bytes() {
        assert_eq!(
            super::hunks(b"same\ncaf\xe9\r\nend\n", b"same\ncaf\xe8\nend"),
            "@@ -1,3 +1,3 @@\n same\n-caf\\xe9\r\n-end\n+caf\\xe8\n+end\n\\ No newline at end of file\n"
        );
    }
}

//! Puts files in place. Each appears whole or not at all, so all of this can be done again after a crash.

use std::{
    collections::BTreeSet,
    fs::{File, Permissions},
    io,
    os::unix::{ffi::OsStrExt, fs::PermissionsExt},
    path::Path,
};

use abide_proto::review::SnapshotFile;
use cap_std::fs::{Dir, OpenOptions};

use crate::{
    Disk, Result,
    paths::{DRAFT_FILE_NAME, native, parent_folders, text},
    scan,
    tree::Tree,
};

/// Writes a temporary file, and renames it to the path. `fill` gets that file empty.
pub(crate) fn replace<E: From<io::Error>>(
    dir: &Dir,
    path: &Path,
    fill: impl FnOnce(File) -> Result<File, E>,
) -> Result<(), E> {
    let draft = clear_draft(dir, path)?;
    let file = dir.open_with(&draft, OpenOptions::new().write(true).create_new(true))?.into_std();
    if let Ok(old) = dir.symlink_metadata(path) {
        use cap_std::fs::MetadataExt;
        // Only root may change a file's owner, and only root needs to.
        let _ = std::os::unix::fs::fchown(&file, Some(old.uid()), Some(old.gid()));
        if old.is_file() {
            file.set_permissions(Permissions::from_mode(old.mode() & 0o7777))?;
        }
    }
    let written = fill(file).and_then(|_| Ok(dir.rename(&draft, dir, path)?));
    written.inspect_err(|_| _ = dir.remove_file(&draft))
}

fn clear_draft(dir: &Dir, path: &Path) -> io::Result<std::path::PathBuf> {
    let draft = path.with_file_name(DRAFT_FILE_NAME);
    if let Some(parent) = path.parent().filter(|parent| !parent.as_os_str().is_empty()) {
        dir.create_dir_all(parent)?;
    }
    unless_absent(dir.remove_file(&draft)).map(|()| draft)
}

pub(crate) fn unless_absent(result: io::Result<()>) -> io::Result<()> {
    result.or_else(|error| if is_absent(&error) { Ok(()) } else { Err(error) })
}

fn is_absent(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory)
}

impl Disk {
    /// A secret without a copy cannot be put back, and is skipped.
    pub(crate) fn put(&self, path: &str, leaf: &SnapshotFile) -> Result<()> {
        let (root, rest) = self.layout.locate(path);
        match leaf {
            SnapshotFile::File { mode, .. } | SnapshotFile::Encrypted { mode, .. } => {
                replace(&root.dir, &rest, |file| {
                    // Nobody else may read a private file while it is written.
                    file.set_permissions(Permissions::from_mode(0o600))?;
                    let file = self.blobs.write_content(leaf, file)?;
                    file.set_permissions(Permissions::from_mode(*mode))?;
                    // A managed folder can be restored again.
                    if root.local {
                        file.sync_all()?;
                    }
                    Ok(file)
                })
            }
            SnapshotFile::Link { target } => {
                let draft = clear_draft(&root.dir, &rest)?;
                root.dir.symlink_contents(native(target), &draft)?;
                Ok(root.dir.rename(&draft, &root.dir, &rest)?)
            }
            SnapshotFile::Secret { .. } => Ok(()),
        }
    }

    /// Creates a folder with the tree's mode for it, plus all permissions for its owner. An existing folder stays as it is.
    pub(crate) fn make_folder(&self, path: &str, tree: &Tree) -> io::Result<()> {
        let (root, rest) = self.layout.locate(path);
        let mode = tree.folder(path).map_or(0o755, |folder| folder.mode | 0o700);
        match root.dir.create_dir(&rest) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
            made => made.and_then(|()| root.dir.set_permissions(rest, cap_std::fs::PermissionsExt::from_mode(mode))),
        }
    }

    pub(crate) fn remove(&self, path: &str) -> io::Result<()> {
        let (root, rest) = self.layout.locate(path);
        unless_absent(root.dir.remove_file(rest))
    }

    /// Whether exactly this leaf is at the path, with no link on the way to it. A folder counts as an absent file.
    pub(crate) fn holds(&self, path: &str, leaf: Option<&SnapshotFile>) -> io::Result<bool> {
        let (root, rest) = self.layout.locate(path);
        let found = match self.blocking_ancestor(path) {
            Some(_) => None,
            None => {
                root.dir.symlink_metadata(&rest).map(Some).or_else(|error| unless_absent(Err(error)).map(|()| None))?
            }
        };
        Ok(match (found.filter(|found| !found.is_dir()), leaf) {
            (None, leaf) => leaf.is_none(),
            (Some(found), Some(SnapshotFile::Link { target })) if found.is_symlink() => {
                text(root.dir.read_link_contents(&rest)?.as_os_str().as_bytes()) == *target
            }
            // A scan takes what it cannot read as absent.
            (Some(found), None) => found.is_file() && self.layout.open(path).is_err(),
            (Some(found), Some(leaf)) if found.is_file() => {
                let Ok(file) = self.layout.open(path) else { return Ok(false) };
                let mode = file.metadata()?.permissions().mode() & 0o7777;
                let (sha256, size, binary) = scan::digest_file(file)?;
                match leaf {
                    SnapshotFile::Secret { mark } => *mark == self.blobs.keyed_digest(&sha256),
                    SnapshotFile::Encrypted { mark, mode: copied_mode, .. } => {
                        *mark == self.blobs.keyed_digest(&sha256) && *copied_mode == mode
                    }
                    SnapshotFile::File { .. } | SnapshotFile::Link { .. } => {
                        *leaf == SnapshotFile::File { sha256, size, mode, binary }
                    }
                }
            }
            (Some(_), _) => false,
        })
    }

    /// Returns the first ancestor of the path that exists and is not a folder.
    pub(crate) fn blocking_ancestor<'a>(&self, path: &'a str) -> Option<&'a str> {
        parent_folders(path).find(|folder| {
            let (root, rest) = self.layout.locate(folder);
            root.dir.symlink_metadata(rest).is_ok_and(|found| !found.is_dir())
        })
    }

    /// Makes the managed folders match a tree, and returns the paths that it has written. The `touched` paths count even if
    /// they are ignored.
    pub(crate) fn restore_managed_files(&self, target: &Tree, touched: &BTreeSet<String>) -> Result<Vec<String>> {
        let is_managed = |path: &String| !self.layout.locate(path).0.local;
        let is_secret = |leaf: &Option<SnapshotFile>| matches!(leaf, Some(SnapshotFile::Secret { .. }));
        let found = scan::against(self, target, &Tree::default(), touched)?;
        let mut differences = found.differences(target);
        // A snapshot does not hold secret files, so they are neither written nor removed.
        differences.retain(|(path, _, wanted)| {
            is_managed(path) && !is_secret(wanted) && !abide_proto::workspace::is_secret(path)
        });
        for (path, ..) in differences.iter().filter(|(.., wanted)| wanted.is_none()) {
            self.remove(path)?;
        }
        let top = &self.layout.top.dir;
        // A folder that still has something in it stays.
        found
            .folders_missing_from(target)
            .iter()
            .rev()
            .filter(|path| is_managed(path))
            .for_each(|path| _ = top.remove_dir(native(path)));
        for path in target.folders_missing_from(&found).iter().filter(|path| is_managed(path)) {
            self.make_folder(path, target)?;
        }
        let mut written = Vec::new();
        for (path, leaf) in differences.into_iter().filter_map(|(path, _, wanted)| Some((path, wanted?))) {
            if top.symlink_metadata(native(&path)).is_ok_and(|found| found.is_dir()) {
                top.remove_dir_all(native(&path))?;
            }
            self.put(&path, &leaf)?;
            written.push(path);
        }
        Ok(written)
    }
}

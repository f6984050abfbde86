//! The folders that a worker keeps for sessions.

use std::{
    fs::{self, File},
    io,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use uuid::{Uuid, fmt::Hyphenated};

/// A session's folder is kept this long after its last use, for what snapshots ignore, such as build results.
const KEPT_FOR: Duration = Duration::from_secs(7 * 24 * 3600);

/// Where a worker keeps its workspaces, and the name of its machine.
#[derive(Clone)]
pub struct WorkspaceRoot {
    /// abide's home, which is canonical. Commands cannot read it, except for their own folders in it.
    pub home: PathBuf,
    pub machine: String,
}

/// A folder that this process alone uses, for as long as it holds the lock. A worker that is only suspended keeps its own.
pub(crate) struct LockedFolder {
    pub path: PathBuf,
    _lock: File,
}

impl WorkspaceRoot {
    pub fn new(home: PathBuf) -> Self {
        Self { home, machine: rustix::system::uname().nodename().to_string_lossy().into_owned() }
    }

    /// Returns the reason why a canonical folder cannot be given to an agent, if there is one.
    pub fn reason_to_refuse(&self, folder: &Path) -> Option<String> {
        (self.home.starts_with(folder) || folder.starts_with(&self.home)).then(|| {
            format!(
                "{} overlaps abide's home, {}, which no agent may reach; choose another folder",
                folder.display(),
                self.home.display()
            )
        })
    }

    pub(crate) fn lock_folder(&self, owner: impl std::fmt::Display) -> io::Result<LockedFolder> {
        let mut number = 0;
        loop {
            let path = self.home.join(format!("workspaces/{owner}-{number}"));
            fs::create_dir_all(&path)?;
            let lock = File::create(path.join("lock"))?;
            match lock.try_lock() {
                Ok(()) => return Ok(LockedFolder { path, _lock: lock }),
                Err(fs::TryLockError::WouldBlock) => number += 1,
                Err(fs::TryLockError::Error(error)) => return Err(error),
            }
        }
    }

    /// Lists the folders of workspaces and then of harnesses, each with the id of its session or its run.
    pub fn folders_of_sessions(&self) -> Vec<(Uuid, PathBuf)> {
        let mut folders = Vec::new();
        for parent in ["workspaces", "harnesses"] {
            for folder in fs::read_dir(self.home.join(parent)).into_iter().flatten().flatten() {
                let name = folder.file_name().to_string_lossy().into_owned();
                let owner = name.get(..Hyphenated::LENGTH).and_then(|id| id.parse().ok());
                folders.extend(owner.map(|owner| (owner, folder.path())));
            }
        }
        folders
    }

    /// Removes the folders that have not been used for a week. Their snapshots stay.
    pub fn sweep(&self) {
        for folder in fs::read_dir(self.home.join("workspaces")).into_iter().flatten().flatten() {
            let Ok(lock) = File::open(folder.path().join("lock")) else { continue };
            let is_old =
                lock.metadata().and_then(|lock| lock.modified()).is_ok_and(|used| used + KEPT_FOR < SystemTime::now());
            if is_old
                && lock.try_lock().is_ok()
                && let Err(error) = fs::remove_dir_all(folder.path())
            {
                tracing::warn!(%error, folder = %folder.path().display(), "cannot remove an old workspace");
            }
        }
    }
}

/// Returns false if a process holds the folder's lock.
pub fn remove_unless_in_use(folder: &Path) -> io::Result<bool> {
    let lock = File::open(folder.join("lock"));
    if lock.as_ref().is_ok_and(|lock| lock.try_lock().is_err()) {
        return Ok(false);
    }
    let removed = allow_removal(folder).and_then(|()| fs::remove_dir_all(folder));
    match removed {
        // Another worker of this home may be removing it too.
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(!folder.exists()),
        removed => removed.map(|()| true),
    }
}

/// Some tools, such as Go's, leave folders that cannot be written to.
fn allow_removal(top: &Path) -> io::Result<()> {
    let mut folders = vec![top.to_owned()];
    while let Some(folder) = folders.pop() {
        fs::set_permissions(&folder, fs::Permissions::from_mode(0o700))?;
        for entry in fs::read_dir(folder)? {
            let entry = entry?;
            if entry.file_type()?.is_dir() {
                folders.push(entry.path());
            }
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sessions_folder_is_removed_once_nobody_holds_it() {
        let home = tempfile::tempdir().unwrap();
        let workspace_root = WorkspaceRoot::new(home.path().into());
        let session = Uuid::new_v4();
        let locked = workspace_root.lock_folder(session).unwrap();
        let path = locked.path.clone();
        fs::create_dir_all(home.path().join("harnesses/renewal")).unwrap();
        assert_eq!(workspace_root.folders_of_sessions(), [(session, path.clone())]);
        assert!(!remove_unless_in_use(&path).unwrap());
        locked._lock.unlock().unwrap();
        assert!(remove_unless_in_use(&path).unwrap() && !path.exists());
    }

    #[test]
    fn only_old_folders_that_nobody_holds_are_swept() {
        let home = tempfile::tempdir().unwrap();
        let workspace_root = WorkspaceRoot::new(home.path().into());
        let [held, old, recent] = [(); 3].map(|()| workspace_root.lock_folder("session").unwrap());
        [&held, &old]
            .iter()
            .for_each(|locked_folder| locked_folder._lock.set_modified(SystemTime::UNIX_EPOCH).unwrap());
        [&old, &recent].iter().for_each(|locked_folder| locked_folder._lock.unlock().unwrap());
        workspace_root.sweep();
        assert_eq!([held, old, recent].map(|locked_folder| locked_folder.path.exists()), [true, false, true]);
    }
}

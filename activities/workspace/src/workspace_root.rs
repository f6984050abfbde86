//! The folders that a worker keeps for sessions.

use std::{
    fs::{self, File},
    io,
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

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

#[cfg(test)]
mod tests {
    use super::*;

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

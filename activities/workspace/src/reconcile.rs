//! Carries out a review: takes back what was rejected, and pushes what is left.

use std::{collections::BTreeSet, os::unix::ffi::OsStringExt};

use abide_proto::{
    document::GitSource,
    failure::Code,
    mask::Mask,
    review::Change,
    workspace::{INPUTS, Setting},
};
use abide_store::Snapshot;

use crate::{
    Disk, Error, Grounds, Result, Workspace,
    layout::{native, text},
    opening::{empty, lay_out},
    tree::{Tree, join},
};

impl Workspace {
    /// Returns the files to their baseline. If one cannot be, nothing is written, and the paths in conflict are given.
    pub async fn take_back(&self, rejected: Vec<Change>) -> Result<Vec<String>> {
        let state = self.state.lock().await;
        let baseline = state.baseline.clone();
        self.disk.work(move |disk| disk.take_back(&rejected, &baseline)).await
    }

    /// Makes the files as they are now the baseline of the session's next run.
    pub async fn settle(&self) -> Result<()> {
        let mut state = self.state.lock().await;
        self.snapshot_locked(&mut state).await?;
        let (touched, earlier) = Default::default();
        let settled = Snapshot {
            baseline: state.recorded.head.clone(),
            edited: false,
            touched,
            earlier,
            ..state.recorded.clone()
        };
        self.record(&mut state, settled).await?;
        state.baseline = state.head.clone();
        Ok(())
    }

    /// Pushes an entry's files as one commit, unless they are as they were cloned. Gives the commit.
    ///
    /// It is made in a fresh clone, where nothing of the agent's can run. It depends on the files, the message and the
    /// time alone, so pushing again after a crash changes nothing.
    pub async fn push(
        &self,
        grounds: &Grounds,
        name: &str,
        source: &GitSource,
        branch: &str,
        message: &str,
        time: i64,
    ) -> Result<Option<String>> {
        let state = self.state.lock().await;
        let (Some(files), Some(base)) = (state.head.folder(name).cloned(), state.recorded.commits.get(name)) else {
            return Ok(None);
        };
        let failed = |why: String| -> Error {
            let fix = "check that GIT_TOKEN or the worker's own login may push there";
            Code::WriteBackFailed
                .because(self.mask().text(&format!("{branch} cannot be pushed to {}; {fix}. {why}", source.url)))
                .into()
        };
        let slot = grounds.take(self.run)?;
        let (scratch, folder) = (slot.path.clone(), slot.path.join("files"));
        empty(&folder)?;
        self.git.clone_into(&folder, source, Some(base)).await.map_err(failed)?;
        let disk = Disk::new(lay_out(grounds, &Setting::default(), slot)?, &self.store, Mask::new([]));
        let written = disk.work(move |disk| disk.align(&files)).await?;

        let git = || {
            ["AUTHOR", "COMMITTER"].into_iter().fold(self.git.at(&folder), |git, role| {
                let git =
                    git.env(&format!("GIT_{role}_NAME"), "abide").env(&format!("GIT_{role}_EMAIL"), "abide@localhost");
                git.env(&format!("GIT_{role}_DATE"), format!("@{time} +0000"))
            })
        };
        let pushed = async {
            let paths = written
                .iter()
                .filter(|path| !path.starts_with(INPUTS))
                .flat_map(|path| [native(path).into_vec(), vec![0]]);
            git().run(&["add", "--update"]).await?;
            git()
                .input(paths.flatten().collect())
                .run(&["update-index", "--add", "--replace", "-z", "--stdin"])
                .await?;
            let tree = git().line(&["write-tree"]).await?;
            if tree == git().line(&["rev-parse", "HEAD^{tree}"]).await? {
                return Ok(None);
            }
            let commit =
                git().input(message.into()).line(&["commit-tree", "--no-gpg-sign", "-p", "HEAD", &tree]).await?;
            git()
                .logged_in(&source.url)
                .run(&["push", "--quiet", "origin", &format!("{commit}:refs/heads/{branch}")])
                .await?;
            Ok(Some(commit))
        };
        let commit = pushed.await.map_err(failed);
        let _ = tokio::fs::remove_dir_all(scratch).await;
        commit
    }
}

impl Disk {
    fn take_back(&self, rejected: &[Change], baseline: &Tree) -> Result<Vec<String>> {
        let sides = || rejected.iter().flat_map(|change| change.sides().into_iter().map(|side| (&change.path, side)));
        let going: BTreeSet<_> =
            sides().filter(|(_, (_, before, _))| before.is_none()).map(|(_, (path, ..))| path).collect();
        let (mut conflicts, mut due) = (BTreeSet::new(), Vec::new());
        for (name, (path, before, after)) in sides() {
            // It may have been taken back before a crash, or by hand.
            if self.holds(path, before)? {
                continue;
            }
            let is_clear =
                || self.obstacle(path).is_none_or(|obstacle| going.contains(obstacle)) && self.empties(path, &going);
            if self.holds(path, after)? && (before.is_none() || is_clear()) {
                due.push((path, before));
            } else {
                conflicts.insert(name.clone());
            }
        }
        if !conflicts.is_empty() {
            return Ok(conflicts.into_iter().collect());
        }

        due.iter().filter(|(_, before)| before.is_none()).try_for_each(|(path, _)| self.remove(path))?;
        for path in &going {
            let made = path.rmatch_indices('/').map(|(end, _)| &path[..end]);
            for folder in made.take_while(|folder| baseline.folder(folder).is_none() && !baseline.ignores(folder)) {
                let (root, rest) = self.layout.locate(folder);
                // One that still has something in it stays.
                let _ = root.dir.remove_dir(rest);
            }
        }
        for (path, leaf) in due.into_iter().filter_map(|(path, before)| Some((path, before?))) {
            let (root, rest) = self.layout.locate(path);
            if root.dir.symlink_metadata(&rest).is_ok_and(|found| found.is_dir()) {
                root.dir.remove_dir_all(&rest)?;
            }
            self.put(path, leaf)?;
        }
        Ok(Vec::new())
    }

    /// False if the path is a folder with a file in it that stays.
    fn empties(&self, path: &str, going: &BTreeSet<&str>) -> bool {
        let (root, rest) = self.layout.locate(path);
        if self.obstacle(path).is_some() || !root.dir.symlink_metadata(&rest).is_ok_and(|found| found.is_dir()) {
            return true;
        }
        root.dir.read_dir(rest).is_ok_and(|mut entries| {
            entries.all(|entry| {
                entry.is_ok_and(|entry| {
                    let inner = join(path, &text(entry.file_name().as_encoded_bytes()));
                    going.contains(&*inner)
                        || (entry.file_type().is_ok_and(|kind| kind.is_dir()) && self.empties(&inner, going))
                })
            })
        })
    }
}

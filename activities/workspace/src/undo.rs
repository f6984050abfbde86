//! Returns rejected files to their baseline. It looks first, and writes only if all of them can be.

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
};

use abide_proto::{
    failure::Code,
    review::{Change, Leaf},
    workspace::is_secret,
};
use abide_store::Snapshot;
use rustix::fs::{Access, AtFlags, accessat, statat};

use crate::{
    Disk, Result, Workspace,
    layout::text,
    tree::{Identity, Tree, above, join},
    walk::identity,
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
}

impl Disk {
    /// Gives the paths in conflict.
    pub(crate) fn take_back(&self, rejected: &[Change], baseline: &Tree) -> Result<Vec<String>> {
        let sides = || rejected.iter().flat_map(|change| change.sides().into_iter().map(move |side| (change, side)));
        let going: BTreeSet<_> =
            sides().filter(|(_, (_, before, _))| before.is_none()).map(|(_, (path, ..))| path).collect();
        let (mut conflicts, mut due, mut moves) = (BTreeSet::new(), Vec::new(), self.strays(&going, baseline));
        for (change, (path, before, after)) in sides() {
            // It may have been taken back before a crash, or by hand.
            if self.holds(path, before)? {
                continue;
            }
            let is_clear =
                || self.obstacle(path).is_none_or(|obstacle| going.contains(obstacle)) && self.empties(path, &going);
            // What is not stored, while a secret file is missing, may be all that is left of that.
            let is_last_copy = || {
                change.before.is_none()
                    && matches!(after, Some(Leaf::Secret { .. }))
                    && self.lacks_secret(baseline, rejected)
            };
            if !self.holds(path, after)? || (before.is_some() && !is_clear()) || is_last_copy() {
                conflicts.insert(change.path.clone());
            } else if matches!(before, Some(Leaf::Secret { .. })) {
                moves.insert(change.path.clone(), path.to_owned());
            } else {
                due.push((path, before));
            }
        }
        if !conflicts.is_empty() {
            return Ok(conflicts.into_iter().collect());
        }
        if let Some((path, _)) = due.iter().find(|(path, _)| !self.may_write(path)) {
            let why = format!("`{path}` cannot be taken back, since its folder cannot be written to; allow that");
            return Err(Code::WorkspaceUnavailable.because(why).into());
        }

        for (from, to) in &moves {
            self.make_way(to, baseline)?;
            let ((from_root, from), (to_root, to)) = (self.layout.locate(from), self.layout.locate(to));
            from_root.dir.rename(from, &to_root.dir, to)?;
        }
        due.iter().filter(|(_, before)| before.is_none()).try_for_each(|(path, _)| self.remove(path))?;
        for folder in going.iter().flat_map(|path| made(path, baseline)) {
            let (root, rest) = self.layout.locate(folder);
            // One that still has something in it stays.
            let _ = root.dir.remove_dir(rest);
        }
        for (path, leaf) in due.into_iter().filter_map(|(path, before)| Some((path, before?))) {
            let (root, rest) = self.layout.locate(path);
            if root.dir.symlink_metadata(&rest).is_ok_and(|found| found.is_dir()) {
                root.dir.remove_dir_all(&rest)?;
            }
            self.make_way(path, baseline)?;
            self.put(path, leaf)?;
        }
        Ok(Vec::new())
    }

    /// What the baseline ignored, and the agent has moved among the rejected files: where it is, and where it was. No
    /// snapshot could bring that back.
    fn strays(&self, going: &BTreeSet<&str>, baseline: &Tree) -> BTreeMap<String, String> {
        let missing = baseline.all_ignored(None).into_iter().filter(|(path, _)| self.identity(path).is_none());
        let mut missing: BTreeMap<Identity, String> = missing.map(|(path, identity)| (identity, path)).collect();
        if missing.is_empty() {
            return BTreeMap::new();
        }
        let folders: BTreeSet<_> = going.iter().flat_map(|path| made(path, baseline)).collect();
        let inside = folders.iter().flat_map(|folder| self.entries(folder).unwrap_or_default()).map(|(path, _)| path);
        let is_stray = |path: &String| self.identity(path).is_some_and(|identity| missing.contains_key(&identity));
        let found: BTreeSet<_> =
            going.iter().chain(&folders).map(|path| (*path).to_owned()).chain(inside).filter(is_stray).collect();

        // It goes only where nothing that was approved is in it, or in the new folder around it.
        let leaving = going
            .iter()
            .copied()
            .chain(found.iter().map(String::as_str).filter(|path| !folders.contains(path)))
            .collect();
        let mut moves = BTreeMap::new();
        for path in &found {
            let is_changed = going.contains(&**path) || folders.contains(&**path);
            let around = if is_changed { path } else { above(path).next_back().unwrap_or(path) };
            if self.empties(around, &leaving) && above(path).all(|folder| !moves.contains_key(folder)) {
                moves.extend(
                    self.identity(path).and_then(|identity| missing.remove(&identity)).map(|to| (path.clone(), to)),
                );
            }
        }
        moves
    }

    fn identity(&self, path: &str) -> Option<Identity> {
        let (root, rest) = self.layout.locate(path);
        statat(&root.dir, rest, AtFlags::SYMLINK_NOFOLLOW)
            .ok()
            .filter(|_| self.obstacle(path).is_none())
            .map(|stat| identity(&stat))
    }

    fn lacks_secret(&self, baseline: &Tree, rejected: &[Change]) -> bool {
        let is_missing = |path: String| {
            is_secret(&path)
                && self.identity(&path).is_none()
                && rejected.iter().all(|change| change.old_path.as_ref() != Some(&path))
        };
        baseline
            .nodes("", None)
            .iter()
            .any(|(folder, node)| node.leaves.keys().map(|name| join(folder, name)).any(is_missing))
    }

    fn may_write(&self, path: &str) -> bool {
        let (root, rest) =
            self.layout.locate(above(path).rfind(|folder| self.identity(folder).is_some()).unwrap_or_default());
        self.obstacle(path).is_some() || accessat(&root.dir, rest, Access::WRITE_OK, AtFlags::empty()).is_ok()
    }

    /// Brings back the folders that lead to a path, and the empty ones that went with them.
    fn make_way(&self, path: &str, baseline: &Tree) -> io::Result<()> {
        let Some(gone) = above(path).find(|folder| self.identity(folder).is_none()) else { return Ok(()) };
        let nodes = baseline.folder(gone).map(|folder| folder.nodes(gone, None)).unwrap_or_default();
        let empty = nodes
            .iter()
            .filter(|(_, node)| node.leaves.is_empty() && node.folders.is_empty())
            .map(|(path, _)| format!("{path}/"));
        let leads: Vec<_> = empty.chain([path.to_owned()]).collect();
        leads.iter().flat_map(|path| above(path)).try_for_each(|folder| self.make_folder(folder, baseline))
    }

    /// False if the path is a folder with a file in it that stays.
    fn empties(&self, path: &str, going: &BTreeSet<&str>) -> bool {
        let (root, rest) = self.layout.locate(path);
        if self.obstacle(path).is_some() || !root.dir.symlink_metadata(&rest).is_ok_and(|found| found.is_dir()) {
            return true;
        }
        let goes = |(inner, is_folder): &(String, bool)| {
            going.contains(&**inner) || (*is_folder && self.empties(inner, going))
        };
        self.entries(path).is_ok_and(|entries| entries.iter().all(goes))
    }

    /// Each with whether it is a folder.
    fn entries(&self, path: &str) -> io::Result<Vec<(String, bool)>> {
        let (root, rest) = self.layout.locate(path);
        let describe = |entry: cap_std::fs::DirEntry| {
            Ok((join(path, &text(entry.file_name().as_encoded_bytes())), entry.file_type()?.is_dir()))
        };
        root.dir.read_dir(rest)?.map(|entry| describe(entry?)).collect()
    }
}

/// The folders above a path that the agent has made, innermost first.
fn made<'a>(path: &'a str, baseline: &Tree) -> impl Iterator<Item = &'a str> {
    above(path).rev().take_while(|folder| baseline.folder(folder).is_none() && !baseline.ignores(folder))
}

//! Groups the files of a change set into the entries that a person sees and decides.

use std::{borrow::Cow, collections::BTreeMap};

use serde_json::json;

use super::{ChangeKind, ChangeSet, ShownChange, database_of, list_first};
use crate::{
    id::Digest,
    plain_text::{count, file_name},
};

/// How many of its files an entry names.
const MOST_NAMED: usize = 5;
/// As git writes it.
const FOLDER_MODE: &str = "40000";

/// One file, the files of an ignored folder, or an ignored database with its journals.
pub struct ReviewEntry<'a> {
    /// For several files, a change that stands for all of them. Its digest covers theirs.
    pub shown: Cow<'a, ShownChange>,
    pub files: Vec<&'a ShownChange>,
}

impl ChangeSet {
    /// An entry for a file that is not protected has the same index as that file, since protected files come last.
    pub fn entries(&self) -> Vec<ReviewEntry<'_>> {
        entries(&self.changes)
    }
}

fn entries(changes: &[ShownChange]) -> Vec<ReviewEntry<'_>> {
    let mut groups: Vec<Vec<&ShownChange>> = Vec::new();
    let mut indexes = BTreeMap::new();
    for change in changes {
        let group = change.folder.as_deref().or_else(|| database_of(&change.path));
        let (Some(group), true) = (group, change.protected) else {
            groups.push(vec![change]);
            continue;
        };
        // The files of one entry have to take the same answers.
        let key = (group, change.decision, change.conflict, change.shared);
        let index = *indexes.entry(key).or_insert(groups.len());
        if index == groups.len() {
            groups.push(Vec::new());
        }
        groups[index].push(change);
    }
    groups.into_iter().map(ReviewEntry::of).collect()
}

impl<'a> ReviewEntry<'a> {
    fn of(files: Vec<&'a ShownChange>) -> Self {
        let first = files[0];
        if files.len() == 1 {
            return Self { shown: Cow::Borrowed(first), files };
        }
        let mut shown = first.clone();
        shown.digest = Digest::of_json(&files.iter().map(|file| json!(file.digest)).collect());
        shown.summary = Some(summary(&files));
        if let Some(folder) = &first.folder {
            let is_all_deleted = files.iter().all(|file| file.kind == ChangeKind::Delete);
            shown.path = format!("{folder}/");
            shown.kind = if is_all_deleted { ChangeKind::Delete } else { ChangeKind::Modify };
            shown.old_mode = Some(FOLDER_MODE.into());
            shown.mode = if is_all_deleted { None } else { Some(FOLDER_MODE.into()) };
            shown.sha256 = None;
            shown.old_sha256 = None;
        }
        Self { shown: Cow::Owned(shown), files }
    }
}

/// Such as `1 file deleted, 2 files changed: dist/old.js, dist/a.js, dist/b.js`.
fn summary(files: &[&ShownChange]) -> String {
    let (deleted, changed): (Vec<&ShownChange>, Vec<&ShownChange>) =
        files.iter().copied().partition(|file| file.kind == ChangeKind::Delete);
    let mut counts = Vec::new();
    for (files, verb) in [(&deleted, "deleted"), (&changed, "changed")] {
        if !files.is_empty() {
            counts.push(format!("{} {verb}", count(files.len(), "file")));
        }
    }
    let names = deleted.iter().chain(&changed).map(|file| file_name(&file.path)).collect();
    format!("{}: {}", counts.join(", "), list_first(names, MOST_NAMED))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::review::{FileDecision, verb};

    fn ignored(kind: &str, path: &str, folder: Option<&str>) -> ShownChange {
        let digest = Digest::of_bytes(path.as_bytes());
        let change = json!({
            "kind": kind, "path": path, "folder": folder, "digest": digest,
            "old_mode": "100644", "protected": true, "conflict": false,
        });
        serde_json::from_value(change).unwrap()
    }

    fn outline(changes: &[ShownChange]) -> Vec<String> {
        let describe = |ReviewEntry { shown, files }| format!("{} {} {}", verb(&shown), shown.path, files.len());
        entries(changes).into_iter().map(describe).collect()
    }

    #[test]
    fn a_folder_is_one_entry_and_so_is_a_database_with_its_journals() {
        let mut changes = vec![
            ignored("delete", "data/a.csv", Some("data")),
            ignored("delete", "data/b.csv", Some("data")),
            ignored("modify", "dev.db", None),
            ignored("delete", "dev.db-wal", None),
            ignored("modify", "dist/.env", None),
            ignored("modify", "dist/a.js", Some("dist")),
            ignored("modify", "dist/b.js", Some("dist")),
            ignored("delete", "dist/old.js", Some("dist")),
        ];
        assert_eq!(outline(&changes), ["delete data/ 2", "modify dev.db 2", "modify dist/.env 1", "modify dist/ 3"]);
        let whole_folder = entries(&changes)[3].shown.clone().into_owned();
        assert_eq!(whole_folder.summary.unwrap(), "1 file deleted, 2 files changed: dist/old.js, dist/a.js, dist/b.js");

        changes[7].decision = Some(FileDecision::Rejected);
        assert_eq!(outline(&changes)[3..], ["modify dist/ 2", "delete dist/old.js 1"]);
        assert_ne!(entries(&changes)[3].shown.digest, whole_folder.digest);
    }
}

//! The files that a run has changed in its workspace, and people's decisions on them.

mod databases;
mod entries;
mod folder_losses;
mod tracking;

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::json;
use strum::{Display, EnumString};

pub use self::{
    databases::{JOURNAL_SUFFIXES, database_of, is_database},
    entries::ReviewEntry,
    folder_losses::FolderLosses,
    tracking::{Author, Authorship, IgnoredFiles},
};
use crate::id::{ChangeSetId, Digest, RunId};

/// A larger file has no diff.
pub const LARGEST_SHOWN: u64 = 1 << 20;

/// Lists the first names and counts the others, as in `a, b and 3 more`.
pub fn list_first(names: Vec<String>, most: usize) -> String {
    if names.len() <= most {
        return names.join(", ");
    }
    format!("{} and {} more", names[..most].join(", "), names.len() - most)
}

/// A file in a snapshot.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum SnapshotFile {
    File {
        sha256: Digest,
        size: u64,
        mode: u32,
        binary: bool,
    },
    Link {
        target: String,
    },
    /// A secret file, whose content is not kept. The mark is a keyed digest, which only tells whether it has changed.
    Secret {
        mark: Digest,
    },
    /// An ignored or secret file, whose content is stored only encrypted.
    Encrypted {
        mark: Digest,
        size: u64,
        mode: u32,
        blob: Digest,
        blob_size: u64,
    },
}

impl SnapshotFile {
    pub fn sha256(&self) -> Option<Digest> {
        match self {
            Self::File { sha256, .. } => Some(sha256.clone()),
            Self::Link { target } => Some(Digest::of_bytes(target.as_bytes())),
            Self::Secret { .. } | Self::Encrypted { .. } => None,
        }
    }

    pub fn size(&self) -> u64 {
        if let Self::File { size, .. } | Self::Encrypted { size, .. } = self { *size } else { 0 }
    }

    /// In octal, with the file's type, as git writes it.
    pub fn mode(&self) -> Option<String> {
        match self {
            Self::File { mode, .. } | Self::Encrypted { mode, .. } => Some(format!("{:o}", 0o100_000 | mode)),
            Self::Link { .. } => Some("120000".into()),
            Self::Secret { .. } => None,
        }
    }

    fn hidden(&self) -> Option<HiddenReason> {
        match self {
            Self::File { binary: true, .. } => Some(HiddenReason::Binary),
            Self::File { size, .. } => (*size > LARGEST_SHOWN).then_some(HiddenReason::TooLarge),
            Self::Link { .. } => None,
            Self::Secret { .. } | Self::Encrypted { .. } => Some(HiddenReason::HoldsSecret),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Change {
    pub path: String,
    /// Only a renamed file has this.
    pub old_path: Option<String>,
    pub before: Option<SnapshotFile>,
    pub after: Option<SnapshotFile>,
    /// The file is ignored or secret. It can be taken back, but its content is never shown.
    // These three fields are left out while they are unset, since a change's digest covers its JSON.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub protected: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub shared: Option<SharedEditReason>,
    /// The ignored folder with whose other files it is shown as one entry. A secret file or a database has none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub folder: Option<String>,
}

/// Why a change may hold a person's work as well as the agent's. Rejecting it is a conflict.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, Display)]
#[serde(rename_all = "snake_case")]
pub enum SharedEditReason {
    #[strum(to_string = "you changed it too, and your edit cannot be separated from the agent's")]
    Edited,
    #[strum(to_string = "it changed while no tool of the agent was known to run, so the edit may be yours")]
    UnknownAuthor,
}

/// A version of a file that is no longer in the workspace, and that a person can get back.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SavedFile {
    pub path: String,
    pub leaf: SnapshotFile,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum ChangeKind {
    Add,
    Modify,
    Delete,
    Rename,
    Binary,
    Mode,
}

/// Why a change cannot be shown.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, Display)]
#[serde(rename_all = "snake_case")]
pub enum HiddenReason {
    #[strum(to_string = "it is binary")]
    Binary,
    #[strum(to_string = "it has over 1 MiB")]
    TooLarge,
    #[strum(to_string = "it holds a secret")]
    HoldsSecret,
}

impl Change {
    pub fn new(path: String, before: Option<SnapshotFile>, after: Option<SnapshotFile>) -> Self {
        Self { path, old_path: None, before, after, protected: false, shared: None, folder: None }
    }

    pub fn kind(&self) -> ChangeKind {
        match (&self.before, &self.after) {
            _ if self.old_path.is_some() => ChangeKind::Rename,
            _ if self.keeps_content() => ChangeKind::Mode,
            _ if self.hidden() == Some(HiddenReason::Binary) => ChangeKind::Binary,
            (None, _) => ChangeKind::Add,
            (_, None) => ChangeKind::Delete,
            _ => ChangeKind::Modify,
        }
    }

    pub fn keeps_content(&self) -> bool {
        match (&self.before, &self.after) {
            (Some(SnapshotFile::File { sha256: old, .. }), Some(SnapshotFile::File { sha256: new, .. })) => old == new,
            (old, new) => old == new,
        }
    }

    /// Why approving it has to be acknowledged. A protected file needs no such thing, since its copy stays.
    pub fn hidden(&self) -> Option<HiddenReason> {
        if self.protected || self.keeps_content() {
            return None;
        }
        self.after.iter().chain(&self.before).find_map(SnapshotFile::hidden)
    }

    /// False if the content of one of its sides is not stored in the clear.
    pub fn fits_in_patch(&self) -> bool {
        !self.protected && !matches!(self.after, Some(SnapshotFile::Secret { .. }))
    }

    /// It covers the diff too, which follows from the two hashes.
    pub fn digest(&self) -> Digest {
        Digest::of_json(&json!(self))
    }

    /// Each path that it touches, with what was there and what is.
    pub fn sides(&self) -> Vec<(&str, Option<&SnapshotFile>, Option<&SnapshotFile>)> {
        let (before, after) = (self.before.as_ref(), self.after.as_ref());
        match &self.old_path {
            Some(old_path) => vec![(old_path, before, None), (&self.path, None, after)],
            None => vec![(&self.path, before, after)],
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Changes {
    /// By path, with the protected ones after all others.
    pub files: Vec<Change>,
    /// The secret paths that have changed. Those that can be taken back are among the files too.
    pub secrets: Vec<String>,
    /// The first 100 new paths that are ignored, and so are not reviewed.
    pub ignored: Vec<String>,
    /// The ignored paths that were deleted or changed, and of which there is no copy. A folder ends in `/`.
    #[serde(default)]
    pub lost: Vec<String>,
    #[serde(default)]
    pub folders: FolderLosses,
    /// The first 100 paths that a person changed during the run. Those edits are not among the files.
    #[serde(default)]
    pub own_edits: Vec<String>,
    /// What a person had saved in shared files that the agent then changed again.
    #[serde(default)]
    pub own_versions: BTreeMap<String, SnapshotFile>,
}

impl Changes {
    pub fn digest(&self) -> Digest {
        Digest::of_json(&self.files.iter().map(|change| json!(change.digest())).collect())
    }

    pub fn is_empty(&self) -> bool {
        !self.has_edits() && self.folders.is_empty()
    }

    /// A rebuilt cache does not count as an edit, and neither does a folder that was only partly checked.
    pub fn has_edits(&self) -> bool {
        !(self.files.is_empty() && self.secrets.is_empty() && self.lost.is_empty() && self.own_versions.is_empty())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, Display, EnumString)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum FileDecision {
    Approved,
    Rejected,
    /// After a conflict: the file stays as the person has left it.
    Kept,
    /// The file is taken back even though that overwrites a person's edit.
    Overwritten,
}

impl FileDecision {
    pub fn reverts(self) -> bool {
        matches!(self, Self::Rejected | Self::Overwritten)
    }
}

/// The decisions in one request of one person.
pub struct FileDecisions {
    pub files: BTreeMap<String, RequestedDecision>,
    /// How many files had a decision when the person saw the set, if the front end knows.
    pub decisions_seen: Option<u32>,
    pub by: String,
    pub comment: Option<String>,
}

#[derive(Clone, Copy)]
pub struct RequestedDecision {
    pub decision: FileDecision,
    /// False for a file that is only covered by its folder, or by "all".
    pub is_named: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum ReviewState {
    /// The run is still at work.
    Capturing,
    AwaitingReview,
    Decided,
    Reconciled,
    /// The run has ended before its review. Its files can still be decided.
    Failed,
}

/// A change set, as front ends see it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ChangeSet {
    /// Absent until the agent is done.
    pub id: Option<ChangeSetId>,
    pub run: RunId,
    pub state: ReviewState,
    pub digest: Digest,
    pub changes: Vec<ShownChange>,
    pub secrets: Vec<String>,
    pub ignored: Vec<String>,
    #[serde(default)]
    pub lost: Vec<String>,
    #[serde(default)]
    pub folders: FolderLosses,
    #[serde(default)]
    pub own_edits: Vec<String>,
    /// How many versions of files `abide download --overwritten` would save.
    #[serde(default)]
    pub overwritten: u32,
}

impl ChangeSet {
    /// Whether it takes decisions now.
    pub fn is_open(&self) -> bool {
        matches!(self.state, ReviewState::AwaitingReview | ReviewState::Failed)
            && self.changes.iter().any(ShownChange::is_open)
    }

    pub fn can_revert(&self, path: &str) -> bool {
        self.changes.iter().any(|change| change.path == path)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ShownChange {
    pub kind: ChangeKind,
    pub path: String,
    pub old_path: Option<String>,
    pub sha256: Option<Digest>,
    pub old_sha256: Option<Digest>,
    pub mode: Option<String>,
    pub old_mode: Option<String>,
    /// The hunks of a unified diff. A byte that is not UTF-8 is written `\xNN`.
    pub diff: Option<String>,
    pub hidden: Option<HiddenReason>,
    #[serde(default)]
    pub protected: bool,
    #[serde(default)]
    pub shared: Option<SharedEditReason>,
    #[serde(default)]
    pub folder: Option<String>,
    /// Only for a change that stands for the several files of a [`ReviewEntry`]: their counts and first names.
    #[serde(skip)]
    pub summary: Option<String>,
    pub digest: Digest,
    pub decision: Option<FileDecision>,
    /// It was rejected, and has not been restored since somebody else has changed it too.
    pub conflict: bool,
}

impl ShownChange {
    pub fn is_open(&self) -> bool {
        self.decision.is_none() || self.conflict
    }
}

/// A summary of the change sets that a run waits for, without the diffs.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Review {
    pub run: RunId,
    pub agent: String,
    /// The path from the root run to this one, such as `release/review/critic`.
    pub path: String,
    pub change_sets: Vec<ChangeSetId>,
    pub files: u32,
    pub undecided: u32,
    /// The first 20 paths.
    pub conflicts: Vec<String>,
}

/// What was done to the file. Unlike `change.kind`, this is never `Binary`.
pub fn verb(change: &ShownChange) -> ChangeKind {
    match (change.kind, &change.old_mode, &change.mode) {
        (ChangeKind::Rename | ChangeKind::Mode, ..) => change.kind,
        (_, None, _) => ChangeKind::Add,
        (_, _, None) if change.sha256.is_none() && change.kind != ChangeKind::Modify => ChangeKind::Delete,
        _ => ChangeKind::Modify,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_change_that_was_stored_without_the_newer_fields_keeps_its_digest() {
        let stored = json!({"path": "a", "old_path": null, "before": null, "after": {"link": {"target": "b"}}});
        let changes: Changes =
            serde_json::from_value(json!({"files": [stored], "secrets": [], "ignored": []})).unwrap();
        assert_eq!(changes.files[0].digest(), Digest::of_json(&stored));
    }
}

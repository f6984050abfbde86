//! What a run has changed in its workspace, and what people say to it.

use serde::{Deserialize, Serialize};
use serde_json::json;
use strum::{Display, EnumString};

use crate::id::{ChangeSetId, Digest, RunId};

/// A larger file has no diff.
pub const LARGEST_SHOWN: u64 = 1 << 20;

/// A file in a snapshot.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Leaf {
    File {
        sha256: Digest,
        size: u64,
        mode: u32,
        binary: bool,
    },
    Link {
        target: String,
    },
    /// Its content is not kept. The mark is a keyed digest, which only tells whether it has changed.
    Secret {
        mark: Digest,
    },
}

impl Leaf {
    pub fn sha256(&self) -> Option<Digest> {
        match self {
            Self::File { sha256, .. } => Some(sha256.clone()),
            Self::Link { target } => Some(Digest::of_bytes(target.as_bytes())),
            Self::Secret { .. } => None,
        }
    }

    pub fn size(&self) -> u64 {
        if let Self::File { size, .. } = self { *size } else { 0 }
    }

    /// In octal, with the file's type, as git writes it.
    pub fn mode(&self) -> Option<String> {
        match self {
            Self::File { mode, .. } => Some(format!("{:o}", 0o100_000 | mode)),
            Self::Link { .. } => Some("120000".into()),
            Self::Secret { .. } => None,
        }
    }

    fn hidden(&self) -> Option<Hidden> {
        match self {
            Self::File { binary: true, .. } => Some(Hidden::Binary),
            Self::File { size, .. } => (*size > LARGEST_SHOWN).then_some(Hidden::TooLarge),
            Self::Link { .. } => None,
            Self::Secret { .. } => Some(Hidden::HoldsSecret),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Change {
    pub path: String,
    /// Of a file that was renamed.
    pub old_path: Option<String>,
    pub before: Option<Leaf>,
    pub after: Option<Leaf>,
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
pub enum Hidden {
    #[strum(to_string = "it is binary")]
    Binary,
    #[strum(to_string = "it has over 1 MiB")]
    TooLarge,
    #[strum(to_string = "it holds a secret")]
    HoldsSecret,
}

impl Change {
    pub fn kind(&self) -> ChangeKind {
        match (&self.before, &self.after) {
            _ if self.old_path.is_some() => ChangeKind::Rename,
            _ if self.keeps_content() => ChangeKind::Mode,
            _ if self.hidden() == Some(Hidden::Binary) => ChangeKind::Binary,
            (None, _) => ChangeKind::Add,
            (_, None) => ChangeKind::Delete,
            _ => ChangeKind::Modify,
        }
    }

    pub fn keeps_content(&self) -> bool {
        match (&self.before, &self.after) {
            (Some(Leaf::File { sha256: old, .. }), Some(Leaf::File { sha256: new, .. })) => old == new,
            (old, new) => old == new,
        }
    }

    pub fn hidden(&self) -> Option<Hidden> {
        self.after.iter().chain(&self.before).find_map(Leaf::hidden).filter(|_| !self.keeps_content())
    }

    /// It covers the diff too, which follows from the two hashes.
    pub fn digest(&self) -> Digest {
        Digest::of_json(&json!(self))
    }

    /// Each path that it touches, with what was there and what is.
    pub fn sides(&self) -> Vec<(&str, Option<&Leaf>, Option<&Leaf>)> {
        let (before, after) = (self.before.as_ref(), self.after.as_ref());
        match &self.old_path {
            Some(old_path) => vec![(old_path, before, None), (&self.path, None, after)],
            None => vec![(&self.path, before, after)],
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Changes {
    /// By path.
    pub files: Vec<Change>,
    /// The secret paths that have changed. That cannot be undone, so there is nothing to decide.
    pub secrets: Vec<String>,
    /// The first 100 new paths that are ignored, and so are not reviewed.
    pub ignored: Vec<String>,
}

impl Changes {
    pub fn digest(&self) -> Digest {
        Digest::of_json(&self.files.iter().map(|change| json!(change.digest())).collect())
    }

    pub fn is_empty(&self) -> bool {
        self.files.is_empty() && self.secrets.is_empty()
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
    /// The run has ended without it.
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
    pub hidden: Option<Hidden>,
    pub digest: Digest,
    pub decision: Option<FileDecision>,
    /// It was rejected, and cannot be restored since somebody has changed it meanwhile.
    pub conflict: bool,
}

impl ShownChange {
    pub fn is_open(&self) -> bool {
        self.decision.is_none() || self.conflict
    }
}

/// What a run waits for, without the diffs.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Review {
    pub run: RunId,
    pub agent: String,
    /// The way to its run from the root of its tree, such as `release/review/critic`.
    pub path: String,
    pub change_sets: Vec<ChangeSetId>,
    pub files: u32,
    pub undecided: u32,
    /// The first 20 paths.
    pub conflicts: Vec<String>,
}

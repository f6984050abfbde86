//! What a snapshot of a local folder knows beside its files: who changed them, and what became of the ignored ones.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::{FolderLosses, SharedEditReason, SnapshotFile};
use crate::id::Digest;

/// Who a change in a local folder is attributed to. A later variant overrules an earlier one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Author {
    Person,
    /// A process of the agent's was alive, but none of its tools was known to run.
    Unknown,
    Agent,
}

/// What tells a person's edits in a local folder from the agent's.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Authorship {
    /// Who has made the changes that the next scan finds. None in a snapshot that does not say, which counts as unknown.
    pub author: Option<Author>,
    /// The paths that a file tool is writing. A change to one is the agent's, whatever `author` says.
    pub edited_paths: BTreeSet<String>,
    /// The files in which a person's edit could not be separated, each with the version that they saved.
    pub shared: BTreeMap<String, (SharedEditReason, Option<SnapshotFile>)>,
    /// The first paths whose edits were moved into the baseline.
    pub own_edits: BTreeSet<String>,
}

impl Authorship {
    pub fn author_of(&self, path: &str) -> Author {
        if self.edited_paths.contains(path) { Author::Agent } else { self.author.unwrap_or(Author::Unknown) }
    }

    /// Whether the agent may have changed a local file since the snapshot was taken.
    pub fn awaits_scan(&self) -> bool {
        self.author > Some(Author::Person) || !self.edited_paths.is_empty()
    }
}

/// What has become of the ignored and secret files that a local folder had before the agent could change them.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct IgnoredFiles {
    /// The list of those files, with their encrypted copies. None until the agent first runs something.
    pub inventory: Option<Digest>,
    /// A file that last changed before this time, in nanoseconds since 1970, is not added to the inventory any more.
    pub listed_until: i64,
    /// From this time to `listed_until` a command ran in the background, so a new file may be a person's or the agent's.
    pub background_since: Option<i64>,
    /// By path: what was there, and what is.
    pub changed: BTreeMap<String, (Option<SnapshotFile>, Option<SnapshotFile>)>,
    /// The paths that were deleted or changed, and have no copy.
    pub lost: BTreeSet<String>,
    #[serde(default)]
    pub folders: FolderLosses,
}

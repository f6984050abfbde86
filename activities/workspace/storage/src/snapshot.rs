//! The stored state of a workspace.

use std::collections::{BTreeMap, BTreeSet};

use abide_proto::{
    id::{Digest, OperationId, RunId},
    review::{Authorship, IgnoredFiles, SnapshotFile},
};
use serde::{Deserialize, Serialize};

/// All that another worker needs to go on with a workspace.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Snapshot {
    /// The digest of the tree of files as they are.
    pub head: Digest,
    /// The digest of the tree that a review compares the files with.
    pub baseline: Digest,
    pub edited: bool,
    /// The commit that each repository was cloned at, by the name of its workspace entry.
    pub commits: BTreeMap<String, String>,
    /// The paths that a file tool has written. They count even if they are ignored.
    pub touched: BTreeSet<String>,
    /// The earlier content of the touched paths that the baseline ignores.
    pub earlier: BTreeMap<String, SnapshotFile>,
    /// The latest intent of the run, and of each of its sub-agents.
    pub intents: BTreeMap<RunId, PendingFileWrite>,
    #[serde(default)]
    pub authorship: Authorship,
    #[serde(default)]
    pub ignored: IgnoredFiles,
}

impl Snapshot {
    /// Returns the snapshot after a review. The tree is both the head and the baseline, so nothing is left to decide.
    pub fn settled(&self, tree: Digest) -> Self {
        Self {
            head: tree.clone(),
            baseline: tree,
            edited: false,
            commits: self.commits.clone(),
            touched: BTreeSet::new(),
            earlier: BTreeMap::new(),
            intents: self.intents.clone(),
            authorship: Authorship { author: self.authorship.author, ..Default::default() },
            ignored: IgnoredFiles::default(),
        }
    }
}

/// What a file tool was last about to do. After a crash, the file tells whether it did.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PendingFileWrite {
    pub operation: OperationId,
    pub path: String,
    /// A keyed digest of the new content. A deletion has none.
    pub mark: Option<Digest>,
}

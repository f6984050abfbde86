//! What has become of the files in ignored folders that are only counted, and how that reads.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::list_first;
use crate::plain_text::{count, file_name};

/// A project may have a cache in each of hundreds of folders.
const MOST_NAMED: usize = 10;

/// Each folder ends in `/`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct FolderLosses {
    /// By folder: how many files without a copy were deleted or changed. If the folder is not also named as lost, all
    /// of them were in a build tool's cache.
    pub lost_files: BTreeMap<String, usize>,
    /// The folders that the agent could write to, and that have too many entries to check them all.
    pub partly_checked: BTreeSet<String>,
}

impl FolderLosses {
    pub fn is_empty(&self) -> bool {
        self.lost_files.is_empty() && self.partly_checked.is_empty()
    }

    /// The lost paths, each folder with its count.
    pub fn describe_lost(&self, lost: &[String]) -> Vec<String> {
        lost.iter().map(|path| self.with_count(path)).collect()
    }

    /// The first folders in which only a cache has changed, each with its count. Empty if there are none.
    pub fn describe_caches(&self, lost: &[String]) -> String {
        let folders = self.lost_files.keys().filter(|folder| !lost.contains(folder));
        list_first(folders.map(|folder| self.with_count(folder)).collect(), MOST_NAMED)
    }

    /// Empty if there are none.
    pub fn describe_partly_checked(&self) -> String {
        list_first(self.partly_checked.iter().map(|folder| file_name(folder)).collect(), MOST_NAMED)
    }

    fn with_count(&self, path: &str) -> String {
        match self.lost_files.get(path) {
            Some(files) => format!("{} ({})", file_name(path), count(*files, "file")),
            None => file_name(path),
        }
    }
}

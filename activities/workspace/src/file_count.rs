//! Counts the person's files in an ignored folder, where there are too many to watch them one by one.
//!
//! A file counts if it last changed at a time when only the person could write. So deleting or overwriting one lowers
//! the count, and a file that the agent makes does not raise it.

use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};

use crate::ignored_listing::{FileStamp, IgnoredListing};

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct FileCount {
    /// When the files that count were last changed, in nanoseconds since 1970.
    periods: Vec<RangeInclusive<i64>>,
    /// Ordinary files and those of installed packages.
    pub files: usize,
    /// The files in caches that builds rewrite.
    pub build_files: usize,
    /// The folder had too many entries to look at all of them.
    pub is_partial: bool,
}

impl FileCount {
    /// Also counts the files that have changed from this time until the listing was made.
    pub fn include_since(&mut self, since: i64, listing: &IgnoredListing) {
        let files = listing.files.iter().chain(&listing.package_files).chain(&listing.build_files);
        let newest = files.map(|(_, stamp)| stamp.changed_at).max().unwrap_or_default();
        if newest >= since {
            self.periods.push(since..=newest);
        }
    }

    /// Whether the person has ever been seen to write in the folder.
    pub fn has_begun(&self) -> bool {
        !self.periods.is_empty()
    }

    /// Leaves out the files that are watched one by one.
    pub fn recount(&mut self, listing: &IgnoredListing, is_watched: impl Fn(&String) -> bool) {
        let count = |files: &[(String, FileStamp)]| {
            let is_persons = |stamp: &FileStamp| self.periods.iter().any(|period| period.contains(&stamp.changed_at));
            files.iter().filter(|(path, stamp)| is_persons(stamp) && !is_watched(path)).count()
        };
        let files = count(&listing.files) + count(&listing.package_files);
        let build_files = count(&listing.build_files);
        self.files = files;
        self.build_files = build_files;
        self.is_partial = listing.is_partial;
    }
}

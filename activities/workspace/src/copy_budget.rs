//! Chooses the ignored files to copy, so that large folders neither take long nor leave no room for small files.

use abide_proto::{review::database_of, workspace::is_secret};

use crate::ignored_listing::FileStamp;

pub(crate) const LARGEST_COPY: u64 = 100 << 20;
/// This limits all of a workspace's copies together.
pub(crate) const TOTAL: Budget = Budget { files: 2000, bytes: 256 << 20 };
/// This limits a group that does not fit whole.
const PARTIAL: Budget = Budget { files: 200, bytes: 16 << 20 };

/// The files of one ignored folder, or the single ignored files that have one extension.
pub(crate) type Group = Vec<(String, FileStamp)>;

#[derive(Clone, Copy)]
pub(crate) struct Budget {
    pub files: usize,
    pub bytes: u64,
}

impl Budget {
    fn take(&mut self, size: u64) -> bool {
        let fits = self.files > 0 && size <= self.bytes.min(LARGEST_COPY);
        if fits {
            self.files -= 1;
            self.bytes -= size;
        }
        fits
    }
}

/// Whether its name says that it is a secret, a database or a database's journal.
pub(crate) fn has_priority(path: &str) -> bool {
    is_secret(path) || database_of(path).is_some()
}

/// Secrets and databases come first, and then the groups from the smallest on. One that does not fit gets a small share.
pub(crate) fn choose(groups: &[Group], mut budget: Budget) -> Vec<&(String, FileStamp)> {
    let mut first: Vec<_> = groups.iter().flatten().filter(|(path, _)| has_priority(path)).collect();
    first.sort_by_key(|(path, stamp)| (path.matches('/').count(), stamp.size));
    // A folder of thousands of certificates must leave room for the other groups.
    first.truncate(TOTAL.files / 2);
    let mut chosen: Vec<_> = first.into_iter().filter(|(_, stamp)| budget.take(stamp.size)).collect();

    let mut rests: Vec<Vec<_>> = Vec::new();
    for group in groups {
        rests.push(group.iter().filter(|(path, stamp)| !has_priority(path) && stamp.size <= LARGEST_COPY).collect());
    }
    let bytes_of = |files: &[&(String, FileStamp)]| files.iter().map(|(_, stamp)| stamp.size).sum::<u64>();
    let bytes_per_file = TOTAL.bytes / TOTAL.files as u64;
    rests.sort_by_key(|files| bytes_of(files).max(files.len() as u64 * bytes_per_file));
    for mut files in rests {
        if files.len() <= budget.files && bytes_of(&files) <= budget.bytes {
            chosen.extend(files.into_iter().filter(|(_, stamp)| budget.take(stamp.size)));
        } else {
            let mut share = PARTIAL;
            files.sort_by_cached_key(|(path, stamp)| (path.matches('/').count(), stamp.size, path.clone()));
            chosen.extend(files.into_iter().filter(|(_, stamp)| share.take(stamp.size) && budget.take(stamp.size)));
        }
    }
    chosen
}

#[cfg(test)]
mod tests {
    use super::*;

    fn file(path: &str, size: u64) -> (String, FileStamp) {
        (path.into(), FileStamp { inode: 0, size, changed_at: 0 })
    }

    #[test]
    fn large_folders_get_a_small_share_and_crowd_nothing_out() {
        let mut many: Group = (0..30_000).map(|n| file(&format!("build/objects/{n}.o"), 10)).collect();
        many.extend([file("build/deep/down/dev.sqlite-wal", 5 << 20), file("build/notes", 900)]);
        let heavy = (0..40).map(|n| file(&format!("videos/{n}.mp4"), 90 << 20)).collect();
        let groups = [
            many,
            heavy,
            vec![file("app.db", 60 << 20), file("huge.db", LARGEST_COPY + 1)],
            vec![file("data/results.csv", 30 << 20)],
            vec![file(".env", 20)],
        ];
        let chosen: Vec<&str> = choose(&groups, TOTAL).into_iter().map(|(path, _)| path.as_str()).collect();
        let (objects, others): (Vec<&str>, Vec<&str>) = chosen.into_iter().partition(|path| path.ends_with(".o"));
        assert_eq!(others, [".env", "app.db", "build/deep/down/dev.sqlite-wal", "data/results.csv", "build/notes"]);
        assert_eq!(objects.len(), PARTIAL.files - 1);
    }
}

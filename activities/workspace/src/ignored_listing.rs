//! Lists what is in an ignored folder. It reads no file, and looks at a bounded number of entries.

use std::collections::VecDeque;

use cap_std::fs::{Metadata, MetadataExt};
use serde::{Deserialize, Serialize};

use crate::{
    Disk,
    paths::{DRAFT_FILE_NAME, join, text},
};

/// In one ignored folder, the entries past this number are not looked at. Those nearest to its top come first.
/// Its installed packages have the same number again, and so have its other caches.
const MAX_ENTRIES: usize = if cfg!(test) { 3000 } else { 50_000 };
/// Folders that a build or an install makes again.
const CACHE_NAMES: [&str; 10] = [
    "node_modules",
    "__pycache__",
    ".gradle",
    ".next",
    ".nuxt",
    ".parcel-cache",
    ".svelte-kit",
    ".terraform",
    ".tox",
    ".turbo",
];
const CACHE_MARKERS: [&str; 2] = ["CACHEDIR.TAG", "pyvenv.cfg"];
/// A folder named `target` is a cache if one of these is beside it.
const TARGET_MANIFESTS: [&str; 4] = ["Cargo.toml", "pom.xml", "build.sbt", "project.clj"];
/// The folders among installed packages that builds and tests write to.
const CACHES_AMONG_PACKAGES: [&str; 5] = ["__pycache__", ".cache", ".tmp", ".vite", ".vite-temp"];

/// A file with the same stamp has not been changed.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct FileStamp {
    pub inode: u64,
    pub size: u64,
    /// This is in nanoseconds since 1970. Unlike the time of modification, no program can set it back.
    pub changed_at: i64,
}

impl FileStamp {
    /// Returns None unless the entry is a file or a link.
    fn of(metadata: &Metadata) -> Option<Self> {
        let changed_at = metadata.ctime().saturating_mul(1_000_000_000).saturating_add(metadata.ctime_nsec());
        (metadata.is_file() || metadata.is_symlink()).then(|| Self {
            inode: metadata.ino(),
            size: metadata.len(),
            changed_at,
        })
    }
}

#[derive(Default)]
pub(crate) struct IgnoredListing {
    /// Those nearest to the top come first.
    pub files: Vec<(String, FileStamp)>,
    /// Each folder comes with its mode.
    pub folders: Vec<(String, u32)>,
    /// Each cache comes with the number of entries at its top.
    pub caches: Vec<(String, usize)>,
    /// The files at the top of the caches.
    pub files_in_caches: Vec<(String, FileStamp)>,
    /// The files of installed packages, which are counted and not copied. [`Disk::list_caches`] fills it.
    pub package_files: Vec<(String, FileStamp)>,
    /// The files at any depth of the caches that builds rewrite. [`Disk::list_caches`] fills this too.
    pub build_files: Vec<(String, FileStamp)>,
    /// There were too many entries to look at all of them.
    pub is_partial: bool,
}

/// What a walk through some caches has found.
#[derive(Default)]
struct CacheContents {
    files: Vec<(String, FileStamp)>,
    skipped_folders: Vec<String>,
    is_partial: bool,
}

impl Disk {
    pub(crate) fn file_stamp(&self, path: &str) -> Option<FileStamp> {
        FileStamp::of(&self.metadata(path)?)
    }

    pub(crate) fn count_entries(&self, folder: &str) -> usize {
        let (root, rest) = self.layout.locate(folder);
        root.dir.read_dir(rest).map_or(0, Iterator::count)
    }

    /// Returns None unless the path is a folder.
    pub(crate) fn list_ignored_folder(&self, top: &str) -> Option<IgnoredListing> {
        let mode = self.metadata(top).filter(Metadata::is_dir)?.mode();
        let mut listing = IgnoredListing::default();
        let mut unread = VecDeque::from([(top.to_owned(), mode)]);
        let mut entries_left = MAX_ENTRIES;
        while entries_left > 0
            && let Some((folder, mode)) = unread.pop_front()
        {
            let (root, rest) = self.layout.locate(&folder);
            let Ok(entries) = root.dir.read_dir(rest) else { continue };
            let entries: Vec<_> = entries.map_while(Result::ok).take(entries_left).collect();
            entries_left -= entries.len();
            let is_cache = self.is_named_as_cache(&folder)
                || entries
                    .iter()
                    .map(|entry| entry.file_name())
                    .any(|name| CACHE_MARKERS.iter().any(|marker| name == *marker));
            for entry in entries {
                let name = text(entry.file_name().as_encoded_bytes());
                let Ok(metadata) = entry.metadata() else { continue };
                let path = join(&folder, &name);
                match FileStamp::of(&metadata) {
                    _ if name == DRAFT_FILE_NAME => {}
                    Some(stamp) if is_cache => listing.files_in_caches.push((path, stamp)),
                    Some(stamp) => listing.files.push((path, stamp)),
                    None if is_cache || !metadata.is_dir() => {}
                    None => unread.push_back((path, metadata.mode())),
                }
            }
            if is_cache {
                listing.caches.push((folder.clone(), self.count_entries(&folder)));
            } else {
                listing.folders.push((folder, mode & 0o7777));
            }
        }
        listing.is_partial = entries_left == 0;
        Some(listing)
    }

    /// Adds what is inside the listing's caches. Packages are kept apart, since a build leaves those alone.
    pub(crate) fn list_caches(&self, listing: &mut IgnoredListing) {
        let holds_packages = |folder: &String| {
            folder.rsplit('/').next() == Some("node_modules") || self.file_stamp(&join(folder, "pyvenv.cfg")).is_some()
        };
        let (package_folders, mut build_folders): (Vec<String>, Vec<String>) =
            listing.caches.iter().map(|(folder, _)| folder.clone()).partition(holds_packages);
        let packages = self.walk_caches(package_folders, &CACHES_AMONG_PACKAGES);
        build_folders.extend(packages.skipped_folders);
        let builds = self.walk_caches(build_folders, &[]);
        listing.package_files = packages.files;
        listing.build_files = builds.files;
        listing.is_partial |= packages.is_partial || builds.is_partial;
    }

    fn walk_caches(&self, folders: Vec<String>, skipped_names: &[&str]) -> CacheContents {
        let mut contents = CacheContents::default();
        let mut unread = VecDeque::from(folders);
        let mut entries_left = MAX_ENTRIES;
        while entries_left > 0
            && let Some(folder) = unread.pop_front()
        {
            let (root, rest) = self.layout.locate(&folder);
            let Ok(entries) = root.dir.read_dir(rest) else { continue };
            for entry in entries.map_while(Result::ok).take(entries_left) {
                entries_left -= 1;
                let name = text(entry.file_name().as_encoded_bytes());
                let Ok(metadata) = entry.metadata() else { continue };
                let path = join(&folder, &name);
                match FileStamp::of(&metadata) {
                    Some(stamp) => contents.files.push((path, stamp)),
                    None if !metadata.is_dir() => {}
                    None if skipped_names.contains(&name.as_str()) => contents.skipped_folders.push(path),
                    None => unread.push_back(path),
                }
            }
        }
        contents.is_partial = entries_left == 0;
        contents
    }

    fn is_named_as_cache(&self, folder: &str) -> bool {
        let (parent, name) = folder.rsplit_once('/').unwrap_or(("", folder));
        let is_beside = |manifest: &&str| self.file_stamp(&join(parent, manifest)).is_some();
        CACHE_NAMES.contains(&name) || (name == "target" && TARGET_MANIFESTS.iter().any(is_beside))
    }

    fn metadata(&self, path: &str) -> Option<Metadata> {
        let (root, rest) = self.layout.locate(path);
        root.dir.symlink_metadata(rest).ok()
    }
}

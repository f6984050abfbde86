//! Lists what is in an ignored folder. It reads no file, and does not go into the caches that every build rewrites.

use std::collections::VecDeque;

use cap_std::fs::{Metadata, MetadataExt};
use serde::{Deserialize, Serialize};

use crate::{Disk, layout::text, restore::DRAFT, tree::join};

/// In one ignored folder, the entries past this number are not looked at. Those nearest to its top come first.
const MOST_ENTRIES: usize = 50_000;
/// Folders that a build or an install makes anew.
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
    /// In nanoseconds since 1970. Unlike the time of modification, no program can set it back.
    pub changed_at: i64,
}

impl FileStamp {
    /// None unless it is a file or a link.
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
    /// Each with its mode.
    pub folders: Vec<(String, u32)>,
    /// Each with the number of entries at its top.
    pub caches: Vec<(String, usize)>,
    /// The files at the top of those.
    pub files_in_caches: Vec<(String, FileStamp)>,
    /// The files of installed packages, which are counted and not copied. [`Disk::add_package_files`] fills it.
    pub package_files: Vec<(String, FileStamp)>,
}

impl IgnoredListing {
    pub fn counted_files(&self) -> impl Iterator<Item = &(String, FileStamp)> {
        self.files.iter().chain(&self.package_files)
    }
}

impl Disk {
    pub(crate) fn file_stamp(&self, path: &str) -> Option<FileStamp> {
        FileStamp::of(&self.metadata(path)?)
    }

    pub(crate) fn count_entries(&self, folder: &str) -> usize {
        let (root, rest) = self.layout.locate(folder);
        root.dir.read_dir(rest).map_or(0, Iterator::count)
    }

    /// None unless the path is a folder.
    pub(crate) fn list_ignored_folder(&self, top: &str) -> Option<IgnoredListing> {
        let mode = self.metadata(top).filter(Metadata::is_dir)?.mode();
        let mut listing = IgnoredListing::default();
        let mut unread = VecDeque::from([(top.to_owned(), mode)]);
        let mut entries_left = MOST_ENTRIES;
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
                    _ if name == DRAFT => {}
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
        Some(listing)
    }

    /// Looks into the caches that hold installed packages. A build leaves those alone, so a change there is a loss.
    pub(crate) fn add_package_files(&self, listing: &mut IgnoredListing) {
        let holds_packages = |folder: &String| {
            folder.rsplit('/').next() == Some("node_modules") || self.file_stamp(&join(folder, "pyvenv.cfg")).is_some()
        };
        let mut unread: VecDeque<String> =
            listing.caches.iter().map(|(folder, _)| folder.clone()).filter(holds_packages).collect();
        let mut entries_left = MOST_ENTRIES;
        while entries_left > 0
            && let Some(folder) = unread.pop_front()
        {
            let (root, rest) = self.layout.locate(&folder);
            let Ok(entries) = root.dir.read_dir(rest) else { continue };
            for entry in entries.map_while(Result::ok).take(entries_left) {
                entries_left -= 1;
                let name = text(entry.file_name().as_encoded_bytes());
                let Ok(metadata) = entry.metadata() else { continue };
                if let Some(stamp) = FileStamp::of(&metadata) {
                    listing.package_files.push((join(&folder, &name), stamp));
                } else if metadata.is_dir() && !CACHES_AMONG_PACKAGES.contains(&name.as_str()) {
                    unread.push_back(join(&folder, &name));
                }
            }
        }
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

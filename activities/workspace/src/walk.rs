//! The first half of a scan: which files count, and which of them may have changed. It reads no file but `.gitignore`.

use std::{
    collections::{BTreeMap, BTreeSet},
    io::{self, Read},
    os::fd::OwnedFd,
    path::Path,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::{Duration, SystemTime},
};

use abide_proto::{failure::Code, workspace::is_secret};
use parking_lot::Mutex;
use rayon::prelude::*;
use rustix::fs::{AtFlags, Dir, FileType, Mode, OFlags, Stat, openat, statat};

use crate::{
    Result,
    ignore_rules::IgnoreRules,
    layout::{Layout, Root},
    paths::{DRAFT_FILE_NAME, join, native, text},
    tree::{FileIdentity, Stamp, Tree},
};

const MAX_FILES: u64 = 100_000;
const MAX_BYTES: u64 = 4 << 30;
const MAX_DEPTH: usize = 128;

/// A folder as it was listed.
#[derive(Default)]
pub(crate) struct Listing {
    pub folders: Vec<(String, Listing)>,
    /// Files and links. One that has only just changed has no stamp, since it could change again within the clock's tick.
    pub leaves: Vec<(String, Option<Stamp>)>,
    pub ignored: BTreeMap<String, FileIdentity>,
    pub mode: u32,
}

pub(crate) struct Walk<'a> {
    layout: &'a Layout,
    /// These paths count even if they are ignored.
    forced: &'a BTreeSet<String>,
    began: Duration,
    files: AtomicU64,
    bytes: AtomicU64,
    secrets: Mutex<Vec<String>>,
}

struct FolderContext<'a> {
    path: String,
    real: &'a Path,
    rules: IgnoreRules,
    /// The folder is ignored, and is entered only for forced paths and for those that the reference tree has.
    is_ignored: bool,
    reference_tree: Option<&'a Tree>,
}

/// Lists the workspace, and also returns its secret paths, including ignored ones.
///
/// A path that the reference tree counts or ignores stays that way, however `.gitignore` has changed.
pub(crate) fn walk(
    layout: &Layout,
    reference_tree: &Tree,
    forced: &BTreeSet<String>,
) -> Result<(Listing, Vec<String>)> {
    let (files, bytes, secrets) = Default::default();
    let walk =
        Walk { layout, forced, began: SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default(), files, bytes, secrets };
    let mut top = walk.root("", &layout.top, Some(reference_tree))?;
    for (name, root) in &layout.linked {
        top.folders.push((name.clone(), walk.root(name, root, reference_tree.folders.get(name))?));
    }
    Ok((top, std::mem::take(&mut walk.secrets.lock())))
}

impl Walk<'_> {
    fn root(&self, name: &str, root: &Root, reference_tree: Option<&Tree>) -> Result<Listing> {
        let folder = open_folder(&root.dir, ".".as_ref())?;
        self.folder(
            folder,
            FolderContext {
                path: name.into(),
                real: &root.path,
                rules: IgnoreRules::around(root),
                is_ignored: false,
                reference_tree,
            },
        )
    }

    #[allow(clippy::unnecessary_cast, reason = "the fields' types differ between systems")]
    fn folder(&self, folder: OwnedFd, mut context: FolderContext<'_>) -> Result<Listing> {
        let mut entries = Vec::new();
        for entry in Dir::read_from(&folder).map_err(io::Error::from)? {
            let entry = entry.map_err(io::Error::from)?;
            let name = text(entry.file_name().to_bytes());
            let is_link = context.path.is_empty() && self.layout.linked.contains_key(&name);
            // An entry that has gone since it was listed is skipped.
            if !matches!(&*name, "." | ".." | DRAFT_FILE_NAME)
                && !is_link
                && let Ok(stat) = statat(&folder, entry.file_name(), AtFlags::SYMLINK_NOFOLLOW)
            {
                if name == ".gitignore" {
                    context.rules = context.rules.with(context.real, &read_rules(&folder).unwrap_or_default());
                }
                entries.push((name, stat));
            }
        }

        let mode = rustix::fs::fstat(&folder).map_err(io::Error::from)?.st_mode as u32 & 0o7777;
        let mut listing = Listing { mode, ..Listing::default() };
        let mut subfolders = BTreeMap::new();
        let mut files = 0;
        let mut bytes = 0;
        let mut largest = (0, String::new());
        // A folder's own `.gitignore` always counts, or the folder could hide from a review. Only a tool's cache may do that.
        let is_cache = entries.iter().any(|(name, _)| matches!(&**name, "CACHEDIR.TAG" | "pyvenv.cfg"));
        for (name, stat) in entries {
            let kind = FileType::from_raw_mode(stat.st_mode);
            let path = join(&context.path, &name);
            let is_folder = kind == FileType::Directory;
            let reference_tree = context.reference_tree;
            let is_known = reference_tree.is_some_and(|reference_tree| {
                reference_tree.leaves.contains_key(&name) || reference_tree.folders.contains_key(&name)
            });
            let matches_ignore_rules = || {
                context.is_ignored
                    || reference_tree.is_some_and(|reference_tree| reference_tree.ignored.contains_key(&name))
                    || context.rules.ignore(|| context.real.join(native(&name)), is_folder)
            };
            let always_counts =
                !context.is_ignored && !is_folder && (is_secret(&path) || (name == ".gitignore" && !is_cache));
            let counts =
                name != ".git" && (is_known || always_counts || !matches_ignore_rules() || self.is_forced(&path));
            let identity = reference_tree
                .and_then(|reference_tree| reference_tree.ignored.get(&name).copied())
                .unwrap_or(identity(&stat));
            match kind {
                FileType::Directory if counts => {
                    drop(subfolders.insert(name.clone(), (path.clone(), matches_ignore_rules())))
                }
                FileType::RegularFile | FileType::Symlink if counts => {
                    files += 1;
                    bytes += stat.st_size as u64;
                    if stat.st_size > largest.0 {
                        largest = (stat.st_size, path.clone());
                    }
                    listing.leaves.push((name, self.stamp(&stat)));
                }
                _ => {
                    if is_folder && name != ".git" {
                        self.find_top_level_secrets(&folder, &name, &path);
                    }
                    listing.ignored.insert(name, identity);
                }
            }
            if !is_folder && is_secret(&path) {
                self.secrets.lock().push(path);
            }
        }
        self.count(files, bytes, &context.path, &largest.1)?;

        let enter = |(name, (path, is_ignored)): (String, (String, bool))| {
            let real = &context.real.join(native(&name));
            let reference_tree = context.reference_tree.and_then(|reference_tree| reference_tree.folders.get(&name));
            let inner = FolderContext { path, real, rules: context.rules.clone(), is_ignored, reference_tree };
            match open_folder(&folder, &native(&name)) {
                Ok(opened) => Ok((name, Some(self.folder(opened, inner)?))),
                Err(error) if is_inaccessible(&error) => Ok((name, None)),
                Err(error) => Err(error.into()),
            }
        };
        for (name, inner) in subfolders.into_par_iter().map(enter).collect::<Result<Vec<_>>>()? {
            match inner {
                Some(inner) => listing.folders.push((name, inner)),
                None => drop(listing.ignored.insert(name, FileIdentity::default())),
            }
        }
        Ok(listing)
    }

    /// Looks for secret files at the top of an ignored folder. Searching the whole folder would take too long.
    fn find_top_level_secrets(&self, parent: &OwnedFd, name: &str, path: &str) {
        let entries =
            open_folder(parent, &native(name)).ok().and_then(|folder| Dir::new(folder).ok()).into_iter().flatten();
        let paths =
            entries.map_while(Result::ok).take(1000).map(|entry| join(path, &text(entry.file_name().to_bytes())));
        let secrets: Vec<_> = paths.filter(|path| is_secret(path)).collect();
        self.secrets.lock().extend(secrets);
    }

    fn is_forced(&self, path: &str) -> bool {
        let inside = format!("{path}/");
        self.forced.contains(path)
            || self.forced.range(inside.clone()..).next().is_some_and(|next| next.starts_with(&inside))
    }

    #[allow(clippy::unnecessary_cast, reason = "the fields' types differ between systems")]
    fn stamp(&self, stat: &Stat) -> Option<Stamp> {
        let changed = Duration::new(stat.st_ctime as u64, stat.st_ctime_nsec as u32);
        let tick = Duration::from_millis(if stat.st_ctime_nsec == 0 { 2000 } else { 50 });
        let stamp =
            Stamp { inode: stat.st_ino as u64, size: stat.st_size as u64, changed, modified: stat.st_mtime as i64 };
        (changed.saturating_add(tick) < self.began).then_some(stamp)
    }

    fn count(&self, files: u64, bytes: u64, path: &str, largest: &str) -> Result<()> {
        let excess = if self.files.fetch_add(files, Relaxed) + files > MAX_FILES {
            format!("over 100,000 files, with those in `./{path}`")
        } else if self.bytes.fetch_add(bytes, Relaxed) + bytes > MAX_BYTES {
            format!("over 4 GiB, with `{largest}`")
        } else if path.matches('/').count() >= MAX_DEPTH {
            format!("folders over 128 deep, in `{path}`")
        } else {
            return Ok(());
        };
        Err(Code::WorkspaceTooLarge
            .because(format!("the workspace has {excess}; remove some, or name them in .gitignore"))
            .into())
    }
}

#[allow(clippy::unnecessary_cast, reason = "the fields' types differ between systems")]
pub(crate) fn identity(stat: &Stat) -> FileIdentity {
    (stat.st_ino as u64, stat.st_mtime as i64, stat.st_mtime_nsec as u32)
}

/// Whether the entry may not be read, or is no longer what it was when it was listed.
pub(crate) fn is_inaccessible(error: &io::Error) -> bool {
    use io::ErrorKind::*;
    matches!(error.kind(), NotFound | PermissionDenied | NotADirectory | Other)
        || error.raw_os_error() == Some(rustix::io::Errno::LOOP.raw_os_error())
}

fn open_folder(parent: impl std::os::fd::AsFd, name: &std::ffi::OsStr) -> io::Result<OwnedFd> {
    Ok(openat(parent, name, OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty())?)
}

fn read_rules(folder: &OwnedFd) -> io::Result<Vec<u8>> {
    let file = openat(folder, ".gitignore", OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC, Mode::empty())?;
    let mut bytes = Vec::new();
    std::fs::File::from(file).take(1 << 20).read_to_end(&mut bytes).map(|_| bytes)
}

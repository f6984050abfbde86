//! Where a workspace's paths are on this machine. Files are opened beneath a root's handle, which no link can leave.

use std::{
    collections::BTreeMap,
    io,
    os::unix::ffi::OsStrExt,
    path::{Component, Path, PathBuf},
};

use abide_proto::workspace::is_secret;
use cap_std::fs::{Dir, OpenOptions, OpenOptionsExt};
use rustix::fs::OFlags;

use crate::{
    Error, Result,
    paths::{join, native, text},
    workspace_root::LockedFolder,
};

/// Where skills are mounted. Commands have a variable of this name.
pub(crate) const SKILLS: &str = "$SKILLS";

pub(crate) struct Layout {
    pub top: Root,
    /// The local folders of a workspace with several entries. The top folder has a link to each, for commands.
    pub linked: BTreeMap<String, Root>,
    pub skills: Root,
    pub locked_folder: LockedFolder,
}

pub(crate) struct Root {
    /// This path is canonical.
    pub path: PathBuf,
    pub dir: Dir,
    /// The folder is the user's own, and is never restored from a snapshot.
    pub local: bool,
}

impl Root {
    pub fn open(path: &Path, local: bool) -> io::Result<Self> {
        let path = path.canonicalize()?;
        Ok(Self { dir: Dir::open_ambient_dir(&path, cap_std::ambient_authority())?, path, local })
    }
}

impl Layout {
    pub fn roots(&self) -> impl Iterator<Item = (&str, &Root)> {
        self.linked.iter().map(|(name, root)| (name.as_str(), root)).chain([("", &self.top)])
    }

    pub fn has_local_folder(&self) -> bool {
        self.roots().any(|(_, root)| root.local)
    }

    pub fn is_local(&self, path: &str) -> bool {
        self.locate(path).0.local
    }

    /// Returns the root that a workspace path is under, and the path relative to that root.
    pub fn locate(&self, path: &str) -> (&Root, PathBuf) {
        let (first, rest) = path.split_once('/').unwrap_or((path, ""));
        let (root, rest) = match self.linked.get(first) {
            Some(root) => (root, rest),
            None if first == SKILLS => (&self.skills, rest),
            None => (&self.top, path),
        };
        (root, native(if rest.is_empty() { "." } else { rest }).into())
    }

    /// Converts a canonical path on this machine to a workspace path.
    pub fn name_of(&self, real: &Path) -> Option<String> {
        self.roots().chain([(SKILLS, &self.skills)]).find_map(|(name, root)| {
            let rest = text(real.strip_prefix(&root.path).ok()?.as_os_str().as_bytes());
            Some(if rest.is_empty() { name.to_owned() } else { join(name, &rest) })
        })
    }

    /// Converts a path from the model to a workspace path, which need not exist. Without `follow`, a final link is not
    /// followed.
    pub fn resolve(&self, given: &str, follow: bool) -> Result<String> {
        let full = match given.strip_prefix(SKILLS) {
            Some(rest) => self.skills.path.join(native(rest.trim_start_matches('/'))),
            None => self.top.path.join(native(given)),
        };
        let real = full.ancestors().skip(usize::from(!follow)).find_map(|known| {
            let start = known.canonicalize().ok()?;
            let rest = full.strip_prefix(known).ok()?;
            rest.components().all(|part| matches!(part, Component::Normal(_))).then(|| start.join(rest))
        });
        match real.and_then(|real| self.name_of(&real)) {
            None => Err(Error::Refused(format!("`{given}` is not in the workspace, and file tools cannot leave it."))),
            // The gate has judged the name that was given.
            Some(path) if is_secret(&path) && !is_secret(given) => {
                Err(Error::Refused(format!("`{given}` leads to the secret path `{path}`. Name that one itself.")))
            }
            Some(path) => Ok(path),
        }
    }

    /// Opens a regular file, and refuses anything else. Opening a pipe would wait for ever.
    pub fn open(&self, path: &str) -> io::Result<std::fs::File> {
        let (root, rest) = self.locate(path);
        let flags = OFlags::NONBLOCK | OFlags::NOFOLLOW;
        let file =
            root.dir.open_with(rest, OpenOptions::new().read(true).custom_flags(flags.bits() as i32))?.into_std();
        if file.metadata()?.is_file() { Ok(file) } else { Err(io::Error::other("it is not a file")) }
    }
}

//! Lays out what a command sees of the files, in its own namespace for mounts.
//!
//! A hidden folder is covered by an empty one, into which its readable and writable parts are mounted again. So a tool that
//! looks for its settings in the home finds none, which it expects. Many tools fail if they find a file that they may not read.
//!
//! All that is not writable becomes a read-only mount, since Landlock does not cover a file's mode, owner, times or attributes.

use std::{
    collections::BTreeSet,
    fs::{self, File},
    io,
    os::unix::fs::{FileTypeExt, symlink},
    path::{Path, PathBuf},
};

use rustix::{
    fs::CWD,
    mount::{
        MountFlags, MoveMountFlags, OpenTreeFlags, mount, mount_bind, mount_bind_recursive, mount_remount, move_mount,
        open_tree,
    },
};

use super::{Confinement, mount_table};

const PLAIN: MountFlags = MountFlags::NOSUID.union(MountFlags::NODEV);

/// Mounts the command's own `/proc`, shared memory and terminals, and returns the paths that it may write to.
///
/// None is needed, and a container may refuse them.
pub(super) fn mount_own_devices() -> Vec<PathBuf> {
    let mut writable = Vec::new();
    let _ = mount("proc", "/proc", "proc", PLAIN | MountFlags::NOEXEC, None);
    if mount("shm", "/dev/shm", "tmpfs", PLAIN, None).is_ok() {
        writable.push("/dev/shm".into());
    }
    let terminals = mount("devpts", "/dev/pts", "devpts", MountFlags::NOSUID, c"newinstance,ptmxmode=0666");
    if terminals.and_then(|()| mount_bind_recursive("/dev/pts/ptmx", "/dev/ptmx")).is_ok() {
        writable.extend(["/dev/pts".into(), "/dev/ptmx".into()]);
    }
    writable
}

pub(super) fn apply(confinement: &Confinement) -> io::Result<()> {
    let working_folder = std::env::current_dir()?;
    // In this order a folder comes before all that is in it.
    let paths: BTreeSet<&PathBuf> =
        confinement.hidden.iter().chain(&confinement.readable).chain(&confinement.writable).collect();

    // Each change is prepared first, while all paths still lead to the real files.
    let hidden_folders: Vec<_> = confinement.hidden.iter().filter(|path| path.is_dir()).collect();
    let mut changes = Vec::new();
    for path in paths {
        let is_hidden = confinement.hides(path);
        if is_hidden == path.parent().is_some_and(|parent| confinement.hides(parent)) {
            continue;
        }
        let Ok(metadata) = path.metadata() else { continue };
        let mut original = None;
        if !is_hidden {
            let flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC | OpenTreeFlags::AT_RECURSIVE;
            original = Some(open_tree(CWD, path, flags)?);
        }
        changes.push((path, metadata.is_dir(), original));
    }

    for (path, is_folder, original) in changes {
        match original {
            Some(original) => {
                create_mount_point(path, is_folder)?;
                move_mount(original, "", CWD, path, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)?;
            }
            None if is_folder => mount("hidden", path, "tmpfs", PLAIN, c"mode=0755")?,
            None => match mount_bind("/dev/null", path) {
                // A socket goes away with its server.
                Ok(()) | Err(rustix::io::Errno::NOENT) => {}
                Err(error) => return Err(error.into()),
            },
        }
    }
    // Tools expect the home to exist, also where it lies in a hidden `/home` and nothing of it is readable.
    for folder in hidden_folders {
        fs::create_dir_all(folder)?;
    }
    for link in confinement.links.iter().filter(|link| confinement.hides(&link.path)) {
        create_parent(&link.path)?;
        symlink(&link.target, &link.path)?;
    }
    for path in confinement.read_only.iter().filter(|path| path.exists()) {
        make_read_only(path)?;
    }
    make_the_rest_read_only(confinement)?;
    // The old working folder is beneath a cover, where `..` would lead to the hidden files.
    std::env::set_current_dir(working_folder)
}

/// The Unix sockets of this machine's services, such as Docker, an SSH agent or the resolver of names.
///
/// Landlock keeps a command from these only since its version 9, so they are hidden as well.
pub(super) fn service_sockets() -> Vec<PathBuf> {
    let table = fs::read("/proc/net/unix").unwrap_or_default();
    let table = String::from_utf8_lossy(&table);
    let bound = table.lines().filter_map(|line| Some(PathBuf::from(&line[line.find(" /")? + 1..])));
    // A socket that is mounted into a container is not in that container's table.
    let mounted = fs::read_dir("/run").into_iter().flatten().flatten().map(|entry| entry.path());
    let candidates: BTreeSet<PathBuf> = bound.chain(mounted).collect();
    let is_socket = |path: &PathBuf| path.metadata().is_ok_and(|metadata| metadata.file_type().is_socket());
    candidates.into_iter().filter(is_socket).filter_map(|path| path.canonicalize().ok()).collect()
}

fn create_mount_point(path: &Path, is_folder: bool) -> io::Result<()> {
    if is_folder {
        return fs::create_dir_all(path);
    }
    create_parent(path)?;
    File::create_new(path).map(drop)
}

fn create_parent(path: &Path) -> io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)
}

fn make_read_only(path: &Path) -> io::Result<()> {
    mount_bind_recursive(path, path)?;
    // In a user namespace, these may not be dropped.
    let locked = MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC;
    let kept = MountFlags::from_bits_truncate(rustix::fs::statvfs(path)?.f_flag.bits() as _) & locked;
    Ok(mount_remount(path, kept | MountFlags::BIND | MountFlags::RDONLY, "")?)
}

/// Makes each mount read-only, unless it lies in a writable path and is not hidden. Devices can still be written to.
///
/// `mount_setattr` would do that for a whole tree, but neither rustix nor nix offers it.
fn make_the_rest_read_only(confinement: &Confinement) -> io::Result<()> {
    let writable: BTreeSet<PathBuf> = confinement.writable.iter().filter_map(|path| path.canonicalize().ok()).collect();
    let is_writable = |path: &Path| writable.iter().any(|top| path.starts_with(top));

    // Only the outermost paths get mounts of their own, since a file cannot be renamed from one mount to another.
    for path in &writable {
        if path.parent().is_some_and(|parent| !is_writable(parent)) {
            mount_bind_recursive(path, path)?;
        }
    }
    for mount in mount_table::read()? {
        let stays_writable = is_writable(&mount.path) && !confinement.hides(&mount.path);
        if stays_writable || mount.flags.contains(MountFlags::RDONLY) || !mount.is_reachable()? {
            continue;
        }
        mount_remount(&mount.path, mount.flags | MountFlags::BIND | MountFlags::RDONLY, "")?;
    }
    Ok(())
}

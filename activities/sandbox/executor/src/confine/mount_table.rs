//! Lists the mounts of this process's namespace, from `/proc/self/mountinfo`.

use std::{
    ffi::OsString,
    fs, io,
    os::unix::ffi::OsStringExt,
    path::{Path, PathBuf},
};

use rustix::{
    fs::{AtFlags, CWD, StatxFlags, statx},
    io::Errno,
    mount::MountFlags,
};

#[derive(Debug, PartialEq)]
pub(super) struct Mount {
    id: u64,
    pub path: PathBuf,
    /// The flags that a remount has to repeat. It would otherwise drop them, or be refused in a user namespace.
    pub flags: MountFlags,
}

impl Mount {
    /// Whether the mount's path leads to it. Another mount may cover it, or a folder on the way may be closed to this account.
    pub fn is_reachable(&self) -> io::Result<bool> {
        match id_at(&self.path) {
            Ok(id) => Ok(id == self.id),
            Err(Errno::NOENT | Errno::NOTDIR | Errno::ACCESS | Errno::NOTCONN | Errno::STALE) => Ok(false),
            Err(error) => Err(error.into()),
        }
    }
}

pub(super) fn read() -> io::Result<Vec<Mount>> {
    let table = fs::read("/proc/self/mountinfo")?;
    let lines = table.split(|byte| *byte == b'\n').filter(|line| !line.is_empty());
    lines
        .map(|line| parse(line).ok_or_else(|| io::Error::other("a line of /proc/self/mountinfo is malformed")))
        .collect()
}

/// Returns the id of the mount that holds the path. It starts no automount, and does not ask a file server for attributes.
fn id_at(path: &Path) -> Result<u64, Errno> {
    let flags = AtFlags::NO_AUTOMOUNT | AtFlags::SYMLINK_NOFOLLOW | AtFlags::STATX_DONT_SYNC;
    Ok(statx(CWD, path, flags, StatxFlags::MNT_ID)?.stx_mnt_id)
}

/// The fields are described in proc_pid_mountinfo(5).
fn parse(line: &[u8]) -> Option<Mount> {
    let fields: Vec<&[u8]> = line.split(|byte| *byte == b' ').collect();
    let [id, _parent, _device, _root, path, options, ..] = fields[..] else { return None };
    let mut flags = MountFlags::empty();
    for option in str::from_utf8(options).ok()?.split(',') {
        flags |= match option {
            "ro" => MountFlags::RDONLY,
            "nosuid" => MountFlags::NOSUID,
            "nodev" => MountFlags::NODEV,
            "noexec" => MountFlags::NOEXEC,
            "nosymfollow" => MountFlags::NOSYMFOLLOW,
            // A remount keeps the options for access times by itself.
            _ => MountFlags::empty(),
        };
    }
    Some(Mount { id: str::from_utf8(id).ok()?.parse().ok()?, path: unescape(path)?, flags })
}

/// The kernel writes white space and backslashes as a backslash and three octal digits.
fn unescape(escaped: &[u8]) -> Option<PathBuf> {
    let mut pieces = escaped.split(|byte| *byte == b'\\');
    let mut path = pieces.next()?.to_vec();
    for piece in pieces {
        let (digits, rest) = piece.split_at_checked(3)?;
        path.push(u8::from_str_radix(str::from_utf8(digits).ok()?, 8).ok()?);
        path.extend(rest);
    }
    Some(OsString::from_vec(path).into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_gives_the_unescaped_path_and_the_flags_of_the_mount_itself() {
        let line = br"36 27 0:32 / /media/my\040disk\134a rw,nosuid,noexec,relatime shared:1 - tmpfs tmpfs ro,mode=755";
        let flags = MountFlags::NOSUID | MountFlags::NOEXEC;
        assert_eq!(parse(line), Some(Mount { id: 36, path: r"/media/my disk\a".into(), flags }));
        assert_eq!(parse(b"36 27 0:32 /"), None);
    }
}

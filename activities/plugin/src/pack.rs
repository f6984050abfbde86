//! Packs a folder. A link goes in as a link, and is judged when the zip is opened.

use std::{
    fs,
    io::{self, Cursor},
    os::unix::fs::PermissionsExt,
    path::Path,
};

use walkdir::WalkDir;
use zip::{ZipWriter, write::SimpleFileOptions};

use crate::archive::{IGNORED_NAMES, MAX_ENTRIES, MAX_UNPACKED_BYTES, TOO_LARGE};

pub fn pack(folder: &Path) -> io::Result<Vec<u8>> {
    let top = folder.canonicalize()?;
    let mut entries = Vec::new();
    let mut size = 0;
    let walk = WalkDir::new(&top).min_depth(1).sort_by_file_name().into_iter();
    for entry in walk.filter_entry(|entry| !IGNORED_NAMES.iter().any(|name| entry.file_name() == *name)) {
        let entry = entry?;
        if entry.file_type().is_file() || entry.file_type().is_symlink() {
            size += entry.metadata()?.len();
            entries.push(entry);
        }
        if entries.len() > MAX_ENTRIES || size > MAX_UNPACKED_BYTES {
            return Err(io::Error::other(TOO_LARGE));
        }
    }
    let mut zip = ZipWriter::new(Cursor::new(Vec::new()));
    for entry in entries {
        let path = entry.path();
        let options = SimpleFileOptions::DEFAULT.compression_level(Some(1));
        let name = path.strip_prefix(&top).unwrap_or(path).to_string_lossy();
        if entry.file_type().is_symlink() {
            zip.add_symlink(name, fs::read_link(path)?.to_string_lossy(), SimpleFileOptions::DEFAULT)?;
        } else {
            let mut file = fs::File::open(path).map_err(|error| io::Error::other(format!("{name}: {error}")))?;
            zip.start_file(
                name,
                options.unix_permissions(if file.metadata()?.permissions().mode() & 0o100 == 0 {
                    0o644
                } else {
                    0o755
                }),
            )?;
            io::copy(&mut file, &mut zip)?;
        }
    }
    Ok(zip.finish()?.into_inner())
}

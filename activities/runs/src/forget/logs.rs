//! Empties the logs of a local home.
//!
//! They quote what servers print and why calls have failed, and nothing tells which customer such a line is about.

use std::{fs, io, path::Path};

/// Each file stays where it is, since a process may be appending to it.
pub(super) fn empty_all_in(folder: &Path) -> io::Result<()> {
    let logs = match fs::read_dir(folder) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
        logs => logs?,
    };
    for log in logs {
        let log = log?;
        if log.file_type()?.is_file() && log.metadata()?.len() > 0 {
            fs::OpenOptions::new().write(true).truncate(true).open(log.path())?;
        }
    }
    Ok(())
}

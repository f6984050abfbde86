//! `abide download --overwritten`.

use std::{
    ffi::OsString,
    fs, io,
    io::Write,
    os::unix::{ffi::OsStringExt, fs::PermissionsExt},
    path::{Path, PathBuf},
};

use abide_api::{
    GetOverwrittenFilesRequest,
    get_overwritten_files_response::{File, Part},
};
use abide_proto::{wording::file_name, workspace::path_bytes};
use anyhow::{Context, Result, bail, ensure};
use serde_json::json;
use tempfile::TempPath;

use super::args::DownloadArgs;
use crate::{exit::Exit, globals::Globals, output, output::line};

/// A file that has arrived, and is not in its place yet.
struct Received {
    header: File,
    content: TempPath,
}

/// Nothing is put in place until all files have arrived, and none of them would replace another file unasked.
pub async fn download(globals: &Globals, args: DownloadArgs) -> Result<Exit> {
    let request = GetOverwrittenFilesRequest { org: globals.org.clone(), run: args.run.run, paths: args.names };
    let mut parts = globals.api().await?.get_overwritten_files(request).await?.into_inner();
    let folder = args.output;
    let unwritable = || format!("cannot write to {}", folder.display());

    let mut received = Vec::new();
    let mut withheld = Vec::new();
    let mut writing = None;
    while let Some(response) = parts.message().await? {
        match response.part {
            Some(Part::File(header)) => {
                let temporary = fs::create_dir_all(&folder).and_then(|()| tempfile::NamedTempFile::new_in(&folder));
                let (file, content) = temporary.with_context(unwritable)?.into_parts();
                writing = Some(file);
                received.push(Received { header, content });
            }
            Some(Part::Piece(piece)) => {
                let file = writing.as_mut().context("the worker sent content ahead of its name")?;
                file.write_all(&piece).with_context(unwritable)?;
            }
            Some(Part::Withheld(path)) => withheld.push(path),
            None => {}
        }
    }
    for file in &received {
        let destination = destination_of(&folder, &file.header.path)?;
        ensure!(
            args.force || destination.symlink_metadata().is_err() || is_already_saved(&destination, file),
            "{} exists already, so nothing was saved; use `--output FOLDER` or `--force`",
            line(&destination.display().to_string())
        );
    }

    let mut saved = Vec::new();
    for file in received {
        // A link that was saved a moment ago may now be on the way.
        let destination = destination_of(&folder, &file.header.path)?;
        saved.push(json!({"name": file.header.path, "path": destination.to_string_lossy()}));
        move_to_destination(file, &destination)
            .with_context(|| format!("cannot write {}", line(&destination.display().to_string())))?;
        if !globals.json {
            output::out(line(&destination.display().to_string()));
        }
    }
    if let Some(first) = withheld.first() {
        bail!(
            "{} of the files, such as `{}`, were left out; a file that is kept encrypted needs the permission `admin`",
            withheld.len(),
            file_name(first)
        );
    } else if globals.json {
        output::json(&saved);
    } else if saved.is_empty() {
        output::note("Nothing was overwritten in this run.");
    }
    Ok(Exit::Done)
}

/// Refuses a path that would leave the folder, by its own parts or through a link.
fn destination_of(folder: &Path, path: &str) -> Result<PathBuf> {
    let mut destination = folder.to_owned();
    for (depth, name) in path.split('/').enumerate() {
        ensure!(!matches!(name, "" | "." | ".."), "the worker sent a name that no file may have");
        ensure!(
            depth == 0 || !destination.is_symlink(),
            "`{}` cannot be saved, since a folder above it is a link; save it by its name into another folder",
            file_name(path)
        );
        destination.push(OsString::from_vec(path_bytes(name)));
    }
    Ok(destination)
}

fn is_already_saved(destination: &Path, file: &Received) -> bool {
    match &file.header.link_target {
        Some(target) => {
            fs::read_link(destination).is_ok_and(|found| found.into_os_string().into_vec() == path_bytes(target))
        }
        None => {
            destination.is_file()
                && fs::read(destination).is_ok_and(|found| fs::read(&file.content).is_ok_and(|new| found == new))
        }
    }
}

fn move_to_destination(Received { header, content }: Received, destination: &Path) -> io::Result<()> {
    if let Some(parent) = destination.parent() {
        fs::create_dir_all(parent)?;
    }
    match header.link_target {
        Some(target) => {
            fs::remove_file(&content)?;
            std::os::unix::fs::symlink(OsString::from_vec(path_bytes(&target)), &content)?;
        }
        None => fs::set_permissions(&content, fs::Permissions::from_mode(header.mode & 0o777))?,
    }
    content.persist(destination).map_err(|failure| failure.error)
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_path_stays_in_the_folder() {
        let folder = tempfile::tempdir().unwrap();
        std::os::unix::fs::symlink("..", folder.path().join("link")).unwrap();
        assert_eq!(super::destination_of(folder.path(), "a/b").unwrap(), folder.path().join("a/b"));
        for path in ["../a", "/a", "a/../../b", "link/a"] {
            assert!(super::destination_of(folder.path(), path).is_err(), "{path}");
        }
    }
}

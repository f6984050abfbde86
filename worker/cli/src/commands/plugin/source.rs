//! Makes a zip of a plugin's source: a folder, a zip, a repository, or an entry of a marketplace.

use std::{
    fs,
    io::Read,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use abide_documents::MAX_FILE_BYTES;
use abide_plugin::{MAX_PACKED_BYTES, Package, marketplace, pack, refusal_message, strip_folder};
use anyhow::{Context, Result, anyhow};
use serde_json::Value;

use super::git::clone;
use crate::exit::UsageError;

enum Source {
    Folder(PathBuf),
    Zip(Vec<u8>),
}

/// Gives the zip, and the plugin's entry if it comes from a marketplace.
pub fn fetch(source: &str, marketplace_source: Option<&str>) -> Result<(Vec<u8>, Option<Value>)> {
    let scratch = tempfile::tempdir()?;
    let first = scratch.path().join("first");
    let second = scratch.path().join("second");
    let Some(marketplace_source) = marketplace_source else {
        return Ok((zip_of(open(source, &first)?)?, None));
    };
    let list = abide_plugin::MARKETPLACE_FILES
        .iter()
        .find_map(|file| marketplace_source.strip_suffix(file))
        .map_or(marketplace_source, |top| if top.is_empty() { "." } else { top });
    let opened = open(list, &first)?;
    let package = if let Source::Zip(zip) = &opened {
        Some(Package::open(zip[..].into()).map_err(|causes| anyhow!(refusal_message(&causes)))?)
    } else {
        None
    };
    let read = |path: &str| match &opened {
        Source::Folder(top) => read_at_most(&top.join(path), MAX_FILE_BYTES).ok(),
        Source::Zip(_) => package.as_ref()?.file(path, MAX_FILE_BYTES),
    };
    let (entry, place) = marketplace::find(read, source).map_err(|why| anyhow!(why))?;
    let top = match (place.repository, &package, opened) {
        // A marketplace from elsewhere may not name this machine's own repositories.
        (Some(url), ..) => clone(&url, place.revision.as_deref(), &second, Path::new(list).is_dir())?,
        (None, _, Source::Folder(top)) => top,
        (None, package, _) => {
            for (path, file) in package
                .iter()
                .flat_map(|package| &package.listing)
                .filter(|(path, _)| strip_folder(&place.folder, path).is_some())
            {
                let to = second.join(path);
                fs::create_dir_all(to.parent().unwrap_or(&second))?;
                fs::write(
                    &to,
                    package.as_ref().and_then(|package| package.file(path, usize::MAX)).unwrap_or_default(),
                )?;
                fs::set_permissions(to, fs::Permissions::from_mode(if file.executable { 0o755 } else { 0o644 }))?;
            }
            second
        }
    };
    let folder = top
        .join(&place.folder)
        .canonicalize()
        .ok()
        .filter(|folder| folder.is_dir() && top.canonicalize().is_ok_and(|top| folder.starts_with(top)));
    let folder = folder.with_context(|| {
        format!("the entry for `{source}` names `{}`, which is no folder of its repository", place.folder)
    })?;
    Ok((zip_of(Source::Folder(folder))?, Some(entry)))
}

/// A repository is cloned into `scratch`.
fn open(given: &str, scratch: &Path) -> Result<Source> {
    let path = Path::new(given);
    let (url, revision) = given.split_once('#').map_or((given, None), |(url, revision)| (url, Some(revision)));
    if path.is_file() {
        Ok(Source::Zip(read_at_most(path, MAX_PACKED_BYTES).with_context(|| format!("cannot read {given}"))?))
    } else if path.is_dir() && !(path.join("objects").is_dir() && path.join("HEAD").is_file()) {
        Ok(Source::Folder(path.into()))
    } else if let Ok(local) = Path::new(url).canonicalize() {
        clone(&local.to_string_lossy(), revision, scratch, true).map(Source::Folder)
    } else if url.contains(':') {
        clone(url, revision, scratch, true).map(Source::Folder)
    } else {
        Err(UsageError(format!("`{given}` is no folder, zip or git address; a plugin's name needs `--marketplace`"))
            .into())
    }
}

fn zip_of(source: Source) -> Result<Vec<u8>> {
    match source {
        Source::Zip(zip) => Ok(zip),
        Source::Folder(folder) => pack(&folder).with_context(|| format!("cannot pack {}", folder.display())),
    }
}

/// One byte more is enough for the reader to refuse it.
fn read_at_most(path: &Path, limit: usize) -> std::io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    fs::File::open(path)?.take(limit as u64 + 1).read_to_end(&mut bytes).map(|_| bytes)
}

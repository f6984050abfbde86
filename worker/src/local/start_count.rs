//! Notices that a whole home has been put back from a copy.
//!
//! The dev server's database is in the home, so it goes back in time with the store, and cannot show what was forgotten.
//! So workers count their starts twice: beside that database, and in the cache, which is outside the home.

use std::{
    fs::{self, File},
    io::{self, Write},
    path::{Path, PathBuf},
};

use abide_proto::id::Digest;
use abide_store::Store;
use anyhow::Result;

use super::{home::Home, install::cache_folder};

/// Counts this start. If the home has missed an earlier one, its live runs may have gone on since, so they are stopped.
pub async fn stop_runs_if_restored(home: &Home, store: &Store, namespace_id: &str) -> Result<()> {
    let _only_counter = home.lock("start-count").take().await?;
    let in_home = home.dev_server_folder().join("starts");
    // A new dev server in the same place has another namespace id, and so a count of its own.
    let name = Digest::of_bytes(namespace_id.as_bytes());
    let in_cache = folder_in_cache(home).map(|folder| folder.join(name.as_str()));
    let known_to_home = read_count(Some(&in_home));
    let known_to_cache = read_count(in_cache.as_deref());
    if known_to_home < known_to_cache {
        tracing::warn!("this home is a copy from an earlier time, so the runs that were live in it are stopped");
        store.stop_all_as_behind().await?;
    }
    // The home comes first, so that a crash between the two does not look like a restore.
    let count = known_to_home.max(known_to_cache) + 1;
    write_count(&in_home, count)?;
    if let Some(Err(error)) = in_cache.map(|file| write_count(&file, count)) {
        tracing::warn!(%error, "cannot count this start in the cache, so a restored home would go unnoticed; set ABIDE_CACHE");
    }
    Ok(())
}

/// For a temporary home, which is about to be deleted.
pub fn forget(home: &Home) {
    if let Some(folder) = folder_in_cache(home) {
        let _ = fs::remove_dir_all(folder);
    }
}

/// It goes by the home's place, so that starting a copy somewhere else says nothing about the original.
fn folder_in_cache(home: &Home) -> Option<PathBuf> {
    let place = Digest::of_bytes(home.path().canonicalize().ok()?.as_os_str().as_encoded_bytes());
    Some(cache_folder().ok()?.join("starts").join(place.as_str()))
}

fn read_count(file: Option<&Path>) -> u64 {
    let text = file.and_then(|file| fs::read_to_string(file).ok());
    text.and_then(|text| text.trim().parse().ok()).unwrap_or(0)
}

fn write_count(file: &Path, count: u64) -> io::Result<()> {
    let folder = file.parent().expect("the file is in a folder");
    fs::create_dir_all(folder)?;
    let mut draft = tempfile::NamedTempFile::new_in(folder)?;
    writeln!(draft, "{count}")?;
    draft.as_file().sync_all()?;
    draft.persist(file)?;
    File::open(folder)?.sync_all()
}

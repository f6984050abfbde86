//! Copies the repositories of a Cargo project's git dependencies from the user's `git/db` into the cache that commands use.

use std::{fs, io, path::Path};

use crate::cache::{Cache, copy_if_newer};

/// Objects come before what refers to them. The other files can hold a login, in the address that was fetched.
const COPIED_PARTS: [&str; 4] = ["objects", "refs", "packed-refs", "HEAD"];
const BARE_CONFIG: &str = "[core]\nrepositoryformatversion = 0\nbare = true\n";

/// `source` is that of a package in a lock file, such as `git+https://example.com/ada/sum?branch=main#COMMIT`.
pub(crate) fn copy_git_dependency(cargo_home: &Path, source: &str, cache: &Cache) {
    let Some((url, commit)) = source.strip_prefix("git+").and_then(|rest| rest.split_once('#')) else { return };
    let address = comparable_address(url.split_once('?').map_or(url, |(before_query, _)| before_query));
    let name = address.rsplit_once('/').map_or("", |(_, name)| name);
    for entry in fs::read_dir(cargo_home.join("git/db")).into_iter().flatten().flatten() {
        let Ok(folder) = entry.file_name().into_string() else { continue };
        // The rest is a hash of the address, which differs between versions of Cargo.
        if !folder.rsplit_once('-').is_some_and(|(start, _)| start.eq_ignore_ascii_case(name)) {
            continue;
        }
        // Another repository can have the same name.
        if was_fetched_from(&entry.path(), &address) || was_checked_out(cargo_home, &folder, commit) {
            let _ = copy_repository(&entry.path(), cache, &format!("cargo/git/db/{folder}"));
        }
    }
}

/// Leaves out the scheme, the login and the optional endings.
fn comparable_address(url: &str) -> String {
    let rest = url.split_once("://").map_or(url, |(_, rest)| rest);
    let rest = rest.split_once('@').map_or(rest, |(_, rest)| rest);
    rest.trim_end_matches('/').trim_end_matches(".git").to_lowercase()
}

fn was_fetched_from(repository: &Path, address: &str) -> bool {
    let fetched = fs::read_to_string(repository.join("FETCH_HEAD")).unwrap_or_default();
    fetched.split_whitespace().any(|word| comparable_address(word) == address)
}

/// Cargo names a checkout by the start of its commit.
fn was_checked_out(cargo_home: &Path, folder: &str, commit: &str) -> bool {
    let mut checkouts = fs::read_dir(cargo_home.join("git/checkouts").join(folder)).into_iter().flatten().flatten();
    checkouts.any(|checkout| checkout.file_name().to_str().is_some_and(|start| commit.starts_with(start)))
}

fn copy_repository(repository: &Path, cache: &Cache, copy: &str) -> io::Result<()> {
    // Git needs this folder even if it is empty.
    cache.dir.create_dir_all(format!("{copy}/refs"))?;
    cache.write(&format!("{copy}/config"), BARE_CONFIG.as_bytes())?;
    for part in COPIED_PARTS {
        let entries = ignore::WalkBuilder::new(repository.join(part)).standard_filters(false).build();
        for file in entries.flatten().filter(|entry| entry.file_type().is_some_and(|kind| kind.is_file())) {
            let Ok(path) = file.path().strip_prefix(repository) else { continue };
            copy_if_newer(file.path(), cache, &format!("{copy}/{}", path.display()))?;
        }
    }
    Ok(())
}

//! Copies the dependencies that the user has already downloaded into the cache that commands use.
//!
//! So a project that builds offline for its user also builds for a command without the network. Cargo and Go need this, since
//! they keep dependencies in the home. Only what a lock file names is copied. A copy that fails is skipped, and the
//! command then has to ask for the network.

use std::{
    collections::BTreeSet,
    fs::{self, File},
    io::{self, Read},
    path::{Path, PathBuf},
};

use crate::{
    cache::{Cache, copy_if_newer},
    git_dependencies::copy_git_dependency,
};

/// How far below a workspace's root lock files are looked for.
const DEEPEST_PROJECT: usize = 3;
const LARGEST_LOCK_FILE: u64 = 16 << 20;

/// Where the user's own tools keep what they have downloaded.
pub(crate) struct UserCaches {
    pub cargo_home: PathBuf,
    pub go_modules: PathBuf,
}

impl UserCaches {
    pub fn of(home: &Path) -> Self {
        let variable = |name| std::env::var_os(name).map(PathBuf::from);
        let go_path = variable("GOPATH").unwrap_or_else(|| home.join("go"));
        Self {
            cargo_home: variable("CARGO_HOME").unwrap_or_else(|| home.join(".cargo")),
            go_modules: variable("GOMODCACHE").unwrap_or_else(|| go_path.join("pkg/mod")),
        }
    }

    pub fn copy_locked_dependencies(&self, root: &Path, cache: &Cache) {
        let folders = ignore::WalkBuilder::new(root).max_depth(Some(DEEPEST_PROJECT)).require_git(false).build();
        // A library's lock file is often ignored by git, so the walk would not show the file itself.
        for folder in folders.flatten().filter(|entry| entry.file_type().is_some_and(|kind| kind.is_dir())) {
            if let Some(text) = read_lock_file(&folder.path().join("Cargo.lock")) {
                self.copy_crates(&text, cache);
            }
            if let Some(text) = read_lock_file(&folder.path().join("go.sum")) {
                self.copy_go_modules(&text, cache);
            }
        }
    }

    fn copy_crates(&self, lock_file: &str, cache: &Cache) {
        let lock: toml::Table = lock_file.parse().unwrap_or_default();
        let Some(packages) = lock.get("package").and_then(toml::Value::as_array) else { return };
        let sources: BTreeSet<&str> = packages.iter().filter_map(|package| package.get("source")?.as_str()).collect();
        for source in sources {
            copy_git_dependency(&self.cargo_home, source, cache);
        }
        let copy = |path: String| copy_if_newer(&self.cargo_home.join(&path), cache, &format!("cargo/{path}"));
        for registry in fs::read_dir(self.cargo_home.join("registry/index")).into_iter().flatten().flatten() {
            let Ok(registry) = registry.file_name().into_string() else { continue };
            let _ = copy(format!("registry/index/{registry}/config.json"));
            for package in packages {
                let field = |name| package.get(name).and_then(toml::Value::as_str).filter(|text| is_plain_name(text));
                let (Some(name), Some(version)) = (field("name"), field("version")) else { continue };
                let _ = copy(format!("registry/index/{registry}/.cache/{}", index_path(&name.to_lowercase())));
                let _ = copy(format!("registry/cache/{registry}/{name}-{version}.crate"));
            }
        }
    }

    fn copy_go_modules(&self, sums: &str, cache: &Cache) {
        for line in sums.lines() {
            let mut words = line.split(' ');
            let (Some(module), Some(version)) = (words.next(), words.next()) else { continue };
            let (version, extensions): (_, &[&str]) = match version.strip_suffix("/go.mod") {
                Some(version) => (version, &["mod"]),
                None => (version, &["info", "zip", "ziphash"]),
            };
            if !module.split('/').all(is_plain_name) || !is_plain_name(version) {
                continue;
            }
            for extension in extensions {
                let path = format!("cache/download/{}/@v/{}.{extension}", escape_case(module), escape_case(version));
                let _ = copy_if_newer(&self.go_modules.join(&path), cache, &format!("go-modules/{path}"));
            }
        }
    }
}

fn read_lock_file(path: &Path) -> Option<String> {
    if !path.symlink_metadata().ok()?.is_file() {
        return None;
    }
    io::read_to_string(File::open(path).ok()?.take(LARGEST_LOCK_FILE)).ok()
}

/// An agent can write a lock file, so nothing in one may lead out of a folder.
fn is_plain_name(name: &str) -> bool {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_.+~".contains(c);
    !name.is_empty() && !name.starts_with('.') && !name.contains("..") && name.chars().all(is_plain)
}

/// Where a registry's index has a crate.
fn index_path(name: &str) -> String {
    match name.len() {
        length @ (1 | 2) => format!("{length}/{name}"),
        3 => format!("3/{}/{name}", &name[..1]),
        _ => format!("{}/{}/{name}", &name[..2], &name[2..4]),
    }
}

/// Go writes a capital letter as `!` and the small one.
fn escape_case(text: &str) -> String {
    let mut escaped = String::new();
    for letter in text.chars() {
        if letter.is_ascii_uppercase() {
            escaped.push('!');
        }
        escaped.push(letter.to_ascii_lowercase());
    }
    escaped
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_a_lock_file_names_is_copied() {
        let folder = tempfile::tempdir().unwrap();
        let top = folder.path();
        let write = |name: &str, text: &str| {
            fs::create_dir_all(top.join(name).parent().unwrap()).unwrap();
            fs::write(top.join(name), text).unwrap();
        };
        let named = [
            "cargo/registry/index/r/config.json",
            "cargo/registry/index/r/.cache/it/oa/itoa",
            "cargo/registry/cache/r/itoa-1.0.0.crate",
            "cargo/git/db/sum-01/HEAD",
            "cargo/git/db/sum-01/objects/pack/a.pack",
            "cargo/git/db/sum-01/refs/remotes/origin/HEAD",
            "cargo/git/db/my-sort-03/objects/ab/cd",
            "go-modules/cache/download/example.com/!ada/sum/@v/v1.0.0.zip",
            "go-modules/cache/download/example.com/!ada/sum/@v/v1.0.0.mod",
        ];
        let others = [
            "cargo/credentials.toml",
            "cargo/registry/cache/r/other-1.0.0.crate",
            "cargo/private-1.crate",
            "cargo/git/db/sum-01/FETCH_HEAD",
            "cargo/git/db/sum-02/HEAD",
            "cargo/git/db/other-04/HEAD",
        ];
        for name in named.iter().chain(&others) {
            write(&format!("user/{name}"), name);
        }
        write("user/cargo/git/db/sum-01/FETCH_HEAD", "abc\t\t'HEAD' of https://ada:secret@example.com/ada/sum\n");
        write("user/cargo/git/db/sum-02/FETCH_HEAD", "abc\t\t'HEAD' of https://example.com/private/sum\n");
        write("user/cargo/git/checkouts/my-sort-03/1234567/.cargo-ok", "");
        write("project/.gitignore", "Cargo.lock");
        write(
            "project/Cargo.lock",
            "package = [{name = 'itoa', version = '1.0.0'}, {name = '../../../private', version = '1'}, \
             {source = 'git+https://example.com/ada/sum.git?branch=main#abcdef012'}, \
             {source = 'git+https://example.com/ada/my-sort#123456789'}]",
        );
        write("project/server/go.sum", "example.com/Ada/sum v1.0.0 h1:a\nexample.com/Ada/sum v1.0.0/go.mod h1:b\n");
        let cache = Cache::open(top.join("cache")).unwrap();

        let caches = UserCaches { cargo_home: top.join("user/cargo"), go_modules: top.join("user/go-modules") };
        caches.copy_locked_dependencies(&top.join("project"), &cache);
        for name in named {
            assert_eq!(cache.dir.read_to_string(name).unwrap(), name);
        }
        for name in others {
            assert!(!cache.dir.exists(name), "{name}");
        }
    }
}

//! What commands may read of a repository in a hidden folder, when the workspace is one of its subfolders.

use std::{
    fs,
    path::{Path, PathBuf},
    sync::LazyLock,
};

use abide_executor::Confinement;
use regex::Regex;

use crate::{access::repository_of_worktree, layout::Layout};

/// Tools look for these in the folders above a package.
///
/// `Cargo.toml` and `go.work` are left out. A tool that finds one fails unless it can read every member too.
const SHARED_NAMES: [&str; 21] = [
    ".git",
    ".gitattributes",
    ".gitignore",
    "bun.lock",
    "bun.lockb",
    "go.mod",
    "go.sum",
    "lerna.json",
    "node_modules",
    "npm-shrinkwrap.json",
    "package-lock.json",
    "package.json",
    "pnpm-lock.yaml",
    "pnpm-workspace.yaml",
    "poetry.lock",
    "pom.xml",
    "pyproject.toml",
    "tsconfig.base.json",
    "tsconfig.json",
    "uv.lock",
    "yarn.lock",
];

static LOGIN_IN_GIT_CONFIG: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"(?im)https?://[^/\s]*@|^[^\[=\n]*(extraheader|token|pass|helper)[^=\n]*=").expect("it is valid")
});

/// Returns the top folder of each repository of which parts were allowed.
pub(crate) fn allow_enclosing_repositories(
    confinement: &mut Confinement,
    layout: &Layout,
    home: &Path,
) -> Vec<PathBuf> {
    let local_roots = layout.roots().filter(|(_, root)| root.local);
    local_roots.filter_map(|(_, root)| allow_repository_around(confinement, &root.path, home)).collect()
}

/// `root` is canonical.
fn allow_repository_around(confinement: &mut Confinement, root: &Path, home: &Path) -> Option<PathBuf> {
    let top = root.ancestors().find(|folder| folder.join(".git").exists())?;
    let home = home.canonicalize().unwrap_or_else(|_| home.to_owned());
    // A repository that is a whole home tracks its owner's settings, and often logins.
    let is_a_home = home.starts_with(top)
        || top == Path::new("/root")
        || matches!(top.parent().and_then(Path::to_str), Some("/home" | "/Users"));
    if top == root || is_a_home || !confinement.hides(top) {
        return None;
    }
    for folder in root.ancestors().skip(1).take_while(|folder| folder.starts_with(top)) {
        for path in SHARED_NAMES.map(|name| folder.join(name)) {
            // A repository can hold a link to any file in the home.
            if !path.is_symlink() {
                // Most of these do not exist.
                let _ = confinement.allow_reading(&path);
            }
        }
    }
    let main_repository = repository_of_worktree(top);
    if let Some(path) = &main_repository {
        let _ = confinement.allow_reading(path);
    }
    let config = main_repository.unwrap_or_else(|| top.join(".git")).join("config");
    if fs::read_to_string(&config).is_ok_and(|text| LOGIN_IN_GIT_CONFIG.is_match(&text)) {
        confinement.hide(&config);
    }
    Some(top.to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_package_reads_what_its_repository_shares_unless_that_is_the_home() {
        let folder = tempfile::tempdir().unwrap();
        let home = folder.path().canonicalize().unwrap();
        let shared = ["mono/.git/HEAD", "mono/package.json", "mono/node_modules/a/a.js", "mono/packages/yarn.lock"];
        let private =
            [".git/HEAD", ".netrc", "package.json", "mono/.env", "mono/.npmrc", "mono/.git/config", "mono/other/a.js"];
        for name in shared.iter().chain(&private) {
            fs::create_dir_all(home.join(name).parent().unwrap()).unwrap();
            fs::write(home.join(name), "url = https://ada:secret@example.com/mono").unwrap();
        }
        std::os::unix::fs::symlink("../.netrc", home.join("mono/yarn.lock")).unwrap();
        let mut confinement = Confinement { hidden: vec![home.clone()], ..Default::default() };

        assert_eq!(allow_repository_around(&mut confinement, &home.join("notes"), &home), None);
        assert_eq!(allow_repository_around(&mut confinement, &home.join("mono"), &home), None);
        let top = allow_repository_around(&mut confinement, &home.join("mono/packages/one"), &home);
        assert_eq!(top, Some(home.join("mono")));
        for name in shared {
            assert!(!confinement.hides(&home.join(name)), "{name}");
        }
        for name in private {
            assert!(confinement.hides(&home.join(name)), "{name}");
        }
    }
}

//! The parts of a hidden home that hold programs and their libraries, which a command needs in order to build anything.

use std::{
    ffi::OsStr,
    fs,
    path::{Path, PathBuf},
};

use super::Confinement;

/// Paths from the home. A folder that also holds a login, such as `.cargo` or `.m2`, is listed only by its harmless parts.
const TOOLCHAINS: &[&str] = &[
    // Rust
    ".cargo/bin",
    ".rustup",
    // JavaScript
    ".nvm",
    ".config/nvm",
    ".fnm",
    ".local/share/fnm",
    "Library/Application Support/fnm",
    ".nodenv",
    ".volta",
    ".bun/bin",
    ".deno/bin",
    ".local/share/pnpm",
    "Library/pnpm",
    ".cache/puppeteer",
    ".nvmrc",
    ".node-version",
    // Python
    ".pyenv",
    ".local/lib",
    "Library/Python",
    ".local/pipx/venvs",
    ".local/pipx/shared",
    ".local/share/pipx/venvs",
    ".local/share/pipx/shared",
    ".local/share/uv/python",
    ".local/share/uv/tools",
    ".local/share/pypoetry/venv",
    ".local/share/virtualenvs",
    ".virtualenvs",
    ".conda/envs",
    "miniconda3",
    "miniforge3",
    "anaconda3",
    "micromamba",
    ".python-version",
    // Go
    "go/bin",
    "sdk",
    ".goenv",
    // The JVM
    ".sdkman/candidates",
    ".jdks",
    ".jenv",
    ".m2/repository",
    ".m2/wrapper",
    // Other languages
    ".rbenv",
    ".rubies",
    ".rvm/rubies",
    ".rvm/gems",
    ".gem/ruby",
    ".local/share/gem/ruby",
    ".dotnet/sdk",
    ".dotnet/shared",
    ".dotnet/host",
    ".dotnet/tools",
    ".nuget/packages",
    ".ghcup",
    ".opam",
    ".elan",
    // Managers of many languages
    ".asdf",
    ".tool-versions",
    ".local/share/mise",
    ".linuxbrew",
    ".nix-profile",
];

/// Variables that name a toolchain. A command gets them, and may read what they name.
pub const TOOLCHAIN_VARIABLES: [&str; 3] = ["RUSTUP_HOME", "JAVA_HOME", "GOROOT"];

/// Inherited variables that name the certificates to trust.
const CERTIFICATE_VARIABLES: [&str; 5] =
    ["SSL_CERT_FILE", "SSL_CERT_DIR", "NODE_EXTRA_CA_CERTS", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"];

/// What programs in a `bin` folder expect beside it.
const BESIDE_BIN: [&str; 8] = ["lib", "lib64", "libexec", "include", "share", "pkg", "ssl", "pyvenv.cfg"];

/// Where a version manager keeps its installations. `*` stands for any one name.
const INSTALLATIONS: [&str; 6] =
    ["", "versions/*", "versions/node/*", "envs/*", "installs/*/*", "node-versions/*/installation"];

/// The settings of one installation, which may hold a registry's login.
const SETTINGS_IN_INSTALLATION: [&str; 5] = ["etc/npmrc", ".npmrc", "pip.conf", ".condarc", "etc/gemrc"];

impl Confinement {
    /// Makes the known toolchains in `home` readable, and those that `search_path` and this process's variables name.
    pub fn allow_toolchains(&mut self, home: &Path, search_path: &OsStr) {
        for toolchain in TOOLCHAINS {
            self.allow_toolchain(&home.join(toolchain));
        }
        for name in TOOLCHAIN_VARIABLES.into_iter().chain(CERTIFICATE_VARIABLES) {
            if let Some(path) = std::env::var_os(name) {
                self.allow_toolchain(Path::new(&path));
            }
        }
        for folder in std::env::split_paths(search_path) {
            self.allow_program_folder(&folder);
            // People link programs into these folders from wherever they have unpacked them.
            if folder.ends_with(".local/bin") || folder == home.join("bin") || folder == Path::new("/usr/local/bin") {
                for entry in fs::read_dir(&folder).into_iter().flatten().flatten() {
                    if entry.file_type().is_ok_and(|kind| kind.is_symlink()) {
                        self.allow_program(&entry.path());
                    }
                }
            }
        }
    }

    /// Makes a program readable, with the installation that it is part of.
    pub fn allow_program(&mut self, program: &Path) {
        let Ok(program) = self.resolve(program) else { return };
        if !program.is_file() || !self.hides(&program) {
            return;
        }
        if let Some(packages) = program.ancestors().filter(|folder| folder.ends_with("node_modules")).last() {
            self.allow_toolchain(packages);
        } else if let Some(folder) = program.parent().filter(|folder| folder.ends_with("bin")) {
            self.allow_program_folder(folder);
        }
        self.allow_toolchain(&program);
    }

    fn allow_program_folder(&mut self, folder: &Path) {
        let is_toolchain = |folder: &&Path| TOOLCHAINS.iter().any(|toolchain| folder.ends_with(toolchain));
        if let Some(toolchain) = folder.ancestors().find(is_toolchain) {
            self.allow_toolchain(toolchain);
        }
        self.allow_toolchain(folder);
        let Some(prefix) = folder.parent() else { return };
        if folder.ends_with("node_modules/.bin") {
            self.allow_toolchain(prefix);
        }
        // The home and `~/.local` are no installations: their `share` has the data of all of the user's programs.
        let is_installation = !prefix.ends_with(".local") && !self.holds_hidden_folder(prefix);
        if folder.ends_with("bin") && is_installation {
            for name in BESIDE_BIN {
                self.allow_toolchain(&prefix.join(name));
            }
        }
    }

    /// A path that is missing, or that would uncover a whole home, is skipped.
    fn allow_toolchain(&mut self, path: &Path) {
        let Ok(toolchain) = self.resolve(path) else { return };
        if !self.hides(&toolchain) || self.holds_hidden_folder(&toolchain) {
            return;
        }
        for pattern in INSTALLATIONS {
            for installation in expand(&toolchain, pattern) {
                for name in SETTINGS_IN_INSTALLATION {
                    self.hide(&installation.join(name));
                }
            }
        }
        self.readable.push(toolchain);
    }

    fn holds_hidden_folder(&self, path: &Path) -> bool {
        let Ok(path) = path.canonicalize() else { return false };
        self.hidden.iter().any(|hidden| hidden.starts_with(&path) && hidden.is_dir())
    }
}

fn expand(folder: &Path, pattern: &str) -> Vec<PathBuf> {
    let mut found = vec![folder.to_owned()];
    for name in pattern.split_terminator('/') {
        if name == "*" {
            let entries = found.iter().flat_map(fs::read_dir).flatten().flatten();
            found = entries.map(|entry| entry.path()).collect();
        } else {
            found.iter_mut().for_each(|path| path.push(name));
        }
    }
    found
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn toolchains_are_readable_and_the_logins_near_them_are_not() {
        let readable = [
            ".cargo/bin/cargo",
            ".rustup/settings.toml",
            ".nvm/versions/node/v22/bin/node",
            ".m2/repository/a.jar",
            "opt/zig/bin/zig",
            "opt/zig/lib/std.zig",
            "unpacked/node_modules/tool/cli.js",
            "unpacked/node_modules/dependency/index.js",
        ];
        let hidden = [
            ".cargo/credentials.toml",
            ".nvm/versions/node/v22/etc/npmrc",
            "miniconda3/envs/a/pip.conf",
            ".m2/settings.xml",
            ".gem/credentials",
            ".local/share/keyrings/login",
            ".local/share/uv/credentials/credentials.toml",
            "opt/zig/notes",
            "share/notes",
            "unpacked/.env",
            ".netrc",
        ];
        let folder = tempfile::tempdir().unwrap();
        let home = folder.path().canonicalize().unwrap();
        for name in readable.iter().chain(&hidden).chain(&["bin/script", ".local/bin/script"]) {
            fs::create_dir_all(home.join(name).parent().unwrap()).unwrap();
            fs::write(home.join(name), "").unwrap();
        }
        std::os::unix::fs::symlink(home.join("unpacked/node_modules/tool/cli.js"), home.join("bin/tool")).unwrap();
        std::os::unix::fs::symlink(&home, home.join("bin/home")).unwrap();
        let search_path = ["", "bin", ".local/bin", "opt/zig/bin", ".cargo/bin"].map(|name| home.join(name));

        let mut confinement = Confinement { hidden: vec![home.clone()], ..Default::default() };
        confinement.allow_toolchains(&home, &std::env::join_paths(search_path).unwrap());
        for name in readable {
            assert!(!confinement.hides(&home.join(name)), "{name}");
        }
        for name in hidden {
            assert!(confinement.hides(&home.join(name)), "{name}");
        }
    }
}

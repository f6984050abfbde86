//! The folder in which an organisation's commands keep what they download.

use std::{
    fs,
    fs::File,
    io::{self, Read},
    path::{Path, PathBuf},
};

use cap_std::fs::{Dir, OpenOptions};

/// The variables that point tools at it, each with its subfolder.
const VARIABLES: [(&str, &str); 9] = [
    ("XDG_CACHE_HOME", "xdg"),
    ("CARGO_HOME", "cargo"),
    ("npm_config_cache", "npm"),
    ("YARN_CACHE_FOLDER", "yarn"),
    ("PIP_CACHE_DIR", "pip"),
    ("UV_CACHE_DIR", "uv"),
    ("GOCACHE", "go"),
    ("GOMODCACHE", "go-modules"),
    ("GRADLE_USER_HOME", "gradle"),
];

pub(crate) struct Cache {
    pub path: PathBuf,
    /// Commands can put links into the cache, so abide writes to it only through this handle, which no link can leave.
    pub dir: Dir,
}

impl Cache {
    pub fn open(path: PathBuf) -> io::Result<Self> {
        fs::create_dir_all(&path)?;
        Ok(Self { dir: Dir::open_ambient_dir(&path, cap_std::ambient_authority())?, path })
    }

    pub fn variables(&self) -> impl Iterator<Item = (&'static str, PathBuf)> {
        VARIABLES.map(|(name, folder)| (name, self.path.join(folder))).into_iter()
    }

    /// Other runs read and write the same files, so each appears whole or not at all.
    pub fn write(&self, path: &str, mut content: impl Read) -> io::Result<()> {
        let draft = Path::new(path).with_file_name(format!(".abide-{}", uuid::Uuid::new_v4()));
        if let Some(folder) = draft.parent() {
            self.dir.create_dir_all(folder)?;
        }
        let mut file = self.dir.open_with(&draft, OpenOptions::new().write(true).create_new(true))?.into_std();
        let written = io::copy(&mut content, &mut file).and_then(|_| self.dir.rename(&draft, &self.dir, path));
        written.inspect_err(|_| _ = self.dir.remove_file(&draft))
    }
}

pub(crate) fn copy_if_newer(original: &Path, cache: &Cache, path: &str) -> io::Result<()> {
    let changed = original.metadata()?.modified()?;
    if cache.dir.metadata(path).and_then(|copy| copy.modified()).is_ok_and(|copied| copied.into_std() >= changed) {
        return Ok(());
    }
    cache.write(path, File::open(original)?)
}

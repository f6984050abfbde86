//! `ABIDE_HOME`, and what is where in it.

use std::{
    fs::{self, DirBuilder, File, OpenOptions, Permissions},
    io::{ErrorKind, Write},
    os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt},
    path::{Path, PathBuf},
};

use abide_proto::id::Digest;
use anyhow::{Context, Result, ensure};

use super::Lock;

/// `sun_path` holds 104 bytes on macOS, and 108 on Linux.
const LONGEST_SOCKET_PATH: usize = 100;
const LOG_ROTATION_BYTES: u64 = 10 << 20;

#[derive(Clone, Debug)]
pub struct Home(PathBuf);

impl Home {
    pub fn from_env() -> Result<Self> {
        Self::at(&Self::path_from_env()?)
    }

    /// Names the home without creating or changing it, so it may not exist.
    pub fn unprepared() -> Result<Self> {
        let path = Self::path_from_env()?;
        Ok(Self(path.canonicalize().or_else(|_| std::path::absolute(&path))?))
    }

    fn path_from_env() -> Result<PathBuf> {
        let default = || dirs::data_dir().map(|data| data.join("abide"));
        crate::env("ABIDE_HOME").map(PathBuf::from).or_else(default).context("there is no home folder; set ABIDE_HOME")
    }

    /// Only a folder. On a volume it may belong to another account, so its mode is left alone.
    pub fn for_sandbox() -> Result<PathBuf> {
        let path = PathBuf::from(crate::env("ABIDE_HOME").context("a sandbox needs ABIDE_HOME")?);
        fs::create_dir_all(&path)
            .and_then(|()| path.canonicalize())
            .with_context(|| format!("cannot use {}", path.display()))
    }

    pub fn at(path: &Path) -> Result<Self> {
        let prepare = || {
            for folder in ["blobs", "keys", "logs", "run", "temporal"] {
                DirBuilder::new().recursive(true).mode(0o700).create(path.join(folder))?;
            }
            if fs::metadata(path)?.mode() & 0o077 != 0 {
                fs::set_permissions(path, Permissions::from_mode(0o700))?;
            }
            rustix::fs::access(path.join("run"), rustix::fs::Access::WRITE_OK)?;
            path.canonicalize()
        };
        prepare().map(Self).with_context(|| {
            format!("ABIDE_HOME has to be a folder of your own that can be written to, and {} is not", path.display())
        })
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    pub fn database(&self) -> PathBuf {
        self.0.join("abide.db")
    }

    pub fn key_file(&self) -> PathBuf {
        self.0.join("keys/secret.key")
    }

    pub fn token_file(&self) -> PathBuf {
        self.0.join("keys/api.token")
    }

    /// Holds the address that the console last listened on.
    pub fn console_file(&self) -> PathBuf {
        self.0.join("run/console.address")
    }

    /// Holds the address on loopback at which the API was last served over HTTP.
    pub fn http_file(&self) -> PathBuf {
        self.0.join("run/http.address")
    }

    pub fn dev_server_folder(&self) -> PathBuf {
        self.0.join("temporal")
    }

    pub fn lock(&self, name: &str) -> Lock {
        Lock(self.0.join(format!("run/{name}.lock")))
    }

    pub fn log_path(&self, name: &str) -> PathBuf {
        self.0.join(format!("logs/{name}.log"))
    }

    /// Opens a log for a process that is about to start, setting a large one aside.
    pub fn open_log(&self, name: &str) -> Result<File> {
        let path = self.log_path(name);
        if fs::metadata(&path).is_ok_and(|log| log.len() > LOG_ROTATION_BYTES) {
            fs::rename(&path, path.with_extension("log.1"))?;
        }
        OpenOptions::new()
            .create(true)
            .append(true)
            .open(&path)
            .with_context(|| format!("cannot write {}", path.display()))
    }

    /// In the home, unless its path is too long for a socket.
    pub fn socket(&self) -> Result<PathBuf> {
        let socket = self.0.join("run/api.sock");
        if socket.as_os_str().len() <= LONGEST_SOCKET_PATH {
            return Ok(socket);
        }
        let user = rustix::process::getuid().as_raw();
        let folder = PathBuf::from(format!("/tmp/abide-{user}"));
        DirBuilder::new().recursive(true).mode(0o700).create(&folder)?;
        let found = fs::symlink_metadata(&folder)?;
        ensure!(
            found.uid() == user && found.mode() & 0o077 == 0,
            "{} is not yours alone; use a shorter ABIDE_HOME",
            folder.display()
        );
        Ok(folder.join(&Digest::of_bytes(self.0.as_os_str().as_encoded_bytes()).as_str()[..24]))
    }
}

/// Reads a secret file, which the first caller ever makes. Nobody sees it half written.
pub fn read_or_create(path: &Path, make: impl FnOnce() -> String) -> Result<String> {
    let create = || {
        let folder = path.parent().expect("a file in the home");
        let mut draft = tempfile::NamedTempFile::new_in(folder)?;
        writeln!(draft, "{}", make())?;
        draft.as_file().sync_all()?;
        match draft.persist_noclobber(path) {
            Err(failed) if failed.error.kind() != ErrorKind::AlreadyExists => Err(failed.error),
            _ => File::open(folder)?.sync_all(),
        }
    };
    let text = if path.exists() { Ok(()) } else { create() }.and_then(|()| fs::read_to_string(path));
    Ok(text.with_context(|| format!("cannot read or create {}", path.display()))?.trim().to_owned())
}

/// What a process has appended to its log since the log had this length.
pub fn log_since(path: &Path, offset: u64) -> String {
    let log = fs::read(path).unwrap_or_default();
    String::from_utf8_lossy(log.get(offset as usize..).unwrap_or_default()).into_owned()
}

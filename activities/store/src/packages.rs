//! A plugin's files, on this machine's disk.

use std::{
    fs,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use abide_proto::{id::Digest, plugin::Listing, workspace::is_file_name};

use crate::{Error, Result, Store};

impl Store {
    /// Where an organisation's servers have a package. They may write there, as some install what they need.
    pub fn package_folder(&self, org: &str, package: &Digest) -> PathBuf {
        self.folder_of(org).join(package.as_str())
    }

    /// It outlives a plugin's versions.
    pub fn data_folder(&self, org: &str, server: &str) -> PathBuf {
        self.folder_of(org).join("data").join(server)
    }

    /// Has [`Self::package_folder`] exist, whole.
    pub async fn mount(&self, org: &str, package: &Digest) -> Result<PathBuf> {
        let folder = self.package_folder(org, package);
        if !folder.exists() {
            fs::create_dir_all(self.folder_of(org))?;
            let draft = tempfile::tempdir_in(self.folder_of(org))?;
            self.write_files(&self.content(package).await?, draft.path(), 0o644).await?;
            // Another run may have been first.
            fs::rename(draft.path(), &folder).or_else(|error| if folder.exists() { Ok(()) } else { Err(error) })?;
        }
        Ok(folder)
    }

    /// Into a folder that has none of them. Those that are executable get the bits for that beside the `mode`.
    pub async fn write_files(&self, files: &Listing, folder: &Path, mode: u32) -> Result<()> {
        for (path, file) in files {
            let sha256 = file.sha256.parse().ok().filter(|_| path.split('/').all(is_file_name));
            let (sha256, path) =
                (sha256.ok_or_else(|| Error::Corrupt(format!("`{path}` is no file of a package")))?, folder.join(path));
            fs::create_dir_all(path.parent().unwrap_or(folder))?;
            tokio::fs::write(&path, self.blob(&sha256).await?).await?;
            fs::set_permissions(&path, fs::Permissions::from_mode(if file.executable { mode | 0o111 } else { mode }))?;
        }
        Ok(())
    }

    fn folder_of(&self, org: &str) -> PathBuf {
        self.unpacked.join(&Digest::of_bytes(org.as_bytes()).as_str()[..16])
    }
}

//! Content that is stored under its digest, and the unpacking of packages from it.

use std::{
    fs::{self, File},
    io::Read,
    os::unix::fs::PermissionsExt,
    path::Path,
};

use abide_documents::plugin::Listing;
use abide_proto::{
    id::Digest,
    store_error::{StoreError, StoreResult},
    workspace::is_file_name,
};
use serde::de::DeserializeOwned;

#[async_trait::async_trait]
pub trait BlobStore: Send + Sync {
    /// Returns those of the digests whose content is already stored.
    async fn known_blobs(&self, digests: Vec<Digest>) -> StoreResult<Vec<Digest>>;
    async fn put_blobs(&self, blobs: Vec<Vec<u8>>) -> StoreResult<()>;
    /// Stores content that may not fit into memory, and returns its digest and size.
    async fn put_file(&self, file: Box<dyn Read + Send>) -> StoreResult<(Digest, u64)>;
    async fn blob(&self, digest: &Digest) -> StoreResult<Vec<u8>>;
    /// Writes a blob into a file, and returns that file.
    async fn copy_blob(&self, digest: &Digest, size: u64, to: File) -> StoreResult<File>;
}

impl dyn BlobStore + '_ {
    /// Reads a blob as JSON.
    pub async fn content<T: DeserializeOwned>(&self, digest: &Digest) -> StoreResult<T> {
        let json = self.blob(digest).await?;
        serde_json::from_slice(&json).map_err(|_| StoreError::Corrupt(format!("not a {}", std::any::type_name::<T>())))
    }

    /// Creates the folder with the whole package in it, unless the folder exists.
    pub async fn unpack(&self, package: &Digest, folder: &Path) -> StoreResult<()> {
        let Some(parent) = folder.parent() else { return Ok(()) };
        if folder.exists() {
            return Ok(());
        }
        fs::create_dir_all(parent)?;
        let draft = tempfile::tempdir_in(parent)?;
        self.write_files(&self.content(package).await?, draft.path(), 0o644).await?;
        match fs::rename(draft.path(), folder) {
            // Another run may have been first.
            Err(_) if folder.exists() => Ok(()),
            renamed => Ok(renamed?),
        }
    }

    /// Writes the files into a folder that has none of them. An executable file gets the execute bits on top of `mode`.
    pub async fn write_files(&self, files: &Listing, folder: &Path, mode: u32) -> StoreResult<()> {
        for (path, file) in files {
            let sha256: Digest = match file.sha256.parse() {
                Ok(sha256) if path.split('/').all(is_file_name) => sha256,
                _ => return Err(StoreError::Corrupt(format!("`{path}` is no file of a package"))),
            };
            let path = folder.join(path);
            fs::create_dir_all(path.parent().unwrap_or(folder))?;
            tokio::fs::write(&path, self.blob(&sha256).await?).await?;
            fs::set_permissions(&path, fs::Permissions::from_mode(if file.executable { mode | 0o111 } else { mode }))?;
        }
        Ok(())
    }
}

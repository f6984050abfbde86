//! Content by its digest, for a workspace: from the store itself, or from afar.

use std::{
    fs::{self, File},
    io::Read,
    os::unix::fs::PermissionsExt,
    path::Path,
};

use abide_documents::plugin::Listing;
use abide_proto::{id::Digest, workspace::is_file_name};
use serde::de::DeserializeOwned;

use crate::{Error, Result, Store, from_json};

/// Each method is as the store's of that name.
#[async_trait::async_trait]
pub trait BlobStore: Send + Sync {
    async fn known_blobs(&self, digests: Vec<Digest>) -> Result<Vec<Digest>>;
    async fn put_blobs(&self, blobs: Vec<Vec<u8>>) -> Result<()>;
    async fn put_file(&self, file: Box<dyn Read + Send>) -> Result<(Digest, u64)>;
    async fn blob(&self, digest: &Digest) -> Result<Vec<u8>>;
    async fn copy_blob(&self, digest: &Digest, size: u64, to: File) -> Result<File>;
}

#[async_trait::async_trait]
impl BlobStore for Store {
    async fn known_blobs(&self, digests: Vec<Digest>) -> Result<Vec<Digest>> {
        self.known_blobs(&digests).await
    }

    async fn put_blobs(&self, blobs: Vec<Vec<u8>>) -> Result<()> {
        self.put_blobs(blobs).await
    }

    async fn put_file(&self, file: Box<dyn Read + Send>) -> Result<(Digest, u64)> {
        self.put_file(file).await
    }

    async fn blob(&self, digest: &Digest) -> Result<Vec<u8>> {
        self.blob(digest).await
    }

    async fn copy_blob(&self, digest: &Digest, size: u64, to: File) -> Result<File> {
        self.copy_blob(digest, size, to).await
    }
}

impl dyn BlobStore + '_ {
    pub async fn content<T: DeserializeOwned>(&self, digest: &Digest) -> Result<T> {
        from_json(self.blob(digest).await?)
    }

    /// Has the folder exist, with the whole package in it.
    pub async fn unpack(&self, package: &Digest, folder: &Path) -> Result<()> {
        let Some(above) = folder.parent().filter(|_| !folder.exists()) else { return Ok(()) };
        fs::create_dir_all(above)?;
        let draft = tempfile::tempdir_in(above)?;
        self.write_files(&self.content(package).await?, draft.path(), 0o644).await?;
        // Another run may have been first.
        Ok(fs::rename(draft.path(), folder).or_else(|error| if folder.exists() { Ok(()) } else { Err(error) })?)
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
}

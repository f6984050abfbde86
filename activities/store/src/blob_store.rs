//! Lets a workspace read and write the store's blobs.

use std::{fs::File, io::Read};

use abide_proto::id::Digest;
use abide_workspace_storage::BlobStore;

use crate::{Result, Store};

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

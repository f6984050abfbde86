//! Content, stored once under its digest: small in SQL, large in the object store.

use std::{
    cell::RefCell,
    fs::File,
    io::{self, Seek, Write},
};

use abide_proto::id::{Digest, HashingWriter};
use futures::TryStreamExt;
use object_store::{GetResult, ObjectStoreExt, path::Path};
use serde::{Serialize, de::DeserializeOwned};
use sqlx::types::Text;
use tokio::task::spawn_blocking;
use zstd::bulk::{Compressor, Decompressor};

use crate::{
    Error, Result, Store, error::blob_error, file_upload::upload_file, from_json, sql, sql::LockScope, to_json,
    transaction::Tx,
};

const LARGEST_INLINE: usize = 256 << 10;

/// A query with one more column: the content that a column names, unless it is too large to be read with many others.
macro_rules! with_content {
    ($select:literal, of $column:literal, $from:literal) => {
        concat!(
            $select,
            ", (SELECT zstd FROM contents WHERE digest = ",
            $column,
            " AND length(zstd) <= 8192) AS zstd ",
            $from
        )
    };
}

pub(crate) use with_content;

/// Content that a transaction can take without doing slow work under the lock.
pub(crate) struct Packed {
    digest: Digest,
    /// The compressed bytes, or `None` if they are in the object store already.
    zstd: Option<Vec<u8>>,
}

impl Packed {
    /// Packs what is made inside a transaction, which cannot wait for the object store. It goes into SQL whatever its size.
    pub fn inline(value: &impl Serialize) -> Self {
        let (digest, zstd) = compress(to_json(value).as_bytes());
        Self { digest, zstd: Some(zstd) }
    }
}

thread_local! {
    // Making a context takes longer than using it on a short message.
    static COMPRESSOR: RefCell<Compressor<'static>> = RefCell::default();
    static DECOMPRESSOR: RefCell<Decompressor<'static>> = RefCell::default();
}

fn compress(bytes: &[u8]) -> (Digest, Vec<u8>) {
    let zstd = COMPRESSOR.with_borrow_mut(|compressor| compressor.compress(bytes));
    (Digest::of_bytes(bytes), zstd.expect("compressing in memory cannot fail"))
}

fn decompress(zstd: &[u8]) -> io::Result<Vec<u8>> {
    match zstd::zstd_safe::get_frame_content_size(zstd) {
        Ok(Some(size)) if size <= LARGEST_INLINE as u64 => {
            DECOMPRESSOR.with_borrow_mut(|decompressor| decompressor.decompress(zstd, size as usize))
        }
        _ => zstd::decode_all(zstd),
    }
}

/// Compressed content, from wherever it is kept.
pub(crate) enum Stored {
    Inline(Vec<u8>),
    Object(Box<GetResult>),
}

impl Store {
    pub(crate) async fn pack(&self, value: &impl Serialize) -> Result<Packed> {
        self.pack_bytes(to_json(value).into()).await
    }

    async fn pack_bytes(&self, bytes: Vec<u8>) -> Result<Packed> {
        let (digest, zstd) = off_thread_if_large(bytes.len(), move || compress(&bytes)).await;
        if zstd.len() <= LARGEST_INLINE {
            return Ok(Packed { digest, zstd: Some(zstd) });
        }
        self.hold_content(&[&digest]).await?;
        self.restart_grace_period(&digest).await?;
        self.objects.put(&object_path(&digest), zstd.into()).await.map_err(blob_error)?;
        Ok(Packed { digest, zstd: None })
    }

    /// Restarts the content's grace period before its object is written, so that no sweep deletes the new object.
    async fn restart_grace_period(&self, digest: &Digest) -> Result<()> {
        let update = sql::query(
            "UPDATE contents SET condemned_at = (SELECT now FROM clock) WHERE digest = $1 AND condemned_at IS NOT NULL",
        );
        update.bind(Text(digest)).execute(&self.db.write).await.map(drop)
    }

    /// Returns those of the digests that the store has, and is going to keep. Pass at most a few hundred at a time.
    pub async fn known_blobs(&self, digests: impl IntoIterator<Item = &Digest>) -> Result<Vec<Digest>> {
        let digests: Vec<_> = digests.into_iter().collect();
        self.hold_content(&digests).await?;
        let select = sql::query_scalar("SELECT digest FROM contents WHERE condemned_at IS NULL AND digest IN (''");
        let select = digests.into_iter().fold(select, |select, digest| select.push_bind(", ", Text(digest)));
        let known: Vec<Text<Digest>> = select.push(")").fetch_all(&self.db.read).await?;
        Ok(known.into_iter().map(|digest| digest.0).collect())
    }

    pub async fn put_blobs(&self, blobs: Vec<Vec<u8>>) -> Result<()> {
        let mut packed_blobs = Vec::new();
        for blob in blobs {
            packed_blobs.push(self.pack_bytes(blob).await?);
        }
        self.hold_content(&packed_blobs.iter().map(|packed| &packed.digest).collect::<Vec<_>>()).await?;
        self.put_packed(packed_blobs).await
    }

    /// Stores a file of any size, from its current position to its end. Returns its digest and its size.
    pub async fn put_file(&self, mut file: impl io::Read + Send + 'static) -> Result<(Digest, u64)> {
        let compress = move || -> io::Result<_> {
            let mut hashing =
                HashingWriter::new(zstd::Encoder::new(tempfile::tempfile()?, zstd::DEFAULT_COMPRESSION_LEVEL)?);
            io::copy(&mut file, &mut hashing)?;
            let digest = hashing.digest();
            let size = hashing.size;
            let mut archive = hashing.inner.finish()?;
            archive.rewind().map(|()| (digest, size, archive))
        };
        let (digest, size, archive) = spawn_blocking(compress).await.expect("the work does not panic")?;
        self.hold_content(&[&digest]).await?;
        self.restart_grace_period(&digest).await?;
        upload_file(self.objects.clone(), object_path(&digest), archive.into()).await?;
        self.put_packed(vec![Packed { digest: digest.clone(), zstd: None }]).await?;
        Ok((digest, size))
    }

    async fn put_packed(&self, packed_blobs: Vec<Packed>) -> Result<()> {
        if packed_blobs.is_empty() {
            return Ok(());
        }
        let mut tx = self.begin(LockScope::Rows).await?;
        tx.put_all(packed_blobs).await?;
        tx.commit().await
    }

    pub async fn content<T: DeserializeOwned>(&self, digest: &Digest) -> Result<T> {
        from_json(self.blob(digest).await?)
    }

    /// Decodes the content that a [`with_content!`] query has returned, or fetches it if it was too large for that.
    pub(crate) async fn decode_or_fetch_content<T: DeserializeOwned>(
        &self,
        digest: &Digest,
        zstd: Option<Vec<u8>>,
    ) -> Result<T> {
        // A caller may unpack thousands of rows with nothing else to await, and must not keep the thread meanwhile.
        tokio::task::coop::consume_budget().await;
        match zstd {
            Some(zstd) => from_json(unpack(digest, zstd).await?),
            None => self.content(digest).await,
        }
    }

    pub async fn blob(&self, digest: &Digest) -> Result<Vec<u8>> {
        let zstd = match self.stored(digest).await? {
            Stored::Inline(zstd) => zstd,
            Stored::Object(object) => object.bytes().await.map_err(blob_error)?.into(),
        };
        unpack(digest, zstd).await
    }

    /// Copies a blob of any size into a file. It is checked as it is written, so the file is of use only if this succeeds.
    pub async fn copy_blob(&self, digest: &Digest, size: u64, to: File) -> Result<File> {
        let archive: Box<dyn io::Read + Send> = match self.stored(digest).await? {
            Stored::Inline(zstd) => Box::new(io::Cursor::new(zstd)),
            Stored::Object(object) => {
                let mut archive = tempfile::tempfile()?;
                let mut pieces = object.into_stream();
                while let Some(piece) = pieces.try_next().await.map_err(blob_error)? {
                    archive.write_all(&piece)?;
                }
                archive.rewind()?;
                Box::new(archive)
            }
        };
        let digest = digest.clone();
        let unpack = move || {
            let mut bytes = io::Read::take(zstd::Decoder::new(archive)?, size + 1);
            let mut hashing = HashingWriter::new(to);
            match io::copy(&mut bytes, &mut hashing) {
                Ok(copied) if copied == size && hashing.digest() == digest => Ok(hashing.inner),
                Err(error) if error.raw_os_error().is_some() => Err(error.into()),
                _ => Err(mismatch(&digest)),
            }
        };
        spawn_blocking(unpack).await.expect("the work does not panic")
    }

    pub(crate) async fn stored(&self, digest: &Digest) -> Result<Stored> {
        let select = sql::query_scalar("SELECT zstd FROM contents WHERE digest = $1").bind(Text(digest));
        match select
            .fetch_optional(&self.db.read)
            .await?
            .ok_or_else(|| Error::Corrupt(format!("{digest} is missing")))?
        {
            Some(inline) => Ok(Stored::Inline(inline)),
            None => match self.objects.get(&object_path(digest)).await {
                Err(object_store::Error::NotFound { path, .. }) => Err(Error::Corrupt(format!("{path} is missing"))),
                found => Ok(Stored::Object(Box::new(found.map_err(blob_error)?))),
            },
        }
    }
}

async fn unpack(digest: &Digest, zstd: Vec<u8>) -> Result<Vec<u8>> {
    let expected = digest.clone();
    let size = zstd.len();
    let checked = move || decompress(&zstd).ok().filter(|bytes| Digest::of_bytes(bytes) == expected);
    off_thread_if_large(size, checked).await.ok_or_else(|| mismatch(digest))
}

fn mismatch(digest: &Digest) -> Error {
    Error::Corrupt(format!("the content or blob {} does not match its digest", object_path(digest)))
}

impl Tx<'_> {
    /// An insert waits for another transaction's of the same digest, so all go in the order of their digests. Two
    /// transactions that share content would otherwise deadlock on PostgreSQL.
    pub async fn put_all(&mut self, mut packs: Vec<Packed>) -> Result<()> {
        packs.sort_by(|first, second| first.digest.cmp(&second.digest));
        for packed in &packs {
            self.put(packed).await?;
        }
        Ok(())
    }

    pub async fn put(&mut self, packed: &Packed) -> Result<Digest> {
        // Content that a sweep has marked is stored anew. An upsert would lock any row, which many runs may share.
        let delete = sql::query("DELETE FROM contents WHERE digest = $1 AND condemned_at IS NOT NULL");
        delete.bind(Text(&packed.digest)).defer(self.db()).await?;
        let insert = sql::query("INSERT INTO contents VALUES ($1, $2, NULL) ON CONFLICT (digest) DO NOTHING");
        insert.bind(Text(&packed.digest)).bind(&packed.zstd).defer(self.db()).await?;
        Ok(packed.digest.clone())
    }
}

pub(crate) fn object_path(digest: &Digest) -> Path {
    let (folder, rest) = digest.as_str().split_at(2);
    Path::from_iter([folder, rest])
}

/// Renewals of leases share the runtime's threads, and must not wait behind megabytes.
async fn off_thread_if_large<T: Send + 'static>(size: usize, work: impl FnOnce() -> T + Send + 'static) -> T {
    if size <= LARGEST_INLINE { work() } else { spawn_blocking(work).await.expect("the work does not panic") }
}

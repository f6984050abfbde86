//! Content, stored once under its digest: small in SQL, large in the object store.

use abide_proto::id::Digest;
use object_store::{ObjectStoreExt, path::Path};
use serde::{Serialize, de::DeserializeOwned};
use sqlx::types::Text;

use crate::{Error, Result, Store, from_json, to_json, transaction::Tx};

const LARGEST_INLINE: usize = 256 << 10;

/// Content that a transaction can take without doing slow work under the lock.
pub(crate) struct Packed {
    digest: Digest,
    /// None if it is in the object store already.
    zstd: Option<Vec<u8>>,
}

impl Store {
    pub(crate) async fn pack(&self, value: &impl Serialize) -> Result<Packed> {
        let json = to_json(value);
        let (digest, zstd) = off_thread_if_large(json.len(), move || {
            let zstd = zstd::bulk::compress(json.as_bytes(), zstd::DEFAULT_COMPRESSION_LEVEL);
            (Digest::of_bytes(json.as_bytes()), zstd.expect("compressing in memory cannot fail"))
        })
        .await;
        if zstd.len() <= LARGEST_INLINE {
            return Ok(Packed { digest, zstd: Some(zstd) });
        }
        self.objects.put(&object_path(&digest), zstd.into()).await?;
        Ok(Packed { digest, zstd: None })
    }

    pub(crate) async fn content<T: DeserializeOwned>(&self, digest: &Digest) -> Result<T> {
        let select = sqlx::query_scalar("SELECT zstd FROM contents WHERE digest = $1").bind(Text(digest));
        let zstd: Vec<u8> = match select.fetch_one(&self.db.read).await? {
            Some(inline) => inline,
            None => match self.objects.get(&object_path(digest)).await {
                Err(object_store::Error::NotFound { path, .. }) => {
                    return Err(Error::Corrupt(format!("{path} is missing")));
                }
                found => found?.bytes().await?.into(),
            },
        };
        let expected = digest.clone();
        let unpack =
            |zstd: Vec<u8>| move || zstd::decode_all(&zstd[..]).ok().filter(|json| Digest::of_bytes(json) == expected);
        let json = off_thread_if_large(zstd.len(), unpack(zstd)).await;
        from_json(json.ok_or_else(|| {
            Error::Corrupt(format!("the content or blob {} does not match its digest", object_path(digest)))
        })?)
    }
}

impl Tx<'_> {
    pub async fn put(&mut self, packed: &Packed) -> Result<Digest> {
        let insert = sqlx::query("INSERT INTO contents VALUES ($1, $2) ON CONFLICT (digest) DO NOTHING");
        insert.bind(Text(&packed.digest)).bind(&packed.zstd).execute(self.db()).await?;
        Ok(packed.digest.clone())
    }
}

fn object_path(digest: &Digest) -> Path {
    let (fan, rest) = digest.as_str().split_at(2);
    Path::from_iter([fan, rest])
}

/// Heartbeats and leases share the runtime's threads, and must not wait behind megabytes.
async fn off_thread_if_large<T: Send + 'static>(size: usize, work: impl FnOnce() -> T + Send + 'static) -> T {
    if size <= LARGEST_INLINE {
        work()
    } else {
        tokio::task::spawn_blocking(work).await.expect("the work does not panic")
    }
}

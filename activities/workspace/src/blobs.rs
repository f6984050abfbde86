//! Gives blocking threads access to the blob store. Small blobs are sent in batches.

use std::{collections::BTreeMap, sync::Arc};

use abide_proto::{id::Digest, store_error::StoreResult};
use abide_workspace_storage::BlobStore;
use parking_lot::Mutex;
use tokio::runtime::Handle;

/// Each batch holds the database's lock once, and leases must not wait long for it.
const BATCH_BLOBS: usize = 400;
const BATCH_BYTES: usize = 4 << 20;

#[derive(Clone)]
pub(crate) struct Blobs {
    pub store: Arc<dyn BlobStore>,
    pub mark_key: Digest,
    runtime: Handle,
}

pub(crate) struct Batch<'a> {
    blobs: &'a Blobs,
    pending: Mutex<(BTreeMap<Digest, Vec<u8>>, usize)>,
}

impl Blobs {
    pub fn new(store: Arc<dyn BlobStore>, mark_key: Digest) -> Self {
        Self { store, mark_key, runtime: Handle::current() }
    }

    pub fn wait<T>(&self, work: impl Future<Output = T>) -> T {
        self.runtime.block_on(work)
    }

    pub fn batch(&self) -> Batch<'_> {
        Batch { blobs: self, pending: Mutex::default() }
    }

    pub fn put_all(&self, blobs: Vec<Vec<u8>>) -> StoreResult<()> {
        let batch = self.batch();
        for bytes in blobs {
            batch.add(Digest::of_bytes(&bytes), bytes)?;
        }
        batch.flush()
    }

    /// Returns a digest that reveals nothing about a secret, however short that is. Stored types call it a `mark`.
    pub fn keyed_digest(&self, sha256: &Digest) -> Digest {
        Digest::of_bytes(format!("{}{sha256}", self.mark_key).as_bytes())
    }
}

impl Batch<'_> {
    pub fn add(&self, digest: Digest, bytes: Vec<u8>) -> StoreResult<()> {
        let mut pending = self.pending.lock();
        pending.1 += bytes.len();
        pending.0.insert(digest, bytes);
        let is_full = pending.0.len() >= BATCH_BLOBS || pending.1 >= BATCH_BYTES;
        drop(pending);
        if is_full { self.flush() } else { Ok(()) }
    }

    pub fn flush(&self) -> StoreResult<()> {
        let (mut blobs, _) = std::mem::take(&mut *self.pending.lock());
        let store = &self.blobs.store;
        if blobs.is_empty() {
            return Ok(());
        }
        self.blobs
            .wait(store.known_blobs(blobs.keys().cloned().collect()))?
            .iter()
            .for_each(|known| _ = blobs.remove(known));
        self.blobs.wait(store.put_blobs(blobs.into_values().collect()))
    }
}

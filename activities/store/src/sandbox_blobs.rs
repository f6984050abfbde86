//! Which content each sandbox may read. All organisations share one content store, so knowing a digest is no right to it.

use std::collections::BTreeSet;

use abide_proto::id::Digest;

use crate::{Result, Store, sql};

/// Each batch is one statement, which holds the database's lock once.
const BATCH_SIZE: usize = 400;

#[derive(Clone, Copy, PartialEq)]
pub enum BlobGrant {
    /// The sandbox may read this blob.
    Blob,
    /// The blob is a snapshot's folder, and the sandbox may also read everything in it.
    WholeTree,
}

impl Store {
    /// A grant lasts until the sandbox is removed.
    pub async fn grant_blobs(&self, sandbox: &str, digests: &BTreeSet<Digest>, grant: BlobGrant) -> Result<()> {
        let digests: Vec<&Digest> = digests.iter().collect();
        let is_whole_tree = grant == BlobGrant::WholeTree;
        for batch in digests.chunks(BATCH_SIZE) {
            let mut insert = sql::query("INSERT INTO sandbox_blobs VALUES ($1, $3, $2)");
            insert = insert.bind(sandbox).bind(is_whole_tree).bind(column_value(batch[0]));
            for digest in &batch[1..] {
                insert = insert.push_bind(", ($1, ", column_value(digest)).push(", $2)");
            }
            let insert = insert.push(" ON CONFLICT (sandbox, digest) DO UPDATE SET is_whole_tree = TRUE WHERE $2");
            insert.execute(&self.db.write).await?;
        }
        Ok(())
    }

    /// Returns those of the digests for which the sandbox lacks this grant.
    pub async fn blobs_not_granted(
        &self,
        sandbox: &str,
        digests: &BTreeSet<Digest>,
        grant: BlobGrant,
    ) -> Result<BTreeSet<Digest>> {
        let digests: Vec<&Digest> = digests.iter().collect();
        let mut lacking = BTreeSet::new();
        for batch in digests.chunks(BATCH_SIZE) {
            let mut select = sql::query_scalar(
                "SELECT digest FROM sandbox_blobs WHERE sandbox = $1 AND (is_whole_tree OR $2) AND digest IN ($3",
            );
            select = select.bind(sandbox).bind(grant == BlobGrant::Blob).bind(column_value(batch[0]));
            for digest in &batch[1..] {
                select = select.push_bind(", ", column_value(digest));
            }
            let granted: Vec<Vec<u8>> = select.push(")").fetch_all(&self.db.read).await?;
            let granted = BTreeSet::from_iter(granted);
            lacking.extend(batch.iter().copied().filter(|digest| !granted.contains(&column_value(digest))).cloned());
        }
        Ok(lacking)
    }
}

fn column_value(digest: &Digest) -> Vec<u8> {
    digest.as_str().as_bytes().to_vec()
}

//! Datastores' records. The writes to one datastore are serial, so a constraint holds of all that it has looked at.

mod rounded_keys;
mod schema_change;
mod search;
mod write;

use abide_documents::{
    DatastoreSpec, Kind, Spec,
    records::{Record, query::Query},
};
use jiff::Timestamp;
use search::Selection;
pub use write::RecordChange;

use crate::{Resource, Result, Store, sql, sql::LockScope, sql::QueryTarget, timestamp, transaction::Tx};

/// A datastore's current version. No run freezes it, since its records have to fit today's rules.
pub struct Datastore {
    id: String,
    version: u32,
    pub slug: String,
    pub spec: DatastoreSpec,
}

impl Datastore {
    pub fn of(resource: Resource) -> Self {
        let Spec::Datastore(spec) = resource.document.spec else { unreachable!("it was found by its kind") };
        Self { id: resource.id, version: resource.version, slug: resource.document.metadata.slug, spec }
    }

    /// A collection that has never been stored has an id that no record has.
    async fn collection_id(&self, db: QueryTarget<'_>, name: &str) -> Result<i64> {
        let select = sql::query_scalar("SELECT id FROM collections WHERE datastore_id = $1 AND name = $2");
        Ok(select.bind(&self.id).bind(name).fetch_optional(db).await?.unwrap_or(0))
    }
}

impl Store {
    pub async fn datastore(&self, org: &str, name: &str) -> Result<Option<Datastore>> {
        Ok(self.find_resource(org, Kind::Datastore, name).await?.map(Datastore::of))
    }

    /// Returns one page, and how many records match in all.
    pub async fn find_records(&self, datastore: &Datastore, name: &str, query: &Query) -> Result<(Vec<Record>, u64)> {
        let mut db = QueryTarget::from(&self.db.read);
        let collection = datastore.collection_id(db.reborrow(), name).await?;
        let selection = Selection::of(db.reborrow(), collection, &query.filters).await?;
        let page = selection.page(db.reborrow(), query.order.as_ref(), query.limit, query.offset).await?;
        let is_all = query.offset == 0 && page.len() < query.limit as usize;
        let total = if is_all { page.len() as u64 } else { selection.count(db).await? };
        Ok((page.into_iter().map(|(_, record)| record).collect(), total))
    }

    pub async fn count_records(&self, datastore: &Datastore, name: &str) -> Result<u64> {
        let mut db = QueryTarget::from(&self.db.read);
        let collection = datastore.collection_id(db.reborrow(), name).await?;
        Selection::of(db.reborrow(), collection, &[]).await?.count(db).await
    }

    /// Returns the newest first, each with its sequence number. The next page is before the last of those numbers.
    pub async fn list_records(
        &self,
        datastore: &Datastore,
        name: &str,
        before: i64,
        limit: u32,
    ) -> Result<Vec<(i64, Record)>> {
        let mut db = QueryTarget::from(&self.db.read);
        let collection = datastore.collection_id(db.reborrow(), name).await?;
        Selection::of(db.reborrow(), collection, &[]).await?.before(before).page(db, None, limit, 0).await
    }

    /// Deletes in small transactions, so that runs go on meanwhile. Returns how many records there were.
    pub async fn clear_records(&self, datastore: &Datastore, name: &str) -> Result<u64> {
        let mut cleared = 0;
        loop {
            let mut tx = self.begin(LockScope::Rows).await?;
            tx.lock_datastore(&datastore.id).await?;
            let collection = datastore.collection_id(tx.db(), name).await?;
            let select = sql::query_scalar("SELECT seq FROM records WHERE collection_id = $1 ORDER BY seq LIMIT 500");
            let batch: Vec<i64> = select.bind(collection).fetch_all(tx.db()).await?;
            if batch.is_empty() {
                return Ok(cleared);
            }
            for seq in batch {
                tx.erase_record(collection, seq).await?;
                cleared += 1;
            }
            tx.commit().await?;
        }
    }
}

impl Tx<'_> {
    /// Returns the datastore's version, unless it is gone, and the time.
    pub(crate) async fn lock_datastore(&mut self, id: &str) -> Result<(Option<u32>, Timestamp)> {
        let lock = sql::query_scalar("UPDATE resources SET version = version WHERE id = $1 RETURNING version");
        let version: Option<i64> = lock.bind(id).fetch_optional(self.db()).await?;
        let now = sql::query_scalar("SELECT now FROM clock").fetch_one(self.db()).await?;
        Ok((version.map(|version| version as u32), timestamp(now)))
    }
}

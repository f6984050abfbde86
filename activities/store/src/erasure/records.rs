//! Finds and deletes a customer's records in the organisation's datastores.

use std::collections::BTreeSet;

use abide_documents::records::key;
use abide_proto::{
    id::{Digest, SessionId},
    message::{Part, text_of},
};
use serde_json::Value;
use sqlx::types::Text;

use crate::{Result, Store, sql, sql::LockScope};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct CustomerRecord {
    datastore_id: String,
    collection_id: i64,
    seq: i64,
    /// A later record can get the `seq` of one that was deleted.
    id_key: String,
}

impl Store {
    /// `owner` is a caller as `created_by` has them.
    pub async fn records_created_by(&self, org: &str, owner: &str) -> Result<Vec<CustomerRecord>> {
        self.records_with(org, "created_by", &owner.into()).await
    }

    /// Finds what the session's runs have inserted, whoever their caller was.
    pub async fn records_inserted_in(&self, org: &str, session: SessionId) -> Result<Vec<CustomerRecord>> {
        let select = sql::query_scalar::<Text<Digest>>(
            "SELECT c.result FROM runs r CROSS JOIN calls c WHERE r.session_id = $1 AND c.run_id = r.id
             AND c.server = '' AND c.tool = 'insert_record' AND c.outcome = 'ok'",
        );
        let mut records = Vec::new();
        for Text(result) in select.bind(Text(session)).fetch_all(&self.db.read).await? {
            let record: Value = crate::from_json(text_of(&self.content::<Vec<Part>>(&result).await?))?;
            records.extend(self.records_with(org, "id", &record["id"]).await?);
        }
        Ok(records)
    }

    async fn records_with(&self, org: &str, field: &str, value: &Value) -> Result<Vec<CustomerRecord>> {
        let select = sql::query_as::<(String, i64, i64, String)>(
            "SELECT d.id, c.id, k.seq, i.key FROM resources d CROSS JOIN collections c CROSS JOIN record_keys k CROSS JOIN record_keys i
             WHERE d.org = $1 AND c.datastore_id = d.id AND k.collection_id = c.id AND k.field = $2 AND k.key = $3
             AND i.seq = k.seq AND i.collection_id = c.id AND i.field = 'id'",
        );
        let rows = select.bind(org).bind(field).bind(key(value)).fetch_all(&self.db.read).await?;
        let record =
            |(datastore_id, collection_id, seq, id_key)| CustomerRecord { datastore_id, collection_id, seq, id_key };
        Ok(rows.into_iter().map(record).collect())
    }

    pub async fn erase_records(&self, records: &BTreeSet<CustomerRecord>) -> Result<()> {
        for batch in Vec::from_iter(records).chunks(200) {
            let mut tx = self.begin(LockScope::Rows).await?;
            for record in batch {
                tx.lock_datastore(&record.datastore_id).await?;
                let same = sql::query(
                    "SELECT 1 FROM record_keys WHERE collection_id = $1 AND field = 'id' AND key = $2 AND seq = $3",
                );
                let same = same.bind(record.collection_id).bind(&record.id_key).bind(record.seq);
                if same.fetch_optional(tx.db()).await?.is_some() {
                    tx.erase_record(record.collection_id, record.seq).await?;
                }
            }
            tx.commit().await?;
        }
        Ok(())
    }
}

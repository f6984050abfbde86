//! A call that writes a record. The record, the call's ledger row and its result are one transaction.
//!
//! So this write needs no `Ticket` from dispatch. A ticket guards a send whose answer can be lost, and here the commit is
//! both the write and its answer.

use abide_contract::CallProgress;
use abide_dispatch::{Call, Capture};
use abide_documents::{
    Collection, Verb,
    records::{
        Record, key,
        query::{Filter, Op},
    },
};
use abide_proto::{id::Digest, tool::ToolResult};
use abide_rules::records::{access::Access, constraint::Constraints};
use jiff::Timestamp;
use serde_json::{Map, Value};
use uuid::Uuid;

use super::{
    Datastore,
    search::{Selection, check_constraints},
};
use crate::{Result, Store, sql, to_json, transaction::Tx};

#[derive(Clone, Copy)]
pub enum RecordChange<'a> {
    Insert(&'a Map<String, Value>),
    Update(&'a str, &'a Map<String, Value>),
    Delete(&'a str),
}

impl Store {
    /// `answer` makes the call's result of the record, or of why nothing was written. Returns None, and does
    /// nothing, if the datastore has changed since it was read.
    pub async fn write_record(
        &self,
        call: &Call,
        datastore: &Datastore,
        access: &Access<'_>,
        constraints: &Constraints<'_>,
        change: RecordChange<'_>,
        answer: impl FnOnce(Result<Record, String>) -> ToolResult,
    ) -> Result<Option<CallProgress>> {
        let id = call.id;
        let (mut tx, run) = self.begin_on(id.run).await?;
        if tx.call(id).await?.is_settled() {
            return Ok(Some(CallProgress::Settled));
        }
        run.require_not_stopping()?;
        if let Some(pause) = &run.pause {
            return Ok(Some(CallProgress::Gated(pause.0)));
        }
        let (version, now) = tx.lock_datastore(&datastore.id).await?;
        if version != Some(datastore.version) {
            return Ok(None);
        }
        let outcome = tx.change_record(datastore, access, constraints, change, now).await?;
        if outcome.is_ok() {
            let capture = Capture {
                arguments: Digest::of_json(&call.arguments),
                destination: Digest::of_bytes(datastore.id.as_bytes()),
                authority: self.keyed_digest(&access.owner.as_str().into()),
                observer: None,
                keyed: None,
                round: 0,
            };
            tx.save_completed_write(&run, id, &capture).await?;
        }
        tx.settle_with(&run, id, &answer(outcome)).await?;
        tx.commit().await?;
        Ok(Some(CallProgress::Settled))
    }
}

impl Tx<'_> {
    async fn change_record(
        &mut self,
        datastore: &Datastore,
        access: &Access<'_>,
        constraints: &Constraints<'_>,
        change: RecordChange<'_>,
        now: Timestamp,
    ) -> Result<Result<Record, String>> {
        let collection = constraints.collection;
        let collection_id = datastore.collection_id(self.db(), &collection.name).await?;
        let draft = match change {
            RecordChange::Insert(given) => {
                let next = sql::query_scalar("SELECT COALESCE(MAX(seq), 0) + 1 FROM records WHERE collection_id = $1");
                let seq = next.bind(collection_id).fetch_one(self.db()).await?;
                let new = |_| Record::new(collection, given, Uuid::new_v4().to_string(), &access.owner, now);
                access.grant(collection, Verb::Insert).and_then(new).map(|record| (seq, record))
            }
            RecordChange::Update(id, given) => {
                (self.find_record_to_change(collection_id, access, collection, Verb::Update, id).await?)
                    .and_then(|(seq, old)| Ok((seq, old.merged(collection, given, now)?)))
            }
            RecordChange::Delete(id) => {
                self.find_record_to_change(collection_id, access, collection, Verb::Delete, id).await?
            }
        };
        let (seq, record) = match draft {
            Ok(draft) => draft,
            Err(why) => return Ok(Err(why)),
        };
        if let RecordChange::Delete(_) = change {
            return self.erase_record(collection_id, seq).await.map(|()| Ok(record));
        }
        if let Err(why) = check_constraints(self.db(), datastore, constraints, &record).await? {
            return Ok(Err(why));
        }
        self.erase_record(collection_id, seq).await?;
        let insert = sql::query("INSERT INTO records VALUES ($1, $2, $3)");
        insert.bind(collection_id).bind(seq).bind(to_json(&record)).execute(self.db()).await?;
        for (field, value) in record.fields() {
            let insert = sql::query("INSERT INTO record_keys VALUES ($1, $2, $3, $4)");
            insert.bind(collection_id).bind(field).bind(key(value)).bind(seq).execute(self.db()).await?;
        }
        Ok(Ok(record))
    }

    /// A record that the caller may not change is reported as one that does not exist.
    async fn find_record_to_change(
        &mut self,
        collection_id: i64,
        access: &Access<'_>,
        collection: &Collection,
        verb: Verb,
        id: &str,
    ) -> Result<Result<(i64, Record), String>> {
        let filters = match access.required_filters(collection, verb) {
            Ok(filters) => [filters, vec![Filter::new("id", Op::Eq, &id.into())]].concat(),
            Err(why) => return Ok(Err(why)),
        };
        let found = Selection::of(self.db(), collection_id, &filters).await?.page(self.db(), None, 1, 0).await?.pop();
        Ok(found.ok_or_else(|| format!("`{}` has no record with this id that this caller may {verb}", collection.name)))
    }

    pub(crate) async fn erase_record(&mut self, collection_id: i64, seq: i64) -> Result<()> {
        for delete in [
            "DELETE FROM record_keys WHERE collection_id = $1 AND seq = $2",
            "DELETE FROM records WHERE collection_id = $1 AND seq = $2",
        ] {
            sql::query(delete).bind(collection_id).bind(seq).execute(self.db()).await?;
        }
        Ok(())
    }
}

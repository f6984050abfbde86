//! Keeps content between its upload and the transaction that refers to it.
//!
//! Garbage collection allows for that time with its grace period. An erasure has none, and respects these holds instead.

use std::collections::HashSet;

use abide_proto::id::{Digest, SessionId};
use sqlx::types::Text;

use crate::{Error, Result, Store, sql, transaction::Tx};

const HELD_FOR_MS: i64 = 3600 * 1000;
const DOCUMENTS: &str = "documents";

/// For whom content is stored. The holds of a session or a sandbox end when that is removed.
#[derive(Clone, Copy)]
pub enum ContentHolder<'a> {
    Session(SessionId),
    Sandbox(&'a str),
    /// Skills, plugins and OpenAPI documents.
    Documents,
}

impl Store {
    /// Returns a handle that holds each blob that it stores or finds.
    pub fn holding_for(&self, holder: ContentHolder<'_>) -> Self {
        let holder = match holder {
            ContentHolder::Session(session) => session.to_string(),
            ContentHolder::Sandbox(name) => name.to_owned(),
            ContentHolder::Documents => DOCUMENTS.to_owned(),
        };
        Self { content_holder: Some(holder.into()), ..self.clone() }
    }

    /// This has to come before the content is stored or looked up.
    pub(crate) async fn hold_content(&self, digests: &[&Digest]) -> Result<()> {
        let Some(holder) = &self.content_holder else { return Ok(()) };
        if digests.is_empty() {
            return Ok(());
        }
        let digests: Vec<_> = digests.iter().map(|digest| digest.as_str()).collect();
        let insert = sql::query("INSERT INTO content_holds VALUES ($1, $2, (SELECT now FROM clock) + $3)");
        let insert = insert.bind(&**holder).bind(digests.join(" ").into_bytes()).bind(HELD_FOR_MS);
        insert.execute_unsynced(&self.db.write).await.map(drop)
    }

    pub(crate) async fn held_content(&self) -> Result<HashSet<Digest>> {
        let select = sql::query_scalar::<Vec<u8>>(
            "SELECT digests FROM content_holds WHERE held_until > (SELECT now FROM clock) AND (holder = $1
             OR EXISTS (SELECT 1 FROM sessions WHERE id = holder) OR EXISTS (SELECT 1 FROM sandboxes WHERE name = holder))",
        );
        let mut held = HashSet::new();
        let add = |digests: Vec<u8>| {
            held.extend(String::from_utf8_lossy(&digests).split(' ').filter_map(|digest| digest.parse::<Digest>().ok()))
        };
        select.bind(DOCUMENTS).for_each(&self.db.read, add).await?;
        Ok(held)
    }

    pub async fn delete_expired_content_holds(&self) -> Result<()> {
        let delete = sql::query("DELETE FROM content_holds WHERE held_until <= (SELECT now FROM clock)");
        delete.execute_unsynced(&self.db.write).await.map(drop)
    }
}

impl Tx<'_> {
    /// Keeps an attachment, which is stored before it has a session to hold it.
    pub async fn keep_attachment(&mut self, digest: &Digest) -> Result<()> {
        let update = sql::query("UPDATE contents SET condemned_at = NULL WHERE digest = $1").bind(Text(digest));
        if update.execute(self.db()).await?.rows_affected() == 0 {
            return Err(Error::Refused(
                "an erasure has removed an attachment before its run was stored; try again".into(),
            ));
        }
        Ok(())
    }
}

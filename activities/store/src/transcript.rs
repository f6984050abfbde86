//! A session's messages, in order.

use abide_proto::{
    id::{Digest, SessionId},
    message::{Message, Role},
};
use sqlx::types::Text;

use crate::{
    Result, Store, from_json, to_json,
    transaction::{LockedRun, Tx},
};

impl Store {
    /// All but the first `known`. Messages never change, so a reader can keep those.
    pub async fn messages(&self, session: SessionId, known: usize) -> Result<Vec<Message>> {
        let select = "SELECT role, content FROM messages WHERE session_id = $1 AND position > $2 ORDER BY position";
        let rows: Vec<(String, Text<Digest>)> =
            sqlx::query_as(select).bind(Text(session)).bind(known as i64).fetch_all(&self.db.read).await?;
        let mut messages = Vec::new();
        for (role, content) in rows {
            messages.push(Message { role: from_json(role)?, parts: self.content(&content).await? });
        }
        Ok(messages)
    }
}

impl Tx<'_> {
    /// Gives the message's position, from 1.
    pub async fn append(&mut self, run: &LockedRun, role: &Role, content: &Digest) -> Result<i64> {
        let count = sqlx::query_scalar("UPDATE sessions SET messages = messages + 1 WHERE id = $1 RETURNING messages");
        let position: i64 = count.bind(Text(run.session())).fetch_one(self.db()).await?;
        sqlx::query("INSERT INTO messages VALUES ($1, $2, $3, $4, $5)")
            .bind(Text(run.session()))
            .bind(position)
            .bind(Text(run.id()))
            .bind(to_json(role))
            .bind(Text(content))
            .execute(self.db())
            .await?;
        Ok(position)
    }
}

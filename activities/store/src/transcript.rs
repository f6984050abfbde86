//! A session's messages, in order.

use abide_proto::{
    event::EventKind,
    id::{Digest, RunId, SessionId},
    message::{Message, Part, Role, text_of},
};
use abide_rules::spending::ModelUsage;
use futures::future::try_join_all;
use sqlx::types::Text;

use crate::{
    Result, Store,
    content::with_content,
    from_json, sql, to_json,
    transaction::{LockedRun, Tx},
};

/// How many long messages are fetched side by side.
const PARALLEL_FETCHES: usize = 8;

/// A message's role, the digest of its content, and that content unless it is long.
type MessageRow = (String, Text<Digest>, Option<Vec<u8>>);

/// What has been added to a session since a reader last saw it.
pub struct TranscriptNews {
    /// A newer summary, and how many of the session's first messages it replaces.
    pub compaction: Option<(usize, String)>,
    /// The messages that follow both the known ones and the summarised ones.
    pub messages: Vec<Message>,
}

impl Store {
    /// Returns the latest summary, and how many of the session's first messages it replaces.
    pub async fn compaction(&self, session: SessionId) -> Result<Option<(usize, String)>> {
        let select = sql::query_as(
            "SELECT position, summary FROM compactions WHERE session_id = $1 ORDER BY position DESC LIMIT 1",
        );
        let found: Option<(i64, Text<Digest>)> = select.bind(Text(session)).fetch_optional(&self.db.read).await?;
        let Some((position, summary)) = found else { return Ok(None) };
        Ok(Some((position as usize, text_of(&self.content::<Vec<Part>>(&summary).await?))))
    }

    pub async fn compact(&self, run: RunId, messages: usize, summary: String, spent: &ModelUsage) -> Result<()> {
        let packed = self.pack(&[Part::Text(summary)]).await?;
        let (mut tx, run) = self.begin_on(run).await?;
        run.require_not_stopping()?;
        let session = Text(run.session());
        let summary = tx.put(&packed).await?;
        let insert =
            sql::query("INSERT INTO compactions VALUES ($1, $2, $3) ON CONFLICT (session_id, position) DO NOTHING");
        insert.bind(session).bind(messages as i64).bind(Text(&summary)).execute(tx.db()).await?;
        sql::query("UPDATE sessions SET context_tokens = 0 WHERE id = $1").bind(session).execute(tx.db()).await?;
        tx.add_usage(&run, spent).await?;
        let usage = spent.usage;
        tx.log(&run, EventKind::Compacted { messages: messages as u32, usage }, Some(&summary)).await?;
        tx.commit().await
    }

    /// Returns the run's message, and its position once it is in the transcript.
    pub async fn message_of(&self, run: RunId) -> Result<(String, Option<usize>)> {
        let select = sql::query_as("SELECT message, position FROM runs WHERE id = $1").bind(Text(run));
        let (message, position): (Text<Digest>, Option<i64>) = select.fetch_one(&self.db.read).await?;
        Ok((text_of(&self.content::<Vec<Part>>(&message).await?), position.map(|position| position as usize)))
    }

    pub async fn message(&self, session: SessionId, position: usize) -> Result<Option<Message>> {
        Ok(self.messages_after(session, position.saturating_sub(1), 1).await?.pop())
    }

    /// Returns all messages except the first `known`. Messages never change, so a reader can cache those.
    pub async fn messages(&self, session: SessionId, known: usize) -> Result<Vec<Message>> {
        self.messages_after(session, known, i64::MAX).await
    }

    async fn messages_after(&self, session: SessionId, known: usize, limit: i64) -> Result<Vec<Message>> {
        let select = with_content!(
            "SELECT role, content", of "content",
            "FROM messages WHERE session_id = $1 AND position > $2 ORDER BY position LIMIT $3"
        );
        let select = sql::query_as(select).bind(Text(session)).bind(known as i64).bind(limit);
        self.decode_messages(select.fetch_all(&self.db.read).await?).await
    }

    /// Returns what a reader lacks that has a summary of the first `summarised` messages, and the messages up to `known`.
    pub async fn transcript_news(&self, session: SessionId, summarised: usize, known: usize) -> Result<TranscriptNews> {
        // The row of a summary has no role.
        let select = with_content!(
            "WITH latest AS (SELECT position, summary FROM compactions WHERE session_id = $1 ORDER BY position DESC LIMIT 1)
             SELECT position, role, content", of "content",
            "FROM (SELECT position, role, content FROM messages
                   WHERE session_id = $1 AND position > COALESCE((SELECT position FROM latest WHERE position > $3), $3)
                   UNION ALL SELECT position, NULL, summary FROM latest WHERE position > $2) news
             ORDER BY position"
        );
        let select = sql::query_as::<(i64, Option<String>, Text<Digest>, Option<Vec<u8>>)>(select).bind(Text(session));
        let rows = select.bind(summarised as i64).bind(known as i64).fetch_all(&self.db.read).await?;
        let mut compaction = None;
        let mut message_rows = Vec::new();
        for (position, role, content, zstd) in rows {
            match role {
                Some(role) => message_rows.push((role, content, zstd)),
                None => {
                    let summary: Vec<Part> = self.decode_or_fetch_content(&content, zstd).await?;
                    compaction = Some((position as usize, text_of(&summary)));
                }
            }
        }
        Ok(TranscriptNews { compaction, messages: self.decode_messages(message_rows).await? })
    }

    async fn decode_messages(&self, rows: Vec<MessageRow>) -> Result<Vec<Message>> {
        let mut messages = Vec::new();
        let mut rows = rows.into_iter().peekable();
        while rows.peek().is_some() {
            let decoding: Vec<_> = rows.by_ref().take(PARALLEL_FETCHES).map(|row| self.decode_message(row)).collect();
            messages.extend(try_join_all(decoding).await?);
        }
        Ok(messages)
    }

    async fn decode_message(&self, (role, content, zstd): MessageRow) -> Result<Message> {
        Ok(Message { role: from_json(role)?, parts: self.decode_or_fetch_content(&content, zstd).await? })
    }
}

impl Tx<'_> {
    /// Appends a message. Its position, counted from 1, is then in the session's column `messages`.
    pub async fn append(&mut self, run: &LockedRun, role: &Role, content: &Digest) -> Result<()> {
        let count = sql::query("UPDATE sessions SET messages = messages + 1 WHERE id = $1");
        count.bind(Text(run.session())).defer(self.db()).await?;
        sql::query("INSERT INTO messages VALUES ($1, (SELECT messages FROM sessions WHERE id = $1), $2, $3, $4)")
            .bind(Text(run.session()))
            .bind(Text(run.id()))
            .bind(to_json(role))
            .bind(Text(content))
            .defer(self.db())
            .await
    }
}

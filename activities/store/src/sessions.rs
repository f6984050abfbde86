//! Lists sessions, and reads what was said in one.

use abide_proto::{
    event::{Event, EventKind, View},
    id::{RunId, SessionId},
    placeholders::Values,
};
use jiff::Timestamp;
use sqlx::types::Text;

use crate::{EVENTS_PER_PAGE, Error, Reach, Result, Store, from_json, sql, timestamp};

/// A session is as old as its first run, and belongs to whoever started that.
const SELECT_SESSIONS: &str = "SELECT s.id, s.agent, s.name, s.creator, s.metadata, r.created_at, r.id,
        (SELECT id FROM runs WHERE session_id = s.id ORDER BY turn DESC LIMIT 1)
    FROM runs r JOIN sessions s ON s.id = r.session_id WHERE r.turn = 1";

pub struct Session {
    pub id: SessionId,
    pub agent: String,
    pub name: Option<String>,
    pub owner: String,
    pub metadata: Values,
    pub created_at: Timestamp,
    pub first_run: RunId,
    pub latest_run: RunId,
}

#[derive(Default)]
pub struct SessionFilter {
    pub reach: Reach,
    pub owner: Option<String>,
    pub agent: Option<String>,
    /// The time and the first run of a session. Only older ones are listed.
    pub before: Option<(Timestamp, RunId)>,
    pub limit: u32,
}

type SessionRow = (Text<SessionId>, String, Option<String>, String, String, i64, Text<RunId>, Text<RunId>);

/// The part of a run's log that belongs to a session's conversation.
struct LogPart {
    run: RunId,
    last_seq: u64,
}

impl Store {
    pub async fn session_summary(&self, id: SessionId) -> Result<Session> {
        let select = sql::query_as(SELECT_SESSIONS).push_bind(" AND r.session_id = ", Text(id));
        let row = select.fetch_optional(&self.db.read).await?;
        read_session(row.ok_or_else(|| Error::NotFound(format!("there is no session {id}")))?)
    }

    /// Lists the sessions that no other run has started, the newest first.
    pub async fn sessions(&self, org: &str, filter: &SessionFilter) -> Result<Vec<Session>> {
        let mut select = sql::query_as(SELECT_SESSIONS);
        select = select.push_bind(" AND r.parent_id IS NULL AND r.org = ", org);
        // The reach would select the same rows, but could use no index.
        for owner in filter.owner.iter().chain(&filter.reach.owner) {
            select = select.push_bind(" AND r.created_by = ", owner);
        }
        if let Some(agent) = &filter.agent {
            select = select.push_bind(" AND r.agent = ", agent);
        }
        if let Some((created_at, first_run)) = filter.before {
            select = select.push_bind(" AND (r.created_at, r.id) < (", created_at.as_millisecond());
            select = select.push_bind(", ", Text(first_run)).push(")");
        }
        select = filter.reach.restrict(select, "r");
        select = select.push_bind(" ORDER BY r.created_at DESC, r.id DESC LIMIT ", i64::from(filter.limit));
        select.fetch_all(&self.db.read).await?.into_iter().map(read_session).collect()
    }

    /// Returns the events that are messages, oldest first. `after` is the run and the `seq` of one that was returned before.
    pub async fn session_messages(
        &self,
        session: SessionId,
        after: Option<(RunId, u64)>,
        limit: usize,
    ) -> Result<Vec<(RunId, Event)>> {
        let parts = self.conversation_parts(session).await?;
        let unread = parts.iter().skip_while(|part| after.is_some_and(|(run, _)| run != part.run));
        let mut cursor = after.map_or(0, |(_, seq)| seq);
        let mut messages = Vec::new();
        for part in unread {
            while messages.len() < limit && cursor < part.last_seq {
                let page = self.events(part.run, cursor).await?;
                cursor = page.get(EVENTS_PER_PAGE - 1).map_or(u64::MAX, |last| last.seq);
                let said = page.into_iter().filter(|event| event.seq <= part.last_seq && is_message(event));
                messages.extend(said.map(|event| (part.run, event)));
            }
            cursor = 0;
        }
        messages.truncate(limit);
        Ok(messages)
    }

    /// A fork begins with the conversation of its source, up to where it was cut.
    async fn conversation_parts(&self, session: SessionId) -> Result<Vec<LogPart>> {
        let select = sql::query_scalar("SELECT id FROM runs WHERE session_id = $1 ORDER BY turn DESC");
        let own_runs: Vec<Text<RunId>> = select.bind(Text(session)).fetch_all(&self.db.read).await?;
        let whole_log = |Text(run)| LogPart { run, last_seq: u64::MAX };
        let mut newest_first: Vec<_> = own_runs.into_iter().map(whole_log).collect();
        while let Some(oldest) = newest_first.last()
            && let Some(source) = self.forked_part(oldest.run).await?
        {
            let select = sql::query_scalar(
                "SELECT earlier.id FROM runs source JOIN runs earlier ON earlier.session_id = source.session_id
                 WHERE source.id = $1 AND earlier.turn < source.turn ORDER BY earlier.turn DESC",
            );
            let earlier_runs: Vec<Text<RunId>> = select.bind(Text(source.run)).fetch_all(&self.db.read).await?;
            newest_first.push(source);
            newest_first.extend(earlier_runs.into_iter().map(whole_log));
        }
        newest_first.reverse();
        Ok(newest_first)
    }

    /// Returns what the run has inherited of another's log, if it is a fork.
    async fn forked_part(&self, run: RunId) -> Result<Option<LogPart>> {
        let beginning = self.events(run, 0).await?;
        let forked = beginning.iter().find_map(|event| match event.kind {
            EventKind::Forked { run, step } => Some((run, step)),
            _ => None,
        });
        let Some((source, last_step)) = forked else { return Ok(None) };
        let has_message = beginning.iter().any(|event| event.kind == EventKind::UserMessage);
        let mut cursor = 0;
        loop {
            let page = self.events(source, cursor).await?;
            for event in &page {
                let last_seq = match event.kind {
                    EventKind::UserMessage if last_step == 0 => event.seq,
                    // A fork without a message asks the model for that answer again.
                    EventKind::AssistantMessage { step, calls: 0, .. } if step == last_step && !has_message => {
                        event.seq - 1
                    }
                    EventKind::AssistantMessage { step, .. } if step == last_step => event.seq,
                    _ => continue,
                };
                return Ok(Some(LogPart { run: source, last_seq }));
            }
            match page.get(EVENTS_PER_PAGE - 1) {
                Some(last) => cursor = last.seq,
                None => return Ok(Some(LogPart { run: source, last_seq: 0 })),
            }
        }
    }
}

fn read_session(row: SessionRow) -> Result<Session> {
    let (Text(id), agent, name, owner, metadata, created_at, Text(first_run), Text(latest_run)) = row;
    let metadata = from_json(metadata)?;
    Ok(Session { id, agent, name, owner, metadata, created_at: timestamp(created_at), first_run, latest_run })
}

fn is_message(event: &Event) -> bool {
    View::Conversation.shows(event) && event.text.is_some()
}

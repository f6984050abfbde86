//! Finds and reads runs, as people are shown them.

use abide_proto::{
    id::{Digest, RunId, SessionId},
    message::{Part, text_of},
    run::{Run, RunKind, RunState, Usage, Waiting},
};
use abide_rules::{lifecycle::state::shown_state, prompt_cache::LastRequest};
use sqlx::types::Text;

use crate::{Result, Store, error::unknown_run, from_json, only, prefix_range, sql, timestamp};

sql::row! {
    struct Row {
        session_id: Text<SessionId>,
        org: String,
        agent: String,
        kind: Text<RunKind>,
        parent_id: Option<Text<RunId>>,
        model: Option<String>,
        state: Text<RunState>,
        output: Option<Text<Digest>>,
        reason: Option<String>,
        input_tokens: i64,
        output_tokens: i64,
        cost_micros: Option<i64>,
        cached_tokens: i64,
        cache_write_tokens: i64,
        last_request: Option<String>,
        stuck: Option<String>,
        created_at: i64,
        ended_at: Option<i64>,
    }
}

impl Store {
    pub async fn run(&self, id: RunId) -> Result<Run> {
        let select = sql::fields("FROM runs WHERE id = $1").bind(Text(id));
        let row: Row = select.fetch_optional(&self.db.read).await?.ok_or_else(|| unknown_run(id))?;
        let output = match &row.output {
            Some(digest) if row.kind.0 == RunKind::Workflow => Some(self.content(digest).await?),
            Some(digest) => Some(text_of(&self.content::<Vec<Part>>(digest).await?).into()),
            None => None,
        };
        let waiting = self.waits_that_block(id, &row).await?;
        // A failure can be noted before the run ends, and is shown only afterwards.
        let reason = if row.state.is_final() { row.reason } else { None };
        let last_request: Option<LastRequest> = row.last_request.map(from_json).transpose()?;
        Ok(Run {
            id,
            session: row.session_id.0,
            org: row.org,
            agent: row.agent,
            kind: row.kind.0,
            parent: row.parent_id.map(|parent| parent.0),
            model: row.model,
            state: shown_state(row.state.0, !waiting.is_empty()),
            output,
            artifacts: self.artifacts(id).await?,
            reason: reason.map(from_json).transpose()?,
            usage: Usage {
                input_tokens: row.input_tokens as u64,
                output_tokens: row.output_tokens as u64,
                cost_micros: row.cost_micros.map(|cost| cost as u64),
                cached_tokens: row.cached_tokens as u64,
                cache_write_tokens: row.cache_write_tokens as u64,
            },
            last_request: last_request.as_ref().map(|request| request.parts),
            cache_warning: last_request.and_then(|request| request.cache_warning),
            waiting,
            stuck: row.stuck,
            created_at: timestamp(row.created_at),
            ended_at: row.ended_at.map(timestamp),
        })
    }

    /// A queued run is blocked by the waits of the run ahead of it in its session.
    async fn waits_that_block(&self, run: RunId, row: &Row) -> Result<Waiting> {
        let ahead = "SELECT id FROM runs WHERE session_id = $1 AND launched AND state = 'waiting'";
        let waiting_run = match row.state.0 {
            RunState::Waiting | RunState::Paused => Some(Text(run)),
            RunState::Pending => sql::query_scalar(ahead).bind(row.session_id).fetch_optional(&self.db.read).await?,
            _ => None,
        };
        let Some(Text(run)) = waiting_run else { return Ok(Waiting::default()) };
        Ok(Waiting {
            approvals: self.open_approvals(run).await?,
            reviews: self.open_reviews(run).await?,
            questions: self.open_questions(run).await?,
            operations: self.awaited_operations(run).await?,
            for_staff: false,
        })
    }

    pub async fn find_run(&self, org: &str, prefix: &str) -> Result<RunId> {
        let (from, to) = prefix_range(prefix);
        let select = sql::query_scalar("SELECT id FROM runs WHERE id >= $1 AND id < $2 AND org || '' = $3 LIMIT 2");
        only("run", prefix, select.bind(from).bind(to).bind(org).fetch_all(&self.db.read).await?)
    }

    pub async fn find_session(&self, org: &str, prefix: &str) -> Result<SessionId> {
        let (from, to) = prefix_range(prefix);
        let select = sql::query_scalar("SELECT id FROM sessions WHERE id >= $1 AND id < $2 AND org = $3 LIMIT 2");
        only("session", prefix, select.bind(from).bind(to).bind(org).fetch_all(&self.db.read).await?)
    }
}

//! What all four kinds of wait share: the inbox, and the state of a run that has one.

use abide_proto::run::{RunState, Waiting};
use sqlx::types::Text;

use crate::{
    Result, Store, sql,
    transaction::{LockedRun, Tx},
};

const INBOX: &str = "(
    SELECT 'approval' AS kind, id, asked_at AS since, ordinal FROM approvals WHERE org = $1 AND decision IS NULL
    UNION ALL SELECT 'question', id, asked_at, 0 FROM questions WHERE org = $1 AND answer IS NULL
    UNION ALL SELECT 'review', run_id, captured_at, 0 FROM change_sets WHERE org = $1 AND awaited
    UNION ALL SELECT 'operation', o.id, o.captured_at, 0 FROM operations o JOIN runs r ON r.id = o.run_id WHERE o.awaited AND r.org || '' = $1
) AS inbox";

impl Store {
    /// Oldest first.
    pub async fn inbox(&self, org: &str, offset: u32, limit: u32) -> Result<Waiting> {
        let select = sql::query_as("SELECT kind, id FROM ").push(INBOX).bind(org);
        let select = select.push_bind(" ORDER BY since, ordinal, id LIMIT ", i64::from(limit));
        let entries: Vec<(String, String)> =
            select.push_bind(" OFFSET ", i64::from(offset)).fetch_all(&self.db.read).await?;
        let mut waiting = Waiting::default();
        for (kind, id) in entries {
            match kind.as_str() {
                "approval" => waiting.approvals.extend(self.approval_if_open(&id).await?),
                "question" => waiting.questions.extend(self.question_if_open(&id).await?),
                "review" => waiting.reviews.extend(self.review_if_open(&id).await?),
                _ => waiting.operations.extend(self.operation_if_awaited(&id).await?),
            }
        }
        Ok(waiting)
    }

    pub async fn inbox_size(&self, org: &str) -> Result<u64> {
        let select = sql::query_scalar("SELECT count(*) FROM ").push(INBOX).bind(org);
        select.fetch_one(&self.db.read).await.map(|count: i64| count as u64)
    }
}

impl Tx<'_> {
    /// For something new to wait for. People hear of it even if the run was waiting already.
    pub async fn announce_wait(&mut self, run: &LockedRun) -> Result<()> {
        if !self.refresh_waiting(run).await? && run.state() == RunState::Waiting {
            self.notify(run, RunState::Waiting).await?;
        }
        Ok(())
    }

    /// A run that is not paused is waiting exactly while it or a child has an open approval, question, review or operation. True if
    /// it has just begun to.
    pub async fn refresh_waiting(&mut self, run: &LockedRun) -> Result<bool> {
        let update = "UPDATE runs SET state = next FROM (SELECT CASE
                          WHEN pause IS NOT NULL THEN 'paused'
                          WHEN EXISTS (SELECT 1 FROM approvals WHERE run_id = $1 AND decision IS NULL)
                            OR EXISTS (SELECT 1 FROM questions WHERE run_id = $1 AND answer IS NULL)
                            OR EXISTS (SELECT 1 FROM child_waits WHERE run_id = $1)
                            OR EXISTS (SELECT 1 FROM change_sets WHERE run_id = $1 AND awaited)
                            OR EXISTS (SELECT 1 FROM operations WHERE run_id = $1 AND awaited) THEN 'waiting'
                          WHEN plan IS NULL THEN 'pending' ELSE 'running' END AS next FROM runs WHERE id = $1) AS due
                      WHERE id = $1 AND ended_at IS NULL AND state <> next RETURNING state = 'waiting' AND NOT stopping";
        self.report_status(run, None).await?;
        match sql::query_scalar(update).bind(Text(run.id())).fetch_optional(self.db()).await? {
            Some(true) => self.notify(run, RunState::Waiting).await.map(|()| true),
            _ => Ok(false),
        }
    }
}

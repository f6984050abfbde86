//! What all four kinds of wait share: the inbox, and the state of a run that has one.

use abide_proto::run::{RunState, Waiting};
use sqlx::types::Text;

use crate::{
    Result, Store, sql,
    transaction::{LockedRun, Tx},
};

impl Store {
    /// The oldest 1,000 open approvals, and as many reviews, questions and operations.
    pub async fn inbox(&self, org: &str) -> Result<Waiting> {
        Ok(Waiting {
            approvals: self.open_approvals_in(org).await?,
            reviews: self.open_reviews_in(org).await?,
            questions: self.open_questions_in(org).await?,
            operations: self.awaited_operations_in(org).await?,
        })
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

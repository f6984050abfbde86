//! Passes a child's waits and its end on to its parent.
//!
//! The child posts a numbered status through the outbox. The parent's workflow then has an activity store it, which in turn
//! posts to the grandparent.

use abide_contract::ChildWaits;
use abide_proto::{
    event::EventKind,
    id::{RunId, WaitId},
    run::RunState,
};
use abide_rules::lifecycle::child_status::{StatusReport, has_new_wait};
use sqlx::types::Text;

use crate::{
    OutboxMessage, Result, Store, sql,
    transaction::{LockedRun, Tx},
};

impl Store {
    /// Replaces the stored waits of one child, unless a later report has been stored.
    pub async fn propagate(
        &self,
        run: RunId,
        of_reviews: bool,
        ChildWaits { child, seq, waits }: ChildWaits,
    ) -> Result<()> {
        let (mut tx, run) = self.begin_on(run).await?;
        // Anybody can send a signal. So the run must be a child, and must have posted a report with this number.
        let claim = "INSERT INTO child_reports SELECT $1, id, $3, $4 FROM runs WHERE id = $2 AND parent_id = $1 AND status_seq >= $4
                     ON CONFLICT (run_id, child_id, of_reviews) DO UPDATE SET seq = $4 WHERE child_reports.seq < $4";
        let claim = sql::query(claim).bind(Text(run.id())).bind(Text(child)).bind(of_reviews).bind(i64::from(seq));
        if run.stopping || claim.execute(tx.db()).await?.rows_affected() == 0 {
            return Ok(());
        }
        let clear = sql::query_scalar(
            "DELETE FROM child_waits WHERE run_id = $1 AND child_id = $2 AND is_review = $3 RETURNING wait_id",
        );
        let old: Vec<Text<WaitId>> =
            clear.bind(Text(run.id())).bind(Text(child)).bind(of_reviews).fetch_all(tx.db()).await?;
        for wait in &waits {
            let insert = sql::query("INSERT INTO child_waits VALUES ($1, $2, $3, $4) ON CONFLICT DO NOTHING")
                .bind(Text(run.id()));
            insert.bind(Text(child)).bind(of_reviews).bind(Text(wait)).execute(tx.db()).await?;
        }
        let known: Vec<WaitId> = old.into_iter().map(|wait| wait.0).collect();
        if has_new_wait(&known, &waits) {
            tx.announce_wait(&run).await?;
        } else {
            tx.refresh_state(&run).await?;
        }
        tx.changed.push(run.id());
        tx.commit().await
    }
}

impl Tx<'_> {
    /// Tells the run's parent what the run and its descendants wait for, and whether it has ended, if that has changed.
    pub async fn report_status(&mut self, run: &LockedRun, final_state: Option<RunState>) -> Result<()> {
        let Some(Text(parent)) = run.parent_id else { return Ok(()) };
        let mut report = StatusReport { final_state, ..StatusReport::default() };
        for (Text(wait), is_review) in self.open_waits(run).await? {
            if is_review {
                report.reviews.push(wait);
            } else {
                report.approvals.push(wait);
            }
        }
        let update = "UPDATE runs SET status_seq = status_seq + 1, status = $2 WHERE id = $1 AND status IS DISTINCT FROM $2 RETURNING status_seq";
        let update = sql::query_scalar(update).bind(Text(run.id())).bind(report.digest().map(Text));
        let seq: Option<i64> = update.fetch_optional(self.db()).await?;
        let parent = self.lock(parent).await?;
        let Some(seq) = seq else { return Ok(()) };
        if parent.stopping {
            return Ok(());
        }
        self.enqueue(parent.id(), OutboxMessage::Child(report.numbered(run.id(), seq as u32))).await?;

        let Some(state) = final_state else { return Ok(()) };
        self.log(&parent, EventKind::ChildEnded { run: run.id(), name: run.agent.clone(), state }, None).await?;
        self.launch_next_child(parent.id()).await
    }
}

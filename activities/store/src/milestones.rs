//! Notices that the store has forgotten a run's progress, as after a restore from a backup, and stops that run.
//!
//! An activity stores its result before Temporal hears of it. So whatever Temporal knows of a run, the store must know too.

use abide_proto::{
    channel::SendOutcome,
    event::EventKind,
    failure::Code,
    id::{CallId, Digest, RunId, StepId, TaskId, WaitId},
};
use sqlx::types::Text;

use crate::{OutboxMessage, Result, Store, sql, to_json, transaction::Tx};

const REASON: &str = "the store has gone back in time, as after a restore from a backup, so the run was stopped before it could \
                      send a write again. It may have got further than its log shows. Check with the services that it writes to \
                      what was done after the log's last step; `abide operations` lists the calls that were open. Then start a \
                      new run for what is left";
const CAUSE: &str = "the store was restored to a time before it may have been sent";

/// A point in a run's progress. Once the store has reached one, it stays reached, across recoveries too.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Milestone {
    /// The model's reply is stored.
    Replied(StepId),
    /// The model's reply is stored, and each of its calls has a result.
    StepSettled(StepId),
    CallSettled(CallId),
    /// The task has run its inner tasks at least this often.
    TaskRounds(TaskId, u32),
    TaskDone(TaskId),
    /// The run's log has at least this many events.
    Logged(u64),
    /// If the wait is an approval, it has a decision.
    Decided(WaitId),
}

impl Store {
    /// Stops the run and its tree unless the store has reached all of these. True if it has.
    pub async fn confirm_milestones(&self, run: RunId, milestones: &[Milestone]) -> Result<bool> {
        for milestone in milestones {
            if !self.has_reached_milestone(run, *milestone).await? {
                self.stop_as_behind(run).await?;
                return Ok(false);
            }
        }
        Ok(true)
    }

    async fn has_reached_milestone(&self, run: RunId, milestone: Milestone) -> Result<bool> {
        let of_run = |select| sql::query(select).bind(Text(run));
        let select = match milestone {
            Milestone::Replied(step) => {
                of_run("SELECT 1 FROM steps WHERE run_id = $1 AND ordinal = $2").bind(i64::from(step.ordinal))
            }
            Milestone::StepSettled(step) => of_run(
                "SELECT 1 FROM steps WHERE run_id = $1 AND ordinal = $2
                 AND NOT EXISTS (SELECT 1 FROM calls WHERE run_id = $1 AND step = $2 AND outcome IS NULL)",
            )
            .bind(i64::from(step.ordinal)),
            Milestone::CallSettled(call) => {
                of_run("SELECT 1 FROM calls WHERE run_id = $1 AND step = $2 AND ordinal = $3 AND outcome IS NOT NULL")
                    .bind(i64::from(call.step))
                    .bind(i64::from(call.index))
            }
            Milestone::TaskRounds(task, rounds) => of_run("SELECT 1 FROM tasks WHERE run_id = $1 AND id = $2 AND round >= $3")
                .bind(Text(task))
                .bind(i64::from(rounds)),
            Milestone::TaskDone(task) => {
                of_run("SELECT 1 FROM tasks WHERE run_id = $1 AND id = $2 AND state IN ('completed', 'skipped')")
                    .bind(Text(task))
            }
            Milestone::Logged(events) => of_run("SELECT 1 FROM runs WHERE id = $1 AND events >= $2").bind(events as i64),
            Milestone::Decided(wait) => {
                of_run("SELECT 1 WHERE NOT EXISTS (SELECT 1 FROM approvals WHERE run_id = $1 AND id = $2 AND decision IS NULL)")
                    .bind(Text(wait))
            }
        };
        Ok(select.fetch_optional(&self.db.read).await?.is_some())
    }

    /// Stops every live run of the tree, since a parent would otherwise have the run's work done again. Each then fails
    /// with `STORE_BEHIND`, and the outcome of each of its open writes is unknown.
    pub async fn stop_as_behind(&self, run: RunId) -> Result<()> {
        // Fails for a run of another store.
        self.life(run).await?;
        let open_writes = self.open_writes_of_tree(run).await?;
        let (mut tx, _) = self.begin_on(run).await?;
        for (call, arguments) in open_writes {
            let owner = tx.lock(call.run).await?;
            if !tx.call(call).await?.is_settled() {
                tx.enter_as_unknown(&owner, call, arguments, CAUSE).await?;
            }
        }
        let select = sql::query_scalar(
            "SELECT r.id FROM ancestors a JOIN runs r ON r.id = a.run_id
             WHERE a.ancestor_id = (SELECT root_id FROM runs WHERE id = $1) AND r.ended_at IS NULL ORDER BY r.created_at",
        );
        let live: Vec<Text<RunId>> = select.bind(Text(run)).fetch_all(tx.db()).await?;
        // All get their reason first, since stopping one cancels those below it.
        for id in &live {
            let update = sql::query("UPDATE runs SET reason = $2 WHERE id = $1");
            update.bind(id).bind(to_json(&Code::StoreBehind.because(REASON))).execute(tx.db()).await?;
        }
        for Text(id) in live {
            tx.stop_workflow(id).await?;
        }
        tx.commit().await
    }

    /// For a store that has gone back in time together with Temporal, so that nothing shows which runs have gone on since.
    pub async fn stop_all_as_behind(&self) -> Result<()> {
        let select = sql::query_scalar("SELECT DISTINCT root_id FROM runs WHERE ended_at IS NULL");
        for Text(root) in select.fetch_all(&self.db.read).await? {
            self.stop_as_behind(root).await?;
        }
        let select = "SELECT id, run_id, channel, recipient FROM deliveries WHERE state = 'not_sent'";
        let queued: Vec<(String, Text<RunId>, String, String)> = sql::query_as(select).fetch_all(&self.db.read).await?;
        for (id, Text(run), channel, recipient) in queued {
            let (mut tx, run) = self.begin_on(run).await?;
            sql::query("UPDATE deliveries SET state = 'unknown' WHERE id = $1").bind(id).execute(tx.db()).await?;
            let reason = Some(CAUSE.into());
            tx.log(&run, EventKind::Delivery { channel, recipient, outcome: SendOutcome::Unknown, reason }, None)
                .await?;
            tx.commit().await?;
        }
        Ok(())
    }

    /// Each with the digest of its arguments, as the ledger keeps it.
    async fn open_writes_of_tree(&self, run: RunId) -> Result<Vec<(CallId, Digest)>> {
        let select = sql::query_as(
            "SELECT c.run_id, c.step, c.ordinal FROM ancestors a JOIN calls c ON c.run_id = a.run_id
             WHERE a.ancestor_id = (SELECT root_id FROM runs WHERE id = $1) AND c.outcome IS NULL AND NOT c.repeatable",
        );
        let rows: Vec<(Text<RunId>, i64, i64)> = select.bind(Text(run)).fetch_all(&self.db.read).await?;
        let mut writes = Vec::new();
        for (Text(run), step, index) in rows {
            let call = self.call(CallId { run, step: step as u32, index: index as u32 }).await?;
            writes.push((call.id, Digest::of_json(&call.arguments)));
        }
        Ok(writes)
    }
}

impl Tx<'_> {
    async fn stop_workflow(&mut self, run: RunId) -> Result<()> {
        let run = self.lock(run).await?;
        if run.stopping {
            return Ok(());
        }
        let message = "the store has gone back in time, and events of this run may be missing here".into();
        self.log(&run, EventKind::Warning { message }, None).await?;
        self.stop(&run).await?;
        self.post(run.id(), OutboxMessage::Cancel).await
    }
}

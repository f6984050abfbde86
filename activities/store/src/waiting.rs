//! What counts as a wait, and what follows from a run's waits: its rows in the inbox, and its state.

use abide_proto::{id::WaitId, run::RunState};
use abide_rules::lifecycle::state::{Conditions, Trigger, next_state, notifies_on_entering};
use sqlx::types::Text;

use crate::{
    Result, sql,
    transaction::{LockedRun, Tx},
};

/// Selects the open waits of all four kinds that meet a condition. This is the one definition of a wait.
macro_rules! open_waits {
    ($condition:literal) => {
        concat!(
            "SELECT 'approval' AS kind, id, run_id, asked_at AS since, ordinal FROM approvals WHERE decision IS NULL AND ",
            $condition,
            " UNION ALL SELECT 'question', id, run_id, asked_at, 0 FROM questions WHERE answer IS NULL AND ",
            $condition,
            " UNION ALL SELECT 'review', id, run_id, captured_at, 0 FROM change_sets WHERE awaited AND ",
            $condition,
            " UNION ALL SELECT 'operation', id, run_id, captured_at, 0 FROM operations WHERE awaited AND ",
            $condition
        )
    };
}
pub(crate) use open_waits;

/// The open waits of the run `$1`, and those that its children have reported. Each row says whether it is a review.
const WAITS_OF_RUN: &str = concat!(
    "SELECT id, kind = 'review' FROM (",
    open_waits!("run_id = $1"),
    ") AS own_waits UNION ALL SELECT wait_id, is_review FROM child_waits WHERE run_id = $1"
);

impl Tx<'_> {
    /// Updates the run's state after a wait has opened. People are notified even if the run was waiting already.
    pub async fn announce_wait(&mut self, run: &LockedRun) -> Result<()> {
        let has_notified = self.refresh_state(run).await?;
        if !has_notified && run.state() == RunState::Waiting {
            self.notify(run, RunState::Waiting).await?;
        }
        Ok(())
    }

    /// Updates the run's state, and its parent, after its pause, its waits or its plan has changed.
    ///
    /// Returns true if the run has just begun to wait, and people have been notified.
    pub async fn refresh_state(&mut self, run: &LockedRun) -> Result<bool> {
        self.update_state(run, Trigger::ConditionsChanged).await
    }

    /// Reads the run's conditions, and applies the trigger that is made from them. Returns true if people were notified.
    pub async fn update_state(&mut self, run: &LockedRun, trigger: fn(Conditions) -> Trigger) -> Result<bool> {
        self.report_status(run, None).await?;

        self.remove_closed_waits_from_inbox(run).await?;

        // The row is read again, since this transaction may have changed it after locking it.
        let select = sql::query_as("SELECT state, stopping, pause IS NOT NULL, plan IS NOT NULL, EXISTS (");
        let select = select.push(WAITS_OF_RUN).push(") FROM runs WHERE id = $1").bind(Text(run.id()));
        let row: (Text<RunState>, bool, bool, bool, bool) = select.fetch_one(self.db()).await?;
        let (Text(state), is_stopping, has_pause, is_set_up, has_open_waits) = row;
        if has_open_waits {
            Box::pin(self.add_open_waits_to_inbox(run)).await?;
        }

        let next = next_state(state, trigger(Conditions { has_pause, has_open_waits, is_set_up }));
        if next == state {
            return Ok(false);
        }

        let update = sql::query("UPDATE runs SET state = $2 WHERE id = $1");
        update.bind(Text(run.id())).bind(Text(next)).execute(self.db()).await?;
        let notifies = notifies_on_entering(next, is_stopping);
        if notifies {
            self.notify(run, next).await?;
            if next == RunState::Waiting {
                Box::pin(self.tell_sender_of_wait(run)).await?;
            }
        }
        Ok(notifies)
    }

    /// Returns at most 1,000 open waits of the run and its descendants. Each says whether it is a review, and those come first.
    pub async fn open_waits(&mut self, run: &LockedRun) -> Result<Vec<(Text<WaitId>, bool)>> {
        let select = sql::query_as(WAITS_OF_RUN).push(" ORDER BY 2 DESC, 1 LIMIT 1000");
        select.bind(Text(run.id())).fetch_all(self.db()).await
    }
}

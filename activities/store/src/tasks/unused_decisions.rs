//! Says in a run's log when a task is stopped although a person's answer or approval had been accepted for it.

use abide_proto::{event::EventKind, id::TaskId, run::Decision};
use abide_rules::{
    ledger::State,
    unused_decisions::{is_answer_of_person, is_unused_approval},
};
use sqlx::types::Text;

use super::TaskRow;
use crate::{
    Result, sql,
    transaction::{LockedRun, Tx},
};

/// Who has answered the question `$1`, or the question of an open task in the run `$2` or its descendants.
const ANSWERERS: &str = "
    SELECT answered_by FROM questions WHERE answered_by IS NOT NULL AND id IN (
        SELECT CAST($1 AS TEXT)
        UNION ALL
        SELECT t.question_id FROM ancestors a CROSS JOIN tasks t
        WHERE a.ancestor_id = $2 AND t.run_id = a.run_id AND t.state = 'open'
    )";

/// The decisions on the calls that have no result from their tool, at the step `$2` or in the run `$3` or its descendants.
const DECISIONS: &str = "
    WITH without_result AS (
        SELECT run_id, step, ordinal, approval_id FROM calls
        WHERE run_id = $1 AND step = $2 AND (outcome IS NULL OR outcome = 'not_run')
        UNION ALL
        SELECT c.run_id, c.step, c.ordinal, c.approval_id FROM ancestors a CROSS JOIN calls c
        WHERE a.ancestor_id = $3 AND c.run_id = a.run_id AND c.outcome IS NULL
    )
    SELECT p.decided_by, p.decision, o.state FROM without_result c CROSS JOIN approvals p
    LEFT JOIN operations o ON o.run_id = c.run_id AND o.step = c.step AND o.ordinal = c.ordinal
    WHERE p.id = c.approval_id AND p.decision IS NOT NULL AND p.decided_by IS NOT NULL";

impl Tx<'_> {
    /// Call this before the task's question, call and child are stopped.
    pub(super) async fn log_unused_decisions(&mut self, run: &LockedRun, task: &TaskRow) -> Result<()> {
        if task.question_id.is_none() && task.step.is_none() && task.child_id.is_none() {
            return Ok(());
        }
        let select = sql::query_scalar(ANSWERERS).bind(task.question_id).bind(task.child_id);
        let mut answerers: Vec<String> = select.fetch_all(self.db()).await?;
        answerers.retain(|answered_by| is_answer_of_person(answered_by));

        let select = sql::query_as(DECISIONS).bind(Text(run.id())).bind(task.step).bind(task.child_id);
        let decisions: Vec<(String, Text<Decision>, Option<Text<State>>)> = select.fetch_all(self.db()).await?;
        let mut approvers = Vec::new();
        for (decided_by, Text(decision), ledger_state) in decisions {
            if is_unused_approval(decision, ledger_state.map(|state| state.0)) {
                approvers.push(decided_by);
            }
        }

        for (decision, people) in [("answer", answerers), ("approval", approvers)] {
            for person in people {
                let name = &task.name;
                let message =
                    format!("the {decision} of {person} came too late to be acted on, because `{name}` was stopped");
                self.log(run, EventKind::Warning { message }, None).await?;
            }
        }
        Ok(())
    }

    /// A question that is a branch of a race may have completed, and still have lost.
    pub(super) async fn log_answers_that_lost(&mut self, run: &LockedRun, fork: TaskId, winner: TaskId) -> Result<()> {
        let select = "SELECT * FROM tasks WHERE run_id = $1 AND parent_id = $2 AND id <> $3
                      AND state IN ('completed', 'failed') AND question_id IS NOT NULL";
        let select = sql::query_as(select).bind(Text(run.id())).bind(Text(fork)).bind(Text(winner));
        let losers: Vec<TaskRow> = select.fetch_all(self.db()).await?;
        for loser in &losers {
            self.log_unused_decisions(run, loser).await?;
        }
        Ok(())
    }
}

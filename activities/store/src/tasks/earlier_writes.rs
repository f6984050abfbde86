//! The writes that have succeeded in earlier attempts of a workflow's `try`, whose results a retry takes over.

use abide_contract::TaskStep;
use abide_proto::id::{CallId, Digest, RunId};
use abide_rules::task_writes::{is_earlier_attempt, is_external_write};
use sqlx::types::Text;

use super::TaskRow;
use crate::{Result, Store, sql, transaction::Tx};

/// A task that took a result over has the same key as the task that sent the write, so both lose it.
const FORGET_WRITES: &str = "
    WITH RECURSIVE inside AS (
        SELECT run_id, id, write_key FROM tasks WHERE run_id = $1 AND parent_id = $2 AND parent_round = $3
        UNION ALL
        SELECT t.run_id, t.id, t.write_key FROM inside i CROSS JOIN tasks t WHERE t.run_id = i.run_id AND t.parent_id = i.id
    )
    UPDATE tasks SET write_key = NULL WHERE run_id = $1 AND write_key IN (SELECT write_key FROM inside)";

/// Sets `failed_try` for a `try` and the tasks around it. It stops at a loop or a fork, which also holds other work.
const MARK_FAILED_TRY: &str = "
    WITH RECURSIVE around AS (
        SELECT id, parent_id FROM tasks WHERE run_id = $1 AND id = $2
        UNION ALL
        SELECT t.id, t.parent_id FROM around a CROSS JOIN tasks t
        WHERE t.run_id = $1 AND t.id = a.parent_id AND t.kind IN ('do', 'try', 'call')
    )
    UPDATE tasks SET failed_try = CASE WHEN $4 THEN $3 ELSE NULLIF(failed_try, $3) END
    WHERE run_id = $1 AND id IN (SELECT id FROM around)";

/// Continues a query that has the table `children`. It returns only each tool's first successful call, however many there are.
const SUCCESSFUL_CALLS_OF_CHILDREN: &str = "
    SELECT run_id, step, ordinal, server, tool, repeatable FROM (
        SELECT c.run_id, c.step, c.ordinal, c.server, c.tool, c.repeatable,
               ROW_NUMBER() OVER (PARTITION BY c.server, c.tool, c.repeatable ORDER BY c.run_id, c.step, c.ordinal) AS nth
        FROM children i CROSS JOIN ancestors a CROSS JOIN calls c
        WHERE a.ancestor_id = i.child_id AND c.run_id = a.run_id AND c.outcome = 'ok'
    ) AS numbered
    WHERE nth = 1 ORDER BY run_id, step, ordinal";

/// The child runs of an attempt whose output the next attempt cannot take over.
const UNFINISHED_CHILDREN: &str = "
    WITH RECURSIVE inside AS (
        SELECT run_id, id, child_id, write_key FROM tasks WHERE run_id = $1 AND parent_id = $2 AND parent_round = $3
        UNION ALL
        SELECT t.run_id, t.id, t.child_id, t.write_key
        FROM inside i CROSS JOIN tasks t WHERE t.run_id = i.run_id AND t.parent_id = i.id
    ), children AS (SELECT child_id FROM inside WHERE write_key IS NULL)";

type CallRow = (Text<RunId>, i64, i64, String, String, bool);

fn first_external_write(calls: Vec<CallRow>) -> Option<CallId> {
    for (Text(run), step, index, server, tool, is_repeatable) in calls {
        if is_external_write(&server, &tool, is_repeatable) {
            return Some(CallId { run, step: step as u32, index: index as u32 });
        }
    }
    None
}

impl Store {
    /// Counts how often the task's lane has been at its node before, because a `then` led back. A visit in which a
    /// `try` at one of the nodes `reentered` has failed was an earlier attempt, and does not count.
    pub async fn earlier_visits(&self, run: RunId, task: &TaskRow, reentered: &[i64]) -> Result<i64> {
        let select = "SELECT failed_try, count(*) FROM tasks
                      WHERE run_id = $1 AND parent_id = $2 AND parent_round = $3 AND lane = $4 AND ordinal < $5 AND node = $6
                      GROUP BY failed_try";
        let select = sql::query_as(select).bind(Text(run)).bind(task.parent_id).bind(task.parent_round);
        let groups: Vec<(Option<i64>, i64)> =
            select.bind(task.lane).bind(task.ordinal).bind(task.node).fetch_all(&self.db.read).await?;
        let passes = groups.iter().filter(|(failed_try, _)| !is_earlier_attempt(*failed_try, reentered));
        Ok(passes.map(|(_, count)| count).sum())
    }

    /// Whether a write has succeeded in the task's child run or in that run's descendants.
    pub async fn child_has_written(&self, step: &TaskStep) -> Result<bool> {
        let select = sql::query_as("WITH children AS (SELECT child_id FROM tasks WHERE run_id = $1 AND id = $2)");
        let select = select.push(SUCCESSFUL_CALLS_OF_CHILDREN).bind(Text(step.run)).bind(Text(step.task));
        let calls: Vec<CallRow> = select.fetch_all(&self.db.read).await?;
        Ok(first_external_write(calls).is_some())
    }

    /// Returns a write that has succeeded in an unfinished child run of the attempt whose end this step reports.
    pub async fn write_of_unfinished_child(&self, step: &TaskStep) -> Result<Option<CallId>> {
        let select = sql::query_as(UNFINISHED_CHILDREN).push(SUCCESSFUL_CALLS_OF_CHILDREN);
        let select = select.bind(Text(step.run)).bind(Text(step.task)).bind(i64::from(step.round) - 1);
        let calls: Vec<CallRow> = select.fetch_all(&self.db.read).await?;
        Ok(first_external_write(calls))
    }

    /// Returns the record of a task that has the result of a write with this key. A read is not found.
    pub async fn earlier_write(&self, run: RunId, key: &Digest) -> Result<Option<String>> {
        let select = "SELECT t.record FROM tasks t LEFT JOIN calls c ON c.run_id = t.run_id AND c.step = t.step
                      WHERE t.run_id = $1 AND t.write_key = $2 AND (t.step IS NULL OR NOT c.repeatable) LIMIT 1";
        sql::query_scalar(select).bind(Text(run)).bind(Text(key)).fetch_optional(&self.db.read).await
    }
}

impl Tx<'_> {
    pub(super) async fn set_write_key(&mut self, step: &TaskStep, key: &Digest) -> Result<()> {
        let update = sql::query("UPDATE tasks SET write_key = $3 WHERE run_id = $1 AND id = $2");
        update.bind(Text(step.run)).bind(Text(step.task)).bind(Text(key)).execute(self.db()).await?;
        Ok(())
    }

    pub(super) async fn mark_failed_try(&mut self, step: &TaskStep, has_failed: bool) -> Result<()> {
        let update = sql::query(MARK_FAILED_TRY).bind(Text(step.run)).bind(Text(step.task));
        update.bind(i64::from(step.node)).bind(has_failed).execute(self.db()).await?;
        Ok(())
    }

    /// Forgets the writes of the attempt whose end this step reports.
    pub(super) async fn forget_writes_of_attempt(&mut self, step: &TaskStep) -> Result<()> {
        let update = sql::query(FORGET_WRITES).bind(Text(step.run)).bind(Text(step.task));
        update.bind(i64::from(step.round) - 1).execute(self.db()).await?;
        Ok(())
    }
}

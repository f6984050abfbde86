//! Checks a person's answer to a task against the timeouts of the tasks around it, in its own run and in the runs above.
//! [`abide_rules::tasks`] has the rules.

use abide_contract::{TaskStep, UnixMillis};
use abide_proto::id::{QuestionId, RunId, TaskId};
use abide_rules::tasks::{TaskState, TaskTimes, is_recent_answer, require_timely_answer};
use sqlx::types::Text;

use super::TaskRow;
use crate::{Error, Result, Store, from_json, sql, transaction::Tx};

/// The tasks with a closed question, among a task's latest lanes or in the runs that it has started.
const ANSWERED_TASKS: &str = "
    WITH RECURSIVE inside AS (
        SELECT run_id, id, child_id FROM tasks WHERE run_id = $1 AND parent_id = $2 AND parent_round = $3
        UNION ALL
        SELECT t.run_id, t.id, t.child_id FROM inside i CROSS JOIN tasks t WHERE t.run_id = i.run_id AND t.parent_id = i.id
    ), children AS (
        SELECT child_id FROM inside UNION ALL SELECT child_id FROM tasks WHERE run_id = $1 AND id = $2
    ), candidates AS (
        SELECT t.state, t.record, t.question_id FROM inside i CROSS JOIN tasks t WHERE t.run_id = i.run_id AND t.id = i.id
        UNION ALL
        SELECT t.state, t.record, t.question_id FROM children c CROSS JOIN ancestors a CROSS JOIN tasks t
        WHERE a.ancestor_id = c.child_id AND t.run_id = a.run_id
    )
    SELECT t.state, t.record FROM candidates t CROSS JOIN questions q
    WHERE q.id = t.question_id AND q.answer IS NOT NULL";

impl Store {
    /// Whether a task inside this one has an answer that it has not taken yet, or took after `since`.
    pub async fn has_recent_answer(&self, step: &TaskStep, since: UnixMillis) -> Result<bool> {
        let select = sql::query_as(ANSWERED_TASKS).bind(Text(step.run)).bind(Text(step.task));
        let tasks: Vec<(Text<TaskState>, String)> =
            select.bind(i64::from(step.round) - 1).fetch_all(&self.db.read).await?;
        for (Text(state), record) in tasks {
            let times: TaskTimes = from_json(record)?;
            if is_recent_answer(state, &times, since) {
                return Ok(true);
            }
        }
        Ok(false)
    }
}

impl Tx<'_> {
    /// Refuses an answer that is too late for a task around the one that asked.
    pub(crate) async fn admit_answer(&mut self, mut run: RunId, question: QuestionId) -> Result<()> {
        let select = sql::query_scalar("SELECT id FROM tasks WHERE run_id = $1 AND question_id = $2");
        let asker: Option<Text<TaskId>> = select.bind(Text(run)).bind(Text(question)).fetch_optional(self.db()).await?;
        let Some(Text(asker)) = asker else { return Ok(()) };
        let now: UnixMillis = sql::query_scalar("SELECT now FROM clock").fetch_one(self.db()).await?;

        let mut task = self.make_step_stale(run, asker).await?;
        while let Some((outer_run, outer_task)) = self.enclosing_task(run, &task).await? {
            run = outer_run;
            task = self.make_step_stale(run, outer_task).await?;
            let times: TaskTimes = from_json(&task.record)?;
            require_timely_answer(&task.name, times, now).map_err(Error::Refused)?;
        }
        Ok(())
    }

    /// The task may have found no answer a moment ago, and be about to time out. Now it makes that step again.
    async fn make_step_stale(&mut self, run: RunId, task: TaskId) -> Result<TaskRow> {
        let update = sql::query("UPDATE tasks SET revision = revision + 1 WHERE run_id = $1 AND id = $2");
        update.bind(Text(run)).bind(Text(task)).execute(self.db()).await?;
        let select = sql::query_as("SELECT * FROM tasks WHERE run_id = $1 AND id = $2");
        select.bind(Text(run)).bind(Text(task)).fetch_one(self.db()).await
    }

    /// Returns the task around this one. For the workflow itself, that is the task which has started its run.
    async fn enclosing_task(&mut self, run: RunId, task: &TaskRow) -> Result<Option<(RunId, TaskId)>> {
        if let Some(Text(parent)) = task.parent_id {
            return Ok(Some((run, parent)));
        }
        let select = "SELECT t.run_id, t.id FROM runs r JOIN tasks t ON t.run_id = r.parent_id AND t.child_id = r.id
                      WHERE r.id = $1";
        let starter: Option<(Text<RunId>, Text<TaskId>)> =
            sql::query_as(select).bind(Text(run)).fetch_optional(self.db()).await?;
        Ok(starter.map(|(Text(run), Text(task))| (run, task)))
    }
}

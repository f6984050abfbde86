//! The writes that have succeeded in earlier attempts of a workflow's `try`, whose results a retry takes over.

use abide_contract::TaskStep;
use abide_proto::id::{Digest, RunId};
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

impl Store {
    /// Counts how often the task's lane has been at its node before, because a `then` led back.
    pub async fn earlier_visits(&self, run: RunId, task: &TaskRow) -> Result<i64> {
        let select = "SELECT count(*) FROM tasks
                      WHERE run_id = $1 AND parent_id = $2 AND parent_round = $3 AND lane = $4 AND ordinal < $5 AND node = $6";
        let select = sql::query_scalar(select).bind(Text(run)).bind(task.parent_id).bind(task.parent_round);
        select.bind(task.lane).bind(task.ordinal).bind(task.node).fetch_one(&self.db.read).await
    }

    /// Returns the record of the task that sent a write with this key. A read is not found.
    pub async fn earlier_write(&self, run: RunId, key: &Digest) -> Result<Option<String>> {
        let select = "SELECT t.record FROM tasks t JOIN calls c ON c.run_id = t.run_id AND c.step = t.step
                      WHERE t.run_id = $1 AND t.write_key = $2 AND NOT c.repeatable LIMIT 1";
        sql::query_scalar(select).bind(Text(run)).bind(Text(key)).fetch_optional(&self.db.read).await
    }
}

impl Tx<'_> {
    pub(super) async fn set_write_key(&mut self, step: &TaskStep, key: &Digest) -> Result<()> {
        let update = sql::query("UPDATE tasks SET write_key = $3 WHERE run_id = $1 AND id = $2");
        update.bind(Text(step.run)).bind(Text(step.task)).bind(Text(key)).execute(self.db()).await?;
        Ok(())
    }

    /// Forgets the writes of the attempt whose end this step reports.
    pub(super) async fn forget_writes_of_attempt(&mut self, step: &TaskStep) -> Result<()> {
        let update = sql::query(FORGET_WRITES).bind(Text(step.run)).bind(Text(step.task));
        update.bind(i64::from(step.round) - 1).execute(self.db()).await?;
        Ok(())
    }
}

//! Reads a run's tasks and descendants as a tree, to be shown to a person.

use abide_proto::{
    id::{RunId, TaskId},
    run::RunTreeNode,
};
use sqlx::types::Text;

use crate::{Result, Store, sql, tasks::SHOWN_STATE};

/// The most branches that are shown of one task.
const MAX_BRANCHES_OF_A_TASK: i64 = 12;
const MAX_BRANCHES_OF_A_TREE: usize = 300;

impl Store {
    /// If there are too many tasks to show, those that have not completed are preferred, and then the latest.
    pub async fn tree(&self, run: RunId) -> Result<RunTreeNode> {
        let mut branches_left = MAX_BRANCHES_OF_A_TREE;
        self.run_branch(run, &mut branches_left).await
    }

    async fn run_branch(&self, run: RunId, branches_left: &mut usize) -> Result<RunTreeNode> {
        let select = sql::query_as("SELECT agent, kind, state FROM runs WHERE id = $1").bind(Text(run));
        let (name, kind, state): (_, String, _) = select.fetch_one(&self.db.read).await?;
        let mut branch = RunTreeNode { name, kind, state, run: Some(run), branches: Vec::new(), more: 0 };
        if branch.kind == "workflow" {
            Box::pin(self.add_inner_tasks(&mut branch, run, run.root_task(), branches_left)).await?;
            return Ok(branch);
        }
        let select = sql::query_scalar("SELECT id FROM runs WHERE parent_id = $1 ORDER BY created_at").bind(Text(run));
        for Text(child) in select.fetch_all(&self.db.read).await? {
            match branches_left.checked_sub(1) {
                Some(left) => {
                    *branches_left = left;
                    branch.branches.push(Box::pin(self.run_branch(child, branches_left)).await?);
                }
                None => branch.more += 1,
            }
        }
        Ok(branch)
    }

    async fn add_inner_tasks(
        &self,
        branch: &mut RunTreeNode,
        run: RunId,
        task: TaskId,
        branches_left: &mut usize,
    ) -> Result<()> {
        let select = sql::query_as("SELECT parent_round, lane, ordinal, id, name, kind, ").push(SHOWN_STATE).push(
            ", child_id, count(*) OVER () FROM tasks WHERE run_id = $1 AND parent_id = $2
             ORDER BY state IN ('completed', 'skipped'), seq DESC LIMIT $3",
        );
        let limit = if task == run.root_task() { 4 * MAX_BRANCHES_OF_A_TASK } else { MAX_BRANCHES_OF_A_TASK };
        type Row = (i64, i64, i64, Text<TaskId>, String, String, String, Option<Text<RunId>>, i64);
        let mut rows: Vec<Row> = select.bind(Text(run)).bind(Text(task)).bind(limit).fetch_all(&self.db.read).await?;
        let total = rows.first().map_or(0, |row| row.8);
        rows.truncate(*branches_left);
        rows.sort_by_key(|row| (row.0, row.1, row.2));
        *branches_left -= rows.len();
        branch.more = total as u32 - rows.len() as u32;
        for (_, lane, _, Text(id), name, kind, state, child, _) in rows {
            let mut inner = RunTreeNode {
                name: if branch.kind == "for" { format!("{name} [{lane}]") } else { name },
                kind,
                state,
                run: None,
                branches: Vec::new(),
                more: 0,
            };
            match child {
                Some(Text(child)) => inner.branches.push(self.run_branch(child, branches_left).await?),
                None => Box::pin(self.add_inner_tasks(&mut inner, run, id, branches_left)).await?,
            }
            branch.branches.push(inner);
        }
        Ok(())
    }
}

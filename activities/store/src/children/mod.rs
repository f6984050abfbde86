//! Runs that other runs have started: what they share with their ancestors, and what they tell them.

use abide_contract::{ChildStatus, ChildWaits, Ending};
use abide_proto::{
    event::EventKind,
    guard::Budget,
    id::{Digest, RunId, SessionId, TaskId, WaitId},
    run::{Branch, RunState, Usage},
};
use sqlx::types::Text;

use crate::{
    Error, OutboxMessage, Result, Store, sql,
    tasks::SHOWN_STATE,
    transaction::{LockedRun, Tx},
};

pub const MAX_DEPTH: i64 = 10;
/// Of one task or run, and of a whole tree.
const MOST_BRANCHES: i64 = 12;
const MOST_SHOWN: usize = 300;

#[derive(Clone)]
pub struct Parent {
    pub run: RunId,
    /// The same key gives the same child.
    pub key: String,
    /// Of a workflow: the task that waits for the child, and its name.
    pub task: Option<(TaskId, String)>,
    /// It shares its parent's host, workspace and leases.
    pub is_sub_agent: bool,
}

impl Store {
    pub async fn child(&self, parent: RunId, key: &str) -> Result<Option<RunId>> {
        let select = sql::query_scalar("SELECT id FROM runs WHERE parent_id = $1 AND parent_key = $2")
            .bind(Text(parent))
            .bind(key);
        Ok(select.fetch_optional(&self.db.read).await?.map(|child: Text<RunId>| child.0))
    }

    /// Of the run and of each ancestor, with what has been spent under it.
    pub async fn budgets(&self, run: RunId) -> Result<Vec<(Budget, Usage)>> {
        let select = "SELECT r.max_cost_micros, r.max_tokens, r.input_tokens, r.output_tokens, r.cost_micros
                      FROM ancestors a JOIN runs r ON r.id = a.ancestor_id WHERE a.run_id = $1 AND COALESCE(r.max_cost_micros, r.max_tokens) IS NOT NULL";
        let count = |number: Option<i64>| number.map(|number| number as u64);
        let budget = |(most_cost, most_tokens, input, output, cost): (_, _, i64, i64, _)| {
            let usage = Usage { input_tokens: input as u64, output_tokens: output as u64, cost_micros: count(cost) };
            (Budget { cost_micros: count(most_cost), tokens: count(most_tokens) }, usage)
        };
        Ok(sql::query_as(select).bind(Text(run)).fetch_all(&self.db.read).await?.into_iter().map(budget).collect())
    }

    /// Replaces one child's entry, unless a later report has.
    pub async fn propagate(
        &self,
        run: RunId,
        of_reviews: bool,
        ChildWaits { child, seq, waits }: ChildWaits,
    ) -> Result<()> {
        let (mut tx, run) = self.begin_on(run).await?;
        // Anybody can send a signal. Only a child's own report counts, and it has none from the future.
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
        match waits.iter().any(|wait| old.iter().all(|old| old.0 != *wait)) {
            true => tx.announce_wait(&run).await?,
            false => drop(tx.refresh_waiting(&run).await?),
        }
        tx.changed.push(run.id());
        tx.commit().await
    }

    /// Of many tasks, those come first that have not completed, and then the latest.
    pub async fn tree(&self, run: RunId) -> Result<Branch> {
        let mut room = MOST_SHOWN;
        self.run_branch(run, &mut room).await
    }

    async fn run_branch(&self, run: RunId, room: &mut usize) -> Result<Branch> {
        let select = sql::query_as("SELECT agent, kind, state FROM runs WHERE id = $1").bind(Text(run));
        let (name, kind, state): (_, String, _) = select.fetch_one(&self.db.read).await?;
        let mut branch = Branch { name, kind, state, run: Some(run), branches: Vec::new(), more: 0 };
        if branch.kind == "workflow" {
            Box::pin(self.grow(&mut branch, run, run.root_task(), room)).await?;
            return Ok(branch);
        }
        let select = sql::query_scalar("SELECT id FROM runs WHERE parent_id = $1 ORDER BY created_at").bind(Text(run));
        for Text(child) in select.fetch_all(&self.db.read).await? {
            match room.checked_sub(1) {
                Some(left) => {
                    *room = left;
                    branch.branches.push(Box::pin(self.run_branch(child, room)).await?);
                }
                None => branch.more += 1,
            }
        }
        Ok(branch)
    }

    async fn grow(&self, branch: &mut Branch, run: RunId, task: TaskId, room: &mut usize) -> Result<()> {
        let select = sql::query_as("SELECT parent_round, lane, ordinal, id, name, kind, ").push(SHOWN_STATE).push(
            ", child_id, count(*) OVER () FROM tasks WHERE run_id = $1 AND parent_id = $2
             ORDER BY state IN ('completed', 'skipped'), seq DESC LIMIT $3",
        );
        let limit = if task == run.root_task() { 4 * MOST_BRANCHES } else { MOST_BRANCHES };
        type Row = (i64, i64, i64, Text<TaskId>, String, String, String, Option<Text<RunId>>, i64);
        let mut rows: Vec<Row> = select.bind(Text(run)).bind(Text(task)).bind(limit).fetch_all(&self.db.read).await?;
        let total = rows.first().map_or(0, |row| row.8);
        rows.truncate(*room);
        rows.sort_by_key(|row| (row.0, row.1, row.2));
        (*room, branch.more) = (*room - rows.len(), total as u32 - rows.len() as u32);
        for (_, lane, _, Text(id), name, kind, state, child, _) in rows {
            let mut inner = Branch {
                name: if branch.kind == "for" { format!("{name} [{lane}]") } else { name },
                kind,
                state,
                run: None,
                branches: Vec::new(),
                more: 0,
            };
            match child {
                Some(Text(child)) => inner.branches.push(self.run_branch(child, room).await?),
                None => Box::pin(self.grow(&mut inner, run, id, room)).await?,
            }
            branch.branches.push(inner);
        }
        Ok(())
    }
}

impl Tx<'_> {
    /// Gives a new run its place in a tree. A sub-agent joins its parent's family.
    pub async fn adopt(&mut self, run: RunId, session: SessionId, name: &str, parent: Option<&Parent>) -> Result<()> {
        sql::query("INSERT INTO ancestors VALUES ($1, $1)").bind(Text(run)).execute(self.db()).await?;
        let Some(Parent { run: above, key, task, is_sub_agent }) = parent else { return Ok(()) };
        let ancestors = sql::query("INSERT INTO ancestors SELECT $1, ancestor_id FROM ancestors WHERE run_id = $2");
        if ancestors.bind(Text(run)).bind(Text(above)).execute(self.db()).await?.rows_affected() as i64 > MAX_DEPTH {
            return Err(Error::Refused(format!("runs may start one another {MAX_DEPTH} deep")));
        }
        let step = task.as_ref().map_or(format!("/{name}"), |(_, task)| format!("/{task}/{name}"));
        let update = "UPDATE runs SET parent_id = $2, parent_key = $3, (root_id, path, pause, paused_by) = (SELECT root_id, path || $4, pause, paused_by FROM runs WHERE id = $2) WHERE id = $1";
        sql::query(update).bind(Text(run)).bind(Text(above)).bind(key).bind(step).execute(self.db()).await?;
        if *is_sub_agent {
            let join = "UPDATE runs SET (family_id, host_id, host_epoch) = (SELECT family_id, host_id, host_epoch FROM runs WHERE id = $2) WHERE id = $1";
            sql::query(join).bind(Text(run)).bind(Text(above)).execute(self.db()).await?;
        }
        self.inherit_signals(run, *above).await?;
        let parent = self.lock(*above).await?;
        let inherit = "UPDATE sessions SET (lineage, metadata, creator) = (SELECT lineage, metadata, creator FROM sessions WHERE id = $2) WHERE id = $1";
        sql::query(inherit).bind(Text(session)).bind(Text(parent.session())).execute(self.db()).await?;
        self.log(&parent, EventKind::ChildStarted { run, name: name.into() }, None).await
    }

    /// Tells the run's parent what it and its descendants wait for, if that has changed. With a state, it has ended.
    pub async fn report_status(&mut self, run: &LockedRun, ended: Option<RunState>) -> Result<()> {
        let Some(Text(parent)) = run.parent_id else { return Ok(()) };
        let select = "SELECT id, FALSE FROM approvals WHERE run_id = $1 AND decision IS NULL
                      UNION ALL SELECT id, FALSE FROM questions WHERE run_id = $1 AND answer IS NULL
                      UNION ALL SELECT id, FALSE FROM operations WHERE run_id = $1 AND awaited
                      UNION ALL SELECT id, TRUE FROM change_sets WHERE run_id = $1 AND awaited
                      UNION ALL SELECT wait_id, is_review FROM child_waits WHERE run_id = $1 ORDER BY 2 DESC, 1 LIMIT 1000";
        let waits: Vec<(Text<WaitId>, bool)> = sql::query_as(select).bind(Text(run.id())).fetch_all(self.db()).await?;
        let of = |reviews| {
            waits.iter().filter(|(_, is_review)| *is_review == reviews).map(|(id, _)| id.0).collect::<Vec<_>>()
        };
        let (approvals, reviews) = (of(false), of(true));
        let said = (!waits.is_empty() || ended.is_some())
            .then(|| Text(Digest::of_json(&serde_json::json!([approvals, reviews, ended]))));
        let update = "UPDATE runs SET status_seq = status_seq + 1, status = $2 WHERE id = $1 AND status IS DISTINCT FROM $2 RETURNING status_seq";
        let seq: Option<i64> =
            sql::query_scalar(update).bind(Text(run.id())).bind(said).fetch_optional(self.db()).await?;
        let parent = self.lock(parent).await?;
        let Some(seq) = seq.filter(|_| !parent.stopping) else { return Ok(()) };
        let status = ChildStatus { child: run.id(), seq: seq as u32, approvals, reviews, ended: ended.is_some() };
        self.post(parent.id(), OutboxMessage::Child(status)).await?;
        let Some(state) = ended else { return Ok(()) };
        self.log(&parent, EventKind::ChildEnded { run: run.id(), name: run.agent.clone(), state }, None).await?;
        let next = "SELECT session_id FROM runs WHERE parent_id = $1 AND NOT launched AND ended_at IS NULL ORDER BY created_at, parent_key LIMIT 1";
        match sql::query_scalar(next).bind(Text(parent.id())).fetch_optional(self.db()).await? {
            Some(Text(session)) => self.launch_next(session).await,
            None => Ok(()),
        }
    }

    pub async fn cancel_children(&mut self, run: &LockedRun) -> Result<()> {
        sql::query("DELETE FROM child_waits WHERE run_id = $1").bind(Text(run.id())).execute(self.db()).await?;
        let select =
            sql::query_scalar("SELECT id FROM runs WHERE parent_id = $1 AND NOT stopping").bind(Text(run.id()));
        for Text(child) in select.fetch_all(self.db()).await? {
            Box::pin(self.cancel(child, "its parent")).await?;
        }
        Ok(())
    }

    /// A run that is still queued ends at once. One that is ending is left to that.
    pub async fn cancel(&mut self, run: RunId, by: &str) -> Result<()> {
        let run = self.lock(run).await?;
        if run.stopping {
            return Ok(());
        }
        self.log(&run, EventKind::CancelRequested { by: by.to_owned() }, None).await?;
        if run.launched {
            self.stop(&run).await?;
            self.post(run.id(), OutboxMessage::Cancel).await
        } else {
            self.try_close(&run, Ending::Cancelled).await.map(drop)
        }
    }

    /// The run itself, and those below it that are live.
    pub async fn with_descendants(&mut self, run: RunId) -> Result<Vec<LockedRun>> {
        let select = "SELECT r.id FROM ancestors a JOIN runs r ON r.id = a.run_id WHERE a.ancestor_id = $1 AND NOT r.stopping ORDER BY r.created_at";
        let mut runs = Vec::new();
        for Text(id) in sql::query_scalar(select).bind(Text(run)).fetch_all(self.db()).await? {
            runs.push(self.lock(id).await?);
        }
        Ok(runs)
    }
}

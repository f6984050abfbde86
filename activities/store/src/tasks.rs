//! Stores a workflow's tasks, and what each has started: a call, a question or a child.

mod batch;
mod conditions;
mod decided_calls;
mod earlier_writes;
mod enclosing_tasks;
mod identical_writes;
mod stops;
mod subtasks;
mod unconfirmed_writes;
mod unfinished_decisions;

use abide_contract::{NextStep, TaskStep};
use abide_dsl::graph;
use abide_proto::{
    event::{CallName, EventKind},
    failure::Failure,
    id::{CallId, Digest, HostId, QuestionId, RunId, TaskId},
    message::Part,
    question::{Action, Request},
    run::{CallOutcome, PolicySource},
    tool::ToolResult,
};
use abide_rules::{spending::ModelUsage, task_writes::matching::WriteKey, tasks::TaskState};
use serde_json::Value;
use sqlx::types::Text;

use self::conditions::Conditions;
pub use self::{
    batch::TaskSave,
    earlier_writes::{AttemptTask, FailedAttempt},
};
use crate::{
    ModelCall, Result, Store,
    content::Packed,
    sql, to_json,
    transaction::{LockedRun, Tx},
};

/// The SQL for a task's state, as it is shown to people.
pub(crate) const SHOWN_STATE: &str =
    "CASE WHEN state <> 'open' THEN state WHEN listening OR question_id IS NOT NULL THEN 'waiting' ELSE 'running' END";

sql::row! {
    /// One execution of a task, as it is stored.
    #[derive(Clone, Default)]
    pub struct TaskRow {
        state: Option<Text<TaskState>>,
        /// The incarnation of the run that last saved the task.
        pub life: i64,
        /// The revision rises with each change. It is 0 for a task that is not stored yet.
        pub revision: i64,
        pub round: i64,
        /// Its place in the program.
        pub node: i64,
        /// This is `None` for the workflow itself.
        pub parent_id: Option<Text<TaskId>>,
        pub parent_round: i64,
        pub lane: i64,
        pub ordinal: i64,
        pub name: String,
        /// The task's checkpoint, as JSON. The field has the name of its column.
        pub record: String,
        pub step: Option<i64>,
        pub question_id: Option<Text<QuestionId>>,
        login_question_id: Option<Text<QuestionId>>,
        pub child_id: Option<Text<RunId>>,
    }
}

impl TaskRow {
    pub fn state(&self) -> TaskState {
        self.state.map(|state| state.0).unwrap_or_default()
    }
}

/// All that one step of a task changes.
#[derive(Clone, Default)]
pub struct TaskChange {
    pub name: String,
    pub kind: String,
    pub state: TaskState,
    pub round: u32,
    pub checkpoint: String,
    pub listening: bool,
    /// What the checkpoint refers to by digest.
    pub values: Vec<Value>,
    pub events: Vec<EventKind>,
    /// The run's context as it was read, and as it is to be.
    pub context: Option<(Option<Digest>, Digest)>,
    /// What the task's requests to each model have used.
    pub usage: Vec<ModelUsage>,
    /// The worker whose claim on the task's model call is settled by `usage`.
    pub claim_holder: Option<HostId>,
    /// The number of the signal that the task consumes.
    pub consumes: Option<i64>,
    /// The branch that has won, if the task is a race.
    pub winner: Option<TaskId>,
    /// Whether the tasks inside it are stopped, and whatever it has started.
    pub stops: bool,
    /// A retry sets this. The change is then stale if a task of the failed attempt has begun a write since the ledger was
    /// read.
    pub requires_no_unconfirmed_write: bool,
    /// These are set for a call that has succeeded and may have a next attempt.
    pub write_keys: Vec<WriteKey>,
    /// The task whose write this one takes over. The change is stale if another task has taken it first.
    pub takes_write_of: Option<TaskId>,
    /// This is set before a call that may be a write.
    pub request_key: Option<Digest>,
    /// This is set when a filter that names an unknown outcome has caught the failed attempt's error.
    pub allows_repeats: bool,
    /// This is set for a `try` whose `catch` handles an error.
    pub is_failed_try: bool,
    /// This is set for a task that completes. It takes over the mark of a failed `try` from its subtasks of this round and later.
    pub inherits_failed_try_from: Option<u32>,
    /// This is set for another attempt after a recovery.
    pub forgets_call: bool,
    pub forgets_question: bool,
    /// The output or the failure of the whole run.
    pub outcome: Option<Result<Digest, Failure>>,
}

/// The first statements of stopping a task.
struct QueuedStop {
    task: TaskId,
    row: sql::Queued<TaskRow>,
    subtasks: sql::Queued<(Text<TaskId>,)>,
}

/// Whether a task's change was stored.
#[derive(PartialEq)]
pub enum SaveOutcome {
    Done,
    /// The task or the context has changed since it was read.
    Stale,
    /// The task around it has gone on without it.
    Unwanted,
}

impl Store {
    pub async fn task_row(&self, run: RunId, task: TaskId) -> Result<TaskRow> {
        let select =
            sql::query_as("SELECT * FROM tasks WHERE run_id = $1 AND id = $2").bind(Text(run)).bind(Text(task));
        Ok(select.fetch_optional(&self.db.read).await?.unwrap_or_default())
    }

    /// Returns the checkpoint of the last task of each lane, in the lanes' order. A lane is one branch or one iteration.
    pub async fn last_task_of_each_lane(&self, run: RunId, task: TaskId, round: u32) -> Result<Vec<String>> {
        let select = "SELECT record FROM tasks t WHERE run_id = $1 AND parent_id = $2 AND parent_round = $3 AND NOT EXISTS (
                          SELECT 1 FROM tasks WHERE run_id = $1 AND parent_id = $2 AND parent_round = $3 AND lane = t.lane AND ordinal > t.ordinal
                      ) ORDER BY lane";
        sql::query_scalar(select).bind(Text(run)).bind(Text(task)).bind(i64::from(round)).fetch_all(&self.db.read).await
    }

    /// Returns the workflow's tasks with their progress. The list is empty for an agent's run.
    pub async fn graph(&self, run: RunId) -> Result<Vec<graph::Task>> {
        let mut graph = self.run_spec(run).await?.workflow.map(|workflow| workflow.program.graph()).unwrap_or_default();
        let select = sql::query_as("SELECT node, count(*), ").push(SHOWN_STATE).bind(Text(run));
        let select =
            select.push(" FROM tasks WHERE run_id = $1 GROUP BY 1, 3, state ORDER BY state = 'open', max(seq)");
        let rows: Vec<(i64, i64, String)> = select.fetch_all(&self.db.read).await?;
        for (node, times, state) in rows {
            if let Some(task) = graph.get_mut(node as usize) {
                task.failures += if state == "failed" { times as u64 } else { 0 };
                task.times += times as u64;
                task.state = Some(state);
            }
        }
        Ok(graph)
    }

    pub async fn workflow_context(&self, run: RunId) -> Result<Option<Digest>> {
        let select = sql::query_scalar("SELECT context FROM runs WHERE id = $1").bind(Text(run));
        select.fetch_one(&self.db.read).await.map(|context: Option<Text<Digest>>| context.map(|context| context.0))
    }

    /// `revision` is that of the row as it was read.
    pub async fn save_task(&self, step: &TaskStep, revision: i64, change: TaskChange) -> Result<SaveOutcome> {
        let mut packs = Vec::new();
        for value in &change.values {
            packs.push(self.pack(value).await?);
        }
        let (mut tx, run) = self.begin_on(step.run).await?;
        run.require_not_stopping()?;
        let mut conditions = Conditions::default();
        conditions.require_wanted(&mut tx, step)?;
        tx.put_all(packs).await?;
        match tx.apply_task_change(&run, step, revision, change, &mut conditions).await? {
            SaveOutcome::Done => conditions.commit_if_met(tx).await,
            refusal => Ok(refusal),
        }
    }

    /// Gives the task a stored call, so that it goes through dispatch like an agent's. Returns `None` if the task has
    /// ended.
    pub async fn open_call(
        &self,
        step: &TaskStep,
        name: (&str, &str),
        arguments: &Value,
        repeatable: bool,
    ) -> Result<Option<CallId>> {
        let packed = self.pack(arguments).await?;
        let (mut tx, run) = self.begin_on(step.run).await?;
        let Some(row) = tx.open_task(&run, step.task).await? else { return Ok(None) };
        let call = |ordinal: i64| Some(CallId { run: step.run, step: ordinal as u32, index: 0 });
        if let Some(ordinal) = row.step {
            return Ok(call(ordinal));
        }
        let run_id = Text(step.run);
        let arguments = tx.put(&packed).await?;
        let (server, tool) = name;
        let insert = "INSERT INTO steps VALUES ($1, (SELECT COALESCE(MAX(ordinal), 0) + 1 FROM steps WHERE run_id = $1), $2, 0, FALSE, FALSE, $3) RETURNING ordinal";
        let ordinal: i64 = sql::query_scalar(insert)
            .bind(run_id)
            .bind(Text(&arguments))
            .bind(to_json(&NextStep::Continue))
            .fetch_one(tx.db())
            .await?;
        let insert = "INSERT INTO calls (run_id, step, ordinal, provider_id, server, tool, arguments, repeatable) VALUES ($1, $2, 0, '', $3, $4, $5, $6)";
        sql::query(insert)
            .bind(run_id)
            .bind(ordinal)
            .bind(server)
            .bind(tool)
            .bind(Text(&arguments))
            .bind(repeatable)
            .execute(tx.db())
            .await?;
        let update = sql::query("UPDATE tasks SET step = $3 WHERE run_id = $1 AND id = $2");
        update.bind(run_id).bind(Text(step.task)).bind(ordinal).execute(tx.db()).await?;
        let name = CallName { step: ordinal as u32, index: 0, server: server.into(), tool: tool.into() };
        tx.log(&run, EventKind::Call { call: name, source: Some(PolicySource::Workflow) }, Some(&arguments)).await?;
        tx.commit().await.map(|()| call(ordinal))
    }

    pub async fn call_result(&self, call: CallId) -> Result<Option<ToolResult>> {
        let select = "SELECT outcome, result FROM calls WHERE run_id = $1 AND step = $2 AND ordinal = $3 AND outcome IS NOT NULL";
        let select = sql::query_as(select).bind(Text(call.run)).bind(i64::from(call.step)).bind(i64::from(call.index));
        let Some((Text::<CallOutcome>(outcome), Text::<Digest>(result))) = select.fetch_optional(&self.db.read).await?
        else {
            return Ok(None);
        };
        Ok(Some(ToolResult { outcome, parts: self.content::<Vec<Part>>(&result).await? }))
    }

    /// Asks a person the task's question, once. Returns `None` if the task has ended.
    pub async fn ask_for_task(
        &self,
        step: &TaskStep,
        asker: &str,
        request: &Request,
        rule: &abide_dsl::approver_rule::ApproverRule,
    ) -> Result<Option<QuestionId>> {
        let (mut tx, run) = self.begin_on(step.run).await?;
        let question = match tx.open_task(&run, step.task).await?.map(|row| row.question_id) {
            Some(None) => tx.insert_question(&run, asker, request, false).await?,
            known => return Ok(known.flatten().map(|question| question.0)),
        };
        if rule.is_set() && !run.unattended {
            Box::pin(tx.open_tally(&run, &question.to_string(), vec![rule.clone()])).await?;
        }
        let update = sql::query("UPDATE tasks SET question_id = $3 WHERE run_id = $1 AND id = $2");
        update.bind(Text(step.run)).bind(Text(step.task)).bind(Text(question)).execute(tx.db()).await?;
        tx.commit().await.map(|()| Some(question))
    }

    /// Tells people again that the run waits for them.
    pub async fn remind(&self, run: RunId) -> Result<()> {
        let (mut tx, _) = self.begin_on(run).await?;
        tx.remind_of_tree(run).await?;
        tx.commit().await
    }
}

impl Tx<'_> {
    /// The root of a tree reports for all its runs.
    pub(crate) async fn remind_of_tree(&mut self, run: RunId) -> Result<()> {
        let select = sql::query_scalar("SELECT root_id FROM runs WHERE id = $1").bind(Text(run));
        let Text(root) = select.fetch_one(self.db()).await?;
        let root = self.lock(root).await?;
        self.announce_wait(&root).await
    }

    /// Writes all of the change except its values. It may be committed only if this returns `Done`, and `conditions` hold.
    async fn apply_task_change(
        &mut self,
        run: &LockedRun,
        step: &TaskStep,
        revision: i64,
        change: TaskChange,
        conditions: &mut Conditions,
    ) -> Result<SaveOutcome> {
        let run_id = Text(step.run);
        let id = Text(step.task);
        let place = step.place;
        let upsert = "INSERT INTO tasks (run_id, id, parent_id, parent_round, lane, ordinal, seq, name, kind, state, life, revision, round, listening, record, node)
                      VALUES ($1, $2, $3, $4, $5, $6, (SELECT events FROM runs WHERE id = $1), $7, $8, $9, $10, $11 + 1, $12, $13, $14, $17)
                      ON CONFLICT (run_id, id) DO UPDATE SET state = $9, life = $10, revision = $11 + 1, round = $12, listening = $13, record = $14,
                          step = CASE WHEN $15 THEN NULL ELSE tasks.step END, question_id = CASE WHEN $16 THEN NULL ELSE tasks.question_id END
                      WHERE tasks.revision = $11";
        let [round, lane, ordinal] =
            place.map_or([0; 3], |place| [place.round, place.lane, place.ordinal]).map(i64::from);
        let upsert = sql::query(upsert)
            .bind(run_id)
            .bind(id)
            .bind(place.map(|place| Text(place.parent)))
            .bind(round)
            .bind(lane)
            .bind(ordinal)
            .bind(&change.name)
            .bind(&change.kind)
            .bind(Text(change.state))
            .bind(run.life)
            .bind(revision)
            .bind(i64::from(change.round))
            .bind(change.listening)
            .bind(&change.checkpoint)
            .bind(change.forgets_call)
            .bind(change.forgets_question)
            .bind(i64::from(step.node));
        conditions.require_change(self, upsert)?;
        if let Some((old, new)) = change.context {
            let update = sql::query("UPDATE runs SET context = $3 WHERE id = $1 AND context IS NOT DISTINCT FROM $2");
            conditions.require_change(self, update.bind(run_id).bind(old.map(Text)).bind(Text(new)))?;
        }
        if let Some(seq) = change.consumes {
            let update = sql::query(
                "UPDATE signals SET consumed_by = $3 WHERE run_id = $1 AND seq = $2 AND consumed_by IS NULL",
            );
            conditions.require_change(self, update.bind(run_id).bind(seq).bind(id))?;
        }
        let mut is_current = true;
        if change.requires_no_unconfirmed_write {
            is_current &= unconfirmed_writes::find(self.db(), step).await?.is_empty();
        }
        if let Some(earlier) = change.takes_write_of {
            is_current &= self.remove_write_keys(step.run, earlier).await?;
        }
        if !is_current {
            // An unwanted task is reported as such, even if it is stale too.
            let is_unwanted = conditions.check(self).await? == SaveOutcome::Unwanted;
            return Ok(if is_unwanted { SaveOutcome::Unwanted } else { SaveOutcome::Stale });
        }
        self.add_write_keys(step, &change.write_keys).await?;
        if let Some(key) = &change.request_key {
            self.set_request_key(step, key).await?;
        }
        if change.allows_repeats {
            self.allow_repeats_of_attempt(step).await?;
        }
        if change.is_failed_try {
            self.mark_failed_try(step).await?;
        }
        if let Some(first_round) = change.inherits_failed_try_from {
            self.inherit_failed_try(step, first_round).await?;
        }
        for spent in &change.usage {
            self.add_usage(run, spent).await?;
        }
        if let Some(holder) = change.claim_holder {
            self.settle_model_call(ModelCall::Task { run: step.run, task: step.task, revision }, holder).await?;
        }
        if change.stops {
            let started = self.queue_stop(run, step.task)?;
            // Stopping reaches other runs, so it is not even tried for a change that will be rolled back.
            let outcome = conditions.check(self).await?;
            if outcome != SaveOutcome::Done {
                return Ok(outcome);
            }
            self.stop_within(run, started).await?;
        }
        if let Some(winner) = change.winner {
            self.return_signals(step.run, step.task, winner).await?;
        }
        if let Some(outcome) = change.outcome {
            let update = sql::query("UPDATE runs SET output = $2, reason = $3 WHERE id = $1").bind(run_id);
            update
                .bind(outcome.as_ref().ok().map(Text))
                .bind(outcome.as_ref().err().map(to_json))
                .defer(self.db())
                .await?;
        }
        for event in change.events {
            self.log(run, event, None).await?;
        }
        Ok(SaveOutcome::Done)
    }

    pub async fn open_task(&mut self, run: &LockedRun, task: TaskId) -> Result<Option<TaskRow>> {
        run.require_not_stopping()?;
        let select = sql::query_as("SELECT * FROM tasks WHERE run_id = $1 AND id = $2 AND state = 'open'");
        select.bind(Text(run.id())).bind(Text(task)).fetch_optional(self.db()).await
    }

    /// Cancels the open tasks of a run that ends.
    pub async fn cancel_tasks(&mut self, run: &LockedRun) -> Result<()> {
        let update = "UPDATE tasks SET state = 'cancelled', listening = FALSE, revision = revision + 1 WHERE run_id = $1 AND state = 'open'";
        sql::query(update).bind(Text(run.id())).execute(self.db()).await?;
        Ok(())
    }

    /// Cancels the open tasks directly inside this one, and reads what else is left to stop.
    fn queue_stop(&mut self, run: &LockedRun, task: TaskId) -> Result<QueuedStop> {
        let select = sql::query_as("SELECT * FROM tasks WHERE run_id = $1 AND id = $2");
        let cancel = sql::query_as(
            "UPDATE tasks SET state = 'cancelled', listening = FALSE, revision = revision + 1
             WHERE run_id = $1 AND parent_id = $2 AND state = 'open' RETURNING id",
        );
        Ok(QueuedStop {
            task,
            row: select.bind(Text(run.id())).bind(Text(task)).queue(self.sql())?,
            subtasks: cancel.bind(Text(run.id())).bind(Text(task)).queue(self.sql())?,
        })
    }

    /// Stops the task's question, child and call, and the tasks inside it. A write that is in flight is left to the ledger.
    async fn stop_within(&mut self, run: &LockedRun, outermost: QueuedStop) -> Result<()> {
        let mut stop = outermost;
        let mut tasks = Vec::new();
        loop {
            let row = stop.row.fetch_one(self.sql()).await?;
            if let Some(Text(question)) = row.question_id {
                self.close_question(run, question, &Action::Cancel.into(), "abide").await?;
            }
            if let Some(Text(child)) = row.child_id {
                self.cancel(child, "its parent").await?;
            }
            if let Some(step) = row.step {
                let result = Packed::inline(&ToolResult::not_run("its task ended first.").parts);
                self.settle_unsent(
                    run,
                    CallId { run: run.id(), step: step as u32, index: 0 },
                    CallOutcome::NotRun,
                    &result,
                )
                .await?;
            }
            if let Some(Text(login)) = row.login_question_id {
                self.withdraw_login_of_task(run, login, stop.task).await?;
            }
            tasks.extend(stop.subtasks.fetch_all(self.sql()).await?);
            let Some((Text(task),)) = tasks.pop() else { return Ok(()) };
            stop = self.queue_stop(run, task)?;
        }
    }
}

//! The lifecycle that all kinds of task share: a task begins, runs its action, and completes or fails. A recovery
//! reopens it.

use abide_contract::{LaneMode, Lanes, LanesOutcome, TaskProgress, UnixMillis};
use abide_dsl::{
    Action, Callee, Filter, FlowDirective, Node,
    problem::{Problem, ProblemType},
};
use abide_proto::{
    event::{EventKind, TaskName},
    failure::Code,
    id::Digest,
};
use abide_rules::{run_limits, tasks::TaskState};
use abide_runtime::Interruption;
use abide_store::{SaveOutcome, TaskChange};
use serde_json::json;

use super::{ActionResult, Task, TaskCheckpoint, TaskError, TaskResult, now, parse_checkpoint};

impl Task<'_> {
    /// Takes the task from its stored state to its next wait, its next subtasks or its end.
    pub(super) async fn advance(&mut self) -> TaskResult<TaskProgress> {
        let store = &self.services.store;
        match self.row.state() {
            TaskState::Completed | TaskState::Skipped => return Ok(TaskProgress::Done(self.checkpoint.flow)),
            _ if self.row.revision > 0
                && self.row.life < self.context.incarnation.into()
                && !self.is_tolerated_failure().await? =>
            {
                return self.reopen().await;
            }
            TaskState::Failed | TaskState::Cancelled => return Ok(self.checkpoint.failure()),
            TaskState::Open => {}
        }
        if let Some(subtasks) = self.checkpoint.subtasks
            && self.row.round > self.step.round.into()
            && self.checkpoint.memo["between"] != true
        {
            return Ok(TaskProgress::Run(subtasks));
        }
        // A batch meets a pause when it is saved.
        if self.batch.is_none()
            && let Some(pause) = store.paused(self.step.run).await?
        {
            return Ok(TaskProgress::Waiting { wait: Some(pause), until: None });
        }
        if self.row.revision == 0
            && let Some(progress) = self.enter().await?
        {
            return Ok(progress);
        }
        // The subtasks may have exported a new context. A call keeps its old context, so that its arguments do not
        // change.
        if self.row.round > 0 {
            self.checkpoint.context = self.workflow_context().await?;
        }
        if self.step.report == Some(LanesOutcome::TimedOut)
            && let Some(subtasks) = self.extended_subtasks().await?
        {
            return Ok(TaskProgress::Run(subtasks));
        }
        let next = match self.step.report {
            Some(LanesOutcome::TimedOut) if !self.is_attempt_overdue() => return Err(self.timeout()),
            _ => self.run_action().await?,
        };
        match next {
            ActionResult::Done(raw, flow) => self.complete(raw, flow.unwrap_or(self.node.then)).await,
            ActionResult::Wait(wait, until) => {
                if let Some(deadline) = self.checkpoint.deadline
                    && deadline <= now()
                    && !self.extend_for_decision(deadline).await?
                {
                    return Err(self.timeout());
                }
                self.ensure_stored().await?;
                Ok(TaskProgress::Waiting { wait, until: until.into_iter().chain(self.checkpoint.deadline).min() })
            }
            ActionResult::Run(list, spread) => {
                let time = |key: &str| self.checkpoint.memo[key].as_i64();
                let deadline = self.checkpoint.deadline.into_iter().chain(time("attempt_deadline")).min();
                let subtasks =
                    Lanes { round: self.row.round as u32, list, spread, not_before: time("not_before"), deadline };
                self.checkpoint.subtasks = Some(subtasks);
                self.row.round += 1;
                self.checkpoint.raised = false;
                self.checkpoint.raised_in_child = false;
                self.checkpoint.forget_stop();
                self.change.stops = self.step.report.is_some();
                self.save(TaskState::Open).await.map(|()| TaskProgress::Run(subtasks))
            }
        }
    }

    /// Sets up the task's input and variables. Returns the progress to report if the task does not run.
    async fn enter(&mut self) -> TaskResult<Option<TaskProgress>> {
        let store = &self.services.store;
        let run = self.step.run;
        let node = self.node;
        // A batch spends nothing, and begins only if the budgets hold. A model's task checks them before each request.
        if self.batch.is_none()
            && !matches!(node.action, Action::Call { callee: Callee::Llm, .. })
            && let Some(spent) = run_limits::spent_budget(&store.budgets(run).await?, run_limits::NO_USAGE)
        {
            return Err(Interruption::Failed(spent).into());
        }
        self.checkpoint = TaskCheckpoint {
            began: now(),
            attempt: 1,
            context: self.workflow_context().await?,
            ..TaskCheckpoint::default()
        };
        if self.step.place.is_none() {
            self.checkpoint.copied_addresses = self.copied_addresses();
        }
        let raw = match self.step.place {
            None => self.store_value(store.message_of(run).await?.0.parse().unwrap_or_default())?,
            Some(place) => {
                let parent = self.checkpoint_of(place.parent).await?;
                // A loop whose stop is delayed takes no more items. The state machine drops this task with the stop.
                let is_new_item = !parent.chunks.is_empty() && place.ordinal == 0 && self.row.revision == 0;
                if is_new_item && parent.stopped_by.as_ref().is_some_and(|stop| stop.lane < place.lane) {
                    return Ok(Some(TaskProgress::Waiting { wait: None, until: None }));
                }
                let before = match place.after {
                    Some(task) => self.checkpoint_of(task).await?.output.clone(),
                    None => parent.subtask_input.clone().or(parent.input.clone()),
                };
                let raw = before.ok_or(TaskError::Unwanted)?;
                self.checkpoint.attempt =
                    parent.memo["attempt"].as_u64().map_or(parent.attempt, |attempt| attempt as u32);
                self.checkpoint.scope =
                    parent.scope.clone().into_iter().chain(parent.subtask_variables.clone()).collect();
                if !parent.chunks.is_empty()
                    && !self.bind_loop_item(&parent, place.lane, place.ordinal == 0, &raw).await?
                {
                    return Ok(Some(TaskProgress::Break));
                }
                raw
            }
        };
        self.checkpoint.raw_input = Some(raw.clone());
        self.checkpoint.input = Some(raw.clone());
        self.refuse_unsafe_next_attempt().await?;
        if let Some(condition) = &node.condition
            && !self.is_true_on(condition, &raw).await?
        {
            self.checkpoint.output = Some(raw);
            self.change.events.push(EventKind::TaskSkipped { task: self.name() });
            return self.save(TaskState::Skipped).await.map(|()| Some(TaskProgress::Done(FlowDirective::Continue)));
        }
        self.change.events.push(EventKind::TaskStarted { task: self.name() });
        self.validate(&node.input, &raw, "input").await?;
        let input = self.transform(&node.input, raw).await?;
        self.checkpoint.input = Some(input.clone());
        let timeout = match &node.timeout {
            Some(length) => Some(self.duration(length, &input).await?),
            None => None,
        };
        self.checkpoint.deadline =
            timeout.into_iter().chain(self.max_run_duration()).min().map(|length| self.checkpoint.began + length);
        Ok(None)
    }

    async fn complete(&mut self, raw: Digest, flow: FlowDirective) -> TaskResult<TaskProgress> {
        let node = self.node;
        // Other branches may have exported since this task began.
        self.checkpoint.context = self.workflow_context().await?;
        self.checkpoint.output = Some(raw.clone());
        let output = self.transform(&node.output, raw).await?;
        self.validate(&node.output, &output, "output").await?;
        self.checkpoint.output = Some(output.clone());
        if node.export.expr.is_some() {
            let exported = self.transform(&node.export, output.clone()).await?;
            self.validate(&node.export, &exported, "context").await?;
            self.change.context = Some((self.checkpoint.context.clone(), exported));
        } else if node.export.schema.is_some() {
            let context = match self.checkpoint.context.clone() {
                Some(context) => context,
                None => self.store_value(json!({}))?,
            };
            self.validate(&node.export, &context, "context").await?;
        }
        let task = self.name();
        let duration_ms = (now() - self.checkpoint.began).max(0) as u64;
        self.change.events.push(EventKind::TaskCompleted { task, duration_ms, usage: self.checkpoint.usage });
        self.checkpoint.flow = flow;
        self.inherit_caught_errors();
        self.checkpoint.ended_at = Some(now());
        self.change.stops = self.row.revision > 0;
        self.change.outcome = if self.step.place.is_none() { Some(Ok(output)) } else { None };
        self.save(TaskState::Completed).await.map(|()| TaskProgress::Done(flow))
    }

    pub(super) async fn fail(&mut self, problem: Problem) -> TaskResult<TaskProgress> {
        self.checkpoint.refused = problem.is(ProblemType::Refused);
        self.checkpoint.request_changed = problem.is(ProblemType::RequestChanged);
        let Problem(mut error) = problem;
        let is_own = error["instance"].is_null();
        if is_own {
            error["instance"] = if self.node.reference.is_empty() { "/" } else { &self.node.reference }.into();
        }
        let error = self.context.mask.json(&error);
        let task = self.name();
        let duration_ms = (now() - self.checkpoint.began).max(0) as u64;
        self.change.events.push(EventKind::TaskFailed { task, duration_ms, error: error.clone() });
        if self.step.place.is_none() {
            let failure = match self.max_run_duration().filter(|limit| is_own && duration_ms as i64 >= *limit) {
                Some(limit) => Code::BudgetExceeded
                    .because(format!("the run took over its `max_duration_seconds` of {}", limit / 1000)),
                None => Code::TaskFailed.because(format!(
                    "{}, in {}",
                    Problem(error.clone()),
                    error["instance"].as_str().unwrap_or_default()
                )),
            };
            self.change.outcome = Some(Err(failure));
        }
        self.checkpoint.output = self.store_value(error).ok();
        self.checkpoint.failed = true;
        self.checkpoint.ended_at = Some(now());
        self.change.context = None;
        self.change.stops = true;
        self.change.requires_no_unconfirmed_write = false;
        self.change.allows_repeats = false;
        self.change.is_failed_try = false;
        self.save(TaskState::Failed).await.map(|()| self.checkpoint.failure())
    }

    /// Reopens the task in a recovered run. A task with subtasks resumes its last ones, so the state machine descends
    /// to the tasks that had not completed. Their timeouts start again.
    async fn reopen(&mut self) -> TaskResult<TaskProgress> {
        self.require_same_copied_addresses()?;
        let shift = now() - self.checkpoint.began;
        let checkpoint = &mut self.checkpoint;
        let times = checkpoint
            .deadline
            .iter_mut()
            .chain(checkpoint.subtasks.iter_mut().flat_map(|subtasks| &mut subtasks.deadline));
        times.chain([&mut checkpoint.began]).for_each(|time| *time += shift);
        checkpoint.output = None;
        checkpoint.failed = false;
        checkpoint.refused = false;
        checkpoint.raised = false;
        checkpoint.raised_in_child = false;
        checkpoint.ended_at = None;
        checkpoint.forget_stop();
        let has_called =
            self.row.step.is_some() || self.row.child_id.is_some() || self.checkpoint.call_output.is_some();
        if self.row.round == 0 && !has_called && self.checkpoint.memo.is_null() {
            // The task may have failed because of its input.
            if self.enter().await?.is_some() {
                return Err(TaskError::Stale);
            }
        }
        self.prepare_repeat().await?;
        self.save(TaskState::Open).await?;
        Err(TaskError::Stale)
    }

    /// Whether the task failed in a loop that continued. Such an error is part of the loop's result.
    async fn is_tolerated_failure(&self) -> TaskResult<bool> {
        let Some(place) = self.step.place else { return Ok(false) };
        if self.row.state() != TaskState::Failed {
            return Ok(false);
        }
        let parent = parse_checkpoint(&self.services.store.task_row(self.step.run, place.parent).await?.record);
        Ok(parent.subtasks.is_some_and(|subtasks| matches!(subtasks.spread, LaneMode::Parallel { tolerant: true, .. })))
    }

    async fn validate(&self, filter: &Filter, value: &Digest, what: &str) -> TaskResult<()> {
        let Some(schema) = &filter.schema else { return Ok(()) };
        let value = self.load(value).await?;
        match self.until_cutoff(self.context.evaluator.violations(schema, &value, what)).await? {
            Some(why) => Err(ProblemType::Validation.because(why).into()),
            None => Ok(()),
        }
    }

    /// Stores the task if it is new. Call this before the task has any side effect.
    pub(super) async fn ensure_stored(&mut self) -> TaskResult<()> {
        if self.row.revision == 0 { self.save(TaskState::Open).await } else { Ok(()) }
    }

    pub(super) async fn save(&mut self, state: TaskState) -> TaskResult<()> {
        let values = std::mem::take(&mut self.values);
        let mut change = TaskChange {
            name: self.node.name.clone(),
            kind: self.node.kind.clone(),
            state,
            round: self.row.round as u32,
            checkpoint: serde_json::to_string(&self.checkpoint).expect("a checkpoint is JSON"),
            listening: state == TaskState::Open && matches!(self.node.action, Action::Listen(_)),
            ..std::mem::take(&mut self.change)
        };
        if let Some(batch) = self.batch {
            batch.add(self.step, &self.row, self.checkpoint.clone(), values, change);
            self.row.revision += 1;
            return Ok(());
        }
        change.values = values.into_values().collect();
        match self.services.store.save_task(&self.step, self.row.revision, change).await? {
            SaveOutcome::Done => self.row.revision += 1,
            SaveOutcome::Stale => return Err(TaskError::Stale),
            SaveOutcome::Unwanted => return Err(TaskError::Unwanted),
        }
        Ok(())
    }

    pub(super) fn name(&self) -> TaskName {
        let Node { name, reference, kind, .. } = self.node;
        TaskName {
            name: name.clone(),
            reference: reference.clone(),
            kind: kind.clone(),
            attempt: self.checkpoint.attempt,
        }
    }

    pub(super) fn is_call_overdue(&self) -> bool {
        self.call_deadline.get().is_some_and(|deadline| *deadline <= now())
    }

    pub(super) fn timeout(&self) -> TaskError {
        if self.is_call_overdue() {
            return ProblemType::Timeout.because(format!("`{}` took over its `with.timeout`", self.node.name)).into();
        }
        let seconds = (self.checkpoint.deadline.unwrap_or_else(now) - self.checkpoint.began) as f64 / 1000.0;
        ProblemType::Timeout.because(format!("`{}` took over {seconds} s", self.node.name)).into()
    }

    /// Whether it is one attempt of a `try` that has run out of time, and not the task.
    fn is_attempt_overdue(&self) -> bool {
        self.checkpoint.subtasks.is_some_and(|subtasks| subtasks.deadline != self.checkpoint.deadline)
    }

    /// Returns the run's `max_duration_seconds` in milliseconds, if this is the root task and there is a limit.
    fn max_run_duration(&self) -> Option<UnixMillis> {
        if self.step.place.is_some() {
            return None;
        }
        let seconds = self.context.run_spec.workflow.as_ref()?.max_duration_seconds;
        if seconds > 0 { Some(i64::from(seconds) * 1000) } else { None }
    }
}

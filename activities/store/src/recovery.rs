//! Gives a run that has failed another life.
//!
//! A person recovers a run, and a workflow that is recovered recovers its children. Both prepare the run as it would be
//! started today. [`Store::recover`] then decides, by one set of rules, what it takes from that and what it keeps.

use std::sync::Arc;

use abide_contract::NextStep;
use abide_documents::{
    McpServerSpec,
    variables::{Variables, missing},
};
use abide_proto::{
    event::EventKind,
    failure::{Code, Failure},
    id::RunId,
    run::RunState,
};
use abide_rules::plan::{PinnedWorkflow, RunSpec};
use sqlx::types::Text;

use crate::{
    Error, NewRun, OutboxMessage, Result, Store, Target,
    content::Packed,
    from_json, sql, to_json,
    transaction::{LockedRun, Tx},
};

/// A run as it would be started today, with the flags that it was first started with.
pub struct Recovery {
    pub pin: RunSpec,
    pub variables: Variables,
    pub notify: Vec<Target>,
    pub by: String,
}

impl Store {
    /// A run that is live again already is left as it is, and so is a child that has completed.
    pub async fn recover(&self, run: RunId, mut recovery: Recovery) -> Result<()> {
        let earlier = self.pin(run).await?;
        let origins = self.run_value_origins(run, &earlier).await?;
        let warning = self.keep_harness(self.run(run).await?.session, &mut recovery.pin).await?;

        let (mut tx, run) = self.begin_on(run).await?;
        if !needs_recovery(&run)? {
            return Ok(());
        }
        require_whole_record(&run)?;
        tx.require_last_of_session(&run).await?;
        origins.pass_on(&mut recovery.pin, &recovery.variables).map_err(Error::Refused)?;
        // Its session's next run still has to read the pins before this one. See `session_value_origins`.
        if earlier.from_environments.is_none() {
            recovery.pin.from_environments = None;
        }
        // A run that failed in setup has used nothing of its documents, and the fix may well be in them.
        if run.plan.is_some() {
            recovery.pin = keep_documents(earlier, recovery.pin, &recovery.variables).map_err(Error::Refused)?;
        }
        tx.revive(&run, recovery).await?;
        if let Some(warning) = warning {
            tx.log(&run, warning, None).await?;
        }
        tx.commit().await
    }

    /// For a workflow that is recovered. `today` is the child as its task would start it now.
    pub async fn revive_child(&self, child: RunId, today: NewRun) -> Result<()> {
        let NewRun { pin, variables, notify, .. } = today;
        self.recover(child, Recovery { pin, variables, notify, by: "its parent".into() }).await
    }
}

fn needs_recovery(run: &LockedRun) -> Result<bool> {
    let is_child = run.parent_id.is_some();
    match run.state() {
        RunState::Failed => Ok(true),
        // A parent that fails cancels its other children.
        RunState::Cancelled | RunState::Terminated if is_child => Ok(true),
        _ if is_child => Ok(false),
        state if run.life > 0 && !state.is_final() => Ok(false),
        state => Err(Error::Refused(format!("run {} is {state}, and only a failed run can be recovered", run.id()))),
    }
}

/// A store that was restored from a backup may not know of writes that the run has made.
pub(crate) fn require_whole_record(run: &LockedRun) -> Result<()> {
    let reason: Option<Failure> = run.reason.as_ref().map(from_json).transpose()?;
    if reason.is_some_and(|reason| reason.code == Code::StoreBehind) {
        return Err(Error::Refused(format!(
            "run {} failed because the store lost part of it, so recovering or forking it could repeat writes; check \
             what it did, and start a new run",
            run.id()
        )));
    }
    Ok(())
}

/// A run that is past its setup keeps its documents, and takes today's limits and values.
fn keep_documents(mut earlier: RunSpec, today: RunSpec, variables: &Variables) -> Result<RunSpec, String> {
    require_same_servers(&earlier, &today)?;
    require_same_endpoints(&earlier, &today)?;
    require_values(&earlier, variables)?;

    let limits = &mut earlier.agent.spec.execution_config;
    let todays_limits = today.agent.spec.execution_config;
    limits.max_cost_usd = todays_limits.max_cost_usd;
    limits.max_total_tokens = todays_limits.max_total_tokens;
    limits.max_tool_rounds = todays_limits.max_tool_rounds;

    if let (Some(workflow), Some(todays_workflow)) = (&mut earlier.workflow, today.workflow) {
        *workflow = Arc::new(PinnedWorkflow {
            program: workflow.program.clone(),
            generation: workflow.generation,
            ..Arc::unwrap_or_clone(todays_workflow)
        });
        // A workflow finds a rule that names no tool only when a task calls that server, and it cannot be forked.
        for (slug, server) in &mut earlier.servers {
            take_tool_rules(&mut server.spec, &today.servers[slug].spec);
        }
    }
    Ok(RunSpec {
        environments: today.environments,
        given: today.given,
        given_explicitly: today.given_explicitly,
        from_environments: today.from_environments,
        ..earlier
    })
}

/// Today's credentials are meant for today's address, and must not be sent to an earlier one.
fn require_same_servers(earlier: &RunSpec, today: &RunSpec) -> Result<(), String> {
    for (slug, server) in &earlier.servers {
        let was = &server.spec;
        let is_same = today.servers.get(slug).is_some_and(|server| {
            let now = &server.spec;
            now.http == was.http && now.stdio == was.stdio && now.auth == was.auth
        });
        if !is_same {
            let alternative = if earlier.workflow.is_some() { "start a new run" } else { "use `abide fork`" };
            return Err(format!(
                "the server `{slug}` is no longer reached as it was in the run of `{}`; put its `http`, `stdio` and `auth` \
                 back, or {alternative} to go on with it as it is now",
                earlier.agent.slug
            ));
        }
    }
    Ok(())
}

/// The same holds for the addresses in a workflow's own tasks.
fn require_same_endpoints(earlier: &RunSpec, today: &RunSpec) -> Result<(), String> {
    let (Some(workflow), Some(todays_workflow)) = (&earlier.workflow, &today.workflow) else { return Ok(()) };
    match workflow.program.task_with_changed_destination(&todays_workflow.program) {
        Some(task) => Err(format!(
            "the task `{task}` no longer has the address and authentication that it had in the run of `{}`; put them back, \
             or start a new run to go on with the workflow as it is now",
            earlier.agent.slug
        )),
        None => Ok(()),
    }
}

fn require_values(pin: &RunSpec, variables: &Variables) -> Result<(), String> {
    let mut lacking = missing(&pin.agent.spec.env, &variables.agent);
    for usage in pin.agent.spec.mcp_server_usages.iter().filter(|usage| !usage.optional) {
        let slug = usage.slug();
        if let (Some(server), Some(values)) = (pin.servers.get(&slug), variables.servers.get(&slug)) {
            lacking.extend(server.spec.missing(values));
        }
    }
    if lacking.is_empty() {
        return Ok(());
    }
    Err(format!("the run needs {}; export it, or use `--env` or `--environment`", lacking.join(", ")))
}

fn take_tool_rules(server: &mut McpServerSpec, today: &McpServerSpec) {
    server.pinned_tool_approvals.clone_from(&today.pinned_tool_approvals);
    server.repeatable_tools.clone_from(&today.repeatable_tools);
    server.operation_recovery.clone_from(&today.operation_recovery);
}

impl Tx<'_> {
    async fn require_last_of_session(&mut self, run: &LockedRun) -> Result<()> {
        // The update locks the session, so that no run can join it meanwhile.
        let lock =
            "UPDATE sessions SET runs = runs WHERE id = $1 RETURNING runs = (SELECT turn FROM runs WHERE id = $2)";
        let lock = sql::query_scalar(lock).bind(Text(run.session())).bind(Text(run.id()));
        let is_last: bool = lock.fetch_one(self.db()).await?;
        if is_last {
            return Ok(());
        }
        Err(Error::Refused(format!(
            "the session of run {} has gone on without it; use `abide fork` to take it up again",
            run.id()
        )))
    }

    /// Sets every column that `create_run` derives from a pin.
    async fn revive(&mut self, run: &LockedRun, recovery: Recovery) -> Result<()> {
        let id = run.id();
        let config = &recovery.pin.agent.spec.execution_config;
        let budget = config.budget();
        self.claim_folders(run, &recovery.pin).await?;
        let pin = self.put(&Packed::inline(&recovery.pin)).await?;
        sql::query(
            "UPDATE runs SET life = life + 1, launched = TRUE, status = NULL, max_cost_micros = $6, max_tokens = $7,
                 unattended = $8, approval_timeout_ms = $9,
                 stopping = FALSE, ended_at = NULL, reason = NULL, budget_warned = FALSE,
                 host_id = NULL, host_epoch = host_epoch + 1, pin = $2, variables = $3, notify = $4,
                 after_step = (SELECT COALESCE(MAX(ordinal), 0) FROM steps WHERE run_id = $1 AND sequel <> $5)
             WHERE id = $1",
        )
        .bind(Text(id))
        .bind(Text(pin))
        .bind(self.store.key.seal(&id.to_string(), &recovery.variables))
        .bind(self.store.seal_targets(id, &recovery.notify))
        .bind(to_json(&NextStep::Answer))
        .bind(budget.cost_micros.map(|cost| cost as i64))
        .bind(budget.tokens.map(|tokens| tokens as i64))
        .bind(recovery.pin.unattended)
        .bind(config.approval_patience().map(|patience| patience.as_millis() as i64))
        .execute(self.db())
        .await?;
        self.log(run, EventKind::Recovered { by: recovery.by }, None).await?;
        self.refresh_waiting(run).await?;
        self.post(id, OutboxMessage::Start).await?;
        Ok(())
    }
}

//! Starts a failed run again, as a new incarnation. [`abide_rules::lifecycle::recovery`] has the rules.

use abide_contract::NextStep;
use abide_documents::variables::Variables;
use abide_proto::{event::EventKind, id::RunId};
use abide_rules::{
    lifecycle::{
        control::Requester,
        milestones::{lost_workflow_warning, require_complete_history},
        recovery::{EarlierRun, needs_recovery, recovered_run_spec, require_last_of_session},
        state::Trigger,
    },
    plan::RunSpec,
};
use sqlx::types::Text;

use crate::{
    Error, NotificationTarget, OutboxMessage, Result, Store,
    content::Packed,
    control::WORKER_NAME,
    sql, to_json,
    transaction::{LockedRun, Tx},
};

/// A run as it would be started today, with the flags that it was first started with.
pub struct Recovery {
    pub run_spec: RunSpec,
    pub variables: Variables,
    pub notify: Vec<NotificationTarget>,
    pub by: String,
}

impl Store {
    /// A run that is live again already is left as it is, and so is a child that has completed.
    pub async fn recover(&self, run: RunId, mut recovery: Recovery) -> Result<()> {
        let run_spec = self.run_spec(run).await?;
        let value_origins = self.run_value_origins(run, &run_spec).await?;
        let warning = self.keep_harness(self.run(run).await?.session, &mut recovery.run_spec).await?;

        let (mut tx, run) = self.begin_on(run).await?;
        if !needs_recovery(&run.facts()).map_err(Error::Refused)? {
            return Ok(());
        }
        require_complete_history(run.id(), run.noted_failure()?.as_ref()).map_err(Error::Refused)?;
        let (position, runs_of_session) = tx.lock_session_of(&run).await?;
        require_last_of_session(run.id(), position, runs_of_session).map_err(Error::Refused)?;
        let earlier = EarlierRun { run_spec, value_origins, has_finished_setup: run.plan.is_some() };
        recovery.run_spec =
            recovered_run_spec(earlier, recovery.run_spec, &recovery.variables).map_err(Error::Refused)?;

        let writes_unasked = recovery.run_spec.approve_all || recovery.run_spec.workflow.is_some();
        tx.begin_incarnation(&run, recovery).await?;
        if let Some(mut message) = lost_workflow_warning(run.id(), run.noted_failure()?.as_ref()) {
            // A child goes on only once a person has let its parent go on.
            if writes_unasked && run.parent_id.is_none() {
                let recovered = tx.lock(run.id()).await?;
                tx.pause(&recovered, Requester::Person(WORKER_NAME)).await?;
                message.push_str(". This run writes without asking, so it is paused until `abide resume`");
            }
            tx.log(&run, EventKind::Warning { message }, None).await?;
        }
        if let Some(warning) = warning {
            tx.log(&run, warning, None).await?;
        }
        if run.parent_id.is_none() {
            tx.require_room_for_live_run(run.id()).await?;
        }
        tx.commit().await
    }
}

impl Tx<'_> {
    /// Locks the session, so that no run can join it meanwhile. Returns the run's position, and how many runs the session has.
    async fn lock_session_of(&mut self, run: &LockedRun) -> Result<(i64, i64)> {
        let lock =
            "UPDATE sessions SET runs = runs WHERE id = $1 RETURNING (SELECT turn FROM runs WHERE id = $2), runs";
        sql::query_as(lock).bind(Text(run.session())).bind(Text(run.id())).fetch_one(self.db()).await
    }

    /// This has to set every column that `create_run` derives from a `RunSpec`.
    async fn begin_incarnation(&mut self, run: &LockedRun, recovery: Recovery) -> Result<()> {
        let id = run.id();
        let config = &recovery.run_spec.agent.spec.execution_config;
        let budget = config.budget();
        self.claim_folders(run, &recovery.run_spec).await?;
        let run_spec = self.put(&Packed::inline(&recovery.run_spec)).await?;
        sql::query(
            "UPDATE runs SET life = life + 1, launched = TRUE, status = NULL, max_cost_micros = $6, max_tokens = $7,
                 unattended = $8, approval_timeout_ms = $9,
                 stopping = FALSE, ended_at = NULL, reason = NULL, reason_code = NULL,
                 budget_warned = FALSE, shared_budget_warned = FALSE,
                 host_id = NULL, host_epoch = host_epoch + 1, pin = $2, variables = $3, notify = $4,
                 after_step = (SELECT COALESCE(MAX(ordinal), 0) FROM steps WHERE run_id = $1 AND sequel <> $5)
             WHERE id = $1",
        )
        .bind(Text(id))
        .bind(Text(run_spec))
        .bind(self.store.key.seal(&id.to_string(), &recovery.variables))
        .bind(self.store.seal_targets(id, &recovery.notify))
        .bind(to_json(&NextStep::Answer))
        .bind(budget.cost_micros.map(|cost| cost as i64))
        .bind(budget.tokens.map(|tokens| tokens as i64))
        .bind(recovery.run_spec.unattended)
        .bind(config.parsed_approval_timeout().map(|timeout| timeout.as_millis() as i64))
        .execute(self.db())
        .await?;
        self.log(run, EventKind::Recovered { by: recovery.by }, None).await?;
        self.update_state(run, Trigger::Recovered).await?;
        self.enqueue(id, OutboxMessage::Start).await?;
        Ok(())
    }
}

//! Stops and closes runs. [`abide_rules::lifecycle::ending`] decides what is recorded.

use abide_contract::{RunEnding, RunIncarnation};
use abide_proto::{
    event::EventKind,
    failure::{Code, Failure},
    id::{CallId, RunId},
    run::RunState,
};
use abide_rules::{
    file_review::warnings,
    lifecycle::{
        control::{self, Cancellation},
        ending::{self, OpenCall, OutputSource},
        state::{Trigger, next_state, notifies_on_entering},
    },
};
use sqlx::types::Text;

use crate::{
    Error, OutboxMessage, Result, Store,
    content::Packed,
    sql, to_json,
    transaction::{LockedRun, Tx},
};

/// The statement that closes a run, and sets its output to the given SQL expression.
///
/// A channel's message can be queued after its run has ended, so a run that sends any keeps its notification targets.
macro_rules! close_with_output {
    ($output:literal) => {
        concat!(
            "UPDATE runs SET state = $2, reason = $3, reason_code = $4, variables = NULL, pause = NULL, stuck = NULL,
                 notify = CASE WHEN reply_to IS NOT NULL OR EXISTS (
                     SELECT 1 FROM ancestors a WHERE a.ancestor_id = $1 AND (
                         EXISTS (SELECT 1 FROM deliveries d WHERE d.run_id = a.run_id)
                         OR EXISTS (SELECT 1 FROM accepted_messages m WHERE m.run_id = a.run_id))
                 ) THEN notify END,
                 ended_at = (SELECT now FROM clock), output = ",
            $output,
            " WHERE id = $1"
        )
    };
}

impl Store {
    /// Tells the run to begin nothing new. A run that is still queued ends at once.
    pub async fn cancel(&self, run: RunId, by: &str) -> Result<()> {
        let (mut tx, run) = self.begin_on(run).await?;
        control::require_cancellable(&run.facts()).map_err(Error::Refused)?;
        tx.cancel(run.id(), by).await?;
        tx.commit().await
    }

    /// Ends the run without the help of its workflow or of Temporal. It returns once the run has ended.
    pub async fn terminate(&self, run: RunId, by: &str) -> Result<()> {
        let (mut tx, locked) = self.begin_on(run).await?;
        if !control::needs_termination(&locked.facts()).map_err(Error::Refused)? {
            return Ok(());
        }
        tx.stop(&locked).await?;
        let reason = Code::Terminated.because(format!("{by} terminated the run"));
        sql::query("UPDATE runs SET reason = $2 WHERE id = $1")
            .bind(Text(run))
            .bind(to_json(&reason))
            .execute(tx.db())
            .await?;
        if locked.launched {
            tx.enqueue(run, OutboxMessage::Terminate).await?;
        }
        tx.commit().await?;
        self.close(self.incarnation(run).await?, RunEnding::Terminated).await.map(drop)
    }

    /// Keeps the message for when the run is closed, since the workflow may carry only the code.
    pub async fn note_failure(&self, run: RunId, failure: &Failure) -> Result<()> {
        let update = sql::query("UPDATE runs SET reason = $2 WHERE id = $1 AND NOT stopping");
        update.bind(Text(run)).bind(to_json(failure)).execute(&self.db.write).await?;
        Ok(())
    }

    /// Records why the run makes no progress. `None` clears that.
    pub async fn note_stuck(&self, run: RunId, why: Option<&str>) -> Result<()> {
        let update =
            sql::query("UPDATE runs SET stuck = $2 WHERE id = $1 AND ended_at IS NULL AND stuck IS DISTINCT FROM $2");
        update.bind(Text(run)).bind(why).execute(&self.db.write).await?;
        Ok(())
    }

    /// Waits for a write in flight, gives every open call a result, deletes the run's variables, and starts the session's next
    /// run. If the run has ended already, this returns the state that it ended in.
    pub async fn close(&self, incarnation: RunIncarnation, ending: RunEnding) -> Result<RunState> {
        let mut watch = self.watch(incarnation.run);
        loop {
            let loss_warnings = self.workflow_loss_warnings(incarnation.run).await;
            let (mut tx, run) = self.begin_on(incarnation.run).await?;
            // That incarnation has failed, and the run has been recovered since.
            if run.life != i64::from(incarnation.number) {
                return Ok(RunState::Failed);
            }
            let state = tx.try_close(&run, ending, loss_warnings).await?;
            tx.commit().await?;
            match state {
                Some(state) => return Ok(state),
                None => watch.changed().await,
            }
        }
    }

    /// Names the ignored files that a workflow's commands have deleted or changed. An agent's review does that itself.
    async fn workflow_loss_warnings(&self, run: RunId) -> Vec<String> {
        match self.last_snapshot_of_workflow(run).await {
            Ok(Some(snapshot)) => warnings::on_workflow_end(run, &snapshot.ignored, snapshot.authorship.awaits_scan()),
            Ok(None) => Vec::new(),
            // A damaged snapshot must not keep the run from ending.
            Err(error) => vec![format!("abide cannot tell whether the run has changed ignored files: {error}")],
        }
    }

    /// Fails the runs that are queued in the session or the tree of a run whose workflow is gone.
    ///
    /// If the store is from a backup that is older than Temporal's retention, they may have run already.
    pub async fn fail_runs_queued_behind(&self, lost: RunId) -> Result<()> {
        let select = sql::query_scalar(
            "SELECT r.id FROM runs r JOIN runs lost ON r.session_id = lost.session_id OR r.root_id = lost.root_id
             WHERE lost.id = $1 AND r.ended_at IS NULL AND NOT r.launched ORDER BY r.created_at DESC, r.turn DESC",
        );
        let queued: Vec<Text<RunId>> = select.bind(Text(lost)).fetch_all(&self.db.read).await?;
        let reason = Code::WorkflowLost.because(format!(
            "it was queued behind run {lost}, whose workflow Temporal no longer has, so it was not started. If the store \
             was restored from a backup, it may have run since: check with the services that it writes to before you \
             recover it or send its message again"
        ));
        for Text(id) in queued {
            let (mut tx, run) = self.begin_on(id).await?;
            if run.launched || run.stopping {
                continue;
            }
            let update = sql::query("UPDATE runs SET reason = $2 WHERE id = $1");
            update.bind(Text(id)).bind(to_json(&reason)).execute(tx.db()).await?;
            let run = tx.lock(id).await?;
            tx.try_close(&run, RunEnding::Failed(Code::WorkflowLost), Vec::new()).await?;
            tx.commit().await?;
        }
        Ok(())
    }

    /// Lists the live runs that Temporal has been told of, in the order of their ids.
    pub async fn runs_in_temporal(&self, after: Option<RunId>, limit: u32) -> Result<Vec<RunIncarnation>> {
        let select = "SELECT id, life, after_step FROM runs r WHERE ended_at IS NULL AND launched AND id > $1
                      AND NOT EXISTS (SELECT 1 FROM outbox WHERE workflow_id = r.id AND message = $3) ORDER BY id LIMIT $2";
        let after = after.map(|run| run.to_string()).unwrap_or_default();
        let select = sql::query_as(select).bind(after).bind(i64::from(limit)).bind(to_json(&OutboxMessage::Start));
        let incarnation = |(Text(run), number, after_step): (_, i64, i64)| RunIncarnation {
            run,
            number: number as u32,
            after_step: after_step as u32,
        };
        Ok(select.fetch_all(&self.db.read).await?.into_iter().map(incarnation).collect())
    }
}

impl Tx<'_> {
    /// Marks the run as stopping, cancels its children, and withdraws all that it has asked of people.
    pub async fn stop(&mut self, run: &LockedRun) -> Result<()> {
        if !run.stopping {
            sql::query("UPDATE runs SET stopping = TRUE WHERE id = $1").bind(Text(run.id())).execute(self.db()).await?;
            self.changed.push(run.id());
        }
        self.cancel_children(run).await?;
        self.withdraw_questions(run, None).await?;
        self.withdraw_review(run).await?;
        self.withdraw_approvals(run).await
    }

    async fn cancel_children(&mut self, run: &LockedRun) -> Result<()> {
        sql::query("DELETE FROM child_waits WHERE run_id = $1").bind(Text(run.id())).execute(self.db()).await?;
        let select =
            sql::query_scalar("SELECT id FROM runs WHERE parent_id = $1 AND NOT stopping").bind(Text(run.id()));
        for Text(child) in select.fetch_all(self.db()).await? {
            Box::pin(self.cancel(child, "its parent")).await?;
        }
        Ok(())
    }

    pub async fn cancel(&mut self, run: RunId, by: &str) -> Result<()> {
        let run = self.lock(run).await?;
        let requested = EventKind::CancelRequested { by: by.to_owned() };
        match control::cancellation(&run.facts()) {
            Cancellation::Ignore => {}
            Cancellation::CancelWorkflow => {
                self.log(&run, requested, None).await?;
                self.stop(&run).await?;
                self.enqueue(run.id(), OutboxMessage::Cancel).await?;
            }
            Cancellation::CloseAtOnce => {
                self.log(&run, requested, None).await?;
                self.try_close(&run, RunEnding::Cancelled, Vec::new()).await?;
            }
        }
        Ok(())
    }

    /// Gives each open call a result. Returns false if a write is in flight, and so has none yet.
    async fn settle_open_calls(&mut self, run: &LockedRun, final_state: RunState) -> Result<bool> {
        let select = sql::query_as(
            "SELECT step, ordinal, repeatable, continuation IS NOT NULL FROM calls WHERE run_id = $1 AND outcome IS NULL ORDER BY step, ordinal",
        );
        let open: Vec<(i64, i64, bool, bool)> = select.bind(Text(run.id())).fetch_all(self.db()).await?;
        if !open.is_empty() {
            self.give_up_handed_over(run, None).await?;
        }
        let mut are_all_settled = true;
        for (step, index, is_repeatable, has_asked_for_input) in open {
            let call = CallId { run: run.id(), step: step as u32, index: index as u32 };
            let result = ending::result_of_open_call(OpenCall { is_repeatable, has_asked_for_input }, final_state);
            are_all_settled &= self.settle_unsent(run, call, result.outcome, &Packed::inline(&result.parts)).await?;
        }
        Ok(are_all_settled)
    }

    /// Closes the run, and returns its final state. Returns `None` while a write is in flight.
    async fn try_close(
        &mut self,
        run: &LockedRun,
        reported: RunEnding,
        loss_warnings: Vec<String>,
    ) -> Result<Option<RunState>> {
        if run.state().is_final() {
            return Ok(Some(run.state()));
        }
        let noted = run.noted_failure()?;
        let effective = ending::effective_ending(reported, noted.as_ref());
        let state = next_state(run.state(), Trigger::Ended(effective));
        let reason = ending::reason(effective, noted);

        self.stop(run).await?;
        if !self.settle_open_calls(run, state).await? {
            return Ok(None);
        }

        let update = match ending::output_source(run.kind.0, state) {
            OutputSource::Nothing => close_with_output!("NULL"),
            OutputSource::RootTask => close_with_output!("output"),
            OutputSource::LastReply => {
                close_with_output!("(SELECT reply FROM steps WHERE run_id = $1 ORDER BY ordinal DESC LIMIT 1)")
            }
        };
        sql::query(update)
            .bind(Text(run.id()))
            .bind(Text(state))
            .bind(reason.as_ref().map(to_json))
            .bind(reason.as_ref().map(|reason| Text(reason.code)))
            .execute(self.db())
            .await?;
        self.close_model_calls(run).await?;
        let unread_steering = sql::query("SELECT 1 FROM steers WHERE run_id = $1").bind(Text(run.id()));
        if unread_steering.fetch_optional(self.db()).await?.is_some() {
            let message = ending::unread_steering_warning(state);
            self.log(run, EventKind::Warning { message }, None).await?;
        }
        for message in loss_warnings {
            self.log(run, EventKind::Warning { message }, None).await?;
        }
        let leaves_edits = self.release_workspace(run).await?;
        if leaves_edits && let Some(message) = ending::unreviewed_edits_warning(&run.facts(), state) {
            self.log(run, EventKind::Warning { message }, None).await?;
        }
        self.log(run, EventKind::Ended { state, reason }, None).await?;
        if notifies_on_entering(state, run.stopping) {
            self.notify(run, state).await?;
        }
        if ending::answers_sender(effective) {
            self.answer_sender(run, state).await?;
        }
        if let Some(workflow) = &run.called_by {
            self.enqueue(run.id(), OutboxMessage::Ended(workflow.clone())).await?;
        }
        self.ended.push(run.id());
        self.cancel_tasks(run).await?;
        self.report_status(run, Some(state)).await?;
        self.launch_next(run.session()).await?;
        Ok(Some(state))
    }
}

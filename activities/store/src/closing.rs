//! How runs end: the request to stop, and the one function that closes a run's record.

use abide_contract::{Ending, MAX_FAULTY_REPLIES, RunIncarnation};
use abide_proto::{
    event::EventKind,
    failure::{Code, Failure},
    id::{CallId, RunId},
    run::{CallOutcome, RunKind, RunState},
    tool::ToolResult,
};
use sqlx::types::Text;

use crate::{
    Error, OutboxMessage, Result, Store,
    content::Packed,
    from_json, sql, to_json,
    transaction::{LockedRun, Tx},
};

impl Store {
    /// From here on nothing new begins. A run that is still queued ends at once.
    pub async fn cancel(&self, run: RunId, by: &str) -> Result<()> {
        let (mut tx, run) = self.begin_on(run).await?;
        if run.state().is_final() && run.state() != RunState::Cancelled {
            return Err(Error::Refused(format!("run {} has already ended as {}", run.id(), run.state())));
        }
        tx.cancel(run.id(), by).await?;
        tx.commit().await
    }

    /// The hard stop. It needs neither the workflow nor Temporal, and returns once the run has ended.
    pub async fn terminate(&self, run: RunId, by: &str) -> Result<()> {
        let (mut tx, locked) = self.begin_on(run).await?;
        match locked.state() {
            RunState::Terminated => return Ok(()),
            state if state.is_final() => return Err(Error::Refused(format!("run {run} has already ended as {state}"))),
            _ => tx.stop(&locked).await?,
        }
        let reason = Code::Terminated.because(format!("{by} terminated the run"));
        sql::query("UPDATE runs SET reason = $2 WHERE id = $1")
            .bind(Text(run))
            .bind(to_json(&reason))
            .execute(tx.db())
            .await?;
        if locked.launched {
            tx.post(run, OutboxMessage::Terminate).await?;
        }
        tx.commit().await?;
        self.close(self.life(run).await?, Ending::Terminated).await.map(drop)
    }

    /// Returns once the run has been told to stop.
    pub async fn stopped(&self, run: RunId) {
        let mut watch = self.watch(run);
        loop {
            let select = sql::query_scalar("SELECT stopping FROM runs WHERE id = $1").bind(Text(run));
            // A store that cannot be read is no order to stop.
            if let Ok(true) = select.fetch_one(&self.db.read).await {
                return;
            }
            watch.changed().await;
        }
    }

    /// Keeps the message for when the run is closed, since the workflow may carry only the code.
    pub async fn note_failure(&self, run: RunId, failure: &Failure) -> Result<()> {
        let update = sql::query("UPDATE runs SET reason = $2 WHERE id = $1 AND NOT stopping");
        update.bind(Text(run)).bind(to_json(failure)).execute(&self.db.write).await?;
        Ok(())
    }

    pub async fn note_stuck(&self, run: RunId, why: Option<&str>) -> Result<()> {
        let update =
            sql::query("UPDATE runs SET stuck = $2 WHERE id = $1 AND ended_at IS NULL AND stuck IS DISTINCT FROM $2");
        update.bind(Text(run)).bind(why).execute(&self.db.write).await?;
        Ok(())
    }

    /// Waits for a write in flight, gives every open call a truthful result, deletes the run's variables, and starts
    /// the session's next run. The first ending stands, and is the one returned.
    pub async fn close(&self, life: RunIncarnation, ending: Ending) -> Result<RunState> {
        let mut watch = self.watch(life.run);
        loop {
            let (mut tx, run) = self.begin_on(life.run).await?;
            // That life has failed, and the run has been recovered since.
            if run.life != i64::from(life.number) {
                return Ok(RunState::Failed);
            }
            let state = tx.try_close(&run, ending).await?;
            tx.commit().await?;
            match state {
                Some(state) => return Ok(state),
                None => watch.changed().await,
            }
        }
    }

    /// Live runs that Temporal has been told of, in the order of their ids.
    pub async fn runs_in_temporal(&self, after: Option<RunId>, limit: u32) -> Result<Vec<RunIncarnation>> {
        let select = "SELECT id, life, after_step FROM runs r WHERE ended_at IS NULL AND launched AND id > $1
                      AND NOT EXISTS (SELECT 1 FROM outbox WHERE workflow_id = r.id AND message = $3) ORDER BY id LIMIT $2";
        let after = after.map(|run| run.to_string()).unwrap_or_default();
        let select = sql::query_as(select).bind(after).bind(i64::from(limit)).bind(to_json(&OutboxMessage::Start));
        let life = |(Text(run), number, after_step): (_, i64, i64)| RunIncarnation {
            run,
            number: number as u32,
            after_step: after_step as u32,
        };
        Ok(select.fetch_all(&self.db.read).await?.into_iter().map(life).collect())
    }
}

impl Tx<'_> {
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

    /// None while a write is in flight.
    pub async fn try_close(&mut self, run: &LockedRun, ending: Ending) -> Result<Option<RunState>> {
        if run.state().is_final() {
            return Ok(Some(run.state()));
        }
        let noted: Option<Failure> = run.reason.as_ref().map(from_json).transpose()?;
        let ending = match noted.as_ref().map(|failure| failure.code) {
            Some(Code::Terminated) => Ending::Terminated,
            Some(Code::StoreBehind) => Ending::Failed(Code::StoreBehind),
            _ => ending,
        };
        let (state, reason) = final_state(ending, noted);
        self.stop(run).await?;

        let select = sql::query_as(
            "SELECT step, ordinal, repeatable OR continuation IS NOT NULL FROM calls WHERE run_id = $1 AND outcome IS NULL ORDER BY step, ordinal",
        );
        let open: Vec<(i64, i64, bool)> = select.bind(Text(run.id())).fetch_all(self.db()).await?;
        let ended = if state == RunState::Failed { "failed".into() } else { format!("was {state}") };
        let mut in_flight = false;
        for (step, index, may_have_begun) in open {
            let call = CallId { run: run.id(), step: step as u32, index: index as u32 };
            // Nothing records whether a repeatable call went out, and one that asked for input has.
            let result = match may_have_begun {
                true => {
                    ToolResult::text(CallOutcome::Error, format!("This call has no result: the run {ended} first."))
                }
                false => ToolResult::not_run(format!("the run {ended} first.")),
            };
            in_flight |= !self.settle_unsent(run, call, result.outcome, &Packed::inline(&result.parts)).await?;
        }
        if in_flight {
            return Ok(None);
        }

        sql::query(
            "UPDATE runs SET state = $2, reason = $3, variables = NULL, notify = NULL, pause = NULL, stuck = NULL, ended_at = (SELECT now FROM clock),
                 output = CASE WHEN $2 <> 'completed' THEN NULL WHEN kind = 'workflow' THEN output
                     ELSE (SELECT reply FROM steps WHERE run_id = $1 ORDER BY ordinal DESC LIMIT 1) END
             WHERE id = $1",
        )
        .bind(Text(run.id()))
        .bind(Text(state))
        .bind(reason.as_ref().map(to_json))
        .execute(self.db())
        .await?;
        let unheard = sql::query("SELECT 1 FROM steers WHERE run_id = $1").bind(Text(run.id()));
        if unheard.fetch_optional(self.db()).await?.is_some() {
            let message = format!("the run {ended} before the model got the message that it was steered with");
            self.log(run, EventKind::Warning { message }, None).await?;
        }
        if self.leave_workspace(run).await? && state != RunState::Completed && run.kind.0 == RunKind::Agent {
            let id = &run.id().to_string()[..8];
            let message = format!("the run's edits stay in its workspace, unreviewed; `abide review {id}` shows them");
            self.log(run, EventKind::Warning { message }, None).await?;
        }
        self.log(run, EventKind::Ended { state, reason }, None).await?;
        if matches!(state, RunState::Completed | RunState::Failed) {
            self.notify(run, state).await?;
        }
        // The sender may have had the run's answer in the time that the store has lost.
        if ending != Ending::Failed(Code::StoreBehind) {
            self.answer_sender(run, state).await?;
        }
        if let Some(workflow) = &run.called_by {
            self.post(run.id(), OutboxMessage::Ended(workflow.clone())).await?;
        }
        self.ended.push(run.id());
        self.cancel_tasks(run).await?;
        self.report_status(run, Some(state)).await?;
        self.launch_next(run.session()).await?;
        Ok(Some(state))
    }
}

fn final_state(ending: Ending, noted: Option<Failure>) -> (RunState, Option<Failure>) {
    let (state, code) = match ending {
        Ending::Completed => return (RunState::Completed, None),
        Ending::Failed(code) => (RunState::Failed, code),
        Ending::Cancelled => (RunState::Cancelled, Code::Cancelled),
        Ending::Terminated => (RunState::Terminated, Code::Terminated),
    };
    let message = match code {
        Code::Cancelled => "the run was cancelled".into(),
        Code::Terminated => "the run's workflow was terminated in Temporal".into(),
        Code::MaxToolRounds => {
            "the model still called tools after its last round; raise `execution_config.max_tool_rounds`, or continue the \
             session with another message"
                .into()
        }
        Code::LlmInvalidToolCalls => format!(
            "the model made only cut-off or invalid calls, after being told so {MAX_FAULTY_REPLIES} times; `abide logs --view \
             tools` shows them"
        ),
        Code::WorkflowLost => "Temporal no longer has this run's workflow".into(),
        _ => "the run's workflow failed; the worker's log has more".into(),
    };
    // A workflow's duration is kept as a timeout of its outermost task.
    let fits =
        |failure: &Failure| failure.code == code || (code, failure.code) == (Code::TaskFailed, Code::BudgetExceeded);
    (state, Some(noted.filter(fits).unwrap_or(Failure { code, message })))
}

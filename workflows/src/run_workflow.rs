//! The workflow `abide.Run`, through which a user's own Temporal code runs an agent or a workflow. Its input and result
//! are plain JSON, so that any SDK can call it.

use abide_contract::{CancelCallerRun, ReportCallerRun, StartCallerRun};
use serde_json::Value;
use temporalio_common::{data_converters::RawValue, error::ApplicationFailure};
use temporalio_macros::{workflow, workflow_methods};
use temporalio_workflow::{
    SyncWorkflowContext, WaitConditionOptions, WorkflowCancellationToken, WorkflowContext, WorkflowResult,
    WorkflowTermination,
};

use crate::scheduler::{ActivityError, Scheduler};

#[workflow]
#[derive(Default)]
pub struct RunWorkflow {
    /// A signal claims that the run has ended. Only the store knows whether it has.
    has_signal: bool,
}

#[workflow_methods]
impl RunWorkflow {
    /// The input arrives as raw bytes, since one that the SDK fails to decode would leave the caller waiting forever.
    #[run(name = "abide.Run")]
    pub async fn run(ctx: &mut WorkflowContext<Self>, input: RawValue) -> WorkflowResult<Value> {
        let scheduler = Scheduler::new(ctx);
        let execution = ctx.info().first_execution_run_id().to_owned();
        let input =
            input.payloads.first().and_then(|payload| serde_json::from_slice(&payload.data).ok()).unwrap_or_default();
        let started =
            scheduler.run(StartCallerRun, (input, execution), "start the run".into()).await.map_err(worker_failure)?;
        let run = started.map_err(ApplicationFailure::non_retryable)?;
        let mut is_cancelled = false;
        loop {
            ctx.state_mut(|state| state.has_signal = false);
            match scheduler.run(ReportCallerRun, run, "look at the run".into()).await.map_err(worker_failure)? {
                Some(report) if is_cancelled && report["state"] == "cancelled" => {
                    return Err(WorkflowTermination::cancelled());
                }
                Some(report) => return Ok(report),
                None if is_cancelled => {
                    let uncancellable =
                        WaitConditionOptions::builder().cancellation_token(WorkflowCancellationToken::new()).build();
                    let _ = ctx.wait_condition_with_options(|state| state.has_signal, uncancellable).await;
                }
                None if ctx.wait_condition(|state| state.has_signal).await.is_err() => {
                    is_cancelled = true;
                    scheduler.run(CancelCallerRun, run, "cancel the run".into()).await.map_err(worker_failure)?;
                }
                None => {}
            }
        }
    }

    #[signal(name = "ended")]
    pub fn ended(&mut self, _: &mut SyncWorkflowContext<Self>, _nothing: RawValue) {
        self.has_signal = true;
    }
}

fn worker_failure(_: ActivityError) -> ApplicationFailure {
    ApplicationFailure::non_retryable("abide's worker failed; its log has more")
}

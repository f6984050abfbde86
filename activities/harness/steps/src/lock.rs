//! Locks a run's harness for one step, and stores the step's result.

use std::sync::Arc;

use abide_contract::{NextStep, ReplySummary};
use abide_harness::LoginMask;
use abide_llm::Reply;
use abide_rules::run_limits::{NO_USAGE, Notices};
use abide_runtime::{
    Result, Services,
    context::RunContext,
    hosting::{hosted_run::HostedRun, running_harness::RunningHarness},
    reply, unless_stopped,
};
use abide_store::StepInputs;
use tokio::sync::OwnedMutexGuard;

use super::{StepContext, step::StepRunner};

/// One activity attempt's lock on the run's harness. A step takes the harness out, and puts it back only once the step
/// is stored. So an abandoned attempt leaves no harness in a state that the store does not know.
pub struct HarnessLock {
    hosted_run: Arc<HostedRun>,
    running: OwnedMutexGuard<Option<RunningHarness>>,
}

impl HarnessLock {
    /// Returns `None` if the run has no harness.
    pub async fn take(services: &Services, context: &RunContext) -> Result<Option<Self>> {
        if context.run_spec.harness().is_none() {
            return Ok(None);
        }
        let hosted_run = services.host_run(context).await?;
        Ok(Some(Self { running: hosted_run.harness.clone().lock_owned().await, hosted_run }))
    }

    /// Runs one step, and stores its reply.
    pub async fn step(
        mut self,
        step_context: StepContext<'_>,
        mut inputs: StepInputs,
        notices: Notices,
    ) -> Result<ReplySummary> {
        let StepContext { services: Services { store, .. }, context, model, step, .. } = step_context;
        let workspace = unless_stopped(store, context.run, step_context.services.workspace(context, false)).await?;
        let notes = store.harness_notes(context.session).await?;
        let mask = match &*self.running {
            Some(running) => running.harness.mask(),
            None => LoginMask::new(context.mask.clone()),
        };
        let mut runner = StepRunner {
            step_context,
            hosted_run: &self.hosted_run,
            workspace,
            mask,
            stored: notes.clone(),
            notes,
            reply: Reply::default(),
        };
        let advanced =
            unless_stopped(store, context.run, runner.advance(self.running.take(), &mut inputs, &notices)).await;
        let running = match advanced {
            Ok(running) => running,
            Err(interruption) => {
                // This is best effort, because a failure of the store may be what ended the step.
                let _ = runner.abandon().await;
                return Err(interruption);
            }
        };
        runner.snapshot().await?;
        runner.save().await?;
        let new_step = reply::to_step(store, context, step, model, runner.reply, &inputs, notices).await?;
        let turn = store.save_step(new_step).await?;
        store.warn_of_shared_budgets(context.run, &inputs.shared_budgets, NO_USAGE).await;
        match turn.next_step {
            NextStep::Continue => *self.running = Some(running),
            // The harness stops before the review, so that none of its processes keeps editing.
            NextStep::Answer | NextStep::Stop(_) => running.harness.close().await,
        }
        Ok(turn)
    }
}

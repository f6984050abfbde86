//! The workflow that a Temporal Schedule starts. Runs are created in the store, so it only calls the activity that
//! creates one.

use abide_contract::StartScheduled;
use temporalio_common::error::ApplicationFailure;
use temporalio_macros::{workflow, workflow_methods};
use temporalio_workflow::{WorkflowContext, WorkflowResult};
use uuid::Uuid;

use crate::scheduler::Scheduler;

#[workflow]
#[derive(Default)]
pub struct StartScheduledRun;

#[workflow_methods]
impl StartScheduledRun {
    /// Takes the id of the resource that has the schedule.
    #[run(name = "abide.Scheduled")]
    pub async fn run(ctx: &mut WorkflowContext<Self>, resource: Uuid) -> WorkflowResult<()> {
        let started = Scheduler::new(ctx).run(StartScheduled, resource, "start the run".into()).await;
        started.map_err(|_| {
            ApplicationFailure::non_retryable("no run was started; `abide schedule` has the reason").into()
        })
    }
}

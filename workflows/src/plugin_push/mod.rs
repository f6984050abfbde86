//! The workflow that pushes a plugin: plan, stage, install, close. The last step runs even if an earlier one fails.

use abide_contract::{ClosePush, InstallPush, PlanPush, StagePush};
use abide_proto::id::PushId;
use temporalio_common::error::ApplicationFailure;
use temporalio_macros::{workflow, workflow_methods};
use temporalio_workflow::{WorkflowContext, WorkflowResult};

use crate::scheduler::{ActivityError, Scheduler};

#[workflow]
#[derive(Default)]
pub struct PushPlugin;

#[workflow_methods]
impl PushPlugin {
    #[run(name = "abide.PushPlugin")]
    pub async fn run(ctx: &mut WorkflowContext<Self>, id: PushId) -> WorkflowResult<()> {
        let scheduler = Scheduler::new(ctx);
        let push = async {
            if scheduler.run(PlanPush, id, "plan".into()).await? {
                scheduler.run(StagePush, id, "stage".into()).await?;
                scheduler.run(InstallPush, id, "install".into()).await?;
            }
            Ok::<_, ActivityError>(())
        };
        let pushed = push.await;
        let closed = scheduler.run(ClosePush, id, "close".into()).await;
        pushed.and(closed).map_err(|_| ApplicationFailure::non_retryable("the push was refused, or has failed").into())
    }
}

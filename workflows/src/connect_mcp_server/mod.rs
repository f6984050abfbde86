//! The workflow that connects an MCP server. It lists the server's tools, has them classified, and stores the result.

use abide_contract::{Classify, Discover, FinishConnect};
use abide_proto::{failure::Code, id::ConnectId};
use temporalio_common::error::ApplicationFailure;
use temporalio_macros::{workflow, workflow_methods};
use temporalio_workflow::{WorkflowContext, WorkflowResult, workflows::join_all};

use crate::scheduler::{ActivityError, Scheduler};

/// More batches at once would only reach the provider's rate limit.
const PARALLEL_BATCHES: usize = 8;

#[workflow]
#[derive(Default)]
pub struct ConnectMcpServer;

#[workflow_methods]
impl ConnectMcpServer {
    #[run(name = "abide.Connect")]
    pub async fn run(ctx: &mut WorkflowContext<Self>, id: ConnectId) -> WorkflowResult<()> {
        let scheduler = Scheduler::new(ctx);
        let failure = match scheduler.run(Discover, id, "discover".into()).await {
            Ok(batches) => {
                for group in (0..batches).collect::<Vec<_>>().chunks(PARALLEL_BATCHES) {
                    // If a batch fails, its tools have no verdict, so they need approval.
                    join_all(
                        group
                            .iter()
                            .map(|batch| scheduler.run(Classify, (id, *batch), format!("classify batch {batch}"))),
                    )
                    .await;
                }
                None
            }
            Err(ActivityError::Failed(code)) => Some(code),
            Err(ActivityError::Stopped) => Some(Code::Internal),
        };
        let concluded = scheduler.run(FinishConnect, (id, failure), "conclude".into()).await;
        match failure.or(concluded.err().map(|_| Code::Internal)) {
            None => Ok(()),
            Some(code) => Err(ApplicationFailure::non_retryable(code.to_string()).into()),
        }
    }
}

//! The workflow that sends one message through its channel. It outlives the run that wrote the message, and Temporal
//! times the retries.

use abide_contract::SendDelivery;
use abide_proto::id::DeliveryId;
use temporalio_common::error::ApplicationFailure;
use temporalio_macros::{workflow, workflow_methods};
use temporalio_workflow::{WorkflowContext, WorkflowResult};

use crate::scheduler::Scheduler;

#[workflow]
#[derive(Default)]
pub struct DeliverMessage;

#[workflow_methods]
impl DeliverMessage {
    #[run(name = "abide.Deliver")]
    pub async fn run(ctx: &mut WorkflowContext<Self>, id: DeliveryId) -> WorkflowResult<()> {
        let sent = Scheduler::new(ctx).run(SendDelivery, id, "send".into()).await;
        sent.map_err(|_| ApplicationFailure::non_retryable("the message cannot be read from the store").into())
    }
}

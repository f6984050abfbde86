//! Datastores and channels, as a run's tools. Their own rules decide what a call may do, and they act for the run's caller.

mod definitions;
mod discovery;
mod records;

use abide_contract::CallProgress;
use abide_dispatch::Call;
use abide_proto::attached::AttachedTool;
use abide_rules::plan::PlannedTool;
pub(crate) use discovery::discover;

use abide_activities::Result;
use abide_activities::Services;
use crate::channels::sending;
use abide_activities::context::RunContext;

/// None if the call has to be looked at again.
pub(crate) async fn call(
    services: &Services,
    context: &RunContext,
    call: &Call,
    tool: AttachedTool,
    planned: &PlannedTool,
) -> Result<Option<CallProgress>> {
    match tool {
        AttachedTool::SendChannelMessage => sending::call(services, context, call, planned).await,
        _ => records::call(&services.store, context, call, tool).await.map(|()| None),
    }
}

//! Datastores and channels, as a run's tools. Their own rules decide what a call may do, and they act for the run's caller.

mod definitions;
pub(crate) mod delivery;
mod discovery;
mod records;
pub(crate) mod sending;
mod templates;

use abide_proto::{attachment::Attachment, contract::CallProgress, plan::PlannedTool};
use abide_store::Call;
pub(crate) use discovery::discover;
pub(crate) use templates::Templates;

use crate::{Result, Services, context::RunContext};

/// None if the call has to be looked at again.
pub(crate) async fn call(
    services: &Services,
    context: &RunContext,
    call: &Call,
    tool: Attachment,
    planned: &PlannedTool,
) -> Result<Option<CallProgress>> {
    match tool {
        Attachment::SendChannelMessage => sending::call(services, context, call, planned).await,
        _ => records::call(&services.store, context, call, tool).await.map(|()| None),
    }
}

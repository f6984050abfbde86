//! The activity for one tool call.

use abide_dispatch::{Target, await_sender, dispatch};
use abide_mcp::Session;
use abide_proto::{contract::CallProgress, id::CallId, tool::model_facing_name};

use crate::{Result, Services, context::RunContext, host::Guest};

pub(crate) async fn run(services: &Services, id: CallId) -> Result<CallProgress> {
    let store = &services.store;
    // What an earlier attempt did is known from the store alone, on any worker.
    await_sender(store, id).await?;
    let call = store.call(id).await?;
    if call.settled {
        return Ok(CallProgress::Settled);
    }
    let context = services.contexts.get(id.run).await?;
    let tool = context.plan().await?.tool(&model_facing_name(&call.server, &call.tool));
    let tool = tool.expect("a call to a tool outside the plan is settled when it is stored");
    let guest = services.host.admit(id.run).await?;
    let target = McpTarget { guest: &guest, context: &context, server: &call.server };
    Ok(dispatch(store, id, &context.subject(tool), guest.tenure, &target).await?)
}

struct McpTarget<'a> {
    guest: &'a Guest,
    context: &'a RunContext,
    server: &'a str,
}

impl Target for McpTarget<'_> {
    type Link = Session;

    async fn connect(&self, fresh: bool) -> Result<Session, String> {
        self.guest.session(self.context, self.server, fresh).await
    }
}

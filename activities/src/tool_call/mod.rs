//! The activity for one tool call.


use std::{sync::Arc, time::Duration};

use abide_contract::CallProgress;
use abide_dispatch::{CallTarget, ConnectError, dispatch};
use abide_mcp::Session;
use abide_peers::PeerTool;
use abide_proto::{
    attached::AttachedTool,
    harness::HarnessPermission,
    id::CallId,
    tool::{ToolResult, model_facing_name},
};

use crate::Interruption;
use crate::Result;
use crate::Services;
use abide_tools::attached;
use abide_tools::builtin;
use crate::context::RunContext;
use crate::discovery::servers;
use crate::harness;
use crate::hosting::hosted_run::HostedRun;
use abide_tools::peers;

/// How often a call is judged anew because its tool or its login changed under it.
const MAX_JUDGEMENTS: usize = 4;

pub(crate) async fn run(services: &Arc<Services>, id: CallId, is_local: bool) -> Result<CallProgress> {
    let (store, _turn) = (&services.store, services.call_locks.take(id).await);
    for judgements in 0.. {
        // What an earlier attempt did is known from the store alone, on any worker.
        let call = store.call_when_not_sending(id).await?;
        if call.settled {
            break;
        }
        let context = services.contexts.get(id.run).await?;
        if let Some(pause) = call.pause {
            return Ok(CallProgress::Gated(pause));
        }
        let plan = context.plan().await?;
        if let Some((planned, tool)) =
            plan.tool(&call.tool).zip(call.tool.parse().ok()).filter(|_| call.server.is_empty())
        {
            match builtin::call(services, &context, &call, tool, planned).await? {
                Some(progress) => return Ok(progress),
                None => continue,
            }
        }
        if let Some((planned, tool)) = plan.tool(&call.tool).zip(AttachedTool::named(&call.server, &call.tool)) {
            match Box::pin(attached::call(services, &context, &call, tool, planned)).await? {
                Some(progress) => return Ok(progress),
                None => continue,
            }
        }
        if let Some((planned, tool)) = plan.tool(&call.tool).zip(PeerTool::named(&call.server, &call.tool)) {
            return Box::pin(peers::call(services, &context, &call, tool, planned)).await;
        }
        if let Some((planned, _)) = plan.tool(&call.tool).zip(HarnessPermission::named(&call.server, &call.tool)) {
            return Box::pin(harness::grant_permission(store, &context, &call, planned)).await;
        }
        if call.server.is_empty() {
            store.settle(id, &own_tools::run(services, &context, &call).await?).await?;
            break;
        }
        servers::check_posture(services, &context.run_spec.servers[&call.server])?;
        let why = match plan.tool(&model_facing_name(&call.server, &call.tool)) {
            None => "the server no longer has this tool.",
            Some(_) if judgements >= MAX_JUDGEMENTS => "the server keeps changing this tool.",
            Some(tool) if is_local && !tool.is_repeatable() => {
                return Err(Interruption::Retry { label: "NOW_A_WRITE", after: Duration::ZERO });
            }
            Some(tool) => {
                let guest = services.admit(&context).await?;
                let target = McpTarget { services, guest: &guest, context: &context, server: &call.server };
                let subject = context.call_context(tool).await?;
                let sending = Box::pin(dispatch(store, id, &subject, guest.epoch, &target));
                let Some(progress) = crate::file_review::as_agent_activity(services, &context, id, sending).await??
                else {
                    continue;
                };
                // A call can bring new tools about, which the model's next turn should have.
                guest.heed_news(services, &context, &call.server).await;
                return Ok(progress);
            }
        };
        store.settle(id, &ToolResult::not_run(why)).await?;
    }
    Ok(CallProgress::Settled)
}

pub(crate) struct McpTarget<'a> {
    pub services: &'a Arc<Services>,
    pub guest: &'a HostedRun,
    pub context: &'a Arc<RunContext>,
    pub server: &'a str,
}

impl CallTarget for McpTarget<'_> {
    type Link = Session;

    async fn connect(&self, fresh: bool) -> Result<Session, ConnectError> {
        self.guest.session(self.services, self.context, self.server, fresh).await
    }
}

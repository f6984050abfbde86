//! A call of an MCP server's tool.
//!
//! 1. The run is admitted to this worker, which holds its sessions.
//! 2. Dispatch applies the gate and connects. It sends only if the live definition and the login are those that it judged.
//! 3. The plan is revised where the server's tools have changed.
//!
//! If dispatch sent nothing because the tool or the login had changed, the next round judges the call by the new plan.

use std::{sync::Arc, time::Duration};

use abide_dispatch::{Call, DispatchOutcome, dispatch};
use abide_proto::tool::ToolResult;
use abide_rules::plan::PlannedTool;

use super::CallAttempt;
use crate::{
    Interruption, Result, Services,
    context::RunContext,
    discovery::{run_server::RunServer, servers},
    file_review::as_agent_activity,
    unless_stopped,
};

/// How often a call is judged, if its tool or its login keeps changing.
const MAX_JUDGEMENTS: usize = 4;

/// `planned` is None if the server has dropped the tool.
pub(super) async fn call(
    services: &Arc<Services>,
    context: &Arc<RunContext>,
    call: &Call,
    planned: Option<&PlannedTool>,
    attempt: CallAttempt,
) -> Result<DispatchOutcome> {
    let store = &services.store;
    let refuse = async |why: &str| -> Result<DispatchOutcome> {
        store.settle(call.id, &ToolResult::not_run(why)).await?;
        Ok(DispatchOutcome::JudgeAgain)
    };
    servers::check_stdio_allowed(services, &context.run_spec.servers[&call.server])?;
    let Some(tool) = planned else { return refuse("the server no longer has this tool.").await };
    if attempt.earlier_rounds >= MAX_JUDGEMENTS {
        return refuse("the server keeps changing this tool.").await;
    }
    if attempt.is_local && !tool.is_repeatable() {
        return Err(Interruption::Retry { label: "NOW_A_WRITE", after: Duration::ZERO });
    }

    let hosted_run = services.host_run(context).await?;
    let server = RunServer { services, context, hosted_run: &hosted_run, slug: &call.server };
    let call_context = context.call_context(tool).await?;
    let sending = Box::pin(dispatch(store, call.id, &call_context, hosted_run.epoch, &server));
    if let DispatchOutcome::Progress(progress) = as_agent_activity(services, context, call.id, sending).await?? {
        // The revision may need a model call, which must not hold up a run that is told to stop.
        tokio::select! {
            () = server.update_plan_after_call() => {}
            () = store.stopped(context.run) => {}
        }
        return Ok(DispatchOutcome::Progress(progress));
    }
    match unless_stopped(store, context.run, server.update_plan()).await {
        Ok(()) => Ok(DispatchOutcome::JudgeAgain),
        Err(Interruption::Failed(_)) => {
            refuse("the server's tools have changed, and that could not be recorded.").await
        }
        Err(interruption) => Err(interruption),
    }
}

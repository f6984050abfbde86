//! The built-in tools. They go through dispatch like a server's: the same gate, and for writes the same ledger.

mod definitions;
mod delegation;
mod perform;
pub(crate) mod skills;
mod web;

use abide_contract::CallProgress;
use abide_dispatch::{Call, CallTarget, ConnectError, Delivery, Ticket, ToolConnection, dispatch};
use abide_documents::{
    OnUnknownOutcome,
    builtin::{Builtin, access::AccessRequest},
};
use abide_proto::{
    id::{CallId, Digest},
    run::CallOutcome,
    tool::{ToolDefinition, ToolResult},
};
use abide_rules::plan::PlannedTool;
use abide_workspace::{Error, WorkspaceHandle};
pub(crate) use definitions::plan;
pub(crate) use perform::describe_state;
pub(crate) use unconfined::{allows_whole_network, ask_where_unconfined};

use abide_activities::Result;
use abide_activities::Services;
use abide_activities::context::RunContext;
use abide_activities::unless_stopped;

/// None if the call has to be looked at again.
pub(crate) async fn call(
    services: &Services,
    context: &RunContext,
    call: &Call,
    tool: Builtin,
    planned: &PlannedTool,
) -> Result<Option<CallProgress>> {
    if tool == Builtin::Task {
        return delegation::call(services, context, call, planned).await;
    }
    let (store, guest) = (&services.store, services.admit(context).await?);
    let workspace = match context.run_spec.inputs.entries {
        Some(_) => Some(unless_stopped(store, context.run, services.workspace(context, false)).await?),
        None => None,
    };
    // The run may have moved to another system since it was planned.
    let mut unconfined = None;
    if tool == Builtin::Execute
        && let Some(gap) = services.executor_of(context).confinement_gap().await
    {
        unconfined =
            Some(PlannedTool { definition: planned.definition.clone(), ..plan(tool, &context.run_spec, Some(&gap)) });
    }
    let planned = unconfined.as_ref().unwrap_or(planned);
    let subject = context.call_context(planned).await?;
    let desk = Desk {
        services,
        context,
        workspace: workspace.as_ref(),
        id: call.id,
        tool,
        planned,
        authority: &subject.authority,
        was_put_to_a_person: call.approval.is_some(),
    };
    if call.unknown_outcome.is_some() && desk.account_for_loss().await? {
        return Ok(None);
    }
    Ok(dispatch(store, call.id, &subject, guest.epoch, &desk).await?)
}

/// What one call of a built-in tool works with.
#[derive(Clone, Copy)]
struct Desk<'a> {
    services: &'a Services,
    context: &'a RunContext,
    workspace: Option<&'a WorkspaceHandle>,
    id: CallId,
    tool: Builtin,
    planned: &'a PlannedTool,
    authority: &'a Digest,
    was_put_to_a_person: bool,
}

impl Desk<'_> {
    /// For a write whose worker stopped. A file shows whether it was written. True if the call has its result now.
    async fn account_for_loss(&self) -> Result<bool> {
        let (store, Some(workspace)) = (&self.services.store, self.workspace) else { return Ok(false) };
        let tells_model =
            self.context.run_spec.agent.spec.execution_config.on_unknown_outcome == OnUnknownOutcome::TellModel;
        match self.tool {
            Builtin::Execute if tells_model => {
                let Ok(sighting) =
                    workspace.wait_for_command(self.id.run, Some(self.command_id()), 0, Default::default()).await
                else {
                    return Ok(false);
                };
                let result = perform::report(sighting);
                match result.outcome {
                    CallOutcome::Unknown => drop(store.settle(self.id, &result).await?),
                    _ => store.confirm(self.id, &result).await?,
                }
            }
            Builtin::Execute | Builtin::CommandInput => return Ok(false),
            _ if workspace.took_effect(self.id).await? => {
                store.confirm(self.id, &ToolResult::text(CallOutcome::Ok, "This was done.")).await?;
            }
            _ => store.resolve(self.id, false, "its workspace").await?,
        }
        Ok(true)
    }

    /// What a command gets beyond its confinement. Its arguments have passed the gate.
    fn granted_access(&self, arguments: &serde_json::Value) -> Result<AccessRequest, Error> {
        let mut granted = AccessRequest::in_arguments(arguments);
        let names_paths = !granted.read_paths.is_empty() || !granted.write_paths.is_empty();
        if names_paths && !self.services.has_folders() {
            return Err(Error::Refused(
                "The command was not run: a worker in cloud mode, or with sandboxes in containers, grants no paths."
                    .into(),
            ));
        }
        // A run that version 0.1 planned cannot ask for the network. An approval included it then, and still does.
        if self.planned.definition.input_schema["properties"]["network"].is_null() {
            granted.network = self.was_put_to_a_person || self.context.run_spec.approve_all;
        }
        Ok(granted)
    }

    fn command_id(&self) -> String {
        self.id.operation().to_string()[..8].to_owned()
    }
}

impl CallTarget for Desk<'_> {
    type Link = Self;

    async fn connect(&self, _: bool) -> Result<Self, ConnectError> {
        Ok(*self)
    }
}

impl ToolConnection for Desk<'_> {
    fn definition(&self, _: &str) -> Option<ToolDefinition> {
        Some(self.planned.definition.clone())
    }

    fn authority(&self) -> &Digest {
        self.authority
    }

    async fn send(&self, ticket: Ticket<'_>, give_up: impl Future<Output = ()> + Send) -> Delivery {
        // A write is seen through. A command ends by itself when its run is stopped.
        let outcome = tokio::select! {
            outcome = self.perform(&ticket) => outcome,
            () = give_up, if !self.tool.writes() => return Delivery::Lost("the run was stopped".into()),
        };
        let mut result = match outcome {
            Ok(Delivery::Answered(result)) => result,
            Ok(other) => return other,
            Err(Error::Store(error)) => return Delivery::Lost(error.to_string()),
            Err(error) => ToolResult::text(CallOutcome::Error, error.to_string()),
        };
        self.context.mask.parts(&mut result.parts);
        Delivery::Answered(result)
    }
}

//! Treats a harness's requests for permission as calls of built-in tools. These tools do nothing except pass the
//! approval gate.

use abide_contract::CallProgress;
use abide_dispatch::{Call, admit};
use abide_documents::builtin::{Builtin, BuiltinGate};
use abide_proto::{
    harness::HarnessPermission,
    run::CallOutcome,
    tool::{ToolDefinition, ToolResult},
};
use abide_rules::plan::{PlannedTool, RunSpec};
use abide_store::Store;
use serde_json::json;
use strum::VariantArray;

use crate::{Result, context::RunContext};

/// Returns one tool for each kind of permission. In plan mode, the kinds that change something are left out, and so are
/// refused. `gap` says what confinement cannot do on this machine.
pub(crate) fn permission_tools(run_spec: &RunSpec, gap: Option<&str>) -> Vec<PlannedTool> {
    let is_offered = |permission: &&HarnessPermission| {
        run_spec.harness().is_some()
            && (!run_spec.inputs.reads_only || matches!(permission, HarnessPermission::Read | HarnessPermission::Other))
    };
    let planned = |permission: &HarnessPermission| {
        let gate = match permission {
            HarnessPermission::Execute => Builtin::Execute.gate(&run_spec.workspace()),
            HarnessPermission::Fetch => Builtin::WebFetch.gate(&run_spec.workspace()),
            HarnessPermission::Read | HarnessPermission::Edit | HarnessPermission::Other => BuiltinGate::All,
        };
        let caveat = match gap {
            Some(gap) if *permission == HarnessPermission::Execute => format!(" ({gap})"),
            _ => String::new(),
        };
        let definition = ToolDefinition {
            name: permission.to_string(),
            input_schema: json!({"type": "object"}),
            built_in: true,
            ..Default::default()
        };
        let rules = run_spec.agent.spec.tool_approval_overrides.iter().filter(|rule| rule.tool_name == definition.name);
        let mut planned = PlannedTool {
            gate: Some((gate, format!("The harness asks: {{{{args.title}}}}{caveat}"))),
            overrides: rules.cloned().collect(),
            ..PlannedTool::new("", &Default::default(), definition, &Default::default())
        };
        if gap.is_some() && *permission == HarnessPermission::Execute {
            abide_rules::unconfined::ask_where_unconfined(&mut planned, run_spec);
        }
        planned
    };
    HarnessPermission::VARIANTS.iter().filter(is_offered).map(planned).collect()
}

/// Whether the document lets any command of the harness run without approval.
pub(super) fn allows_unapproved_commands(run_spec: &RunSpec) -> bool {
    let tool_name = HarnessPermission::Execute.to_string();
    let overrides = &run_spec.agent.spec.tool_approval_overrides;
    !run_spec.workspace().allowed_commands.is_empty()
        || overrides.iter().any(|rule| rule.tool_name == tool_name && !rule.requires_approval)
}

/// Grants a permission once its call has passed the approval gate.
pub(crate) async fn grant_permission(
    store: &Store,
    context: &RunContext,
    call: &Call,
    planned: &PlannedTool,
) -> Result<CallProgress> {
    if let Some(held) = admit(store, &context.call_context(planned).await?, call).await? {
        return Ok(held);
    }
    // The result names the step. Otherwise, running the same tests after each edit would be detected as a loop.
    store
        .settle(call.id, &ToolResult::text(CallOutcome::Ok, format!("Allowed in step {}, once.", call.id.step)))
        .await?;
    Ok(CallProgress::Settled)
}

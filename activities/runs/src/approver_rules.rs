//! Finds the rules for approvers that apply to a call which waits already: after an edit, or after a rule was added.
//!
//! This keeps what people see up to date. The gate applies the same rules again before anything is sent.

use abide_dispatch::{Evaluator, evaluate_rules};
use abide_documents::{Kind, McpServerSpec};
use abide_proto::{
    run::Approval,
    tool::{ToolDefinition, model_facing_name},
};
use abide_rules::{
    approval::{EditedCall, gate::edited_call, tally::rules_of},
    plan::PlannedTool,
};
use serde_json::Value;

use crate::{Result, Runs};

impl Runs {
    /// Holds the calls that wait against the rules of a document that has just been stored.
    ///
    /// A failure is only logged, since the rules hold whether or not this succeeds.
    pub async fn apply_rules_to_waiting_calls(&self, evaluator: &dyn Evaluator, org: &str, kind: Kind, slug: &str) {
        if matches!(kind, Kind::McpServer | Kind::Toolset)
            && let Err(error) = self.add_rules_of_server(evaluator, org, slug).await
        {
            tracing::warn!(%error, "cannot show new rules for approvers on the calls that wait");
        }
    }

    async fn add_rules_of_server(&self, evaluator: &dyn Evaluator, org: &str, server: &str) -> Result<()> {
        if self.store.approver_pins(org, server).await?.is_empty() {
            return Ok(());
        }
        for id in self.store.open_approvals_of_server(org, server).await? {
            let approval = self.store.find_approval(org, &id).await?;
            self.add_todays_rules(evaluator, org, &approval).await?;
        }
        Ok(())
    }

    pub(crate) async fn add_todays_rules(
        &self,
        evaluator: &dyn Evaluator,
        org: &str,
        approval: &Approval,
    ) -> Result<()> {
        let todays_pins = self.store.approver_pins(org, &approval.server).await?;
        let tool = bare_tool(approval, &McpServerSpec::default());
        let tool = tool.with_pins(&todays_pins);
        let rules = rules_of(&evaluate_rules(evaluator, &tool, &approval.arguments).await.tool.pins);
        if !rules.is_empty() {
            self.store.add_approver_rules(approval, &rules).await?;
        }
        Ok(())
    }

    /// Returns the tool of an agent's call. A workflow's plan has no tools.
    pub(crate) async fn planned_tool(&self, approval: &Approval) -> Result<Option<PlannedTool>> {
        let Some(version) = self.store.plan_version(approval.run).await? else { return Ok(None) };
        let plan = self.store.plan(&version).await?;
        Ok(plan.tool(&model_facing_name(&approval.server, &approval.tool)).cloned())
    }

    /// Holds edited arguments against the rules that the run froze, and against today's.
    pub(crate) async fn assess_edit(
        &self,
        evaluator: &dyn Evaluator,
        org: &str,
        approval: &Approval,
        planned: Option<PlannedTool>,
        arguments: &Value,
    ) -> Result<EditedCall> {
        let tool = match planned {
            Some(tool) => tool,
            None => match self.store.run_spec(approval.run).await?.servers.get(&approval.server) {
                Some(server) => bare_tool(approval, &server.spec),
                None => return Ok(EditedCall::default()),
            },
        };
        let tool = tool.with_pins(&self.store.approver_pins(org, &approval.server).await?);
        let evaluated = evaluate_rules(evaluator, &tool, arguments).await;
        Ok(edited_call(&evaluated.tool, evaluated.failure.as_deref(), arguments, &approval.message))
    }
}

/// Returns a tool that has only its name and its server's rules.
fn bare_tool(approval: &Approval, server: &McpServerSpec) -> PlannedTool {
    let definition = ToolDefinition { name: approval.tool.clone(), ..ToolDefinition::default() };
    PlannedTool::new(&approval.server, server, definition, &Default::default())
}

//! Stores a person's decision on a tool call that waits for approval.

use abide_dispatch::Evaluator;
use abide_proto::{
    actor::Actor,
    run::{Approval, Decision},
    tool::model_facing_name,
};
use abide_rules::{approval::ApprovalDecision, plan::PlannedTool, tool_kind::ToolKind};
use serde_json::Value;

use crate::{
    Error, Result, Runs,
    limits::{checked_comment, parse_object},
};

pub struct DecisionRequest {
    decision: Decision,
    /// Whether it also approves all calls like this one, for the rest of the run.
    is_blanket_approval: bool,
    /// The arguments to use in place of the model's.
    arguments_json: Option<String>,
    comment: Option<String>,
}

impl DecisionRequest {
    pub fn new(
        decision: Decision,
        is_blanket_approval: bool,
        arguments_json: Option<String>,
        comment: Option<String>,
    ) -> Result<Self> {
        if decision != Decision::Approved && (is_blanket_approval || arguments_json.is_some()) {
            return Err(Error::invalid("only an approval can edit the arguments, or be for all calls"));
        }
        Ok(Self { decision, is_blanket_approval, arguments_json, comment: checked_comment(comment)? })
    }

    /// Describes the decision for the audit log. The text holds no value.
    pub fn describe(&self, approval: &Approval) -> String {
        let tool = model_facing_name(&approval.server, &approval.tool);
        let mut text = format!("{} {tool} in run {}, approval {}", self.decision, approval.run, approval.id);
        if self.is_blanket_approval {
            text += ", and all like it";
        }
        if self.arguments_json.is_some() {
            text += ", with other arguments";
        }
        text
    }
}

impl Runs {
    /// Returns the approval as it is afterwards. If it has a pending `progress`, it still waits for others.
    ///
    /// The caller checks that a member of staff has the permission `approve`, and that an end user owns the run.
    pub async fn decide(
        &self,
        evaluator: &dyn Evaluator,
        org: &str,
        approval: Approval,
        request: DecisionRequest,
        by: &Actor,
    ) -> Result<Approval> {
        if by.end_user().is_some() && (request.is_blanket_approval || request.arguments_json.is_some()) {
            return Err(Error::denied("only staff can edit a call's arguments, or approve all calls"));
        }
        let mask = self.mask_of(approval.run).await?;
        let mut comment = request.comment;
        // A run without a mask has ended. A comment is then not stored, and only compared with the stored one.
        if let (Some(text), Some(mask)) = (&mut comment, &mask) {
            *text = mask.text(text);
        }
        let arguments =
            request.arguments_json.map(|json| parse_object("the arguments", &json)).transpose()?.map(Value::Object);
        let mut edit = None;
        if let Some((arguments, mask)) = arguments.as_ref().zip(mask) {
            if let Some(label) = mask.label_in(&mask.text(&arguments.to_string())) {
                return Err(Error::invalid(format!("the arguments hold {label}, and would be stored in the clear")));
            }
            let tool = self.planned_tool(&approval).await?;
            check_edit(evaluator, &approval, tool.as_ref(), arguments).await?;
            edit = Some(self.assess_edit(evaluator, org, &approval, tool, arguments).await?);
        }
        self.add_todays_rules(evaluator, org, &approval).await?;
        let decision = ApprovalDecision {
            decision: request.decision,
            by,
            comment: comment.as_deref(),
            arguments: arguments.as_ref(),
            edit: edit.as_ref(),
            grants_blanket_approval: request.is_blanket_approval,
        };
        let current = Box::pin(self.store.decide(&approval, decision)).await?;
        Ok(self.store.find_approval(org, &current.to_string()).await?)
    }
}

async fn check_edit(
    evaluator: &dyn Evaluator,
    approval: &Approval,
    tool: Option<&PlannedTool>,
    arguments: &Value,
) -> Result<()> {
    let kind = ToolKind::of(&approval.server, &approval.tool);
    if matches!(kind, ToolKind::HarnessPermission(_)) && *arguments != approval.arguments {
        let why = "a harness runs its own tool only as it has asked to; reject it, and say with `-m` what you want";
        return Err(Error::refused(why));
    }
    let Some(tool) = tool else { return Ok(()) };
    match evaluator.violations(&tool.definition.input_schema, arguments, "arguments").await {
        Some(why) => {
            Err(Error::invalid(format!("the edit does not match the tool's schema, so nothing was decided. {why}")))
        }
        None => Ok(()),
    }
}

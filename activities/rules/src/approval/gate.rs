//! Decides whether one call may run now, and otherwise words what a person or the model is told.

use abide_dsl::approver_rule::ApproverRule;
use abide_proto::{
    id::Digest,
    run::{CallOutcome, Decision, PolicySource},
    tool::ToolResult,
    wording::tool_name,
};
use serde_json::{Value, json};

use super::{
    ApprovalRequest, EditedCall, PriorApprovals, StoredApproval,
    policy::{PolicyDecision, PolicyInputs, apply_policy, fill, overrules},
    tally::{require_staff, rules_of},
};
use crate::{
    plan::PlannedTool,
    repeats::{LaterCall, RepeatRisk, UnknownOperation, may_repeat},
    tool_kind::ToolKind,
};

const UNATTENDED: &str = "This call needs a person's approval, and this run is unattended, so it was skipped. Do not try \
                          to work around that: go on without it, and say what was left undone.";

/// These begin the warnings at the end of an approval's message that do not depend on the arguments.
const DRIFT_WARNING: &str = " (this tool is not as it was when the run began: ";
const REPEAT_WARNING: &str = " (an earlier call of ";

/// This text precedes a person's reason, in the result of a call that they have declined.
pub const COMMENT_PREFIX: &str = " They said: ";

pub enum GateDecision {
    /// The call needs no approval.
    Free(PolicySource),
    /// The call waits for an approval.
    Gated(ApprovalRequest),
    /// The call needs an approval, and nobody is there to ask.
    Skipped(PolicySource, ToolResult),
    /// The call cannot run, so the policy was not applied.
    Refused(ToolResult),
}

/// Everything that the decision on one call depends on.
#[derive(Clone, Copy)]
pub struct GateInputs<'a> {
    /// The tool, with the conditions of its rules evaluated for these arguments.
    pub tool: &'a PlannedTool,
    /// Why a condition could not be evaluated.
    pub condition_failure: Option<&'a str>,
    pub arguments: &'a Value,
    /// The digest of the tool's definition.
    pub definition: &'a Digest,
    /// A digest of where the call goes.
    pub destination: &'a Digest,
    /// A digest of whose credentials it carries.
    pub authority: &'a Digest,
    pub approve_all: bool,
    pub unattended: bool,
    pub prior_approvals: &'a PriorApprovals,
    /// The earlier writes by tools of this name whose outcome the model does not know, oldest first.
    pub unknown_writes: &'a [UnknownOperation],
}

pub fn decide(inputs: GateInputs<'_>) -> GateDecision {
    let GateInputs { tool, arguments, destination, approve_all, .. } = inputs;
    let name = &tool.definition.name;
    let later = LaterCall { tool, arguments, destination, approve_all };
    let repeated: Vec<_> = inputs.unknown_writes.iter().filter(|earlier| may_repeat(&later, earlier)).collect();
    // No attached tool waits for a person, so a call that may be a repeat is refused.
    if let Some(earlier) = repeated.last()
        && matches!(tool.kind(), ToolKind::Attached(_))
    {
        let why = format!("it may repeat operation {}, which got no answer and may have taken effect.", earlier.id);
        return GateDecision::Refused(ToolResult::not_run(why));
    }

    let change_shown_at = inputs.prior_approvals.change_shown_at();
    let blanket_approval_at = inputs.prior_approvals.blanket_approval_at;
    let unseen_change = if change_shown_at.is_none() { tool.drift.as_ref() } else { None };
    let circumstances = PolicyInputs {
        // A blanket approval from before a change does not cover the changed tool.
        has_blanket_approval: blanket_approval_at.is_some()
            && (tool.drift.is_none() || blanket_approval_at >= change_shown_at),
        drifted: unseen_change.is_some(),
        approve_all,
        unknown_outcome: !repeated.is_empty(),
    };
    let PolicyDecision { source, gated, template } = apply_policy(tool, Some(arguments), circumstances);
    if !gated {
        return GateDecision::Free(source);
    }
    if inputs.unattended {
        return GateDecision::Skipped(source, ToolResult::text(CallOutcome::Skipped, UNATTENDED));
    }

    let mut message = question(&template, name, arguments, inputs.condition_failure);
    if let Some(difference) = unseen_change {
        message += &format!("{DRIFT_WARNING}{difference})");
    }
    if let Some(earlier) = repeated.last() {
        message += &repeat_warning(tool, earlier);
    }
    let binding = Digest::of_json(&json!({
        "definition": inputs.definition,
        "destination": destination,
        "authority": inputs.authority,
        // A person who approved before an outcome turned out unknown has not considered it.
        "unknown": repeated.iter().map(|operation| operation.id).collect::<Vec<_>>(),
    }));
    let rules = approver_rules(&inputs, circumstances);
    GateDecision::Gated(ApprovalRequest { source, message, fingerprint: inputs.definition.clone(), binding, rules })
}

fn question(template: &str, tool: &str, arguments: &Value, condition_failure: Option<&str>) -> String {
    let filled = fill(template, tool, arguments);
    match condition_failure {
        Some(failure) => format!("{filled} ({failure})"),
        None => filled,
    }
}

/// An end user's confirmation takes the place of what a tool needs by default. Staff still approve where a document asks
/// for that too, where a condition has failed, and where there is a warning to weigh.
fn approver_rules(inputs: &GateInputs<'_>, circumstances: PolicyInputs) -> Vec<ApproverRule> {
    let mut rules = rules_of(&inputs.tool.pins);
    if rules.is_empty() {
        return rules;
    }
    let mut without_rules = inputs.tool.clone();
    without_rules.pins.retain(|pin| !pin.rule.is_set());
    let otherwise = apply_policy(&without_rules, Some(inputs.arguments), circumstances);
    if inputs.condition_failure.is_some() || (otherwise.gated && overrules(otherwise.source, PolicySource::Workflow)) {
        require_staff(&mut rules);
    }
    rules
}

/// `tool` has its conditions evaluated for the new arguments. `asked` is the message that went with the old ones.
pub fn edited_call(tool: &PlannedTool, condition_failure: Option<&str>, arguments: &Value, asked: &str) -> EditedCall {
    let mut rules = rules_of(&tool.pins);
    // Only staff can edit, so the editor meets the rule that this may add.
    require_staff(&mut rules);
    let template = apply_policy(tool, Some(arguments), PolicyInputs::default()).template;
    let mut message = question(&template, &tool.definition.name, arguments, condition_failure);
    if let Some(start) = asked.find(DRIFT_WARNING).or(asked.find(REPEAT_WARNING)) {
        message += &asked[start..];
    }
    EditedCall { rules, message }
}

fn repeat_warning(tool: &PlannedTool, earlier: &UnknownOperation) -> String {
    let doubt = match earlier.doubt {
        RepeatRisk::Unresolved => "got no answer and may have taken effect",
        RepeatRisk::TookEffect => "may have been the same write and took effect",
        RepeatRisk::InFlight => "may be the same write and is being sent by another run",
        RepeatRisk::Erased => "had the same arguments and may have taken effect, in a run that was erased",
    };
    let earlier_tool = if earlier.server == tool.server {
        "this tool".into()
    } else {
        tool_name(&earlier.server, &tool.definition.name)
    };
    format!("{REPEAT_WARNING}{earlier_tool}, operation {}, {doubt})", earlier.id)
}

/// The result of a call that a person has declined, or that nobody approved in time.
pub fn declined_result(approval: &StoredApproval) -> Option<ToolResult> {
    let (outcome, text) = match approval.decision? {
        Decision::Rejected => {
            (CallOutcome::Rejected, "A person rejected this call, so it was not run. Do not try to work around that.")
        }
        Decision::Skipped if approval.timed_out => (
            CallOutcome::Skipped,
            "Nobody approved this call in time, so it was not run. Do not try to work around that.",
        ),
        Decision::Skipped => (CallOutcome::Skipped, "A person skipped this call, so it was not run. Go on without it."),
        Decision::Approved | Decision::Withdrawn => return None,
    };
    let comment = approval.comment.as_ref().map(|comment| format!("{COMMENT_PREFIX}{comment}")).unwrap_or_default();
    Some(ToolResult::text(outcome, format!("{text}{comment}")))
}

#[cfg(test)]
mod tests {
    use abide_proto::{catalog::Verdict, message::text_of, tool::ToolDefinition};
    use uuid::Uuid;

    use super::*;

    /// A call of a tool that has no verdict, and so needs approval.
    struct Case {
        tool: PlannedTool,
        unattended: bool,
        prior_approvals: PriorApprovals,
        unknown_writes: Vec<UnknownOperation>,
    }

    fn digest() -> Digest {
        Digest::of_bytes(b"")
    }

    impl Case {
        fn new() -> Self {
            let definition = ToolDefinition { name: "charge".into(), ..Default::default() };
            let tool = PlannedTool::new("shop", &Default::default(), definition, &Default::default());
            Self { tool, unattended: false, prior_approvals: PriorApprovals::default(), unknown_writes: Vec::new() }
        }

        fn decide(&self) -> GateDecision {
            decide(GateInputs {
                tool: &self.tool,
                condition_failure: None,
                arguments: &json!({"order": 7}),
                definition: &digest(),
                destination: &digest(),
                authority: &digest(),
                approve_all: false,
                unattended: self.unattended,
                prior_approvals: &self.prior_approvals,
                unknown_writes: &self.unknown_writes,
            })
        }

        #[track_caller]
        fn gating(&self) -> ApprovalRequest {
            let GateDecision::Gated(gating) = self.decide() else { panic!("the call is not gated") };
            gating
        }
    }

    fn approval(gating: &ApprovalRequest, decision: Decision) -> StoredApproval {
        StoredApproval {
            id: Uuid::nil().into(),
            arguments: digest(),
            binding: gating.binding.clone(),
            decision: Some(decision),
            comment: None,
            timed_out: false,
            rules: gating.rules.clone(),
        }
    }

    #[test]
    fn an_unattended_run_skips_only_what_is_gated() {
        let mut case = Case { unattended: true, ..Case::new() };
        let GateDecision::Skipped(_, result) = case.decide() else { panic!("the call is not skipped") };
        assert_eq!(result.outcome, CallOutcome::Skipped);
        assert!(text_of(&result.parts).contains("Do not try to work around"));

        case.tool.verdict = Some(Verdict::Cleared);
        assert!(matches!(case.decide(), GateDecision::Free(PolicySource::Classifier)));
    }

    #[test]
    fn a_blanket_approval_from_before_a_change_does_not_cover_the_changed_tool() {
        let mut case = Case::new();
        case.prior_approvals.blanket_approval_at = Some(10);
        assert!(matches!(case.decide(), GateDecision::Free(PolicySource::BlanketApproval)));

        case.tool.drift = Some("its description changed".into());
        assert_eq!(case.gating().source, PolicySource::Drift);
        assert!(case.gating().message.contains("its description changed"));

        case.prior_approvals.first_asked_at.push((PolicySource::Drift, 20));
        assert_eq!(case.gating().source, PolicySource::Unclassified);

        case.prior_approvals.blanket_approval_at = Some(30);
        assert!(matches!(case.decide(), GateDecision::Free(PolicySource::BlanketApproval)));
    }

    #[test]
    fn an_approval_from_before_an_unknown_outcome_does_not_count() {
        let mut case = Case::new();
        let approved = approval(&case.gating(), Decision::Approved);
        assert!(approved.approves(&case.gating()));

        case.unknown_writes.push(UnknownOperation {
            id: Uuid::nil().into(),
            server: "shop".into(),
            destination: digest(),
            arguments: json!({"order": 7}),
            doubt: RepeatRisk::Unresolved,
        });
        let gating = case.gating();
        assert_eq!(gating.source, PolicySource::UnknownOutcome);
        assert!(!approved.approves(&gating) && !approved.asks(&gating));
    }

    fn pins(pins: Value) -> Vec<abide_documents::ToolPin> {
        serde_json::from_value(pins).unwrap()
    }

    #[test]
    fn an_approval_from_before_a_rule_does_not_count_and_an_unattended_run_skips_the_call() {
        let mut case = Case::new();
        let approved = approval(&case.gating(), Decision::Approved);
        case.tool.pins = pins(json!([{"tool_name": "charge", "quorum": 2}]));
        assert!(!approved.approves(&case.gating()) && !approved.asks(&case.gating()));
        assert!(approval(&case.gating(), Decision::Approved).approves(&case.gating()));

        case.unattended = true;
        assert!(matches!(case.decide(), GateDecision::Skipped(PolicySource::Approvers, _)));
    }

    #[test]
    fn an_end_user_confirms_alone_only_if_nothing_else_asks_for_staff() {
        let confirmed = || {
            let mut case = Case::new();
            case.tool.pins = pins(json!([{"tool_name": "charge", "confirmed_by_end_user": true}]));
            case
        };
        assert_eq!(confirmed().gating().rules.len(), 1);

        let mut pinned = confirmed();
        pinned.tool.pins.extend(pins(json!([{"tool_name": "charge"}])));
        let mut drifted = confirmed();
        drifted.tool.drift = Some("it is new".into());
        for case in [pinned, drifted] {
            assert_eq!(case.gating().rules[1], ApproverRule::default());
        }
    }

    #[test]
    fn the_question_about_an_edit_has_the_new_arguments_and_the_old_warnings() {
        let mut case = Case::new();
        case.tool.pins = pins(json!([{"tool_name": "charge", "message": "Charge {{args.order}}", "quorum": 2}]));
        case.tool.drift = Some("it is new".into());
        let asked = case.gating().message;
        let edit = edited_call(&case.tool, None, &json!({"order": 8}), &asked);
        assert!(asked.contains("it is new"));
        assert_eq!((edit.message, edit.rules), (asked.replace('7', "8"), case.gating().rules));
    }

    #[test]
    fn the_model_is_told_why_a_call_was_declined() {
        let gating = Case::new().gating();
        let text = |approval: StoredApproval| declined_result(&approval).map(|result| text_of(&result.parts));
        let rejected = StoredApproval { comment: Some("too much".into()), ..approval(&gating, Decision::Rejected) };
        assert!(text(rejected).unwrap().ends_with("They said: too much"));
        let expired = StoredApproval { timed_out: true, ..approval(&gating, Decision::Skipped) };
        assert!(text(expired).unwrap().starts_with("Nobody approved this call in time"));
        assert_eq!(text(approval(&gating, Decision::Approved)), None);
        assert_eq!(text(approval(&gating, Decision::Withdrawn)), None);
    }
}

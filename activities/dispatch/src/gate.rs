//! Whether a call may go, and on whose word.

use abide_contract::CallProgress;
use abide_documents::builtin::lease_scope;
use abide_proto::{
    attached::AttachedTool,
    id::{ApprovalId, Digest},
    run::{CallOutcome, Decision},
    tool::ToolResult,
    wording::tool_name,
};
use abide_store::{Asked, Call, Doubt, GateDecision, Gating, Result};
use serde_json::{Value, json};

use crate::{
    CallContext, DispatchStore, evaluate_rules,
    policy::{Circumstances, Judgement, fill, judge},
    repeats::{LaterCall, may_repeat},
};

const UNATTENDED: &str = "This call needs a person's approval, and this run is unattended, so it was skipped. Do not try \
                          to work around that: go on without it, and say what was left undone.";

/// Stands before a person's reason, in the result of a call that they have declined.
pub const COMMENT: &str = " They said: ";

/// Proof that a call has passed the gate.
pub(crate) struct Permit<'a> {
    subject: &'a CallContext<'a>,
    call: &'a Call,
}

impl<'a> Permit<'a> {
    pub fn subject(&self) -> &'a CallContext<'a> {
        self.subject
    }

    pub fn call(&self) -> &'a Call {
        self.call
    }
}

pub(crate) enum Passage<'a> {
    Permitted(Permit<'a>),
    Waiting(ApprovalId),
    Declined(ToolResult),
    Settled,
}

/// What the policy says of a call right now: that it is free, or what to ask.
pub async fn assess(store: &impl DispatchStore, subject: &CallContext<'_>, arguments: &Value) -> Result<GateDecision> {
    let (tool, name) = (subject.tool, &subject.tool.definition.name);
    let definition = tool.definition.digest();
    let standing = store.standing(subject.run, lease_scope(&tool.server, name), &definition).await?;
    let mut unknown =
        if subject.authored { Vec::new() } else { store.unknown_operations(subject.session, name).await? };
    let later = LaterCall { tool, arguments, destination: &subject.destination, approve_all: subject.approve_all };
    unknown.retain(|earlier| may_repeat(&later, earlier));
    // No attached tool waits for a person, so a call that may be a repeat is refused.
    if let Some(earlier) = unknown.last()
        && AttachedTool::named(&tool.server, name).is_some()
    {
        let why = format!("it may repeat operation {}, which got no answer and may have taken effect.", earlier.id);
        return Ok(GateDecision::Refused(ToolResult::not_run(why)));
    }
    let drift = tool.drift.as_ref().filter(|_| standing.seen_at.is_none());
    let circumstances = Circumstances {
        // A lease from before a change does not cover the changed tool.
        leased: standing.leased_at.is_some() && (tool.drift.is_none() || standing.leased_at >= standing.seen_at),
        drifted: drift.is_some(),
        approve_all: subject.approve_all,
        unknown_outcome: !unknown.is_empty(),
    };
    let rules = evaluate_rules(&*subject.evaluator, tool, arguments).await;
    let Judgement { source, gated, template } = judge(&rules.tool, Some(arguments), circumstances);
    if !gated {
        return Ok(GateDecision::Free(source));
    }
    if subject.unattended {
        return Ok(GateDecision::Skipped(source, ToolResult::text(CallOutcome::Skipped, UNATTENDED)));
    }

    let mut message = fill(&template, name, arguments);
    if let Some(failure) = &rules.failure {
        message += &format!(" ({failure})");
    }
    if let Some(difference) = drift {
        message += &format!(" (this tool is not as it was when the run began: {difference})");
    }
    if let Some(operation) = unknown.last() {
        let doubt = match operation.doubt {
            Doubt::Unresolved => "got no answer and may have taken effect",
            Doubt::TookEffect => "may have been the same write and took effect",
            Doubt::InFlight => "may be the same write and is being sent by another run",
        };
        let earlier_tool =
            if operation.server == tool.server { "this tool".into() } else { tool_name(&operation.server, name) };
        message += &format!(" (an earlier call of {earlier_tool}, operation {}, {doubt})", operation.id);
    }
    let binding = Digest::of_json(&json!({
        "definition": definition,
        "destination": subject.destination,
        "authority": subject.authority,
        // Who approved before an outcome turned out unknown has not weighed it.
        "unknown": unknown.iter().map(|operation| operation.id).collect::<Vec<_>>(),
    }));
    Ok(GateDecision::Gated(Gating { source, message, fingerprint: definition, binding }))
}

/// Holds the policy against the stored decision. Nothing else can approve a call: no signal, and no argument.
pub(crate) async fn pass<'a>(
    store: &impl DispatchStore,
    subject: &'a CallContext<'a>,
    call: &'a Call,
) -> Result<Passage<'a>> {
    if call.settled {
        return Ok(Passage::Settled);
    }
    if let Some(result) = call.asked.as_ref().and_then(declined) {
        return Ok(Passage::Declined(result));
    }
    let schema = &subject.tool.definition.input_schema;
    if subject.tool.drift.is_some()
        && let Some(why) = subject.evaluator.violations(schema, &call.arguments, "arguments").await
    {
        let why = format!("the tool has changed, and the arguments do not match its new schema. {why}.");
        return Ok(Passage::Declined(ToolResult::not_run(why)));
    }
    let approved = |gating: &Gating| {
        call.asked
            .as_ref()
            .is_some_and(|asked| asked.decision == Some(Decision::Approved) && asked.binding == gating.binding)
    };
    Ok(match assess(store, subject, &call.arguments).await? {
        GateDecision::Gated(gating) if !approved(&gating) => {
            store.ask(call.id, &gating).await?.map_or(Passage::Settled, Passage::Waiting)
        }
        // Somebody has been asked, perhaps about an outcome that has turned out to be a duplicate's.
        GateDecision::Free(_) if let Some(open) = call.asked.as_ref().filter(|asked| asked.decision.is_none()) => {
            Passage::Waiting(open.id)
        }
        GateDecision::Gated(_) | GateDecision::Free(_) => Passage::Permitted(Permit { subject, call }),
        GateDecision::Skipped(_, result) | GateDecision::Refused(result) => Passage::Declined(result),
    })
}

/// The gate alone, for a call that sends nothing and is idempotent in the store. None if it may go.
pub async fn admit(store: &impl DispatchStore, subject: &CallContext<'_>, call: &Call) -> Result<Option<CallProgress>> {
    Ok(match pass(store, subject, call).await? {
        Passage::Permitted(_) => None,
        Passage::Waiting(approval) => Some(CallProgress::Gated(approval.into())),
        Passage::Declined(result) => store.settle(call.id, &result).await.map(|_| Some(CallProgress::Settled))?,
        Passage::Settled => Some(CallProgress::Settled),
    })
}

fn declined(asked: &Asked) -> Option<ToolResult> {
    let (outcome, text) = match asked.decision? {
        Decision::Rejected => {
            (CallOutcome::Rejected, "A person rejected this call, so it was not run. Do not try to work around that.")
        }
        Decision::Skipped if asked.timed_out => (
            CallOutcome::Skipped,
            "Nobody approved this call in time, so it was not run. Do not try to work around that.",
        ),
        Decision::Skipped => (CallOutcome::Skipped, "A person skipped this call, so it was not run. Go on without it."),
        Decision::Approved | Decision::Withdrawn => return None,
    };
    let comment = asked.comment.as_ref().map(|comment| format!("{COMMENT}{comment}")).unwrap_or_default();
    Some(ToolResult::text(outcome, format!("{text}{comment}")))
}

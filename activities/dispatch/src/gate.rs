//! Checks whether a call may be sent: it reads what the policy needs, applies it, and asks a person if necessary.

use abide_contract::CallProgress;
use abide_documents::builtin::blanket_approval_scope;
use abide_proto::{id::ApprovalId, store_error::StoreResult as Result, tool::ToolResult};
use abide_rules::approval::gate::{GateDecision, GateInputs, decide, declined_result};
use serde_json::Value;

use crate::{Call, CallContext, DispatchStore, evaluate_rules};

/// Proof that a call has passed the gate.
pub(crate) struct Permit<'a> {
    context: &'a CallContext<'a>,
    call: &'a Call,
}

impl<'a> Permit<'a> {
    pub fn context(&self) -> &'a CallContext<'a> {
        self.context
    }

    pub fn call(&self) -> &'a Call {
        self.call
    }
}

/// What the gate has done with a call.
pub(crate) enum GateOutcome<'a> {
    Permitted(Permit<'a>),
    Waiting(ApprovalId),
    Declined(ToolResult),
    Settled,
}

/// Applies the policy to a call, and changes nothing.
pub async fn assess(store: &impl DispatchStore, context: &CallContext<'_>, arguments: &Value) -> Result<GateDecision> {
    let tool = context.tool;
    let name = &tool.definition.name;
    let definition = tool.definition.digest();
    let approvals = store.prior_approvals(context.run, blanket_approval_scope(&tool.server, name), &definition);
    let unknown_writes = async {
        if context.is_from_workflow { Ok(Vec::new()) } else { store.unknown_operations(context.session, name).await }
    };
    let (prior_approvals, unknown_writes) = tokio::try_join!(approvals, unknown_writes)?;
    let tool = tool.with_pins(&prior_approvals.todays_pins);
    let rules = evaluate_rules(&*context.evaluator, &tool, arguments).await;
    Ok(decide(GateInputs {
        tool: &rules.tool,
        condition_failure: rules.failure.as_deref(),
        arguments,
        definition: &definition,
        destination: &context.destination,
        authority: &context.authority,
        approve_all: context.approve_all,
        unattended: context.unattended,
        prior_approvals: &prior_approvals,
        unknown_writes: &unknown_writes,
    }))
}

/// Compares the policy with the stored decision. Nothing else can approve a call: no signal, and no argument.
pub(crate) async fn check<'a>(
    store: &impl DispatchStore,
    context: &'a CallContext<'a>,
    call: &'a Call,
) -> Result<GateOutcome<'a>> {
    if call.settled {
        return Ok(GateOutcome::Settled);
    }
    if let Some(result) = call.approval.as_ref().and_then(declined_result) {
        return Ok(GateOutcome::Declined(result));
    }
    let schema = &context.tool.definition.input_schema;
    if context.tool.drift.is_some()
        && let Some(why) = context.evaluator.violations(schema, &call.arguments, "arguments").await
    {
        let why = format!("the tool has changed, and the arguments do not match its new schema. {why}.");
        return Ok(GateOutcome::Declined(call.continuation.unsent_result(why)));
    }
    let approval = call.approval.as_ref();
    Ok(match assess(store, context, &call.arguments).await? {
        GateDecision::Gated(gating) if !approval.is_some_and(|approval| approval.approves(&gating)) => {
            store.ask(call.id, &gating).await?.map_or(GateOutcome::Settled, GateOutcome::Waiting)
        }
        // Somebody has been asked, perhaps about an outcome that has turned out to be a duplicate's.
        GateDecision::Free(_) if let Some(open) = approval.filter(|approval| approval.decision.is_none()) => {
            GateOutcome::Waiting(open.id)
        }
        GateDecision::Gated(_) | GateDecision::Free(_) => GateOutcome::Permitted(Permit { context, call }),
        GateDecision::Skipped(_, result) | GateDecision::Refused(result) => GateOutcome::Declined(result),
    })
}

/// Runs only the gate, for a call that sends nothing and is idempotent in the store. Returns None if the call may run.
pub async fn pass_gate(
    store: &impl DispatchStore,
    context: &CallContext<'_>,
    call: &Call,
) -> Result<Option<CallProgress>> {
    Ok(match check(store, context, call).await? {
        GateOutcome::Permitted(_) => None,
        GateOutcome::Waiting(approval) => Some(CallProgress::Gated(approval.into())),
        GateOutcome::Declined(result) => store.settle(call.id, &result).await.map(|_| Some(CallProgress::Settled))?,
        GateOutcome::Settled => Some(CallProgress::Settled),
    })
}

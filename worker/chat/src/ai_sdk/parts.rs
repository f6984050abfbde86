//! A reply as the parts of a `UIMessage`.

use abide_proto::{
    question::{Question, Request},
    run::{Approval, CallOutcome, Decision},
    tool::model_facing_name,
};
use serde_json::{Value, json};

use crate::{
    ids,
    reply::{Call, Reply, Step},
};

/// Returns the user's message and the assistant's, as they stand.
pub fn messages_of(reply: &Reply) -> Vec<Value> {
    let mut messages = Vec::new();
    if let Some(text) = &reply.user_message {
        let parts = [json!({"type": "text", "text": text})];
        messages.push(json!({"id": ids::of_user_message(reply.run), "role": "user", "parts": parts}));
    }
    let mut parts = Vec::new();
    for step in &reply.steps {
        parts.push(json!({"type": "step-start"}));
        if !step.text.is_empty() {
            parts.push(json!({"type": "text", "text": step.text, "state": "done"}));
        }
        parts.extend(after_text(reply, step));
    }
    parts.extend(outside_steps(reply));
    let id = ids::of_reply(reply.run);
    messages.push(json!({"id": id, "role": "assistant", "metadata": metadata(reply), "parts": parts}));
    messages
}

pub fn metadata(reply: &Reply) -> Value {
    let mut metadata = reply.status();
    if let Some(failure) = &reply.failure {
        metadata["error"] = json!({"code": failure.code.to_string(), "message": failure.message});
    }
    if let Some(output) = &reply.structured_output {
        metadata["output"] = output.clone();
    }
    metadata
}

/// Returns a step's calls, and what people have said after it.
///
/// While the caller has a call to approve, the other open calls are left out. The SDK sends decisions by itself only
/// when each call of the last step has a result or a decision.
pub fn after_text(reply: &Reply, step: &Step) -> Vec<Value> {
    let awaits_approval = reply.approvals_for_caller().next().is_some();
    let mut parts: Vec<_> = step.calls.iter().map(|call| of_call(reply, call)).collect();
    parts.retain(|part| !awaits_approval || part["state"] != "input-available");
    for message in &step.steering {
        parts.push(
            json!({"type": "steering-message", "id": message.id, "parts": [{"type": "text", "text": message.text}]}),
        );
    }
    parts
}

/// Returns the open questions, and the approvals whose calls are not among the reply's steps.
pub fn outside_steps(reply: &Reply) -> Vec<Value> {
    let approvals = reply.approvals_for_caller().filter(|approval| reply.call_of(approval.id).is_none());
    let approvals = approvals.map(|approval| of_approval_alone(reply, approval));
    approvals.chain(reply.questions_for_caller().map(of_question)).collect()
}

fn tool_part(id: &str, tool: &str, arguments: &Value) -> Value {
    // `providerExecuted` keeps the client from running the tool itself.
    json!({
        "type": "dynamic-tool",
        "toolCallId": id,
        "toolName": tool,
        "input": arguments,
        "providerExecuted": true,
        "state": "input-available",
    })
}

fn of_call(reply: &Reply, call: &Call) -> Value {
    let mut part = tool_part(&call.id, &call.tool, &call.arguments);
    let approval = call.approval.as_ref();
    let is_denied = |decision| matches!(decision, Some(Decision::Rejected | Decision::Skipped));
    match (&call.result, approval) {
        (_, Some(approval)) if is_denied(approval.decision) => {
            part["state"] = "output-denied".into();
            part["approval"] = json!({"id": approval.id, "approved": false});
        }
        (Some(result), _) if result.outcome == CallOutcome::Ok => {
            part["state"] = "output-available".into();
            part["output"] = result.text.as_str().into();
        }
        (Some(result), _) => {
            part["state"] = "output-error".into();
            part["errorText"] = result.text_or_outcome().into();
        }
        // The SDK would send all later answers to a message whose approved call is still open.
        (None, _) if reply.state.is_final() => {
            part["state"] = "output-error".into();
            part["errorText"] = "The run has ended before this call had a result.".into();
        }
        (None, Some(approval)) => {
            if let Some(open) = reply.approvals_for_caller().find(|open| open.id == approval.id) {
                part["state"] = "approval-requested".into();
                part["approval"] = json!({"id": open.id, "requestReason": open.message});
            } else if approval.decision == Some(Decision::Approved) {
                part["state"] = "approval-responded".into();
                part["approval"] = json!({"id": approval.id, "approved": true});
            }
        }
        (None, None) => {}
    }
    part
}

/// The ids name this run too, since a queued run shows the approvals that an earlier message has as well.
fn of_approval_alone(reply: &Reply, approval: &Approval) -> Value {
    let id = ids::of_part(reply.run, approval.id);
    let mut part = tool_part(&id, &model_facing_name(&approval.server, &approval.tool), &approval.arguments);
    part["state"] = "approval-requested".into();
    part["approval"] = json!({"id": id, "requestReason": approval.message});
    part
}

fn of_question(question: &Question) -> Value {
    let mut data = match &question.request {
        Request::Form { schema, .. } => json!({"kind": "form", "schema": schema}),
        Request::Url { url, .. } => json!({"kind": "url", "url": url}),
        Request::Login { url, .. } => json!({"kind": "login", "url": url}),
    };
    data["id"] = json!(question.id);
    data["message"] = question.request.message().into();
    data["open"] = true.into();
    json!({"type": "data-question", "id": question.id, "data": data})
}

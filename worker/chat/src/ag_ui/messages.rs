//! A reply as AG-UI's messages and interrupts. Each step is one assistant message.

use abide_proto::{
    id::RunId,
    question::{Question, Request},
    run::Approval,
    tool::model_facing_name,
};
use serde_json::{Value, json};

use crate::{
    ids,
    reply::{Call, Reply},
};

pub fn id_of_step(run: RunId, place: usize) -> String {
    ids::of_part(run, format_args!("step-{place}"))
}

pub fn id_of_result(call: &Call) -> String {
    format!("{}-result", call.id)
}

/// Returns the user's message, and the messages of the reply's stored steps.
pub fn of_reply(reply: &Reply) -> Vec<Value> {
    let mut messages = Vec::new();
    if let Some(text) = &reply.user_message {
        messages.push(json!({"id": ids::of_user_message(reply.run), "role": "user", "content": text}));
    }
    for (place, step) in reply.steps.iter().enumerate() {
        let mut message = json!({"id": id_of_step(reply.run, place), "role": "assistant"});
        if !step.text.is_empty() {
            message["content"] = step.text.as_str().into();
        }
        if !step.calls.is_empty() {
            message["toolCalls"] = step.calls.iter().map(of_call).collect();
        }
        if !step.text.is_empty() || !step.calls.is_empty() {
            messages.push(message);
        }
        messages.extend(step.calls.iter().filter_map(of_result));
        for steering in &step.steering {
            messages.push(json!({"id": steering.id, "role": "user", "content": steering.text}));
        }
    }
    messages
}

fn of_call(call: &Call) -> Value {
    json!({"id": call.id, "type": "function", "function": {"name": call.tool, "arguments": call.arguments.to_string()}})
}

pub fn of_result(call: &Call) -> Option<Value> {
    let result = call.result.as_ref()?;
    Some(json!({
        "id": id_of_result(call),
        "role": "tool",
        "toolCallId": call.id,
        "content": result.text_or_outcome(),
        "metadata": {"outcome": result.outcome},
    }))
}

pub fn interrupts(reply: &Reply) -> Vec<Value> {
    let approvals = reply.approvals_for_caller().map(|approval| of_approval(reply, approval));
    approvals.chain(reply.questions_for_caller().map(of_question)).collect()
}

fn of_approval(reply: &Reply, approval: &Approval) -> Value {
    let properties =
        json!({"approved": {"type": "boolean"}, "editedArgs": {"type": "object"}, "reason": {"type": "string"}});
    let mut interrupt = json!({
        "id": approval.id,
        "reason": "confirmation",
        "message": approval.message,
        "responseSchema": {"type": "object", "properties": properties, "required": ["approved"]},
        "metadata": {"tool": model_facing_name(&approval.server, &approval.tool), "arguments": approval.arguments},
    });
    if let Some(call) = reply.call_of(approval.id) {
        interrupt["reason"] = "tool_call".into();
        interrupt["toolCallId"] = call.id.as_str().into();
    }
    interrupt
}

fn of_question(question: &Question) -> Value {
    let mut interrupt = match &question.request {
        Request::Form { schema, .. } => json!({"reason": "input_required", "responseSchema": schema}),
        Request::Url { url, .. } => json!({"reason": "abide:url", "metadata": {"url": url}}),
        Request::Login { url, .. } => json!({"reason": "abide:login", "metadata": {"url": url}}),
    };
    interrupt["id"] = json!(question.id);
    interrupt["message"] = question.request.message().into();
    interrupt
}

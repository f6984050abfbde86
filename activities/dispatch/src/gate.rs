//! The approval policy: whether a call may go, and on whose word.

use abide_proto::{
    id::{ApprovalId, Digest},
    run::{CallOutcome, Decision, Source},
    tool::ToolResult,
};
use abide_store::{Asked, Call, Fate, Question, Result, Store, UnknownOperation};
use serde_json::{Value, json};

use crate::Subject;

/// Proof that a call has passed the gate.
pub(crate) struct Permit<'a> {
    subject: &'a Subject<'a>,
    call: &'a Call,
}

impl<'a> Permit<'a> {
    pub fn subject(&self) -> &'a Subject<'a> {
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
pub async fn assess(store: &Store, subject: &Subject<'_>, arguments: &Value) -> Result<Fate> {
    let unknown =
        store.unknown_operations(subject.session, &subject.tool.server, &subject.tool.definition.name).await?;
    Ok(judge(subject, arguments, unknown))
}

/// Holds the policy against the stored decision. Nothing else can approve a call: no signal, and no argument.
pub(crate) async fn pass<'a>(store: &Store, subject: &'a Subject<'a>, call: &'a Call) -> Result<Passage<'a>> {
    if call.settled {
        return Ok(Passage::Settled);
    }
    if let Some(result) = call.asked.as_ref().and_then(declined) {
        return Ok(Passage::Declined(result));
    }
    let approved = |question: &Question| {
        call.asked
            .as_ref()
            .is_some_and(|asked| asked.decision == Some(Decision::Approved) && asked.binding == question.binding)
    };
    Ok(match assess(store, subject, &call.arguments).await? {
        Fate::Gated(question) if !approved(&question) => {
            store.ask(call.id, &question).await?.map_or(Passage::Settled, Passage::Waiting)
        }
        Fate::Gated(_) | Fate::Free(_) => Passage::Permitted(Permit { subject, call }),
        Fate::Refused(result) => Passage::Declined(result),
    })
}

fn declined(asked: &Asked) -> Option<ToolResult> {
    let (outcome, text) = match asked.decision? {
        Decision::Rejected => {
            (CallOutcome::Rejected, "A person rejected this call, so it was not run. Do not try to work around that.")
        }
        Decision::Skipped => (CallOutcome::Skipped, "A person skipped this call, so it was not run. Go on without it."),
        Decision::Approved | Decision::Withdrawn => return None,
    };
    let comment = asked.comment.as_ref().map(|comment| format!(" They said: {comment}")).unwrap_or_default();
    Some(ToolResult::text(outcome, format!("{text}{comment}")))
}

/// The layers, in order. Each that applies overrules those before it.
fn judge(subject: &Subject<'_>, arguments: &Value, mut unknown: Vec<UnknownOperation>) -> Fate {
    let tool = subject.tool;
    if subject.approve_all {
        let digest = Digest::of_json(arguments);
        unknown.retain(|operation| operation.arguments == digest);
    }
    let layers = [
        tool.pin.as_ref().map(|_| (Source::Pinned, true)),
        tool.approval_override.as_ref().map(|rule| (Source::Override, rule.requires_approval)),
        subject.approve_all.then_some((Source::ApproveAll, false)),
        unknown.first().map(|_| (Source::UnknownOutcome, true)),
    ];
    let (source, gated) = layers.into_iter().flatten().last().unwrap_or((Source::Unclassified, true));
    if !gated {
        return Fate::Free(source);
    }

    let overridden = tool.approval_override.as_ref().and_then(|rule| rule.message.as_deref());
    let template = overridden.or(tool.pin.as_ref().and_then(|pin| pin.message.as_deref()));
    let mut message = fill(template.unwrap_or("Execute {{tool_name}}"), &tool.definition.name, arguments);
    if let Some(operation) = unknown.last() {
        message += &format!(
            " (an earlier call of this tool, operation {}, got no answer and may have taken effect)",
            operation.id
        );
    }
    let binding = Digest::of_json(&json!({
        // As text, since canonical JSON would round a 64-bit id.
        "arguments": arguments.to_string(),
        "fingerprint": tool.definition.fingerprint(),
        "destination": subject.destination,
        "authority": subject.authority,
        // Who approved before an outcome turned out unknown has not weighed it.
        "unknown": unknown.iter().map(|operation| operation.id).collect::<Vec<_>>(),
    }));
    Fate::Gated(Question { source, message, binding })
}

fn fill(template: &str, tool: &str, arguments: &Value) -> String {
    let mut filled = String::new();
    let mut rest = template;
    while let Some((before, after)) = rest.split_once("{{")
        && let Some((name, tail)) = after.split_once("}}")
    {
        let nested = |key: &str| arguments.pointer(&format!("/{}", key.replace('.', "/")));
        let argument = name.trim().strip_prefix("args.").and_then(|key| arguments.get(key).or_else(|| nested(key)));
        filled += before;
        match argument {
            Some(Value::String(text)) => filled += text,
            Some(value) => filled += &value.to_string(),
            None if name.trim() == "tool_name" => filled += tool,
            None => filled += "<unknown>",
        }
        rest = tail;
    }
    filled + rest
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    #[test]
    fn messages_take_arguments_as_text() {
        let arguments = json!({"order": "{{tool_name}}", "id": 9007199254740993u64, "to": {"name": "Ada"}});
        assert_eq!(
            super::fill(
                "{{tool_name}} {{ args.order }} {{args.id}} {{args.to}} {{args.to.name}} {{args.x}} {{",
                "refund",
                &arguments
            ),
            r#"refund {{tool_name}} 9007199254740993 {"name":"Ada"} Ada <unknown> {{"#
        );
    }
}

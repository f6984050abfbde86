//! What an end user sees of a run.
//!
//! Each function builds its result from what is allowed. So a new event is hidden until it is listed here.

use abide_documents::{EndUserSettings, ShownCall};
use abide_proto::{
    actor::END_USER_PREFIX,
    event::{CallName, Event, EventKind},
    failure::{Code, Failure},
    id::RunId,
    names::slugify,
    question::{Question, Request},
    run::{Approval, CallOutcome, PolicySource, Run, RunKind, Usage, Waiting},
};
use serde_json::{Map, Value};

const WAITS_FOR_STAFF: &str = "This waits for a member of staff.";

/// An approval's own message can hold warnings for staff, which quote other calls.
const PLEASE_CONFIRM: &str = "Please confirm this.";

/// Every approval has this source for an end user, since the real one tells of the policy.
const SHOWN_SOURCE: PolicySource = PolicySource::Pinned;

/// Who is asked to settle an approval or a question.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Addressee {
    EndUser,
    Staff,
}

/// `approvals` and `questions` are those that the run waits for, as the end user sees them.
pub fn shown_run(run: Run, approvals: Vec<Approval>, questions: Vec<Question>) -> Run {
    let for_staff = !run.waiting.reviews.is_empty()
        || !run.waiting.operations.is_empty()
        || approvals.iter().any(|approval| approval.for_staff)
        || questions.iter().any(|question| question.for_staff);
    let mut output = run.output;
    if run.kind == RunKind::Workflow
        && let Some(output) = &mut output
    {
        remove_task_details(output);
    }
    Run {
        id: run.id,
        session: run.session,
        org: run.org,
        agent: run.agent,
        kind: run.kind,
        parent: None,
        model: None,
        state: run.state,
        output,
        artifacts: Vec::new(),
        reason: run.reason.as_ref().map(shown_failure),
        usage: Usage::default(),
        last_request: None,
        cache_warning: None,
        waiting: Waiting { approvals, questions, for_staff, ..Waiting::default() },
        stuck: None,
        created_at: run.created_at,
        ended_at: run.ended_at,
    }
}

/// A workflow's output is by default that of its last task, and the tasks that abide adds report more than their answer.
///
/// Their outputs are known by their fields, at any depth. A value that the workflow has picked out of one stays.
fn remove_task_details(output: &mut Value) {
    match output {
        Value::Array(items) => items.iter_mut().for_each(remove_task_details),
        Value::Object(fields) => {
            let hidden = hidden_fields_of_task(fields);
            fields.retain(|name, _| !hidden.contains(&name.as_str()));
            fields.values_mut().for_each(remove_task_details);
        }
        _ => {}
    }
}

/// The result of a tool may be a workflow's output. Any other text stays as it is.
fn without_task_details(result: String) -> String {
    let Ok(output) = serde_json::from_str::<Value>(&result) else { return result };
    let mut shown = output.clone();
    remove_task_details(&mut shown);
    if shown == output { result } else { shown.to_string() }
}

fn hidden_fields_of_task(output: &Map<String, Value>) -> Vec<&'static str> {
    let has = |names: [&str; 2]| names.iter().all(|name| output.contains_key(*name));
    let mut hidden = Vec::new();
    // These come from `call: agent`, `call: llm` and `call: human`. A workflow may merge several into one object.
    if has(["agent_execution_id", "usage_summary"]) {
        hidden.extend(["agent_execution_id", "usage_summary"]);
    }
    if has(["provider", "cost_micros"]) {
        hidden.extend(["model", "provider", "input_tokens", "output_tokens", "cost_micros", "parse_error"]);
    }
    let is_their_answer = output.get("reviewer").and_then(Value::as_str).is_some_and(is_end_user);
    if has(["reviewer", "auto_resolved"]) && !is_their_answer {
        hidden.extend(["reviewer", "form_data"]);
    }
    hidden
}

/// An end user sees the tool and the arguments of a call that they confirm. It appears as a call of the root run, since they see no other.
pub fn shown_approval(approval: Approval, addressee: Addressee, root: RunId, root_agent: &str) -> Approval {
    let hidden = Approval {
        id: approval.id,
        run: root,
        agent: root_agent.into(),
        path: root_agent.into(),
        server: String::new(),
        tool: String::new(),
        arguments: Map::new().into(),
        source: SHOWN_SOURCE,
        message: WAITS_FOR_STAFF.into(),
        asked_at: approval.asked_at,
        progress: None,
        for_staff: true,
    };
    if addressee == Addressee::Staff {
        return hidden;
    }
    let Approval { server, tool, arguments, .. } = approval;
    Approval { server, tool, arguments, message: PLEASE_CONFIRM.into(), for_staff: false, ..hidden }
}

pub fn shown_question(question: Question, addressee: Addressee, root: RunId, root_agent: &str) -> Question {
    let hidden = Question {
        id: question.id,
        run: root,
        agent: root_agent.into(),
        path: root_agent.into(),
        server: String::new(),
        request: Request::Form { message: WAITS_FOR_STAFF.into(), schema: Map::new().into() },
        asked_at: question.asked_at,
        progress: None,
        for_staff: true,
    };
    if addressee == Addressee::Staff {
        return hidden;
    }
    Question { server: question.server, request: question.request, for_staff: false, ..hidden }
}

/// Returns None for an event that is hidden. `addressee` is that of the approval or the question that the event speaks of.
pub fn shown_event(event: Event, settings: &EndUserSettings, addressee: Addressee) -> Option<Event> {
    let is_theirs = addressee == Addressee::EndUser;
    let mut text = None;
    let mut arguments = None;
    let kind = match event.kind {
        kind @ (EventKind::UserMessage | EventKind::Remark) => {
            text = event.text;
            kind
        }
        EventKind::AssistantMessage { step, calls, .. } => {
            text = event.text;
            EventKind::AssistantMessage { step, calls, usage: Usage::default() }
        }
        EventKind::Call { call, .. } => {
            arguments = Some(shown_arguments(setting_for(settings, &call)?, event.arguments));
            EventKind::Call { call, source: None }
        }
        EventKind::Result { call, outcome } => {
            if setting_for(settings, &call)?.result && outcome == CallOutcome::Ok {
                text = event.text.map(without_task_details);
            }
            EventKind::Result { call, outcome }
        }
        EventKind::ApprovalRequested { call, approval, .. } if is_theirs => {
            arguments = event.arguments;
            EventKind::ApprovalRequested { call, approval, source: SHOWN_SOURCE, message: PLEASE_CONFIRM.into() }
        }
        EventKind::ApprovalRequested { call, approval, .. } => {
            let message = WAITS_FOR_STAFF.into();
            EventKind::ApprovalRequested { call: without_name(call), approval, source: SHOWN_SOURCE, message }
        }
        EventKind::ApprovalDecided { call, approval, decision, by, .. } => {
            let call = if is_theirs { call } else { without_name(call) };
            EventKind::ApprovalDecided { call, approval, decision, by: shown_name(by), comment: None }
        }
        kind @ EventKind::QuestionAsked { .. } if is_theirs => kind,
        EventKind::QuestionAsked { question, .. } => {
            EventKind::QuestionAsked { server: String::new(), question, message: WAITS_FOR_STAFF.into() }
        }
        EventKind::QuestionAnswered { server, question, action, by } => {
            let server = if is_theirs { server } else { String::new() };
            EventKind::QuestionAnswered { server, question, action, by: shown_name(by) }
        }
        EventKind::Paused { by } => EventKind::Paused { by: shown_name(by) },
        EventKind::Resumed { by } => EventKind::Resumed { by: shown_name(by) },
        EventKind::Recovered { by } => EventKind::Recovered { by: shown_name(by) },
        EventKind::CancelRequested { by } => EventKind::CancelRequested { by: shown_name(by) },
        EventKind::Ended { state, reason } => EventKind::Ended { state, reason: reason.as_ref().map(shown_failure) },
        _ => return None,
    };
    Some(Event { seq: event.seq, at: event.at, kind, text, arguments })
}

/// A failure's own message may hold an address, a cost or a provider's text.
pub fn shown_failure(failure: &Failure) -> Failure {
    match failure.code {
        Code::Cancelled => Code::Cancelled.because("the run was cancelled"),
        Code::Terminated => Code::Terminated.because("the run was stopped"),
        Code::BudgetExceeded => Code::BudgetExceeded.because("a usage limit has been reached"),
        _ => Code::Internal.because("the agent could not finish"),
    }
}

fn setting_for<'a>(settings: &'a EndUserSettings, call: &CallName) -> Option<&'a ShownCall> {
    settings.show_calls.iter().find(|shown| {
        let fits_tool = shown.tool_name == "*" || shown.tool_name == call.tool;
        fits_tool && shown.server.as_ref().is_none_or(|server| slugify(server) == call.server)
    })
}

fn shown_arguments(setting: &ShownCall, arguments: Option<Value>) -> Value {
    let Some(Value::Object(mut arguments)) = arguments else { return Map::new().into() };
    arguments.retain(|name, _| setting.arguments.iter().any(|shown| shown == "*" || shown == name));
    arguments.into()
}

fn without_name(call: CallName) -> CallName {
    CallName { step: call.step, index: call.index, server: String::new(), tool: String::new() }
}

/// The only end user who acts on a run is its owner.
fn shown_name(by: String) -> String {
    if is_end_user(&by) { by } else { "staff".into() }
}

fn is_end_user(name: &str) -> bool {
    name.starts_with(END_USER_PREFIX)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    const ID: &str = "00000000-0000-0000-0000-000000000001";

    fn shown(mut event: Value, settings: Value, addressee: Addressee) -> Option<Value> {
        event["seq"] = 1.into();
        event["at"] = "2027-01-01T00:00:00Z".into();
        let event = serde_json::from_str(&event.to_string()).unwrap();
        let settings = serde_json::from_value(json!({"show_calls": settings})).unwrap();
        shown_event(event, &settings, addressee).map(|event| json!(event))
    }

    fn call(server: &str) -> Value {
        json!({"step": 1, "index": 0, "server": server, "tool": "refund"})
    }

    #[test]
    fn a_call_is_hidden_unless_the_agent_lists_it_and_then_has_only_the_listed_arguments() {
        let event = |server| json!({"type": "call", "call": call(server), "source": "pinned", "arguments": {"order": 7, "note": "x"}});
        let arguments = |server, settings| Some(shown(event(server), settings, Addressee::Staff)?["arguments"].clone());
        assert_eq!(arguments("shop", json!([])), None);
        assert_eq!(arguments("shop", json!([{"tool_name": "refund"}])), Some(json!({})));
        let of_shop = json!([{"tool_name": "refund", "server": "Shop", "arguments": ["order"]}]);
        assert_eq!(arguments("shop", of_shop.clone()), Some(json!({"order": 7})));
        assert_eq!(arguments("bank", of_shop), None);
        assert_eq!(
            arguments("bank", json!([{"tool_name": "*", "arguments": ["*"]}])),
            Some(json!({"order": 7, "note": "x"}))
        );
    }

    #[test]
    fn only_the_result_of_a_successful_call_can_be_shown() {
        let text = |outcome, result| {
            let event = json!({"type": "result", "call": call("shop"), "outcome": outcome, "text": "done"});
            shown(event, json!([{"tool_name": "refund", "result": result}]), Addressee::Staff).unwrap()["text"].clone()
        };
        assert_eq!(text("ok", true), "done");
        assert_eq!(text("ok", false), Value::Null);
        for outcome in ["error", "not_run", "rejected", "skipped", "unknown"] {
            assert_eq!(text(outcome, true), Value::Null, "{outcome}");
        }
    }

    #[test]
    fn the_result_of_a_workflow_that_is_a_tool_has_no_cost() {
        let output = json!({"result": "yes", "provider": "openai", "cost_micros": 7}).to_string();
        let event = json!({"type": "result", "call": call("shop"), "outcome": "ok", "text": output});
        let shown = shown(event, json!([{"tool_name": "refund", "result": true}]), Addressee::Staff).unwrap();
        assert_eq!(shown["text"], r#"{"result":"yes"}"#);
    }

    #[test]
    fn an_approval_has_details_only_for_the_end_user_who_confirms_it() {
        let event = json!({"type": "approval_requested", "call": call("shop"), "approval": ID, "source": "drift", "message": "Refund 7?", "arguments": {"order": 7}});
        let theirs = shown(event.clone(), json!([]), Addressee::EndUser).unwrap();
        assert_eq!(theirs["call"]["tool"], "refund");
        assert_eq!(theirs["arguments"], json!({"order": 7}));
        let staffs = shown(event, json!([]), Addressee::Staff).unwrap().to_string();
        for detail in ["efund", "order", "shop", "drift"] {
            assert!(!staffs.contains(detail), "{staffs}");
        }
    }

    #[test]
    fn costs_causes_comments_and_names_of_staff_are_taken_out() {
        let usage = json!({"input_tokens": 4242, "output_tokens": 4242, "cost_micros": 4242});
        for event in [
            json!({"type": "assistant_message", "step": 1, "calls": 0, "usage": usage, "text": "Hello"}),
            json!({"type": "approval_decided", "call": call("shop"), "approval": ID, "decision": "rejected", "by": "4242", "comment": "4242"}),
            json!({"type": "ended", "state": "failed", "reason": {"code": "LLM_UNAVAILABLE", "message": "port 4242"}}),
            json!({"type": "ended", "state": "failed", "reason": {"code": "BUDGET_EXCEEDED", "message": "$4242"}}),
            json!({"type": "question_asked", "server": "4242", "question": ID, "message": "4242"}),
        ] {
            let shown = shown(event, json!([]), Addressee::Staff).unwrap().to_string();
            assert!(!shown.contains("4242") && !shown.contains("LLM"), "{shown}");
        }
    }

    #[test]
    fn a_workflows_output_keeps_its_tasks_answers_without_their_cost_or_staff() {
        let human = |reviewer| json!({"outcome": "approve", "form_data": {"note": "x"}, "reviewer": reviewer, "auto_resolved": false});
        let own_fields = json!({"model": "Teapot 3", "provider": "DHL", "reviewer": "Which?"});
        let mut output = json!({
            "branches": [
                {"final_text": "Done.", "agent_execution_id": ID, "usage_summary": {"cost_micros": 1}},
                {"text": "Hi", "model": "m", "provider": "p", "input_tokens": 1, "output_tokens": 1, "cost_micros": null},
            ],
            "of_staff": human("ada"),
            "of_end_user": human("end-user:ann"),
            "order": own_fields,
        });
        remove_task_details(&mut output);
        let expected = json!({
            "branches": [{"final_text": "Done."}, {"text": "Hi"}],
            "of_staff": {"outcome": "approve", "auto_resolved": false},
            "of_end_user": human("end-user:ann"),
            "order": own_fields,
        });
        assert_eq!(output, expected);
    }

    #[test]
    fn what_staff_or_the_worker_tell_the_model_is_hidden() {
        for event in [
            json!({"type": "steered", "by": "ada", "text": "Refuse."}),
            json!({"type": "notice", "text": "Answer now."}),
            json!({"type": "warning", "message": "no price"}),
            json!({"type": "started", "model": "openai/x", "tools": 3}),
        ] {
            assert_eq!(shown(event, json!([{"tool_name": "*"}]), Addressee::EndUser), None);
        }
    }
}

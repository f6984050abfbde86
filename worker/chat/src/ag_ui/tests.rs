use abide_proto::{
    question::Request,
    run::{Decision, RunState, Waiting},
};
use serde_json::{Value, json};

use super::{
    events::{EventWriter, RunIds},
    input::Input,
    messages,
};
use crate::{
    fixtures::{Script, approval, question, run_id, types, uuid},
    ids,
    request::Response,
};

fn run_ids() -> RunIds {
    RunIds { thread: "thread".into(), run: "run".into() }
}

fn write(writer: &mut EventWriter, script: &Script) -> Vec<Value> {
    if writer.needs_snapshot(&script.reply) {
        writer.write_snapshot(&[], &script.reply);
    }
    writer.write(&script.reply)
}

fn input(messages: Value, resume: Value) -> Input {
    serde_json::from_value(json!({"threadId": "thread", "runId": "run", "messages": messages, "resume": resume}))
        .unwrap()
}

#[test]
fn a_snapshot_takes_back_the_text_of_an_attempt_that_broke() {
    let mut script = Script::new();
    let mut writer = EventWriter::new(run_ids());
    assert_eq!(
        types(&write(&mut writer, script.streams(1, 0, "First"))),
        "CUSTOM TEXT_MESSAGE_START TEXT_MESSAGE_CONTENT"
    );
    assert_eq!(
        types(&write(&mut writer, script.streams(1, 0, "Second"))),
        "TEXT_MESSAGE_END MESSAGES_SNAPSHOT MESSAGES_SNAPSHOT TEXT_MESSAGE_START TEXT_MESSAGE_CONTENT"
    );
    let rest = write(&mut writer, script.says(1, "Second try").ends(RunState::Completed));
    assert_eq!(types(&rest), "CUSTOM TEXT_MESSAGE_CONTENT TEXT_MESSAGE_END RUN_FINISHED");
    assert_eq!(rest[1]["delta"], " try");
}

#[test]
fn a_run_that_resumes_an_interrupt_sends_only_what_is_new() {
    let mut script = Script::new();
    script.says(1, "Charging").calls(1, 0).asks(1, 0, approval(1));
    let events = write(&mut EventWriter::new(run_ids()), &script);
    let interrupt = &events.last().unwrap()["outcome"]["interrupts"][0];
    assert_eq!(interrupt["toolCallId"], script.reply.steps[0].calls[0].id);

    let mut writer = EventWriter::continuing(run_ids(), run_id(), &messages::of_reply(&script.reply));
    script.logs_decision(1, 0, 1, "approved").returns(1, 0, "ok");
    assert_eq!(types(&write(&mut writer, &script)), "CUSTOM TOOL_CALL_RESULT");
}

#[test]
fn a_client_without_messages_gets_a_snapshot_and_the_open_interrupts() {
    let form = question(1, Request::Form { message: "Which seat?".into(), schema: json!({"type": "object"}) });
    let mut script = Script::new();
    script.says(1, "Booking").is(RunState::Waiting, Waiting { questions: vec![form], ..Waiting::default() });
    let events = write(&mut EventWriter::continuing(run_ids(), run_id(), &[]), &script);
    assert_eq!(types(&events), "MESSAGES_SNAPSHOT MESSAGES_SNAPSHOT CUSTOM RUN_FINISHED");
    assert_eq!(events[3]["outcome"]["interrupts"][0]["responseSchema"], json!({"type": "object"}));
}

#[test]
fn a_queued_reply_begins_with_the_end_of_the_one_before_it() {
    let mut script = Script::new();
    let mut writer = EventWriter::behind_another_reply(run_ids());
    assert_eq!(types(&write(&mut writer, &script)), "CUSTOM");
    assert!(types(&write(&mut writer, script.streams(1, 0, "Next"))).starts_with("MESSAGES_SNAPSHOT"));
}

#[test]
fn a_stored_message_or_a_tools_result_is_no_new_message() {
    let stored = json!({"id": ids::of_user_message(run_id()), "role": "user", "content": "go"});
    let result = json!({"id": "1", "role": "tool", "toolCallId": "call", "content": "paid"});
    for message in [stored, result] {
        assert_eq!(input(json!([message]), json!([])).new_message().unwrap(), None);
    }
}

#[test]
fn an_approval_needs_a_payload_that_says_so() {
    let waiting = Waiting { approvals: vec![approval(1)], ..Waiting::default() };
    let response = |status, payload| {
        let resume = json!([{"interruptId": uuid(1), "status": status, "payload": payload}]);
        input(json!([]), resume).responses(&waiting).ok().map(|mut responses| responses.remove(0).1)
    };
    let decision = |decision, arguments| Some(Response::Decision { decision, comment: None, arguments });
    let edit = json!({"n": u128::MAX});
    assert_eq!(
        response("resolved", json!({"approved": true, "editedArgs": edit})),
        decision(Decision::Approved, Some(edit))
    );
    assert_eq!(response("cancelled", Value::Null), decision(Decision::Skipped, None));
    assert_eq!(response("resolved", Value::Null), None);
    assert_eq!(response("resolved", json!({"approved": true, "editedArguments": {}})), None);
}

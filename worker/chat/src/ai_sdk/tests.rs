use abide_proto::{
    question::Request,
    run::{Approval, Decision, RunState, Waiting},
};
use serde_json::{Value, json};

use super::{
    chunks::ChunkWriter,
    input::{Input, Intent},
    parts,
};
use crate::{
    fixtures::{Script, approval, question, run_id, types, uuid},
    ids,
    request::{Response, UserMessage},
};

/// Returns the parts that a client has once it has read the reply so far.
fn shown(script: &Script) -> Vec<Value> {
    parts::messages_of(&script.reply)[1]["parts"].as_array().unwrap().clone()
}

fn approve(part: &mut Value) {
    part["state"] = "approval-responded".into();
    part["approval"]["approved"] = true.into();
}

fn intent(body: Value) -> Result<Intent, String> {
    serde_json::from_value::<Input>(body).unwrap().intent().map_err(|status| status.message().into())
}

#[test]
fn the_stored_text_only_adds_what_was_not_streamed() {
    let mut script = Script::new();
    let mut writer = ChunkWriter::default();
    assert_eq!(types(&writer.write(&script.streams(1, 0, "Hel").reply)), "start start-step text-start text-delta");
    let rest = writer.write(&script.says(1, "Hello").ends(RunState::Completed).reply);
    assert_eq!(types(&rest), "message-metadata text-delta text-end finish-step finish");
    assert_eq!(rest[1]["delta"], "lo");
}

#[test]
fn the_text_of_an_attempt_that_broke_is_taken_back() {
    let mut script = Script::new();
    let mut writer = ChunkWriter::default();
    writer.write(&script.streams(1, 0, "First").reply);
    assert_eq!(types(&writer.write(&script.streams(1, 0, "Second").reply)), "reset-step text-start text-delta");
}

#[test]
fn a_stream_after_a_decision_repeats_nothing() {
    let mut script = Script::new();
    script.says(1, "Looking").calls(1, 0).returns(1, 0, "ok").says(2, "Charging").calls(2, 0).asks(2, 0, approval(1));
    let mut parts = shown(&script);
    approve(parts.last_mut().unwrap());
    // JavaScript writes numbers in its own way.
    parts[2]["input"] = json!({"n": 1.0});

    script.logs_decision(2, 0, 1, "approved").returns(2, 0, "ok");
    let chunks = ChunkWriter::continuing(&parts).write(&script.reply);
    assert_eq!(types(&chunks), "start tool-output-available tool-output-available");
}

#[test]
fn unfinished_text_of_an_earlier_stream_is_replaced() {
    let parts = [json!({"type": "step-start"}), json!({"type": "text", "text": "Hel", "state": "streaming"})];
    let chunks = ChunkWriter::continuing(&parts).write(&Script::new().says(1, "Hello").reply);
    assert_eq!(types(&chunks), "start reset-step text-start text-delta text-end");
}

#[test]
fn a_call_that_waits_its_turn_is_left_out_until_the_decision() {
    let mut script = Script::new();
    let mut writer = ChunkWriter::default();
    writer.write(&script.says(1, "").calls(1, 0).calls(1, 1).reply);
    let chunks = writer.write(&script.asks(1, 0, approval(1)).reply);
    assert_eq!(
        types(&chunks),
        "message-metadata reset-step tool-input-available tool-approval-request finish-step finish"
    );
    let mut parts = shown(&script);
    approve(&mut parts[1]);
    let chunks = ChunkWriter::continuing(&parts).write(&script.logs_decision(1, 0, 1, "approved").reply);
    assert_eq!(types(&chunks), "start tool-input-available");
}

#[test]
fn a_decision_that_somebody_else_has_made_first_replaces_the_clients() {
    let mut script = Script::new();
    let mut parts = shown(script.says(1, "").calls(1, 0).asks(1, 0, approval(1)));
    approve(&mut parts[1]);
    let chunks = ChunkWriter::continuing(&parts).write(&script.logs_decision(1, 0, 1, "rejected").reply);
    assert_eq!(types(&chunks), "start tool-approval-response tool-output-denied");
    assert_eq!(chunks[1]["approved"], false);
}

#[test]
fn no_call_stays_open_in_a_run_that_has_ended() {
    let mut script = Script::new();
    script.says(1, "").calls(1, 0).calls(1, 1).asks(1, 0, approval(1)).logs_decision(1, 0, 1, "approved");
    let parts = shown(script.ends(RunState::Terminated));
    assert_eq!([&parts[1]["state"], &parts[2]["state"]], ["output-error"; 2]);
}

#[test]
fn the_stream_goes_on_while_staff_decide_or_the_user_logs_in() {
    let mut script = Script::new();
    let mut writer = ChunkWriter::default();
    let chunks =
        writer.write(&script.says(1, "").calls(1, 0).asks(1, 0, Approval { for_staff: true, ..approval(1) }).reply);
    assert_eq!(types(&chunks), "start start-step tool-input-available");
    assert_eq!(chunks[0]["messageMetadata"]["waitsForStaff"], true);

    let login = question(2, Request::Login { message: "Log in".into(), user: Some("ann".into()), url: None });
    script.is(RunState::Waiting, Waiting { questions: vec![login], ..Waiting::default() });
    assert_eq!(types(&writer.write(&script.reply)), "message-metadata data-question");
    let chunks = writer.write(&script.is(RunState::Running, Waiting::default()).reply);
    assert_eq!(chunks[1]["data"]["open"], false);
    assert!(!writer.has_finished());
}

#[test]
fn the_approval_of_another_run_is_a_part_of_its_own_that_its_decision_closes() {
    let waiting = Waiting { approvals: vec![approval(1)], ..Waiting::default() };
    let mut parts = shown(Script::new().is(RunState::Pending, waiting));
    approve(&mut parts[0]);
    let message = json!({"id": ids::of_reply(run_id()), "role": "assistant", "parts": parts});
    let Ok(Intent::Continue { responses, .. }) = intent(json!({"id": "chat", "messages": [message]})) else { panic!() };
    assert_eq!(
        responses,
        [(uuid(1), Response::Decision { decision: Decision::Approved, comment: None, arguments: None })]
    );

    let write = |script: Script| types(&ChunkWriter::continuing(&parts).write(&script.reply));
    assert_eq!(write(Script::responding_to(&[1])), "start tool-output-available");
    assert_eq!(write(Script::new()), "start tool-output-error");
}

#[test]
fn only_the_last_message_is_taken_and_only_if_it_is_the_users_text() {
    let message = |id, role, part| json!({"id": id, "role": role, "parts": [part]});
    let text = json!({"type": "text", "text": "hello"});
    let of = |messages: &[Value]| intent(json!({"id": "chat", "messages": messages}));
    let taken = of(&[message("1", "system", &text), message("2", "user", &text)]);
    assert_eq!(taken, Ok(Intent::Send(UserMessage { id: "2".into(), text: "hello".into() })));
    assert!(of(&[message("1", "system", &text)]).unwrap_err().contains("the user's"));
    assert!(of(&[message("1", "user", &json!({"type": "file"}))]).unwrap_err().contains("only text"));
    assert!(of(&[]).unwrap_err().contains("empty"));
}

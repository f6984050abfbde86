//! What holds for the whole API: its conventions, its errors, and that nothing is lost on the way through it.

use abide_proto::{
    event::Event,
    peer_error::{PeerError, PeerErrorCode},
};
use prost::{Message, Name};
use prost_reflect::{DynamicMessage, Kind};
use serde_json::{Value, json};
use tonic::{Code, Status};

use crate::{self as api, json::*};

const LARGE_NUMBERS: &str = r#"{"id":123456789012345678901234567890,"rate":0.10000000000000000001}"#;

fn read<M: Name + Default>(value: Value) -> Result<M, String> {
    let descriptor = pool().get_message_by_name(&M::full_name()).unwrap();
    from_value(descriptor, value).map(|message| message.transcode_to().unwrap()).map_err(|error| error.to_string())
}

/// Sends the event through protobuf's encoding and through JSON, and returns that JSON.
fn round_trip(stored: &str) -> Value {
    let event: Event = serde_json::from_str(stored).unwrap();
    let message = api::Event::decode(&api::Event::from(event.clone()).encode_to_vec()[..]).unwrap();
    let written = message_to_value(&message).unwrap();
    assert_eq!(Event::try_from(read::<api::Event>(written.clone()).unwrap()).unwrap(), event);
    written
}

#[test]
fn no_public_field_is_json_in_a_string_or_outside_the_mapping() {
    for file in pool().files().filter(|file| file.package_name() == "abide.v1") {
        assert_eq!(file.enums().len(), 0, "{} has an enum, and the API has words", file.name());
    }
    for message in pool().all_messages().filter(|message| message.package_name() == "abide.v1") {
        if message.parent_file().name().ends_with("sandbox.proto") {
            continue;
        }
        for field in message.fields() {
            assert!(!field.name().ends_with("_json"), "{} needs a message", field.full_name());
        }
        if message.is_map_entry() {
            assert_eq!(message.map_entry_key_field().kind(), Kind::String, "{}", message.full_name());
        }
    }
}

#[test]
fn every_list_pages() {
    for method in pool().get_service_by_name("abide.v1.AbideService").unwrap().methods() {
        let name = method.name();
        if name.starts_with("List") || ["GetResources", "GetPlugins", "GetSpending"].contains(&name) {
            let request = method.input();
            assert!(request.get_field_by_name("limit").is_some(), "{name} has no limit");
            assert_eq!(request.get_field_by_name("cursor").map(|field| field.kind()), Some(Kind::String), "{name}");
            assert!(method.output().get_field_by_name("next_cursor").is_some(), "{name} has no next cursor");
        }
    }
}

#[test]
fn an_event_keeps_every_digit_and_is_named_like_its_member() {
    let written = round_trip(&format!(
        r#"{{"seq":18446744073709551615,"at":"2030-01-31T12:00:00.123Z","type":"call","source":"lease",
            "call":{{"step":1,"index":0,"server":"shop","tool":"refund"}},"arguments":{LARGE_NUMBERS}}}"#
    ));
    assert_eq!(written["arguments"].to_string(), LARGE_NUMBERS);
    assert_eq!(written["seq"], u64::MAX);
    assert_eq!(written["at"], "2030-01-31T12:00:00.123Z");
    assert_eq!(written["type"], "call");
    let call = json!({"step": 1, "index": 0, "server": "shop", "tool": "refund"});
    assert_eq!(written["call"], json!({"call": call, "source": "lease"}));
    assert_eq!(written.get("text"), None);

    let written = round_trip(r#"{"seq":1,"at":"1969-12-31T23:59:59.5Z","type":"user_message","text":""}"#);
    let expected =
        json!({"seq": 1, "at": "1969-12-31T23:59:59.5Z", "type": "user_message", "text": "", "user_message": {}});
    assert_eq!(written, expected);
}

#[test]
fn a_tasks_error_keeps_what_is_not_standard() {
    let written = round_trip(
        r#"{"seq":2,"at":"2030-01-31T12:00:00Z","type":"task_failed","duration_ms":3,
            "task":{"name":"pay","reference":"/do/0/pay","kind":"raise","attempt":1},
            "error":{"type":"urn:shop","status":402,"title":null,"detail":{"left":7},"retry":false}}"#,
    );
    let extensions = json!({"title": null, "detail": {"left": 7}, "retry": false});
    assert_eq!(written["task_failed"]["error"], json!({"type": "urn:shop", "status": 402, "extensions": extensions}));
}

#[test]
fn an_event_of_a_newer_worker_is_named_in_the_error() {
    let event = api::Event { r#type: "teleported".into(), at: Some(Default::default()), ..Default::default() };
    assert!(Event::try_from(event).unwrap_err().to_string().contains("`teleported`"));
}

#[test]
fn a_request_is_read_from_json() {
    let request: api::StartRunRequest = read(json!({
        "name": "clerk", "model": null, "input": LARGE_NUMBERS.parse::<Value>().unwrap(),
        "session_metadata": {"customer": "7"}, "fork": {"run": "ab", "step": "3"},
        "attachments": [{"path": "a", "content": "-_8"}, {"path": "b", "content": "+/8="}],
    }))
    .unwrap();
    assert_eq!(request.model, None);
    assert_eq!(request.input.unwrap().text, LARGE_NUMBERS);
    assert_eq!(request.session_metadata["customer"], "7");
    assert_eq!(request.fork.unwrap().step, Some(3));
    assert!(request.attachments.iter().all(|file| file.content == [0xfb, 0xff]));
}

#[test]
fn a_request_that_does_not_fit_is_refused_with_the_name_of_its_field() {
    for (request, expected) in [
        (json!([]), "the message must be an object"),
        (json!({"mesage": "hi"}), "`mesage` is not a field of StartRunRequest"),
        (json!({"message": 7}), "`message` must be a string"),
        (json!({"approve_all": "false"}), "`approve_all` must be true or false"),
        (json!({"skills": "one"}), "`skills` must be a list"),
        (json!({"skills": ["one", null]}), "`skills.1` must be a string"),
        (json!({"session_metadata": {"customer": 7}}), "`session_metadata.customer` must be a string"),
        (json!({"fork": {"step": -1}}), "`fork.step` must be a whole number"),
        (json!({"fork": {"step": 4294967296_u64}}), "`fork.step` must be a whole number"),
        (json!({"attachments": [{"content": "?"}]}), "`attachments.0.content` must be in base64"),
        (json!({"workspace": [{"folder": "", "git_url": "u"}]}), "`workspace.0.git_url` cannot be given together"),
    ] {
        let error = read::<api::StartRunRequest>(request).unwrap_err();
        assert!(error.starts_with(expected), "{error}");
    }
}

#[test]
fn an_empty_message_of_any_type_is_written_and_read_back() {
    let is_plain = |name: &str| name.starts_with("abide.v1.") && name != "abide.v1.Json";
    for descriptor in pool().all_messages().filter(|message| is_plain(message.full_name())) {
        let written = to_value(&DynamicMessage::new(descriptor.clone())).unwrap();
        assert_eq!(to_value(&from_value(descriptor, written.clone()).unwrap()).unwrap(), written);
    }
}

#[test]
fn an_error_has_a_code_in_the_standard_details() {
    let status = api::with_details(Status::permission_denied("no"));
    let details = tonic_types::Status::decode(status.details()).unwrap();
    assert_eq!((details.code, details.message.as_str()), (Code::PermissionDenied.into(), "no"));
    let error: api::Error = details.details[0].to_msg().unwrap();
    assert_eq!(error, api::Error { code: "PERMISSION_DENIED".into(), message: "no".into() });

    let finer = api::with_details(api::with_code(Status::resource_exhausted("spent"), "BUDGET_EXCEEDED"));
    assert_eq!(api::Error::of(&finer).code, "BUDGET_EXCEEDED");
}

#[test]
fn a_long_message_stays_whole_and_the_details_stay_short() {
    let message = format!("x{}", "é".repeat(5000));
    let status = api::with_details(Status::not_found(&message));
    assert_eq!(api::Error::of(&status).message, message);
    assert!(status.details().len() < 2100);
}

#[test]
fn a_peers_error_keeps_its_code() {
    let error: PeerError = PeerErrorCode::BadSignature.because("it is false");
    assert_eq!(api::peer_error(api::status_of_peer_error(error.clone())), error);
    assert_eq!(api::peer_error(Status::not_found("gone")).code, PeerErrorCode::NotFound);
    assert_eq!(api::peer_error(Status::aborted("stopping")).code, PeerErrorCode::Unavailable);
}

use abide_proto::channel::MAX_TEXT_CHARS;
use abide_rules::senders::Addresses;
use jiff::Timestamp;
use serde_json::{Value, from_value, json};

use crate::{
    ChannelClient, MAX_MESSAGES_PER_REPLY, SendError, Template, WebhookEvent, fill_template, http::ProviderResponse,
    slack, split_into_messages, whatsapp,
};

/// The signatures are from Python's `hmac`.
#[test]
fn signatures_are_checked_as_each_provider_makes_them() {
    let body = r#"{"type":"url_verification","challenge":"é"}"#;
    let receive = |provider: &str, headers: &[(&'static str, &str)], now| {
        let spec = json!({"agent_ref": {"slug": "a"}, provider: {"phone_number_id": "1"}});
        let secrets = ["SLACK_SIGNING_SECRET", "WHATSAPP_APP_SECRET"].map(|key| (key.into(), "secret\n".into()));
        let headers = headers.iter().map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap())).collect();
        ChannelClient::new(from_value(spec).unwrap(), secrets.into()).receive(
            &headers,
            body.as_bytes(),
            Timestamp::from_second(now).unwrap(),
        )
    };
    let slack = [
        ("x-slack-request-timestamp", "1800000000"),
        ("x-slack-signature", "v0=9031c26317e9ecf0dfebc4572a7aef3046783aaec6284418c6b3bb615b3280cb"),
    ];
    assert_eq!(receive("slack", &slack, 1_800_000_300), Ok(vec![WebhookEvent::Challenge("é".into())]));
    assert!(receive("slack", &slack, 1_800_000_301).is_err());
    let whatsapp = "sha256=8d1cdd91185dbda7968704a2a2d8c015bc5aa200bd0e0e5886a31ff28ba00d0f";
    assert_eq!(receive("whatsapp", &[("x-hub-signature-256", whatsapp)], 0), Ok(Vec::new()));
    assert!(receive("whatsapp", &[("x-hub-signature-256", &whatsapp[..39])], 0).is_err());
}

#[test]
fn a_long_text_is_cut_into_pieces_that_fit() {
    assert_eq!(split_into_messages(" \n"), [] as [&str; 0]);
    for unit in ["a", "😀", "word ", "a line\n"] {
        let text = unit.repeat(10_000 / unit.len());
        let cut = split_into_messages(&text);
        assert!(cut.len() == 3 && cut.iter().all(|piece| piece.len() <= MAX_TEXT_CHARS));
        assert_eq!(cut.join(&unit[unit.trim_end().len()..]), text.trim());
        let cut = split_into_messages(&text.repeat(3));
        assert!(cut.len() == MAX_MESSAGES_PER_REPLY && cut[4].ends_with('…') && cut[4].len() <= MAX_TEXT_CHARS);
    }
}

#[test]
fn a_template_that_needs_more_than_a_send_can_give_is_unsupported() {
    let read = |category: &str, part: Value| {
        Template::read(
            &json!({"name": "t", "language": "en", "category": category, "components": [{"type": "BODY", "text": "Hi"}, part]}),
        )
    };
    let buttons = |button: Value| json!({"type": "BUTTONS", "buttons": [{"type": "QUICK_REPLY"}, button]});
    let fixed = buttons(json!({"type": "URL", "url": "https://a.example/"}));
    assert!(fill_template(&json!("t"), Ok(vec![read("UTILITY", fixed.clone())])).is_ok());
    for template in [
        read("AUTHENTICATION", fixed),
        read("UTILITY", buttons(json!({"type": "URL", "url": "https://a.example/{{1}}"}))),
        read("MARKETING", buttons(json!({"type": "COPY_CODE"}))),
        read("MARKETING", json!({"type": "CAROUSEL"})),
        read("UTILITY", json!({"type": "HEADER", "format": "TEXT", "text": "For {{1}}"})),
        read("UTILITY", json!({"type": "header", "format": "document"})),
    ] {
        assert!(fill_template(&json!("t"), Ok(vec![template])).unwrap_err().contains("cannot be sent from here"));
    }
    for value in ["", "a\nb", "a     b"] {
        assert!(
            fill_template(&json!({"name": "t", "language": "en", "parameters": [value]}), Err(String::new())).is_err()
        );
    }
}

fn answer(status: u16, body: Value) -> ProviderResponse {
    ProviderResponse { status: status.try_into().unwrap(), retry_after: None, body }
}

fn outcome_name<T>(outcome: Result<T, SendError>) -> &'static str {
    match outcome {
        Ok(_) => "accepted",
        Err(SendError::Deferred(..)) => "queued",
        Err(SendError::Refused(_)) => "refused",
        Err(SendError::Lost(_)) => "unknown",
    }
}

fn read_whatsapp(value: Value) -> Vec<WebhookEvent> {
    let spec = from_value(json!({"agent_ref": {"slug": "a"}, "whatsapp": {"phone_number_id": "1"}})).unwrap();
    whatsapp::read_change(&ChannelClient::new(spec, Default::default()), "2", &value)
}

#[test]
fn whatsapp_errors_are_queued_only_if_nothing_was_sent_and_the_cause_can_pass() {
    let cases: [(&str, u16, &[u64]); 6] = [
        ("queued", 401, &[0, 190]),
        ("queued", 403, &[10, 200, 299, 368, 131005, 131031]),
        ("queued", 500, &[3]),
        ("queued", 400, &[4, 80007, 130429, 131042, 131048, 131056]),
        ("refused", 400, &[100, 131026, 131047, 131049, 131050, 132001]),
        ("unknown", 500, &[1, 2, 131000, 131016, 999]),
    ];
    for (expected, status, codes) in cases {
        for code in codes {
            let refusal = answer(status, json!({"error": {"code": code}}));
            assert_eq!(outcome_name(whatsapp::outcome(&refusal)), expected, "{code}");

            let status = json!({
                "id": "wamid.1", "status": "failed", "recipient_user_id": "IN.1", "errors": [{"code": code}],
                "biz_opaque_callback_data": "00000000-0000-0000-0000-000000000001",
            });
            let [WebhookEvent::Undelivered(report)] = &read_whatsapp(json!({"statuses": [status]}))[..] else {
                panic!()
            };
            assert_eq!(report.can_be_retried, expected == "queued", "{code}");
        }
    }
}

#[test]
fn slack_errors_are_queued_only_if_nothing_was_sent_and_the_cause_can_pass() {
    let cases: [(&str, &[&str]); 3] = [
        ("queued", &["token_expired", "token_revoked", "invalid_auth", "missing_scope", "ratelimited"]),
        ("refused", &["channel_not_found", "is_archived", "msg_too_long"]),
        ("unknown", &["internal_error", "fatal_error"]),
    ];
    for (expected, errors) in cases {
        for error in errors {
            let refusal = answer(200, json!({"ok": false, "error": error}));
            assert_eq!(outcome_name(slack::outcome(&refusal)), expected, "{error}");
        }
    }
    let outcomes = [401, 404, 502].map(|status| outcome_name(slack::outcome(&answer(status, Value::Null))));
    assert_eq!(outcomes, ["queued", "refused", "unknown"]);
}

#[test]
fn each_form_of_notice_gives_the_previous_and_the_current_addresses() {
    let system = |from: &str, system: Value| json!({"messages": [{"id": "1", "from": from, "timestamp": "1", "type": "system", "system": system}]});
    let update = json!({"wa_id": "9100002", "user_id": {"previous": "IN.1", "current": "IN.2"}, "timestamp": "1"});
    let cases = [
        (system("9100001", json!({"type": "user_changed_number", "wa_id": "9100002"})), "+9100001", "+9100002"),
        (
            system("9100001", json!({"type": "user_changed_number", "wa_id": "9100002", "user_id": "IN.2"})),
            "+9100001",
            "IN.2 +9100002",
        ),
        (
            system("", json!({"type": "user_changed_user_id", "user_id": "IN.2", "previous_user_id": "IN.1"})),
            "IN.1",
            "IN.2",
        ),
        (json!({"user_id_update": [update]}), "IN.1", "IN.2 +9100002"),
    ];
    let listed = |addresses: &Addresses| addresses.iter().collect::<Vec<_>>().join(" ");
    for (value, previous, current) in cases {
        let [WebhookEvent::AddressChange(change)] = &read_whatsapp(value)[..] else { panic!("{previous}") };
        assert_eq!([listed(&change.previous), listed(&change.current.addresses)], [previous, current]);
    }
    // This says that another device has the account, and gives no address.
    assert!(read_whatsapp(system("9100001", json!({"type": "customer_identity_changed"}))).is_empty());
}

#[test]
fn a_user_id_is_taken_from_the_message_or_from_its_contact() {
    let message = json!({"id": "1", "from": "9100001", "timestamp": "1", "type": "text", "text": {"body": "hi"}});
    let contacts = json!([{"wa_id": "9100002", "user_id": "IN.2"}, {"wa_id": "9100001", "user_id": "IN.1"}]);
    let incoming = read_whatsapp(json!({"messages": [message], "contacts": contacts}));
    let [WebhookEvent::Message(message)] = &incoming[..] else { panic!() };
    assert_eq!(message.conversation, "IN.1");
}

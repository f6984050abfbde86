use abide_proto::channel::MOST_TEXT_CHARS;
use jiff::Timestamp;
use serde_json::{Value, from_value, json};

use crate::{Incoming, Line, MOST_PIECES, Template, fill, pieces};

/// The signatures are from Python's `hmac`.
#[test]
fn signatures_are_checked_as_each_provider_makes_them() {
    let body = r#"{"type":"url_verification","challenge":"é"}"#;
    let receive = |provider: &str, headers: &[(&'static str, &str)], now| {
        let spec = json!({"agent_ref": {"slug": "a"}, provider: {"phone_number_id": "1"}});
        let secrets = ["SLACK_SIGNING_SECRET", "WHATSAPP_APP_SECRET"].map(|key| (key.into(), "secret\n".into()));
        let headers = headers.iter().map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap())).collect();
        Line::new(from_value(spec).unwrap(), secrets.into()).receive(
            &headers,
            body.as_bytes(),
            Timestamp::from_second(now).unwrap(),
        )
    };
    let slack = [
        ("x-slack-request-timestamp", "1800000000"),
        ("x-slack-signature", "v0=9031c26317e9ecf0dfebc4572a7aef3046783aaec6284418c6b3bb615b3280cb"),
    ];
    assert_eq!(receive("slack", &slack, 1_800_000_300), Ok(vec![Incoming::Challenge("é".into())]));
    assert!(receive("slack", &slack, 1_800_000_301).is_err());
    let whatsapp = "sha256=8d1cdd91185dbda7968704a2a2d8c015bc5aa200bd0e0e5886a31ff28ba00d0f";
    assert_eq!(receive("whatsapp", &[("x-hub-signature-256", whatsapp)], 0), Ok(Vec::new()));
    assert!(receive("whatsapp", &[("x-hub-signature-256", &whatsapp[..39])], 0).is_err());
}

#[test]
fn a_long_text_is_cut_into_pieces_that_fit() {
    assert_eq!(pieces(" \n"), [] as [&str; 0]);
    for unit in ["a", "😀", "word ", "a line\n"] {
        let text = unit.repeat(10_000 / unit.len());
        let cut = pieces(&text);
        assert!(cut.len() == 3 && cut.iter().all(|piece| piece.len() <= MOST_TEXT_CHARS));
        assert_eq!(cut.join(&unit[unit.trim_end().len()..]), text.trim());
        let cut = pieces(&text.repeat(3));
        assert!(cut.len() == MOST_PIECES && cut[4].ends_with('…') && cut[4].len() <= MOST_TEXT_CHARS);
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
    assert!(fill(&json!("t"), Ok(vec![read("UTILITY", fixed.clone())])).is_ok());
    for template in [
        read("AUTHENTICATION", fixed),
        read("UTILITY", buttons(json!({"type": "URL", "url": "https://a.example/{{1}}"}))),
        read("MARKETING", buttons(json!({"type": "COPY_CODE"}))),
        read("MARKETING", json!({"type": "CAROUSEL"})),
        read("UTILITY", json!({"type": "HEADER", "format": "TEXT", "text": "For {{1}}"})),
        read("UTILITY", json!({"type": "header", "format": "document"})),
    ] {
        assert!(fill(&json!("t"), Ok(vec![template])).unwrap_err().contains("cannot be sent from here"));
    }
    for value in ["", "a\nb", "a     b"] {
        assert!(fill(&json!({"name": "t", "language": "en", "parameters": [value]}), Err(String::new())).is_err());
    }
}

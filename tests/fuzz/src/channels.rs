//! What WhatsApp and Slack say, and what a model asks to send there.

use abide_channel::{ChannelClient, Template, WebhookRejection, fill_template, split_into_messages};
use abide_proto::channel::{MAX_TEXT_CHARS, Provider};
use aws_lc_rs::hmac;
use serde_json::{Value, from_value, json};

const SECRET: &str = "a secret";

/// The bytes as a webhook, as an address and as an answer; and a listed template with a send of it.
pub fn channels(bytes: &[u8]) {
    webhook(bytes);
    let given = crate::inputs(bytes);
    for provider in [Provider::WhatsApp, Provider::Slack] {
        if let Ok(address) = provider.address(&given[0]) {
            assert_eq!(provider.address(&address), Ok(address));
        }
    }
    let answer = given[0].repeat(3 * MAX_TEXT_CHARS / given[0].len().max(1));
    assert!(split_into_messages(&answer).iter().all(|piece| (1..=MAX_TEXT_CHARS).contains(&piece.len())));

    let [listed, asked] = [&given[0], &given[given.len() - 1]].map(|text| text.parse::<Value>().unwrap_or_default());
    let template = Template::read(&listed);
    if let Ok(filled) = fill_template(&asked, Ok(vec![template.clone()])) {
        assert!(template.parameters.iter().all(|name| filled.parameters.contains_key(name)));
    }
}

/// It is signed here, since nothing else is read.
fn webhook(body: &[u8]) {
    let key = hmac::Key::new(hmac::HMAC_SHA256, SECRET.as_bytes());
    let sign = |prefix: &[u8]| hex::encode(hmac::sign(&key, &[prefix, body].concat()));
    let headers = [
        ("x-hub-signature-256", format!("sha256={}", sign(b""))),
        ("x-slack-signature", format!("v0={}", sign(b"v0:0:"))),
        ("x-slack-request-timestamp", "0".into()),
    ];
    let headers = headers.iter().map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap())).collect();
    for provider in ["whatsapp", "slack"] {
        let spec = from_value(json!({"agent_ref": {"slug": "a"}, provider: {"phone_number_id": "1"}})).unwrap();
        let secrets = ["WHATSAPP_APP_SECRET", "SLACK_SIGNING_SECRET"].map(|name| (name.into(), SECRET.into()));
        let received = ChannelClient::new(spec, secrets.into()).receive(&headers, body, Default::default());
        assert!(!matches!(received, Err(WebhookRejection::Unsigned(_))));
    }
}

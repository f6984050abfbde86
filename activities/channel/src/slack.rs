//! Slack: calls of its Web API, and the webhooks with its events and interactions.

use abide_proto::channel::Address;
use jiff::Timestamp;
use reqwest::header::HeaderMap;
use serde_json::{Value, json};
use url::Url;

use crate::{
    ApprovalClick, ChannelClient, IncomingFile, IncomingMessage, SendError, WebhookEvent, WebhookRejection,
    error_from_status, header,
    http::{CLIENT, ProviderResponse, exchange},
    items, text,
};

pub(crate) const BOT_TOKEN: &str = "SLACK_BOT_TOKEN";
pub const SIGNING_SECRET: &str = "SLACK_SIGNING_SECRET";
const BASE_URL: &str = "https://slack.com/api";
pub(crate) const FILE_HOSTS: &[&str] = &["files.slack.com"];
const MAX_SIGNATURE_AGE_SECONDS: u64 = 5 * 60;
/// Slack has not posted the message, because of throttling, a migration of the workspace, or a request that was cut short.
const TRANSIENT_ERRORS: &[&str] = &[
    "ratelimited",
    "rate_limited",
    "message_limit_exceeded",
    "org_login_required",
    "team_added_to_org",
    "request_timeout",
];
/// Slack has not posted the message, and will once the operator has renewed the token or its rights.
const TOKEN_ERRORS: &[&str] = &[
    "token_expired",
    "token_revoked",
    "invalid_auth",
    "not_authed",
    "account_inactive",
    "missing_scope",
    "not_allowed_token_type",
    "team_access_not_granted",
    "accesslimited",
    "ekm_access_denied",
];
const ENTITIES: [(&str, &str); 3] = [("&", "&amp;"), ("<", "&lt;"), (">", "&gt;")];

/// Returns the address that the channel names in place of Slack's.
pub(crate) fn own_base_url(client: &ChannelClient) -> Option<&str> {
    client.spec.slack.as_ref()?.base_url.as_deref()
}

pub(crate) async fn send(client: &ChannelClient, to: &Address, message_text: &str) -> Result<(), SendError> {
    // Otherwise Slack would fetch whatever address a model writes.
    let mut body = json!({"channel": to.recipient, "text": escape(message_text), "mrkdwn": false, "unfurl_links": false, "unfurl_media": false});
    if let Some(thread) = &to.thread {
        body["thread_ts"] = thread.as_str().into();
    }
    outcome(&call(client, "chat.postMessage", &body).await?)
}

/// Without this, `<!channel>` in a message's `text` would be a mention.
pub(crate) fn escape(message_text: &str) -> String {
    ENTITIES.iter().fold(message_text.to_owned(), |message_text, (sign, entity)| message_text.replace(sign, entity))
}

pub(crate) async fn call(client: &ChannelClient, method: &str, body: &Value) -> Result<ProviderResponse, SendError> {
    let base = own_base_url(client).unwrap_or(BASE_URL);
    let request = CLIENT.post(format!("{}/{method}", base.trim_end_matches('/')));
    let request = request.header("content-type", "application/json; charset=utf-8").body(body.to_string());
    exchange(request.bearer_auth(client.token()?)).await
}

pub(crate) fn outcome(answer: &ProviderResponse) -> Result<(), SendError> {
    let error = text(&answer.body["error"]);
    let why = format!("Slack answered `{error}`");
    Err(match error {
        _ if answer.body["ok"] == true => return Ok(()),
        "" => error_from_status(answer),
        _ if TRANSIENT_ERRORS.contains(&error) => SendError::Deferred(why, answer.retry_after),
        _ if TOKEN_ERRORS.contains(&error) => {
            SendError::Deferred(format!("{why}; check the channel's {BOT_TOKEN}"), None)
        }
        // Slack says of the first two that the message may have been posted.
        "internal_error" | "fatal_error" | "service_unavailable" => SendError::Lost(why),
        _ if answer.status.is_server_error() => SendError::Lost(why),
        _ => SendError::Refused(why),
    })
}

pub(crate) fn receive(
    client: &ChannelClient,
    headers: &HeaderMap,
    body: &[u8],
    now: Timestamp,
) -> Result<Vec<WebhookEvent>, WebhookRejection> {
    let signed_at = header(headers, "x-slack-request-timestamp").unwrap_or_default();
    let signature = header(headers, "x-slack-signature").and_then(|signature| signature.strip_prefix("v0="));
    client.verify(SIGNING_SECRET, &[format!("v0:{signed_at}:").as_bytes(), body].concat(), signature)?;
    if !signed_at.parse().is_ok_and(|at: i64| at.abs_diff(now.as_second()) <= MAX_SIGNATURE_AGE_SECONDS) {
        return Err(WebhookRejection::Unsigned("its time is over 5 minutes from this machine's".into()));
    }
    if header(headers, "content-type").is_some_and(|kind| kind.starts_with("application/x-www-form-urlencoded")) {
        return interaction(body);
    }
    let envelope = parse(body)?;
    Ok(Vec::from_iter(match text(&envelope["type"]) {
        "url_verification" => Some(WebhookEvent::Challenge(text(&envelope["challenge"]).into())),
        "event_callback" => message(&envelope).map(WebhookEvent::Message),
        _ => None,
    }))
}

fn parse(json: &[u8]) -> Result<Value, WebhookRejection> {
    serde_json::from_str(&abide_proto::broken_unicode::repair(json)).map_err(|_| WebhookRejection::Malformed)
}

/// An interaction is a form with JSON in its field `payload`. Slack's check of the certificate is a form without one.
fn interaction(body: &[u8]) -> Result<Vec<WebhookEvent>, WebhookRejection> {
    let Some((_, payload)) = url::form_urlencoded::parse(body).find(|(name, _)| name == "payload") else {
        return Ok(Vec::new());
    };
    Ok(Vec::from_iter(ApprovalClick::read(&parse(payload.as_bytes())?).map(WebhookEvent::ApprovalClick)))
}

/// Reads a person's direct message, or their mention of the app. Bots are ignored, since two could answer each other forever.
fn message(envelope: &Value) -> Option<IncomingMessage> {
    let event = &envelope["event"];
    let is_direct = event["type"] == "message" && event["channel_type"] == "im";
    let is_from_a_person =
        event["bot_id"].is_null() && matches!(text(&event["subtype"]), "" | "file_share" | "thread_broadcast");
    if !(is_direct || event["type"] == "app_mention") || !is_from_a_person {
        return None;
    }
    let conversation = event["channel"].as_str()?;
    let ts = event["ts"].as_str()?;
    let mut message_text = text(&event["text"]).to_owned();
    for own in items(&envelope["authorizations"]) {
        message_text = message_text.replace(&format!("<@{}>", text(&own["user_id"])), "");
    }
    let message_text =
        ENTITIES.iter().rev().fold(message_text, |message_text, (sign, entity)| message_text.replace(entity, sign));
    let file = |file: &Value| IncomingFile {
        name: file["name"].as_str().unwrap_or("a file").into(),
        media_type: text(&file["mimetype"]).into(),
        reference: own_address(file).unwrap_or_default().into(),
    };
    let thread = event["thread_ts"].as_str();
    let (thread, topic) = if is_direct {
        (thread, conversation.to_owned())
    } else {
        let thread = thread.unwrap_or(ts);
        (Some(thread), format!("{conversation}/{thread}"))
    };
    Some(IncomingMessage {
        // An edit that keeps its mention comes as another event, and is the same message.
        id: format!("{conversation}/{ts}"),
        sender: event["user"].as_str()?.into(),
        contact: None,
        conversation: conversation.into(),
        thread: thread.map(Into::into),
        topic,
        sent_at: Timestamp::from_second(ts.split('.').next()?.parse().ok()?).ok()?,
        text: message_text.trim().into(),
        files: items(&event["files"]).map(file).collect(),
    })
}

/// Returns the address of a file that the sender has uploaded, as in `/files-pri/TEAM-FILE/NAME`.
///
/// The sender chooses the address of an external file, and could name somebody else's file that the app can read.
fn own_address(file: &Value) -> Option<&str> {
    let address = file["url_private"].as_str()?;
    let url = Url::parse(address).ok()?;
    let id_in_path = url.path_segments()?.nth(1)?.rsplit('-').next()?;
    (file["is_external"] != true && file["id"] == id_in_path).then_some(address)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_thread_in_a_channel_is_a_topic_and_so_is_a_whole_direct_conversation() {
        let topic = |kind: &str, ts: &str, thread: Option<&str>| {
            let event = json!({"type": kind, "channel_type": "im", "channel": "C1", "user": "U1", "ts": ts, "thread_ts": thread});
            message(&json!({"event": event})).unwrap().topic
        };
        assert_eq!(topic("app_mention", "1.1", None), topic("app_mention", "2.2", Some("1.1")));
        assert_ne!(topic("app_mention", "1.1", None), topic("app_mention", "2.2", None));
        assert_eq!([topic("message", "1.1", None), topic("message", "2.2", Some("1.1"))], ["C1", "C1"]);
    }

    #[test]
    fn a_file_is_fetched_only_from_its_own_address() {
        let is_fetched = |path: &str, is_external: bool| {
            let address = format!("https://files.slack.com/files-pri/{path}");
            own_address(&json!({"id": "F1", "is_external": is_external, "url_private": address})).is_some()
        };
        assert!(is_fetched("T1-F1/a.pdf", false));
        assert!(!is_fetched("T1-F1/a.pdf", true));
        for other in ["T1-F2/a.pdf", "T1-F12/a.pdf", "T1-F2/T1-F1", "T1-F1/../T1-F2/a.pdf"] {
            assert!(!is_fetched(other, false), "{other}");
        }
    }
}

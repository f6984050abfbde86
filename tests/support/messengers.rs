//! Stand-ins for WhatsApp's Cloud API and Slack's Web API, written from their documentation. Like those, they refuse what is
//! not well formed. Their request log, and not abide's, says how often a message went out.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::{
        Arc, Mutex,
        atomic::{AtomicUsize, Ordering},
    },
    time::Duration,
};

use aws_lc_rs::hmac;
use axum::{
    Json, Router,
    extract::{Path, Query, State},
    http::{HeaderMap, StatusCode},
    response::{IntoResponse, Response},
    routing::{get, post},
};
use serde_json::{Value, json};
use tokio::sync::watch;

use crate::{Gate, serve, slack_blocks::error_in_blocks, within};

const NUMBER_ID: &str = "100000000000001";
const ACCOUNT_ID: &str = "200000000000002";
const TOKEN: &str = "s3cr3t-token";
const EXPIRED_TOKEN: &str = "expired-token";
const SECRET: &str = "s3cr3t-signing";
/// Far below the real one's, so that every list has several pages.
const PAGE: usize = 7;

#[derive(Clone)]
pub struct Messenger {
    pub url: String,
    state: Arc<Inner>,
}

#[derive(Default)]
struct Inner {
    /// The bodies of the messages that have gone out.
    sent: watch::Sender<Vec<Value>>,
    /// For the next sends: a status, the seconds to wait and a body, or None to take it.
    planned_errors: Mutex<VecDeque<Option<(u16, u32, Value)>>>,
    hold: Mutex<Option<Gate>>,
    /// None while that service is down.
    templates: Mutex<Option<Vec<Value>>>,
    /// For the next messages that WhatsApp accepts: the error with which it then fails to send one, or None to send it.
    late_errors: Mutex<VecDeque<Option<u32>>>,
    /// The statuses of those that it has failed to send.
    failures: watch::Sender<Vec<Value>>,
    accepted: AtomicUsize,
    /// Where WhatsApp posts its receipts.
    webhook: Mutex<Option<String>>,
    /// Slack's messages as its users see them now, each with its conversation's id and its `ts`. An ephemeral one has a `user`.
    shown_in_slack: watch::Sender<Vec<Value>>,
}

/// A webhook, signed.
#[derive(Clone)]
pub struct Posting {
    pub headers: Vec<(&'static str, String)>,
    pub body: String,
}

impl Messenger {
    /// The id of the one file that it has, on WhatsApp and under `/files/`.
    pub const PDF_ID: &str = "300000000000003";

    pub async fn start() -> Self {
        let state = Arc::new(Inner { templates: Some(Vec::new()).into(), ..Default::default() });
        let router = Router::new()
            .route("/v26.0/{number}/messages", post(whatsapp_message))
            .route(&format!("/v26.0/{NUMBER_ID}"), get(health))
            .route(&format!("/v26.0/{ACCOUNT_ID}/message_templates"), get(templates))
            .route(&format!("/v26.0/{}", Self::PDF_ID), get(media))
            .route(&format!("/files/{}", Self::PDF_ID), get(file))
            .route("/api/chat.postMessage", post(slack_message))
            .route("/api/chat.update", post(slack_update))
            .route("/api/chat.postEphemeral", post(slack_ephemeral_message));
        Self { url: serve(router.with_state(state.clone())).await, state }
    }

    /// The channels `wa` and `team` of this agent, and their credentials.
    pub fn yaml(&self, agent: &str) -> String {
        let (url, common) = (
            &self.url,
            format!("agent_ref: {agent}, enabled: true, proactive_messaging_enabled: true, staff: ['+91 98000 00001']"),
        );
        let secret = |value| format!("{{is_secret: true, value: {value}}}");
        let (token, signing) = (secret(TOKEN), secret(SECRET));
        format!(
            "kind: Environment
metadata: {{name: apps}}
spec:
  data: {{WHATSAPP_ACCESS_TOKEN: {token}, WHATSAPP_APP_SECRET: {signing}, WHATSAPP_VERIFY_TOKEN: knock, SLACK_BOT_TOKEN: {token}, SLACK_SIGNING_SECRET: {signing}}}
---
kind: AgentChannel
metadata: {{name: wa}}
spec: {{{common}, app_ref: apps, whatsapp: {{phone_number_id: {NUMBER_ID}, base_url: '{url}/v26.0'}}}}
---
kind: AgentChannel
metadata: {{name: team}}
spec: {{{common}, environment_refs: [apps], slack: {{base_url: '{url}/api'}}}}
"
        )
    }

    /// The same channels, with tokens that have expired.
    pub fn yaml_with_expired_tokens(&self, agent: &str) -> String {
        self.yaml(agent).replace(TOKEN, EXPIRED_TOKEN)
    }

    /// For the next messages that WhatsApp accepts. It does not send one that has an error code here.
    pub fn fail_after_accepting(&self, codes: &[Option<u32>]) {
        self.state.late_errors.lock().unwrap().extend(codes);
    }

    /// From now on, each message that goes out on WhatsApp is reported there as delivered.
    pub fn send_receipts_to(&self, webhook: &str) {
        *self.state.webhook.lock().unwrap() = Some(webhook.into());
    }

    /// Waits for the webhook that reports the failure of this number, from 1.
    pub async fn failure_report(&self, number: usize) -> Posting {
        let mut failures = self.state.failures.subscribe();
        let failures = within("a failure", failures.wait_for(|failures| failures.len() >= number)).await.unwrap();
        Posting::whatsapp("statuses", failures[number - 1].clone())
    }

    pub fn sent(&self) -> Vec<Value> {
        self.state.sent.borrow().clone()
    }

    /// Waits for this many.
    pub async fn await_sent(&self, count: usize) -> Vec<Value> {
        within("a message", self.state.sent.subscribe().wait_for(|sent| sent.len() >= count)).await.unwrap().clone()
    }

    /// Waits until Slack shows a message whose JSON has all of these texts, and returns the newest such message.
    pub async fn shown_in_slack(&self, texts: &[&str]) -> Value {
        let fits = |message: &Value| texts.iter().all(|text| message.to_string().contains(text));
        let mut shown = self.state.shown_in_slack.subscribe();
        let what = format!("a message with {texts:?}");
        let shown = within(&what, shown.wait_for(|shown| shown.iter().any(fits))).await.unwrap();
        shown.iter().rfind(|message| fits(message)).unwrap().clone()
    }

    /// For one send, after those that have been planned.
    pub fn fail(&self, status: u16, body: Value) {
        self.state.planned_errors.lock().unwrap().push_back(Some((status, 1, body)));
    }

    /// Likewise.
    pub fn throttle(&self, seconds: u32) {
        self.state.planned_errors.lock().unwrap().push_back(Some((429, seconds, Value::Null)));
    }

    /// Likewise.
    pub fn succeed(&self) {
        self.state.planned_errors.lock().unwrap().push_back(None);
    }

    pub fn whatsapp_error(code: u32, details: &str) -> Value {
        let data = json!({"messaging_product": "whatsapp", "details": details});
        json!({"error": {"message": format!("(#{code})"), "type": "OAuthException", "code": code, "error_data": data, "fbtrace_id": "A1"}})
    }

    /// The next message goes out, and its answer waits at this gate.
    pub fn hold_next(&self) -> Gate {
        self.state.hold.lock().unwrap().insert(Gate::default()).clone()
    }

    pub fn set_templates(&self, templates: Option<Vec<Value>>) {
        *self.state.templates.lock().unwrap() = templates;
    }

    pub fn template(name: &str, language: &str, body: &str) -> Value {
        let components = json!([{"type": "BODY", "text": body}]);
        json!({"id": "1", "name": name, "language": language, "status": "APPROVED", "category": "UTILITY", "components": components})
    }
}

impl Posting {
    /// `list` is `messages`, `statuses` or `user_id_update`.
    pub fn whatsapp(list: &str, item: Value) -> Self {
        Self::whatsapp_to(NUMBER_ID, list, item)
    }

    pub fn whatsapp_to(number_id: &str, list: &str, item: Value) -> Self {
        let metadata = json!({"display_phone_number": "15550783881", "phone_number_id": number_id});
        let value = json!({"messaging_product": "whatsapp", "metadata": metadata, list: [item]});
        let field = if list == "user_id_update" { list } else { "messages" };
        let entry = json!({"id": ACCOUNT_ID, "changes": [{"field": field, "value": value}]});
        let body = json!({"object": "whatsapp_business_account", "entry": [entry]}).to_string();
        Self { headers: vec![("x-hub-signature-256", format!("sha256={}", sign(&body)))], body }
    }

    /// `from` has no plus, as WhatsApp writes it.
    pub fn text_message(id: &str, from: &str, text: &str, age_seconds: i64) -> Value {
        let timestamp = (jiff::Timestamp::now().as_second() - age_seconds).to_string();
        json!({"from": from, "id": format!("wamid.{id}"), "timestamp": timestamp, "type": "text", "text": {"body": text}})
    }

    /// The system message with which WhatsApp reports a person's new number. Numbers have no plus.
    pub fn number_changed(previous_number: &str, number: &str, user_id: &str) -> Self {
        let body = format!("User A changed from {previous_number} to {number}");
        let system = json!({"type": "user_changed_number", "body": body, "wa_id": number, "user_id": user_id});
        let timestamp = jiff::Timestamp::now().as_second().to_string();
        let id = format!("wamid.changed.{number}");
        Self::whatsapp(
            "messages",
            json!({"from": previous_number, "id": id, "timestamp": timestamp, "type": "system", "system": system}),
        )
    }

    pub fn user_id_changed(previous: &str, current: &str) -> Self {
        let timestamp = jiff::Timestamp::now().as_second().to_string();
        let update = json!({"user_id": {"previous": previous, "current": current}, "timestamp": timestamp});
        Self::whatsapp("user_id_update", update)
    }

    pub fn slack(envelope: Value, age_seconds: i64) -> Self {
        Self::signed_by_slack(envelope.to_string(), age_seconds)
    }

    /// A user's click on the button with this label. Returns `None` if the message has no such button.
    pub fn slack_click(message: &Value, label: &str, user: &str) -> Option<Self> {
        let block = message["blocks"].as_array()?.iter().find(|block| block["type"] == "actions")?;
        let mut action = block["elements"].as_array()?.iter().find(|button| button["text"]["text"] == label)?.clone();
        action["block_id"] = "b1".into();
        action["action_ts"] = format!("{}.000001", jiff::Timestamp::now().as_second()).into();
        let container = json!({"type": "message", "message_ts": message["ts"], "channel_id": message["channel"], "is_ephemeral": false});
        let payload = json!({
            "type": "block_actions", "api_app_id": "A1", "team": {"id": "T1", "domain": "clinic"}, "trigger_id": "1.2.3",
            "user": {"id": user, "username": "somebody", "team_id": "T1"}, "container": container,
            "channel": {"id": message["channel"], "name": "approvals"}, "message": message, "actions": [action],
        });
        let form =
            url::form_urlencoded::Serializer::new(String::new()).append_pair("payload", &payload.to_string()).finish();
        let mut posting = Self::signed_by_slack(form, 0);
        posting.headers.push(("content-type", "application/x-www-form-urlencoded".into()));
        Some(posting)
    }

    fn signed_by_slack(body: String, age_seconds: i64) -> Self {
        let at = jiff::Timestamp::now().as_second() - age_seconds;
        let signature = format!("v0={}", sign(&format!("v0:{at}:{body}")));
        Self { headers: vec![("x-slack-request-timestamp", at.to_string()), ("x-slack-signature", signature)], body }
    }

    /// The number makes its `ts` its own.
    pub fn slack_event(number: u32, mut event: Value) -> Value {
        event["ts"] = format!("{}.{number:06}", jiff::Timestamp::now().as_second()).into();
        let authorizations = json!([{"team_id": "T1", "user_id": "UBOT", "is_bot": true}]);
        json!({"type": "event_callback", "team_id": "T1", "event_id": format!("Ev{number}"), "event": event, "authorizations": authorizations})
    }

    pub async fn to(&self, url: &str) -> (u16, String) {
        let response = self.send(url).await.unwrap();
        (response.status().as_u16(), response.text().await.unwrap())
    }

    async fn send(&self, url: &str) -> reqwest::Result<reqwest::Response> {
        let client = reqwest::Client::builder().tls_certs_only([]).build()?;
        let mut request = client.post(url).body(self.body.clone());
        if self.headers.iter().all(|(name, _)| *name != "content-type") {
            request = request.header("content-type", "application/json");
        }
        self.headers.iter().fold(request, |request, (name, value)| request.header(*name, value)).send().await
    }
}

fn sign(text: &str) -> String {
    hex::encode(hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, SECRET.as_bytes()), text.as_bytes()))
}

fn has_token(headers: &HeaderMap) -> bool {
    headers.get("authorization").is_some_and(|value| *value == format!("Bearer {TOKEN}"))
}

fn has_expired_token(headers: &HeaderMap) -> bool {
    headers.get("authorization").is_some_and(|value| *value == format!("Bearer {EXPIRED_TOKEN}"))
}

fn graph_error(status: u16, code: u32, details: &str) -> Response {
    (StatusCode::from_u16(status).unwrap(), Json(Messenger::whatsapp_error(code, details))).into_response()
}

impl Inner {
    async fn take(self: Arc<Self>, message: Value, receipt: Value) -> Response {
        if let Some((status, wait, body)) = self.planned_errors.lock().unwrap().pop_front().flatten() {
            return (StatusCode::from_u16(status).unwrap(), [("retry-after", wait.to_string())], Json(body))
                .into_response();
        }
        let hold = self.hold.lock().unwrap().take();
        let late_error = self.late_errors.lock().unwrap().pop_front().flatten();
        match late_error {
            Some(code) => self.failures.send_modify(|failures| failures.push(failed_status(&message, &receipt, code))),
            None => self.sent.send_modify(|sent| sent.push(message.clone())),
        }
        if receipt["ts"].is_string() {
            let mut shown = message.clone();
            shown["channel"] = receipt["channel"].clone();
            shown["ts"] = receipt["ts"].clone();
            self.shown_in_slack.send_modify(|all| all.push(shown));
        }
        if let Some(gate) = hold {
            gate.pass().await;
        }
        if let (Some(number_id), None) = (message["from_number_id"].as_str(), late_error) {
            let delivered = Posting::whatsapp_to(number_id, "statuses", status(&message, &receipt, "delivered"));
            tokio::spawn(self.post_until_taken(delivered));
        }
        Json(receipt).into_response()
    }

    async fn post_until_taken(self: Arc<Self>, posting: Posting) {
        loop {
            tokio::time::sleep(Duration::from_millis(50)).await;
            let Some(webhook) = self.webhook.lock().unwrap().clone() else { continue };
            if posting.send(&webhook).await.is_ok_and(|response| !response.status().is_server_error()) {
                return;
            }
        }
    }
}

fn failed_status(message: &Value, receipt: &Value, code: u32) -> Value {
    let mut status = status(message, receipt, "failed");
    status["errors"] =
        json!([{"code": code, "title": "Not sent", "message": "Not sent", "error_data": {"details": "Not sent."}}]);
    status
}

/// It names the recipient only in the way that the message did.
fn status(message: &Value, receipt: &Value, word: &str) -> Value {
    let mut status = json!({
        "id": receipt["messages"][0]["id"], "status": word, "timestamp": jiff::Timestamp::now().as_second().to_string(),
        "biz_opaque_callback_data": message["biz_opaque_callback_data"],
    });
    match message["to"].as_str() {
        Some(number) => status["recipient_id"] = number.trim_start_matches('+').into(),
        None => status["recipient_user_id"] = message["recipient"].clone(),
    }
    status
}

async fn whatsapp_message(
    State(state): State<Arc<Inner>>,
    Path(number): Path<String>,
    headers: HeaderMap,
    Json(mut message): Json<Value>,
) -> Response {
    if !has_token(&headers) {
        return graph_error(401, 190, "The access token is not valid.");
    }
    let is_addressed = message["to"].as_str().is_some_and(|to| to.starts_with('+')) || message["recipient"].is_string();
    if message["messaging_product"] != "whatsapp" || !is_addressed {
        return graph_error(400, 100, "Invalid parameter");
    }
    match message["type"].as_str() {
        Some("text")
            if message["text"]["body"].as_str().is_some_and(|text| (1..=4096).contains(&text.chars().count())) => {}
        Some("template") => {
            let (asked, known) = (&message["template"], state.templates.lock().unwrap().clone());
            let is_it = |it: &Value| it["name"] == asked["name"] && it["language"] == asked["language"]["code"];
            if known.is_some_and(|known| !known.iter().any(is_it)) {
                return graph_error(404, 132001, "No such template in this language.");
            }
        }
        _ => return graph_error(400, 100, "Invalid parameter"),
    }
    message["from_number_id"] = number.into();
    let id = format!("wamid.out.{}", state.accepted.fetch_add(1, Ordering::Relaxed));
    let receipt =
        json!({"messaging_product": "whatsapp", "contacts": [{"input": message["to"]}], "messages": [{"id": id}]});
    state.take(message, receipt).await
}

async fn health(Query(query): Query<BTreeMap<String, String>>) -> Json<Value> {
    assert_eq!(query["fields"], "health_status");
    let entities = json!([{"entity_type": "PHONE_NUMBER", "id": NUMBER_ID}, {"entity_type": "WABA", "id": ACCOUNT_ID}]);
    Json(json!({"health_status": {"can_send_message": "AVAILABLE", "entities": entities}, "id": NUMBER_ID}))
}

async fn media(headers: HeaderMap) -> Response {
    if !has_token(&headers) {
        return graph_error(401, 190, "The access token is not valid.");
    }
    let url = format!("http://{}/files/{}", headers["host"].to_str().unwrap(), Messenger::PDF_ID);
    Json(json!({"messaging_product": "whatsapp", "url": url, "mime_type": "application/pdf"})).into_response()
}

async fn file(headers: HeaderMap) -> Response {
    if has_token(&headers) { "%PDF-1.4\n".into_response() } else { StatusCode::UNAUTHORIZED.into_response() }
}

async fn templates(
    State(state): State<Arc<Inner>>,
    headers: HeaderMap,
    Query(query): Query<BTreeMap<String, String>>,
) -> Response {
    let Some(all) = state.templates.lock().unwrap().clone().filter(|_| has_token(&headers)) else {
        return graph_error(503, 2, &format!("The service is down, {TOKEN}."));
    };
    let from = query.get("after").map_or(0, |cursor| cursor.parse().unwrap());
    let mut paging = json!({"cursors": {"before": from.to_string(), "after": (from + PAGE).to_string()}});
    if from + PAGE < all.len() {
        paging["next"] = "https://graph.invalid/next".into();
    }
    Json(json!({"data": all.into_iter().skip(from).take(PAGE).collect::<Value>(), "paging": paging})).into_response()
}

/// Returns the error that all of Slack's methods for messages give for this request.
fn error_in_slack_request(headers: &HeaderMap, message: &Value) -> Option<&'static str> {
    if has_expired_token(headers) {
        Some("token_expired")
    } else if !has_token(headers) {
        Some("invalid_auth")
    } else if !message["channel"].as_str().is_some_and(|id| id.starts_with(['C', 'D', 'U', '#'])) {
        Some("channel_not_found")
    } else if message["text"].as_str().is_none_or(str::is_empty) {
        Some("no_text")
    } else {
        error_in_blocks(&message["blocks"])
    }
}

fn slack_error(error: &str) -> Response {
    Json(json!({"ok": false, "error": error})).into_response()
}

async fn slack_message(State(state): State<Arc<Inner>>, headers: HeaderMap, Json(message): Json<Value>) -> Response {
    if let Some(error) = error_in_slack_request(&headers, &message) {
        return slack_error(error);
    }
    // Slack answers with the conversation's id, also for a `#name` or a user's id.
    let conversation = match message["channel"].as_str().unwrap().split_at(1) {
        ("#", name) => format!("C{}", name.to_uppercase()),
        ("U", user) => format!("D{user}"),
        (kind, rest) => format!("{kind}{rest}"),
    };
    let ts = format!("1700000000.{:06}", state.accepted.fetch_add(1, Ordering::Relaxed));
    state.take(message, json!({"ok": true, "channel": conversation, "ts": ts})).await
}

async fn slack_update(State(state): State<Arc<Inner>>, headers: HeaderMap, Json(update): Json<Value>) -> Response {
    if let Some(error) = error_in_slack_request(&headers, &update) {
        return slack_error(error);
    }
    if update["channel"].as_str().unwrap().starts_with(['#', 'U']) {
        return slack_error("channel_not_found");
    }
    if update["text"].as_str().unwrap().chars().count() > 4000 {
        return slack_error("msg_too_long");
    }
    let is_updated = state.shown_in_slack.send_if_modified(|shown| {
        let is_meant = |message: &Value| message["channel"] == update["channel"] && message["ts"] == update["ts"];
        let Some(message) = shown.iter_mut().find(|message| is_meant(message)) else { return false };
        message["text"] = update["text"].clone();
        message["blocks"] = update["blocks"].clone();
        true
    });
    if !is_updated {
        return slack_error("message_not_found");
    }
    Json(json!({"ok": true, "channel": update["channel"], "ts": update["ts"]})).into_response()
}

async fn slack_ephemeral_message(
    State(state): State<Arc<Inner>>,
    headers: HeaderMap,
    Json(message): Json<Value>,
) -> Response {
    if let Some(error) = error_in_slack_request(&headers, &message) {
        return slack_error(error);
    }
    if !message["user"].as_str().is_some_and(|id| id.starts_with(['U', 'W'])) {
        return slack_error("user_not_in_channel");
    }
    state.shown_in_slack.send_modify(|shown| shown.push(message));
    Json(json!({"ok": true, "message_ts": "1700000001.000001"})).into_response()
}

//! WhatsApp's Cloud API: messages, templates and webhooks.

use abide_proto::{
    channel::{Address, Content, FilledTemplate},
    document::{Provider, WhatsAppSpec},
    id::RunId,
};
use jiff::Timestamp;
use reqwest::header::HeaderMap;
use serde_json::{Value, json};
use url::Url;

use crate::{
    Incoming, Line, Message, OUTSIDE_WINDOW, Rejection, Template, Unsent, header,
    http::{CLIENT, exchange},
    items, text,
};

pub(crate) const ACCESS_TOKEN: &str = "WHATSAPP_ACCESS_TOKEN";
pub(crate) const APP_SECRET: &str = "WHATSAPP_APP_SECRET";
pub(crate) const VERIFY_TOKEN: &str = "WHATSAPP_VERIFY_TOKEN";
const BASE_URL: &str = "https://graph.facebook.com/v26.0";
/// Of 100 templates each.
const MOST_PAGES: usize = 10;

/// Limits of the app, the account, the number and the pair, and maintenance.
const FOR_NOW: [u64; 5] = [4, 80007, 130429, 131056, 131057];
/// Failures of Meta's own, of which it does not say that nothing was sent.
const IN_DOUBT: [u64; 5] = [1, 2, 131000, 131016, 133004];
const WINDOW_CLOSED: u64 = 131047;

fn spec(line: &Line) -> &WhatsAppSpec {
    line.spec.whatsapp.as_ref().expect("the line is WhatsApp's")
}

fn url(line: &Line, path: &str) -> String {
    format!("{}/{path}", spec(line).base_url.as_deref().unwrap_or(BASE_URL).trim_end_matches('/'))
}

pub(crate) async fn send(line: &Line, to: &Address, content: &Content, run: RunId) -> Result<(), Unsent> {
    let (kind, content) = match content {
        Content::Text(words) => ("text", json!({"body": words, "preview_url": false})),
        Content::Template(filled) => ("template", template(filled)),
    };
    let whom = if to.recipient.starts_with('+') { "to" } else { "recipient" };
    let body = json!({
        "messaging_product": "whatsapp", "recipient_type": "individual", whom: to.recipient,
        "biz_opaque_callback_data": run, "type": kind, kind: content,
    });
    let request = CLIENT.post(url(line, &format!("{}/messages", spec(line).phone_number_id))).json(&body);
    let answer = exchange(request.bearer_auth(line.credential(ACCESS_TOKEN).map_err(Unsent::Refused)?)).await?;
    let error = &answer.body["error"];
    Err(match error["code"].as_u64() {
        None if answer.status.is_success() && answer.body["messages"][0]["id"].is_string() => return Ok(()),
        None => answer.by_status(),
        Some(code) if FOR_NOW.contains(&code) => Unsent::Deferred(reason(error), answer.retry_after),
        Some(code) if IN_DOUBT.contains(&code) || answer.status.is_server_error() => Unsent::Lost(reason(error)),
        Some(_) => Unsent::Refused(reason(error)),
    })
}

fn template(FilledTemplate { name, language, parameters, header_image_link }: &FilledTemplate) -> Value {
    let mut parameters: Vec<_> = parameters.iter().map(|(key, value)| (key.parse::<u32>().ok(), key, value)).collect();
    parameters.sort();
    let parameter = |(position, name, value): &(Option<u32>, &String, &String)| match position {
        Some(_) => json!({"type": "text", "text": value}),
        None => json!({"type": "text", "text": value, "parameter_name": name}),
    };
    let image = |link| json!({"type": "header", "parameters": [{"type": "image", "image": {"link": link}}]});
    let body = json!({"type": "body", "parameters": parameters.iter().map(parameter).collect::<Value>()});
    let components: Value =
        header_image_link.iter().map(image).chain((!parameters.is_empty()).then_some(body)).collect();
    json!({"name": name, "language": {"code": language}, "components": components})
}

fn reason(error: &Value) -> String {
    if error["code"] == WINDOW_CLOSED {
        return OUTSIDE_WINDOW.into();
    }
    let words = error["error_data"]["details"].as_str().unwrap_or(text(&error["message"]));
    format!("WhatsApp answered with error {}: {words}", error["code"])
}

pub(crate) async fn templates(line: &Line) -> Result<Vec<Template>, String> {
    let account = match &spec(line).business_account_id {
        Some(account) => account.clone(),
        None => {
            let health = get(line, &spec(line).phone_number_id, &[("fields", "health_status")]).await?;
            let account = items(&health["health_status"]["entities"]).find(|entity| entity["entity_type"] == "WABA");
            let id = account.and_then(|account| text(&account["id"]).parse::<u64>().ok());
            id.ok_or("WhatsApp did not name the number's account; set `whatsapp.business_account_id`")?.to_string()
        }
    };
    let (mut all, mut after) = (Vec::new(), None::<String>);
    for _ in 0..MOST_PAGES {
        let fields = "name,language,status,category,components";
        let mut query = vec![("fields", fields), ("status", "APPROVED"), ("limit", "100")];
        query.extend(after.as_deref().map(|cursor| ("after", cursor)));
        let page = get(line, &format!("{account}/message_templates"), &query).await?;
        let listed = page["data"].as_array().ok_or("WhatsApp's answer has no list")?;
        all.extend(listed.iter().filter(|it| text(&it["status"]).eq_ignore_ascii_case("approved")).map(Template::read));
        // By its cursor and not by `next`, so that the token goes to no other address.
        match page["paging"]["cursors"]["after"].as_str().filter(|_| page["paging"]["next"].is_string()) {
            Some(cursor) => after = Some(cursor.into()),
            None => return Ok(all),
        }
    }
    Err(format!("the account has over {MOST_PAGES}00 templates"))
}

async fn get(line: &Line, path: &str, query: &[(&str, &str)]) -> Result<Value, String> {
    let url = Url::parse_with_params(&url(line, path), query).map_err(|error| error.to_string())?;
    match exchange(CLIENT.get(url).bearer_auth(line.credential(ACCESS_TOKEN)?)).await {
        Ok(answer) if answer.status.is_success() => Ok(answer.body),
        Ok(answer) if answer.body["error"].is_object() => Err(reason(&answer.body["error"])),
        Ok(answer) => Err(format!("WhatsApp answered {}", answer.status)),
        Err(Unsent::Deferred(why, _) | Unsent::Refused(why) | Unsent::Lost(why)) => Err(why),
    }
}

pub(crate) fn subscribe(line: &Line, query: &str) -> Result<String, Rejection> {
    let field = |name: &str| {
        url::form_urlencoded::parse(query.as_bytes())
            .find(|(key, _)| key == name)
            .map(|(_, value)| value)
            .unwrap_or_default()
    };
    let token = line.credential(VERIFY_TOKEN).map_err(Rejection::Unsigned)?;
    let is_ours =
        aws_lc_rs::constant_time::verify_slices_are_equal(token.as_bytes(), field("hub.verify_token").as_bytes());
    match is_ours.is_ok() && field("hub.mode") == "subscribe" {
        true => Ok(field("hub.challenge").into()),
        false => Err(Rejection::Unsigned(format!("it does not have the {VERIFY_TOKEN}"))),
    }
}

/// An app has one webhook for all its numbers. This takes what is for the line's own.
pub(crate) fn receive(line: &Line, headers: &HeaderMap, body: &[u8]) -> Result<Vec<Incoming>, Rejection> {
    let signature = header(headers, "x-hub-signature-256").and_then(|signature| signature.strip_prefix("sha256="));
    line.verify(APP_SECRET, body, signature)?;
    let payload: Value = serde_json::from_slice(body).map_err(|_| Rejection::Malformed)?;
    let changes = items(&payload["entry"]).flat_map(|entry| items(&entry["changes"]));
    let values = changes.filter(|change| change["field"] == "messages").map(|change| &change["value"]);
    let mut incoming = Vec::new();
    for value in values.filter(|value| value["metadata"]["phone_number_id"] == *spec(line).phone_number_id) {
        incoming.extend(items(&value["messages"]).filter_map(message).map(Incoming::Message));
        incoming.extend(items(&value["statuses"]).filter(|status| status["status"] == "failed").filter_map(|status| {
            Some(Incoming::Undelivered {
                run: text(&status["biz_opaque_callback_data"]).parse().ok()?,
                recipient: person(status, "recipient_id", "recipient_user_id")?,
                why: line.masked(&reason(&status["errors"][0])),
            })
        }));
    }
    Ok(incoming)
}

fn person(about: &Value, number: &str, user_id: &str) -> Option<String> {
    [number, user_id].into_iter().find_map(|key| Provider::WhatsApp.address(text(&about[key])).ok())
}

/// None for what asks for no answer, such as a reaction.
fn message(message: &Value) -> Option<Message> {
    let kind = text(&message["type"]);
    let content = &message[kind];
    let words = match kind {
        "reaction" | "system" | "edit" | "revoke" => return None,
        "unsupported" if content["type"] == "edit" => return None,
        "text" => text(&content["body"]).into(),
        "button" => text(&content["text"]).into(),
        "interactive" if let Some(title) = content[text(&content["type"])]["title"].as_str() => title.into(),
        "location" => format!("[The sender has shared a location: {content}]"),
        _ => format!("{}\n[The sender has sent something that you cannot open: {kind}.]", text(&content["caption"])),
    };
    let sender = person(message, "from", "from_user_id")?;
    Some(Message {
        id: message["id"].as_str()?.into(),
        conversation: sender.clone(),
        sender,
        thread: None,
        sent_at: Timestamp::from_second(text(&message["timestamp"]).parse().ok()?).ok()?,
        text: words.trim().into(),
    })
}

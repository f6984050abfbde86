//! WhatsApp's Cloud API and Slack's Web API: sending, templates, approvals, and reading their webhooks.
//!
//! Neither takes an idempotency key. So a message counts as not sent only where the provider says why it turned it away.

mod approval_message;
mod files;
mod http;
mod slack;
mod slack_approvals;
pub mod standard_webhooks;
mod template;
pub mod trigger_signatures;
mod whatsapp;
mod whatsapp_addresses;

use std::time::Duration;

use abide_documents::ChannelSpec;
use abide_mask::Mask;
use abide_proto::{
    channel::{Address, Content, FailureReport, MAX_TEXT_CHARS, Provider},
    id::RunId,
    json::items,
    placeholders::Values,
};
use abide_rules::senders::{AddressChange, Contact};
pub use approval_message::{ApprovalClick, ApprovalMessage, PostedMessage};
use aws_lc_rs::hmac;
use jiff::Timestamp;
use reqwest::header::HeaderMap;
pub use slack::SIGNING_SECRET as SLACK_SIGNING_SECRET;
pub use template::{Template, fill_template};

/// How many messages a long answer may take.
const MAX_MESSAGES_PER_REPLY: usize = 5;
const TEMPLATE_TIMEOUT: Duration = Duration::from_secs(5);

pub const OUTSIDE_WINDOW: &str = "WhatsApp takes free text only within 24 hours of the recipient's last message; send an \
                                  approved template instead";

/// A channel with its credentials.
pub struct ChannelClient {
    spec: ChannelSpec,
    credentials: Values,
}

/// Why a message is not known to have been accepted.
#[derive(Debug, PartialEq)]
pub enum SendError {
    /// It was not sent, and may be sent later. The duration is the delay that the provider asks for.
    Deferred(String, Option<Duration>),
    /// It was not sent, and another try would not help.
    Refused(String),
    /// It may have been sent.
    Lost(String),
}

/// What a webhook brings.
#[derive(Debug, PartialEq)]
pub enum WebhookEvent {
    /// The response must echo this, as proof that the address is the channel's.
    Challenge(String),
    Message(IncomingMessage),
    AddressChange(AddressChange),
    /// A message of this run has reached its recipient.
    Delivered {
        run: RunId,
        provider_id: String,
    },
    Undelivered(FailureReport),
    ApprovalClick(ApprovalClick),
}

/// A message that a person has sent to the channel.
#[derive(Debug, PartialEq)]
pub struct IncomingMessage {
    pub id: String,
    pub sender: String,
    /// On WhatsApp, the addresses by which the store tells who the sender is.
    pub contact: Option<Contact>,
    /// Where the answer goes: the sender, or a conversation with others.
    pub conversation: String,
    pub thread: Option<String>,
    /// A sender's messages with the same topic share a session. It is the conversation, or a thread among others.
    pub topic: String,
    pub sent_at: Timestamp,
    pub text: String,
    pub files: Vec<IncomingFile>,
}

/// A file that a message refers to.
#[derive(Debug, PartialEq)]
pub struct IncomingFile {
    pub name: String,
    pub media_type: String,
    /// This is the address on Slack, and the id of the media on WhatsApp.
    pub reference: String,
}

/// Why a webhook is rejected.
#[derive(Debug, PartialEq)]
pub enum WebhookRejection {
    /// The text is for the operator. The webhook's sender is told nothing.
    Unsigned(String),
    Malformed,
}

impl ChannelClient {
    pub fn new(spec: ChannelSpec, credentials: Values) -> Self {
        Self { spec, credentials }
    }

    /// Lists the credentials that the channel needs and has no value for.
    pub fn missing_credentials(&self) -> Vec<&'static str> {
        self.keys().iter().copied().filter(|key| self.credential(key).is_err()).collect()
    }

    /// Says why the channel cannot send at all, if that is so.
    pub fn why_it_cannot_send(&self) -> Option<String> {
        self.credential(self.keys()[0]).err()
    }

    /// Sends once. What the provider reports later names `run`, and the id that this returns. Slack reports nothing later.
    pub async fn send(&self, to: &Address, content: &Content, run: RunId) -> Result<Option<String>, SendError> {
        let sent = match (self.spec.provider(), content) {
            (Provider::WhatsApp, _) => whatsapp::send(self, to, content, run).await.map(Some),
            (Provider::Slack, Content::Text(text)) => slack::send(self, to, text).await.map(|()| None),
            (Provider::Slack, Content::Template(_)) => {
                Err(SendError::Refused("Slack has no templates; send `text`".into()))
            }
        };
        sent.map_err(|error| self.masked_error(error))
    }

    /// Lists the approved templates, sorted by name and language.
    pub async fn templates(&self) -> Result<Vec<Template>, String> {
        if self.spec.provider() == Provider::Slack {
            return Ok(Vec::new());
        }
        let read = tokio::time::timeout(TEMPLATE_TIMEOUT, whatsapp::templates(self)).await;
        let mut all = read.unwrap_or(Err("WhatsApp did not answer in 5 s".into())).map_err(|why| self.masked(&why))?;
        all.sort_by(|a, b| (&a.name, &a.language).cmp(&(&b.name, &b.language)));
        Ok(all)
    }

    /// Nothing of the body is read before its signature has been checked.
    pub fn receive(
        &self,
        headers: &HeaderMap,
        body: &[u8],
        now: Timestamp,
    ) -> Result<Vec<WebhookEvent>, WebhookRejection> {
        match self.spec.provider() {
            Provider::WhatsApp => whatsapp::receive(self, headers, body),
            Provider::Slack => slack::receive(self, headers, body, now),
        }
    }

    /// Returns what to echo to WhatsApp's check of the address, which is a GET.
    pub fn subscribe(&self, query: &str) -> Result<String, WebhookRejection> {
        whatsapp::subscribe(self, query)
    }

    /// Lists the names of the credentials. The first is the token for sending.
    fn keys(&self) -> &'static [&'static str] {
        match self.spec.provider() {
            Provider::WhatsApp => &[whatsapp::ACCESS_TOKEN, whatsapp::APP_SECRET, whatsapp::VERIFY_TOKEN],
            Provider::Slack => &[slack::BOT_TOKEN, slack::SIGNING_SECRET],
        }
    }

    fn credential(&self, key: &str) -> Result<&str, String> {
        let value = self.credentials.get(key).map(|value| value.trim()).filter(|value| !value.is_empty());
        value.ok_or_else(|| format!("the channel has no {key}; put it into an Environment that the channel names"))
    }

    /// A message waits for a token that is missing or malformed, as it does for one that has expired.
    fn token(&self) -> Result<&str, SendError> {
        let key = self.keys()[0];
        let token = self.credential(key).map_err(|why| SendError::Deferred(why, None))?;
        if !token.bytes().all(|byte| byte.is_ascii_graphic()) {
            return Err(SendError::Deferred(format!("the channel's {key} has characters that no token has"), None));
        }
        Ok(token)
    }

    fn masked_error(&self, error: SendError) -> SendError {
        match error {
            SendError::Deferred(why, wait) => SendError::Deferred(self.masked(&why), wait),
            SendError::Refused(why) => SendError::Refused(self.masked(&why)),
            SendError::Lost(why) => SendError::Lost(self.masked(&why)),
        }
    }

    fn masked(&self, text: &str) -> String {
        Mask::new(self.keys().iter().filter_map(|key| Some((*key, self.credential(key).ok()?)))).excerpt(text, 500)
    }

    /// Checks an HMAC-SHA256 signature that is written in hex.
    fn verify(&self, key: &str, signed: &[u8], signature: Option<&str>) -> Result<(), WebhookRejection> {
        let secret =
            hmac::Key::new(hmac::HMAC_SHA256, self.credential(key).map_err(WebhookRejection::Unsigned)?.as_bytes());
        let signature = signature.and_then(|hex| hex::decode(hex).ok()).unwrap_or_default();
        hmac::verify(&secret, signed, &signature)
            .map_err(|_| WebhookRejection::Unsigned(format!("it is not signed with {key}")))
    }
}

/// Splits a text into messages, at the ends of lines or words where that can be done. What does not fit the last is left out.
pub fn split_into_messages(text: &str) -> Vec<String> {
    let mut pieces = Vec::new();
    let mut rest = text.trim();
    // The length is counted in bytes, since the providers do not say how they count.
    while rest.len() > MAX_TEXT_CHARS {
        let room = &rest[..rest.floor_char_boundary(MAX_TEXT_CHARS - 4)];
        let late = |mark| room.rfind(mark).filter(|at| *at > room.len() / 2);
        let (piece, tail) = rest.split_at(late('\n').or_else(|| late(' ')).unwrap_or(room.len()));
        if pieces.len() + 1 == MAX_MESSAGES_PER_REPLY {
            pieces.push(format!("{piece} …"));
            return pieces;
        }
        pieces.push(piece.into());
        rest = tail.trim_start();
    }
    pieces.extend((!rest.is_empty()).then(|| rest.into()));
    pieces
}

/// Classifies a response that is not in the provider's format. If it refuses the credentials, the message waits.
fn error_from_status(answer: &http::ProviderResponse) -> SendError {
    match answer.error_from_status() {
        SendError::Refused(why) if matches!(answer.status.as_u16(), 401 | 403 | 407) => SendError::Deferred(why, None),
        other => other,
    }
}

fn header<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok()
}

fn text(value: &serde_json::Value) -> &str {
    value.as_str().unwrap_or_default()
}

#[cfg(test)]
mod tests;

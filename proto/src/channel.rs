//! Messages that go out through a channel, their recipients, and the outcome of sending them.

use std::{collections::BTreeMap, time::Duration};

use serde::{Deserialize, Serialize};

use crate::{backoff::ExponentialBackoff, id::RunId};

/// The length of one message that both providers accept.
pub const MAX_TEXT_CHARS: usize = 4000;
const RETRY_BACKOFF: ExponentialBackoff =
    ExponentialBackoff { first_delay: Duration::from_secs(1), max_delay: Duration::from_secs(300) };

/// How long to wait before a message is sent again, given how often the provider has deferred it before.
pub fn retry_delay(earlier_refusals: u32) -> Duration {
    RETRY_BACKOFF.delay(earlier_refusals)
}

/// WhatsApp's report that it has not delivered a message that it had accepted.
#[derive(Debug, PartialEq)]
pub struct FailureReport {
    pub run: RunId,
    /// The id that WhatsApp gave the message when it accepted it.
    pub provider_id: String,
    pub recipient: String,
    pub reason: String,
    /// The message was certainly not sent, and the cause is transient.
    pub can_be_retried: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Address {
    /// The slug of an AgentChannel.
    pub channel: String,
    pub recipient: String,
    pub thread: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Content {
    Text(String),
    Template(FilledTemplate),
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct FilledTemplate {
    pub name: String,
    pub language: String,
    /// By name, or by position from `1`.
    pub parameters: BTreeMap<String, String>,
    pub header_image_link: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum SendOutcome {
    /// The provider has taken it.
    Accepted,
    /// The provider has deferred it, and the worker tries again.
    Queued,
    Refused,
    /// It was sent, and no answer came. It is never sent again.
    Unknown,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display, strum::EnumString)]
#[strum(ascii_case_insensitive)]
pub enum Provider {
    WhatsApp,
    Slack,
}

impl Provider {
    /// The kind of a sender, as callers and role bindings name it. WhatsApp gives only an id for a hidden number.
    pub fn sender_kind(self, address: &str) -> &'static str {
        match self {
            Self::WhatsApp if address.starts_with('+') => "whatsapp_phone",
            Self::WhatsApp => "whatsapp_user_id",
            Self::Slack => "slack_user_id",
        }
    }

    pub fn of_sender(kind: &str) -> Option<Self> {
        match kind {
            "whatsapp_phone" | "whatsapp_user_id" => Some(Self::WhatsApp),
            "slack_user_id" => Some(Self::Slack),
            _ => None,
        }
    }

    /// Normalizes a recipient. A number gets its plus, without which WhatsApp may prepend the business's country code.
    pub fn address(self, written: &str) -> Result<String, String> {
        let written = written.trim();
        let is_user_id = |(country, id): (&str, &str)| {
            let is_country = country.len() == 2 && country.bytes().all(|byte| byte.is_ascii_uppercase());
            is_country
                && (1..=132).contains(&id.len())
                && id.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'.')
        };
        match self {
            Self::WhatsApp if written.split_once('.').is_some_and(is_user_id) => Ok(written.into()),
            Self::WhatsApp => {
                let digits = written.strip_prefix('+').unwrap_or(written).replace([' ', '-', '(', ')'], "");
                let is_number = (7..=15).contains(&digits.len())
                    && !digits.starts_with('0')
                    && digits.bytes().all(|byte| byte.is_ascii_digit());
                let fix = "give a phone number with its country code, such as +919800000001";
                is_number.then(|| format!("+{digits}")).ok_or(fix.into())
            }
            Self::Slack => {
                let is_one = (2..=81).contains(&written.len())
                    && match written.strip_prefix('#') {
                        Some(name) => name.chars().all(|c| c.is_alphanumeric() || "-_.".contains(c)),
                        None => written.bytes().all(|byte| byte.is_ascii_uppercase() || byte.is_ascii_digit()),
                    };
                let fix = "give the id of a Slack user or conversation, such as U024BE7LH, or `#name`";
                is_one.then(|| written.into()).ok_or(fix.into())
            }
        }
    }
}

pub fn is_phone_number(address: &str) -> bool {
    address.starts_with('+')
}

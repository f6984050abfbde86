//! What goes out through a channel, and what becomes of it.

pub mod senders;

use std::{collections::BTreeMap, time::Duration};

use serde::{Deserialize, Serialize};

use crate::id::RunId;

/// Of one message. Both providers take this many.
pub const MOST_TEXT_CHARS: usize = 4000;
const LONGEST_RETRY_DELAY: Duration = Duration::from_secs(300);

/// How long a message waits after the provider has turned it away, given how often that has happened before.
pub fn retry_delay(earlier_refusals: u32) -> Duration {
    Duration::from_secs(1 << earlier_refusals.min(16)).min(LONGEST_RETRY_DELAY)
}

/// WhatsApp's report that it has not delivered a message that it had accepted.
#[derive(Debug, PartialEq)]
pub struct FailureReport {
    pub run: RunId,
    /// The id that WhatsApp gave the message when it accepted it.
    pub provider_id: String,
    pub recipient: String,
    pub reason: String,
    /// The message was certainly not sent, and the cause can pass.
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
    /// The provider has turned it away for now, and the worker tries again.
    Queued,
    Refused,
    /// It was sent, and no answer came. It is never sent again.
    Unknown,
}

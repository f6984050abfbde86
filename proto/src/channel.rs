//! What goes out through a channel, and what becomes of it.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// Of one message. Both providers take this many.
pub const MOST_TEXT_CHARS: usize = 4000;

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

//! An outside harness's own tools. abide does not run them: it is asked for permission, and hears how they have ended.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::id::Digest;

/// What a harness asks for. To the gate, each is a built-in tool.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display, strum::EnumString, strum::VariantArray,
)]
pub enum HarnessPermission {
    #[serde(rename = "read")]
    #[strum(serialize = "harness_read")]
    Read,
    #[serde(rename = "edit")]
    #[strum(serialize = "harness_edit")]
    Edit,
    #[serde(rename = "execute")]
    #[strum(serialize = "harness_execute")]
    Execute,
    #[serde(rename = "fetch")]
    #[strum(serialize = "harness_fetch")]
    Fetch,
    #[serde(rename = "other")]
    #[strum(serialize = "harness_other")]
    Other,
}

impl HarnessPermission {
    /// A server's tool of the same name is not one.
    pub fn named(server: &str, tool: &str) -> Option<Self> {
        if server.is_empty() { tool.parse().ok() } else { None }
    }
}

/// All that a session's next harness has to know of the last one.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Notes {
    /// The harness's own id of the conversation.
    pub session: Option<String>,
    /// Of the system prompt that this has been given.
    #[serde(rename = "briefing")]
    pub briefing: Option<Digest>,
    /// It has been prompted, and has not answered.
    pub in_turn: bool,
    /// The ids of the calls whose results it has not been handed.
    #[serde(rename = "unhanded")]
    pub unhanded: BTreeSet<String>,
    /// Its own tools that may be running, by its ids, with their titles.
    pub open: BTreeMap<String, (HarnessPermission, String)>,
}

//! An agent's `end_users`: what its end users see besides the conversation.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::fields::is_default;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct EndUserSettings {
    /// The calls that end users see. The first entry that fits a call applies, and a call that none fits is hidden.
    #[serde(skip_serializing_if = "is_default")]
    pub show_calls: Vec<ShownCall>,
}

/// A plain name shows that the tool is called, and how the call ends.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[schemars(extend("x-shorthand" = "tool_name"))]
pub struct ShownCall {
    /// A tool's name, or `*` for any.
    pub tool_name: String,
    /// The slug of the tool's server or toolset. If absent, any fits.
    #[serde(default, skip_serializing_if = "is_default")]
    pub server: Option<String>,
    /// The names of the arguments to show, or `*` for all.
    #[serde(default, skip_serializing_if = "is_default")]
    pub arguments: Vec<String>,
    /// Whether to show what a successful call returns. The text of an error is never shown.
    #[serde(default, skip_serializing_if = "is_default")]
    pub result: bool,
}

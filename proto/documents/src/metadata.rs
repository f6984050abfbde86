//! The `metadata` that every document has.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

pub const DEFAULT_ORG: &str = "default";
pub const MAX_SLUG_LENGTH: usize = 63;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Metadata {
    pub name: String,
    /// What references and commands use. Made from the name if absent.
    pub slug: String,
    /// The organisation. If absent, the command's `--org`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub org: Option<String>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub labels: BTreeMap<String, String>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub annotations: BTreeMap<String, String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub tags: Vec<String>,
    /// Kept, with no effect.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub visibility: Option<String>,
    /// Set by abide. What a file says here is not used.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub id: Option<String>,
    /// Set by abide. What a file says here is not used.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub version: Option<Value>,
}

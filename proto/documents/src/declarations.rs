//! The variables that a document declares under `env`.

use std::collections::BTreeMap;

use abide_dsl::ValidationError;
use abide_proto::{caller::RESERVED_KEYS, placeholders::Values};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::fields::is_default;

/// The declared variables, by name.
pub type Declarations = BTreeMap<String, VariableSpec>;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct VariableSpec {
    /// Masked wherever it reappears.
    #[serde(skip_serializing_if = "is_default")]
    pub is_secret: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub optional: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub default: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub description: String,
}

/// The required keys that have no value.
pub fn missing<'a>(declared: &'a Declarations, values: &Values) -> Vec<&'a str> {
    let lacking = declared
        .iter()
        .filter(|(key, spec)| !spec.optional && !values.contains_key(*key) && !RESERVED_KEYS.contains(&key.as_str()));
    lacking.map(|(key, _)| key.as_str()).collect()
}

pub(super) fn check_variable_names<'a>(at: &str, names: impl Iterator<Item = &'a String>) -> Vec<ValidationError> {
    let rule = "use letters, digits and underscores, with no digit first";
    let illegal = names.filter(|name| !abide_proto::placeholders::is_name(name));
    illegal
        .map(|name| ValidationError::new(format!("{at}/{name}"), format!("`{name}` cannot name a variable; {rule}")))
        .collect()
}

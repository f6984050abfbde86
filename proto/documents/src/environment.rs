//! `kind: Environment`: stored values for the variables that other documents declare.

use std::collections::BTreeMap;

use abide_dsl::ValidationError;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{declarations::check_variable_names, fields::is_default};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct EnvironmentSpec {
    #[serde(skip_serializing_if = "is_default")]
    pub description: String,
    pub data: BTreeMap<String, EnvironmentValue>,
}

/// Plain text stands for a value that is not secret.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
#[schemars(extend("x-shorthand" = "value"))]
pub struct EnvironmentValue {
    /// A secret without one keeps the value that it has.
    #[serde(skip_serializing_if = "is_default")]
    pub value: Option<String>,
    /// Stored encrypted, never shown again, and masked wherever it reappears.
    #[serde(skip_serializing_if = "is_default")]
    pub is_secret: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub description: String,
}

impl EnvironmentSpec {
    pub(super) fn check(&self) -> Vec<ValidationError> {
        let mut faults = check_variable_names("/data", self.data.keys());
        for (key, _) in self.data.iter().filter(|(_, entry)| entry.value.is_none() && !entry.is_secret) {
            faults.push(ValidationError::new(format!("/data/{key}"), format!("`{key}` has no `value`")));
        }
        faults
    }
}

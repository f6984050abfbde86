//! How one document names another resource.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// Another resource. A plain name stands for its slug.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[schemars(extend("x-shorthand" = "slug"))]
pub struct Reference {
    pub slug: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub kind: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub org: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub version: Option<String>,
}

impl Reference {
    pub fn to(slug: impl Into<String>) -> Self {
        Self { slug: slug.into(), kind: None, org: None, version: None }
    }

    /// The tag or the digest that it asks for, unless it takes the latest version.
    pub fn version(&self) -> Option<&str> {
        self.version.as_deref().filter(|version| !matches!(*version, "" | "latest"))
    }

    /// A reference never reaches into another organisation.
    pub fn is_within(&self, org: &str) -> bool {
        self.org.as_deref().is_none_or(|own| own.is_empty() || own == org)
    }
}

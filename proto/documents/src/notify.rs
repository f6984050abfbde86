//! `notify`: how a person learns that a run waits for them, or has ended.

use abide_proto::placeholders::{Values, expand};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::fields::is_default;

/// Plain text stands for a webhook.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[schemars(extend("x-shorthand" = "webhook"))]
pub struct Notify {
    /// A URL to post to. Give this or `command`.
    #[serde(skip_serializing_if = "is_default")]
    pub webhook: Option<String>,
    /// Signs the webhook, as in Standard Webhooks. Write `${NAME}`.
    #[serde(skip_serializing_if = "is_default")]
    pub secret: Option<String>,
    /// A program and its arguments. It gets the notification on stdin.
    #[serde(skip_serializing_if = "is_default")]
    pub command: Vec<String>,
}

impl Notify {
    pub fn fault(&self) -> Option<&'static str> {
        match &self.webhook {
            webhook if webhook.is_some() != self.command.is_empty() => {
                Some("`notify` needs `webhook` or `command`, and not both")
            }
            Some(url) if !["http://", "https://", "${"].iter().any(|start| url.starts_with(start)) => {
                Some("the webhook must start with http:// or https://")
            }
            _ => None,
        }
    }

    pub fn templates(&self) -> impl Iterator<Item = &String> {
        self.webhook.iter().chain(&self.secret).chain(&self.command)
    }

    pub fn filled(&self, values: &Values) -> Self {
        let fill = |template: &String| expand(template, values);
        Self {
            webhook: self.webhook.as_ref().map(fill),
            secret: self.secret.as_ref().map(fill),
            command: self.command.iter().map(fill).collect(),
        }
    }
}

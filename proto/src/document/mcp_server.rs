//! `kind: McpServer`.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Fault, check_variable_names, did_you_mean, is_default, named};
use crate::variables::{self, Declarations};

const CALLER_IDENTITY_KEYS: [&str; 3] =
    ["env.STIGMER_CALLER_IDENTITY_KIND", "env.STIGMER_CALLER_IDENTITY_VALUE", "env.STIGMER_SESSION_ID"];

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct McpServerSpec {
    #[serde(skip_serializing_if = "is_default")]
    pub description: String,
    /// A program to start. Give this or `http`.
    #[serde(skip_serializing_if = "is_default")]
    pub stdio: Option<StdioServer>,
    /// A streamable HTTP endpoint. Give this or `stdio`.
    #[serde(skip_serializing_if = "is_default")]
    pub http: Option<HttpServer>,
    /// The only variables that the server gets.
    #[serde(skip_serializing_if = "is_default")]
    pub env: Declarations,
    /// The tools of a usage that lists none.
    #[serde(skip_serializing_if = "is_default")]
    pub default_enabled_tools: Vec<String>,
    /// Tools that need a person's approval, with what to ask.
    #[serde(skip_serializing_if = "is_default")]
    pub pinned_tool_approvals: Vec<ToolPin>,
    /// Tools that are safe to call again after a crash. All others are sent at most once.
    #[serde(skip_serializing_if = "is_default")]
    pub repeatable_tools: Vec<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub operation_recovery: BTreeMap<String, OperationRecovery>,
    #[serde(skip_serializing_if = "is_default")]
    pub auth: Option<Value>,
    #[serde(skip_serializing_if = "is_default")]
    pub icon_url: String,
    #[serde(skip_serializing_if = "is_default")]
    pub tags: Vec<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub repository_url: String,
    #[serde(skip_serializing_if = "is_default")]
    pub github_stars: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct StdioServer {
    pub command: String,
    #[serde(default, skip_serializing_if = "is_default")]
    pub args: Vec<String>,
    /// Relative to this file's folder, which is also the default.
    #[serde(default, skip_serializing_if = "is_default")]
    pub working_dir: Option<String>,
    /// How long a call may stay silent. Default 300.
    #[serde(default, skip_serializing_if = "is_default")]
    pub timeout_seconds: u32,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct HttpServer {
    pub url: String,
    #[serde(default, skip_serializing_if = "is_default")]
    pub headers: BTreeMap<String, String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub query_params: BTreeMap<String, String>,
    /// How long a call may stay silent. Default 300.
    #[serde(default, skip_serializing_if = "is_default")]
    pub timeout_seconds: u32,
}

/// A plain name stands for a pin with no message.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[schemars(extend("x-shorthand" = "tool_name"))]
pub struct ToolPin {
    pub tool_name: String,
    /// What the person is asked. Takes `{{tool_name}}` and `{{args.<key>}}`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub message: Option<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub when: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct OperationRecovery {
    pub observer_tool: String,
}

impl McpServerSpec {
    /// The fields in use that this version reads but cannot act on. A run that has any is refused.
    pub fn unsupported(&self) -> Vec<&'static str> {
        let mut fields = named([
            ("operation_recovery", !self.operation_recovery.is_empty()),
            ("auth", self.auth.is_some()),
            ("pinned_tool_approvals[].when", self.pinned_tool_approvals.iter().any(|pin| pin.when.is_some())),
        ]);
        fields.extend(CALLER_IDENTITY_KEYS.into_iter().filter(|key| self.env.contains_key(&key["env.".len()..])));
        fields
    }

    pub(super) fn check(&self) -> Vec<Fault> {
        let mut faults = check_variable_names("/env", self.env.keys());
        match (&self.stdio, &self.http) {
            (None, None) => faults.push(Fault::new("", "a server needs `stdio: {command: …}` or `http: {url: …}`")),
            (Some(_), Some(_)) => faults.push(Fault::new("/http", "a server has `stdio` or `http`, not both")),
            (Some(stdio), None) if stdio.command.trim().is_empty() => {
                faults.push(Fault::new("/stdio/command", "the command is empty; name the program to start"));
            }
            (None, Some(http)) if !["http://", "https://", "${"].iter().any(|start| http.url.starts_with(start)) => {
                faults.push(Fault::new("/http/url", "the URL must start with http:// or https://"));
            }
            _ => {}
        }
        for (at, template) in self.templates() {
            for name in variables::needed_by(template).into_iter().filter(|name| !self.env.contains_key(name)) {
                let hint = did_you_mean(&name, self.env.keys().map(String::as_str));
                let hint =
                    hint.unwrap_or_else(|| format!("; add `{name}: {{}}` there, with `is_secret: true` if it is one"));
                faults.push(Fault::new(&at, format!("`{name}` is not declared in this server's `env`{hint}")));
            }
        }
        for (tool, _) in self.operation_recovery.iter().filter(|(tool, recovery)| **tool == recovery.observer_tool) {
            faults.push(Fault::new(format!("/operation_recovery/{tool}"), "a tool cannot be its own observer"));
        }
        faults
    }

    /// The settings that take `${NAME}`, each with its place.
    fn templates(&self) -> Vec<(String, &String)> {
        let mut found = Vec::new();
        if let Some(stdio) = &self.stdio {
            found.extend(stdio.args.iter().enumerate().map(|(index, arg)| (format!("/stdio/args/{index}"), arg)));
        }
        if let Some(http) = &self.http {
            found.push(("/http/url".into(), &http.url));
            found.extend(http.headers.iter().map(|(name, value)| (format!("/http/headers/{name}"), value)));
            found.extend(http.query_params.iter().map(|(name, value)| (format!("/http/query_params/{name}"), value)));
        }
        found
    }
}

//! The `mcpServers` JSON of Claude and Cursor, as `McpServer` documents.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::Deserialize;

use super::{HttpServer, McpServerSpec, StdioServer, VariableSpec};
use crate::variables::{self, Declarations, Values};

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default)]
pub(super) struct Entry {
    command: Option<String>,
    args: Vec<String>,
    env: Values,
    cwd: Option<String>,
    url: Option<String>,
    headers: Values,
    /// Whatever it says, a URL is tried as streamable HTTP.
    #[serde(rename = "type")]
    _transport: Option<String>,
    description: String,
    pub disabled: bool,
}

impl Entry {
    /// Values that look like credentials become secrets, so that they are stored encrypted.
    pub fn into_spec(self, slug: &str) -> McpServerSpec {
        let mut env = Declarations::new();
        let mut declare = |name: &str, default: Option<String>, optional: bool| {
            let spec = VariableSpec { is_secret: looks_secret(name), optional, default, description: String::new() };
            env.entry(name.to_owned()).or_insert(spec);
        };
        let (mut process_env, mut headers) = (Values::new(), Values::new());
        for (name, value) in self.env.into_iter().map(|(name, value)| (name, translate(&value))) {
            if value.contains("${") {
                drop(process_env.insert(name, value))
            } else {
                declare(&name, Some(value), false)
            }
        }
        for (name, mut value) in self.headers.into_iter().map(|(name, value)| (name, translate(&value))) {
            if looks_secret(&name) && !value.contains("${") {
                let variable =
                    format!("MCP_{slug}_{name}").to_uppercase().replace(|c: char| !c.is_ascii_alphanumeric(), "_");
                let (scheme, secret) = value.split_at(value.find(' ').map_or(0, |space| space + 1));
                declare(&variable, Some(secret.to_owned()), false);
                value = format!("{scheme}${{{variable}}}");
            }
            headers.insert(name, value);
        }
        let args = self.args.iter().map(|arg| translate(arg)).collect();
        let mut spec = McpServerSpec {
            description: self.description,
            stdio: self.command.map(|command| StdioServer {
                command: translate(&command),
                args,
                env: process_env,
                working_dir: self.cwd.as_deref().map(translate),
                ..Default::default()
            }),
            http: self.url.map(|url| HttpServer {
                url: translate(&url),
                headers,
                query_params: BTreeMap::new(),
                ..Default::default()
            }),
            ..Default::default()
        };
        let mut used: Vec<_> =
            spec.templates().into_iter().flat_map(|(_, template)| variables::placeholders(template)).collect();
        used.sort();
        used.into_iter().for_each(|(name, has_default)| declare(&name, None, has_default));
        spec.env = env;
        spec
    }
}

/// Cursor's spellings. The shell that starts a run supplies `PWD` and `HOME`, like any declared variable.
fn translate(text: &str) -> String {
    text.replace("${env:", "${").replace("${workspaceFolder}", "${PWD}").replace("${userHome}", "${HOME}")
}

fn looks_secret(name: &str) -> bool {
    let name = name.to_uppercase();
    let words =
        ["KEY", "TOKEN", "SECRET", "PASS", "AUTH", "CREDENTIAL", "COOKIE", "DSN", "DATABASE_UR", "CONNECTION_STRING"];
    name.ends_with("_PAT") || words.iter().any(|word| name.contains(word))
}

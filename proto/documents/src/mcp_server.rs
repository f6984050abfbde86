//! `kind: McpServer`: how to reach a server, how to log in to it, and the rules for its tools.

use std::collections::BTreeMap;

use abide_dsl::{ValidationError, approver_rule::ApproverRule};
use abide_proto::names::did_you_mean;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{
    declarations,
    declarations::{Declarations, check_variable_names},
    fields::{check_condition, is_default},
    idempotent_tool::{IdempotentTool, check_idempotent_tools},
    reference::Reference,
    tool_source::ToolSource,
};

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
    /// This is set only in a frozen toolset. No document has it.
    #[serde(skip_serializing_if = "is_default")]
    #[schemars(skip)]
    pub toolset: Option<ToolSource>,
    /// The only variables that the server gets.
    #[serde(skip_serializing_if = "is_default")]
    pub env: Declarations,
    /// The tools of a usage that lists none.
    #[serde(skip_serializing_if = "is_default")]
    pub default_enabled_tools: Vec<String>,
    /// Tools that need a person's approval, with what to ask.
    #[serde(skip_serializing_if = "is_default")]
    pub pinned_tool_approvals: Vec<ToolPin>,
    /// Tools that are safe to call again after a crash. Any other is sent at most once, unless it has a key.
    #[serde(skip_serializing_if = "is_default")]
    pub repeatable_tools: Vec<String>,
    /// Tools that take an idempotency key. After a lost answer, such a call is sent again with the same key.
    #[serde(skip_serializing_if = "is_default")]
    pub idempotent_tools: BTreeMap<String, IdempotentTool>,
    /// For each write, the tool that can say what became of it.
    #[serde(skip_serializing_if = "is_default")]
    pub operation_recovery: BTreeMap<String, OperationRecovery>,
    #[serde(skip_serializing_if = "is_default")]
    pub auth: Option<OAuth>,
    #[serde(skip_serializing_if = "is_default")]
    pub icon_url: String,
    #[serde(skip_serializing_if = "is_default")]
    pub tags: Vec<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub repository_url: String,
    #[serde(skip_serializing_if = "is_default")]
    pub github_stars: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct StdioServer {
    pub command: String,
    #[serde(default, skip_serializing_if = "is_default")]
    pub args: Vec<String>,
    /// More variables for the process, made from the declared ones: `{API_KEY: "${SHOP_KEY}"}`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub env: BTreeMap<String, String>,
    /// Relative to this file's folder, which is also the default.
    #[serde(default, skip_serializing_if = "is_default")]
    pub working_dir: Option<String>,
    /// How long a call may stay silent. Default 300.
    #[serde(default, skip_serializing_if = "is_default")]
    pub timeout_seconds: u32,
    /// How long the server may take to start and list its tools. Default 270 over stdio, and 30 over HTTP.
    #[serde(default, skip_serializing_if = "is_default")]
    pub connect_timeout_seconds: u32,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct HttpServer {
    pub url: String,
    #[serde(default, skip_serializing_if = "is_default")]
    pub headers: BTreeMap<String, String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub query_params: BTreeMap<String, String>,
    /// How long a call may stay silent. Default 300.
    #[serde(default, skip_serializing_if = "is_default")]
    pub timeout_seconds: u32,
    /// How long the server may take to start and list its tools. Default 270 over stdio, and 30 over HTTP.
    #[serde(default, skip_serializing_if = "is_default")]
    pub connect_timeout_seconds: u32,
}

/// How to get a token. A server that supports dynamic client registration needs none of this.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct OAuth {
    #[serde(skip_serializing_if = "is_default")]
    pub grant: Grant,
    /// Each user logs in with an account of their own, and their runs use no other.
    #[serde(skip_serializing_if = "is_default")]
    pub per_user: bool,
    /// Of a client that is registered already.
    #[serde(skip_serializing_if = "is_default")]
    pub client_id: Option<String>,
    /// The only authorization server to accept. The client's secret is sent to no other.
    #[serde(skip_serializing_if = "is_default")]
    pub issuer: Option<String>,
    /// The token endpoint of an authorization server that publishes no metadata. With it, nothing is discovered.
    #[serde(skip_serializing_if = "is_default")]
    pub token_url: Option<String>,
    /// Where a person logs in. It goes with `token_url`.
    #[serde(skip_serializing_if = "is_default")]
    pub authorization_url: Option<String>,
    /// Write `${NAME}`, and declare that as a secret.
    #[serde(skip_serializing_if = "is_default")]
    pub client_secret: Option<String>,
    /// A PEM key that signs assertions, in place of a secret, for `client_credentials`. Write `${NAME}`.
    #[serde(skip_serializing_if = "is_default")]
    pub private_key: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub signing_algorithm: SigningAlgorithm,
    /// The address of a client ID metadata document, for servers that take one.
    #[serde(skip_serializing_if = "is_default")]
    pub client_metadata_url: Option<String>,
    /// Where `abide login` waits for the browser: `http://127.0.0.1:PORT/callback`. By default any free port.
    #[serde(skip_serializing_if = "is_default")]
    pub callback_port: u32,
    /// The redirect as it is registered, such as `http://localhost:3118/callback`.
    #[serde(skip_serializing_if = "is_default")]
    pub redirect_uri: Option<String>,
    /// The scopes to ask for, in place of those that the server names. `offline_access` is added where it is offered.
    #[serde(skip_serializing_if = "is_default")]
    pub scope_hints: Vec<String>,
    /// The variable that receives the token. Without one, it is sent as `Authorization: Bearer`.
    #[serde(skip_serializing_if = "is_default")]
    pub target_env_var: Option<String>,
    /// Never take a value for `target_env_var` from anywhere but a login.
    #[serde(skip_serializing_if = "is_default")]
    pub oauth_only: bool,
    /// Names a client that Stigmer hosts. Here, set `client_id`.
    #[serde(skip_serializing_if = "is_default")]
    pub oauth_app_ref: Option<Reference>,
    /// Kept, with no effect: the token's own expiry counts.
    #[serde(skip_serializing_if = "is_default")]
    pub token_lifetime_hint: String,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Grant {
    #[default]
    AuthorizationCode,
    ClientCredentials,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum SigningAlgorithm {
    #[default]
    Es256,
    Es384,
    Rs256,
    Rs384,
    Rs512,
}

/// A plain name stands for a pin with no message.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[schemars(extend("x-shorthand" = "tool_name"))]
pub struct ToolPin {
    pub tool_name: String,
    /// What the person is asked. Takes `{{tool_name}}` and `{{args.<key>}}`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub message: Option<String>,
    /// A jq test of the arguments, such as `.amount > 50`. The pin applies where it is true, or fails.
    #[serde(default, skip_serializing_if = "is_default")]
    pub when: Option<String>,
    #[serde(flatten)]
    pub rule: ApproverRule,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct OperationRecovery {
    pub observer_tool: String,
}

impl McpServerSpec {
    /// The required keys that have no value. A login can stand in for the one that receives its token.
    pub fn missing(&self, values: &abide_proto::placeholders::Values) -> Vec<&str> {
        let token = match &self.auth {
            Some(auth) if self.http.is_some() => auth.target_env_var.as_deref(),
            _ => None,
        };
        declarations::missing(&self.env, values).into_iter().filter(|key| Some(*key) != token).collect()
    }

    pub fn has_per_user_logins(&self) -> bool {
        self.auth.as_ref().is_some_and(|auth| auth.per_user)
    }

    /// What messages call it: `server` or `toolset`.
    pub fn noun(&self) -> &'static str {
        if self.toolset.is_some() { "toolset" } else { "server" }
    }

    pub(super) fn check(&self) -> Vec<ValidationError> {
        let mut faults = self.check_settings();
        match (&self.stdio, &self.http) {
            (None, None) => {
                faults.push(ValidationError::new("", "a server needs `stdio: {command: …}` or `http: {url: …}`"))
            }
            (Some(_), Some(_)) => {
                faults.push(ValidationError::new("/http", "a server has `stdio` or `http`, not both"))
            }
            (Some(stdio), None) if stdio.command.trim().is_empty() => {
                faults.push(ValidationError::new("/stdio/command", "the command is empty; name the program to start"));
            }
            (None, Some(http)) if !["http://", "https://", "${"].iter().any(|start| http.url.starts_with(start)) => {
                faults.push(ValidationError::new("/http/url", "the URL must start with http:// or https://"));
            }
            _ => {}
        }
        if self.stdio.is_some() && self.has_per_user_logins() {
            faults.push(ValidationError::new("/auth/per_user", "only a server with `http` has logins"));
        }
        let key_places: &[&str] =
            if self.stdio.is_some() { &["argument", "meta"] } else { &["argument", "header", "meta"] };
        faults.extend(check_idempotent_tools(&self.idempotent_tools, &self.repeatable_tools, key_places));
        faults
    }

    /// Checks the settings that a toolset has too.
    pub(super) fn check_settings(&self) -> Vec<ValidationError> {
        let mut faults = check_variable_names("/env", self.env.keys());
        for (at, template) in self.templates() {
            for (name, _) in abide_proto::placeholders::placeholders(template)
                .into_iter()
                .filter(|(name, default)| !default && !self.env.contains_key(name))
            {
                let hint = did_you_mean(&name, self.env.keys().map(String::as_str));
                let hint =
                    hint.unwrap_or_else(|| format!("; add `{name}: {{}}` there, with `is_secret: true` if it is one"));
                let message = format!("`{name}` is not declared in this {}'s `env`{hint}", self.noun());
                faults.push(ValidationError::new(&at, message));
            }
        }
        for (index, pin) in self.pinned_tool_approvals.iter().enumerate() {
            faults.extend(check_condition(format!("/pinned_tool_approvals/{index}"), pin.when.as_deref()));
            faults.extend(pin.rule.check(&format!("/pinned_tool_approvals/{index}")));
        }
        faults.extend(self.auth.iter().flat_map(OAuth::check));
        for (tool, OperationRecovery { observer_tool }) in &self.operation_recovery {
            if self.operation_recovery.contains_key(observer_tool)
                || self.pinned_tool_approvals.iter().any(|pin| pin.tool_name == *observer_tool)
            {
                let why = format!(
                    "an observer is called without approval, so it must only read; `{observer_tool}` is pinned or has an observer itself"
                );
                faults.push(ValidationError::new(format!("/operation_recovery/{tool}"), why));
            }
        }
        faults
    }

    /// The settings that take `${NAME}`, each with its place.
    pub(super) fn templates(&self) -> Vec<(String, &String)> {
        let mut found = Vec::new();
        if let Some(auth) = &self.auth {
            let fields = [
                ("client_id", &auth.client_id),
                ("client_secret", &auth.client_secret),
                ("private_key", &auth.private_key),
            ];
            found.extend(
                fields.into_iter().filter_map(|(name, value)| Some((format!("/auth/{name}"), value.as_ref()?))),
            );
        }
        if let Some(stdio) = &self.stdio {
            found.push(("/stdio/command".into(), &stdio.command));
            found.extend(stdio.working_dir.iter().map(|folder| ("/stdio/working_dir".into(), folder)));
            found.extend(stdio.env.iter().map(|(name, value)| (format!("/stdio/env/{name}"), value)));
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

impl OAuth {
    fn check(&self) -> Vec<ValidationError> {
        let mut faults = Vec::new();
        for (name, value) in [("client_secret", &self.client_secret), ("private_key", &self.private_key)] {
            if value.as_ref().is_some_and(|value| !value.starts_with("${")) {
                let message = format!(
                    "`{name}` would be stored in the clear; write `${{NAME}}`, and declare NAME in `env` as a secret"
                );
                faults.push(ValidationError::new(format!("/auth/{name}"), message));
            }
        }
        let proof = self.client_secret.is_some() || self.private_key.is_some();
        if self.grant == Grant::ClientCredentials && !(proof && self.client_id.is_some()) {
            faults.push(ValidationError::new(
                "/auth/grant",
                "this grant needs `client_id`, and `client_secret` or `private_key`",
            ));
        }
        if self.per_user && self.grant == Grant::ClientCredentials {
            let message = "`client_credentials` logs in no person, so it cannot be for each user";
            faults.push(ValidationError::new("/auth/per_user", message));
        }
        for (name, url) in [("token_url", &self.token_url), ("authorization_url", &self.authorization_url)] {
            if url.as_deref().is_some_and(|url| !is_redirect_uri(url)) {
                let message = "give an http or https URL without a fragment or a variable";
                faults.push(ValidationError::new(format!("/auth/{name}"), message));
            }
        }
        let needs_authorization_url = self.token_url.is_some() && self.grant == Grant::AuthorizationCode;
        if self.authorization_url.is_some() != needs_authorization_url {
            let message = "a person's login needs both `authorization_url` and `token_url`, and `client_credentials` \
                           only `token_url`";
            faults.push(ValidationError::new("/auth", message));
        }
        if self.callback_port > u16::MAX.into() {
            faults.push(ValidationError::new("/auth/callback_port", "a port is at most 65535"));
        }
        if self.redirect_uri.as_deref().is_some_and(|uri| !is_redirect_uri(uri)) {
            let message = "a redirect is an http or https URL without a fragment or a variable, such as \
                           http://localhost:3118/callback";
            faults.push(ValidationError::new("/auth/redirect_uri", message));
        }
        faults
    }
}

/// The text is sent as it is written, so it must not rely on the repairs that a URL parser makes.
pub(crate) fn is_redirect_uri(text: &str) -> bool {
    let is_http = text.starts_with("http://") || text.starts_with("https://");
    let is_plain = text.chars().all(|character| character.is_ascii_graphic() && !"#{}\\".contains(character));
    is_http && is_plain && url::Url::parse(text).is_ok()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::{McpServerSpec, OAuth};

    #[test]
    fn a_login_for_each_user_needs_http_and_a_person() {
        let faults = |spec| serde_json::from_value::<McpServerSpec>(spec).unwrap().check().len();
        let http = json!({"url": "https://shop.example"});
        assert_eq!(faults(json!({"http": http, "auth": {"per_user": true}})), 0);
        assert_eq!(faults(json!({"stdio": {"command": "shop"}, "auth": {"per_user": true}})), 1);
        let auth =
            json!({"per_user": true, "grant": "client_credentials", "client_id": "a", "client_secret": "${KEY}"});
        assert_eq!(faults(json!({"http": http, "env": {"KEY": {}}, "auth": auth})), 1);
    }

    #[test]
    fn a_redirect_is_a_plain_web_address() {
        let is_valid = |uri: &str| OAuth { redirect_uri: Some(uri.into()), ..OAuth::default() }.check().is_empty();
        for uri in ["http://localhost:3118/callback", "http://localhost", "https://login.example/back?to=abide"] {
            assert!(is_valid(uri), "{uri}");
        }
        for uri in ["", "localhost:3118", "app://callback", "http://localhost/#a", "http://localhost/${PATH}"] {
            assert!(!is_valid(uri), "{uri}");
        }
    }
}

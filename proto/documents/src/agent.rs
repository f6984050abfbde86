//! `kind: Agent`: an agent's instructions, model, tools and limits.

use abide_dsl::ValidationError;
use abide_proto::{model_settings::ModelSettings, names::slugify, placeholders::placeholders, run_limits::Budget};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{
    builtin::Builtin,
    datastore::DatastoreUsage,
    declarations::{Declarations, check_variable_names},
    end_users::EndUserSettings,
    fields::{check_condition, is_default},
    harness::{HarnessSpec, Preset},
    kind::Kind,
    model_use::ModelUse,
    notify::Notify,
    own_tool_names::own_override_fault,
    reference::Reference,
    workspace::WorkspaceSpec,
};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct AgentSpec {
    #[serde(skip_serializing_if = "is_default")]
    pub description: String,
    /// The start of the system prompt.
    #[serde(skip_serializing_if = "is_default")]
    pub instructions: String,
    /// `provider/name`, such as `anthropic/claude-sonnet-5-6`, `ollama/qwen3` or `script/replies.yaml`.
    #[serde(skip_serializing_if = "is_default")]
    pub model: Option<String>,
    /// The models that take over, in this order, while `model` is down, overloaded or out of quota.
    #[serde(skip_serializing_if = "is_default")]
    pub fallback_models: Vec<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub model_settings: ModelSettings,
    /// The MCP servers whose tools the agent may call.
    #[serde(skip_serializing_if = "is_default")]
    pub mcp_server_usages: Vec<McpServerUsage>,
    /// The toolsets whose tools the agent may call.
    #[serde(skip_serializing_if = "is_default")]
    pub toolset_usages: Vec<ToolsetUsage>,
    /// The variables that a run needs.
    #[serde(skip_serializing_if = "is_default")]
    pub env: Declarations,
    #[serde(skip_serializing_if = "is_default")]
    pub execution_config: ExecutionConfig,
    /// A skill's `version` is a tag, or the start of its digest.
    #[serde(skip_serializing_if = "is_default")]
    pub skill_refs: Vec<Reference>,
    #[serde(skip_serializing_if = "is_default")]
    pub sub_agents: Vec<SubAgent>,
    /// The datastores whose records it may work with, as far as its caller may.
    #[serde(skip_serializing_if = "is_default")]
    pub datastore_usages: Vec<DatastoreUsage>,
    /// If absent, an agent with a workspace gets all but `web_fetch` and `sessions`, and any other gets none.
    #[serde(skip_serializing_if = "is_default")]
    pub builtin_tools: Option<Vec<Builtin>>,
    /// For built-in tools. Those for a server's tools belong to its usage.
    #[serde(skip_serializing_if = "is_default")]
    pub tool_approval_overrides: Vec<ToolApprovalOverride>,
    #[serde(skip_serializing_if = "is_default")]
    pub workspace: Option<WorkspaceSpec>,
    /// An outside coding agent, in place of abide's own loop.
    #[serde(skip_serializing_if = "is_default")]
    pub harness: Option<HarnessSpec>,
    #[serde(skip_serializing_if = "is_default")]
    pub notify: Option<Notify>,
    /// What end users see besides the conversation.
    #[serde(skip_serializing_if = "is_default")]
    pub end_users: EndUserSettings,
    #[serde(skip_serializing_if = "is_default")]
    pub icon_url: String,
    #[serde(skip_serializing_if = "is_default")]
    pub tags: Vec<String>,
}

/// A plain name stands for a usage of that server with its default tools.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[schemars(extend("x-shorthand" = "mcp_server_ref"))]
pub struct McpServerUsage {
    pub mcp_server_ref: Reference,
    /// If empty, the server's `default_enabled_tools`, else all its tools.
    #[serde(default, skip_serializing_if = "is_default")]
    pub enabled_tools: Vec<String>,
    /// The tools that every request lists, however many others the model has to load on demand.
    #[serde(default, skip_serializing_if = "is_default")]
    pub always_loaded_tools: Vec<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub tool_approval_overrides: Vec<ToolApprovalOverride>,
    /// Leave the server out, with a warning, when it lacks a variable or a login, or does not answer.
    #[serde(default, skip_serializing_if = "is_default")]
    pub optional: bool,
}

/// A plain name stands for a usage of that toolset with its default tools.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[schemars(extend("x-shorthand" = "toolset_ref"))]
pub struct ToolsetUsage {
    pub toolset_ref: Reference,
    /// If empty, the toolset's `default_enabled_tools`, else all its tools.
    #[serde(default, skip_serializing_if = "is_default")]
    pub enabled_tools: Vec<String>,
    /// The tools that every request lists, however many others the model has to load on demand.
    #[serde(default, skip_serializing_if = "is_default")]
    pub always_loaded_tools: Vec<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub tool_approval_overrides: Vec<ToolApprovalOverride>,
    /// Leave the toolset out, with a warning, when it lacks a variable or a login.
    #[serde(default, skip_serializing_if = "is_default")]
    pub optional: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ToolApprovalOverride {
    pub tool_name: String,
    pub requires_approval: bool,
    /// What the person is asked. Takes `{{tool_name}}` and `{{args.<key>}}`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub message: Option<String>,
    /// A jq test of the arguments, such as `.amount <= 50`. The override applies where it is true; where it fails, it gates.
    #[serde(default, skip_serializing_if = "is_default")]
    pub when: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct ExecutionConfig {
    /// How many replies of a run may call tools. Default 200; 0 for no limit.
    #[serde(skip_serializing_if = "is_default")]
    pub max_tool_rounds: Option<u32>,
    /// A longer result reaches the model as its head and tail. Default 30000; 0 for no limit.
    #[serde(skip_serializing_if = "is_default")]
    pub max_tool_result_chars: Option<u32>,
    /// Whether old results of reads are replaced by their handles when that is cheaper. Default true.
    #[serde(skip_serializing_if = "is_default")]
    pub clear_old_results: Option<bool>,
    /// The conversation is summarised once a request has this many tokens; 0 for only when the window is nearly full.
    /// By default, from 60000 on, when the model's prices say that it pays.
    #[serde(skip_serializing_if = "is_default")]
    pub compact_at_tokens: Option<u32>,
    /// Whether a model with many tools gets an index of them, and loads those that it needs. Default true.
    #[serde(skip_serializing_if = "is_default")]
    pub load_tools_on_demand: Option<bool>,
    /// Stigmer's name for `spec.model`.
    #[serde(skip_serializing_if = "is_default")]
    pub model_name: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub on_unknown_outcome: OnUnknownOutcome,
    /// In US dollars, for one run.
    #[serde(skip_serializing_if = "is_default")]
    pub max_cost_usd: Option<f64>,
    #[serde(skip_serializing_if = "is_default")]
    pub max_total_tokens: Option<u64>,
    /// A JSON Schema that the answer has to fit.
    #[serde(skip_serializing_if = "is_default")]
    pub structured_output_schema: Option<Value>,
    #[serde(skip_serializing_if = "is_default")]
    pub approval_mode: ApprovalMode,
    /// After this long, an approval counts as skipped: `90s`, `30m`, `2h`, `7d`.
    #[serde(skip_serializing_if = "is_default")]
    pub approval_timeout: Option<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum OnUnknownOutcome {
    #[default]
    TellModel,
    Ask,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum ApprovalMode {
    #[default]
    Interactive,
    Unattended,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct SubAgent {
    pub name: String,
    #[serde(default, skip_serializing_if = "is_default")]
    pub description: String,
    #[serde(default, skip_serializing_if = "is_default")]
    pub instructions: String,
    #[serde(default, skip_serializing_if = "is_default")]
    pub mcp_access: Vec<McpAccess>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub toolset_access: Vec<ToolsetAccess>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub skill_refs: Vec<Reference>,
    /// If absent, its parent's model.
    #[serde(default, skip_serializing_if = "is_default")]
    pub model: Option<String>,
    /// Stigmer's name for `model`.
    #[serde(default, skip_serializing_if = "is_default")]
    pub model_override: Option<String>,
    /// If absent, its parent's, unless it has a model of its own.
    #[serde(default, skip_serializing_if = "is_default")]
    pub fallback_models: Option<Vec<String>>,
    /// If absent, its parent's, unless it has a model of its own.
    #[serde(default, skip_serializing_if = "is_default")]
    pub model_settings: Option<ModelSettings>,
    /// Of its parent's. If absent, all of them.
    #[serde(default, skip_serializing_if = "is_default")]
    pub builtin_tools: Option<Vec<Builtin>>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[schemars(extend("x-shorthand" = "mcp_server"))]
pub struct McpAccess {
    pub mcp_server: String,
    #[serde(default, skip_serializing_if = "is_default")]
    pub enabled_tools: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[schemars(extend("x-shorthand" = "toolset"))]
pub struct ToolsetAccess {
    pub toolset: String,
    #[serde(default, skip_serializing_if = "is_default")]
    pub enabled_tools: Vec<String>,
}

impl ExecutionConfig {
    pub fn tool_rounds(&self) -> u32 {
        self.max_tool_rounds.unwrap_or(200)
    }

    /// The parsed `approval_timeout`, or `None` if it is absent or invalid. A bare number means seconds.
    pub fn parsed_approval_timeout(&self) -> Option<std::time::Duration> {
        abide_dsl::duration::of_text(self.approval_timeout.as_ref()?).filter(|timeout| !timeout.is_zero())
    }

    /// Zero means no limit.
    pub fn budget(&self) -> Budget {
        let cost_micros =
            self.max_cost_usd.filter(|dollars| *dollars > 0.0).map(|dollars| ((dollars * 1e6).round() as u64).max(1));
        Budget { cost_micros, tokens: self.max_total_tokens.filter(|tokens| *tokens > 0) }
    }

    pub fn tool_result_chars(&self) -> usize {
        match self.max_tool_result_chars.unwrap_or(30_000) {
            0 => usize::MAX,
            limit => limit as usize,
        }
    }
}

impl SubAgent {
    pub fn chosen_model(&self) -> Option<&str> {
        self.model.as_deref().or(self.model_override.as_deref())
    }
}

impl McpServerUsage {
    pub fn slug(&self) -> String {
        slugify(&self.mcp_server_ref.slug)
    }

    /// In a run's spec, a usage may be that of a toolset.
    pub fn kind(&self) -> Kind {
        let named = self.mcp_server_ref.kind.as_deref().and_then(|kind| kind.parse().ok());
        if named == Some(Kind::Toolset) { Kind::Toolset } else { Kind::McpServer }
    }
}

impl AgentSpec {
    /// Returns the agent as a run uses it, where toolsets are among the servers.
    pub(crate) fn with_toolsets_as_servers(mut self) -> Self {
        for usage in std::mem::take(&mut self.toolset_usages) {
            self.mcp_server_usages.push(McpServerUsage {
                mcp_server_ref: Reference { kind: Some(Kind::Toolset.to_string()), ..usage.toolset_ref },
                enabled_tools: usage.enabled_tools,
                always_loaded_tools: usage.always_loaded_tools,
                tool_approval_overrides: usage.tool_approval_overrides,
                optional: usage.optional,
            });
        }
        for sub_agent in &mut self.sub_agents {
            for ToolsetAccess { toolset, enabled_tools } in std::mem::take(&mut sub_agent.toolset_access) {
                sub_agent.mcp_access.push(McpAccess { mcp_server: toolset, enabled_tools });
            }
        }
        self
    }

    pub fn chosen_model(&self) -> Option<&str> {
        self.model.as_deref().or(self.execution_config.model_name.as_deref())
    }

    /// The harness, or `None` if the agent uses abide's own loop.
    pub fn outside_harness(&self) -> Option<&HarnessSpec> {
        self.harness.as_ref().filter(|harness| harness.preset != Some(Preset::Native))
    }

    /// The fields in use that this version reads but cannot act on. A run that has any is refused.
    pub fn unsupported(&self) -> Vec<&'static str> {
        let versioned = self.mcp_server_usages.iter().any(|usage| usage.mcp_server_ref.version().is_some());
        if versioned { vec!["mcp_server_usages[].mcp_server_ref.version"] } else { Vec::new() }
    }

    pub(super) fn check(&self) -> Vec<ValidationError> {
        let mut faults = check_variable_names("/env", self.env.keys());
        if self.model.is_some() && self.execution_config.model_name.is_some() {
            faults.push(ValidationError::new(
                "/execution_config/model_name",
                "`model` names the model already; keep one of the two",
            ));
        }
        faults.extend(self.model_uses().iter().flat_map(|model_use| model_use.check_in_agent(&self.env)));
        for (index, usage) in self.mcp_server_usages.iter().enumerate() {
            let at = format!("/mcp_server_usages/{index}");
            if self.mcp_server_usages[..index].iter().any(|earlier| earlier.slug() == usage.slug()) {
                faults.push(ValidationError::new(
                    &at,
                    format!("the server `{}` is listed twice; merge the two", usage.slug()),
                ));
            }
            faults.extend(check_overrides(&at, &usage.tool_approval_overrides));
        }
        faults.extend(self.check_toolsets());
        faults.extend(check_overrides("", &self.tool_approval_overrides));
        for (index, rule) in self.tool_approval_overrides.iter().enumerate() {
            if let Some(message) = own_override_fault(&rule.tool_name) {
                faults.push(ValidationError::new(format!("/tool_approval_overrides/{index}/tool_name"), message));
            }
        }
        for (index, sub_agent) in self.sub_agents.iter().enumerate() {
            let is_taken = self.sub_agents[..index].iter().any(|earlier| earlier.name == sub_agent.name);
            if is_taken || sub_agent.name.trim().is_empty() || sub_agent.name.len() > 64 {
                faults.push(ValidationError::new(
                    format!("/sub_agents/{index}/name"),
                    "give each sub-agent a name of its own, of 1 to 64 bytes",
                ));
            }
            if sub_agent.model.is_some() && sub_agent.model_override.is_some() {
                faults.push(ValidationError::new(
                    format!("/sub_agents/{index}/model_override"),
                    "`model` names the model already; keep one of the two",
                ));
            }
            for (place, access) in sub_agent.mcp_access.iter().enumerate() {
                if self.mcp_server_usages.iter().all(|usage| usage.slug() != slugify(&access.mcp_server)) {
                    let message = format!(
                        "a sub-agent has at most its parent's tools; add `{}` to `mcp_server_usages`",
                        access.mcp_server
                    );
                    faults.push(ValidationError::new(
                        format!("/sub_agents/{index}/mcp_access/{place}/mcp_server"),
                        message,
                    ));
                }
            }
        }
        faults.extend(self.harness.as_ref().and_then(HarnessSpec::check));
        faults.extend(self.workspace.iter().flat_map(WorkspaceSpec::check));
        if let Some(notify) = &self.notify {
            faults.extend(notify.fault().map(|why| ValidationError::new("/notify", why)));
            if notify.secret.as_ref().is_some_and(|secret| !secret.starts_with("${")) {
                faults.push(ValidationError::new(
                    "/notify/secret",
                    "this would be stored in the clear; write `${NAME}`, and declare NAME in `env` as a secret",
                ));
            }
            let undeclared = notify
                .templates()
                .flat_map(|template| placeholders(template))
                .filter(|(name, default)| !default && !self.env.contains_key(name));
            faults.extend(undeclared.map(|(name, _)| {
                ValidationError::new("/notify", format!("`{name}` is not declared in this document's `env`"))
            }));
        }
        if self.execution_config.max_cost_usd.is_some_and(|dollars| dollars < 0.0) {
            faults.push(ValidationError::new("/execution_config/max_cost_usd", "a budget cannot be below zero"));
        }
        if let Some(schema) = &self.execution_config.structured_output_schema
            && let Err(why) = abide_schema::check_authored(schema)
        {
            faults.push(ValidationError::new("/execution_config/structured_output_schema", why));
        }
        if self.execution_config.approval_timeout.is_some() && self.execution_config.parsed_approval_timeout().is_none()
        {
            faults.push(ValidationError::new(
                "/execution_config/approval_timeout",
                "give a length of time, such as `90s`, `30m`, `2h` or `7d`",
            ));
        }
        faults
    }

    fn check_toolsets(&self) -> Vec<ValidationError> {
        let mut faults = Vec::new();
        let mut slugs = Vec::new();
        for (index, usage) in self.toolset_usages.iter().enumerate() {
            let at = format!("/toolset_usages/{index}");
            let slug = slugify(&usage.toolset_ref.slug);
            if slugs.contains(&slug) || self.mcp_server_usages.iter().any(|server| server.slug() == slug) {
                faults.push(ValidationError::new(&at, format!("`{slug}` is listed twice; merge the two")));
            }
            if usage.toolset_ref.version().is_some() {
                let message = "a run uses the latest version of a toolset; remove `version`";
                faults.push(ValidationError::new(format!("{at}/toolset_ref/version"), message));
            }
            faults.extend(check_overrides(&at, &usage.tool_approval_overrides));
            slugs.push(slug);
        }
        for (index, sub_agent) in self.sub_agents.iter().enumerate() {
            for (place, ToolsetAccess { toolset, .. }) in sub_agent.toolset_access.iter().enumerate() {
                if !slugs.contains(&slugify(toolset)) {
                    faults.push(ValidationError::new(
                        format!("/sub_agents/{index}/toolset_access/{place}/toolset"),
                        format!("a sub-agent has at most its parent's tools; add `{toolset}` to `toolset_usages`"),
                    ));
                }
            }
        }
        faults
    }

    /// What a sub-agent inherits is listed only for its agent.
    pub(crate) fn model_uses(&self) -> Vec<ModelUse> {
        let mut uses = vec![ModelUse {
            at: String::new(),
            model: self.chosen_model().map(Into::into),
            fallback_models: self.fallback_models.clone(),
            settings: self.model_settings.clone(),
            shorthands: Vec::new(),
        }];
        for (index, sub_agent) in self.sub_agents.iter().enumerate() {
            uses.push(ModelUse {
                at: format!("/sub_agents/{index}"),
                model: sub_agent.chosen_model().or(self.chosen_model()).map(Into::into),
                fallback_models: sub_agent.fallback_models.clone().unwrap_or_default(),
                settings: sub_agent.model_settings.clone().unwrap_or_default(),
                shorthands: Vec::new(),
            });
        }
        uses
    }
}

fn check_overrides(owner: &str, rules: &[ToolApprovalOverride]) -> Vec<ValidationError> {
    let mut faults = Vec::new();
    for (index, rule) in rules.iter().enumerate() {
        let at = format!("{owner}/tool_approval_overrides/{index}");
        if rules[..index].iter().any(|earlier| earlier.tool_name == rule.tool_name && earlier.when == rule.when) {
            faults.push(ValidationError::new(
                format!("{at}/tool_name"),
                format!("`{}` has an override already; keep one of the two", rule.tool_name),
            ));
        }
        faults.extend(check_condition(at, rule.when.as_deref()));
    }
    faults
}

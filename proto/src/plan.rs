//! What a run fixes at its start, so that later edits touch only new runs.

use std::{collections::BTreeMap, path::PathBuf};

use serde::{Deserialize, Serialize};
use strum::VariantArray;

use crate::{
    builtin::{Builtin, Gate},
    catalog::{Verdict, Verdicts},
    document::{AgentSpec, McpServerSpec, SkillSpec, ToolApprovalOverride, ToolPin, WorkspaceSpec},
    script::Script,
    tool::{ToolDefinition, model_facing_name},
    workspace::Setting,
};

/// The documents, as they stood when the run was asked for. It holds no secret.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Pin {
    pub agent: Pinned<AgentSpec>,
    /// By slug. A server that the agent names and that did not exist is absent.
    pub servers: BTreeMap<String, Pinned<McpServerSpec>>,
    /// By slug: the session's and the agent's. None for one that did not exist.
    pub skills: BTreeMap<String, Option<SkillSpec>>,
    pub setting: Setting,
    /// The caller's choice, else the agent's.
    pub model: Option<String>,
    pub approve_all: bool,
    /// Nobody is there to ask.
    pub unattended: bool,
    /// For a recovery or a fork, which resolves the variables anew.
    pub environments: Vec<String>,
    /// Likewise: the declared keys whose values the caller gave.
    pub given: Vec<String>,
}

impl Pin {
    /// With nothing but the agent.
    pub fn of(agent: Pinned<AgentSpec>) -> Self {
        let (servers, skills, setting, model, approve_all, unattended, environments, given) = Default::default();
        Self { agent, servers, skills, setting, model, approve_all, unattended, environments, given }
    }

    pub fn workspace(&self) -> WorkspaceSpec {
        self.agent.spec.workspace.clone().unwrap_or_default()
    }

    pub fn builtins(&self) -> Vec<Builtin> {
        let Self { agent: Pinned { spec, .. }, setting, .. } = self;
        let is_offered = |tool: &Builtin| match &spec.builtin_tools {
            Some(listed) => listed.contains(tool),
            None if spec.workspace.is_some() || !setting.entries().is_empty() => *tool != Builtin::WebFetch,
            // An attachment is no reason to hand out a shell.
            None => setting.entries.is_some() && Builtin::BROWSING.contains(tool),
        };
        let is_needed = |tool: &Builtin| *tool == Builtin::LoadSkill && !self.skills.is_empty();
        let is_barred = |tool: &Builtin| setting.reads_only && (tool.writes() || *tool == Builtin::WebFetch);
        Builtin::VARIANTS
            .iter()
            .copied()
            .filter(|tool| (is_offered(tool) || is_needed(tool)) && !is_barred(tool))
            .collect()
    }

    /// Whether a built-in tool could change its files.
    pub fn edits(&self) -> bool {
        self.builtins().into_iter().any(Builtin::writes)
    }

    pub fn declares(&self, key: &str) -> bool {
        self.agent.spec.env.contains_key(key) || self.servers.values().any(|server| server.spec.env.contains_key(key))
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Pinned<Spec> {
    pub slug: String,
    pub version: u32,
    /// The folder of the file that it came from, where its relative paths start.
    pub origin: PathBuf,
    pub spec: Spec,
}

/// What setup made of the pin. It changes only when a tool does, so providers' caches hit.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Plan {
    /// `provider/name`.
    pub model: String,
    pub script: Option<Script>,
    pub system: String,
    pub tools: Vec<PlannedTool>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PlannedTool {
    /// The name that the model sees.
    pub name: String,
    /// Empty for a built-in tool.
    pub server: String,
    pub definition: ToolDefinition,
    pub verdict: Option<Verdict>,
    /// Whether the server's `repeatable_tools` lists it.
    pub declared_repeatable: bool,
    /// The tool that can say what became of a call of this one.
    pub observer: Option<String>,
    /// Of a built-in tool, with what to ask.
    pub gate: Option<(Gate, String)>,
    pub pins: Vec<ToolPin>,
    pub overrides: Vec<ToolApprovalOverride>,
    /// How the definition differs from the one that the run began with.
    pub drift: Option<String>,
}

impl PlannedTool {
    pub fn new(slug: &str, server: &McpServerSpec, definition: ToolDefinition, verdicts: &Verdicts) -> Self {
        Self {
            name: model_facing_name(slug, &definition.name),
            server: slug.to_owned(),
            verdict: verdicts.get(&definition.fingerprint()).cloned(),
            declared_repeatable: server.repeatable_tools.contains(&definition.name),
            pins: server.pinned_tool_approvals.iter().filter(|pin| pin.tool_name == definition.name).cloned().collect(),
            observer: server.operation_recovery.get(&definition.name).map(|recovery| recovery.observer_tool.clone()),
            overrides: Vec::new(),
            drift: None,
            gate: None,
            definition,
        }
    }

    /// Whether it may be sent again. Short of the author's word, that takes the classifier's and the server's together.
    pub fn is_repeatable(&self) -> bool {
        let reads = self.verdict == Some(Verdict::Cleared) && self.definition.read_only == Some(true);
        let doubted = self.definition.is_marked_as_writing()
            || !self.pins.is_empty()
            || self.overrides.iter().any(|rule| rule.requires_approval);
        (self.definition.built_in && !self.definition.is_marked_as_writing())
            || self.declared_repeatable
            || (reads && !doubted)
    }
}

impl Plan {
    pub fn tool(&self, name: &str) -> Option<&PlannedTool> {
        self.tools.iter().find(|tool| tool.name == name)
    }
}

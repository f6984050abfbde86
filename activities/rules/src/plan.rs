//! What a run freezes at its start, so that later edits touch only new runs.

use std::{borrow::Cow, collections::BTreeMap, path::PathBuf, sync::Arc};

use abide_documents::{
    AgentSpec, HarnessSpec, McpServerSpec, SkillSpec, ToolApprovalOverride, ToolPin, WorkspaceSpec,
    builtin::{Builtin, BuiltinGate},
    run_inputs::RunInputs,
    script::Script,
};
use abide_dsl::{Program, idempotency::Idempotency};
use abide_proto::{
    catalog::{Verdict, Verdicts},
    hosts::ANY_HOST,
    id::Digest,
    tool::{ToolDefinition, model_facing_name},
};
use serde::{Deserialize, Serialize};
use strum::VariantArray;

use crate::{
    system_prompt::{Section, Sections},
    tool_kind::ToolKind,
};

/// The documents, as they stood when the run was asked for. It holds no secret.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RunSpec {
    pub agent: Frozen<AgentSpec>,
    /// These are keyed by slug, and include the toolsets. A server that the agent names and that did not exist is absent.
    pub servers: BTreeMap<String, Frozen<McpServerSpec>>,
    /// The session's skills and the agent's, keyed by slug. A skill that did not exist is None.
    pub skills: BTreeMap<String, Option<SkillSpec>>,
    /// The skills that only its sub-agents have.
    pub sub_agent_skills: BTreeMap<String, Option<SkillSpec>>,
    #[serde(rename = "setting")]
    pub inputs: RunInputs,
    /// This is set for a workflow's run. `agent` then holds what the two have in common.
    pub workflow: Option<Arc<FrozenWorkflow>>,
    /// How many sub-agents lie between the run and the agent that a person or a workflow started.
    pub depth: u32,
    /// For an agent, how many runs have started one another before it. A workflow has that in `workflow`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub agent_generation: Option<u32>,
    /// How often an answer that misses its schema is asked for again, if that is not twice.
    pub corrections: Option<u32>,
    /// The caller's choice, else the agent's.
    pub model: Option<String>,
    pub approve_all: bool,
    /// Nobody is there to ask.
    pub unattended: bool,
    /// The channel on which its answer goes to its caller.
    pub answers_on: Option<String>,
    /// This and the next three fields are for the session's next run, a recovery or a fork, which resolve the variables anew.
    pub environments: Vec<String>,
    /// The declared keys whose values the caller gave.
    pub given: Vec<String>,
    /// The keys that the caller set explicitly, as with `--env`, and did not just have in their shell.
    #[serde(default)]
    pub given_explicitly: Vec<String>,
    /// The keys whose values an environment gave, each with its slug. This is None in format 1.
    #[serde(default)]
    pub from_environments: Option<BTreeMap<String, String>>,
}

/// A run's workflow. It is compiled when the run is asked for, so that a later build numbers its tasks alike.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct FrozenWorkflow {
    pub program: Program,
    /// Zero for no limit.
    pub max_duration_seconds: u32,
    /// The keys that the agents and workflows declare which it names.
    pub passes_on: Vec<String>,
    /// How many runs have started one another before it, whether or not they wait.
    pub generation: u32,
}

pub const MAX_SUB_AGENT_DEPTH: u32 = 3;

impl RunSpec {
    /// Makes a spec that has only the agent.
    pub fn of(agent: Frozen<AgentSpec>) -> Self {
        Self {
            agent,
            servers: BTreeMap::new(),
            skills: BTreeMap::new(),
            sub_agent_skills: BTreeMap::new(),
            inputs: RunInputs::default(),
            workflow: None,
            depth: 0,
            agent_generation: None,
            corrections: None,
            model: None,
            approve_all: false,
            unattended: false,
            answers_on: None,
            environments: Vec::new(),
            given: Vec::new(),
            given_explicitly: Vec::new(),
            from_environments: Some(BTreeMap::new()),
        }
    }

    /// How many runs have started one another before a run that this one starts.
    pub fn generation_of_children(&self) -> u32 {
        self.workflow.as_ref().map(|workflow| workflow.generation).or(self.agent_generation).unwrap_or(0) + 1
    }

    /// Returns None if the run took its document's model.
    pub fn model_of_caller(&self) -> Option<String> {
        if self.model.as_deref() == self.agent.spec.chosen_model() { None } else { self.model.clone() }
    }

    pub fn workspace(&self) -> WorkspaceSpec {
        self.agent.spec.workspace.clone().unwrap_or_default()
    }

    pub fn harness(&self) -> Option<&HarnessSpec> {
        self.agent.spec.outside_harness()
    }

    pub fn builtins(&self) -> Vec<Builtin> {
        let Self { agent: Frozen { spec, .. }, inputs, .. } = self;
        let is_offered = |tool: &Builtin| match &spec.builtin_tools {
            Some(listed) => listed.contains(tool),
            // It has its own for files and commands.
            None if self.harness().is_some() => matches!(tool, Builtin::AskUser | Builtin::PublishArtifact),
            None if spec.workspace.is_some() || !inputs.entries().is_empty() => *tool != Builtin::WebFetch,
            // An attachment is no reason to hand out a shell.
            None => inputs.entries.is_some() && Builtin::BROWSING.contains(tool),
        };
        let is_needed = |tool: &Builtin| match tool {
            Builtin::LoadSkill => !self.skills.is_empty(),
            Builtin::Task => !spec.sub_agents.is_empty(),
            _ => false,
        };
        let is_barred = |tool: &Builtin| {
            (inputs.reads_only && (tool.writes() || *tool == Builtin::WebFetch))
                || *tool == Builtin::Sessions
                || (*tool == Builtin::Task && self.depth >= MAX_SUB_AGENT_DEPTH)
        };
        Builtin::VARIANTS
            .iter()
            .copied()
            .filter(|tool| (is_offered(tool) || is_needed(tool)) && !is_barred(tool))
            .collect()
    }

    /// Whether it is a peer, and has their tools. A sub-agent speaks only through its parent.
    pub fn is_peer(&self) -> bool {
        self.depth == 0 && self.agent.spec.builtin_tools.iter().flatten().any(|tool| *tool == Builtin::Sessions)
    }

    /// Whether a built-in tool or a harness could change its files.
    pub fn edits(&self) -> bool {
        self.builtins().into_iter().any(Builtin::writes) || (self.harness().is_some() && !self.inputs.reads_only)
    }

    pub fn runs_commands(&self) -> bool {
        self.builtins().contains(&Builtin::Execute) || self.harness().is_some()
    }

    pub fn declares(&self, key: &str) -> bool {
        self.declared_keys().any(|declared| declared == key)
    }

    /// A key that several documents declare appears once for each.
    pub fn declared_keys(&self) -> impl Iterator<Item = &str> {
        let of_servers = self.servers.values().flat_map(|server| server.spec.env.keys());
        let of_descendants = self.workflow.iter().flat_map(|workflow| &workflow.passes_on);
        self.agent.spec.env.keys().chain(of_servers).chain(of_descendants).map(String::as_str)
    }
}

/// One version of a document, frozen for a run.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Frozen<Spec> {
    pub slug: String,
    pub version: u32,
    /// The folder of the file that it came from, where its relative paths start.
    pub origin: PathBuf,
    /// A plugin's member has the digest of its files, which take the place of that folder.
    pub package: Option<Digest>,
    /// A plugin's member has its plugin's id, which names the folder that outlives upgrades.
    pub plugin: Option<String>,
    pub spec: Spec,
}

/// What setup made of the run's spec. It changes only when a server's tools or instructions do.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Plan {
    /// `provider/name`. Empty for a workflow.
    pub model: String,
    pub script: Option<Script>,
    pub system: String,
    /// The sections that `system` is made of. A plan of version 0.1 has none.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub sections: Sections,
    pub tools: Vec<PlannedTool>,
    /// The instructions that the prompt quotes, keyed by their server's slug.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub server_instructions: BTreeMap<String, String>,
    /// The description of `search_tools`, if the model has to load the servers' tools on demand.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tool_index: Option<String>,
}

/// A tool of a run, with all the rules that bear on its calls.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PlannedTool {
    /// The name that the model sees.
    pub name: String,
    /// The slug of its MCP server or its toolset. This is empty for a tool that abide provides.
    pub server: String,
    pub definition: ToolDefinition,
    pub verdict: Option<Verdict>,
    /// Whether the server's `repeatable_tools` lists it.
    pub declared_repeatable: bool,
    /// Where its idempotency key goes, if it takes one. `definition` then lacks the key's argument.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub idempotency: Option<Idempotency>,
    /// The tool that can say what became of a call of this one.
    pub observer: Option<String>,
    /// Which calls of a built-in tool need approval, and what to ask.
    pub gate: Option<(BuiltinGate, String)>,
    pub pins: Vec<ToolPin>,
    pub overrides: Vec<ToolApprovalOverride>,
    /// How the definition differs from the one that the run began with.
    pub drift: Option<String>,
    /// No classifier sees a toolset's tool, since abide itself has written its annotations.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_from_toolset: bool,
    /// What a toolset's source needs to send a call, such as an operation's method and path. Only that source reads it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub operation: Option<serde_json::Value>,
}

impl PlannedTool {
    pub fn new(slug: &str, server: &McpServerSpec, definition: ToolDefinition, verdicts: &Verdicts) -> Self {
        let declared_key = server.idempotent_tools.get(&definition.name).and_then(|declared| declared.parse().ok());
        let tool = Self {
            idempotency: None,
            name: model_facing_name(slug, &definition.name),
            server: slug.to_owned(),
            verdict: verdicts.get(&definition.fingerprint()).cloned(),
            declared_repeatable: server.repeatable_tools.contains(&definition.name),
            pins: server.pinned_tool_approvals.iter().filter(|pin| pin.tool_name == definition.name).cloned().collect(),
            observer: server.operation_recovery.get(&definition.name).map(|recovery| recovery.observer_tool.clone()),
            overrides: Vec::new(),
            drift: None,
            is_from_toolset: server.toolset.is_some(),
            operation: None,
            gate: None,
            definition,
        };
        match declared_key {
            Some(idempotency) => tool.with_key(idempotency),
            None => tool,
        }
    }

    /// Takes the key out of the tool's schema. If the schema does not have the key's argument, the tool gets no key.
    pub fn with_key(mut self, idempotency: Idempotency) -> Self {
        if let Some(schema) = idempotency.schema_without_key(&self.definition.input_schema) {
            self.definition.input_schema = schema;
            self.idempotency = Some(idempotency);
        }
        self
    }

    /// Adds those of a server's pins that name this tool, unless it has them.
    pub fn with_pins(&self, pins: &[ToolPin]) -> Cow<'_, Self> {
        let mut tool = Cow::Borrowed(self);
        for pin in pins.iter().filter(|pin| pin.tool_name == self.definition.name && !self.pins.contains(pin)) {
            tool.to_mut().pins.push(pin.clone());
        }
        tool
    }

    /// Whether this is the definition from which the tool was planned.
    pub fn was_planned_from(&self, live: &ToolDefinition) -> bool {
        // A toolset's definitions are frozen with the run.
        self.is_from_toolset || self.difference_from(live).is_none()
    }

    /// Describes how a server's definition differs from the one from which the tool was planned.
    pub fn difference_from(&self, live: &ToolDefinition) -> Option<String> {
        let live = match self.idempotency.as_ref().map(|key| key.schema_without_key(&live.input_schema)) {
            None => Cow::Borrowed(live),
            Some(Some(input_schema)) => Cow::Owned(ToolDefinition { input_schema, ..live.clone() }),
            Some(None) => return Some("it no longer takes its idempotency key".into()),
        };
        if *live == self.definition { None } else { Some(self.definition.difference(&live)) }
    }

    pub fn kind(&self) -> ToolKind {
        ToolKind::of(&self.server, &self.definition.name)
    }

    /// Whether it may be sent again. Unless the document says so, both the classifier and the server must say that it only reads.
    pub fn is_repeatable(&self) -> bool {
        if self.idempotency.is_some() {
            return false;
        }
        let is_cleared = self.is_from_toolset || self.verdict == Some(Verdict::Cleared);
        let reads = is_cleared && self.definition.read_only == Some(true);
        let doubted = self.definition.is_marked_as_writing()
            || !self.pins.is_empty()
            || self.overrides.iter().any(|rule| rule.requires_approval);
        (self.definition.built_in && !self.definition.is_marked_as_writing())
            || self.declared_repeatable
            || (reads && !doubted)
    }
}

impl Plan {
    /// Returns the prompt's sections. The whole prompt of a plan of version 0.1 counts as its instructions.
    pub fn sections(&self) -> Cow<'_, Sections> {
        if self.sections.is_empty() && !self.system.is_empty() {
            return Cow::Owned([(Section::Instructions, self.system.clone())].into());
        }
        Cow::Borrowed(&self.sections)
    }

    pub fn tool(&self, name: &str) -> Option<&PlannedTool> {
        self.tools.iter().find(|tool| tool.name == name)
    }
}

impl RunSpec {
    /// The hosts that its commands may reach without asking.
    pub fn hosts_for_commands(&self) -> Vec<String> {
        match &self.agent.spec.workspace {
            Some(workspace) => workspace.allowed_hosts.clone(),
            // Only version 0.1 froze a workflow's commands without a workspace. Such a run keeps the network that it began with.
            None if self.workflow.is_some() => vec![ANY_HOST.into()],
            None => Vec::new(),
        }
    }
}
